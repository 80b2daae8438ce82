"""`tiktok3k merge`: combines datasets from their stored results.

Measurements are the stored per-frame analysis of an input video. The catalog is the table of clips that
filter rules and review decisions select from them, and a snapshot is a saved copy. An annotation set is one
model's annotations, packed as one sample per clip. Features are other per-clip results, such as embeddings.
A source is an input video. A removal is the user's deletion of one, and consent is the filmed person's.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from annotate.jobs.plan import pack_samples
from annotate.jobs.progress import format_annotation_progress
from curation.catalog_builder import merge_with_stored_rules, rebuild_catalog
from curation.removal import delete_withdrawn_data, purge_removed_sources
from curation.select.rules import ResetOptions, SelectionRules, format_rule_flags
from curation.summary import format_catalog_summary
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow
from tiktok3k.errors import require
from tiktok3k.formatting import format_count
from tiktok3k.storage.atomic import list_file_names, read_json, write_json
from tiktok3k_app.merge.held_out import list_test_clips, restore_test_clips
from tiktok3k_app.merge.samples import merge_annotation_set, merge_features
from tiktok3k_app.merge.sources import merge_sources

_RECORD_FILE = "merged_from.json"
"""The ids of the merged datasets, by which a rerun recognizes its output."""
_MAX_LISTED_CLIP_COUNT = 5


def run_merge(
    *datasets: Annotated[Path, Parameter(name="DATASET")], out: Path, rules: SelectionRules = SelectionRules()
) -> None:
    """Combine datasets into a new one, reusing their measurements, decisions, features and annotations.

    Duplicates are found across all of them. Footage in two splits is kept in test and dropped from
    training. Every removal and refusal of consent still applies. The datasets themselves are not changed.

    Args:
        datasets: Two or more dataset directories.
        out: The directory of the merged dataset: a new one, or that of the same merge, to finish it.
        rules: The selection rules. Those that are not passed must be equal in all datasets.
    """
    directories = list(dict.fromkeys(map(DatasetDirectory.from_path, datasets)))
    require(len(directories) > 1, f"merge needs two or more different datasets, got {len(directories)}")
    test_clips = list_test_clips(directories)
    rules = _resolve_rules(directories, rules)
    output = _create_output(out, directories)
    output.delete_stale_temporary_files()
    with ExitStack() as stack:
        for dataset in sorted(directories, key=lambda dataset: dataset.root):  # one order prevents deadlock
            stack.enter_context(dataset.acquire_lock_if_writable())
        with output.acquire_write_lock():
            merge_sources(directories, output)
            merge_features(directories, output)
        purge_removed_sources(output)
        rebuild_catalog(output, rules)
        report = restore_test_clips(output, test_clips)
        delete_withdrawn_data(output)  # of videos that were removed, lack consent or show a minor
        with output.acquire_write_lock():
            output_sets = {
                input_set: merge_annotation_set(input_set, output)
                for dataset in directories
                for input_set in dataset.list_annotation_sets()
            }
    print(format_catalog_summary(output))
    for output_set in filter(None, dict.fromkeys(output_sets.values())):
        print(format_annotation_progress(pack_samples(output_set)))
    for input_set, merged_set in output_sets.items():  # an annotator is the model that produced a set
        if merged_set and merged_set.annotation_set != input_set.annotation_set:
            print(
                f"{input_set} has another annotator's output, "
                f"which is in the set {merged_set.annotation_set}."
            )
    for dataset in directories:
        if names := dataset.list_snapshot_names():
            print(f"Snapshots stay with {dataset}: {', '.join(names)}.")
    if report.excluded:
        print(f"Excluded by a removal, refusal or rejection: {_format_test_clips(report.excluded)}")
    if report.resegmented:
        print(f"Still in test, with other boundaries: {_format_test_clips(report.resegmented)}")
    require(
        not report.dropped,
        f"{output} lacks {_format_test_clips(report.dropped)}; run this again with the --max-seconds and "
        "--long-share that selected them, and a --target that leaves room for them",
    )
    print(f"Next: tiktok3k status {output}")


def _resolve_rules(datasets: Sequence[DatasetDirectory], rules: SelectionRules) -> SelectionRules:
    """Return every rule of the result: the passed ones, and those on which `datasets` agree."""
    # `merge_with_stored_rules` raises on a rule of a later release, which the merged dataset could not apply.
    stored_rules = [
        asdict(merge_with_stored_rules(dataset, SelectionRules(), ResetOptions())) for dataset in datasets
    ]
    conflicts = [
        " or ".join(dict.fromkeys(format_rule_flags({name: own[name]}) for own in stored_rules))
        for name, value in stored_rules[0].items()
        # `rule` names plugins. They must be passed, since importing one from a dataset would run its code.
        if name not in rules.overrides
        and any(own[name] != (() if name == "rule" else value) for own in stored_rules)
    ]
    require(
        not conflicts,
        f"pass a value for each rule that differs between the datasets or names a plugin: "
        f"{'; '.join(conflicts)}",
    )
    return SelectionRules(**asdict(merge_with_stored_rules(datasets[0], rules, ResetOptions())))


def _create_output(path: Path, datasets: Sequence[DatasetDirectory]) -> DatasetDirectory:
    """Create the merged dataset, or open the one that an earlier merge of `datasets` created."""
    dataset_ids, record_path = sorted(dataset.read_id() for dataset in datasets), path / _RECORD_FILE
    if record_path.exists():
        is_available = read_json(record_path) == dataset_ids
    else:
        is_available = not list_file_names(path)
    require(
        is_available and not any(path.resolve().is_relative_to(dataset.root) for dataset in datasets),
        f"--out must be a new or empty directory outside the datasets, or this merge's result, got {path}",
    )
    write_json(record_path, dataset_ids)
    return DatasetDirectory.ensure_dataset(path)


def _format_test_clips(clips: Sequence[ClipRow]) -> str:
    clip_ids = [clip["clip_id"] for clip in clips[:_MAX_LISTED_CLIP_COUNT]]
    ellipsis = ", ..." if len(clips) > len(clip_ids) else ""
    return f"{format_count(len(clips), 'test clip')} ({', '.join(clip_ids)}{ellipsis})"
