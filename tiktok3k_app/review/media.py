"""Thumbnails and videos for the browser, encoded on demand and cached in the previews directory.

A clip's source is the video that it was cut from, and is withdrawn if it was removed, lacks consent or shows
a minor. A sample is a clip's stored frames and annotations, and an annotation set is one model's samples.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path

import cv2

from tiktok3k.dataset.catalog import resolve_source_path
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow, SourceRow
from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.shards.exclusions import is_source_withdrawn
from tiktok3k.shards.preview import PREVIEW_HEIGHT, write_preview
from tiktok3k.shards.sample_reader import SampleStore
from tiktok3k.shards.status import list_recorded_sample_keys
from tiktok3k.storage.atomic import write_atomically
from tiktok3k.video.clip import VideoClip
from tiktok3k.video.writer import EncoderConfig, VideoWriter

_MAX_LOOP_DURATION_S = 60
_MAX_LOOP_FPS = 20
_THUMBNAIL_JPEG_QUALITY = 80
_LANDSCAPE_PREVIEW_HEIGHT = PREVIEW_HEIGHT * 3 // 4
_PREVIEW_ENCODING = EncoderConfig("yuv420p", crf=28, preset="superfast")


def render_thumbnail(dataset: DatasetDirectory, row: ClipRow, source: SourceRow) -> Path:
    """Render the clip's first frame as a JPEG file."""

    def write_image(path: Path) -> None:
        rgb = next(_build_clip(dataset, row, source).iter_frames()).rgb
        _, jpeg = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, _THUMBNAIL_JPEG_QUALITY])
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(jpeg.tobytes())

    return _ensure_cached_preview(dataset, row, f"{row['clip_id']}-{row['source_id']}.jpg", write_image)


def render_loop_video(dataset: DatasetDirectory, row: ClipRow, source: SourceRow) -> Path:
    """Render the looping video for the review page's clip grid. It may omit frames to save time."""

    def write_video(path: Path) -> None:
        clip = _build_clip(dataset, row, source)
        clip = replace(clip, fps=clip.fps / 2) if clip.fps > _MAX_LOOP_FPS else clip
        _encode_clip(clip, path, max_frame_count=round(_MAX_LOOP_DURATION_S * clip.fps))

    return _ensure_cached_preview(dataset, row, f"{row['clip_id']}-{row['source_id']}.mp4", write_video)


def render_full_video(dataset: DatasetDirectory, row: ClipRow, source: SourceRow) -> Path:
    """Render every frame of the clip: frame k of the video is frame k of the clip."""
    return _ensure_cached_preview(
        dataset,
        row,
        f"{row['clip_id']}-{row['source_id']}.full.mp4",
        lambda path: _encode_clip(_build_clip(dataset, row, source), path, row["frames"]),
    )


def render_annotation_video(dataset: DatasetDirectory, row: ClipRow, source: SourceRow) -> Path:
    """Render every frame of the clip's sample, beside its skeleton, body parts, depth and normals."""
    if not (sample := find_sample(dataset, row)):
        raise Tiktok3kError(f"Clip {row['clip_id']} is not annotated.")
    annotation_set, sample_key = sample
    return _ensure_cached_preview(
        dataset,
        row,
        f"{sample_key}.panels.mp4",
        lambda path: write_preview(
            SampleStore(annotation_set).open_sample(sample_key), path, overlay_skeleton=False
        ),
    )


def find_sample(dataset: DatasetDirectory, row: ClipRow) -> tuple[DatasetDirectory, str] | None:
    """Return the first annotation set that has a sample of the clip, and that sample's key, or None."""
    for annotation_set in dataset.list_annotation_sets():
        if keys := [
            key for key in list_recorded_sample_keys(annotation_set) if key.startswith(row["clip_id"])
        ]:
            return annotation_set, min(keys)
    return None


def _build_clip(dataset: DatasetDirectory, row: ClipRow, source: SourceRow) -> VideoClip:
    """Return the clip without a crop around the dancer, which could hide a second person."""
    require(row["width"], f"Clip {row['clip_id']} has no image size.")
    max_height = PREVIEW_HEIGHT if row["height"] > row["width"] else _LANDSCAPE_PREVIEW_HEIGHT
    row = {**row, "track": []}  # the dancer's boxes, which determine the crop
    return VideoClip.from_clip_row(row, resolve_source_path(dataset, source), max_height)


def _encode_clip(clip: VideoClip, path: Path, max_frame_count: int) -> None:
    with (
        write_atomically(path) as temporary_path,
        VideoWriter(temporary_path, clip.fps, _PREVIEW_ENCODING) as video,
    ):
        for frame in islice(clip.iter_frames(), max_frame_count):
            video.write_frame(frame)


def _ensure_cached_preview(
    dataset: DatasetDirectory, row: ClipRow, file_name: str, write_file: Callable[[Path], None]
) -> Path:
    """Return the path of a preview, writing it if it is missing. Raise if its source is withdrawn."""
    path = dataset.previews_directory / file_name
    if not (path.exists() or is_source_withdrawn(dataset, row["source_id"])):
        write_file(path)
    if is_withdrawn := is_source_withdrawn(dataset, row["source_id"]):  # also during `write_file`
        path.unlink(missing_ok=True)
    require(not is_withdrawn, "This video is withdrawn, so it has no preview.")
    return path
