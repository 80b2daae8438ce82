"""`python -m annotate`: annotates a dataset's clips, and packs them into shards (WebDataset tar files).

An annotator is a model that predicts maps: keypoints, body parts, depth and normals. An annotation set is its
output, with one sample, under a unique key, for each kept clip: one that passed the quality filters and the
user's review. The catalog is the table of clips, and a snapshot is a saved copy of it.
"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from annotate.config import AnnotatorOptions
from tiktok3k.cluster.slurm import SlurmOptions
from tiktok3k.cluster.tasks import ExecutorOptions
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import require
from tiktok3k.options import group_flag, require_positive


def run_annotate(
    dataset: Path,
    /,
    *,
    name: Annotated[str | None, Parameter(name=("--annotations", "--name"))] = None,
    snapshot: str | None = None,
    options: AnnotatorOptions = AnnotatorOptions(),
    limit: int | None = None,
    dry_run: bool = False,
    retry_failed: bool = False,
    profile: bool = False,
    pack_partition: Annotated[str | None, group_flag("Slurm")] = None,
    executor: ExecutorOptions = ExecutorOptions(),
    slurm_options: SlurmOptions = SlurmOptions(),
) -> None:
    """Annotate the kept clips that are not annotated yet, and pack them into shards.

    Args:
        dataset: The dataset directory.
        name: The annotation set to create or continue, beside the others. By default the unnamed set.
        snapshot: Annotate the clips of this snapshot, not those of the current catalog.
        options: The annotator and its settings.
        limit: Annotate only this many clips, and write a preview of each.
        dry_run: Only estimate the time and the disk space.
        retry_failed: Retry the clips that failed before.
        profile: Profile a few frames in each worker, into DATASET/jobs/profiles.
        pack_partition: With --slurm, the partition of the packing job, which needs no GPU.
        executor: The Ray settings.
        slurm_options: The Slurm settings.
    """
    from annotate.annotators.base import AnnotatorFactory, require_gpu
    from annotate.jobs.plan import AnnotationPlan, pack_samples
    from annotate.jobs.progress import format_annotation_progress, format_cost_estimate
    from tiktok3k.cluster.stage import require_no_pending_tasks
    from tiktok3k.shards.sync import delete_withdrawn_samples

    require_positive(limit=limit)
    annotation_set = DatasetDirectory.from_path(dataset).select_annotation_set(name, must_exist=False)
    directory = annotation_set.select_snapshot(snapshot)
    if not dry_run:
        with annotation_set.acquire_write_lock():
            # A video is withdrawn if the user removed it, or it lacks consent or shows a minor. The call also
            # indexes shards that were restored from a backup, so that their samples count as stored.
            delete_withdrawn_samples(annotation_set)
    plan = AnnotationPlan(directory, options)
    plan.require_review_decisions_applied()
    selected_keys = {sample.sample_key for sample in plan.expected_samples[:limit]}
    retry_keys = plan.failed_keys if retry_failed else []
    sample_keys = [key for key in plan.missing_keys + retry_keys if key in selected_keys]
    if dry_run:
        print(format_cost_estimate(plan, sample_keys, options.uses_gpu(plan.spec)))
        return
    directory.delete_stale_temporary_files()
    pending = {}  # the error of each clip that a rerun should retry
    if sample_keys:
        from annotate.jobs import runner, slurm_array

        if options.uses_gpu(plan.spec) and not (slurm_options.slurm or executor.ray_address):
            require_gpu()
        factory = AnnotatorFactory.fetch_weights(plan.spec, options)
        plan.write_annotator_record(factory.revisions)
        if retry_failed:
            plan.delete_failures()
        if slurm_options.slurm:
            print(
                slurm_array.submit_array_job(
                    plan, sample_keys, factory, slurm_options, profile, pack_partition
                )
            )
            return
        pending = runner.annotate_clips(plan, sample_keys, factory, executor, profile)
    plan = pack_samples(directory, options)
    print(format_annotation_progress(plan))
    if limit:
        _write_previews(directory, [key for key in plan.stored_keys if key in selected_keys])
    require_no_pending_tasks(pending, "clip")
    require(plan.expected_samples, f"{directory} has no kept clips; see `tiktok3k status {directory}`")
    require(plan.stored_keys or not plan.failed_keys, "no clip could be annotated")
    if plan.missing_keys:
        print(f"Next: tiktok3k {directory.format_annotate_command()}")
    elif any(sample.split == "train" for sample in plan.expected_samples):
        print(f"Next: tiktok3k {directory.format_train_command()}")


def _write_previews(dataset: DatasetDirectory, sample_keys: list[str]) -> None:
    from tiktok3k.shards.preview import write_preview
    from tiktok3k.shards.sample_reader import SampleStore

    store = SampleStore(dataset)
    suffix = f".{dataset.annotation_set}.maps.mp4" if dataset.annotation_set else ".maps.mp4"
    for key in sample_keys:
        if not (path := dataset.previews_directory / f"{key}{suffix}").exists():
            write_preview(store.open_sample(key), path)
        print(f"Preview: {path}")
