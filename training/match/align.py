"""Pose similarity of two keypoint sequences.

There are two metrics, each from 0 to 1 for identical poses:

- `joint` compares the positions of body joints, such as wrists and knees. It is not a combined score.
- `limb` compares the directions of the arm and leg bones.

Each is computed under three pairings of frames, whose names are keys of `match --json`:

- `raw` pairs the frames at equal times.
- `shifted` first delays one sequence by the constant lag that scores best, which ignores a late start.
- `warped` lets that lag vary, by dynamic time warping, which also ignores changes of tempo.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tiktok3k.body.keypoints import (
    CONFIDENCE_COLUMN,
    FLIP_INDICES,
    INDEX,
    MIN_CONFIDENCE,
    SIDES,
    XY_COLUMNS,
)
from tiktok3k.errors import require

JOINT_SIGMA = 0.1
"""A joint that is this far from its counterpart, in body heights, scores exp(-1/2)."""
WARP_RADIUS_S = 2.0
"""How far the lag of `warped` may deviate from that of `shifted`."""
METRIC_NAMES = ("joint", "limb")
METHOD_DESCRIPTION = (
    "joint: mean exp(-d^2 / (2 * 0.1^2)) over 13 joints, from the pelvis, in body heights; "
    "limb: mean cosine of 8 arm and leg bones, no less than 0; warping stays within 2 s of the best shift"
)
_PAIRED_JOINTS = ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_JOINT_NAMES = ["nose", *(f"{side}_{name}" for name in _PAIRED_JOINTS for side in SIDES)]
_KEYPOINT_INDICES = [INDEX[name] for name in _JOINT_NAMES]
_LAG_CANDIDATE_COUNT = 12
_BODY_TO_TORSO_RATIO = 3.4
"""Body height over the distance from the pelvis to the shoulders."""
_WARP_PENALTY = 1e-6
"""Per frame of offset from the lag, so that ties favor no warping."""


def _list_joint_indices(*names: str) -> list[int]:
    """List the indices in `_JOINT_NAMES` of the left and the right joint of each of `names`."""
    return [_JOINT_NAMES.index(f"{side}_{name}") for name in names for side in SIDES]


_SHOULDERS, _HIPS = _list_joint_indices("shoulder"), _list_joint_indices("hip")
_BONE_STARTS = _list_joint_indices("shoulder", "elbow", "hip", "knee")
_BONE_ENDS = _list_joint_indices("elbow", "wrist", "knee", "ankle")


class AlignmentPath(NamedTuple):
    """For each frame of the first sequence, the matching frame of the second and the pair's scores."""

    frame_indices: np.ndarray
    """Out of range where there is no match."""
    joint_scores: np.ndarray
    """The similarity of joint positions. NaN where the pair has no visible joint in common."""
    limb_scores: np.ndarray
    """The similarity of bone directions."""


@dataclass(frozen=True)
class Alignment:
    """The result of `align_sequences`. The module docstring defines its metrics and pairings."""

    lag_s: float
    """The delay of the second sequence relative to the first."""
    mirrored: bool
    scores: dict[str, dict[str, float]]
    """From 0 to 1, by metric (`joint`, `limb`) and then by pairing (`raw`, `shifted`, `warped`)."""
    paths: dict[str, AlignmentPath]
    """By pairing."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `match --json` prints."""
        return {
            "lag_s": round(self.lag_s, 4),
            "mirrored": self.mirrored,
            **self.scores,
            "method": METHOD_DESCRIPTION,
        }


class _NormalizedPoses:
    """Joints relative to the pelvis, in body heights, and bones as unit vectors."""

    def __init__(self, keypoints: np.ndarray) -> None:
        positions = keypoints[:, _KEYPOINT_INDICES, XY_COLUMNS].astype(np.float32)
        is_confident: np.ndarray = keypoints[:, _KEYPOINT_INDICES, CONFIDENCE_COLUMN] >= MIN_CONFIDENCE
        self.frame_count = len(keypoints)
        self.joint_mask = is_confident & is_confident[:, _SHOULDERS].any(1, keepdims=True)  # [frames, 13]
        require(
            self.joint_mask.any(),
            f"no dancer to score: none of {len(keypoints)} frames has a shoulder "
            f"with confidence >= {MIN_CONFIDENCE}",
        )
        pelvis = positions[:, _HIPS].mean(1)
        torso_lengths = np.linalg.norm(positions[:, _SHOULDERS].mean(1) - pelvis, axis=-1)
        # The height is derived from the torso, so that it does not depend on whether the legs are visible.
        body_height = _BODY_TO_TORSO_RATIO * np.median(torso_lengths[self.joint_mask.any(1)])
        self.joints = (positions - pelvis[:, None]) / np.float32(body_height + 1e-6)  # [frames, 13, 2]
        bones = positions[:, _BONE_ENDS] - positions[:, _BONE_STARTS]  # [frames, 8, 2]
        self.bone_mask = self.joint_mask[:, _BONE_STARTS] & self.joint_mask[:, _BONE_ENDS]
        self.bones = (
            bones / (np.linalg.norm(bones, axis=-1, keepdims=True) + 1e-9) * self.bone_mask[..., None]
        )


