"""Rewrites shards without some of their samples. The others are copied as bytes, with their checksums.

A sample is one annotated clip in a shard (a WebDataset tar file), and its members are its files. The index is
a table with a row for each sample, which has its key and the byte ranges of its members.
"""

import tarfile
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import CorruptDataError
from tiktok3k.shards.cleanup import commit_index
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN, ShardIndex
from tiktok3k.shards.status import find_up_to_date_shards, format_shard_name, read_index_of_stored_shards
from tiktok3k.storage.atomic import write_atomically

_COPY_BUFFER_BYTES = 2**20
_END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE


def compact_shards(dataset: DatasetDirectory, deleted_keys: Collection[str]) -> None:
    """Delete `deleted_keys` from the index, then rewrite each shard that holds a sample without a row.

    The caller holds the dataset's write lock.
    """
    index = commit_index(dataset, read_index_of_stored_shards(dataset), deleted_keys)
    rows = index.summary_rows
    for shard in sorted({row["shard"] for row in rows} - find_up_to_date_shards(dataset, rows)):
        index = _rewrite_shard(dataset, index, shard)


def _rewrite_shard(dataset: DatasetDirectory, index: ShardIndex, shard: str) -> ShardIndex:
    table = index.table.filter(pc.equal(index.table["shard"], shard))
    members = table["members"].combine_chunks()
    member_counts, entries = np.diff(members.offsets), members.flatten()
    first_members = np.cumsum(member_counts) - member_counts
    offsets, sizes = entries.field("offset").to_numpy(), entries.field("size").to_numpy()
    # A sample is contiguous, from its first header to the padded end of its last member.
    starts = np.minimum.reduceat(offsets, first_members) - tarfile.BLOCKSIZE
    ends = np.maximum.reduceat(offsets + sizes + -sizes % tarfile.BLOCKSIZE, first_members)
    new_starts = np.cumsum(ends - starts) - (ends - starts)

    name = format_shard_name(shard.partition("-")[0], index.next_shard_number)  # split and number
    with write_atomically(dataset.shards_directory / name) as temporary_path:
        _copy_ranges(dataset, shard, starts, ends, temporary_path)

    fields = dict(zip((field.name for field in entries.type), entries.flatten(), strict=True))
    fields["offset"] = pa.array(offsets + np.repeat(new_starts - starts, member_counts))
    columns = {
        "members": pa.ListArray.from_arrays(
            np.append(first_members, len(entries)),
            pa.StructArray.from_arrays(fields.values(), fields=list(entries.type)),
            members.type,
        ),
        "shard": pa.repeat(name, len(table)),
        "shard_samples": pa.repeat(pa.scalar(len(table), pa.int32()), len(table)),
    }
    table = pa.table({x: columns.get(x, table[x]) for x in table.column_names}, table.schema)
    index = replace(index, next_shard_number=index.next_shard_number + 1)
    return commit_index(dataset, index, table[SAMPLE_KEY_COLUMN].to_pylist(), table)


def _copy_ranges(
    dataset: DatasetDirectory, shard: str, starts: np.ndarray, ends: np.ndarray, output_path: Path
) -> None:
    """Write the byte ranges [starts, ends) of `shard` as a tar file."""
    path = dataset.shards_directory / shard
    run_bounds = [0, *(1 + np.flatnonzero(starts[1:] != ends[:-1])), len(starts)]
    with path.open("rb") as file, output_path.open("wb") as output:
        for first, last in pairwise(run_bounds):  # adjacent ranges are copied as one
            file.seek(starts[first])
            while remaining_bytes := ends[last - 1] - file.tell():
                if not output.write(file.read(min(remaining_bytes, _COPY_BUFFER_BYTES))):
                    raise CorruptDataError(
                        f"{path} is truncated; restore it, or run `tiktok3k verify {dataset} --repair`"
                    )
        output.write(bytes(_END_MARKER_BYTES))
        output.write(bytes(-output.tell() % tarfile.RECORDSIZE))
