"""Finds duplicates that have the same crop and speed, from 2.5 s of shared footage.

A fingerprint is a video reduced to 8x8 grayscale frames at 12 per second. Each frame gets a 32-bit hash: the
signs of low discrete cosine transform (DCT) coefficients of frame differences. Sorting brings equal hashes
together, and each equal pair votes for a time shift between two videos. A shift with enough votes is checked
by correlation. Without a crop or a speed to estimate, this search can accept shorter matches than
`alignment.py` does.
"""

from typing import NamedTuple

import numpy as np

from curation.measure.measurements import FINGERPRINT_HZ
from tiktok3k.sequences import build_sliding_windows, find_true_runs

MIN_CORRELATION = 0.85
"""Of the frames, and of the frame differences."""
MIN_MATCH_FRAMES = 2.5 * FINGERPRINT_HZ
MIN_VOTE_COUNT = 3
MIN_MEDIAN_DIFFERENCE = 2
"""Of the DCT coefficients. Frames that change less are static, and are not hashed."""
SHIFT_TOLERANCE_FRAMES = 3
LAG_FRAMES = 4
"""The distance between the two frames of a frame difference."""
PROBED_BIT_COUNT = 3
"""A duplicate's hash may differ in the bits whose coefficients are nearest 0, so all values are tried."""
_NOISE_ENERGY = 16
"""In squared gray levels. It keeps the normalization of a static frame from amplifying noise."""
_NEIGHBOR_OFFSETS = (1, 2, 3, 4, 2**31)
"""Within a sorted run of equal hashes. The last is clamped to the end of the run."""


class FrameHashes(NamedTuple):
    """A hash of how the frame changes, for each frame that is not static."""

    frame_indices: np.ndarray
    """int32 [hash_count]."""
    hashes: np.ndarray
    """uint32 [hash_count]."""
    unreliable_bits: np.ndarray
    """uint8 [hash_count, PROBED_BIT_COUNT]: the indices of the bits whose coefficients are nearest 0."""


def compute_frame_hashes(fingerprint: np.ndarray) -> FrameHashes:
    """Hash `fingerprint` [frame_count, 8, 8]."""
    coefficients = fingerprint.reshape(-1, 64).astype(np.float32) @ _DCT_BASIS
    differences = coefficients[LAG_FRAMES:] - coefficients[:-LAG_FRAMES]
    values = np.column_stack([differences[: -2 * LAG_FRAMES], differences[2 * LAG_FRAMES :]])
    magnitudes = np.abs(values)
    frame_indices = np.flatnonzero(np.median(magnitudes, axis=1) > MIN_MEDIAN_DIFFERENCE)
    return FrameHashes(
        frame_indices.astype(np.int32),
        np.packbits(values[frame_indices] > 0, axis=1, bitorder="little").view("<u4").ravel(),
        np.argsort(magnitudes[frame_indices], axis=1)[:, :PROBED_BIT_COUNT].astype(np.uint8),
    )


def find_candidate_shifts(frame_hashes: FrameHashes, hash_counts: np.ndarray) -> np.ndarray:
    """Return [shift_count, 3]: two video indices, the lower first, and a shift in frames; most votes first.

    Args:
        frame_hashes: The concatenated hashes of all videos.
        hash_counts: [video_count]: the number of hashes of each video.
    """
    rows = _find_equal_hashes(frame_hashes)
    videos = np.repeat(np.arange(len(hash_counts)), hash_counts)[rows]
    votes = np.column_stack([videos, np.diff(frame_hashes.frame_indices[rows], axis=1)])
    votes = votes[videos[:, 0] != videos[:, 1]]
    votes = votes[np.lexsort(votes.T[::-1])]
    starts = np.flatnonzero(np.diff(votes, axis=0, prepend=-1).any(1))
    vote_counts = np.diff(starts, append=len(votes))
    order = np.argsort(-vote_counts, kind="stable")[: np.count_nonzero(vote_counts >= MIN_VOTE_COUNT)]
    shifts = []
    covered: set[tuple[int, int, int]] = set()
    for first, second, shift in votes[starts[order]].tolist():
        if (first, second, shift) not in covered:
            nearby_shifts = range(shift - SHIFT_TOLERANCE_FRAMES, shift + SHIFT_TOLERANCE_FRAMES + 1)
            covered |= {(first, second, nearby_shift) for nearby_shift in nearby_shifts}
            shifts.append((first, second, shift))
    return np.array(shifts, np.int64).reshape(-1, 3)


