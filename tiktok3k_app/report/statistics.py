"""The statistics that the report and the dataset card show.

A segment is a time range of a source (an input video), and a clip is a segment that passed the filters
(`kept`). The catalog is the table of segments, and the manifest is the user's CSV file of sources. Provenance
is a source's metadata. A tag is a categorical label, such as the genre. A cell is one combination of values
of the columns that `--balance` equalizes, and its quota is its clip count in an equal distribution.
"""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from annotate.jobs.plan import AnnotationPlan
from curation.identity import normalize_creator
from curation.select.balance import CellDistribution, compute_cell_distribution, format_cell, get_cell
from curation.select.plugin_verdicts import get_reason_descriptions
from curation.select.rules import SelectionRules
from curation.summary import sum_durations_by_reason
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow
from tiktok3k.formatting import format_count, format_duration
from tiktok3k.shards.sample_reader import SampleStore

_MAX_CATEGORY_COUNT = 12
_DURATION_BIN_EDGES_S = (0, 5, 10, 15, 20, 25, 30, 60)
_SHORT_SIDE_BIN_EDGES_PX = (0, 360, 540, 720, 1080, 1440)
_MOTION_BIN_EDGES = (0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8)
_HISTOGRAM_DECIMAL_COUNT = 3
"""Values are rounded first, so that a duration of 4.9999999 s falls into the bin that starts at 5."""
_QUALITY_PERCENTILES = (5, 50, 95)
_MAX_QUALITY_CLIP_COUNT = 4000
"""The percentiles need a disk read for each clip, so those of a larger dataset come from a random subset."""
_PROVENANCE_CHART_TITLES = {"license": "Licenses", "consent": "Consent"}
_TAG_CHART_TITLES = {"genre": "Genres", "setting": "Settings", "camera": "Camera"}
_DEFAULT_CELL_COLUMNS = ("genre", "setting")
_MAX_UNDERFILLED_CELL_COUNT = 200


class Bar(NamedTuple):
    """One row of a chart."""

    label: str
    values: list[float]
    """One for each dataset."""


@dataclass(frozen=True)
class Chart:
    """A horizontal bar chart."""

    title: str
    bars: list[Bar]
    unit: str = ""
    """"s" for durations; empty for counts."""

    @property
    def max_value(self) -> float:
        """The value of the longest bar, or 1 if all are 0."""
        return max((value for bar in self.bars for value in bar.values), default=0) or 1


class CellCount(NamedTuple):
    """One entry of a `CellTable`."""

    clip_count: int
    is_below_quota: bool


@dataclass(frozen=True)
class CellTable:
    """The kept clips by cell. The last balanced column is horizontal, and any others are vertical."""

    title: str
    quota: int
    column_labels: list[str]
    rows: dict[str, list[CellCount]]
    """By label."""
    underfilled_cell_count: int
    """The number of cells below the quota."""
    underfilled_cells: list[tuple[str, int]]
    """The label and the number of missing clips of the cells that are furthest below the quota."""


@dataclass(frozen=True)
class DatasetStatistics:
    """The values that the templates render."""

    dataset_names: list[str]
    """The dataset's name, then that of the comparison dataset, if any."""
    totals: dict[str, str]
    """Formatted values, by label."""
    charts: list[Chart]
    cells: CellTable
    quality_percentiles: dict[str, list[float]]
    """The 5th, 50th and 95th percentile of each annotation quality metric over the clips."""
    annotation_summary: str | None
    """None if no clip is annotated."""


def compute_statistics(dataset: DatasetDirectory, comparison: DatasetDirectory | None) -> DatasetStatistics:
    """Summarize `dataset`. The `comparison` dataset adds a series to the clip duration chart."""
    segments, plan = _read_segments(dataset), AnnotationPlan(dataset)
    # The plan lists the clips to annotate. Unlike the catalog, it never lags behind a removal or a rejection.
    expected_ids = {sample.clip_id for sample in plan.expected_samples}
    segments = [row for row in segments if not row["kept"] or row["clip_id"] in expected_ids]
    clips = [row for row in segments if row["kept"]]
    provenances = [json.loads(clip["provenance"]) for clip in clips]
    creators = {normalize_creator(provenance.get("creator")) for provenance in provenances} - {None}
    statuses = catalog.read_sources(dataset, ["status"])["status"].to_pylist()
    duration_series = [[_get_duration_s(clip) for clip in clips]]
    if comparison:
        duration_series.append([_get_duration_s(row) for row in _read_segments(comparison) if row["kept"]])
    short_sides = [min(clip["width"], clip["height"]) for clip in clips]
    totals = {
        "Clips": f"{len(clips):,}",
        "Frames": f"{sum(clip['frames'] for clip in clips):,}",
        "Duration": format_duration(sum(duration_series[0])),
        "Sources used": f"{len({clip['source_id'] for clip in clips}):,} of {len(statuses):,}",
        "Named creators": f"{len(creators):,}",
    }
    rules = SelectionRules.from_stored(catalog.read_stored_rules(dataset))
    tag_titles = {name: f"Tag {name}" for name in rules.tag_lists} | _TAG_CHART_TITLES
    charts = [
        _build_outcome_chart(get_reason_descriptions(dataset), segments),
        _build_histogram("Clip duration", _DURATION_BIN_EDGES_S, duration_series, " s"),
        _build_count_chart("Manifest rows", statuses),
        _build_count_chart("Splits", [clip["split"] for clip in clips]),
        _build_histogram("Shorter side", _SHORT_SIDE_BIN_EDGES_PX, [short_sides], " px"),
        _build_count_chart("Framing", [clip["framing"] for clip in clips]),  # how much of the body is visible
        _build_histogram("Limb motion", _MOTION_BIN_EDGES, [[clip["motion"] for clip in clips]]),
        *(
            _build_count_chart(
                title,
                [
                    get_cell(*rows, [name], rules.tag_lists)[0]
                    for rows in zip(clips, provenances, strict=True)
                ],
            )
            for name, title in tag_titles.items()
        ),
        *(
            _build_count_chart(title, [provenance.get(key) for provenance in provenances])
            for key, title in _PROVENANCE_CHART_TITLES.items()
        ),
    ]
    # An annotation set is one model's annotations.
    set_label = f" in the set {dataset.annotation_set}" if dataset.annotation_set else ""
    annotation_summary = (  # `plan.spec` names the annotating model
        f"{len(plan.stored_keys):,} clips are annotated with {plan.spec}{set_label}, "
        f"and {len(plan.failed_keys):,} failed."
    )
    quality_keys = sorted(plan.stored_keys)
    if len(quality_keys) > _MAX_QUALITY_CLIP_COUNT:
        quality_keys = sorted(random.Random(0).sample(quality_keys, _MAX_QUALITY_CLIP_COUNT))
        annotation_summary += f" The percentiles are of {format_count(len(quality_keys), 'random clip')}."
    return DatasetStatistics(
        dataset_names=[directory.root.name for directory in (dataset, comparison) if directory],
        totals=totals,
        charts=charts,
        cells=_build_cell_table(
            compute_cell_distribution(clips, rules, rules.balance or _DEFAULT_CELL_COLUMNS)
        ),
        quality_percentiles=_compute_quality_percentiles(dataset, quality_keys),
        annotation_summary=annotation_summary if plan.stored_keys else None,
    )


