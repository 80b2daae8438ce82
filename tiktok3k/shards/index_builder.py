"""Computes a sample's row in the shard index, the table of byte ranges and checksums.

A sample is one annotated clip in a shard (a WebDataset tar file), and its members are its files. A GOP (group
of pictures) is a run of `GOP_SIZE` video frames that decodes independently, or an array's rows for them.
"""

import json
import zlib
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from tiktok3k.body.keypoints import compute_keypoint_box
from tiktok3k.shards.decoding import load_array
from tiktok3k.shards.index import IndexRow, MemberEntry
from tiktok3k.shards.schema import (
    ARRAY_SUFFIX,
    DEPTH_RANGE,
    METADATA_MEMBER,
    SKELETON,
    VIDEO_SUFFIX,
    SampleMetadata,
    get_array_member,
)
from tiktok3k.shards.unpacked import SampleMembers
from tiktok3k.video.gop import find_gop_offsets
from tiktok3k.video.writer import GOP_SIZE
from tiktok3k.vision.boxes import compute_center

_NEAR_PERCENTILE, _FAR_PERCENTILE = 2, 98


def build_index_row(members: SampleMembers, offsets: Mapping[str, int]) -> IndexRow:
    """Return the index columns that depend on `members`, which start at the byte `offsets` in a shard."""
    metadata: SampleMetadata = json.loads(members[METADATA_MEMBER])
    near, far = _compute_depth_bounds(load_array(members[get_array_member(DEPTH_RANGE)]))
    boxes = map(compute_keypoint_box, load_array(members[get_array_member(SKELETON)])[::GOP_SIZE])
    frame_center = [metadata["width"] / 2, metadata["height"] / 2]
    gop_centers = [frame_center if box is None else compute_center(box).tolist() for box in boxes]
    return IndexRow(
        clip_id=metadata["clip_id"],
        frames=metadata["frames"],
        fps=metadata["fps"],
        width=metadata["width"],
        height=metadata["height"],
        near=near,
        far=far,
        group_centres=gop_centers,  # the dancer's position at the start of each GOP
        members=[_build_member_entry(name, data, offsets[name]) for name, data in sorted(members.items())],
    )


def _compute_depth_bounds(depth_ranges: np.ndarray) -> tuple[float, float]:
    """Return the dancer's depth range from `depth_ranges` [frame_count, 2], without outlier frames."""
    near, far = depth_ranges.T
    if (has_depth := far > near).any():
        near, far = near[has_depth], far[has_depth]
    return float(np.percentile(near, _NEAR_PERCENTILE)), float(np.percentile(far, _FAR_PERCENTILE))


def _build_member_entry(name: str, data: bytes, offset: int) -> MemberEntry:
    gop_offsets: list[int] = []
    if name.endswith(VIDEO_SUFFIX):
        gop_offsets = find_gop_offsets(data)
    elif name.endswith(ARRAY_SUFFIX):
        array = load_array(data)
        gop_offsets = [*range(len(data) - array.nbytes, len(data), array[0].nbytes * GOP_SIZE), len(data)]
    return MemberEntry(
        name=name,
        offset=offset,
        size=len(data),
        crc32=zlib.crc32(data),
        group_bounds=gop_offsets,
        group_crc32=[zlib.crc32(memoryview(data)[start:end]) for start, end in pairwise(gop_offsets)],
    )
