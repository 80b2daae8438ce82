"""The config of a training run, which fine-tunes Stable Video Diffusion (SVD) to animate a reference image.

As in the DANCER paper, an appearance module encodes that image for the UNet's cross-attention, and a pose
module encodes each frame's pose maps: images of its skeleton, body-part segmentation, depth and normals. An
annotation set is one model's pose maps, and a snapshot is a saved list of a dataset's clips.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from tiktok3k.dataset.layout import parse_annotation_set_name
from tiktok3k.errors import require
from tiktok3k.options import (
    NegatableFlag,
    PartialOptions,
    format_flag_name,
    group_flag,
    group_options,
    require_in_range,
    require_non_negative,
    require_positive,
)

DatasetWeights = Mapping[str | Path, float]
"""The sampling weight of each dataset, by directory or fsspec URL."""

VAE_SCALE_FACTOR = 8
"""The ratio of image size to latent size."""
TINY_PRESET: dict[str, Any] = {
    "height": 128,
    "width": 72,
    "steps": 200,
    "learning_rate": 1e-3,
    "warmup_steps": 20,
    "pose_width": 32,  # a channel count
    "checkpointing": False,
    "loader_workers": 0,
    "save_every": 100,
    "validate_every": 100,
}
MUTABLE_ON_RESUME = frozenset(
    {"steps", "batch_size", "checkpointing", "compile", "loader_workers", "tracker"}
    | {"save_every", "keep_checkpoints", "validate_every"}
)
"""The fields that may change without `--force` when a run resumes."""
_POSITIVE_FIELDS = (
    *("steps", "frames", "stride", "batch_size", "global_batch", "learning_rate", "height", "width"),
    *("save_every", "keep_checkpoints", "validate_every"),
)
_FIELD_DIVISORS = {"height": VAE_SCALE_FACTOR, "width": VAE_SCALE_FACTOR, "pose_width": 16}


@group_options("Optimization")
@dataclass(frozen=True, kw_only=True)
class TrainingConfig(PartialOptions):
    """Hyperparameters, stored in `run.json`. The defaults are the `dancer` preset, from the DANCER paper."""

    preset: Annotated[Literal["dancer", "tiny"], group_flag("Model")] = "dancer"
    """`dancer` fine-tunes SVD. `tiny` trains a small, randomly initialized model, with defaults for a CPU."""
    base: Annotated[str, group_flag("Model")] = "stabilityai/stable-video-diffusion-img2vid-xt"
    """The Hugging Face model ID of SVD, or a directory with the same layout."""
    dino: Annotated[str, group_flag("Model")] = "facebook/dinov2-large"
    """The Hugging Face model ID of DINOv2, or a directory with the same layout."""
    annotations: Annotated[str | None, group_flag("Clips")] = None
    """The annotation set to train on, in each dataset. Default: the unnamed set."""
    snapshot: Annotated[str | None, group_flag("Clips")] = None
    """Take the clips and splits from this snapshot of each dataset. Default: the current ones."""
    steps: int = 100_000
    """The total number of optimizer steps."""
    height: Annotated[int, group_flag("Model")] = 1024
    """The frame height in pixels, a multiple of 8."""
    width: Annotated[int, group_flag("Model")] = 576
    """The frame width in pixels, a multiple of 8."""
    frames: Annotated[int, group_flag("Model")] = 8
    """The number of frames per sample, which is also the context window length in generation."""
    stride: Annotated[int, group_flag("Clips")] = 1
    """The distance between a sample's frames, in source frames."""
    batch_size: int = 1
    """The number of samples per process in one forward pass."""
    global_batch: int | None = None
    """Samples per optimizer step, with gradient accumulation. Default: batch size times process count."""
    learning_rate: float = 1e-5
    """AdamW's learning rate, constant after warmup."""
    warmup_steps: int = 500
    """The number of steps of linear learning rate warmup."""
    max_grad_norm: float = 1.0
    """The gradient norm to clip to. 0 disables clipping."""
    seed: int = 0
    """The random seed of initialization, sample order, augmentation and noise."""
    flip: Annotated[NegatableFlag, group_flag("Augmentation")] = True
    """Flip half of the training samples horizontally."""
    max_enlargement: Annotated[float, group_flag("Clips")] = 1.5
    """Skip clips that would be upscaled by more than this factor."""
    condition_dropout: Annotated[float, group_flag("Augmentation")] = 0.1
    """For classifier-free guidance, the probability of each of three cases: dropping the appearance tokens,
    the reference latents, or all conditions. At most 1/3."""
    map_dropout: Annotated[float, group_flag("Augmentation")] = 0.1
    """The probability of dropping each of segmentation, depth and normals, and also of dropping all three."""
    reference_noise: Annotated[Literal["pixels", "latents"], group_flag("Augmentation")] = "pixels"
    """Add noise to the reference's pixels, as SVD does, or to its latents per frame, as the paper does."""
    clip_only: Annotated[bool, group_flag("Ablations")] = False
    """Ablation of the appearance module: describe the reference image by CLIP alone, without DINOv2."""
    skeleton_only: Annotated[bool, group_flag("Ablations")] = False
    """Ablation of the pose module: use the skeleton alone, without segmentation, depth and normals."""
    freeze_fusion: Annotated[bool, group_flag("Ablations")] = False
    """Do not train the MLP that merges the reference image's CLIP and DINOv2 embeddings. It then keeps its
    random initial weights, which is the literal reading of the paper."""
    pose_positions: Annotated[NegatableFlag, group_flag("Ablations")] = True
    """In the pose module, where skeleton features attend to those of the other maps, add a 2D position
    embedding and a residual connection. They preserve image location; the paper shows neither."""
    temporal_tokens: Annotated[Literal["first", "all"], group_flag("Ablations")] = "first"
    """The reference image is encoded as 257 tokens: one for the whole image, then one per patch. The UNet's
    spatial layers attend to all. Its temporal layers attend to the `first`, or to `all` at 10 GB a layer."""
    pose_width: Annotated[int, group_flag("Model")] = 128
    """The channel count of the CNNs that encode the pose maps, a multiple of 16. It is not an image width."""
    lora_rank: Annotated[int, group_flag("Model")] = 0
    """The rank of the UNet's LoRA adapters. 0 trains all UNet parameters."""
    ema_decay: float = 0
    """The decay of an exponential moving average of the weights, which `animate` uses. 0 disables it."""
    autoencoder_steps: int | None = None
    """The steps of VAE training that precede a `tiny` run. Default: a quarter of --steps."""
    checkpointing: Annotated[NegatableFlag, group_flag("Performance")] = True
    """Use gradient checkpointing for the activations that do not fit in GPU memory."""
    compile: Annotated[NegatableFlag, group_flag("Performance")] = True
    """Use `torch.compile` on a GPU."""
    loader_workers: Annotated[int, group_flag("Performance")] = 4
    """The number of data loader workers per process. 0 loads data in the training process."""
    save_every: Annotated[int, group_flag("Checkpoints and logs")] = 1000
    """The interval between checkpoints, in steps."""
    keep_checkpoints: Annotated[int, group_flag("Checkpoints and logs")] = 3
    """The number of most recent checkpoints to keep."""
    validate_every: Annotated[int, group_flag("Checkpoints and logs")] = 1000
    """The interval between validations (a loss and a sample video), in steps."""
    tracker: Annotated[str, group_flag("Checkpoints and logs")] = "tensorboard"
    """The name of an experiment tracker that Accelerate supports, or `none`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "annotations", parse_annotation_set_name(self.annotations))
        require_positive(**{name: getattr(self, name) for name in _POSITIVE_FIELDS})
        require_non_negative(self)
        for name, divisor in _FIELD_DIVISORS.items():
            value = getattr(self, name)
            require(
                value % divisor == 0, f"{format_flag_name(name)} must be a multiple of {divisor}, got {value}"
            )
        require(self.ema_decay < 1, f"--ema-decay must be less than 1, got {self.ema_decay}")
        require_in_range(0, 1 / 3, condition_dropout=self.condition_dropout)

    def apply_preset(self) -> "TrainingConfig":
        """Return a config with the preset's defaults in the fields that were not passed explicitly."""
        return TrainingConfig(**(TINY_PRESET if self.preset == "tiny" else {}) | self.overrides)
