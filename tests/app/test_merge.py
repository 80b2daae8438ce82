"""`tiktok3k merge`."""

import errno
import json
import shutil
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import Mock, patch

import av
import pyarrow.parquet as pq
import pytest

import tiktok3k
from curation.measure import measurements
from tests.app.fake_workers import copy_measurements, write_synthetic_samples
from tests.app.helpers import create_feature_store, find_residual_files, reject_clip
from tests.app.test_invariants import SimulatedKill, kill_after
from tests.support import SYNTHETIC_RULES, read_clip_rows, read_samples, read_source_rows, serve_directory
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards.shard_reader import ShardReader
from tiktok3k_app.api import run_command


@pytest.fixture
def build_dataset(manifest, ingested_dataset, tmp_path, monkeypatch):
    """Return a function that ingests and annotates manifest rows. `repost.mp4` duplicates `first.mp4`."""
    monkeypatch.setattr("curation.pipeline.measure_sources", partial(copy_measurements, ingested_dataset))
    monkeypatch.setattr("annotate.jobs.runner.annotate_clips", write_synthetic_samples)
    monkeypatch.setattr("os.fsync", Mock())
    videos = shutil.copytree(manifest.parent, tmp_path / "videos")
    (videos / "repost.mp4").write_bytes((videos / "first.mp4").read_bytes() + b"\0")

    def ingest_and_annotate(name, *rows, max_height=96, **flags):
        (path := videos / f"{name}.csv").write_text("\n".join(["url,split,creator,consent", *rows]))
        run_command("ingest", path, dataset=tmp_path / name, **SYNTHETIC_RULES, **flags)
        run_command("annotate", tmp_path / name, annotator="lite", max_height=max_height)
        return tmp_path / name

    return ingest_and_annotate


def merge_datasets(first, second, **flags):
    run_command("merge", first, second, out=(output := first.parent / "nested/merged"), **flags)
    return output


def read_verdicts(dataset):
    """Return the split, or else the first rejection reason, by the name of each video with one segment."""
    sources = read_source_rows(dataset)
    return {
        sources[clip["source_row"]]["input"].rpartition("/")[2][:-4]: clip["split"] or clip["reasons"][0]
        for clip in read_clip_rows(dataset)
    }


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_merge_reuses_everything_and_decodes_no_video(build_dataset, tmp_path, monkeypatch):
    with serve_directory(tmp_path / "videos") as server:
        first = build_dataset("a", "first.mp4,train", "third.mp4,val")
        second = build_dataset("b", f"{server.url}/second.mp4,train", "third.mp4,test", pause_seconds=0)
    create_feature_store(second)
    contents, open_container = read_file_contents(first) | read_file_contents(second), av.open

    def open_without_decoder(file, **options):
        assert options["container_options"] == {"codec_whitelist": "none"}
        return open_container(file, **options)

    monkeypatch.setattr("av.open", open_without_decoder)
    for name in (
        "av.CodecContext",
        "curation.pipeline.measure_sources",
        "annotate.jobs.runner.annotate_clips",
    ):
        monkeypatch.setattr(name, None)
    merged = merge_datasets(first, second)
    run_command("verify", merged)
    assert read_verdicts(merged) == {"first": "train", "second": "train", "third": "test"}
    assert read_samples(merged) == read_samples(first) | read_samples(second)
    assert len(tiktok3k.DatasetReader(merged).read_features("tags")) == 2
    assert read_file_contents(first) | read_file_contents(second) == contents
    for path in (first, second):
        shutil.rmtree(path)
    for row in read_source_rows(merged):
        assert (merged / row["file_from_dataset"]).samefile(
            catalog.resolve_source_path(DatasetDirectory.from_path(merged), row)
        )


@pytest.mark.parametrize("order", [1, -1])
def test_training_copies_of_test_footage_and_creators_are_dropped(build_dataset, order):
    training = build_dataset("a", "first.mp4,train,ann", "second.mp4,train,bo", "third.mp4,train,cy")
    held_out = build_dataset("b", "repost.mp4,test,bo")
    merged = merge_datasets(*[training, held_out][::order])
    expected = {"first": "links_splits", "second": "links_splits", "third": "train", "repost": "test"}
    assert read_verdicts(merged) == expected
    assert len(read_samples(merged)) == 2
    run_command("verify", merged)


