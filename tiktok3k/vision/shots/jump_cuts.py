"""Detection of jump cuts, where the background is unchanged and the dancer's pose is discontinuous.

Fast dancing causes frame differences as large as a jump cut's, so the features compare a frame pair with its
neighbors. At a cut, optical flow does not explain the change, the neighbors do not predict the flow, regions
change that are otherwise static, and adjacent frames differ as much as distant ones.

Texture is the high-pass image divided by its local contrast. A residual is the difference between
two frames after warping by the optical flow, and a block is a square of a few pixels. A change map has one
value per block, and `gain_change` is the log ratio of two frames' brightness.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from tiktok3k.vision.shots.classifier import Candidate, load_classifier
from tiktok3k.vision.shots.optical_flow import FlowResult, FrameFeatures

WINDOW_RADIUS = 5
"""A frame pair is compared with this many pairs on each side."""
JUMP_CUT_THRESHOLD = 3.0
"""The minimum logit of a jump cut."""

_MIN_PEAK_RATIO = 1.45
"""A pair is a candidate if its texture or color residual exceeds the adjacent pairs' mean by this factor."""
_MIN_SPEED_RATIO, _MAX_SPEED_RATIO = 0.3, 4
"""The bounds of the scale that is fitted to the predicted flow."""
_NOISE_LEVELS = np.array([0.002, 0.001, 0.3, 0.2, 0.03, 0.03], np.float32)
"""The compression noise of each change map, in the order of `_build_change_maps`."""
_MIN_BLOCK_WEIGHT = 1e-4
_DISTANCE_LAGS = np.array([1, 2, 4])
_DILATION_KERNEL = np.ones((3, 3), np.uint8)
_EPSILON = 1e-3


class _FramePair(NamedTuple):
    first_index: int
    last_index: int
    earlier: FrameFeatures
    later: FrameFeatures
    motion: FlowResult
    mean_residuals: np.ndarray
    """[2]: of texture and of color."""


class JumpCutDetector:
    """Classifies frame pairs in a sliding window. The caller omits duplicate frames."""

    def __init__(self, fps: float) -> None:
        self._candidates: list[Candidate] = []
        self._fps = fps
        self._window: deque[_FramePair] = deque(maxlen=2 * WINDOW_RADIUS + 1)

    def process_pair(
        self,
        first_index: int,
        last_index: int,
        earlier: FrameFeatures,
        later: FrameFeatures,
        motion: FlowResult,
    ) -> None:
        """Add the next pair of consecutive frames, with their frame indices and the `motion` between them."""
        mean_residuals = np.array([cv2.mean(motion.texture_residual)[0], cv2.mean(motion.color_residual)[0]])
        self._window.append(_FramePair(first_index, last_index, earlier, later, motion, mean_residuals))
        self._add_candidate(len(self._window) - 1 - WINDOW_RADIUS)

    def finalize_candidates(self) -> list[Candidate]:
        """Return all candidates. Call it once, after the last pair."""
        for window_index in range(len(self._window) - WINDOW_RADIUS, len(self._window)):
            self._add_candidate(window_index)
        return self._candidates

    def finalize_cuts(self) -> list[int]:
        """Return the index of the frame after each jump cut. Call it instead of `finalize_candidates`."""
        classifier = load_classifier("jump_cut")
        return [
            candidate.last_index
            for candidate in self.finalize_candidates()
            if classifier.compute_logits(candidate.features) >= JUMP_CUT_THRESHOLD
        ]

    def _add_candidate(self, window_index: int) -> None:
        """Add the pair at `window_index`, if it has a neighbor on each side and its residual is a peak."""
        if not 0 < window_index < len(self._window) - 1:
            return
        previous, pair, following = (self._window[window_index + offset] for offset in (-1, 0, 1))
        if (
            2 * pair.mean_residuals > _MIN_PEAK_RATIO * (previous.mean_residuals + following.mean_residuals)
        ).any():
            pairs = list(self._window)[max(window_index - WINDOW_RADIUS, 0) :]
            features = _compute_features(pairs, min(window_index, WINDOW_RADIUS), self._fps)
            self._candidates.append(Candidate(pair.first_index, pair.last_index, features))


def _compute_features(pairs: Sequence[_FramePair], center: int, fps: float) -> np.ndarray:
    """Return the features of `pairs[center]`, which are symmetric under time reversal."""
    flows = np.array([pair.motion.flow for pair in pairs])
    maps = _build_change_maps(pairs, flows)
    timing = np.log(
        [[(pair.last_index - pair.first_index) / fps, pair.motion.gain_change + 0.01] for pair in pairs]
    )
    features = [
        _compare_with_neighbors(np.hstack([_pool_change_maps(maps, center), timing]), center),
        _compute_block_excess(maps, center),
        _compute_distance_ratios(pairs, center),
        _compute_flow_cosines(flows[center - 1 : center + 2]),
    ]
    return np.concatenate(features, axis=None, dtype=np.float32)


