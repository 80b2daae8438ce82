"""Caches the segments and the duplicate matches, so that a change of thresholds opens no measurements.

A source is an input video, and its measurements are the arrays that `ingest` stores for it. A segment is a
time span of a source, and a candidate clip. One that exceeds `max_seconds` is the parent of the parts into
which it is split, and a new `max_seconds` replaces only those parts. The manifest is the user's list of
inputs. A duplicate match is a time range that two sources share. Transitions are shot changes, such as cuts.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from curation.measure.measurements import SourceMeasurements, get_current_version
from curation.measure.versions import read_measurement_versions
from curation.select.duplicates.match import MATCHER_VERSION, DuplicateMatch
from curation.select.parallel import BATCH_SIZE, map_batches
from curation.select.pinning import read_pinned_clips
from curation.select.records import Segment
from curation.select.segments import (
    MAX_UNSPLIT_S,
    RequestedSpan,
    SegmentationInput,
    segment_sources,
    split_segments,
)
from tiktok3k.dataset.catalog import SEGMENT_SCHEMA
from tiktok3k.dataset.embeddings import EMBEDDING_TYPE, SEGMENT_CACHE_FILE
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tables import read_table, write_table
from tiktok3k.errors import wrap_parse_errors
from tiktok3k.storage.hashing import compute_short_hash

SCORER_VERSION = 3
"""Increment it when the per-frame rejection reasons, segments or scores change. They are computed again, and
the kept clips retain their spans; see `pinning.py`.
"""
CACHE_VERSION = 1
"""Increment it when only the cache's columns or metadata change."""

_CACHE_COLUMNS = {  # `Segment` describes them
    "cache_key": pa.string(),
    "frame_reason": pa.string(),
    "span_index": pa.int32(),
    "parent_clip_id": pa.string(),
    "scene_hash": pa.int64(),
    "embedding": EMBEDDING_TYPE,
    "start_frame": pa.int32(),
    "end_frame": pa.int32(),
    "pose_activity": pa.binary(),
}
_SOURCE_COLUMNS = {"duration_s": pa.float64(), "transitions": pa.list_(pa.list_(pa.float64()))}
"""Of a `SourceRow`. They are null except in the first segment of each source."""
_SCHEMA = pa.unify_schemas([SEGMENT_SCHEMA, pa.schema(_CACHE_COLUMNS | _SOURCE_COLUMNS)])
_SPLIT_INPUT_COLUMNS = (
    *("clip_id", "source_id", "cache_key", "span_index"),
    *("start_frame", "end_frame", "pose_activity"),
)


class SegmentRequest(NamedTuple):
    """The manifest rows and review decisions that determine how one source is cut."""

    spans: Sequence[RequestedSpan]
    boundaries_s: Sequence[float]
    """The times at which a reviewer cut the source."""
    approved_spans: Sequence[Sequence[float]]
    """The time ranges that a reviewer kept."""
    pin_file: str | None
    """The file of clips whose span and crop must not change; see `pinning.py`."""


@dataclass(frozen=True)
class SegmentCache:
    """The results that do not depend on any rule but `max_seconds`."""

    segments: pa.Table
    """In no particular order. It has each long segment as well as its parts."""
    matches: list[DuplicateMatch]

    def drop_split_segments(self) -> pa.Table:
        """Return `segments` without those that have parts."""
        import pyarrow.compute as pc

        if self.segments["parent_clip_id"].null_count == len(self.segments):
            return self.segments  # a filter copies every column
        is_selected = pc.not_equal(self.segments["parent_clip_id"], self.segments["clip_id"]).fill_null(True)
        return self.segments.filter(is_selected)

    def get_source_columns(self) -> dict[str, tuple[float, list[list[float]]]]:
        """Return the `duration_s` and the `transitions` of each source, by id."""
        table = self.segments.select(["source_id", *_SOURCE_COLUMNS]).drop_null()
        source_ids, durations_s, transitions = table.to_pydict().values()
        return dict(zip(source_ids, zip(durations_s, transitions, strict=True), strict=True))


