"""Removals, refusals of consent and rejections take effect immediately, for every reader."""

from itertools import islice
from unittest.mock import Mock

import pytest

import tiktok3k
from curation.ingest import run_ingest
from curation.select.decisions import ReviewDecision
from curation.select.rules import SelectionRules
from tests.app.helpers import reject_clip
from tests.app.in_process import run_in_process
from tests.support import (
    SYNTHETIC_FLAGS,
    read_clip_rows,
    read_samples,
    render_dance_frames,
    run_cli,
    serve_directory,
    write_video,
)
from tests.training.helpers import TINY_OVERRIDES, read_losses
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards.unpacked import get_clip_id
from tiktok3k_app.commands.remove import SourceQuery, run_reinstate, run_remove
from tiktok3k_app.commands.select import run_select
from tiktok3k_app.commands.verify import run_verify
from tiktok3k_app.export.command import run_export
from tiktok3k_app.report.command import run_report
from training.config import TrainingConfig
from training.train import run_train

FIRST_CREATOR_QUERY = SourceQuery(creator=("ann_dances",))


def open_stream(location):
    return tiktok3k.ClipStream(location, frames=1, size=(64, 40))


def read_clip_ids(stream):
    return {item["clip_id"] for item in islice(stream, 4)}


def list_stored_clip_ids(dataset):
    return {*read_samples(dataset), *(get_clip_id(path.stem) for path in dataset.glob("annotations/*.zip"))}


@pytest.mark.parametrize("deleted_item", ["file", "row", "row in release 0.1.0"])
def test_remove_finds_a_source_whose_file_or_row_is_deleted(workspace, deleted_item):
    dataset, clip = workspace.dataset, read_clip_rows(workspace.dataset)[0]
    if deleted_item == "file":
        (workspace.videos / "first.mp4").unlink()
    workspace.ingest_rows(
        "url,creator", "first.mp4,ann_dances" if deleted_item == "file" else "third.mp4,", "second.mp4,"
    )
    if deleted_item == "row in release 0.1.0":
        for path in dataset.glob("inputs/*.json"):
            path.write_text(path.read_text().replace('"past_entries"', '"unknown"').replace("ann_dances", ""))
    run_remove(dataset, query=FIRST_CREATOR_QUERY, yes=True)
    assert clip["clip_id"] not in list_stored_clip_ids(dataset)
    assert not (dataset / f"measurements/{clip['source_id']}.safetensors").exists()


def test_remove_finds_a_download_whose_row_is_deleted(workspace):
    with serve_directory(workspace.videos) as server:
        workspace.ingest_rows("url,creator", f"{server.url}/duo.mp4,dee", download_only=True)
    workspace.ingest_rows("url", "second.mp4")
    assert list(workspace.dataset.glob("downloads/*.mp4"))
    run_remove(workspace.dataset, query=SourceQuery(creator=("dee",)), yes=True)
    assert not list(workspace.dataset.glob("downloads/*"))


def test_consent_refusal_applies_until_reinstate(workspace):
    dataset, (first, second, *_) = workspace.dataset, read_clip_rows(workspace.dataset)
    run_export(dataset, format="coco", out=(export_directory := dataset.parent / "export"))
    workspace.ingest_rows("url,creator,Consent (y/n)", "first.mp4,ann_dances,n", "second.mp4,,y")
    assert read_clip_ids(open_stream(dataset)) == {second["clip_id"]}
    assert first["clip_id"] not in list_stored_clip_ids(dataset)
    assert (
        first["clip_id"]
        not in str(list(export_directory.rglob("*"))) + (export_directory / "metadata.csv").read_text()
    )
    with pytest.raises(Tiktok3kError, match="still refuses"):
        run_reinstate(dataset, query=FIRST_CREATOR_QUERY)
    run_ingest(str(workspace.videos / "first.mp4"), dataset=dataset)
    workspace.ingest_rows("url,creator,consent", "first.mp4,ann_dances,yes", "second.mp4,,yes")
    assert first["clip_id"] not in {clip["clip_id"] for clip in read_clip_rows(dataset)}
    run_reinstate(dataset, query=FIRST_CREATOR_QUERY)
    assert first["clip_id"] in {clip["clip_id"] for clip in read_clip_rows(dataset, kept=True)}


def test_ingest_excludes_a_duplicate_of_a_file_that_never_had_consent(manifest, tmp_path):
    write_video(tmp_path / "repost.mp4", [frame[:, ::-1] for frame in render_dance_frames(1)[:72]])
    (tmp_path / "manifest.csv").write_text(
        f"url,consent\n{manifest.with_name('first.mp4')},no\nrepost.mp4,\n"
    )
    run_cli(
        "ingest",
        tmp_path / "manifest.csv",
        "--dataset",
        tmp_path / "dataset",
        "--min-seconds=2",
        *SYNTHETIC_FLAGS,
    )
    assert [clip["reasons"] for clip in read_clip_rows(tmp_path / "dataset")] == [["excluded"]]


