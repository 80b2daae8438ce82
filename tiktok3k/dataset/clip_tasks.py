"""Pairs rows of a dataset's clips table with their source videos, for workers that read a clip's frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory, is_unfiltered
from tiktok3k.dataset.records import ClipRow, SourceRow
from tiktok3k.errors import require
from tiktok3k.video.formats import compute_content_sha256

_FILE_COLUMNS = ("source_id", "file", "file_from_dataset", "file_bytes", "file_sha256")
_MAX_HASHED_BYTES = 500 * 10**6
"""Larger sources are checked by their size alone."""
_ROW_BATCH_SIZE = 256
"""Converting rows from Arrow one at a time is several times slower, and all at once takes much memory."""


@dataclass(frozen=True)
class ClipTask:
    """One clip to process."""

    key: str
    """The id under which the worker stores its result."""
    clip: ClipRow
    source: SourceRow
    """Only the columns that locate and identify the file."""
    is_unfiltered: bool = False
    """Whether the clip is a whole source from `ingest --no-filter`, to which no quality threshold applies."""

    def resolve_verified_path(self, dataset: DatasetDirectory) -> Path:
        """Return the path of the source, after checking that it is the file that was added to the dataset."""
        path = catalog.resolve_source_path(dataset, self.source)
        require(
            self.source["file_bytes"] > _MAX_HASHED_BYTES
            or compute_content_sha256(path) == self.source["file_sha256"],
            f"{path} has changed since it was measured; ingest it again",
        )
        return path


def iter_clip_tasks(
    dataset: DatasetDirectory, keys_and_clip_ids: Iterable[tuple[str, str]]
) -> Iterator[ClipTask]:
    """Yield a task for each clip that the clips table still has, in the given order."""
    clips = catalog.read_clips(dataset)
    # `is_unfiltered` reads the column `released_crop`, a fixed crop that the input specifies.
    source_rows = catalog.read_sources(dataset, [*_FILE_COLUMNS, "released_crop"]).to_pylist()
    sources = {row["source_id"]: row for row in source_rows if row["file_bytes"]}
    unfiltered_ids = {row["source_id"] for row in source_rows if is_unfiltered(row)}
    indices = {clip_id: index for index, clip_id in enumerate(clips["clip_id"].to_pylist())}
    pairs = ((key, indices[clip_id]) for key, clip_id in keys_and_clip_ids if clip_id in indices)
    for batch in batched(pairs, _ROW_BATCH_SIZE):
        keys, row_indices = zip(*batch, strict=True)
        for key, clip in zip(keys, clips.take(list(row_indices)).to_pylist(), strict=True):
            yield ClipTask(key, clip, sources[clip["source_id"]], clip["source_id"] in unfiltered_ids)