def update_segment_cache(
    dataset: DatasetDirectory,
    requests: Mapping[str, SegmentRequest],
    other_ids: Collection[str],
    max_seconds: float,
) -> SegmentCache:
    """Compute the segments and matches that the cache lacks, and store them. The caller locks the dataset.

    Args:
        dataset: The dataset.
        requests: The sources to cut into segments, by id.
        other_ids: Measured videos that take part only in the duplicate search.
        max_seconds: The duration above which a segment is split.
    """
    stored_table, stored_metadata = _read_cache(dataset)
    # The cached results of a source whose file is missing stay usable.
    versions = dict.fromkeys(requests, get_current_version()) | read_measurement_versions(dataset)
    keyed_requests = {
        repr((source_id, *request, versions[source_id])): (source_id, request)
        for source_id, request in requests.items()
    }
    table = _update_segments(
        dataset, stored_table, keyed_requests, stored_metadata.get("max_seconds", max_seconds), max_seconds
    )
    names = sorted([*requests, *other_ids])
    metadata = {
        "scorer_version": SCORER_VERSION,
        "cache_version": CACHE_VERSION,
        "max_seconds": max_seconds,
        "compared": compute_short_hash(names, MATCHER_VERSION, list(map(versions.get, names))),
    }
    if metadata["compared"] == stored_metadata.get("compared"):
        matches = [DuplicateMatch(*match) for match in stored_metadata["matches"]]
    else:
        from curation.select.duplicates.incremental import update_duplicate_matches  # its imports are slow

        matches = update_duplicate_matches(dataset, {name: versions.get(name) for name in names})
    if table is not stored_table or any(stored_metadata.get(key) != metadata[key] for key in metadata):
        write_table(_get_cache_path(dataset), table, metadata | {"matches": matches})
    return SegmentCache(table, matches)


def read_duplicate_matches(dataset: DatasetDirectory) -> list[DuplicateMatch]:
    """Read the matches that the last selection found."""
    if not (path := _get_cache_path(dataset)).exists():
        return []
    with wrap_parse_errors(path, f"rebuild it with: tiktok3k select {dataset}"):
        return [DuplicateMatch(*match) for match in read_table(path, ["frames"])[1]["matches"]]


def _get_cache_path(dataset: DatasetDirectory) -> Path:
    return dataset.catalog_directory / SEGMENT_CACHE_FILE


def _read_cache(dataset: DatasetDirectory) -> tuple[pa.Table, dict[str, Any]]:
    """Return the segments and the metadata. Another version invalidates all but the matches."""
    with suppress(OSError, pa.ArrowInvalid):
        table, metadata = read_table(_get_cache_path(dataset))
        is_current = (metadata.get("scorer_version"), metadata.get("cache_version")) == (
            SCORER_VERSION,
            CACHE_VERSION,
        )
        return table if is_current else _SCHEMA.empty_table(), metadata
    return _SCHEMA.empty_table(), {}


def _update_segments(
    dataset: DatasetDirectory,
    table: pa.Table,
    requests: Mapping[str, tuple[str, SegmentRequest]],
    previous_max_seconds: float,
    max_seconds: float,
) -> pa.Table:
    """Return the segments of `requests`, which are by cache key. That is `table` itself if it has them."""
    keys = table["cache_key"].to_pylist()
    if max_seconds == previous_max_seconds and requests.keys() == set(keys):
        return table
    valid_keys = requests.keys() & keys
    if max(max_seconds, MAX_UNSPLIT_S) != max(previous_max_seconds, MAX_UNSPLIT_S):
        # If either limit cuts a run of usable frames, a resulting segment is longer than half of that limit.
        valid_keys -= set(_select_long_segments(table, MAX_UNSPLIT_S / 2)["cache_key"].to_pylist())
    table = table.filter(pa.array([key in valid_keys for key in keys], pa.bool_()))
    missing = [(key, *request) for key, request in requests.items() if key not in valid_keys]
    batches = list(batched(missing, BATCH_SIZE, strict=False))
    new_tables = map_batches(partial(_segment_batch, dataset, max_seconds), batches)
    if max_seconds != previous_max_seconds:
        return _update_parts(dataset, pa.concat_tables([table, *new_tables]), max_seconds)
    if new_tables:
        return pa.concat_tables([table, _update_parts(dataset, pa.concat_tables(new_tables), max_seconds)])
    return table


