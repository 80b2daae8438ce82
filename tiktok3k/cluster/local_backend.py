"""Runs workers as child processes, which start several seconds sooner than Ray."""

import os
import pickle
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from tiktok3k.cluster.backend import WorkerDiedError
from tiktok3k.cluster.child_process import build_child_environment, build_module_command
from tiktok3k.cluster.ray_session import get_cpu_count
from tiktok3k.cluster.tasks import BYTES_PER_GIB, ExecutorOptions, TaskResult, Worker, WorkerResources
from tiktok3k.cluster.watchdog import kill_orphans

_WORKER_MODULE = "tiktok3k.cluster.local_worker"
_CGROUP_MEMORY_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class ChildProcess:
    """A `WorkerProcess` that runs `local_worker`. A call creates the worker or processes one item."""

    def __init__(self, create_worker: Callable[[], Worker[Any]]) -> None:
        message = cloudpickle.dumps(create_worker)
        self.connection, child_connection = Pipe()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `kill_process`)
        with child_connection:
            self._process = subprocess.Popen(
                build_module_command(_WORKER_MODULE, str(child_connection.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                env=build_child_environment(),
                pass_fds=[child_connection.fileno()],
                process_group=0,  # Ctrl-C reaches only the parent, so it does not count as a crash
            )
        self._frame_count, self._has_died = 0, False
        self._result: TaskResult | None = None
        self._send_message(message)

    def submit_item(self, item: object) -> None:
        """See `WorkerProcess`."""
        self._send_message(cloudpickle.dumps(item))

    def poll_call(self) -> bool:
        """Receive the queued messages, and return whether the call has finished."""
        try:
            while self._result is None and self.connection.poll():
                self._frame_count, self._result = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            self._has_died = True
        # The connection stays open after a crash if the worker has forked.
        return self._result is not None or self._has_died or self._process.poll() is not None

    def get_result(self) -> TaskResult:
        """See `WorkerProcess`."""
        self.poll_call()
        if self._result is None:
            self._stderr.seek(0)
            last_lines = self._stderr.read().decode(errors="replace").strip().splitlines()[-1:]
            raise WorkerDiedError("".join(last_lines) or "it wrote no error message")
        return self._result

    def poll_frame_count(self) -> int:
        """Return the last known number of video frames that the worker has processed."""
        self.poll_call()
        return self._frame_count

    def kill_process(self) -> None:
        """See `WorkerProcess`."""
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a zombie
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.connection.close()
        self._stderr.close()

    def _send_message(self, message: bytes) -> None:
        self._result = None
        with suppress(OSError):  # `poll_call` reports that the process has died
            self.connection.send_bytes(message)


class LocalBackend:
    """The `Backend` that uses the CPUs of this machine. It does not assign GPUs."""

    def __init__(self, create_worker: Callable[[], Worker[Any]], max_worker_count: int) -> None:
        self._create_worker, self.max_worker_count = create_worker, max_worker_count

    def start_process(self) -> ChildProcess:
        """See `Backend`."""
        return ChildProcess(self._create_worker)

    def wait_for_calls(self, processes: Sequence[ChildProcess], timeout_s: float) -> list[ChildProcess]:
        """See `Backend`."""
        deadline = time.monotonic() + timeout_s
        while (
            not (finished := [child for child in processes if child.poll_call()])
            and time.monotonic() < deadline
        ):
            wait([process.connection for process in processes], max(deadline - time.monotonic(), 0))
        return finished


@contextmanager
def open_local_backend(
    create_worker: Callable[[], Worker[Any]], resources: WorkerResources, executor: ExecutorOptions
) -> Iterator[LocalBackend]:
    """Yield a backend whose processes are killed if this process dies."""
    worker_count = min(
        get_cpu_count(), int(_read_available_memory_bytes() / BYTES_PER_GIB / resources.memory_gb)
    )
    with kill_orphans():
        yield LocalBackend(create_worker, executor.workers or max(worker_count, 1))


def _read_available_memory_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_MEMORY_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # without a limit, the file contains "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)
