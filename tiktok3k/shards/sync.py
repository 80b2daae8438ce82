"""Synchronizes the shards with the samples that they are expected to contain.

Shards are immutable. New ones are written, the index is replaced, and only then are old ones deleted,
so a kill at any point leaves a valid dataset and loses no sample.

A sample is one annotated clip, stored either in a shard (a WebDataset tar file) or unpacked, as a file of its
own. The index is a table of the packed samples. The caller of each function holds the dataset's write lock.
"""

from collections.abc import Sequence

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.shards.cleanup import delete_redundant_files
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.shards.index import METADATA_HASH_COLUMN, SAMPLE_KEY_COLUMN, SUMMARY_COLUMNS, ShardIndex
from tiktok3k.shards.status import (
    ExpectedSample,
    find_up_to_date_shards,
    list_shards,
    list_stored_sample_keys,
    require_shard_index,
)
from tiktok3k.shards.unpacked import get_unpacked_sample_path, list_unpacked_sample_keys

SHARD_BYTES = 500_000_000


def sync_shards(
    dataset: DatasetDirectory, expected_samples: Sequence[ExpectedSample], shard_bytes: int = SHARD_BYTES
) -> None:
    """Pack those of `expected_samples` that exist, and unpack all other samples."""
    sync_index_with_shard_files(dataset)
    stored_keys = list_stored_sample_keys(dataset)
    samples = {sample.sample_key: sample for sample in expected_samples if sample.sample_key in stored_keys}
    rows = ShardIndex.from_dataset(dataset, SUMMARY_COLUMNS).summary_rows
    # A packed sample is outdated once its split or its video's metadata changes.
    metadata_hashes = {key: sample.metadata_hash for key, sample in samples.items()}
    current_rows = [
        row for row in rows if metadata_hashes.get(row[SAMPLE_KEY_COLUMN]) == row[METADATA_HASH_COLUMN]
    ]
    up_to_date_shards = find_up_to_date_shards(dataset, current_rows)
    current_keys = {row[SAMPLE_KEY_COLUMN] for row in rows if row["shard"] in up_to_date_shards}
    if len(current_keys) < max(len(rows), len(samples)):
        from tiktok3k.shards.shard_writer import ShardWriter  # its imports are slow

        writer = ShardWriter(dataset)
        writer.unpack_samples(
            [row[SAMPLE_KEY_COLUMN] for row in rows if row[SAMPLE_KEY_COLUMN] not in samples]
        )
        writer.write_samples(
            [sample for key, sample in samples.items() if key not in current_keys], shard_bytes
        )


def delete_withdrawn_samples(dataset: DatasetDirectory) -> None:
    """Delete the samples of withdrawn videos, and rewrite the shards that held them.

    A video is withdrawn if the user removed it, or it lacks consent or shows a minor. `Exclusions`
    lists those, and also videos and clips whose samples stay on disk but are skipped when reading.
    """
    is_withdrawn = Exclusions.from_dataset(dataset).is_withdrawn
    for key in filter(is_withdrawn, list_unpacked_sample_keys(dataset)):
        get_unpacked_sample_path(dataset, key).unlink(missing_ok=True)
    sync_index_with_shard_files(dataset)
    shards = list_shards(dataset)
    rows = [
        row
        for row in ShardIndex.from_dataset(dataset, SUMMARY_COLUMNS).summary_rows
        if row["shard"] in shards
    ]
    remaining_rows = [row for row in rows if not is_withdrawn(row[SAMPLE_KEY_COLUMN])]
    up_to_date_shards = find_up_to_date_shards(dataset, remaining_rows)
    if any(row["shard"] not in up_to_date_shards for row in rows):
        from tiktok3k.shards.compaction import compact_shards

        compact_shards(
            dataset, [row[SAMPLE_KEY_COLUMN] for row in rows if is_withdrawn(row[SAMPLE_KEY_COLUMN])]
        )


def sync_index_with_shard_files(dataset: DatasetDirectory) -> None:
    """Add the shard files that the index lacks to it, and finish the deletions of an interrupted sync."""
    shards = list_shards(dataset)
    require_shard_index(dataset, shards)
    index = ShardIndex.from_dataset(dataset, ["shard"])
    if set(shards) - set(index.table["shard"].to_pylist()) - set(index.replaced_shards):
        from tiktok3k.shards.reindex import index_unlisted_shards

        index = index_unlisted_shards(dataset)
    delete_redundant_files(dataset, index.replaced_shards)
