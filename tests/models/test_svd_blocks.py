"""The optimized SVD blocks match diffusers' outputs and gradients.

Compiled functions are `fullgraph`, so a graph break or an exceeded recompile limit raises an error.
"""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cache, partial

import pytest
import torch
from diffusers import AutoencoderKLTemporalDecoder, UNetSpatioTemporalConditionModel
from diffusers.models.attention import TemporalBasicTransformerBlock
from peft import LoraConfig, inject_adapter_in_model

from tests.devices import CPU, compute_relative_error, perturb_parameters, requires_gpu
from tiktok3k.models.runtime import Runtime, _compile_function
from training.model.blocks import optimize_blocks
from training.model.denoiser import LORA_TARGET_MODULES
from training.model.pose import PoseRenderingModule


def build_unet(channels=64, head_count=2, level_count=1):
    torch.manual_seed(0)
    unet = UNetSpatioTemporalConditionModel(
        block_out_channels=(channels,) * level_count,
        down_block_types=("CrossAttnDownBlockSpatioTemporal",) * level_count,
        up_block_types=("CrossAttnUpBlockSpatioTemporal",) * level_count,
        layers_per_block=1,
        num_attention_heads=head_count,
        cross_attention_dim=32,
    )
    return perturb_parameters(unet)


def keep_first_token(unet):
    def slice_context(_, args, kwargs):
        return args, {**kwargs, "encoder_hidden_states": kwargs["encoder_hidden_states"][:, :1]}

    for module in unet.modules():
        if isinstance(module, TemporalBasicTransformerBlock):
            module.register_forward_pre_hook(slice_context, with_kwargs=True)


def run_unet(unet, runtime=Runtime(CPU), size=(6, 5)):
    """Return the output, and if gradients are enabled those of the tokens and of all parameters."""
    generator = torch.Generator().manual_seed(1)
    shapes = (2, 3, 8, *size), (2,), (2, 5, 32), (2, 3), (2, 3, 4, *size)
    *inputs, target = (torch.randn(shape, generator=generator).to(runtime.device) for shape in shapes)
    parameters = {"tokens": inputs[2].requires_grad_()}
    parameters |= {name: value for name, value in unet.named_parameters() if value.requires_grad}
    with runtime.enable_autocast():
        output = unet(*inputs).sample
    if not torch.is_grad_enabled():
        return output, {}
    gradients = torch.autograd.grad((output * target).sum(), list(parameters.values()))
    return output, dict(zip(parameters, gradients, strict=True))


def flatten_gradients(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


def assert_optimized_unet_matches(reference, first_token_only=True, compiled=False):
    optimized = deepcopy(reference)
    optimize_blocks(optimized, Runtime(CPU, compiled=compiled), first_token_only)
    if first_token_only:
        keep_first_token(reference)
    (actual, gradients), (expected, expected_gradients) = run_unet(optimized), run_unet(reference)
    assert compute_relative_error(actual, expected) < 1e-5
    for name, gradient in expected_gradients.items():  # some are zero up to rounding error
        assert (gradients[name] - gradient).norm() < 1e-3 * (gradient.norm() + 1), name


@pytest.mark.parametrize("first_token_only", [True, False])
def test_unet_matches_diffusers(first_token_only):
    assert_optimized_unet_matches(build_unet(level_count=2), first_token_only)


def test_unet_with_lora_matches_diffusers():
    config = LoraConfig(r=2, target_modules=LORA_TARGET_MODULES, init_lora_weights=False)
    assert_optimized_unet_matches(inject_adapter_in_model(config, build_unet()))


def test_compiled_unet_matches_diffusers():
    assert_optimized_unet_matches(build_unet(), compiled=True)


def build_vae():
    torch.manual_seed(0)
    vae = AutoencoderKLTemporalDecoder(
        block_out_channels=(64, 64), down_block_types=("DownEncoderBlock2D",) * 2, layers_per_block=1
    )
    return perturb_parameters(vae).eval()


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_vae_matches_diffusers(compiled):
    optimized = deepcopy(reference := build_vae())
    optimize_blocks(optimized, Runtime(CPU, compiled=compiled))
    images = torch.randn(3, 3, 12, 8).contiguous(memory_format=torch.channels_last)
    actual, expected = (vae(images, num_frames=3).sample for vae in (optimized, reference))
    assert compute_relative_error(actual, expected) < 1e-5


def test_compiled_pose_encoders_match_eager_encoders():
    torch.manual_seed(0)
    optimized = deepcopy(reference := PoseRenderingModule(16, 8, use_dense_maps=False))
    optimized.optimize_encoders(Runtime(CPU, compiled=True))
    maps, results = {"skeleton": torch.randint(255, (2, 3, 16, 8))}, []
    for pose_module in (optimized, reference):
        output = pose_module(maps, torch.ones(2, 3))
        results.append(
            (output, torch.autograd.grad(output.square().sum(), list(pose_module.encoders.parameters())))
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_blocks_compile_once_per_shape_on_any_thread(monkeypatch):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr("tiktok3k.models.runtime._compile_function", cache(_compile_function.__wrapped__))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    unet = UNetSpatioTemporalConditionModel(
        block_out_channels=(32, 64, 128, 128), num_attention_heads=(1, 2, 4, 4), cross_attention_dim=32
    )
    optimize_blocks(unet, Runtime(CPU, compiled=True))
    with ThreadPoolExecutor(1) as executor:
        executor.submit(run_unet, unet, size=(16, 16)).result()
    graph_count = len(graphs)
    run_unet(unet, size=(16, 16))
    # The UNet makes 60 compiled calls. Its residual blocks alone exceed the default recompile limit of 8.
    assert 14 < len(graphs) == graph_count < 25


@requires_gpu
def test_unet_on_gpu_is_close_to_float32_eager():
    runtime = Runtime.select_for_diffusion(compile=True, training=True)
    optimized = deepcopy(reference := build_unet(128).to(runtime.device))
    optimize_blocks(optimized, runtime)
    keep_first_token(reference)
    expected, expected_gradients = run_unet(reference, Runtime(runtime.device), (32, 24))
    actual, gradients = run_unet(optimized, runtime, (32, 24))
    assert compute_relative_error(actual, expected) < 0.03
    assert compute_relative_error(flatten_gradients(gradients), flatten_gradients(expected_gradients)) < 0.05
    with torch.no_grad():  # as in sampling
        actual, _ = run_unet(torch.nn.Module.to(optimized, runtime.dtype), runtime, (32, 24))
    assert compute_relative_error(actual, expected) < 0.03


@requires_gpu
@torch.no_grad()
def test_vae_on_gpu_is_close_to_float32_eager():
    runtime = Runtime.select_for_diffusion(compile=True)
    optimized = deepcopy(reference := build_vae().to(runtime.device))
    optimize_blocks(optimized.half(), runtime)
    images = torch.randn(3, 3, 64, 48, device=runtime.device).contiguous(memory_format=torch.channels_last)
    actual = optimized(images.half(), num_frames=3).sample
    assert compute_relative_error(actual, reference(images, num_frames=3).sample) < 0.01
