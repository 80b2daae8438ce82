"""Whether `tiktok3k ingest` keeps and rejects videos as labeled, and handles edge cases correctly."""

import json
import subprocess
from pathlib import Path
from typing import Literal, NamedTuple, NotRequired, TypedDict

from benchmarks.common import build_cli_command, parse_transitions, read_labels, report_metric
from tiktok3k.cli import create_app, run_app
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow, SourceRow

app = create_app("python -m benchmarks.selection_accuracy")
_DISABLED_RULES = ["--min-side=0", "--min-seconds=0", "--max-text-on-dancer=1"]
_CUT_TOLERANCE_S = 0.01
_SPAN_TOLERANCE_S = 0.002
_SIZE_TOLERANCE_PX = 2
_MAX_PRINTED_SEGMENT_COUNT = 8


class EdgeCase(TypedDict):
    """The entry of one video in `expected.json`."""

    outcome: Literal["clips", "rejected", "failed", "either"]
    """`either` accepts `clips` and `failed`."""
    spans: list[list[float]]
    """The [start_s, end_s] of each shot. Every kept clip must be inside one."""
    picture: list[int] | list[list[int]]
    """The [width, height] without letterbox borders, for all spans or for each."""
    duplicate_of: NotRequired[str]


class SourceResult(NamedTuple):
    """An input video's row in the dataset, and its kept and rejected segments."""

    source: SourceRow
    segments: list[ClipRow]

    @property
    def kept_clips(self) -> list[ClipRow]:
        """The segments that were kept."""
        return [segment for segment in self.segments if segment["kept"]]


@app.command(name="footage")
def evaluate_footage(footage_directory: Path, dataset: Path) -> None:
    """Compare the selection with the labels.

    Args:
        footage_directory: Videos, and a labels.csv with `file`, `verdict` (keep or reject), `fps` and `cuts`.
        dataset: The dataset directory to create.
    """
    results = _run_and_read_catalog(
        ["ingest", footage_directory, "--dataset", dataset, *_DISABLED_RULES], dataset
    )
    labels = {
        path: row
        for path, row in read_labels(footage_directory).items()
        if row["verdict"] in ("keep", "reject")
    }
    correct_count = 0
    for path, row in labels.items():
        result = results[path.name]
        if bool(result.kept_clips) == (row["verdict"] == "keep"):
            correct_count += 1
        else:
            print(f"incorrect: {path.name}: expected {row['verdict']}: {_format_segments(result.segments)}")
        for start_index, _ in parse_transitions(row["cuts"]):
            cut_s = start_index / float(row["fps"])
            if any(
                clip["start_s"] + _CUT_TOLERANCE_S < cut_s < clip["end_s"] - _CUT_TOLERANCE_S
                for clip in result.kept_clips
            ):
                print(f"incorrect: a clip of {path.name} contains the cut at {cut_s:.2f} s")
    report_metric(
        f"Correct verdicts ({correct_count} of {len(labels)})",
        100 * correct_count / len(labels),
        min_value=95,
        unit="%",
    )


@app.command(name="edge-cases")
def evaluate_edge_cases(video_directory: Path, dataset: Path) -> None:
    """Check unusual formats, letterboxes, edits, duplicates and corrupt files.

    Args:
        video_directory: Videos, and an expected.json with an `EdgeCase` for each file name.
        dataset: The dataset directory to create.
    """
    cases: dict[str, EdgeCase] = json.loads((video_directory / "expected.json").read_text("utf-8"))
    results = _run_and_read_catalog(
        ["ingest", video_directory, "--dataset", dataset, "--keep-duplicates"], dataset
    )
    errors = {name: _check_case(case, results[name]) for name, case in cases.items()}
    results = _run_and_read_catalog(["select", dataset, "--no-keep-duplicates"], dataset)
    for name, case in cases.items():
        if (original := case.get("duplicate_of")) and not _is_deduplicated(results[name], results[original]):
            errors[name] += f"not detected as a duplicate of {original}"
    for name, error in errors.items():
        if error:
            print(f"incorrect: {name}: {error}")
    report_metric(f"Correct cases, of {len(errors)}", list(errors.values()).count(""), min_value=len(errors))


def _is_deduplicated(duplicate: SourceResult, original: SourceResult) -> bool:
    if duplicate.source["source_id"] == original.source["source_id"]:
        return True
    is_marked = any(segment["duplicate_of"] for segment in duplicate.segments + original.segments)
    return is_marked and not (duplicate.kept_clips and original.kept_clips)


def _check_case(case: EdgeCase, result: SourceResult) -> str:
    """Return how `result` differs from `case`, or an empty string."""
    source, kept_clips, summary = result.source, result.kept_clips, _format_segments(result.segments)
    outcome = "failed" if source["status"] == "failed" else "clips" if kept_clips else "rejected"
    if outcome not in (("clips", "failed") if case["outcome"] == "either" else (case["outcome"],)):
        return f"expected {case['outcome']}, got {outcome}: {source['reason'] or summary}"
    if not kept_clips:
        return ""
    sizes = (
        case["picture"] if isinstance(case["picture"][0], list) else [case["picture"]] * len(case["spans"])
    )
    contained_ids = set()
    for (start_s, end_s), (width, height) in zip(case["spans"], sizes, strict=False):
        clips = [
            clip
            for clip in kept_clips
            if start_s - _SPAN_TOLERANCE_S <= clip["start_s"] and clip["end_s"] <= end_s + _SPAN_TOLERANCE_S
        ]
        if not clips:  # not an error, since the dancer may be standing still
            print(f"note: {source['input']} has no clip within {start_s}-{end_s} s: {summary}")
        for clip in clips:
            contained_ids.add(clip["clip_id"])
            if max(abs(clip["width"] - width), abs(clip["height"] - height)) > _SIZE_TOLERANCE_PX:
                return f"expected a crop of {width}x{height}, got {clip['width']}x{clip['height']}"
    return "" if len(contained_ids) == len(kept_clips) else f"a clip extends beyond its shot: {summary}"


def _run_and_read_catalog(arguments: list[object], dataset: Path) -> dict[str, SourceResult]:
    """Run `tiktok3k` with `arguments`, and return the dataset's result for each file name."""
    subprocess.run(build_cli_command(*arguments), check=True, stdout=subprocess.DEVNULL)
    directory = DatasetDirectory.from_path(dataset)
    segments = catalog.read_clips(directory).to_pylist()
    return {
        Path(source["input"]).name: SourceResult(
            source, [row for row in segments if row["source_id"] == source["source_id"]]
        )
        for source in catalog.read_sources(directory).to_pylist()
    }


def _format_segments(segments: list[ClipRow]) -> str:
    return "; ".join(
        f"{row['start_s']:.2f}-{row['end_s']:.2f} {','.join(row['reasons']) or 'kept'}"
        for row in segments[:_MAX_PRINTED_SEGMENT_COUNT]
    )


if __name__ == "__main__":
    run_app(app)
