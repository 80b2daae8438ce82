"""The decisions that a person makes on the review page: to keep, reject or trim a clip.

Each refers to a time range of a source (an input video), so it survives any change of the filter rules. A
withdrawal rejects a whole source and its duplicates. A match is a time range that two sources share. A
`Segment` is a candidate clip. Its `reasons` say why it is rejected, and its `frame_reason` is one that no
threshold can change, such as `outside_span`: outside the time range that the user requested.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from curation.select.duplicates.match import DuplicateMatch
from curation.select.ranking import MIN_DUPLICATE_OVERLAP_S
from curation.select.records import Segment
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow
from tiktok3k.storage.atomic import create_process_token, list_file_names, read_json, write_json

WITHDRAWAL_REASONS = ("under_age", "no_consent")
"""A rejection for one of these covers the whole source and its duplicates, despite any later `keep`."""
MIN_APPROVED_FRACTION = 0.8
_TOLERANCE_S = 1e-3


@dataclass(frozen=True, kw_only=True)
class ReviewDecision:
    """A reviewer's verdict on a time range of a source. Its fields are the keys of the stored file."""

    source_id: str
    start_s: float
    end_s: float
    verdict: Literal["keep", "reject", "trim"]
    """`trim` rejects the range and cuts clips at its ends. `reject` drops every clip that overlaps it."""
    reason: str = ""
    boundaries_s: Sequence[float] = ()
    """Further times at which clips are cut. A trim uses them to keep the adjacent clips unchanged."""

    @property
    def is_withdrawal(self) -> bool:
        """Whether it withdraws the whole source."""
        return self.verdict == "reject" and self.reason in WITHDRAWAL_REASONS

    def write_file(self, dataset: DatasetDirectory) -> str:
        """Store it and return its file name. Call `update_exclusions` next, for the readers' skip list."""
        name = f"{self.source_id}.{time.time_ns():020d}.{create_process_token()[-8:]}.json"
        write_json(dataset.decisions_directory / name, asdict(self))
        return name


def delete_decision(dataset: DatasetDirectory, name: str) -> None:
    """Delete the decision `name`, if it exists."""
    if name in list_file_names(dataset.decisions_directory):
        (dataset.decisions_directory / name).unlink(missing_ok=True)


def read_decisions(
    dataset: DatasetDirectory, source_ids: Collection[str] | None = None
) -> dict[str, ReviewDecision]:
    """Return the decisions on `source_ids`, or on all sources, by name. Each source's oldest comes first."""
    decisions = {}
    for name in sorted(list_file_names(dataset.decisions_directory)):
        if source_ids is None or name.partition(".")[0] in source_ids:
            with suppress(FileNotFoundError):  # deleted concurrently
                decisions[name] = ReviewDecision(**read_json(dataset.decisions_directory / name))
    return decisions


class _Overlap(NamedTuple):
    """The part of a clip that a decision covers, in the time of the clip's source."""

    timestamp: str
    decision: ReviewDecision
    start_s: float
    end_s: float


