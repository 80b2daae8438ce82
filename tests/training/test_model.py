"""The denoiser, loss and sampler, on the tiny base model."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import (
    AutoencoderKLTemporalDecoder,
    StableVideoDiffusionPipeline,
    UNetSpatioTemporalConditionModel,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import default_collate
from transformers import CLIPImageProcessor

from tests.ground_truth import write_dataset
from tiktok3k import ClipStream
from tiktok3k.models.runtime import Runtime
from training.config import TrainingConfig
from training.model import components
from training.model.denoiser import ADDED_TIME_IDS, DancerDenoiser
from training.model.loss import compute_denoising_loss, sample_noise_and_dropout
from training.model.sampler import DECODE_FRAME_COUNT, VideoSampler, compute_context_windows
from training.model.sampling_config import SamplingConfig
from training.model.tiny import write_tiny_base
from training.trainer.run_directory import TrainingRun
from training.trainer.state import TrainState

CPU_RUNTIME = Runtime(torch.device("cpu"))


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_tiny_base(directory / "base")
    write_dataset(directory / "dataset", {1: 12})
    return directory


@pytest.fixture(scope="module")
def batch(run_directory):
    stream = ClipStream(run_directory / "dataset", frames=3, size=(64, 40))
    return default_collate([stream.get_sample(index) for index in range(2)])


def load_models(run_directory, **overrides):
    config = TrainingConfig(
        base=str(run_directory / "base"),
        dino=str(run_directory / "base/dino"),
        frames=3,
        pose_width=32,
        **overrides,
    )
    return *components.load_svd(config, run_directory, CPU_RUNTIME), config


def test_denoiser_matches_svd_at_initialization(run_directory, batch):
    model, frozen, _ = load_models(run_directory)
    svd_unet = UNetSpatioTemporalConditionModel.from_pretrained(run_directory / "base/unet")
    sample = torch.randn(2, 3, 8, 8, 5)
    timesteps = torch.tensor([0.3, -1])
    clip_embeds, dino_embeds = frozen.embed_reference(
        *frozen.preprocess_reference(components.normalize_pixels(batch["reference"]))
    )
    maps = {name: batch[name] for name in ("skeleton", "seg", "depth", "normal")}
    expected = svd_unet(sample, timesteps, clip_embeds, torch.tensor([ADDED_TIME_IDS] * 2)).sample
    masks = torch.ones(2, 1), torch.ones(2, 1), torch.ones(2, 3)
    assert (model(sample, timesteps, clip_embeds, dino_embeds, maps, *masks) - expected).abs().max() < 1e-5


def test_sampler_matches_diffusers_pipeline_without_pose(run_directory, batch):
    model, frozen, config = load_models(run_directory)
    svd_unet = UNetSpatioTemporalConditionModel.from_pretrained(run_directory / "base/unet")
    svd_vae = components.patch_group_norms(
        AutoencoderKLTemporalDecoder.from_pretrained(run_directory / "base/vae")
    )
    pipeline = StableVideoDiffusionPipeline(
        svd_vae, frozen.clip, svd_unet, frozen.scheduler, CLIPImageProcessor()
    )
    reference, guidance = batch["reference"][0], {"min_guidance_scale": 2.5, "max_guidance_scale": 2.5}
    image = Image.fromarray(reference.permute(1, 2, 0).numpy())
    generator = torch.Generator().manual_seed(3)
    expected = pipeline(image, 64, 40, 3, 5, generator=generator, output_type="np", **guidance).frames[0]
    sampler = VideoSampler(model, frozen, config)
    frames = sampler.decode_frames(
        sampler.sample_latents(reference, None, SamplingConfig(sampling_steps=5, guidance=2.5, seed=3))
    )
    assert np.abs(np.array(list(frames)) - 255 * expected).max() <= 0.6


def test_full_size_denoiser_preserves_svd_parameter_names_and_shapes():
    with torch.device("meta"):
        svd_shapes = {
            name: parameter.shape for name, parameter in UNetSpatioTemporalConditionModel().named_parameters()
        }
        model = DancerDenoiser(UNetSpatioTemporalConditionModel(), 1024, TrainingConfig(), CPU_RUNTIME)
    assert sum(shape.numel() for shape in svd_shapes.values()) == 1_524_623_082
    assert {
        name.removeprefix("unet."): parameter.shape
        for name, parameter in model.named_parameters()
        if name.startswith("unet.")
    } == svd_shapes
    assert (model.pose.out.out_channels, model.appearance.hidden.in_features) == (320, 2048)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"clip_only": True, "skeleton_only": True},
        {"lora_rank": 2, "ema_decay": 0.9},
        {"temporal_tokens": "all", "pose_positions": False, "reference_noise": "latents"},
    ],
)
def test_gradients_are_nonzero_and_unchanged_by_checkpointing(run_directory, batch, overrides):
    model, frozen, config = load_models(
        run_directory, condition_dropout=0, map_dropout=0, learning_rate=1e-3, warmup_steps=1, **overrides
    )
    state, gradients = TrainState(model, config), []
    for _ in range(2):
        compute_denoising_loss(model, frozen, batch, config).backward()
        state.step_optimizer()
    for _ in range(2):
        model.zero_grad()
        compute_denoising_loss(model, frozen, batch, config).backward()
        gradients.append(
            {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
        )
        model.train().enable_gradient_checkpointing()
    torch.testing.assert_close(*gradients)
    assert all(
        gradient.any()
        for name, gradient in gradients[0].items()
        if not name.startswith("unet.") and "key.bias" not in name
    )
    assert any(name.endswith("conv_in.weight") for name in gradients[0]) == ("lora_rank" not in overrides)


def test_ema_follows_the_warmed_up_decay(run_directory, batch, tmp_path):
    model, frozen, config = load_models(run_directory, ema_decay=0.2, learning_rate=1e-2, warmup_steps=1)
    state, weight = TrainState(model, config), model.pose.out.weight
    expected = weight.detach().clone()
    for decay in (2 / 11, 0.2):
        compute_denoising_loss(model, frozen, batch, config, sigma=1.0).backward()
        state.step_optimizer()
        expected = decay * expected + (1 - decay) * weight.detach()
    run = TrainingRun(tmp_path, config, [], None)
    state.save_checkpoint(run)
    torch.testing.assert_close(run.load_checkpoint_file("ema")["pose.out.weight"], expected)


def test_noise_levels_and_dropout_have_expected_distribution():
    sigmas, condition_masks, _ = zip(
        *(sample_noise_and_dropout(TrainingConfig(), sample_index) for sample_index in range(5000)),
        strict=True,
    )
    assert (np.log(sigmas).mean(), np.log(sigmas).std()) == pytest.approx((0.7, 1.6), abs=0.06)
    assert np.mean(condition_masks, 0) == pytest.approx([0.8, 0.8, 0.9, 0.81, 0.81, 0.81], abs=0.02)
    assert (~np.array(condition_masks)[:, 3:].any(1)).mean() == pytest.approx(0.1, abs=0.02)


def test_sample_loss_is_independent_of_batch(run_directory, batch):
    model, frozen, config = load_models(run_directory)
    sample_losses = [
        compute_denoising_loss(
            model, frozen, {name: values[index : index + 1] for name, values in batch.items()}, config
        )
        for index in range(2)
    ]
    assert compute_denoising_loss(model, frozen, batch, config).item() == pytest.approx(
        sum(sample_losses).item() / 2, rel=1e-4
    )


@given(st.integers(1, 12), st.integers(0, 60), st.integers(0, 14))
def test_context_windows_cover_every_frame(window_length, extra_frame_count, overlap):
    frame_count = window_length + extra_frame_count
    windows = compute_context_windows(frame_count, window_length, overlap)
    indices = {index for window in windows for index in range(window.start, window.stop)}
    assert indices == set(range(frame_count))


@given(st.integers(1, 40))
def test_chunked_decoding_yields_each_frame_once_with_its_neighbors(frame_count):
    def decode_with_neighbors(latents):
        """Return each frame's value, and the values before and after it in the chunk."""
        assert len(latents) == min(frame_count, DECODE_FRAME_COUNT)
        padded = torch.cat([latents[:1], latents, latents[-1:]])
        return (torch.cat([padded[:-2], latents, padded[2:]], 1) - 127.5) / 127.5

    sampler = VideoSampler(None, SimpleNamespace(decode_latents=decode_with_neighbors), TrainingConfig())
    frames = sampler.decode_frames(torch.arange(float(frame_count)).view(-1, 1, 1, 1))
    expected = [[max(index - 1, 0), index, min(index + 1, frame_count - 1)] for index in range(frame_count)]
    assert [frame[0, 0].tolist() for frame in frames] == expected
