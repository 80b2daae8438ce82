"""Compares the catalog (the dataset's table of clips) before and after `select` filters it, for the user.

A segment is a time span of a source (an input video). Its verdict is whether it is kept as a clip, or else
its rejection reasons. The content rules reject what is not a dance, or not a real person.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import pyarrow as pa

from curation.select.plugin_verdicts import get_reason_descriptions
from curation.select.rules import SelectionRules, format_rule_flags, get_primary_reason
from curation.select.tag_lists import CLEAR_VALUE
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k.formatting import format_count

_COLUMNS = ("clip_id", "source_id", "kept", "reasons", "split", "dance_score")
_CONTENT_RULES = {"not_dance_content": "min_dance_score", "not_real_person": "min_real_score"}
"""By reason. They pass a segment without content scores, so new measurements change their verdicts."""
_UNAPPROVABLE_REASONS = {"rejected", "trimmed", "excluded", "withheld", "links_splits", "outside_span"}
"""`review` is not suggested for these: a reviewer rejected or trimmed the clip, it duplicates a banned video
or one of ambiguous consent, it would leak between splits, or it is outside the requested time range."""
_RESEGMENTED = "replaced by clips with other boundaries"
_NEW_SEGMENT = "new clip boundaries"
_SOURCE_ABSENT = "its source is removed, unlisted or unreadable"


@dataclass(frozen=True)
class CatalogVerdicts:
    """The state of a catalog that a comparison needs."""

    clips: pa.Table
    rules: SelectionRules
    reason_descriptions: Mapping[str, str]

    @classmethod
    def from_catalog(cls, dataset: DatasetDirectory) -> Self | None:
        """Return None if `dataset` has no readable catalog."""
        try:
            clips = catalog.read_clips(dataset, _COLUMNS)
            rules = SelectionRules.from_stored(catalog.read_stored_rules(dataset))
        except Tiktok3kError:
            return None
        return cls(clips, rules, get_reason_descriptions(dataset))

    def list_kept_clips(self) -> dict[str, str]:
        """Return the source id of each kept clip, by clip id."""
        kept = self.clips.select(["clip_id", "source_id"]).filter(self.clips["kept"]).to_pydict()
        return dict(zip(kept["clip_id"], kept["source_id"], strict=True))

    def get_column(self, name: str) -> dict[str, Any]:
        """Return the values of the column `name`, by clip id."""
        return dict(zip(self.clips["clip_id"].to_pylist(), self.clips[name].to_pylist(), strict=True))


def format_changes(
    previous: CatalogVerdicts | None, dataset: DatasetDirectory, dry_run: bool = False
) -> list[str]:
    """Return lines on the clips whose verdict or split in `dataset` differs from `previous`, if any.

    The clips of new sources do not count as gained.
    """
    if not previous or not (current := CatalogVerdicts.from_catalog(dataset)):
        return []
    if all(previous.clips[name].equals(current.clips[name]) for name in ("clip_id", "kept", "split")):
        return []
    previous_kept, current_kept = previous.list_kept_clips(), current.list_kept_clips()
    previous_sources, current_sources = (set(x.clips["source_id"].to_pylist()) for x in (previous, current))
    previous_reasons, current_reasons = previous.get_column("reasons"), current.get_column("reasons")
    lost = {
        clip_id: current_reasons.get(clip_id)
        or [_RESEGMENTED if source_id in current_sources else _SOURCE_ABSENT]
        for clip_id, source_id in previous_kept.items()
        if clip_id not in current_kept
    }
    gained = {
        clip_id: previous_reasons.get(clip_id) or [_NEW_SEGMENT]
        for clip_id, source_id in current_kept.items()
        if clip_id not in previous_kept and source_id in previous_sources
    }
    previous_splits, current_splits = previous.get_column("split"), current.get_column("split")
    moved_count = sum(previous_splits[x] != current_splits[x] for x in previous_kept.keys() & current_kept)
    if not (lost or gained or moved_count):
        return []
    heading = "Would change" if dry_run else "Changed"
    moves = f", {moved_count:,} moved to another split" if moved_count else ""
    return [
        f"{heading}: {format_count(len(gained), 'clip')} gained, {len(lost):,} lost{moves}",
        *_format_reason_counts(lost, "lost: ", current.reason_descriptions),
        *_format_reason_counts(gained, "gained: ", _describe_past_reasons(previous)),
        *([] if dry_run or not (lost or gained) else _format_undo_hints(dataset, previous, current, lost)),
    ]


def _describe_past_reasons(previous: CatalogVerdicts) -> dict[str, str]:
    return {reason: f"no longer rejected ({text})" for reason, text in previous.reason_descriptions.items()}


def _format_reason_counts(
    reasons_by_clip: Mapping[str, list[str]], label: str, descriptions: Mapping[str, str]
) -> list[str]:
    counts = Counter(map(get_primary_reason, reasons_by_clip.values()))
    return [f"  {count:>8,}  {label}{descriptions.get(x, x)}" for x, count in counts.most_common()]


def _format_undo_hints(
    dataset: DatasetDirectory,
    previous: CatalogVerdicts,
    current: CatalogVerdicts,
    lost: Mapping[str, list[str]],
) -> list[str]:
    current_values = asdict(current.rules)
    values = {name: value for name, value in asdict(previous.rules).items() if value != current_values[name]}
    if "tag" in values:  # `--tag` adds to the stored lists of class labels, so clear them first
        values["tag"] = (CLEAR_VALUE, *values["tag"])
    previous_scores = previous.get_column("dance_score")
    new_reasons = {
        x for clip_id, reasons in lost.items() if previous_scores[clip_id] is None for x in reasons
    }
    content_values = {name: 0 for reason, name in _CONTENT_RULES.items() if reason in new_reasons}
    lines = []
    if content_values:
        lines.append("  The content rules apply to these clips for the first time.")
    if values := values | content_values:
        lines.append(f"  To undo it: tiktok3k select {dataset} {format_rule_flags(values)}")
    if set(map(get_primary_reason, lost.values())) - {*_UNAPPROVABLE_REASONS, _RESEGMENTED, _SOURCE_ABSENT}:
        lines.append(f"  To keep individual clips, approve them: tiktok3k review {dataset}")
    return lines
