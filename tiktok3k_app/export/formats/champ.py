"""The training layout of the animation model Champ: frames and annotations as PNG, and the dancer's boxes."""

import json
from pathlib import Path

import cv2
import numpy as np

from tiktok3k.body.keypoints import compute_keypoint_box
from tiktok3k.body.visualization import PART_COLORS
from tiktok3k.vision.boxes import BOTTOM_RIGHT, TOP_LEFT
from tiktok3k_app.export.base import Exporter
from tiktok3k_app.export.clip import ExportedClip
from tiktok3k_app.export.encoding import write_image

_PART_COLOR_MAP = np.resize(PART_COLORS, (256, 1, 3))
_MIN_BOX_SIDE_PX = 8
_VIDEO_NAMES = {"semantic_map": "seg", "mask": "seg", "depth": "depth", "normal": "normal"}
"""By output directory: the annotation video it is made from. `seg` is the body-part segmentation."""


def write_champ(clip: ExportedClip, directory: Path) -> None:
    """Write `MAP/NNNN.png` and `human_bbox.json`. MAP is each image type that the clip has."""
    digit_count = max(4, len(str(len(clip.frame_indices) - 1)))  # Champ sorts the names as text
    # `clip.sample` reads the clip's stored frames and annotations.
    omitted_names = {name for name, video in _VIDEO_NAMES.items() if not clip.sample.has_video(video)}
    boxes = []
    for index, frame in enumerate(clip.iter_frames(("rgb", "seg", "depth", "normal"))):
        seg = frame["seg"][..., 0]
        images = {
            "images": frame["rgb"],
            "dwpose": clip.draw_pose(index),
            "semantic_map": cv2.applyColorMap(seg, _PART_COLOR_MAP),
            "depth": cv2.convertScaleAbs(frame["depth"][..., 0], alpha=255),
            "normal": frame["normal"],
            "mask": cv2.compare(seg, 0, cv2.CMP_GT),
        }
        for name in images.keys() - omitted_names:
            (directory / name).mkdir(parents=True, exist_ok=True)
            write_image(directory / name / f"{index:0{digit_count}d}.png", images[name])
        boxes.append(_compute_person_box(seg, clip.keypoints[index]))
    (directory / "human_bbox.json").write_text(json.dumps(boxes))


def _compute_person_box(seg: np.ndarray, keypoints: np.ndarray) -> list[int]:
    """Return left, top, right and bottom of the mask, or else of the keypoints, or else of the frame."""
    x, y, width, height = cv2.boundingRect(seg)
    frame_box = [0, 0, seg.shape[1], seg.shape[0]]  # `seg` holds body-part ids, 0 for background
    box = np.array([x, y, x + width, y + height]) if width else compute_keypoint_box(keypoints)
    if box is None:
        return frame_box
    box = box.clip(0, frame_box[BOTTOM_RIGHT] * 2).astype(int)
    return box.tolist() if (box[BOTTOM_RIGHT] - box[TOP_LEFT]).min() >= _MIN_BOX_SIDE_PX else frame_box


CHAMP = Exporter(
    name="champ",
    write_clip=write_champ,
    version=3,
    cache_key_columns=(),  # no column of the clips table affects the files
    default_split="train",
    supports_resampling=True,
    pose_style="dwpose",
)
