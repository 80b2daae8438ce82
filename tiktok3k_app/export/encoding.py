"""The video and image encoding that the formats share."""

from pathlib import Path

import cv2
import numpy as np

from tiktok3k.video.writer import EncoderConfig

HIGH_QUALITY_ENCODING = EncoderConfig("yuv420p", crf=16)


def write_image(path: Path, image: np.ndarray) -> None:
    """Write uint8 [height, width, 3] or [height, width] as an RGB image, in the format of the suffix."""
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR if image.ndim == 3 else cv2.COLOR_GRAY2BGR)
    path.write_bytes(cv2.imencode(path.suffix, bgr)[1].data)  # unlike `cv2.imwrite`, it raises on a full disk