def _build_change_maps(pairs: Sequence[_FramePair], flows: np.ndarray) -> np.ndarray:
    """Return [pair, 6, block_rows, block_columns] in multiples of `_NOISE_LEVELS`.

    The maps are the difference and residual of texture and of color, the flow's magnitude, and its error
    against the adjacent pairs' mean flow. A least-squares scale of that mean allows for dropped frames.
    """
    vectors = flows.reshape(len(flows), -1)
    padded = vectors[[1, *range(len(flows)), -2]]
    predicted = (padded[:-2] + padded[2:]) / 2
    speed_ratios = np.vecdot(predicted, vectors) / (np.vecdot(predicted, predicted) + _EPSILON)
    errors = vectors - speed_ratios.clip(_MIN_SPEED_RATIO, _MAX_SPEED_RATIO)[:, None] * predicted
    magnitudes = np.abs(np.stack([flows, errors.reshape(flows.shape)], 1).view(np.complex64))[..., 0]
    differences = [
        (motion.texture_difference, motion.texture_residual, motion.color_difference, motion.color_residual)
        for motion in (pair.motion for pair in pairs)
    ]
    return np.concatenate([differences, magnitudes], 1) / _NOISE_LEVELS[:, None, None]


def _pool_change_maps(maps: np.ndarray, center: int) -> np.ndarray:
    """Return the log of each map's mean, root mean square and weighted mean, as [pair, 18].

    The weights are the blocks' change in the other pairs, so they ignore a new caption or an I-frame's noise.
    """
    values = maps.reshape(*maps.shape[:2], -1)
    block_count = values.shape[-1]
    weights = np.sqrt(np.delete(values[:, 0], center, 0)).mean(0) ** 2 + _MIN_BLOCK_WEIGHT
    pooled = [
        values.sum(-1) / block_count,
        np.sqrt(np.vecdot(values, values) / block_count),
        np.vecdot(np.sqrt(values), weights / weights.sum()) ** 2,
    ]
    return np.log1p(np.hstack(pooled))


def _compare_with_neighbors(values: np.ndarray, center: int) -> np.ndarray:
    """Return `values[center]`, and its excess over the adjacent rows and the median and maximum."""
    others = np.sort(np.delete(values, center, 0), 0)
    adjacent = np.sort(values[[center - 1, center + 1]], 0)
    return np.vstack([values[center], values[center] - [*adjacent, others[len(others) // 2], others[-1]]])


def _compute_block_excess(maps: np.ndarray, center: int) -> np.ndarray:
    """Return how much of each map at `center` exceeds the other pairs' maps around each block."""
    current = maps[center]
    adjacent = np.maximum(maps[center - 1], maps[center + 1])
    dilated = [cv2.dilate(change_map, _DILATION_KERNEL) for change_map in adjacent]
    references = np.array([adjacent, dilated, np.delete(maps, center, 0).max(0)])
    excess = np.maximum(current - references, 0).sum((2, 3)) / (current.sum((1, 2)) + 1)
    # The fraction of moving blocks whose change doubles, which is high only if the whole dancer jumps.
    weights = np.sqrt(np.minimum(maps[center - 1, 0], maps[center + 1, 0])) + _MIN_BLOCK_WEIGHT
    doubled_fractions = ((current > 2 * adjacent + 1) * weights).sum((1, 2)) / weights.sum()
    return np.vstack([excess, doubled_fractions])


def _compute_distance_ratios(pairs: Sequence[_FramePair], center: int) -> np.ndarray:
    """Return the log ratios of the distance across `pairs[center]` to those between more distant frames."""
    frames = [pairs[0].earlier, *(pair.later for pair in pairs)]
    before = np.maximum(center - _DISTANCE_LAGS, 0)
    after = np.minimum(center + 1 + _DISTANCE_LAGS, len(pairs))
    textures = np.array([frame.half_texture.ravel() for frame in frames])
    colors = np.array([frame.block_colors.ravel() for frame in frames])
    colors /= colors.mean(1, keepdims=True) + 1
    ratios = []
    for vectors in (textures, colors):
        centered = vectors - vectors[center]  # avoids cancellation in float32
        gram = centered @ centered.T
        squared_distances = gram.diagonal() + gram.diagonal()[:, None] - 2 * gram
        distances = np.log(np.maximum(squared_distances, 0) / vectors.shape[1] + _EPSILON**2)
        within_sides = np.sort([distances[before, center], distances[center + 1, after]], 0)
        closest_across = distances[: center + 1, center + 1 :].min()  # low after a flash or a corrupt frame
        references = np.hstack([*within_sides, distances[before, after], closest_across])
        ratios.append(distances[center, center + 1] - references)
    return np.array(ratios)


def _compute_flow_cosines(flows: np.ndarray) -> np.ndarray:
    """Return the cosine similarities of three consecutive `flows`, whose signs agree in continuous motion."""
    vectors = flows.reshape(3, -1)
    previous, current, following = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + _EPSILON)
    return np.array([*sorted([previous @ current, current @ following]), previous @ following])
