"""Compares what `tiktok3k ingest` keeps, rejects and tags with the model-labelled videos of `footage.csv`.

That table names the GitHub repository, commit, path and SHA-256 of each video. It is split by the
repository's owner: thresholds and prompts are tuned on `dev`, and never on `test`.
"""

import csv
import subprocess
from pathlib import Path
from typing import Literal

from benchmarks.common import build_cli_command, report_metric
from tiktok3k.cli import run_command
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow
from tiktok3k.storage.csv_io import write_csv

LABELS_PATH = Path(__file__).with_name("footage.csv")
_DISABLED_RULES = ("--min-side=0", "--max-text-on-dancer=1", "--keep-duplicates")
"""The labels ignore resolution, text overlays and duplicates."""

Label = dict[str, str]


def evaluate_curation(video_directory: Path, dataset: Path, split: Literal["dev", "test"] = "test") -> None:
    """Ingest the videos of one split, and print each wrongly kept or rejected video and the metrics.

    Args:
        video_directory: Holds each video under its `file` name.
        dataset: The dataset directory to create.
        split: The half of the videos to evaluate.
    """
    with LABELS_PATH.open(encoding="utf-8") as file:
        labels = [
            row for row in csv.DictReader(file) if row["split"] == split and row["verdict"] != "borderline"
        ]
    segments = _ingest_videos([video_directory.resolve() / label["file"] for label in labels], dataset)
    kept_clips = {name: [row for row in rows if row["kept"]] for name, rows in segments.items()}
    for label in labels:
        if bool(kept_clips[label["file"]]) != (label["verdict"] == "keep"):
            reasons = sorted({reason for row in segments[label["file"]] for reason in row["reasons"]})
            print(f"incorrect: {label['file']}: expected {label['verdict']}; reasons: {', '.join(reasons)}")
    dances = [label for label in labels if label["verdict"] == "keep"]
    kept_dances = [label for label in dances if kept_clips[label["file"]]]
    _report_fraction("Precision", len(kept_dances), sum(map(bool, kept_clips.values())), 97)
    _report_fraction("Recall", len(kept_dances), len(dances), 95)
    kept_s = sum(_compute_overlap_s(label, kept_clips[label["file"]]) for label in dances)
    total_s = sum(end_s - start_s for label in dances for start_s, end_s in _parse_intervals(label))
    _report_fraction("Seconds of dance kept", kept_s, total_s, 92)

    longest_clips = [
        (label, max(kept_clips[label["file"]], key=lambda row: row["frames"])) for label in kept_dances
    ]
    is_correct = [
        (label["setting"] == "outdoor") == (clip["setting"] == "outdoor") for label, clip in longest_clips
    ]
    _report_fraction("Indoor against outdoor", sum(is_correct), len(is_correct), 90)
    for tag in catalog.TAG_NAMES:
        is_correct = [label[tag] == dict(clip)[tag] for label, clip in longest_clips if label[tag] != "other"]
        _report_fraction(f"Tag {tag}", sum(is_correct), len(is_correct))


def _ingest_videos(paths: list[Path], dataset: Path) -> dict[str, list[ClipRow]]:
    """Return the kept and rejected segments, by file name."""
    manifest_path = dataset.with_suffix(".csv")
    write_csv(manifest_path, [{"url": str(path)} for path in paths])
    subprocess.run(
        build_cli_command("ingest", manifest_path, "--dataset", dataset, *_DISABLED_RULES), check=True
    )
    directory = DatasetDirectory.from_path(dataset)
    segments = catalog.read_clips(directory).to_pylist()
    return {
        Path(source["input"]).name: [row for row in segments if row["source_id"] == source["source_id"]]
        for source in catalog.read_sources(directory).to_pylist()
    }


def _parse_intervals(label: Label) -> list[list[float]]:
    return [list(map(float, interval.split("-"))) for interval in label["dance_intervals_s"].split()]


def _compute_overlap_s(label: Label, clips: list[ClipRow]) -> float:
    return sum(
        max(min(end_s, clip["end_s"]) - max(start_s, clip["start_s"]), 0)
        for start_s, end_s in _parse_intervals(label)
        for clip in clips
    )


def _report_fraction(name: str, count: float, total: float, min_percent: float | None = None) -> None:
    report_metric(
        f"{name} ({count:.0f} of {total:.0f})", 100 * count / total, min_value=min_percent, unit="%"
    )


if __name__ == "__main__":
    run_command("python -m benchmarks.curation_accuracy", evaluate_curation)
