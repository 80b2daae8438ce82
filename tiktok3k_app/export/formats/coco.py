"""COCO-WholeBody: JPEG frames, an annotation file for each split, and one for each clip.

Every `file_name` is relative to the export directory. The 68 face keypoints are marked as absent, because
those of the Sapiens pose model have no official mapping to them.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tiktok3k.body.keypoints import (
    CONFIDENCE_COLUMN,
    SIDES,
    compute_keypoint_box,
)
from tiktok3k.body.layouts import COCO_BODY, HANDS
from tiktok3k.dataset.layout import SPLITS
from tiktok3k.vision.boxes import BOTTOM_RIGHT, TOP_LEFT
from tiktok3k_app.export.base import Exporter, ExportFile
from tiktok3k_app.export.clip import ExportedClip
from tiktok3k_app.export.encoding import write_image
from tiktok3k_app.export.keypoints import flatten_coordinates, select_confident_points

_KEYPOINT_LAYOUTS = {
    "keypoints": COCO_BODY,
    "foot_kpts": tuple(f"{side}_{part}" for side in SIDES for part in ("big_toe", "small_toe", "heel")),
    **{f"{side}hand_kpts": hand for side, hand in HANDS.items()},
}
_VISIBLE_FLAG = 2
"""COCO's visibility value for a visible keypoint. It takes the column of the confidence."""
_FACE_KEYPOINT_COUNT = 68
_PERSON_CATEGORY = {
    "id": 1,
    "name": "person",
    "supercategory": "person",
    "keypoints": COCO_BODY,
    "skeleton": (  # COCO's own list of limbs, as pairs of 1-based indices into `keypoints`
        *((16, 14), (14, 12), (17, 15), (15, 13), (12, 13), (6, 12), (7, 13), (6, 7), (6, 8), (7, 9)),
        *((8, 10), (9, 11), (2, 3), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 7)),
    ),
}
_INFO = {"description": "Model-labeled keypoints, exported by tiktok3k"}


def write_annotations(clips: Iterable[ExportedClip], path: Path) -> None:
    """Write one image and one annotation for each frame of `clips`. A split's annotations take gigabytes."""
    images: list[str] = []
    with path.open("w") as file:
        file.write(f'{{"info": {json.dumps(_INFO)}, "categories": {json.dumps([_PERSON_CATEGORY])}')
        file.write(', "annotations": [')
        for clip in clips:
            for frame_index, annotation in enumerate(_iter_annotations(clip)):
                image_id = len(images)
                # `COCOeval` reads a match with the annotation id 0 as no match.
                annotation = {"id": image_id + 1, "image_id": image_id, **annotation}
                file.write((", " if images else "") + json.dumps(annotation))
                file_name = f"{_get_image_directory(clip)}/{_get_image_name(frame_index)}"
                images.append(json.dumps({"id": image_id, "file_name": file_name, **clip.size._asdict()}))
        file.write(f'], "images": [{", ".join(images)}]}}')


def write_images(clips: Iterator[ExportedClip], directory: Path) -> None:
    """Write the frames of one clip as JPEG files."""
    directory.mkdir()
    for frame_index, frame in enumerate(next(clips).iter_frames(["rgb"])):
        write_image(directory / _get_image_name(frame_index), frame["rgb"])


def list_extra_files(clips: Sequence[ExportedClip]) -> Iterator[ExportFile]:
    """List each clip's image directory, and each split's annotation file."""
    for clip in clips:
        yield ExportFile(name=_get_image_directory(clip), write=write_images, clips=[clip])
    for split in SPLITS:
        if split_clips := [clip for clip in clips if clip.row["split"] == split]:
            name = f"annotations/person_keypoints_{split}.json"
            yield ExportFile(name=name, write=write_annotations, clips=split_clips)


def _get_image_directory(clip: ExportedClip) -> str:
    return f"images/{clip.name}"


def _get_image_name(frame_index: int) -> str:
    return f"{frame_index:04d}.jpg"


def _iter_annotations(clip: ExportedClip) -> Iterator[dict[str, Any]]:
    groups = {key: select_confident_points(clip, layout) for key, layout in _KEYPOINT_LAYOUTS.items()}
    for group in groups.values():
        group[..., CONFIDENCE_COLUMN] = _VISIBLE_FLAG * (group[..., CONFIDENCE_COLUMN] > 0)
    for index, keypoints in enumerate(clip.keypoints):
        yield _build_annotation(keypoints.astype(float), {key: group[index] for key, group in groups.items()})


def _build_annotation(keypoints: np.ndarray, groups: Mapping[str, np.ndarray]) -> dict[str, Any]:
    _, _, width, height = box = _compute_box(keypoints)
    return {
        "category_id": _PERSON_CATEGORY["id"],
        "iscrowd": 0,
        "bbox": box,
        "area": width * height,
        "num_keypoints": int(np.count_nonzero(groups["keypoints"][:, CONFIDENCE_COLUMN])),
        **{key: flatten_coordinates(group) for key, group in groups.items()},
        **{f"{side}hand_box": _compute_box(groups[f"{side}hand_kpts"]) for side in SIDES},
        **{f"{part}_valid": bool(groups[f"{part}_kpts"].any()) for part in ("foot", "lefthand", "righthand")},
        "face_kpts": [0, 0, 0] * _FACE_KEYPOINT_COUNT,
        "face_box": [0.0] * 4,
        "face_valid": False,
    }


def _compute_box(keypoints: np.ndarray) -> list[float]:
    """Return the left, top, width and height of the visible `keypoints`, or zeros if they have no box."""
    box = compute_keypoint_box(keypoints)
    if box is None:
        return [0] * 4
    return flatten_coordinates(np.concatenate([box[TOP_LEFT], box[BOTTOM_RIGHT] - box[TOP_LEFT]]))


COCO = Exporter(
    name="coco",
    suffix=".json",
    write_clip=lambda clip, path: write_annotations([clip], path),
    list_extra_files=list_extra_files,
    version=2,
    cache_key_columns=(),  # no column of the clips table affects the files
    supports_resampling=True,  # accepts `--fps`, `--frames` and `--buckets`
)