class ReviewDecisionIndex:
    """All decisions of a dataset, by source."""

    def __init__(self, dataset: DatasetDirectory) -> None:
        self._by_source: dict[str, list[tuple[str, ReviewDecision]]] = defaultdict(list)
        self.withdrawals: dict[str, str] = {}
        """The reason for each source that was withdrawn in review."""
        self.rejected_sources: set[str] = set()
        """The sources with a rejection or a trim."""
        for name, decision in read_decisions(dataset).items():
            self._by_source[decision.source_id].append((name.split(".")[1], decision))
            if decision.is_withdrawal:
                self.withdrawals[decision.source_id] = decision.reason
            elif decision.verdict != "keep":
                self.rejected_sources.add(decision.source_id)

    def list_boundary_times(self, source_id: str) -> list[float]:
        """List the times at which a reviewer cut the source."""
        if source_id not in self._by_source:
            return []
        boundaries_s: set[float] = set()
        for _, decision in self._by_source[source_id]:
            boundaries_s.update(decision.boundaries_s)
            boundaries_s.update((decision.start_s, decision.end_s) if decision.verdict == "trim" else ())
        return sorted(boundaries_s)

    def list_approved_spans(self, source_id: str) -> list[tuple[float, float]]:
        """List the sorted time ranges that a reviewer kept."""
        if source_id not in self._by_source:
            return []
        decisions = (decision for _, decision in self._by_source[source_id])
        return sorted({(x.start_s, x.end_s) for x in decisions if x.verdict == "keep"})

    def find_rejections(self, clip: ClipRow, matches: Sequence[DuplicateMatch]) -> list[ReviewDecision]:
        """Return the rejections that overlap `clip` or its `matches`, and that no later `keep` covers."""
        overlaps = self._list_overlaps(clip, matches)
        return [
            overlap.decision
            for overlap in overlaps
            if overlap.decision.verdict != "keep"
            and not any(
                keep.decision.verdict == "keep"
                and keep.timestamp > overlap.timestamp
                and keep.start_s - _TOLERANCE_S <= overlap.start_s
                and overlap.end_s <= keep.end_s + _TOLERANCE_S
                for keep in overlaps
            )
        ]

    def apply_to_clip(self, clip: Segment, matches: Sequence[DuplicateMatch]) -> None:
        """Change the clip's `reasons`, and set `approved` if a reviewer kept it."""
        if not self._by_source or clip["frame_reason"] == "outside_span":
            return
        if reason := self.withdrawals.get(clip["source_id"]):
            clip["reasons"] = ["rejected", reason, *clip["reasons"]]
        elif rejections := self.find_rejections(clip, matches):
            clip["reasons"] = ["rejected", *sorted({x.reason for x in rejections} - {""}), *clip["reasons"]]
        elif not clip["frame_reason"] and is_approved(
            clip["start_s"], clip["end_s"], self.list_approved_spans(clip["source_id"])
        ):
            clip["reasons"], clip["approved"] = [], True

    def _list_overlaps(self, clip: ClipRow, matches: Sequence[DuplicateMatch]) -> list[_Overlap]:
        source_id, overlaps = clip["source_id"], []
        identity_match = DuplicateMatch(source_id, source_id, clip["start_s"], clip["end_s"], 0)
        # A clip's boundary is a trim's time rounded up to a frame, so less than a frame is no overlap.
        trim_tolerance_s = min(1 / clip["fps"] - _TOLERANCE_S, (clip["end_s"] - clip["start_s"]) / 2)
        for match in (identity_match, *matches):
            for timestamp, decision in self._by_source.get(match.second, ()):
                start_s, end_s = map(match.swap_videos().map_time, (decision.start_s, decision.end_s))
                start_s, end_s = max(start_s, match.start_s), min(end_s, match.end_s)
                if match is identity_match:
                    min_overlap_s = trim_tolerance_s if decision.verdict == "trim" else _TOLERANCE_S
                else:  # an approval does not extend to duplicates
                    min_overlap_s = math.inf if decision.verdict == "keep" else MIN_DUPLICATE_OVERLAP_S
                if end_s - start_s > min_overlap_s:
                    overlaps.append(_Overlap(timestamp, decision, start_s, end_s))
        return overlaps


def is_approved(start_s: float, end_s: float, approved_spans: Sequence[Sequence[float]]) -> bool:
    """Return whether the sorted `approved_spans` cover `MIN_APPROVED_FRACTION` of a time range."""
    covered_s, position_s = 0.0, start_s
    for span_start_s, span_end_s in approved_spans:
        covered_s += max(min(span_end_s, end_s) - max(span_start_s, position_s), 0)
        position_s = max(position_s, span_end_s)
    return covered_s >= MIN_APPROVED_FRACTION * (end_s - start_s)
