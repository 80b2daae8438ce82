"""`tiktok3k snapshot`: freezes the kept clips and their splits under a name.

A kept clip is one that passed the dataset's filter rules and human review. A manifest is a CSV file of input
videos. A sample is one annotated clip, and an annotation set is one model's samples.
"""

from pathlib import Path

from annotate.jobs.progress import format_snapshot_status
from curation.catalog_builder import apply_pending_review_decisions
from curation.snapshots import create_snapshot, delete_snapshot
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.shards.status import list_used_annotation_sets


def run_snapshot(dataset: Path, name: str, /, *, delete: bool = False) -> None:
    """Freeze the kept clips and their splits, without copying video. Other commands take `--snapshot NAME`.

    Later changes of rules, manifests and splits do not affect a snapshot. It still loses a clip that is
    removed, rejected in review, or whose filmed person refuses consent.

    Args:
        dataset: The dataset directory.
        name: The name of the snapshot: letters, digits, `_`, `.` and `-`.
        delete: Delete the snapshot instead. No sample is deleted.
    """
    directory = DatasetDirectory.from_path(dataset)
    if delete:
        delete_snapshot(directory, name)
        print(f"Deleted the snapshot {name}.")
        return
    apply_pending_review_decisions(directory)
    create_snapshot(directory, name)
    print(format_snapshot_status(directory, name))
    annotation_set = list_used_annotation_sets(directory.select_snapshot(name))[0]
    print(f"Next: tiktok3k {annotation_set.format_train_command()}")
