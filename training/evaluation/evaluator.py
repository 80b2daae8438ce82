"""Computes the per-frame metrics and the network features of one pair of videos.

FID, FID-VID and FVD are Fréchet distances between the features of real and generated frames (FID) or 16-frame
windows (the other two). LPIPS is a learned perceptual distance. DisCo (Wang et al., 2024) is the paper whose
evaluation code is the common baseline.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import batched, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from tiktok3k.errors import require, wrap_parse_errors
from tiktok3k.prefetch import prefetch_items
from tiktok3k.video.formats import compute_content_sha256
from training.evaluation.frame_metrics import center_crop_and_resize, compute_frame_metrics
from training.evaluation.weights import describe_missing_weights, find_weight_paths

WINDOW_FRAME_COUNT = 16
ROLES = ("real", "generated")
_VIDEO_METRICS = ("fid_vid", "fvd")
_BATCH_SIZE = 8
_PREFETCH_BATCH_COUNT = 2

ClipResult = dict[str, np.ndarray]
"""By `METRIC`, the values to average. By `METRIC.ROLE`, a Fréchet distance's [samples, features]."""


class Evaluator:
    """Holds the metric networks and the evaluation protocol: the frame size and the windows.

    Args:
        weights_directory: Contains the `WEIGHT_FILES`. A metric whose file is missing is skipped.
        size: The side length in pixels to which the center crop of each frame is resized.
        window_stride: The stride in frames between the windows of FID-VID and FVD.
        legacy: Also compute the variants that reproduce the bugs of DisCo's code.
    """

    def __init__(self, weights_directory: Path, size: int, window_stride: int, legacy: bool) -> None:
        self._size, self._window_stride, self.legacy = size, window_stride, legacy
        paths = find_weight_paths(weights_directory)
        self.networks = {metric: load_network(metric, path) for metric, path in paths.items()}
        self.skip_reasons = describe_missing_weights(weights_directory)
        self.weights_sha256 = {path.name: compute_content_sha256(path) for path in paths.values()}
        self.protocol = {"size": size, "window_frames": WINDOW_FRAME_COUNT, "window_stride": window_stride}

    def score_frames(
        self, name: str, real_frames: Iterable[np.ndarray], generated_frames: Iterable[np.ndarray]
    ) -> ClipResult:
        """Score the clip `name`. Frames are uint8 [height, width, 3], and their counts must be equal."""
        arrays: dict[str, list[Any]] = defaultdict(list)
        window_buffers: dict[str, deque[Any]] = defaultdict(lambda: deque(maxlen=WINDOW_FRAME_COUNT))
        for batch_index, (real, generated) in enumerate(
            self._iter_batches(name, real_frames, generated_frames)
        ):
            for metrics in map(compute_frame_metrics, real, generated):
                for metric, value in metrics.items():
                    arrays[metric].append(value)
            for metric, network in self.networks.items():
                if metric == "lpips":
                    arrays["lpips"].extend(network(real, generated, normalize=True))
                    if self.legacy:
                        arrays["legacy_lpips"].extend(network(real, generated, normalize=False))
                    continue
                for role, inputs in zip(ROLES, (real, generated), strict=True):
                    key = f"{metric}.{role}"
                    if metric in _VIDEO_METRICS:
                        inputs = self._collect_windows(network, inputs, window_buffers[key], batch_index)
                    if len(inputs):
                        arrays[key].extend(network(inputs))
        return {key: np.array(values) for key, values in arrays.items()}

    def _iter_batches(
        self, name: str, *videos: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield pairs of uint8 [frames, size, size, 3]. Each video is read on its own thread."""
        real_batches, generated_batches = (
            prefetch_items(self._iter_resized_batches(frames), _PREFETCH_BATCH_COUNT) for frames in videos
        )
        with closing(real_batches), closing(generated_batches):  # type: ignore[type-var]
            frame_count = 0
            for real, generated in zip_longest(real_batches, generated_batches, fillvalue=()):
                frame_count += min(len(real), len(generated))
                require(
                    len(real) == len(generated),
                    f"the videos of {name} differ in their number of frames: the "
                    f"{ROLES[len(generated) < len(real)]} one has only {frame_count}. "
                    "To score the first frames of each clip, pass --frames",
                )
                yield real, generated

    def _iter_resized_batches(self, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return map(
            np.stack, batched((center_crop_and_resize(frame, self._size) for frame in frames), _BATCH_SIZE)
        )

    def _collect_windows(
        self, network: Any, frames: np.ndarray, buffer: deque[Any], batch_index: int
    ) -> list[list[Any]]:
        """Append the preprocessed `frames` to `buffer`, and return the windows that end at them."""
        windows = []
        for window_start, frame in enumerate(frames, batch_index * _BATCH_SIZE - WINDOW_FRAME_COUNT + 1):
            buffer.append(network.preprocess_frame(frame))
            if window_start >= 0 and window_start % self._window_stride == 0:
                windows.append(list(buffer))
        return windows


def load_network(metric: str, path: Path) -> Any:
    """Load the network of `metric` from its weights file, as `feature_extractors` defines it."""
    from training.evaluation import feature_extractors  # imports torch

    with wrap_parse_errors(path, "download it again"):
        if metric in _VIDEO_METRICS:
            return feature_extractors.VideoFeatureExtractor(metric, path)
        return (
            feature_extractors.load_inception(path)
            if metric == "fid"
            else feature_extractors.load_lpips(path)
        )
