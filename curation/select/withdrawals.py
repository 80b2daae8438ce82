"""Finds withdrawn sources: input videos that were removed, refused consent or marked as showing a minor.

A withdrawal covers the whole source and its duplicates. A tombstone is the record of a removal. A match is a
time range that two sources share. Decisions are the user's, from the review app. An id with
`EXCLUDED_VIDEO_ID_PREFIX` is that of a video outside the dataset (removed, or passed to `--exclude-like`)
whose duplicates are rejected.
"""

import math
from collections.abc import Collection, Sequence

from curation.consent import ConsentMarks, read_consent_marks
from curation.measure.measurements import EXCLUDED_VIDEO_ID_PREFIX
from curation.select.decisions import ReviewDecisionIndex
from curation.select.ranking import DuplicateIndex
from curation.select.records import Segment
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tombstones import list_tombstones

_SPAN_TOLERANCE_S = 0.5
"""A range that extends a visited one by no more than this is not followed."""


def list_withdrawn_sources(
    dataset: DatasetDirectory, decisions: ReviewDecisionIndex, consent: ConsentMarks
) -> set[str]:
    """List the sources that were withdrawn themselves, without their duplicates."""
    return list_tombstones(dataset) | consent.refused | set(decisions.withdrawals)


def find_duplicate_sources(source_ids: Collection[str], duplicates: DuplicateIndex) -> set[str]:
    """Return the other sources that show any footage of `source_ids`.

    Matches are followed by time range, since not every pair of duplicates is matched. So a compilation
    counts as a duplicate, and the other videos in it do not.
    """
    spans = {
        name: [(0.0, math.inf)]
        for source_id in source_ids
        for name in (source_id, EXCLUDED_VIDEO_ID_PREFIX + source_id)
    }
    stack = [(name, *span) for name, [span] in spans.items()]
    while stack:
        name, start_s, end_s = stack.pop()
        for match in duplicates.find_matches({"source_id": name, "start_s": start_s, "end_s": end_s}):
            start_s, end_s = map(match.map_time, (match.start_s, match.end_s))
            visited_spans = spans.setdefault(match.second, [])
            if not any(
                low_s - _SPAN_TOLERANCE_S <= start_s and end_s <= high_s + _SPAN_TOLERANCE_S
                for low_s, high_s in visited_spans
            ):
                visited_spans.append((start_s, end_s))
                stack.append((match.second, start_s, end_s))
    return {name for name in spans if not name.startswith(EXCLUDED_VIDEO_ID_PREFIX)} - set(source_ids)


def reject_withdrawn_duplicates(
    dataset: DatasetDirectory,
    clips: Sequence[Segment],
    decisions: ReviewDecisionIndex,
    duplicates: DuplicateIndex,
) -> None:
    """Reject `clips` (catalog rows) that duplicate a withdrawn, excluded or ambiguous-consent video."""
    consent = read_consent_marks(dataset)
    excluded_ids = find_duplicate_sources(list_withdrawn_sources(dataset, decisions, consent), duplicates)
    ambiguous_consent_ids = find_duplicate_sources(consent.ambiguous, duplicates)
    for clip in clips:
        if clip["source_id"] in excluded_ids:
            clip["reasons"].insert(0, "excluded")
        elif clip["source_id"] in ambiguous_consent_ids:
            clip["reasons"].insert(0, "withheld")
        elif (
            not clip["frame_reason"]  # set if its frames were rejected before scoring
            and (matches := duplicates.find_matches(clip))
            and any(match.second.startswith(EXCLUDED_VIDEO_ID_PREFIX) for match in matches)
        ):
            clip["reasons"].append("excluded")
