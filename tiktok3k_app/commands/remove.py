"""`tiktok3k remove` and `tiktok3k reinstate`: delete sources permanently, and undo a refusal of consent.

A source is an input video, and the manifest is the user's table of them. Consent is the filmed person's. A
source is withdrawn, and its data deleted, once it is removed, lacks consent or shows a minor. A tombstone is
a hash that blocks a removed source's return. The catalog lists the clips, and a snapshot is a copy of it.
The exclusions list what readers must skip. A consent mark is a file that records a source's lack of consent.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from curation.catalog_builder import rebuild_catalog
from curation.consent import compute_consent_marks, read_consent_marks
from curation.inputs import compute_creator_tombstone
from curation.removal import delete_withdrawals, delete_withdrawn_data, purge_removed_sources
from curation.select.cache import read_duplicate_matches
from curation.select.decisions import ReviewDecisionIndex
from curation.select.exclusions import update_exclusions
from curation.select.ranking import DuplicateIndex
from curation.select.withdrawals import find_duplicate_sources
from curation.source_lookup import SourceLookup
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow
from tiktok3k.dataset.tombstones import list_tombstones, write_tombstones
from tiktok3k.dataset.usage import list_training_runs
from tiktok3k.errors import require
from tiktok3k.formatting import format_count, strip_control_characters
from tiktok3k.options import flatten_options
from tiktok3k.shards.status import list_all_sample_keys
from tiktok3k.shards.unpacked import get_clip_id, get_source_id
from tiktok3k.storage.hashing import compute_short_hash

_QUERY_HASH_SALT = "asked"
"""Part of the stored tombstone name of a flag value, so it must not change."""


@flatten_options
@dataclass(frozen=True, kw_only=True)
class SourceQuery:
    """The flags that select sources."""

    source: tuple[str, ...] = ()
    """A video: its URL or path as in the manifest, or its source_id. Each of these flags can be repeated."""
    creator: tuple[str, ...] = ()
    """All of a creator's videos."""
    clip: tuple[str, ...] = ()
    """The video that this clip is from."""

    def find_sources(self, dataset: DatasetDirectory, lookup: SourceLookup) -> dict[str, set[str]]:
        """Return the source ids that match each flag value, keyed by the tombstone of that value."""
        results = [
            *(
                ("--source", name, compute_short_hash(_QUERY_HASH_SALT, name), lookup.find_by_name(name))
                for name in self.source
            ),
            *(
                (
                    "--clip",
                    name,
                    compute_short_hash(_QUERY_HASH_SALT, name),
                    _find_by_clip(dataset, lookup, name),
                )
                for name in self.clip
            ),
            *(
                ("--creator", name, compute_creator_tombstone(name), lookup.find_by_creator(name))
                for name in self.creator
            ),
        ]
        tombstones = list_tombstones(dataset)
        for flag, name, tombstone, source_ids in results:
            require(
                source_ids or tombstone in tombstones,
                f"{dataset} has no source that matches {flag} {strip_control_characters(name)}; "
                "see the tables in its catalog directory",
            )
        return {tombstone: source_ids for _, _, tombstone, source_ids in results}


def run_remove(dataset: Path, /, *, query: SourceQuery = SourceQuery(), yes: bool = False) -> None:
    """Permanently delete videos and their duplicates from a dataset and its exports.

    With --creator, videos of that creator that are ingested later are excluded too.

    Args:
        dataset: The dataset directory.
        query: The flags that select the videos.
        yes: Skip the confirmation prompt.
    """
    directory = DatasetDirectory.from_path(dataset)
    tombstones = list_tombstones(directory)
    require(query != SourceQuery() or tombstones, "specify what to remove: --source, --creator or --clip")
    lookup = SourceLookup(directory)
    ids_by_tombstone = query.find_sources(directory, lookup)
    requested_ids = set().union(*ids_by_tombstone.values())
    duplicate_ids = find_duplicate_sources(requested_ids, DuplicateIndex(read_duplicate_matches(directory)))
    source_ids = (requested_ids | duplicate_ids) - tombstones
    if source_ids:
        rows_to_remove = [row for row in lookup.rows if row["source_id"] in source_ids]
        _confirm_removal(directory, rows_to_remove, duplicate_ids, is_confirmed=yes)
    update_exclusions(directory, also_withdrawn=source_ids)  # first, so that readers skip them at once
    write_tombstones(directory, [*source_ids, *ids_by_tombstone])
    purge_removed_sources(directory)
    _delete_job_logs(directory)
    rebuild_catalog(directory)
    changed_exports = delete_withdrawn_data(directory)
    print(f"Removed {format_count(len(source_ids), 'video')}.")
    for path in changed_exports:
        print(f"Also deleted from the export {strip_control_characters(str(path))}")
    for path in list_training_runs(directory, (requested_ids | duplicate_ids) or tombstones):
        print(f"Training run that used them (not modified): {strip_control_characters(str(path))}")
    print("Copies of the dataset or of its exports elsewhere are not changed.")


