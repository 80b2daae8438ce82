"""Which samples a dataset should have, and which of them are stored, failed or missing.

A sample is one annotated clip, with a unique key. It is first a file of its own (unpacked), and then packed
into a shard (a WebDataset tar file). An annotation set is the samples from one annotator, a model whose
settings are its spec. The catalog is the table of clips, and a snapshot is a saved copy of it.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from annotate.config import AnnotationSpec, AnnotatorOptions
from tiktok3k.dataset import catalog
from tiktok3k.dataset.clip_tasks import ClipTask, iter_clip_tasks
from tiktok3k.dataset.layout import SNAPSHOT_SPLIT, DatasetDirectory
from tiktok3k.dataset.sample_keys import KEY_COLUMNS, compute_sample_keys
from tiktok3k.errors import require
from tiktok3k.shards.exclusions import Exclusions, create_annotation_set, read_kept_clips
from tiktok3k.shards.index import METADATA_HASH_COLUMN, SAMPLE_KEY_COLUMN, SUMMARY_COLUMNS, ShardIndex
from tiktok3k.shards.status import ExpectedSample, list_stored_sample_keys
from tiktok3k.shards.sync import sync_shards
from tiktok3k.shards.unpacked import get_clip_id
from tiktok3k.storage.atomic import list_file_names, read_json, write_json

_FAILURE_SUFFIX = ".failed.json"


class AnnotatorRecord(TypedDict):
    """The content of `annotations/annotator.json`."""

    recipe: dict[str, Any]
    """The annotator's settings: `AnnotationSpec.to_dict()`."""
    revisions: Any
    """The hashes or commits that identify the weights."""


