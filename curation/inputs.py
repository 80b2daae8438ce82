"""Stores the rows of every ingested input, and erases the data of removed videos from them.

An input is the argument of one `tiktok3k ingest` call, such as a manifest (a table of videos). An entry is
one stored row of it, and a source is the video that it names. A tombstone is a marker file for a removed
source, URL or creator. Consent is the filmed person's permission, from a column of the manifest.
"""

import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from curation.download.options import ListingFilter
from curation.download.records import compute_url_key
from curation.download.urls import normalize_url, redact_secrets
from curation.identity import get_content_source_id, normalize_creator
from curation.input_records import ENTRY_ONLY_KEYS, InputEntry, InputRecord, read_input_records
from curation.limits import FILE_TOO_LARGE, MAX_FILE_BYTES
from curation.manifest.consent import read_consent
from curation.manifest.parser import ManifestRow
from tiktok3k.dataset.catalog import PROVENANCE_COLUMNS, SOURCE_SCHEMA
from tiktok3k.dataset.layout import WHOLE_SOURCE_CROP, DatasetDirectory, is_unfiltered
from tiktok3k.dataset.tombstones import REMOVED_INPUT, build_redacted_row, list_tombstones, write_tombstones
from tiktok3k.errors import InputError
from tiktok3k.storage.atomic import write_json
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.video.formats import (
    RELATIVE_MASK_DIRECTORY,
    compute_content_sha256,
    get_content_size,
    list_frame_files,
    list_mask_files,
)

_RESERVED_COLUMNS = frozenset((*SOURCE_SCHEMA.names, *ENTRY_ONLY_KEYS)) - set(PROVENANCE_COLUMNS)
"""A manifest column with one of these names is stored with the prefix `manifest_`. The provenance columns,
such as creator and license, are the user's to set.
"""
_HASHING_THREAD_COUNT = 4

type _HashCache = dict[tuple[str | None, int, int], str]
"""The SHA-256 of local files by (path, size in bytes, ctime in nanoseconds)."""


def register_input(
    dataset: DatasetDirectory,
    input_location: str,
    rows: Sequence[ManifestRow],
    no_filter: bool | None = None,
    listing_filter: ListingFilter = ListingFilter(),
) -> list[InputEntry]:
    """Replace the stored entries of `input_location` with `rows`, and return them, without URL secrets.

    If `no_filter` is None, the input's stored value applies. `listing_filter`, which selects among a
    playlist's videos, overrides the stored fields. `--no-filter` takes each source whole as one clip,
    to which no quality threshold applies.
    """
    name_hashes = _compute_name_hashes(dataset, input_location)
    records = read_input_records(dataset)
    hash_cache: _HashCache = {
        (entry["file"], entry["file_bytes"], entry["changed_ns"]): entry["file_sha256"]
        for record in records.values()
        for entry in record["entries"]
        if entry.get("file_sha256")
    }
    with ThreadPoolExecutor(_HASHING_THREAD_COUNT) as executor:
        entries = list(executor.map(lambda row: _build_entry(dataset, row, hash_cache), rows))
    file_name = next((name for name, record in records.items() if name_hashes & set(record["names"])), None)
    stored_no_filter = bool(file_name and records[file_name].get("no_filter"))
    no_filter = stored_no_filter if no_filter is None else no_filter
    if no_filter:
        _mark_unfiltered_entries(entries)
    stored_filter_fields = records[file_name].get("listing_filter", {}) if file_name else {}
    filter_fields = listing_filter.apply_to(stored_filter_fields)
    for entry in entries:
        if filter_fields and "key" in entry:  # the hash of its URL; a local file has none
            entry["listing_filter"] = filter_fields
    previous_entries = (
        [*records[file_name].get("past_entries", []), *records[file_name]["entries"]] if file_name else []
    )
    previous_ids = {entry["input"]: entry["source_id"] for entry in previous_entries}
    for entry in entries:
        if entry.get("status") == "failed":  # a missing file keeps its source_id
            entry["source_id"] = previous_ids.get(entry["input"], entry["source_id"])
    tombstones = list_tombstones(dataset)
    write_tombstones(
        dataset,
        {entry["source_id"] for entry in entries if has_removed_creator(entry, tombstones)} - tombstones,
    )
    entries = _redact_entries(entries, list_tombstones(dataset))
    are_options_changed = (no_filter, filter_fields) != (stored_no_filter, stored_filter_fields)
    if file_name is None or records[file_name]["entries"] != entries or are_options_changed:
        record = InputRecord(
            names=sorted(name_hashes),
            time=time.time(),
            entries=entries,
            listing_filter=filter_fields,
            no_filter=no_filter,
            past_entries=_list_past_entries(previous_entries, entries),
        )
        write_json(
            dataset.inputs_directory / (file_name or f"{compute_short_hash(record['names'])}.json"), record
        )
    return entries


