"""Writes generated video, marked as such in its metadata and in the picture."""

from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from tiktok3k import __version__
from tiktok3k.storage.atomic import write_atomically
from tiktok3k.video.audio import AudioClip
from tiktok3k.video.writer import EncoderConfig, VideoWriter

LABEL = "AI-generated"
TAGS = {"comment": f"{LABEL} with tiktok3k {__version__}; digital source type: trainedAlgorithmicMedia"}


def write_generated_video(
    path: Path, frames: Iterable[np.ndarray], fps: float, sound: AudioClip | None = None
) -> None:
    with (
        write_atomically(path) as temporary,
        VideoWriter(temporary, fps, EncoderConfig("yuv420p", 16), sound, TAGS) as video,
    ):
        for frame in frames:
            video.write(draw_watermark(frame))


def draw_watermark(frame: np.ndarray) -> np.ndarray:
    frame, font = frame.copy(), cv2.FONT_HERSHEY_SIMPLEX
    scale = max(min(frame.shape[:2]) / 1100, 0.28)
    (width, height), _ = cv2.getTextSize(LABEL, font, scale, 1)
    margin = max(height // 3, 2)
    frame[-height - 2 * margin :, : width + 2 * margin] //= 3
    cv2.putText(frame, LABEL, (margin, len(frame) - margin - 1), font, scale, (255, 255, 255), 1, cv2.LINE_AA)
    return frame
