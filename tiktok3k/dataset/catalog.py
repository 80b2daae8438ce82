"""Reads the catalog: a dataset's Parquet tables of sources and clips.

A source is an input video. The clips table has a row for each segment (time range) of a source, which the
filter rules and human review either keep as a clip or reject. Times are seconds from the first displayed
frame, and ends are exclusive. `tiktok3k.dataset.records` describes the columns.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow
from tiktok3k.dataset.tables import read_table
from tiktok3k.errors import Tiktok3kError, require, wrap_parse_errors
from tiktok3k.storage.atomic import list_file_names
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.video.formats import get_content_size

SOURCES_FILE, CLIPS_FILE = "sources.parquet", "clips.parquet"
MANIFEST_PROVENANCE_COLUMNS = ("creator", "license", "consent", "genre", "caption")
"""Provenance is a source's metadata. These columns come from the manifest, the user's table of videos."""
PROVENANCE_COLUMNS = (*MANIFEST_PROVENANCE_COLUMNS, "title", "link")
"""`title` and `link` normally come from the metadata of a download."""

SOURCE_SCHEMA = pa.schema(
    {
        "source_id": pa.string(),
        "input": pa.string(),
        "status": pa.string(),
        "reason": pa.string(),
        "transitions": pa.list_(pa.list_(pa.float64())),  # the start and end of each cut or fade
        "duration_s": pa.float64(),
        "start_s": pa.float64(),
        "end_s": pa.float64(),
        "asked_split": pa.string(),  # the split that the manifest requests
        "split": pa.string(),
        "released_crop": pa.string(),  # a fixed crop from a published dataset's manifest, or "whole"
        "file": pa.string(),
        "file_from_dataset": pa.string(),
        "file_bytes": pa.int64(),
        "file_sha256": pa.string(),
        **dict.fromkeys(PROVENANCE_COLUMNS, pa.string()),
    }
)
"""The schema of `SourceRow`. The manifest's custom columns follow these, as strings."""

SCORE_COLUMNS = (
    *("quality", "motion", "person_score", "dancer_height", "sharpness", "brightness"),
    *("camera_motion", "text_on_dancer", "text_in_picture", "dance_score", "real_score"),
)
"""`real_score` rates a real person against a cartoon or rendering. `text_*` measure text overlays."""
TAG_NAMES = ("genre", "setting", "camera")
"""A tag is a categorical label. Each is a text column, and has a column `NAME_confidence` from 0 to 1."""
SEGMENT_SCHEMA = pa.schema(
    {
        "clip_id": pa.string(),
        "source_id": pa.string(),
        "start_s": pa.float64(),
        "end_s": pa.float64(),
        "frames": pa.int32(),
        "fps": pa.float64(),
        **dict.fromkeys(("width", "height", "crop_x", "crop_y"), pa.int32()),
        "framing": pa.string(),  # how much of the body is visible
        **dict.fromkeys(SCORE_COLUMNS, pa.float64()),
        **dict.fromkeys(TAG_NAMES, pa.string()),
        **{f"{name}_confidence": pa.float64() for name in TAG_NAMES},
        "track": pa.list_(pa.float32()),  # the dancer's boxes, flattened: time_s, left, top, right, bottom
    }
)
SELECTION_SCHEMA = pa.schema(
    {
        "kept": pa.bool_(),
        "reasons": pa.list_(pa.string()),
        "approved": pa.bool_(),  # exempt from the thresholds, as after a review; absent in version 0.1.0
        "duplicate_of": pa.string(),
        "split": pa.string(),
        "source_row": pa.int32(),
        "provenance": pa.string(),  # JSON
        "caption": pa.string(),
        "caption_origin": pa.string(),
    }
)
"""A `ClipRow` has the columns of `SEGMENT_SCHEMA` and `SELECTION_SCHEMA`, and two for each custom tag."""


def has_catalog(dataset: DatasetDirectory) -> bool:
    """Return whether `dataset` has a clips table."""
    return (dataset.catalog_directory / CLIPS_FILE).exists()


def read_sources(dataset: DatasetDirectory, columns: Sequence[str] | None = None) -> pa.Table:
    """Read the table of `SourceRow` rows, or only its `columns`."""
    return _read_catalog_table(dataset, SOURCES_FILE, columns)[0]


def read_clips(dataset: DatasetDirectory, columns: Sequence[str] | None = None) -> pa.Table:
    """Read the table of `ClipRow` rows, both kept and rejected, or only its `columns`.

    A column that the catalog of an earlier release lacks is filled with nulls.
    """
    table = _read_catalog_table(dataset, CLIPS_FILE, columns)[0]
    for field in (*SEGMENT_SCHEMA, *SELECTION_SCHEMA):
        if field.name not in table.schema.names and (columns is None or field.name in columns):
            table = table.append_column(field, pa.nulls(table.num_rows, field.type))
    return table.select([name for name in columns if name in table.schema.names]) if columns else table


def read_stored_rules(dataset: DatasetDirectory) -> dict[str, Any]:
    """Return the filter rules of the catalog by field name, or an empty dict without a catalog."""
    return read_clips_metadata(dataset).get("rules", {})


def read_scorer_version(dataset: DatasetDirectory) -> int | None:
    """Return the version of the code that segmented and scored the clips, or None without a catalog."""
    return read_clips_metadata(dataset).get("scorer_version", 1) if has_catalog(dataset) else None


def compute_decisions_hash(dataset: DatasetDirectory) -> str:
    """Return a hash that changes when a review decision is added or deleted."""
    return compute_short_hash(sorted(list_file_names(dataset.decisions_directory)))


def is_catalog_stale(dataset: DatasetDirectory) -> bool:
    """Return whether the review decisions have changed since the catalog was written."""
    return _read_catalog_table(dataset, CLIPS_FILE, ["kept"])[1]["decisions"] != compute_decisions_hash(
        dataset
    )


def read_clips_metadata(dataset: DatasetDirectory) -> dict[str, Any]:
    """Read the JSON metadata of the clips table, or return an empty dict without a catalog."""
    return _read_catalog_table(dataset, CLIPS_FILE, ["kept"])[1] if has_catalog(dataset) else {}


def _read_catalog_table(
    dataset: DatasetDirectory, file_name: str, columns: Sequence[str] | None
) -> tuple[pa.Table, dict[str, Any]]:
    path = dataset.catalog_directory / file_name
    ingest_command = f"tiktok3k ingest INPUT --dataset {dataset}"
    require(has_catalog(dataset), f"{dataset} has no catalog yet; create it with: {ingest_command}")
    advice = f"restore it, or delete its directory and run this with your selection rules: {ingest_command}"
    require(path.exists(), f"{path} is missing; {advice}")
    with wrap_parse_errors(path, advice):
        return read_table(path, columns)


def resolve_source_path(dataset: DatasetDirectory, source: SourceRow) -> Path:
    """Return the video file of `source`. Raise if it is missing or its size has changed.

    Both the relative and the absolute path are tried, so the dataset can move with or without its videos.
    """
    candidates = [dataset.root / source["file_from_dataset"], Path(source["file"] or dataset.root)]
    existing_paths = [
        path for path in candidates if source["file_bytes"] and path != dataset.root and path.exists()
    ]
    require(
        existing_paths,
        f"{source['file'] or candidates[0]} is missing; restore it, or ingest it from its new path",
    )
    for path in existing_paths:
        if get_content_size(path) == source["file_bytes"]:
            return path
    raise Tiktok3kError(f"{existing_paths[0]} has changed since it was measured; ingest it again")
