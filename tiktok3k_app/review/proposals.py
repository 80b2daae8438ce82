"""Chooses the verdicts that `PreferenceModel` may reverse, and those that it proposes to reverse.

A verdict is the filter rules' keep or reject, and the model predicts whether the reviewer disagrees with it.
The learnable rules threshold an estimated score, such as sharpness. An approved clip is one that the reviewer
kept. A source is an input video, and a `CatalogView` is the dataset's table of clips, in memory.
"""

import numpy as np

from curation.catalog_builder import list_blocked_sources
from curation.select.cache import read_duplicate_matches
from curation.select.ranking import DuplicateIndex
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k_app.review.catalog_view import CatalogView
from tiktok3k_app.review.thresholds import LEARNABLE_REASONS

PROPOSAL_THRESHOLD = 0.8
"""The error probability from which a verdict is proposed to be reversed."""
MIN_EXAMPLE_COUNT = 3
"""Before it proposes to reverse keeps, the model needs this many confirmed keeps and this many reversed
ones, and likewise for rejections. From corrections alone, it would learn that the rules are always wrong."""


def build_reversible_mask(view: CatalogView) -> np.ndarray:
    """Return bool [clip_count]: whether only the learnable rules keep or reject the clip."""
    return view.has_scores & ~view.columns["approved"] & ~view.build_other_reason_mask(LEARNABLE_REASONS)


def build_proposal_mask(
    error_probabilities: np.ndarray, rule_verdicts: np.ndarray, indices: np.ndarray, is_kept: np.ndarray
) -> np.ndarray:
    """Return bool [clip_count]: whether the model has enough evidence to reverse each verdict.

    Args:
        error_probabilities: [clip_count].
        rule_verdicts: bool [clip_count]: whether the learnable rules keep each clip.
        indices: The rows on which the model was trained.
        is_kept: The reviewer's decision on each of those rows.
    """
    mask = error_probabilities >= PROPOSAL_THRESHOLD
    for verdict in (False, True):
        decision_counts = np.bincount(is_kept[rule_verdicts[indices] == verdict], minlength=2)
        if decision_counts.min() < MIN_EXAMPLE_COUNT:
            mask &= rule_verdicts != verdict
    return mask


def read_exclusion_mask(dataset: DatasetDirectory, view: CatalogView) -> np.ndarray:
    """Return bool [clip_count]: whether the source was removed, lacks clear consent or shows a minor.

    It reads the stored ids of those, which may be newer than `view`.
    """
    exclusions = Exclusions.from_dataset(dataset)
    source_ids = {*exclusions.withdrawn_sources, *exclusions.withheld_sources, *list_blocked_sources(dataset)}
    return np.array([source_id in source_ids for source_id in view.columns["source_id"].tolist()], bool)


def drop_duplicated_clips(dataset: DatasetDirectory, view: CatalogView, clip_ids: set[str]) -> set[str]:
    """Return those of `clip_ids` that have no duplicate. A kept one would skip deduplication."""
    duplicates = DuplicateIndex(read_duplicate_matches(dataset) if clip_ids else ())
    return {clip["clip_id"] for clip in view.get_clips(clip_ids) if not duplicates.find_matches(clip)}