def test_ambiguous_consent_excludes_the_source_and_keeps_its_samples(workspace, capsys):
    dataset, (first, second, *_) = workspace.dataset, read_clip_rows(workspace.dataset)
    workspace.ingest_rows("url,consent", "second.mp4,yes", "first.mp4,not sure")
    assert "first.mp4: consent is ambiguous: consent is 'not sure' in row 3" in capsys.readouterr().out
    assert read_clip_ids(open_stream(dataset)) == {second["clip_id"]}
    assert first["clip_id"] in list_stored_clip_ids(dataset)
    workspace.ingest_rows("url,consent", "second.mp4,yes", "first.mp4,yes")
    assert read_clip_ids(open_stream(dataset)) == {first["clip_id"], second["clip_id"]}


def test_open_stream_skips_a_rejected_clip_locally_and_over_http(dataset, monkeypatch):
    first, second, *_ = read_clip_rows(dataset)
    with serve_directory(dataset) as server:
        streams = [open_stream(dataset), open_stream(server.url)]
        reject_clip(dataset, first, "other")
        monkeypatch.setattr("tiktok3k.shards.shard_reader.EXCLUSIONS_INTERVAL_S", 0)
        assert [read_clip_ids(stream) for stream in streams] == [{second["clip_id"]}] * 2
    reject_clip(dataset, second, "other")
    with pytest.raises(Tiktok3kError, match="every clip of this stream has been excluded"):
        streams[0].get_sample(0)


def test_under_age_mark_excludes_the_whole_source_despite_a_later_keep(dataset):
    run_select(dataset, rules=SelectionRules(min_seconds=1, max_seconds=3))
    first, second, *_ = read_clip_rows(dataset)
    reject_clip(dataset, first, "under_age")
    ReviewDecision(source_id=first["source_id"], start_s=0, end_s=5, verdict="keep").write_file(
        DatasetDirectory.from_path(dataset)
    )
    run_select(dataset)
    assert [
        clip["reasons"] for clip in read_clip_rows(dataset) if clip["source_id"] == second["source_id"]
    ] == [["rejected", "under_age"]] * 2
    assert len(list_stored_clip_ids(dataset)) == 2


def test_export_and_report_apply_decisions_of_a_killed_review(dataset, tmp_path):
    clips = read_clip_rows(dataset, kept=True)
    run_export(dataset, format="coco", out=tmp_path / "export")
    ReviewDecision(
        source_id=clips[0]["source_id"], start_s=0, end_s=2, verdict="trim", reason="trimmed"
    ).write_file(DatasetDirectory.from_path(dataset))
    run_report(dataset, out=tmp_path / "report")
    assert "trimmed away" in (tmp_path / "report/README.md").read_text()
    for clip in clips:
        reject_clip(dataset, clip, "other")
    with pytest.raises(Tiktok3kError, match="is now empty"):
        run_export(dataset, format="coco", out=tmp_path / "export")
    assert not list(tmp_path.glob("export/clips/*"))


def test_remove_purges_exports_and_lists_runs_that_remain_resumable(dataset, tmp_path, capsys):
    clip, run = read_clip_rows(dataset)[0], tmp_path / "run"
    run_export(dataset, format="release", out=tmp_path / "release")
    with (manifest := tmp_path / "release/manifest.csv").open("a") as file:
        file.write("my own row\n")
    run_train(str(dataset), out=run, config_options=TrainingConfig(**TINY_OVERRIDES, steps=1))
    run_remove(dataset, query=FIRST_CREATOR_QUERY, yes=True)
    assert f"Training run that used them (not modified): {run}" in capsys.readouterr().out
    rows = manifest.read_text().splitlines()
    assert (len(rows), rows[-1], clip["clip_id"] in str(rows)) == (4, "my own row", False)
    run_train(str(dataset), out=run, config_options=TrainingConfig(steps=2))
    assert len(read_losses(run)) == 2
    run_remove(dataset, query=SourceQuery(creator=("cy_steps",)), yes=True)  # validation only
    assert "Trained on" not in capsys.readouterr().out


def test_verify_fails_after_a_removal_that_could_not_write_its_shard(dataset, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(
            "tiktok3k.shards.compaction._copy_ranges", Mock(side_effect=OSError("No space left on device"))
        )
        with pytest.raises(OSError, match="No space"):
            run_remove(dataset, query=FIRST_CREATOR_QUERY, yes=True)
    with pytest.raises(Tiktok3kError):
        run_verify(dataset)
    assert "contains samples that are not in the index" in capsys.readouterr().out
    assert "1 shard still with excluded samples" in run_in_process("status", dataset)
    run_verify(dataset, repair=True)
    assert len(read_samples(dataset)) == 2
