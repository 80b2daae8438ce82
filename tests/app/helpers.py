"""Helpers for the tests of removal, withdrawal and verification."""

import numpy as np
import pyarrow.parquet as pq

from curation.select.decisions import ReviewDecision
from curation.select.exclusions import update_exclusions
from tests.support import read_clip_rows
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.features.store import FeatureStore, get_feature_key


def reject_clip(dataset, clip, reason):
    """Record a rejection as the review server does, without rebuilding the catalog."""
    directory = DatasetDirectory.from_path(dataset)
    decision = ReviewDecision(
        source_id=clip["source_id"], start_s=1, end_s=2, verdict="reject", reason=reason
    )
    decision.write_file(directory)
    update_exclusions(directory)


def find_residual_files(directory, clip, *strings):
    """Return the names of the files that contain the clip's id or one of `strings`, or name its source.

    Tombstones and the fingerprints of removed sources may name the source.
    """
    file_names = []
    for path in directory.rglob("*"):
        if not path.is_file():
            continue
        is_table = path.suffix == ".parquet"
        content = repr(pq.read_table(path).to_pydict()).encode() if is_table else path.read_bytes()
        is_tombstone = path.parent.name == "removed" or path.name.startswith("like-")
        has_string = any(string.encode() in content for string in (clip["clip_id"], *strings))
        if has_string or (clip["source_id"] in path.name and not is_tombstone):
            file_names.append(path.name)
    return file_names


def create_feature_store(dataset, version=1):
    """Write the features `tags` for every kept clip of the dataset at the path `dataset`."""
    store = FeatureStore(DatasetDirectory.from_path(dataset), "tags", "uninstalled-plugin", version)
    store.write_extractor_record()
    for clip in read_clip_rows(dataset, kept=True):
        store.write_features(get_feature_key(clip), {"embedding": np.arange(4, dtype=np.float32)})
    return store
