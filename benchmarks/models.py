"""The production model architectures with random weights, for timing and tests."""

from typing import Any, NamedTuple

import torch
import transformers

from annotate.annotators.sapiens.sapiens2 import MODEL_CLASSES

_BACKBONES = {  # by parameter count: width, layer count, head count
    "0.4b": (1024, 24, 16),
    "0.8b": (1280, 32, 16),
    "tiny": (128, 3, 2),
}
_HEADS = {  # label count, channels of the upsampling layers, channels of the convolutions after them
    "skeleton": (308, [1024, 768], [512, 512, 256]),
    "seg": (29, [512, 256, 128, 64], [64, 64]),
    "depth": (3, [1536, 768, 512, 256], [64, 32, 16]),
    "normal": (3, [768, 512, 256, 128], [64, 32, 16]),
}


def build_random_sapiens2(task: str, size: str) -> Any:
    """Build the frozen Sapiens2 model for `task`, a key of `_HEADS`. `size` is `0.4b`, `0.8b` or `tiny`."""
    width, layer_count, head_count = _BACKBONES[size]
    label_count, upsample_channels, conv_channels = _HEADS[task]
    is_tiny = size == "tiny"
    channels = {"upsample_out_channels": upsample_channels, "conv_out_channels": conv_channels}
    if task == "depth":
        channels |= {"scale_conv_out_channels": [1536, 512, 128], "scale_final_hidden_sizes": [512, 128]}
    uses_pixel_shuffle = label_count == 3
    head = transformers.Sapiens2HeadConfig(
        **{name: [16] * len(counts) if is_tiny else counts for name, counts in channels.items()},
        upsample_kernel_size=3 if uses_pixel_shuffle else 4,
        conv_kernel_size=3 if uses_pixel_shuffle else 1,
        use_pixel_shuffle=uses_pixel_shuffle,
    )
    config = transformers.Sapiens2Config(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
        num_key_value_attention_heads=head_count // 2,
        num_first_full_attention_layers=1 if is_tiny else 8,
        num_last_full_attention_layers=1 if is_tiny else 8,
        image_size=[256, 192] if is_tiny else [1024, 768],
        num_labels=label_count,
        head_config=head,
    )
    return getattr(transformers, MODEL_CLASSES[task])(config).eval().requires_grad_(False)


class SvdParts(NamedTuple):
    """The models and the scheduler, in the argument order of `assemble_models`."""

    unet: Any
    vae: Any
    clip: Any
    dino: Any
    scheduler: Any


def build_random_svd(preset: str = "dancer") -> SvdParts:
    """Build Stable Video Diffusion XT and DINOv2-large in float32, or small test models for `tiny`."""
    from diffusers import (
        AutoencoderKLTemporalDecoder,
        EulerDiscreteScheduler,
        UNetSpatioTemporalConditionModel,
    )

    from training.model.tiny import SCHEDULER_CONFIG, build_tiny_components

    if preset == "tiny":
        return SvdParts(*build_tiny_components().values())
    vae = AutoencoderKLTemporalDecoder(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        layers_per_block=2,
    )
    shared_config = {"num_attention_heads": 16, "patch_size": 14}
    clip_config = transformers.CLIPVisionConfig(
        hidden_size=1280, intermediate_size=5120, num_hidden_layers=32, projection_dim=1024, **shared_config
    )
    dino_config = transformers.Dinov2Config(
        hidden_size=1024, num_hidden_layers=24, image_size=518, **shared_config
    )
    with torch.device("cpu"):
        scheduler = EulerDiscreteScheduler(**SCHEDULER_CONFIG)
    return SvdParts(
        UNetSpatioTemporalConditionModel(),
        vae.eval(),
        transformers.CLIPVisionModelWithProjection(clip_config).eval(),
        transformers.Dinov2Model(dino_config).eval(),
        scheduler,
    )
