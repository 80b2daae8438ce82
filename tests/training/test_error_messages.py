"""Invalid inputs raise an error that names the cause, and write no files."""

from pathlib import Path

import pytest

from tests.ground_truth import write_dataset
from tests.support import render_dance_frames, write_video
from tiktok3k.errors import Tiktok3kError
from tiktok3k.models.download import fetch_hub_model
from training.animate.command import run_animate
from training.config import TrainingConfig
from training.evaluation.command import run_evaluate
from training.evaluation.weights import WEIGHT_FILES
from training.match.command import run_match
from training.train import run_train


def train_tiny_model(dataset, **overrides):
    return run_train(dataset, out=Path("run"), config_options=TrainingConfig(preset="tiny", **overrides))


INVALID_CALLS_BY_MESSAGE = {
    "Protocol not known": lambda: train_tiny_model("nothing://lab/dataset"),
    "pass the directory that contains `shards`": lambda: train_tiny_model("dataset/shards"),
    "videos/a.mp4 has no shards": lambda: train_tiny_model("videos/a.mp4"),
    "corrupt/shards/index.parquet is corrupt": lambda: train_tiny_model("corrupt"),
    "--seed must be at least 0, got -1": lambda: train_tiny_model("dataset", seed=-1),
    "--height must be a multiple of 8, got 60": lambda: train_tiny_model("dataset", height=60),
    "--global-batch must be a multiple.*got 3": lambda: train_tiny_model(
        "dataset", batch_size=2, global_batch=3
    ),
    "--weights must have one value per dataset.*got 2": lambda: run_train(
        "dataset", out=Path("run"), weights=[1, 2]
    ),
    "--seconds must be from 0 to 600, got 601": lambda: run_animate(
        prompt="hop", seconds=601, out=Path("a.mp4")
    ),
    "--prompt needs RUN or --motion": lambda: run_animate(prompt="hop", out=Path("a.mp4")),
    "--loader-workers must be at least 0, got -1": lambda: train_tiny_model("dataset", loader_workers=-1),
    "choose from .*tensorboard": lambda: train_tiny_model("dataset", tracker="tensorbord"),
    "no model directory ../svd": lambda: fetch_hub_model("../svd"),
    "motion.safetensors is corrupt": lambda: run_animate(
        Path("corrupt"), prompt="hop", pose_only=True, out=Path("a.mp4")
    ),
    "i3d_pretrained_400.pt is corrupt": lambda: run_evaluate(
        Path("videos"), "videos", weights=Path("corrupt")
    ),
    "--weights nowhere": lambda: run_evaluate(Path("videos"), "videos", weights=Path("nowhere")),
    "dataset is a dataset, which can only": lambda: run_evaluate(Path("videos"), "dataset"),
    "--snapshot needs a training run": lambda: run_evaluate(Path("videos"), "videos", snapshot="paper"),
    "page.mp4: the file is a web page": lambda: run_match(Path("corrupt/page.mp4")),
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_dataset(directory / "dataset", {1: 8})
    (directory / "videos").mkdir()
    write_video(directory / "videos/a.mp4", render_dance_frames(1, 0.25))
    (directory / "corrupt/shards").mkdir(parents=True)
    for name in ("shards/index.parquet", "motion.safetensors", WEIGHT_FILES["fvd"].name, "page.mp4"):
        (directory / "corrupt" / name).write_text("<html>")
    return directory


@pytest.mark.parametrize("message", INVALID_CALLS_BY_MESSAGE)
def test_invalid_input_raises_its_cause_and_writes_nothing(input_directory, monkeypatch, message):
    monkeypatch.chdir(input_directory)
    with pytest.raises(Tiktok3kError, match=message):
        INVALID_CALLS_BY_MESSAGE[message]()
    assert {path.name for path in input_directory.iterdir()} == {"dataset", "videos", "corrupt"}


def test_subject_locator_rejects_start_after_end_of_video(input_directory, subject_locator):
    with pytest.raises(Tiktok3kError, match="ends before 50 s"):
        subject_locator.locate_in_video(input_directory / "videos/a.mp4", start_s=50)
