"""The repairs of `tiktok3k verify --repair`. The caller holds the dataset's write lock.

A sample is one annotated clip in a shard (a WebDataset tar file), and the index lists each shard's samples. A
withdrawn sample's video was removed by the user, lacks consent or shows a minor. Features are other per-clip
results, such as embeddings, and a store holds one extractor's files.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import pyarrow as pa

from curation.select.exclusions import update_exclusions
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import CorruptDataError
from tiktok3k.features.store import FeatureStore
from tiktok3k.formatting import format_count, strip_control_characters
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN, ShardIndex
from tiktok3k.shards.status import list_shards, require_shard_index
from tiktok3k.shards.sync import delete_withdrawn_samples, sync_index_with_shard_files


def read_required_index(dataset: DatasetDirectory) -> ShardIndex:
    """Read the shard index. Raise `CorruptDataError` if there are shards but no readable index."""
    require_shard_index(dataset, list_shards(dataset))
    return ShardIndex.from_dataset(dataset)


def repair_index(dataset: DatasetDirectory) -> ShardIndex:
    """Rebuild a missing or corrupt index, or add the shards that it lacks, and return it."""
    from tiktok3k.shards.reindex import index_unlisted_shards, rebuild_index  # its imports are slow

    try:
        index = read_required_index(dataset)
    except CorruptDataError:
        print(f"Rebuilt the index from {format_count(rebuild_index(dataset), 'sample')}.")
    else:
        if set(list_shards(dataset)) - set(index.table["shard"].to_pylist()):
            index_unlisted_shards(dataset, accept_truncated=True)
    sync_index_with_shard_files(dataset)
    return ShardIndex.from_dataset(dataset)


def delete_samples(dataset: DatasetDirectory, index: ShardIndex, corrupt_keys: Collection[str]) -> None:
    """Rewrite the shards without the samples `corrupt_keys`, and without withdrawn samples."""
    if corrupt_keys:
        is_valid = [key not in corrupt_keys for key in index.table[SAMPLE_KEY_COLUMN].to_pylist()]
        table = index.table.filter(pa.array(is_valid))
        empty_shards = set(index.table["shard"].to_pylist()) - set(table["shard"].to_pylist())
        replaced_shards = tuple(empty_shards & set(list_shards(dataset)))  # marked for deletion
        replace(index, table=table, replaced_shards=replaced_shards).write_file(dataset)
        print(f"Deleted {format_count(len(corrupt_keys), 'corrupt sample')}.")
    update_exclusions(dataset)  # stores the withdrawn ids, which the next call reads
    delete_withdrawn_samples(dataset)


def delete_features(corrupt_keys: Mapping[FeatureStore, Collection[str]]) -> None:
    """Delete each store's files for `corrupt_keys`, so that `tiktok3k features` computes them again."""
    for store, keys in corrupt_keys.items():
        for key in keys:
            store.get_path(key).unlink(missing_ok=True)
        name = strip_control_characters(store.name)
        print(f"Deleted {format_count(len(keys), 'corrupt file')} of the features {name}.")
        print(f"Next: tiktok3k features {store.dataset} {name}")
