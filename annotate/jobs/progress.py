"""Formats the progress of annotation, and the estimated cost of the remaining clips.

A sample is one annotated clip, with a unique key. A shard is a WebDataset tar file of samples, and an
annotation set is the samples from one model, whose settings are `spec`. A snapshot is a saved list of the
clips that passed the quality filters (`kept`), with their splits. A plan compares the samples that
should exist with the stored ones. To repack is to rewrite the shards that are out of date.
"""

import tarfile
from collections.abc import Collection, Mapping
from functools import partial

from annotate.jobs.plan import AnnotationPlan, get_failure_path
from tiktok3k.dataset.layout import SPLITS, DatasetDirectory
from tiktok3k.dataset.snapshots import Snapshot
from tiktok3k.formatting import format_count, format_duration
from tiktok3k.shards.exclusions import read_kept_clips
from tiktok3k.shards.failures import format_failures
from tiktok3k.shards.status import list_shards, list_used_annotation_sets

_BYTES_PER_FRAME = 70_000
_REFERENCE_HEIGHT = 1024
"""The frame height at which `_BYTES_PER_FRAME` was measured."""


def format_cost_estimate(plan: AnnotationPlan, sample_keys: Collection[str], uses_gpu: bool) -> str:
    """Format the estimated time and disk space for annotating `sample_keys`."""
    frame_count = sum(plan.frame_counts[key] for key in sample_keys)
    duration_s = frame_count * plan.spec.load_plugin().estimate_seconds_per_frame(plan.spec, uses_gpu)
    byte_count = frame_count * _BYTES_PER_FRAME * max(plan.spec.max_height / _REFERENCE_HEIGHT, 1) ** 2
    return (
        f"{format_count(len(sample_keys), 'clip')} of {format_count(frame_count, 'frame')} to annotate with "
        f"{plan.spec}: about {format_duration(duration_s)} of {'one H100' if uses_gpu else 'one core'}, "
        f"and about {byte_count / 1e9:,.2f} GB"
    )


def format_annotation_progress(plan: AnnotationPlan) -> str:
    """Format the counts of stored and failed samples, and the size of the shards."""
    dataset, frame_count = plan.dataset, sum(plan.frame_counts[key] for key in plan.stored_keys)
    heading = "Annotated" if dataset.annotation_set is None else f"Annotated as {dataset.annotation_set}"
    lines = [
        f"{heading}: {len(plan.stored_keys):,} of {format_count(len(plan.expected_samples), 'clip')}, "
        f"{format_count(frame_count, 'frame')}{f', with {plan.spec}' if plan.stored_keys else ''}"
    ]
    lines += format_failures(plan.failed_keys, partial(get_failure_path, dataset))
    sizes = {name: (dataset.shards_directory / name).stat().st_size for name in list_shards(dataset)}
    if sizes:
        lines.append(f"Shards: {len(sizes):,}, {sum(sizes.values()) / 1e6:,.0f} MB")
    for name in sorted(name for name, size in sizes.items() if not size or size % tarfile.RECORDSIZE):
        lines.append(f"  {name} is truncated: restore it, or run `tiktok3k verify {dataset} --repair`")
    return "\n".join(lines)


def format_snapshot_status(dataset: DatasetDirectory, name: str) -> str:
    """Format a snapshot's clip counts, the clips removed or rejected since, and the missing samples."""
    snapshot, view = Snapshot.from_dataset(dataset, name), dataset.select_snapshot(name)
    lines = [f"Snapshot {name}: {_format_split_counts(snapshot.clip_counts)}"]
    if counts := snapshot.count_missing_clips(read_kept_clips(view, ["clip_id"])["clip_id"].to_pylist()):
        lines.append(f"  removed or excluded since: {_format_split_counts(counts)}")
    for plan in map(AnnotationPlan, list_used_annotation_sets(view)):
        if missing_count := len(plan.missing_keys) + len(plan.find_sample_keys_to_repack()):
            command = f"tiktok3k {plan.dataset.format_annotate_command()}"
            lines.append(f"  {format_count(missing_count, 'clip')} not in the shards yet: run `{command}`")
    return "\n".join(lines)


def _format_split_counts(counts: Mapping[str, int]) -> str:
    split_counts = ", ".join(f"{counts[split]:,} {split}" for split in SPLITS if split in counts)
    return f"{format_count(sum(counts.values()), 'clip')} ({split_counts})"
