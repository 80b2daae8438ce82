"""Commits changes to the shard index, and deletes the files that they make redundant.

A sample is one annotated clip, stored either in a shard (a WebDataset tar file) or unpacked, as a file of its
own. The index is a table with a row for each sample in a shard, identified by its key.
"""

from collections.abc import Collection
from dataclasses import replace

import pyarrow as pa

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN, ShardIndex
from tiktok3k.shards.status import list_packed_sample_keys
from tiktok3k.shards.unpacked import get_unpacked_sample_path, list_unpacked_sample_keys


def commit_index(
    dataset: DatasetDirectory,
    index: ShardIndex,
    removed_keys: Collection[str],
    added_rows: pa.Table | None = None,
) -> ShardIndex:
    """Store and return `index` with the rows changed, and delete the shards that no row refers to anymore."""
    removed_keys = set(removed_keys)
    is_retained = [key not in removed_keys for key in index.table[SAMPLE_KEY_COLUMN].to_pylist()]
    table = index.table.filter(pa.array(is_retained, pa.bool_()))
    table = table if added_rows is None else pa.concat_tables([table, added_rows])
    replaced_shards = set(index.table["shard"].to_pylist()) - set(table["shard"].to_pylist())
    index = replace(index, table=table, replaced_shards=tuple(sorted(replaced_shards)))
    index.write_file(dataset)
    delete_redundant_files(dataset, index.replaced_shards)
    return replace(index, replaced_shards=())


def delete_redundant_files(dataset: DatasetDirectory, replaced_shards: Collection[str]) -> None:
    """Delete `replaced_shards`, which no index row refers to, and unpacked copies of samples in shards."""
    for name in replaced_shards:
        (dataset.shards_directory / name).unlink(missing_ok=True)
    if replaced_shards:  # so that a shard restored later is indexed, not deleted
        replace(ShardIndex.from_dataset(dataset), replaced_shards=()).write_file(dataset)
    if unpacked_keys := list_unpacked_sample_keys(dataset):
        for key in unpacked_keys & list_packed_sample_keys(dataset):
            get_unpacked_sample_path(dataset, key).unlink()