def _find_equal_hashes(frame_hashes: FrameHashes) -> np.ndarray:
    """Return unique [pair_count, 2] rows of `frame_hashes` that are equal but for their unreliable bits."""
    # A key has a variant of the hash in its upper half, and the row in its lower half.
    keys = np.empty((2**PROBED_BIT_COUNT, len(frame_hashes.hashes)), "<u8")
    keys[0] = frame_hashes.hashes.astype(np.uint64) << 32 | np.arange(keys.shape[1], dtype=np.uint64)
    for index, bit_indices in enumerate(frame_hashes.unreliable_bits.T):
        np.bitwise_xor(keys[: 2**index], np.uint64(2**32) << bit_indices, keys[2**index : 2 ** (index + 1)])
    keys = keys.ravel()
    keys.sort()
    rows, hashes = keys.view("<u4").reshape(-1, 2).T
    repeats = np.flatnonzero(hashes[1:] == hashes[:-1])
    # Each key is paired with the next few, the first and the last of equal hash, which connects large groups.
    run_starts = np.flatnonzero(np.diff(repeats, prepend=-2) > 1)
    run_lengths = np.diff(run_starts, append=len(repeats))
    first = np.repeat(repeats[run_starts], run_lengths)
    last = first + np.repeat(run_lengths, run_lengths)
    positions = [(first, repeats + 1)]
    positions += [(repeats, np.minimum(repeats + offset, last)) for offset in _NEIGHBOR_OFFSETS]
    pairs = np.concatenate([rows[lower].astype(np.int64) << 32 | rows[higher] for lower, higher in positions])
    return np.column_stack(np.divmod(np.unique_counts(pairs).values, 2**32))


def _build_dct_basis() -> np.ndarray:
    """Return [64, 16]: the lowest-frequency DCT basis functions that are invariant to mirroring."""
    cosines = np.cos(np.pi * np.arange(8)[:, None] * (np.arange(8) + 0.5) / 8)
    orders = sorted(((y, x) for y in range(8) for x in (0, 2, 4, 6)), key=lambda order: np.hypot(*order))
    return np.array([np.outer(cosines[y], cosines[x]).ravel() for y, x in orders[:16]], np.float32).T


_DCT_BASIS = _build_dct_basis()


def find_shared_spans(first: np.ndarray, second: np.ndarray, shift: int) -> list[tuple[int, int]]:
    """Return the spans of `first` that `second` shows `shift` frames later, mirrored or not."""
    start, end = max(0, -shift), min(len(first), len(second) - shift)
    if end - start < MIN_MATCH_FRAMES:
        return []
    a = first[start:end].astype(np.float32)
    b = second[start + shift : end + shift].astype(np.float32)
    for oriented in (b, b[..., ::-1]):
        differences = [frames[LAG_FRAMES:] - frames[:-LAG_FRAMES] for frames in (a, oriented)]
        correlations = np.minimum(
            _correlate_locally(*differences), _correlate_locally(a, oriented)[LAG_FRAMES:]
        )
        spans = [
            (start + low, start + high + LAG_FRAMES)
            for low, high in find_true_runs(correlations >= MIN_CORRELATION)
        ]
        if spans := [(low, high) for low, high in spans if high - low >= MIN_MATCH_FRAMES]:
            return spans
    return []


def _correlate_locally(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Correlate over 2 s around each frame. Each is normalized, so that a flash or a cut cannot dominate."""
    a, b = (frames - frames.mean((1, 2), keepdims=True) for frames in (first, second))
    products = np.stack([(x * y).sum((1, 2)) for x, y in ((a, b), (a, a), (b, b))], -1)
    energies = products[:, 1:]
    products /= energies.mean(1, keepdims=True) + _NOISE_ENERGY
    cross, first_energy, second_energy = build_sliding_windows(products, FINGERPRINT_HZ).sum(-1).T
    return cross / (np.sqrt(first_energy * second_energy) + 1e-3)
