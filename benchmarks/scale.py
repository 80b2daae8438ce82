"""How time and memory scale with the size of a dataset."""

import json
import os
import re
import shutil
import subprocess
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from annotate.jobs.plan import AnnotationPlan, pack_samples, read_annotator_record, write_annotator_record
from benchmarks import baselines
from benchmarks.commands import build_baseline_command
from benchmarks.common import (
    build_cli_command,
    measure_command_cost,
    measure_cost,
    measure_cpu_seconds,
    report_metric,
)
from curation.catalog_builder import rebuild_catalog
from curation.input_records import InputRecord
from curation.inputs import read_input_entries
from curation.measure.measurements import (
    EXCLUDED_VIDEO_ID_PREFIX,
    DancerTrack,
    SourceMeasurements,
    get_current_version,
    get_measurements_path,
    write_arrays,
    write_tombstone_fingerprint,
)
from curation.measure.versions import read_measurement_versions
from curation.select.catalog_writer import write_catalog
from curation.select.duplicates.incremental import update_duplicate_matches
from curation.select.duplicates.search import find_duplicate_matches
from curation.select.rules import SelectionRules
from curation.select.splits import read_splits
from tiktok3k.cli import create_app, run_app
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import require
from tiktok3k.shards.sample_reader import SampleStore
from tiktok3k.shards.unpacked import (
    get_clip_id,
    get_source_id,
    get_unpacked_sample_path,
    write_unpacked_sample,
)
from tiktok3k.storage.atomic import write_json
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene
from tiktok3k.video.geometry import Size
from tiktok3k.video.writer import VideoWriter

app = create_app("python -m benchmarks.scale")
_SHORT_VIDEO_RULES = [
    "--min-seconds=0",
    "--min-side=0",
    "--min-motion=0",
    "--min-dance-score=0",
    "--min-real-score=0",
]
_TRAINING_STEP_COUNT = 100
_SCENE_COUNT = 20
_FPS = 24
_SCALE_FACTOR = 10
"""The ratio of the large dataset's size to the small one's."""
_EMPTY_TRACK = dict(zip(("pose_times", "points", "colours"), DancerTrack(), strict=True))
_SOURCES_PER_CREATOR = 3
_MAX_MAINTENANCE_RATIO = 4