@pytest.mark.parametrize("order", [1, -1])
def test_rule_of_a_later_release_is_rejected(ingested_dataset, ingested_dataset_copy, tmp_path, order):
    path = ingested_dataset_copy / "catalog/clips.parquet"
    table = pq.read_table(path)
    metadata = json.loads(table.schema.metadata[b"tiktok3k"])
    metadata["rules"]["min_tempo"] = 90
    pq.write_table(table.replace_schema_metadata({"tiktok3k": json.dumps(metadata)}), path)
    with pytest.raises(Tiktok3kError, match=r"rules of a later release.*--min-tempo"):
        run_command("merge", *[ingested_dataset, ingested_dataset_copy][::order], out=tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_test_clips_survive_stricter_rules_and_duplicates(build_dataset, capsys):
    first = build_dataset("a", "first.mp4,test", "third.mp4,test")
    second = build_dataset("b", "repost.mp4,test", "second.mp4,train", min_seconds=4.2)
    with pytest.raises(Tiktok3kError, match=r"--min-seconds=4 or --min-seconds=4\.2$"):
        merge_datasets(first, second)
    with pytest.raises(Tiktok3kError, match="lacks 1 test clip"):
        merge_datasets(first, second, min_seconds=4.8, target=2)
    merged = merge_datasets(first, second, min_seconds=4.8)
    assert read_verdicts(merged) == {
        "first": "test",
        "third": "test",
        "repost": "test",
        "second": "too_short",
    }
    merge_datasets(first, second, min_seconds=1, max_seconds=4.6)
    assert "with other boundaries: 2 test clips" in capsys.readouterr().out


@pytest.mark.parametrize("exclusion", ["remove", "no", "maybe", "under_age", "other"])
def test_exclusion_in_one_dataset_holds_for_the_other(build_dataset, capsys, exclusion):
    consent = exclusion if exclusion in ("no", "maybe") else ""
    first = build_dataset("a", "first.mp4,train,ann", "third.mp4,train")
    build_dataset("a", f"first.mp4,train,ann,{consent}", "third.mp4,train")
    second = build_dataset("b", "first.mp4,test,,yes", "repost.mp4,test", keep_duplicates=True)
    clip = read_clip_rows(second)[0]
    if exclusion == "remove":
        run_command("remove", first, creator="ann", yes=True)
    elif not consent:
        reject_clip(first, clip, exclusion)
    merged = merge_datasets(first, second, keep_duplicates=True)
    assert "Excluded by a removal, refusal or rejection: 2 test clips" in capsys.readouterr().out
    assert ShardReader(merged).index.num_rows == len(read_samples(merged)) == 1
    assert len(list(merged.glob("annotations/*.zip"))) == (2 if exclusion in ("maybe", "other") else 0)
    if exclusion == "remove":
        assert find_residual_files(merged, clip, "first.mp4") == []
    run_command("verify", merged)


def test_other_annotators_output_gets_its_own_set(build_dataset, capsys):
    merged = merge_datasets(build_dataset("a", "first.mp4"), build_dataset("b", "second.mp4", max_height=128))
    assert "which is in the set annotations-2" in capsys.readouterr().out
    assert [len(read_samples(path)) for path in (merged, merged / "annotation_sets/annotations-2")] == [1, 1]


def test_measurements_of_any_version_are_copied_unchanged(build_dataset, monkeypatch):
    first, second = build_dataset("a", "first.mp4"), build_dataset("b", "second.mp4")
    monkeypatch.setattr(measurements, "MEASUREMENT_VERSION", measurements.MEASUREMENT_VERSION + 1)
    monkeypatch.setattr("pathlib.Path.hardlink_to", Mock(side_effect=OSError(errno.EXDEV, "other device")))
    merged = merge_datasets(first, second)
    for path in (*first.glob("measurements/*"), *second.glob("measurements/*")):
        assert (merged / "measurements" / path.name).read_bytes() == path.read_bytes()
    assert len(read_samples(merged)) == 2


def test_dataset_of_release_0_1_0_keeps_its_clips_and_samples(build_dataset, tmp_path):
    shutil.unpack_archive(Path(__file__).parent.parent / "fixtures/release-0.1.0.tar.xz", tmp_path / "old")
    old, new = tmp_path / "old/dataset", build_dataset("new", "second.mp4,train", min_seconds=4.4)
    rules = catalog.read_stored_rules(DatasetDirectory.from_path(old)) | SYNTHETIC_RULES
    contents = read_file_contents(old)
    merged = merge_datasets(old, new, **rules | {"keep_duplicates": True})
    assert read_samples(merged).keys() == read_samples(old).keys()
    assert len(list(merged.glob("measurements/*.pinned-*"))) == len(read_samples(old))
    assert read_file_contents(old) == contents


def test_killed_merge_resumes_and_never_exposes_a_training_copy(build_dataset, tmp_path):
    first, second = (
        build_dataset("a", "first.mp4,train", "third.mp4,train"),
        build_dataset("b", "repost.mp4,test"),
    )
    leaked_id = read_clip_rows(first)[0]["clip_id"]
    for operation_count in count(0, 3):
        try:
            with (
                patch("tiktok3k.storage.lease.has_process_exited", return_value=True),
                kill_after(operation_count),
            ):
                merged = merge_datasets(first, second)
            break
        except SimulatedKill:
            assert not list(tmp_path.glob("nested/merged/shards/*.tar")) or leaked_id not in read_samples(
                tmp_path / "nested/merged"
            )
    assert len(read_samples(merged)) == 2
    run_command("verify", merged)


def test_invalid_arguments_change_nothing(dataset, ingested_dataset, tmp_path):
    contents = read_file_contents(tmp_path)
    for output in (dataset, dataset / "merged", tmp_path):
        with pytest.raises(Tiktok3kError, match="--out must be a new or empty directory"):
            run_command("merge", dataset, ingested_dataset, out=output)
    with pytest.raises(Tiktok3kError, match="two or more different datasets, got 1"):
        run_command("merge", dataset, dataset, out=tmp_path / "merged")
    assert read_file_contents(tmp_path) == contents
