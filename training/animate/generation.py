"""Loads a training run's checkpoint, and generates frames with it.

The model is a fine-tuned Stable Video Diffusion (SVD). The reference image shows the person to animate, and
pose maps are images of each frame's drawn keypoints (`skeleton`), body parts, depth and normals.
"""

import gc
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from tiktok3k.models.runtime import Runtime
from tiktok3k.shards.stream import convert_to_tensors
from training.model.components import load_svd
from training.model.sampler import VideoSampler
from training.model.sampling_config import SamplingConfig
from training.trainer.run_directory import TrainingRun
from training.trainer.state import load_weights


def load_sampler(run: TrainingRun, compile: bool = True, step: int | None = None) -> VideoSampler:
    """Load the checkpoint of `step`, by default the latest, for inference. EMA weights take precedence."""
    gc.collect()  # frees the GPU memory of the models that predicted the pose maps
    runtime = Runtime.select_for_diffusion(compile=compile)
    model, frozen = load_svd(run.config, run.directory, runtime, training=False)
    load_weights(model, run, step)
    return VideoSampler(model.eval().requires_grad_(False), frozen, run.config)


def generate_frames(
    sampler: VideoSampler,
    reference: np.ndarray,
    pose_chunks: Iterable[Mapping[str, np.ndarray]],
    sampling: SamplingConfig,
) -> Iterator[np.ndarray]:
    """Denoise the whole video, and return an iterator that decodes its frames, uint8 [height, width, 3].

    Args:
        sampler: The result of `load_sampler`.
        reference: The reference image, uint8 [height, width, 3].
        pose_chunks: The `skeleton`, `seg` (body parts), `depth` and `normal` images of consecutive frames,
            each [chunk_frames, height, width, channels].
        sampling: The options of the denoising loop.
    """
    reference_tensor = torch.from_numpy(reference.copy()).permute(2, 0, 1)
    pose_features = sampler.encode_pose_maps(map(convert_to_tensors, pose_chunks))
    return sampler.decode_frames(sampler.sample_latents(reference_tensor, pose_features, sampling))
