import errno
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from annotate.jobs.slurm_array import partition_by_frame_count
from tests.ground_truth import write_dataset
from tests.slurm import run_slurm_command, start_local_slurm
from tests.support import (
    SYNTHETIC_FLAGS,
    read_clip_rows,
    read_samples,
    run_cli,
    serve_directory,
    skip_without_programs,
    wait_until,
)
from tests.training.helpers import TINY_FLAGS, TINY_OVERRIDES, read_losses
from tiktok3k.cluster.slurm import SCRIPTS_DIRECTORY, SlurmOptions
from training.config import TrainingConfig
from training.train import run_train


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid():
        pytest.skip("Slurm's daemons need root")
    with start_local_slurm():
        yield


def wait_until_queue_empty():
    """A requeued job must wait until its old credential expires, or slurmd may refuse to launch it."""
    wait_until(lambda: not run_slurm_command("squeue", "-h"), 200, interval_s=0.5)


@contextmanager
def limit_disk_space(directory):
    """Mount a 1 MB file system on `directory`, with the same files."""
    files = {path: path.read_bytes() for path in directory.iterdir()}
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", directory]).returncode:
        pytest.skip("needs the right to mount")
    try:
        for path, content in files.items():
            path.write_bytes(content)
        yield errno.ENOSPC
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def submit_command(*arguments):
    return re.search(r"job (\d+)", run_cli(*arguments, "--slurm"))[1]


@skip_without_programs("slurmctld", "slurmd", "munged")
def test_offline_pipeline_survives_cancel_requeue_duplicate_jobs_and_a_full_disk(
    slurm, manifest, annotated_dataset, tmp_path
):
    run_cli("models", "ingest")
    assert "loaded" in run_cli("models", "--annotator", "lite", "--check")
    dataset, url_manifest = tmp_path / "data set", tmp_path / "links.csv"
    with serve_directory(manifest.parent) as server:
        url_manifest.write_text(
            re.sub(r"(\w+\.mp4)", rf"{server.url}/\1", manifest.read_text().partition("duo")[0])
        )
        run_cli("ingest", url_manifest, "--dataset", dataset, "--download-only")
    submit_command("ingest", url_manifest, "--dataset", dataset, "--offline", "--cpus", 2, *SYNTHETIC_FLAGS)
    wait_until_queue_empty()
    assert [clip["clip_id"] for clip in read_clip_rows(dataset)] == [
        clip["clip_id"] for clip in read_clip_rows(annotated_dataset, True)
    ]

    def get_sample_times():
        return {path.name: path.stat().st_mtime_ns for path in dataset.glob("annotations/*.zip")}

    job = submit_command("annotate", dataset, "--annotator", "lite", "--cpus", 1, "--time", "1")
    [plan] = dataset.glob("jobs/annotate-*")
    assert "still annotating" in run_cli("annotate", dataset, "--slurm", expected_status=1)
    run_slurm_command("scancel", int(job) + 1)
    run_slurm_command("scancel", job)
    wait_until_queue_empty()
    assert "ended early" in run_cli("status", dataset)

    sbatch_command = [
        "sbatch",
        "--parsable",
        "--array=0",
        f"--output={plan}/task-%a.log",
        SCRIPTS_DIRECTORY / "annotate.sbatch",
        plan,
    ]
    python = {**os.environ, "TIKTOK3K_PYTHON": sys.executable}
    with limit_disk_space(dataset / "annotations") as error_number:
        subprocess.run(sbatch_command, env=python, check=True)
        wait_until_queue_empty()
        assert {path.name for path in (dataset / "annotations").iterdir()} == {"annotator.json"}
        assert f"task 0 failed: [Errno {error_number}]" in run_cli("status", dataset)

    job = subprocess.run(
        sbatch_command, env=python, check=True, capture_output=True, text=True
    ).stdout.strip()
    first = wait_until(get_sample_times)
    run_slurm_command("scancel", "--batch", "--signal=USR1", job)
    subprocess.run(sbatch_command, env=python, check=True)
    wait_until(lambda: "Restarts=1" in run_slurm_command("scontrol", "show", "job", job), interval_s=0.3)
    wait_until_queue_empty()
    assert first.items() < get_sample_times().items()
    subprocess.run(
        ["sbatch", f"--output={plan}/pack.log", SCRIPTS_DIRECTORY / "pack.sbatch", dataset],
        env=python,
        check=True,
    )
    wait_until_queue_empty()

    def read_maps(directory):
        return {key: sample | {"json": None} for key, sample in read_samples(directory).items()}

    assert read_maps(dataset) == read_maps(annotated_dataset)


