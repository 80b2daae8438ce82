"""Runs one pipeline stage, such as annotation, in worker processes, with progress, logs and timings.

A source is an input video. It is withdrawn when the user removes it or its consent is refused, and then
nothing derived from it may be stored. A task is pending after a transient error, so a rerun retries it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from tiktok3k.cluster.actor_pool import map_unordered
from tiktok3k.cluster.ray_session import is_ray_connected
from tiktok3k.cluster.slurm import SlurmOptions
from tiktok3k.cluster.task_log import TaskLog
from tiktok3k.cluster.tasks import ExecutorOptions, HeartbeatCallback, Worker, WorkerResources
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.diagnostics.progress import create_progress_bar
from tiktok3k.errors import require
from tiktok3k.formatting import format_count, strip_control_characters
from tiktok3k.options import format_flags

MAX_SMALL_JOB_TOTALS = {"video": 32, "clip": 32, "frame": 15_000}
"""By `Stage.unit`: the largest job that runs without Ray."""
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
"""The device files of NVIDIA GPUs, AMD GPUs and Windows Subsystem for Linux."""
_DEFAULT_JOB_CPU_COUNT = 8
_MAX_REPORTED_REASON_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class Stage[T]:
    """Defines how to process tasks of type `T`, each of which reads one source.

    It is pickled to the workers, so its callables should hold little data.
    """

    name: str
    """The name of the command, which prefixes the timings file."""
    description: str
    """The label of the progress bar."""
    unit: Literal["frame", "video", "clip"]
    """What the progress bar counts: the workers' per-frame heartbeats for "frame", and otherwise tasks."""
    resources: WorkerResources
    create_worker: Callable[[], Worker[T]]
    get_key: Callable[[T], str]
    """Identifies a task in logs and in the result of `run_stage`."""
    is_withdrawn: Callable[[T], bool]
    """Returns whether the task's source is withdrawn."""
    delete_result: Callable[[T], object]
    write_failure: Callable[[T, str], object]


def run_stage[T](
    dataset: DatasetDirectory, stage: Stage[T], tasks: Iterable[T], total: int, executor: ExecutorOptions
) -> dict[str, str]:
    """Run `tasks` in worker processes, and return the reason for each key that is left pending.

    `total` is the expected number of `stage.unit`. `tasks` may block, and may yield more than expected.
    """
    pending, counts_frames = {}, stage.unit == "frame"

    def iter_counted_tasks() -> Iterator[T]:
        for task_count, task in enumerate(tasks, 1):
            progress.total = max(progress.total, task_count)
            yield task

    with (
        create_progress_bar(
            description=stage.description, unit=stage.unit, total=total, smoothing=0.05
        ) as progress,
        TaskLog(dataset, stage.name) as task_log,
    ):
        for outcome in map_unordered(
            partial(_WithdrawalCheckingWorker, stage),
            iter_counted_tasks(),
            stage.resources,
            executor,
            progress.update if counts_frames else lambda frame_count: None,
            should_use_ray(stage, total, executor),
        ):
            key, result = stage.get_key(outcome.item), outcome.result
            task_log.record_outcome(key, outcome)
            if result.status == "failed":
                stage.write_failure(outcome.item, result.reason)
            elif result.status == "pending":
                pending[key] = result.reason
            progress.update(0 if counts_frames else 1)
        if counts_frames and not pending:
            progress.update(total - progress.n)
        progress.total = progress.total if pending else progress.n
    return pending


def should_use_ray(stage: Stage[Any], total: int, executor: ExecutorOptions) -> bool:
    """Return whether the user requests Ray, the job is large, or there are GPUs to assign to its workers."""
    return bool(
        executor.use_ray
        or executor.ray_address
        or is_ray_connected()
        or total > MAX_SMALL_JOB_TOTALS[stage.unit]
        or (stage.resources.workers_per_gpu and any(Path(path).exists() for path in _GPU_DEVICE_FILES))
    )


def require_no_pending_tasks(pending: dict[str, str], noun: str) -> None:
    """Raise an error with the first few distinct reasons if `pending`, from `run_stage`, is not empty."""
    reasons = list(dict.fromkeys(map(strip_control_characters, pending.values())))[
        :_MAX_REPORTED_REASON_COUNT
    ]
    require(not pending, f"{format_count(len(pending), noun)} still pending: {'; '.join(reasons)}")


def submit_stage_job(
    dataset: DatasetDirectory,
    name: str,
    command: Sequence[str],
    slurm_options: SlurmOptions,
    executor: ExecutorOptions,
    gpu_count: int = 0,
) -> str:
    """Submit `python -m COMMAND...` with Ray across its nodes, and return the job id.

    The job requeues itself at its time limit. `gpu_count` is the default of `--gpus`.
    """
    executor.require_no_cluster()
    # The script adds the flags for Ray on several nodes, and a flag cannot be given twice.
    flags = {flag: value for flag, value in asdict(executor).items() if value and flag != "ray_nodes"}
    return slurm_options.submit_job(
        "stage.sbatch",
        [*command, *format_flags(flags)],
        dataset.jobs_directory / f"{name}-%j.log",
        slurm_options.cpus or _DEFAULT_JOB_CPU_COUNT,
        gpu_count if slurm_options.gpus is None else slurm_options.gpus,
        [f"--job-name=tiktok3k-{name}", f"--nodes={slurm_options.nodes}", "--mem-per-cpu=2500M"],
    )


class _WithdrawalCheckingWorker[T]:
    """Skips withdrawn sources, and deletes the result of one that is withdrawn while it is processed."""

    def __init__(self, stage: Stage[T]) -> None:
        self._stage, self._worker = stage, stage.create_worker()

    def __call__(self, task: T, heartbeat: HeartbeatCallback) -> None:
        if self._stage.is_withdrawn(task):
            return
        self._worker(task, heartbeat)
        if self._stage.is_withdrawn(task):  # `tiktok3k remove` may have run before the result was written
            self._stage.delete_result(task)