def _update_parts(dataset: DatasetDirectory, table: pa.Table, max_seconds: float) -> pa.Table:
    """Replace the parts in `table` with those for `max_seconds`, and update each `parent_clip_id`."""
    import pyarrow.compute as pc  # its import is slow, and `verify` imports this module

    table = table.filter(pc.equal(table["parent_clip_id"], table["clip_id"]).fill_null(True))
    parents = _select_long_segments(table, max_seconds)
    batches = [
        parents[start : start + BATCH_SIZE].to_pylist() for start in range(0, len(parents), BATCH_SIZE)
    ]
    parts = pa.concat_tables([table[:0], *map_batches(partial(_split_batch, dataset, max_seconds), batches)])
    has_parts = pc.is_in(table["clip_id"], parts["parent_clip_id"].combine_chunks())
    parent_ids = pc.if_else(has_parts, table["clip_id"], pa.scalar(None, pa.string()))
    table = table.set_column(_SCHEMA.get_field_index("parent_clip_id"), "parent_clip_id", parent_ids)
    return pa.concat_tables([table, parts])


def _select_long_segments(table: pa.Table, min_seconds: float) -> pa.Table:
    """Return the `_SPLIT_INPUT_COLUMNS` of the segments that may be split and last `min_seconds` or more."""
    is_long = np.subtract(table["end_s"], table["start_s"]) >= min_seconds
    return table.select(_SPLIT_INPUT_COLUMNS).filter(is_long).drop_null()


def _segment_batch(
    dataset: DatasetDirectory, max_seconds: float, batch: Sequence[tuple[str, str, SegmentRequest]]
) -> pa.Table:
    """Return the unsplit segments of each cache key, source id and request of `batch`."""
    keys, source_columns = {source_id: key for key, source_id, _ in batch}, {}

    def read_source(source_id: str, request: SegmentRequest) -> SegmentationInput:
        measurements = SourceMeasurements.from_file(dataset, source_id)
        times_s = measurements.times
        source_columns[source_id] = {
            "duration_s": times_s[-1],
            "transitions": times_s[measurements.transitions].tolist(),
        }
        spans, boundaries_s, approved_spans, pin_file = request
        pinned_clips = read_pinned_clips(dataset, pin_file)
        return SegmentationInput(source_id, measurements, spans, boundaries_s, approved_spans, pinned_clips)

    rows = [
        {**segment, "cache_key": keys[segment["source_id"]], **source_columns.pop(segment["source_id"], {})}
        for segment in segment_sources([read_source(*item[1:]) for item in batch], max_seconds)
    ]
    return pa.Table.from_pylist(rows, _SCHEMA)


def _split_batch(dataset: DatasetDirectory, max_seconds: float, parents: Sequence[Segment]) -> pa.Table:
    """Return the parts of `parents`, which have the `_SPLIT_INPUT_COLUMNS`."""
    # Reading all files first is faster than alternating between reading and computing.
    source_ids = dict.fromkeys(parent["source_id"] for parent in parents)
    measurements = {source_id: SourceMeasurements.from_file(dataset, source_id) for source_id in source_ids}
    parts = split_segments([(parent, measurements[parent["source_id"]]) for parent in parents], max_seconds)
    keys = {parent["source_id"]: parent["cache_key"] for parent in parents}
    for part in parts:
        part["cache_key"] = keys[part["source_id"]]
    return pa.Table.from_pylist(parts, _SCHEMA)
