"""Filters, searches and sorts the clips of an in-memory catalog, for the review page.

The catalog is the dataset's table of segments: time ranges of its input videos (sources). A source is
withdrawn or excluded if it was removed, lacks consent or shows a minor. A tag is a categorical label, such as
the genre. A clip's `uncertainty` is how close its scores are to the thresholds that keep or reject it.
"""

from collections.abc import Collection, Mapping
from typing import TypedDict

import numpy as np

from curation.identity import normalize_creator
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow
from tiktok3k.errors import require
from tiktok3k.search import embed_query, format_missing_embeddings_hint
from tiktok3k_app.review.catalog_view import CatalogView
from tiktok3k_app.review.proposals import read_exclusion_mask

_DESCENDING_SORT_KEYS = ("error_probability", "uncertainty")
SORT_KEYS = (*_DESCENDING_SORT_KEYS, "duration", *catalog.SCORE_COLUMNS, "creator", "source")


class CreatorSummary(TypedDict):
    """A creator's sources that are not withdrawn, and the kept clips of those."""

    name: str | None
    source_count: int
    kept_count: int


def query_clip_ids(
    dataset: DatasetDirectory,
    view: CatalogView,
    query: Mapping[str, str],
    error_probabilities: Mapping[str, float],
    allowed_ids: Collection[str] | None = None,
) -> list[str]:
    """Return the sorted ids of the clips that match `query`.

    Args:
        dataset: The dataset, whose excluded sources a search omits.
        view: Its catalog.
        query: The page's filters: `show`, `reason`, `split`, `creator`, `tag.NAME`, `sort` and `reverse`.
            `creator` matches a substring, or the whole name if it is in double quotes. A `search` text,
            or else the clip id `like`, replaces `sort` with the similarity.
        error_probabilities: The predicted probability that a clip is wrongly kept or rejected, by clip id.
        allowed_ids: If given, replaces the `show` filter.
    """
    mask = _build_filter_mask(view, query, allowed_ids)
    if query.get("search", "").strip() or query.get("like", "").strip():
        values = -_compute_similarities(dataset, view, query)
        mask &= np.isfinite(values)
    else:
        sort_key = query["sort"] if query.get("sort") in SORT_KEYS else SORT_KEYS[0]
        values = _get_sort_values(view, sort_key, error_probabilities)
        values = -values if sort_key in _DESCENDING_SORT_KEYS else values
    indices = np.flatnonzero(mask)
    order = np.argsort(values[indices] * (-1 if query.get("reverse") else 1), kind="stable")  # NaN is last
    return view.columns["clip_id"][indices[order]].tolist()


def summarize_creator(view: CatalogView, clip: ClipRow, withdrawn_ids: Collection[str]) -> CreatorSummary:
    """Count the sources of `clip`'s creator that are not in `withdrawn_ids`, and their kept clips."""
    creator = view.get_source(clip)["creator"]
    key = normalize_creator(creator)
    source_ids, is_kept = view.columns["source_id"], view.columns["kept"]
    indices = [
        index for index in np.flatnonzero(view.creator_keys == key) if source_ids[index] not in withdrawn_ids
    ]
    return {
        "name": creator if key else None,
        "source_count": len(set(source_ids[indices])),
        "kept_count": int(is_kept[indices].sum()),
    }


def _build_filter_mask(
    view: CatalogView, query: Mapping[str, str], allowed_ids: Collection[str] | None
) -> np.ndarray:
    columns, show = view.columns, query.get("show")
    if allowed_ids is not None:
        mask = np.array([clip_id in allowed_ids for clip_id in columns["clip_id"]], bool)
    elif show in ("kept", "rejected"):
        mask = columns["kept"] == (show == "kept")
    elif show == "all" or query.get("reason"):
        mask = np.ones(len(columns["kept"]), bool)
    else:
        mask = view.has_scores.copy()
    if reason := query.get("reason"):
        mask &= view.build_reason_mask(reason)
    if split := query.get("split"):
        mask &= columns["split"] == split
    if creator := query.get("creator", "").strip():
        mask &= _build_creator_mask(view, creator)
    for name in view.tag_names:
        if value := query.get(f"tag.{name}"):
            mask &= columns[name] == value
    return mask


def _compute_similarities(
    dataset: DatasetDirectory, view: CatalogView, query: Mapping[str, str]
) -> np.ndarray:
    """Return [clip_count] cosine similarities; NaN for an excluded source or without an embedding."""
    has_embedding = view.embeddings.any(1)
    require(has_embedding.any(), f"No clip has an embedding; {format_missing_embeddings_hint(dataset)}")
    is_searchable = has_embedding & ~read_exclusion_mask(dataset, view)
    if text := query.get("search", "").strip():
        query_embedding = embed_query(text)
    else:
        index = view.get_row_index(clip_id := query["like"].strip())
        require(index is not None, f"Clip {clip_id} is not in the catalog.")
        require(is_searchable[index], f"Clip {clip_id} has no embedding, or its video is excluded.")
        query_embedding = view.embeddings[index]
    return np.where(is_searchable, view.embeddings @ query_embedding, np.nan)


def _build_creator_mask(view: CatalogView, text: str) -> np.ndarray:
    if len(text) > 2 and text[0] == text[-1] == '"':
        return view.creator_keys == normalize_creator(text[1:-1])
    substring = (normalize_creator(text) or text.casefold()).removeprefix("@")
    return np.array([substring in key for key in view.creator_keys], bool)


def _get_sort_values(
    view: CatalogView, sort_key: str, error_probabilities: Mapping[str, float]
) -> np.ndarray:
    if sort_key == "error_probability":
        return np.array(
            [error_probabilities.get(clip_id, np.nan) for clip_id in view.columns["clip_id"].tolist()]
        )
    if sort_key == "creator":
        return np.unique(view.creator_keys, return_inverse=True)[1]
    return view.columns["source_row" if sort_key == "source" else sort_key]
