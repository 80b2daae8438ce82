"""Per-frame metrics of a generated frame against a real one, both uint8 [height, width, 3].

They follow DisCo (Wang et al., 2024), the paper whose evaluation code is the common baseline.
"""

import cv2
import numpy as np
from PIL import Image

IDENTICAL_PSNR_DB = 100.0
"""Reported in place of infinity."""
_SSIM_WINDOW_SIDE = 7
_SSIM_MEAN_CONSTANT, _SSIM_VARIANCE_CONSTANT = (0.01 * 255) ** 2, (0.03 * 255) ** 2
"""C1 and C2 of Wang et al. (2004), which keep the two ratios stable near zero."""


def center_crop_and_resize(frame: np.ndarray, size: int) -> np.ndarray:
    """Crop the center square and resize it to `size` pixels with Pillow's bilinear filter, as DisCo does."""
    height, width = frame.shape[:2]
    side = min(height, width)
    square = frame[(height - side) // 2 :, (width - side) // 2 :][:side, :side]
    return np.asarray(Image.fromarray(square).resize((size, size), Image.Resampling.BILINEAR))


def compute_frame_metrics(real: np.ndarray, generated: np.ndarray) -> dict[str, float]:
    """Return PSNR, L1, SSIM and the legacy variants, which reproduce bugs of DisCo's code.

    `legacy_psnr` squares in uint8, which overflows. `legacy_l1` divides by the pixel count twice.
    """
    difference = cv2.absdiff(real, generated)
    mean_error = cv2.norm(difference, cv2.NORM_L1) / difference.size
    grayscale_frames = [np.asarray(Image.fromarray(frame).convert("L")) for frame in (real, generated)]
    return {
        "psnr": _convert_mse_to_psnr(cv2.norm(difference, cv2.NORM_L2SQR) / difference.size),
        "l1": mean_error / 255,
        "ssim": compute_ssim(*grayscale_frames),
        "legacy_psnr": _convert_mse_to_psnr(cv2.norm(difference * difference, cv2.NORM_L1) / difference.size),
        "legacy_l1": mean_error / (real.shape[0] * real.shape[1]),
    }


def compute_ssim(first: np.ndarray, second: np.ndarray) -> float:
    """Return the SSIM of two uint8 [height, width] images, as scikit-image defines it by default.

    That is the mean over all 7x7 windows inside the image, with uniform weights and sample variances.
    The window sums are exact in int32, which is several times as fast as filtering in float64.
    """
    x, y = first.astype(np.int32), second.astype(np.int32)
    sum_x, sum_y, sum_squares, sum_products = map(_sum_windows, (x, y, x * x + y * y, x * y))
    n = _SSIM_WINDOW_SIDE**2
    # These two are n² times the terms of the means, and the next two n (n - 1) times those of the variances.
    mean_products, mean_squares = 2 * sum_x * sum_y, sum_x * sum_x + sum_y * sum_y
    covariances, variances = 2 * n * sum_products - mean_products, n * sum_squares - mean_squares
    luminance = _divide_with_offset(mean_products, mean_squares, n * n * _SSIM_MEAN_CONSTANT)
    structure = _divide_with_offset(covariances, variances, n * (n - 1) * _SSIM_VARIANCE_CONSTANT)
    return float((luminance * structure).mean(dtype=np.float64))


def _sum_windows(image: np.ndarray) -> np.ndarray:
    margin = _SSIM_WINDOW_SIDE // 2
    sums = cv2.boxFilter(image, -1, (_SSIM_WINDOW_SIDE, _SSIM_WINDOW_SIDE), normalize=False)
    return sums[margin:-margin, margin:-margin]


def _divide_with_offset(numerator: np.ndarray, denominator: np.ndarray, offset: float) -> np.ndarray:
    return (numerator.astype(np.float32) + offset) / (denominator.astype(np.float32) + offset)


def _convert_mse_to_psnr(mse: float) -> float:
    return float(10 * np.log10(255**2 / mse)) if mse else IDENTICAL_PSNR_DB
