"""Operations that Meta's Sapiens vision transformers and Stable Video Diffusion share.

Images are [batch, channels, height, width], in `torch.channels_last` memory format.
"""

import os
from importlib.util import find_spec
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

if find_spec("triton"):  # CPU builds of torch come without it
    from tiktok3k.models.kernels import run_gated_linear

Activation = Literal["gelu", "silu"]

USE_TRITON_KERNEL = os.environ.get("TIKTOK3K_TRITON_KERNEL") == "1"
"""The kernel is opt-in because its speed has not been measured on a GPU."""
_FLOAT8_MAX = torch.finfo(torch.float8_e4m3fn).max
_MIN_ROW_MAGNITUDE = 1e-12
_HOPPER_MAJOR = 9
"""The major compute capability of the H100 and H200."""


def apply_group_norm(
    images: Tensor, group_count: int, eps: float, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Compute `F.group_norm`. When compiled, keep the channels-last layout, which torch's would transpose."""
    if not torch.compiler.is_compiling():
        return F.group_norm(images, group_count, weight, bias, eps)
    pixels = convert_to_tokens(images).float()  # [batch, pixels, channels]
    batch_size, _, channel_count = pixels.shape
    mean, mean_square = (
        moment.mean(1).view(batch_size, group_count, -1).mean(-1, keepdim=True)  # [batch, groups, 1]
        for moment in (pixels, pixels * pixels)
    )
    scale = ((mean_square - mean * mean).clamp(min=0) + eps).rsqrt()
    scale = scale.expand(-1, -1, channel_count // group_count)
    if weight is not None:
        scale = scale * weight.view(group_count, -1)
    shift = -mean * scale if bias is None else bias.view(group_count, -1) - mean * scale
    return images * scale.reshape(batch_size, -1, 1, 1) + shift.reshape(batch_size, -1, 1, 1)


def apply_linear(tokens: Tensor, weight: Tensor, bias: Tensor, weight_scale: Tensor | None = None) -> Tensor:
    """Compute `F.linear`. With `weight_scale`, `weight` is from `quantize_rows` and the product is in FP8."""
    if weight_scale is None:
        return F.linear(tokens, weight, bias)
    rows, row_scale = quantize_rows(tokens.flatten(0, -2))
    # `F.scaled_mm` is the public name of this, but torch 2.11 cannot compile it.
    output = torch._scaled_mm(
        rows, weight.T, row_scale, weight_scale.T, bias, out_dtype=bias.dtype, use_fast_accum=True
    )
    return output.unflatten(0, tokens.shape[:-1])


def apply_gated_linear(
    tokens: Tensor, weight: Tensor, bias: Tensor, activation: Activation, weight_scale: Tensor | None = None
) -> Tensor:
    """Compute `value * activation(gate)`, where `weight` stacks the projections of value and gate."""
    if _can_run_kernel(tokens, weight):
        rows = tokens.flatten(0, -2)
        rows, row_scale = (rows.to(weight.dtype), None) if weight_scale is None else quantize_rows(rows)
        output = run_gated_linear(rows, weight, bias, activation == "gelu", row_scale, weight_scale)
        return output.unflatten(0, tokens.shape[:-1])
    value, gate = apply_linear(tokens, weight, bias, weight_scale).chunk(2, -1)
    return value * (F.gelu(gate) if activation == "gelu" else F.silu(gate))


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return `matrix` in FP8, and the float32 [rows, 1] scale that restores it."""
    scale = matrix.abs().amax(1, keepdim=True).float().clamp(min=_MIN_ROW_MAGNITUDE) / _FLOAT8_MAX
    return (matrix * scale.reciprocal()).to(torch.float8_e4m3fn), scale


def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend over [batch, tokens, heads, head_dim] tensors. Return [batch, tokens, heads * head_dim]."""
    is_grouped = key.shape[2] != query.shape[2]
    output = F.scaled_dot_product_attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), enable_gqa=is_grouped
    )
    return output.transpose(1, 2).flatten(2)


def convert_to_tokens(images: Tensor) -> Tensor:
    """Return [batch, height * width, channels], which is a view of a channels-last tensor."""
    return images.permute(0, 2, 3, 1).flatten(1, 2)


def convert_to_images(tokens: Tensor, height: int) -> Tensor:
    """Invert `convert_to_tokens`."""
    return tokens.unflatten(1, (height, -1)).permute(0, 3, 1, 2)


def _can_run_kernel(tokens: Tensor, weight: Tensor) -> bool:
    """Return whether the Triton kernel applies.

    It is tuned for Hopper, has no gradient, and needs a C compiler, as `torch.compile` does.
    """
    return (
        USE_TRITON_KERNEL
        and torch.compiler.is_compiling()
        and not torch.is_grad_enabled()
        and weight.dtype != torch.float32
        and tokens.is_cuda
        and torch.cuda.get_device_properties(tokens.device).major == _HOPPER_MAJOR
    )
