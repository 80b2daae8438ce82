"""`python -m training.results`: tables and figures in the layout of the DANCER paper.

That paper describes the pose-driven animation model that this package trains. An evaluation's protocol is its
frame size and frame windows. A kept clip passed the dataset's quality filters, and a snapshot is a saved list
of clips.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cyclopts import App

from tiktok3k.cli import create_app, run_app
from tiktok3k.errors import require
from tiktok3k.storage.atomic import read_json
from tiktok3k.storage.output_directory import OutputDirectory
from training.evaluation.file_names import JSON_FILE
from training.evaluation.tables import format_metric_name, format_protocol, format_score, format_table

_PAPER_METRICS = ("fid", "ssim", "lpips", "psnr", "l1", "fid_vid", "fvd")
"""The last two are Fréchet distances between network features of real and generated videos."""


def run_table(*scores: Path, out: Path, legacy: bool = False, overwrite: bool = False) -> None:
    """Write a Markdown table with a row for each evaluation. All must have the same clips and protocol.

    Args:
        scores: The output directories of `evaluate`, whose names label the rows.
        out: The Markdown file to write.
        legacy: Show LPIPS, PSNR and L1 with the bugs of published evaluation code.
        overwrite: Replace --out if it was edited, or if this command did not write it.
    """
    require(scores, "pass the output directory of at least one `tiktok3k evaluate`")
    results = [_read_scores(directory, legacy) for directory in scores]
    _require_comparable(scores, results)
    metrics = [
        f"legacy_{name}" if legacy and name in ("lpips", "psnr", "l1") else name for name in _PAPER_METRICS
    ]
    rows = [
        [re.sub(r"([\\|*_<\[`])", r"\\\1", label), *(format_score(result, metric) for metric in metrics)]
        for label, result in zip(_build_labels(scores), results, strict=True)
    ]
    table = f"{format_table(['', *map(format_metric_name, metrics)], rows)}\n{format_protocol(results[0])}\n"
    _write_text(out, table, overwrite)
    print(f"{table}\nWrote {out}")


def run_figure(*datasets: Path, out: Path, snapshot: str | None = None, overwrite: bool = False) -> None:
    """Write a histogram of the number of frames per clip, with a series for each dataset.

    Args:
        datasets: The dataset directories, whose names label the series. They need no annotations.
        out: The SVG file to write.
        snapshot: Take the clips from this snapshot of each dataset.
        overwrite: Replace --out if it was edited, or if this command did not write it.
    """
    from tiktok3k.dataset.layout import DatasetDirectory
    from tiktok3k.shards.exclusions import read_kept_clips
    from training.evaluation.histogram import MAX_SERIES_COUNT, format_histogram_svg

    require(
        0 < len(datasets) <= MAX_SERIES_COUNT, f"pass 1 to {MAX_SERIES_COUNT} datasets, got {len(datasets)}"
    )
    require(out.suffix.lower() == ".svg", f"--out must be an .svg file, got {out}")
    frame_counts = {}
    for label, path in zip(_build_labels(datasets), datasets, strict=True):
        dataset = DatasetDirectory.from_path(path).select_snapshot(snapshot)
        frame_counts[label] = read_kept_clips(dataset, ["frames"])["frames"].to_pylist()
        require(frame_counts[label], f"{path} has no kept clips")
    _write_text(out, format_histogram_svg(frame_counts), overwrite)
    print(f"Wrote {out}")


def build_app() -> App:
    """Return the program with the commands `table` and `figure`."""
    app = create_app("python -m training.results", "Tables and figures in the layout of the DANCER paper.")
    app.command(run_table, name="table")
    app.command(run_figure, name="figure")
    return app


def _read_scores(directory: Path, needs_legacy: bool) -> dict[str, Any]:
    require((directory / JSON_FILE).is_file(), f"{directory} has no {JSON_FILE}; has `evaluate` finished?")
    result = read_json(directory / JSON_FILE)
    require(
        not needs_legacy or "legacy_psnr" in result["scores"],
        f"{directory} has no legacy metrics; repeat its `evaluate` with --legacy",
    )
    return result


def _require_comparable(directories: Sequence[Path], results: Sequence[Mapping[str, Any]]) -> None:
    first = _get_conditions(results[0])
    for directory, conditions in zip(directories, map(_get_conditions, results), strict=True):
        differences = [name for name in conditions if conditions[name] != first.get(name, conditions[name])]
        require(
            not differences,
            f"{directories[0]} and {directory} are not comparable: they differ in {', '.join(differences)}",
        )


def _get_conditions(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return what must be equal between the rows of a table, where both rows have it."""
    conditions = {
        **result["protocol"],
        **result["weights_sha256"],
        "frame count": result["samples"]["frames"],
    }
    if "run" in result:  # a training run was evaluated; a directory of videos names its clips differently
        conditions["--full-frame"] = result["run"].get("full_frame", False)
        conditions["clips"] = [clip["name"] for clip in result.get("clips", ())]
    elif "dataset" in result:
        conditions["real videos"] = result["dataset"]["version"]
    return conditions


def _build_labels(paths: Sequence[Path]) -> list[str]:
    """Return each path relative to the common parent of all."""
    paths = [path.resolve() for path in paths]
    parent = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(parent)) for path in paths]


def _write_text(path: Path, text: str, overwrite: bool) -> None:
    with OutputDirectory(path.parent, overwrite).write_entry(path.name) as temporary_path:
        temporary_path.write_text(text, "utf-8")


if __name__ == "__main__":
    run_app(build_app())
