"""Files and flags of release 0.1.0 keep working.

`fixtures/release-0.1.0.tar.xz` was written by commit 1647b30 from five synthetic videos: one downloaded, one
removed and one rejected in review. It holds the dataset, a two-step run, a motion model, and in
`expected.json` what that commit computed from them. To keep the archive small, the run's UNet has one
block and all tensors were rounded before they were saved. Never regenerate it with a later commit.
"""

import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import tiktok3k
from tests.support import SYNTHETIC_FLAGS, read_clip_rows, read_samples, run_cli
from tests.training.helpers import read_losses
from tiktok3k.cli import create_app
from tiktok3k_app.main import COMMANDS
from training.config import TrainingConfig
from training.motion.model import MotionModel
from training.train import run_train

FIXTURES = Path(__file__).parent.parent / "fixtures"
RELEASED_FLAGS = json.loads((FIXTURES / "flags-0.1.0.json").read_text())


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the archive into the working directory, and return the results of 0.1.0."""
    shutil.unpack_archive(FIXTURES / "release-0.1.0.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def get_modification_times():
    directories = ("downloads", "annotations", "shards")
    paths = (path for name in directories for path in Path("dataset", name).iterdir())
    return {path: path.stat().st_mtime_ns for path in paths if path.name != "exclusions.json"}  # it is new


def test_released_dataset_has_nothing_left_to_do(expected):
    modification_times = get_modification_times()
    assert "Next: tiktok3k train" in run_cli("status", "dataset")
    run_cli("verify", "dataset")
    assert "4 ok, 1 removed" in run_cli("ingest", "manifest.csv", "--offline", *SYNTHETIC_FLAGS)
    assert "Annotated: 3 of 3 clips" in run_cli("annotate", "dataset")
    assert get_modification_times() == modification_times
    clips = {clip["clip_id"]: [clip["kept"], clip["split"]] for clip in read_clip_rows(Path("dataset"))}
    assert clips == expected["clips"]


def test_released_shards_decode_to_the_same_arrays(expected):
    samples = read_samples("dataset")
    assert samples.keys() == expected["decoded_means"].keys()
    for key, means in expected["decoded_means"].items():
        arrays = tiktok3k.decode(samples[key])
        assert {name: arrays[name].mean(dtype=np.float64) for name in means} == pytest.approx(means, rel=1e-3)


def test_released_run_resumes_with_the_same_losses(expected):
    run_train("dataset", out=Path("run"), config_options=TrainingConfig(steps=5))
    assert read_losses(Path("run")) == pytest.approx(expected["losses"], rel=2e-3)


def test_released_motion_model_generates_the_same_motion(expected):
    keypoints = MotionModel.from_directory(Path("run/motion")).generate_keypoints("a slow sway", 1)
    np.testing.assert_allclose(keypoints[-1, :15, :2], expected["motion_last_keypoints"], atol=0.1)


@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_released_flags_are_still_accepted(command):
    module_name, function_name = COMMANDS[command][0].split(":")
    app = create_app(command)
    app.default(getattr(import_module(module_name), function_name))
    flags = {name for argument in app.assemble_argument_collection() for name in argument.names}
    assert set(RELEASED_FLAGS[command].split()) <= flags
