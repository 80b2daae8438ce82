"""Tombstones: empty files, named by a hash, that prevent removed videos from being ingested again.

A source is an input video, and `source_id` is its hash.
"""

from collections.abc import Iterable
from typing import cast

from tiktok3k.dataset.catalog import SOURCE_SCHEMA
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow
from tiktok3k.storage.atomic import list_file_names, write_atomically

REMOVED_INPUT = "(removed)"


def list_tombstones(dataset: DatasetDirectory) -> set[str]:
    """List the removed source ids and the hashes of removed URLs and creators."""
    return list_file_names(dataset.tombstones_directory)


def is_removed(dataset: DatasetDirectory, source_id: str) -> bool:
    """Return whether `source_id` has a tombstone."""
    return (dataset.tombstones_directory / source_id).exists()


def build_redacted_row(source_id: str) -> SourceRow:
    """Return the sources-table row of a removed source, which retains only its `source_id`."""
    columns = {
        "source_id": source_id,
        "input": REMOVED_INPUT,
        "status": "removed",
        "reason": "it was removed on request",
    }
    return cast(SourceRow, dict.fromkeys(SOURCE_SCHEMA.names) | columns)


def write_tombstones(dataset: DatasetDirectory, names: Iterable[str]) -> None:
    """Write a tombstone for each source id or hash in `names`."""
    for name in names:
        with write_atomically(dataset.tombstones_directory / name) as temporary_path:
            temporary_path.touch()
