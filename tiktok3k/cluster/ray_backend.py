"""Runs workers as Ray actors, on a new local Ray instance or on the user's cluster."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from tiktok3k.cluster.backend import WorkerDiedError, WorkerOutOfMemoryError
from tiktok3k.cluster.ray_session import get_cpu_count, open_ray_session
from tiktok3k.cluster.tasks import (
    BYTES_PER_GIB,
    ExecutorOptions,
    TaskResult,
    Worker,
    WorkerHost,
    WorkerResources,
)

_NODE_TIMEOUT_S = 300
_NODE_POLL_INTERVAL_S = 0.2


class _Actor(WorkerHost):
    """One thread processes items, and another reports the count of processed frames as a heartbeat."""

    def __init__(self, home_directory: str | None) -> None:
        super().__init__()
        if home_directory and Path(home_directory).is_dir():  # Ray itself runs with a temporary HOME
            os.environ["HOME"] = home_directory


class ActorProcess:
    """The `WorkerProcess` of one actor."""

    def __init__(self, ray: ModuleType, actor: Any, create_worker: Callable[[], Worker[Any]]) -> None:
        self._ray, self._actor = ray, actor
        self.call_ref = actor.start_worker.remote(create_worker)
        self._frame_count_ref: Any = None
        self._frame_count = 0

    def submit_item(self, item: object) -> None:
        """See `WorkerProcess`."""
        self.call_ref = self._actor.process_item.remote(item)

    def get_result(self) -> TaskResult:
        """See `WorkerProcess`."""
        try:
            return self._ray.get(self.call_ref)
        except self._ray.exceptions.OutOfMemoryError as error:
            raise WorkerOutOfMemoryError(str(error)) from error
        except self._ray.exceptions.RayError as error:
            raise WorkerDiedError(str(error)) from error

    def poll_frame_count(self) -> int:
        """See `WorkerProcess`."""
        if self._frame_count_ref and self._ray.wait([self._frame_count_ref], timeout=0)[0]:
            with suppress(self._ray.exceptions.RayError):  # the running call reports the actor's death
                self._frame_count = self._ray.get(self._frame_count_ref)
            self._frame_count_ref = None
        self._frame_count_ref = self._frame_count_ref or self._actor.get_frame_count.remote()
        return self._frame_count

    def kill_process(self) -> None:
        """See `WorkerProcess`."""
        self._ray.kill(self._actor)


class RayBackend:
    """The `Backend` that distributes actors over the CPUs, memory and GPUs of the live nodes."""

    def __init__(
        self,
        ray: ModuleType,
        create_worker: Callable[[], Worker[Any]],
        resources: WorkerResources,
        executor: ExecutorOptions,
    ) -> None:
        self._ray, self._create_worker = ray, create_worker
        gpu_count = ray.cluster_resources().get("GPU", 0) if resources.workers_per_gpu else 0
        self.max_worker_count = executor.workers or _compute_max_workers(
            ray.nodes(), resources if gpu_count else WorkerResources(resources.memory_gb)
        )
        gpu_fraction = 0.0
        if gpu_count:
            gpu_fraction = 1 / max(resources.workers_per_gpu, math.ceil(self.max_worker_count / gpu_count))
        cpu_count = _compute_worker_cpus(ray.nodes(), resources.cpu_count, gpu_fraction)
        self._actor_class = ray.remote(num_cpus=cpu_count, num_gpus=gpu_fraction, max_concurrency=2)(_Actor)

    def start_process(self) -> ActorProcess:
        """See `Backend`."""
        return ActorProcess(self._ray, self._actor_class.remote(os.environ.get("HOME")), self._create_worker)

    def wait_for_calls(self, processes: Sequence[ActorProcess], timeout_s: float) -> list[ActorProcess]:
        """See `Backend`."""
        finished_refs, _ = self._ray.wait([process.call_ref for process in processes], timeout=timeout_s)
        return [process for process in processes if process.call_ref in finished_refs]


@contextmanager
def open_ray_backend(
    create_worker: Callable[[], Worker[Any]], resources: WorkerResources, executor: ExecutorOptions
) -> Iterator[RayBackend]:
    """Start or join Ray, and wait for `executor.ray_nodes` nodes."""
    with open_ray_session(executor.ray_address, max(get_cpu_count(), executor.workers or 0)) as ray:
        deadline = time.monotonic() + _NODE_TIMEOUT_S
        while sum(node["Alive"] for node in ray.nodes()) < executor.ray_nodes and time.monotonic() < deadline:
            time.sleep(_NODE_POLL_INTERVAL_S)
        yield RayBackend(ray, create_worker, resources, executor)


def _compute_max_workers(nodes: list[dict[str, Any]], resources: WorkerResources) -> int:
    worker_count = 0
    for available in (node["Resources"] for node in nodes if node["Alive"]):
        limits = [available.get("CPU", 0), available.get("memory", 0) / BYTES_PER_GIB / resources.memory_gb]
        if resources.workers_per_gpu:
            limits.append(available.get("GPU", 0) * resources.workers_per_gpu)
        worker_count += int(min(limits))
    return max(1, worker_count)


def _compute_worker_cpus(nodes: list[dict[str, Any]], cpu_count: int, gpu_fraction: float) -> int:
    """Return the CPUs per worker: `cpu_count`, reduced until every GPU node can run all its workers."""
    gpu_nodes = [node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("GPU")]
    available = [int(node.get("CPU", 0) / node["GPU"] * gpu_fraction) for node in gpu_nodes]
    return max(1, min([cpu_count, *available])) if gpu_fraction else 1
