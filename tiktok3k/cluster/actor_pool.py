"""Runs tasks in worker processes, so that an input which crashes or hangs native code fails only its task.

A task ends as "ok", as "failed" (an error in its input), or as "pending" (a transient error, so a rerun
retries it). A worker sends a heartbeat after each video frame, and is killed if it sends none for
`stall_timeout_s`.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from tiktok3k.cluster.backend import Backend, WorkerDiedError, WorkerOutOfMemoryError, WorkerProcess
from tiktok3k.cluster.ray_backend import open_ray_backend
from tiktok3k.cluster.tasks import ExecutorOptions, TaskOutcome, TaskResult, Worker, WorkerResources
from tiktok3k.diagnostics.logs import replay_logs

MAX_CRASH_COUNT = 3
"""A node failure looks like a worker crash, so a task fails only after this many crashes."""
MAX_CONSECUTIVE_ERRORS = 3
"""A worker is disabled after this many consecutive transient errors."""
_BUSY_POLL_INTERVAL_S = 0.5
_IDLE_POLL_INTERVAL_S = 0.05
_FIRST_TASK_POLL_INTERVAL_S = 0.01


def map_unordered[T](
    create_worker: Callable[[], Worker[T]],
    items: Iterable[T],
    resources: WorkerResources,
    executor: ExecutorOptions,
    on_frames: Callable[[int], object] = lambda frame_count: None,
    use_ray: bool = True,
) -> Iterator[TaskOutcome[T]]:
    """Yield one outcome for each of `items`, in order of completion. Nothing starts if there is no item.

    Args:
        create_worker: Called once in each worker process.
        items: May block, as downloads do, since a background thread reads it.
        resources: The memory, CPUs and GPU fraction of each worker.
        executor: The worker count, Ray address and timeout from the command line.
        on_frames: Called with the number of frames that were finished since its last call.
        use_ray: Whether the workers are Ray actors, or child processes.
    """
    queue = _TaskQueue(items)
    while queue.is_open() and not queue.tasks:
        time.sleep(_FIRST_TASK_POLL_INTERVAL_S)
    if queue.tasks:
        backend_context: AbstractContextManager[Backend[Any]]
        if use_ray:
            backend_context = open_ray_backend(create_worker, resources, executor)
        else:
            from tiktok3k.cluster.local_backend import open_local_backend  # it has optional dependencies

            backend_context = open_local_backend(create_worker, resources, executor)
        with backend_context as backend:
            stall_timeout_s = executor.stall_seconds or resources.stall_timeout_s
            yield from _WorkerPool[T](backend, stall_timeout_s, on_frames).run_tasks(queue)
    queue.reader_result.result()


@dataclass
class _Task[T]:
    item: T
    crash_count: int = 0


class _TaskQueue[T]:
    """Filled from `items` by a background thread."""

    def __init__(self, items: Iterable[T]) -> None:
        self.tasks: deque[_Task[T]] = deque()
        self.reader_result: Future[None] = Future()
        threading.Thread(target=self._read_items, args=(items,), daemon=True).start()

    def is_open(self) -> bool:
        return not self.reader_result.done()

    def _read_items(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                self.tasks.append(_Task(item))
            self.reader_result.set_result(None)
        except BaseException as error:
            self.reader_result.set_exception(error)


@dataclass(eq=False)
class _WorkerState[T]:
    """The main process's record of one worker process."""

    process: WorkerProcess
    is_busy: bool = True
    """Whether it is starting, or processing `task`."""
    task: _Task[T] | None = None
    frame_count: int = 0
    error_count: int = 0
    last_heartbeat_time: float = field(default_factory=time.monotonic)


