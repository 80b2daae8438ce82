"""Installs the package that docs/extending.md shows, and runs its commands."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support import read_clip_rows, run_cli
from tiktok3k import DatasetReader, Tiktok3kError
from tiktok3k.features.extractors import FEATURE_EXTRACTORS
from tiktok3k_app.api import run_command

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
FILES = dict(re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
COMMANDS = re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1].splitlines()


@pytest.fixture
def installed_plugins(tmp_path, monkeypatch):
    project_directory, site_directory = tmp_path / "project", tmp_path / "site"
    (project_directory / "my_lab").mkdir(parents=True)
    for name, content in {"my_lab/__init__.py": "", **FILES}.items():
        (project_directory / name).write_text(content)
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", f"--target={site_directory}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, project_directory], check=True)
    monkeypatch.setenv(
        "PYTHONPATH", str(site_directory), prepend=os.pathsep if "PYTHONPATH" in os.environ else None
    )
    monkeypatch.syspath_prepend(site_directory)
    monkeypatch.chdir(tmp_path)


def test_documented_plugins_run_on_ray(installed_plugins, ingested_dataset_copy, monkeypatch, capsys):
    assert len(FILES) == 5
    assert max(len(content.splitlines()) for content in FILES.values()) < 40
    reader = DatasetReader(ingested_dataset_copy)
    outputs = [run_cli(*shlex.split(COMMANDS[0])[1:], "--use-ray")]
    colors = {clip_id: features["mean_rgb"] for clip_id, features in reader.read_features("color").items()}
    outputs += [run_cli(*shlex.split(command)[1:]) for command in COMMANDS[1:]]
    assert "color version 1, 3 of 3 clips" in outputs[0]

    rejected_ids = {
        clip["clip_id"] for clip in read_clip_rows(ingested_dataset_copy) if "dim" in clip["reasons"]
    }
    assert rejected_ids == {clip_id for clip_id, color in colors.items() if color.mean() < 128}
    assert 0 < len(rejected_ids) < 3
    assert "dim lighting" in outputs[1]

    for clip in reader.read_clips().to_pylist():
        arrays = reader.read_arrays(clip["clip_id"])
        assert arrays.keys() == {"rgb", "skeleton"}
        [path] = Path("export/centers").rglob(f"{clip['clip_id']}.json")
        centers = np.array(json.loads(path.read_text())["centers"])
        assert centers.shape == (clip["frames"], 2)
        assert centers[:, 0].mean() == pytest.approx(clip["width"] / 2, abs=40)

    module = sys.modules["my_lab.features"]
    monkeypatch.setattr(module, "COLOR", replace(module.COLOR, version=2))
    assert reader.read_features("color") == {}
    run_command("status", ingested_dataset_copy)
    assert "color version 2, 0 of" in capsys.readouterr().out
    run_command("verify", ingested_dataset_copy)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dino", "unknown feature extractor 'dino'; use one of dinov2"),
        ("no_such_module:Name", "cannot import the feature extractor"),
        ("json:loads", "must be an instance of FeatureExtractor, got function"),
    ],
)
def test_registry_names_the_cause_of_a_failed_lookup(name, message):
    with pytest.raises(Tiktok3kError, match=message):
        FEATURE_EXTRACTORS.load_plugin(name)
