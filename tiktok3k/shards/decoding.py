"""Decodes the members (files) of a WebDataset sample, which is one annotated clip, into arrays.

`seg` is the body-part segmentation. It, `depth` and `normal` are called maps, and are stored as videos,
whose integer pixel values are `levels`. `near` and `far` are the dancer's depth range in a frame.
"""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import av
import cv2
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter

from tiktok3k.dataset.layout import check_format_version
from tiktok3k.errors import CorruptDataError, Tiktok3kError
from tiktok3k.shards.masks import compute_mask_slices
from tiktok3k.shards.sample_writer import ENCODINGS
from tiktok3k.shards.schema import (
    DEPTH,
    DEPTH_LEVELS,
    DEPTH_RANGE,
    METADATA_MEMBER,
    NORMAL,
    RGB,
    SEG,
    SKELETON,
    SampleMetadata,
    get_array_member,
    get_video_member,
)
from tiktok3k.video.gop import decode_video

_CHANNEL_SUM_MATRIX = np.ones((3, 3), np.float32)
"""With `cv2.transform`, writes the sum of the three channels to each channel."""
_NORMAL_ZERO_LEVEL = np.float32(127.5)


def decode(sample: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Decode a sample of `webdataset`, or a row of Hugging Face `datasets`. Maps that it lacks are omitted.

    Returns:
        rgb: uint8 [frames, height, width, 3].
        skeleton: float32 [frames, 308, 3]: x and y in pixels, and confidence.
        seg: uint8 [frames, height, width]: part ids, 0 for background.
        depth: float32 [frames, height, width]: larger is farther, 0 for background.
        normal: float32 [frames, height, width, 3]: unit vectors, X right, Y up, Z to the viewer;
            0 for background.
    """
    metadata, depth_ranges = _read_metadata(sample), load_array(sample[get_array_member(DEPTH_RANGE)])
    arrays = {SKELETON: load_array(sample[get_array_member(SKELETON)])}
    shape = (metadata["height"], metadata["width"])

    def decode_member(name: str) -> np.ndarray:
        member = get_video_member(name)
        images = iter_member_images(decode_video(_get_video_bytes(sample, member)), name)
        is_float = name in (DEPTH, NORMAL)
        channels = (3,) if name in (RGB, NORMAL) else ()
        frames = np.zeros((metadata["frames"], *shape, *channels), np.float32 if is_float else np.uint8)
        for index, frame in enumerate(frames):
            if (image := next(images, None)) is None:
                raise CorruptDataError(
                    f"{metadata['clip_id']}.{member} has {index} frames, expected {len(frames)}"
                )
            if is_float:
                region = compute_mask_slices(seg := arrays[SEG][index])
                values = (
                    _dequantize_depth(image[region], *depth_ranges[index])
                    if name == DEPTH
                    else _decode_normals(image[region])
                )
                cv2.copyTo(values, seg[region], frame[region])
            else:
                frame[:] = image
        return frames

    with ThreadPoolExecutor() as executor:
        # Depth and normals are masked by the segmentation, so they are decoded after it.
        for concurrent_names in ((RGB, SEG), (DEPTH, NORMAL)):
            names = [name for name in concurrent_names if name in metadata["videos"]]
            arrays |= zip(names, executor.map(decode_member, names), strict=True)
    return arrays


def iter_member_images(frames: Iterable[av.VideoFrame], name: str) -> Iterator[np.ndarray]:
    """Yield the `frames` of the video `name` as RGB uint8, or as stored values if it has one channel."""
    pixel_format, reformatter = ENCODINGS[name].pixel_format, VideoReformatter()
    for frame in frames:
        if pixel_format in ("yuv420p", "rgb24"):
            yield reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        else:
            yield view_plane(frame.planes[0], np.uint8 if pixel_format == "gray" else np.uint16)


def view_plane(plane: VideoPlane, dtype: type = np.uint8) -> np.ndarray:
    """View a plane of a decoded frame as [height, width], without copying it."""
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]


def load_array(member: Any) -> np.ndarray:
    """Return a `.npy` member as float32, from its bytes or from the array or lists that a loader parsed."""
    if isinstance(member, bytes):
        return np.load(io.BytesIO(member))
    is_nested = isinstance(member, np.ndarray) and member.dtype == object  # Arrow's lists in pandas
    return np.array(list(map(load_array, member))) if is_nested else np.asarray(member, np.float32)


def _get_video_bytes(sample: Mapping[str, Any], member: str) -> bytes:
    """Return the MP4 file `member`, which Hugging Face `datasets` wraps in a dict or a video decoder."""
    video = getattr(sample[member], "_hf_encoded", sample[member])
    video = video.get("bytes") if isinstance(video, Mapping) else video
    if not isinstance(video, bytes):
        raise Tiktok3kError(
            f"sample[{member!r}] must hold the bytes of an MP4 file, got {type(sample[member]).__name__}; "
            "load the sample without decoding its videos"
        )
    return video


def _read_metadata(sample: Mapping[str, Any]) -> SampleMetadata:
    """Parse the JSON member, and check the format version and that `sample` has all its members."""
    stored: Any = sample.get(METADATA_MEMBER) or {"videos": []}
    metadata: SampleMetadata = json.loads(stored) if isinstance(stored, bytes | str) else stored
    webdataset_key = sample.get("__key__")
    check_format_version(metadata.get("format_version", 0), f"sample {webdataset_key}")
    required_members = [
        METADATA_MEMBER,
        get_array_member(SKELETON),
        get_array_member(DEPTH_RANGE),
        *(get_video_member(name) for name in metadata["videos"]),
    ]
    if missing := [member for member in required_members if sample.get(member) is None]:
        raise CorruptDataError(
            f"sample {webdataset_key} lacks {', '.join(missing)}: its shard may be truncated"
        )
    return metadata


def _dequantize_depth(levels: np.ndarray, near: np.float32, far: np.float32) -> np.ndarray:
    return near + levels * ((far - near) / DEPTH_LEVELS)


def _decode_normals(levels: np.ndarray) -> np.ndarray:
    vectors = levels - _NORMAL_ZERO_LEVEL
    vectors /= np.sqrt(cv2.transform(vectors * vectors, _CHANNEL_SUM_MATRIX))
    return vectors
