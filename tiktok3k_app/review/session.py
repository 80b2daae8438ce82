"""Records and undoes a reviewer's decisions. Each is on disk, with its exclusions, when its call returns.

The catalog is the dataset's table of segments: time ranges of its input videos (sources). A withdrawal
rejects a whole source, because it lacks consent or shows a minor. Exclusions are the stored ids that every
reader of the dataset skips. A proposal is a model's suggestion to reverse a keep or a rejection. A trim
keeps only a frame range of a clip.
"""

import math
import threading
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypedDict

from curation.catalog_builder import list_blocked_sources
from curation.measure.measurements import read_arrays
from curation.removal import delete_withdrawals, delete_withdrawn_data
from curation.select.decisions import ReviewDecision, read_decisions
from curation.select.exclusions import update_exclusions
from curation.select.rules import REVIEW_REASONS
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow
from tiktok3k.dataset.tombstones import is_removed
from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.storage.atomic import write_json
from tiktok3k_app.review.catalog_updater import CatalogUpdater, PendingChange
from tiktok3k_app.review.catalog_view import CatalogView, SourceSpan
from tiktok3k_app.review.decision_labels import PROPOSAL_REASON, build_proposal_decision
from tiktok3k_app.review.keep_blockers import get_exclusion_blocker, get_keep_blocker
from tiktok3k_app.review.prediction_updater import PredictionUpdater
from tiktok3k_app.review.trimming import build_trim_decisions, compute_trim_span, list_adjoining_boundaries

SELECTABLE_REASONS = tuple(reason for reason in REVIEW_REASONS if reason not in ("trimmed", PROPOSAL_REASON))
"""The reasons that a reviewer can give for a rejection."""


class ConfirmationRequiredError(Tiktok3kError):
    """A keep or a trim needs `reinstate_source`, because its source was withdrawn in review."""


@dataclass
class _Action:
    """What one key press or click changed in the decisions directory."""

    changes: list[PendingChange]
    deleted_decisions: dict[str, ReviewDecision] = field(default_factory=dict)
    """By file name: undone withdrawals, or reverted proposals."""
    written_names: list[str] = field(default_factory=list)
    action_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class BulkResult(TypedDict):
    """The outcome of accepting or reverting proposals."""

    action_id: str
    """For `undo_action`."""
    clip_count: int


