"""Lists the shards and samples that a dataset has. Nothing here writes.

A sample is one annotated clip, either packed in a shard (a WebDataset tar file) or unpacked, as a file of its
own. The index is a table of the packed ones. An annotation set is one model's samples, and the default set is
unnamed. Readers must skip an excluded sample: one removed by the user, rejected in review or without consent.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from tiktok3k.dataset.layout import SNAPSHOT_SPLIT, SPLITS, DatasetDirectory
from tiktok3k.errors import CorruptDataError
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.shards.index import (
    INDEX_FILE,
    METADATA_HASH_COLUMN,
    SAMPLE_KEY_COLUMN,
    SUMMARY_COLUMNS,
    IndexRow,
    ShardIndex,
    format_repair_hint,
)
from tiktok3k.shards.schema import SAMPLE_KEY_FIELD, SampleMetadata
from tiktok3k.shards.unpacked import list_unpacked_sample_keys
from tiktok3k.storage.atomic import list_file_names
from tiktok3k.storage.hashing import compute_short_hash

logger = logging.getLogger(__name__)

SHARD_PREFIXES = (*SPLITS, SNAPSHOT_SPLIT)
"""The last is for the samples that only a snapshot (a saved list of clips) still uses."""
_SHARD_NAME = re.compile(rf"(?:{'|'.join(SHARD_PREFIXES)})-(\d{{6,}})\.tar")


@dataclass(frozen=True)
class ExpectedSample:
    """A clip that belongs in the shards once it is annotated."""

    clip_id: str
    sample_key: str
    split: str
    provenance: str
    """The metadata of the clip's video, such as creator and license, as a JSON object."""

    @cached_property
    def metadata_hash(self) -> str:
        """A hash of the split and provenance. A sample is rewritten when it changes."""
        return compute_short_hash(self.split, self.provenance)

    @property
    def index_columns(self) -> IndexRow:
        """The index columns that do not depend on the sample's files."""
        return {
            SAMPLE_KEY_COLUMN: self.sample_key,
            METADATA_HASH_COLUMN: self.metadata_hash,
            "split": self.split,
        }


def parse_expected_sample(metadata: SampleMetadata) -> ExpectedSample:
    """Return the ids, split and provenance in the `metadata` of a packed sample."""
    provenance = json.dumps(metadata["provenance"])
    return ExpectedSample(metadata["clip_id"], metadata[SAMPLE_KEY_FIELD], metadata["split"], provenance)


def format_shard_name(prefix: str, number: int) -> str:
    """Return the file name of a shard. `prefix` is one of `SHARD_PREFIXES`."""
    return f"{prefix}-{number:06d}.tar"


def list_shards(dataset: DatasetDirectory) -> dict[str, int]:
    """Map the name of each shard file to its number."""
    return {
        match[0]: int(match[1])
        for match in map(_SHARD_NAME.fullmatch, list_file_names(dataset.shards_directory))
        if match
    }


def require_shard_index(dataset: DatasetDirectory, shards: Collection[str]) -> None:
    """Raise `CorruptDataError` if there are `shards` but no index file."""
    if shards and not (index := dataset.shards_directory / INDEX_FILE).exists():
        raise CorruptDataError(f"{index} is missing; {format_repair_hint(dataset)}")


def read_index_of_stored_shards(dataset: DatasetDirectory) -> ShardIndex:
    """Read the index for a rewrite: without missing shards, and with an unused `next_shard_number`."""
    index, shard_numbers = ShardIndex.from_dataset(dataset), list_shards(dataset)
    table, shards = index.table, index.table["shard"].to_pylist()
    if missing_shards := sorted(set(shards) - set(shard_numbers)):
        table = table.filter([shard in shard_numbers for shard in shards])
    for name in missing_shards:
        logger.warning("the shard %s is missing; once it is restored, it is indexed again", name)
    next_shard_number = max([index.next_shard_number, *(number + 1 for number in shard_numbers.values())])
    return replace(index, table=table, next_shard_number=next_shard_number)


def list_stored_sample_keys(dataset: DatasetDirectory) -> set[str]:
    """List the keys of the unpacked samples and of the samples in existing shards."""
    unpacked_keys = list_unpacked_sample_keys(dataset)  # first, since another process may be packing them
    return unpacked_keys | list_packed_sample_keys(dataset)


def list_packed_sample_keys(dataset: DatasetDirectory) -> set[str]:
    """List the keys of the indexed samples whose shards exist."""
    table, shards = ShardIndex.from_dataset(dataset, [SAMPLE_KEY_COLUMN, "shard"]).table, list_shards(dataset)
    require_shard_index(dataset, shards)
    pairs = zip(table[SAMPLE_KEY_COLUMN].to_pylist(), table["shard"].to_pylist(), strict=True)
    return {key for key, shard in pairs if shard in shards}


def list_recorded_sample_keys(dataset: DatasetDirectory) -> set[str]:
    """Like `list_stored_sample_keys`, but include those of missing shards, and ignore a corrupt index."""
    keys = list_unpacked_sample_keys(dataset)
    with suppress(CorruptDataError):
        keys.update(
            ShardIndex.from_dataset(dataset, [SAMPLE_KEY_COLUMN]).table[SAMPLE_KEY_COLUMN].to_pylist()
        )
    return keys


def list_all_sample_keys(dataset: DatasetDirectory) -> set[str]:
    """Like `list_recorded_sample_keys`, for every annotation set."""
    return set().union(*map(list_recorded_sample_keys, dataset.list_annotation_sets()))


def list_used_annotation_sets(dataset: DatasetDirectory) -> list[DatasetDirectory]:
    """List `dataset` with each annotation set selected. An empty unnamed set is omitted if others exist."""
    unnamed_set, *named_sets = dataset.list_annotation_sets()
    is_unused = named_sets and not (list_shards(unnamed_set) or list_recorded_sample_keys(unnamed_set))
    return named_sets if is_unused else [unnamed_set, *named_sets]


def find_up_to_date_shards(dataset: DatasetDirectory, rows: list[IndexRow]) -> set[str]:
    """Return the shards that exist and hold no sample besides those of the index `rows`."""
    # `shard_samples` is the number of samples in the shard's file.
    counts = Counter((row["shard"], row["shard_samples"]) for row in rows)
    up_to_date_shards = {
        shard for (shard, sample_count), row_count in counts.items() if row_count == sample_count
    }
    return up_to_date_shards & set(list_shards(dataset))


def list_shards_with_excluded_samples(dataset: DatasetDirectory) -> list[str]:
    """List the indexed shards that hold a sample which is excluded, or which has left the index."""
    rows = ShardIndex.from_dataset(dataset, SUMMARY_COLUMNS).summary_rows
    is_excluded = Exclusions.from_dataset(dataset).is_excluded
    up_to_date_shards = find_up_to_date_shards(
        dataset, [row for row in rows if not is_excluded(row[SAMPLE_KEY_COLUMN])]
    )
    return sorted({row["shard"] for row in rows} & set(list_shards(dataset)) - up_to_date_shards)
