"""The fused Sapiens networks match the unfused reference ones. A graph break raises an error."""

import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from annotate.annotators.sapiens.sapiens1 import Sapiens1Network
from annotate.annotators.sapiens.sapiens2 import Sapiens2Network
from benchmarks.models import build_random_sapiens2
from tests.devices import CPU, compute_relative_error, perturb_parameters, requires_gpu
from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.models.layers import apply_gated_linear, quantize_rows
from tiktok3k.models.runtime import Runtime


def build_network(generation, task):
    torch.manual_seed(0)
    if generation == 2:
        network = Sapiens2Network(build_random_sapiens2(task, "tiny"), task)
    else:
        network = Sapiens1Network(128, 2, 192, 2, [16, 16], [16, 1 if task == "depth" else 3])
    for name, parameter in network.requires_grad_(False).named_parameters():
        if parameter.ndim == 2 and "scale_head" not in name:  # initial weights would make attention uniform
            parameter.normal_(std=parameter.shape[1] ** -0.5)
    return perturb_parameters(network).eval()


@torch.inference_mode()
def compute_fused_error(network, precision, runtime):
    pixels = torch.randn(2, 3, *network.input_size, device=runtime.device)
    actual = network.to(runtime.device).build_fused_network(precision, runtime)(pixels)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return compute_relative_error(actual, network(pixels))


@pytest.mark.parametrize(
    ("generation", "task"), [*((2, task) for task in MAP_NAMES), (1, "normal"), (1, "depth")]
)
def test_fused_network_matches_reference(generation, task):
    assert compute_fused_error(build_network(generation, task), "float32", Runtime(CPU)) < 1e-4


@pytest.mark.parametrize(("generation", "task"), [(2, "depth"), (1, "normal")])
def test_compiled_network_matches_reference(generation, task):
    assert compute_fused_error(build_network(generation, task), "float32", Runtime(CPU, compiled=True)) < 1e-4


@requires_gpu
@pytest.mark.parametrize(
    ("generation", "task", "precision", "max_error"),
    [
        (2, "normal", "float8", 0.25),
        (2, "depth", "bfloat16", 0.05),
        (2, "skeleton", "float16", 0.005),
        (1, "depth", "float8", 0.25),
    ],
)
def test_network_on_gpu_is_close_to_float32_eager(generation, task, precision, max_error):
    runtime = Runtime.select_for_inference(compile=True)
    if precision not in runtime.list_reduced_precisions():
        pytest.skip(f"this GPU has no {precision}")
    assert compute_fused_error(build_network(generation, task), precision, runtime) < max_error


def check_interpreted_kernel():
    from tiktok3k.models.kernels import run_gated_linear

    torch.manual_seed(0)
    tokens, weight, bias = (torch.randn(shape) * 0.3 for shape in ((300, 208), (2 * 336, 208), (2 * 336,)))
    (tokens_fp8, token_scale), (weight_fp8, weight_scale) = map(quantize_rows, (tokens, weight))
    with patch("torch.cuda.get_device_properties", lambda _: SimpleNamespace(multi_processor_count=2)):
        geglu = run_gated_linear(tokens.half(), weight.half(), bias.half(), True)
        swiglu = run_gated_linear(tokens_fp8, weight_fp8, bias.half(), False, token_scale, weight_scale)
    assert compute_relative_error(geglu, apply_gated_linear(tokens, weight, bias, "gelu")) < 1e-3
    expected = apply_gated_linear(
        tokens_fp8.float() * token_scale, weight_fp8.float() * weight_scale, bias, "silu"
    )
    assert compute_relative_error(swiglu, expected) < 1e-3


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_gated_linear_kernel_equals_torch_in_the_interpreter():
    """Runs in a subprocess, because Triton reads TRITON_INTERPRET when the kernel is defined."""
    program = "from tests.models.test_sapiens_networks import *; check_interpreted_kernel()"
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@requires_gpu
@pytest.mark.parametrize(("activation", "is_float8"), [("gelu", False), ("silu", False), ("silu", True)])
@torch.no_grad()
def test_gated_linear_on_gpu_handles_partial_tiles(activation, is_float8, monkeypatch):
    monkeypatch.setattr("tiktok3k.models.layers.USE_TRITON_KERNEL", True)
    runtime = Runtime.select_for_inference(compile=True)
    if is_float8 and "float8" not in runtime.list_reduced_precisions():
        pytest.skip("this GPU has no float8")
    torch.manual_seed(0)
    shapes = (3, 7001, 208), (2 * 336, 208), (2 * 336,)
    tokens, weight, bias = (torch.randn(shape, device="cuda") * 0.3 for shape in shapes)
    expected = apply_gated_linear(tokens, weight, bias, activation)
    weight, scale = quantize_rows(weight) if is_float8 else (weight.to(runtime.dtype), None)
    compiled_function = runtime.compile_function(apply_gated_linear)
    actual = compiled_function(tokens.to(runtime.dtype), weight, bias.to(runtime.dtype), activation, scale)
    assert compute_relative_error(actual, expected) < (0.07 if is_float8 else 0.01)