class _WorkerPool[T]:
    def __init__(
        self, backend: Backend[Any], stall_timeout_s: float, on_frames: Callable[[int], object]
    ) -> None:
        self._backend, self._stall_timeout_s, self._on_frames = backend, stall_timeout_s, on_frames
        self._max_worker_count = backend.max_worker_count
        self._workers: list[_WorkerState[T]] = []
        self._last_error = TaskResult("pending")

    def run_tasks(self, queue: _TaskQueue[T]) -> Iterator[TaskOutcome[T]]:
        try:
            while queue.is_open() or queue.tasks or any(worker.task for worker in self._workers):
                self._assign_tasks(queue.tasks)
                while not self._max_worker_count and queue.tasks:
                    yield TaskOutcome(queue.tasks.popleft().item, self._last_error)
                finished_processes = self._wait_for_calls()
                for worker in list(self._workers):
                    if worker.process in finished_processes:
                        yield from self._collect_result(worker, queue.tasks)
                    elif worker.task and self._is_stalled(worker):
                        self._kill_worker(worker)
                        reason = f"it hung: no frame was finished in {self._stall_timeout_s:g} s"
                        yield TaskOutcome(worker.task.item, TaskResult("failed", reason))
        finally:
            for worker in list(self._workers):
                self._kill_worker(worker)

    def _assign_tasks(self, tasks: deque[_Task[T]]) -> None:
        for worker in self._workers:
            if not worker.is_busy and tasks:
                worker.task, worker.is_busy = tasks.popleft(), True
                worker.last_heartbeat_time = time.monotonic()
                worker.process.submit_item(worker.task.item)
        busy_count = sum(worker.task is not None for worker in self._workers)
        while len(self._workers) < min(self._max_worker_count, busy_count + len(tasks)):
            self._workers.append(_WorkerState(self._backend.start_process()))

    def _wait_for_calls(self) -> list[WorkerProcess]:
        if not (processes := [worker.process for worker in self._workers if worker.is_busy]):
            time.sleep(_IDLE_POLL_INTERVAL_S)
            return []
        has_idle_worker = len(processes) < len(self._workers)
        return self._backend.wait_for_calls(
            processes, _IDLE_POLL_INTERVAL_S if has_idle_worker else _BUSY_POLL_INTERVAL_S
        )

    def _collect_result(self, worker: _WorkerState[T], tasks: deque[_Task[T]]) -> Iterator[TaskOutcome[T]]:
        task, worker.task, worker.is_busy = worker.task, None, False
        try:
            result = worker.process.get_result()
        except WorkerDiedError as error:
            if task is None:
                self._disable_worker(worker, TaskResult("pending", f"a worker died while starting: {error}"))
                return
            self._kill_worker(worker)
            task.crash_count += 1
            if task.crash_count < MAX_CRASH_COUNT:
                tasks.append(task)
                return
            result = TaskResult("failed", f"it crashed the worker {MAX_CRASH_COUNT} times")
            if isinstance(error, WorkerOutOfMemoryError):
                result = TaskResult("pending", "the machine ran out of memory; try fewer --workers")
            yield TaskOutcome(task.item, result)
            return
        replay_logs(result.logs)
        worker.error_count = worker.error_count + 1 if result.status == "pending" else 0
        if worker.error_count >= MAX_CONSECUTIVE_ERRORS or (task is None and result.status != "ok"):
            self._disable_worker(worker, result)
        if task:
            yield TaskOutcome(task.item, result)

    def _is_stalled(self, worker: _WorkerState[T]) -> bool:
        if (frame_count := worker.process.poll_frame_count()) > worker.frame_count:
            self._on_frames(frame_count - worker.frame_count)
            worker.frame_count, worker.last_heartbeat_time = frame_count, time.monotonic()
        return time.monotonic() - worker.last_heartbeat_time > self._stall_timeout_s

    def _disable_worker(self, worker: _WorkerState[T], result: TaskResult) -> None:
        """Kill `worker` without replacing it."""
        self._kill_worker(worker)
        self._max_worker_count -= 1
        self._last_error = TaskResult("pending", result.reason, result.traceback)

    def _kill_worker(self, worker: _WorkerState[T]) -> None:
        self._workers.remove(worker)
        worker.process.kill_process()
