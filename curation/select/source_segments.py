"""Connects the rows of the sources table with their cached segments.

A source is an input video, with one row for each time that a manifest (the user's list of inputs) names it.
Its measurements are the arrays that `ingest` stores. A segment is a time span of it, and a candidate clip.
Decisions are the user's edits in `tiktok3k review`. A pinned clip keeps its span and crop when the scoring
code (`SCORER_VERSION`) changes. `released_crop` is a crop that the manifest specifies.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa

from curation.measure.measurements import list_measured_sources
from curation.measure.versions import is_marked_outdated
from curation.select.cache import SCORER_VERSION, SegmentCache, SegmentRequest, update_segment_cache
from curation.select.decisions import ReviewDecisionIndex
from curation.select.pinning import list_pin_files, pin_kept_clips
from curation.select.records import Segment
from curation.select.rules import SelectionRules
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow

_UNUSED_COLUMNS = (
    *("track", "frames", "crop_x", "crop_y", "person_score", "embedding", "pose_activity"),
    *("cache_key", "start_frame", "end_frame", "duration_s", "transitions"),
)


def group_measured_rows(sources: Sequence[SourceRow]) -> dict[str, list[int]]:
    """Return the indices of the rows that have measurements, by source id."""
    row_indices = defaultdict(list)
    for index, source in enumerate(sources):
        if _has_measurements(source):
            row_indices[source["source_id"]].append(index)
    return row_indices


def update_source_segments(
    dataset: DatasetDirectory,
    sources: Sequence[SourceRow],
    row_indices: Mapping[str, Sequence[int]],
    decisions: ReviewDecisionIndex,
    rules: SelectionRules,
) -> SegmentCache:
    """Bring the segment cache up to date for the sources in `row_indices`, and return it."""
    if catalog.read_scorer_version(dataset) not in (None, SCORER_VERSION):
        pin_kept_clips(dataset, row_indices)
    # Both settings affect clip boundaries. `long_share` is the fraction of longer segments that stay unsplit.
    pin_files = list_pin_files(dataset, rules.max_seconds, rules.long_share)
    spans = [(source["start_s"], source["end_s"], source["released_crop"]) for source in sources]
    requests = {
        source_id: SegmentRequest(
            [spans[index] for index in indices],
            decisions.list_boundary_times(source_id),
            decisions.list_approved_spans(source_id),
            pin_files.get(source_id),
        )
        for source_id, indices in row_indices.items()
    }
    # The duplicate search also covers videos that no manifest lists any more, so that a duplicate of one
    # still inherits its train/val/test split and any refusal of consent.
    other_ids = list_measured_sources(dataset) - requests.keys()
    return update_segment_cache(dataset, requests, other_ids, rules.max_seconds)


def update_source_rows(
    sources: Sequence[SourceRow], cache: SegmentCache, stored_splits: Mapping[str, str]
) -> None:
    """Set the `duration_s`, `transitions` (cuts and fades) and stored dataset `split` of `sources`."""
    source_columns = cache.get_source_columns()
    for source in sources:
        if _has_measurements(source):
            source["duration_s"], source["transitions"] = source_columns[source["source_id"]]
        source["split"] = stored_splits.get(source["source_id"])


def list_segments(segments: pa.Table, row_indices: Mapping[str, Sequence[int]]) -> list[Segment]:
    """Return the columns of `segments` that the built-in rules need, with each row's `source_row`."""
    clips: list[Segment] = segments.drop_columns(_UNUSED_COLUMNS).to_pylist()
    for index, clip in enumerate(clips):
        clip["cache_index"], clip["approved"] = index, False
        clip["source_row"] = row_indices[clip["source_id"]][clip["span_index"]]
    return clips


def _has_measurements(source: SourceRow) -> bool:
    return source["status"] == "ok" or is_marked_outdated(source)
