"""Timing, profiling and input data for the GPU benchmarks."""

import gc
import time
from collections.abc import Callable
from pathlib import Path

import torch

from tiktok3k.diagnostics.profiler import format_operators
from tiktok3k.shards.stream import ClipStream
from tiktok3k.synthetic.datasets import iter_ground_truth_frames, write_shards
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene
from tiktok3k.video.geometry import Size
from training.config import TrainingConfig


def print_device() -> None:
    """Print the GPU model and the torch version."""
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"Device: {name}, torch {torch.__version__}", flush=True)


def measure_seconds(action: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the mean wall time of `action`, including the GPU work that it queues."""
    _wait_for_gpu()
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        action()
    _wait_for_gpu()
    return (time.perf_counter() - start_time) / repeat_count


def warm_up(label: str, action: Callable[[], object]) -> None:
    """Run `action` once, and print how long that took with compilation."""
    start_time = time.perf_counter()
    action()
    print(f"{label}, first call: {time.perf_counter() - start_time:.0f} s", flush=True)


def print_profile(action: Callable[[], object], row_count: int = 12) -> None:
    """Print the kernels that take the most time in `action`."""
    with torch.profiler.profile() as profile:
        measure_seconds(action)
    print(format_operators(profile, row_count), flush=True)


def reset_peak_memory() -> None:
    """Free unused GPU memory, and reset the peak statistic."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def get_peak_memory_gb() -> float:
    """Return the peak allocated GPU memory since the last reset, or 0 without a GPU."""
    return torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else 0


def create_synthetic_stream(directory: Path, config: TrainingConfig) -> ClipStream:
    """Write one synthetic clip at the size of `config`, and return its training stream."""
    scene = SyntheticScene(1, [SyntheticDancer(1)], Size(config.width, config.height))
    write_shards(directory, {"clip": iter_ground_truth_frames(scene, 32, 30)}, 30)
    size = (config.height, config.width)
    return ClipStream(directory, frames=config.frames, size=size, batch_size=config.batch_size)


def _wait_for_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