class ReviewSession:
    """The decisions of one run of the review server, and their undo history. It is thread-safe."""

    def __init__(self, dataset: DatasetDirectory) -> None:
        self.dataset, self.catalog_updater = dataset, CatalogUpdater(dataset)
        self.prediction_updater = PredictionUpdater(dataset, self.catalog_updater)
        self._actions: dict[str, _Action] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def start_threads(self) -> None:
        """Apply any pending decisions, and start updating the catalog and the model in the background."""
        self.catalog_updater.start_thread()
        self.prediction_updater.start_thread()

    def close(self) -> list[Path]:
        """Update the catalog, and delete the annotations of withdrawn sources. Return the changed exports.

        They are deleted only here, so that an undo loses none.
        """
        with self._lock:
            self._is_closed = True
        try:
            self.prediction_updater.stop_thread()
            self.catalog_updater.stop_thread()
        finally:
            changed_exports = delete_withdrawn_data(self.dataset)
        return changed_exports

    def reject_clip(self, clip_id: str, reason: str) -> str:
        """Return the action id for `undo_action`. A clip that a trim has just replaced is accepted too."""
        require(
            reason in SELECTABLE_REASONS,
            f"reason must be one of {', '.join(SELECTABLE_REASONS)}, got {reason!r}",
        )
        with self._lock_decisions():
            if not (span := self.catalog_updater.read_state().view.get_span(clip_id)):
                raise Tiktok3kError(f"Clip {clip_id} is not in the catalog.")
            decision = ReviewDecision(**span._asdict(), verdict="reject", reason=reason)
            changed_span = SourceSpan(span.source_id, 0, math.inf) if decision.is_withdrawal else span
            with self._record_action(_Action([PendingChange(changed_span, is_trim=False)])) as action:
                action.written_names.append(decision.write_file(self.dataset))
            return action.action_id

    def keep_clip(
        self, clip_id: str, frame_range: Sequence[int] | None = None, reinstate_source: bool = False
    ) -> str:
        """Approve a clip, and return the action id for `undo_action`.

        Args:
            clip_id: A segment in the current catalog.
            frame_range: The first and last clip frame to keep, inclusive. The other frames are trimmed.
            reinstate_source: The reviewer has confirmed that the source's withdrawal is to be deleted.
        """
        with self._lock_decisions():
            view, pending_changes, _ = self.catalog_updater.read_state()
            clips = view.get_clips([clip_id])
            require(
                clips
                and not any(
                    change.is_trim and change.span.overlaps_clip(clips[0]) for change in pending_changes
                ),
                "The boundaries of this clip have just changed. Try again when it is saved.",
            )
            clip, span = clips[0], SourceSpan.from_clip(clips[0])
            withdrawals = self._validate_keep(clip)
            if frame_range is None:
                decisions = [ReviewDecision(**span._asdict(), verdict="keep")]
            else:
                decisions = self._build_trim(view, clip, *frame_range)
            if withdrawals and not reinstate_source:
                labels = {REVIEW_REASONS[withdrawal.reason] for withdrawal in withdrawals.values()}
                reasons = ", ".join(sorted(labels))
                raise ConfirmationRequiredError(f"This video and its duplicates are withdrawn: {reasons}.")
            changed_span = SourceSpan(span.source_id, 0, math.inf) if withdrawals else span
            change = PendingChange(changed_span, is_trim=frame_range is not None)
            with self._record_action(_Action([change], withdrawals)) as action:
                for decision in decisions:
                    action.written_names.append(decision.write_file(self.dataset))
                if withdrawals:
                    delete_withdrawals(self.dataset, [span.source_id])
            return action.action_id

    def accept_proposals(self, verdict: str, clip_ids: Collection[str]) -> BulkResult:
        """Apply `verdict` (keep or reject) to those of `clip_ids` for which the updated model proposes it."""
        require(verdict in ("keep", "reject"), f"verdict must be keep or reject, got {verdict!r}")
        with self._lock_decisions():
            proposed_ids = (
                self.prediction_updater.update_predictions().proposed_ids[verdict].intersection(clip_ids)
            )
            clips = self.catalog_updater.read_state().view.get_clips(proposed_ids)
            decisions = dict(build_proposal_decision(clip, verdict == "keep") for clip in clips)
            with self._record_action(_Action(_list_changes(decisions))) as action:
                for name, decision in decisions.items():
                    action.written_names.append(name)
                    write_json(self.dataset.decisions_directory / name, asdict(decision))
            return {"action_id": action.action_id, "clip_count": len(decisions)}

    def revert_proposals(self) -> BulkResult:
        """Delete every accepted proposal, including those of earlier runs."""
        with self._lock_decisions():
            decisions = {
                name: decision
                for name, decision in read_decisions(self.dataset).items()
                if decision.reason == PROPOSAL_REASON
            }
            with self._record_action(_Action(_list_changes(decisions), decisions)) as action:
                self._delete_files(decisions)
            return {"action_id": action.action_id, "clip_count": len(decisions)}

    def undo_action(self, action_id: str) -> None:
        """Delete the decisions of `action_id`, and restore those that it deleted."""
        with self._lock_decisions():
            require(action_id in self._actions, f"There is no action {action_id} to undo.")
            action = self._actions[action_id]
            try:
                self._revert_files(action)
                update_exclusions(self.dataset)
            finally:
                self.catalog_updater.schedule_update(action.changes)
            del self._actions[action_id]

    @contextmanager
    def _lock_decisions(self) -> Iterator[None]:
        with self._lock:
            require(not self._is_closed, "The review server is shutting down.")
            yield

    def _validate_keep(self, clip: ClipRow) -> dict[str, ReviewDecision]:
        """Raise if `clip` cannot be kept. Return the withdrawals that must be deleted first, by file name."""
        source_id = clip["source_id"]
        # A blocked source was removed, or the user's input CSV gives no clear consent for it.
        # This also stops `delete_withdrawals` from deleting such a refusal of consent.
        if reason := list_blocked_sources(self.dataset).get(source_id):
            raise Tiktok3kError(f"This video cannot be kept: {reason}.")
        withdrawals = {
            name: decision
            for name, decision in read_decisions(self.dataset, [source_id]).items()
            if decision.is_withdrawal
        }
        blocker = get_keep_blocker(clip)  # the message of a rejection that a reviewer cannot override
        if not (blocker or withdrawals):
            blocker = get_exclusion_blocker(clip, Exclusions.from_dataset(self.dataset))
        if blocker:
            raise Tiktok3kError(blocker)
        return withdrawals

    def _build_trim(
        self, view: CatalogView, clip: ClipRow, first_frame: int, last_frame: int
    ) -> list[ReviewDecision]:
        times = read_arrays(self.dataset, clip["source_id"], ["times"])["times"]  # of each source frame
        span_s = compute_trim_span(clip, times, first_frame, last_frame)
        transitions = view.get_source(clip)["transitions"] or []
        cut_times_s = [time_s for transition in transitions for time_s in transition]
        segments = view.get_source_segments(clip["source_id"])
        return build_trim_decisions(clip, span_s, list_adjoining_boundaries(clip, segments, cut_times_s))

    @contextmanager
    def _record_action(self, action: _Action) -> Iterator[_Action]:
        """Write the exclusions after the block has changed the files, or revert the files if it raises."""
        try:
            yield action
            update_exclusions(self.dataset)
        except Exception:
            self._revert_files(action)
            raise
        finally:
            self.catalog_updater.schedule_update(action.changes)
        self._actions[action.action_id] = action

    def _revert_files(self, action: _Action) -> None:
        for name, decision in action.deleted_decisions.items():
            if not is_removed(self.dataset, decision.source_id):
                write_json(self.dataset.decisions_directory / name, asdict(decision))
        self._delete_files(action.written_names)

    def _delete_files(self, names: Collection[str]) -> None:
        for name in names:
            (self.dataset.decisions_directory / name).unlink(missing_ok=True)


def _list_changes(decisions: Mapping[str, ReviewDecision]) -> list[PendingChange]:
    spans = (SourceSpan(item.source_id, item.start_s, item.end_s) for item in decisions.values())
    return [PendingChange(span, is_trim=False) for span in spans]
