"""One node of a Ray cluster that lasts for one command. `slurm/stage.sbatch` runs this on every node.

The cluster has its own ports and authentication token, and kills only its own processes.
"""

import json
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tiktok3k.cli import run_command
from tiktok3k.cluster.ray_session import (
    DISABLE_TELEMETRY_ENV,
    OBJECT_STORE_BYTES,
    create_temporary_home,
    get_cpu_count,
)
from tiktok3k.cluster.watchdog import kill_orphans
from tiktok3k.errors import require
from tiktok3k.storage.atomic import read_json, write_atomically

_STARTUP_TIMEOUT_S = 300
_STARTUP_POLL_INTERVAL_S = 0.2
_SHUTDOWN_POLL_INTERVAL_S = 0.5
_SIGTERM_EXIT_CODE = 128 + signal.SIGTERM  # the shell's convention


def run_node(
    *command: Annotated[str, Parameter(allow_leading_hyphen=True)],
    rendezvous_directory: Path,
    rank: int,
    node_count: int,
    ip: str | None = None,
) -> int:
    """Start Ray on this node. The node of rank 0 is the head, and also runs COMMAND with `--ray-address`.

    Args:
        command: A command that takes `--ray-address` and `--ray-nodes`.
        rendezvous_directory: A new directory on shared storage, where the head publishes its address.
        rank: This node's index.
        node_count: The number of nodes that COMMAND waits for.
        ip: This node's address. By default, that of its host name.
    """
    ip = ip or socket.gethostbyname(socket.gethostname())
    head_info_path = rendezvous_directory / "head.json"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(_SIGTERM_EXIT_CODE))
    if rank != 0:
        _wait_until(head_info_path.exists, "the head node")
        head_info = read_json(head_info_path)
        with _start_ray(ip, head_info["token"], f"--address={head_info['address']}") as ray_process:
            while head_info_path.exists() and ray_process.poll() is None:
                time.sleep(_SHUTDOWN_POLL_INTERVAL_S)
            # The head deletes the file before it stops Ray, which stops this node too.
            require(
                ray_process.poll() is None or not head_info_path.exists(),
                f"Ray exited with status {ray_process.returncode} on the node of rank {rank}, "
                "before the head",
            )
        return 0
    with socket.create_server((ip, 0)) as server:
        port, token = server.getsockname()[1], secrets.token_hex(32)
    rendezvous_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _start_ray(ip, token, "--head", f"--port={port}", "--include-dashboard=false") as ray_process:
        try:
            _wait_until(lambda: ray_process.poll() is not None or _is_listening(ip, port), "Ray")
            require(
                ray_process.poll() is None,
                f"Ray's head exited with status {ray_process.returncode} while starting",
            )
            with write_atomically(head_info_path) as temporary_path:
                temporary_path.write_text(json.dumps({"address": f"{ip}:{port}", "token": token}))
            ray_flags = [f"--ray-address={ip}:{port}", f"--ray-nodes={node_count}"]
            return subprocess.call([*command, *ray_flags], env=_build_environment(token))
        finally:
            head_info_path.unlink(missing_ok=True)


@contextmanager
def _start_ray(ip: str, token: str, *options: str) -> Iterator["subprocess.Popen[bytes]"]:
    with create_temporary_home() as home_directory, kill_orphans():
        command = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            # Ray 2.61 still looks up the route to 8.8.8.8, by a UDP `connect` that sends no packet.
            f"--node-ip-address={ip}",
            f"--num-cpus={get_cpu_count()}",
            f"--object-store-memory={OBJECT_STORE_BYTES}",
            *options,
        ]
        environment = {
            **_build_environment(token),
            "HOME": home_directory,
            "RAY_TMPDIR": home_directory,
            "PYTHONUSERBASE": site.getuserbase(),
        }
        ray_process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, process_group=0)
        try:
            yield ray_process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(ray_process.pid, signal.SIGKILL)
            ray_process.wait()


def _build_environment(token: str) -> dict[str, str]:
    return {**os.environ, **DISABLE_TELEMETRY_ENV, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}


def _is_listening(ip: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((ip, port)) == 0


def _wait_until(is_ready: Callable[[], bool], description: str) -> None:
    deadline = time.monotonic() + _STARTUP_TIMEOUT_S
    while not is_ready():
        require(time.monotonic() < deadline, f"{description} did not start within {_STARTUP_TIMEOUT_S} s")
        time.sleep(_STARTUP_POLL_INTERVAL_S)


if __name__ == "__main__":
    run_command("python -m tiktok3k.cluster.node", run_node)
