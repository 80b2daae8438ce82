"""Generation of videos of any length, by jointly denoising overlapping context windows.

A context window is as many frames as the UNet was trained on. The reference image shows the person to
animate. Pose maps are images of each frame's skeleton and `DENSE_MAPS` (body parts, depth and normals), and
pose features are their CNN encoding. `h` and `w` are the latent height and width. `clip_*` refers to the
CLIP image encoder.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tiktok3k.diagnostics.progress import create_progress_bar
from training.config import TrainingConfig
from training.model.components import FrozenComponents, normalize_pixels
from training.model.denoiser import NOISE_AUG_STRENGTH, DancerDenoiser
from training.model.pose import DENSE_MAPS
from training.model.sampling_config import SamplingConfig

DECODE_FRAME_COUNT = 8
"""Frames that the VAE decodes at once, at about 1 GB each."""
_DECODE_CONTEXT_FRAME_COUNT = 1
"""Frames on each side of a chunk that are decoded and discarded, to avoid discontinuities between chunks."""


@dataclass(frozen=True)
class VideoSampler:
    """The inference pipeline: `encode_pose_maps`, then `sample_latents`, then `decode_frames`."""

    model: DancerDenoiser
    frozen: FrozenComponents
    """The VAE, the image encoders and the scheduler."""
    config: TrainingConfig

    @torch.no_grad()
    def encode_pose_maps(self, chunks: Iterable[Mapping[str, Tensor]]) -> Tensor:
        """Return the pose features, [frames, pose_channels, h, w], on the CPU: a long video has gigabytes.

        Each chunk holds every pose map for consecutive frames, as [chunk_frames, channels, height, width].
        """
        pose_features = []
        for chunk in chunks:
            # A mask value of 1 enables that map.
            map_mask = torch.ones((len(chunk["skeleton"]), len(DENSE_MAPS)), device=self._device)
            pose_maps = {name: maps.to(self._device) for name, maps in chunk.items()}
            # Each frame is encoded once and chunks differ in length, so compiling costs more than it saves.
            with self.frozen.runtime.enable_autocast(), torch.compiler.set_stance("force_eager"):
                pose_features.append(self.model.pose(pose_maps, map_mask).cpu())
        return torch.cat(pose_features)

    @torch.no_grad()
    def sample_latents(
        self, reference: Tensor, pose_features: Tensor | None, sampling: SamplingConfig, quiet: bool = False
    ) -> Tensor:
        """Run the denoising loop, and return the latents, [frames, 4, h, w].

        Args:
            reference: The reference image, uint8 [3, height, width].
            pose_features: The result of `encode_pose_maps`. None generates one window without pose.
            sampling: The step count, guidance scale, window overlap and seed.
            quiet: Hide the progress bar.
        """
        device, scheduler = self._device, self.frozen.scheduler
        frame_count = self.config.frames if pose_features is None else len(pose_features)
        window_length = min(self.config.frames, frame_count)
        generator = torch.Generator().manual_seed(sampling.seed)

        # 1. Encode the reference image.
        encoder_hidden_states, reference_latents = self._encode_reference(reference, generator)
        latent_shape = reference_latents.shape[1:]
        encoder_hidden_states = _prepend_unconditional(encoder_hidden_states)  # [2, tokens, clip_dim]
        reference_latents = _prepend_unconditional(reference_latents.expand(1, window_length, -1, -1, -1))

        # 2. Prepare the latents. The initial noise repeats every `window_length` frames.
        scheduler.set_timesteps(sampling.sampling_steps, device=device)
        noise = torch.randn((window_length, *latent_shape), generator=generator).to(device)
        latents = noise[torch.arange(frame_count) % window_length] * scheduler.init_noise_sigma

        # 3. Denoise. Overlapping predictions are blended with triangular weights, [window_length, 1, 1, 1].
        ramp = (2 * torch.arange(window_length, device=device).view(-1, 1, 1, 1) + 1) / window_length
        blend_weights = torch.minimum(ramp, 2 - ramp)
        for timestep in create_progress_bar(
            scheduler.timesteps, description="Generating", unit="step", quiet=quiet
        ):
            scaled_latents = scheduler.scale_model_input(latents, timestep)
            prediction_sum = torch.zeros_like(latents)
            weight_sum = torch.zeros_like(latents[:, :1, :1, :1])
            for window in compute_context_windows(frame_count, window_length, sampling.overlap):
                sample = torch.cat(  # [2, window_length, 8, h, w]
                    [scaled_latents[window].expand(2, -1, -1, -1, -1), reference_latents], 2
                )
                with self.frozen.runtime.enable_autocast():
                    pose_residual = (
                        None if pose_features is None else self._project_pose(pose_features[window])
                    )
                    unconditional, conditional = self.model.run_unet(  # each [window_length, 4, h, w]
                        sample, timestep, encoder_hidden_states, pose_residual
                    ).float()
                prediction = unconditional + sampling.guidance * (conditional - unconditional)
                prediction_sum[window] += blend_weights * prediction
                weight_sum[window] += blend_weights
            latents = scheduler.step(prediction_sum / weight_sum, timestep, latents).prev_sample
        return latents

    def decode_frames(self, latents: Tensor) -> Iterator[np.ndarray]:
        """Decode `latents`, [frames, 4, h, w], in chunks. Yield RGB frames, uint8 [height, width, 3]."""
        frame_count = len(latents)
        input_length = min(DECODE_FRAME_COUNT, frame_count)  # constant, so there is one compiled graph
        stride = (
            frame_count if input_length == frame_count else input_length - 2 * _DECODE_CONTEXT_FRAME_COUNT
        )
        for start in range(0, frame_count, stride):
            input_start = min(max(start - _DECODE_CONTEXT_FRAME_COUNT, 0), frame_count - input_length)
            frames = self.frozen.decode_latents(latents[input_start : input_start + input_length])
            frames = frames[start - input_start :][:stride].float()  # [stride, 3, height, width]
            frames = (frames * 127.5 + 128).clamp(0, 255).byte()  # the extra 0.5 makes truncation round
            yield from frames.permute(0, 2, 3, 1).contiguous().cpu().numpy()

    def _encode_reference(self, reference: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return `encoder_hidden_states`, [1, tokens, clip_dim], and the reference latents, [1, 4, h, w]."""
        image = normalize_pixels(reference[None]).to(self._device)
        clip_embeds, dino_embeds = self.frozen.embed_reference(*self.frozen.preprocess_reference(image))
        with self.frozen.runtime.enable_autocast():
            encoder_hidden_states = self.model.fuse_appearance_tokens(clip_embeds, dino_embeds)
        noise = NOISE_AUG_STRENGTH * torch.randn(image.shape, generator=generator).to(self._device)
        mean, _ = self.frozen.encode_posterior(image + noise * (self.config.reference_noise == "pixels"))
        return encoder_hidden_states, mean

    def _project_pose(self, pose_features: Tensor) -> Tensor:
        """Return the residual for the UNet's `conv_in` output, [2 * window_length, 320, h, w]."""
        return _prepend_unconditional(self.model.pose.out(pose_features.to(self._device, non_blocking=True)))

    @property
    def _device(self) -> torch.device:
        return self.frozen.runtime.device


def compute_context_windows(frame_count: int, window_length: int, overlap: int) -> list[slice]:
    """Cover the frames with windows that share `overlap` frames. The last two may share more."""
    last_start = frame_count - window_length
    starts = [*range(0, last_start, max(window_length - overlap, 1)), last_start]
    return [slice(start, start + window_length) for start in starts]


def _prepend_unconditional(condition: Tensor) -> Tensor:
    """Double the batch for classifier-free guidance: zeros (unconditional), then `condition`."""
    return torch.cat([torch.zeros_like(condition), condition])
