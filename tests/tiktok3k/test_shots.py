"""Shot detection on synthetic videos with known transitions."""

import cv2
import numpy as np
import pytest

from tests.support import FPS, SIZE, render_dance_frames
from tiktok3k.vision.shots.detector import ShotDetector, compute_thumbnail_size


@pytest.fixture(scope="module")
def shots():
    """The thumbnails of two different scenes, each uint8 [120, 160, 90, 3]."""
    size = compute_thumbnail_size(SIZE)
    first, second = (
        np.array(
            [cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in render_dance_frames(seed)]
        )
        for seed in (1, 2)
    )
    return first, np.roll(second, (-25, 20), (1, 2))  # all synthetic backgrounds have similar floor lines


def detect_shots(frames, fps=FPS):
    detector = ShotDetector(fps)
    for index, frame in enumerate(frames):
        detector.process_frame(np.ascontiguousarray(frame, np.uint8), index / fps)
    return detector.finalize_shots()


def detect_transitions(frames, fps=FPS):
    return detect_shots(frames, fps).transitions


def render_transition(first, second, kind, start, length):
    """Return the frames of a transition from `first` to `second` over [start, start + length)."""
    weights = ((np.arange(len(first)) - start + 1) / (length + 1)).clip(0, 1).reshape(-1, 1, 1, 1)
    if kind in ("fade_black", "fade_white"):
        opacity = (np.abs(2 * weights - 1) * 1.2 - 0.2).clip(0, 1)
        fade_level = 255 if kind == "fade_white" else 0
        return np.where(weights < 0.5, first, second) * opacity + fade_level * (1 - opacity)
    if kind == "push":
        height, strips = first.shape[1], np.concatenate([first, second], 1)
        offsets = (weights.ravel() * height).round().astype(int)
        return np.array(
            [strip[offset : offset + height] for strip, offset in zip(strips, offsets, strict=True)]
        )
    if kind == "wipe":
        width = first.shape[2]
        weights = (np.arange(width).reshape(-1, 1) + 0.5) / width < weights
    return first * (1 - weights) + second * weights


def test_shot_detector_finds_hard_cuts_around_short_shot(shots):
    first, second = shots
    third = first[::-1, :, ::-1] // 2
    assert detect_transitions([*first[:40], *second[:8], *third[:40]]) == [(40, 40), (48, 48)]


@pytest.mark.parametrize("skipped_frame_count", [12, 36, 60])
def test_shot_detector_finds_jump_cut(shots, skipped_frame_count):
    frames = shots[0]
    assert detect_transitions([*frames[:30], *frames[30 + skipped_frame_count :]]) == [(30, 30)]


@pytest.mark.parametrize("length", [6, 12, 30])
@pytest.mark.parametrize("kind", ["dissolve", "wipe", "push", "fade_black", "fade_white"])
def test_shot_detector_covers_every_frame_of_gradual_transition(shots, kind, length):
    expected_start, expected_end, tolerance = 25, 25 + length, 12
    frames = render_transition(*(shot[20 : 70 + length] for shot in shots), kind, expected_start, length)
    [(start, end)] = detect_transitions(frames)
    assert expected_start - tolerance <= start <= expected_start
    assert expected_end <= end <= expected_end + tolerance


@pytest.mark.parametrize("kind", ["dissolve", "wipe", "push"])
def test_shot_detector_finds_transition_under_static_caption(shots, kind):
    frames = render_transition(*(shot[:84] for shot in shots), kind, 30, 24)
    frames[:, 120:] = 255 * (np.indices((40, 90)).sum(0) % 8 < 3)[..., None]
    [(start, end)] = detect_transitions(frames)
    assert 18 <= start <= 32
    assert 52 <= end <= 66


@pytest.mark.parametrize("fps", [15, 60])
def test_shot_detector_finds_jump_cut_at_other_frame_rate(shots, fps):
    indices = np.arange(0, 30, FPS / fps).astype(int)
    assert detect_transitions(shots[0][np.r_[indices, indices + 66]], fps) == [(len(indices), len(indices))]


def test_shot_detector_finds_no_fade_before_black_last_frame(shots):
    frames = shots[0][:75] * np.interp(np.arange(75), [30, 74], [1, 0.62]).reshape(-1, 1, 1, 1)
    frames[-1] = 0
    assert detect_transitions(frames) == []


def add_flashes(frames):
    frames[(np.arange(len(frames)) % 20) >= 18] += 90


def add_white_frames(frames):
    frames[50:53] = 255


def add_colored_lighting(frames):
    frames[30:60] *= [1, 0.4, 0.4]
    frames[60:90] *= [0.3, 0.4, 1]


def add_lens_occlusion(frames):
    skin_color = [150, 100, 80]
    for offset in range(12):
        opacity = np.exp(-(((np.arange(90) - (offset - 2) * 13) / 45) ** 6)).reshape(-1, 1)
        frames[50 + offset] += opacity * (skin_color - frames[50 + offset])


def add_fast_pan(frames):
    for index in range(len(frames)):
        frames[index] = np.roll(frames[index], round(25 * np.sin(index / 6)), 1)


def add_caption(frames):
    frames[60:, 10:22, 15:75] = 255 * (np.arange(60) % 4 < 2).reshape(-1, 1)


@pytest.mark.parametrize(
    "add_effect",
    [add_flashes, add_white_frames, add_colored_lighting, add_lens_occlusion, add_fast_pan, add_caption],
)
def test_shot_detector_ignores_effect_within_shot(shots, add_effect):
    frames = shots[0].astype(float)
    add_effect(frames)
    assert detect_transitions(frames.clip(0, 255)) == []


@pytest.mark.parametrize(
    "frame_indices",
    [np.arange(120).repeat(2), np.flatnonzero(np.arange(120) % 5), np.arange(0, 120, 3)],
    ids=["duplicated_frames", "dropped_frames", "triple_speed"],
)
def test_shot_detector_ignores_frame_rate_conversion(shots, frame_indices):
    assert detect_transitions(shots[0][frame_indices]) == []


@pytest.mark.parametrize("seed", range(3))
def test_shot_detector_ignores_stalls_with_encoder_noise(shots, seed):
    random = np.random.default_rng(seed)
    indices = np.arange(70)
    stall_indices = np.arange(12, 66, 9) + random.integers(0, 4, 6)
    indices[stall_indices] -= 1
    frames = shots[0][indices].astype(float)
    frames[stall_indices] += random.normal(0, 2.5, (6, *frames.shape[1:3], 1))
    assert detect_transitions(frames.round().clip(0, 255)) == []


def test_shot_detector_reports_only_repeated_frames_as_duplicates(shots):
    indices = np.r_[0:20, [19] * 20, 20:40]
    result = detect_shots(shots[0][indices])
    assert np.flatnonzero(result.is_duplicate).tolist() == list(range(20, 40))
    assert result.transitions == []


@pytest.mark.parametrize("size", [(48, 160), (160, 48), (160, 160), (53, 160)])
def test_shot_detector_returns_valid_spans_for_any_frames(size):
    random = np.random.default_rng(size)
    for frame_count in (1, 2, 3, 4, 7, 25):
        images = random.integers(0, 256, (4, *size, 3)) * np.array([0, 0.1, 1, 1]).reshape(-1, 1, 1, 1)
        result = detect_shots(images[random.integers(0, 4, frame_count)], fps=random.choice([1, 8, 60]))
        boundaries = [0, *np.ravel(result.transitions), frame_count]
        assert boundaries == sorted(boundaries)
        assert len(result.is_duplicate) == len(result.is_blank) == frame_count
        assert np.isfinite(result.camera_motion).all()
