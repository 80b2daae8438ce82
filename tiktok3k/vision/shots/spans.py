"""Spans of frames, and the ramps that locate gradual transitions, such as dissolves, in them."""

from collections.abc import Sequence

import numpy as np

Span = tuple[int, int]
"""The frame indices [start, end)."""

BASE_PADDING_FRAMES = 2
"""A linear ramp misses the ends of an ease-in-out transition, so a span is padded by this many frames plus a
fraction of its length.
"""

_MAX_RAMP_CANDIDATES = 20_000


def find_enclosing_span(cuts: Sequence[int], first_index: int, last_index: int, frame_count: int) -> Span:
    """Return the span from the last cut at or before `first_index` to the first cut after `last_index`."""
    start = max((cut for cut in cuts if cut <= first_index), default=0)
    end = min((cut for cut in cuts if cut > last_index), default=frame_count)
    return start, end


def fit_ramp(signal: np.ndarray, start_count: int | None = None) -> tuple[int, int]:
    """Fit a rising linear ramp to `signal` by correlation. Its start index is below `start_count`, if given.

    Returns:
        The last index at the low level and the first index at the high level.
    """
    starts, ends = np.triu_indices(len(signal), 1)
    is_candidate = starts < (start_count or len(signal))
    starts, ends = starts[is_candidate, None], ends[is_candidate, None]
    if len(starts) > _MAX_RAMP_CANDIDATES:  # only at high frame rates, where half the resolution suffices
        start, end = fit_ramp(signal[::2], start_count)
        return 2 * start, 2 * end
    ramps = ((np.arange(len(signal)) - starts) / (ends - starts)).astype(np.float32).clip(0, 1)
    ramps -= ramps.mean(1, keepdims=True)
    best_index = np.argmax(ramps @ (signal - signal.mean()) / np.linalg.norm(ramps, axis=1))
    return int(starts[best_index, 0]), int(ends[best_index, 0])
