"""Selects the frames, output size and crops of a training window. `ClipStream` and `export` share it.

A window is a sequence of frames from one clip. A bucket is one of several output sizes with different
aspect ratios.
"""

import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from tiktok3k.body.keypoints import (
    CONFIDENCE_COLUMN,
    INDEX,
    MIN_CONFIDENCE,
    XY_COLUMNS,
    compute_keypoint_box,
)
from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.video.geometry import Crop, Size, compute_centered_crop
from tiktok3k.vision.boxes import compute_center

BUCKET_PRESETS = {
    "480p": ((832, 480), (720, 544), (624, 624), (544, 720), (480, 832)),
    "720p": ((1280, 720), (1104, 832), (960, 960), (832, 1104), (720, 1280)),
}
"""Heights and widths of about equal area, from 9:16 to 16:9. Each side is a multiple of 16."""
FACE_SIZE_PX = 512
"""The side of a face crop, as the video model Wan-Animate expects it."""

_TIE_TOLERANCE = 1e-6
"""In frames. A time halfway between two frames selects the earlier one, despite rounding errors."""
_ASPECT_TOLERANCE = 0.05
"""Buckets whose log aspect ratio is within this of the best match count as equally good."""
_HEAD_MARGIN_RATIO = 0.12
"""The margin above the highest keypoint, as a fraction of the height of the keypoints' box."""
_HEAD_WIDTH_RATIOS = {
    ("left_ear", "right_ear"): 1.0,
    ("nose", "left_ear"): 1.2,
    ("nose", "right_ear"): 1.2,
    ("left_eye", "right_eye"): 2.3,
    ("left_eye", "l_outer_corner_of_mouth"): 2.1,
    ("right_eye", "r_outer_corner_of_mouth"): 2.1,
}
"""A typical head's width over the distance of each keypoint pair, seen without foreshortening."""
_HEAD_PAIR_INDICES = np.array([[INDEX[name] for name in pair] for pair in _HEAD_WIDTH_RATIOS])
_FACE_CROP_SCALE = 1.4
"""The side of a face crop in head widths."""
_MIN_FACE_CROP_PX = 8


def compute_frame_offsets(frame_count: int, clip_fps: float, fps: float | None = None) -> list[int]:
    """Return the index of the clip frame nearest each time `k / fps`, for k in range(`frame_count`).

    Indices repeat if `fps` exceeds `clip_fps`. `fps=None` keeps the clip's frame rate.
    """
    positions = np.arange(frame_count) * (clip_fps / (fps or clip_fps))
    return np.ceil(positions - 0.5 - _TIE_TOLERANCE).astype(int).tolist()


def list_windows(
    clip_frame_count: int, clip_fps: float, fps: float | None = None, frame_count: int | None = None
) -> list[list[int]]:
    """List the frame indices of a clip's consecutive windows of `frame_count` frames at `fps`.

    A shorter remainder is dropped, so a short clip has no window. `frame_count=None` gives the whole clip.
    """
    max_count = math.ceil(clip_frame_count * (fps or clip_fps) / clip_fps)
    indices = [index for index in compute_frame_offsets(max_count, clip_fps, fps) if index < clip_frame_count]
    length = frame_count or len(indices)
    return [indices[start : start + length] for start in range(0, len(indices) - length + 1, length)]


def parse_buckets(buckets: str | Sequence[Sequence[int]]) -> list[Size]:
    """Parse a name in `BUCKET_PRESETS`, text such as `832x480,480x832`, or (height, width) pairs."""
    message = (
        f"buckets must be {', '.join(BUCKET_PRESETS)}, or positive heights and widths such as "
        f"832x480,480x832; got {buckets!r}"
    )
    try:
        pairs: Sequence[Any] = buckets
        if isinstance(buckets, str):
            pairs = BUCKET_PRESETS.get(buckets) or [
                list(map(int, text.split("x"))) for text in re.split(r"[,\s]+", buckets.strip())
            ]
        sizes = [Size(operator.index(width), operator.index(height)) for height, width in pairs]
    except (TypeError, ValueError):
        raise Tiktok3kError(message) from None
    require(sizes and min(map(min, sizes)) > 0, message)
    return list(dict.fromkeys(sizes))


