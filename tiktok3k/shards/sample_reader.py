"""Reads the members and frame ranges of a sample, and verifies their checksums.

A sample is one annotated clip in a shard (a WebDataset tar file), or unpacked as a file of its own. Its
members are its files, whose byte offsets and checksums are in its row of the index. A GOP (group of pictures)
is a run of `GOP_SIZE` video frames that decodes independently.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import cast

import av
import numpy as np

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tables import read_row
from tiktok3k.errors import CorruptDataError
from tiktok3k.shards.index import (
    GOP_CHECKSUMS_FIELD,
    GOP_OFFSETS_FIELD,
    SAMPLE_KEY_COLUMN,
    IndexRow,
    MemberEntry,
    ShardIndex,
)
from tiktok3k.shards.index_builder import build_index_row
from tiktok3k.shards.schema import METADATA_MEMBER, SampleMetadata, get_array_member, get_video_member
from tiktok3k.shards.unpacked import SampleMembers, get_unpacked_sample_path, read_unpacked_sample
from tiktok3k.video.geometry import Size
from tiktok3k.video.gop import decode_gops
from tiktok3k.video.writer import GOP_SIZE

ReadRange = Callable[[str, int, int], bytes]
"""Returns the bytes [start, end) of a shard, given its name, start and end."""


class SampleReader:
    """Reads the sample of an index `row`. Corrupt H.264 decodes without an error, so reads are verified."""

    def __init__(self, row: IndexRow, read_range: ReadRange) -> None:
        self.row, self.size = row, Size(row["width"], row["height"])
        self._read_range = read_range
        self._members = {member["name"]: member for member in row["members"]}

    @classmethod
    def from_shard(cls, dataset: DatasetDirectory, row: IndexRow) -> "SampleReader":
        """Open a sample in a shard of a local dataset."""

        def read_range(shard: str, start: int, end: int) -> bytes:
            with (dataset.shards_directory / shard).open("rb") as file:
                file.seek(start)
                return file.read(end - start)

        return cls(row, read_range)

    @classmethod
    def from_members(cls, members: SampleMembers) -> "SampleReader":
        """Open a sample that is in memory."""
        offsets = dict(zip(members, accumulate(map(len, members.values()), initial=0), strict=False))
        data = b"".join(members.values())
        return cls(
            {**build_index_row(members, offsets), "shard": "memory"}, lambda _, start, end: data[start:end]
        )

    def has_video(self, name: str) -> bool:
        """Return whether the sample has the video `name`, such as `depth`."""
        return get_video_member(name) in self._members

    def read_members(self) -> SampleMembers:
        """Read all members."""
        return {name: self.read_member(name) for name in self._members}

    def read_member(self, name: str) -> bytes:
        """Read the member `name`, such as `rgb.mp4`."""
        member = self._members[name]
        [data] = self._read_verified(member, [0, member["size"]], [member["crc32"]])
        return cast(bytes, data.obj)

    def read_metadata(self) -> SampleMetadata:
        """Read and parse the JSON member."""
        return json.loads(self.read_member(METADATA_MEMBER))

    def decode_frames(self, name: str, frame_indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Decode the ascending `frame_indices`, which may repeat, of the video `name`.

        Each GOP is decoded only as far as its last requested frame.
        """
        first_gop = frame_indices[0] // GOP_SIZE
        gops = self._read_gops(get_video_member(name), frame_indices)
        return decode_gops(gops, [index - first_gop * GOP_SIZE for index in frame_indices])

    def read_array_rows(self, name: str, frame_indices: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
        """Read the ascending `frame_indices` of the array `name` as float32 [len(frame_indices), *shape]."""
        data = b"".join(self._read_gops(get_array_member(name), frame_indices))
        first_index = frame_indices[0] // GOP_SIZE * GOP_SIZE
        return np.frombuffer(data, "<f4").reshape(-1, *shape)[np.subtract(frame_indices, first_index)]

    def _read_gops(self, name: str, frame_indices: Sequence[int]) -> list[memoryview]:
        """Read the GOPs from that of the first frame index to that of the last, in one request."""
        member = self._members[name]
        start, end = frame_indices[0] // GOP_SIZE, frame_indices[-1] // GOP_SIZE + 1
        return self._read_verified(
            member, member[GOP_OFFSETS_FIELD][start : end + 1], member[GOP_CHECKSUMS_FIELD][start:end]
        )

    def _read_verified(
        self, member: MemberEntry, bounds: list[int], checksums: list[int]
    ) -> list[memoryview]:
        shard, base_offset = self.row["shard"], bounds[0]
        data = self._read_range(shard, member["offset"] + base_offset, member["offset"] + bounds[-1])
        chunks = [
            memoryview(data)[start - base_offset : end - base_offset] for start, end in pairwise(bounds)
        ]
        if list(map(zlib.crc32, chunks)) != checksums:
            raise CorruptDataError(
                f"{self.row['clip_id']}.{member['name']} in {shard} is corrupt: CRC-32 mismatch. "
                "Restore that shard from a backup, or run `tiktok3k verify --repair` on its dataset."
            )
        return chunks


class SampleStore:
    """Looks up the samples of a local dataset by their unique key, whether unpacked or in a shard."""

    def __init__(self, dataset: DatasetDirectory) -> None:
        self._dataset, self.index = dataset, ShardIndex.from_dataset(dataset)
        sample_keys = self.index.table[SAMPLE_KEY_COLUMN].to_pylist()
        self._row_indices = {key: index for index, key in enumerate(sample_keys)}

    def read_members(self, sample_key: str, names: Sequence[str] = ()) -> SampleMembers:
        """Read the members `names`, or all members if `names` is empty."""
        with suppress(FileNotFoundError):
            return read_unpacked_sample(get_unpacked_sample_path(self._dataset, sample_key), names)
        sample = self._open_packed_sample(sample_key)
        return {name: sample.read_member(name) for name in names} or sample.read_members()

    def open_sample(self, sample_key: str) -> SampleReader:
        """Return a reader of the sample. An unpacked sample is loaded into memory."""
        with suppress(FileNotFoundError):
            return SampleReader.from_members(
                read_unpacked_sample(get_unpacked_sample_path(self._dataset, sample_key))
            )
        return self._open_packed_sample(sample_key)

    def _open_packed_sample(self, sample_key: str) -> SampleReader:
        row = read_row(self.index.table, self._row_indices[sample_key])
        return SampleReader.from_shard(self._dataset, row)
