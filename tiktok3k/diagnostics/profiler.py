"""Records the torch and Python profiles of `--profile`."""

import cProfile
import io
import logging
import pstats
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

logger = logging.getLogger(__name__)

_ROW_COUNT = 40
_MAX_NAME_LENGTH = 140


@contextmanager
def record_profile(directory: Path) -> Iterator[None]:
    """Profile the block, and write `summary.txt` and a Chrome trace, `trace.json.gz`, to `directory`."""
    with torch.profiler.profile() as torch_profile, cProfile.Profile() as python_profile:
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    function_table = io.StringIO()
    pstats.Stats(python_profile, stream=function_table).sort_stats("time").print_stats(_ROW_COUNT)
    directory.mkdir(parents=True, exist_ok=True)
    summary = f"{format_operators(torch_profile)}\n\nPython functions\n{function_table.getvalue()}"
    (directory / "summary.txt").write_text(summary, encoding="utf-8")
    torch_profile.export_chrome_trace(str(directory / "trace.json.gz"))
    logger.info("Profile: %s", directory / "summary.txt")


def format_operators(profile: Any, row_count: int = _ROW_COUNT) -> str:
    """List the GPU kernels that took the most time, or without a GPU the CPU operators."""
    events = profile.key_averages()
    kernels = [event for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    rows = [
        (event.self_device_time_total if kernels else event.self_cpu_time_total, event.count, event.key)
        for event in kernels or events
    ]
    total_us = sum(time_us for time_us, _, _ in rows)
    lines = [f"{'GPU kernels' if kernels else 'CPU operators'}: {total_us / 1000:.1f} ms"]
    for time_us, call_count, name in sorted(rows, reverse=True)[:row_count]:
        fraction = time_us / max(total_us, 1)
        lines.append(
            f"{fraction:7.1%} {time_us / 1000:9.2f} ms {call_count:6} calls  {name[:_MAX_NAME_LENGTH]}"
        )
    return "\n".join(lines)
