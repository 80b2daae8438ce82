"""Motion-compensated similarity between keyframes, which are frames sampled at a fixed interval.

Texture is the high-pass image divided by its local contrast. Camera motion, a dancer's spin and lighting
changes preserve it. A transition to another shot, such as a cut, replaces it.
The prefix `half_` means half the width and height.
"""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from tiktok3k.vision.shots.optical_flow import FlowResult, FrameFeatures, build_pixel_grid, warp_image

KEYFRAME_INTERVAL_S = 0.2
KEYFRAME_LAGS = (1, 3, 6, 10)
"""Each keyframe is compared with those at these distances before it, counted in keyframes."""
COLOR_THUMBNAIL_SIDE = 16
SAME_SHOT_THRESHOLD = 0.7
"""The texture similarity from which two keyframes are in one shot, even if they share a text overlay."""
CHANGED_SAME_SHOT_THRESHOLD = 0.45
"""The same for the pixels whose color changed."""

_MIN_KEYFRAME_GAP_S = KEYFRAME_INTERVAL_S * 0.9  # tolerates timestamp rounding
_TEXTURE_ENERGY_REGULARIZER = 0.007
"""Per pixel. Makes the similarity of textureless frames 0."""
_STATIC_COLOR_THRESHOLD = 12
"""A pixel whose channels all change by less than this many 8-bit levels may belong to an overlay."""


class KeyframeComparison(NamedTuple):
    """The texture similarities of two keyframes, identified by their indices among the keyframes."""

    first_keyframe_index: int
    last_keyframe_index: int
    static_similarity: float
    warped_similarity: float
    """With motion compensation."""
    changed_static_similarity: float
    """This and the next field cover only the pixels whose color changed, which excludes a static overlay."""
    changed_warped_similarity: float

    @property
    def keyframe_indices(self) -> tuple[int, int]:
        """The first and the last keyframe."""
        return self.first_keyframe_index, self.last_keyframe_index

    @property
    def similarities(self) -> tuple[float, ...]:
        """The four similarities, in the order of the fields."""
        return self[2:]


class _Keyframe(NamedTuple):
    features: FrameFeatures
    backward_map: np.ndarray
    """From the latest keyframe to this one, at half size."""


class KeyframeComparator:
    """Samples keyframes at a fixed interval, and compares each with earlier ones.

    Attributes:
        frame_indices: The frame index of each keyframe.
        color_thumbnails: Each keyframe as uint8 RGB [16, 16, 3].
        comparisons: The pairs at `KEYFRAME_LAGS` whose similarities are below both thresholds.
    """

    def __init__(self) -> None:
        self.frame_indices: list[int] = []
        self.color_thumbnails: list[np.ndarray] = []
        self.comparisons: list[KeyframeComparison] = []
        self._keyframes: deque[_Keyframe] = deque(maxlen=max(KEYFRAME_LAGS))
        self._map_to_keyframe: np.ndarray | None = None  # from the current frame to the latest keyframe
        self._keyframe_time_s = -np.inf

    def process_frame(
        self, frame_index: int, time_s: float, features: FrameFeatures, motion: FlowResult | None
    ) -> None:
        """Add a frame with its `motion` since the previous frame, or None for the first or a duplicate."""
        if motion:
            self._map_to_keyframe = (
                motion.half_backward_map
                if self._map_to_keyframe is None
                else warp_image(self._map_to_keyframe, motion.half_backward_map)
            )
        if time_s < self._keyframe_time_s + _MIN_KEYFRAME_GAP_S:
            return
        if self._map_to_keyframe is not None:
            for index, keyframe in enumerate(list(self._keyframes)):
                composed_map = warp_image(keyframe.backward_map, self._map_to_keyframe)
                self._keyframes[index] = keyframe._replace(backward_map=composed_map)
        for lag in KEYFRAME_LAGS:
            if lag <= len(self._keyframes):
                self._compare_keyframe(lag, features)
        self._keyframes.append(_Keyframe(features, build_pixel_grid(*features.half_texture.shape)))
        self.frame_indices.append(frame_index)
        size = (COLOR_THUMBNAIL_SIDE, COLOR_THUMBNAIL_SIDE)
        self.color_thumbnails.append(
            cv2.resize(features.half_rgb, size, interpolation=cv2.INTER_AREA).round().astype(np.uint8)
        )
        self._map_to_keyframe, self._keyframe_time_s = None, time_s

    def _compare_keyframe(self, lag: int, later: FrameFeatures) -> None:
        earlier, backward_map = self._keyframes[-lag]
        references = earlier.half_texture, warp_image(earlier.half_texture, backward_map)
        static, warped = (compute_texture_similarity(texture, later.half_texture) for texture in references)
        if max(static, warped) >= SAME_SHOT_THRESHOLD:
            return
        color_change = cv2.absdiff(earlier.half_rgb, later.half_rgb)
        is_changed = np.maximum.reduce(cv2.split(color_change)) >= _STATIC_COLOR_THRESHOLD
        changed_texture = later.half_texture * is_changed
        changed_similarities = [
            compute_texture_similarity(texture * is_changed, changed_texture) for texture in references
        ]
        if max(changed_similarities) >= CHANGED_SAME_SHOT_THRESHOLD:
            return
        position = len(self.frame_indices)
        self.comparisons.append(
            KeyframeComparison(position - lag, position, static, warped, *changed_similarities)
        )


def compute_texture_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Return the normalized correlation of two textures, in (-1, 1)."""
    energy = np.vdot(first, first) + np.vdot(second, second) + _TEXTURE_ENERGY_REGULARIZER * first.size
    return float(2 * np.vdot(first, second) / energy)