class AnnotationPlan:
    """The status of one annotation set, for the catalog or snapshot that `dataset` selects.

    `options` must agree with the stored samples.
    """

    def __init__(self, dataset: DatasetDirectory, options: AnnotatorOptions = AnnotatorOptions()) -> None:
        self.dataset, stored_keys = dataset, list_stored_sample_keys(dataset)
        record = read_annotator_record(dataset)
        self._record = record if stored_keys else None  # until a sample is stored, it is only a default
        stored_spec = AnnotationSpec(**record["recipe"]) if record else None
        self.spec = options.resolve_spec(stored_spec)
        require(
            not self._record or stored_spec == self.spec,
            f"{dataset} is annotated with {stored_spec}, and an annotation set holds one annotator's output. "
            f"Omit the flags to continue it, or store {self.spec} in another set with --annotations NAME.",
        )
        self.is_catalog_stale = dataset.snapshot is None and catalog.is_catalog_stale(dataset)
        self.exclusions = Exclusions.from_dataset(dataset)
        """The clips that the user removed or rejected, or whose video lacks consent or shows a minor."""
        self.expected_samples, frame_counts = self._read_expected_samples(dataset)
        self.frame_counts = {
            sample.sample_key: count
            for sample, count in zip(self.expected_samples, frame_counts, strict=True)
        }
        """By the key of each expected sample."""
        self._all_stored_keys = stored_keys
        file_names = list_file_names(dataset.annotations_directory)
        unstored_keys = [key for key in self.frame_counts if key not in stored_keys]
        self.stored_keys = [key for key in self.frame_counts if key in stored_keys]
        self.failed_keys = [key for key in unstored_keys if key + _FAILURE_SUFFIX in file_names]
        self.missing_keys = [key for key in unstored_keys if key + _FAILURE_SUFFIX not in file_names]

    @property
    def revisions(self) -> dict[str, str] | None:
        """The revisions of the weights that produced the stored samples."""
        return self._record["revisions"] if self._record else None

    def list_shard_samples(self) -> list[ExpectedSample]:
        """List what belongs in the shards once annotated: the catalog's samples, then the snapshots'.

        A sample that only a snapshot needs has the split `SNAPSHOT_SPLIT`, which other readers skip.
        """
        dataset = self.dataset.select_snapshot(None)
        current = (
            self.expected_samples if dataset == self.dataset else self._read_expected_samples(dataset)[0]
        )
        samples = {sample.sample_key: sample for sample in current}
        for name in dataset.list_snapshot_names():
            for sample in self._read_expected_samples(dataset.select_snapshot(name))[0]:
                if sample.sample_key not in samples:
                    samples[sample.sample_key] = replace(sample, split=SNAPSHOT_SPLIT)
        return list(samples.values())

    def find_sample_keys_to_repack(self, splits_only: bool = False) -> set[str]:
        """Return the keys on which the shard index and the stored expected samples disagree.

        With `splits_only`, it ignores what does not affect training: metadata, excluded samples, and those
        of snapshots. A snapshot has its own splits, so its plan returns only the samples that are unpacked.
        """
        rows = ShardIndex.from_dataset(self.dataset, SUMMARY_COLUMNS).summary_rows
        if self.dataset.snapshot is not None:
            return set(self.stored_keys) - {row[SAMPLE_KEY_COLUMN] for row in rows}
        if splits_only:
            packed = {
                (row[SAMPLE_KEY_COLUMN], row["split"])
                for row in rows
                if row["split"] != SNAPSHOT_SPLIT and not self.exclusions.is_excluded(row[SAMPLE_KEY_COLUMN])
            }
            expected = {(sample.sample_key, sample.split) for sample in self.expected_samples}
        else:
            packed = {(row[SAMPLE_KEY_COLUMN], row[METADATA_HASH_COLUMN]) for row in rows}
            expected = {(sample.sample_key, sample.metadata_hash) for sample in self.list_shard_samples()}
        return {key for key, _ in packed ^ {pair for pair in expected if pair[0] in self._all_stored_keys}}

    def require_review_decisions_applied(self) -> None:
        """Raise if the catalog lacks any of the user's decisions to accept, reject or trim a clip."""
        require(
            not self.is_catalog_stale,
            f"the last review decisions are not in the catalog yet; run `tiktok3k select {self.dataset}`",
        )

    def iter_tasks(self, sample_keys: Collection[str]) -> Iterator[ClipTask]:
        """Yield the clips to annotate for `sample_keys`, longest first, so that no long clip starts last."""
        ordered_keys = sorted(sample_keys, key=lambda key: -self.frame_counts[key])
        return iter_clip_tasks(self.dataset, ((key, get_clip_id(key)) for key in ordered_keys))

    def write_annotator_record(self, revisions: dict[str, str]) -> None:
        """Record the spec and `revisions`. Raise if stored samples come from others."""
        record = AnnotatorRecord(recipe=self.spec.to_dict(), revisions=revisions)
        path = _get_record_path(self.dataset)
        require(
            self._record is None or self._record == record,
            f"{self.dataset} was annotated with the weights and version named in {path}, and these are "
            f"{revisions}; give the original weights with --weights",
        )
        if not (self._record and path.exists()):
            write_annotator_record(self.dataset, record)

    def delete_failures(self) -> None:
        """Make the failed samples missing again."""
        for key in self.failed_keys:
            get_failure_path(self.dataset, key).unlink(missing_ok=True)
        self.missing_keys, self.failed_keys = self.missing_keys + self.failed_keys, []

    def _read_expected_samples(self, dataset: DatasetDirectory) -> tuple[list[ExpectedSample], list[int]]:
        """Return the sample and the frame count of each clip that passed the quality filters (`kept`)."""
        # `provenance` is the metadata of the clip's video, such as its creator and license.
        clips = read_kept_clips(dataset, [*KEY_COLUMNS, "split", "provenance"])
        clip_ids, splits, provenance = clips.select(["clip_id", "split", "provenance"]).to_pydict().values()
        keys = compute_sample_keys(clips, self.spec.to_dict())
        return list(map(ExpectedSample, clip_ids, keys, splits, provenance)), clips["frames"].to_pylist()


def pack_samples(dataset: DatasetDirectory, options: AnnotatorOptions = AnnotatorOptions()) -> AnnotationPlan:
    """Bring the selected set's shards up to date with the catalog and all snapshots, and return its plan."""
    with dataset.select_snapshot(None).acquire_write_lock():
        plan = AnnotationPlan(dataset, options)
        if plan.stored_keys:
            create_annotation_set(dataset)
        sync_shards(dataset, plan.list_shard_samples())
    return plan


def get_failure_path(dataset: DatasetDirectory, sample_key: str) -> Path:
    """Return the path of the file that records why `sample_key` failed."""
    return dataset.annotations_directory / f"{sample_key}{_FAILURE_SUFFIX}"


def write_annotator_record(dataset: DatasetDirectory, record: AnnotatorRecord) -> None:
    """Create the selected annotation set if necessary, and record what its samples come from."""
    create_annotation_set(dataset)
    write_json(_get_record_path(dataset), record)


def read_annotator_record(dataset: DatasetDirectory) -> AnnotatorRecord | None:
    """Read the selected set's record. The shard index repeats it, for a copy of the shards alone."""
    if (path := _get_record_path(dataset)).exists():
        return read_json(path)
    spec = dict(ShardIndex.from_dataset(dataset, ["split"]).annotator or {})
    revisions = spec.pop("revisions", None)
    return {"recipe": spec, "revisions": revisions} if spec else None


def _get_record_path(dataset: DatasetDirectory) -> Path:
    return dataset.annotations_directory / "annotator.json"
