"""The options and results of tasks in a worker pool, and the code that runs a task in a worker process."""

import gc
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tiktok3k.diagnostics.logs import LogEntry, capture_logs
from tiktok3k.diagnostics.timing import pop_section_seconds, time_section
from tiktok3k.errors import InputError, Tiktok3kError, require
from tiktok3k.options import group_options, require_positive

HeartbeatCallback = Callable[[], None]
"""Called after each video frame. It advances the progress bar and resets the timeout for a hung worker."""
type Worker[T] = Callable[[T, HeartbeatCallback], None]
"""Processes one item and stores its result."""
TaskStatus = Literal["ok", "failed", "pending"]
BYTES_PER_GIB = 2**30


@group_options("Workers")
@dataclass(frozen=True, kw_only=True)
class ExecutorOptions:
    """The flags that set the number of worker processes and where they run."""

    workers: int | None = None
    """The number of worker processes. By default, as many as the cores, memory and GPUs allow."""
    use_ray: bool = False
    """Start Ray even for a small job, which otherwise runs in child processes."""
    ray_address: str | None = None
    """Join this Ray cluster instead of starting a local one. Its nodes must share the file system."""
    ray_nodes: int = 1
    """Wait up to 5 minutes for this many nodes to join that cluster."""
    stall_seconds: float | None = None
    """A task fails when it finishes no frame for this long. Default: 300, or 1800 for Sapiens models."""

    def __post_init__(self) -> None:
        require_positive(workers=self.workers, stall_seconds=self.stall_seconds)

    def require_no_cluster(self) -> None:
        """Raise if these options name a Ray cluster, which conflicts with `--slurm`."""
        require(
            not self.ray_address and self.ray_nodes == 1,
            "--slurm starts its own Ray cluster; omit --ray-address and --ray-nodes",
        )


@dataclass(frozen=True)
class WorkerResources:
    """What one worker process needs."""

    memory_gb: float
    workers_per_gpu: int = 0
    """0 for a worker that uses no GPU."""
    cpu_count: int = 1
    """The CPUs to reserve. It is reduced if the nodes have too few."""
    stall_timeout_s: float = 300
    """The default of `--stall-seconds`."""


@dataclass(frozen=True)
class TaskResult:
    """How one task ended."""

    status: TaskStatus
    """`failed` is an error in the input. `pending` is a transient error, so a rerun tries again."""
    reason: str = ""
    traceback: str = ""
    """Set for an unexpected exception: one that is not a `Tiktok3kError`."""
    section_seconds: dict[str, float] = field(default_factory=dict)
    """The time spent in each timed section, such as `decode`."""
    logs: list[LogEntry] = field(default_factory=list)


@dataclass(frozen=True)
class TaskOutcome[T]:
    """An item with its result."""

    item: T
    result: TaskResult


class WorkerHost:
    """Holds the worker inside a worker process, and counts its heartbeats."""

    _worker: Worker[Any]

    def __init__(self) -> None:
        self._frame_count = 0

    def start_worker(self, create_worker: Callable[[], Worker[Any]]) -> TaskResult:
        """Create the worker."""
        gc.disable()  # imports create many objects, nearly all of which stay alive
        result = run_task(lambda: setattr(self, "_worker", create_worker()))
        gc.freeze()
        gc.enable()
        return result

    def process_item(self, item: object) -> TaskResult:
        """Run the worker on `item`."""
        return run_task(lambda: self._worker(item, self._count_frame))

    def get_frame_count(self) -> int:
        """Return the number of heartbeats so far."""
        return self._frame_count

    def _count_frame(self) -> None:
        self._frame_count += 1


def run_task(action: Callable[[], object]) -> TaskResult:
    """Run `action` in a worker process, and classify its error if it raises one."""
    pop_section_seconds()
    with capture_logs() as logs:
        try:
            with time_section("total"):
                action()
            result = TaskResult("ok")
        except InputError as error:
            result = TaskResult("failed", str(error))
        except Tiktok3kError as error:
            result = TaskResult("pending", str(error))
        except Exception as error:
            reason = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
            result = TaskResult("pending", reason, traceback.format_exc())
    return replace(result, section_seconds=pop_section_seconds(), logs=logs)
