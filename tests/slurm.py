"""A private Slurm cluster on loopback. As a program, it runs one command on two nodes."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support import kill_tree, wait_until


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _build_config(directory, nodes):
    host = socket.gethostname().partition(".")[0]
    return {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": _find_free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "AuthInfo": f"socket={directory}/munge,cred_expire=5",  # a requeued job waits for this
        "StateSaveLocation": directory,
        "SlurmdSpoolDir": directory / "spool-%n",
        "SlurmctldPidFile": directory / "control.pid",
        "SlurmdPidFile": directory / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",
        "ReturnToService": 2,
        "MaxArraySize": 2,
        "KillWait": 2,
        "NodeName": "\nNodeName=".join(
            f"{node} NodeHostname={host} NodeAddr=127.0.0.1 Port={_find_free_port()} CPUs=2 RealMemory=20000"
            for node in nodes
        ),
        "PartitionName": "main Nodes=ALL Default=YES",
    }


def run_slurm_command(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout


@contextmanager
def start_local_slurm(nodes=("first",)):
    with tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as name:
        (directory := Path(name)).chmod(0o755)
        (directory / "slurm.conf").write_text(
            "".join(f"{key}={value}\n" for key, value in _build_config(directory, nodes).items())
        )
        (directory / "key").write_bytes(os.urandom(64))
        (directory / "key").chmod(0o600)
        os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
        files = [f"--{kind}-file={directory}/{kind}" for kind in ("key", "pid", "seed")]
        redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        daemons = [
            psutil.Popen(
                ["munged", "--foreground", "--force", f"--socket={directory}/munge", *files], **redirections
            )
        ]
        try:
            wait_until((directory / "munge").exists, 20)
            programs = [["slurmctld"], *(["slurmd", "-N", node] for node in nodes)]
            daemons += [psutil.Popen([*program, "-D"], **redirections) for program in programs]
            wait_until(
                lambda: (
                    run_slurm_command("sinfo", "--Node", "-h", "-o", "%t").split() == ["idle"] * len(nodes)
                ),
                40,
            )
            yield
        finally:
            run_slurm_command("scancel", "--partition=main", "--signal=KILL", "--full")
            for daemon in reversed(daemons):
                kill_tree(daemon)
            del os.environ["SLURM_CONF"]


if __name__ == "__main__":
    with start_local_slurm(["first", "second"]):
        subprocess.run(sys.argv[1:], check=True)
        wait_until(lambda: not run_slurm_command("squeue", "-h"), 200, interval_s=0.5)
