"""Measures time and memory, and reports a metric beside its target."""

import csv
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_POLL_INTERVAL_S = 0.5


class Cost(NamedTuple):
    """The resources that a function call or a command used."""

    wall_s: float
    cpu_s: float
    peak_mb: float = 0
    """Resident memory, summed over processes. This and the next field are measured only for commands."""
    peak_open_file_count: int = 0

    def __str__(self) -> str:
        return f"{self.wall_s:.1f} s wall, {self.cpu_s:.1f} s CPU"


def measure_cost(action: Callable[[], object]) -> Cost:
    """Return the wall time of `action`, and the CPU time of this process during it."""
    start_wall_s, start_cpu_s = time.perf_counter(), time.process_time()
    action()
    return Cost(time.perf_counter() - start_wall_s, time.process_time() - start_cpu_s)


def measure_command_cost(command: Sequence[object], working_directory: Path | None = None) -> Cost:
    """Run `command`, and poll all descendants, including those that no parent waits for, as in Ray."""
    start_time = time.perf_counter()
    cpu_s_by_pid: dict[int, float] = {}
    peak_bytes = peak_file_count = 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, cwd=working_directory)
    while True:
        with suppress(psutil.Error):
            resident_bytes = file_count = 0
            for descendant in [process, *process.children(recursive=True)]:
                cpu_times = descendant.cpu_times()
                cpu_s_by_pid[descendant.pid] = cpu_times.user + cpu_times.system
                resident_bytes += descendant.memory_info().rss
                file_count += descendant.num_fds()
            peak_bytes, peak_file_count = max(peak_bytes, resident_bytes), max(peak_file_count, file_count)
        with suppress(psutil.TimeoutExpired):
            if exit_code := process.wait(_POLL_INTERVAL_S):
                sys.exit(f"{command} failed with exit code {exit_code}")
            wall_s = time.perf_counter() - start_time
            return Cost(wall_s, sum(cpu_s_by_pid.values()), peak_bytes / 1e6, peak_file_count)


def measure_cpu_seconds(command: list[str], working_directory: str | None = None) -> float:
    """Return the user and system time of `command`, with its start-up."""
    start_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=working_directory)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime - start_usage.ru_utime - start_usage.ru_stime


def build_cli_command(*arguments: object) -> list[str]:
    """Return the command line that runs `tiktok3k` with `arguments` in this interpreter."""
    return [sys.executable, "-m", "tiktok3k_app", *map(str, arguments)]


def report_metric(
    label: str, value: float, min_value: float | None = None, max_value: float | None = None, unit: str = ""
) -> None:
    """Print `value`, and whether it meets the inclusive target, if there is one."""
    bounds = [
        f"{relation} {bound:g}{unit}"
        for relation, bound in (("at least", min_value), ("at most", max_value))
        if bound is not None
    ]
    is_met = (min_value is None or value >= min_value) and (max_value is None or value <= max_value)
    target = f"  [{bounds[0]}: {'met' if is_met else 'MISSED'}]" if bounds else ""
    print(f"{label}: {value:.4g}{unit}{target}", flush=True)


def read_labels(footage_directory: Path) -> dict[Path, dict[str, str]]:
    """Read the rows of `labels.csv` whose `verdict` (keep or reject) is set, by video path."""
    with (footage_directory / "labels.csv").open(encoding="utf-8") as file:
        return {footage_directory / row["file"]: row for row in csv.DictReader(file) if row["verdict"]}


def parse_transitions(cuts: str) -> list[tuple[int, int]]:
    """Parse a cell such as `12 30-41` to (start, end) frame indices, which are equal for a hard cut."""
    return [(int(cut.partition("-")[0]), int(cut.rpartition("-")[2])) for cut in cuts.split()]
