"""Records which exports and training runs use which sources of a dataset.

A source is an input video, and an export is a directory of clips converted to another format. When a source
is removed, its clips are deleted from the exports, and the runs are reported.
"""

import csv
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypedDict

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.storage.atomic import delete_stale_temporary_files, list_file_names, read_json, write_json
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.storage.output_directory import OutputDirectory

logger = logging.getLogger(__name__)

EXPORT_MARKER = ".tiktok3k-export.json"
"""It identifies a directory as the output of `tiktok3k export`."""
EXPORT_TABLES = ("metadata.csv", "manifest.csv")
_UsageKind = Literal["export", "run"]


class _UsageRecord(TypedDict):
    paths: list[str]
    """The absolute path, and the dataset-relative path, which stays valid if both directories move."""
    source_ids: list[str]


def record_usage(
    dataset: DatasetDirectory, kind: _UsageKind, directory: Path, source_ids: Iterable[str]
) -> None:
    """Add `source_ids` to those that the export or run in `directory` has used."""
    directory = directory.resolve()
    path = dataset.usage_directory / f"{kind}-{compute_short_hash(directory)}.json"
    source_ids = {*source_ids, *(read_json(path)["source_ids"] if path.exists() else ())}
    paths = [str(directory), os.path.relpath(directory, dataset.root)]
    try:
        write_json(path, _UsageRecord(paths=paths, source_ids=sorted(source_ids)))
    except OSError as error:  # a shared dataset may be read-only
        logger.warning("cannot record this %s in %s, so `remove` will not find it: %s", kind, dataset, error)


def list_training_runs(dataset: DatasetDirectory, source_ids: Collection[str]) -> list[Path]:
    """List the directories of the runs that trained a video or keypoint generator on any of `source_ids`."""
    return [
        next(filter(Path.exists, paths), paths[0]) for paths in _iter_usage_paths(dataset, "run", source_ids)
    ]


def purge_exports(dataset: DatasetDirectory, source_ids: Collection[str]) -> list[Path]:
    """Delete the clips of `source_ids` from the recorded exports. Return the exports that had any."""
    directories = {path for paths in _iter_usage_paths(dataset, "export", source_ids) for path in paths}
    return [directory for directory in sorted(directories) if _purge_export(directory, source_ids)]


def _iter_usage_paths(
    dataset: DatasetDirectory, kind: _UsageKind, source_ids: Collection[str]
) -> Iterator[list[Path]]:
    for name in sorted(list_file_names(dataset.usage_directory)):
        record: _UsageRecord = read_json(dataset.usage_directory / name)
        if name.startswith(kind) and not set(source_ids).isdisjoint(record["source_ids"]):
            yield [(dataset.root / path).resolve() for path in record["paths"]]


def delete_stale_export_files(directory: Path) -> None:
    """Delete the partial files that a killed export left in `directory` and its subdirectories."""
    for subdirectory in (directory, *directory.glob("*/")):
        delete_stale_temporary_files(subdirectory)


def _purge_export(directory: Path, source_ids: Collection[str]) -> bool:
    """Delete the clips of `source_ids`, even from files that the user edited. Return whether any existed."""
    if not (directory / EXPORT_MARKER).exists():
        return False
    output = OutputDirectory(directory)
    delete_stale_export_files(directory)
    is_changed = False
    for name, metadata in output.read_metadata().items():
        clip_ids = [
            clip_id for clip_id, source_id in metadata.get("clips", {}).items() if source_id in source_ids
        ]
        is_changed |= bool(clip_ids)
        if clip_ids and name in EXPORT_TABLES and (directory / name).exists():
            _delete_rows(output, name, metadata, clip_ids)
        elif clip_ids:
            output.delete_entry(name)
    return is_changed


def _delete_rows(output: OutputDirectory, name: str, metadata: dict[str, Any], clip_ids: list[str]) -> None:
    open_options: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    with (output.root / name).open(**open_options) as file:
        rows = [row for row in csv.reader(file) if not any(clip_id in ",".join(row) for clip_id in clip_ids)]
    clips = {
        clip_id: source_id for clip_id, source_id in metadata["clips"].items() if clip_id not in clip_ids
    }
    with (
        output.edit_file(name, clips=clips) as temporary_path,
        temporary_path.open("w", **open_options) as file,
    ):
        csv.writer(file).writerows(rows)
