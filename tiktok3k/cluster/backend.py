"""The interface between the worker pool and its backends: Ray actors, or local child processes."""

from collections.abc import Sequence
from typing import Protocol

from tiktok3k.cluster.tasks import TaskResult


class WorkerDiedError(Exception):
    """A worker process ended during a call."""


class WorkerOutOfMemoryError(WorkerDiedError):
    """A worker process was killed to free memory."""


class WorkerProcess(Protocol):
    """A process that runs one call at a time. The first creates the worker, which processes the items."""

    def submit_item(self, item: object) -> None:
        """Start a call that processes `item`."""

    def get_result(self) -> TaskResult:
        """Return the result of the finished call, or raise `WorkerDiedError`."""

    def poll_frame_count(self) -> int:
        """Return the last known number of video frames that it has processed, without blocking."""

    def kill_process(self) -> None:
        """End the process, even if it hangs."""


class Backend[P: WorkerProcess](Protocol):
    """Starts the worker processes of one pool."""

    max_worker_count: int

    def start_process(self) -> P:
        """Start a process and its first call."""

    def wait_for_calls(self, processes: Sequence[P], timeout_s: float) -> list[P]:
        """Wait up to `timeout_s`, and return those of `processes` whose call has finished."""