def choose_bucket(frame_size: Size, buckets: Sequence[Size]) -> Size:
    """Return the bucket with the nearest aspect ratio; of several, the one that needs the least scaling."""
    aspect_errors = [
        abs(math.log(bucket.width * frame_size.height / (bucket.height * frame_size.width)))
        for bucket in buckets
    ]
    max_error = min(aspect_errors) + _ASPECT_TOLERANCE
    candidates = [bucket for bucket, error in zip(buckets, aspect_errors, strict=True) if error <= max_error]
    return min(candidates, key=lambda bucket: abs(math.log(compute_enlargement(frame_size, bucket))))


def compute_enlargement(frame_size: Size, output_size: Size) -> float:
    """Return the factor that scales the largest crop with the aspect ratio of `output_size` to that size."""
    return max(output_size.width / frame_size.width, output_size.height / frame_size.height)


def compute_dancer_crop(keypoints: np.ndarray, frame_size: Size, output_size: Size) -> Crop:
    """Return the largest crop with the aspect ratio of `output_size`, centered on `keypoints` [..., 308, 3].

    If the dancer is taller than the crop, the crop contains the head.
    """
    box, scale = compute_keypoint_box(keypoints), min(np.divide(frame_size, output_size))
    size = Size(*(max(1, round(side * scale)) for side in output_size))
    x, y = np.divide(frame_size, 2) if box is None else compute_center(box)
    if box is not None:
        _, top, _, bottom = box
        y = min(y, top - _HEAD_MARGIN_RATIO * (bottom - top) + size.height / 2)
    return compute_centered_crop((x, y), size, frame_size)


def compute_face_crops(keypoints: np.ndarray) -> list[Crop | None]:
    """Return a square around the face in each frame of `keypoints` [frame_count, 308, 3].

    A square may extend beyond the frame. It is None where no pair of head keypoints is confident.
    """
    crops: list[Crop | None] = []
    for pairs in keypoints[:, _HEAD_PAIR_INDICES]:  # [pair_count, 2, 3]
        is_confident = (pairs[..., CONFIDENCE_COLUMN] >= MIN_CONFIDENCE).all(1)
        if (box := compute_keypoint_box(pairs[is_confident])) is None:
            crops.append(None)
            continue
        first_xy, second_xy = pairs[..., XY_COLUMNS].swapaxes(0, 1)
        distances = np.linalg.norm(first_xy - second_xy, axis=1)
        # Foreshortening only shortens a distance, so the largest estimate is the best.
        head_width = (distances * list(_HEAD_WIDTH_RATIOS.values()))[is_confident].max()
        side = max(round(_FACE_CROP_SCALE * head_width), _MIN_FACE_CROP_PX)
        x, y = np.rint(compute_center(box) - side / 2).astype(int).tolist()
        crops.append(Crop(x, y, side, side))
    return crops


def crop_face(image: np.ndarray, crop: Crop | None, size_px: int = FACE_SIZE_PX) -> np.ndarray:
    """Scale `crop` of the RGB `image` to uint8 [size_px, size_px, 3], which is black if `crop` is None."""
    if crop is None:
        return np.zeros((size_px, size_px, 3), np.uint8)
    interpolation = cv2.INTER_AREA if crop.width > size_px else cv2.INTER_LINEAR
    return cv2.resize(crop_with_padding(image, crop), (size_px, size_px), interpolation=interpolation)


def crop_with_padding(image: np.ndarray, crop: Crop) -> np.ndarray:
    """Return `crop` of `image`, with zeros outside the image. The result may be a view."""
    height, width = image.shape[:2]
    top, bottom, left, right = np.maximum(
        [-crop.y, crop.y + crop.height - height, -crop.x, crop.x + crop.width - width], 0
    ).tolist()
    if top or bottom or left or right:
        image = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT)
    return image[crop._replace(x=crop.x + left, y=crop.y + top).slices]
