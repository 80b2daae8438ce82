"""Submission of an evaluation to Slurm, as an array whose tasks divide the clips among them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tiktok3k.cluster.slurm import SlurmOptions, get_max_array_size
from tiktok3k.options import format_flags

_DEFAULT_CPU_COUNT = 4
_MEMORY_GB = 16
"""Loading Stable Video Diffusion takes most of it."""


def submit_evaluation_job(
    paths: Sequence[object],
    flags: Mapping[str, Any],
    output_directory: Path,
    unscored_clip_count: int,
    needs_gpu: bool,
    slurm_options: SlurmOptions,
) -> str:
    """Submit `tiktok3k evaluate PATHS FLAGS`, and return the job ID. Flags that are None are omitted."""
    task_count = min(unscored_clip_count, slurm_options.concurrency, get_max_array_size())
    flags = {name: value for name, value in flags.items() if value is not None}
    return slurm_options.submit_job(
        "evaluate.sbatch",
        [*paths, *format_flags({**flags, "out": output_directory, "task_count": task_count})],
        output_directory.resolve() / "slurm-%A_%a.log",
        slurm_options.cpus or _DEFAULT_CPU_COUNT,
        int(needs_gpu) if slurm_options.gpus is None else slurm_options.gpus,
        [f"--array=0-{task_count - 1}", f"--mem={_MEMORY_GB}G"],
    )
