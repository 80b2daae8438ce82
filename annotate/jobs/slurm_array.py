"""Annotation as a Slurm job array. Each task's clips are stored in a file, so any task can be rerun alone.

An annotator is a model that predicts keypoints, body parts, depth and normals. A sample is its output for one
clip, with a unique key, and an annotation set is all of its samples. After the array, one job packs them into
WebDataset tar files. A snapshot is a saved list of clips. An `AnnotationPlan` lists the stored and missing
samples, and `PLAN_FILE` holds one array's settings and the sample keys of each task.
"""

import heapq
import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from annotate.annotators.base import AnnotatorFactory
from annotate.config import CPUS_PER_GPU
from annotate.jobs.plan import AnnotationPlan
from tiktok3k.cluster.slurm import SlurmOptions, get_job_states, get_max_array_size
from tiktok3k.cluster.task_log import create_run_name
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.formatting import format_count, format_duration, strip_control_characters
from tiktok3k.storage.atomic import read_json, write_json

logger = logging.getLogger(__name__)

PLAN_FILE = "plan.json"
_TARGET_UTILIZATION = 0.7
"""The fraction of its time limit that a task is expected to need."""
_MIN_TASK_S = 300
"""A shorter task would spend most of its time starting."""
_CPUS_WITHOUT_GPU = 2
_MEMORY_FACTOR, _EXTRA_MEMORY_GB = 2, 8
"""Headroom over a GPU worker's own memory, for the processes of `torch.compile` and of Ray."""
_MAX_STATUS_LINE_COUNT = 12
_RUNTIME_OPTIONS = ("device", "batch_size", "precision", "no_compile")


def submit_array_job(
    plan: AnnotationPlan,
    sample_keys: Collection[str],
    factory: AnnotatorFactory,
    slurm_options: SlurmOptions,
    profile: bool = False,
    pack_partition: str | None = None,
) -> str:
    """Submit an array that annotates `sample_keys` and a job that packs them. Return the text to print."""
    dataset = plan.dataset
    if previous_directory := _find_last_job_directory(dataset):
        job_id = read_json(previous_directory / "job.json")["array"]
        hint = f"see `tiktok3k status {dataset}`, or scancel it"
        require(not get_job_states(job_id), f"job {job_id} is still annotating {dataset}; {hint}")
    gpu_count = int(factory.uses_gpu) if slurm_options.gpus is None else slurm_options.gpus
    cpu_count = slurm_options.cpus or (CPUS_PER_GPU * gpu_count if factory.uses_gpu else _CPUS_WITHOUT_GPU)
    frame_counts = {key: plan.frame_counts[key] for key in sample_keys}
    seconds_per_frame = factory.plugin.estimate_seconds_per_frame(plan.spec, factory.uses_gpu)
    work_s = (
        sum(frame_counts.values()) * seconds_per_frame / max(gpu_count if factory.uses_gpu else cpu_count, 1)
    )
    task_count = max(
        work_s / (_TARGET_UTILIZATION * slurm_options.time_limit_s),
        min(slurm_options.concurrency, work_s / _MIN_TASK_S),
    )
    tasks = partition_by_frame_count(
        frame_counts, min(math.ceil(task_count) or 1, len(frame_counts), get_max_array_size())
    )
    directory = dataset.jobs_directory / create_run_name("annotate")
    stored_plan = {
        "recipe": plan.spec.to_dict(),  # the settings that affect the output
        "running": {name: getattr(factory.options, name) for name in _RUNTIME_OPTIONS},  # the others
        "models": {name: str(path) for name, path in factory.models.items()},
        "tasks": tasks,
        "profile": profile,
        "annotation_set": dataset.annotation_set,
        "snapshot": dataset.snapshot,
    }
    write_json(directory / PLAN_FILE, stored_plan)
    options = [f"--array=0-{len(tasks) - 1}%{slurm_options.concurrency}"]
    if factory.uses_gpu:
        worker_gb = _MEMORY_FACTOR * factory.plugin.get_resources(factory).memory_gb + _EXTRA_MEMORY_GB
        options.append(f"--mem={math.ceil(max(gpu_count, 1) * worker_gb)}G")
    job_id = slurm_options.submit_job(
        "annotate.sbatch", [directory], directory / "task-%a.log", cpu_count, gpu_count, options
    )
    write_json(directory / "job.json", {"array": job_id})
    pack_options = replace(slurm_options, partition=pack_partition or slurm_options.partition)
    pack_job_id = _submit_pack_job(directory, job_id, pack_options, bool(gpu_count and not pack_partition))
    return (
        f"Submitted job {job_id}, {format_count(len(tasks), 'task')} of about "
        f"{format_duration(work_s / len(tasks))}, and job {pack_job_id} to pack after it.\n"
        f"Logs: {directory}\nNext: tiktok3k status {dataset}"
    )


