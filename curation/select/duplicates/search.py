"""Finds time ranges of two videos that show the same footage, in time near-linear in their total length.

Many dances share a room, so videos are compared by their frame differences. Two searches propose candidate
pairs: one for unedited duplicates, and one for reposts that are cropped, zoomed or played at another speed.
The pose and the torso color only confirm or reject a pair, so a video that the user removed, which has
neither, can match.

A fingerprint is a video reduced to 8x8 grayscale frames at 12 per second. A seed is a pair of similar time
windows, from which an alignment (a linear map between the two videos' frame indices) is extended. A track is
a dancer's poses and torso colors over time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from curation.measure.measurements import FINGERPRINT_HZ, DancerTrack
from curation.select.duplicates.alignment import Alignment, align_fingerprints, resample_frames
from curation.select.duplicates.candidates import Candidates, find_candidates
from curation.select.duplicates.dancer import compute_pose_error, have_different_colors
from curation.select.duplicates.index import FingerprintIndex
from curation.select.duplicates.match import DuplicateMatch
from curation.select.duplicates.unedited import find_shared_spans
from curation.select.duplicates.verification import have_different_backgrounds, is_same_footage
from tiktok3k.storage.hashing import compute_short_hash

MAX_PAIR_FAILURE_COUNT = 3
MAX_VIDEO_FAILURE_COUNT = 8
"""A pair is skipped once both videos have this many rejected alignments, which keeps the time linear."""
SPAN_TOLERANCE_FRAMES = FINGERPRINT_HZ / 2
_VIDEO_CACHE_SIZE = 1024

type ComparisonResult = tuple[Sequence[Sequence[Any]], int]
"""The fields of each accepted `Alignment`, and the number of rejected seeds."""


@dataclass(frozen=True)
class VideoSet:
    """The videos of a search. The functions take an index, and are called only for possible duplicates."""

    names: Sequence[str]
    read_fingerprint: Callable[[int], np.ndarray]
    read_track: Callable[[int], DancerTrack]


@dataclass(frozen=True)
class ComparisonCache:
    """Memoizes the comparisons of two videos, by a hash of their inputs."""

    video_keys: Sequence[str]
    """For each video, a text that changes whenever its fingerprint or its track does."""
    previous_results: Mapping[str, ComparisonResult] = field(default_factory=dict)
    results: dict[str, ComparisonResult] = field(default_factory=dict)
    """Those that the current search has used."""

    def get_or_compute(
        self, pair: Sequence[int], arguments: object, compare: Callable[[], ComparisonResult]
    ) -> tuple[list[Alignment], int]:
        """Return the result of `compare`, which depends only on the two videos `pair` and on `arguments`."""
        key = compute_short_hash([self.video_keys[index] for index in pair], arguments)
        alignments, failure_count = self.results[key] = self.previous_results.get(key) or compare()
        return [Alignment(*values) for values in alignments], failure_count


def find_duplicate_matches(
    names: Sequence[str],
    fingerprints: Sequence[np.ndarray],
    read_track: Callable[[str], DancerTrack] = lambda name: DancerTrack(),
) -> list[DuplicateMatch]:
    """Return the sorted matches among videos, without a cache. `first` precedes `second` in `names`.

    Args:
        names: The videos' ids.
        fingerprints: Their [frame_count, 8, 8] fingerprints.
        read_track: Returns the track of a name. It is called only for videos that may be duplicates.
    """
    if not names:
        return []
    candidates, _ = find_candidates(FingerprintIndex.from_fingerprints(fingerprints))
    videos = VideoSet(names, fingerprints.__getitem__, lambda index: read_track(names[index]))
    return verify_candidates(candidates, videos, ComparisonCache(names))


def verify_candidates(
    candidates: Candidates, videos: VideoSet, cache: ComparisonCache
) -> list[DuplicateMatch]:
    """Compare the videos of each of `candidates`, and return the sorted matches."""
    memoize = lru_cache(_VIDEO_CACHE_SIZE)
    videos = VideoSet(videos.names, memoize(videos.read_fingerprint), memoize(videos.read_track))
    alignments: dict[tuple[int, int], list[Alignment]] = defaultdict(list)
    for first, second, shift in candidates.shifts.tolist():
        compare = partial(_compare_at_shift, _VideoPair(videos, first, second), shift)
        alignments[first, second] += cache.get_or_compute((first, second), shift, compare)[0]
    failure_counts: Counter[int] = Counter()
    seed_groups = np.split(candidates.seeds, candidates.seed_counts.cumsum())[:-1]
    for (first, second), seeds in zip(candidates.video_pairs.tolist(), seed_groups, strict=True):
        if min(failure_counts[first], failure_counts[second]) < MAX_VIDEO_FAILURE_COUNT:
            known = alignments[first, second]
            compare = partial(_compare_from_seeds, _VideoPair(videos, first, second), seeds, known)
            alignments[first, second], failure_count = cache.get_or_compute(
                (first, second), (seeds.tobytes().hex(), known), compare
            )
            failure_counts.update({first: failure_count, second: failure_count})
    return sorted(
        _build_match(videos.names[first], videos.names[second], alignment)
        for (first, second), pair_alignments in alignments.items()
        for alignment in pair_alignments
    )


class _VideoPair:
    """Two videos whose measurements are read and converted only when a comparison needs them."""

    def __init__(self, videos: VideoSet, *indices: int) -> None:
        self._videos, self._indices = videos, indices

    def align_at_shift(self, shift: int) -> list[Alignment]:
        first, second = map(self._videos.read_fingerprint, self._indices)
        return [Alignment(start, end, 1.0, shift) for start, end in find_shared_spans(first, second, shift)]

    def has_same_appearance(self, alignment: Alignment) -> bool:
        first, second = self._frames
        frames = resample_frames(first, second, alignment)
        return not (have_different_backgrounds(frames) or have_different_colors(frames, *self._tracks))

    def align_seed(self, seed: Alignment) -> Alignment | None:
        first, second = self._frames
        return align_fingerprints(first, second, seed)

    def is_duplicate(self, alignment: Alignment) -> bool:
        first, second = self._frames
        frames = resample_frames(first, second, alignment)
        pose_error = compute_pose_error(alignment, *self._tracks)
        return is_same_footage(frames, pose_error) and not have_different_colors(frames, *self._tracks)

    @cached_property
    def _frames(self) -> list[np.ndarray]:
        fingerprints = map(self._videos.read_fingerprint, self._indices)
        return [fingerprint.reshape(-1, 64).astype(np.float32) for fingerprint in fingerprints]

    @cached_property
    def _tracks(self) -> list[DancerTrack]:
        return list(map(self._videos.read_track, self._indices))


def _compare_at_shift(pair: _VideoPair, shift: int) -> ComparisonResult:
    return list(filter(pair.has_same_appearance, pair.align_at_shift(shift))), 0


def _compare_from_seeds(pair: _VideoPair, seeds: np.ndarray, known: Sequence[Alignment]) -> ComparisonResult:
    """Extend `seeds`, and merge the verified results with the `known` alignments."""
    alignments, failure_count = list(known), 0
    extended: list[Alignment] = []
    for seed in map(Alignment.from_seed, seeds):
        if _is_covered(seed, alignments) or any(
            other.agrees_with(seed, SPAN_TOLERANCE_FRAMES) for other in extended
        ):
            continue
        alignment = pair.align_seed(seed)
        if alignment and _is_covered(alignment, alignments):
            extended.append(alignment)
        elif alignment and pair.is_duplicate(alignment):
            extended.append(alignment)
            # The search for unedited duplicates finds only fragments of a repost whose speed is near 1.
            alignments = [other for other in alignments if not _is_covered(other, [alignment])]
            alignments.append(alignment)
        elif (failure_count := failure_count + 1) == MAX_PAIR_FAILURE_COUNT:
            break
    return alignments, failure_count


def _is_covered(alignment: Alignment, others: Sequence[Alignment]) -> bool:
    return any(other.contains_alignment(alignment, SPAN_TOLERANCE_FRAMES) for other in others)


def _build_match(first: str, second: str, alignment: Alignment) -> DuplicateMatch:
    start, end, slope, offset = alignment
    shift_frames = offset + (1 - slope) / 2  # frame t is centered on the time (t + 0.5) / FINGERPRINT_HZ
    return DuplicateMatch(
        first, second, start / FINGERPRINT_HZ, end / FINGERPRINT_HZ, shift_frames / FINGERPRINT_HZ, 1 / slope
    )