def read_input_entries(dataset: DatasetDirectory) -> list[InputEntry]:
    """Return the current entries, oldest input first.

    The entries of a newer input replace those of an older one that have the same `input` and `source_id`.
    Only another entry of `--no-filter` replaces one of `--no-filter`.
    """
    entries_by_input: list[list[InputEntry]] = []
    newer_entries: dict[tuple[str, str], list[InputEntry]] = {}
    for record in sorted(read_input_records(dataset).values(), key=lambda record: -record["time"]):
        current_entries = []
        for entry in record["entries"]:
            replacements = newer_entries.get((entry["input"], entry["source_id"]))
            if not replacements or (is_unfiltered(entry) and not any(map(is_unfiltered, replacements))):
                current_entries.append(entry)
            for replacement in replacements or ():  # an entry without a consent value inherits the older one
                if (consent := read_consent(entry)) and not read_consent(replacement):
                    cast(dict[str, Any], replacement)[consent.column] = consent.value
        for entry in current_entries:
            newer_entries.setdefault((entry["input"], entry["source_id"]), []).append(entry)
        entries_by_input.append(current_entries)
    return [entry for entries in reversed(entries_by_input) for entry in entries]


def list_past_and_current_entries(dataset: DatasetDirectory) -> list[InputEntry]:
    """List every entry of every input, including replaced and deleted ones."""
    records = read_input_records(dataset).values()
    return [entry for record in records for entry in (*record["entries"], *record.get("past_entries", ()))]


def redact_removed_entries(dataset: DatasetDirectory) -> None:
    """Rewrite the input records so that only the `source_id` of each removed source remains."""
    tombstones = list_tombstones(dataset)
    for file_name, record in read_input_records(dataset).items():
        past_entries = [
            entry for entry in record.get("past_entries", []) if not _is_removed(entry, tombstones)
        ]
        entries = _redact_entries(record["entries"], tombstones)
        if (entries, past_entries) != (record["entries"], record.get("past_entries", [])):
            write_json(
                dataset.inputs_directory / file_name,
                {**record, "entries": entries, "past_entries": past_entries},
            )


def list_creators(row: Mapping[str, Any]) -> list[str]:
    """List the creator's user name and display name in a source row or entry, omitting empty values."""
    return [row[column] for column in ("creator", "creator_name") if row.get(column)]


def has_removed_creator(row: Mapping[str, Any], tombstones: set[str]) -> bool:
    """Return whether `tombstones` contains the user name or display name of the creator of `row`."""
    return bool(tombstones) and any(
        compute_creator_tombstone(name) in tombstones for name in list_creators(row)
    )


def compute_creator_tombstone(creator: str | None) -> str:
    """Return the file name of the tombstone of `creator`."""
    return compute_short_hash("creator", normalize_creator(creator))


def _compute_name_hashes(dataset: DatasetDirectory, input_location: str) -> set[str]:
    """Hash the names that identify an input: its URL, or its absolute and dataset-relative paths."""
    if not os.path.exists(input_location):  # noqa: PTH110 (a URL need not be a valid path)
        return {compute_short_hash(input_location)}
    path = Path(input_location).resolve()
    return {compute_short_hash(path), compute_short_hash(os.path.relpath(path, dataset.root))}


