"""Draws the distribution of clip lengths as an SVG bar chart."""

import math
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

_COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd")
MAX_SERIES_COUNT = len(_COLORS)
_PLOT_WIDTH, _PLOT_HEIGHT, _MARGIN, _LINE_HEIGHT = 720, 300, 60, 18
_MAX_BIN_COUNT = 12
_BIN_WIDTH_STEP = 50
"""The bin width is a multiple of this many frames."""
_BAR_GROUP_FRACTION = 0.84
"""The fraction of a bin's width that its bars cover."""


def compute_histogram(frame_counts: Mapping[str, Sequence[int]]) -> tuple[list[int], dict[str, list[int]]]:
    """Return the bin edges in frames, and the clip counts of each dataset. A bin excludes its upper edge."""
    end = max(map(max, frame_counts.values())) + 1
    bin_width = _BIN_WIDTH_STEP * math.ceil(end / _MAX_BIN_COUNT / _BIN_WIDTH_STEP)
    edges = list(range(0, end + bin_width, bin_width))
    return edges, {name: np.histogram(counts, edges)[0].tolist() for name, counts in frame_counts.items()}


def format_histogram_svg(frame_counts: Mapping[str, Sequence[int]]) -> str:
    """Return a chart with a series for each dataset, given the frame count of each of its clips."""
    edges, histograms = compute_histogram(frame_counts)
    bin_px = _PLOT_WIDTH / (len(edges) - 1)
    bar_px = bin_px * _BAR_GROUP_FRACTION / len(histograms)
    top = _LINE_HEIGHT * (len(histograms) + 2)
    bottom, max_count = top + _PLOT_HEIGHT, max(map(max, histograms.values()))
    elements = [f'<path d="M{_MARGIN} {top}V{bottom}h{_PLOT_WIDTH}" fill="none" stroke="black"/>']
    for series_index, (name, counts) in enumerate(histograms.items()):
        color, lengths = _COLORS[series_index], frame_counts[name]
        legend = f"{name}: {len(lengths):,} clips, {sum(lengths):,} frames"
        legend_y = _LINE_HEIGHT * (series_index + 1)
        elements.append(_format_text(_MARGIN, legend_y, legend, f'fill="{color}" text-anchor="start"'))
        for bin_index, count in enumerate(counts):
            x = _MARGIN + bin_px * (bin_index + (1 - _BAR_GROUP_FRACTION) / 2) + bar_px * series_index
            height = _PLOT_HEIGHT * count / max_count
            elements += [
                f'<path d="M{x:.1f} {bottom}v{-height:.1f}h{bar_px:.1f}V{bottom}z" fill="{color}"/>',
                _format_text(x + bar_px / 2, bottom - height - 3, str(count or ""), 'font-size="10"'),
            ]
    elements += [
        _format_text(_MARGIN + bin_px * i, bottom + _LINE_HEIGHT, str(x)) for i, x in enumerate(edges)
    ]
    elements += [
        _format_text(_MARGIN + _PLOT_WIDTH / 2, bottom + 2.5 * _LINE_HEIGHT, "Frames per clip"),
        _format_text(_MARGIN / 2, top + _PLOT_HEIGHT / 2, "Clips"),
    ]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" '
        f'viewBox="0 0 {_PLOT_WIDTH + 2 * _MARGIN} {bottom + _MARGIN}" '
        'font-family="sans-serif" font-size="13" text-anchor="middle">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(elements) + "\n</svg>\n"
    )


def _format_text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'
