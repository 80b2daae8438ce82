"""Counts the peak GPU memory of the full-size models on shape-only tensors, so it needs no GPU.

It runs training and sampling uncompiled, with every block checkpointed, and sums the live tensors: weights,
gradients, optimizer state and activations. It omits the CUDA context, workspaces and fragmentation.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import report_metric
from benchmarks.models import build_random_svd
from tiktok3k.cli import run_command
from tiktok3k.models.runtime import Runtime
from training.config import TrainingConfig
from training.model.components import assemble_models
from training.model.loss import compute_denoising_loss
from training.model.sampler import DECODE_FRAME_COUNT, VideoSampler
from training.model.sampling_config import SamplingConfig
from training.trainer.state import TrainState

_RUNTIME = Runtime(torch.device("cpu"), torch.bfloat16)
_ANIMATE_FRAME_COUNT = 600


class MemoryCounter(TorchDispatchMode):
    """Adds up the storages that operators return, until they are freed."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.add_tensor(tensor)
        return result

    def add_tensor(self, tensor: torch.Tensor) -> None:
        """Count the storage of `tensor`, unless it is already counted."""
        if (storage := tensor.untyped_storage()) not in self._storages:
            self._storages.add(storage)
            weakref.finalize(storage, self._release_bytes, storage.nbytes())
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def measure_peak_gb(self, action: Callable[[], object]) -> float:
        """Return the peak size of all live tensors while `action` runs."""
        self.peak_bytes = self.live_bytes
        norms = {
            name: partial(_normalize_as_on_cuda, getattr(F, name)) for name in ("group_norm", "layer_norm")
        }
        with self, patch.multiple(F, **norms):
            action()
        return self.peak_bytes / 1e9

    def _release_bytes(self, byte_count: int) -> None:
        self.live_bytes -= byte_count


def _normalize_as_on_cuda(normalize: Callable[..., torch.Tensor], inputs: torch.Tensor, *args: Any) -> Any:
    """Imitate CUDA on fake CPU tensors: a norm copies its input, and autocast converts it to float32."""
    dtype = torch.float32 if torch.is_autocast_enabled("cpu") else inputs.dtype
    return normalize(inputs.to(dtype).contiguous(), *args)


def main(lora_rank: int = 64) -> None:
    """Estimate sampling (20 s of video), LoRA training and full training, at 1024x576 and 8 frames."""
    report_metric("animate", estimate_animate_gb(TrainingConfig()), max_value=16, unit=" GB")
    for label, config, limit_gb in (
        ("LoRA", TrainingConfig(lora_rank=lora_rank), 24),
        ("Full", TrainingConfig(), 40),
    ):
        for phase, peak_gb in estimate_training_gb(config).items():
            report_metric(f"{label} training, {phase}", peak_gb, max_value=limit_gb, unit=" GB")


def estimate_animate_gb(config: TrainingConfig) -> float:
    """Return the peak GB of generating a 20 s video."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        sampler, counter = _build_sampler(config, is_training=False)
        return counter.measure_peak_gb(lambda: _generate_frames(sampler, _ANIMATE_FRAME_COUNT))


def estimate_training_gb(config: TrainingConfig) -> dict[str, float]:
    """Return the peak GB of each phase. Gradients stay allocated, as DDP's buckets do on several GPUs."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        sampler, counter = _build_sampler(config, is_training=True)
        sampler.model.enable_gradient_checkpointing()
        state, buckets = TrainState(sampler.model, config), []

        def run_step() -> None:
            compute_denoising_loss(sampler.model, sampler.frozen, _create_batch(config), config).backward()
            state.optimizer.step()
            buckets[:] = [parameter.grad for parameter in sampler.model.parameters()]

        def run_validation() -> None:
            with torch.no_grad():
                compute_denoising_loss(sampler.model, sampler.frozen, _create_batch(config), config)
            _generate_frames(sampler, config.frames)

        counter.measure_peak_gb(run_step)  # allocates the optimizer state
        return {
            "a step": counter.measure_peak_gb(run_step),
            "validation": counter.measure_peak_gb(run_validation),
        }


def _build_sampler(config: TrainingConfig, is_training: bool) -> tuple[VideoSampler, MemoryCounter]:
    one_step_scheduler = SimpleNamespace(  # the real one reads tensor values
        set_timesteps=lambda *_, **__: None,
        timesteps=[torch.zeros(())],
        init_noise_sigma=1,
        scale_model_input=lambda latents, _: latents * 1,
        step=lambda prediction, _, latents: SimpleNamespace(prev_sample=latents + prediction),
    )
    with unset_fake_temporarily(), torch.device("meta"):  # weight initializers read tensor values too
        parts = build_random_svd(config.preset)._replace(scheduler=one_step_scheduler)
        model, frozen = assemble_models(
            *parts, config, replace(_RUNTIME, device=torch.device("meta")), is_training
        )
    counter = MemoryCounter()
    for module in torch.nn.ModuleList([model, frozen.vae, frozen.clip, frozen.dino]).modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            setattr(module, name, torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake)
            counter.add_tensor(fake)
    return VideoSampler(model, replace(frozen, runtime=_RUNTIME), config), counter


def _create_batch(config: TrainingConfig) -> dict[str, Any]:
    def create_frames(channel_count: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        shape = (config.batch_size, config.frames, channel_count, config.height, config.width)
        return torch.zeros(shape, dtype=dtype)

    batch = {name: create_frames(3) for name in ("rgb", "skeleton", "normal")}
    batch |= {
        "seg": create_frames(1),
        "depth": create_frames(1, torch.float32),
        "reference": batch["rgb"][:, 0],
    }
    return {**batch, "number": np.arange(config.batch_size)}


def _generate_frames(sampler: VideoSampler, frame_count: int) -> None:
    """Run one denoising window and decode one chunk, since the others need the same memory."""
    config, batch = sampler.config, _create_batch(sampler.config)
    poses = sampler.encode_pose_maps(
        [{name: batch[name][0] for name in ("skeleton", "seg", "depth", "normal")}]
    )
    poses = poses[:1].expand(frame_count, -1, -1, -1)  # these stay in host memory
    with patch("training.model.sampler.compute_context_windows", lambda *_: [slice(config.frames)]):
        latents = sampler.sample_latents(batch["reference"][0], poses, SamplingConfig(), quiet=True)
    sampler.frozen.decode_latents(latents[:DECODE_FRAME_COUNT])


if __name__ == "__main__":
    run_command("python -m benchmarks.gpu_memory", main)
