"""Two Ray nodes in two network namespaces, connected only to each other by a veth pair."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support import (
    SYNTHETIC_FLAGS,
    TIKTOK3K,
    kill_tree,
    read_clip_rows,
    read_source_rows,
    skip_without_programs,
    wait_until,
)

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def build_nsenter_prefix(namespace_process):
    return ["nsenter", f"--net=/proc/{namespace_process.pid}/ns/net"]


def list_active_workers(node):
    """List the (process, video path) of each worker of `node` that has a video open."""
    workers = []
    with suppress(psutil.Error):
        for worker in node.children(recursive=True):
            workers += [(worker, file.path) for file in worker.open_files() if file.path.endswith(".mp4")]
    return workers


@skip_without_programs("nsenter", "ip")
def test_ingest_tolerates_a_worker_crash_a_stalled_decode_and_a_node_failure(
    namespaces, manifest, ingested_dataset, tmp_path
):
    processes = namespace_processes = [psutil.Popen(["unshare", "-n", "sleep", "600"]) for _ in ADDRESSES]
    try:
        wait_until(
            lambda: all(namespace_process.name() == "sleep" for namespace_process in namespace_processes)
        )
        add_veth_pair = f"ip link add veth0 type veth peer veth0 netns {namespace_processes[1].pid}".split()
        subprocess.run([*build_nsenter_prefix(namespace_processes[0]), *add_veth_pair], check=True)
        command = [
            *TIKTOK3K,
            "ingest",
            manifest,
            "--dataset",
            dataset_directory := tmp_path / "dataset",
            "--stall-seconds=8",
            *SYNTHETIC_FLAGS,
        ]
        nodes = []
        for rank, (namespace_process, address) in enumerate(zip(namespace_processes, ADDRESSES, strict=True)):
            setup_script = f"ip link set lo up; ip address add {address}/24 dev veth0; ip link set veth0 up"
            subprocess.run([*build_nsenter_prefix(namespace_process), "sh", "-ec", setup_script], check=True)
            node_flags = [
                f"--rendezvous-directory={tmp_path / 'meeting'}",
                f"--rank={rank}",
                "--node-count=2",
                f"--ip={address}",
            ]
            environment = {
                "SLURM_CPUS_PER_TASK": "1",
                "RAY_health_check_period_ms": "500",
                "RAY_health_check_failure_threshold": "3",
            }
            node_command = [
                *build_nsenter_prefix(namespace_process),
                sys.executable,
                "-m",
                "tiktok3k.cluster.node",
                *node_flags,
                "--",
                *command,
            ]
            nodes.append(psutil.Popen(node_command, env=os.environ | environment))
        processes = namespace_processes + nodes
        wait_until(lambda: list_active_workers(nodes[1]), interval_s=0.1)
        kill_tree(nodes[1])
        crashed_worker, _ = wait_until(lambda: list_active_workers(nodes[0]), interval_s=0.1)[0]
        crashed_worker.kill()
        stalled_worker, video_path = wait_until(
            lambda: [pair for pair in list_active_workers(nodes[0]) if pair[0] != crashed_worker],
            interval_s=0.1,
        )[0]
        stalled_worker.suspend()
        assert nodes[0].wait(200) == 0
    finally:
        for process in processes:
            with suppress(psutil.Error):
                kill_tree(process)
    [failed_source] = [
        source for source in read_source_rows(dataset_directory) if source["file"] == video_path
    ]
    assert "hung" in failed_source["reason"]
    assert read_clip_rows(dataset_directory) == [
        clip for clip in read_clip_rows(ingested_dataset) if clip["source_id"] != failed_source["source_id"]
    ]
