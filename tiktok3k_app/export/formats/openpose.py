"""An OpenPose JSON file for each frame, with 18 body keypoints and both hands, but no face keypoints."""

import json
from pathlib import Path

from tiktok3k.body.layouts import HANDS, OPENPOSE_BODY
from tiktok3k_app.export.base import Exporter
from tiktok3k_app.export.clip import ExportedClip
from tiktok3k_app.export.keypoints import flatten_coordinates, select_confident_points

_SCHEMA_VERSION = 1.3
_LAYOUTS = {"pose": OPENPOSE_BODY, "face": (), **{f"hand_{side}": hand for side, hand in HANDS.items()}}


def write_openpose(clip: ExportedClip, directory: Path) -> None:
    """Write `NAME_FRAME_keypoints.json` for each frame, in output pixels."""
    groups = {part: select_confident_points(clip, layout) for part, layout in _LAYOUTS.items()}
    directory.mkdir()
    for frame_index in range(len(clip.frame_indices)):
        person = {"person_id": [-1]} | {
            f"{part}_keypoints_2d": flatten_coordinates(group[frame_index]) for part, group in groups.items()
        }
        frame = {
            "version": _SCHEMA_VERSION,
            "canvas_width": clip.size.width,
            "canvas_height": clip.size.height,
            "people": [person],
        }
        (directory / f"{clip.name}_{frame_index:012d}_keypoints.json").write_text(json.dumps(frame))


# `supports_resampling`: the format accepts the flags that resample, cut and resize clips.
OPENPOSE = Exporter(
    name="openpose", write_clip=write_openpose, cache_key_columns=(), supports_resampling=True
)
