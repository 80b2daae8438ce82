"""Lists the clips of an export, or with `--frames` their windows of that many frames.

An `AnnotationPlan` lists the clips that should have annotations, and which of those are missing or failed. A
sample is one annotated clip, its source is the video that it was cut from, and a snapshot is a saved list of
clips.
"""

import logging
from pathlib import Path

import pyarrow.compute as pc

from annotate.jobs.plan import AnnotationPlan
from tiktok3k.dataset.clip_tasks import ClipTask
from tiktok3k.dataset.snapshots import Snapshot
from tiktok3k.dataset.where import compute_where_mask
from tiktok3k.errors import require
from tiktok3k.formatting import format_count
from tiktok3k.shards.exclusions import read_kept_clips
from tiktok3k.shards.sample_reader import SampleStore
from tiktok3k.shards.unpacked import get_clip_id
from tiktok3k_app.export.base import Exporter
from tiktok3k_app.export.clip import ExportedClip, get_caption
from tiktok3k_app.export.options import ExportOptions

logger = logging.getLogger(__name__)


def list_exported_clips(
    plan: AnnotationPlan, exporter: Exporter, output_directory: Path, options: ExportOptions
) -> list[ExportedClip]:
    """List the clips to export, or their windows, in input order, without removed or rejected ones."""
    tasks, store = _list_tasks(plan, exporter, options), SampleStore(plan.dataset)
    clips = [
        window
        for task in tasks
        for window in ExportedClip(
            row=task.clip,
            source=task.source,
            is_unfiltered=task.is_unfiltered,  # the source was added whole, without quality filters
            dataset=plan.dataset,
            output_directory=output_directory,
            exporter=exporter,
            options=options,
            sample_key=task.key,
            open_sample=store.open_sample,
        ).list_windows()
    ]
    rows = {clip.row["clip_id"]: clip.row for clip in clips}.values()
    if short_count := len(tasks) - len(rows):
        logger.warning(
            "skipped %s shorter than --frames %d", format_count(short_count, "clip"), options.frames
        )
    if exporter.default_caption and (uncaptioned_count := sum(not get_caption(row) for row in rows)):
        logger.warning(
            "the prompt is %r for %s without a caption",
            exporter.default_caption,
            format_count(uncaptioned_count, "clip"),
        )
    return clips


def _list_tasks(plan: AnnotationPlan, exporter: Exporter, options: ExportOptions) -> list[ClipTask]:
    dataset = plan.dataset
    sample_keys = {
        sample.sample_key for sample in plan.expected_samples if options.split in (None, sample.split)
    }
    if options.where is not None:
        clips = read_kept_clips(dataset)  # those that passed the filter rules and review
        clips = clips.filter(pc.field("split") == options.split) if options.split else clips
        clip_ids = set(clips["clip_id"].filter(compute_where_mask(clips, options.where)).to_pylist())
        sample_keys = {key for key in sample_keys if get_clip_id(key) in clip_ids}
    failed_keys = set(plan.failed_keys if exporter.requires_annotations else ())
    if exporter.requires_annotations:
        missing_count = len(sample_keys.intersection(plan.missing_keys))
        require(
            not missing_count,
            f"{format_count(missing_count, 'clip')} still to annotate; "
            f"run `tiktok3k {dataset.format_annotate_command()}`",
        )
    if dataset.snapshot is not None:
        readable_ids = [
            sample.clip_id for sample in plan.expected_samples if sample.sample_key not in failed_keys
        ]
        Snapshot.from_dataset(dataset, dataset.snapshot).log_missing_clips(readable_ids)
    tasks = plan.iter_tasks(sample_keys - failed_keys)
    return sorted(tasks, key=lambda task: (task.clip["source_row"], task.clip["start_s"]))
