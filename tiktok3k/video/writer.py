"""Encodes H.264 in MP4 with x264, in short GOPs (groups of pictures), which decode independently."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter

from tiktok3k.video.audio import SAMPLE_RATE, AudioClip
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.timing import convert_to_frame_rate

GOP_SIZE = 16

# Every GOP repeats the headers, so a byte range decodes without the container. There is one thread
# because x264's output depends on the thread count.
_X264_PARAMS = f"keyint={GOP_SIZE}:min-keyint={GOP_SIZE}:scenecut=0:bframes=0:repeat-headers=1:threads=1"


@dataclass(frozen=True)
class EncoderConfig:
    """The x264 settings of one video."""

    pixel_format: str
    """`yuv420p` for color; `rgb24`, `gray` or `gray10le` for full-range data."""
    crf: float
    """x264's constant rate factor: lower is higher quality, and 0 is lossless."""
    preset: str = "veryfast"
    tune: str = "fastdecode"
    x264_params: str = ""
    """Overrides of the preset, as `name=value:name=value`."""


PREVIEW_ENCODING = EncoderConfig("yuv420p", crf=20)


class VideoWriter:
    """Encodes frames at a constant `fps`, with optional `audio` and container metadata `tags`."""

    def __init__(
        self,
        file: Path | BinaryIO,
        fps: float,
        encoding: EncoderConfig = PREVIEW_ENCODING,
        audio: AudioClip | None = None,
        tags: Mapping[str, str] = {},
    ) -> None:
        self._container = av.open(file, "w", format="mp4")
        self._container.metadata.update(tags)
        self._audio_clip = audio
        self._audio_stream = None if audio is None else self._container.add_stream("aac", SAMPLE_RATE)
        self._frame_rate = convert_to_frame_rate(fps)
        self._encoding = encoding
        self._reformatter = VideoReformatter()
        self._video_stream: av.VideoStream | None = None
        self.frame_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def write_frame(self, image: YuvImage | np.ndarray) -> None:
        """Encode a `YuvImage`, RGB uint8 [height, width, 3] or [height, width], of even height and width."""
        frame = image.yuv if isinstance(image, YuvImage) else self._convert_to_frame(image)
        self._video_stream = self._video_stream or self._add_video_stream(frame)
        frame.pts, frame.time_base, frame.duration = self.frame_count, 1 / self._frame_rate, 1
        frame.pict_type = PictureType.NONE  # otherwise source keyframes force output keyframes
        self._container.mux(self._video_stream.encode(frame))
        self.frame_count += 1

    def close(self) -> None:
        """Flush the encoder, add the audio truncated to the video's duration, and close the container."""
        if self._video_stream is not None:
            self._container.mux(self._video_stream.encode(None))
            if self._audio_clip and self._audio_stream:
                audio_frame = self._audio_clip.to_audio_frame(float(self.frame_count / self._frame_rate))
                self._container.mux(self._audio_stream.encode(audio_frame))
                self._container.mux(self._audio_stream.encode(None))
            self._video_stream = None
        self._container.close()

    def _convert_to_frame(self, image: np.ndarray) -> av.VideoFrame:
        if self._encoding.pixel_format != "yuv420p":
            frame = av.VideoFrame.from_ndarray(image, self._encoding.pixel_format)
            frame.color_range = ColorRange.JPEG
            return frame
        return YuvImage.from_rgb(image, self._reformatter).yuv

    def _add_video_stream(self, first_frame: av.VideoFrame) -> av.VideoStream:
        encoding = self._encoding
        x264_params = f"{_X264_PARAMS}:{encoding.x264_params}".rstrip(":")
        options = {"preset": encoding.preset, "tune": encoding.tune, "x264-params": x264_params}
        options |= {"crf": str(encoding.crf)} if encoding.crf else {"qp": "0"}
        stream = self._container.add_stream(
            "libx264rgb" if encoding.pixel_format == "rgb24" else "libx264", self._frame_rate, options
        )
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = (
            first_frame.width,
            first_frame.height,
            encoding.pixel_format,
        )
        codec.thread_count = 1
        codec.color_range = first_frame.color_range
        if encoding.pixel_format == "yuv420p":
            codec.colorspace = first_frame.colorspace
            codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        return stream
