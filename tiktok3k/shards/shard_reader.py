"""Reads the shards (WebDataset tar files) of a dataset at a local path or an fsspec URL.

A sample is one annotated clip, and the index is a table with a row for each. An annotation set is one model's
samples. Exclusions list the clips that must not be read: removed by the user, rejected in review or without
consent.
"""

import hashlib
import io
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.compute as pc

from tiktok3k.dataset.layout import DatasetDirectory, get_relative_shards_path, parse_annotation_set_name
from tiktok3k.dataset.snapshots import Snapshot, get_snapshot_path, select_index_rows
from tiktok3k.dataset.tables import read_row, read_table
from tiktok3k.errors import CorruptDataError, Tiktok3kError, wrap_parse_errors
from tiktok3k.shards.exclusions import EXCLUSIONS_FILE, Exclusions
from tiktok3k.shards.index import INDEX_FILE, SAMPLE_KEY_COLUMN, format_repair_hint
from tiktok3k.shards.sample_reader import SampleReader

_RETRY_DELAYS_S = (0.1, 1, 5, 20)
EXCLUSIONS_INTERVAL_S = 20.0
"""The interval at which an open reader reloads the exclusions."""


class SampleGoneError(Tiktok3kError):
    """A sample was excluded, or has left its split or the shards, since the reader was opened."""


class MissingFileError(CorruptDataError):
    """A file of the dataset does not exist."""


