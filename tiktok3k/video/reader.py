"""Decodes input videos. Every command uses this reader, so all agree on frames and timestamps."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from statistics import median
from typing import Self

import av

from tiktok3k.errors import InputError, require
from tiktok3k.video.container import (
    CONTAINER_FORMATS,
    decode_image_sequence,
    open_container,
    select_video_stream,
)
from tiktok3k.video.filter_graph import build_filter_graph
from tiktok3k.video.formats import read_sequence_fps
from tiktok3k.video.frame import (
    Frame,
    FrameConverter,
    Orientation,
    clear_unused_color_tags,
)
from tiktok3k.video.packets import allows_discontinuities, iter_packets, skip_to_keyframe
from tiktok3k.video.timing import EPSILON_S

_CONTAINERS_WITH_STREAM_DURATION = ("mov", "avi", "mxf")
"""For other containers FFmpeg estimates it, from the whole file or from the first and last timestamp."""
_CONTAINERS_WITHOUT_PTS = ("avi", "asf")
_PROBE_FRAME_COUNT = 12
"""The frames decoded on opening, to find the orientation and the frame rate."""
_MIN_SEEK_S = 2
"""An earlier start is reached by decoding from the first frame."""
_SEEK_MARGIN_S = 0.5
_DEFAULT_FPS = 25.0
_MAX_HEADER_FPS = 240
_FPS_TOLERANCE = 0.1
"""The relative difference up to which a frame interval confirms a header's frame rate."""
_CORRUPT_MARKER = object()
"""The `opaque` value of a frame that may be corrupt."""


