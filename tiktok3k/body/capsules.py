"""Orthographic rendering of capsules (cylinders with hemispherical ends) to ID, depth and normal buffers.

Coordinates are in pixels: x right, y down, z away from the camera. Pixel centers are at integer coordinates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiktok3k.video.geometry import Size

_XY = slice(0, 2)
_FAR_PLANE_Z = 16384.0
_MIN_AXIS_LENGTH = 1e-6


@dataclass(frozen=True)
class Capsule:
    """A sphere swept along the segment from `start` to `end`."""

    start: np.ndarray
    end: np.ndarray
    radius: float
    part: str
    """One of `parts.NAMES`."""
    depth_ratio: float = 1.0
    """The thickness along z divided by the width, which flattens a torso."""


@dataclass(frozen=True)
class RenderBuffers:
    """The result of `render_capsules`. All buffers are 0 on the background."""

    capsule_ids: np.ndarray
    """uint8 [height, width]: 1 + the index of the visible capsule."""
    depth: np.ndarray
    """float32 [height, width]: z."""
    normal: np.ndarray
    """float32 [height, width, 3]: unit vectors with X right, Y up and Z toward the camera."""


def render_capsules(capsules: Sequence[Capsule], size: Size, margin: float = 0.0) -> RenderBuffers:
    """Render with a z-buffer. Pixels up to `margin` outside all capsules extend the nearest silhouette."""
    shape = (size.height, size.width)
    capsule_ids = np.zeros(shape, np.uint8)
    z_buffer = np.full(shape, _FAR_PLANE_Z + margin, np.float32)
    channels = np.zeros((4, *shape), np.float32)  # depth, and the normal's X, Y and Z
    for capsule_id, capsule in enumerate(capsules, 1):
        endpoints = np.stack([capsule.start[_XY], capsule.end[_XY]])
        padding = capsule.radius + margin
        left, top = np.clip(np.floor(endpoints.min(0) - padding), 0, size).astype(int)
        right, bottom = np.clip(np.ceil(endpoints.max(0) + padding) + 1, 0, size).astype(int)
        region = np.s_[top:bottom, left:right]
        x = np.arange(left, right, dtype=np.float32)
        y = np.arange(top, bottom, dtype=np.float32)[:, None]
        signed_distance, depth, *normal = _intersect_capsule(capsule, x, y)
        # Rays that miss sort behind every hit, in order of their distance from the capsule.
        z = np.where(signed_distance > 0, signed_distance + _FAR_PLANE_Z, depth)
        is_nearer = z < z_buffer[region]
        np.copyto(capsule_ids[region], np.uint8(capsule_id), where=is_nearer)
        for buffer, values in zip((z_buffer, *channels), (z, depth, *normal), strict=True):
            np.copyto(buffer[region], values, where=is_nearer)
    depth_buffer, normals = channels[0], channels[1:]
    normals /= np.sqrt(np.einsum("chw,chw->hw", normals, normals)) + 1e-12
    return RenderBuffers(capsule_ids, depth_buffer, np.stack(tuple(normals), axis=-1))


def _intersect_capsule(capsule: Capsule, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return per pixel the signed distance (negative inside), depth and unnormalized normal X, Y and Z."""
    radius, depth_ratio = float(capsule.radius), float(capsule.depth_ratio)
    start_x, start_y, start_z = capsule.start.tolist()
    axis_x, axis_y, axis_z = (capsule.end - capsule.start).tolist()
    length = math.hypot(axis_x, axis_y)
    cos, sin = (axis_x / length, axis_y / length) if length > _MIN_AXIS_LENGTH else (1.0, 0.0)
    length = max(length, _MIN_AXIS_LENGTH)
    x, y = x - start_x, y - start_y
    axis_distance = y * cos - x * sin
    # If the axis is tilted in z, the first sphere that a ray hits is not the one nearest in the image plane,
    # but is shifted toward the end that is closer to the camera.
    half_chord = np.sqrt(np.maximum(radius**2 - axis_distance * axis_distance, 0))
    tilt_sin = axis_z / depth_ratio / math.hypot(length, axis_z / depth_ratio)
    axis_fraction = np.clip((x * cos + y * sin - half_chord * tilt_sin) / length, 0, 1)
    offset_x, offset_y = x - axis_fraction * axis_x, y - axis_fraction * axis_y
    squared_distance = offset_x * offset_x + offset_y * offset_y
    offset_z = np.sqrt(np.maximum(radius**2 - squared_distance, 0))
    depth = start_z + axis_fraction * axis_z - offset_z * depth_ratio
    return np.sqrt(squared_distance) - radius, depth, offset_x, -offset_y, offset_z / depth_ratio
