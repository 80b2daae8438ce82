"""Annotations, rules, splits and users' files persist unless a flag requests a change."""

import json
import os
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch

import tiktok3k
from annotate.command import run_annotate
from curation.select.rules import ResetOptions, SelectionRules
from tests.app.fake_workers import write_synthetic_samples
from tests.app.in_process import run_in_process
from tests.support import read_clip_rows, read_samples
from tiktok3k.dataset.catalog import read_stored_rules
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k_app.commands.remove import SourceQuery, run_remove
from tiktok3k_app.commands.select import run_select
from tiktok3k_app.commands.verify import run_verify
from tiktok3k_app.export.command import run_export
from tiktok3k_app.report.command import run_report
from training.animate.command import run_animate
from training.evaluation.command import run_evaluate
from training.match.command import run_match

EDITED_CAPTIONS = ("url,split,caption", "first.mp4,train,one", "second.mp4,train,two", "third.mp4,val,three")


def read_splits(dataset):
    return [clip["split"] for clip in read_clip_rows(dataset, kept=True)]


def test_shards_are_adopted_after_an_old_index_is_restored(workspace):
    dataset = workspace.dataset
    old_index = (dataset / "shards/index.parquet").read_bytes()
    workspace.ingest_rows(*EDITED_CAPTIONS)
    run_annotate(dataset)
    samples = read_samples(dataset)
    for command in (run_annotate, lambda path: run_verify(path, repair=True)):
        (dataset / "shards/index.parquet").write_bytes(old_index)
        command(dataset)
        assert read_samples(dataset) == samples
        run_verify(dataset)


