"""Ranks the clips that pass the filter rules: among duplicates, among long segments, and up to a clip count.

A source is an input video, a segment is a time span of it, and a match is a time range that two sources
share. A long segment exceeds `--max-seconds`, and its parts are the segments into which it is cut. An
approved clip is one that a reviewer kept. A cell is one combination of the values that `--balance` names.
A clip is rejected by setting its `reasons`. Its tags are categorical columns, such as `genre`.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from curation.identity import normalize_creator
from curation.select.balance import get_cell
from curation.select.duplicates.match import DuplicateMatch
from curation.select.records import Segment, get_duration_s
from curation.select.rules import CREATOR_LIMIT_REASON, SelectionRules
from tiktok3k.dataset.records import ClipRow, SourceRow

MIN_DUPLICATE_OVERLAP_S = 0.5
_MIN_DUPLICATE_FRACTION = 0.5
_RESOLUTION_STEP = 16
"""Duplicates whose short sides are in one step of this many pixels rank equally by resolution."""
_TEXT_PENALTY = 20
_FIRST_LISTED_BONUS = 0.05
"""These two are in units of sharpness. Of duplicates with similar quality, the first listed is kept."""
_DIVERSITY_PENALTY = 0.8
"""A clip's quality is multiplied by this for each selected clip with its source, creator or scene."""
_MAX_PENALTY_COUNT = 30

type _HeapEntry = tuple[bool, float, str, int]
"""Whether a clip lacks approval, its negated score, its id and its index."""


class DuplicateIndex:
    """Looks up duplicate matches by source and time range."""

    def __init__(self, matches: Iterable[DuplicateMatch]) -> None:
        self._matches = defaultdict(list)
        for match in matches:
            self._matches[match.first].append(match)
            self._matches[match.second].append(match.swap_videos())

    def find_matches(self, clip: ClipRow) -> list[DuplicateMatch]:
        """Return the matches that overlap `clip`, cut to its time range, with its source as `first`."""
        if clip["source_id"] not in self._matches:
            return []
        overlaps = (
            match._replace(start_s=max(match.start_s, clip["start_s"]), end_s=min(match.end_s, clip["end_s"]))
            for match in self._matches[clip["source_id"]]
        )
        return [match for match in overlaps if match.end_s - match.start_s > MIN_DUPLICATE_OVERLAP_S]


class _KeptRange(NamedTuple):
    """A kept clip on the timeline of one source. `duration_s` is its full duration at that source's speed."""

    clip: Segment
    start_s: float
    end_s: float
    duration_s: float


def mark_duplicates(clips: Sequence[Segment], duplicates: DuplicateIndex) -> None:
    """Reject each clip that shares half of itself with better clips, or contains half of a better clip."""
    # A kept clip is recorded on its duplicates' timelines too, since not every pair of duplicates is matched.
    kept_ranges: dict[str, list[_KeptRange]] = defaultdict(list)
    for clip in _sort_by_preference([clip for clip in clips if duplicates.find_matches(clip)], duplicates):
        matches, duration_s = duplicates.find_matches(clip), get_duration_s(clip)
        # By the id of a kept clip: the overlap and that clip's duration, both at the speed of `clip`.
        overlaps: dict[str, tuple[float, float]] = {}
        for match in matches:
            map_time = match.swap_videos().map_time
            for kept in kept_ranges[match.second]:
                overlap_s = min(match.end_s, map_time(kept.end_s)) - max(
                    match.start_s, map_time(kept.start_s)
                )
                previous_s, _ = overlaps.get(kept.clip["clip_id"], (0, 0))
                if kept.clip["source_id"] != clip["source_id"] and overlap_s > previous_s:
                    overlaps[kept.clip["clip_id"]] = overlap_s, kept.duration_s * match.speed
        kept_id, (max_overlap_s, kept_duration_s) = max(
            overlaps.items(), key=lambda item: item[1][0], default=("", (0, 1))
        )
        is_duplicate = (
            sum(overlap_s for overlap_s, _ in overlaps.values()) >= _MIN_DUPLICATE_FRACTION * duration_s
            or max_overlap_s >= _MIN_DUPLICATE_FRACTION * kept_duration_s
        )
        if is_duplicate and not clip.get("approved"):
            clip["reasons"], clip["duplicate_of"] = ["duplicate"], kept_id
            continue
        kept_ranges[clip["source_id"]].append(_KeptRange(clip, clip["start_s"], clip["end_s"], duration_s))
        for match in matches:
            start_s, end_s = match.map_time(match.start_s), match.map_time(match.end_s)
            kept_ranges[match.second].append(_KeptRange(clip, start_s, end_s, duration_s / match.speed))