def _mark_unfiltered_entries(entries: list[InputEntry]) -> None:
    """Apply `--no-filter`. If the input has val or test rows, the rows without a split go to train."""
    has_held_out_rows = any(entry["asked_split"] in ("val", "test") for entry in entries)
    for entry in entries:
        entry["released_crop"] = WHOLE_SOURCE_CROP  # a fixed crop; this one marks an unfiltered entry
        if has_held_out_rows:
            entry["asked_split"] = entry["asked_split"] or "train"
        if (file := entry.get("file")) and list_mask_files(Path(file)):
            cast(dict[str, Any], entry)["mask_directory"] = RELATIVE_MASK_DIRECTORY


def _list_past_entries(previous_entries: list[InputEntry], entries: list[InputEntry]) -> list[InputEntry]:
    """List the `previous_entries` whose source or creator is absent from `entries`."""

    def get_identity(entry: InputEntry) -> tuple[object, ...]:
        return entry["source_id"], entry["input"], entry.get("creator"), entry.get("file")

    current_identities = set(map(get_identity, entries))
    candidates = {get_identity(entry): entry for entry in previous_entries if entry["input"] != REMOVED_INPUT}
    return [entry for identity, entry in candidates.items() if identity not in current_identities]


def _is_removed(entry: InputEntry, tombstones: set[str]) -> bool:
    return entry["source_id"] in tombstones or has_removed_creator(entry, tombstones)


def _redact_entries(entries: list[InputEntry], tombstones: set[str]) -> list[InputEntry]:
    if not tombstones:
        return entries
    return [
        cast(InputEntry, build_redacted_row(entry["source_id"])) if _is_removed(entry, tombstones) else entry
        for entry in entries
    ]


def _build_entry(dataset: DatasetDirectory, row: ManifestRow, hash_cache: _HashCache) -> InputEntry:
    columns = {
        f"manifest_{name}" if name in _RESERVED_COLUMNS else name: redact_secrets(value)
        for name, value in row.columns.items()
    }
    location = row.input if row.path else redact_secrets(row.input)
    entry = cast(InputEntry, columns)
    entry |= {
        "input": location,
        "asked_split": row.split,  # requested; the assigned split may differ
        "start_s": row.start_s,
        "end_s": row.end_s,
        "source_id": compute_short_hash("input", location),
    }
    try:
        if row.path:
            entry |= _read_file_columns(dataset, row.path, hash_cache)
        else:
            entry["key"] = entry["source_id"] = compute_url_key(normalize_url(row.input))
    except FileNotFoundError:
        entry |= {"status": "failed", "reason": f"there is no file {row.path}"}
    except (OSError, ValueError, InputError) as error:
        entry |= {"status": "failed", "reason": redact_secrets(str(error))}
    if (consent := read_consent(entry)) and consent.answer == "ambiguous":
        entry["row_number"] = row.row_number
    return entry


def _read_file_columns(dataset: DatasetDirectory, path: Path, hash_cache: _HashCache) -> InputEntry:
    byte_count = get_content_size(path)
    changed_ns = max(file.stat().st_ctime_ns for file in (path, *path.glob("*")))
    if not (path.is_file() or (path.is_dir() and list_frame_files(path))):
        raise ValueError(
            "it is neither a file nor a directory of frames; pass a directory of videos as INPUT"
        )
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(FILE_TOO_LARGE)
    sha256 = hash_cache.get((str(path), byte_count, changed_ns)) or compute_content_sha256(path)
    return {
        "source_id": get_content_source_id(sha256),
        "status": "ok",
        "file_sha256": sha256,
        "changed_ns": changed_ns,
        "file": str(path),
        "file_from_dataset": os.path.relpath(path, dataset.root),
        "file_bytes": byte_count,
    }