def align_sequences(first: np.ndarray, second: np.ndarray, fps: float, mirror: bool = True) -> Alignment:
    """Find the lag between two keypoint sequences, and score their similarity.

    Args:
        first: [frames, 308 keypoints, 3] of x, y and confidence.
        second: The same layout, of any length.
        fps: The frame rate of both.
        mirror: Flip `second` horizontally if that scores higher.
    """
    reference, indices = _NormalizedPoses(first), np.arange(len(first))
    variants = [_NormalizedPoses(second)]
    if mirror:
        variants.append(_NormalizedPoses(second[:, FLIP_INDICES] * [-1, 1, 1]))

    def score_candidate(candidate: tuple[_NormalizedPoses, int]) -> float:
        poses, lag = candidate
        return round(_average_scores(_compute_frame_scores(reference, poses, indices + lag)).sum(), 5)

    candidates = [(poses, lag) for poses in variants for lag in [0, *_find_candidate_lags(reference, poses)]]
    poses, lag = max(candidates, key=score_candidate)
    indices_by_pairing = {
        "raw": indices,
        "shifted": indices + lag,
        "warped": _compute_warping_path(reference, poses, lag, round(WARP_RADIUS_S * fps)),
    }
    scores: dict[str, dict[str, float]] = {name: {} for name in METRIC_NAMES}
    paths = {}
    for pairing, frame_indices in indices_by_pairing.items():
        frame_scores = _compute_frame_scores(reference, poses, frame_indices)
        paths[pairing] = AlignmentPath(frame_indices, *frame_scores.T)
        for name, score in zip(METRIC_NAMES, _average_scores(frame_scores), strict=True):
            scores[name][pairing] = round(float(score), 4)
    return Alignment(lag / fps, poses is not variants[0], scores, paths)


def _compute_frame_scores(
    first: _NormalizedPoses, second: _NormalizedPoses, indices: np.ndarray
) -> np.ndarray:
    """Return [frames, 2] of `METRIC_NAMES` for `first` against `second[indices]`; NaN without overlap."""
    in_range = (indices >= 0) & (indices < second.frame_count)
    indices = indices.clip(0, second.frame_count - 1)
    joint_mask = first.joint_mask & second.joint_mask[indices] & in_range[:, None]
    offsets = first.joints - second.joints[indices]
    similarities = np.exp(np.einsum("tjc,tjc->tj", offsets, offsets) / np.float32(-2 * JOINT_SIGMA**2))
    bone_counts = (first.bone_mask & second.bone_mask[indices] & in_range[:, None]).sum(1)
    with np.errstate(invalid="ignore"):
        joint_scores = (similarities * joint_mask).sum(1) / joint_mask.sum(1)
        limb_scores = np.einsum("tbc,tbc->t", first.bones, second.bones[indices]) * in_range / bone_counts
    return np.column_stack([joint_scores, limb_scores])


def _average_scores(frame_scores: np.ndarray) -> np.ndarray:
    return (np.nansum(frame_scores, 0) / np.maximum(np.isfinite(frame_scores).sum(0), 1)).clip(0, 1)


def _find_candidate_lags(first: _NormalizedPoses, second: _NormalizedPoses) -> list[int]:
    """Return the lags with the best limb scores and at least half the maximum overlap, nearest 0 first."""
    length = first.frame_count + second.frame_count

    def compute_cross_correlation(*signals: np.ndarray) -> np.ndarray:
        spectra = [np.fft.rfft(x.reshape(len(x), -1).astype(float), length, axis=0) for x in signals]
        return np.fft.irfft((spectra[0].conj() * spectra[1]).sum(1), length)

    overlaps = compute_cross_correlation(first.bone_mask, second.bone_mask)
    scores = compute_cross_correlation(first.bones, second.bones) / np.maximum(overlaps, 1)
    scores = np.where(overlaps >= overlaps.max() / 2, scores, -1)
    best_indices = [int(index) for index in np.argsort(-scores)[:_LAG_CANDIDATE_COUNT] if scores[index] > -1]
    return sorted(
        (index if index < second.frame_count else index - length for index in best_indices), key=abs
    )


def _compute_warping_path(
    first: _NormalizedPoses, second: _NormalizedPoses, lag: int, radius: int
) -> np.ndarray:
    """Return the index in `second` for each frame of `first`, or -1.

    The path advances by 0, 1 or 2 frames per step, and stays within `radius` frames of `lag`.
    """
    indices, offsets = np.arange(first.frame_count), np.arange(-radius, radius + 1)
    scores = np.stack([_compute_frame_scores(first, second, indices + lag + offset) for offset in offsets], 1)
    # Score only the frames that the constant lag scores, so that warping cannot gain by omitting any.
    is_scored = np.isfinite(scores[:, radius, METRIC_NAMES.index("joint")])
    rewards = np.nan_to_num(scores).sum(-1) * is_scored[:, None] - _WARP_PENALTY * np.abs(offsets)
    totals, backpointers = np.zeros(len(offsets) + 2), np.zeros(rewards.shape, int)
    totals[[0, -1]] = -np.inf
    for index, reward in enumerate(rewards):
        predecessors = np.stack([totals[:-2], totals[1:-1], totals[2:]])
        backpointers[index], totals[1:-1] = predecessors.argmax(0) - 1, predecessors.max(0) + reward
    offset_index, path = int(totals[1:-1].argmax()), np.zeros_like(indices)
    for index in indices[::-1].tolist():
        path[index] = index + lag + offsets[offset_index]
        offset_index += int(backpointers[index, offset_index])
    return np.where(is_scored, path, -1)
