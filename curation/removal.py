"""Deletes the data of withdrawn sources: input videos that the user removed, lack consent or show a minor.

Tombstones (marker files for removed videos, URLs and creators) are written first, so that a run can resume.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from curation.consent import delete_refusals
from curation.download.records import DownloadRecord, compute_url_key, read_records, write_record
from curation.download.urls import normalize_url
from curation.inputs import (
    has_removed_creator,
    list_past_and_current_entries,
    redact_removed_entries,
)
from curation.measure.measurements import (
    EXCLUDED_VIDEO_ID_PREFIX,
    list_measured_sources,
    write_tombstone_fingerprint,
)
from curation.select.decisions import delete_decision, read_decisions
from curation.select.exclusions import update_exclusions
from curation.snapshots import redact_snapshots
from curation.source_resolver import resolve_sources
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tombstones import list_tombstones, write_tombstones
from tiktok3k.dataset.usage import purge_exports
from tiktok3k.errors import CorruptDataError
from tiktok3k.shards.sync import delete_withdrawn_samples
from tiktok3k.storage.atomic import list_file_names


def purge_removed_sources(dataset: DatasetDirectory) -> None:
    """Delete all data of removed sources except hashes and 8x8 grayscale frames. Input files remain."""
    if not (tombstones := list_tombstones(dataset)):
        return
    rows = resolve_sources(dataset, list_past_and_current_entries(dataset))
    write_tombstones(
        dataset, {row["source_id"] for row in rows if has_removed_creator(row, tombstones)} - tombstones
    )
    tombstones = _tombstone_source_urls(dataset)
    for source_id in tombstones & list_measured_sources(dataset):
        write_tombstone_fingerprint(dataset, source_id)
    redact_removed_entries(dataset)  # entries are the stored rows of the user's input tables
    redact_snapshots(dataset, tombstones)  # snapshots are saved lists of clips
    # Delete measurements (per-frame analysis) last, because `verify` detects an incomplete removal by them.
    for directory in (
        dataset.decisions_directory,
        dataset.downloads_directory,
        dataset.measurements_directory,
    ):
        for name in list_file_names(directory):
            if name.partition(".")[0] in tombstones:
                (directory / name).unlink(missing_ok=True)


def delete_withdrawn_data(dataset: DatasetDirectory) -> list[Path]:
    """Delete the annotated, preview and exported clips of withdrawn sources. Return the changed exports."""
    withdrawn = update_exclusions(dataset).withdrawn_sources
    if not withdrawn:
        return []
    for directory in dataset.list_clip_directories():
        for name in list_file_names(directory):
            if withdrawn.intersection(name.partition(".")[0].split("-")):
                (directory / name).unlink(missing_ok=True)
    changed_exports = purge_exports(dataset, withdrawn)
    dataset.delete_stale_temporary_files()
    errors = []
    with dataset.acquire_write_lock():
        redact_snapshots(dataset, list_tombstones(dataset))  # one may have been created during the removal
        for view in dataset.list_annotation_sets():  # one for each annotating model
            try:
                delete_withdrawn_samples(view)
            except CorruptDataError as error:  # it must not delay the deletion in the other sets
                errors.append(error)
    if errors:
        raise CorruptDataError(
            f"a withdrawal is not finished, so rerun this command after the repair: {errors[0]}"
        ) from errors[0]
    return changed_exports


def delete_withdrawals(dataset: DatasetDirectory, source_ids: Collection[str]) -> None:
    """Delete the no-consent and underage flags of `source_ids`. The caller rebuilds the table of clips."""
    url_keys = [key for key, record in read_records(dataset).items() if record.source_id in source_ids]
    delete_refusals(dataset, [*source_ids, *url_keys])
    for name, decision in read_decisions(dataset, source_ids).items():
        if decision.is_withdrawal:
            delete_decision(dataset, name)
    for source_id in source_ids:  # the perceptual hash of a file without consent
        for path in dataset.measurements_directory.glob(f"{EXCLUDED_VIDEO_ID_PREFIX}{source_id}.*"):
            path.unlink()


def _tombstone_source_urls(dataset: DatasetDirectory) -> set[str]:
    """Tombstone the URLs of removed sources and delete them from playlists. Return all tombstones."""
    records = read_records(dataset)
    tombstones = list_tombstones(dataset)
    for key, record in records.items():
        if key in tombstones or record.source_id in tombstones:
            write_tombstones(dataset, {key, record.source_id or key} - tombstones)
    tombstones = list_tombstones(dataset)
    for key, record in records.items():
        if (entries := _list_remaining_entries(record, tombstones)) != record.entries:
            if entries:
                write_record(dataset, key, replace(record, entries=entries))
            else:
                write_tombstones(dataset, [key])
    return list_tombstones(dataset)


def _list_remaining_entries(record: DownloadRecord, tombstones: Collection[str]) -> list[str]:
    entries = []
    for entry in record.entries:
        with suppress(ValueError):
            entries += [] if compute_url_key(normalize_url(entry)) in tombstones else [entry]
    return entries
