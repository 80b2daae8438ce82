"""Named annotation sets, and snapshots."""

import json
import os
import shutil
from unittest.mock import Mock

import pytest

import tiktok3k
from annotate.jobs import task
from curation.select.rules import ResetOptions, SelectionRules
from tests.app.fake_workers import write_synthetic_samples
from tests.app.helpers import find_residual_files, reject_clip
from tests.support import read_clip_rows, read_samples
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.snapshots import Snapshot, select_index_rows
from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards.index import ShardIndex
from tiktok3k.shards.shard_reader import ShardReader
from tiktok3k_app.api import run_command
from tiktok3k_app.commands.select import run_select
from tiktok3k_app.review.server import create_app
from tiktok3k_app.review.session import ReviewSession

SMALL_SET = {"name": "small", "annotator": "lite", "max_height": 96}


@pytest.fixture(autouse=True)
def fake_workers(monkeypatch):
    monkeypatch.setattr("annotate.jobs.runner.annotate_clips", write_synthetic_samples)
    monkeypatch.setattr("annotate.jobs.task.annotate_clips", write_synthetic_samples)


def read_output(capsys, *arguments, **flags):
    capsys.readouterr()
    run_command(*arguments, **flags)
    return capsys.readouterr().out


def read_packed_splits(dataset, snapshot=None, annotations=None):
    directory = DatasetDirectory.from_path(dataset).select_annotation_set(annotations)
    index = ShardIndex.from_dataset(directory)
    rows = select_index_rows(
        index.table, index.annotator, snapshot and Snapshot.from_dataset(directory, snapshot)
    )
    return {row["clip_id"]: row["split"] for row in rows.to_pylist()}


def test_named_set_is_stored_beside_the_unnamed_set(dataset, capsys):
    samples, clip_id = read_samples(dataset), read_clip_rows(dataset)[0]["clip_id"]
    run_command("annotate", dataset, dry_run=True, **SMALL_SET)
    assert tiktok3k.DatasetReader(dataset).list_annotation_sets() == []
    assert "--annotations small" in read_output(capsys, "annotate", dataset, **SMALL_SET)
    assert read_samples(dataset) == samples
    assert read_samples(dataset / "annotation_sets/small").keys() == samples.keys()
    assert len(tiktok3k.DatasetReader(dataset, annotations="small").read_arrays(clip_id)["rgb"]) == 2
    status = read_output(capsys, "status", dataset)
    assert "Annotated: 3 of 3" in status
    assert "Annotated as small: 3 of 3" in status
    assert "Annotated: 3 of 3" in read_output(capsys, "annotate", dataset, name="none")
    assert ShardReader(dataset, annotations="none").digest == ShardReader(dataset).digest
    assert "6 samples checked" in read_output(capsys, "verify", dataset)
    with pytest.raises(Tiktok3kError, match="another set with --annotations"):
        run_command("annotate", dataset, annotations="small", max_height=1920)


@pytest.mark.parametrize("name", ["../shards", "", ".hidden", "a b", "x" * 65])
def test_invalid_name_is_rejected(annotated_dataset, name):
    for command, arguments, flags in (("annotate", [], {"name": name}), ("snapshot", [name], {})):
        with pytest.raises(Tiktok3kError, match="must be at most 64 letters"):
            run_command(command, annotated_dataset, *arguments, **flags)


def test_unknown_name_is_reported_with_the_known_ones(dataset):
    run_command("snapshot", dataset, "paper")
    with pytest.raises(Tiktok3kError, match=r"no snapshot 'papr' \(it has: paper\)"):
        tiktok3k.DatasetReader(dataset, snapshot="papr")
    with pytest.raises(Tiktok3kError, match="no annotation set 'big'"):
        tiktok3k.DatasetReader(dataset, annotations="big")


def test_exclusions_and_removal_reach_every_set(dataset, capsys):
    first, second, third = read_clip_rows(dataset, kept=True)
    reject_clip(dataset, third, "other")
    run_select(dataset)
    run_command("annotate", dataset, **SMALL_SET)
    reject_clip(dataset, second, "other")
    set_directory = dataset / "annotation_sets/small"
    assert ShardReader(set_directory).index["clip_id"].to_pylist() == [first["clip_id"]]
    (set_directory / "shards/exclusions.json").unlink()
    with pytest.raises(Tiktok3kError):
        run_command("verify", dataset)
    assert "exclusion list is stale" in capsys.readouterr().out
    run_command("remove", dataset, creator="ann_dances", yes=True)
    assert find_residual_files(dataset, first, "ann_dances") == []
    assert ShardReader(set_directory).index.num_rows == 0


def test_verify_names_and_repairs_the_corrupt_set(ingested_dataset_copy, capsys):
    dataset = ingested_dataset_copy
    run_command("annotate", dataset, **SMALL_SET)
    assert "Annotated: " not in read_output(capsys, "status", dataset)
    run_command("verify", dataset)
    os.truncate(next(dataset.glob("annotation_sets/small/shards/val-*")), 1000)
    for repair, message in ((False, "Annotation set small: The shard val-"), (True, "--annotations small")):
        with pytest.raises(Tiktok3kError, match="has 1 issue"):
            run_command("verify", dataset, repair=repair)
        assert message in capsys.readouterr().out


