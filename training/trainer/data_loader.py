"""The training and validation streams, and batch loading in worker processes.

A `ClipStream` is an endless `IterableDataset` of frame sequences and their pose images. Stop signals are
those that make training save a checkpoint and exit.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cv2
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards.stream import ClipStream
from training.config import DatasetWeights, TrainingConfig
from training.trainer.signals import block_stop_signals

_SampleOrError = dict[str, Any] | Tiktok3kError


def open_stream(datasets: DatasetWeights, split: str, config: TrainingConfig) -> ClipStream:
    """Open `split` with the sample shape of `config`. Only the training split is augmented."""
    return ClipStream(
        datasets,
        split,
        config.frames,
        (config.height, config.width),
        config.seed,
        stride=config.stride,
        flip=config.flip and split == "train",
        max_enlargement=config.max_enlargement,  # skips clips that need more upscaling
        batch_size=config.batch_size,
        annotations=config.annotations,  # which model's pose images to read
        snapshot=config.snapshot,  # a saved list of clips and splits
    )


def open_validation_stream(datasets: DatasetWeights, config: TrainingConfig) -> tuple[ClipStream, str]:
    """Return a stream and its split: the first dataset's `val` with usable clips, or else `train`."""
    for location in datasets:
        with suppress(Tiktok3kError):
            return open_stream({location: 1}, "val", config), "val"
    return open_stream(datasets, "train", config), "train"


def iter_batches(stream: ClipStream, config: TrainingConfig, pin_memory: bool) -> Generator[Any]:
    """Yield batches indefinitely. Close the generator to stop its workers, which block stop signals."""
    loader = DataLoader(
        _ErrorForwardingDataset(stream),
        config.batch_size,
        num_workers=config.loader_workers,
        collate_fn=_collate_samples,
        pin_memory=pin_memory,
        # The default start method adds a server process, which a signal to the whole job would kill.
        multiprocessing_context="fork" if config.loader_workers else None,
    )
    # Slurm signals every process of a job, and the main process needs data until it has saved a checkpoint.
    with block_stop_signals(), _disable_opencv_threads():
        batches = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, Tiktok3kError):
                raise batch
            yield batch
    finally:
        if config.loader_workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]


@contextmanager
def _disable_opencv_threads() -> Iterator[None]:
    """Make forked workers inherit single-threaded OpenCV.

    Calling `cv2.setNumThreads` in a worker can deadlock on the parent's thread pool, which a fork omits.
    """
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)


class _ErrorForwardingDataset(IterableDataset[_SampleOrError]):
    """Yields a `Tiktok3kError` as its last item: `DataLoader` would embed a traceback in a raised one."""

    def __init__(self, stream: ClipStream) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[_SampleOrError]:
        try:
            yield from self._stream
        except Tiktok3kError as error:
            yield error


def _collate_samples(samples: list[_SampleOrError]) -> Any:
    return samples[-1] if isinstance(samples[-1], Tiktok3kError) else default_collate(samples)
