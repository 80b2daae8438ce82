"""The inputs of the video model Wan2.2-Animate, under its own file names or those of DiffSynth-Studio.

A clip's sample is its stored frames and annotations, and the sample's members are its files. `seg` is the
body-part segmentation. The window options are `--fps`, `--frames` and `--buckets` (output sizes).
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from tiktok3k.body.keypoints import CONFIDENCE_COLUMN
from tiktok3k.body.layouts import COCO_BODY, select_points
from tiktok3k.errors import require
from tiktok3k.shards.windows import compute_face_crops, crop_face
from tiktok3k.video.writer import VideoWriter
from tiktok3k_app.export.base import Exporter, build_window_columns
from tiktok3k_app.export.clip import ExportedClip
from tiktok3k_app.export.encoding import HIGH_QUALITY_ENCODING, write_image

_VIDEO, _REFERENCE = "video", "reference_image"
_POSE, _FACE = "animate_pose_video", "animate_face_video"
_BACKGROUND, _MASK = "animate_inpaint_video", "animate_mask_video"
"""The columns of `metadata.csv`, which are the names of DiffSynth-Studio's pipeline inputs."""

_DIFFSYNTH_FILE_NAMES = {
    _VIDEO: "video.mp4",
    _POSE: "pose.mp4",
    _FACE: "face.mp4",
    _REFERENCE: "reference.png",
}
_WAN_FILE_NAMES = {
    _VIDEO: "video.mp4",
    _POSE: "src_pose.mp4",
    _FACE: "src_face.mp4",
    _BACKGROUND: "src_bg.mp4",
    _MASK: "src_mask.mp4",
    _REFERENCE: "src_ref.png",
}
_DEFAULT_PROMPT = "a person is dancing"
_MASK_MARGIN_PX = 9
"""Wan dilates the person mask three times with a 7x7 kernel, and then fills its bounding box."""
_WAN_SIZE_MULTIPLE = 16


def write_wan_inputs(clip: ExportedClip, directory: Path, file_names: Mapping[str, str]) -> None:
    """Write `file_names`, keyed by CSV column. The face video is black where no head is found."""
    has_mask = _MASK in file_names
    require(
        not has_mask or clip.sample.has_video("seg"),
        f"--format {clip.exporter.name} needs the person mask, and these annotations have no `seg` map; "
        "choose a set that has it with --annotations, or use --format diffsynth",
    )
    directory.mkdir()
    paths = {column: directory / name for column, name in file_names.items()}
    if clip.size == clip.input_size and not clip.options.window_options:
        paths.pop(_VIDEO).write_bytes(clip.sample.read_member("rgb.mp4"))
    reference_path, reference_index = paths.pop(_REFERENCE), _choose_reference_frame(clip.keypoints)
    face_crops = compute_face_crops(clip.keypoints)
    with ExitStack() as stack:
        writers = {
            column: stack.enter_context(VideoWriter(path, clip.fps, HIGH_QUALITY_ENCODING))
            for column, path in paths.items()
        }
        for index, frame in enumerate(clip.iter_frames(("rgb", "seg") if has_mask else ("rgb",))):
            rgb = frame["rgb"]
            images = {_VIDEO: rgb, _POSE: clip.draw_pose(index), _FACE: crop_face(rgb, face_crops[index])}
            if has_mask:
                images[_MASK] = _draw_box_mask(frame["seg"])
                images[_BACKGROUND] = cv2.subtract(rgb, images[_MASK])
            for column, writer in writers.items():
                writer.write_frame(images[column])
            if index == reference_index:
                write_image(reference_path, rgb)


def build_metadata_row(clip: ExportedClip, file_names: Mapping[str, str]) -> dict[str, Any]:
    """Return the path of each file, the caption as the prompt, and the size and length of the videos."""
    paths = {column: f"{clip.file_name}/{name}" for column, name in file_names.items()}
    return {**paths, "prompt": clip.caption, **build_window_columns(clip)}


def _choose_reference_frame(keypoints: np.ndarray) -> int:
    """Return the index of the frame whose body keypoints are the most confident."""
    return int(select_points(keypoints, COCO_BODY)[..., CONFIDENCE_COLUMN].sum(1).argmax())


def _draw_box_mask(seg: np.ndarray) -> np.ndarray:
    """Return uint8 [height, width, 3], which is 255 in the dilated bounding box of the person in `seg`."""
    mask = np.zeros((*seg.shape[:2], 3), np.uint8)
    x, y, width, height = cv2.boundingRect(seg)
    if width:
        top, left = max(y - _MASK_MARGIN_PX, 0), max(x - _MASK_MARGIN_PX, 0)
        mask[top : y + height + _MASK_MARGIN_PX, left : x + width + _MASK_MARGIN_PX] = 255
    return mask


_create_exporter = partial(
    Exporter,
    cache_key_columns=(),  # no column of the clips table affects the files
    default_split="train",
    default_caption=_DEFAULT_PROMPT,
    supports_resampling=True,
    pose_style="wan-animate",
)
WAN_ANIMATE = _create_exporter(
    name="wan-animate",
    write_clip=partial(write_wan_inputs, file_names=_WAN_FILE_NAMES),
    build_metadata_row=partial(build_metadata_row, file_names=_WAN_FILE_NAMES),
    size_multiple=_WAN_SIZE_MULTIPLE,
)
DIFFSYNTH = _create_exporter(
    name="diffsynth",
    write_clip=partial(write_wan_inputs, file_names=_DIFFSYNTH_FILE_NAMES),
    build_metadata_row=partial(
        build_metadata_row,
        file_names={
            **_DIFFSYNTH_FILE_NAMES,
            "control_video": _DIFFSYNTH_FILE_NAMES[_POSE],
        },  # for the Wan-Fun models
    ),
    version=2,
)
