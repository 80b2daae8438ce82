"""Batched resizing, cropping and heatmap decoding for Meta's Sapiens, without host-device synchronization.

Boxes are left, top, right and bottom in pixels. To letterbox is to scale a frame to fit, and pad the rest.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from tiktok3k.body.keypoints import X_COLUMN, Y_COLUMN
from tiktok3k.vision.boxes import BOTTOM_RIGHT, TOP_LEFT

_POSE_CROP_SCALE = 1.25
"""The size of the keypoint network's crop, relative to the person's box."""
_MIN_TIGHT_BOX_RATIO = 0.2
_BLUR_SIGMA, _BLUR_RADIUS = 2.0, 5
_LOG_INPUT_RANGE = (1e-3, 50)
"""Heatmap values are clamped to this before their logarithm is taken."""


def resize_frames(frames: Tensor, size: Sequence[int], antialias: bool) -> Tensor:
    """Resize uint8 `frames` [frames, 3, height, width] to `size` (height, width).

    Rounding matches transformers' processor with `antialias`, and Meta's Sapiens scripts without it.
    """
    return resize(frames, list(size)) if antialias else resize_maps(frames.float(), size).round()


def resize_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `maps` [frames, channels, rows, columns] bilinearly to `size` (height, width)."""
    return maps if maps.shape[2:] == tuple(size) else F.interpolate(maps, tuple(size), mode="bilinear")


def compute_letterbox(frame_size: tuple[int, int], input_size: tuple[int, int]) -> tuple[slice, slice]:
    """Return the rows and columns of the input that a letterboxed frame covers. Sizes are (height, width)."""
    (frame_height, frame_width), (input_height, input_width) = frame_size, input_size
    scale = min(input_height / frame_height, input_width / frame_width)
    height, width = int(frame_height * scale), int(frame_width * scale)
    top, left = (input_height - height) // 2, (input_width - width) // 2
    return slice(top, top + height), slice(left, left + width)


def tighten_boxes(boxes: Tensor, mask: Tensor) -> Tensor:
    """Shrink `boxes` [frames, 4] to the part of `mask` [frames, height, width] inside them.

    A box is unchanged if a side would shrink to `_MIN_TIGHT_BOX_RATIO` of its length or less.
    """
    y, x = (torch.arange(length, device=mask.device) for length in mask.shape[1:])
    left, top, right, bottom = boxes[..., None].unbind(1)
    mask = mask & ((x >= left) & (x <= right))[:, None] & ((y >= top) & (y <= bottom))[:, :, None]
    axes = [(mask.any(1), x), (mask.any(2), y)]
    starts = [torch.where(is_occupied, indices, len(indices)).amin(1) for is_occupied, indices in axes]
    ends = [torch.where(is_occupied, indices + 1, 0).amax(1) for is_occupied, indices in axes]
    tight_boxes = torch.stack([*starts, *ends], -1).float()
    is_valid = _compute_box_sizes(tight_boxes) > _MIN_TIGHT_BOX_RATIO * _compute_box_sizes(boxes)
    return torch.where(is_valid.all(1, keepdim=True), tight_boxes, boxes)


def compute_pose_crops(boxes: Tensor, input_size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the (x, y) origins and (width, height) of crops around `boxes`, at the input's aspect ratio."""
    input_height, input_width = input_size
    widths, heights = (_compute_box_sizes(boxes).clamp(min=1) * _POSE_CROP_SCALE).unbind(1)
    heights = torch.maximum(heights, widths * input_height / input_width)
    crop_sizes = torch.stack([heights * input_width / input_height, heights], -1)
    return (boxes[:, TOP_LEFT] + boxes[:, BOTTOM_RIGHT] - crop_sizes) / 2, crop_sizes


def crop_frames(
    frames: Tensor, origins: Tensor, crop_sizes: Tensor, input_size: tuple[int, int], bicubic: bool
) -> Tensor:
    """Resample crops of float `frames` to `input_size`. Sapiens2 expects `bicubic` for upscaled crops."""
    input_height, input_width = input_size

    def compute_grid_axis(axis: int, sample_count: int, pixel_count: int) -> Tensor:
        steps = torch.linspace(0, 1, sample_count, device=frames.device)
        return 2 * (origins[:, axis, None] + crop_sizes[:, axis, None] * steps) / (pixel_count - 1) - 1

    x = compute_grid_axis(X_COLUMN, input_width, frames.shape[3])
    y = compute_grid_axis(Y_COLUMN, input_height, frames.shape[2])
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1)
    bilinear_crops = F.grid_sample(frames, grid, "bilinear", align_corners=True)
    if not bicubic:
        return bilinear_crops
    crop_widths, crop_heights = crop_sizes.unbind(1)
    is_upscaled = (crop_widths <= input_width - 1) & (crop_heights <= input_height - 1)
    bicubic_crops = F.grid_sample(frames, grid, "bicubic", align_corners=True)
    return torch.where(is_upscaled.view(-1, 1, 1, 1), bicubic_crops, bilinear_crops)


