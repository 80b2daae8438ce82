"""Detection of frames that repeat the previous one, as after frame rate conversion or a stalled capture.

Texture is the high-pass image divided by its local contrast.
"""

from collections import deque

import cv2
import numpy as np

from tiktok3k.vision.shots.optical_flow import FrameFeatures

_MAX_DUPLICATE_DIFFERENCE = 6
"""The largest per-pixel difference, in gray levels, that counts as compression noise."""
_PIXELS_PER_DUPLICATE_OUTLIER = 1000
"""One in this many pixels of a duplicate frame may exceed `_MAX_DUPLICATE_DIFFERENCE`."""
_NEAR_DUPLICATE_RATIO = 0.12
"""A near-duplicate's squared texture difference is below this fraction of the recent motion's."""
_HISTORY_LENGTH = 8
_MAX_NEAR_DUPLICATE_S = 0.2
"""After this long, a small difference is slow motion rather than a repeated frame."""


class DuplicateFilter:
    """Classifies the frames of one video, in order."""

    def __init__(self, fps: float) -> None:
        self._max_frame_gap = _MAX_NEAR_DUPLICATE_S * fps
        self._unique_gray: np.ndarray | None = None
        self._recent_differences = deque([0.0] * _HISTORY_LENGTH, maxlen=_HISTORY_LENGTH)

    def check_duplicate(self, gray: np.ndarray) -> bool:
        """Return whether the uint8 image equals the last unique one up to noise, or else store it."""
        if self._unique_gray is not None:
            outlier_count = np.count_nonzero(cv2.absdiff(gray, self._unique_gray) > _MAX_DUPLICATE_DIFFERENCE)
            if outlier_count <= gray.size / _PIXELS_PER_DUPLICATE_OUTLIER:
                return True
        self._unique_gray = gray
        return False

    def check_near_duplicate(self, earlier: FrameFeatures, later: FrameFeatures, frame_gap: int) -> bool:
        """Return whether frames that are `frame_gap` apart differ far less than recent ones did.

        An encoder refines a repeated frame, which can exceed any fixed noise level.
        """
        difference = cv2.norm(earlier.texture, later.texture, cv2.NORM_L2SQR)
        recent_motion = sorted(self._recent_differences)[-2]  # the largest may be a cut
        if frame_gap <= self._max_frame_gap and difference < _NEAR_DUPLICATE_RATIO * recent_motion:
            return True
        self._recent_differences.append(difference)
        return False