class VideoReader:
    """Decodes a video file or an image sequence. An invalid input raises `InputError`."""

    _decoded_frames: Iterator[av.VideoFrame]

    def __init__(self, path: Path) -> None:
        self.path = path
        self.corrupt_spans_s: list[tuple[float, float]] = []
        """Spans [start, end) that the decoder could not restore, among the frames read so far."""
        self._open_stream()
        try:
            probe_frames = list(islice(self._decoded_frames, _PROBE_FRAME_COUNT))
            if not probe_frames:
                raise InputError("no frame could be decoded: the file is corrupt or its codec is unknown")
        except BaseException:
            self.close()
            raise
        self._decoded_frames = chain(probe_frames, self._decoded_frames)
        self.origin_s = probe_frames[0].time or 0.0
        """The first displayed frame's timestamp in the container."""
        self._orientation = Orientation.from_frame(probe_frames[0])
        self.fps = read_sequence_fps(path) if path.is_dir() else self._estimate_fps(probe_frames)
        stream = self._stream
        has_duration = stream.duration and self._format_name in _CONTAINERS_WITH_STREAM_DURATION
        self.header_duration_s = float(stream.duration * stream.time_base) if has_duration else None
        """The duration that the header states for the video stream, if it states one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the container."""
        self._container.close()

    def is_declared_longer_than(self, limit_s: float) -> bool:
        """Return whether the file's header or packets give a duration over `limit_s`, without decoding."""
        if self.header_duration_s or (self._container.duration or 0) / av.time_base <= limit_s:
            return (self.header_duration_s or 0) > limit_s
        # The container's duration may include audio or a timestamp reset.
        with av.open(self.path, container_options={"format_whitelist": CONTAINER_FORMATS}) as container:
            return any(
                packet.pts is not None and packet.pts * packet.time_base > self.origin_s + limit_s
                for packet in iter_packets(select_video_stream(container))
            )

    def iter_frames(self, start_s: float = 0.0) -> Iterator[Frame]:
        """Yield deinterlaced frames from `start_s` on, with increasing timestamps. Call it only once."""
        decoded_frames = self._seek_to(start_s) if start_s > _MIN_SEEK_S else self._decoded_frames
        pixel_aspect = self._stream.sample_aspect_ratio or Fraction(1)
        converter, previous_time_s = None, None
        for frame in _deinterlace_frames(decoded_frames):
            time_s = None if frame.pts is None else frame.time - self.origin_s
            # Extrapolate a missing or non-increasing timestamp.
            if time_s is None or (previous_time_s is not None and time_s <= previous_time_s):
                time_s = 0.0 if previous_time_s is None else previous_time_s + 1 / self.fps
            previous_time_s = time_s
            if frame.opaque is _CORRUPT_MARKER:
                self.corrupt_spans_s.append((time_s, time_s + 1 / self.fps))
            clear_unused_color_tags(frame)
            if converter is None or not converter.matches_format(frame):
                converter = FrameConverter(frame, self._orientation, pixel_aspect)
            if time_s >= start_s - EPSILON_S:
                yield Frame(time_s, frame, converter)

    def _open_stream(self) -> None:
        self._container = open_container(self.path)
        try:
            self._stream = select_video_stream(self._container)
        except InputError:
            self.close()
            raise
        self._format_name = self._container.format.name.partition(",")[0]
        self._stream.codec_context.thread_count = 1  # files run in parallel; frame threads can hang
        self._decoded_frames = (
            decode_image_sequence(self.path)
            if self.path.is_dir()
            else self._decode_packets(iter_packets(self._stream))
        )

    def _decode_packets(self, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
        """Decode past errors, and mark every frame from an error to the next valid keyframe."""
        is_corrupt = False
        for packet in chain(packets, [None]):
            is_corrupt |= packet is not None and packet.is_corrupt
            try:
                frames = self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                is_corrupt = True
                continue
            for frame in frames:
                is_corrupt = frame.is_corrupt or (is_corrupt and not frame.key_frame)
                frame.time_base = self._stream.time_base
                if self._format_name in _CONTAINERS_WITHOUT_PTS:  # FFmpeg's guess ignores B-frames
                    frame.pts = frame.dts
                if is_corrupt:
                    frame.opaque = _CORRUPT_MARKER
                yield frame

    def _seek_to(self, start_s: float) -> Iterator[av.VideoFrame]:
        """Seek to before `start_s`, or reopen the file if the container's seek fails or overshoots."""
        if self.path.is_dir():
            return decode_image_sequence(self.path, int(start_s * self.fps))
        target_s = self.origin_s + start_s
        try:
            frames = self._decode_packets(self._seek_packets(target_s - _SEEK_MARGIN_S))
            first_frame = next(frames, None)
            if (
                first_frame is not None
                and first_frame.key_frame
                and first_frame.pts is not None
                and first_frame.time <= target_s
            ):
                return chain([first_frame], frames)
        except av.FFmpegError:
            pass
        self.close()
        self._open_stream()
        return self._decoded_frames

    def _seek_packets(self, time_s: float) -> Iterator[av.Packet]:
        if allows_discontinuities(self._container):  # one timestamp can occur in several segments
            self.close()
            self._open_stream()
            return skip_to_keyframe(iter_packets(self._stream), time_s)
        self._container.seek(int(time_s / self._stream.time_base), stream=self._stream)
        return iter_packets(self._stream)

    def _estimate_fps(self, probe_frames: list[av.VideoFrame]) -> float:
        """Return the header's rate that `probe_frames` confirm; some headers give a clock or field rate."""
        times = [frame.time for frame in probe_frames if frame.pts is not None]
        intervals_s = [later - earlier for earlier, later in pairwise(times) if later > earlier]
        rates = [float(rate) for rate in (self._stream.guessed_rate, self._stream.average_rate) if rate]
        if not intervals_s:
            return rates[0] if rates else _DEFAULT_FPS
        measured_fps = 1 / median(intervals_s)
        for rate in rates:
            for interval_s in (min(intervals_s), 1 / measured_fps):
                if abs(rate * interval_s - 1) < _FPS_TOLERANCE:
                    return rate
        return rates[-1] if rates and rates[-1] <= _MAX_HEADER_FPS else measured_fps


@contextmanager
def open_video(path: Path) -> Iterator[VideoReader]:
    """Open a video or image sequence from the command line, adding `path` to each `InputError`."""
    require(path.is_file() or path.is_dir(), f"{path} is neither a file nor a directory of frames")
    try:
        with VideoReader(path) as reader:
            yield reader
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _deinterlace_frames(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    groups = groupby(frames, lambda frame: (frame.interlaced_frame, frame.width, frame.height))
    for (is_interlaced, *_), group in groups:
        if not is_interlaced:
            yield from group
            continue
        first_frame = next(group)
        graph = build_filter_graph(first_frame, [("bwdif", "mode=send_frame")])
        for frame in chain([first_frame], group, [None]):
            graph.vpush(frame)
            with suppress(av.BlockingIOError, av.EOFError):
                while True:
                    yield graph.vpull()
