"""Camera motion from the background alone. The flow of a whole frame also follows a dancer who fills it."""

import cv2
import numpy as np

from tiktok3k.vision.pose import Pose

_SAMPLE_INTERVAL_S = 0.95
_BASELINE_S = 0.3
"""The minimum time between the two frames of a sample."""
_MAX_CORNER_COUNT = 80
_MIN_CORNER_COUNT = 6
_CORNER_QUALITY = 0.03
"""Relative to the strongest corner."""
_MIN_CORNER_DISTANCE = 8
_MASK_DILATION_KERNEL = np.ones((15, 15), np.uint8)


class BackgroundMotionMeter:
    """Samples about once a second: the time, and the shift per second as a fraction of the longer side."""

    def __init__(self) -> None:
        self.samples: list[tuple[float, float]] = []
        self._start_time_s = -np.inf
        self._first_frame: tuple[np.ndarray, Pose] | None = None

    def process_frame(self, time_s: float, rgb: np.ndarray, pose: Pose | None) -> None:
        """Advance by one frame, sampled at a few frames per second. `pose` is in the pixels of `rgb`."""
        elapsed_s = time_s - self._start_time_s
        if self._first_frame and elapsed_s >= _BASELINE_S:
            (first_rgb, first_pose), self._first_frame = self._first_frame, None
            if (
                first_rgb.shape == rgb.shape
                and (shift := _measure_shift(first_rgb, rgb, first_pose)) is not None
            ):
                self.samples.append((self._start_time_s, shift / elapsed_s))
        elif pose and elapsed_s >= _SAMPLE_INTERVAL_S:
            self._start_time_s, self._first_frame = time_s, (rgb, pose)


def _measure_shift(first_rgb: np.ndarray, second_rgb: np.ndarray, pose: Pose) -> float | None:
    """Return the median displacement of the corners outside the person, as a fraction of the longer side.

    `pose` is in the pixels of `first_rgb`. The result is None if the background has too few corners.
    """
    person_mask = cv2.dilate(pose.render_mask(first_rgb.shape), _MASK_DILATION_KERNEL)
    first_gray, second_gray = (
        cv2.pyrDown(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)) for rgb in (first_rgb, second_rgb)
    )
    corners = cv2.goodFeaturesToTrack(
        first_gray, _MAX_CORNER_COUNT, _CORNER_QUALITY, _MIN_CORNER_DISTANCE, mask=1 - person_mask[::2, ::2]
    )
    if corners is None or len(corners) < _MIN_CORNER_COUNT:
        return None
    tracked_corners = cv2.calcOpticalFlowPyrLK(first_gray, second_gray, corners, None, winSize=(11, 11))[0]
    return float(np.median(np.linalg.norm(tracked_corners - corners, axis=-1)) / max(first_gray.shape))
