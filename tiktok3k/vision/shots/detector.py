"""The streaming shot detector, which combines the detectors of cuts and of gradual transitions.

A shot is the frames between two transitions, such as cuts. At a jump cut, only the dancer's pose changes. In
a push, one shot slides the other out. Texture is the high-pass image divided by its local contrast. Keyframes
are frames sampled at a fixed interval.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from tiktok3k.video.geometry import Size
from tiktok3k.vision.shots.duplicates import DuplicateFilter
from tiktok3k.vision.shots.fades import compute_contrast, detect_fades
from tiktok3k.vision.shots.gradual import GradualTransitionDetector
from tiktok3k.vision.shots.jump_cuts import JumpCutDetector
from tiktok3k.vision.shots.occlusions import detect_transient_occlusions
from tiktok3k.vision.shots.optical_flow import (
    BLOCK_SIDE,
    THUMBNAIL_LONG_SIDE,
    FlowEstimator,
    FlowResult,
    FrameFeatures,
    warp_image,
)
from tiktok3k.vision.shots.similarity import KeyframeComparator, compute_texture_similarity
from tiktok3k.vision.shots.spans import Span

GRAY_THUMBNAIL_SIDE = 32
_MIN_THUMBNAIL_SIDE = 48
"""Optical flow needs this many pixels on each axis, at any aspect ratio."""

# A frame is a hard cut candidate if it passes both of these tests against the previous frame.
_CUT_RESIDUAL_THRESHOLD = 0.15
"""The motion-compensated residual must exceed this fraction of the two frames' summed texture energy."""
_CUT_SIMILARITY_THRESHOLD = 0.4
"""The texture similarity must be below this."""

# PySceneDetect's `AdaptiveDetector` confirms a candidate from three frames before it and two after it.
_CONFIRMATION_WINDOW_LENGTH = 6
_CONFIRMATION_OFFSET = 3
"""The candidate's position in the window, counted from the end."""
_ADAPTIVE_THRESHOLD = 2.5
_MIN_CONTENT_CHANGE = 12
_TIMECODE_FPS = 30.0  # required by `FrameTimecode`, with no effect on the result
_FREEZE_THRESHOLD_S = 0.5
"""A frame that is repeated for longer is a freeze frame."""

# A frame is blank if its contrast is below either threshold.
_BLANK_CONTRAST_THRESHOLD = 10  # gray levels
_BLANK_CONTRAST_RATIO = 0.12  # of the video's median contrast


def compute_thumbnail_size(size: Size) -> Size:
    """Return the size at which `ShotDetector` takes the frames of a video of `size`."""
    return Size(*(max(side, _MIN_THUMBNAIL_SIDE) for side in size.scale_by(THUMBNAIL_LONG_SIDE / max(size))))


@dataclass(frozen=True)
class ShotDetectionResult:
    """A video's shot transitions and per-frame signals."""

    transitions: list[Span]
    """Sorted and disjoint. A cut is an empty span at the first frame of the new shot."""
    is_blank: np.ndarray
    """bool [frame_count]: the frame has almost no contrast."""
    is_duplicate: np.ndarray
    """bool [frame_count]: the frame is a duplicate of the previous one."""
    camera_motion: np.ndarray
    """float32 [frame_count]: the camera motion since the previous frame, as a fraction of the long side."""
    gray_thumbnails: np.ndarray
    """uint8 [frame_count, 32, 32]."""