def write_script(path, body):
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
    return path


@skip_without_programs("slurmctld", "slurmd", "munged")
def test_two_ranks_that_exit_a_second_apart_requeue_to_the_same_losses(slurm, tmp_path):
    write_dataset(dataset := tmp_path / "dataset", {1: 20})
    python = write_script(tmp_path / "python", f'"{sys.executable}" "$@"; code=$?; sleep "$RANK"; exit $code')
    options = ["--sbatch=--ntasks-per-node=2", f"--sbatch=--export=ALL,TIKTOK3K_PYTHON={python}", "--cpus=1"]
    job = submit_command(
        "train", dataset, "--out", run := tmp_path / "run", *TINY_FLAGS, "--steps=20", *options
    )
    assert "MinMemoryNode=3G" in run_slurm_command("scontrol", "show", "job", job)
    wait_until(lambda: len(read_losses(run)) > 2)
    run_slurm_command("scancel", "--batch", "--signal=USR1", job)
    wait_until_queue_empty()
    job_fields = run_slurm_command("scontrol", "show", "job", job)
    assert {"Restarts=1", "JobState=COMPLETED"} <= set(job_fields.split()), job_fields
    run_train(
        str(dataset),
        out=tmp_path / "uninterrupted",
        config_options=TrainingConfig(**TINY_OVERRIDES, steps=20),
    )
    assert read_losses(run) == pytest.approx(read_losses(tmp_path / "uninterrupted"), rel=2e-3)

    # The run knows its preset, so resuming asks this cluster for no GPU.
    submit_command("train", dataset, "--out", run, "--steps=21", "--cpus=2")
    wait_until_queue_empty()
    assert len(read_losses(run)) == 21


@skip_without_programs("slurmctld", "slurmd", "munged")
def test_packing_job_asks_for_a_gpu_where_the_partition_demands_one(slurm, ingested_dataset_copy, tmp_path):
    sbatch = (
        f'[[ $* == *--gres* ]] || {{ echo "no GPU" >&2; exit 1; }}; echo "$*" >> {tmp_path}/jobs; echo 999'
    )
    write_script(tmp_path / "sbatch", sbatch)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = run_cli(
        "annotate", ingested_dataset_copy, "--annotator=lite", "--slurm", "--gpus=1", env=environment
    )
    assert "--pack-partition" in output
    assert re.findall(r"\w+\.sbatch", (tmp_path / "jobs").read_text()) == ["annotate.sbatch", "pack.sbatch"]


@skip_without_programs("slurmctld", "slurmd", "munged", "ip")
def test_ingest_on_two_nodes(namespaces, manifest, ingested_dataset, tmp_path):
    """In a namespace, since a Ray of several nodes listens on the machine's addresses."""
    # Slurm resolves no name, not even 127.0.0.1, on a machine with only that address.
    setup_script = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$0" -m tests.slurm "$@"'
    flags = ["--dataset", tmp_path, "--stall-seconds=200", "--slurm", "--nodes=2", "--cpus=1"]
    run_cli(
        "ingest",
        manifest,
        *flags,
        *SYNTHETIC_FLAGS,
        command_prefix=["unshare", "-n", "sh", "-c", setup_script, sys.executable],
    )
    assert "Kept: 3 clips" in (log := next(tmp_path.glob("jobs/ingest-*.log")).read_text()), log
    assert "error" not in log
    assert read_clip_rows(tmp_path) == read_clip_rows(ingested_dataset)


@given(st.lists(st.integers(100, 600), min_size=1, max_size=60), st.integers(1, 9))
def test_tasks_are_balanced_by_frames(lengths, task_count):
    frames = {str(index): length for index, length in enumerate(lengths)}
    tasks = partition_by_frame_count(frames, task_count)
    loads = [sum(map(frames.get, names)) for names in tasks]
    assert sorted(name for names in tasks for name in names) == sorted(frames)
    assert max(loads) - min(loads) <= max(lengths)


def test_time_limit_parses_slurm_notation():
    assert [SlurmOptions(time=text).time_limit_s for text in ("90", "2:30", "1:00:05", "1-2", "1-0:30")] == [
        5400,
        150,
        3605,
        93600,
        88200,
    ]
