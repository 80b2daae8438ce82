"""Checks the samples of a shard against the index: checksums, tar headers and frame counts.

A shard is a WebDataset tar file, a sample is one annotated clip in it, and a member is one file of a sample.
The index is a table with a row for each sample.
"""

import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from tiktok3k.cluster.ray_session import get_cpu_count
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.diagnostics.progress import create_progress_bar
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN
from tiktok3k.shards.schema import ARRAY_SUFFIX, METADATA_MEMBER, VIDEO_SUFFIX

_MAX_THREAD_COUNT = 8
_HEADER_CHECKSUM = slice(148, 156)
"""The checksum of a tar header is the sum of its bytes, with spaces in place of this octal field."""
_SPACES_SUM = 8 * ord(" ")
_ARRAY_LENGTH = re.compile(rb"'shape': \((\d+)")
"""Matches the first dimension in the header of an .npy file."""
_BOX_HEADER_BYTES = 8
"""An MP4 file consists of boxes. Each starts with its size and its type, of 4 bytes each."""
_FRAME_COUNT_FIELD = slice(12, 16)
"""Relative to the type of the `stsz` (frame sizes) box, which lies in the `moov` (metadata) box."""


class _Member(NamedTuple):
    name: str
    offset: int
    size: int
    crc32: int


class _Sample(NamedTuple):
    key: str
    clip_id: str
    frame_count: int
    members: list[_Member]


def find_corrupt_samples(dataset: DatasetDirectory, index_table: pa.Table) -> dict[str, str]:
    """Return a description of each corrupt sample in `index_table`, by sample key."""
    samples_by_shard: dict[str, list[_Sample]] = {}
    for shard, sample in zip(index_table["shard"].to_pylist(), _iter_samples(index_table), strict=True):
        samples_by_shard.setdefault(shard, []).append(sample)
    paths = [dataset.shards_directory / shard for shard in samples_by_shard]
    descriptions: dict[str, str] = {}
    with ThreadPoolExecutor(min(get_cpu_count(), _MAX_THREAD_COUNT)) as executor:
        results = executor.map(_check_shard, paths, samples_by_shard.values())
        for result in create_progress_bar(results, description="Checking", unit="shard", total=len(paths)):
            descriptions |= result
    return descriptions


def _iter_samples(index_table: pa.Table) -> Iterator[_Sample]:
    """Convert the index by column, which is many times faster than by row."""
    columns = [SAMPLE_KEY_COLUMN, "clip_id", "frames"]
    for batch in index_table.select([*columns, "members"]).to_batches():
        bounds = batch["members"].offsets.to_pylist()
        entries = batch["members"].values.slice(bounds[0], bounds[-1] - bounds[0])
        fields = (entries.field(name).to_pylist() for name in _Member._fields)
        members = map(_Member._make, zip(*fields, strict=True))
        for index, row in enumerate(zip(*batch.select(columns).to_pydict().values(), strict=True)):
            key, clip_id, frame_count = row
            yield _Sample(key, clip_id, frame_count, list(islice(members, bounds[index + 1] - bounds[index])))


def _check_shard(path: Path, samples: list[_Sample]) -> dict[str, str]:
    shard = path.name
    if not path.exists():
        return {sample.key: f"The shard {shard} is missing." for sample in samples}
    descriptions = {}
    with path.open("rb") as file:
        for sample in samples:
            first, *_, last = sorted(sample.members, key=lambda member: member.offset)
            start = file.seek(first.offset - tarfile.BLOCKSIZE)
            data = file.read(byte_count := last.offset + last.size - start)
            if len(data) < byte_count:
                descriptions[sample.key] = (
                    f"The shard {shard} is truncated, in or before the sample {sample.clip_id}."
                )
            elif description := _check_sample(shard, sample, data, start):
                descriptions[sample.key] = description
    return descriptions


def _check_sample(shard: str, sample: _Sample, data: bytes, start: int) -> str | None:
    """Describe the first defect of `sample`, whose bytes `data` begin at the offset `start` of `shard`."""
    frame_counts = {sample.frame_count}
    for name, offset, size, crc32 in sample.members:
        position = offset - start
        content = data[position : position + size]
        if zlib.crc32(content) != crc32:
            return f"{sample.clip_id}.{name} in {shard} is corrupt: its checksum differs from the index."
        if not _is_header_valid(data[position - tarfile.BLOCKSIZE : position]):
            return f"The header of {sample.clip_id}.{name} in {shard} is corrupt."
        if name.endswith(VIDEO_SUFFIX):
            frame_counts.add(_count_video_frames(content))
        elif name.endswith(ARRAY_SUFFIX):
            frame_counts.add(int(match[1]) if (match := _ARRAY_LENGTH.search(content)) else 0)
        elif name == METADATA_MEMBER:
            frame_counts.add(json.loads(content)["frames"])
    if len(frame_counts) > 1:
        return (
            f"The members of {sample.clip_id} in {shard} have different frame counts: {sorted(frame_counts)}."
        )
    return None


def _is_header_valid(header: bytes) -> bool:
    """Check a tar header's checksum. `TarInfo.frombuf` also parses every field, which is slow."""
    field = header[_HEADER_CHECKSUM]
    byte_sum = zlib.adler32(header, 0) & 0xFFFF  # the low half of Adler-32, which is exact for a text header
    return field[:6] == b"%06o" % (byte_sum - sum(field) + _SPACES_SUM) and field[6:] == b"\0 "


def _count_video_frames(video: bytes) -> int:
    """Read the frame count of an MP4 file with one track, without the cost of opening a demuxer."""
    position = 0
    while (header := video[position : position + _BOX_HEADER_BYTES]) and not header.endswith(b"moov"):
        position += int.from_bytes(header[:4]) or len(video)
    position = video.find(b"stsz", position)
    return (
        int.from_bytes(video[position : position + _FRAME_COUNT_FIELD.stop][_FRAME_COUNT_FIELD])
        if position > 0
        else 0
    )
