"""Maps a training sample's number to a dataset, a bucket and a clip, without any state.

A bucket is the set of clips that share an output size. To draw is to choose pseudorandomly.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

_CYCLE_LENGTH = 1000
"""The dataset weights are met exactly over this many batches."""
_DATASET_ORDER_SALT, _CLIP_ORDER_SALT = 2, 3
_BUCKET_ORDER_SALT, _SALTS_PER_BUCKET = 2**15, 2**16
"""A salt is combined with the seed to get an independent random stream. Each dataset adds its index to the
salts of its bucket and clip orders.
"""


class Schedule:
    """The order of training clips. A batch is `batch_size` consecutive samples of one dataset and bucket.

    A bucket gets batches in proportion to its clip count, and visits its clips in shuffled epochs, so all
    clips of a dataset are drawn equally often.

    Args:
        weights: The sampling weight of each dataset.
        clip_counts: For each dataset, the number of clips in each bucket.
        batch_size: The number of samples in a batch.
    """

    def __init__(
        self, weights: Sequence[float], clip_counts: Sequence[Sequence[int]], batch_size: int
    ) -> None:
        cycle_bounds = np.rint(np.cumsum([0, *weights]) / sum(weights) * _CYCLE_LENGTH)
        self._batches_per_cycle = np.maximum(np.diff(cycle_bounds), 1).astype(int)
        self._clip_counts, self._batch_size = np.array(clip_counts), batch_size

    def draw_clips(self, seed: int, number: int) -> tuple[int, int, np.ndarray]:
        """Return the dataset index and the bucket index of sample `number`, and an order of that bucket.

        The order starts with the position of the sample's clip, and continues with those to use if that
        clip has been removed.
        """
        batch_number, position_in_batch = divmod(number, self._batch_size)
        dataset_index, batch_number = _draw_group(
            self._batches_per_cycle, batch_number, seed, _DATASET_ORDER_SALT, reshuffle=False
        )
        clip_counts = self._clip_counts[dataset_index]
        bucket_index, batch_number = _draw_group(
            clip_counts, batch_number, seed, _BUCKET_ORDER_SALT + dataset_index, reshuffle=True
        )
        clip_count = int(clip_counts[bucket_index])
        epoch, position = divmod(batch_number * self._batch_size + position_in_batch, clip_count)
        salt = _CLIP_ORDER_SALT + dataset_index + _SALTS_PER_BUCKET * bucket_index
        order = _compute_permutation(seed, salt, epoch, clip_count)
        return dataset_index, bucket_index, np.roll(order, -position)


def _draw_group(counts: np.ndarray, number: int, seed: int, salt: int, reshuffle: bool) -> tuple[int, int]:
    """Return the group of draw `number`, and how often that group was drawn before.

    Each cycle of `counts.sum()` draws has `counts[i]` of group i, in a new order if `reshuffle` is set.
    """
    cycle, position = divmod(number, cycle_length := int(counts.sum()))
    permutation = _compute_permutation(seed, salt, cycle if reshuffle else 0, cycle_length)
    groups = np.repeat(np.arange(len(counts)), counts)[permutation]
    group = int(groups[position])
    return group, int(cycle * counts[group] + np.count_nonzero(groups[:position] == group))


@lru_cache(64)
def _compute_permutation(seed: int, salt: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, salt, epoch]).permutation(length)
