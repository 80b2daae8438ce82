"""Procedural room backgrounds. Positions and lengths are fractions of the image size."""

import cv2
import numpy as np

from tiktok3k.video.geometry import Size

_HORIZON_RANGE = (0.62, 0.74)
"""The y of the line where the wall meets the floor."""
_WALL_COLOR_RANGE, _FLOOR_COLOR_RANGE, _POSTER_COLOR_RANGE = (140, 235), (70, 170), (50, 250)

_POSTER_COUNT = 4
_POSTER_CORNER_RANGE = ((0, 0.03), (0.9, 0.35))
_POSTER_SIDE_RANGE = (0.06, 0.16)
_POSTER_BORDER_COLOR = (60, 45, 35)
_POSTER_BORDER_DIVISOR = 200
"""The image height over the border's thickness."""

_FLOOR_LINE_COUNT = 19
_FLOOR_LINE_COLOR = (50, 40, 35)
_PERSPECTIVE_RATIO = 0.45
"""The spacing of floor lines at the horizon over their spacing at the bottom edge."""

_NOISE_STD = 0.025
_NOISE_CELL_SIDE_PX = 6
_HORIZONTAL_GAINS, _VERTICAL_GAINS = (1.05, 0.85), (0.92, 1.05)
"""Brightness factors at the left and right edges, and at the top and bottom edges."""


def render_background(seed: int, size: Size) -> np.ndarray:
    """Return a uint8 RGB image of a wall with posters and a plank floor, with noise and uneven lighting."""
    rng = np.random.default_rng(seed)
    width, height = size
    image = np.empty((height, width, 3), np.uint8)
    horizon_y = round(height * rng.uniform(*_HORIZON_RANGE))
    image[:horizon_y] = rng.integers(*_WALL_COLOR_RANGE, 3)
    image[horizon_y:] = rng.integers(*_FLOOR_COLOR_RANGE, 3)
    for _ in range(_POSTER_COUNT):
        top_left = rng.uniform(*_POSTER_CORNER_RANGE) * size
        corners = np.array([top_left, top_left + rng.uniform(*_POSTER_SIDE_RANGE, 2) * height], int).tolist()
        cv2.rectangle(image, *corners, rng.integers(*_POSTER_COLOR_RANGE, 3).tolist(), cv2.FILLED)
        cv2.rectangle(image, *corners, _POSTER_BORDER_COLOR, max(1, height // _POSTER_BORDER_DIVISOR))
    for bottom_x in np.linspace(-width, 2 * width, _FLOOR_LINE_COUNT):
        horizon_x = round(width / 2 + (bottom_x - width / 2) * _PERSPECTIVE_RATIO)
        cv2.line(image, (horizon_x, horizon_y), (round(bottom_x), height), _FLOOR_LINE_COLOR, 1, cv2.LINE_AA)
    noise_shape = (height // _NOISE_CELL_SIDE_PX, width // _NOISE_CELL_SIDE_PX)
    noise = cv2.resize(rng.normal(1, _NOISE_STD, noise_shape), size)
    illumination = np.linspace(*_HORIZONTAL_GAINS, width) * np.linspace(*_VERTICAL_GAINS, height)[:, None]
    return np.clip(image * (noise * illumination)[..., None], 0, 255).astype(np.uint8)
