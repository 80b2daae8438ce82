"""Submits the scripts in `slurm/`, and queries their jobs."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tiktok3k.errors import require
from tiktok3k.options import group_options, require_positive

SCRIPTS_DIRECTORY = Path(__file__).parent / "scripts"
_MAX_SIGNAL_LEAD_S = 300
"""How long before its time limit a job is signaled to save and requeue."""
_DEFAULT_MAX_ARRAY_SIZE = 1000


@group_options("Slurm")
@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    """The flags of every command that can run on Slurm."""

    slurm: bool = False
    """Submit the work to Slurm, and return immediately."""
    partition: str | None = None
    """The partition to submit to. By default the cluster's."""
    account: str | None = None
    """The account to charge. By default yours."""
    time: str = "4:00:00"
    """The time limit of each job, in Slurm's notation. A job that reaches it requeues itself."""
    gpus: int | None = None
    """GPUs per node. By default 1 for work that needs a GPU, and otherwise none."""
    cpus: int | None = None
    """CPUs per node."""
    nodes: int = 1
    """The number of nodes, for `ingest`, `features` and `train`."""
    concurrency: int = 16
    """The maximum number of tasks of an `annotate` or `evaluate` array that run at once."""
    sbatch: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = ()
    """Another option for sbatch, as in --sbatch=--qos=long. It can be repeated."""

    def __post_init__(self) -> None:
        require_positive(nodes=self.nodes, concurrency=self.concurrency, cpus=self.cpus)
        require(self.time_limit_s >= 60, f"--time must be at least a minute, got {self.time}")

    @property
    def time_limit_s(self) -> int:
        """`time` in seconds."""
        match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", self.time)
        require(match, f"--time {self.time} is not a time; write minutes, H:MM:SS or D-HH:MM:SS")
        assert match
        parts = [int(part) for part in match[2].split(":")]
        # Slurm reads `A:B` as minutes and seconds, but `D-A:B` as days, hours and minutes.
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        days_s = 24 * 3600 * int(match[1] or 0)
        return days_s + sum(part * unit for part, unit in zip(parts, units, strict=False))

    def submit_job(
        self,
        script_name: str,
        arguments: Sequence[object],
        log_path: Path,
        cpu_count: int,
        gpu_count: int = 0,
        extra_options: Sequence[str] = (),
    ) -> str:
        """Submit a script and return the job id. `cpu_count` is per task, and `gpu_count` per node."""
        log_path.parent.mkdir(parents=True, exist_ok=True)
        values = {
            "partition": self.partition,
            "account": self.account,
            "time": self.time,
            "cpus-per-task": cpu_count,
            "output": f"{str(log_path.parent).replace('%', '%%')}/{log_path.name}",
            "gres": gpu_count and f"gpu:{gpu_count}",
            # `B:` signals only the batch script, and `@` gives the seconds before the time limit.
            "signal": f"B:USR1@{min(_MAX_SIGNAL_LEAD_S, self.time_limit_s // 4)}",
        }
        options = [f"--{name}={value}" for name, value in values.items() if value]
        if any(option.startswith("--mem") for option in self.sbatch):  # sbatch refuses two memory options
            extra_options = [option for option in extra_options if not option.startswith("--mem")]
        command = ["sbatch", "--parsable", *options, *extra_options, *self.sbatch]
        output = _run_slurm_command([*command, *map(str, [SCRIPTS_DIRECTORY / script_name, *arguments])])
        return output.strip().partition(";")[0]


def get_max_array_size() -> int:
    """Return the cluster's MaxArraySize."""
    config = _run_slurm_command(["scontrol", "show", "config"])
    match = re.search(r"^MaxArraySize\s*=\s*(\d+)", config, re.MULTILINE)
    return int(match[1]) if match else _DEFAULT_MAX_ARRAY_SIZE


def get_job_states(job_id: str) -> list[str]:
    """Return the state of each unfinished task of a job; none where Slurm is not installed."""
    if not shutil.which("squeue"):
        return []
    command = ["squeue", "--noheader", "--array", "--format=%T", f"--jobs={job_id}"]
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def _run_slurm_command(command: list[str]) -> str:
    require(shutil.which(command[0]), f"there is no {command[0]} here; use --slurm on a cluster's login node")
    environment = {**os.environ, "TIKTOK3K_PYTHON": sys.executable}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    require(process.returncode == 0, process.stderr.strip())
    return process.stdout
