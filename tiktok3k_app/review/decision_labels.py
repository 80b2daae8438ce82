"""Converts the reviewer's stored decisions to per-clip training labels for `PreferenceModel`.

That model predicts which clips the reviewer keeps, and a proposal is its suggestion to reverse a keep or a
rejection. A decision keeps, rejects or trims a time range of a source (an input video), and is stored as
`SOURCE_ID.TIMESTAMP.SUFFIX.json`. A `CatalogView` is the dataset's table of clips, in memory.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from curation.select.decisions import ReviewDecision
from tiktok3k.dataset.records import ClipRow
from tiktok3k.video.timing import EPSILON_S
from tiktok3k_app.review.catalog_view import CatalogView

PROPOSAL_REASON = "proposed"
"""The `reason` of the decision that an accepted proposal stores, for a keep too."""
_AUTOMATIC_TIMESTAMP = "0" * 20
"""In the name of a decision of `tiktok3k merge` or of a proposal. As the oldest, it overrides no other."""


class DecisionLabels(NamedTuple):
    """Each field is bool [clip_count]."""

    is_decided: np.ndarray
    """A keep or a rejection of any origin overlaps the clip."""
    is_proposal: np.ndarray
    """The latest of those is an accepted proposal."""
    is_training_label: np.ndarray
    """The latest is the reviewer's own, and is no withdrawal: a rejection for age or consent."""
    is_kept: np.ndarray
    """The latest is a keep."""


def compute_labels(view: CatalogView, decisions: Mapping[str, ReviewDecision]) -> DecisionLabels:
    """Return the labels that `decisions`, by file name, give to the rows of `view`."""
    columns = view.columns
    labels = DecisionLabels(*np.zeros((len(DecisionLabels._fields), len(columns["clip_id"])), bool))
    names_by_source = defaultdict(list)
    for name in sorted(decisions):  # each source's oldest first
        if decisions[name].verdict != "trim":
            names_by_source[decisions[name].source_id].append(name)
    for index, source_id in enumerate(columns["source_id"].tolist()):
        for name in names_by_source.get(source_id, ()):
            decision = decisions[name]
            start_s = max(decision.start_s, columns["start_s"][index])
            if min(decision.end_s, columns["end_s"][index]) - start_s > EPSILON_S:
                is_automatic = name.split(".")[1] == _AUTOMATIC_TIMESTAMP
                labels.is_decided[index] = True
                labels.is_proposal[index] = decision.reason == PROPOSAL_REASON
                labels.is_training_label[index] = not (is_automatic or decision.is_withdrawal)
                labels.is_kept[index] = decision.verdict == "keep"
    return labels


def build_proposal_decision(clip: ClipRow, is_keep: bool) -> tuple[str, ReviewDecision]:
    """Return the file name and the decision of an accepted proposal to keep or reject `clip`."""
    decision = ReviewDecision(
        source_id=clip["source_id"],
        start_s=clip["start_s"],
        end_s=clip["end_s"],
        verdict="keep" if is_keep else "reject",
        reason=PROPOSAL_REASON,
    )
    suffix = f"{PROPOSAL_REASON}-{decision.verdict}-{clip['clip_id']}"
    return f"{decision.source_id}.{_AUTOMATIC_TIMESTAMP}.{suffix}.json", decision
