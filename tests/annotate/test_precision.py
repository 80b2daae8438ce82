"""The selection of each network's precision by its error against float32."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from annotate.annotators.sapiens.annotator import SapiensAnnotator
from annotate.annotators.sapiens.precision import compute_prediction_error
from annotate.annotators.sapiens.sapiens1 import load_sapiens1
from tests.devices import CPU
from tests.support import render_dance_frames
from tiktok3k.errors import Tiktok3kError
from tiktok3k.models.runtime import Runtime
from tiktok3k.video.frame import YuvImage

ALL_PRECISIONS = ["float8", "bfloat16", "float16"]


def select_precisions(sapiens1_weights, corruptions, batch_size=None):
    """`corruptions` maps (task, precision) to a function of the output. Other candidates are exact."""

    def load_network(task):
        name = "pose" if task == "skeleton" else task
        network = load_sapiens1(sapiens1_weights / f"sapiens-{name}-1b-torchscript")
        fused = network.build_fused_network("float32", Runtime(CPU))
        network.build_fused_network = lambda precision, _: (
            lambda x: corruptions.get((task, precision), torch.clone)(fused(x))
        )
        return network

    loaders = {task: partial(load_network, task) for task in ("skeleton", "seg", "depth", "normal")}
    annotator = SapiensAnnotator(loaders, 1, Runtime(CPU), batch_size, precisions=ALL_PRECISIONS)
    frames = [YuvImage.from_rgb(frame[::4, ::4].copy()) for frame in render_dance_frames(1, 0.25)]
    assert len(list(annotator(frames, np.tile([10.0, 10, 80, 150], (6, 1))))) == 6
    return annotator.precisions


def add_noise(output):
    return output + 0.3 * output.std() * torch.randn(output.shape, generator=torch.Generator().manual_seed(0))


def test_precision_selection_falls_back_until_output_matches_float32(sapiens1_weights):
    corruptions = {
        ("seg", "float8"): add_noise,
        ("normal", "float8"): add_noise,
        ("normal", "bfloat16"): lambda output: output * torch.nan,
        **{("depth", precision): add_noise for precision in ALL_PRECISIONS},
    }
    expected = {"skeleton": "float8", "seg": "bfloat16", "normal": "float16", "depth": "float32"}
    assert select_precisions(sapiens1_weights, corruptions) == expected


def test_precision_selection_rejects_shifted_keypoints(sapiens1_weights):
    corruptions = {("skeleton", "float8"): lambda heatmaps: heatmaps.roll(1, -1)}
    assert select_precisions(sapiens1_weights, corruptions)["skeleton"] == "bfloat16"


def test_depth_error_is_relative_to_the_range_inside_the_mask():
    expected = torch.tensor([[[3.0, 3.5, 50]]])
    actual = expected + torch.tensor([7.01, 6.99, 0])
    error = compute_prediction_error("depth", actual, expected, torch.tensor([[[True, True, False]]]))
    assert error == pytest.approx(0.01 / 0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("capability", "inference_dtype", "training_dtype", "precisions"),
    [
        ((7, 0), torch.float16, torch.float32, ["float16"]),
        ((8, 0), torch.bfloat16, torch.bfloat16, ALL_PRECISIONS[1:]),
        ((9, 0), torch.bfloat16, torch.bfloat16, ALL_PRECISIONS),
    ],
)
def test_runtime_follows_the_compute_capability(
    monkeypatch, capability, inference_dtype, training_dtype, precisions
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setenv("CC", "cc")
    runtime = Runtime.select_for_inference("cuda", compile=True)
    assert (runtime.dtype, runtime.compiled) == (inference_dtype, capability >= (8, 0))
    assert runtime.list_reduced_precisions() == precisions
    assert runtime.list_reduced_precisions("float32") == []
    assert Runtime.select_for_diffusion("cuda", training=True).dtype == training_dtype


def test_precision_check_halves_the_batch_size_on_out_of_memory(sapiens1_weights):
    def raise_above_one_frame(output):
        if len(output) > 1:
            raise torch.OutOfMemoryError
        return output

    corruptions = {("seg", "float8"): raise_above_one_frame}
    assert select_precisions(sapiens1_weights, corruptions, batch_size=4)["seg"] == "float8"
    with pytest.raises(Tiktok3kError, match="out of GPU memory at batch_size=1"):
        select_precisions(sapiens1_weights, {("seg", "float8"): Mock(side_effect=torch.OutOfMemoryError)})
