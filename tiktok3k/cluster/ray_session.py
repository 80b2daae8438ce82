"""Joins a Ray cluster, or starts a local one that listens on loopback and makes no outbound connection."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

from tiktok3k.errors import Tiktok3kError

DISABLE_TELEMETRY_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
OBJECT_STORE_BYTES = 100 * 2**20
"""Tasks exchange only small records, since their results are files."""
_LOCAL_INSTANCE_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this puts Linux on loopback too
    "RAY_AUTH_MODE": "token",  # other users of a shared machine can reach loopback
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
_MAX_TEMP_PATH_LENGTH = 25
"""Ray's sockets are nested deep in the temporary directory, and a socket's path has at most 103 bytes."""


def get_cpu_count() -> int:
    """Return the number of usable CPUs. Ray's own count ignores the limits of Slurm and `taskset`."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpu_count, int(os.environ.get("SLURM_CPUS_PER_TASK", cpu_count)))


@contextmanager
def open_ray_session(address: str | None, cpu_count: int) -> Iterator[ModuleType]:
    """Yield the `ray` module, connected. An existing connection is reused and left open."""
    with ExitStack() as stack:
        stack.enter_context(_set_environment(DISABLE_TELEMETRY_ENV))
        if not (address or is_ray_connected()):
            stack.enter_context(_set_environment(_LOCAL_INSTANCE_ENV))
        import ray  # reads the environment on import

        from tiktok3k.cluster.watchdog import kill_orphans

        if not ray.is_initialized():
            log_options = {"log_to_driver": False, "logging_level": logging.ERROR}
            if address:
                try:
                    ray.init(address, **log_options)
                except ConnectionError as error:
                    raise Tiktok3kError(f"cannot join the Ray cluster at {address}: {error}") from error
            else:
                home_directory = stack.enter_context(create_temporary_home())
                stack.enter_context(kill_orphans())
                with _set_environment({"PYTHONUSERBASE": site.getuserbase(), "HOME": home_directory}):
                    try:
                        ray.init(
                            "local",
                            num_cpus=cpu_count,
                            include_dashboard=False,
                            object_store_memory=OBJECT_STORE_BYTES,
                            _node_ip_address="127.0.0.1",
                            _temp_dir=home_directory,
                            **log_options,
                        )
                    except Exception as error:  # Ray raises the base class
                        raise Tiktok3kError(
                            f"Ray did not start; check free space in {Path(home_directory).parent}: {error}"
                        ) from error
            stack.callback(ray.shutdown)
        yield ray


@contextmanager
def create_temporary_home() -> Iterator[str]:
    """Yield a HOME for Ray's head, which probes cloud metadata addresses if HOME has no cluster config."""
    parent = None if len(tempfile.gettempdir()) <= _MAX_TEMP_PATH_LENGTH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True) as home_directory:
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        yield home_directory


def is_ray_connected() -> bool:
    """Return whether this process has a Ray session, without importing Ray."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def _set_environment(values: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(previous)
