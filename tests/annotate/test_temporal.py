"""Keypoint smoothing, depth alignment and quality metrics."""

import numpy as np
import pytest

from annotate.quality import BODY_KEYPOINT_INDICES, QualityAccumulator, check_quality, compute_jitter
from annotate.temporal.depth_alignment import DepthAligner
from annotate.temporal.keypoint_smoothing import smooth_keypoints
from tests.support import create_solo_scene
from tiktok3k.body.annotations import FrameAnnotations
from tiktok3k.body.keypoints import FLIP_INDICES, INDEX
from tiktok3k.errors import InputError
from tiktok3k.synthetic.scene import SyntheticDancer
from tiktok3k.video.geometry import Size

WRIST = INDEX["left_wrist"]


def compute_ground_truth(seed):
    dancer = SyntheticDancer(seed)
    return np.array([dancer.compute_keypoints(index / 30, Size(576, 1024)) for index in range(150)])


def add_noise(ground_truth, noise_std_px):
    return ground_truth + np.float32(
        np.random.default_rng(0).normal(0, noise_std_px, ground_truth.shape) * [1, 1, 0]
    )


def compute_mean_error(actual, ground_truth):
    return np.linalg.norm((actual - ground_truth)[:, BODY_KEYPOINT_INDICES, :2], axis=-1).mean()


@pytest.mark.parametrize(("seed", "noise_std_px"), [(1, 1), (2, 2), (3, 5)])
def test_smooth_keypoints_reduces_jitter_and_error(seed, noise_std_px):
    ground_truth = compute_ground_truth(seed)
    raw = add_noise(ground_truth, noise_std_px)
    smoothed = smooth_keypoints(raw, 30)
    assert compute_jitter(smoothed) < compute_jitter(raw) / 3
    assert compute_mean_error(smoothed, ground_truth) < 0.7 * compute_mean_error(raw, ground_truth)


@pytest.mark.parametrize("frequency_hz", [3, 5])
def test_smooth_keypoints_preserves_amplitude_and_phase_of_fast_motion(frequency_hz):
    ground_truth = compute_ground_truth(1)
    wave = np.sin(2 * np.pi * frequency_hz * np.arange(150) / 30) * (np.arange(150) >= 90)
    ground_truth[:, WRIST, 0] = 300 + 60 * wave
    offsets = smooth_keypoints(add_noise(ground_truth, 2), 30)[:, WRIST, 0] - 300
    assert offsets @ wave / (wave @ wave) == pytest.approx(60, rel=0.05)


def test_smooth_keypoints_repairs_short_swaps_and_gaps_only():
    ground_truth = compute_ground_truth(2)
    raw = add_noise(ground_truth, 1)
    legs = [
        INDEX[f"{side}_{name}"]
        for side in ("left", "right")
        for name in ("hip", "knee", "ankle", "heel", "big_toe")
    ]
    raw[40:44, legs] = raw[40:44, FLIP_INDICES[legs]]
    raw[70:73, WRIST] = raw[100:130, WRIST] = 0
    smoothed = smooth_keypoints(raw, 30)
    assert compute_mean_error(smoothed[40:44], ground_truth[40:44]) < 1.5
    assert np.abs(smoothed[70:73, WRIST, :2] - ground_truth[70:73, WRIST, :2]).max() < 8
    assert smoothed[70:73, WRIST, 2].min() >= 0.3
    assert not smoothed[100:130, WRIST].any()


def test_depth_aligner_removes_scale_and_shift_jitter():
    scene, rng, aligner = create_solo_scene(1), np.random.default_rng(0), DepthAligner()
    ground_truth, observed = [], []
    for index in range(45):
        annotations = scene.render_ground_truth(index / 30)[1]
        ground_truth.append([annotations.depth[annotations.seg > 0].min(), annotations.depth.max()])
        depth = annotations.depth * rng.normal(1, 0.06) + rng.normal(0, 0.1)
        aligner.add_frame(FrameAnnotations(annotations.skeleton, annotations.seg, depth, annotations.normal))
        observed.append([depth[annotations.seg > 0].min(), depth[annotations.seg > 0].max()])
    raw_jitter, aligned_jitter = (
        np.abs(np.diff(x - np.array(ground_truth), axis=0)).mean()
        for x in (observed, aligner.align_ranges(np.array(observed), 30))
    )
    assert aligned_jitter < raw_jitter / 10


def test_quality_accepts_ground_truth_and_rejects_missing_detections():
    quality, scene = QualityAccumulator(("skeleton", "seg", "depth", "normal")), create_solo_scene(1)
    for index in range(5):
        quality.add_frame(annotations := scene.render_ground_truth(index / 30)[1])
    metrics = quality.compute_metrics(compute_ground_truth(1), compute_ground_truth(1))
    assert min(metrics["keypoints_in_mask"], metrics["normals_agree_with_depth"]) > 0.85
    assert metrics["mask_flicker"] < 0.02
    quality.add_frame(FrameAnnotations.create_empty(0 * annotations.skeleton, annotations.seg.shape))
    with pytest.raises(InputError, match="found in only 83%"):
        check_quality(quality.compute_metrics(compute_ground_truth(1), compute_ground_truth(1)))
