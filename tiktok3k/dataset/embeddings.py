"""Stores an embedding of each segment, from the image-text model SigLIP, as int8 in `SEGMENT_CACHE_FILE`.

A segment is a time span of an input video, which is either kept as a clip or rejected.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tables import read_table
from tiktok3k.errors import wrap_parse_errors

SEGMENT_CACHE_FILE = "cache.parquet"
EMBEDDING_SIZE = 768
EMBEDDING_TYPE = pa.binary()
"""The Arrow type of the `embedding` column: `EMBEDDING_SIZE` int8 values, or null."""

_INT8_MAX = 127


def encode_embedding(embedding: np.ndarray) -> bytes:
    """Quantize the direction of `embedding` [EMBEDDING_SIZE] to int8."""
    return np.round(embedding * (_INT8_MAX / np.abs(embedding).max())).astype(np.int8).tobytes()


def decode_embeddings(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return float32 [row_count, EMBEDDING_SIZE]: a unit vector for each row, and zeros for a null."""
    data = b"".join(value or bytes(EMBEDDING_SIZE) for value in column.to_pylist())
    embeddings = np.frombuffer(data, np.int8).reshape(-1, EMBEDDING_SIZE).astype(np.float32)
    embeddings /= np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings)).clip(min=1)[:, None]
    return embeddings


def read_clip_embeddings(dataset: DatasetDirectory, clip_ids: Sequence[str]) -> np.ndarray:
    """Read the embeddings of `clip_ids`, as `decode_embeddings` returns them.

    A segment has none if it shows no person, or if its video was last ingested by release 0.1.0.
    """
    # Only the current table of clips has this file, and its saved copies (snapshots) do not.
    path = dataset.select_snapshot(None).catalog_directory / SEGMENT_CACHE_FILE
    with wrap_parse_errors(path, f"rebuild it with: tiktok3k select {dataset}"):
        table = read_table(path, ["clip_id", "embedding"])[0]
    if "embedding" not in table.column_names:
        return np.zeros((len(clip_ids), EMBEDDING_SIZE), np.float32)
    indices = {clip_id: index for index, clip_id in enumerate(table["clip_id"].to_pylist())}
    return decode_embeddings(table["embedding"].take(pa.array(map(indices.get, clip_ids), pa.int64())))
