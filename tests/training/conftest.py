"""Fixtures that several test files of training share."""

from unittest.mock import patch

import numpy as np
import pytest

from tests.ground_truth import write_dataset
from tests.training.helpers import STEP_COUNT, TINY_OVERRIDES
from tiktok3k.body.annotations import FrameAnnotations
from tiktok3k.video.frame import YuvImage
from training.config import TrainingConfig
from training.train import run_train


@pytest.fixture(scope="session")
def moves_dataset(build_shared_directory):
    """Captioned clips of periodic moves. The motion model reads only keypoints, so the frames are blank."""
    from benchmarks import motion

    def iter_blank_frames(scene, frame_count, fps):
        for index in range(frame_count):
            keypoints = scene.dancers[0].compute_keypoints(index / fps, scene.size)
            annotations = FrameAnnotations.create_empty(keypoints, scene.size[::-1])
            yield YuvImage.from_rgb(np.zeros_like(annotations.normal)), annotations

    def write_moves(directory):
        with patch.object(motion, "iter_ground_truth_frames", iter_blank_frames):
            motion.write_moves(directory, clip_count=4, duration_s=3)

    return build_shared_directory("shared-moves", write_moves)


@pytest.fixture(scope="session")
def text_encoder():
    from training.motion.text import TextEncoder

    return TextEncoder()


@pytest.fixture
def share_text_encoder(text_encoder, monkeypatch):
    for module in ("training.motion.model", "training.motion.trainer"):
        monkeypatch.setattr(f"{module}.TextEncoder", lambda: text_encoder)


@pytest.fixture
def share_subject_locator(subject_locator, monkeypatch):
    for module in ("training.animate.preprocessing", "training.match.pose_sequences"):
        monkeypatch.setattr(f"{module}.SubjectLocator", lambda: subject_locator)


@pytest.fixture
def skip_validation(monkeypatch):
    """For tests of other behavior: a validation costs as much as 15 training steps."""
    monkeypatch.setattr("training.trainer.loop.run_validation", lambda *_: None)


@pytest.fixture(scope="session")
def variable_length_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    write_dataset(directory, {1: 40, 2: 9, 3: 4}, shard_bytes=1)
    return str(directory)


@pytest.fixture(scope="session")
def uninterrupted_run(variable_length_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    run_train(
        variable_length_dataset,
        out=directory,
        config_options=TrainingConfig(**TINY_OVERRIDES, steps=STEP_COUNT),
    )
    return directory