class ShardReader:
    """Reads samples by row of `index`, which lists those not excluded at opening, sorted by clip id.

    Args:
        dataset: A dataset's directory or fsspec URL.
        annotations: The name given to `annotate --annotations`. None is the default annotation set.
        snapshot: The name of a saved list of clips and splits, which replaces the current one.
    """

    def __init__(
        self, dataset: str | Path, annotations: str | None = None, snapshot: str | None = None
    ) -> None:
        try:
            filesystem, directory = fsspec.url_to_fs(str(dataset))
        except (ImportError, ValueError) as error:
            raise Tiktok3kError(f"cannot open {dataset}: {error}") from error
        self._url = filesystem.unstrip_protocol(directory.rstrip("/"))
        self.local_directory = Path(directory) if self._url.startswith("file:") else None
        """The dataset's directory, or None if it is remote."""
        self._retry_delays_s = () if self.local_directory else _RETRY_DELAYS_S
        self.location, self._annotations = dataset, parse_annotation_set_name(annotations)
        self._shards_path = get_relative_shards_path(self._annotations)
        self.snapshot = None if snapshot is None else self._read_snapshot(snapshot)
        try:
            table, metadata = self._read_index()
        except MissingFileError:
            raise Tiktok3kError(
                f"{dataset} has no {self._shards_path}/{INDEX_FILE}; {self._format_missing_index_hint()}"
            ) from None
        self._read_exclusions()
        is_readable = [
            not self.exclusions.is_excluded(sample_key) for sample_key in table[SAMPLE_KEY_COLUMN].to_pylist()
        ]
        self.index = table.filter(pa.array(is_readable, pa.bool_())).sort_by("clip_id")
        self._latest_index = self.index
        if self.snapshot:
            self.snapshot.log_missing_clips(self.index["clip_id"].to_pylist())
        self.annotator: dict[str, object] | None = metadata.get("annotator")
        """The name and settings of the model that annotated the samples."""
        content = [self.index[column].to_pylist() for column in (SAMPLE_KEY_COLUMN, "split")]
        self.digest = hashlib.sha256(repr(content).encode()).hexdigest()[:16]
        """A hash of the sample keys and splits, independent of their assignment to shards."""

    def read_sample[Result](self, row_index: int, read_function: Callable[[SampleReader], Result]) -> Result:
        """Call `read_function` on the sample at `row_index` of `index`, even if it moved to another shard.

        Raises:
            SampleGoneError: The sample was excluded, deleted or moved to another split.
        """
        sample_key, split = (self.index[column][row_index].as_py() for column in (SAMPLE_KEY_COLUMN, "split"))
        if time.monotonic() - self._exclusions_read_time > EXCLUSIONS_INTERVAL_S:
            self._read_exclusions()
        missing_shard = None
        while True:
            table = self._latest_index
            position = (
                row_index if table is self.index else pc.index(table[SAMPLE_KEY_COLUMN], sample_key).as_py()
            )
            row = read_row(table, position) if position >= 0 else None
            if row is None or row["split"] != split or self.exclusions.is_excluded(sample_key):
                raise SampleGoneError(f"{sample_key} is no longer a {split} sample of {self.location}")
            try:
                return read_function(SampleReader(row, self.read_range))
            except MissingFileError:
                if row["shard"] == missing_shard:
                    raise
            missing_shard, (self._latest_index, _) = row["shard"], self._read_index()

    def _read_index(self) -> tuple[pa.Table, dict[str, Any]]:
        data = self.read_range(INDEX_FILE, None, None)
        with wrap_parse_errors(
            f"{self.location}/{self._shards_path}/{INDEX_FILE}", format_repair_hint(self.location)
        ):
            table, metadata = read_table(io.BytesIO(data))
        return select_index_rows(table, metadata.get("annotator"), self.snapshot), metadata

    def _read_snapshot(self, name: str) -> Snapshot:
        path = get_snapshot_path(name)
        try:
            return Snapshot.from_bytes(name, self.read_file(path), self.location)
        except MissingFileError:
            if dataset := self._open_local_dataset():
                dataset.select_snapshot(name)  # its error lists the existing names
            raise Tiktok3kError(f"{self.location} has no snapshot {name!r}: {path} is missing") from None

    def _open_local_dataset(self) -> DatasetDirectory | None:
        with suppress(Tiktok3kError):
            return DatasetDirectory.from_path(self.local_directory) if self.local_directory else None
        return None

    def _format_missing_index_hint(self) -> str:
        if dataset := self._open_local_dataset():
            hint = (
                f"run `tiktok3k {dataset.select_annotation_set(self._annotations).format_annotate_command()}`"
            )
            names = dataset.list_annotation_set_names() if self._annotations is None else []
            return f"{hint}, or select one of its annotation sets: {', '.join(names)}" if names else hint
        return f"pass the directory that contains `{self._shards_path.partition('/')[0]}`"

    def _read_exclusions(self) -> None:
        read_time = time.monotonic()
        try:
            self.exclusions = Exclusions.from_json(
                self.read_range(EXCLUSIONS_FILE, None, None), self.location
            )
        except MissingFileError:
            self.exclusions = Exclusions()
        self._exclusions_read_time = read_time

    def read_range(self, name: str, start: int | None, end: int | None) -> bytes:
        """Read the bytes [start, end) of the file `name` in the annotation set's shards directory."""
        try:
            return self.read_file(f"{self._shards_path}/{name}", start, end)
        except MissingFileError:
            raise MissingFileError(
                f"the shard {name} is missing; restore it, or run `tiktok3k verify {self.location} --repair`"
            ) from None

    def read_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Read the bytes [start, end) of `path`, relative to the dataset. Remote reads are retried."""
        retry_delays_s = list(self._retry_delays_s)
        while True:
            try:
                return self._fetch_range(path, start, end)
            except (FileNotFoundError, NotADirectoryError):
                raise MissingFileError(f"{self.location}/{path} is missing") from None
            except Exception as error:  # each fsspec backend has its own exception types
                if not retry_delays_s:
                    raise Tiktok3kError(f"cannot read {path}: {error}") from error
                time.sleep(retry_delays_s.pop(0))

    def _fetch_range(self, path: str, start: int | None, end: int | None) -> bytes:
        # Looked up on each call, because a connection does not survive the fork into a DataLoader worker.
        filesystem, directory = fsspec.url_to_fs(self._url)
        data = filesystem.cat_file(f"{directory}/{path}", start=start, end=end)
        is_entire_file = start is not None and end is not None and len(data) > end - start
        return data[start:end] if is_entire_file else data  # a plain web server ignores Range headers
