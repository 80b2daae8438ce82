import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace

import psutil
import pytest

from tests.support import SYNTHETIC_FLAGS, read_clip_rows, run_cli, skip_without_programs, wait_until
from tiktok3k.cluster import node, stage
from tiktok3k.cluster.actor_pool import map_unordered
from tiktok3k.cluster.tasks import ExecutorOptions, WorkerResources
from tiktok3k.errors import InputError, Tiktok3kError
from tiktok3k.prefetch import prefetch_items


@pytest.mark.parametrize("use_ray", [False, True], ids=["local", "ray"])
def test_map_unordered_isolates_each_error_to_its_item(use_ray):
    def create_worker():
        def process_item(item, heartbeat):
            if item == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if item == "hang":
                time.sleep(600)
            for _ in range(10 * (item == "slow")):
                time.sleep(0.4)
                heartbeat()
            if error := {"bad": InputError("no video"), "quota": OSError("disk full")}.get(item):
                raise error

        return process_item

    items = ["hang", "slow", "crash", "bad", "quota", "fine"]
    outcomes = {
        o.item: o.result
        for o in map_unordered(
            create_worker,
            items,
            WorkerResources(0.1),
            ExecutorOptions(workers=3, stall_seconds=3),
            use_ray=use_ray,
        )
    }
    assert [outcomes[item].status for item in items] == ["failed", "ok", "failed", "failed", "pending", "ok"]
    assert "hung" in outcomes["hang"].reason
    assert "crashed" in outcomes["crash"].reason


def test_local_worker_that_dies_while_starting_leaves_its_items_pending():
    def create_worker():
        os.write(2, b"missing library\n")
        os._exit(1)

    outcomes = list(
        map_unordered(create_worker, [1, 2], WorkerResources(0.1), ExecutorOptions(workers=1), use_ray=False)
    )
    assert [(outcome.result.status, outcome.result.reason) for outcome in outcomes] == [
        ("pending", "a worker died while starting: missing library")
    ] * 2


def test_only_small_jobs_without_gpus_or_ray_flags_skip_ray(monkeypatch, tmp_path):
    def should_use_ray(total, workers_per_gpu=0, **options):
        resources = WorkerResources(1, workers_per_gpu)
        return stage.should_use_ray(
            SimpleNamespace(unit="video", resources=resources), total, ExecutorOptions(**options)
        )

    monkeypatch.setattr(stage, "_GPU_DEVICE_FILES", [device := tmp_path / "device"])
    assert not should_use_ray(32, workers_per_gpu=1)
    assert should_use_ray(33)
    assert should_use_ray(1, use_ray=True)
    assert should_use_ray(1, ray_address="127.0.0.1:1")
    device.touch()
    assert (should_use_ray(1), should_use_ray(1, workers_per_gpu=1)) == (False, True)


@pytest.mark.parametrize("has_head_finished", [False, True])
def test_worker_node_fails_only_if_its_ray_exits_before_the_head(monkeypatch, tmp_path, has_head_finished):
    @contextmanager
    def start_failing_process(*_):
        process = subprocess.Popen(["sh", "-c", "exit 3"])
        process.wait()
        if has_head_finished:
            (tmp_path / "head.json").unlink()
        yield process

    (tmp_path / "head.json").write_text('{"address": "127.0.0.1:1", "token": "t"}')
    monkeypatch.setattr(node, "_start_ray", start_failing_process)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with nullcontext() if has_head_finished else pytest.raises(Tiktok3kError, match="status 3"):
        assert node.run_node(rendezvous_directory=tmp_path, rank=1, node_count=2, ip="127.0.0.1") == 0


@pytest.mark.parametrize("use_ray", [False, True], ids=["local", "ray"])
def test_no_process_outlives_a_killed_driver(tmp_path, use_ray):
    script = f"""
import pathlib, time
from tiktok3k.cluster.actor_pool import map_unordered
from tiktok3k.cluster.tasks import ExecutorOptions, WorkerResources
def run_forever(item, heartbeat):
    time.sleep(1)  # the watchdog's poll interval
    pathlib.Path({str(tmp_path / "started")!r}).touch()
    time.sleep(600)
list(map_unordered(lambda: run_forever, [0], WorkerResources(0.1), ExecutorOptions(), use_ray={use_ray}))
"""
    driver = psutil.Popen([sys.executable, "-c", script])
    wait_until((tmp_path / "started").exists)
    descendants = driver.children(recursive=True)
    driver.kill()
    driver.wait()
    assert len(descendants) > (4 if use_ray else 1)

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, descendants)), timeout_s=10)


def test_map_unordered_does_not_import_ray_without_items(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert list(map_unordered(dict, [], WorkerResources(1), ExecutorOptions())) == []


def test_prefetch_items_keeps_order():
    assert list(prefetch_items(range(50), 3)) == list(range(50))


@skip_without_programs("unshare", "strace", "ip")
def test_ray_stays_on_loopback(manifest, tmp_path, namespaces):
    """The namespace has no route, so an outbound connection shows in the trace and reaches no host."""
    trace = tmp_path / "trace"
    calls = "connect,sendto,sendmsg,sendmmsg,bind"
    traced = f'ip link set lo up && exec strace -f --seccomp-bpf -qq -e trace={calls} -o "$0" "$@"'
    run_cli(
        "ingest",
        manifest.with_name("third.mp4"),
        "--dataset",
        tmp_path / "d",
        "--use-ray",
        *SYNTHETIC_FLAGS,
        command_prefix=["unshare", "-n", "sh", "-c", traced, trace],
    )
    addresses = set(
        re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text(errors="replace"))
    )
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert len(read_clip_rows(tmp_path / "d", kept=True)) == 1
