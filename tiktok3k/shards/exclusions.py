"""The samples that readers must skip. The list is stored with the shards, so a copy of them includes it.

A sample is one annotated clip in a shard (a WebDataset tar file), and its source is the video that it was cut
from. Readers skip an excluded sample, and a withdrawn one is also deleted. An annotation set is one model's
samples: a dataset has an unnamed set, and may have named ones.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import pyarrow as pa

from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tombstones import is_removed
from tiktok3k.errors import CorruptDataError, wrap_parse_errors
from tiktok3k.shards.unpacked import get_clip_id, get_source_id
from tiktok3k.storage.atomic import write_json

EXCLUSIONS_FILE = "exclusions.json"


@dataclass(frozen=True)
class Exclusions:
    """The excluded source ids and clip ids. The field names are the keys of `EXCLUSIONS_FILE`."""

    withdrawn_sources: frozenset[str] = frozenset()
    """Those that the user removed, that lack consent or that show a minor, and their duplicates."""
    withheld_sources: frozenset[str] = frozenset()
    """Those for which the filmed person's consent is neither yes nor no. Their samples stay on disk."""
    rejected_clips: frozenset[str] = frozenset()
    """Clips that a person rejected in `tiktok3k review`. Their samples stay on disk."""

    @classmethod
    def from_json(cls, data: bytes, dataset: object) -> Self:
        """Parse the content of `EXCLUSIONS_FILE`. `dataset` is only used in the error message."""
        with wrap_parse_errors(
            f"{dataset}/shards/{EXCLUSIONS_FILE}", f"write it again with: tiktok3k select {dataset}"
        ):
            stored = json.loads(data)
            return cls(*(frozenset(stored[field.name]) for field in fields(cls)))

    @classmethod
    def from_dataset(cls, dataset: DatasetDirectory) -> Self:
        """Read the exclusions of `dataset`, which are empty if the file does not exist.

        They are the same for every annotation set. The unnamed set has the original file.
        """
        try:
            return cls.from_json(_get_path(dataset.select_annotation_set(None)).read_bytes(), dataset)
        except FileNotFoundError:
            return cls()

    def list_stale_annotation_sets(self, dataset: DatasetDirectory) -> list[DatasetDirectory]:
        """List the annotation sets whose exclusions file is corrupt, or differs from these exclusions."""
        return [view for view in dataset.list_annotation_sets() if _read_copy(view) != self]

    def write_files(self, dataset: DatasetDirectory) -> None:
        """Atomically replace the exclusions of every annotation set in which they differ."""
        for view in self.list_stale_annotation_sets(dataset):
            write_json(_get_path(view), {name: sorted(ids) for name, ids in vars(self).items()})

    def is_excluded(self, sample_key: str) -> bool:
        """Return whether readers must skip the sample, for any of the three reasons."""
        return (
            self.is_withdrawn(sample_key)
            or get_source_id(sample_key) in self.withheld_sources
            or get_clip_id(sample_key) in self.rejected_clips
        )

    def is_withdrawn(self, sample_key: str) -> bool:
        """Return whether the sample must also be deleted."""
        return get_source_id(sample_key) in self.withdrawn_sources


def create_annotation_set(dataset: DatasetDirectory) -> None:
    """Create the annotation set that `dataset` selects, with the exclusions, before it stores a sample."""
    if dataset.annotation_set is not None:
        with dataset.acquire_exclusions_lock():
            dataset.shards_directory.mkdir(parents=True, exist_ok=True)
            Exclusions.from_dataset(dataset).write_files(dataset)


def read_kept_clips(dataset: DatasetDirectory, columns: Sequence[str] | None = None) -> pa.Table:
    """Read `columns`, by default all, of the clips that passed the filters (`kept`) and are not excluded.

    The catalog, which is the table of clips, may lag behind an exclusion.
    """
    clips = catalog.read_clips(dataset, columns and list({*columns, "clip_id", "source_id", "kept"}))
    clips = clips.filter(clips["kept"])
    if (exclusions := Exclusions.from_dataset(dataset)) != Exclusions():
        ids = zip(clips["clip_id"].to_pylist(), clips["source_id"].to_pylist(), strict=True)
        is_readable = [not exclusions.is_excluded(f"{clip_id}-{source_id}") for clip_id, source_id in ids]
        clips = clips.filter(pa.array(is_readable, pa.bool_()))
    return clips.select(columns) if columns else clips


def is_source_withdrawn(dataset: DatasetDirectory, source_id: str) -> bool:
    """Return whether `source_id` is withdrawn. Workers check before and after they write a derived file."""
    return is_removed(dataset, source_id) or source_id in Exclusions.from_dataset(dataset).withdrawn_sources


def _get_path(dataset: DatasetDirectory) -> Path:
    return dataset.shards_directory / EXCLUSIONS_FILE


def _read_copy(dataset: DatasetDirectory) -> Exclusions | None:
    """Read the copy in the annotation set of `dataset`. Return None if it is corrupt."""
    try:
        return Exclusions.from_json(_get_path(dataset).read_bytes(), dataset)
    except FileNotFoundError:
        return Exclusions()
    except CorruptDataError:
        return None