def _read_segments(dataset: DatasetDirectory) -> list[ClipRow]:
    return catalog.read_clips(dataset).drop_columns("track").to_pylist()  # without the dancer's boxes


def _get_duration_s(clip: ClipRow) -> float:
    return clip["end_s"] - clip["start_s"]


def _compute_quality_percentiles(
    dataset: DatasetDirectory, sample_keys: Iterable[str]
) -> dict[str, list[float]]:
    """Summarize the metrics in the JSON file of each sample (annotated clip) of `sample_keys`."""
    sample_store = SampleStore(dataset)
    values_by_metric: dict[str, list[float]] = defaultdict(list)
    for sample_key in sample_keys:
        metadata = json.loads(sample_store.read_members(sample_key, ["json"])["json"])
        for metric, value in metadata["quality"].items():
            values_by_metric[metric].append(value)
    return {
        metric.replace("_", " "): np.percentile(values, _QUALITY_PERCENTILES).tolist()
        for metric, values in values_by_metric.items()
    }


def _build_outcome_chart(descriptions: Mapping[str, str], segments: Iterable[ClipRow]) -> Chart:
    bars = [
        Bar(descriptions.get(reason, reason or "kept"), [duration_s])
        for reason, duration_s in sum_durations_by_reason(segments).items()
    ]
    return Chart("Duration by selection outcome", bars, "s")


def _build_cell_table(distribution: CellDistribution) -> CellTable:
    counts, underfilled_counts = distribution.clip_counts, dict(distribution.list_underfilled_cells())
    split_index = max(len(distribution.columns) - 1, 1)
    row_keys = sorted({cell[:split_index] for cell in counts}, key=format_cell)
    column_keys = sorted({cell[split_index:] for cell in counts}, key=format_cell)
    return CellTable(
        title=f"Clips by {' / '.join(distribution.columns)}",
        quota=distribution.quota,
        column_labels=[format_cell(key) or "clips" for key in column_keys],
        rows={
            format_cell(row): [
                CellCount(counts.get(row + column, 0), row + column in underfilled_counts)
                for column in column_keys
            ]
            for row in row_keys
        },
        underfilled_cell_count=len(underfilled_counts),
        underfilled_cells=[
            (format_cell(cell), distribution.quota - count)
            for cell, count in islice(underfilled_counts.items(), _MAX_UNDERFILLED_CELL_COUNT)
        ],
    )


def _build_count_chart(title: str, values: Iterable[str | None]) -> Chart:
    counts = Counter(value or "unspecified" for value in values).most_common()
    bars = [Bar(label, [count]) for label, count in counts[:_MAX_CATEGORY_COUNT]]
    if remaining_counts := counts[_MAX_CATEGORY_COUNT:]:
        bars.append(Bar("others", [sum(count for _, count in remaining_counts)]))
    return Chart(title, bars)


def _build_histogram(
    title: str, bin_edges: Sequence[float], series: Sequence[Sequence[float]], label_suffix: str = ""
) -> Chart:
    """Count the values of each of `series`. The last bin has no upper bound."""
    labels = [
        *(f"{low:g} to {high:g}{label_suffix}" for low, high in pairwise(bin_edges)),
        f"{bin_edges[-1]:g}{label_suffix} or more",
    ]
    counts: np.ndarray = np.array(
        [
            np.histogram(np.round(values, _HISTOGRAM_DECIMAL_COUNT), [*bin_edges, np.inf])[0]
            for values in series
        ]
    )
    return Chart(title, [Bar(label, values) for label, values in zip(labels, counts.T.tolist(), strict=True)])
