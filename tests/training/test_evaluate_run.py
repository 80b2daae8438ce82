"""The `evaluate` command on a training run of the tiny preset."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import av
import pytest
import torch

from tests.ground_truth import write_dataset
from tests.training.helpers import (
    STEP_COUNT,
    TINY_OVERRIDES,
    run_module,
)
from tiktok3k import ClipStream
from tiktok3k.cluster.slurm import SlurmOptions
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.snapshots import CLIP_COUNTS_KEY, get_snapshot_path
from tiktok3k.dataset.tables import write_table
from tiktok3k.dataset.usage import purge_exports
from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.video.formats import compute_content_sha256
from training.config import TrainingConfig
from training.evaluation.command import run_evaluate
from training.evaluation.evaluator import Evaluator
from training.model.sampler import VideoSampler
from training.model.sampling_config import SamplingConfig
from training.train import run_train
from training.trainer.run_directory import TrainingRun


@pytest.fixture
def evaluation(variable_length_dataset, uninterrupted_run, tmp_path, monkeypatch):
    """Copy the dataset and the run, and return a function that evaluates them into `scores`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(variable_length_dataset, "dataset")
    shutil.copytree(uninterrupted_run, "run")

    def evaluate_run(**options):
        options = {"split": "train", "frames": 4, "size": 32, "weights": tmp_path} | options
        run_evaluate(Path("run"), "dataset", sampling=SamplingConfig(sampling_steps=1, overlap=0), **options)
        return json.loads(path.read_text()) if (path := Path("scores/scores.json")).exists() else None

    return evaluate_run


def test_evaluate_resumes_and_rescores_kept_videos(evaluation, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Evaluator, "score_frames", Mock(side_effect=KeyboardInterrupt))
        evaluation()
    [first_video] = Path("scores").glob("videos/*/*")
    modification_time = first_video.stat().st_mtime_ns
    result = evaluation()
    assert first_video.stat().st_mtime_ns == modification_time
    assert (result["samples"]["frames"], result["run"]["step"]) == (12, STEP_COUNT)
    assert [clip["name"] for clip in result["clips"]] == ["clip1", "clip2", "clip3"]
    assert result["run"]["clips_seen_in_training"] == 3
    assert 5 < result["scores"]["psnr"] < 20  # an untrained VAE does not reproduce the ground truth
    with av.open(Path("scores", result["clips"][0]["video"])) as container:
        assert "AI-generated" in container.metadata["comment"]

    monkeypatch.setattr("training.animate.generation.load_sampler", Mock(side_effect=AssertionError))
    assert evaluation() == result
    smaller = evaluation(size=40, limit=2)
    assert smaller["clips"][0]["scores"]["ssim"] != result["clips"][0]["scores"]["ssim"]
    assert smaller["dataset"]["version"] != result["dataset"]["version"]
    assert purge_exports(DatasetDirectory.from_path(Path("dataset")), {"0"}) == [Path("scores").resolve()]
    assert not [*Path("scores").rglob("*.mp4"), *Path("scores").rglob("*.npz")]


def test_evaluate_keeps_its_step_and_obeys_exclusions_while_both_change(evaluation, monkeypatch):
    run, decode_frames = TrainingRun.from_directory(Path("run")), VideoSampler.decode_frames
    expected_hash = compute_content_sha256(run.get_checkpoint_path(STEP_COUNT) / "ema.safetensors")

    def decode_and_change_inputs(sampler, latents):
        run.save_checkpoint(run.checkpoint_steps[-1] + 1, {"model": {"weight": torch.zeros(1)}})
        Exclusions(rejected_clips=frozenset({"clip1"})).write_files(
            DatasetDirectory.from_path(Path("dataset"))
        )
        return decode_frames(sampler, latents)

    monkeypatch.setattr(VideoSampler, "decode_frames", decode_and_change_inputs)
    monkeypatch.setattr("tiktok3k.shards.shard_reader.EXCLUSIONS_INTERVAL_S", 0)
    result = evaluation(limit=2)
    assert (result["run"]["step"], result["run"]["weights_sha256"]["ema.safetensors"]) == (
        STEP_COUNT,
        expected_hash,
    )
    assert [clip["name"] for clip in result["clips"]] == ["clip2"]
    assert [path.stem for path in Path("scores").rglob("*.mp4")] == ["clip2"]
    with pytest.raises(Tiktok3kError, match=f"no checkpoint of step 3, only of {STEP_COUNT}, "):
        evaluation(step=3)


