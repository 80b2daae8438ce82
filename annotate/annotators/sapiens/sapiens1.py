"""The first generation of Meta's Sapiens models: a plain vision transformer and a deconvolution head.

To fuse is to merge the linear layers that have the same input into one matrix product.
"""

import math
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from annotate.annotators.sapiens.fused import (
    PATCH_SIZE,
    FusedNetwork,
    Head,
    HeadLayer,
    Projection,
    TransformerLayer,
)
from tiktok3k.errors import wrap_parse_errors
from tiktok3k.models.layers import compute_attention, convert_to_images, convert_to_tokens
from tiktok3k.models.runtime import Precision, Runtime
from tiktok3k.models.weight_files import read_torchscript

_LAYER_NORM_EPS = 1e-6
_KEY_RENAMES = {
    r"^backbone\.patch_embed\.projection": "embedding.projection",
    r"^backbone\.pos_embed": "embedding.positions",
    r"^backbone\.ln1": "norm",
    r"^backbone\.": "",
    r"\.ln1\.": ".attention_norm.",
    r"\.attn\.qkv\.": ".qkv.",
    r"\.attn\.proj\.": ".attention_output.",
    r"\.ln2\.": ".mlp_norm.",
    r"\.ffn\.layers\.0\.0\.": ".mlp_input.",
    r"\.ffn\.layers\.1\.": ".mlp_output.",
    r"^(decode_)?head\.(final_layer|conv_seg)": "predictor",
    r"^(decode_)?head\.": "",
}
"""Regular expression substitutions from Meta's parameter names to `Sapiens1Network`'s, in order."""


class _PatchEmbedding(nn.Module):
    def __init__(self, width: int, patch_count: int, padding: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(3, width, PATCH_SIZE, PATCH_SIZE, padding)
        self.positions = nn.Parameter(torch.zeros(1, patch_count, width))

    def forward(self, pixels: Tensor) -> Tensor:
        return convert_to_tokens(self.projection(pixels)) + self.positions


class _EncoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_count = 16 if width == 1280 else max(width // 64, 1)  # size 0.6b has 80-channel heads
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(width, _LAYER_NORM_EPS) for _ in range(2))
        self.qkv, self.attention_output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp_input, self.mlp_output = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.head_count, -1)).unbind(2)
        tokens = tokens + self.attention_output(compute_attention(*heads))
        return tokens + self.mlp_output(nn.functional.gelu(self.mlp_input(self.mlp_norm(tokens))))

    def build_fused_layer(self) -> TransformerLayer:
        return TransformerLayer(
            self.head_count,
            norms=(deepcopy(self.attention_norm), deepcopy(self.mlp_norm)),
            attention=(Projection(self.qkv), Projection(self.attention_output)),
            mlp=(Projection(self.mlp_input), Projection(self.mlp_output)),
        )


class Sapiens1Network(nn.Module):
    """Maps normalized pixels [frames, 3, height, width], at 4:3, to [frames, channels, rows, columns].

    Args:
        width: The transformer's hidden size.
        layer_count: The number of transformer layers.
        patch_count: The number of patches per input. There is no class token.
        patch_padding: The zero padding of the patch embedding, in pixels.
        deconv_channels: Output channels of each layer that doubles the resolution.
        conv_channels: Output channels of each 1x1 convolution after those, ending with the predictor's.
    """

    def __init__(
        self,
        width: int,
        layer_count: int,
        patch_count: int,
        patch_padding: int,
        deconv_channels: Sequence[int],
        conv_channels: Sequence[int],
    ) -> None:
        super().__init__()
        aspect_unit_px = math.isqrt(patch_count // (4 * 3)) * PATCH_SIZE
        self.input_size = (4 * aspect_unit_px, 3 * aspect_unit_px)
        self.embedding = _PatchEmbedding(width, patch_count, patch_padding)
        self.layers = nn.Sequential(*(_EncoderLayer(width) for _ in range(layer_count)))
        self.norm = nn.LayerNorm(width, _LAYER_NORM_EPS)
        deconvs = [nn.ConvTranspose2d(*x, 4, 2, 1, bias=False) for x in pairwise([width, *deconv_channels])]
        *convs, self.predictor = (nn.Conv2d(*x, 1) for x in pairwise([deconv_channels[-1], *conv_channels]))
        self.deconv_layers, self.conv_layers = (
            nn.Sequential(
                *(x for conv in group for x in (conv, nn.InstanceNorm2d(conv.out_channels), nn.SiLU()))
            )
            for group in (deconvs, convs)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Run the unfused reference implementation."""
        tokens = self.norm(self.layers(self.embedding(pixels)))
        features = convert_to_images(tokens, pixels.shape[2] // PATCH_SIZE)
        return self.predictor(self.conv_layers(self.deconv_layers(features)))

    def build_fused_network(self, precision: Precision, runtime: Runtime) -> FusedNetwork:
        """Return a faster copy in `precision`, whose linear layers with one input are fused into one."""
        convolutions = [*self.deconv_layers, *self.conv_layers][::3]  # without norms and activations
        head = Head([HeadLayer(deepcopy(x)) for x in convolutions], deepcopy(self.predictor))
        layers = (layer.build_fused_layer() for layer in self.layers if isinstance(layer, _EncoderLayer))
        return FusedNetwork(deepcopy(self.embedding), layers, deepcopy(self.norm), head, precision, runtime)


def load_sapiens1(directory: Path) -> Sapiens1Network:
    """Load the weights of the TorchScript file in `directory`, in float32 on the CPU."""
    path = max(directory.glob("*.pt2"))
    with wrap_parse_errors(path, "delete it and download it again"):
        state_dict, source_code = read_torchscript(path)
        weights = {
            _rename_key(key): tensor for key, tensor in state_dict.items() if "preprocessor" not in key
        }
        # The padding differs by task and is not a tensor, so it is parsed from the traced source code.
        [padding] = set(re.findall(rf"\[{PATCH_SIZE}, {PATCH_SIZE}\], \[(\d+), \d+\]", source_code))
        with torch.device("meta"):
            network = _build_network(weights, int(padding))
        network.load_state_dict(weights, assign=True)
    return network.float().eval().requires_grad_(False)


def _rename_key(key: str) -> str:
    for pattern, replacement in _KEY_RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def _build_network(weights: Mapping[str, Tensor], patch_padding: int) -> Sapiens1Network:
    def list_shapes(pattern: str) -> list[torch.Size]:
        return [tensor.shape for key, tensor in weights.items() if re.fullmatch(pattern, key)]

    _, patch_count, width = weights["embedding.positions"].shape
    return Sapiens1Network(
        width,
        len(list_shapes(r"layers\.\d+\.qkv\.weight")),
        patch_count,
        patch_padding,
        [shape[1] for shape in list_shapes(r"deconv_layers\.\d+\.weight")],
        [*(shape[0] for shape in list_shapes(r"conv_layers\.\d+\.weight")), len(weights["predictor.weight"])],
    )
