import json
import os
import shutil

import cv2
import numpy as np
import pytest

from curation.ingest import run_ingest
from curation.select.rules import SelectionRules
from tests.support import (
    SYNTHETIC_FLAGS,
    create_solo_scene,
    kill_when,
    read_clip_rows,
    read_samples,
    read_source_rows,
    render_dance_frames,
    run_cli,
    serve_directory,
    write_video,
)
from tiktok3k import decode
from tiktok3k.dataset.catalog import resolve_source_path
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.video.formats import list_mask_files
from tiktok3k.video.geometry import Size
from tiktok3k_app.api import run_command

IMPORT_PROFILING_ENV = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}


def test_ingest_keeps_solo_dancers_and_catalogs_every_segment(ingested_dataset):
    sources, clips = read_source_rows(ingested_dataset), read_clip_rows(ingested_dataset)
    assert [source["status"] for source in sources] == ["ok"] * 4 + ["failed"]
    assert "web page" in sources[4]["reason"]
    assert [(clip["start_s"], clip["end_s"], clip["split"], clip["reasons"]) for clip in clips] == [
        (0, 5, "train", []),
        (0, 4.5, "train", []),
        (0, 4, "val", []),
        (0, 2, None, ["second_person"]),
    ]
    assert (clips[0]["width"], clips[0]["height"], clips[0]["frames"], clips[0]["framing"]) == (
        360,
        640,
        120,
        "full",
    )
    assert sources[0]["studio"] == json.loads(clips[0]["provenance"])["studio"] == "north"


def test_rerun_imports_neither_ray_nor_a_model(manifest, dataset):
    expected_clips = read_clip_rows(dataset)
    for command in (["ingest", manifest, "--dataset", dataset], ["annotate", dataset], ["status", dataset]):
        imported = {
            line.rpartition("|")[2].strip()
            for line in run_cli(*command, env=IMPORT_PROFILING_ENV).splitlines()
        }
        assert "pyarrow" in imported
        assert not imported & {"ray", "torch", "av", "yt_dlp", "ai_edge_litert"}
    assert read_clip_rows(dataset) == expected_clips


def test_killed_ingest_resumes_to_the_same_catalog(manifest, ingested_dataset, tmp_path):
    dataset_directory = tmp_path / "dataset"
    kill_when(
        lambda: list(dataset_directory.glob("inputs/*.json")),
        "ingest",
        manifest,
        "--dataset",
        dataset_directory,
    )
    kill_when(
        lambda: list(dataset_directory.glob("measurements/*.safetensors")),
        "ingest",
        manifest,
        "--dataset",
        dataset_directory,
    )
    run_cli("ingest", manifest, "--dataset", dataset_directory, *SYNTHETIC_FLAGS)
    assert read_clip_rows(dataset_directory) == read_clip_rows(ingested_dataset)
    assert not list(dataset_directory.rglob("*.tmp"))


def test_download_only_then_offline_builds_the_same_catalog_without_secrets(
    manifest, ingested_dataset, tmp_path
):
    cookies = tmp_path / "cookies.txt"
    cookies.write_text(cookie_text := "127.0.0.1\tFALSE\t/\tFALSE\t0\tsession\tCOOKIESECRET\n")
    with serve_directory(manifest.parent) as server:
        url_manifest = tmp_path / "urls.csv"
        url_manifest.write_text(
            f"url,consent\n{server.url}/first.mp4?token=URLSECRET,\n{server.url}/second.mp4,no\n"
            f"{server.url}/gone.mp4,\nftp://127.0.0.1/a.mp4,\n"
        )
        server.answers["/first.mp4"] = [503]
        arguments = ["ingest", url_manifest, "--dataset", dataset_directory := tmp_path / "dataset"]
        output = run_cli(*arguments, "--offline", expected_status=1) + run_cli(
            *arguments, "--download-only", "--cookies", cookies
        )
        assert not (dataset_directory / "measurements").exists()
        assert not any("second" in path for path, _ in server.requests)
        assert any("COOKIESECRET" in headers.get("Cookie", "") for _, headers in server.requests)
    shutil.copytree(ingested_dataset / "measurements", dataset_directory / "measurements")
    output += run_cli(*arguments, "--offline", *SYNTHETIC_FLAGS)
    assert [source["status"] for source in read_source_rows(dataset_directory)] == [
        "ok",
        "removed",
        "failed",
        "failed",
    ]
    assert [clip["clip_id"] for clip in read_clip_rows(dataset_directory)] == [
        read_clip_rows(ingested_dataset)[0]["clip_id"]
    ]
    stored_json = b"".join(path.read_bytes() for path in dataset_directory.rglob("*.json"))
    assert (
        "SECRET"
        not in output
        + repr(read_source_rows(dataset_directory))
        + repr(read_clip_rows(dataset_directory))
        + stored_json.decode()
    )
    assert cookies.read_text() == cookie_text


