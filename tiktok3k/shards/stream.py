"""The infinite, shuffled stream of training samples, read from a dataset's shards (WebDataset tar files).

Maps are per-frame annotation images: the drawn keypoints (`skeleton`), body-part ids (`seg`), `depth` and
surface normals (`normal`). A bucket is one of several output sizes. An annotation set is the output of one
annotator, the model that predicts the maps. A clip is excluded once it is removed by the user, is rejected
by a filter rule or a review, or lacks consent.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.shards.items import DEFAULT_MEMBERS, ItemOptions, ItemReader, parse_members
from tiktok3k.shards.items import convert_to_tensors as convert_to_tensors
from tiktok3k.shards.schedule import Schedule
from tiktok3k.shards.shard_reader import SampleGoneError, ShardReader
from tiktok3k.shards.windows import FACE_SIZE_PX, choose_bucket, compute_enlargement, parse_buckets
from tiktok3k.video.geometry import Size


class ClipStream(IterableDataset[dict[str, Any]]):
    """An infinite stream of frame sequences with their maps. Sample n depends only on `seed` and n.

    Each epoch visits every clip once. Sample numbers are partitioned among the ranks of `torch.distributed`
    and the workers of a `DataLoader`. An open stream survives a rewrite of the shards, and stops reading a
    clip within a minute of its removal, refusal of consent or rejection.

    An item has `clip_id`, `first_frame` (an index into the clip), `flipped`, the sample's `number`, and the
    keys requested in `members`. By default those are:

    - `rgb`, `skeleton`, `normal`: uint8 [frames, 3, height, width]. The maps have a black background.
    - `seg`: uint8 [frames, 1, height, width] of body-part ids.
    - `depth`: float32 [frames, 1, height, width]: 1 nearest, 0.1 farthest over the clip, 0 background.
    - `reference`: uint8 [3, height, width], a frame from anywhere in the clip.

    The other members are:

    - `dwpose`, `wan_pose`: uint8 [frames, 3, height, width], drawn as by DWPose and by Wan2.2-Animate.
    - `mask`: bool [frames, 1, height, width], true on the dancer.
    - `keypoints`: float32 [frames, 308, 3]: x and y in pixels of the item, and confidence.
    - `face`: uint8 [frames, 3, face_size, face_size], black where `has_face`, bool [frames], is false.
    - `caption`: a string, which is empty if the clip has none.
    - `audio`: float32 [2, round(48000 * frames / fps)], silent if `has_audio` is false. It needs `fps`, and
      is read from the source videos, so the dataset must be local.
    - `frame_indices`: int64 [frames], into the clip.

    Args:
        dataset: A dataset's directory or fsspec URL, or a mapping of several to their sampling weights.
        split: `train`, `val` or `test`.
        frames: The number of frames in an item.
        size: Height and width. The largest crop of this aspect ratio around the dancer is scaled to it.
        seed: Determines the order of clips, and each item's frames and flip.
        stride: The step between the frame indices of an item.
        flip: Flip half of the samples horizontally, swapping left and right labels and negating normal X.
        max_enlargement: Clips that need a larger upscaling factor are omitted, and counted in `skipped`.
        start: The number of the first sample, for resuming.
        batch_size: That of the `DataLoader`. With it, batches do not depend on the worker count.
        fps: Take the stored frame nearest each time `k / fps`, instead of using `stride`. The frames of a
            clip with a lower rate repeat.
        buckets: Replaces `size`: `480p`, `720p`, or (height, width) pairs. Each clip uses the bucket with the
            nearest aspect ratio, and each batch has one bucket.
        global_batch_size: With `buckets`, the number of consecutive samples that share one, which then also
            determines sample n. It is a multiple of `batch_size`, and by default equal to it. Set it to give
            all ranks the same bucket in a step, or to resume with another `batch_size`.
        members: The keys to include in each item. Nothing else is read or decoded.
        face_size: The side of `face`, in pixels.
        weight_by_confidence: Scale the brightness of `dwpose` and `wan_pose` by confidence.
        annotations: The name given to `annotate --annotations`. None is the default annotation set.
        snapshot: The name of a saved list of clips and splits, which replaces the current one.
    """

    def __init__(
        self,
        dataset: str | Path | Mapping[str | Path, float],
        split: str = "train",
        frames: int = 8,
        size: tuple[int, int] = (1024, 576),
        seed: int = 0,
        *,
        stride: int = 1,
        flip: bool = False,
        max_enlargement: float = 1.5,
        start: int = 0,
        batch_size: int = 1,
        fps: float | None = None,
        buckets: str | Sequence[tuple[int, int]] | None = None,
        global_batch_size: int | None = None,
        members: Collection[str] = DEFAULT_MEMBERS,
        face_size: int = FACE_SIZE_PX,
        weight_by_confidence: bool = False,
        annotations: str | None = None,
        snapshot: str | None = None,
    ) -> None:
        weights = dict(dataset) if isinstance(dataset, Mapping) else {dataset: 1.0}
        counts = {"frames": frames, "stride": stride, "batch_size": batch_size, "face_size": face_size}
        for name, value in counts.items():
            require(value > 0, f"{name} must be positive, got {value}")
        require(fps is None or 0 < fps < math.inf, f"fps must be positive and finite, got {fps}")
        require(fps is None or stride == 1, f"pass either fps or stride, got fps={fps} and stride={stride}")
        require(min(size) > 0, f"size must be positive, got {size}")
        for location, weight in weights.items():
            require(weight > 0, f"the weight of {location} must be positive, got {weight}")
        self.seed, self.start, self.batch_size = seed, start, batch_size
        self._buckets = [Size(size[1], size[0])] if buckets is None else parse_buckets(buckets)
        self._samples_per_bucket = 1
        if buckets is not None:
            self._samples_per_bucket = batch_size if global_batch_size is None else global_batch_size
            self._validate_batch_alignment()
        self._options = ItemOptions(
            members=parse_members(members),
            frame_count=frames,
            stride=stride,
            fps=fps,
            flip=flip,
            face_size=face_size,
            weight_by_confidence=weight_by_confidence,
            # Stored training runs resume on the exact pixels of a stream without these arguments.
            resize_in_yuv=fps is not None or buckets is not None,
        )
        self._has_buckets = buckets is not None
        self.readers = [ShardReader(location, annotations, snapshot) for location in weights]
        annotator_names = {(reader.annotator or {}).get("name") for reader in self.readers} - {None}
        require(
            len(annotator_names) < 2,
            f"datasets of different annotators cannot be mixed: {sorted(map(str, annotator_names))}",
        )
        self.skipped = {"too_short": 0, "too_small": 0}
        self._row_indices = [
            self._find_usable_rows(reader, split, max_enlargement) for reader in self.readers
        ]
        self._item_readers = [ItemReader(reader, self._options) for reader in self.readers]
        bucket_sizes = [list(map(len, rows_by_bucket)) for rows_by_bucket in self._row_indices]
        self._schedule = Schedule(list(weights.values()), bucket_sizes, self._samples_per_bucket)
        self._rank, self._world_size = _get_rank_and_world_size()

    @property
    def bucket_counts(self) -> dict[tuple[int, int], int]:
        """The number of usable clips in all datasets, by the height and width of their bucket."""
        return {
            (size.height, size.width): sum(len(rows_by_bucket[index]) for rows_by_bucket in self._row_indices)
            for index, size in enumerate(self._buckets)
        }

    @property
    def clip_count(self) -> int:
        """The number of usable clips in all datasets."""
        return sum(self.bucket_counts.values())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._has_buckets:
            self._validate_batch_alignment()
        rank, world_size = (
            _get_rank_and_world_size() if self._world_size == 1 else (self._rank, self._world_size)
        )
        worker_info = get_worker_info()
        worker_id, worker_count = (worker_info.id, worker_info.num_workers) if worker_info else (0, 1)
        for step in count(worker_id, worker_count):
            first_number = self.start + (step * world_size + rank) * self.batch_size
            yield from map(self.get_sample, range(first_number, first_number + self.batch_size))

    def get_sample(self, number: int) -> dict[str, Any]:
        """Return sample `number`. If its clip was excluded after opening, substitute another clip."""
        dataset_index, bucket_index, positions = self._schedule.draw_clips(self.seed, number)
        rows_by_bucket = self._row_indices[dataset_index]
        read_item = partial(
            self._item_readers[dataset_index].read_item, self.seed, number, self._buckets[bucket_index]
        )
        # Once a whole bucket is excluded, the clips of the others are cropped to it.
        for row_index in chain(rows_by_bucket[bucket_index][positions], *rows_by_bucket):
            with suppress(SampleGoneError):
                return self.readers[dataset_index].read_sample(int(row_index), read_item)
        raise Tiktok3kError("every clip of this stream has been excluded or has left its split")

    def _validate_batch_alignment(self) -> None:
        """Raise unless every batch lies within one run of samples that share a bucket."""
        require(
            self._samples_per_bucket > 0 and self._samples_per_bucket % self.batch_size == 0,
            f"global_batch_size must be a positive multiple of batch_size={self.batch_size}, "
            f"got {self._samples_per_bucket}",
        )
        require(
            self.start % self.batch_size == 0,
            f"with buckets, start must be a multiple of batch_size={self.batch_size}, got {self.start}",
        )

    def _find_usable_rows(self, reader: ShardReader, split: str, max_enlargement: float) -> list[np.ndarray]:
        """Return the indices of the usable rows of `split` for each bucket. Count the others in `skipped`."""
        location = reader.location
        splits, frame_counts, rates, widths, heights = (
            reader.index[column].to_numpy() for column in ("split", "frames", "fps", "width", "height")
        )
        is_in_split = splits == split
        require(
            is_in_split.any(),
            f"{location} has no {split} clips; its splits are: {', '.join(sorted(set(splits))) or 'none'}",
        )
        sizes = list(map(Size, widths.tolist(), heights.tolist()))
        buckets = {size: choose_bucket(size, self._buckets) for size in set(sizes)}
        enlargements = np.array([compute_enlargement(size, buckets[size]) for size in sizes])
        last_offsets = {rate: self._options.compute_frame_offsets(rate)[-1] for rate in set(rates)}
        is_short = is_in_split & (frame_counts <= [last_offsets[rate] for rate in rates])
        is_small = is_in_split & ~is_short & (enlargements > max_enlargement)
        self.skipped["too_short"] += int(is_short.sum())
        self.skipped["too_small"] += int(is_small.sum())
        is_usable = is_in_split & ~is_short & ~is_small
        require(
            is_usable.any(),
            f"no {split} clip of {location} can be used: {is_short.sum()} are too short, and "
            f"{is_small.sum()} would be enlarged over {max_enlargement:g} times; request fewer frames, "
            f"or a size smaller than {', '.join(f'{size.height}x{size.width}' for size in self._buckets)}",
        )
        bucket_indices = np.array([self._buckets.index(buckets[size]) for size in sizes])
        return [np.flatnonzero(is_usable & (bucket_indices == index)) for index in range(len(self._buckets))]


def _get_rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
