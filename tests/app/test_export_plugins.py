"""Exporter plugins get the runner's guarantees without any code of their own."""

import csv
import json
import sys
import threading
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
import yaml

import tiktok3k
from curation.select.decisions import ReviewDecision
from tests.support import read_clip_rows, read_samples
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.storage.output_directory import OutputDirectory
from tiktok3k_app.api import run_command
from tiktok3k_app.export.base import EXPORTERS, Exporter, ExportFile
from tiktok3k_app.export.command import run_export
from tiktok3k_app.report.command import run_report


def write_boxes(clip, path):
    path.write_text(json.dumps(clip.row["track"]))


BOXES = Exporter(name="boxes", suffix=".json", write_clip=write_boxes)


@pytest.fixture
def run_plugin(monkeypatch, tmp_path):
    """A function that runs an exporter as `package.module:Name`, and returns the output directory."""
    module = ModuleType("example_plugin")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)

    def run_exporter(dataset, exporter, **flags):
        module.EXPORTER = exporter
        run_export(dataset, format="example_plugin:EXPORTER", **flags)
        return tmp_path / "export" / exporter.name

    return run_exporter


def read_table_rows(output_directory):
    return list(csv.DictReader((output_directory / "metadata.csv").read_text().splitlines()))


def read_modification_times(output_directory):
    return {path.stem: path.stat().st_mtime_ns for path in (output_directory / "clips").iterdir()}


def test_minimal_plugin_writes_a_file_and_a_row_per_clip(dataset, run_plugin):
    output_directory = run_plugin(dataset, BOXES)
    for clip, row in zip(read_clip_rows(dataset, kept=True), read_table_rows(output_directory), strict=True):
        assert (row["clip_id"], row["split"]) == (clip["clip_id"], clip["split"])
        assert json.loads((output_directory / row["file_name"]).read_text()) == clip["track"]


def test_exported_clip_provides_source_sample_and_arrays(dataset, run_plugin):
    def write_keypoints(clip, path):
        arrays = clip.read_arrays()
        assert clip.source_path.name == "third.mp4"
        assert arrays["rgb"].shape[:2] == (clip.row["frames"], clip.sample.size.height)
        np.save(path, arrays["skeleton"])  # it appends ".npy" to a path without that suffix
        path.with_suffix(".log").touch()

    exporter = Exporter(name="keypoints", suffix=".npy", write_clip=write_keypoints)
    [path] = (run_plugin(dataset, exporter, split="val") / "clips").iterdir()
    expected = tiktok3k.decode(read_samples(dataset)[path.stem])["skeleton"]
    np.testing.assert_array_equal(np.load(path), expected)


def test_workers_write_clips_concurrently(dataset, run_plugin):
    barrier = threading.Barrier(3, timeout=60)
    exporter = replace(BOXES, write_clip=lambda clip, path: path.write_text(str(barrier.wait())))
    paths = (run_plugin(dataset, exporter, workers=3) / "clips").iterdir()
    assert sorted(path.read_text() for path in paths) == ["0", "1", "2"]


def test_rerun_writes_only_clips_whose_row_or_version_changed(dataset, run_plugin):
    output_directory = run_plugin(dataset, BOXES)
    initial_times = read_modification_times(output_directory)
    assert read_modification_times(run_plugin(dataset, BOXES)) == initial_times

    clip = read_clip_rows(dataset, kept=True)[0]
    span = {column: clip[column] for column in ("source_id", "start_s", "end_s")}
    ReviewDecision(**span, verdict="keep").write_file(DatasetDirectory.from_path(dataset))  # sets `approved`
    updated_times = read_modification_times(run_plugin(dataset, BOXES))
    assert [clip_id for clip_id, _ in updated_times.items() - initial_times.items()] == [clip["clip_id"]]

    final_times = read_modification_times(run_plugin(dataset, replace(BOXES, version=2)))
    assert not final_times.items() & updated_times.items()


