"""Merges what a catalog is built from: removals, reviews, splits, inputs, measurements and downloads.

The catalog is the dataset's table of clips. A source is an input video, and its measurements are its stored
per-frame analysis. An input is a stored manifest (a CSV file of sources), and an entry is one of its rows; a
past entry was since replaced. A tombstone marks a removed source, and consent is the filmed person's
permission. Decisions are the user's reviews. A source's origin is the dataset whose measurements it uses.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from curation.download.records import DownloadRecord, read_records, write_record
from curation.input_records import InputEntry, InputRecord
from curation.inputs import list_past_and_current_entries, read_input_entries
from curation.manifest.consent import read_consent
from curation.measure.measurements import (
    get_measurements_path,
    list_measured_sources,
    read_failures,
    read_measurement_version,
    write_failure,
)
from curation.select.cache import SCORER_VERSION
from curation.select.pinning import pin_kept_clips
from curation.select.splits import read_splits, write_splits
from curation.source_resolver import resolve_sources
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import SPLITS, DatasetDirectory
from tiktok3k.dataset.tombstones import list_tombstones
from tiktok3k.storage.atomic import list_file_names, write_json
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k_app.merge.files import link_or_copy_file, link_or_copy_files

_INPUT_NAME_HASH = compute_short_hash("merged inputs")
_LOCATION_KEYS = ("file", "file_from_dataset", "changed_ns", "row_number")
"""Two entries that differ only in these keys are the same manifest row."""


def merge_sources(datasets: Sequence[DatasetDirectory], output: DatasetDirectory) -> None:
    """Store in `output` what `rebuild_catalog` needs. The caller holds the locks of all datasets."""
    for dataset in datasets:  # first, so that they apply even if the merge is interrupted
        link_or_copy_files(dataset.tombstones_directory, output.tombstones_directory)
        link_or_copy_files(dataset.consent_directory, output.consent_directory)
        link_or_copy_files(dataset.decisions_directory, output.decisions_directory)
    splits_by_dataset = {dataset: read_splits(dataset) for dataset in datasets}
    splits = read_splits(output)
    for dataset_splits in splits_by_dataset.values():
        for source_id, split in dataset_splits.items():
            splits[source_id] = max(split, splits.get(source_id, split), key=_get_split_rank)
    write_splits(output, splits)
    _merge_inputs(splits_by_dataset, splits, output)
    origins = _merge_measurements(splits_by_dataset, output)
    for dataset in datasets:
        _merge_pinned_clips(
            dataset, {source_id for source_id, origin in origins.items() if origin == dataset}, output
        )
    _merge_downloads(datasets, origins, output)


def _get_split_rank(split: str | None) -> int:
    """Test takes precedence over val, val over train, and train over no split."""
    return SPLITS.index(split) if split else -1


def _merge_inputs(
    splits_by_dataset: Mapping[DatasetDirectory, Mapping[str, str]],
    splits: Mapping[str, str],
    output: DatasetDirectory,
) -> None:
    """Write all entries as one input, since of two inputs the newer would replace rows of the older.

    If the merge moves a source to another split, the entry from the old split is kept only as a past entry.
    """
    entries: dict[str, InputEntry] = {}
    unsplit_entries: dict[str, InputEntry] = {}
    past_entries: dict[str, InputEntry] = {}
    for dataset, own_splits in splits_by_dataset.items():
        for entry in list_past_and_current_entries(dataset):
            past_entries.setdefault(_get_entry_key(entry), _relocate_entry(entry, dataset, output))
        for entry in read_input_entries(dataset):
            source_ids = [row["source_id"] for row in resolve_sources(dataset, [entry])]
            is_overridden = all(
                source_id in own_splits and own_splits[source_id] != splits[source_id]
                for source_id in source_ids
            )
            consent = read_consent(entry)
            if not is_overridden or (consent and consent.answer != "yes"):
                # Frames that two entries cover belong to the first, so entries that had no split go last.
                is_unsplit = all(
                    source_id in splits and source_id not in own_splits for source_id in source_ids
                )
                (unsplit_entries if is_unsplit else entries).setdefault(
                    _get_entry_key(entry), _relocate_entry(entry, dataset, output)
                )
    entries |= {key: entry for key, entry in unsplit_entries.items() if key not in entries}
    record = InputRecord(
        names=[_INPUT_NAME_HASH],
        time=0,  # every later ingest into `output` is newer
        entries=list(entries.values()),
        past_entries=[entry for key, entry in past_entries.items() if key not in entries],
    )
    write_json(output.inputs_directory / f"{_INPUT_NAME_HASH}.json", record)


def _get_entry_key(entry: InputEntry) -> str:
    columns = {name: value for name, value in entry.items() if name not in _LOCATION_KEYS}
    return json.dumps(columns, sort_keys=True)


def _relocate_entry(entry: InputEntry, dataset: DatasetDirectory, output: DatasetDirectory) -> InputEntry:
    """Make the path of a local file relative to `output`. `dataset` may have moved with or without it."""
    if not (entry.get("file") and entry.get("file_from_dataset")):
        return entry
    path = Path(os.path.normpath(dataset.root / entry["file_from_dataset"]))
    path = path if path.exists() else Path(str(entry["file"]))
    return {**entry, "file": str(path), "file_from_dataset": os.path.relpath(path, output.root)}


def _merge_measurements(
    splits_by_dataset: Mapping[DatasetDirectory, Mapping[str, str]], output: DatasetDirectory
) -> dict[str, DatasetDirectory]:
    """Link one measurements file of each source, unchanged. Return the dataset that each comes from."""
    candidates: dict[str, list[DatasetDirectory]] = {}
    for dataset in splits_by_dataset:
        for source_id in list_measured_sources(dataset):
            candidates.setdefault(source_id, []).append(dataset)

    def choose_origin(source_id: str) -> DatasetDirectory:
        """Prefer the file that the held-out clips were cut from, and then the newer version."""
        if len(candidates[source_id]) == 1:
            return candidates[source_id][0]
        return max(
            candidates[source_id],
            key=lambda dataset: (
                _get_split_rank(splits_by_dataset[dataset].get(source_id)),
                read_measurement_version(dataset, source_id),
            ),
        )

    origins = {source_id: choose_origin(source_id) for source_id in candidates}
    for source_id, dataset in origins.items():
        link_or_copy_file(get_measurements_path(dataset, source_id), get_measurements_path(output, source_id))
    resolved_ids = list_measured_sources(output) | list_tombstones(output)
    for dataset in splits_by_dataset:
        for source_id, reason in read_failures(dataset).items():
            if source_id not in resolved_ids:
                write_failure(output, source_id, reason)
    return origins


def _merge_pinned_clips(dataset: DatasetDirectory, source_ids: set[str], output: DatasetDirectory) -> None:
    """Pin (preserve) the time ranges, and so the annotations, of the clips that an earlier release cut."""
    for path in dataset.measurements_directory.glob("*.pinned-*"):
        if path.name.partition(".")[0] in source_ids:
            link_or_copy_file(path, output.measurements_directory / path.name)
    if catalog.read_scorer_version(dataset) != SCORER_VERSION:  # of the code that cuts and scores clips
        pin_kept_clips(dataset, source_ids, output)


def _merge_downloads(
    datasets: Sequence[DatasetDirectory], origins: Mapping[str, DatasetDirectory], output: DatasetDirectory
) -> None:
    """Copy the download records, and link the file of each video that was measured: two may differ."""
    records = [(dataset, *item) for dataset in datasets for item in read_records(dataset).items()]
    file_names = {dataset: list_file_names(dataset.downloads_directory) for dataset in datasets}
    videos: dict[str | None, tuple[DatasetDirectory, DownloadRecord]] = {}
    for dataset, _, record in records:
        is_preferred = record.source_id not in videos or origins.get(str(record.source_id)) == dataset
        if is_preferred and record.file in file_names[dataset]:
            videos[record.source_id] = dataset, record
    tombstones = list_tombstones(output)
    for source_id, (dataset, record) in videos.items():
        if source_id not in tombstones:
            name = str(record.file)
            link_or_copy_file(dataset.downloads_directory / name, output.downloads_directory / name)
    merged_records = read_records(output)
    for _, key, record in records:
        if record.source_id in videos:
            video = videos[record.source_id][1]
            record = replace(record, file=video.file, sha256=video.sha256)
        if (merged := merged_records.get(key)) is not None:
            record = _merge_download_records(merged, record)
        if record != merged:
            write_record(output, key, record)
            merged_records[key] = record


def _merge_download_records(first: DownloadRecord, second: DownloadRecord) -> DownloadRecord:
    """Combine two results for one URL: a video over a failure, and both playlists' URLs (`entries`)."""
    if first.entries and second.entries:
        return replace(first, entries=list(dict.fromkeys([*first.entries, *second.entries])))
    return first if first.file or first.entries or not (second.file or second.entries) else second
