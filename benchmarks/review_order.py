"""How early the review queue lists the wrong verdicts, with a reviewer simulated from a label table.

A verdict is the filter rules' decision to keep or reject a clip. The review page lists clips in a queue,
which a model that is fitted to the reviewer's decisions sorts by error probability. A proposal is its
suggestion to reverse a verdict.
"""

import csv
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.common import report_metric
from tiktok3k.cli import run_command
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow
from tiktok3k.errors import require
from tiktok3k_app.review.catalog_view import CatalogView
from tiktok3k_app.review.preference_model import PreferenceModel, compute_error_probabilities
from tiktok3k_app.review.proposals import build_proposal_mask, build_reversible_mask

_QUEUE_FRACTION = 0.3
_TARGET_RECALL = 0.9
_MIN_DANCE_FRACTION = 0.5
_PREFERENCES: dict[str, tuple[str, Callable[[str], bool]]] = {
    "the labelled verdicts": ("verdict", lambda _: True),
    "outdoor dances only": ("setting", lambda setting: setting == "outdoor"),
    "no outdoor dances": ("setting", lambda setting: setting != "outdoor"),
    "no studio or stage": ("setting", lambda setting: setting not in ("studio", "stage")),
    "no k-pop": ("genre", lambda genre: genre != "k-pop"),
}
"""For each simulated reviewer: a label column, and whether a dance with that label is kept."""
_TARGET_ORDER = "learned, refitted"


def main(
    dataset: Path,
    *label_tables: Path,
    split: str | None = None,
    decision_count: int = 20,
    refit_interval: int = 5,
    seed_count: int = 20,
) -> None:
    """Decide on some random clips, and compare orders of the remaining queue. It writes nothing.

    The queue holds the labelled clips whose verdict the model may reverse. Segments that are too short, or
    have no dancer, are trivial and left out.

    Args:
        dataset: A dataset with embeddings and without review decisions.
        label_tables: CSV files with the columns `file` and `verdict` (keep or reject), and optionally
            `setting`, `genre`, `split` and `dance_intervals_s` (such as `0-4.5 6-12`).
        split: Use only the labels with this value of `split`.
        decision_count: The number of random decisions before the remaining queue is ordered.
        refit_interval: The number of further decisions between two fits of the refitted order.
        seed_count: The number of simulations to average.
    """
    view = CatalogView(DatasetDirectory.from_path(dataset))
    model, labels = PreferenceModel.from_view(view), read_label_tables(label_tables, split)
    clips = view.get_clips(view.columns["clip_id"][build_reversible_mask(view)])
    for name, (column, is_preferred) in _PREFERENCES.items():
        decisions = {}
        for clip in clips:
            label = labels.get(Path(view.get_source(clip)["input"]).name)
            if label and not _is_dance(clip, label):
                decisions[view.get_row_index(clip["clip_id"])] = False
            elif label and label.get(column):
                decisions[view.get_row_index(clip["clip_id"])] = is_preferred(label[column])
        require(len(decisions) > decision_count, f"only {len(decisions)} clips have labels for {name!r}")
        simulation = Simulation(model, view.passes_learnable_rules, decisions)
        print(f"\nReviewer: {name}. {simulation.is_wrong.sum()} wrong verdicts in {len(decisions)} clips")
        simulation.report_metrics(decision_count, refit_interval, seed_count)


def read_label_tables(paths: Sequence[Path], split: str | None = None) -> dict[str, dict[str, str]]:
    """Read the rows whose verdict is keep or reject, by file name."""
    labels = {}
    for path in paths:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                if row["verdict"] in ("keep", "reject") and split in (None, row.get("split")):
                    labels[Path(row["file"]).name] = row
    return labels


def _is_dance(clip: ClipRow, label: dict[str, str]) -> bool:
    if label["verdict"] != "keep" or not label.get("dance_intervals_s"):
        return label["verdict"] == "keep"
    intervals_s = np.array([text.split("-") for text in label["dance_intervals_s"].split()], float)
    dance_s = np.diff(intervals_s.clip(clip["start_s"], clip["end_s"])).sum()
    return dance_s >= _MIN_DANCE_FRACTION * (clip["end_s"] - clip["start_s"])


