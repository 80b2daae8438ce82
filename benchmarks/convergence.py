"""Whether the smallest video model, `--preset tiny`, learns to follow a pose and to keep a person's colors.

The model animates a reference image of a person with the driving pose, which comes from another clip.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import default_collate

from benchmarks.common import measure_cost, report_metric
from tiktok3k.body import parts
from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.cli import run_command
from tiktok3k.synthetic.datasets import AnnotatedFrames, iter_ground_truth_frames, write_shards
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.geometry import Size
from training.animate.generation import load_sampler
from training.config import TrainingConfig
from training.model.components import normalize_pixels
from training.model.loss import compute_denoising_loss, sample_noise_and_dropout
from training.model.sampler import VideoSampler
from training.model.sampling_config import SamplingConfig
from training.train import run_train
from training.trainer.data_loader import open_stream
from training.trainer.run_directory import TrainingRun

SIZE = Size(64, 96)
TRAIN_CLIP_COUNT = 300
TEST_CLIP_COUNT = 24
_CLIP_FRAME_COUNT = 12
_FPS = 4
_SUPERSAMPLING_FACTOR = 3
_SHIRT_COLOR_COUNT = 6
_MEAN_SHADING = 0.88
"""The brightness of a rendered shirt, relative to its base color."""
_FOREGROUND_THRESHOLD = 60
"""A pixel is foreground if one of its uint8 channels differs from the background by more than this."""
_PREVIEW_SAMPLE_COUNT = 8

Sample = dict[str, Any]


def main(output_directory: Path, steps: int = 2400, autoencoder_steps: int = 1800) -> None:
    """Write synthetic shards to OUTPUT_DIRECTORY, train there, and evaluate on held-out dancers.

    It also writes learning.png, whose rows are the reference, the driving pose and the generated frame.
    """
    dataset, run_directory = output_directory / "dataset", output_directory / "run"
    if not dataset.exists():
        _write_dataset(dataset)
    config = TrainingConfig(
        preset="tiny",
        height=SIZE.height,
        width=SIZE.width,
        frames=2,
        batch_size=4,
        ema_decay=0.99,
        learning_rate=2e-3,
        steps=steps,
        autoencoder_steps=autoencoder_steps,
        save_every=500,
        validate_every=500,
    )
    cost = measure_cost(lambda: run_train(str(dataset), out=run_directory, config_options=config))
    report_metric("Training", cost.wall_s / 60, max_value=30, unit=" min")

    sampler = load_sampler(TrainingRun.from_directory(run_directory))
    stream = open_stream({dataset: 1}, "test", sampler.config)
    samples = [stream.get_sample(index) for index in range(4 * TEST_CLIP_COUNT)]
    driving_samples = samples[1:] + samples[:1]
    report_metric("Autoencoder PSNR", _compute_autoencoder_psnr(sampler, samples[0]), unit=" dB")
    matched_loss, mismatched_loss = (
        np.mean([_compute_loss(sampler, *pair) for pair in zip(samples, pose_samples, strict=True)])
        for pose_samples in (samples, driving_samples)
    )
    report_metric(
        f"Loss reduction from the correct pose ({matched_loss:.3f} against {mismatched_loss:.3f})",
        100 * (1 - matched_loss / mismatched_loss),
        min_value=25,
        unit="%",
    )
    pairs = list(zip(samples, driving_samples, strict=True))[:TEST_CLIP_COUNT]
    _evaluate_generated_frames(sampler, pairs, output_directory / "learning.png")


def _evaluate_generated_frames(
    sampler: VideoSampler, pairs: list[tuple[Sample, Sample]], preview_path: Path
) -> None:
    """Animate the reference of each pair's first sample with the pose of its second, and report metrics."""
    shirt_colors = [SyntheticDancer(seed).get_part_color("torso") for seed in range(_SHIRT_COLOR_COUNT)]
    shirt_colors = np.array(shirt_colors) * _MEAN_SHADING
    driving_ious, reference_ious, shirt_matches, preview_columns = [], [], [], []
    for sample, driving_sample in pairs:
        poses = sampler.encode_pose_maps([{name: driving_sample[name] for name in MAP_NAMES}])
        latents = sampler.sample_latents(sample["reference"], poses, SamplingConfig(), quiet=True)
        generated = next(sampler.decode_frames(latents))
        seed = int(sample["clip_id"])
        background = _render_supersampled(SyntheticScene(seed, [], SIZE), 0)
        foreground = np.abs(generated.astype(int) - background).max(-1) > _FOREGROUND_THRESHOLD
        driving_ious.append(_compute_mask_iou(foreground, driving_sample))
        reference_ious.append(_compute_mask_iou(foreground, sample))
        shirt_color = generated[driving_sample["seg"][0, 0] == parts.INDEX["torso"]].mean(0)
        nearest_color_index = np.linalg.norm(shirt_colors - shirt_color, axis=1).argmin()
        shirt_matches.append(nearest_color_index == seed % _SHIRT_COLOR_COUNT)
        inputs = [
            image.permute(1, 2, 0).numpy() for image in (sample["reference"], driving_sample["normal"][0])
        ]
        preview_columns.append(np.vstack([*inputs, generated]))
    report_metric("Foreground IoU with the driving pose", np.mean(driving_ious))
    report_metric("Foreground IoU with a pose from the reference's clip", np.mean(reference_ious))
    report_metric(
        f"Shirt color matches the reference, of {_SHIRT_COLOR_COUNT} colors",
        100 * np.mean(shirt_matches),
        unit="%",
    )
    preview = cv2.resize(np.hstack(preview_columns[:_PREVIEW_SAMPLE_COUNT]), None, fx=1.5, fy=1.5)
    cv2.imwrite(str(preview_path), preview[..., ::-1])


