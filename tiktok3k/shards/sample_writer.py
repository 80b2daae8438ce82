"""Encodes an annotated clip as the members (files) of a WebDataset sample.

The frames and each map (`seg`, the body-part ids; `depth`; `normal`, the surface normals) become H.264
videos. Near and far are the dancer's minimum and maximum depth.
"""

import io
import json
from collections import deque
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from tempfile import TemporaryFile
from typing import Any, BinaryIO, Self

import cv2
import numpy as np

from tiktok3k.body.annotations import FrameAnnotations
from tiktok3k.dataset.layout import FORMAT_VERSION
from tiktok3k.diagnostics.timing import time_section
from tiktok3k.shards.masks import MaskPadder
from tiktok3k.shards.schema import (
    ARRAY_NAMES,
    DEPTH,
    DEPTH_LEVELS,
    METADATA_MEMBER,
    MIN_DEPTH_RANGE,
    NORMAL,
    RGB,
    SEG,
    get_array_member,
    get_video_member,
)
from tiktok3k.shards.unpacked import SampleMembers
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.writer import EncoderConfig, VideoWriter

_MAP_TUNE = "fastdecode,psnr"
# x264 options: `crf` is the compression level, where 0 is lossless. subme=6 chooses how to code each block
# by its actual bit cost, which x264's estimate gets wrong on smooth maps. The smallest motion search (me=dia)
# and fewer block sizes (partitions) offset its time.
ENCODINGS = {
    RGB: EncoderConfig("yuv420p", crf=16),
    SEG: EncoderConfig("gray", crf=0, x264_params="me=dia:subme=6:partitions=none"),
    DEPTH: EncoderConfig("gray10le", crf=9, tune=_MAP_TUNE, x264_params="me=dia"),
    # RGB, because the chroma subsampling of YUV 4:2:0 adds 3 degrees of error on a small dancer.
    NORMAL: EncoderConfig("rgb24", crf=24, tune=_MAP_TUNE, x264_params="me=dia:subme=6:partitions=i8x8"),
}
_MAX_QUEUED_FRAMES = 8


class SampleWriter:
    """Encodes the frames and `maps` of a clip to temporary files. `parallel` uses a thread per video."""

    def __init__(self, fps: float, maps: Collection[str] = tuple(ENCODINGS), parallel: bool = False) -> None:
        self._fps = fps
        names = [name for name in ENCODINGS if name == RGB or name in maps]
        self._files = {name: TemporaryFile() for name in names}  # noqa: SIM115 (`build_members` closes them)
        self._writers = {name: VideoWriter(file, fps, ENCODINGS[name]) for name, file in self._files.items()}
        self._executors = {name: ThreadPoolExecutor(1) for name in names if parallel}
        self._futures: deque[Future[None]] = deque()
        self._raw_keypoints: list[np.ndarray] = []
        self._depth_ranges: list[tuple[float, float]] = []
        self._shape: tuple[int, ...] = (0, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for name, executor in self._executors.items():
            self._futures.append(executor.submit(self._close_video, name))
        for executor in self._executors.values():
            executor.shutdown()
        for name in list(self._writers):
            self._close_video(name)
        self._wait_for_encoders(0)

    @property
    def raw_keypoints(self) -> np.ndarray:
        """The keypoints written so far, as float32 [frame_count, 308, 3]."""
        return np.array(self._raw_keypoints, np.float32)

    @property
    def depth_ranges(self) -> np.ndarray:
        """The dancer's near and far depth in each frame written so far, as [frame_count, 2]."""
        return np.array(self._depth_ranges)

    def write_frame(self, image: YuvImage, annotations: FrameAnnotations) -> None:
        """Encode one frame. Depth is quantized to `DEPTH_LEVELS` between the dancer's near and far depth."""
        with time_section("encode"):
            near, far, _, _ = cv2.minMaxLoc(annotations.depth, annotations.seg)
            images = {RGB: image, SEG: annotations.seg}
            if self._writers.keys() & {DEPTH, NORMAL}:
                # Extending the maps past the dancer's outline makes them compress better.
                padder = MaskPadder(annotations.seg)
                depth = annotations.depth[padder.region]
                depth_scale = DEPTH_LEVELS / max(far - near, MIN_DEPTH_RANGE)
                levels = cv2.addWeighted(depth - near, depth_scale, depth, 0, 0, dtype=cv2.CV_16U)
                images[DEPTH] = padder.pad_image(np.minimum(levels, DEPTH_LEVELS))
                images[NORMAL] = padder.pad_image(annotations.normal[padder.region])
        for name in self._writers:
            if self._executors:
                self._futures.append(self._executors[name].submit(self._encode_frame, name, images[name]))
            else:
                self._encode_frame(name, images[name])
        self._wait_for_encoders(_MAX_QUEUED_FRAMES * len(self._writers))
        self._raw_keypoints.append(annotations.skeleton)
        self._depth_ranges.append((near, far))
        self._shape = annotations.seg.shape

    def build_members(
        self, keypoints: np.ndarray, depth_ranges: np.ndarray, metadata: Mapping[str, Any]
    ) -> SampleMembers:
        """Return the sample's members. Call it once, after leaving the context.

        Args:
            keypoints: `raw_keypoints` after smoothing.
            depth_ranges: The property of that name after depth is made consistent across frames.
            metadata: The fields of `SampleMetadata` other than the version, dimensions and video names.
        """
        height, width = self._shape
        dimensions = {"frames": len(self._raw_keypoints), "fps": self._fps, "width": width, "height": height}
        arrays = (keypoints, self.raw_keypoints, depth_ranges)
        metadata = {"format_version": FORMAT_VERSION, **metadata, **dimensions, "videos": list(self._files)}
        return {
            METADATA_MEMBER: json.dumps(metadata).encode(),
            **{get_video_member(name): _read_and_close(file) for name, file in self._files.items()},
            **{
                get_array_member(name): _serialize_array(array)
                for name, array in zip(ARRAY_NAMES, arrays, strict=True)
            },
        }

    @time_section("encode")
    def _encode_frame(self, name: str, image: YuvImage | np.ndarray) -> None:
        self._writers[name].write_frame(image)

    @time_section("encode")
    def _close_video(self, name: str) -> None:
        self._writers.pop(name).close()  # frees the encoder's buffers before the bytes are read

    def _wait_for_encoders(self, max_pending_count: int) -> None:
        while len(self._futures) > max_pending_count:
            self._futures.popleft().result()


def _read_and_close(file: BinaryIO) -> bytes:
    with file:
        file.seek(0)
        return file.read()


def _serialize_array(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(array, np.float32))
    return file.getvalue()
