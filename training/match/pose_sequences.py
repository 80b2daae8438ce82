"""Extracts keypoint sequences from a video, from either side of its cut, or from a dataset clip.

A static overlay is text or a watermark that stays in place throughout a video. A cut is a change of shot. A
dataset's catalog is its table of clips, and a clip's source is the video that it comes from. `SubjectLocator`
detects and tracks the main person.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from annotate.annotators.lite import LiteAnnotator
from annotate.temporal.keypoint_smoothing import smooth_keypoints
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DATASET_MARKER_FILE, DatasetDirectory
from tiktok3k.dataset.tables import read_row
from tiktok3k.errors import require
from tiktok3k.models.download import fetch_pose_model
from tiktok3k.prefetch import prefetch_items
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.video.clip import VideoClip
from tiktok3k.video.reader import VideoReader, open_video
from tiktok3k.vision.shots.detector import ShotDetector, compute_thumbnail_size
from tiktok3k.vision.subject_locator import SubjectLocator
from tiktok3k.vision.text_overlay import find_static_overlays

_MAX_HEIGHT = 720
_PREFETCH_FRAME_COUNT = 4
_OVERLAY_MAX_FRAME_COUNT = 32
_OVERLAY_MAX_SIDE = 640
_BLANK_FRAME_MAX_STD = 2


@dataclass(frozen=True)
class PoseSequence:
    """A clip and its smoothed keypoints, [frames, 308 keypoints, 3] of x, y and confidence."""

    clip: VideoClip
    keypoints: np.ndarray

    @classmethod
    def from_clip(cls, clip: VideoClip) -> "PoseSequence":
        """Estimate the keypoints of `clip` on the CPU."""
        annotator = LiteAnnotator(fetch_pose_model(), maps=())  # a pose model; no maps, only keypoints
        results = annotator(
            prefetch_items(clip.iter_frames(), _PREFETCH_FRAME_COUNT), clip.interpolate_boxes()
        )
        keypoints = np.array([annotations.skeleton for _, annotations in results])
        return cls(clip, smooth_keypoints(keypoints, clip.fps))

    def resample_indices(self, fps: float) -> np.ndarray:
        """Return the frame indices that resample the clip to `fps`."""
        return np.arange(0, self.clip.frame_count - 0.5, self.clip.fps / fps).round().astype(int)


def extract_pose_sequences(
    first: Path, second: Path | None
) -> tuple[list[PoseSequence], dict[str, list[list[float]]]]:
    """Return two sequences, and the static overlays of each video. Without `second`, `first` is split."""
    clips = map(resolve_clip, (first, second)) if second else split_at_middle_cut(first)
    sequences, overlays = [], {}
    # `clips` is lazy, so pose estimation on the first clip overlaps with locating the second.
    with ThreadPoolExecutor() as executor:
        for clip in clips:
            sequences.append(executor.submit(PoseSequence.from_clip, clip))
            if clip.path not in overlays:
                overlays[clip.path] = executor.submit(detect_overlays, clip.path)
    return (
        [future.result() for future in sequences],
        {str(path): future.result() for path, future in overlays.items()},
    )


def resolve_clip(path: Path) -> VideoClip:
    """Return the clip that `path` names: a video, a directory of frames, or DIR/CLIP_ID in a dataset."""
    if path.exists() or not (path.parent / DATASET_MARKER_FILE).exists():
        require(path.exists(), f"there is no video {path}")
        return _load_subject_locator().locate_in_video(path, _MAX_HEIGHT)
    dataset, clip_id = DatasetDirectory.from_path(path.parent), path.name
    clips = catalog.read_clips(dataset)
    clip_ids = clips["clip_id"].to_pylist()
    require(clip_id in clip_ids, f"{dataset} has no clip {clip_id}")
    row = read_row(clips, clip_ids.index(clip_id))
    # The user removed or rejected an excluded clip, or its video lacks consent or shows a minor (withdrawn).
    is_excluded = Exclusions.from_dataset(dataset).is_excluded(f"{clip_id}-{row['source_id']}")
    require(not is_excluded, f"the clip {clip_id} of {dataset} is withdrawn or rejected")
    source = read_row(catalog.read_sources(dataset), row["source_row"])
    return VideoClip.from_clip_row(row, catalog.resolve_source_path(dataset, source), _MAX_HEIGHT)


def split_at_middle_cut(path: Path) -> Iterator[VideoClip]:
    """Yield the clips before and after the shot transition that is nearest the video's midpoint."""
    with open_video(path) as reader:
        detector, times_s, thumbnail_size = ShotDetector(reader.fps), [], None
        for frame in reader.iter_frames():
            thumbnail_size = thumbnail_size or compute_thumbnail_size(frame.size)
            detector.process_frame(frame.to_rgb(thumbnail_size), frame.time_s)
            times_s.append(frame.time_s)
    transitions = [
        (times_s[start], times_s[end])
        for start, end in detector.finalize_shots().transitions
        if start > 0 and end < len(times_s)
    ]
    require(transitions, f"{path} has no cut between two dances; pass a second video to compare it with")
    first_end_s, second_start_s = min(transitions, key=lambda span: abs(sum(span) - times_s[-1]))
    yield _load_subject_locator().locate_in_video(path, _MAX_HEIGHT, 0, first_end_s)
    yield _load_subject_locator().locate_in_video(path, _MAX_HEIGHT, second_start_s)


def detect_overlays(path: Path) -> list[list[float]]:
    """Return the normalized boxes of static text overlays, detected on evenly spaced frames."""
    images: list[np.ndarray] = []
    stride = 1
    with VideoReader(path) as reader:
        for index, frame in enumerate(reader.iter_frames()):
            if index % stride == 0:
                gray = frame.to_gray(frame.size.limit_long_side(_OVERLAY_MAX_SIDE))
                images.append(cv2.resize(gray, images[0].shape[::-1]) if images else gray)
            if len(images) == _OVERLAY_MAX_FRAME_COUNT:
                images, stride = images[::2], 2 * stride
    return find_static_overlays([image for image in images if image.std() > _BLANK_FRAME_MAX_STD] or images)


@cache
def _load_subject_locator() -> SubjectLocator:
    return SubjectLocator()
