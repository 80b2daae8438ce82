"""Computes SigLIP image embeddings of a few frames of each shot (the frames between two cuts).

SigLIP is an image-text model. Frames are cropped around the dancer. The active area is the frame without its
letterbox borders.
"""

from collections.abc import Callable, Iterable

import cv2
import numpy as np

from tiktok3k.dataset.embeddings import EMBEDDING_SIZE
from tiktok3k.video.frame import Frame
from tiktok3k.video.geometry import Crop, Size, compute_centered_crop
from tiktok3k.vision.boxes import compute_center
from tiktok3k.vision.person_tracker import TRACKER_LONG_SIDE
from tiktok3k.vision.siglip import IMAGE_SIDE

EmbedFunction = Callable[[np.ndarray], np.ndarray]
"""The signature of `ImageEncoder.embed_image`."""

CROP_INTERVAL_S = 0.6
"""Between the crops that are collected."""
EMBEDDING_INTERVAL_S = 5.0
"""Between the crops that are embedded."""
MIN_EMBEDDING_COUNT = 3
"""For a shot that shows a person for at least `MIN_CLIP_S`. A shorter one gets a single embedding."""
MIN_CLIP_S = 3.0
_CROP_SCALE = 1.5
"""The crop's side over the longer side of the keypoints' box. The margin shows the scene."""
_MIN_CROP_SIDE = 32
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 97)


class ContentSampler:
    """Collects crops while a video is decoded. They are embedded at the end, when the shots are known."""

    def __init__(self) -> None:
        self._times_s: list[float] = []
        self._jpegs: list[np.ndarray] = []  # compressed, since a long video has thousands

    def process_frame(self, frame: Frame, rgb: np.ndarray, person_box: np.ndarray, active_area: Crop) -> None:
        """Collect a crop if one is due.

        `rgb` is `frame` scaled to at most `TRACKER_LONG_SIDE` pixels, as for the person tracker. `person_box`
        is left, top, right and bottom in pixels of `frame`.
        """
        if self._times_s and frame.time_s - self._times_s[-1] < CROP_INTERVAL_S:
            return
        side = max(round(_CROP_SCALE * np.ptp(person_box.reshape(2, 2), axis=0).max()), _MIN_CROP_SIDE)
        size = Size(min(side, active_area.width), min(side, active_area.height))
        x, y = compute_center(person_box) - (active_area.x, active_area.y)
        crop = compute_centered_crop((x, y), size, active_area.size)
        crop = Crop(active_area.x + crop.x, active_area.y + crop.y, *crop.size)
        # FFmpeg needs a new filter graph for each crop, which is slow, so only the scaling is left to it.
        if max(crop.size) * TRACKER_LONG_SIDE < IMAGE_SIDE * max(frame.size):
            rgb = frame.to_rgb(frame.size.limit_long_side(2 * TRACKER_LONG_SIDE))
        x, y, width, height = np.ceil(np.multiply(crop, max(rgb.shape[:2]) / max(frame.size))).astype(int)
        rgb = rgb[min(y, len(rgb) - 1) : y + height, min(x, rgb.shape[1] - 1) : x + width]
        interpolation = cv2.INTER_AREA if min(rgb.shape[:2]) > IMAGE_SIDE else cv2.INTER_LINEAR
        bgr = cv2.resize(rgb, (IMAGE_SIDE, IMAGE_SIDE), interpolation=interpolation)[..., ::-1]
        self._times_s.append(frame.time_s)
        self._jpegs.append(cv2.imencode(".jpg", bgr, _JPEG_OPTIONS)[1])

    def embed_shots(
        self, shot_spans_s: Iterable[tuple[float, float]], embed_image: EmbedFunction
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the times [sample_count] and float16 embeddings [sample_count, 768] of a few crops."""
        indices: list[int] = []
        for span_s in shot_spans_s:
            start, end = np.searchsorted(self._times_s, span_s).tolist()
            duration_s = (end - start) * CROP_INTERVAL_S
            count = max(round(duration_s / EMBEDDING_INTERVAL_S), MIN_EMBEDDING_COUNT)
            count = count if duration_s >= MIN_CLIP_S else min(end - start, 1)
            indices += [start + int((index + 0.5) * (end - start) / count) for index in range(count)]
        embeddings = [
            embed_image(cv2.imdecode(self._jpegs[index], cv2.IMREAD_COLOR_RGB)) for index in indices
        ]
        return np.array(self._times_s)[indices], np.array(embeddings, np.float16).reshape(-1, EMBEDDING_SIZE)
