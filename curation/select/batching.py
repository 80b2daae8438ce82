"""Applies a NumPy function to many arrays of different lengths, with one call for each length.

A segment (a candidate clip) has only tens of samples, so the overhead of each call dominates its cost.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np


def group_by_shape(arrays: Iterable[np.ndarray]) -> list[list[int]]:
    """Return the indices of `arrays`, grouped so that each group can be stacked without a conversion."""
    groups = defaultdict(list)
    for index, array in enumerate(arrays):
        groups[array.shape, array.dtype].append(index)
    return list(groups.values())


def map_stacked(function: Callable[[np.ndarray], np.ndarray], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return [len(arrays), ...]: a row for each of `arrays`, from a `function` with a leading batch axis."""
    groups = group_by_shape(arrays)
    results = [function(np.array([arrays[index] for index in group])) for group in groups]
    return np.concatenate(results)[np.argsort(np.concatenate(groups))]