def test_restored_shard_is_adopted_without_its_removed_samples(dataset, tmp_path):
    first, second, _ = read_clip_rows(dataset, kept=True)
    shard_backup = shutil.move(shard := next(dataset.glob("shards/train-*.tar")), tmp_path)
    run_remove(dataset, query=SourceQuery(creator=("ann_dances", "cy_steps")), yes=True)
    shutil.copy(shard_backup, shard)
    os.truncate(shard, shard.stat().st_size // 2)  # as in the middle of the copy
    with pytest.raises(Tiktok3kError, match="is not in the index, and is truncated"):
        run_annotate(dataset)
    shutil.copy(shard_backup, shard)
    run_verify(dataset, repair=True)
    assert list(read_samples(dataset)) == [second["clip_id"]] != [first["clip_id"]]


def test_open_stream_yields_the_same_samples_after_a_repack(workspace):
    stream = tiktok3k.ClipStream(workspace.dataset, frames=2, size=(64, 40))
    expected_frames, shards = (
        [item["rgb"] for item in islice(stream, 4)],
        set(workspace.dataset.glob("shards/*.tar")),
    )
    workspace.ingest_rows(*EDITED_CAPTIONS)
    run_annotate(workspace.dataset)
    assert not any(map(Path.exists, shards))
    torch.testing.assert_close([item["rgb"] for item in islice(stream, 4)], expected_frames)


def test_rule_flag_changes_only_that_rule(manifest, ingested_dataset_copy):
    def read_rules():
        rules = read_stored_rules(DatasetDirectory.from_path(ingested_dataset_copy))
        return [rules[name] for name in ("max_seconds", "min_seconds", "full_body", "target")]

    run_in_process("select", ingested_dataset_copy, "--max-seconds=40", "--full-body", "--target=2")
    run_in_process("ingest", manifest, "--dataset", ingested_dataset_copy, "--min-seconds=30")
    assert read_rules() == [40, 30, True, 2]
    changed_rules = run_in_process("status", ingested_dataset_copy).partition("Rules at their defaults")[0]
    expected_flags = {"--min-seconds=30.0", "--max-seconds=40.0", "--full-body=True", "--target=2"}
    assert expected_flags <= set(changed_rules.partition("you set:")[2].split())
    run_in_process("select", ingested_dataset_copy, "--no-full-body", "--target=none")
    assert read_rules() == [40, 30, False, None]
    run_in_process("select", ingested_dataset_copy, "--reset-rules", "--min-seconds=2")
    assert read_rules() == [20, 2, False, None]


def test_splits_change_only_with_resplit(workspace, capsys):
    dataset = workspace.dataset
    workspace.ingest_rows("url", "first.mp4")
    run_select(dataset, rules=SelectionRules(val_share=0, test_share=1))
    workspace.ingest_rows("url,split", "first.mp4,", "second.mp4,", "third.mp4,train")
    assert read_splits(dataset) == ["train", "train", "val"]
    assert "third.mp4 stays in val, not train" in capsys.readouterr().out
    run_select(dataset, resets=ResetOptions(resplit=True))
    assert read_splits(dataset) == ["test", "test", "train"]


def test_changed_split_fraction_applies_only_to_new_sources(workspace):
    workspace.ingest_rows("url", "first.mp4")
    run_select(
        workspace.dataset, rules=SelectionRules(val_share=0, test_share=0), resets=ResetOptions(resplit=True)
    )
    run_select(workspace.dataset, rules=SelectionRules(test_share=1))
    workspace.ingest_rows("url", "first.mp4", "second.mp4")
    assert read_splits(workspace.dataset) == ["train", "test"]


def test_export_is_updated_after_reannotation(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("annotate.jobs.runner.annotate_clips", write_synthetic_samples)
    run_export(dataset, format="coco", out=tmp_path / "export", split="val")
    for name in ("shards", "annotations"):
        shutil.rmtree(dataset / name)
    run_in_process("annotate", dataset, "--annotator=lite", "--maps=seg", "--max-height=64")
    run_export(dataset, format="coco", out=tmp_path / "export", split="val")
    [path] = tmp_path.glob("export/clips/*")
    assert json.loads(path.read_text())["images"][0]["height"] == 64


def test_export_keeps_another_datasets_export_and_edited_files(dataset, tmp_path):
    run_export(dataset, format="coco", out=(export_directory := tmp_path / "export"))
    other_dataset = shutil.copytree(dataset, tmp_path / "other")
    (other_dataset / "dataset.json").write_text('{"format_version": 1}')
    with pytest.raises(Tiktok3kError, match="another dataset"):
        run_export(other_dataset, format="coco", out=export_directory)
    edited_path = export_directory / f"clips/{read_clip_rows(dataset)[2]['clip_id']}.json"
    edited_path.write_text("{}")
    run_export(dataset := dataset.rename(tmp_path / "moved"), format="coco", out=export_directory)
    run_select(dataset, rules=SelectionRules(min_seconds=4.2))
    with pytest.raises(Tiktok3kError, match="has been edited"):
        run_export(dataset, format="coco", out=export_directory)
    assert edited_path.read_text() == "{}"
    run_export(dataset, format="coco", out=export_directory, overwrite=True)
    assert len(list(export_directory.glob("clips/*"))) == 2


def test_report_replaces_its_own_files_until_they_are_edited(annotated_dataset, tmp_path):
    for _ in range(2):
        run_report(annotated_dataset, out=tmp_path)
    (card := tmp_path / "README.md").write_text(text := card.read_text() + "Our license terms.")
    with pytest.raises(Tiktok3kError, match=r"README\.md has been edited"):
        run_report(annotated_dataset, out=tmp_path)
    assert card.read_text() == text
    run_report(annotated_dataset, out=tmp_path, overwrite=True)
    assert "Our license terms" not in card.read_text()


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("source.mp4", lambda path: run_animate(path, out=path / "source.mp4", prompt="hop", pose_only=True)),
        ("scores.md", lambda path: run_evaluate(path, str(path), out=path)),
        ("side_by_side.mp4", lambda path: run_match(path / "video.mp4", out=path)),
    ],
)
def test_existing_file_is_not_overwritten(tmp_path, name, command):
    (tmp_path / name).write_text("the user's")
    with pytest.raises(Tiktok3kError, match=f"{name} exists already.*--overwrite"):
        command(tmp_path)
    assert (tmp_path / name).read_text() == "the user's"
