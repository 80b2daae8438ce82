"""Approximate nearest-neighbor search by locality-sensitive hashing with sorted tables, in O(n log n).

Each bit of a vector's signature tells on which side of a random hyperplane it lies. A table is one sort of
all vectors by some bytes of the signature. Vectors that are close in it are filtered by the Hamming distance
of other bytes, and then compared exactly.

Inserting vectors never brings two others closer in a table. So after an insertion, a search has to compare
only the new vectors, and to check which of the previous pairs are still close.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

TABLE_COUNT = 24
NEIGHBOR_COUNT = 12
"""Each vector is compared with this many successors in each table, however many share its hash."""
MAX_HAMMING_DISTANCE = 35
"""Of 128 bits. It corresponds to a cosine of 0.65, and limits the exact comparisons."""
_HASH_BYTE_COUNT = 24
_KEY_BYTE_COUNT = 4
"""Each table sorts by this many of the hash bytes."""
_FILTER_BYTE_COUNT = 16
_CHUNK_SIZE = 2**13
_INDEX_MASK = np.uint64(2**32 - 1)


class PreviousSearch(NamedTuple):
    """The result of a search before some vectors were inserted among the others."""

    is_new: np.ndarray
    """bool [count]: whether a vector was inserted since."""
    pairs: np.ndarray
    """[pair_count, 2]: the pairs that it found and that are still of interest, by the current indices."""


def compute_lsh_signatures(vectors: np.ndarray) -> np.ndarray:
    """Return uint8 [count, byte_count]: the side of each random hyperplane that each of `vectors` is on."""
    normals, _ = _draw_hash_functions(vectors.shape[1])
    return np.packbits(vectors.astype(np.float32) @ normals > 0, axis=1)


def find_similar_pairs(
    vectors: np.ndarray,
    signatures: np.ndarray,
    groups: np.ndarray,
    min_cosine: float,
    previous: PreviousSearch | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Find pairs of `vectors` [count, size] that are in different `groups` [count], such as video indices.

    With `previous`, two vectors that are not new are a pair only if they are also in `previous.pairs`.

    Returns:
        Sorted, unique [pairs, 2] indices with the lower index first, and their [pairs] cosine similarities.
    """
    hash_bytes = _transpose_in_chunks(signatures[:, _FILTER_BYTE_COUNT:])
    filter_words = np.ascontiguousarray(signatures[:, :_FILTER_BYTE_COUNT]).view(np.uint64)
    unconfirmed_pairs = previous.pairs if previous else np.zeros((0, 2), np.int64)
    candidates = [np.zeros((0, 2), np.int64)]
    for byte_indices in _draw_hash_functions(vectors.shape[1])[1]:
        order = _sort_by_hash([hash_bytes[index] for index in byte_indices])
        if previous is None:
            candidates.append(_search_table(order, filter_words, groups))
            continue
        pairs = _search_table(_select_neighborhoods(order, previous.is_new), filter_words, groups)
        is_close = _are_neighbors(order, unconfirmed_pairs)
        candidates += [pairs[previous.is_new[pairs].any(1)], unconfirmed_pairs[is_close]]
        unconfirmed_pairs = unconfirmed_pairs[~is_close]
    packed_pairs = np.concatenate([pairs @ [2**32, 1] for pairs in candidates])
    pairs = np.column_stack(np.divmod(np.unique_counts(packed_pairs).values, 2**32))
    chunks = np.split(pairs, range(_CHUNK_SIZE, len(pairs), _CHUNK_SIZE))
    cosines = np.concatenate([_compute_cosines(vectors, chunk) for chunk in chunks])
    return pairs[cosines >= min_cosine], cosines[cosines >= min_cosine]


@cache
def _draw_hash_functions(size: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the [size, bit_count] normals of the hyperplanes, and the hash bytes of each table."""
    random, bit_count = np.random.default_rng(0), 8 * (_FILTER_BYTE_COUNT + _HASH_BYTE_COUNT)
    # Orthogonal hyperplanes give less correlated bits than independent ones.
    bases = np.linalg.qr(random.standard_normal((bit_count // size + 1, size, size))).Q
    normals = np.hstack(list(bases))[:, :bit_count].astype(np.float32)
    return normals, [random.choice(_HASH_BYTE_COUNT, _KEY_BYTE_COUNT, False) for _ in range(TABLE_COUNT)]


def _transpose_in_chunks(matrix: np.ndarray) -> np.ndarray:
    """Return a contiguous `matrix.T`. Chunks stay in the CPU cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), _CHUNK_SIZE):
        result[:, start : start + _CHUNK_SIZE] = matrix[start : start + _CHUNK_SIZE].T
    return result


def _sort_by_hash(hash_bytes: list[np.ndarray]) -> np.ndarray:
    """Return the stable sort order by four uint8 [count] arrays, of which the last is most significant."""
    keys = np.arange(len(hash_bytes[0]), dtype="<u8")
    for index, row in enumerate(hash_bytes):
        keys.view(np.uint8)[4 + index :: 8] = row
    keys.sort()
    keys &= _INDEX_MASK
    return keys.view("<i8")


def _select_neighborhoods(order: np.ndarray, is_query: np.ndarray) -> np.ndarray:
    """Return the entries of `order` that are within `NEIGHBOR_COUNT` of a vector with `is_query`."""
    positions, is_selected = np.flatnonzero(is_query.take(order)), np.zeros(len(order), bool)
    for offset in range(-NEIGHBOR_COUNT, NEIGHBOR_COUNT + 1):
        is_selected.put(positions + offset, True, mode="clip")
    return order[is_selected]


def _are_neighbors(order: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return whether the vectors of each of `pairs` are within `NEIGHBOR_COUNT` of each other in `order`."""
    is_in_pair, ranks = np.zeros(len(order), bool), np.empty(len(order), np.int32)
    is_in_pair[pairs] = True
    positions = np.flatnonzero(is_in_pair.take(order))
    ranks[order[positions]] = positions
    return np.abs(np.subtract(*ranks[pairs].T)) <= NEIGHBOR_COUNT


def _search_table(order: np.ndarray, filter_words: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the [pairs, 2] neighbors in `order` that pass the Hamming filter, with the lower index first."""
    candidates = [np.zeros((0, 2), np.int64)]
    for start in range(0, len(order), _CHUNK_SIZE):  # chunks stay in the CPU cache
        indices = order[start : start + _CHUNK_SIZE + NEIGHBOR_COUNT]
        words = filter_words.take(indices, axis=0)
        for offset in range(1, NEIGHBOR_COUNT + 1):
            distances = np.bitwise_count(words[:-offset] ^ words[offset:])
            positions = np.flatnonzero(distances[:, 0] + distances[:, 1] <= MAX_HAMMING_DISTANCE)
            candidates.append(indices[positions[:, None] + [0, offset]])
    first, second = np.concatenate(candidates).T
    pairs = np.column_stack([np.minimum(first, second), np.maximum(first, second)])
    return pairs[groups[first] != groups[second]]


def _compute_cosines(vectors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    first, second = (vectors.take(indices, axis=0).astype(np.float32) for indices in pairs.T)
    return np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second) + 1e-6)
