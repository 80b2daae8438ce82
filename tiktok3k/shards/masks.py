"""Bounds the person mask, and pads depth and normal maps outside it so that they compress better."""

import cv2
import numpy as np

_MACROBLOCK_PX = 16
"""The side of the squares that H.264 codes as a unit."""
_CELL_PX = 4
"""Values are extrapolated on a grid of this spacing."""
_BLUR_SIZE, _BLUR_SIGMA = (9, 9), 0.8
"""In cells. The kernel spans a macroblock in each direction."""
_MIN_WEIGHT = 1e-30  # prevents a division by zero


def compute_mask_slices(mask: np.ndarray) -> tuple[slice, slice]:
    """Return the row and column slices that bound the nonzero pixels, or one pixel if `mask` is empty."""
    x, y, width, height = cv2.boundingRect(mask)
    return slice(y, y + max(height, 1)), slice(x, x + max(width, 1))


class MaskPadder:
    """Extends a map from inside `mask` to the edges of the macroblocks that it touches, and zeroes the rest.

    A discontinuity inside a macroblock costs many bits and blurs into the mask; one between two does not.
    """

    def __init__(self, mask: np.ndarray) -> None:
        self._frame_shape = mask.shape
        rows, columns = (
            slice(bounds.start - bounds.start % _MACROBLOCK_PX, bounds.stop + -bounds.stop % _MACROBLOCK_PX)
            for bounds in compute_mask_slices(mask)
        )
        self.region = rows, columns
        """The slices of the macroblocks that bound the mask."""
        self._mask = _pad_to_macroblocks(mask[self.region])
        coverage = _downscale_image((self._mask > 0).astype(np.float32), _CELL_PX)
        self._weights = _blur_cells(coverage) + _MIN_WEIGHT
        is_touched = _downscale_image(coverage, _MACROBLOCK_PX // _CELL_PX) > 0
        self._block_mask = is_touched.view(np.uint8).repeat(_MACROBLOCK_PX, 0).repeat(_MACROBLOCK_PX, 1)

    def pad_image(self, values: np.ndarray) -> np.ndarray:
        """Return a full frame from the uint8 or uint16 `values` of `region`, unchanged inside the mask."""
        masked = cv2.copyTo(_pad_to_macroblocks(values), self._mask)
        sums = _blur_cells(_downscale_image(masked.astype(np.float32), _CELL_PX))
        means = sums / (self._weights[..., None] if sums.shape != self._weights.shape else self._weights)
        extended = cv2.resize(np.rint(means).astype(values.dtype), self._mask.shape[::-1])
        cv2.copyTo(masked, self._mask, extended)
        image = np.zeros((*self._frame_shape, *values.shape[2:]), values.dtype)
        height, width = values.shape[:2]
        cv2.copyTo(extended[:height, :width], self._block_mask[:height, :width], image[self.region])
        return image


def _pad_to_macroblocks(image: np.ndarray) -> np.ndarray:
    bottom, right = (-side % _MACROBLOCK_PX for side in image.shape[:2])
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT) if bottom or right else image


def _downscale_image(image: np.ndarray, factor: int) -> np.ndarray:
    size = (image.shape[1] // factor, image.shape[0] // factor)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _blur_cells(cells: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(cells, _BLUR_SIZE, _BLUR_SIGMA)
