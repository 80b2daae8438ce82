"""Detection of dissolves, wipes and pushes between two keyframes, which are frames sampled at intervals.

A shot is the frames between two transitions. In a push, one shot slides the other out of the frame.
Progress is how far a transition has advanced at a frame, and the ramp is a linear fit to it.

The features describe what these transitions share. The scene changes and does not return, the shots on both
sides are stable, and each frame in between is a composite of the two. Camera motion and lighting preserve
texture, and a dancer's motion takes pixels outside the range between their first and last values.
"""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from tiktok3k.vision.shots.classifier import Candidate, load_classifier
from tiktok3k.vision.shots.pushes import PushFit, fit_push
from tiktok3k.vision.shots.similarity import KeyframeComparator, KeyframeComparison
from tiktok3k.vision.shots.spans import BASE_PADDING_FRAMES, Span, find_enclosing_span, fit_ramp

GRADUAL_THRESHOLD = 3.0
"""The minimum logit of a keyframe pair that encloses a transition."""

_CONTEXT_KEYFRAME_COUNT = 5
"""The features cover this many keyframes before and after a pair."""
_MIN_CONTEXT_KEYFRAME_COUNT = 2
"""With fewer on one side, there is no evidence of a shot there, as when the dancer walks up to the camera."""
_CHANGED_COLOR_THRESHOLD = 16  # 8-bit levels of any channel
_MIN_CHANGED_FRACTION = 0.25
"""A pair with a smaller fraction of changed pixels is not a candidate."""
_MIN_INTER_TO_INTRA_DISTANCE_RATIO = 2.0
"""Nor is a pair whose two sides are closer than this multiple of the stabler side's variation."""
_MAX_STATIC_PIXEL_RANGE = 12  # gray levels
_MAX_SAMPLE_COUNT = 12
"""The features use at most this many of the frames between two keyframes."""
_HISTOGRAM_BIN_COUNT = 6
_MAX_PUSH_ERROR_RATIO = 0.5
_MIN_CUT_CHANGE_FRACTION = 0.6
"""A cut explains a pair if it changes the image by this fraction of the pair's difference."""
_MIN_SEARCH_MARGIN_S = 0.6
"""Linear progress is fitted to the frames between two keyframes and at least this far around them."""
_MAX_PROGRESS_WEIGHT = 16  # gray levels
_PADDING_DIVISOR = 2
"""A linear ramp covers about half of an eased diagonal or circular wipe."""
_MAX_PADDING_S = 0.25


