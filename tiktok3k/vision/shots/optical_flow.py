"""Illumination-invariant features of thumbnails, and dense optical flow between consecutive frames."""

from dataclasses import dataclass
from functools import cache, cached_property

import cv2
import numpy as np

THUMBNAIL_LONG_SIDE = 160
BLOCK_SIDE = 6
"""The side of the blocks in `FlowResult`, in thumbnail pixels."""

_DENOISE_KERNEL = (3, 3)
_DENOISE_SIGMA = 0.7
_CONTRAST_KERNEL = (9, 9)
_HIGH_PASS_KERNEL = (5, 5)
_NOISE_FLOOR = 5.0
"""Contrast normalization does not amplify texture below this many gray levels."""
_UINT8_SCALE, _UINT8_OFFSET = 42, 126
"""Map normalized texture in [-3, 3] to the range of uint8."""
_GAIN_REGULARIZER = 4.0
"""Added to the mean of each channel, in 8-bit levels, so that a black frame has a finite gain."""
_DIS_ITERATION_COUNT = 8
_DIS_PATCH_STRIDE = 5
_CHANNEL_MEAN = np.full((1, 3), 1 / 3, np.float32)


class FrameFeatures:
    """The representations of one thumbnail that the cut detectors share, cropped to whole blocks.

    Attributes:
        texture: float32 [height, width]. The high-pass image divided by local contrast, which is invariant to
            flashes and colored lighting.
        half_texture: float32 [height / 2, width / 2].
        half_texture_uint8: `half_texture`, quantized as the input of optical flow.
        half_rgb: float32 [height / 2, width / 2, 3], in 8-bit levels.
        mean_color: [3], in 8-bit levels.
    """

    def __init__(self, rgb: np.ndarray, gray: np.ndarray) -> None:
        height, width = (side - side % BLOCK_SIDE for side in gray.shape)
        denoised = cv2.GaussianBlur(gray[:height, :width].astype(np.float32), _DENOISE_KERNEL, _DENOISE_SIGMA)
        high_pass = denoised - cv2.blur(denoised, _CONTRAST_KERNEL)
        local_variance = cv2.blur(high_pass * high_pass, _CONTRAST_KERNEL)
        self.texture = high_pass / cv2.sqrt(local_variance + _NOISE_FLOOR**2)
        self.half_texture = average_blocks(self.texture, 2)
        self.half_texture_uint8 = cv2.addWeighted(
            self.half_texture, _UINT8_SCALE, self.half_texture, 0, _UINT8_OFFSET, dtype=cv2.CV_8U
        )
        half_rgb = average_blocks(rgb[:height, :width], 2)
        self.half_rgb = half_rgb.astype(np.float32)
        self.mean_color = np.array(cv2.mean(half_rgb)[:3])

    @cached_property
    def block_colors(self) -> np.ndarray:
        """The mean colors, float32 [block_rows, block_columns, 3]."""
        return average_blocks(self.half_rgb, BLOCK_SIDE // 2)


@dataclass(frozen=True)
class FlowResult:
    """The motion between two frames."""

    backward_map: np.ndarray
    """[height, width, 2]: the x and y in the earlier frame of each pixel of the later frame."""
    half_backward_map: np.ndarray
    """[height / 2, width / 2, 2]: the same for the half-size images."""
    flow: np.ndarray
    """[block_rows, block_columns, 2]: the backward flow in thumbnail pixels."""
    texture_difference: np.ndarray
    """[block_rows, block_columns]: the squared texture difference without motion compensation."""
    texture_residual: np.ndarray
    """[block_rows, block_columns]: the same with motion compensation, at most `texture_difference`."""
    color_difference: np.ndarray
    """[block_rows, block_columns]: the absolute RGB difference in 8-bit levels, after gain compensation."""
    color_residual: np.ndarray
    """[block_rows, block_columns]: the same with motion compensation, at most `color_difference`."""
    gain_change: float
    """The largest absolute log ratio between the frames' means of one channel."""


class FlowEstimator:
    """Dense inverse search (DIS) optical flow on contrast-normalized texture at half size."""

    def __init__(self) -> None:
        self._dis = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._dis.setFinestScale(0)
        self._dis.setPatchStride(_DIS_PATCH_STRIDE)
        self._dis.setGradientDescentIterations(_DIS_ITERATION_COUNT)

    def compute_flow(self, earlier: FrameFeatures, later: FrameFeatures) -> FlowResult:
        """Return the backward flow from `later` to `earlier`, which have the same size."""
        half_flow = self._dis.calc(later.half_texture_uint8, earlier.half_texture_uint8, None)
        half_map = half_flow + build_pixel_grid(*later.half_texture.shape)
        backward_map = cv2.resize(2 * half_flow, None, fx=2, fy=2) + build_pixel_grid(*later.texture.shape)
        texture_difference, texture_residual = (
            average_blocks(np.square(cv2.subtract(reference, later.texture)), BLOCK_SIDE)
            for reference in (earlier.texture, warp_image(earlier.texture, backward_map))
        )
        gain = (later.mean_color + _GAIN_REGULARIZER) / (earlier.mean_color + _GAIN_REGULARIZER)
        earlier_rgb = cv2.transform(earlier.half_rgb, np.diag(gain))
        color_difference, color_residual = (
            average_blocks(
                cv2.transform(cv2.absdiff(reference, later.half_rgb), _CHANNEL_MEAN), BLOCK_SIDE // 2
            )
            for reference in (earlier_rgb, warp_image(earlier_rgb, half_map))
        )
        return FlowResult(
            backward_map=backward_map,
            half_backward_map=half_map,
            flow=2 * average_blocks(half_flow, BLOCK_SIDE // 2),
            texture_difference=texture_difference,
            texture_residual=np.minimum(texture_residual, texture_difference),
            color_difference=color_difference,
            color_residual=np.minimum(color_residual, color_difference),
            gain_change=float(np.abs(np.log(gain)).max()),
        )


def average_blocks(image: np.ndarray, side: int) -> np.ndarray:
    """Average-pool `image` over blocks of `side` pixels. `side` divides the height and the width."""
    return cv2.resize(image, (image.shape[1] // side, image.shape[0] // side), interpolation=cv2.INTER_AREA)


def apply_high_pass(gray: np.ndarray) -> np.ndarray:
    """Return `gray` minus its local mean, as float32."""
    return gray.astype(np.float32) - cv2.blur(gray, _HIGH_PASS_KERNEL)


def warp_image(image: np.ndarray, backward_map: np.ndarray) -> np.ndarray:
    """Sample `image` bilinearly at the x and y coordinates in `backward_map` [height, width, 2]."""
    return cv2.remap(image, backward_map, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


@cache
def build_pixel_grid(height: int, width: int) -> np.ndarray:
    """Return the identity map, float32 [height, width, 2]. The array is cached, so do not modify it."""
    return np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