class Simulation:
    """A reviewer who gives `decisions`, by row index. Every array has one entry for each clip."""

    def __init__(self, model: PreferenceModel, rule_verdicts: np.ndarray, decisions: dict[int, bool]) -> None:
        self._model, self._rule_verdicts, self._indices = model, rule_verdicts, np.array(list(decisions))
        self._is_kept = rule_verdicts.copy()
        self._is_kept[self._indices] = list(decisions.values())
        self.is_wrong = self._is_kept != rule_verdicts

    def report_metrics(self, decision_count: int, refit_interval: int, seed_count: int) -> None:
        """Print the mean recall of each order, and the accuracy of the proposals."""
        results, proposal_counts = defaultdict(list), np.zeros(3, int)
        for seed in range(seed_count):
            decided, queue = np.split(
                np.random.default_rng(seed).permutation(self._indices), [decision_count]
            )
            if not self.is_wrong[queue].any():
                continue
            orders = {
                "random": queue,
                "the rules'": self._sort_queue(queue, decided[:0]),
                "learned, fitted once": self._sort_queue(queue, decided),
                _TARGET_ORDER: self._review_queue(queue, decided, refit_interval),
                "ideal": queue[np.argsort(~self.is_wrong[queue])],
            }
            head_count = int(_QUEUE_FRACTION * len(queue))
            for name, order in orders.items():
                recalls = np.append(0, self.is_wrong[order].cumsum() / self.is_wrong[order].sum())
                results[name].append((recalls[head_count], np.argmax(recalls >= _TARGET_RECALL) / len(queue)))
            head, tail = np.split(orders[_TARGET_ORDER], [head_count])
            proposal_counts += self._count_proposals(tail, np.append(decided, head))
        for name, values in results.items():
            (recall, queue_fraction), deviation = 100 * np.mean(values, 0), 100 * np.std(values, 0)[0]
            report_metric(
                f"  {name} order ({_TARGET_RECALL:.0%} after {queue_fraction:.0f}% of the queue), wrong "
                f"verdicts found in the first {_QUEUE_FRACTION:.0%} (standard deviation {deviation:.0f})",
                round(recall, 1),
                min_value=100 * _TARGET_RECALL if name == _TARGET_ORDER else None,
                unit="%",
            )
        print(
            "  proposals after that, over all seeds: {} made, {} right, {} wrong verdicts".format(
                *proposal_counts
            )
        )

    def _predict_errors(self, decided: np.ndarray) -> np.ndarray:
        logits = self._model.predict_logits(decided, self._is_kept[decided])
        return compute_error_probabilities(logits, self._rule_verdicts)

    def _sort_queue(self, queue: np.ndarray, decided: np.ndarray) -> np.ndarray:
        return queue[np.argsort(-self._predict_errors(decided)[queue], kind="stable")]

    def _review_queue(self, queue: np.ndarray, decided: np.ndarray, refit_interval: int) -> np.ndarray:
        """Return the order in which the reviewer sees `queue`, if the rest is sorted again after each fit."""
        order = queue.copy()
        for start in range(0, len(order), refit_interval):
            order[start:] = self._sort_queue(order[start:], np.append(decided, order[:start]))
        return order

    def _count_proposals(self, queue: np.ndarray, decided: np.ndarray) -> tuple[int, int, int]:
        """Count the proposals in `queue`, the right ones among them, and its wrong verdicts."""
        is_proposed = build_proposal_mask(
            self._predict_errors(decided), self._rule_verdicts, decided, self._is_kept[decided]
        )[queue]
        return is_proposed.sum(), self.is_wrong[queue][is_proposed].sum(), self.is_wrong[queue].sum()


if __name__ == "__main__":
    run_command("python -m benchmarks.review_order", main)
