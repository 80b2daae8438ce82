"""Loads Stable Video Diffusion (SVD) and DINOv2, and runs the parts that stay frozen.

The reference is the image of the person to animate. `h` and `w` are the latent height and width.
`DancerDenoiser` is the trainable part: SVD's UNet, conditioned on the reference and on poses. `--preset tiny`
is a small model for CPUs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLTemporalDecoder, EulerDiscreteScheduler, UNetSpatioTemporalConditionModel
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.pipelines.stable_video_diffusion.pipeline_stable_video_diffusion import (
    _resize_with_antialiasing,
)
from torch import Tensor, nn
from transformers import CLIPVisionModelWithProjection, Dinov2Model
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from tiktok3k.models.loading import IMAGENET_MEAN, IMAGENET_STD, load_frozen_model
from tiktok3k.models.runtime import Runtime
from training.config import TrainingConfig
from training.model.blocks import optimize_blocks
from training.model.denoiser import DancerDenoiser
from training.model.weights import fetch_pretrained_weights

IMAGE_ENCODER_SIZE = 224
"""The input height and width of CLIP and DINOv2."""
_MAX_VAE_BATCH_SIZE = 4


@dataclass(frozen=True)
class FrozenComponents:
    """The VAE, image encoders and scheduler. Images are float [batch, 3, height, width] in [-1, 1]."""

    vae: Any
    clip: Any
    dino: Any | None
    """DINOv2. None with `--clip-only`, which encodes the reference with CLIP alone."""
    scheduler: Any
    runtime: Runtime

    @torch.no_grad()
    def preprocess_reference(self, reference: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pixel values for CLIP and for DINOv2, each [batch, 3, 224, 224]."""
        size = (IMAGE_ENCODER_SIZE, IMAGE_ENCODER_SIZE)
        clip_pixels = _resize_with_antialiasing(reference, size)
        dino_pixels = F.interpolate(reference, size, mode="bicubic", antialias=True)
        return (
            _standardize_channels(clip_pixels, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD).to(self.clip.dtype),
            _standardize_channels(dino_pixels, IMAGENET_MEAN, IMAGENET_STD).to(self.clip.dtype),
        )

    @torch.no_grad()
    def embed_reference(self, clip_pixels: Tensor, dino_pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the float32 embeddings: CLIP's [batch, 1, clip_dim], DINOv2's [batch, tokens, dino_dim]."""
        clip_embeds = self.clip(clip_pixels).image_embeds[:, None].float()
        dino_embeds = None if self.dino is None else self.dino(dino_pixels).last_hidden_state.float()
        return clip_embeds, dino_embeds

    @torch.no_grad()
    def encode_posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior's mean and std, each float32 [batch, 4, h, w], before `scaling_factor`."""
        # Chunks of equal size share one compiled graph.
        chunk_size = max(size for size in range(1, _MAX_VAE_BATCH_SIZE + 1) if len(images) % size == 0)
        chunks = images.to(self.vae.dtype, memory_format=torch.channels_last).split(chunk_size)
        moments = torch.cat([self.vae.encode(chunk).latent_dist.parameters for chunk in chunks])
        posterior = DiagonalGaussianDistribution(moments.float())
        return posterior.mean, posterior.std

    @torch.no_grad()
    def decode_latents(self, latents: Tensor) -> Tensor:
        """Decode the scaled latents of consecutive frames, [frames, 4, h, w], to images."""
        latents = latents / self.vae.config.scaling_factor
        latents = latents.to(self.vae.dtype, memory_format=torch.channels_last)
        return self.vae.decode(latents, num_frames=len(latents)).sample


def load_svd(
    config: TrainingConfig, run_directory: Path, runtime: Runtime, training: bool = True
) -> tuple[DancerDenoiser, FrozenComponents]:
    """Load the pretrained models and pass them to `assemble_models`."""
    svd_directory, dino_directory = fetch_pretrained_weights(config, run_directory)
    return assemble_models(
        UNetSpatioTemporalConditionModel.from_pretrained(svd_directory / "unet"),
        patch_group_norms(AutoencoderKLTemporalDecoder.from_pretrained(svd_directory / "vae")),
        load_frozen_model(
            CLIPVisionModelWithProjection, svd_directory / "image_encoder", dtype=runtime.dtype
        ),
        load_frozen_model(Dinov2Model, dino_directory, dtype=runtime.dtype) if dino_directory else None,
        EulerDiscreteScheduler.from_pretrained(svd_directory / "scheduler"),
        config,
        runtime,
        training,
    )


def assemble_models(
    unet: Any,
    vae: Any,
    clip: Any,
    dino: Any | None,
    scheduler: Any,
    config: TrainingConfig,
    runtime: Runtime,
    training: bool,
) -> tuple[DancerDenoiser, FrozenComponents]:
    """Build the denoiser, freeze the other models, and move all of them to `runtime.device`.

    The denoiser is float32 if `training`, and `runtime.dtype` otherwise.
    """
    for module, dtype in ((vae, runtime.vae_dtype), (clip, runtime.dtype), (dino, runtime.dtype)):
        if module is not None:
            nn.Module.to(module.eval().requires_grad_(False), runtime.device, dtype)
    # Training encodes at every step and rarely decodes. Sampling encodes a single image.
    optimize_blocks(vae.encoder, replace(runtime, compiled=runtime.compiled and training))
    optimize_blocks(vae.decoder, replace(runtime, compiled=runtime.compiled and not training))
    torch.manual_seed(config.seed)
    model = DancerDenoiser(unet, dino.config.hidden_size if dino else None, config, runtime)
    model.to(runtime.device, torch.float32 if training else runtime.dtype)
    return model.train(training), FrozenComponents(vae, clip, dino, scheduler, runtime)


def patch_group_norms(vae: Any) -> Any:
    """Give a single group to each GroupNorm that has one group per channel, and return `vae`.

    The VAE class hard-codes 32 groups. With the 32 channels of `--preset tiny`, that removes color.
    """
    for module in vae.modules():
        if isinstance(module, nn.GroupNorm) and module.num_groups == module.num_channels:
            module.num_groups = 1
    return vae


def normalize_pixels(images: Tensor) -> Tensor:
    """Convert uint8 `images` to float32 in [-1, 1]."""
    return images.float() / 127.5 - 1


def _standardize_channels(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Standardize `images` in [-1, 1] with channel statistics that were measured in [0, 1]."""
    channel_mean, channel_std = (images.new_tensor(values).view(3, 1, 1) for values in (mean, std))
    return ((images + 1) / 2 - channel_mean) / channel_std
