"""Fits `PreferenceModel` on a background thread, and holds its latest predictions.

That model learns from the reviewer's decisions which clips they keep. A verdict is the filter rules' keep or
reject, and the learnable rules are those that threshold an estimated score. A proposal is the model's
suggestion to reverse a verdict. The catalog is the dataset's table of clips.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from curation.select.decisions import ReviewDecision, read_decisions
from curation.select.rules import REVIEW_REASONS
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k.storage.atomic import list_file_names
from tiktok3k_app.review.catalog_updater import CatalogUpdater
from tiktok3k_app.review.catalog_view import CatalogView
from tiktok3k_app.review.decision_labels import PROPOSAL_REASON, compute_labels
from tiktok3k_app.review.preference_model import (
    PreferenceModel,
    compute_error_probabilities,
    compute_verdict_logits,
)
from tiktok3k_app.review.proposals import (
    build_proposal_mask,
    build_reversible_mask,
    drop_duplicated_clips,
    read_exclusion_mask,
)
from tiktok3k_app.review.thresholds import LEARNABLE_REASONS

_POLL_INTERVAL_S = 0.5
_TRAINING_REASONS = (*LEARNABLE_REASONS, *REVIEW_REASONS, "rejected", PROPOSAL_REASON)
"""A clip with any other rejection reason, such as `too_short`, says nothing about reviewer preference."""


@dataclass(frozen=True)
class Predictions:
    """The result of one fit. Clips are named by id, since the catalog may have changed since."""

    version: int = 0
    training_count: int = 0
    """The number of clips that the model was fitted to."""
    error_probabilities: Mapping[str, float] = field(default_factory=dict)
    """P(the verdict is wrong), for each undecided clip that only the learnable rules keep or reject."""
    proposed_ids: Mapping[str, set[str]] = field(default_factory=lambda: {"keep": set(), "reject": set()})
    """By the proposed verdict."""
    accepted_ids: frozenset[str] = frozenset()
    """The clips whose latest decision is an accepted proposal."""

    def get_proposed_verdict(self, clip_id: str) -> str | None:
        """Return "keep" or "reject" if the model proposes that verdict for the clip, or else None."""
        return next((verdict for verdict, ids in self.proposed_ids.items() if clip_id in ids), None)


class PredictionUpdater:
    """Fits again whenever the decisions or the catalog have changed. It is thread-safe."""

    def __init__(self, dataset: DatasetDirectory, catalog_updater: CatalogUpdater) -> None:
        self.predictions = Predictions()
        self.error: str | None = None
        """Why the last fit failed, if it did."""
        self._dataset, self._catalog_updater = dataset, catalog_updater
        self._decisions: dict[str, ReviewDecision] = {}
        self._fitted_version: str | None = None
        self._model: PreferenceModel | None = None
        self._lock, self._stop_event = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run_fit_loop, daemon=True)

    def start_thread(self) -> None:
        """Fit to the stored decisions, then start the background thread."""
        self.update_predictions()
        self._thread.start()

    def stop_thread(self) -> None:
        """Stop the background thread."""
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join()

    def update_predictions(self) -> Predictions:
        """Return predictions that reflect every stored decision. After a failure, they are empty."""
        with self._lock:
            try:
                view = self._catalog_updater.read_state().view
                names = list_file_names(self._dataset.decisions_directory)
                if view.version != self._fitted_version:
                    self._model = None
                if self.error or view.version != self._fitted_version or names != self._decisions.keys():
                    self._read_new_decisions(names)
                    self.predictions = self._compute_predictions(view)
                    self._fitted_version, self.error = view.version, None
            except (Tiktok3kError, OSError) as error:
                if not self.error:
                    self.predictions = Predictions(self.predictions.version + 1)
                self.error = str(error)
            return self.predictions

    def _run_fit_loop(self) -> None:
        while not self._stop_event.wait(_POLL_INTERVAL_S):
            self.update_predictions()

    def _read_new_decisions(self, names: set[str]) -> None:
        """A decision file never changes, so only those of the videos with a new file are read."""
        source_ids = {name.partition(".")[0] for name in names - self._decisions.keys()}
        decisions = self._decisions | read_decisions(self._dataset, source_ids)
        self._decisions = {name: decisions[name] for name in names & decisions.keys()}

    def _compute_predictions(self, view: CatalogView) -> Predictions:
        clip_ids, rule_verdicts = view.columns["clip_id"], view.passes_learnable_rules
        # A video that was removed, lacks consent or shows a minor is not allowed.
        labels, is_allowed = compute_labels(view, self._decisions), ~read_exclusion_mask(self._dataset, view)
        indices = np.flatnonzero(
            labels.is_training_label
            & is_allowed
            & view.has_scores
            & ~view.build_other_reason_mask(_TRAINING_REASONS)
        )
        if len(indices):
            self._model = self._model or PreferenceModel.from_view(view)
            keep_logits = self._model.predict_logits(indices, labels.is_kept[indices])
        else:  # the page opens without reading the embeddings
            keep_logits = compute_verdict_logits(view)
        probabilities = compute_error_probabilities(keep_logits, rule_verdicts)
        # A verdict is reversible if it depends only on the learnable rules.
        is_reversible = build_reversible_mask(view) & is_allowed & ~labels.is_decided
        is_proposed = is_reversible & build_proposal_mask(
            probabilities, rule_verdicts, indices, labels.is_kept[indices]
        )
        return Predictions(
            version=self.predictions.version + 1,
            training_count=len(indices),
            error_probabilities=dict(
                zip(clip_ids[is_reversible], probabilities[is_reversible].tolist(), strict=True)
            ),
            proposed_ids={
                "keep": drop_duplicated_clips(
                    self._dataset, view, set(clip_ids[is_proposed & ~rule_verdicts])
                ),
                "reject": set(clip_ids[is_proposed & rule_verdicts]),
            },
            accepted_ids=frozenset(clip_ids[labels.is_proposal]),
        )
