"""The denoising loss of Stable Video Diffusion (SVD). Its randomness depends only on seed and sample index.

The conditions are the reference image of the person, as VAE latents and as cross-attention (appearance)
tokens from CLIP and DINOv2, and the pose maps: images of the skeleton and of `DENSE_MAPS` (body parts, depth
and normals). `h` and `w` are the latent height and width.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiktok3k.body.annotations import MAP_NAMES
from training.config import TrainingConfig
from training.model.components import FrozenComponents, normalize_pixels
from training.model.denoiser import NOISE_AUG_STRENGTH
from training.model.pose import DENSE_MAPS

LOG_SIGMA_MEAN = 0.7
LOG_SIGMA_STD = 1.6
"""The log-normal distribution of the noise level."""
_RNG_STREAM_ID = 7
"""Separates these random numbers from those that the data loader derives from the same seed."""
_MAX_NOISE_SEED = 2**62


class SampleRandomness(NamedTuple):
    """The random choices for one training sample."""

    sigma: float
    """The noise level."""
    condition_mask: list[bool]
    """Whether to keep the reference latents, the appearance tokens, the pose, and each of `DENSE_MAPS`."""
    noise_seed: int


def sample_noise_and_dropout(config: TrainingConfig, sample_index: int) -> SampleRandomness:
    """Draw a log-normal noise level, and the condition dropout that classifier-free guidance needs."""
    rng = np.random.default_rng([config.seed, _RNG_STREAM_ID, sample_index])
    sigma = np.exp(rng.normal(LOG_SIGMA_MEAN, LOG_SIGMA_STD))

    # [0, p) drops the appearance tokens, [p, 2p) all conditions, and [2p, 3p) the reference latents.
    uniform, p = rng.random(), config.condition_dropout
    keep_latents = not p <= uniform < 3 * p
    keep_appearance = uniform >= 2 * p
    keep_pose = not p <= uniform < 2 * p
    keep_dense_maps, *keep_each_map = (rng.random(1 + len(DENSE_MAPS)) >= config.map_dropout).tolist()
    map_mask = [keep_dense_maps and keep_map for keep_map in keep_each_map]

    condition_mask = [keep_latents, keep_appearance, keep_pose, *map_mask]
    return SampleRandomness(float(sigma), condition_mask, int(rng.integers(_MAX_NOISE_SEED)))


def compute_denoising_loss(
    model: Callable[..., Tensor],
    frozen: FrozenComponents,
    batch: Mapping[str, Any],
    config: TrainingConfig,
    sigma: float | None = None,
) -> Tensor:
    """Return the scalar v-prediction loss of `batch`, which holds collated training samples.

    Passing `sigma` fixes the noise level and disables condition dropout, for validation.
    """
    device, batch_size = batch["rgb"].device, len(batch["rgb"])

    # 1. Draw each sample's noise level, condition dropout and noise seed.
    sample_indices = batch["number"].tolist()  # positions in the training stream
    draws = [sample_noise_and_dropout(config, sample_index) for sample_index in sample_indices]
    sigmas = torch.tensor([draw.sigma if sigma is None else sigma for draw in draws], device=device)
    sigmas = sigmas.view(-1, 1, 1, 1, 1)
    condition_mask = torch.tensor([draw.condition_mask for draw in draws], device=device).float()
    if sigma is not None:
        condition_mask = torch.ones_like(condition_mask)
    latent_mask, appearance_mask, pose_mask, map_mask = condition_mask.split([1, 1, 1, len(DENSE_MAPS)], 1)
    generators = [torch.Generator(device).manual_seed(draw.noise_seed) for draw in draws]

    def sample_noise_like(tensor: Tensor) -> Tensor:
        shape = tensor.shape[1:]
        return torch.stack(
            [torch.randn(shape, generator=generator, device=device) for generator in generators]
        )

    # 2. Preprocess the reference. This synchronizes with the GPU, so it precedes the VAE; CLIP's many small
    # kernels are then queued while the VAE runs.
    reference = normalize_pixels(batch["reference"])  # [batch, 3, height, width]
    clip_pixels, dino_pixels = frozen.preprocess_reference(reference)

    # 3. Encode the reference and the target frames together.
    augment_pixels = config.reference_noise == "pixels"
    noisy_reference = reference + NOISE_AUG_STRENGTH * sample_noise_like(reference) * augment_pixels
    images = torch.cat([noisy_reference[:, None], normalize_pixels(batch["rgb"])], 1)
    mean, std = (  # each [batch, 1 + frames, 4, h, w]
        moment.unflatten(0, (batch_size, -1)) for moment in frozen.encode_posterior(images.flatten(0, 1))
    )
    target_latents = (mean + std * sample_noise_like(mean))[:, 1:] * frozen.vae.config.scaling_factor
    reference_latents = mean[:, :1].expand_as(target_latents)  # SVD omits `scaling_factor` here
    if not augment_pixels:
        reference_latents = reference_latents + NOISE_AUG_STRENGTH * sample_noise_like(target_latents)

    # 4. Add noise, and precondition the input as in EDM (Karras et al., 2022).
    noise = sample_noise_like(target_latents)  # [batch, frames, 4, h, w]
    noisy_std = (sigmas**2 + 1).sqrt()
    sample = torch.cat(  # [batch, frames, 8, h, w]
        [(target_latents + sigmas * noise) / noisy_std, reference_latents * latent_mask.view_as(sigmas)], 2
    )
    timesteps = sigmas.flatten().log() / 4

    # 5. Predict the velocity. Its MSE equals EDM's weighted error of the denoised latents, without the
    # risk of overflow.
    pose_maps = {name: batch[name] for name in MAP_NAMES}
    clip_embeds, dino_embeds = frozen.embed_reference(clip_pixels, dino_pixels)
    with frozen.runtime.enable_autocast():
        prediction = model(
            sample, timesteps, clip_embeds, dino_embeds, pose_maps, appearance_mask, pose_mask, map_mask
        )
    return F.mse_loss(prediction.float(), (noise - sigmas * target_latents) / noisy_std)
