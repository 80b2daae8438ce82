"""Keeps the catalog up to date with the reviewer's decisions, and tracks those that it lacks so far.

The catalog is the dataset's table of clips, each with a verdict: kept or rejected. A selection recomputes
those verdicts from the filter thresholds and the reviewer's decisions, which are stored as files.
"""

import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k.search import read_catalog_version
from tiktok3k_app.review.catalog_view import CatalogView, SourceSpan
from tiktok3k_app.review.selection_worker import SelectionWorker

_REFRESH_INTERVAL_S = 3.0
"""Between checks for the decisions of other processes, and between retries of a failed selection."""


class PendingChange(NamedTuple):
    """A decision or an undo that is on disk, but may be missing from the catalog."""

    span: SourceSpan
    """The affected time range of an input video."""
    is_trim: bool
    """Whether the decision changes the start or end of a clip."""


class CatalogState(NamedTuple):
    """A consistent pair of an in-memory catalog and the changes that it may lack."""

    view: CatalogView
    """Includes every change that is not in `pending_changes`."""
    pending_changes: list[PendingChange]
    revision: str
    """Differs between two states whenever the other fields do."""


class ThresholdEffect(NamedTuple):
    """The clips whose verdict a change of thresholds would reverse."""

    newly_kept_ids: frozenset[str]
    newly_rejected_ids: frozenset[str]


class CatalogUpdater:
    """Reruns the selection on a background thread after each decision. It is thread-safe."""

    def __init__(self, dataset: DatasetDirectory) -> None:
        self.error: str | None = None
        """Why the last background selection failed, if it did."""
        self._dataset, self._worker = dataset, SelectionWorker(dataset)
        self._view = CatalogView(dataset)
        self._pending_changes: list[PendingChange] = []
        self._change_count = 0
        self._effect_cache: dict[object, ThresholdEffect] = {}
        self._state_lock, self._worker_lock = threading.Lock(), threading.Lock()
        self._wakeup, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run_refresh_loop, daemon=True)

    def start_thread(self) -> None:
        """Apply the decisions that a killed server left, then start the background thread."""
        self.update_catalog()
        self._thread.start()

    def stop_thread(self) -> None:
        """Stop the background thread, and apply the remaining decisions."""
        self._is_closed = True
        self._wakeup.set()
        if self._thread.is_alive():
            self._thread.join()
        try:
            self.update_catalog()
        finally:
            with self._worker_lock:
                self._worker.close()

    def read_state(self) -> CatalogState:
        """Return the current state, reading the catalog again only if it was rewritten."""
        with self._state_lock:
            if read_catalog_version(self._dataset) != self._view.version:
                self._view = CatalogView(self._dataset, self._view)
            revision = f"{self._view.version}-{self._change_count}-{len(self._pending_changes)}"
            return CatalogState(self._view, self._pending_changes.copy(), revision)

    def schedule_update(self, changes: Iterable[PendingChange]) -> None:
        """Call this after the decision files of `changes` were written or deleted."""
        with self._state_lock:
            self._pending_changes += changes
            self._change_count += 1
        self._wakeup.set()

    def update_catalog(self, thresholds: Mapping[str, float] = {}) -> None:
        """Select again if `thresholds` is not empty, or if the decisions have changed."""
        with self._worker_lock:
            # The catalog's hash of the decisions is not sufficient: it misses one that was written and
            # undone while a selection read it.
            pending_count = len(self._pending_changes)
            if thresholds or pending_count or catalog.is_catalog_stale(self._dataset):
                self._worker.reselect_clips(thresholds)
            with self._state_lock:
                del self._pending_changes[:pending_count]

    def compute_threshold_effect(self, thresholds: Mapping[str, float]) -> ThresholdEffect:
        """Return what `update_catalog(thresholds)` would change, by a dry run of the same selection."""
        if not thresholds:
            return ThresholdEffect(frozenset(), frozenset())
        self.update_catalog()
        with self._worker_lock:
            state = self.read_state()
            key = (state.revision, *thresholds.items())
            if key not in self._effect_cache:
                old_ids, new_ids = state.view.kept_ids, self._worker.compute_kept_ids(thresholds)
                self._effect_cache = {key: ThresholdEffect(new_ids - old_ids, old_ids - new_ids)}
            return self._effect_cache[key]

    def _run_refresh_loop(self) -> None:
        while not self._is_closed:
            self._wakeup.wait(_REFRESH_INTERVAL_S)
            self._wakeup.clear()
            try:
                self.update_catalog()
                self.error = None
            except (Tiktok3kError, OSError) as error:
                self.error = str(error)
