"""A faster equivalent of Meta's Sapiens and Sapiens2 vision transformers, for inference.

It is "fused" because linear layers with the same input, such as query, key and value, become one matrix
product. Its convolutional output heads are channels-last. `build_fused_network` of either model copies the
weights into it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiktok3k.models.layers import (
    apply_gated_linear,
    apply_group_norm,
    apply_linear,
    compute_attention,
    convert_to_images,
    convert_to_tokens,
    quantize_rows,
)
from tiktok3k.models.runtime import Precision, Runtime

PATCH_SIZE = 16
_INSTANCE_NORM_EPS = 1e-5
_COS, _SIN = 0, 1  # the first axis of `build_rotary_table`


class Projection(nn.Module):
    """One matrix product in place of several `nn.Linear`s with the same input."""

    weight_scale: Tensor | None

    def __init__(self, *linears: Any, output_scale: Tensor | None = None) -> None:
        super().__init__()
        weight = torch.cat([linear.weight for linear in linears])
        bias = torch.cat([x.weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in linears])
        if output_scale is not None:
            weight, bias = weight * output_scale[:, None], bias * output_scale
        self.weight, self.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
        self.register_buffer("weight_scale", None)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map [..., in_features] to the concatenated outputs of the linear layers."""
        return apply_linear(tokens, self.weight, self.bias, self.weight_scale)