def open_job_dataset(job_directory: Path) -> DatasetDirectory:
    """Open the dataset that contains `job_directory`, with the job's annotation set and snapshot selected."""
    stored_plan = read_json(job_directory / PLAN_FILE)
    dataset = DatasetDirectory.from_path(job_directory.resolve().parent.parent)
    return dataset.select_annotation_set(stored_plan.get("annotation_set")).select_snapshot(
        stored_plan.get("snapshot")
    )


def partition_by_frame_count(frame_counts: Mapping[str, int], task_count: int) -> list[list[str]]:
    """Assign each key, longest first, to the task with the fewest frames so far."""
    heap: list[tuple[int, int, list[str]]] = [(0, index, []) for index in range(task_count)]
    for key in sorted(frame_counts, key=lambda key: (-frame_counts[key], key)):
        frame_count, index, keys = heap[0]
        keys.append(key)
        heapq.heapreplace(heap, (frame_count + frame_counts[key], index, keys))
    return [keys for _, _, keys in sorted(heap, key=lambda entry: entry[1])]


def format_slurm_array_status(plan: AnnotationPlan) -> list[str]:
    """Return lines about the last array job, while samples are missing."""
    directory = _find_last_job_directory(plan.dataset)
    if not directory or not plan.missing_keys:
        return []
    job_id, missing_keys = read_json(directory / "job.json")["array"], set(plan.missing_keys)
    tasks, state_counts = read_json(directory / PLAN_FILE)["tasks"], Counter(get_job_states(job_id))
    unfinished_indices = [index for index, keys in enumerate(tasks) if missing_keys.intersection(keys)]
    states = "".join(f", {count} {state.lower()}" for state, count in sorted(state_counts.items()))
    finished_count = len(tasks) - len(unfinished_indices)
    lines = [f"Slurm job {job_id}: {finished_count} of {format_count(len(tasks), 'task')} finished{states}"]
    frame_counts = {key: plan.frame_counts.get(key, 0) for keys in tasks for key in keys}
    remaining_count = sum(frame_counts[key] for key in missing_keys.intersection(frame_counts))
    start_times = [path.stat().st_mtime for path in directory.glob("task-*.started")]
    if state_counts and start_times and (done_count := sum(frame_counts.values()) - remaining_count):
        remaining_s = (time.time() - min(start_times)) * remaining_count / done_count
        lines.append(f"  about {format_duration(remaining_s)} left")
    for index in unfinished_indices:
        if (path := directory / f"task-{index}.failed.json").exists():
            lines.append(f"  task {index} failed: {strip_control_characters(read_json(path))}")
        elif not state_counts:
            lines.append(f"  task {index} ended early: see {directory}/task-{index}.log")
    return lines[:_MAX_STATUS_LINE_COUNT]


def _submit_pack_job(
    directory: Path, array_job_id: str, options: SlurmOptions, is_gpu_partition: bool
) -> str:
    submit_job = partial(options.submit_job, "pack.sbatch", [directory], directory / "pack.log", 1)
    extra_options = [f"--dependency=afterany:{array_job_id}", "--mem=6G"]
    try:
        return submit_job(0, extra_options)
    except Tiktok3kError as error:
        if not is_gpu_partition:
            raise Tiktok3kError(
                f"job {array_job_id} is queued, but the job to pack after it was refused: {error}"
            ) from error
    logger.warning("Slurm refused a packing job without a GPU, so it requests one; see --pack-partition")
    return submit_job(1, extra_options)


def _find_last_job_directory(dataset: DatasetDirectory) -> Path | None:
    paths = dataset.jobs_directory.glob("annotate-*/job.json")
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        if read_json(path.with_name(PLAN_FILE)).get("annotation_set") == dataset.annotation_set:
            return path.parent
    return None
