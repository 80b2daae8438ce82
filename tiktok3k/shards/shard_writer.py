"""Writes new shards and commits them to the index.

A sample is one annotated clip, stored either in a shard (a WebDataset tar file) or unpacked, as a file of its
own. Its members are its files, and the index is a table of the samples in shards. A sample must be deleted if
its video is withdrawn: removed by the user, without consent or showing a minor.
"""

import io
import json
import tarfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.shards.cleanup import commit_index
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN, SCHEMA, IndexRow, ShardIndex
from tiktok3k.shards.index_builder import build_index_row
from tiktok3k.shards.sample_reader import SampleStore
from tiktok3k.shards.schema import METADATA_MEMBER, SAMPLE_KEY_FIELD
from tiktok3k.shards.status import (
    SHARD_PREFIXES,
    ExpectedSample,
    format_shard_name,
    read_index_of_stored_shards,
)
from tiktok3k.shards.unpacked import get_unpacked_sample_path, write_unpacked_sample
from tiktok3k.storage.atomic import write_atomically

_COMMITS_PER_INDEX = 20
"""The index is committed after each 1/20 of its rows. A commit per shard would take quadratic time."""
_COPY_BUFFER_BYTES = 2**20


class ShardWriter:
    """Moves samples into and out of the shards of `dataset`. The caller holds its write lock."""

    def __init__(self, dataset: DatasetDirectory) -> None:
        self._dataset, self._store = dataset, SampleStore(dataset)
        index = read_index_of_stored_shards(dataset)
        self._table, self._next_shard_number, self._annotator = (
            index.table,
            index.next_shard_number,
            index.annotator,
        )

    def unpack_samples(self, sample_keys: list[str]) -> None:
        """Remove `sample_keys` from the index, and store those that are not withdrawn as unpacked samples."""
        is_withdrawn = Exclusions.from_dataset(self._dataset).is_withdrawn
        for key in set(sample_keys) & set(self._table[SAMPLE_KEY_COLUMN].to_pylist()):
            if not is_withdrawn(key):
                write_unpacked_sample(
                    get_unpacked_sample_path(self._dataset, key), self._store.read_members(key)
                )
        self._commit_index(sample_keys, [])

    def write_samples(self, samples: list[ExpectedSample], shard_bytes: int) -> None:
        """Write `samples`, the clips expected to be in shards, to new shards of about `shard_bytes` each.

        The index is committed incrementally, so little disk space is needed beyond the dataset's size.
        """
        samples = sorted(samples, key=lambda sample: sample.sample_key)
        for split in SHARD_PREFIXES:
            self._write_split((sample for sample in samples if sample.split == split), shard_bytes)

    def _write_split(self, pending_samples: Iterator[ExpectedSample], shard_bytes: int) -> None:
        rows: list[IndexRow] = []
        for first_sample in pending_samples:
            name = format_shard_name(first_sample.split, self._next_shard_number)
            self._next_shard_number += 1
            with write_atomically(self._dataset.shards_directory / name) as temporary_path:
                shard_rows = self._write_shard(
                    temporary_path, chain([first_sample], pending_samples), shard_bytes
                )
            rows += [{**row, "shard": name, "shard_samples": len(shard_rows)} for row in shard_rows]
            if len(rows) >= self._table.num_rows / _COMMITS_PER_INDEX:
                self._commit_index([row[SAMPLE_KEY_COLUMN] for row in rows], rows)
                rows = []
        if rows:
            self._commit_index([row[SAMPLE_KEY_COLUMN] for row in rows], rows)

    def _write_shard(self, path: Path, samples: Iterator[ExpectedSample], shard_bytes: int) -> list[IndexRow]:
        rows = []
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT, copybufsize=_COPY_BUFFER_BYTES) as tar:  # type: ignore[call-overload]
            for sample in samples:
                members = self._store.read_members(sample.sample_key)
                metadata = json.loads(members[METADATA_MEMBER]) | {
                    SAMPLE_KEY_FIELD: sample.sample_key,
                    "split": sample.split,
                    "provenance": json.loads(sample.provenance),  # the video's creator, license and so on
                }
                self._annotator = metadata["annotator"]  # the name and settings of the annotating model
                members[METADATA_MEMBER] = json.dumps(metadata).encode()
                offsets = {}
                for name, data in sorted(members.items()):
                    header = tarfile.TarInfo(f"{sample.clip_id}.{name}")
                    header.size = len(data)
                    offsets[name] = tar.offset + tarfile.BLOCKSIZE
                    tar.addfile(header, io.BytesIO(data))
                rows.append(build_index_row(members, offsets) | sample.index_columns)
                if tar.offset >= shard_bytes:
                    break
        return rows

    def _commit_index(self, removed_keys: list[str], added_rows: list[IndexRow]) -> None:
        added_table = pa.Table.from_pylist(added_rows, SCHEMA)
        index = ShardIndex(self._table, self._next_shard_number, self._annotator)
        self._table = commit_index(self._dataset, index, removed_keys, added_table).table