class GradualTransitionDetector:
    """Classifies the dissimilar keyframe pairs of a whole video, and locates the transition in each.

    Args:
        thumbnails: Grayscale, uint8 [frame_count, side, side].
        camera_shifts: [frame_count, 2]: the x and y shift since the previous frame, normalized.
        keyframes: The keyframes and their pairwise similarities, for the whole video.
        fps: The video's frame rate.
    """

    def __init__(
        self, thumbnails: np.ndarray, camera_shifts: np.ndarray, keyframes: KeyframeComparator, fps: float
    ) -> None:
        self._thumbnails = thumbnails
        self._camera_shifts = camera_shifts
        self._keyframes = keyframes
        self._fps = fps

    def iter_candidates(self) -> Iterator[Candidate]:
        """Yield the keyframe pairs between which a large part of the image changes persistently."""
        last_keyframe_index = len(self._keyframes.frame_indices) - 1
        for comparison in self._keyframes.comparisons:
            if (
                min(comparison.first_keyframe_index, last_keyframe_index - comparison.last_keyframe_index)
                < _MIN_CONTEXT_KEYFRAME_COUNT
            ):
                continue
            if (color_features := self._compute_color_features(comparison)) is None:
                continue
            first, last = (self._keyframes.frame_indices[index] for index in comparison.keyframe_indices)
            features = [
                comparison.similarities,
                color_features,
                self._compute_composite_features(first, last),
                self._compute_camera_features(first, last),
            ]
            yield Candidate(first, last, np.concatenate(features, dtype=np.float32))

    def detect_transitions(self, cuts: Sequence[int], fades: Sequence[Span]) -> Iterator[Span]:
        """Yield the transitions that neither `cuts`, `fades` nor a previous result explains."""
        classifier = load_classifier("gradual")
        scored_pairs = [
            (float(classifier.compute_logits(features)), first, last)
            for first, last, features in self.iter_candidates()
        ]
        is_excluded = np.zeros(len(self._thumbnails) + 1, bool)
        for start, end in fades:
            is_excluded[start : end + 1] = True
        for logit, first, last in sorted(scored_pairs, reverse=True):
            if logit < GRADUAL_THRESHOLD or is_excluded[first + 1 : last + 1].any():
                continue
            # A fast push also has false cuts, which its span absorbs.
            is_push = self._fit_push(first, last, np.arange(first, last)).error_ratio < _MAX_PUSH_ERROR_RATIO
            if not is_push and self._has_explaining_cut(first, last, cuts):
                continue
            boundaries = [*np.flatnonzero(is_excluded).tolist(), *(() if is_push else cuts)]
            start, end = self._locate_transition(first, last, boundaries, is_push)
            is_excluded[start : end + 1] = True
            yield start, end

    def _locate_transition(self, first: int, last: int, boundaries: Sequence[int], is_push: bool) -> Span:
        """Return the padded span of the transition between the frames at `first` and `last`."""
        margin = round(_MIN_SEARCH_MARGIN_S * self._fps)
        shot_start, shot_end = find_enclosing_span(boundaries, first, last, len(self._thumbnails))
        search_start, search_end = max(shot_start, first - margin), min(shot_end, last + 1 + margin)
        if is_push:
            # Outside the pair, motion within a shot can match any offset.
            progress = self._fit_push(
                first, last, np.arange(search_start, search_end).clip(first, last)
            ).progress
        else:
            # Clipping gives changed pixels equal weight, so that a wipe's progress is linear in its area.
            change = self._thumbnails[last].astype(np.float32) - self._thumbnails[first]
            direction = change.clip(-_MAX_PROGRESS_WEIGHT, _MAX_PROGRESS_WEIGHT)
            progress = np.tensordot(self._thumbnails[search_start:search_end], direction)
        ramp_start, ramp_end = (search_start + offset for offset in fit_ramp(progress))
        length = ramp_end - ramp_start
        max_padding = round(_MAX_PADDING_S * self._fps) if length > 1 else 0
        padding = min(BASE_PADDING_FRAMES + length // _PADDING_DIVISOR, max_padding)
        return max(search_start, ramp_start + 1 - padding), min(search_end, ramp_end + padding)

    def _has_explaining_cut(self, first: int, last: int, cuts: Sequence[int]) -> bool:
        thumbnails = self._thumbnails
        min_change = _MIN_CUT_CHANGE_FRACTION * cv2.norm(thumbnails[first], thumbnails[last], cv2.NORM_L1)
        return any(
            cv2.norm(thumbnails[cut - 1], thumbnails[cut], cv2.NORM_L1) >= min_change
            for cut in cuts
            if first < cut <= last
        )

    def _fit_push(self, first: int, last: int, frame_indices: np.ndarray) -> PushFit:
        is_dynamic = np.ptp(self._thumbnails[first : last + 1], axis=0) > _MAX_STATIC_PIXEL_RANGE
        frames = self._thumbnails[[first, last, *frame_indices]].astype(np.float32)
        return fit_push(frames[2:], frames[0], frames[1], is_dynamic)

    def _compute_color_features(self, comparison: KeyframeComparison) -> list[float] | None:
        """Compare the keyframes before the pair with those after it. Return None for a small change."""
        first, last = comparison.keyframe_indices
        thumbnails = self._keyframes.color_thumbnails
        color_change = np.maximum.reduce(cv2.split(cv2.absdiff(thumbnails[first], thumbnails[last])))
        is_changed = color_change >= _CHANGED_COLOR_THRESHOLD
        if (changed_fraction := is_changed.mean()) < _MIN_CHANGED_FRACTION:
            return None
        before = thumbnails[max(first - _CONTEXT_KEYFRAME_COUNT, 0) : first + 1]
        after = thumbnails[last : last + 1 + _CONTEXT_KEYFRAME_COUNT]
        colors = np.array(before + after)[:, is_changed].astype(np.float32)  # [keyframe, pixel, channel]
        color_distances = _summarize_distances(colors / 255, len(before))
        if color_distances[1] < _MIN_INTER_TO_INTRA_DISTANCE_RATIO * color_distances[2]:
            return None
        # Standardized pixel values are invariant to lighting, and the histogram to motion.
        centered = colors - colors.mean(1, keepdims=True)
        standardized_colors = centered / np.sqrt(
            (centered**2).mean(1, keepdims=True) + _CHANGED_COLOR_THRESHOLD
        )
        gain_invariant_colors = colors / (colors.mean(1, keepdims=True) + 1) * 100
        distances = [
            color_distances,
            *(
                _summarize_distances(vectors, len(before))
                for vectors in (
                    standardized_colors,
                    _compute_histograms(colors),
                    _compute_histograms(gain_invariant_colors),
                )
            ),
        ]
        return [changed_fraction, np.log(np.median(color_change) + 4), *np.log(np.ravel(distances) + 0.003)]

    def _compute_composite_features(self, first: int, last: int) -> list[float]:
        """Measure how well a blend, a wipe and a push explain the frames between `first` and `last`."""
        indices = np.linspace(first, last, min(last - first + 1, _MAX_SAMPLE_COUNT)).round().astype(int)
        frames = self._thumbnails[indices].reshape(len(indices), -1).astype(np.float32)
        offsets, change = frames - frames[0], frames[-1] - frames[0]
        overshoot = np.abs(offsets - offsets.clip(np.minimum(change, 0), np.maximum(change, 0))).mean(1)
        progress = offsets @ change / (change @ change + 1)
        blend_error = np.abs(offsets - progress[:, None] * change).mean(1)
        wipe_error = np.minimum(np.abs(offsets), np.abs(offsets - change)).mean(1)
        path_length = np.abs(np.diff(frames, axis=0)).mean(1).sum()
        middle = np.abs(progress - 0.5).argmin()
        errors = [overshoot.max(), overshoot[middle], blend_error[middle], wipe_error[middle], path_length]
        return [
            *np.log(np.array(errors) / (np.abs(change).mean() + 1) + 0.01),
            np.abs(np.diff(progress)).sum(),
            np.log(self._fit_push(first, last, indices).error_ratio),
            np.log((last - first) / self._fps),
        ]

    def _compute_camera_features(self, first: int, last: int) -> np.ndarray:
        """Return the camera's net shift on both axes within the pair, and its path length on each side."""
        shifts, margin = self._camera_shifts, round(_MIN_SEARCH_MARGIN_S * self._fps)
        net_shifts = np.abs(shifts[first + 1 : last + 1].sum(0))
        outside = shifts[max(first + 1 - margin, 0) : first + 1], shifts[last + 1 : last + 1 + margin]
        return np.log(np.array([*sorted(net_shifts), *sorted(np.abs(part).sum() for part in outside)]) + 0.02)


def _summarize_distances(vectors: np.ndarray, before_count: int) -> list[float]:
    """Return root-mean-square distances between `vectors`, of which `before_count` precede the transition.

    They are the distance across the transition, the smallest distance between the two sides, and each side's
    mean distance from its keyframe next to the transition, in increasing order.
    """
    flat = vectors.reshape(len(vectors), -1)
    gram = flat @ flat.T / flat.shape[1]
    distances = np.sqrt(np.maximum(gram.diagonal() + gram.diagonal()[:, None] - 2 * gram, 0))
    first, last = before_count - 1, before_count
    internal = distances[first, :last].mean(), distances[last, last:].mean()
    return [distances[first, last], distances[:last, last:].min(), *sorted(internal)]


def _compute_histograms(colors: np.ndarray) -> np.ndarray:
    """Return the square roots of the joint RGB histograms of `colors` [image, pixel, 3], in 8-bit levels."""
    bin_count = _HISTOGRAM_BIN_COUNT**3
    channel_bins = (colors.clip(0, 255) * (_HISTOGRAM_BIN_COUNT / 256)).astype(int)
    bins = channel_bins @ _HISTOGRAM_BIN_COUNT ** np.arange(3) + bin_count * np.arange(len(colors))[:, None]
    counts = np.bincount(bins.ravel(), minlength=bin_count * len(colors)).reshape(len(colors), bin_count)
    return np.sqrt(counts * (bin_count / colors.shape[1]))
