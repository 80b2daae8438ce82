"""Generates reposts and hard negatives for `benchmarks.reposts`, and caches their measurements.

A repost is an edited copy of a video. A hard negative looks similar but is a different video. Measurements
are the per-frame analysis that `tiktok3k ingest` stores, including what its duplicate search reads.
"""

import subprocess
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from curation.measure.measurements import MeasureTask, list_measured_sources
from curation.measure.models import ModelPaths
from curation.measure.worker import MeasureWorker
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene
from tiktok3k.video.formats import VIDEO_SUFFIXES
from tiktok3k.video.reader import VideoReader
from tiktok3k.video.writer import VideoWriter

EXCERPT_S = 8.0
MIN_EXCERPT_S = 4.0
MAX_EXCERPT_COUNT = 4
SHORT_SIDE = 368
SPEED_RANGE = (0.75, 1.5)
MAX_ZOOM = 1.3
MAX_CROP_FRACTION = 0.2
MAX_TRIM_S = 1.0
APPEARANCE_COUNT = 6
"""The number of shirt colors of the synthetic dancer."""
SYNTHETIC_FPS = 24


@dataclass(frozen=True, kw_only=True)
class Transform:
    """The edits of one repost. The default only re-encodes."""

    speed: float = 1.0
    zoom: float = 1.0
    crop_fractions: tuple[float, float] = (0.0, 0.0)
    """The fractions of the width and the height that are removed in addition to `zoom`."""
    crop_position: tuple[float, float] = (0.5, 0.5)
    """0 keeps the left or top edge, and 1 the right or bottom edge."""
    is_mirrored: bool = False
    has_color_filter: bool = False
    watermark_position: tuple[float, float] | None = None
    letterbox: str | None = None
    short_side: int = SHORT_SIDE
    fps: int = 30
    crf: int = 20

    def format_filter_graph(self) -> str:
        """Return the FFmpeg `-vf` argument that applies these edits."""
        width, height = ((1 - fraction) / self.zoom for fraction in self.crop_fractions)
        x, y = self.crop_position
        filters = [
            f"setpts=(PTS-STARTPTS)/{self.speed},fps={self.fps}",
            f"crop=iw*{width}:ih*{height}:(iw-ow)*{x}:(ih-oh)*{y}",
            f"scale={self.short_side}:{self.short_side}:force_original_aspect_ratio=increase"
            ":force_divisible_by=2,setsar=1,format=yuv420p",
        ]
        if self.is_mirrored:
            filters.append("hflip")
        if self.has_color_filter:
            filters.append("eq=brightness=0.05:contrast=1.15:saturation=1.3:gamma=1.1")
        if self.watermark_position:
            x, y = self.watermark_position
            filters.append(
                f"drawtext=text=@reposted:fontsize={self.short_side // 12}:fontcolor=white:box=1"
                f":boxcolor=black@0.4:boxborderw=6:x=(w-tw)*{x}:y=(h-th)*{y}"
            )
        if self.letterbox == "black":
            filters.append("pad=iw:2*trunc(ih*0.65):0:(oh-ih)/2")
        elif self.letterbox == "blurred":
            filters.append(
                "split[front][back];[back]scale=2*trunc(iw*0.7):ih,gblur=sigma=25,setsar=1[blurred];"
                "[blurred][front]overlay=(W-w)/2:0"
            )
        return ",".join(filters)


@dataclass(frozen=True, kw_only=True)
class Video:
    """A transformed time range of a file."""

    path: Path
    start_s: float
    duration_s: float
    """In `path`, before the change of speed."""
    transform: Transform = Transform()
    original: "Video | None" = None
    """Set for a repost that counts toward recall."""
    performance: tuple[int, int] | None = None
    """The seeds of the motion and of the appearance of a synthetic video."""

    @property
    def source_id(self) -> str:
        """A hash of the file name, the time range and the transform."""
        return compute_short_hash(self.path.name, self.start_s, self.duration_s, asdict(self.transform))

    def map_to_file_time(self, time_s: float) -> float:
        """Convert a time in the transformed video to a time in `path`."""
        return self.start_s + time_s * self.transform.speed


