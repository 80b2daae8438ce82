"""Checks that the parts of a dataset agree with each other.

A source is an input video, its measurements are its per-frame analysis, and a tombstone marks it as removed.
The catalog is the table of clips, and a snapshot a saved copy. A sample is an annotated clip in a shard (a
tar file), and an annotation set is one model's samples. Readers skip the ids in the exclusion list.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from annotate.jobs.plan import AnnotationPlan
from curation.consent import compute_consent_marks, read_consent_marks
from curation.identity import normalize_creator
from curation.measure.measurements import list_measured_sources, read_arrays, read_failures
from curation.select.cache import read_duplicate_matches
from curation.select.exclusions import compute_exclusions
from curation.select.ranking import DuplicateIndex
from curation.select.splits import read_splits
from curation.snapshots import list_snapshot_sources
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import SNAPSHOT_SPLIT, DatasetDirectory
from tiktok3k.dataset.tombstones import list_tombstones
from tiktok3k.dataset.usage import list_training_runs
from tiktok3k.formatting import format_count
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN, SUMMARY_COLUMNS, ShardIndex
from tiktok3k.shards.status import (
    find_up_to_date_shards,
    list_all_sample_keys,
    list_shards,
    list_used_annotation_sets,
)
from tiktok3k.shards.unpacked import get_clip_id, get_source_id
from tiktok3k.storage.atomic import list_file_names


class VerificationIssue(NamedTuple):
    """A defect that `verify` reports."""

    description: str
    fix_command: str
    """The command that fixes it, without the leading `tiktok3k`."""

    def add_annotation_set_name(self, dataset: DatasetDirectory) -> VerificationIssue:
        """Return the issue with the name of the selected annotation set, if it has one."""
        name = dataset.annotation_set
        return self._replace(description=f"Annotation set {name}: {self.description}") if name else self


def check_consistency(dataset: DatasetDirectory) -> list[VerificationIssue]:
    """Check the measurements, exclusions, shards and splits.

    Raises:
        CorruptDataError: A file that the catalog is built from cannot be read. The message names it.
    """
    issues = [*_check_measurements(dataset), *_check_exclusions(dataset)]
    for annotation_set in list_used_annotation_sets(dataset):
        issues += [
            issue.add_annotation_set_name(annotation_set)
            for issue in (*_check_shards(annotation_set), *_check_split_leakage(annotation_set))
        ]
    return issues


def _check_measurements(dataset: DatasetDirectory) -> Iterator[VerificationIssue]:
    """Read the inputs of the catalog that no other check reads, since reading raises for a corrupt file."""
    read_failures(dataset)
    read_splits(dataset)
    list_training_runs(dataset, ())
    sources = catalog.read_sources(dataset, ["source_id", "status"]).to_pylist()
    expected_ids = {row["source_id"] for row in sources if row["status"] == "ok"} - list_tombstones(dataset)
    measured_ids = list_measured_sources(dataset)
    for source_id in measured_ids:
        read_arrays(dataset, source_id, [])
    if missing_ids := expected_ids - measured_ids:
        yield VerificationIssue(
            f"The measurements of {format_count(len(missing_ids), 'source')} are missing.",
            f"ingest INPUT --dataset {dataset}",
        )


def _check_exclusions(dataset: DatasetDirectory) -> Iterator[VerificationIssue]:
    """Compare the exclusion list and the stored files with the tombstones, consent and review decisions.

    A source is withdrawn if it was removed, lacks consent or shows a minor. Its data must be deleted.
    """
    # Consent marks are the sources for which the user's input tables refuse consent or leave it unclear.
    stored_consent, current_consent = read_consent_marks(dataset), compute_consent_marks(dataset)
    refused_ids = stored_consent.refused | current_consent.refused
    expected = compute_exclusions(dataset, current_consent._replace(refused=refused_ids))
    stored_exclusions = Exclusions.from_dataset(dataset)
    sample_keys, feature_source_ids = (
        list_all_sample_keys(dataset),
        _list_sources_with_features(dataset),
    )
    select_command = f"select {dataset}"
    if stored_exclusions.list_stale_annotation_sets(dataset) or (
        expected != stored_exclusions
        and any(
            expected.is_excluded(key) != stored_exclusions.is_excluded(key)
            for key in _iter_shard_sample_keys(dataset)
        )
    ):
        yield VerificationIssue("The exclusion list is stale.", select_command)
    stored_ids = {*list_measured_sources(dataset), *map(get_source_id, sample_keys), *feature_source_ids}
    stored_ids |= list_snapshot_sources(dataset)
    if list_tombstones(dataset) & stored_ids:
        yield VerificationIssue("A removal was not finished.", f"remove {dataset}")
    elif any(map(expected.is_withdrawn, sample_keys)):
        yield VerificationIssue("Samples of a withdrawn source are still stored.", select_command)
    elif expected.withdrawn_sources & feature_source_ids:
        yield VerificationIssue(
            "A removal was not finished: features of a withdrawn source are still stored.", select_command
        )


def _iter_shard_sample_keys(dataset: DatasetDirectory) -> Iterator[str]:
    for annotation_set in dataset.list_annotation_sets():
        table = ShardIndex.from_dataset(annotation_set, [SAMPLE_KEY_COLUMN]).table
        yield from table[SAMPLE_KEY_COLUMN].to_pylist()


def _list_sources_with_features(dataset: DatasetDirectory) -> set[str]:
    """List the ids of the sources with a per-clip feature file, such as an embedding, of any version."""
    directories = dataset.features_directory.glob("*/")
    stems = {name.partition(".")[0] for directory in directories for name in list_file_names(directory)}
    return {get_source_id(stem) for stem in stems if "-" in stem}  # skips extractor.json


def _check_shards(dataset: DatasetDirectory) -> Iterator[VerificationIssue]:
    """Compare the shard index with the catalog and with the shard files."""
    plan = AnnotationPlan(dataset)  # lists the kept clips (they passed the filters), and which are missing
    rows = ShardIndex.from_dataset(dataset, SUMMARY_COLUMNS).summary_rows
    annotate_command, repair_command = dataset.format_annotate_command(), f"verify {dataset} --repair"
    if plan.is_catalog_stale:
        yield VerificationIssue("Some review decisions are not in the catalog.", f"select {dataset}")
    if plan.missing_keys:
        yield VerificationIssue(
            f"The shards lack {format_count(len(plan.missing_keys), 'kept clip')}.", annotate_command
        )
    for name in dataset.list_snapshot_names():
        snapshot = dataset.select_snapshot(name)
        if keys := set(AnnotationPlan(snapshot).missing_keys) - set(plan.missing_keys):
            yield VerificationIssue(
                f"The shards lack {format_count(len(keys), 'clip')} of the snapshot {name}.",
                snapshot.format_annotate_command(),
            )
    stored_shards, indexed_shards = set(list_shards(dataset)), {row["shard"] for row in rows}
    # To repack is to rewrite the shards so that their samples, splits and metadata match the catalog.
    if stored_shards >= indexed_shards and (mismatched_keys := plan.find_sample_keys_to_repack()):
        yield VerificationIssue(
            f"The shards and the catalog disagree on {format_count(len(mismatched_keys), 'clip')}, "
            f"such as {get_clip_id(min(mismatched_keys))}.",
            annotate_command,
        )
    for shard in sorted(stored_shards - indexed_shards):
        yield VerificationIssue(f"The shard {shard} is not in the index.", repair_command)
    for shard in sorted((stored_shards & indexed_shards) - find_up_to_date_shards(dataset, rows)):
        yield VerificationIssue(
            f"The shard {shard} contains samples that are not in the index.", repair_command
        )


def _check_split_leakage(dataset: DatasetDirectory) -> Iterator[VerificationIssue]:
    """Find sources, creators and duplicate footage that occur in more than one split.

    A clip's split is the one in the shards, or else the one in the catalog.
    """
    rows = ShardIndex.from_dataset(dataset, SUMMARY_COLUMNS).summary_rows
    # `SNAPSHOT_SPLIT` holds the samples that only a snapshot still uses.
    shard_splits = {row["clip_id"]: row["split"] for row in rows if row["split"] != SNAPSHOT_SPLIT}
    duplicates = DuplicateIndex(read_duplicate_matches(dataset))
    columns = ["clip_id", "source_id", "start_s", "end_s", "split", "provenance"]  # the video's metadata
    clips = [
        clip | {"split": split}
        for clip in catalog.read_clips(dataset, columns).to_pylist()
        if (split := shard_splits.get(clip["clip_id"], clip["split"]))
    ]
    splits_by_group = defaultdict(set)
    for clip in clips:
        splits_by_group[f"source {clip['source_id']}"].add(clip["split"])
        if creator := normalize_creator(json.loads(clip["provenance"]).get("creator")):
            splits_by_group[f"creator {creator}"].add(clip["split"])
    for clip in clips:
        for match in duplicates.find_matches(clip):
            group = f"footage of {' and '.join(sorted([match.first, match.second]))}"
            splits_by_group[group] |= {clip["split"], *splits_by_group[f"source {match.second}"]}
    for group, splits in sorted(splits_by_group.items()):
        if len(splits) > 1:
            yield VerificationIssue(
                f"The {group} is in {' and '.join(sorted(splits))}.",
                f"select {dataset} && tiktok3k {dataset.format_annotate_command()}",
            )
