"""Runs the commands of docs/reproduce.md with its trial settings, on a mock of the TikTok benchmark."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path
from string import Template
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from tests.support import SYNTHETIC_FLAGS, create_solo_scene, read_clip_rows
from tests.training.helpers import run_module
from tiktok3k.cluster.tasks import TaskOutcome, run_task
from tiktok3k.video.geometry import Size
from training.trainer.run_directory import TrainingRun

ROOT = Path(__file__).parents[2]
FRAME_COUNTS = {"TikTok_dataset/00001": 18, "disco_test/00337": 16, "disco_test/201_002": 17}


def read_page_commands():
    """Return the words of each command. The trial settings come last, so they override the paper's."""
    variables, commands = {}, []
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/reproduce.md").read_text(), re.DOTALL):
        for line in block.splitlines():
            if assignment := re.fullmatch(r'(\w+)="(.*)"', line):
                variables[assignment[1]] = assignment[2]
            else:
                commands.append(shlex.split(Template(line).substitute(variables)))
    return commands


def write_sequence(directory, seed, frame_count):
    scene = create_solo_scene(seed, size=Size(128, 224))
    for index in range(frame_count):
        rgb, annotations = scene.render_ground_truth(index / 30)
        for name, image in {"images": rgb[..., ::-1], "masks": np.uint8(annotations.seg > 0) * 255}.items():
            (directory / name).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(directory / name / f"{index + 1:04d}.png", image)


def map_in_process(create_worker, items, *_):
    """Replace Ray, which takes longer to start than this work does."""
    worker = None
    for item in items:
        worker = worker or create_worker()
        yield TaskOutcome(item, run_task(partial(worker, item, lambda: None)))


@pytest.fixture
def inputs(manifest, annotated_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    for seed, (name, frame_count) in enumerate(FRAME_COUNTS.items(), 11):
        write_sequence(Path(name), seed, frame_count)
    shutil.copytree("disco_test/00337", "TikTok_dataset/00337")
    # The larger dataset is measured and annotated already, so its commands resume.
    shutil.copytree(annotated_dataset, "data/TikTok-3K", ignore=shutil.ignore_patterns("inputs", "catalog"))
    Path("links.csv").write_text(f"url,split\n{manifest.with_name('first.mp4')},train\n")
    monkeypatch.setattr("tiktok3k.cluster.stage.map_unordered", map_in_process)
    monkeypatch.setattr("training.evaluation.command.get_default_weights_directory", lambda: tmp_path)
    thread_count = cv2.getNumThreads()  # a worker changes it
    yield
    cv2.setNumThreads(thread_count)


@pytest.mark.usefixtures("inputs", "skip_validation")
def test_page_produces_the_tables_and_the_figure():
    for program, *arguments in read_page_commands():
        assert program == "tiktok3k" or [program, arguments[0]] == ["python", "-m"]
        if "links.csv" in arguments:
            arguments += SYNTHETIC_FLAGS
        run_module(*(["tiktok3k_app", *arguments] if program == "tiktok3k" else arguments[1:]))

    clips = read_clip_rows(Path("data/TikTok"), kept=True)
    assert {clip["split"]: clip["frames"] for clip in clips} == {"train": 18, "test": 16}
    runs = {path.name: TrainingRun.from_directory(path) for path in Path("runs").iterdir()}
    assert {name: (run.config.clip_only, run.config.skeleton_only) for name, run in runs.items()} == {
        "baseline": (True, True),
        "skeleton-only": (False, True),
        "clip-only": (True, False),
        "dancer": (False, False),
        "dancer-3k": (False, False),
    }
    assert runs["dancer-3k"].init_from == str(Path("runs/dancer").resolve())
    rows_by_table = [["dancer", "dancer-3k"], ["baseline", "skeleton-only"], ["baseline", "clip-only"]]
    for number, names in enumerate(rows_by_table, 1):
        rows = Path(f"paper/table{number}.md").read_text().splitlines()[2:4]
        for name, row in zip(names, rows, strict=True):
            result = json.loads(Path(f"scores/{name}/scores.json").read_text())
            assert sorted(clip["frames"] for clip in result["clips"]) == [16, 17]
            assert result["run"]["clips_seen_in_training"] == 0
            assert row.startswith(f"| {name} | n/a | {result['scores']['ssim']:.4g} ± ")
            assert f"| {result['scores']['legacy_psnr']:.4g} ± " in row
    labels = list(ElementTree.parse("paper/figure2.svg").getroot().itertext())
    assert {"TikTok: 2 clips, 34 frames", "Frames per clip"} <= set(labels)
