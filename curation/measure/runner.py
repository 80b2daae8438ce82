"""Runs `MeasureWorker` on sources (input videos) in parallel, as they arrive.

To measure a source is to detect its cuts, people, poses and image quality, and store the result. An id with
`EXCLUDED_VIDEO_ID_PREFIX` is that of a video outside the dataset, whose duplicates must be rejected.
"""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from curation.measure.measurements import (
    EXCLUDED_VIDEO_ID_PREFIX,
    MeasureTask,
    list_measured_sources,
    read_failures,
    write_failure,
)
from curation.measure.models import ModelPaths
from tiktok3k.cluster.stage import Stage, run_stage
from tiktok3k.cluster.tasks import ExecutorOptions, Worker, WorkerResources
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tombstones import is_removed
from tiktok3k.errors import require
from tiktok3k.formatting import strip_control_characters
from tiktok3k.video.formats import compute_content_sha256

WORKER_RESOURCES = WorkerResources(memory_gb=1)


def measure_sources(
    dataset: DatasetDirectory, tasks: Iterable[MeasureTask], expected_count: int, executor: ExecutorOptions
) -> dict[str, str]:
    """Measure `tasks`. Return, by source id, why each source that a rerun should retry was not measured."""
    if not expected_count:
        return {}
    # A `Stage` tells the pool of worker processes how to handle each task.
    stage = Stage[MeasureTask](
        name="ingest",
        description="Measuring",
        unit="video",
        resources=WORKER_RESOURCES,
        create_worker=partial(_create_worker, dataset, ModelPaths.fetch_files()),
        get_key=lambda task: task.source_id,
        is_withdrawn=lambda task: is_removed(dataset, task.source_id),  # by the user, so store nothing
        delete_result=partial(_delete_measurements, dataset),
        write_failure=lambda task, reason: write_failure(dataset, task.source_id, reason),
    )
    return run_stage(dataset, stage, tasks, expected_count, executor)


def fingerprint_excluded_videos(
    dataset: DatasetDirectory, video_paths: Iterable[Path], executor: ExecutorOptions
) -> None:
    """Store the fingerprints (tiny grayscale copies) of videos whose duplicates are to be excluded."""
    paths = {EXCLUDED_VIDEO_ID_PREFIX + compute_content_sha256(path)[:16]: path for path in video_paths}
    measured_ids = list_measured_sources(dataset)
    tasks = [MeasureTask(name, path) for name, path in paths.items() if name not in measured_ids]
    pending = measure_sources(dataset, tasks, len(tasks), executor)
    errors, measured_ids = read_failures(dataset) | pending, list_measured_sources(dataset)
    for task in tasks:
        message = f"cannot exclude the duplicates of {task.path}: {errors.get(task.source_id, '')}"
        require(task.source_id in measured_ids, strip_control_characters(message))


def _create_worker(dataset: DatasetDirectory, model_paths: ModelPaths) -> Worker[MeasureTask]:
    from curation.measure.worker import MeasureWorker  # slow to import, and only workers need it

    return MeasureWorker(dataset, model_paths)


def _delete_measurements(dataset: DatasetDirectory, task: MeasureTask) -> None:
    for path in dataset.measurements_directory.glob(f"{task.source_id}.*"):
        path.unlink(missing_ok=True)
