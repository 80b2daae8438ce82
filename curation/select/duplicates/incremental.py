"""The duplicate search of a dataset. It reuses the previous search, and finds the matches of a full one.

A fingerprint is a video reduced to 8x8 grayscale frames at 12 per second. A candidate is a pair of videos
whose fingerprints are similar enough for a full comparison. There are two cache files, and either can be
deleted. The index file holds the features of every fingerprint, so only those of new videos are computed.
The search file holds the candidates and the result of each comparison. A window is a few seconds of a
fingerprint. A video's measurements file stores its fingerprint and the rest of its per-frame analysis.

A removed video keeps its fingerprint, under its id with `EXCLUDED_VIDEO_ID_PREFIX`. Videos are ordered and
identified without that prefix, so a removal changes neither the index nor the candidates. It repeats only the
comparisons of that video, which now lack the dancer's poses and colors.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import batched, groupby
from pathlib import Path

import numpy as np

from curation.measure.measurements import EXCLUDED_VIDEO_ID_PREFIX, read_arrays, read_dancer_track
from curation.select.duplicates.candidates import Candidates, find_candidates
from curation.select.duplicates.index import FingerprintIndex
from curation.select.duplicates.match import MATCHER_VERSION, DuplicateMatch
from curation.select.duplicates.neighbors import PreviousSearch
from curation.select.duplicates.search import ComparisonCache, VideoSet, verify_candidates
from curation.select.parallel import BATCH_SIZE, map_batches
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.storage.atomic import write_atomically

INDEX_FILE, SEARCH_FILE = "duplicate_index.npz", "duplicate_search.npz"

_NOT_INDEXED = -1
_DIGEST_LENGTH = 16


def update_duplicate_matches(
    dataset: DatasetDirectory, versions: Mapping[str, int | None]
) -> list[DuplicateMatch]:
    """Return the sorted matches among videos, and update the cache files. The caller locks the dataset.

    Args:
        dataset: The dataset.
        versions: The version of each video's measurements file, or None if it is never replaced, by id.
    """
    search_path = dataset.catalog_directory / SEARCH_FILE
    if not versions:
        search_path.unlink(missing_ok=True)
        (dataset.catalog_directory / INDEX_FILE).unlink(missing_ok=True)
        return []
    names = sorted(versions, key=lambda name: (name.removeprefix(EXCLUDED_VIDEO_ID_PREFIX), name))
    file_keys = [f"{name}:{versions[name]}" for name in names]
    arrays, metadata = _read_cache_file(search_path)
    stored_digests = metadata.get("digests", {})
    digests = [
        stored_digests.get(key) or _compute_digest(dataset, name)
        for key, name in zip(file_keys, names, strict=True)
    ]
    if digests == list(stored_digests.values()):
        candidates = Candidates(**arrays)
    else:
        candidates = _update_index(dataset, names, digests)
    videos = VideoSet(
        names,
        lambda index: _read_fingerprint(dataset, names[index]),
        lambda index: read_dancer_track(dataset, names[index]),
    )
    comparisons = ComparisonCache(file_keys, metadata.get("comparisons", {}))
    matches = verify_candidates(candidates, videos, comparisons)
    metadata = {"digests": dict(zip(file_keys, digests, strict=True)), "comparisons": comparisons.results}
    _write_cache_file(search_path, candidates._asdict(), metadata)
    return matches


def _update_index(dataset: DatasetDirectory, names: Sequence[str], digests: list[str]) -> Candidates:
    """Make the index file hold exactly the videos `names`, and return their candidates."""
    path = dataset.catalog_directory / INDEX_FILE
    arrays, metadata = _read_cache_file(path)
    stored_pairs = arrays.pop("window_pairs", None)
    stored_digests = metadata.get("digests", [])
    rows_by_digest = {digest: row for row, digest in enumerate(stored_digests)}
    stored_rows = [rows_by_digest.pop(digest, _NOT_INDEXED) for digest in digests]
    new_names = [name for name, row in zip(names, stored_rows, strict=True) if row == _NOT_INDEXED]
    indexes = map_batches(partial(_index_videos, dataset), list(batched(new_names, BATCH_SIZE, strict=False)))
    # The rows of the new videos follow those of the stored ones.
    new_rows = iter(range(len(stored_digests), len(stored_digests) + len(new_names)))
    rows = [next(new_rows) if row == _NOT_INDEXED else row for row in stored_rows]
    index = _gather_videos([FingerprintIndex(**arrays), *indexes] if arrays else indexes, rows)
    del arrays, indexes

    previous = None
    # Deleting a video makes new neighbors of others, so the stored pairs suffice only after insertions.
    if stored_digests and [x for x in stored_rows if x != _NOT_INDEXED] == list(range(len(stored_digests))):
        is_new = np.repeat(np.equal(stored_rows, _NOT_INDEXED), index.window_counts)
        previous = PreviousSearch(is_new, np.flatnonzero(~is_new)[stored_pairs])
    candidates, window_pairs = find_candidates(index, previous)
    _write_cache_file(path, index.get_arrays() | {"window_pairs": window_pairs}, {"digests": digests})
    return candidates


def _gather_videos(indexes: Sequence[FingerprintIndex], rows: Sequence[int]) -> FingerprintIndex:
    """Return the videos at `rows` of the concatenation of `indexes`, copying each array only once."""
    offsets = np.cumsum([0, *(len(index.window_counts) for index in indexes)])
    index_numbers = np.searchsorted(offsets, rows, "right") - 1
    local_rows = rows - offsets[index_numbers]
    # Consecutive rows of one index have the same key, and form one slice.
    keys = zip(index_numbers.tolist(), (local_rows - np.arange(len(rows))).tolist(), strict=True)
    slices, position = [], 0
    for (index_number, shift), run in groupby(keys):
        start, position = position, position + len(list(run))
        slices.append(indexes[index_number].slice_videos(start + shift, position + shift))
    return FingerprintIndex.from_indexes(slices)


def _index_videos(dataset: DatasetDirectory, names: Sequence[str]) -> FingerprintIndex:
    return FingerprintIndex.from_fingerprints([_read_fingerprint(dataset, name) for name in names])


def _read_fingerprint(dataset: DatasetDirectory, name: str) -> np.ndarray:
    return read_arrays(dataset, name, ["fingerprint"])["fingerprint"]


def _compute_digest(dataset: DatasetDirectory, name: str) -> str:
    """Return a hash of a video's id and fingerprint, which is the same before and after its removal."""
    content = (
        name.removeprefix(EXCLUDED_VIDEO_ID_PREFIX).encode() + _read_fingerprint(dataset, name).tobytes()
    )
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _read_cache_file(path: Path) -> tuple[dict[str, np.ndarray], dict]:
    """Return the arrays and the metadata. Both are empty if the file is missing, corrupt or outdated."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:  # it verifies checksums
            metadata = json.loads(archive["metadata"].tobytes())
            if metadata["matcher_version"] == MATCHER_VERSION:
                return {name: archive[name] for name in metadata["array_names"]}, metadata
    except Exception:  # zipfile and NumPy raise many types for corrupt bytes
        pass
    return {}, {}


def _write_cache_file(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict) -> None:
    text = json.dumps(metadata | {"matcher_version": MATCHER_VERSION, "array_names": list(arrays)})
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, metadata=np.frombuffer(text.encode(), np.uint8), **arrays)
