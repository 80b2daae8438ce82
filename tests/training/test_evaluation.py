"""Evaluation metrics and the `evaluate` command."""

import csv
import hashlib
import json
import os
import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import lpips
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.metrics import structural_similarity
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from annotate.config import AnnotatorOptions
from tests.support import serve_directory, write_video
from tiktok3k.errors import Tiktok3kError
from tiktok3k.models.weight_files import read_checkpoint
from tiktok3k_app.commands.models import run_models
from training.evaluation import feature_extractors
from training.evaluation.command import run_evaluate
from training.evaluation.frame_metrics import center_crop_and_resize, compute_frame_metrics, compute_ssim
from training.evaluation.frechet import FeatureStatistics, compute_frechet_distance
from training.evaluation.histogram import compute_histogram
from training.evaluation.intervals import compute_interval
from training.evaluation.video_networks import build_i3d, build_resnet3d
from training.evaluation.weights import WEIGHT_FILES, WeightFile
from training.results import run_table

NOISE = np.random.default_rng(0).integers(0, 256, (2, 256, 256, 3), np.uint8)


def create_gray_image(level):
    return np.full((256, 256, 3), level, np.uint8)


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        ((create_gray_image(100), create_gray_image(110)), (28.13, 28.13, 1.526e-4, 0.0392)),
        ((create_gray_image(100), create_gray_image(116)), (100, 24.05, 2.441e-4, 0.0627)),
        ((create_gray_image(100), create_gray_image(140)), (30.07, 16.09, 6.104e-4, 0.1569)),
        (NOISE, (27.89, 7.73, 1.305e-3, 0.3353)),
    ],
)
def test_frame_metrics_match_known_values(pair, expected):
    scores = compute_frame_metrics(*pair)
    assert [scores[name] for name in ("legacy_psnr", "psnr", "legacy_l1", "l1")] == pytest.approx(
        expected, rel=4e-3
    )


def test_ssim_of_constant_images_matches_closed_form():
    assert compute_frame_metrics(create_gray_image(100), create_gray_image(140))["ssim"] == pytest.approx(
        (2 * 100 * 140 + 2.55**2) / (100**2 + 140**2 + 2.55**2)
    )


@given(st.integers(0, 999), st.integers(7, 40), st.integers(7, 40), st.sampled_from([0, 3, 40, 999]))
def test_ssim_matches_scikit_image(seed, height, width, noise_std):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(seed % 300, noise_std, (2, height, width)).clip(0, 255).astype(np.uint8)
    assert compute_ssim(first, second) == pytest.approx(structural_similarity(first, second), abs=1e-6)


@pytest.mark.parametrize("clip_count", [2, 3, 10, 3000])
def test_interval_of_a_mean_matches_students_t(clip_count):
    values = np.random.default_rng(0).normal(size=clip_count)
    expected = scipy.stats.t.interval(0.95, clip_count - 1, values.mean(), scipy.stats.sem(values))
    leave_one_out_means = (values.sum() - values) / (clip_count - 1)
    assert compute_interval(values.mean(), leave_one_out_means) == pytest.approx(expected, rel=1e-4)


@given(st.lists(st.integers(1, 5000), min_size=1))
def test_histogram_counts_each_clip_in_its_bin(frame_counts):
    edges, histograms = compute_histogram({"a": frame_counts})
    assert histograms["a"] == [
        sum(low <= count < high for count in frame_counts) for low, high in pairwise(edges)
    ]
    assert sum(histograms["a"]) == len(frame_counts)


def test_center_crop_selects_center_square():
    frame = np.zeros((300, 100, 3), np.uint8)
    frame[100:200] = 255
    assert center_crop_and_resize(frame, 64).min() == 255


@given(st.integers(0, 99), st.integers(1, 9))
def test_streamed_frechet_distance_matches_scipy(seed, batch_size):
    rng = np.random.default_rng(seed)
    feature_sets = rng.normal(size=(2, 60, 5)) @ rng.normal(size=(2, 5, 5)) + [[[0]], [[1]]]
    statistics = (FeatureStatistics(), FeatureStatistics())
    for features, accumulator in zip(feature_sets, statistics, strict=True):
        for start in range(0, 60, batch_size):
            accumulator.add_features(features[start : start + batch_size])
    first, second = (np.cov(features.T) for features in feature_sets)
    expected = np.square(np.diff(feature_sets.mean(1), axis=0)).sum() + np.trace(
        first + second - 2 * scipy.linalg.sqrtm(first @ second).real
    )
    assert compute_frechet_distance(*statistics) == pytest.approx(expected, rel=1e-4)


def test_frechet_distance_of_fewer_samples_than_dimensions_matches_closed_form():
    features = np.random.default_rng(0).normal(size=(6, 40))
    first, second, extra = FeatureStatistics(), FeatureStatistics(), FeatureStatistics()
    first.add_features(np.vstack([features, np.ones((3, 40))]))
    extra.add_features(np.ones((3, 40)))
    second.add_features(3 * features)
    expected = 4 * (np.square(features.mean(0)).sum() + features.var(0, ddof=1).sum())
    assert compute_frechet_distance(first - extra, second) == pytest.approx(expected, rel=1e-6)


