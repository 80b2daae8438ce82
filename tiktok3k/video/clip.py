"""The input of an annotation model: frames at the output size, and the dancer's bounding box in each.

The source is the video that a clip is cut from, and the subject is its dancer. The active area is the frame
without its letterbox borders.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tiktok3k.errors import InputError
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.geometry import Crop, Size, compute_centered_crop
from tiktok3k.video.reader import VideoReader
from tiktok3k.video.timing import resample_frames

_MIN_ASPECT_RATIO = 9 / 16
"""The minimum width / height of the crop of a landscape video."""
_CROP_MARGIN_RATIO = 0.1
"""The width that the crop adds to the subject's extent, as a fraction of the frame height."""
_TRACK_COLUMN_COUNT = 5
_TIME, _BOX, _TOP_LEFT, _BOTTOM_RIGHT = 0, slice(1, 5), slice(1, 3), slice(3, 5)


@dataclass(frozen=True)
class VideoClip:
    """A time span and a crop of the source video at `path`, resampled to `fps`."""

    path: Path
    start_s: float
    end_s: float
    fps: float
    frame_count: int
    source_crop: Crop
    """In pixels of the source, after its rotation metadata is applied."""
    size: Size
    """The output size, to which `source_crop` is scaled."""
    track: np.ndarray
    """[box_count, 5]: time_s, and the subject's left, top, right and bottom in pixels of `size`."""

    @classmethod
    def from_clip_row(cls, row: Mapping[str, Any], path: Path, max_height: int) -> "VideoClip":
        """Build the clip of a row of `clips.parquet`. A landscape video is cropped around the subject."""
        active_size = Size(row["width"] // 2 * 2, row["height"] // 2 * 2)
        track = np.array(row["track"] or [0, 0, 0, *active_size], float).reshape(-1, _TRACK_COLUMN_COUNT)
        (left, top), (right, bottom) = track[:, _TOP_LEFT].min(0), track[:, _BOTTOM_RIGHT].max(0)
        width, height = active_size
        if width > height:
            required_width = max(right - left + _CROP_MARGIN_RATIO * height, _MIN_ASPECT_RATIO * height)
            width = min(2 * round(required_width / 2), width)
        center = (left + right) / 2, (top + bottom) / 2
        crop = compute_centered_crop(center, Size(width, height), active_size)
        size = crop.size.scale_by(min(1, max_height // 2 * 2 / crop.height))
        scale = np.divide(size, crop.size)
        track[:, _BOX] = (track[:, _BOX] - np.tile((crop.x, crop.y), 2)) * np.tile(scale, 2)
        source_crop = Crop(row["crop_x"] + crop.x, row["crop_y"] + crop.y, *crop.size)
        return cls(path, row["start_s"], row["end_s"], row["fps"], row["frames"], source_crop, size, track)

    def truncate_frames(self, frame_count: int) -> "VideoClip":
        """Return the clip's first `frame_count` frames."""
        if frame_count >= self.frame_count:
            return self
        return replace(self, frame_count=frame_count, end_s=self.start_s + frame_count / self.fps)

    def interpolate_boxes(self) -> np.ndarray:
        """Return the subject's left, top, right and bottom in each frame, as [frame_count, 4]."""
        times = self.start_s + np.arange(self.frame_count) / self.fps
        return np.stack([np.interp(times, self.track[:, _TIME], edge) for edge in self.track[:, _BOX].T], -1)

    def iter_frames(self) -> Iterator[YuvImage]:
        """Yield the cropped and scaled frames. Raise `InputError` if the time span has none."""
        with VideoReader(self.path) as reader:
            frame = None
            for frame in resample_frames(
                reader.iter_frames(self.start_s), self.start_s, self.end_s, self.fps
            ):
                yield frame.to_yuv(self.size, self.source_crop)
            if frame is None:
                raise InputError(
                    f"the video has no frame from start_s={self.start_s:.2f} to end_s={self.end_s:.2f}"
                )