def _sort_by_preference(clips: Sequence[Segment], duplicates: DuplicateIndex) -> list[Segment]:
    """Sort by approval, resolution, the source's total duration and image quality, best first."""
    source_durations_s: dict[str, float] = defaultdict(float)
    for clip in clips:
        source_durations_s[clip["source_id"]] += get_duration_s(clip)
    row_indices = {clip["source_id"]: clip["source_row"] for clip in clips}

    def get_sort_key(clip: Segment) -> tuple[bool, int, int, float, int]:
        is_listed_first = all(
            row_indices.get(match.second, math.inf) > clip["source_row"]
            for match in duplicates.find_matches(clip)
        )
        return (
            clip.get("approved", False),
            min(clip["width"], clip["height"]) // _RESOLUTION_STEP,
            round(source_durations_s[clip["source_id"]]),
            clip["sharpness"]
            - _TEXT_PENALTY * clip["text_in_picture"]
            + _FIRST_LISTED_BONUS * is_listed_first,
            -clip["source_row"],
        )

    return sorted(clips, key=get_sort_key, reverse=True)


def resolve_long_segments(clips: Sequence[Segment], long_share: float) -> list[Segment]:
    """Return `clips` with either each long segment or its parts.

    Of the long segments that pass the rules, and whose parts pass all but `too_short`, the best fraction
    `long_share` stays unsplit.
    """
    parents = [clip for clip in clips if clip["parent_clip_id"] == clip["clip_id"]]
    rejected_ids = {clip["parent_clip_id"] for clip in clips if clip["reasons"] not in ([], ["too_short"])}
    parents = [clip for clip in parents if not clip["reasons"] and clip["clip_id"] not in rejected_ids]
    parents.sort(key=lambda clip: (-clip["quality"], clip["clip_id"]))
    unsplit_ids = {clip["clip_id"] for clip in parents[: round(long_share * len(parents))]}
    return [
        clip
        for clip in clips
        if (clip["parent_clip_id"] == clip["clip_id"]) == (clip["parent_clip_id"] in unsplit_ids)
    ]


def mark_over_limits(clips: Sequence[Segment], sources: Sequence[SourceRow], rules: SelectionRules) -> None:
    """Reject the clips beyond the total count `rules.target`, and beyond `rules.max_per_creator`.

    Clips are chosen greedily: approved ones first, then from the `rules.balance` cell with the fewest chosen
    clips, and then by quality and diversity. An approved clip counts toward its creator's limit, and can
    exceed it.
    """
    tag_lists, max_per_creator = rules.tag_lists, rules.max_per_creator or math.inf
    remaining_count = len(clips) if rules.target is None else rules.target
    creators = [normalize_creator(sources[clip["source_row"]]["creator"]) for clip in clips]
    selected_counts: dict[object, int] = defaultdict(int)  # by source id, creator and scene hash; 0 for None

    def list_groups(index: int) -> tuple[object, ...]:
        return clips[index]["source_id"], creators[index], clips[index]["scene_hash"]

    def build_entry(index: int) -> _HeapEntry:
        clip = clips[index]
        penalty_count = min(sum(map(selected_counts.__getitem__, list_groups(index))), _MAX_PENALTY_COUNT)
        score = clip["quality"] * _DIVERSITY_PENALTY**penalty_count
        return not clip.get("approved"), -score, clip["clip_id"], index

    def pop_best_clip(heap: list[_HeapEntry]) -> int | None:
        # A score can only decrease, so an entry is updated lazily, when it reaches the top of the heap.
        while heap:
            is_unapproved, _, _, index = entry = heapq.heappop(heap)
            if is_unapproved and selected_counts[creators[index]] >= max_per_creator:
                clips[index]["reasons"] = [CREATOR_LIMIT_REASON]
            elif (updated_entry := build_entry(index)) == entry:
                return index
            else:
                heapq.heappush(heap, updated_entry)
        return None

    cell_heaps = defaultdict(list)
    for entry in sorted(map(build_entry, range(len(clips)))):
        clip = clips[entry[-1]]
        cell_heaps[get_cell(clip, sources[clip["source_row"]], rules.balance, tag_lists)].append(entry)
    # For each cell: whether it has no approved clip left, its number of chosen clips, and its entries.
    queue = sorted((heap[0][0], 0, heap) for heap in cell_heaps.values())
    while queue and remaining_count:
        _, cell_count, heap = heapq.heappop(queue)
        if (index := pop_best_clip(heap)) is not None:
            remaining_count -= 1
            for group in list_groups(index):
                selected_counts[group] += group is not None
        if heap:
            heapq.heappush(queue, (heap[0][0], cell_count + 1, heap))
    for heap in cell_heaps.values():
        for *_, index in heap:
            clips[index]["reasons"] = ["over_target"]
