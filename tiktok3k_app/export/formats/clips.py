"""An mp4 file with audio for each clip, cut from its source video.

The active area is the frame without its letterbox borders. A bucket is one of the output sizes in
`--buckets`.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from tiktok3k.shards.windows import compute_dancer_crop
from tiktok3k.video.audio import AudioClip
from tiktok3k.video.clip import VideoClip
from tiktok3k.video.geometry import Crop
from tiktok3k.video.writer import VideoWriter
from tiktok3k_app.export.base import Exporter
from tiktok3k_app.export.clip import ExportedClip
from tiktok3k_app.export.encoding import HIGH_QUALITY_ENCODING


def write_video(clip: ExportedClip, path: Path) -> None:
    """Encode the clip's active area from its source, at the source's resolution unless it has a bucket."""
    row, first_index, last_index = clip.row, clip.frame_indices[0], clip.frame_indices[-1]
    video = VideoClip.from_clip_row(row, clip.source_path, clip.input_size.height)
    crop = _compute_bucket_crop(clip, video) if clip.options.buckets else Crop(0, 0, *clip.input_size)
    start_s = video.start_s + first_index / video.fps
    end_s = min(video.end_s, start_s + len(clip.frame_indices) / clip.fps)
    # Decoding starts one frame early, because the source frame nearest `start_s` may precede it.
    decoded_indices = range(max(first_index - 1, 0), last_index + 1)
    video = replace(
        video,
        start_s=video.start_s + decoded_indices.start / video.fps,
        source_crop=crop._replace(x=row["crop_x"] + crop.x, y=row["crop_y"] + crop.y),
        size=clip.size,
    )
    repeat_counts, audio = Counter(clip.frame_indices), AudioClip.from_file(clip.source_path, start_s, end_s)
    with VideoWriter(path, clip.fps, HIGH_QUALITY_ENCODING, audio) as writer:
        for index, frame in zip(decoded_indices, video.iter_frames(), strict=False):
            for _ in range(repeat_counts[index]):
                writer.write_frame(frame)


def _compute_bucket_crop(clip: ExportedClip, video: VideoClip) -> Crop:
    """Return the crop of the active area that is centered on the dancer's boxes in the exported frames."""
    offset = video.source_crop.x - clip.row["crop_x"], video.source_crop.y - clip.row["crop_y"]
    corners = video.interpolate_boxes()[clip.frame_indices].reshape(-1, 2) + offset
    return compute_dancer_crop(np.column_stack([corners, np.ones(len(corners))]), clip.input_size, clip.size)


CLIPS = Exporter(
    name="clips",
    suffix=".mp4",
    write_clip=write_video,
    requires_annotations=False,
    cache_key_columns=("frames", "width", "height", "crop_x", "crop_y"),
    supports_resampling=True,  # accepts `--fps`, `--frames` and `--buckets`
)
