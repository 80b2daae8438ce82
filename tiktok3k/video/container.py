"""Opens untrusted video files and image sequences with FFmpeg."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import av
from av.stream import Disposition

from tiktok3k.errors import InputError
from tiktok3k.video.formats import (
    get_content_size,
    list_frame_files,
    read_sequence_fps,
    require_unique_frame_numbers,
)
from tiktok3k.video.geometry import Size
from tiktok3k.video.timing import convert_to_frame_rate

CONTAINER_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,gif,nut,dv,ivf,yuv4mpegpipe,mp3,aac,wav,flac"
)
"""Self-contained formats only: a playlist format would make FFmpeg open other files and URLs."""
_IMAGE_FORMAT = "image2pipe"
"""It detects the codec from the content, and unlike `image2` never expands a `%d` in the path."""
_MAX_SIZE = Size(8192, 4352)
"""Only the product of the two sides is limited."""
_SIGNATURE_BYTES = 64


def open_container(path: Path) -> av.container.InputContainer:
    """Open a video file, or the first image of a sequence. Raise `InputError` if it is invalid."""
    is_sequence = path.is_dir()
    if get_content_size(path) == 0:
        raise InputError("the directory contains no numbered images" if is_sequence else "the file is empty")
    if is_sequence:
        require_unique_frame_numbers(path)
    file = list_frame_files(path)[0] if is_sequence else path
    try:
        if is_sequence:
            return av.open(file, format=_IMAGE_FORMAT)
        return av.open(file, container_options={"format_whitelist": CONTAINER_FORMATS})
    except av.FFmpegError as error:
        if isinstance(error, OSError) and not isinstance(error, ValueError):
            raise
        raise InputError(_diagnose_open_error(file)) from error


def select_video_stream(container: av.container.InputContainer) -> av.VideoStream:
    """Return the default video stream, or else the largest. Cover art is ignored."""
    streams = [
        stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic
    ]
    if not streams:
        raise InputError("the file has no video stream" + (", only audio" if container.streams.audio else ""))
    decodable_streams = [stream for stream in streams if stream.codec_context is not None]
    if not decodable_streams:
        raise InputError("FFmpeg has no decoder for the video's codec")
    selected = max(
        decodable_streams,
        key=lambda stream: (bool(stream.disposition & Disposition.default), _count_pixels(stream)),
    )
    if _count_pixels(selected) > _MAX_SIZE.width * _MAX_SIZE.height:
        raise InputError(
            f"its frames of {_count_pixels(selected):,} pixels are over the limit of "
            f"{_MAX_SIZE.width}x{_MAX_SIZE.height}"
        )
    return selected


def decode_image_sequence(directory: Path, start_index: int = 0) -> Iterator[av.VideoFrame]:
    """Yield the images of `directory` from `start_index` on, with timestamps."""
    time_base = 1 / convert_to_frame_rate(read_sequence_fps(directory))
    for index, path in islice(enumerate(list_frame_files(directory)), start_index, None):
        try:
            with av.open(path, format=_IMAGE_FORMAT) as container:
                frame = next(container.decode(select_video_stream(container)))
        except (av.FFmpegError, StopIteration) as error:
            raise InputError(f"its frame {path.name} cannot be decoded") from error
        frame.pts, frame.time_base = index, time_base
        yield frame


def _count_pixels(stream: av.VideoStream) -> int:
    return stream.codec_context.width * stream.codec_context.height


def _diagnose_open_error(path: Path) -> str:
    with path.open("rb") as file:
        signature = file.read(_SIGNATURE_BYTES)
    if signature.lstrip().startswith(b"<"):
        return "the file is a web page, not a video"
    if signature[4:8] == b"ftyp":  # the type of an MP4 file's first box
        return "the file is truncated: its index is missing"
    return "the file is not a video in a known format"