def test_report_and_review_read_a_named_set(ingested_dataset_copy, tmp_path):
    dataset, out = ingested_dataset_copy, tmp_path / "report"
    run_command("annotate", dataset, **SMALL_SET)
    for flags in ({}, {"annotations": "small"}):
        run_command("report", dataset, out=out, **flags)
        card = (out / "README.md").read_text()
        assert "in the set small, and 0 failed" in card
        assert "annotation_sets/small/shards/train-*.tar" in card
    with pytest.raises(Tiktok3kError, match="no annotation set 'big'"):
        run_command("report", dataset, out=out, annotations="big")

    client = create_app(ReviewSession(DatasetDirectory.from_path(dataset)), "token").test_client()
    clip_id = read_clip_rows(dataset, kept=True)[0]["clip_id"]
    assert client.get(f"/api/clips/{clip_id}/annotation?token=token").json == {"is_annotated": True}
    with client.get(f"/media/maps/{clip_id}?token=token") as response:
        assert (response.status_code, response.mimetype) == (200, "video/mp4")


def test_slurm_jobs_annotate_and_pack_the_named_set(dataset, monkeypatch):
    monkeypatch.setattr(
        "tiktok3k.cluster.slurm.SlurmOptions.submit_job", submit_job := Mock(return_value="7")
    )
    monkeypatch.setattr("annotate.jobs.slurm_array.get_max_array_size", lambda: 1)
    monkeypatch.setattr("annotate.jobs.slurm_array.get_job_states", lambda job_id: ["RUNNING"])
    for name in ("other", "small"):  # one set's job does not block another's
        run_command("annotate", dataset, slurm=True, **SMALL_SET | {"name": name})
    with pytest.raises(Tiktok3kError, match="still annotating"):
        run_command("annotate", dataset, slurm=True, name="small")
    [task_directory], [pack_directory] = (call.args[1] for call in submit_job.call_args_list[2:])
    task.run_array_task(task_directory, 0)
    task.pack_dataset(pack_directory)
    assert [len(read_packed_splits(dataset, annotations=name)) for name in ("other", "small")] == [0, 3]


def test_snapshot_survives_new_rules_splits_and_repacking(workspace):
    dataset = workspace.dataset
    splits, samples = read_packed_splits(dataset), read_samples(dataset)
    for _ in range(2):
        run_command("snapshot", dataset, "paper")
    assert not list(dataset.glob("snapshots/**/*.tar"))
    workspace.ingest_rows("url,split", "first.mp4,test", "second.mp4,train")
    run_select(
        dataset, rules=SelectionRules(min_seconds=1, max_seconds=4.6), resets=ResetOptions(resplit=True)
    )
    run_command("annotate", dataset)
    assert read_packed_splits(dataset, "paper") == splits
    assert read_packed_splits(dataset) == {
        x["clip_id"]: x["split"] for x in read_clip_rows(dataset, kept=True)
    }
    reader = tiktok3k.DatasetReader(dataset, snapshot="paper")
    assert {clip["clip_id"]: clip["split"] for clip in reader.read_clips().to_pylist()} == splits
    assert len(reader.read_arrays(read_clip_id := list(splits)[-1])["rgb"]) == 96
    assert read_samples(dataset)[read_clip_id]["rgb.mp4"] == samples[read_clip_id]["rgb.mp4"]
    assert json.loads(read_samples(dataset)[read_clip_id]["json"])["split"] == "snapshot"
    run_command("verify", dataset)
    with pytest.raises(Tiktok3kError, match="already has a snapshot 'paper'"):
        run_command("snapshot", dataset, "paper")
    run_command("annotate", dataset, snapshot="paper", **SMALL_SET)
    assert read_packed_splits(dataset, "paper", "small") == splits
    run_command("snapshot", dataset, "paper", delete=True)
    run_command("annotate", dataset)
    assert not list(dataset.glob("shards/snapshot-*"))
    assert len(list(dataset.glob("annotations/*.zip"))) == 2


def test_later_exclusions_override_a_snapshot_and_are_reported(dataset, capsys, caplog):
    first, second, third = read_clip_rows(dataset, kept=True)
    run_command("snapshot", dataset, "paper")
    unredacted_snapshots = shutil.copytree(dataset / "snapshots", dataset.parent / "backup")
    run_select(dataset, rules=SelectionRules(min_seconds=1, max_seconds=3))
    run_command("annotate", dataset)
    output = read_output(capsys, "remove", dataset, clip=first["clip_id"], yes=True)
    assert "The snapshot paper loses 1 clip" in output
    assert find_residual_files(dataset, first, "first.mp4", "ann_dances") == []
    assert "removed or excluded since: 1 clip (1 train)" in read_output(capsys, "verify", dataset)
    reject_clip(dataset, third, "other")
    clips = tiktok3k.DatasetReader(dataset, snapshot="paper").read_clips()
    assert clips["clip_id"].to_pylist() == [second["clip_id"]]
    assert "the snapshot paper lacks 2 of its 3 clips (1 train, 1 val)" in caplog.text
    shutil.copytree(unredacted_snapshots, dataset / "snapshots", dirs_exist_ok=True)
    with pytest.raises(Tiktok3kError):
        run_command("verify", dataset)
    assert "A removal was not finished" in capsys.readouterr().out
