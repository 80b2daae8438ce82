"""Formats catalog summaries: source statuses, kept clips and rejection reasons.

The catalog is a dataset's tables of sources (input videos) and their segments. A segment that passes the
filter rules is a kept clip. `--balance` gives a clip quota to each cell: a combination of column values,
such as genre and setting.
"""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from curation.manifest.consent import AMBIGUOUS_CONSENT
from curation.measure.versions import list_outdated_sources
from curation.select.balance import compute_cell_distribution, format_cell, list_cell_columns
from curation.select.plugin_verdicts import get_reason_descriptions
from curation.select.rules import SelectionRules, format_rule_flags, get_primary_reason
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import SPLITS, DatasetDirectory
from tiktok3k.dataset.records import ClipRow, SourceRow
from tiktok3k.formatting import format_count, format_duration, strip_control_characters

_MAX_LISTED_ROWS = 10
_MAX_LISTED_CELLS = 5
_LINE_WIDTH = 110
_STATUS_LABELS = {"ok": "changed", "failed": "failed", "pending": "pending", "removed": "withheld"}
"""The label of a listed row, by status. An "ok" row is listed only if its SHA-256 is not the one in the
user's input table, and a "removed" row only if it is withheld: the filmed person's consent is ambiguous.
"""


def format_source_statuses(sources: Sequence[SourceRow]) -> list[str]:
    """Return a line of counts by status, then lines for the first rows that need the user's attention."""
    status_counts = Counter(source["status"] for source in sources)
    lines = [f"Sources: {', '.join(f'{count:,} {status}' for status, count in status_counts.most_common())}"]
    for status, label in _STATUS_LABELS.items():
        rows = [source for source in sources if source["status"] == status and source["reason"]]
        if status == "removed":
            rows = [source for source in rows if str(source["reason"]).startswith(AMBIGUOUS_CONSENT)]
        lines += [
            f"  {label}: " + ": ".join(map(strip_control_characters, (row["input"], str(row["reason"]))))
            for row in rows[:_MAX_LISTED_ROWS]
        ]
        if len(rows) > _MAX_LISTED_ROWS:
            lines.append(
                f"  and {len(rows) - _MAX_LISTED_ROWS:,} more {label}, in catalog/{catalog.SOURCES_FILE}"
            )
    return lines


def format_split_conflicts(sources: Sequence[SourceRow]) -> list[str]:
    """Return lines for the rows whose requested split differs from the one assigned to their source."""
    rows = [row for row in sources if row["asked_split"] and row["split"] not in (None, row["asked_split"])]
    lines = [
        f"  {strip_control_characters(row['input'])} stays in {row['split']}, not {row['asked_split']}"
        for row in rows[:_MAX_LISTED_ROWS]
    ]
    return (
        [f"{format_count(len(rows), 'row')} cannot change split without --resplit:", *lines] if rows else []
    )


def format_filter_rules(dataset: DatasetDirectory) -> str:
    """Return the stored filter rules as flags: the non-default values, then the defaults."""
    defaults, stored = asdict(SelectionRules()), catalog.read_stored_rules(dataset)
    changed = {
        name: value for name, value in stored.items() if name not in defaults or value != defaults[name]
    }
    unchanged = {name: value for name, value in defaults.items() if name not in changed and value != ()}
    groups = {"Rules that you set": changed, "Rules at their defaults": unchanged}
    return "\n".join(
        textwrap.fill(
            f"{label}: {format_rule_flags(rules)}",
            _LINE_WIDTH,
            subsequent_indent="  ",
            break_on_hyphens=False,
            break_long_words=False,
        )
        for label, rules in groups.items()
        if rules
    )


def sum_durations_by_reason(segments: Iterable[ClipRow]) -> dict[str, float]:
    """Return the seconds of `segments` by primary rejection reason, longest first. Kept ones are under ""."""
    durations_s: dict[str, float] = defaultdict(float)
    for segment in segments:
        durations_s[get_primary_reason(segment["reasons"])] += segment["end_s"] - segment["start_s"]
    return dict(sorted(durations_s.items(), key=lambda item: -item[1]))


def format_balance(dataset: DatasetDirectory) -> list[str]:
    """Return lines on the cells of `--balance` that have too few clips, or none without that rule."""
    rules = SelectionRules.from_stored(catalog.read_stored_rules(dataset))
    if not rules.balance:
        return []
    if rules.target is None:
        return ["  --balance has no effect without --target"]
    table = catalog.read_clips(dataset, ["kept", *list_cell_columns(rules)])
    distribution = compute_cell_distribution(table.filter(table["kept"]).to_pylist(), rules, rules.balance)
    if not distribution.clip_counts:
        return []
    cells, quota = (
        format_count(len(distribution.clip_counts), "cell"),
        format_count(distribution.quota, "clip"),
    )
    underfilled_cells = distribution.list_underfilled_cells()
    lines = [
        f"Balance by {' / '.join(rules.balance)}: {len(underfilled_cells):,} of {cells} below {quota}",
        *(f"  {count:>8,}  {format_cell(cell)}" for cell, count in underfilled_cells[:_MAX_LISTED_CELLS]),
    ]
    if len(underfilled_cells) > _MAX_LISTED_CELLS:
        lines.append(
            f"  and {len(underfilled_cells) - _MAX_LISTED_CELLS:,} more, in `tiktok3k report {dataset}`"
        )
    return list(map(strip_control_characters, lines))


def format_catalog_summary(dataset: DatasetDirectory) -> str:
    """Return the source statuses, the totals of the kept clips and the rejected duration by reason."""
    sources = catalog.read_sources(
        dataset, ["source_id", "input", "status", "reason", "asked_split", "split"]
    ).to_pylist()
    lines = [*format_source_statuses(sources), *format_split_conflicts(sources)]
    # To measure a source is to analyze its frames.
    if outdated_ids := list_outdated_sources(dataset) & {row["source_id"] for row in sources}:
        lines.append(
            f"  An earlier release measured {format_count(len(outdated_ids), 'source')}; "
            "the next `tiktok3k ingest` adds their content scores and tags"
        )
    clips = catalog.read_clips(dataset, ["start_s", "end_s", "frames", "reasons", "split"]).to_pylist()
    durations_s = sum_durations_by_reason(clips)
    split_counts = Counter(clip["split"] for clip in clips if clip["split"])
    split_summary = ", ".join(f"{split_counts[split]:,} {split}" for split in SPLITS if split_counts[split])
    totals = (
        format_count(split_counts.total(), "clip"),
        format_duration(durations_s.pop("", 0)),
        format_count(sum(clip["frames"] for clip in clips if not clip["reasons"]), "frame"),
    )
    lines.append(f"Kept: {', '.join(totals)}" + (f" ({split_summary})" if split_summary else ""))
    if durations_s:
        lines.append("Not kept:")
    descriptions = get_reason_descriptions(dataset)
    for reason, duration_s in durations_s.items():
        lines.append(f"  {format_duration(duration_s):>8}  {descriptions.get(reason, reason)}")
    return "\n".join([*lines, *format_balance(dataset)])


def suggest_next_command(dataset: DatasetDirectory) -> str:
    """Return a line with the command to run next, given the state of the catalog."""
    if any(catalog.read_clips(dataset, ["kept"])["kept"].to_pylist()):
        return f"Next: tiktok3k annotate {dataset}"
    if "pending" in catalog.read_sources(dataset, ["status"])["status"].to_pylist():
        return f"Next: tiktok3k ingest INPUT --dataset {dataset}"
    return f"Nothing was kept. See `tiktok3k review {dataset}`, and the rules in `tiktok3k select --help`."