def sample_transform(random: np.random.Generator) -> Transform:
    """Combine edits at random. Each result has at least one of speed, zoom and crop."""
    has_speed = has_zoom = has_crop = False
    while not (has_speed or has_zoom or has_crop):
        has_speed, has_zoom, has_crop = random.random(3) < (0.7, 0.7, 0.5)
    crop_fraction = random.uniform(0.05, MAX_CROP_FRACTION) if has_crop else 0.0
    return Transform(
        speed=float(np.exp(random.uniform(*np.log(SPEED_RANGE)))) if has_speed else 1.0,
        zoom=random.uniform(1.05, MAX_ZOOM) if has_zoom else 1.0,
        crop_fractions=(crop_fraction, 0.0) if random.random() < 0.4 else (0.0, crop_fraction),
        crop_position=(random.random(), random.random()),
        is_mirrored=random.random() < 0.5,
        has_color_filter=random.random() < 0.3,
        watermark_position=(random.random(), random.random()) if random.random() < 0.5 else None,
        letterbox=[None, None, None, None, "black", "blurred"][random.integers(6)],
        short_side=int(random.choice([256, 320, SHORT_SIDE])),
        fps=int(random.choice([24, 30])),
        crf=int(random.integers(22, 33)),
    )


def sample_repost(original: Video, random: np.random.Generator) -> Video:
    """Return `original` with a random transform and randomly trimmed ends."""
    max_trim_s = min(MAX_TRIM_S, (original.duration_s - MIN_EXCERPT_S) / 2)
    head_s, tail_s = random.uniform(0, max_trim_s, 2).tolist()
    return Video(
        path=original.path,
        start_s=original.start_s + head_s,
        duration_s=original.duration_s - head_s - tail_s,
        transform=sample_transform(random),
        original=original,
    )


def iter_footage_videos(footage_directory: Path, repost_count: int, seed: int) -> Iterator[Video]:
    """Yield disjoint excerpts of each video, and `repost_count` reposts of each `dance_*` video."""
    for path in sorted(footage_directory.iterdir()):
        if path.suffix not in VIDEO_SUFFIXES or path.name.startswith("fmt_"):  # file format test cases
            continue
        with VideoReader(path) as reader:
            duration_s = reader.header_duration_s or 0.0
        excerpts = [
            Video(path=path, start_s=start_s, duration_s=min(EXCERPT_S, duration_s - start_s))
            for start_s in np.arange(0, duration_s - MIN_EXCERPT_S, EXCERPT_S)[:MAX_EXCERPT_COUNT].tolist()
        ]
        yield from excerpts
        if excerpts and path.name.startswith("dance_"):
            random = np.random.default_rng([seed, zlib.crc32(path.name.encode())])
            for index in range(repost_count):
                yield sample_repost(excerpts[index % len(excerpts)], random)


def iter_choreography_videos(output_directory: Path, choreography_count: int, seed: int) -> Iterator[Video]:
    """Yield synthetic dancers with identical joint positions, on a shared background and on individual ones.

    Every second dancer is also transformed like a repost. Only the two videos of one dancer share a
    `performance`: they differ in nothing but the background.
    """
    for motion_seed in range(100 * seed, 100 * seed + choreography_count):
        random = np.random.default_rng(motion_seed)
        for appearance in range(APPEARANCE_COUNT):
            for background_seed in (motion_seed, 10_000 + APPEARANCE_COUNT * motion_seed + appearance):
                path = (
                    output_directory
                    / f"choreography{motion_seed}_dancer{appearance}_room{background_seed}.mp4"
                )
                if not path.exists():
                    scene = SyntheticScene(
                        background_seed, [SyntheticDancer(motion_seed, appearance_seed=appearance)]
                    )
                    with VideoWriter(path, SYNTHETIC_FPS) as writer:
                        for frame in scene.iter_frames(EXCERPT_S, SYNTHETIC_FPS):
                            writer.write_frame(frame)
                video = Video(path=path, start_s=0.0, duration_s=EXCERPT_S)
                video = sample_repost(video, random) if appearance % 2 else video
                yield replace(video, original=None, performance=(motion_seed, appearance))


def measure_videos(dataset: DatasetDirectory, videos: list[Video], output_directory: Path) -> None:
    """Encode and measure each of `videos` that `dataset` has no measurements of."""
    measured_ids = list_measured_sources(dataset)
    if not (missing_videos := [video for video in videos if video.source_id not in measured_ids]):
        return
    worker = MeasureWorker(dataset, ModelPaths.fetch_files())
    for video in missing_videos:
        output_path = output_directory / f"{video.source_id}.mp4"
        arguments = [
            *("-v", "error", "-y", "-nostdin", "-ss", video.start_s, "-t", video.duration_s),
            *("-i", video.path, "-an", "-vf", video.transform.format_filter_graph()),
            *("-preset", "veryfast", "-threads", 1, "-crf", video.transform.crf, output_path),
        ]
        subprocess.run(["ffmpeg", *map(str, arguments)], check=True)
        worker(MeasureTask(video.source_id, output_path), lambda: None)
