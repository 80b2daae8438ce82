"""Extends a pair of similar time windows, the seed, to the full time range that two fingerprints share.

A fingerprint is a video reduced to 8x8 grayscale frames at 12 per second. Times are its frame indices, and
can be fractional. Samples are points in the image region that both videos show. The geometry is the crop
and mirroring between the videos.
"""

from typing import NamedTuple

import numpy as np

from curation.measure.measurements import FINGERPRINT_HZ
from curation.select.duplicates.geometry import estimate_geometry
from curation.select.duplicates.sampling import interpolate_frames, smooth_over_time
from tiktok3k.sequences import find_true_runs

LAG_FRAMES = 3
"""The distance between the two frames of a frame difference."""
NOISE_LEVEL = 0.5
"""The norm of a resampled frame difference, in gray levels, that compression alone can cause."""
LOCAL_SIGMA_FRAMES = 0.5 * FINGERPRINT_HZ
"""Of the Gaussian filter that smooths the per-frame correlations before they are thresholded."""
MIN_LOCAL_MOTION_CORRELATION = 0.6
MIN_LOCAL_IMAGE_CORRELATION = 0.7
MIN_SPAN_FRAMES = FINGERPRINT_HZ
MAX_ITERATION_COUNT = 12
"""The span can triple in each iteration."""
CONVERGENCE_FRAMES = 2
MAX_TIME_STEP_FRAMES = 1.5


class Alignment(NamedTuple):
    """Frame t in [start, end) of the first fingerprint shows frame `slope * t + offset` of the second."""

    start: int
    end: int
    slope: float
    offset: float

    @classmethod
    def from_seed(cls, seed: np.ndarray) -> Alignment:
        """`seed` is [2, 2]: a span of frames in the first fingerprint, and the similar span in the second."""
        (start, end), (second_start, second_end) = seed.tolist()
        slope = (second_end - second_start) / (end - start)
        return cls(round(start), round(end) + 1, slope, second_start - slope * start)

    @property
    def first_indices(self) -> np.ndarray:
        """The frames of the span in the first fingerprint."""
        return np.arange(self.start, self.end)

    @property
    def second_indices(self) -> np.ndarray:
        """The fractional frames of the second fingerprint that correspond to `first_indices`."""
        return self.slope * self.first_indices + self.offset

    def contains_alignment(self, other: Alignment, tolerance_frames: float) -> bool:
        """Return whether the spans of `other` lie within those of this alignment, in both fingerprints."""
        return tolerance_frames >= max(
            self.start - other.start,
            other.end - self.end,
            self.map_index(self.start) - other.map_index(other.start),
            other.map_index(other.end) - self.map_index(self.end),
        )

    def agrees_with(self, other: Alignment, tolerance_frames: float) -> bool:
        """Return whether the center of `other` is in this span, and both map it to the same frame."""
        center = (other.start + other.end) / 2
        return (
            self.start <= center < self.end
            and abs(self.map_index(center) - other.map_index(center)) <= tolerance_frames
        )

    def map_index(self, frame_index: float) -> float:
        """Return the frame of the second fingerprint that corresponds to `frame_index` of the first."""
        return self.slope * frame_index + self.offset

    def clip_to(self, first_length: int, second_length: int) -> Alignment:
        """Return the part that lies within fingerprints of `first_length` and `second_length` frames."""
        start = max(self.start, 0, int(np.ceil((-0.5 - self.offset) / self.slope)))
        end = min(self.end, first_length, int((second_length - 0.5 - self.offset) / self.slope) + 1)
        return self._replace(start=start, end=end)


class AlignedFrames(NamedTuple):
    """Two fingerprints, resampled to the time range and the region that they share."""

    alignment: Alignment
    first: np.ndarray
    second: np.ndarray
    """Both are [end - start, samples]: the common region, at the frames of the first fingerprint."""
    full_frame_correlation: float
    """The correlation of the full frames, mirrored if that is higher. It is near 1 without a crop."""


def align_fingerprints(first: np.ndarray, second: np.ndarray, seed: Alignment) -> Alignment | None:
    """Alternately estimate the crop, the time mapping and the shared span, until the span is stable.

    Args:
        first: float32 [frame_count, 64].
        second: Likewise.
        seed: The initial estimate, from a pair of similar windows.

    Returns:
        None if the fingerprints do not agree around `seed`.
    """
    alignment = seed
    for iteration in range(MAX_ITERATION_COUNT):
        frames = _sample_frames(first, second, alignment)
        geometry = estimate_geometry(compute_frame_differences(*frames), frames)
        projected = first @ geometry.first_projection, second @ geometry.second_projection
        previous = alignment = _refine_time_mapping(*projected, _refine_time_mapping(*projected, alignment))
        if (extended := _extend_span(*projected, alignment)) is None:
            return None
        alignment = extended
        boundary_change = abs(alignment.start - previous.start) + abs(alignment.end - previous.end)
        if iteration and boundary_change <= CONVERGENCE_FRAMES:
            break
    return alignment