def _write_dataset(dataset: Path) -> None:
    """Write one clip per dancer. The clip id is the seed of the dancer and of the background."""
    centers = np.random.default_rng(0).uniform(0.35, 0.65, TRAIN_CLIP_COUNT + TEST_CLIP_COUNT)
    clips = {
        str(seed): _iter_frames(SyntheticScene(seed, [SyntheticDancer(seed, center_x, height=0.8)], SIZE))
        for seed, center_x in enumerate(centers)
    }
    write_shards(
        dataset, clips, _FPS, lambda clip_id: ("train" if int(clip_id) < TRAIN_CLIP_COUNT else "test", {})
    )


def _iter_frames(scene: SyntheticScene) -> AnnotatedFrames:
    for index, (_, annotations) in enumerate(iter_ground_truth_frames(scene, _CLIP_FRAME_COUNT, _FPS)):
        yield YuvImage.from_rgb(_render_supersampled(scene, index / _FPS)), annotations


def _render_supersampled(scene: SyntheticScene, time_s: float) -> np.ndarray:
    """Render an RGB frame with antialiasing, since a camera would blur the floor's thin lines."""
    rgb = replace(scene, size=SIZE.scale_by(_SUPERSAMPLING_FACTOR)).render_frame(time_s)[0]
    return cv2.resize(rgb, SIZE, interpolation=cv2.INTER_AREA)


def _compute_mask_iou(mask: np.ndarray, sample: Sample) -> float:
    person_mask = sample["seg"][0, 0].numpy() > 0
    return (mask & person_mask).sum() / (mask | person_mask).sum()


def _compute_autoencoder_psnr(sampler: VideoSampler, sample: Sample) -> float:
    frozen, pixels = sampler.frozen, normalize_pixels(sample["rgb"])
    latents = frozen.encode_posterior(pixels)[0] * frozen.vae.config.scaling_factor
    return -10 * ((frozen.decode_latents(latents) - pixels) / 2).square().mean().log10().item()


@torch.no_grad()
def _compute_loss(sampler: VideoSampler, sample: Sample, pose_sample: Sample) -> float:
    """Return the loss of `sample` with the pose of `pose_sample`, at the sample's training noise level."""
    batch = default_collate([{**sample, **{name: pose_sample[name] for name in MAP_NAMES}}])
    noise_level = sample_noise_and_dropout(sampler.config, sample["number"])[0]
    return compute_denoising_loss(sampler.model, sampler.frozen, batch, sampler.config, noise_level).item()


if __name__ == "__main__":
    run_command("python -m benchmarks.convergence", main)
