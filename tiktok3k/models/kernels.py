"""A Triton kernel that fuses a gated linear layer (GEGLU or SwiGLU), for Hopper GPUs such as the H100.

Import this module only where Triton is installed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_BLOCK_ROWS, _BLOCK_COLUMNS, _BLOCK_BYTES = 128, 128, 128


@triton.jit
def _compute_gated_tiles(  # type: ignore[no-untyped-def]
    inputs,
    weight,
    output,
    bias,
    input_scale,
    weight_scale,
    row_count,
    column_count,
    input_width,
    is_gelu: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    block_width: tl.constexpr,
):
    column_tile_count = tl.cdiv(column_count, block_columns)
    tile_count = tl.cdiv(row_count, block_rows) * column_tile_count
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        first_row = tile // column_tile_count * block_rows
        first_column = tile % column_tile_count * block_columns
        product = tl.zeros((block_rows, 2 * block_columns), tl.float32)
        for step in range(tl.cdiv(input_width, block_width)):
            weights = weight.load([0, first_column, step * block_width])
            weights = weights.reshape(2 * block_columns, block_width)
            product = tl.dot(inputs.load([first_row, step * block_width]), weights.T, product)
        value, gate = product.reshape(block_rows, 2, block_columns).permute(0, 2, 1).split()
        columns = tl.minimum(first_column + tl.arange(0, block_columns), column_count - 1)[None, :]
        if input_scale is not None:
            rows = tl.minimum(first_row + tl.arange(0, block_rows), row_count - 1)[:, None]
            row_scale = tl.load(input_scale + rows)
            value = value * row_scale * tl.load(weight_scale + columns)
            gate = gate * row_scale * tl.load(weight_scale + column_count + columns)
        value += tl.load(bias + columns).to(tl.float32)
        gate += tl.load(bias + column_count + columns).to(tl.float32)
        # GELU(x) = x * (1 + erf(x / sqrt(2))) / 2, and SiLU(x) = x * sigmoid(x).
        activation_factor = 0.5 + 0.5 * tl.erf(gate * 0.7071067812) if is_gelu else tl.sigmoid(gate)
        output.store([first_row, first_column], (value * gate * activation_factor).to(output.dtype))


@torch.library.custom_op("tiktok3k::gated_linear", mutates_args=())
def run_gated_linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    is_gelu: bool,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
) -> Tensor:
    """Compute `value * activation(gate)` without writing value and gate to memory. It has no gradient.

    Args:
        inputs: [rows, width], in half precision or FP8.
        weight: [2 * columns, width] of the same dtype: the projection of value, then that of gate.
        bias: [2 * columns], whose dtype the output takes.
        is_gelu: GELU if true, else SiLU.
        input_scale: For FP8, float32 [rows, 1].
        weight_scale: For FP8, float32 [2 * columns, 1].
    """
    output = _allocate_output(inputs, weight, bias)
    block_width = _BLOCK_BYTES // inputs.element_size()
    program_count = torch.cuda.get_device_properties(inputs.device).multi_processor_count
    _compute_gated_tiles[(program_count,)](
        TensorDescriptor.from_tensor(inputs.contiguous(), [_BLOCK_ROWS, block_width]),
        TensorDescriptor.from_tensor(weight.unflatten(0, (2, -1)), [2, _BLOCK_COLUMNS, block_width]),
        TensorDescriptor.from_tensor(output, [_BLOCK_ROWS, _BLOCK_COLUMNS]),
        bias,
        input_scale,
        weight_scale,
        *output.shape,
        inputs.shape[1],
        is_gelu,
        _BLOCK_ROWS,
        _BLOCK_COLUMNS,
        block_width,
        num_warps=8,
        num_stages=4,
    )
    return output


def _allocate_output(inputs: Tensor, weight: Tensor, bias: Tensor, *_: object) -> Tensor:
    return bias.new_empty(len(inputs), len(weight) // 2)


run_gated_linear.register_fake(_allocate_output)
