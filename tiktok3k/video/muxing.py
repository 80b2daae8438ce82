"""Combines (muxes) separately downloaded video and audio streams into one file, without re-encoding."""

import heapq
from contextlib import suppress
from pathlib import Path

import av

from tiktok3k.video.container import CONTAINER_FORMATS
from tiktok3k.video.packets import iter_packets


def mux_video_and_audio(video_path: Path, audio_path: Path) -> Path:
    """Write both streams to a new file beside `video_path`, and return its path.

    Returns `video_path` itself if either stream cannot be copied.
    """
    output_path = video_path.with_name("muxed.mkv" if video_path.suffix == ".webm" else "muxed.mp4")
    options = {"format_whitelist": CONTAINER_FORMATS}
    with suppress(av.InvalidDataError, av.EOFError, ValueError, IndexError):
        with (
            av.open(video_path, container_options=options) as video,
            av.open(audio_path, container_options=options) as audio,
            av.open(output_path, "w") as output,
        ):
            inputs = video.streams.video[0], audio.streams.audio[0]
            outputs = {stream.type: output.add_stream_from_template(stream, opaque=True) for stream in inputs}
            demuxers = map(iter_packets, inputs)
            for packet in heapq.merge(*demuxers, key=lambda packet: (packet.dts or 0) * packet.time_base):
                packet.stream = outputs[packet.stream.type]
                output.mux(packet)
        return output_path
    return video_path
