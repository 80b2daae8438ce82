"""Converts the object detector DETR and the image-text model SigLIP from transformers to ONNX.

The image networks are also quantized to INT8.
"""

import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
from onnxruntime import GraphOptimizationLevel, quantization
from torch import Tensor, nn
from transformers import DetrForObjectDetection, SiglipTextModel, SiglipVisionModel

from tiktok3k.models.loading import IMAGENET_MEAN, IMAGENET_STD, load_frozen_model

_WEIGHT_OPTIONS: dict[str, Any] = {"per_channel": True, "reduce_range": True}
"""7-bit weights: AVX2 adds two products in 16 bits, so 8-bit weights would give results that vary by CPU."""
_CENTER_COLUMNS, _SIZE_COLUMNS = slice(2), slice(2, None)  # of DETR's boxes
_CALIBRATION_IMAGE_COUNT = 12
_CALIBRATION_SHAPE = (320, 192)
_MAX_CALIBRATION_DISK_COUNT = 1500


class _PersonDetectorGraph(nn.Module):
    def __init__(self, model: DetrForObjectDetection) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> Tensor:
        """Map RGB [1, 3, height, width] in 0-255 to [query_count, 5]: left, top, right, bottom, score."""
        mean, std = (torch.from_numpy(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
        output = self.model((batch / 255 - mean) / std)
        scores = output.logits[0].softmax(-1)[:, self.model.config.label2id["person"], None]
        centers, sizes = output.pred_boxes[0, :, _CENTER_COLUMNS], output.pred_boxes[0, :, _SIZE_COLUMNS]
        return torch.cat([centers - sizes / 2, centers + sizes / 2, scores], -1).clamp(0, 1)


class _EncoderGraph(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> Tensor:
        """Map one image or one token sequence to a unit vector [embedding_size]."""
        return nn.functional.normalize(self.model(batch).pooler_output[0], dim=0)


class _CalibrationImages(quantization.CalibrationDataReader):
    """Images of random overlapping disks, whose statistics resemble those of photographs."""

    def __init__(self) -> None:
        self._seeds = iter(range(_CALIBRATION_IMAGE_COUNT))

    def get_next(self) -> dict[str, np.ndarray] | None:
        if (seed := next(self._seeds, None)) is None:
            return None
        rng, image = np.random.default_rng(seed), np.zeros((*_CALIBRATION_SHAPE, 3), np.uint8)
        for index in range(_MAX_CALIBRATION_DISK_COUNT // (1 + seed)):
            center = rng.integers(_CALIBRATION_SHAPE[::-1]).tolist()
            radius = round(max(_CALIBRATION_SHAPE) / (1 + index) ** 0.7)
            cv2.circle(image, center, radius, rng.integers(256, size=3).tolist(), cv2.FILLED, cv2.LINE_AA)
        return {"batch": image.transpose(2, 0, 1)[None].astype(np.float32)}


def convert_person_detector(model_directory: Path, output_path: Path) -> None:
    """Quantize DETR's linear layers dynamically, and its convolutions with calibrated ranges."""
    graph = _PersonDetectorGraph(load_frozen_model(DetrForObjectDetection, model_directory))
    with _export_graph(graph, torch.zeros(1, 3, *_CALIBRATION_SHAPE), {2: "height", 3: "width"}) as path:
        fused_path, quantized_path = path.with_stem("fused"), path.with_stem("quantized")
        _optimize_graph(path, fused_path, GraphOptimizationLevel.ORT_ENABLE_BASIC)  # folds the batch norms
        _quantize_linear_layers(fused_path, path)
        quantization.quantize_static(
            path,
            quantized_path,
            _CalibrationImages(),
            op_types_to_quantize=["Conv", "Relu", "MaxPool"],
            activation_type=quantization.QuantType.QUInt8,
            **_WEIGHT_OPTIONS,
        )
        _optimize_graph(quantized_path, output_path)


def convert_image_encoder(model_directory: Path, output_path: Path) -> None:
    """Convert SigLIP's image encoder, whose input is RGB [1, 3, 224, 224] from -1 to 1."""
    model = load_frozen_model(SiglipVisionModel, model_directory)
    side = model.config.image_size
    with _export_graph(_EncoderGraph(model), torch.zeros(1, 3, side, side)) as path:
        _quantize_linear_layers(path, quantized_path := path.with_stem("quantized"))
        _optimize_graph(quantized_path, output_path)


def convert_text_encoder(model_directory: Path, output_path: Path) -> None:
    """Convert SigLIP's text encoder, whose input is int64 [1, 64]. INT8 would distort its embeddings."""
    model = load_frozen_model(SiglipTextModel, model_directory)
    tokens = torch.ones(1, model.config.max_position_embeddings, dtype=torch.int64)
    with _export_graph(_EncoderGraph(model), tokens) as path:
        shutil.copyfile(path, output_path)


CONVERTERS: dict[str, Callable[[Path, Path], None]] = {
    "detr-person": convert_person_detector,
    "siglip-image": convert_image_encoder,
    "siglip-text": convert_text_encoder,
}


@contextmanager
def _export_graph(
    graph: nn.Module, example: Tensor, dynamic_axes: dict[int, str] | None = None
) -> Iterator[Path]:
    """Yield a temporary float32 ONNX file. Warnings are suppressed until the block ends."""
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                graph.eval(),
                (example,),
                path := Path(directory, "float32.onnx"),
                input_names=["batch"],
                dynamic_axes={"batch": dynamic_axes or {}},
                dynamo=False,  # tracing takes a tenth of the time of torch.export
            )
            yield path
    finally:
        logging.disable(logging.NOTSET)


def _quantize_linear_layers(input_path: Path, output_path: Path) -> None:
    quantization.quantize_dynamic(input_path, output_path, op_types_to_quantize=["MatMul"], **_WEIGHT_OPTIONS)


def _optimize_graph(
    input_path: Path,
    output_path: Path,
    level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
) -> None:
    """Store the graph with fused operators, so that it loads faster. The default `level` suits any CPU."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(output_path)
    onnxruntime.InferenceSession(input_path, options, providers=["CPUExecutionProvider"])