def decode_heatmaps(heatmaps: Tensor, origins: Tensor, crop_sizes: Tensor) -> Tensor:
    """Convert `heatmaps` [frames, keypoints, rows, columns] to [frames, keypoints, 3] of x, y, confidence.

    Each peak is refined by one Newton step on the log of the blurred heatmap, as in DarkPose (Zhang et al.,
    2020). That step reads a 3x3 neighborhood, so the blur is computed only there.
    """
    row_count, column_count = heatmaps.shape[2:]
    # Two short reductions read channels-last memory far faster than one long one.
    row_maxima, peak_columns = heatmaps.max(3)
    scores, y = row_maxima.float().max(2)
    x = peak_columns.gather(2, y[..., None])[..., 0]
    y_indices, y_weights = _compute_blur_taps(y, row_count)
    x_indices, x_weights = _compute_blur_taps(x, column_count)
    frame_indices, keypoint_indices = (torch.arange(count, device=y.device) for count in y.shape)
    patches = heatmaps[
        frame_indices.view(-1, 1, 1, 1),
        keypoint_indices.view(-1, 1, 1),
        y_indices[..., None],
        x_indices[:, :, None],
    ]
    blurred = y_weights @ patches.float() @ x_weights.mT  # [frames, keypoints, 3, 3]
    blurred = blurred * (scores / blurred.amax((2, 3)).clamp(min=1e-9))[..., None, None]
    log_values = blurred.clamp(*_LOG_INPUT_RANGE).log().permute(2, 3, 0, 1)
    (up_left, up, _), (left, center, right), (_, down, down_right) = log_values
    dx, dy = (right - left) / 2, (down - up) / 2
    dxx, dyy = right - 2 * center + left, down - 2 * center + up
    dxy = (down_right + up_left - 2 * center - dxx - dyy) / 2
    step = torch.stack([dyy * dx - dxy * dy, dxx * dy - dxy * dx], -1) / (dxx * dyy - dxy * dxy)[..., None]
    step_x, step_y = step.nan_to_num(0).clamp(-_BLUR_RADIUS, _BLUR_RADIUS).unbind(-1)  # unbounded if flat
    normalized = torch.stack([(x - step_x) / (column_count - 1), (y - step_y) / (row_count - 1)], -1)
    return torch.cat([origins[:, None] + normalized * crop_sizes[:, None], scores.clamp(0, 1)[..., None]], -1)


def _compute_box_sizes(boxes: Tensor) -> Tensor:
    return boxes[:, BOTTOM_RIGHT] - boxes[:, TOP_LEFT]


def _compute_blur_taps(peaks: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return indices [..., taps] and weights [..., 3, taps] that blur before, at and after each peak."""
    taps = peaks[..., None] + torch.arange(-_BLUR_RADIUS - 1, _BLUR_RADIUS + 2, device=peaks.device)
    indices = taps.clamp(0, length - 1)
    distance = taps[..., None, :] - indices[..., _BLUR_RADIUS : _BLUR_RADIUS + 3, None]
    is_used = (distance.abs() <= _BLUR_RADIUS) & (taps == indices)[..., None, :]  # the map is zero-padded
    return indices, torch.exp(-(distance**2) / (2 * _BLUR_SIGMA**2)) * is_used
