"""Preprocessing and postprocessing around one Sapiens network, on the device of the input frames.

A task is what a network predicts: `skeleton` (keypoints), `seg` (body-part ids), `depth` or `normal`. Sapiens
is a family of human vision models from Meta. To letterbox is to scale a frame to fit, and pad the rest.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from annotate.annotators.sapiens import geometry
from tiktok3k.body import parts
from tiktok3k.models.loading import IMAGENET_MEAN, IMAGENET_STD

Network = Callable[[Tensor], Tensor]
"""Maps normalized float32 [frames, 3, height, width] to [frames, channels, rows, columns]."""


class Processor:
    """Pre- and postprocessing for Sapiens `generation` 1 or 2, with an input of `size` (height, width)."""

    def __init__(self, generation: int, size: tuple[int, int], device: torch.device) -> None:
        self.size, self._is_sapiens2 = size, generation == 2
        self._mean, self._std = (
            torch.tensor(255 * x, device=device).view(3, 1, 1) for x in (IMAGENET_MEAN, IMAGENET_STD)
        )
        # The first generation has no class for glasses.
        part_ids = [index for name, index in parts.INDEX.items() if self._is_sapiens2 or name != "eyeglass"]
        self._part_ids = torch.tensor(part_ids, dtype=torch.uint8, device=device)

    def predict_task(
        self, task: str, network: Network, frames: Tensor, boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run `network` on uint8 `frames` [frames, 3, height, width], whose dancer is in `boxes` [frames, 4].

        Returns:
            The field `task` of `FrameAnnotations` for each frame, and whether the output was finite.
        """
        shape = (frames.shape[2], frames.shape[3])
        region = (..., slice(None), slice(None))
        if task == "skeleton":
            origins, crop_sizes = geometry.compute_pose_crops(boxes, self.size)
            pixels = geometry.crop_frames(frames.float(), origins, crop_sizes, self.size, self._is_sapiens2)
        elif task == "seg" or not self._is_sapiens2:
            pixels = geometry.resize_frames(frames, self.size, antialias=self._is_sapiens2)
        else:
            region = (..., *geometry.compute_letterbox(shape, self.size))
            pixels = frames.new_zeros(len(frames), 3, *self.size)
            pixels[region] = geometry.resize_frames(frames, pixels[region].shape[2:], antialias=True)
        output = network((pixels - self._mean) / self._std)[region]
        is_finite = output.sum(dtype=torch.float32).isfinite()
        if task == "skeleton":
            return geometry.decode_heatmaps(output, origins, crop_sizes), is_finite
        if task == "seg":
            return self._part_ids[geometry.resize_maps(output.float(), shape).argmax(1)], is_finite
        if task == "depth":
            # The first generation's nearest point is 0, which stored depth reserves for the background.
            return geometry.resize_maps(output, shape)[:, 0] + (not self._is_sapiens2), is_finite
        normals = F.normalize(output.float()) if self._is_sapiens2 else output.float()
        normals = F.normalize(geometry.resize_maps(normals, shape))
        # From [-1, 1] to [0, 255]. The extra 0.5 makes truncation round.
        return (normals * 127.5 + 128).permute(0, 2, 3, 1).to(torch.uint8).contiguous(), is_finite
