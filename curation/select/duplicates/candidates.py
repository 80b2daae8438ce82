"""Proposes pairs of videos, and their time alignments, from the windows that have similar descriptors.

A fingerprint is a video reduced to 8x8 grayscale frames at 12 per second. A window is a few seconds of it,
and its descriptor is a vector that summarizes the motion. A seed is a pair of similar windows in two videos.
Its support is the summed similarity of all seeds that imply the same time alignment. An edited duplicate
differs in crop or speed. A signature is a locality-sensitive hash of a descriptor.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from curation.select.duplicates.index import FingerprintIndex
from curation.select.duplicates.neighbors import PreviousSearch, find_similar_pairs
from curation.select.duplicates.unedited import find_candidate_shifts

MIN_DESCRIPTOR_COSINE = 0.65
MAX_SPEED_RATIO = 2.1
"""Two reposts of one video, at 0.75 and 1.5 times its speed, differ by a factor of 2."""
MIN_SUPPORT = 0.3
"""The minimum sum, over consistent window pairs, of their cosine's excess over MIN_DESCRIPTOR_COSINE."""
REFERENCE_WINDOW_COUNT = 30_000
SUPPORT_EXPONENT = 1 / 3
"""Chance agreement grows with the window count, so MIN_SUPPORT grows with this power of that count over
REFERENCE_WINDOW_COUNT.
"""
TIME_TOLERANCE_FRAMES = 2.5
SPEED_TOLERANCE = 0.06
MAX_SEED_COUNT = 256
"""Per pair of videos."""
_START, _END = range(2)  # the last axis of a span
_FIRST, _SECOND = range(2)  # the axis of the two videos


class Candidates(NamedTuple):
    """The pairs of videos that may share footage, most likely first. A pair has the lower index first."""

    shifts: np.ndarray
    """[shift_count, 3]: two videos that may be unedited duplicates, and their time shift in frames."""
    video_pairs: np.ndarray
    """[pair_count, 2]: two videos of which one may be an edited duplicate."""
    seed_counts: np.ndarray
    """[pair_count]: the number of rows of `seeds` for each of `video_pairs`."""
    seeds: np.ndarray
    """[seed_count, 2, 2]: a span of frames in each of the two videos, by descending support."""


def find_candidates(
    index: FingerprintIndex, previous: PreviousSearch | None = None
) -> tuple[Candidates, np.ndarray]:
    """Return the candidates among the videos of `index`, and the window pairs that a later search needs.

    `previous` holds those pairs of an earlier search, and saves time without changing the result: inserting
    videos only lowers the support between two others, and only raises the minimum.
    """
    video_indices = np.repeat(np.arange(len(index.window_counts), dtype=np.int32), index.window_counts)
    pairs, cosines = find_similar_pairs(
        index.descriptors, index.signatures, video_indices, MIN_DESCRIPTOR_COSINE, previous
    )
    spans = index.spans[pairs]
    lengths = spans[..., _END] - spans[..., _START]
    is_plausible = lengths.max(1) <= MAX_SPEED_RATIO * lengths.min(1)
    pairs, weights = pairs[is_plausible], cosines[is_plausible] - MIN_DESCRIPTOR_COSINE
    min_support = MIN_SUPPORT * max(len(index.spans) / REFERENCE_WINDOW_COUNT, 1) ** SUPPORT_EXPONENT
    is_needed = np.zeros(len(pairs), bool)
    max_supports, video_pairs, seed_groups = [], [], []
    for rows in _group_by_video_pair(video_indices[pairs], weights, min_support):
        is_needed[rows] = True
        rows = rows[np.argsort(-weights[rows], kind="stable")[:MAX_SEED_COUNT]]
        seeds = index.spans[pairs[rows]]
        supports = _compute_supports(seeds, weights[rows])
        if seed_count := np.count_nonzero(supports >= min_support):
            max_supports.append(supports.max())
            video_pairs.append(video_indices[pairs[rows[0]]])
            seed_groups.append(seeds[np.argsort(-supports, kind="stable")[:seed_count]])
    order = np.argsort(np.negative(max_supports), kind="stable")
    candidates = Candidates(
        find_candidate_shifts(index.frame_hashes, index.hash_counts),
        np.array(video_pairs, np.int64).reshape(-1, 2)[order],
        np.array([len(seed_groups[row]) for row in order], np.int64),
        np.concatenate([np.zeros((0, 2, 2), np.float32), *(seed_groups[row] for row in order)]),
    )
    return candidates, pairs[is_needed]


def _group_by_video_pair(
    video_pairs: np.ndarray, weights: np.ndarray, min_support: float
) -> Iterator[np.ndarray]:
    """Yield the row indices of each pair of videos whose `weights` sum to at least `min_support`."""
    keys = video_pairs[:, _FIRST].astype(np.int64) * 2**32 + video_pairs[:, _SECOND]
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    ends = np.append(starts[1:], len(order))
    for group in np.flatnonzero(np.add.reduceat(weights[order], starts) >= min_support):
        yield order[starts[group] : ends[group]]


def _compute_supports(seeds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum, for each of `seeds`, the `weights` of the seeds that agree with its time alignment."""
    centers, lengths = seeds.mean(2), seeds[..., _END] - seeds[..., _START]
    slopes = lengths[:, _SECOND] / lengths[:, _FIRST]
    offsets = seeds - centers[:, None, :, None]  # [seed, other seed, video, end]
    first_offsets, second_offsets = offsets[:, :, _FIRST], offsets[:, :, _SECOND]
    errors = np.abs(first_offsets * slopes[:, None, None] - second_offsets)
    return (errors <= TIME_TOLERANCE_FRAMES + SPEED_TOLERANCE * np.abs(second_offsets)).all(2) @ weights