@app.command(name="pipeline")
def measure_pipeline(output_directory: Path, source_count: int = 3000, frame_count: int = 8) -> None:
    """Run ingest, annotate and train on a tenth of SOURCE_COUNT synthetic videos, then on all of them.

    The videos are short, so that per-source overhead dominates. The rules that would reject them are off.
    """
    video_directory = output_directory / "videos"
    _write_videos(video_directory, source_count, frame_count)
    for size, input_directory in (
        (source_count // _SCALE_FACTOR, video_directory / "0"),
        (source_count, video_directory),
    ):
        dataset, run_directory = output_directory / f"dataset{size}", output_directory / f"run{size}"
        train_flags = ["--out", run_directory, "--preset=tiny", f"--steps={_TRAINING_STEP_COUNT}"]
        for arguments, item_count, unit in (
            (["ingest", input_directory, "--dataset", dataset, *_SHORT_VIDEO_RULES], size, "source"),
            (["annotate", dataset, "--annotator=lite"], size, "source"),
            (["train", dataset, *train_flags], _TRAINING_STEP_COUNT, "step"),
        ):
            cost, rerun_cost = (measure_command_cost(build_cli_command(*arguments)) for _ in range(2))
            print(
                f"{arguments[0]}, {size} sources: {cost}, {cost.wall_s / item_count:.3f} s per {unit}, "
                f"{cost.peak_mb:.0f} MB, {cost.peak_open_file_count} open files; "
                f"rerun {rerun_cost.wall_s:.2f} s",
                flush=True,
            )
        print(f"{len(AnnotationPlan(DatasetDirectory.from_path(dataset)).stored_keys)} clips are annotated")


def _write_videos(video_directory: Path, video_count: int, frame_count: int) -> None:
    """Write videos to ten numbered subdirectories. A title tag gives each file a distinct hash."""
    scenes = [SyntheticScene(seed, [SyntheticDancer(seed)], Size(90, 160)) for seed in range(_SCENE_COUNT)]
    scene_frames = [list(scene.iter_frames(frame_count / _FPS, _FPS)) for scene in scenes]
    for index in range(video_count):
        path = video_directory / str(index * _SCALE_FACTOR // video_count) / f"{index}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        with VideoWriter(path, _FPS, tags={"title": str(index)}) as writer:
            for frame in scene_frames[index % _SCENE_COUNT]:
                writer.write_frame(frame)


@app.command(name="select")
def measure_selection(template_dataset: Path, output_directory: Path, source_count: int = 30_000) -> None:
    """Time the duplicate search, `select`, `status` and `annotate --dry-run` on a large catalog.

    Each source has the measurements of TEMPLATE_DATASET's first kept source, with a random fingerprint.
    """
    template, dataset = (
        DatasetDirectory.from_path(template_dataset),
        DatasetDirectory.ensure_dataset(output_directory),
    )
    clip = next(clip for clip in catalog.read_clips(template).to_pylist() if clip["kept"])
    source = catalog.read_sources(template).to_pylist()[clip["source_row"]]
    source["file_from_dataset"] = str(catalog.resolve_source_path(template, source))
    measurements = SourceMeasurements.from_file(template, clip["source_id"])
    random = np.random.default_rng(0)
    fingerprints = random.standard_normal((source_count, *measurements.fingerprint.shape), np.float32).cumsum(
        1
    )
    fingerprints += random.uniform(0, 255, (source_count, 1, 8, 8)).astype(np.float32)
    fingerprints = fingerprints.astype(np.float16)
    for size in (source_count // _SCALE_FACTOR, source_count):
        cost = measure_cost(partial(find_duplicate_matches, list(map(str, range(size))), fingerprints[:size]))
        report_metric(
            f"Duplicate search in {size} sources of {measurements.times[-1]:.0f} s", cost.cpu_s, unit=" s"
        )
    rows = [
        {
            **source,
            "source_id": f"{index:016x}",
            "creator": f"creator {index // _SOURCES_PER_CREATOR}",
            "split": None,
            "asked_split": None,
        }
        for index in range(source_count)
    ]
    if not catalog.has_catalog(dataset):
        for row, fingerprint in zip(rows, fingerprints, strict=True):
            replace(measurements, fingerprint=fingerprint).write_file(dataset, row["source_id"])
        cost = measure_cost(lambda: write_catalog(dataset, rows, SelectionRules()))
        report_metric("The first catalog", cost.wall_s, unit=" s")
    for name, *flags in (["select", "--min-motion=0.2"], ["status"], ["annotate", "--dry-run"]):
        command = build_cli_command(name, output_directory, *flags)
        cost = measure_cost(partial(subprocess.run, command, check=True, capture_output=True))
        report_metric(name, cost.wall_s, max_value=3, unit=" s")
    print(f"{len(AnnotationPlan(dataset).expected_samples)} clips")
    _measure_incremental_search(dataset, fingerprints[0])
    for description, factor in (("splits no clip", 2), ("splits every clip", 0.7)):
        max_seconds = factor * measurements.times[-1]
        command = build_cli_command(
            "select", output_directory, f"--max-seconds={max_seconds}", "--min-seconds=1"
        )
        cost = measure_cost(partial(subprocess.run, command, check=True, capture_output=True))
        report_metric(f"select with a --max-seconds that {description}", cost.wall_s, max_value=15, unit=" s")


def _measure_incremental_search(dataset: DatasetDirectory, fingerprint: np.ndarray) -> None:
    """Time the duplicate search after a video is added, removed, and deleted without a tombstone."""
    source_id, versions = "new", read_measurement_versions(dataset)
    search = partial(update_duplicate_matches, dataset)
    write_arrays(dataset, source_id, {"fingerprint": fingerprint[::-1], **_EMPTY_TRACK})
    write_tombstone_fingerprint(dataset, source_id)
    for description, added in (
        ("one source is added", {source_id: get_current_version()}),
        ("one source is removed", {EXCLUDED_VIDEO_ID_PREFIX + source_id: None}),
        ("a tombstone's fingerprint is deleted", {}),
    ):
        cost = measure_cost(partial(search, versions | added))
        report_metric(f"Duplicate search after {description}", cost.cpu_s, unit=" s")
    for name in (source_id, EXCLUDED_VIDEO_ID_PREFIX + source_id):
        get_measurements_path(dataset, name).unlink()


@app.command(name="maintenance")
def measure_maintenance(
    template_dataset: Path, output_directory: Path, clip_count: int = 3000, repeat_count: int = 3
) -> None:
    """Time `verify` and `remove` against their baselines, on CLIP_COUNT copies of one annotated clip.

    That is the first kept clip of TEMPLATE_DATASET, whose source must have no other.
    """
    dataset_path, copy_path = output_directory / "dataset", output_directory / "copy"
    if not dataset_path.exists():
        _replicate_clip(DatasetDirectory.from_path(template_dataset), dataset_path, clip_count)
    [source_id, *_] = [
        key
        for key, split in read_splits(DatasetDirectory.from_path(dataset_path)).items()
        if split == "train"
    ]
    cases = {
        "verify": (
            build_cli_command("verify", copy_path),
            build_baseline_command(baselines.compute_checksums, copy_path),
        ),
        "remove": (
            build_cli_command("remove", copy_path, "--source", source_id, "--yes"),
            build_baseline_command(baselines.copy_shard, dataset_path, output_directory),
        ),
    }
    for name, commands in cases.items():
        durations_s = []
        for _ in range(repeat_count):
            shutil.rmtree(copy_path, ignore_errors=True)
            shutil.copytree(dataset_path, copy_path, copy_function=os.link)
            durations_s.append(list(map(measure_cpu_seconds, commands)))
        command_s, baseline_s = np.min(durations_s, axis=0)
        label = f"{name}, {command_s:.2f} s of CPU time over its baseline's {baseline_s:.2f} s"
        report_metric(label, command_s / baseline_s, max_value=_MAX_MAINTENANCE_RATIO)


def _replicate_clip(template: DatasetDirectory, path: Path, clip_count: int) -> None:
    """Create an annotated dataset whose sources differ only in their ids, creators and fingerprints."""
    path.parent.mkdir(parents=True, exist_ok=True)
    template_plan = AnnotationPlan(template)
    template_id = get_source_id(sample_key := template_plan.stored_keys[0])
    entry = next(entry for entry in read_input_entries(template) if entry["source_id"] == template_id)
    measurements, random = SourceMeasurements.from_file(template, template_id), np.random.default_rng(0)
    members = SampleStore(template).read_members(sample_key)
    required_gb = 2 * clip_count * sum(map(len, members.values())) / 1e9  # unpacked, and in shards
    free_gb = shutil.disk_usage(path.parent).free / 1e9
    require(
        required_gb < free_gb,
        f"--clip-count {clip_count} needs {required_gb:.0f} GB, and {path.parent} has {free_gb:.0f} GB free; "
        "use a template with a smaller clip",
    )
    dataset, entries = DatasetDirectory.ensure_dataset(path), []
    for index in range(clip_count):
        source_id, creator = compute_short_hash(index), f"creator {index // _SOURCES_PER_CREATOR}"
        entries.append(
            entry | {"source_id": source_id, "input": f"{index}.mp4", "creator": creator, "asked_split": None}
        )
        fingerprint = random.uniform(0, 255, measurements.fingerprint.shape).astype(np.float16)
        replace(measurements, fingerprint=fingerprint).write_file(dataset, source_id)
    write_json(dataset.inputs_directory / "input.json", InputRecord(names=[], time=0, entries=entries))
    rebuild_catalog(dataset, SelectionRules(**catalog.read_stored_rules(template)))
    write_annotator_record(dataset, read_annotator_record(template))
    for key in AnnotationPlan(dataset).missing_keys:
        metadata = json.loads(members["json"]) | {
            "clip_id": get_clip_id(key),
            "source_id": get_source_id(key),
        }
        write_unpacked_sample(
            get_unpacked_sample_path(dataset, key), members | {"json": json.dumps(metadata).encode()}
        )
    pack_samples(dataset)


@app.command(name="review")
def measure_review(dataset: Path) -> None:
    """Time the review page in headless Chromium. This records decisions in DATASET, and undoes them."""
    from playwright.sync_api import sync_playwright

    with (
        subprocess.Popen(build_cli_command("review", dataset), stdout=subprocess.PIPE, text=True) as server,
        sync_playwright() as driver,
    ):
        try:
            url = re.search(r"http\S+", server.stdout.readline())[0]
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            start_time = time.perf_counter()
            page.goto(url, wait_until="commit")
            page.wait_for_function("() => document.querySelector('.card.current')")
            report_metric("Opening", time.perf_counter() - start_time, max_value=1, unit=" s")
            latencies_ms = page.evaluate(_MEASURE_KEY_LATENCIES, _KEYS)
            report_metric(
                "Key to painted frame, median", float(np.median(latencies_ms)), max_value=100, unit=" ms"
            )
            report_metric("Key to painted frame, maximum", max(latencies_ms), max_value=100, unit=" ms")
            start_time = time.perf_counter()
            page.wait_for_function(_IS_SAVED, timeout=_SELECTION_TIMEOUT_MS)
            report_metric("Last key to the catalog's verdict", time.perf_counter() - start_time, unit=" s")
            requests_ms = page.evaluate(_LIST_DECISION_DURATIONS)
            report_metric("Decision request, median", float(np.median(requests_ms)), unit=" ms")
            start_time = time.perf_counter()
            page.fill("[name=min_motion]", "0.5")
            page.get_by_text("newly kept,").wait_for(timeout=_SELECTION_TIMEOUT_MS)
            report_metric("Slider to its effect", time.perf_counter() - start_time, unit=" s")
            page.evaluate(_MEASURE_KEY_LATENCIES, ["u"] * len(_KEYS))
            page.wait_for_function(_IS_SAVED, timeout=_SELECTION_TIMEOUT_MS)
        finally:
            server.terminate()
            server.communicate()


_KEYS = ["k", "4"] * 15
_SELECTION_TIMEOUT_MS = 300_000
_IS_SAVED = "() => !document.querySelector('.card.saving')"
_LIST_DECISION_DURATIONS = """() => performance.getEntriesByType("resource")
  .filter((entry) => /api.(keep|reject)$/.test(entry.name)).map((entry) => entry.duration)"""
_MEASURE_KEY_LATENCIES = """async (keys) => {
  performance.setResourceTimingBufferSize(10000);
  const latencies = [];
  for (const key of keys) {
    await new Promise((resolve) => setTimeout(resolve, 200));
    const startTime = performance.now();
    document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    latencies.push(performance.now() - startTime);
  }
  return latencies;
}"""

if __name__ == "__main__":
    run_app(app)
