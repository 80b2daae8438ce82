"""The mutable state of training, which checkpoints store.

`DancerDenoiser` is the diffusion model that is trained. A part is one file of a checkpoint.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tiktok3k.errors import require
from training.config import TrainingConfig
from training.model.denoiser import DancerDenoiser
from training.trainer.run_directory import EMA_PART, MODEL_PART, OPTIMIZER_PART, TrainingRun

_EMA_WARMUP_OFFSET = 10
"""The decay is at most `(1 + step) / (10 + step)`, as in diffusers' `EMAModel`."""


class TrainState:
    """The step, the optimizer, and the exponential moving average (EMA) of the model's weights."""

    def __init__(self, model: DancerDenoiser, config: TrainingConfig) -> None:
        self.step = 0
        self._model, self._config = model, config
        self._trainable_parameters = {
            name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.optimizer = torch.optim.AdamW(
            self._trainable_parameters.values(), config.learning_rate, fused=True
        )
        ema_parameters = model.get_checkpoint_parameters() if config.ema_decay else {}
        self._ema_weights = {name: parameter.detach().clone() for name, parameter in ema_parameters.items()}

    def count_gradient_and_moment_bytes(self) -> int:
        """Count the bytes of the gradients and of AdamW's two moments, which the first step allocates."""
        return 3 * sum(parameter.nbytes for parameter in self._trainable_parameters.values())

    def step_optimizer(self) -> None:
        """Increment `step`, apply and clear the gradients, and update the EMA."""
        self.step += 1
        # The learning rate is a function of `step`, so there is no scheduler state to checkpoint.
        warmup_factor = min(self.step / max(self._config.warmup_steps, 1), 1)
        self.optimizer.param_groups[0]["lr"] = self._config.learning_rate * warmup_factor
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self._ema_weights:
            decay = min(self._config.ema_decay, (1 + self.step) / (_EMA_WARMUP_OFFSET + self.step))
            update_ema = get_ema_multi_avg_fn(decay)
            parameters = list(self._model.get_checkpoint_parameters().values())
            update_ema(list(self._ema_weights.values()), parameters, self.step)

    def save_checkpoint(self, run: TrainingRun) -> None:
        """Save the state as the checkpoint of `step`. Optimizer keys have the form `PARAMETER/MOMENT`."""
        optimizer_state = {
            f"{name}/{state_name}": tensor
            for name, parameter in self._trainable_parameters.items()
            for state_name, tensor in self.optimizer.state[parameter].items()
        }
        parts = {
            MODEL_PART: self._model.get_checkpoint_parameters(),
            OPTIMIZER_PART: optimizer_state,
            EMA_PART: self._ema_weights,
        }
        run.save_checkpoint(self.step, {name: tensors for name, tensors in parts.items() if tensors})

    def restore_checkpoint(self, run: TrainingRun) -> None:
        """Restore the latest checkpoint of `run`. If it has no EMA, start the EMA from its weights."""
        self.step = run.checkpoint_steps[-1]
        _copy_weights(run.load_checkpoint_file(MODEL_PART), self._model.get_checkpoint_parameters(), run)
        for key, tensor in run.load_checkpoint_file(OPTIMIZER_PART).items():
            name, _, state_name = key.partition("/")
            parameter = self._trainable_parameters[name]
            if state_name == "step":
                self.optimizer.state[parameter][state_name] = tensor.to(parameter.device)
            else:  # fused AdamW needs each moment in its parameter's memory format
                self.optimizer.state[parameter][state_name] = torch.empty_like(parameter).copy_(tensor)
        if self._ema_weights:
            _copy_weights(run.load_checkpoint_file(EMA_PART, MODEL_PART), self._ema_weights, run)


def load_weights(model: DancerDenoiser, run: TrainingRun, step: int | None = None) -> None:
    """Load the checkpoint of `step`, by default the latest, using its EMA weights if it has them."""
    _copy_weights(
        run.load_checkpoint_file(EMA_PART, MODEL_PART, step=step), model.get_checkpoint_parameters(), run
    )


@torch.no_grad()
def _copy_weights(
    stored_weights: Mapping[str, Tensor], targets: Mapping[str, Tensor], run: TrainingRun
) -> None:
    stored_shapes = {name: tensor.shape for name, tensor in stored_weights.items()}
    expected_shapes = {name: tensor.shape for name, tensor in targets.items()}
    mismatches = sorted({name for name, _ in stored_shapes.items() ^ expected_shapes.items()})
    require(
        not mismatches,
        f"the checkpoint in {run.directory} does not match the model's architecture (parameter "
        f"{''.join(mismatches[:1])}); use the --preset, --lora-rank and ablation flags of that run",
    )
    for name, target in targets.items():
        target.copy_(stored_weights[name])
