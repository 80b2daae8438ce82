"""Formats the contents of `scores.json` as Markdown.

That file holds the quality metrics of generated videos. Its `protocol` is the evaluation settings.
"""

from collections.abc import Mapping, Sequence
from typing import Any


def format_summary(result: Mapping[str, Any]) -> str:
    """Return a table of the metrics, followed by the video and frame counts and the skipped metrics."""
    names = list(result["scores"])
    table = format_table(
        list(map(format_metric_name, names)), [[format_score(result, name) for name in names]]
    )
    skipped = "".join(
        f"- {format_metric_name(name)}: not scored, {reason}\n"
        for name, reason in result["not_scored"].items()
    )
    return "\n".join(filter(None, [table, f"{format_protocol(result)}\n", skipped]))


def format_protocol(result: Mapping[str, Any]) -> str:
    """Return a line with the video and frame counts and the frame size."""
    samples, size = result["samples"], result["protocol"]["size"]
    line = f"Videos: {samples['videos']:,}. Frames: {samples['frames']:,}, at {size} pixels square."
    if result.get("intervals"):
        line += f" ± is the {result['confidence_level']:.0%} confidence interval over videos."
    return line


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table with right-aligned columns."""
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---:"] * len(header), *rows))


def format_score(result: Mapping[str, Any], metric: str) -> str:
    """Return the value of `metric` with half the width of its interval, or `n/a` if it was not scored."""
    if (value := result["scores"].get(metric)) is None:
        return "n/a"
    interval = result.get("intervals", {}).get(metric)
    return f"{value:.4g} ± {float(f'{interval[1] - value:.2g}'):g}" if interval else f"{value:.4g}"


def format_metric_name(metric: str) -> str:
    """Return the column heading of `metric`, such as FID-VID for `fid_vid`."""
    return metric.upper().replace("_", "-")