def resample_frames(first: np.ndarray, second: np.ndarray, alignment: Alignment) -> AlignedFrames:
    """Resample the float32 [frame_count, 64] fingerprints to their common time range and region."""
    a, b = _sample_frames(first, second, alignment)
    geometry = estimate_geometry(compute_frame_differences(a, b), (a, b))
    mirrored = b.reshape(-1, 8, 8)[..., ::-1].reshape(b.shape)
    correlation = max(float(np.median(correlate_images(a, frames))) for frames in (b, mirrored))
    return AlignedFrames(
        alignment, a @ geometry.first_projection, b @ geometry.second_projection, correlation
    )


def compute_frame_differences(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return frame differences of aligned frames, scaled so that a flash or a cut counts as any motion.

    The squared norm of a row is about 1 where both videos move, and about 0 where both are static.
    """
    first, second = (frames[LAG_FRAMES:] - frames[:-LAG_FRAMES] for frames in (first, second))
    weights = _compute_weights(first, second)
    return first * weights, second * weights


def correlate_images(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the [frame_count] Pearson correlations of the aligned frames `first` and `second`."""
    first, second = (frames - frames.mean(1, keepdims=True) for frames in (first, second))
    return np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second) + 1e-6)


def _compute_weights(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ((np.vecdot(first, first) + np.vecdot(second, second)) / 2 + NOISE_LEVEL**2)[:, None] ** -0.5


def _sample_frames(first: np.ndarray, second: np.ndarray, alignment: Alignment) -> tuple[np.ndarray, ...]:
    return first[alignment.start : alignment.end], interpolate_frames(second, alignment.second_indices)


def _refine_time_mapping(first: np.ndarray, second: np.ndarray, alignment: Alignment) -> Alignment:
    """Take one Gauss-Newton step on the second video's time at both ends of the span."""
    frame_indices = alignment.second_indices
    samples = interpolate_frames(second, frame_indices + np.array([[-0.5], [0], [0.5]]))
    earlier, current, later = samples[:, LAG_FRAMES:] - samples[:, :-LAG_FRAMES]
    frames = first[alignment.start : alignment.end]
    target = frames[LAG_FRAMES:] - frames[:-LAG_FRAMES]
    weights = _compute_weights(target, current)
    target, current, gradient = target * weights, current * weights, (later - earlier) * weights
    gain = np.linalg.norm(current) / (np.linalg.norm(target) + 1e-6)
    fractions = (np.arange(len(target)) + LAG_FRAMES / 2) / (len(frame_indices) - 1)
    basis = np.stack([1 - fractions, fractions])
    hessian = basis * np.vecdot(gradient, gradient) @ basis.T + 1e-3 * np.eye(2)
    steps = np.linalg.solve(hessian, basis @ np.vecdot(gradient, gain * target - current))
    start, end = (frame_indices[[0, -1]] + steps.clip(-MAX_TIME_STEP_FRAMES, MAX_TIME_STEP_FRAMES)).tolist()
    slope = max((end - start) / (len(frame_indices) - 1), alignment.slope / 2)
    return alignment._replace(slope=slope, offset=start - slope * alignment.start)


def _extend_span(first: np.ndarray, second: np.ndarray, alignment: Alignment) -> Alignment | None:
    """Return the run of agreeing frames that overlaps `alignment` most, up to three times as long."""
    length = alignment.end - alignment.start
    extended = alignment._replace(start=alignment.start - length, end=alignment.end + length)
    extended = extended.clip_to(len(first), len(second))
    if extended.end - extended.start < MIN_SPAN_FRAMES:
        return None
    frames = _sample_frames(first, second, extended)
    a, b = compute_frame_differences(*frames)
    cross, energy = np.vecdot(a, b), (np.vecdot(a, a) + np.vecdot(b, b)) / 2
    # A static frame has an energy near 0 and counts as agreement, so that a pause does not end the span.
    scores = np.column_stack([cross + 1 - energy, correlate_images(*frames)[LAG_FRAMES:]])
    motion, image = smooth_over_time(scores, LOCAL_SIGMA_FRAMES).T
    agrees = (motion >= MIN_LOCAL_MOTION_CORRELATION) & (image >= MIN_LOCAL_IMAGE_CORRELATION)
    spans = [
        (extended.start + low, extended.start + high + LAG_FRAMES) for low, high in find_true_runs(agrees)
    ]
    overlaps = [min(end, alignment.end) - max(start, alignment.start) for start, end in spans]
    if max(overlaps, default=0) < MIN_SPAN_FRAMES:
        return None
    start, end = spans[np.argmax(overlaps)]
    return alignment._replace(start=start, end=end)
