"""The audio of a time span of a video."""

from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import dropwhile
from pathlib import Path

import av
import numpy as np

from tiktok3k.video.packets import iter_packets
from tiktok3k.video.reader import VideoReader

SAMPLE_RATE = 48_000
_SAMPLE_FORMAT = "fltp"  # FFmpeg's name for float32 with one plane per channel
_MAX_DRIFT_SAMPLES = SAMPLE_RATE / 100
"""Timestamps are rounded, so frames within this distance of each other count as contiguous."""
_PREROLL_S = 1.0
"""Decoding starts this long before the requested span, since a packet depends on those just before it."""


@dataclass(frozen=True)
class AudioClip:
    """Stereo audio at `SAMPLE_RATE`."""

    samples: np.ndarray
    """float32 [2, sample_count]."""

    @classmethod
    def from_file(cls, path: Path, start_s: float, end_s: float) -> "AudioClip | None":
        """Read [start_s, end_s) in the time of `Frame.time_s`, or return None if there is no audio.

        Gaps and corrupt spans are filled with silence.
        """
        if path.is_dir():
            return None
        with VideoReader(path) as reader:
            first_sample = round((reader.origin_s + start_s) * SAMPLE_RATE)
        samples = np.zeros((2, round((end_s - start_s) * SAMPLE_RATE)), np.float32)
        resampler = av.AudioResampler(_SAMPLE_FORMAT, "stereo", SAMPLE_RATE)
        with av.open(path) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                return None
            position = None
            with suppress(av.FFmpegError, ValueError):
                packets = dropwhile(
                    partial(_ends_before, first_sample / SAMPLE_RATE - _PREROLL_S),
                    iter_packets(container.streams.audio[0]),
                )
                frames = (frame for packet in packets for frame in packet.decode())
                for frame in (resampled for decoded in frames for resampled in resampler.resample(decoded)):
                    timestamp_position = round((frame.time or 0) * SAMPLE_RATE) - first_sample
                    if position is None or abs(timestamp_position - position) > _MAX_DRIFT_SAMPLES:
                        position = timestamp_position
                    if position >= samples.shape[1]:
                        break
                    chunk = frame.to_ndarray()[:, max(-position, 0) : samples.shape[1] - position]
                    samples[:, max(position, 0) : max(position, 0) + chunk.shape[1]] = chunk
                    position += frame.samples
        return cls(samples)

    def fit_duration(self, duration_s: float) -> "AudioClip":
        """Truncate, or pad with silence, to exactly `round(duration_s * SAMPLE_RATE)` samples."""
        sample_count = round(duration_s * SAMPLE_RATE)
        samples = self.samples[:, :sample_count]
        return AudioClip(np.pad(samples, ((0, 0), (0, sample_count - samples.shape[1]))))

    def to_audio_frame(self, duration_s: float) -> av.AudioFrame:
        """Return the first `duration_s` seconds as one frame for an encoder."""
        samples = np.ascontiguousarray(self.samples[:, : max(round(duration_s * SAMPLE_RATE), 1)])
        frame = av.AudioFrame.from_ndarray(samples, _SAMPLE_FORMAT, "stereo")
        frame.sample_rate, frame.time_base, frame.pts = SAMPLE_RATE, Fraction(1, SAMPLE_RATE), 0
        return frame


def _ends_before(time_s: float, packet: av.Packet) -> bool:
    return packet.pts is not None and (packet.pts + (packet.duration or 0)) * packet.time_base < time_s