class ShotDetector:
    """Finds the shot transitions of one video. Call `process_frame` on each frame, then `finalize_shots`.

    Attributes:
        jump_cut_detector: Exposed, like `build_gradual_detector`, to collect classifier training data.
    """

    def __init__(self, fps: float) -> None:
        self._fps = float(fps)
        self._flow_estimator = FlowEstimator()
        self._duplicate_filter = DuplicateFilter(self._fps)
        self.jump_cut_detector = JumpCutDetector(self._fps)
        self._keyframe_comparator = KeyframeComparator()
        self._previous_features: FrameFeatures | None = None
        self._recent_thumbnails: deque[np.ndarray] = deque(maxlen=_CONFIRMATION_WINDOW_LENGTH)
        # Frame indices.
        self._analyzed_indices: list[int] = []  # all frames but duplicates and near-duplicates
        self._cut_candidates: set[int] = set()
        self._confirmed_cuts: list[int] = []
        # One entry per frame.
        self._gray_thumbnail_buffer = bytearray()
        self._texture_energy: list[float] = []
        self._is_duplicate: list[bool] = []
        self._camera_motion: list[float] = []
        self._camera_shifts: list[tuple[float, float]] = []

    def process_frame(self, thumbnail: np.ndarray, time_s: float) -> None:
        """Add the next frame as uint8 RGB, at one size from `compute_thumbnail_size` for the whole video."""
        frame_index = len(self._texture_energy)
        gray = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
        self._gray_thumbnail_buffer += cv2.resize(
            gray, (GRAY_THUMBNAIL_SIDE, GRAY_THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA
        ).data
        self._camera_motion.append(0)
        self._camera_shifts.append((0, 0))
        self._is_duplicate.append(self._duplicate_filter.check_duplicate(gray))
        previous = self._previous_features
        features = previous if previous and self._is_duplicate[-1] else FrameFeatures(thumbnail, gray)
        if previous and (
            features is previous
            or self._duplicate_filter.check_near_duplicate(
                previous, features, frame_index - self._analyzed_indices[-1]
            )
        ):
            self._texture_energy.append(self._texture_energy[-1])
            self._keyframe_comparator.process_frame(frame_index, time_s, previous, None)
            return
        self._texture_energy.append(
            float(np.vdot(features.texture, features.texture)) / features.texture.size
        )
        motion = None
        if previous:
            motion = self._flow_estimator.compute_flow(previous, features)
            self.jump_cut_detector.process_pair(
                self._analyzed_indices[-1], frame_index, previous, features, motion
            )
            self._camera_motion[-1], self._camera_shifts[-1] = _estimate_camera_motion(motion)
            if self._is_cut_candidate(previous, features, motion):
                self._cut_candidates.add(frame_index)
        self._keyframe_comparator.process_frame(frame_index, time_s, features, motion)
        self._analyzed_indices.append(frame_index)
        self._recent_thumbnails.append(thumbnail)
        self._confirm_pending_cut()
        self._previous_features = features

    def finalize_shots(self) -> ShotDetectionResult:
        """Return the result. Call it once, after the last frame."""
        thumbnails = self._get_gray_thumbnails()
        frame_count, contrast = len(thumbnails), compute_contrast(thumbnails)
        is_blank = contrast < max(_BLANK_CONTRAST_THRESHOLD, _BLANK_CONTRAST_RATIO * np.median(contrast))
        is_occluded = detect_transient_occlusions(
            thumbnails, np.array(self._texture_energy), is_blank, self._fps
        )
        is_blank &= ~is_occluded

        cuts = sorted(cut for cut in self._collect_cuts(frame_count) if not is_occluded[cut])
        fades = list(detect_fades(contrast, is_blank, cuts, self._fps))
        transitions = [(cut, cut) for cut in cuts if not is_blank[cut - 1 : cut + 1].any()]
        for start, end in fades:
            # Leading or trailing blank frames are a transition only if they have a fade.
            is_at_video_boundary = start == 0 or end == frame_count
            if not (is_at_video_boundary and is_blank[start:end].all()):
                transitions.append((start, end))
        transitions += self.build_gradual_detector().detect_transitions(cuts, fades)

        camera_motion = np.array(self._camera_motion, np.float32)
        return ShotDetectionResult(
            merge_spans(transitions), is_blank, np.array(self._is_duplicate), camera_motion, thumbnails
        )

    def build_gradual_detector(self) -> GradualTransitionDetector:
        """Return the detector of dissolves, wipes and pushes. Call it after the last frame."""
        return GradualTransitionDetector(
            self._get_gray_thumbnails(), np.array(self._camera_shifts), self._keyframe_comparator, self._fps
        )

    def _get_gray_thumbnails(self) -> np.ndarray:
        thumbnails = np.frombuffer(self._gray_thumbnail_buffer, np.uint8)
        return thumbnails.reshape(-1, GRAY_THUMBNAIL_SIDE, GRAY_THUMBNAIL_SIDE)

    def _is_cut_candidate(self, previous: FrameFeatures, current: FrameFeatures, motion: FlowResult) -> bool:
        energy = self._texture_energy[-1] + self._texture_energy[-2]
        return (
            cv2.mean(motion.texture_residual)[0] > _CUT_RESIDUAL_THRESHOLD * energy
            and compute_texture_similarity(warp_image(previous.texture, motion.backward_map), current.texture)
            < _CUT_SIMILARITY_THRESHOLD
        )

    def _confirm_pending_cut(self) -> None:
        """Run PySceneDetect on the candidate, if any, whose window the latest frame completes."""
        if len(self._analyzed_indices) > _CONFIRMATION_OFFSET:
            frame_index = self._analyzed_indices[-_CONFIRMATION_OFFSET]
            if frame_index in self._cut_candidates and _has_adaptive_cut(self._recent_thumbnails):
                self._confirmed_cuts.append(frame_index)

    def _collect_cuts(self, frame_count: int) -> set[int]:
        """Return the frame indices of all hard cuts and jump cuts."""
        # Both detectors need motion on each side of a cut, so a candidate that is next to a freeze frame,
        # such as an end card, needs no confirmation.
        run_lengths = np.diff(self._analyzed_indices, prepend=0, append=frame_count)
        is_frozen = run_lengths > _FREEZE_THRESHOLD_S * self._fps
        freeze_boundaries = np.compress(is_frozen[:-1] | is_frozen[1:], self._analyzed_indices).tolist()
        hard_cuts = self._cut_candidates.intersection(self._confirmed_cuts + freeze_boundaries)
        return hard_cuts.union(self.jump_cut_detector.finalize_cuts())


def merge_spans(spans: list[Span]) -> list[Span]:
    """Return `spans` sorted, with overlapping and adjacent spans merged."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _has_adaptive_cut(thumbnails: Iterable[np.ndarray]) -> bool:
    """Return whether `AdaptiveDetector` reports a cut when it receives the last of the RGB `thumbnails`."""
    from scenedetect import AdaptiveDetector, FrameTimecode  # slow to import, and most videos have no cut

    detector = AdaptiveDetector(
        min_scene_len=1, min_content_val=_MIN_CONTENT_CHANGE, adaptive_threshold=_ADAPTIVE_THRESHOLD
    )
    cuts_per_frame = [
        detector.process_frame(FrameTimecode(index, _TIMECODE_FPS), rgb[::2, ::2, ::-1])  # half-size BGR
        for index, rgb in enumerate(thumbnails)
    ]
    return bool(cuts_per_frame[-1])


def _estimate_camera_motion(motion: FlowResult) -> tuple[float, tuple[float, float]]:
    """Return the median flow, which is the background's, as the dancer covers under half of the frame.

    Returns:
        The magnitude as a fraction of the long side, and the x and y as fractions of the width and height.
    """
    row_count, column_count, _ = motion.flow.shape
    x, y = motion.flow.reshape(-1, 2).T
    median_index = len(x) // 2
    magnitude, shift_x, shift_y = np.partition([np.hypot(x, y), x, y], median_index)[:, median_index].tolist()
    shift = shift_x / (column_count * BLOCK_SIDE), shift_y / (row_count * BLOCK_SIDE)
    return magnitude / THUMBNAIL_LONG_SIDE, shift
