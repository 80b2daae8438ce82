"""Selects the clips that the annotation benchmarks use: one from each source, which is an input video."""

from collections.abc import Iterator

from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow
from tiktok3k.video.clip import VideoClip

MAX_HEIGHT = 1024


def iter_first_clips(
    dataset: DatasetDirectory, frame_count: int, input_substring: str = ""
) -> Iterator[tuple[SourceRow, VideoClip]]:
    """Yield each source whose URL or path contains `input_substring`, with the start of its first clip."""
    rows = catalog.read_sources(dataset).to_pylist()
    sources = {row["source_id"]: row for row in rows if input_substring in row["input"]}
    for row in catalog.read_clips(dataset).to_pylist():
        if row["kept"] and (source := sources.pop(row["source_id"], None)):
            clip = VideoClip.from_clip_row(row, catalog.resolve_source_path(dataset, source), MAX_HEIGHT)
            yield source, clip.truncate_frames(frame_count)