@pytest.fixture(scope="module", autouse=True)
def skip_unused_initialization():
    """Omit VGG's classifier, and the initial values of convolutions, which loading replaces."""
    vgg = torchvision.models.vgg
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torchvision.models, "vgg16", lambda **_: SimpleNamespace(features=vgg.make_layers(vgg.cfgs["D"]))
        )
        patch.setattr(torch.nn.modules.conv._ConvNd, "reset_parameters", lambda _: None)
        yield


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A directory of random weights in the published file formats."""
    directory, inception_state = tmp_path_factory.mktemp("metrics"), {}
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)

    def capture_state_dict(self, *_, **__):
        inception_state.update(self.state_dict())

    with pytest.MonkeyPatch.context() as patch:
        torch.save({}, directory / "empty")
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", capture_state_dict)
        FeatureExtractorInceptionV3("", ["2048"], feature_extractor_weights_path=str(directory / "empty"))
    vgg = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"]).state_dict(prefix="features.")
    checkpoints = {
        "fid": inception_state,
        "lpips": vgg,
        "fid_vid": {"state_dict": build_resnet3d().state_dict(prefix="module.")},
        "fvd": build_i3d().state_dict(),
    }
    for name, state in checkpoints.items():
        for key, tensor in state.get("state_dict", state).items():
            if tensor.ndim > 3:
                tensor.view(-1)[:] = torch.from_numpy(np.resize(noise, tensor.numel()))
                tensor *= (2 / tensor[0].numel()) ** 0.5  # Kaiming's scale
            elif key.endswith("bias"):
                tensor.zero_()
        torch.save(
            state, directory / WEIGHT_FILES[name].name, _use_new_zipfile_serialization=False
        )  # as published
    return directory


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_matches_library_for_both_input_ranges(weights, monkeypatch):
    with monkeypatch.context() as patch:  # the library's own file predates `weights_only`
        patch.setattr(torch, "load", partial(torch.load, weights_only=False))
        reference = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    checkpoint = read_checkpoint(weights / WEIGHT_FILES["lpips"].name)
    reference.net.load_state_dict(dict(zip(reference.net.state_dict(), checkpoint.values(), strict=True)))
    a, b = (torch.tensor(frame[None, :64, :64]).permute(0, 3, 1, 2) / 255 for frame in NOISE)
    compute_lpips = feature_extractors.load_lpips(weights / WEIGHT_FILES["lpips"].name)
    for normalize, expected in ((True, reference(2 * a - 1, 2 * b - 1)), (False, reference(a, b))):
        assert compute_lpips(NOISE[:1, :64, :64], NOISE[1:, :64, :64], normalize).item() == pytest.approx(
            expected.item(), rel=1e-4
        )


def test_video_networks_have_published_epsilon_and_parameter_counts():
    assert {layer.eps for layer in build_i3d().modules() if isinstance(layer, torch.nn.BatchNorm3d)} == {1e-3}
    assert sum(p.numel() for p in build_i3d().parameters()) == 12_697_264
    assert sum(p.numel() for p in build_resnet3d().parameters()) == 46_198_976


def render_frames(seed, frame_count):
    return np.random.default_rng(seed).integers(0, 40 * seed, (frame_count, 48, 32, 3), np.uint8)


def write_frames(pattern, frames):
    for number, frame in enumerate(frames, 8):  # 8, 9, 10, ... sort differently as text
        (path := Path(pattern.format(number))).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(path)


@pytest.fixture
def evaluate_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def evaluate_paths(generated="generated", real="real", out="scores", **options):
        run_evaluate(Path(generated), real, out=Path(out), **{"size": 32, "weights": tmp_path} | options)
        return json.loads(Path(out, "scores.json").read_text())

    return evaluate_paths


def test_evaluate_compares_two_directories(weights, evaluate_paths, monkeypatch):
    # The networks end in global pooling, so small inputs run the same code at a fraction of the cost.
    monkeypatch.setattr(FeatureExtractorInceptionV3, "INPUT_IMAGE_SIZE", 75)
    monkeypatch.setattr(feature_extractors, "_I3D_INPUT_SIDE", 32)
    monkeypatch.setattr(feature_extractors, "_RESNET_INPUT_SIDE", 32)
    for name, seed in (("real", 1), ("generated", 2)):
        Path(name).mkdir()
        write_video(Path(name, "a.mp4"), render_frames(seed, 17))

    without_weights = evaluate_paths()
    assert list(without_weights["scores"]) == ["ssim", "psnr", "l1"]
    assert "i3d_pretrained_400.pt" in without_weights["not_scored"]["fvd"]
    with_weights = evaluate_paths(weights=weights, legacy=True)
    assert len(with_weights["scores"]) == 10
    assert min(with_weights["scores"].values()) > 0
    assert with_weights["samples"] == {"videos": 1, "frames": 17, "fid": 17, "fid_vid": 2, "fvd": 2}
    assert len(with_weights["weights_sha256"]) == 4
    assert not with_weights["intervals"]
    write_video(Path("generated/a.mp4"), render_frames(2, 9))
    with pytest.raises(Tiktok3kError, match="number of frames: the generated one has only 9"):
        evaluate_paths()
    assert evaluate_paths(frames=9)["samples"]["frames"] == 9


def test_intervals_match_evaluations_that_omit_each_clip(evaluate_paths, monkeypatch):
    def load_mean_color_network(*_):
        return lambda frames: frames.mean((1, 2))

    monkeypatch.setattr("training.evaluation.evaluator.load_network", load_mean_color_network)
    Path(WEIGHT_FILES["fid"].name).touch()
    names = ["=a", "b", "c"]
    for index, name in enumerate(names, 1):
        write_frames(f"real/{name}/{{}}.png", render_frames(index, 2 + index))
        write_frames(f"generated/{name}/{{}}.png", render_frames(2 * index, 2 + index))
    result, subset_scores = evaluate_paths(), []
    rows = list(csv.DictReader(Path("scores/clips.csv").read_text().splitlines()))
    assert [(row["name"], row["frames"]) for row in rows] == [("'=a", "3"), ("b", "4"), ("c", "5")]
    assert np.average([float(row["l1"]) for row in rows], weights=[3, 4, 5]) == pytest.approx(
        result["scores"]["l1"]
    )
    for name in names:
        for role in ("real", "generated"):
            shutil.copytree(role, f"{name}/{role}", ignore=shutil.ignore_patterns(name))
        subset_scores.append(evaluate_paths(f"{name}/generated", f"{name}/real", name)["scores"])
    assert list(result["intervals"]) == ["fid", "ssim", "psnr", "l1"]
    for metric, interval in result["intervals"].items():
        expected = compute_interval(result["scores"][metric], [scores[metric] for scores in subset_scores])
        assert interval == pytest.approx(expected, rel=1e-6)
    with pytest.raises(Tiktok3kError, match="not comparable: they differ in frame count, real videos"):
        run_table(Path("scores"), Path("b"), out=Path("table.md"))


@pytest.mark.parametrize(
    "pattern", ["00337/{}.png", "00337/images/frame_{:04d}.BMP", "00337_{}.png", "{}.png"]
)
def test_frame_layouts_pair_the_same_frames(evaluate_paths, pattern):
    frames = render_frames(3, 4)
    write_frames("real/00337/images/{:04d}.png", frames)
    write_frames("real/00337/masks/{:04d}.png", frames * 0)
    write_frames(f"generated/{pattern}", frames)
    write_frames("generated/dwpose/{}.png", frames * 0)
    result = evaluate_paths(real="real" if "00337" in pattern else "real/00337")
    assert (result["samples"]["frames"], result["scores"]["l1"]) == (4, 0)


@pytest.mark.parametrize(
    ("name", "byte_count", "message"),
    [
        ("a/9.jpg", 700, "9.jpg cannot be decoded"),
        ("a/9.jpg", 0, "9.jpg cannot be decoded"),
        ("a/9_mask.jpg", None, "have the same frame number"),
        ("a/mask_9.jpg", None, "two videos or frame sequences for the name a"),
        ("b/9.jpg", None, "in only one of generated and real: b"),
    ],
)
def test_corrupt_or_ambiguous_frames_are_rejected(evaluate_paths, name, byte_count, message):
    for role in ("real", "generated"):
        write_frames(f"{role}/a/{{}}.jpg", render_frames(6, 2))
    (path := Path("generated", name)).parent.mkdir(exist_ok=True)
    path.write_bytes(Path("real/a/9.jpg").read_bytes()[:byte_count])
    with pytest.raises(Tiktok3kError, match=message):
        evaluate_paths()


def test_models_downloads_verified_weights_and_names_the_other_sources(tmp_path, monkeypatch, capsys):
    name = f"network-{hashlib.sha256(b'weights').hexdigest()[:8]}.pth"
    directory = tmp_path / "metrics"
    monkeypatch.setattr(os, "environ", os.environ.copy())  # --check sets variables
    with serve_directory(tmp_path) as server:
        monkeypatch.setitem(WEIGHT_FILES, "lpips", WeightFile("vgg.pth"))
        monkeypatch.setitem(WEIGHT_FILES, "fid", WeightFile(name, f"{server.url}/{name}"))
        (tmp_path / name).write_bytes(b"<html>")
        with pytest.raises(Tiktok3kError, match=r"cannot download .*invalid hash"):
            run_models("evaluate", annotator_options=AnnotatorOptions(weights=directory))
        with pytest.raises(Tiktok3kError, match="lacks the weights of fid"):
            run_models("evaluate", annotator_options=AnnotatorOptions(weights=directory), check=True)
        assert not list(directory.iterdir())
        (tmp_path / name).write_bytes(b"weights")
        for _ in range(2):
            run_models("evaluate", annotator_options=AnnotatorOptions(weights=directory))
        assert len(server.requests) == 2
    assert (directory / name).read_bytes() == b"weights"
    assert (
        f"{directory}/i3d_pretrained_400.pt; copy it from DisCo's archive, https://"
        in capsys.readouterr().out
    )
