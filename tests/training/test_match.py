"""Pose sequence alignment, the `match` command and text-to-motion."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.motion import build_reference_moves, compute_bone_variation, find_nearest_move
from tests.ground_truth import write_dataset
from tests.support import FPS, SIZE, count_frames, create_solo_scene, render_dance_frames, write_video
from tiktok3k.body.keypoints import FLIP_INDICES, INDEX, SIDES
from tiktok3k.dataset.tables import read_table, write_table
from tiktok3k.errors import Tiktok3kError
from tiktok3k.synthetic.scene import SyntheticDancer
from training.animate.command import run_animate
from training.match.align import align_sequences
from training.match.command import run_match
from training.motion.command import run_train_motion
from training.motion.model import MotionModel
from training.motion.trainer import read_examples


def compute_keypoints(seed, times_s):
    dancer = SyntheticDancer(seed)
    return np.array([dancer.compute_keypoints(time_s, SIZE) for time_s in times_s])


KEYPOINTS = compute_keypoints(1, np.arange(240) / 30)


@given(st.integers(-45, 45), st.booleans(), st.floats(0.3, 3))
def test_align_sequences_recovers_lag_and_mirroring_at_any_scale(lag, mirrored, scale):
    other = KEYPOINTS[45 - lag : 195 - lag] * [scale, scale, 1] + [50, -20, 0]
    result = align_sequences(
        KEYPOINTS[45:195], other[:, FLIP_INDICES] * [-1, 1, 1] if mirrored else other, 30
    )
    assert (round(result.lag_s * 30), result.mirrored) == (lag, mirrored)
    assert all(
        scores["raw"] <= scores["shifted"] == scores["warped"] == 1 for scores in result.scores.values()
    )


def test_align_sequences_scores_match_closed_form():
    shoulders, hips = ([INDEX[f"{side}_{name}"] for side in SIDES] for name in ("shoulder", "hip"))
    static = KEYPOINTS[:1].repeat(9, 0)
    perturbed = static.copy()
    torso_length = np.linalg.norm(static[0, shoulders, :2].mean(0) - static[0, hips, :2].mean(0))
    perturbed[:, INDEX["nose"], 0] += 0.1 * 3.4 * torso_length
    joint_score = align_sequences(static, perturbed, 30).scores["joint"]["raw"]
    assert joint_score == pytest.approx((12 + np.exp(-0.5)) / 13, abs=1e-3)
    perturbed[:, INDEX["left_wrist"], :2] = (
        2 * static[:, INDEX["left_elbow"], :2] - static[:, INDEX["left_wrist"], :2]
    )
    limb_score = align_sequences(static, perturbed, 30, mirror=False).scores["limb"]["raw"]
    assert limb_score == pytest.approx(6 / 8, abs=1e-3)


def test_warping_compensates_tempo_but_not_different_motion():
    times_s = np.arange(240) / 30
    varied_tempo, other = (
        align_sequences(KEYPOINTS, x, 30).scores["joint"]
        for x in (compute_keypoints(1, times_s + 0.5 * np.sin(times_s)), compute_keypoints(2, times_s))
    )
    assert varied_tempo["shifted"] < 0.9
    assert varied_tempo["warped"] > 0.98
    assert other["warped"] < 0.9


@pytest.mark.usefixtures("share_subject_locator")
def test_match_splits_single_video_at_cut(tmp_path, capsys):
    delayed = [
        frame[:, ::-1] for frame in create_solo_scene(1, background_seed=2).iter_frames(2.5, FPS, -0.5)
    ]
    frames = [np.array(frame) for frame in [*render_dance_frames(1, 2.5), *delayed]]
    video = write_video(
        tmp_path / "two.mp4",
        [cv2.putText(frame, "@coach_anna", (20, 620), 0, 0.7, (255,) * 3, 2) for frame in frames],
    )
    run_match(video, json=True, out=tmp_path)
    result = json.loads(capsys.readouterr().out)
    assert (result["cut_s"], result["lag_s"], result["mirrored"]) == (2.5, pytest.approx(0.5, abs=0.05), True)
    assert result["joint"]["raw"] < 0.9 < result["joint"]["shifted"]
    assert any(top < 610 / 640 < bottom for _, top, _, bottom in result["overlays"][str(video)])
    assert count_frames((tmp_path / "side_by_side.mp4").read_bytes()) == pytest.approx(48, abs=1)
    assert "<polyline" in (tmp_path / "score.svg").read_text()


@pytest.mark.usefixtures("share_text_encoder")
def test_prompt_generates_matching_motion(moves_dataset, tmp_path):
    run_train_motion(str(moves_dataset), out=tmp_path, steps=120)
    model = MotionModel.from_directory(tmp_path)
    examples = build_reference_moves()
    dances = [model.generate_keypoints("put your hands up", 3, seed) for seed in (0, 1)]
    assert [find_nearest_move(dance, examples) for dance in dances] == ["arms up"] * 2
    assert compute_bone_variation(dances[0]) < 0.01
    assert not np.allclose(*dances)
    run_animate(tmp_path, prompt="wave", seconds=1.5, pose_only=True, out=tmp_path / "figure.mp4")
    assert count_frames((tmp_path / "figure.mp4").read_bytes()) == 36


def test_motion_examples_take_captions_from_the_catalog(dataset):
    path = dataset / "catalog/clips.parquet"
    clips, metadata = read_table(path)
    clips = clips.select([name for name in clips.column_names if name != "caption"])  # as in release 0.1.0
    write_table(path, clips, metadata)
    assert ["a slow sway"] in [example.texts for example in read_examples(dataset)]
    write_table(path, clips.append_column("caption", [["a generated caption"] * len(clips)]), metadata)
    assert [example.texts for example in read_examples(dataset)] == [["a generated caption"]] * 2


def test_train_motion_rejects_dataset_without_text(tmp_path):
    write_dataset(tmp_path, {1: 4})
    with pytest.raises(Tiktok3kError, match="add a `caption` or `genre` column"):
        run_train_motion(str(tmp_path), out=tmp_path)
