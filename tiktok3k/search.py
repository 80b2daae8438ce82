"""Finds clips by a text or by an example clip, from their stored embeddings of the image-text model SigLIP.

The catalog is the dataset's table of clips. A kept clip is one that passed the dataset's filter rules and
review. Exclusions list the clips that were removed, rejected or refused consent since then.
"""

import os
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiktok3k.dataset import catalog
from tiktok3k.dataset.embeddings import read_clip_embeddings
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.where import compute_where_mask
from tiktok3k.errors import require
from tiktok3k.options import require_positive
from tiktok3k.shards.exclusions import Exclusions, read_kept_clips
from tiktok3k.vision.siglip import TextEncoder

DEFAULT_LIMIT = 20


class _SearchIndex(NamedTuple):
    """The kept clips of one version of the catalog and of the exclusions."""

    catalog_version: str
    exclusions: Exclusions
    clips: pa.Table
    embeddings: np.ndarray
    """float32 [clip_count, 768]: unit vectors, or zeros for a clip without an embedding."""
    has_embedding: np.ndarray
    """bool [clip_count]."""


class ClipSearch:
    """Searches the kept clips of a dataset. Each call sees its current state, and obeys its exclusions.

    A result is a table of catalog rows, best first. Its `similarity` column is the cosine similarity to the
    query. Embeddings stay in memory between calls, and the first text query loads the text encoder.

    Args:
        path: The dataset directory.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._dataset = DatasetDirectory.from_path(Path(path))
        self._index: _SearchIndex | None = None

    def search_text(self, text: str, *, limit: int = DEFAULT_LIMIT, where: str | None = None) -> pa.Table:
        """Return the `limit` clips that `text` describes best, of those that satisfy the SQL `where`."""
        index, mask = self._select_clips(limit, where)
        return _rank_clips(index, mask, embed_query(text), limit)

    def search_similar(
        self, clip_id: str, *, limit: int = DEFAULT_LIMIT, where: str | None = None
    ) -> pa.Table:
        """Like `search_text`, for the other clips that look most like the kept clip `clip_id`."""
        index, mask = self._select_clips(limit, where)
        row_index = pc.index(index.clips["clip_id"], clip_id).as_py()
        require(row_index >= 0, f"{self._dataset} has no kept clip with clip_id {clip_id!r}")
        require(
            index.has_embedding[row_index],
            f"clip {clip_id} has no embedding; {format_missing_embeddings_hint(self._dataset)}",
        )
        mask[row_index] = False
        return _rank_clips(index, mask, index.embeddings[row_index], limit)

    def count_unsearchable_clips(self) -> int:
        """Count the kept clips that no search returns, because they have no embedding."""
        return int((~self._read_index().has_embedding).sum())

    def _select_clips(self, limit: int, where: str | None) -> tuple[_SearchIndex, np.ndarray]:
        """Return the index, and bool [clip_count]: whether each of its clips may be a result."""
        require_positive(limit=limit)
        index = self._read_index()
        require(len(index.clips), f"{self._dataset} has no kept clips to search")
        require(
            index.has_embedding.any(),
            f"no kept clip has an embedding; {format_missing_embeddings_hint(self._dataset)}",
        )
        return index, index.has_embedding & (where is None or compute_where_mask(index.clips, where))

    def _read_index(self) -> _SearchIndex:
        state = read_catalog_version(self._dataset), Exclusions.from_dataset(self._dataset)
        if self._index is None or (self._index.catalog_version, self._index.exclusions) != state:
            clips = read_kept_clips(self._dataset)
            embeddings = read_clip_embeddings(self._dataset, clips["clip_id"].to_pylist())
            self._index = _SearchIndex(*state, clips, embeddings, embeddings.any(1))
        return self._index


def read_catalog_version(dataset: DatasetDirectory) -> str:
    """Return a string that changes whenever the catalog is written."""
    try:
        file_stat = (dataset.catalog_directory / catalog.CLIPS_FILE).stat()
    except FileNotFoundError:
        return ""
    return f"{file_stat.st_mtime_ns}-{file_stat.st_ino}"


@lru_cache
def embed_query(text: str) -> np.ndarray:
    """Return the float32 [768] unit vector of `text`. Callers share it, and must not modify it."""
    require(text.strip(), "the search text is empty; expected a description such as 'outdoor ballet'")
    return _load_text_encoder().embed_texts([text.strip()])[0]


def format_missing_embeddings_hint(dataset: DatasetDirectory) -> str:
    """Return how to get the embeddings that a dataset of release 0.1.0 lacks."""
    return f"compute the embeddings with: tiktok3k ingest INPUT --dataset {dataset}"


@cache
def _load_text_encoder() -> TextEncoder:
    return TextEncoder()


def _rank_clips(index: _SearchIndex, mask: np.ndarray, query_embedding: np.ndarray, limit: int) -> pa.Table:
    similarities = index.embeddings @ query_embedding
    indices = np.flatnonzero(mask)
    indices = indices[np.argsort(-similarities[indices], kind="stable")[:limit]]
    return index.clips.take(indices).append_column("similarity", pa.array(similarities[indices]))
