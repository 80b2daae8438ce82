"""Reads a dataset's tables, annotations and per-clip features (such as embeddings), as in a notebook.

A source is an input video, and a kept clip is a segment of one that passed the filter rules and review. An
annotation set is one model's annotations. The catalog is the table of clips, and a snapshot a saved copy.
Exclusions list the clips that were later removed, rejected or refused consent.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.snapshots import Snapshot, select_index_rows
from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.features.store import FeatureStore, get_feature_key
from tiktok3k.shards.decoding import decode
from tiktok3k.shards.exclusions import Exclusions, read_kept_clips
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN
from tiktok3k.shards.sample_reader import SampleStore
from tiktok3k.shards.unpacked import get_clip_id, list_unpacked_sample_keys


class DatasetReader:
    """Read-only access to a dataset directory. Each call sees its current state, and obeys its exclusions.

    Args:
        path: The dataset directory.
        annotations: The annotation set that `read_arrays` decodes. By default the unnamed set.
        snapshot: Read this snapshot's clips and splits, not the current ones.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, annotations: str | None = None, snapshot: str | None = None
    ) -> None:
        dataset = DatasetDirectory.from_path(Path(path))
        self._dataset = dataset.select_annotation_set(annotations).select_snapshot(snapshot)
        if snapshot is not None:
            Snapshot.from_dataset(dataset, snapshot).log_missing_clips(
                self.read_clips()["clip_id"].to_pylist()
            )

    def __repr__(self) -> str:
        names = {"annotations": self._dataset.annotation_set, "snapshot": self._dataset.snapshot}
        keywords = "".join(f", {keyword}={name!r}" for keyword, name in names.items() if name)
        return f"DatasetReader({str(self._dataset.root)!r}{keywords})"

    def list_annotation_sets(self) -> list[str]:
        """List the names of the named annotation sets."""
        return self._dataset.list_annotation_set_names()

    def list_snapshots(self) -> list[str]:
        """List the names of the snapshots."""
        return self._dataset.list_snapshot_names()

    def read_sources(self) -> pa.Table:
        """Read the table of sources, which has a row for each row of the ingested inputs."""
        return catalog.read_sources(self._dataset)

    def read_clips(self, include_rejected: bool = False) -> pa.Table:
        """Read the table of kept clips, or with `include_rejected` of all clips."""
        return catalog.read_clips(self._dataset) if include_rejected else read_kept_clips(self._dataset)

    def read_arrays(self, clip_id: str) -> dict[str, np.ndarray]:
        """Decode one annotated clip into the arrays that `tiktok3k.decode` returns."""
        store, exclusions = SampleStore(self._dataset), Exclusions.from_dataset(self._dataset)
        index = store.index  # of the samples (annotated clips) in tar files; unpacked ones are separate files
        name = self._dataset.snapshot
        snapshot = None if name is None else Snapshot.from_dataset(self._dataset, name)
        keys = select_index_rows(index.table, index.annotator, snapshot)[SAMPLE_KEY_COLUMN].to_pylist()
        if snapshot is None:
            keys += [*list_unpacked_sample_keys(self._dataset), *index.table[SAMPLE_KEY_COLUMN].to_pylist()]
        for key in keys:
            if get_clip_id(key) == clip_id:
                require(not exclusions.is_excluded(key), f"clip {clip_id} is excluded from {self._dataset}")
                return decode(store.read_members(key))
        raise Tiktok3kError(f"{self._dataset} has no annotated clip with clip_id {clip_id!r}")

    def read_features(self, name: str) -> dict[str, dict[str, Any]]:
        """Read the current results of the extractor `name`, by the id of each kept clip that has them."""
        store = FeatureStore.from_dataset(self._dataset, name)
        stored_keys, clips = store.list_keys(), self.read_clips().select(["clip_id", "source_id"]).to_pylist()
        return {
            get_clip_id(key): store.read_features(key)
            for key in map(get_feature_key, clips)
            if key in stored_keys
        }