def test_moved_dataset_accepts_new_rules_and_time_spans(manifest, ingested_dataset_copy, tmp_path):
    moved_dataset = ingested_dataset_copy.rename(tmp_path / "moved_dataset")
    assert "Kept: 1 clip" in run_cli("select", moved_dataset, "--min-seconds", 4.8)
    assert read_clip_rows(moved_dataset)[1]["reasons"] == ["too_short"]
    assert "Kept: 1 clip" in run_cli("ingest", manifest, "--dataset", moved_dataset)
    (tmp_path / "rules.toml").write_text("min-side = 400\nmin-seconds = 9\n")
    run_cli("select", moved_dataset, "--config", tmp_path / "rules.toml", "--min-seconds", 1)
    assert read_clip_rows(moved_dataset)[0]["reasons"] == ["low_resolution"]
    (tmp_path / "span.csv").write_text(f"url,start,end\n{manifest.with_name('first.mp4')},0:00.5,\n")
    run_cli("ingest", tmp_path / "span.csv", "--dataset", moved_dataset, "--reset-rules", *SYNTHETIC_FLAGS)
    assert len(read_clip_rows(moved_dataset, kept=True)) == 3


def test_exclude_like_persists_across_selections(ingested_dataset_copy, tmp_path):
    (benchmark := tmp_path / "benchmark").mkdir()
    write_video(benchmark / "mirrored.mp4", [frame[::2, ::-2] for frame in render_dance_frames(1)[12:]])
    run_cli(
        "ingest",
        read_source_rows(ingested_dataset_copy)[1]["file"],
        "--dataset",
        ingested_dataset_copy,
        "--exclude-like",
        benchmark,
    )
    run_cli("select", ingested_dataset_copy)
    assert [clip["reasons"] for clip in read_clip_rows(ingested_dataset_copy)[:3]] == [["excluded"], [], []]


def test_no_filter_annotates_every_frame_of_a_benchmark(tmp_path):
    benchmark, dataset, frame_count = tmp_path / "benchmark", tmp_path / "dataset", 16
    for name, size, fps in (("00001", Size(321, 181), 60), ("00337", Size(151, 270), 30)):
        frames = create_solo_scene(1, size=size).iter_frames(frame_count / 30, 30)
        for subdirectory in ("images", "masks"):
            (benchmark / name / subdirectory).mkdir(parents=True)
        (benchmark / name / "images/fps.txt").write_text(str(fps))
        for index, frame in enumerate(frames, 1):
            frame = cv2.resize(frame, size)
            frame[:16, :16] = 15 * index
            cv2.imwrite(benchmark / name / f"images/{index:04}.png", frame[..., ::-1])
            cv2.imwrite(benchmark / name / f"masks/{index:04}.png", frame[..., 0])
    run_command("ingest", benchmark, dataset=dataset, no_filter=True, target=1, test_share=0.9, workers=1)
    run_command("annotate", dataset, annotator="lite", workers=1)
    clips, samples = read_clip_rows(dataset), read_samples(dataset)
    assert [(clip["width"], clip["height"], clip["fps"], clip["split"]) for clip in clips] == [
        (321, 181, 60, "train"),
        (151, 270, 30, "test"),
    ]
    for clip, source in zip(clips, read_source_rows(dataset), strict=True):
        rgb = decode(samples[clip["clip_id"]])["rgb"]
        assert rgb.shape == (frame_count, clip["height"] // 2 * 2, clip["width"] // 2 * 2, 3)
        assert rgb[:, 4:12, 4:12].mean((1, 2, 3)) == pytest.approx(15 * np.arange(1, 17), abs=4)
        path = resolve_source_path(DatasetDirectory.from_path(dataset), source)
        assert list_mask_files(path) == sorted((path / source["mask_directory"]).resolve().iterdir())


def test_no_filter_is_sticky_and_yields_only_to_consent(workspace):
    def list_kept_clips():
        return [(clip["end_s"], clip["split"]) for clip in read_clip_rows(workspace.dataset, kept=True)]

    rows = ["url,consent", "first.mp4,", "duo.mp4,"]
    rules = SelectionRules(min_side=999, max_seconds=4, val_share=0, test_share=0)
    workspace.ingest_rows(*rows, no_filter=True, rules=rules)
    assert list_kept_clips() == [(5, "train"), (2, "train")]
    workspace.ingest_rows(*rows)
    (workspace.videos / "other.csv").write_text("url,end\nfirst.mp4,3")
    run_ingest(str(workspace.videos / "other.csv"), dataset=workspace.dataset)
    assert list_kept_clips() == [(5, "train"), (2, "train")]
    workspace.ingest_rows(*rows[:2], "duo.mp4,no")
    assert list_kept_clips() == [(5, "train")]
    run_command("ingest", workspace.videos / "manifest.csv", dataset=workspace.dataset, filter=True)
    assert list_kept_clips() == []


def test_cli_reports_invalid_arguments(tmp_path):
    assert "does not exist" in run_cli(
        "ingest", tmp_path / "none.csv", "--dataset", tmp_path / "d", expected_status=1
    )
    assert not (tmp_path / "d").exists()
    assert "is not a dataset" in run_cli("annotate", tmp_path, expected_status=1)
    assert "--min-seconds" in run_cli("select", tmp_path, "--min-second", 3, expected_status=2)
    assert "--min-side" in run_cli("select", tmp_path, "--min-side=-3", expected_status=1)
