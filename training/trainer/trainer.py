"""The optimizer step, with gradient accumulation and distributed data parallelism.

`DancerDenoiser` is the video diffusion UNet that is trained, and `FrozenComponents` are its VAE and image
encoders. A stop signal, such as SIGTERM, makes training save a checkpoint and exit.
"""

import logging
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import send_to_device

from tiktok3k.errors import require
from tiktok3k.models.runtime import select_device
from training.config import VAE_SCALE_FACTOR, TrainingConfig
from training.model.components import FrozenComponents
from training.model.denoiser import DancerDenoiser
from training.model.loss import compute_denoising_loss
from training.trainer.state import TrainState

logger = logging.getLogger(__name__)

_COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""Other ranks wait while rank 0 saves and validates. NCCL's default is 10 minutes."""
_USABLE_MEMORY_FRACTION = 0.9
"""The rest is for fragmentation, and for the workspaces of cuDNN and NCCL."""
_WORKING_SET_RATIO = 300
"""The peak memory of a fully checkpointed step, in units of the UNet's first activation."""


class StepResult(NamedTuple):
    """The result of one optimizer step."""

    loss: float
    """The mean over the global batch."""
    data_wait_s: float
    should_stop: bool
    """Whether any rank received a stop signal."""


def create_accelerator(config: TrainingConfig, run_directory: Path) -> Accelerator:
    """Create the accelerator and initialize the process group. The loss function enables autocast itself."""
    # This DDP warning concerns 1x1 kernels, for which all memory formats are equivalent.
    warnings.filterwarnings("ignore", "Grad strides do not match")
    is_cpu = select_device().type == "cpu"
    handlers = [DistributedDataParallelKwargs(gradient_as_bucket_view=True)]
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        handlers.append(InitProcessGroupKwargs("gloo" if is_cpu else "nccl", timeout=_COLLECTIVE_TIMEOUT))
    return Accelerator(
        cpu=is_cpu,
        mixed_precision="no",
        log_with=None if config.tracker == "none" else config.tracker,
        project_dir=run_directory,
        kwargs_handlers=handlers,
    )


class Trainer:
    """Wraps `model` for distributed training and runs optimizer steps on it."""

    def __init__(
        self,
        model: DancerDenoiser,
        frozen: FrozenComponents,
        config: TrainingConfig,
        accelerator: Accelerator,
    ) -> None:
        self.state = TrainState(model, config)
        self.model = accelerator.prepare(model.train())
        self._frozen, self._config, self._accelerator = frozen, config, accelerator
        samples_per_pass = config.batch_size * accelerator.num_processes
        self._accumulation_steps = (config.global_batch or 1) // samples_per_pass or 1
        if config.checkpointing:
            model.enable_gradient_checkpointing(self._compute_activation_budget(model))

    def train_step(self, batches: Iterator[Any], should_stop: bool = False) -> StepResult:
        """Accumulate gradients over the global batch, and update the weights.

        `should_stop` is this rank's stop request. The result has the logical OR over all ranks.
        """
        accelerator, data_wait_s = self._accelerator, 0.0
        step_loss = torch.zeros((), device=accelerator.device)
        for micro_step in range(1, self._accumulation_steps + 1):
            start_time = time.perf_counter()
            # `number` holds the sample indices, which seed random generators on the CPU.
            batch = send_to_device(next(batches), accelerator.device, non_blocking=True, skip_keys=["number"])
            data_wait_s += time.perf_counter() - start_time
            with accelerator.no_sync(self.model) if micro_step < self._accumulation_steps else nullcontext():
                loss = compute_denoising_loss(self.model, self._frozen, batch, self._config)
                loss = loss / self._accumulation_steps
                accelerator.backward(loss)
            step_loss += loss.detach()
        grad_norm = accelerator.clip_grad_norm_(self.model.parameters(), self._config.max_grad_norm or np.inf)
        # All ranks receive the same sums, so they stop at the same step.
        local_values = torch.stack([step_loss, grad_norm, step_loss.new_tensor(should_stop)])
        loss_sum, grad_norm_sum, stop_count = accelerator.reduce(local_values, "sum").tolist()
        require(
            np.isfinite([loss_sum, grad_norm_sum]).all(),
            f"the loss or gradient norm is not finite at step {self.state.step + 1} (loss={loss_sum:g}, "
            f"grad_norm={grad_norm_sum:g}); the checkpoints precede this step. "
            f"Retry with --force and a --learning-rate below {self._config.learning_rate:g}",
        )
        self.state.step_optimizer()
        return StepResult(loss_sum / accelerator.num_processes, data_wait_s, stop_count > 0)

    def _compute_activation_budget(self, model: DancerDenoiser) -> int:
        """Return the bytes of GPU memory available for activations that are not recomputed."""
        runtime, config = self._frozen.runtime, self._config
        if runtime.device.type != "cuda":
            return 0
        latent_pixel_count = (
            config.batch_size * config.frames * config.height * config.width // VAE_SCALE_FACTOR**2
        )
        activation_bytes = latent_pixel_count * model.unet.conv_in.out_channels * runtime.dtype.itemsize
        budget_bytes = (
            int(runtime.get_memory_limit() * _USABLE_MEMORY_FRACTION)
            - torch.cuda.memory_allocated()
            - self.state.count_gradient_and_moment_bytes()
            - _WORKING_SET_RATIO * activation_bytes
        )
        logger.debug("GPU memory for activations that are not recomputed: %.1f GB", budget_bytes / 1e9)
        return budget_bytes
