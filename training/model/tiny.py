"""A randomly initialized model with Stable Video Diffusion's (SVD) classes and files, sized for a CPU."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLTemporalDecoder, EulerDiscreteScheduler, UNetSpatioTemporalConditionModel
from diffusers.models.resnet import SpatioTemporalResBlock
from torch import Tensor
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection, Dinov2Config, Dinov2Model
from transformers.utils.logging import disable_progress_bar

from tiktok3k.diagnostics.progress import create_progress_bar
from training.config import VAE_SCALE_FACTOR
from training.model.components import IMAGE_ENCODER_SIZE, normalize_pixels, patch_group_norms

SCHEDULER_CONFIG = {
    "prediction_type": "v_prediction",
    "timestep_type": "continuous",
    "timestep_spacing": "leading",
    "use_karras_sigmas": True,
    "sigma_min": 0.002,
    "sigma_max": 700.0,
    "steps_offset": 1,
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
}
"""The config of SVD's scheduler."""

# Hyperparameters of VAE training.
_ADAM_BETAS = (0.9, 0.95)
_MAX_LEARNING_RATE = 2e-3
_WARMUP_FRACTION = 0.15
_EXTRA_SCHEDULE_STEPS = 10
"""Lengthens the learning rate schedule, which would otherwise end at a rate near 0."""
_MAX_GRAD_NORM = 0.5
_POSTERIOR_LOG_VARIANCE = -10
_LATENT_NOISE_STD = 0.05
"""Makes the decoder robust to the UNet's prediction errors."""
_LATENT_PENALTY_WEIGHT = 1e-3
_INITIAL_CHROMA_WEIGHT = 0.1
_CHROMA_WEIGHT_DECAY = 0.3
"""The linear decrease over all steps, so the weight reaches 0 after a third of them."""
_CHROMA_SCALE = 3
_CHROMA_CHANNELS = slice(2)
"""The latent channels that are trained toward chroma: the differences between the RGB channels."""


def write_tiny_base(
    output_directory: Path, seed: int = 0, image_batches: Iterable[Tensor] = (), step_count: int = 0
) -> None:
    """Save the model, after training its VAE for `step_count` batches of uint8 [batch, 3, height, width]."""
    torch.manual_seed(seed)
    disable_progress_bar()
    components = build_tiny_components()
    if step_count:
        _train_vae(patch_group_norms(components["vae"]), image_batches, step_count)
    for name, component in components.items():
        component.save_pretrained(output_directory / name)


def build_tiny_components() -> dict[str, Any]:
    """Return the components by subdirectory name."""
    vision_encoder_config = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": IMAGE_ENCODER_SIZE,
        "patch_size": 56,
    }
    return {
        "unet": UNetSpatioTemporalConditionModel(
            # With 32 channels, one per group, GroupNorm would remove the time embedding and color.
            block_out_channels=(64, 64),
            down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
            up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
            layers_per_block=1,
            num_attention_heads=2,
            cross_attention_dim=32,
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=24,
            num_frames=8,
        ),
        "vae": AutoencoderKLTemporalDecoder(
            block_out_channels=(32,) * 4, down_block_types=("DownEncoderBlock2D",) * 4, layers_per_block=1
        ),
        "image_encoder": CLIPVisionModelWithProjection(
            CLIPVisionConfig(intermediate_size=32, projection_dim=32, **vision_encoder_config)
        ),
        "dino": Dinov2Model(Dinov2Config(mlp_ratio=1, **vision_encoder_config)),
        "scheduler": EulerDiscreteScheduler(**SCHEDULER_CONFIG),
    }


def _train_vae(vae: Any, image_batches: Iterable[Tensor], step_count: int) -> None:
    with torch.no_grad():  # a nearly deterministic posterior: these output channels are its log-variance
        vae.quant_conv.weight[vae.config.latent_channels :] = 0
        vae.quant_conv.bias[vae.config.latent_channels :] = _POSTERIOR_LOG_VARIANCE
    _disable_temporal_layers(vae)
    parameters = [parameter for parameter in vae.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, betas=_ADAM_BETAS)
    lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        _MAX_LEARNING_RATE,
        step_count + _EXTRA_SCHEDULE_STEPS,
        pct_start=_WARMUP_FRACTION,
        cycle_momentum=False,
    )
    batches = create_progress_bar(
        islice(image_batches, step_count), description="Autoencoder", unit="step", total=step_count
    )
    for step, batch in enumerate(batches):
        images = normalize_pixels(batch)
        latents = vae.encode(images.contiguous(memory_format=torch.channels_last)).latent_dist.mean
        noisy_latents = latents + _LATENT_NOISE_STD * torch.randn_like(latents)
        reconstruction = vae.decode(noisy_latents, num_frames=1).sample
        _compute_vae_loss(images, latents, reconstruction, step, step_count).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), _MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        lr_scheduler.step()
    vae.register_to_config(scaling_factor=1 / latents.std().item())


def _compute_vae_loss(
    images: Tensor, latents: Tensor, reconstruction: Tensor, step: int, step_count: int
) -> Tensor:
    error = reconstruction - images  # [batch, 3, height, width]
    loss = error.square().mean() + error.diff(dim=1).square().mean()
    loss = loss + _LATENT_PENALTY_WEIGHT * latents.square().mean()
    # Without this term, all four latent channels encode luminance. It initially regresses two to chroma.
    chroma = F.avg_pool2d(images, VAE_SCALE_FACTOR).diff(dim=1)  # [batch, 2, h, w]
    chroma_weight = max(_INITIAL_CHROMA_WEIGHT - _CHROMA_WEIGHT_DECAY * step / step_count, 0)
    return loss + chroma_weight * (latents[:, _CHROMA_CHANNELS] - _CHROMA_SCALE * chroma).square().mean()


@torch.no_grad()
def _disable_temporal_layers(vae: Any) -> None:
    """Freeze the decoder's temporal layers as identities, because it is trained on single frames."""
    vae.decoder.time_conv_out.weight.zero_()[:, :, 1, 0, 0] = torch.eye(3)
    for name, parameter in vae.named_parameters():
        if "temporal_res_block.conv2" in name:
            parameter.zero_()
        parameter.requires_grad_("temporal" not in name and "time_" not in name)
    for block in vae.modules():
        if isinstance(block, SpatioTemporalResBlock):  # skip computing the identity
            block.forward = partial(_run_spatial_block, block)


def _run_spatial_block(block: Any, hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    return block.spatial_res_block(hidden_states, None)
