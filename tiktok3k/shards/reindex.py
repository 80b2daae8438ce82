"""Indexes shards by scanning them: all of them if the index is lost, or those that it does not list.

A sample is one annotated clip in a shard (a WebDataset tar file), and its members are its files. The index is
a table with a row for each sample, and its `replaced_shards` are files marked for deletion. The caller holds
the dataset's write lock.
"""

import json
import logging
import tarfile
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import CorruptDataError, wrap_parse_errors
from tiktok3k.formatting import format_count
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN, SCHEMA, IndexRow, ShardIndex
from tiktok3k.shards.index_builder import build_index_row
from tiktok3k.shards.schema import (
    ARRAY_NAMES,
    METADATA_MEMBER,
    SAMPLE_KEY_FIELD,
    SampleMetadata,
    get_array_member,
)
from tiktok3k.shards.status import list_shards, parse_expected_sample

logger = logging.getLogger(__name__)


def rebuild_index(dataset: DatasetDirectory) -> int:
    """Replace the index by scanning all shards, and return the sample count."""
    return _add_shards(dataset, ShardIndex(SCHEMA.empty_table(), 0), accept_truncated=True).table.num_rows


def index_unlisted_shards(dataset: DatasetDirectory, accept_truncated: bool = False) -> ShardIndex:
    """Index the shards that the index does not list, such as restored ones.

    A truncated shard may still be being copied, so it is an error unless `accept_truncated` is set.
    """
    return _add_shards(dataset, ShardIndex.from_dataset(dataset), accept_truncated)


def _add_shards(dataset: DatasetDirectory, index: ShardIndex, accept_truncated: bool) -> ShardIndex:
    """Index the unlisted shards. Of duplicate samples, use the indexed one, or else the newest."""
    shard_numbers = list_shards(dataset)
    annotator = index.annotator  # the name and settings of the model that annotated the samples
    table = index.table.filter(pc.field("shard").isin(pa.array(shard_numbers, pa.string())))
    unindexed_shards = set(shard_numbers) - set(table["shard"].to_pylist()) - set(index.replaced_shards)
    indexed_keys = set(table[SAMPLE_KEY_COLUMN].to_pylist())
    rows: dict[str, IndexRow] = {}
    for shard in sorted(unindexed_shards, key=shard_numbers.__getitem__):
        samples, is_complete = _scan_shard(dataset.shards_directory / shard)
        if not (is_complete or accept_truncated):
            raise CorruptDataError(
                f"{dataset.shards_directory / shard} is not in the index, and is truncated or corrupt; "
                f"restore it, or keep its complete samples with: tiktok3k verify {dataset} --repair"
            )
        # A count above that of the complete samples makes the next `sync_shards` rewrite the shard.
        shard_columns: IndexRow = {"shard": shard, "shard_samples": len(samples) + (not is_complete)}
        for metadata, row in samples:
            if metadata[SAMPLE_KEY_FIELD] not in indexed_keys:
                rows[metadata[SAMPLE_KEY_FIELD]] = (
                    row | parse_expected_sample(metadata).index_columns | shard_columns
                )
                annotator = annotator or metadata["annotator"]
    added_shards = {row["shard"] for row in rows.values()}
    index = ShardIndex(
        pa.concat_tables([table, pa.Table.from_pylist(list(rows.values()), SCHEMA)]),
        max([index.next_shard_number, *(number + 1 for number in shard_numbers.values())]),
        annotator,
        (*index.replaced_shards, *sorted(unindexed_shards - added_shards)),
    )
    index.write_file(dataset)
    if rows:
        logger.info(
            "Indexed %s of %s", format_count(len(rows), "sample"), format_count(len(added_shards), "shard")
        )
    return index


def _scan_shard(path: Path) -> tuple[list[tuple[SampleMetadata, IndexRow]], bool]:
    """Return the metadata and index row of each complete sample, and whether the shard is complete."""
    samples = []
    with suppress(tarfile.ReadError), tarfile.open(path, "r:") as tar:
        for _, headers in groupby(tar, lambda header: header.name.partition(".")[0]):
            members, offsets = {}, {}
            for header in headers:
                name, file = header.name.partition(".")[2], tar.extractfile(header)
                members[name], offsets[name] = file.read() if file else b"", header.offset_data
            # The last member of a sample is an array.
            if all(get_array_member(name) in members for name in ARRAY_NAMES):
                with wrap_parse_errors(path):
                    samples.append((json.loads(members[METADATA_MEMBER]), build_index_row(members, offsets)))
        with path.open("rb") as file:  # tarfile stops silently at a missing or corrupt header
            file.seek(tar.offset)
            return samples, file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
    return samples, False
