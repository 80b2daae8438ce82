"""`tiktok3k status`: prints a dataset's progress and the next command to run.

The catalog is the table of clips, and a snapshot is a saved copy of it. Kept clips passed the filter rules.
A sample is an annotated clip, packed into a shard (a WebDataset tar file). An annotation set is one model's
samples. Features are other per-clip results, such as embeddings. A plan lists stored and missing results.
"""

from pathlib import Path

from annotate.jobs.plan import AnnotationPlan
from annotate.jobs.progress import format_annotation_progress, format_snapshot_status
from annotate.jobs.slurm_array import format_slurm_array_status
from curation.summary import format_catalog_summary, format_filter_rules, suggest_next_command
from tiktok3k.cluster.task_log import format_timings_and_tracebacks
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.features.runner import FeaturePlan
from tiktok3k.features.store import list_feature_stores
from tiktok3k.formatting import format_count
from tiktok3k.shards.status import list_shards_with_excluded_samples, list_used_annotation_sets


def run_status(dataset: Path = Path("dataset"), /) -> None:
    """Show what is kept, annotated and packed, and what to do next.

    Args:
        dataset: The dataset directory.
    """
    directory = DatasetDirectory.from_path(dataset)
    print(format_catalog_summary(directory), format_filter_rules(directory), sep="\n")
    plans = list(map(AnnotationPlan, list_used_annotation_sets(directory)))
    outdated_sets = [plan.dataset for plan in plans if not _print_annotation_set_status(plan)]
    for name in directory.list_snapshot_names():
        print(format_snapshot_status(directory, name))
    feature_lines = [
        FeaturePlan.from_store(store).format_status() for store in list_feature_stores(directory)
    ]
    if not outdated_sets:
        next_line = f"Next: tiktok3k {plans[0].dataset.format_train_command()}"
    elif plans[0].expected_samples:
        next_line = f"Next: tiktok3k {outdated_sets[0].format_annotate_command()}"
    else:
        next_line = suggest_next_command(directory)
    print(*feature_lines, *format_timings_and_tracebacks(directory), next_line, sep="\n")


def _print_annotation_set_status(plan: AnnotationPlan) -> bool:
    """Print the progress of one annotation set, and return whether it is ready for training."""
    print(format_annotation_progress(plan), *format_slurm_array_status(plan), sep="\n")
    # An excluded sample was removed by the user, rejected in `tiktok3k review` or lacks consent.
    if shard_count := len(list_shards_with_excluded_samples(plan.dataset)):
        print(
            f"  {format_count(shard_count, 'shard')} still with excluded samples, "
            "which the `webdataset` library would read"
        )
    return bool(plan.stored_keys) and not (
        plan.missing_keys or shard_count or plan.find_sample_keys_to_repack()
    )
