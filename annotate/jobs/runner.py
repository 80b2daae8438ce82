"""Annotates clips on all available cores or GPUs.

An annotator is a model that predicts keypoints, body parts, depth and normals. A sample is its output for one
clip, with a unique key, in a file of its own (unpacked). A clip's source, the video that it was cut from, is
withdrawn if the user removed it, or it lacks consent or shows a minor. A plan lists the stored and missing
samples.
"""

import logging
from collections.abc import Collection
from functools import partial

from annotate.annotators.base import AnnotatorFactory
from annotate.jobs.plan import AnnotationPlan, get_failure_path
from annotate.jobs.worker import VALIDATION_FILE, ClipWorker
from tiktok3k.cluster.stage import Stage, run_stage
from tiktok3k.cluster.tasks import ExecutorOptions
from tiktok3k.dataset.clip_tasks import ClipTask
from tiktok3k.shards.exclusions import is_source_withdrawn
from tiktok3k.shards.unpacked import get_unpacked_sample_path
from tiktok3k.storage.atomic import read_json, write_json

logger = logging.getLogger(__name__)


def annotate_clips(
    plan: AnnotationPlan,
    sample_keys: Collection[str],
    factory: AnnotatorFactory,
    executor: ExecutorOptions,
    profile: bool = False,
) -> dict[str, str]:
    """Annotate `sample_keys`, and return the error of each one that a rerun should retry."""
    dataset = plan.dataset
    # `run_stage` runs one task per clip on parallel workers, and records progress and failures.
    stage = Stage[ClipTask](
        name="annotate",
        description="Annotating",
        unit="frame",
        resources=factory.plugin.get_resources(factory),
        create_worker=partial(ClipWorker, dataset, factory, profile),
        get_key=lambda task: task.key,
        is_withdrawn=lambda task: is_source_withdrawn(dataset, task.clip["source_id"]),
        delete_result=lambda task: get_unpacked_sample_path(dataset, task.key).unlink(missing_ok=True),
        write_failure=lambda task, reason: write_json(
            get_failure_path(dataset, task.key), {"reason": reason}
        ),
    )
    frame_count = sum(plan.frame_counts[key] for key in sample_keys)
    pending = run_stage(dataset, stage, plan.iter_tasks(sample_keys), frame_count, executor)
    if (path := dataset.annotations_directory / VALIDATION_FILE).exists():
        for warning in read_json(path):  # from the annotator's check of its own output
            logger.warning("self-check: %s; inspect the previews of `--limit 3`", warning)
    return pending
