"""The validation loss and the sample video.

The reference is the image of the person to animate, and a sigma is a diffusion noise level. Pose maps
(`MAP_NAMES`) are images of each frame's drawn keypoints (`skeleton`), body parts, depth and normals.
"""

import logging

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import default_collate

from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.shards.stream import ClipStream
from training.model.loss import compute_denoising_loss
from training.model.sampler import VideoSampler
from training.model.sampling_config import SamplingConfig
from training.trainer.metrics_logger import MetricsLogger

logger = logging.getLogger(__name__)

_SIGMAS = (0.3, 1.0, 3.0, 10.0)
_SAMPLE_COUNT = 8


def run_validation(
    sampler: VideoSampler, stream: ClipStream, metrics_logger: MetricsLogger, step: int
) -> None:
    """Log the validation loss and a sample video. Running out of memory here does not end the run."""
    try:
        # Validation has different tensor shapes, and runs too rarely to amortize compiling them.
        with torch.compiler.set_stance("force_eager"):
            metrics_logger.log_validation_loss(step, compute_validation_loss(sampler, stream))
            metrics_logger.log_video(step, generate_sample_video(sampler, stream))
    except torch.OutOfMemoryError:
        logger.warning("validation at step %d ran out of GPU memory; training continues", step)


@torch.no_grad()
def compute_validation_loss(sampler: VideoSampler, stream: ClipStream) -> float:
    """Return the mean loss over a fixed set of samples, with fixed noise and noise levels."""
    losses = []
    for sample_index in range(_SAMPLE_COUNT):
        batch = send_to_device(
            default_collate([stream.get_sample(sample_index)]), sampler.frozen.runtime.device
        )
        sigma = _SIGMAS[sample_index % len(_SIGMAS)]
        losses.append(
            compute_denoising_loss(sampler.model, sampler.frozen, batch, sampler.config, sigma).item()
        )
    return float(np.mean(losses))


def generate_sample_video(sampler: VideoSampler, stream: ClipStream) -> list[np.ndarray]:
    """Return frames that show the reference, skeleton, generated frame and ground truth side by side."""
    sample = stream.get_sample(0)
    pose_features = sampler.encode_pose_maps([{name: sample[name] for name in MAP_NAMES}])
    latents = sampler.sample_latents(sample["reference"], pose_features, SamplingConfig(), quiet=True)
    generated = sampler.decode_frames(latents)
    reference, skeleton, rgb = (
        sample[name].movedim(-3, -1).numpy() for name in ("reference", "skeleton", "rgb")
    )
    return [np.hstack([reference, *panels]) for panels in zip(skeleton, generated, rgb, strict=True)]
