"""`tiktok3k verify`: checks a dataset's integrity and consistency.

A sample is one annotated clip in a shard (a WebDataset tar file), and the index lists each shard's samples.
An annotation set is one model's samples. Features are other per-clip results, such as embeddings, with a
store for each extractor. The catalog is the table of clips, and a snapshot is a saved copy of it.
"""

from pathlib import Path

from annotate.jobs.progress import format_snapshot_status
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import require
from tiktok3k.formatting import format_count, strip_control_characters
from tiktok3k_app.verification.consistency import VerificationIssue, check_consistency
from tiktok3k_app.verification.feature_checks import find_corrupt_features
from tiktok3k_app.verification.repair import (
    delete_features,
    delete_samples,
    read_required_index,
    repair_index,
)
from tiktok3k_app.verification.shard_checks import find_corrupt_samples


def run_verify(dataset: Path, /, *, repair: bool = False) -> None:
    """Check checksums, frame counts and features, the shards against the catalog, and the splits for leakage.

    Args:
        dataset: The dataset directory.
        repair: Add unknown shards to the index, and delete corrupt samples and feature files, which
            `annotate` and `features` then compute again.
    """
    directory = DatasetDirectory.from_path(dataset)
    repair_command, issues, sample_count = f"verify {directory} --repair", [], 0
    with directory.acquire_lock_if_writable():
        for annotation_set in directory.list_annotation_sets():
            index = repair_index(annotation_set) if repair else read_required_index(annotation_set)
            corrupt_samples = find_corrupt_samples(annotation_set, index.table)
            sample_count += index.table.num_rows
            if repair:
                delete_samples(annotation_set, index, corrupt_samples)
            else:  # all samples of a missing shard have the same description, which is reported once
                descriptions = dict.fromkeys(corrupt_samples.values())
                issues += [
                    VerificationIssue(text, repair_command).add_annotation_set_name(annotation_set)
                    for text in descriptions
                ]
        if repair:
            delete_features(find_corrupt_features(directory))
        else:
            issues += [
                VerificationIssue(
                    f"The feature file {store.get_path(key).relative_to(directory.root)} is corrupt.",
                    repair_command,
                )
                for store, keys in find_corrupt_features(directory).items()
                for key in keys
            ]
        issues += check_consistency(directory)
    for name in directory.list_snapshot_names():
        print(format_snapshot_status(directory, name))
    for issue in issues:
        print(f"{strip_control_characters(issue.description)}\n  To fix it: tiktok3k {issue.fix_command}")
    require(not issues, f"{directory} has {format_count(len(issues), 'issue')}")
    print(f"{directory} is valid: {format_count(sample_count, 'sample')} checked.")