class TransformerLayer(nn.Module):
    """A pre-norm layer. Sapiens2 adds query and key norms, RoPE, grouped-query attention and SwiGLU."""

    def __init__(
        self,
        head_count: int,
        norms: tuple[nn.Module, nn.Module],
        attention: tuple[Projection, Projection],
        mlp: tuple[Projection, Projection],
        query_key_norms: tuple[nn.Module, nn.Module] = (nn.Identity(), nn.Identity()),
    ) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm, self.mlp_norm = norms
        self.qkv, self.attention_output = attention
        self.mlp_input, self.mlp_output = mlp
        self.query_norm, self.key_norm = query_key_norms

    def forward(self, tokens: Tensor, rotary: Tensor | None) -> Tensor:
        """Transform `tokens` [batch, tokens, width]. `rotary` is the output of `build_rotary_table`."""
        heads = self.qkv(self.attention_norm(tokens)).unflatten(-1, (-1, tokens.shape[-1] // self.head_count))
        key_head_count = (heads.shape[2] - self.head_count) // 2
        query, key, value = heads.split([self.head_count, key_head_count, key_head_count], 2)
        query, key = _rotate_heads(self.query_norm(query), rotary), _rotate_heads(self.key_norm(key), rotary)
        tokens = tokens + self.attention_output(compute_attention(query, key, value))

        hidden, projection = self.mlp_norm(tokens), self.mlp_input
        if len(projection.weight) == self.mlp_output.weight.shape[1]:  # no gate
            hidden = F.gelu(projection(hidden))
        else:
            hidden = apply_gated_linear(
                hidden, projection.weight, projection.bias, "silu", projection.weight_scale
            )
        return tokens + self.mlp_output(hidden)


class HeadLayer(nn.Module):
    """A convolution, an optional 2x pixel shuffle, instance normalization and SiLU."""

    def __init__(self, convolution: Any, has_shuffle: bool = False) -> None:
        super().__init__()
        self.convolution, self.has_shuffle = convolution, has_shuffle
        for parameter in convolution.parameters() if has_shuffle else ():
            # From (channel, row, column) to (row, column, channel), so that the shuffle moves whole pixels.
            parameter.data = parameter.data.unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Transform channels-last `images` [batch, channels, height, width]."""
        images = self.convolution(images.to(self.convolution.weight.dtype))
        batch_size, channel_count, height, width = images.shape
        if not self.has_shuffle:
            return F.silu(apply_group_norm(images, channel_count, _INSTANCE_NORM_EPS))
        # Normalization ignores the order of pixels, so it comes first and reads contiguous memory.
        pixels = convert_to_images(convert_to_tokens(images).reshape(batch_size, -1, channel_count // 4), 1)
        pixels = F.silu(apply_group_norm(pixels, channel_count // 4, _INSTANCE_NORM_EPS))
        pixels = convert_to_tokens(pixels).reshape(batch_size, height, width, 2, 2, -1).transpose(2, 3)
        return pixels.reshape(batch_size, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)


class Head(nn.Module):
    """Decodes a feature map. For depth, the output layers stay in float32, which prevents banding."""

    def __init__(self, layers: Sequence[HeadLayer], predictor: Any, scale_head: nn.Module | None = None):
        super().__init__()
        self.layers, self.predictor, self.scale_head = nn.Sequential(*layers), predictor, scale_head
        self.is_depth = predictor.out_channels == 1

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` [batch, width, patch_rows, patch_columns] to [batch, channels, rows, columns]."""
        hidden = self.layers(features)
        if not self.is_depth:
            return self.predictor(hidden.to(features.dtype))
        return (hidden * self.predictor.weight).sum(1, keepdim=True) + self.predictor.bias


class FusedNetwork(nn.Module):
    """Maps normalized pixels [frames, 3, height, width] to [frames, channels, rows, columns].

    It casts its float32 parts to `precision` in place, one layer at a time. If `runtime` compiles, all
    layers of one shape share a compiled graph, in all networks.
    """

    def __init__(
        self,
        embedding: nn.Module,
        layers: Iterable[TransformerLayer],
        norm: nn.Module,
        head: Head,
        precision: Precision,
        runtime: Runtime,
        rotary: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.embedding, self.norm, self.head, self.rotary = embedding, norm, head, rotary
        self.layers = nn.ModuleList(_cast_module(layer, precision) for layer in layers)
        for module in (embedding, norm, head.layers, *([] if head.is_depth else [head.predictor])):
            _cast_module(module, precision)
        self._dtype = next(norm.parameters()).dtype
        self._run_layer: Callable[..., Tensor] = runtime.compile_function(TransformerLayer.forward)
        self._run_head = runtime.compile_function(Head.forward)

    def forward(self, pixels: Tensor) -> Tensor:
        """Run the backbone on the whole batch, and the head on one frame at a time."""
        tokens = self.embedding(pixels.to(self._dtype)).contiguous()
        for layer in self.layers:
            tokens = self._run_layer(layer, tokens, self.rotary)
        row_count, column_count = pixels.shape[2] // PATCH_SIZE, pixels.shape[3] // PATCH_SIZE
        features = convert_to_images(self.norm(tokens[:, -row_count * column_count :]), row_count)
        # At the head's resolution, one frame saturates a GPU and takes up to 1 GB.
        output = torch.cat([self._run_head(self.head, frame) for frame in features.split(1)])
        if self.head.scale_head is None:
            return output
        # `scale_head` predicts one scale per frame, by which depth is divided.
        return output / self.head.scale_head(features.float())[..., None, None]


def build_rotary_table(cos: Tensor, sin: Tensor, prefix_count: int) -> Tensor:
    """Stack the rotary position embedding's `cos` and `sin` [patches, head_dim] as [2, tokens, 1, head_dim].

    The first `prefix_count` tokens are not rotated. The sines include the sign of the rotation.
    """
    first_half, second_half = sin.chunk(2, -1)
    padding = (0, 0, prefix_count, 0)
    tables = F.pad(cos, padding, value=1), F.pad(torch.cat([-first_half, second_half], -1), padding)
    return torch.stack(tables)[:, :, None]


def _cast_module(module: nn.Module, precision: Precision) -> nn.Module:
    """With FP8, projections are quantized and everything else is bfloat16."""
    for child in module.modules() if precision == "float8" else ():
        if isinstance(child, Projection):
            child.weight.data, child.weight_scale = quantize_rows(child.weight.data)
    dtype = torch.bfloat16 if precision == "float8" else getattr(torch, precision)
    for parameter in module.parameters():
        if parameter.dtype == torch.float32:
            layout = torch.channels_last if parameter.ndim == 4 else torch.preserve_format
            parameter.data = parameter.data.to(dtype, memory_format=layout)
    return module


def _rotate_heads(heads: Tensor, rotary: Tensor | None) -> Tensor:
    if rotary is None:
        return heads
    swapped = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return (heads * rotary[_COS] + swapped * rotary[_SIN]).to(heads.dtype)
