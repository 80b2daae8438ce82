"""Decides which segments become clips, by applying every rule in order.

A source is an input video, and a segment is a time span of it. A segment is kept, and then called a clip,
unless a rule adds to its rejection `reasons`. An approved segment is exempt from the thresholds: a reviewer
kept it, or the manifest (the user's list of inputs) gives its exact span and crop (`released_crop`).
The catalog is the dataset's table of segments. A withdrawn source was removed, lacks consent or shows a
minor. A tag is a categorical column, such as `genre`. Decisions are the reviewer's.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from curation.select.balance import validate_balance_columns
from curation.select.captions import VERSION_METADATA_KEY, assign_captions
from curation.select.catalog_tables import list_manifest_columns
from curation.select.decisions import ReviewDecisionIndex
from curation.select.plugin_verdicts import PluginResults
from curation.select.ranking import DuplicateIndex, mark_duplicates, mark_over_limits, resolve_long_segments
from curation.select.records import Segment
from curation.select.rules import SelectionRules
from curation.select.source_segments import (
    group_measured_rows,
    list_segments,
    update_source_rows,
    update_source_segments,
)
from curation.select.splits import assign_clip_splits
from curation.select.tags import (
    EMBEDDINGS_METADATA_KEY,
    apply_manifest_tags,
    list_tag_names,
    load_tag_embeddings,
    predict_tags,
)
from curation.select.user_rules import apply_user_rules
from curation.select.withdrawals import reject_withdrawn_duplicates
from tiktok3k.dataset.layout import DatasetDirectory, is_unfiltered
from tiktok3k.dataset.records import SourceRow


class SegmentData(NamedTuple):
    """What `write_catalog` stores besides whether each segment is kept or rejected."""

    table: pa.Table
    """The rows that `Segment.cache_index` refers to."""
    plugin_results: PluginResults
    metadata: dict[str, Any]
    """What the next selection reuses, for the metadata of the clips table."""


def select_clips(
    dataset: DatasetDirectory,
    sources: list[SourceRow],
    stored_splits: Mapping[str, str],
    rules: SelectionRules,
    ignore_rule_errors: bool = False,
) -> tuple[list[Segment], SegmentData]:
    """Return all segments in catalog order. Those with empty `reasons` are kept.

    It sets the `duration_s`, `transitions` (such as cuts) and `split` of `sources`, and writes only caches.
    """
    if rules.balance and not ignore_rule_errors:
        validate_balance_columns(rules, list_manifest_columns(sources))
    decisions, row_indices = ReviewDecisionIndex(dataset), group_measured_rows(sources)
    cache = update_source_segments(dataset, sources, row_indices, decisions, rules)
    update_source_rows(sources, cache, stored_splits)
    duplicates = DuplicateIndex(cache.matches)

    # A segment that is split matters only if it can stay whole, or to the user's rules, which see all rows.
    # `long_share` is the fraction of the segments over `max_seconds` that stay unsplit.
    needs_parents = rules.long_share or rules.where or rules.rule
    segments = cache.segments if needs_parents else cache.drop_split_segments()
    clips = list_segments(segments, row_indices)
    metadata = _describe_clips(dataset, clips, segments, sources, rules)
    _apply_threshold_rules(clips, rules)
    plugin_results = apply_user_rules(dataset, clips, segments, sources, rules, ignore_rule_errors)
    _approve_fixed_crop_clips(clips, sources)
    _apply_decisions(clips, decisions, duplicates)
    reject_withdrawn_duplicates(dataset, clips, decisions, duplicates)
    if needs_parents:
        clips = resolve_long_segments(clips, rules.long_share)
    clips.sort(key=lambda clip: (row_indices[clip["source_id"]][0], clip["start_s"]))

    candidates = [clip for clip in clips if not clip["reasons"]]
    splits = assign_clip_splits(candidates, sources, duplicates, stored_splits, rules)
    _rank_candidates(
        [x for x in candidates if not is_unfiltered(sources[x["source_row"]])], sources, duplicates, rules
    )
    for clip in candidates:
        clip["split"] = None if clip["reasons"] else splits[clip["source_row"]]
    return clips, SegmentData(segments, plugin_results, metadata)


def _describe_clips(
    dataset: DatasetDirectory,
    clips: Sequence[Segment],
    segments: pa.Table,
    sources: Sequence[SourceRow],
    rules: SelectionRules,
) -> dict[str, Any]:
    """Set the tags and captions of `clips`, which are the rows of `segments`. Return catalog metadata."""
    tag_embeddings = load_tag_embeddings(dataset, rules)
    predict_tags(clips, segments["embedding"], tag_embeddings)
    apply_manifest_tags(clips, sources, list_tag_names(rules))
    caption_version = assign_captions(dataset, clips, sources)
    return {EMBEDDINGS_METADATA_KEY: tag_embeddings, VERSION_METADATA_KEY: caption_version}


def _apply_threshold_rules(clips: Sequence[Segment], rules: SelectionRules) -> None:
    """Set `reasons`. A `frame_reason` is a rejection of the frames, which no threshold can change."""
    for clip in clips:
        clip["reasons"] = (
            [clip["frame_reason"]] if clip["frame_reason"] else rules.get_rejection_reasons(clip)
        )


def _approve_fixed_crop_clips(clips: Sequence[Segment], sources: Sequence[SourceRow]) -> None:
    for clip in clips:
        if not clip["frame_reason"] and sources[clip["source_row"]]["released_crop"]:
            clip["reasons"], clip["approved"], clip["is_released"] = [], True, True


def _apply_decisions(
    clips: Sequence[Segment], decisions: ReviewDecisionIndex, duplicates: DuplicateIndex
) -> None:
    for clip in clips:
        decisions.apply_to_clip(clip, duplicates.find_matches(clip))


def _rank_candidates(
    candidates: Sequence[Segment],
    sources: Sequence[SourceRow],
    duplicates: DuplicateIndex,
    rules: SelectionRules,
) -> None:
    """Reject the duplicates of better clips, and then the clips beyond the limits on counts."""
    if not rules.keep_duplicates:
        mark_duplicates([x for x in candidates if not (x["reasons"] or x.get("is_released"))], duplicates)
    if rules.target is not None or rules.max_per_creator:
        mark_over_limits([x for x in candidates if not x["reasons"]], sources, rules)
