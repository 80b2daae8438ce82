"""Person detection with DETR, Meta's object detection transformer."""

from pathlib import Path

import numpy as np

from tiktok3k.models.onnx_models import OnnxSession
from tiktok3k.video.frame import Frame
from tiktok3k.video.geometry import Crop, Size
from tiktok3k.vision.boxes import BOX_COLUMNS, SCORE_COLUMN
from tiktok3k.vision.person_tracker import DETECTOR_LONG_SIDE

MIN_SCORE = 0.5
_MIN_INPUT_SIDE = 64  # twice the backbone's stride


class PersonDetector:
    """DETR restricted to the person class. `model_path` is from `PERSON_DETECTOR.fetch_file`."""

    def __init__(self, model_path: Path) -> None:
        self._session = OnnxSession(model_path)

    def detect_in_frame(self, frame: Frame, crop: Crop) -> np.ndarray:
        """Run `detect_in_image` on `crop`, and return the boxes normalized to the whole frame."""
        scaled_size = crop.size.scale_by(DETECTOR_LONG_SIDE / max(crop.size))
        input_size = Size(*(max(side, _MIN_INPUT_SIDE) for side in scaled_size))
        detections = self.detect_in_image(frame.to_rgb(input_size, crop))
        pixel_boxes = detections[:, BOX_COLUMNS] * np.tile(crop.size, 2) + np.tile((crop.x, crop.y), 2)
        detections[:, BOX_COLUMNS] = pixel_boxes / np.tile(frame.size, 2)
        return detections

    def detect_in_image(self, rgb: np.ndarray) -> np.ndarray:
        """Return [person_count, 5] for uint8 `rgb`: normalized left, top, right and bottom, and the score."""
        detections = self._session(rgb.transpose(2, 0, 1)[None].astype(np.float32, order="C"))
        return detections[detections[:, SCORE_COLUMN] >= MIN_SCORE]
