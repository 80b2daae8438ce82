"""The search index: the features by which videos are proposed as duplicates, concatenated over all videos.

A fingerprint is a video reduced to 8x8 grayscale frames at 12 per second. A window is a few seconds of it,
and its descriptor is a vector that summarizes the motion.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from curation.select.duplicates.descriptors import describe_windows
from curation.select.duplicates.neighbors import compute_lsh_signatures
from curation.select.duplicates.unedited import FrameHashes, compute_frame_hashes

_INT8_SCALE = 127


@dataclass(frozen=True)
class FingerprintIndex:
    """The rows of each array are grouped by video, and depend on that video's fingerprint only."""

    hash_counts: np.ndarray
    """[video_count]: each video's number of rows in the next three arrays, which form a `FrameHashes`."""
    frame_indices: np.ndarray
    hashes: np.ndarray
    unreliable_bits: np.ndarray
    """For each perceptual hash in `hashes`, the indices of the bits that noise is most likely to flip."""
    window_counts: np.ndarray
    """[video_count]: each video's number of rows in the next three arrays."""
    spans: np.ndarray
    """float32 [window_count, 2]: the first and the last frame."""
    descriptors: np.ndarray
    """int8 [window_count, DESCRIPTOR_SIZE]."""
    signatures: np.ndarray
    """uint8 [window_count, byte_count]: locality-sensitive hashes of `descriptors`."""

    @classmethod
    def from_fingerprints(cls, fingerprints: Sequence[np.ndarray]) -> Self:
        """Index the [frame_count, 8, 8] `fingerprints`. There must be at least one."""
        return cls.from_indexes(list(map(cls._from_fingerprint, fingerprints)))

    @classmethod
    def from_indexes(cls, indexes: Sequence[Self]) -> Self:
        """Return one index of the videos of `indexes`, in order."""
        columns = zip(*(index.get_arrays().values() for index in indexes), strict=True)
        return cls(*map(np.concatenate, columns))

    @property
    def frame_hashes(self) -> FrameHashes:
        """The hashes of all videos."""
        return FrameHashes(self.frame_indices, self.hashes, self.unreliable_bits)

    @cached_property
    def window_offsets(self) -> np.ndarray:
        """[video_count + 1]: the index of each video's first window, and the number of windows."""
        return np.cumulative_sum(self.window_counts, include_initial=True)

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the constructor's arguments."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def slice_videos(self, start: int, end: int) -> Self:
        """Return a view of the videos [`start`, `end`)."""
        hash_rows = slice(self._hash_offsets[start], self._hash_offsets[end])
        window_rows = slice(self.window_offsets[start], self.window_offsets[end])
        return type(self)(
            self.hash_counts[start:end],
            self.frame_indices[hash_rows],
            self.hashes[hash_rows],
            self.unreliable_bits[hash_rows],
            self.window_counts[start:end],
            self.spans[window_rows],
            self.descriptors[window_rows],
            self.signatures[window_rows],
        )

    @cached_property
    def _hash_offsets(self) -> np.ndarray:
        return np.cumulative_sum(self.hash_counts, include_initial=True)

    @classmethod
    def _from_fingerprint(cls, fingerprint: np.ndarray) -> Self:
        frame_hashes, windows = compute_frame_hashes(fingerprint), describe_windows(fingerprint)
        descriptors = np.rint(windows.descriptors * _INT8_SCALE).astype(np.int8)
        return cls(
            np.array([len(frame_hashes.frame_indices)]),
            *frame_hashes,
            np.array([len(descriptors)]),
            windows.spans,
            descriptors,
            compute_lsh_signatures(descriptors),
        )
