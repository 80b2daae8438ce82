"""Rendering of synthetic dancers, with ground-truth keypoints, part segmentation, depth and normals.

A body is a set of capsules, which are cylinders with hemispherical ends.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from tiktok3k.body import keypoints, parts
from tiktok3k.body.annotations import FrameAnnotations
from tiktok3k.body.capsule_model import JointPositions, build_body_capsules
from tiktok3k.body.capsules import Capsule, RenderBuffers, render_capsules
from tiktok3k.synthetic.background import render_background
from tiktok3k.synthetic.motion import ProceduralMotion
from tiktok3k.video.geometry import Size

_SKIN_COLORS = ((236, 188, 160), (205, 150, 115), (150, 100, 70))
_CLOTHING_COLORS = (
    (200, 40, 45),
    (35, 90, 190),
    (30, 140, 80),
    (235, 170, 30),
    (130, 60, 170),
    (225, 110, 160),
)
_FIXED_PART_COLORS = {
    "hair": (55, 35, 25),
    "eyeglass": (25, 20, 20),
    "lower_lip": (160, 60, 65),
    "foot": (235, 235, 235),
}

_BODY_HEIGHT_M = 1.8
_BODY_CENTER_Y = 0.56  # fraction of the image height
_CAMERA_DISTANCE_M = 3
_EYE_RADIUS_M, _NOSE_RADIUS_M, _LIP_RADIUS_M = 0.012, 0.012, 0.008
_NOSE_BRIDGE_OFFSET_M = np.array([0, -0.015, 0.015])
_MOUTH_OFFSET_M = np.array([0, 0.005, 0.032])
_MOUTH_HALF_WIDTH_RATIO = 0.25  # of the distance between the eyes

_LIGHT_DIRECTION = np.array([-0.35, 0.45, 0.82], np.float32)
_AMBIENT_INTENSITY = _DIFFUSE_INTENSITY = 0.5
_ANTIALIAS_KERNEL, _ANTIALIAS_SIGMA = (3, 3), 0.6


@dataclass(frozen=True)
class SyntheticDancer:
    """A capsule body with procedural motion. The methods' `size` is that of the image."""

    seed: int
    """Determines the appearance and the motion."""
    center_x: float = 0.5
    """As a fraction of the image width."""
    height: float = 0.55
    """As a fraction of the image height."""
    energy: float = 1.0
    """Scales the motion's amplitude."""
    appearance_seed: int | None = None
    """Overrides `seed` for the appearance."""
    motion: ProceduralMotion | None = None
    """Overrides `seed` and `energy` for the motion."""

    def get_pixels_per_meter(self, size: Size) -> float:
        """Return the scale at which the body spans `height` of the image."""
        return self.height * size.height / _BODY_HEIGHT_M

    def compute_joint_positions(self, time_s: float, size: Size) -> dict[str, np.ndarray]:
        """Return (x, y, z) in pixels, by keypoint name."""
        origin = np.array([self.center_x * size.width, (_BODY_CENTER_Y + self.height / 2) * size.height, 0])
        return {
            name: origin + position_m * self.get_pixels_per_meter(size)
            for name, position_m in self._resolved_motion.compute_joint_positions(time_s).items()
        }

    def compute_keypoints(self, time_s: float, size: Size) -> np.ndarray:
        """Return float32 [308, 3]: x, y and confidence, which is 0 for keypoints that the body lacks."""
        result = np.zeros((len(keypoints.NAMES), 3), np.float32)
        for name, (x, y, _) in self.compute_joint_positions(time_s, size).items():
            result[keypoints.INDEX[name]] = x, y, 1
        return result

    def build_capsules(self, time_s: float, size: Size) -> list[Capsule]:
        """Return the capsules of the body and the facial features."""
        joints, pixels_per_meter = self.compute_joint_positions(time_s, size), self.get_pixels_per_meter(size)
        return build_body_capsules(joints, pixels_per_meter) + _build_face_capsules(joints, pixels_per_meter)

    def get_part_color(self, part: str) -> tuple[int, ...]:
        """Return the unshaded RGB color of `part`, one of `parts.NAMES`."""
        seed = self.seed if self.appearance_seed is None else self.appearance_seed
        if part.endswith(("torso", "upper_arm")):
            return _CLOTHING_COLORS[seed % len(_CLOTHING_COLORS)]
        if part.endswith("leg"):
            return _darken_color(_CLOTHING_COLORS[(seed // 2 + 1) % len(_CLOTHING_COLORS)])
        skin_color = _SKIN_COLORS[seed % len(_SKIN_COLORS)]
        return _FIXED_PART_COLORS.get(part.removeprefix("left_").removeprefix("right_"), skin_color)

    @cached_property
    def _resolved_motion(self) -> ProceduralMotion:
        return self.motion or ProceduralMotion(self.seed, self.energy)


@dataclass(frozen=True)
class SyntheticScene:
    """Any number of dancers in front of a static background. Frames are uint8 [height, width, 3] RGB."""

    background_seed: int
    dancers: Sequence[SyntheticDancer] = ()
    size: Size = Size(360, 640)

    def iter_frames(self, duration_s: float, fps: float, start_s: float = 0.0) -> Iterator[np.ndarray]:
        """Yield the `round(duration_s * fps)` frames from `start_s`."""
        return (self.render_frame(start_s + index / fps)[0] for index in range(round(duration_s * fps)))

    def render_frame(self, time_s: float) -> tuple[np.ndarray, RenderBuffers, list[Capsule]]:
        """Return the frame, its render buffers, and the capsules that the buffers' IDs refer to."""
        capsules: list[Capsule] = []
        colors: list[tuple[int, ...]] = [(0, 0, 0)]  # by capsule ID
        for dancer in self.dancers:
            dancer_capsules = dancer.build_capsules(time_s, self.size)
            capsules += dancer_capsules
            colors += [dancer.get_part_color(capsule.part) for capsule in dancer_capsules]
        buffers = render_capsules(capsules, self.size)
        person_mask = buffers.capsule_ids > 0
        diffuse = np.maximum(buffers.normal[person_mask] @ _LIGHT_DIRECTION, 0)
        shading = _AMBIENT_INTENSITY + _DIFFUSE_INTENSITY * diffuse
        rgb = self._background.copy()
        rgb[person_mask] = np.array(colors, np.float32)[buffers.capsule_ids[person_mask]] * shading[:, None]
        return cv2.GaussianBlur(rgb, _ANTIALIAS_KERNEL, _ANTIALIAS_SIGMA), buffers, capsules

    def render_ground_truth(self, time_s: float) -> tuple[np.ndarray, FrameAnnotations]:
        """Return the frame and its annotations, with depth in meters. The scene must have one dancer."""
        [dancer] = self.dancers
        rgb, buffers, capsules = self.render_frame(time_s)
        part_indices = np.array([0, *(parts.INDEX[capsule.part] for capsule in capsules)], np.uint8)
        depth_m = buffers.depth / np.float32(dancer.get_pixels_per_meter(self.size)) + _CAMERA_DISTANCE_M
        return rgb, FrameAnnotations(
            skeleton=dancer.compute_keypoints(time_s, self.size),
            seg=part_indices[buffers.capsule_ids],
            depth=depth_m * (buffers.capsule_ids > 0),
            normal=cv2.convertScaleAbs(buffers.normal, alpha=127.5, beta=127.5),
        )

    @cached_property
    def _background(self) -> np.ndarray:
        return render_background(self.background_seed, self.size)


def _build_face_capsules(joints: JointPositions, pixels_per_meter: float) -> list[Capsule]:
    left_eye, right_eye, nose = joints["left_eye"], joints["right_eye"], joints["nose"]
    mouth = 2 * nose - (left_eye + right_eye) / 2 + _MOUTH_OFFSET_M * pixels_per_meter
    mouth_half_axis = _MOUTH_HALF_WIDTH_RATIO * (left_eye - right_eye)
    nose_bridge = nose + _NOSE_BRIDGE_OFFSET_M * pixels_per_meter
    return [
        *(Capsule(eye, eye, _EYE_RADIUS_M * pixels_per_meter, "eyeglass") for eye in (left_eye, right_eye)),
        Capsule(nose, nose_bridge, _NOSE_RADIUS_M * pixels_per_meter, "face_neck"),
        Capsule(
            mouth + mouth_half_axis, mouth - mouth_half_axis, _LIP_RADIUS_M * pixels_per_meter, "lower_lip"
        ),
    ]


def _darken_color(color: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(20 + level // 3 for level in color)
