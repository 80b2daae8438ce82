"""Content scores and tags, and the cases in which a good dance is easily lost."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curation.measure.measurements import SourceMeasurements
from curation.measure.worker import measure_video
from curation.select.camera_approach import find_camera_approach
from curation.select.content import prompts
from curation.select.content.movement import compute_dance_logits_from_poses, compute_movement_features
from curation.select.rules import SelectionRules
from curation.select.segments import SegmentationInput, segment_sources
from tests.support import FPS, SIZE, read_clip_rows, render_dance_frames, write_video
from tiktok3k.dataset.embeddings import EMBEDDING_SIZE, read_clip_embeddings
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene
from tiktok3k.vision.background_motion import BackgroundMotionMeter
from tiktok3k.vision.trajectory import POSE_HZ, compute_torso_length

DANCER_BOX = np.array([60, 170, 300, 550])


@pytest.fixture(scope="module")
def measurements(ingested_dataset):
    source_id = read_clip_rows(ingested_dataset)[0]["source_id"]
    return SourceMeasurements.from_file(DatasetDirectory.from_path(ingested_dataset), source_id)


@pytest.fixture
def keypoints(measurements):
    return measurements.keypoints.astype(np.float32) * [*SIZE, 1]


@pytest.fixture
def list_frame_reasons(subject_locator, tmp_path):
    """A function from frames at `POSE_HZ` to the reason of each segment."""

    def measure_frames(frames):
        path = write_video(tmp_path / "video.mp4", frames, POSE_HZ)
        measurements = measure_video(
            path, subject_locator.detector.detect_in_frame, subject_locator.estimator
        )
        return [segment["frame_reason"] for segment in list_segments(measurements)]

    return measure_frames


def list_segments(measurements):
    return segment_sources([SegmentationInput("source", measurements)], max_seconds=20)


def get_prompt_embedding(text):
    with np.load(prompts._EMBEDDINGS_PATH) as file:
        return file["embeddings"][file["texts"].tolist().index(text)].astype(np.float32)


def test_default_rules_reject_rendered_dancers(ingested_dataset):
    for clip in read_clip_rows(ingested_dataset, kept=True):
        assert "not_real_person" in SelectionRules().get_rejection_reasons(clip)
        assert clip["camera"] == "static"


@pytest.mark.parametrize(
    ("activity", "expected_reasons"),
    [("a ballet dancer", []), ("a person doing yoga", ["not_dance_content"])],
)
def test_stored_embeddings_decide_the_verdict_and_tags(measurements, activity, expected_reasons):
    texts = (activity, activity, "ballet", "a photo of a real person", "a person dancing on a beach")
    embeddings = np.tile(sum(map(get_prompt_embedding, texts)), (len(measurements.embeddings), 1))
    [segment] = list_segments(replace(measurements, embeddings=embeddings))
    assert SelectionRules().get_rejection_reasons(segment) == expected_reasons
    assert (segment["genre"], segment["setting"]) == ("ballet", "outdoor")


def test_clip_embedding_is_the_mean_of_its_samples(ingested_dataset, measurements):
    clip_ids = [read_clip_rows(ingested_dataset)[0]["clip_id"], "unknown"]
    embedding, missing = read_clip_embeddings(DatasetDirectory.from_path(ingested_dataset), clip_ids)
    mean = measurements.embeddings.mean(0, np.float32)
    assert embedding @ mean / np.linalg.norm(mean) > 0.998
    assert not missing.any()


@given(st.sampled_from(list(prompts.read_prompts())), st.integers(0, 1000))
def test_classifier_has_an_embedding_for_each_prompt_and_gives_a_distribution(name, seed):
    embedding = np.random.default_rng(seed).normal(size=EMBEDDING_SIZE)
    probabilities = prompts.load_classifier(name).compute_probabilities(embedding / np.linalg.norm(embedding))
    assert len(probabilities) == len(prompts.read_prompts()[name])
    assert probabilities.sum() == pytest.approx(1)


def test_repeating_one_movement_is_evidence_against_dance(keypoints):
    phases = np.sin(np.arange(60) * 2 * np.pi / 9)[:, None, None] / 2 + 0.5
    exercise = keypoints[0] * phases + keypoints[8] * (1 - phases)
    [repetition], [variety] = compute_movement_features(exercise[None], compute_torso_length(exercise[None]))
    assert repetition > 0.9
    assert variety < 0.05
    [exercise_logit], [dance_logit] = (
        compute_dance_logits_from_poses(batch, compute_torso_length(batch), np.array([0.5]))
        for batch in (exercise[None], keypoints[None])
    )
    assert exercise_logit < -3 < -1 < dance_logit


@pytest.mark.parametrize("pixels_per_frame", [0, 2])
def test_background_motion_ignores_the_dancer(subject_locator, pixels_per_frame):
    meter = BackgroundMotionMeter()
    for index, frame in enumerate(render_dance_frames(1)[:12:4]):
        rgb = np.roll(frame, index * pixels_per_frame, 1)
        meter.process_frame(
            index / POSE_HZ, rgb, subject_locator.estimator.estimate_from_box(rgb, DANCER_BOX)
        )
    [(_, speed)] = meter.samples
    assert speed == pytest.approx(pixels_per_frame * POSE_HZ / SIZE.height, abs=1e-3)


def test_camera_approach_covers_only_the_walk(keypoints):
    dance = np.concatenate([keypoints, keypoints])
    scales = np.concatenate([np.ones(len(dance) - 6), np.linspace(1.2, 2, 6)])
    walk = dance * scales[:, None, None]
    assert not find_camera_approach(dance).any()
    assert find_camera_approach(walk).tolist() == (scales > 1).tolist()
    assert find_camera_approach(walk[::-1]).tolist() == (scales > 1)[::-1].tolist()


def test_other_orientations_find_a_dancer_whom_the_upright_crop_misses(subject_locator):
    frame = render_dance_frames(1)[FPS]
    upright = subject_locator.estimator.estimate_from_box(frame, DANCER_BOX)
    inverted_box = np.tile(SIZE, 2) - np.roll(DANCER_BOX, 2)
    inverted = subject_locator.estimator.estimate_in_any_orientation(cv2.flip(frame, -1), inverted_box)
    assert np.abs(SIZE - inverted.keypoints[:, :2] - upright.keypoints[:, :2]).mean() < 10


@pytest.mark.parametrize(("kind", "expected"), [("mirror", ""), ("poster", ""), ("partner", "second_person")])
def test_only_a_real_partner_counts_as_a_second_person(list_frame_reasons, kind, expected):
    main_scene = SyntheticScene(1, [SyntheticDancer(1, 0.27, 0.42)], SIZE)
    center_x = 0.23 if kind == "mirror" else 0.77
    other_scene = SyntheticScene(1, [SyntheticDancer(4 if kind == "poster" else 1, center_x, 0.33)], SIZE)

    def render_frame(time_s):
        other_frame = other_scene.render_frame(0 if kind == "poster" else time_s)[0]
        right_part = (other_frame[:, ::-1] if kind == "mirror" else other_frame)[:, 200:]
        return np.hstack([main_scene.render_frame(time_s)[0][:, :200], right_part])

    assert list_frame_reasons(map(render_frame, np.arange(4 * POSE_HZ) / POSE_HZ)) == [expected]