def test_slurm_tasks_divide_the_clips_and_the_last_writes_the_scores(evaluation, monkeypatch):
    monkeypatch.setattr(SlurmOptions, "submit_job", submit_job := Mock(return_value="7"))
    monkeypatch.setattr("training.evaluation.slurm_job.get_max_array_size", lambda: 2)
    assert evaluation(slurm_options=SlurmOptions(slurm=True), legacy=True) is None
    script_name, arguments, *_, sbatch_flags = submit_job.call_args.args
    assert (script_name, sbatch_flags[0]) == ("evaluate.sbatch", "--array=0-1")
    assert f"--step={STEP_COUNT}" in arguments
    for task_index, video_count in ((1, 1), (0, 3)):
        assert not Path("scores/scores.json").exists()
        run_module("tiktok3k_app", "evaluate", *arguments, f"--task-index={task_index}")
        assert len(list(Path("scores").rglob("*.mp4"))) == video_count
    result = json.loads(Path("scores/scores.json").read_text())
    monkeypatch.setattr(
        Evaluator, "score_frames", Mock(side_effect=AssertionError)
    )  # the flags were all passed
    assert evaluation(legacy=True) == result


@pytest.mark.usefixtures("skip_validation")
def test_train_and_evaluate_use_the_named_annotations_and_snapshot(dataset, tmp_path):
    directory = DatasetDirectory.from_path(dataset)
    named_shards = directory.select_annotation_set("other", must_exist=False).shards_directory
    shutil.copytree(directory.shards_directory, named_shards)
    for path in directory.shards_directory.glob("*.tar"):
        path.unlink()
    clips = catalog.read_clips(directory)
    clips = clips.filter(clips["kept"])
    val_clip_id = clips["clip_id"][clips["split"].to_pylist().index("val")].as_py()
    splits = ["train" if split == "val" else "test" for split in clips["split"].to_pylist()]
    clips = clips.set_column(clips.column_names.index("split"), "split", [splits])
    shutil.copytree(directory.catalog_directory, directory.snapshots_directory / "paper")
    write_table(dataset / get_snapshot_path("paper"), clips, {CLIP_COUNTS_KEY: Counter(splits)})

    config = TrainingConfig(**TINY_OVERRIDES, steps=1, annotations="other", snapshot="paper")
    run_train(str(dataset), out=tmp_path / "run", config_options=config)
    run = TrainingRun.from_directory(tmp_path / "run")
    assert (run.config.annotations, run.config.snapshot) == ("other", "paper")
    assert [key.split("-")[0] for key in run.read_sample_keys()[0] if key.endswith("/train")] == [val_clip_id]
    with pytest.raises(Tiktok3kError, match="started with --snapshot=paper"):
        run_train(str(dataset), out=run.directory, config_options=TrainingConfig(snapshot="later"))
    options = {"frames": 2, "weights": tmp_path, "sampling": SamplingConfig(sampling_steps=1)}
    run_evaluate(run.directory, str(dataset), out=tmp_path, snapshot="paper", **options)
    result = json.loads((tmp_path / "scores.json").read_text())
    assert (result["dataset"]["annotations"], result["dataset"]["snapshot"]) == ("other", "paper")
    assert (result["samples"]["videos"], result["run"]["clips_seen_in_training"]) == (2, 0)


def test_run_of_a_named_set_is_evaluated_on_the_unnamed_set(evaluation, monkeypatch, caplog):
    run = TrainingRun.from_directory(Path("run"))
    annotator = {**run.annotator, "maps": ["skeleton"]}
    replace(run, config=replace(run.config, annotations="hd"), annotator=annotator).write_file()
    with pytest.raises(Tiktok3kError, match="pass --annotations none"):
        evaluation()
    monkeypatch.setattr(SlurmOptions, "submit_job", submit_job := Mock(return_value="7"))
    monkeypatch.setattr("training.evaluation.slurm_job.get_max_array_size", lambda: 2)
    evaluation(annotations="none", slurm_options=SlurmOptions(slurm=True))
    assert "--annotations=none" in submit_job.call_args.args[1]
    assert "(skeleton), and these clips are from" in caplog.text
    assert run.merge_resume_config({"annotations": "none"}, force=False).annotations is None


def test_evaluate_gives_ground_truth_frames_top_scores(uninterrupted_run, tmp_path, monkeypatch):
    height, width, frame_count = 320, 176, 6  # large enough for the pose estimator
    write_dataset(dataset := tmp_path / "dataset", {1: frame_count})
    run = TrainingRun.from_directory(shutil.copytree(uninterrupted_run, tmp_path / "run"))
    replace(run, config=replace(run.config, height=height, width=width)).write_file()
    sample = ClipStream(dataset, frames=frame_count, size=(height, width)).get_sample(0)
    frames = sample["rgb"].permute(0, 2, 3, 1).contiguous().numpy()
    monkeypatch.setattr(VideoSampler, "sample_latents", Mock())
    monkeypatch.setattr(VideoSampler, "decode_frames", Mock(return_value=iter(frames)))
    sampling = SamplingConfig(sampling_steps=1)
    run_evaluate(
        run.directory, str(dataset), out=tmp_path, split="train", sampling=sampling, weights=tmp_path
    )
    scores = json.loads((tmp_path / "scores.json").read_text())["scores"]
    assert (scores["psnr"], scores["l1"]) == (100, 0)
    assert scores["follows_joint"] > 0.7
