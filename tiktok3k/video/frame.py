"""Decoded frames, with lazy rotation, cropping, scaling and color conversion.

Coded pixels are as the file stores them, and upright pixels as a player shows them, after the file's rotation
metadata is applied. swscale is FFmpeg's scaling and color conversion library.
"""

import errno
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from tiktok3k.errors import InputError
from tiktok3k.video.filter_graph import Filters, build_filter_graph
from tiktok3k.video.geometry import Crop, Size
from tiktok3k.video.tone_mapping import HDR_TRANSFERS, open_tone_mapping_filters

BT601_OR_UNTAGGED = (2, 5, 6)  # FFmpeg's matrix ids; it reads untagged video as BT.601
# Values of FFmpeg's color tags: the matrix, the primaries and the transfer function (`color_trc`).
_UNSPECIFIED = 2
_RESERVED = 3
_RESERVED_PRIMARIES = (0, _RESERVED)


def clear_unused_color_tags(frame: av.VideoFrame) -> None:
    """Clear the tags that do not affect the conversion. swscale refuses some, such as a log transfer."""
    is_hdr = frame.color_trc in HDR_TRANSFERS
    if not is_hdr:
        frame.color_trc = _UNSPECIFIED
    if not is_hdr or frame.color_primaries in _RESERVED_PRIMARIES:
        frame.color_primaries = _UNSPECIFIED
    if frame.colorspace == _RESERVED:
        frame.colorspace = _UNSPECIFIED


class Orientation(NamedTuple):
    """The transforms from coded to upright pixels, applied in field order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> "Orientation":
        """Parse the display matrix of `frame`."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        # A coded point (x, y) is displayed at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)


class FrameConverter:
    """Converts decoded frames of one size and format to upright, square-pixel, non-HDR images."""

    def __init__(self, first_frame: av.VideoFrame, orientation: Orientation, pixel_aspect: Fraction) -> None:
        self._first_frame = first_frame
        self._orientation = orientation
        self._pixel_aspect = pixel_aspect
        self._graphs: dict[tuple[Size, Crop | None, str, str], av.filter.Graph] = {}
        self.size = self._apply_transpose(Size(round(first_frame.width * pixel_aspect), first_frame.height))

    def matches_format(self, frame: av.VideoFrame) -> bool:
        """Return whether `frame` has the size and pixel format that this converter was built for."""
        return _get_frame_format(frame) == _get_frame_format(self._first_frame)

    def convert_frame(
        self, frame: av.VideoFrame, size: Size, crop: Crop | None, pixel_format: str, scaler: str
    ) -> av.VideoFrame:
        """Crop `frame` in upright pixels, and scale it to `size` with the swscale algorithm `scaler`."""
        key = (size, crop, pixel_format, scaler)
        try:
            if key not in self._graphs:
                with open_tone_mapping_filters(frame) as tone_mapping:
                    self._graphs[key] = build_filter_graph(frame, self._build_filters(*key, tone_mapping))
            self._graphs[key].vpush(frame)
            return self._graphs[key].vpull()
        except av.FFmpegError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOSYS):
                raise
            raise InputError(
                f"FFmpeg cannot convert its colors (pix_fmt={frame.format.name}, matrix={frame.colorspace})"
            ) from error

    def _apply_transpose(self, size: Size) -> Size:
        return Size(size.height, size.width) if self._orientation.transpose else size

    def _build_filters(
        self, size: Size, crop: Crop | None, pixel_format: str, scaler: str, tone_mapping: Filters
    ) -> Filters:
        """List FFmpeg filters. Crop and scale come first, so that only the smaller image is rotated."""
        filters = (
            [("crop", "{2}:{3}:{0}:{1}:exact=1".format(*self._convert_to_coded_crop(crop)))] if crop else []
        )
        scale = "{}:{}:flags={}".format(*self._apply_transpose(size), scaler)
        if tone_mapping:
            filters += [("scale", scale), *tone_mapping]
        if pixel_format == "yuv420p":  # a matrix conversion would cost time and precision
            matrix = "smpte170m" if self._first_frame.colorspace in BT601_OR_UNTAGGED else "bt709"
            scale += f":out_color_matrix={matrix}:out_range=tv"
        filters += [("scale", scale), ("format", pixel_format)]
        orientation_filters = (("transpose", "cclock_flip"), ("hflip", ""), ("vflip", ""))
        return filters + [
            step
            for step, is_enabled in zip(orientation_filters, self._orientation, strict=True)
            if is_enabled
        ]

    def _convert_to_coded_crop(self, crop: Crop) -> Crop:
        """Map `crop` from upright to coded pixels."""
        x, y, width, height = crop
        if self._orientation.flip_x:
            x = self.size.width - x - width
        if self._orientation.flip_y:
            y = self.size.height - y - height
        if self._orientation.transpose:
            x, y, width, height = y, x, height, width
        left, right = (
            min(round(edge / self._pixel_aspect), self._first_frame.width) for edge in (x, x + width)
        )
        return Crop(left, y, right - left, height)


def _get_frame_format(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


@dataclass(frozen=True)
class Frame:
    """A decoded frame with its timestamp."""

    time_s: float
    """Seconds from the first displayed frame."""
    decoded: av.VideoFrame
    converter: FrameConverter

    @property
    def size(self) -> Size:
        """The upright size in square pixels, which is the coordinate system of crops."""
        return self.converter.size

    def to_rgb(self, size: Size | None = None, crop: Crop | None = None) -> np.ndarray:
        """Return uint8 [height, width, 3], with fast area scaling for analysis."""
        return self._convert_to_array(size, crop, "rgb24")

    def to_gray(self, size: Size | None = None, crop: Crop | None = None) -> np.ndarray:
        """Return uint8 [height, width], scaled as by `to_rgb`."""
        return self._convert_to_array(size, crop, "gray")

    def to_yuv(self, size: Size, crop: Crop | None = None) -> "YuvImage":
        """Return an image with bicubic scaling, for encoding."""
        return YuvImage(self.converter.convert_frame(self.decoded, size, crop, "yuv420p", "bicubic"))

    def _convert_to_array(self, size: Size | None, crop: Crop | None, pixel_format: str) -> np.ndarray:
        size = size or (crop.size if crop else self.size)
        return np.ascontiguousarray(
            self.converter.convert_frame(self.decoded, size, crop, pixel_format, "area").to_ndarray()
        )


@dataclass(frozen=True)
class YuvImage:
    """A YUV 4:2:0 image, which an encoder accepts without a lossy round trip through RGB."""

    yuv: av.VideoFrame

    @classmethod
    def from_rgb(cls, rgb: np.ndarray, reformatter: VideoReformatter | None = None) -> "YuvImage":
        """Convert uint8 [height, width, 3] to limited-range BT.709."""
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(rgb), "rgb24")
        color_options = {"dst_colorspace": Colorspace.ITU709, "dst_color_range": ColorRange.MPEG}
        return cls(
            (reformatter or VideoReformatter()).reformat(
                frame, format="yuv420p", interpolation="AREA", threads=1, **color_options
            )
        )

    @cached_property
    def rgb(self) -> np.ndarray:
        """The image as uint8 [height, width, 3]."""
        return self.yuv.to_ndarray(format="rgb24", threads=1)
