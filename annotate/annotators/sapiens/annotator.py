"""Batched inference with Meta's Sapiens models. Each frame is copied to the GPU once for all networks.

There is one network for each task: `skeleton` (keypoints), `seg` (body parts), `depth` and `normal`. A task's
prediction is the postprocessed field of `FrameAnnotations` with that name. A fused network is a faster copy,
in which linear layers with the same input are one matrix product.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from annotate.annotators.sapiens.geometry import tighten_boxes
from annotate.annotators.sapiens.precision import ERROR_LIMITS, ERROR_UNITS, compute_prediction_error
from annotate.annotators.sapiens.processor import Network, Processor
from annotate.annotators.sapiens.subject_mask import remove_bystanders
from tiktok3k.body.annotations import FrameAnnotations
from tiktok3k.diagnostics.timing import add_section_seconds, time_section
from tiktok3k.errors import require
from tiktok3k.models.runtime import Precision, Runtime
from tiktok3k.prefetch import prefetch_items
from tiktok3k.video.frame import YuvImage

logger = logging.getLogger(__name__)

CHECK_FRAME_COUNT = 4
"""The number of frames on which precisions are selected and outputs are validated."""
_GPU_BATCH_SIZE = 4
_DECODED_BATCH_COUNT, _QUEUED_BATCH_COUNT = 3, 2


class _Frame(NamedTuple):
    image: YuvImage
    rgb: np.ndarray
    box: np.ndarray


@dataclass(frozen=True)
class _Batch:
    frames: list[_Frame]
    predictions: dict[str, Tensor]
    is_finite: dict[str, Tensor]
    events: list[torch.cuda.Event]
    """On a GPU, recorded before and after the batch. The tensors are valid after the second."""


class SapiensAnnotator:
    """Loads its networks on the first call, and selects the precision of each on that call's first frames.

    Args:
        loaders: For each task, a function that loads its `Sapiens1Network` or `Sapiens2Network`.
        generation: 1 for Sapiens, 2 for Sapiens2.
        runtime: The device, and whether to compile.
        batch_size: Frames per forward pass. It halves when GPU memory runs out.
        precisions: The precisions to try before float32, in order. Defaults to the device's 16-bit ones.
        error_limits: For each task, the largest accepted error against float32.
    """

    processor: Processor

    def __init__(
        self,
        loaders: Mapping[str, Callable[[], Any]],
        generation: int,
        runtime: Runtime,
        batch_size: int | None = None,
        precisions: Sequence[Precision] | None = None,
        error_limits: Mapping[str, float] = ERROR_LIMITS,
    ) -> None:
        # Segmentation runs first: its mask tightens the pose crop, and selects the pixels that are checked.
        self.loaders = dict(sorted(loaders.items(), key=lambda item: item[0] != "seg"))
        self.generation, self.runtime = generation, runtime
        self.batch_size = batch_size or (_GPU_BATCH_SIZE if runtime.device.type == "cuda" else 1)
        self.networks: dict[str, Network] = {}
        self.precisions: dict[str, Precision] = {}
        self._candidates = runtime.list_reduced_precisions("bfloat16") if precisions is None else precisions
        self._error_limits = error_limits

    def __call__(
        self, frames: Iterable[YuvImage], boxes: np.ndarray
    ) -> Iterator[tuple[YuvImage, FrameAnnotations]]:
        """Yield each frame of one clip with its annotations. `boxes` [frames, 4] loosely bound the dancer.

        Decoding, batch submission and postprocessing each run on a background thread.
        """
        inputs = (_Frame(image, image.rgb, box) for image, box in zip(frames, boxes, strict=False))
        first_frames = [] if self.networks else list(islice(inputs, CHECK_FRAME_COUNT))
        if first_frames:
            self._load_networks(first_frames)
        decoded_frames = prefetch_items(chain(first_frames, inputs), _DECODED_BATCH_COUNT * self.batch_size)
        batches = prefetch_items(self._launch_batches(decoded_frames), _QUEUED_BATCH_COUNT)
        yield from prefetch_items(chain.from_iterable(map(self._collect_batch, batches)), self.batch_size)

    @torch.inference_mode()
    def predict_tasks(self, frames: Tensor, boxes: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return each task's predictions and whether they are finite, as `Processor.predict_task` does."""
        predictions, is_finite = {}, {}
        for task, network in self.networks.items():
            predictions[task], is_finite[task] = self.processor.predict_task(task, network, frames, boxes)
            boxes = tighten_boxes(boxes, predictions[task] > 0) if task == "seg" else boxes
        return predictions, is_finite

    def _load_networks(self, frames: list[_Frame]) -> None:
        networks, mask = {}, None
        rgb, boxes = self._upload_frames(frames)
        for task in self.loaders:
            networks[task], self.precisions[task], expected = self._select_network(task, rgb, boxes, mask)
            if task == "seg" and expected is not None:
                mask = expected > 0
                boxes = tighten_boxes(boxes, mask)
        self.networks = networks
        logger.info("Precision: %s", ", ".join(" ".join(item) for item in self.precisions.items()))

    def _select_network(
        self, task: str, frames: Tensor, boxes: Tensor, mask: Tensor | None
    ) -> tuple[Network, Precision, Tensor | None]:
        """Return the fastest network within the error limit, its precision, and any float32 output."""
        model = self.loaders[task]().to(self.runtime.device)
        self.processor = Processor(self.generation, model.input_size, self.runtime.device)
        reference = partial(_run_in_float32, model)
        expected = self._predict_in_batches(task, reference, frames, boxes) if self._candidates else None
        if expected is None:
            return reference, "float32", None
        for precision in self._candidates:
            network = partial(self._run_padded, model.build_fused_network(precision, self.runtime))
            actual = self._predict_in_batches(task, network, frames, boxes)
            error = math.inf if actual is None else compute_prediction_error(task, actual, expected, mask)
            logger.debug("%s in %s: error %.3g %s", task, precision, error, ERROR_UNITS[task])
            if error <= self._error_limits[task]:
                return network, precision, expected
            del network
        logger.warning("%s exceeds its error limit in %s; float32 is several times slower", task, precision)
        return reference, "float32", expected

    @torch.inference_mode()
    def _predict_in_batches(
        self, task: str, network: Network, frames: Tensor, boxes: Tensor
    ) -> Tensor | None:
        """Return the predictions of `frames`, or None if the output contains NaN or Inf."""
        while True:
            batches = zip(frames.split(self.batch_size), boxes.split(self.batch_size), strict=True)
            try:
                results = [self.processor.predict_task(task, network, *batch) for batch in batches]
            except torch.OutOfMemoryError:
                self._halve_batch_size()
                continue
            predictions, is_finite = zip(*results, strict=True)
            return torch.cat(predictions) if all(is_finite) else None

    def _halve_batch_size(self) -> None:
        require(self.batch_size > 1, "out of GPU memory at batch_size=1; choose a smaller --size")
        self.batch_size //= 2
        logger.warning("out of GPU memory; retrying with batch_size=%d", self.batch_size)

    def _run_padded(self, network: Network, pixels: Tensor) -> Tensor:
        """Pad the input of a compiled network to `batch_size`, because a new size triggers recompilation."""
        padding = self.batch_size - len(pixels) if self.runtime.compiled else 0
        if padding <= 0:
            return network(pixels)
        return network(torch.cat([pixels, pixels[-1:].expand(padding, -1, -1, -1)]))[: len(pixels)]

    def _launch_batches(self, frames: Iterator[_Frame]) -> Iterator[_Batch]:
        pending_frames: list[_Frame] = []
        while pending_frames := pending_frames + list(
            islice(frames, max(self.batch_size - len(pending_frames), 0))
        ):
            try:
                batch = self._launch_batch(pending_frames[: self.batch_size])
            except torch.OutOfMemoryError:
                self._halve_batch_size()
                continue
            yield batch
            pending_frames = pending_frames[len(batch.frames) :]

    def _launch_batch(self, frames: list[_Frame]) -> _Batch:
        """On a GPU, enqueue inference and the device-to-host copy without synchronizing."""
        if self.runtime.device.type != "cuda":
            with time_section("inference"):
                return _Batch(frames, *self.predict_tasks(*self._upload_frames(frames)), events=[])
        start_event, end_event = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
        inputs = self._upload_frames(frames)
        start_event.record()
        predictions, is_finite = (
            {task: tensor.to("cpu", non_blocking=True) for task, tensor in tensors.items()}
            for tensors in self.predict_tasks(*inputs)
        )
        end_event.record()
        return _Batch(frames, predictions, is_finite, [start_event, end_event])

    def _collect_batch(self, batch: _Batch) -> Iterator[tuple[YuvImage, FrameAnnotations]]:
        if batch.events:
            start_event, end_event = batch.events
            end_event.synchronize()
            add_section_seconds("inference", start_event.elapsed_time(end_event) / 1000)
        for task, is_finite in batch.is_finite.items():
            require(
                is_finite,
                f"{task} output contains NaN or Inf (device={self.runtime.device}, "
                f"precision={self.precisions[task]}); try --precision float32",
            )
        for index, (image, rgb, box) in enumerate(batch.frames):
            with time_section("postprocess"):
                arrays = {task: tensor[index].numpy() for task, tensor in batch.predictions.items()}
                keypoints = arrays.pop("skeleton").copy()
                annotations = replace(FrameAnnotations.create_empty(keypoints, rgb.shape[:2]), **arrays)
                annotations = replace(annotations, seg=remove_bystanders(annotations.seg, keypoints, box))
            yield image, annotations

    def _upload_frames(self, frames: Sequence[_Frame]) -> tuple[Tensor, Tensor]:
        """Return uint8 [frames, 3, height, width] and float32 boxes [frames, 4], on the device."""
        device = self.runtime.device
        rgb = torch.from_numpy(np.stack([frame.rgb for frame in frames]))
        boxes = torch.from_numpy(np.stack([frame.box for frame in frames])).float()
        if device.type == "cuda":
            rgb, boxes = (tensor.pin_memory().to(device, non_blocking=True) for tensor in (rgb, boxes))
        return rgb.permute(0, 3, 1, 2).contiguous(), boxes


def _run_in_float32(network: Network, pixels: Tensor) -> Tensor:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return torch.cat([network(frame) for frame in pixels.split(1)])