def test_edited_file_is_replaced_only_with_overwrite(dataset, run_plugin):
    [path] = (run_plugin(dataset, BOXES, split="val") / "clips").iterdir()
    path.write_text("edited")
    with pytest.raises(Tiktok3kError, match="has been edited"):
        run_plugin(dataset, replace(BOXES, version=2), split="val")
    assert path.read_text() == "edited"
    run_plugin(dataset, replace(BOXES, version=2), split="val", overwrite=True)
    assert json.loads(path.read_text())


def test_remove_purges_files_and_rows_without_a_clip_id(dataset, run_plugin):
    table_only = Exporter(name="lengths", build_metadata_row=lambda clip: {"frames": clip.row["frames"]})
    removed_id, *remaining_ids = (clip["clip_id"] for clip in read_clip_rows(dataset, kept=True))
    boxes_directory, table_directory = run_plugin(dataset, BOXES), run_plugin(dataset, table_only)
    assert not (table_directory / "clips").exists()

    def assert_clip_is_absent():
        assert set(read_modification_times(boxes_directory)) == set(remaining_ids)
        for output_directory in (boxes_directory, table_directory):
            assert [row["clip_id"] for row in read_table_rows(output_directory)] == remaining_ids

    run_command("remove", dataset, clip=removed_id, yes=True)
    assert_clip_is_absent()
    for exporter in (BOXES, table_only):
        run_plugin(dataset, exporter)
    assert_clip_is_absent()


def test_unannotated_dataset_exports_only_if_annotations_are_not_required(ingested_dataset_copy, run_plugin):
    with pytest.raises(Tiktok3kError, match="3 clips still to annotate"):
        run_plugin(ingested_dataset_copy, BOXES)
    output_directory = run_plugin(ingested_dataset_copy, replace(BOXES, requires_annotations=False))
    assert len(read_table_rows(output_directory)) == 3


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"name": "my boxes"}, "Exporter.name .* got 'my boxes'"),
        ({"suffix": "json"}, "Exporter.suffix .* got 'json'"),
        ({"table_name": "rows.csv"}, "table_name .* got 'rows.csv'"),
        ({"list_extra_files": lambda clips: [ExportFile(name="../all", write=print)]}, "got '../all'"),
        ({"cache_key_columns": ("color",)}, "cache_key_columns .*color"),
        ({"write_clip": lambda clip, path: None}, "did not create its path"),
        ({"write_clip": lambda clip, path: clip.sample, "requires_annotations": False}, "must set requires"),
    ],
)
def test_invalid_plugin_error_names_the_field(dataset, run_plugin, fields, expected_message):
    with pytest.raises(Tiktok3kError, match=expected_message):
        run_plugin(dataset, replace(BOXES, **fields))


def test_builtin_formats_load_and_are_listed(dataset):
    for name in EXPORTERS.builtins:
        assert EXPORTERS.load_plugin(name).name == name
        assert f"`{name}`" in run_export.__doc__
    with pytest.raises(Tiktok3kError, match="unknown exporter 'cocoa'; use one of clips, champ"):
        run_export(dataset, format="cocoa")


def test_builtin_file_key_is_stable(ingested_dataset_copy, tmp_path):
    """Exports store this key, so a change would make every existing export outdated."""
    run_export(ingested_dataset_copy, out=tmp_path / "export", split="val")
    clip = read_clip_rows(ingested_dataset_copy, kept=True)[-1]
    record = OutputDirectory(tmp_path / "export").read_metadata()[f"clips/{clip['clip_id']}.mp4"]
    assert record["key"] == compute_short_hash("clips", [96, 360, 640, 0, 0])


@pytest.mark.parametrize("output_name", ["report", "dataset"])
def test_dataset_card_paths_match_the_shards_from_its_directory(dataset, tmp_path, output_name):
    run_report(dataset, out=(output_directory := tmp_path / output_name))
    [config] = yaml.safe_load((output_directory / "README.md").read_text().split("---")[1])["configs"]
    assert [entry["split"] for entry in config["data_files"]] == ["train", "validation"]
    paths = {
        path.resolve() for entry in config["data_files"] for path in output_directory.glob(entry["path"])
    }
    assert paths == set(dataset.glob("shards/*.tar"))
