"""Loads transformers' Sapiens2 models, and converts them to the faster equivalent `FusedNetwork`.

Sapiens2 is Meta's human vision transformer, with one model per task: `skeleton` (keypoints), `seg` (body
parts), `depth` and `normal`. A point map has the 3D coordinates X, Y and Z of every pixel.
"""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from annotate.annotators.sapiens.fused import (
    FusedNetwork,
    Head,
    HeadLayer,
    Projection,
    TransformerLayer,
    build_rotary_table,
)
from tiktok3k.models.loading import load_frozen_model
from tiktok3k.models.runtime import Precision, Runtime

MODEL_CLASSES = {
    "skeleton": "Sapiens2ForPoseEstimation",
    "seg": "Sapiens2ForSemanticSegmentation",
    "depth": "Sapiens2ForPointmapEstimation",
    "normal": "Sapiens2ForNormalEstimation",
}
_Z_CHANNEL = slice(2, None)  # of a point map
_INPUT_SIZE = (1024, 768)
"""The height and width that every published model was trained at."""


class Sapiens2Network(nn.Module):
    """Wraps the transformers model for `task`. Depth is the point map's Z channel divided by its scale."""

    def __init__(self, model: Any, task: str) -> None:
        super().__init__()
        self.model, self._task = model, task
        size = model.config.image_size
        self.input_size: tuple[int, int] = _INPUT_SIZE if isinstance(size, int) else tuple(size)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map normalized pixels [frames, 3, height, width] to [frames, channels, rows, columns]."""
        output = self.model(pixels)
        if self._task != "depth":
            return output[0]
        depth = output.pointmaps[:, _Z_CHANNEL]
        return depth if output.scales is None else depth / output.scales[..., None, None]

    def build_fused_network(self, precision: Precision, runtime: Runtime) -> FusedNetwork:
        """Return a faster copy in `precision`, whose linear layers with one input are fused into one."""
        backbone, config = self.model.model, self.model.config
        # The attribute name of the rotary position embedding varies between versions of transformers.
        [rotary] = (module for module in backbone.children() if hasattr(module, "inv_freq"))
        cos, sin = rotary(torch.empty(0, 3, *self.input_size, device=self.model.device))
        return FusedNetwork(
            deepcopy(backbone.embeddings),
            (_fuse_layer(layer, config.num_attention_heads) for layer in backbone.model.layer),
            _copy_norm(backbone.norm),
            self._build_head(),
            precision,
            runtime,
            build_rotary_table(cos, sin, 1 + config.num_register_tokens),
        )

    def _build_head(self) -> Head:
        head, scale_head = deepcopy(self.model.decode_head), None
        layers = [
            HeadLayer(layer.convolution, isinstance(layer.pixel_shuffle, nn.PixelShuffle))
            for layer in (head.input_conv, *head.upsample_layers, *head.conv_layers)
            if not isinstance(layer, nn.Identity)
        ]
        if self._task == "depth":
            head.predictor.out_channels = 1
            for parameter in head.predictor.parameters():
                parameter.data = parameter.data[_Z_CHANNEL].clone()
            if not isinstance(self.model.scale_head, nn.Identity):
                scale_head = deepcopy(self.model.scale_head)
        return Head(layers, head.predictor, scale_head)


def load_sapiens2(directory: Path, task: str) -> Sapiens2Network:
    """Load the model for `task`, one of `MODEL_CLASSES`, in float32 on the CPU."""
    model_class = getattr(transformers, MODEL_CLASSES[task])
    return Sapiens2Network(load_frozen_model(model_class, directory, dtype=torch.float32), task)


def _fuse_layer(layer: Any, head_count: int) -> TransformerLayer:
    attention, mlp = layer.attention, layer.mlp
    return TransformerLayer(
        head_count,
        norms=(_copy_norm(layer.norm1), _copy_norm(layer.norm2)),
        attention=(
            Projection(attention.q_proj, attention.k_proj, attention.v_proj),
            Projection(attention.o_proj, output_scale=layer.layer_scale1.lambda1),
        ),
        mlp=(Projection(mlp.up_proj, mlp.gate_proj), Projection(mlp.down_proj)),
        query_key_norms=(_copy_norm(attention.q_norm), _copy_norm(attention.k_norm)),
    )


def _copy_norm(norm: Any) -> nn.Module:
    if isinstance(norm, nn.Identity):
        return norm
    copy = nn.RMSNorm(len(norm.weight), norm.variance_epsilon)
    copy.weight = nn.Parameter(norm.weight.clone(), False)
    return copy
