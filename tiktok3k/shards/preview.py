"""Visualizes a sample (one annotated clip): its frames, and maps of keypoints, parts, depth and normals."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from tiktok3k.body.visualization import PART_COLORS
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.shards.schema import DEPTH, RGB, SEG, SKELETON
from tiktok3k.shards.transforms import CropResizeTransform
from tiktok3k.storage.atomic import write_atomically
from tiktok3k.video.writer import VideoWriter

PREVIEW_HEIGHT = 480
_DIMMING_DIVISOR = 4
_PART_COLOR_MAP = np.resize(PART_COLORS, (256, 1, 3))
_DEPTH_COLOR_MAP = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_INFERNO)[
    ..., ::-1
].copy()


def write_preview(sample: SampleReader, path: Path, overlay_skeleton: bool = True) -> None:
    """Write a video of the frame and its maps side by side. `overlay_skeleton` draws on the dimmed frame."""
    with write_atomically(path) as temporary_path, VideoWriter(temporary_path, sample.row["fps"]) as writer:
        for images in iter_colorized_frames(sample, PREVIEW_HEIGHT):
            images[DEPTH] = cv2.applyColorMap(images[DEPTH], _DEPTH_COLOR_MAP)
            if overlay_skeleton:
                images[SKELETON] = np.maximum(images[SKELETON], images[RGB] // _DIMMING_DIVISOR)
            writer.write_frame(np.hstack(list(images.values())))


def iter_colorized_frames(sample: SampleReader, height: int) -> Iterator[dict[str, np.ndarray]]:
    """Yield uint8 images by name: grayscale for depth, RGB for the others, and black for a missing map."""
    for images in CropResizeTransform.from_full_frame(sample, height).iter_frames(sample):
        images[SEG] = cv2.applyColorMap(images[SEG], _PART_COLOR_MAP)
        images[DEPTH] = cv2.convertScaleAbs(images[DEPTH], alpha=255)
        yield images