def run_reinstate(dataset: Path, /, *, query: SourceQuery = SourceQuery()) -> None:
    """Undo a refusal of consent, or a review decision that the dancer is a minor. A removal is permanent.

    Args:
        dataset: The dataset directory.
        query: The flags that select the videos.
    """
    directory = DatasetDirectory.from_path(dataset)
    require(query != SourceQuery(), "specify what to reinstate: --source, --creator or --clip")
    requested_ids = set().union(*query.find_sources(directory, SourceLookup(directory)).values())
    # Consent marks come from manifests, and decisions from the person who ran `tiktok3k review`.
    withdrawn_ids = read_consent_marks(directory).refused | set(ReviewDecisionIndex(directory).withdrawals)
    source_ids = (requested_ids & withdrawn_ids) - list_tombstones(directory)
    require(
        source_ids,
        "none of these videos has a refusal of consent or an under-age mark of its own. A duplicate is "
        "reinstated with its original, and a removed video cannot be reinstated",
    )
    require(
        not source_ids & compute_consent_marks(directory).refused,
        "a manifest still refuses consent; change that row, and ingest the manifest again first",
    )
    delete_withdrawals(directory, source_ids)
    rebuild_catalog(directory)
    print(f"Reinstated {format_count(len(source_ids), 'video')}.")
    print(f"Next: tiktok3k ingest INPUT --dataset {directory} && tiktok3k annotate {directory}")


def _find_by_clip(dataset: DatasetDirectory, lookup: SourceLookup, clip_id: str) -> set[str]:
    """Return the source of `clip_id`, which may remain only in stored annotations or a snapshot."""
    if source_ids := lookup.find_by_clip(clip_id):
        return source_ids
    source_ids = {get_source_id(key) for key in list_all_sample_keys(dataset) if get_clip_id(key) == clip_id}
    for name in dataset.list_snapshot_names():
        clips = catalog.read_clips(dataset.select_snapshot(name), ["clip_id", "source_id"]).to_pylist()
        source_ids |= {clip["source_id"] for clip in clips if clip["clip_id"] == clip_id}
    return source_ids


def _count_snapshot_clips(dataset: DatasetDirectory, source_ids: set[str]) -> dict[str, int]:
    """Count the clips of `source_ids` in each snapshot that has any."""
    counts = {}
    for name in dataset.list_snapshot_names():
        clips = catalog.read_clips(dataset.select_snapshot(name), ["source_id"])
        counts[name] = sum(source_id in source_ids for source_id in clips["source_id"].to_pylist())
    return {name: count for name, count in counts.items() if count}


def _confirm_removal(
    dataset: DatasetDirectory, rows: list[SourceRow], duplicate_ids: set[str], is_confirmed: bool
) -> None:
    """List what will be deleted. Raise unless `is_confirmed` is set or the user confirms at the prompt."""
    print("This removes:")
    for row in {(row["source_id"], row["input"]): row for row in reversed(rows)}.values():
        remarks = []
        if row["source_id"] in duplicate_ids:
            remarks.append("a duplicate")
        if row.get("file"):
            remarks.append("your local file is not deleted")
        print(f"  {strip_control_characters(row['input'])}" + (f" ({'; '.join(remarks)})" if remarks else ""))
    source_ids = {row["source_id"] for row in rows}
    clip_ids = {get_clip_id(key) for key in list_all_sample_keys(dataset) if get_source_id(key) in source_ids}
    clips = format_count(len(clip_ids), "annotated clip")
    print(f"with {clips}, and all downloads, features, previews and exports.")
    for name, clip_count in _count_snapshot_clips(dataset, source_ids).items():
        print(f"The snapshot {name} loses {format_count(clip_count, 'clip')}.")
    if not is_confirmed:
        require(sys.stdin.isatty(), "nothing was removed; add --yes to confirm")
        require(input("Continue? [y/N] ").strip().lower() in ("y", "yes"), "nothing was removed")


def _delete_job_logs(dataset: DatasetDirectory) -> None:
    """Delete the logs and failure records of jobs, which can contain file names, URLs and creators."""
    for pattern in ("*.log", "*.failed.json"):
        for path in list(dataset.jobs_directory.rglob(pattern)):
            path.unlink(missing_ok=True)
