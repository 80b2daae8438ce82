"""Snapshots: named, read-only copies of a dataset's kept clips and their splits. They hold no video.

The catalog is the dataset's current table of clips, and a kept clip passed its filter rules and review.

There are two ways to read one:

- In a local dataset, `dataset.select_snapshot(name)` is a view whose catalog is the snapshot. So
  any function that takes a dataset, such as `catalog.read_clips`, sees its clips and splits.
- Through fsspec, pass the bytes at `get_snapshot_path(name)` to `Snapshot.from_bytes`, and the shard index
  to `select_index_rows`.

A clip that is later removed, rejected or refused consent is excluded (skipped) in snapshots too. Call
`Snapshot.log_missing_clips` to report those.
"""

import io
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from tiktok3k.dataset.catalog import CLIPS_FILE
from tiktok3k.dataset.layout import SNAPSHOT_SPLIT, SPLITS, DatasetDirectory, get_relative_catalog_path
from tiktok3k.dataset.sample_keys import KEY_COLUMNS, compute_sample_keys
from tiktok3k.dataset.tables import read_table
from tiktok3k.errors import wrap_parse_errors
from tiktok3k.formatting import format_count

logger = logging.getLogger(__name__)

CLIP_COUNTS_KEY = "clip_counts"
"""The key of `Snapshot.clip_counts` in the metadata of a snapshot's clips table."""


def get_snapshot_path(name: str) -> str:
    """Return the POSIX path of the clips table of the snapshot `name`, relative to the dataset."""
    return f"{get_relative_catalog_path(name)}/{CLIPS_FILE}"


@dataclass(frozen=True)
class Snapshot:
    """The clips of one snapshot."""

    name: str
    clips: pa.Table
    """`ClipRow`s with their frozen `split`. Removed clips are absent; other exclusions are not applied."""
    clip_counts: Mapping[str, int]
    """The number of clips by split, when the snapshot was created."""

    @classmethod
    def from_dataset(cls, dataset: DatasetDirectory, name: str) -> Self:
        """Read the snapshot `name`. If it does not exist, the error lists those that do."""
        path = dataset.select_snapshot(name).catalog_directory / CLIPS_FILE
        return cls.from_bytes(name, path.read_bytes(), dataset)

    @classmethod
    def from_bytes(cls, name: str, data: bytes, dataset: object) -> Self:
        """Parse the file at `get_snapshot_path(name)`. `dataset` is only used in the error message."""
        with wrap_parse_errors(f"{dataset}/{get_snapshot_path(name)}"):
            clips, metadata = read_table(io.BytesIO(data))
            return cls(name, clips, metadata[CLIP_COUNTS_KEY])

    @property
    def splits(self) -> dict[str, str]:
        """The frozen split of each clip, by clip id."""
        return dict(zip(self.clips["clip_id"].to_pylist(), self.clips["split"].to_pylist(), strict=True))

    def count_missing_clips(self, clip_ids: Collection[str]) -> dict[str, int]:
        """Count the snapshot's clips that are not in `clip_ids`, for each split that has any."""
        clip_ids = set(clip_ids)
        present_counts = Counter(split for clip_id, split in self.splits.items() if clip_id in clip_ids)
        counts = {split: self.clip_counts.get(split, 0) - present_counts[split] for split in SPLITS}
        return {split: count for split, count in counts.items() if count}

    def log_missing_clips(self, clip_ids: Collection[str]) -> None:
        """Log a warning if `clip_ids`, the readable clips of all splits, lack any of the snapshot's."""
        if counts := self.count_missing_clips(clip_ids):
            logger.warning(
                "the snapshot %s lacks %s of its %s (%s): removed, excluded or not annotated",
                self.name,
                f"{sum(counts.values()):,}",
                format_count(sum(self.clip_counts.values()), "clip"),
                ", ".join(f"{count:,} {split}" for split, count in counts.items()),
            )


def select_index_rows(
    index: pa.Table, annotator: Mapping[str, Any] | None, snapshot: Snapshot | None
) -> pa.Table:
    """Return the rows of a shard index that a reader sees, including excluded ones. Apply it to every read.

    Args:
        index: The table that locates each sample (an annotated clip) in the shards.
        annotator: The settings of the model that annotated the samples, from that table's metadata.
        snapshot: Selects its samples, and replaces their `split` with the frozen one. None selects the
            samples of the current catalog, without those that are only stored for a snapshot.
    """
    import pyarrow.compute as pc  # it is slow to import, and `status` does not need it

    if snapshot is None:
        return index.filter(pc.field("split") != SNAPSHOT_SPLIT)
    # A sample's key covers those settings, except for the versions (`revisions`) of the weights.
    spec = {name: value for name, value in (annotator or {}).items() if name != "revisions"}
    sample_keys = pa.array(compute_sample_keys(snapshot.clips.select(KEY_COLUMNS), spec), pa.string())
    indexed_keys = index["annotation"]  # the column of sample keys
    splits = snapshot.clips["split"].take(pc.index_in(indexed_keys, sample_keys))
    return index.set_column(index.column_names.index("split"), "split", splits).filter(splits.is_valid())
