"""Pairs generated videos with real ones by name. A video is a file, or a sequence of numbered images."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tiktok3k.dataset.layout import DATASET_MARKER_FILE
from tiktok3k.errors import InputError, Tiktok3kError, require
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.video.formats import (
    VIDEO_SUFFIXES,
    compute_content_sha256,
    find_frames_directory,
    get_sequence_name,
    group_frame_files,
    is_annotation_directory,
)
from tiktok3k.video.reader import open_video
from training.evaluation.clips import EvaluationClip
from training.evaluation.evaluator import ClipResult, Evaluator

_MAX_LISTED_NAME_COUNT = 5

_Video = Path | list[Path]
"""A video file, or its frames in order."""


class DirectoryScorer:
    """Compares the videos of two directories, or two single videos, whose names need not match."""

    supports_threads = True

    def __init__(
        self, generated_path: Path, real_path: Path, max_clip_count: int | None, max_frame_count: int | None
    ) -> None:
        self._generated_path, self._real_path, self._max_frame_count = (
            generated_path,
            real_path,
            max_frame_count,
        )
        self._generated, self._real = _list_videos(generated_path), _list_videos(real_path)
        if _is_single_video(generated_path, self._generated) and _is_single_video(real_path, self._real):
            self._generated = dict(zip(self._real, self._generated.values(), strict=True))
        unpaired_names = sorted(set(self._generated) ^ set(self._real))
        require(
            not unpaired_names,
            f"these videos are in only one of {generated_path} and {real_path}: "
            f"{', '.join(unpaired_names[:_MAX_LISTED_NAME_COUNT])}",
        )
        self.clips = [self._build_clip(name) for name in sorted(self._real)[:max_clip_count]]

    def score_clip(self, clip: EvaluationClip, evaluator: Evaluator) -> ClipResult:
        """Decode and score both videos of `clip`."""
        real, generated = (
            islice(iter_video_frames(videos[clip.name]), self._max_frame_count)
            for videos in (self._real, self._generated)
        )
        return evaluator.score_frames(clip.name, real, generated)

    def build_metadata(self) -> dict[str, Any]:
        """Return both paths. The dataset's version is a hash of the real videos."""
        version = compute_short_hash([[clip.name, clip.identity["real_hash"]] for clip in self.clips])
        return {
            "dataset": {"location": str(self._real_path), "version": version},
            "generated": str(self._generated_path),
        }

    def _build_clip(self, name: str) -> EvaluationClip:
        identity = {
            "real_hash": _compute_video_hash(self._real[name]),
            "generated_hash": _compute_video_hash(self._generated[name]),
            "max_frames": self._max_frame_count,
        }
        return EvaluationClip(name, identity)


def iter_video_frames(video: _Video) -> Iterator[np.ndarray]:
    """Yield the frames of a video file or of a list of images, as RGB uint8 [height, width, 3]."""
    if isinstance(video, list):
        yield from map(_read_frame, video)
        return
    with open_video(video) as reader:
        yield from (frame.to_rgb() for frame in reader.iter_frames())


def _read_frame(path: Path) -> np.ndarray:
    data = np.fromfile(path, np.uint8)
    frame = cv2.imdecode(data, cv2.IMREAD_COLOR_RGB) if len(data) else None
    require(frame is not None, f"the frame {path} cannot be decoded")
    return frame


def _compute_video_hash(video: _Video) -> str:
    return compute_short_hash(*map(compute_content_sha256, video if isinstance(video, list) else [video]))


def _list_videos(path: Path) -> dict[str, _Video]:
    """Return the video files in `path` by name, or else its frame directories, or else its own frames."""
    require(path.exists(), f"{path} does not exist")
    require(
        not (path / DATASET_MARKER_FILE).exists(),
        f"{path} is a dataset, which can only be compared with a training run: tiktok3k evaluate RUN {path}",
    )
    if path.is_file():
        return {path.stem: path}
    directory = find_frames_directory(path)
    children = sorted(directory.glob("[!.]*"))
    videos: list[tuple[str, _Video]] = [
        (child.stem, child)
        for child in children
        if child.suffix.lower() in VIDEO_SUFFIXES and child.is_file()
    ]
    videos = videos or [
        (child.name, frames)
        for child in children
        if child.is_dir() and not is_annotation_directory(child)  # such as masks or poses
        for frames in _group_frames(find_frames_directory(child)).values()
    ]
    videos = videos or [
        (name or get_sequence_name(directory), frames) for name, frames in _group_frames(directory).items()
    ]
    require(videos, f"{path} contains no videos, directories of numbered images, or numbered images")
    videos_by_name: dict[str, _Video] = {}
    for name, video in videos:
        require(name not in videos_by_name, f"{path} has two videos or frame sequences for the name {name}")
        videos_by_name[name] = video
    return videos_by_name


def _is_single_video(path: Path, videos: dict[str, _Video]) -> bool:
    """Return whether `path` is itself the only one of `videos`, and not a directory that contains it."""
    first, *others = videos.values()
    is_own_frames = isinstance(first, list) and first[0].parent == find_frames_directory(path)
    return not others and (path.is_file() or is_own_frames)


def _group_frames(directory: Path) -> dict[str, list[Path]]:
    try:
        return group_frame_files(directory)
    except InputError as error:
        raise Tiktok3kError(f"{directory}: {error}") from error
