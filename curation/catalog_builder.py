"""Rebuilds the catalog, the tables of sources (input videos) and clips, from measurements (frame analyses).

Selection gives each clip a verdict: kept or rejected. A manifest is the user's table of videos to ingest.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields

from curation.consent import read_consent_marks, update_consent_marks
from curation.inputs import read_input_entries
from curation.manifest.consent import AMBIGUOUS_CONSENT
from curation.measure.measurements import list_measured_sources, read_failures
from curation.measure.versions import OUTDATED_REASON, is_marked_outdated, list_outdated_sources
from curation.select.catalog_writer import write_catalog
from curation.select.changes import CatalogVerdicts, format_changes
from curation.select.dry_run import create_temporary_catalog_view
from curation.select.rule_plugins import load_rule_plugins
from curation.select.rules import ResetOptions, SelectionRules
from curation.select.tags import load_tag_embeddings
from curation.select.where_filter import validate_where_syntax
from curation.source_resolver import resolve_sources
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow
from tiktok3k.dataset.tombstones import build_redacted_row, list_tombstones
from tiktok3k.errors import require
from tiktok3k.options import format_flag_name
from tiktok3k.storage.atomic import list_file_names

logger = logging.getLogger(__name__)


def list_blocked_sources(dataset: DatasetDirectory) -> dict[str, str]:
    """Return the sources that are neither downloaded nor selected, with the reason."""
    consent = read_consent_marks(dataset)
    return {
        **dict.fromkeys(consent.ambiguous, f"{AMBIGUOUS_CONSENT} in another row for this video"),
        **dict.fromkeys(consent.refused, "a manifest refused consent; only `tiktok3k reinstate` lifts that"),
        **dict.fromkeys(list_tombstones(dataset), "it was removed on request"),
    }


def rebuild_catalog(
    dataset: DatasetDirectory,
    rules: SelectionRules | None = None,
    resets: ResetOptions = ResetOptions(),
    pending: Mapping[str, str] = {},
) -> list[SourceRow]:
    """Select clips from all ingested videos, and return the rows of the sources table.

    Args:
        dataset: The dataset.
        rules: Overrides of the stored rules. The clips whose verdict changes are logged. With None they are
            not, and a rule that fails keeps its stored verdicts, so that it cannot block a removal.
        resets: The stored state to discard.
        pending: The reason for each source that this run left pending.
    """
    with dataset.acquire_write_lock():
        if rules is None:
            merged_rules, previous = SelectionRules.from_stored(catalog.read_stored_rules(dataset)), None
        else:
            merged_rules, previous = (
                merge_with_stored_rules(dataset, rules, resets),
                CatalogVerdicts.from_catalog(dataset),
            )
        update_consent_marks(dataset)
        rows = list(resolve_sources(dataset, read_input_entries(dataset)))
        measured_ids, failures = list_measured_sources(dataset), read_failures(dataset)
        for row in rows:
            source_id = row["source_id"]
            if row["status"] == "ok" and source_id not in measured_ids:
                row["status"] = "failed" if source_id in failures else "pending"
                row["reason"] = failures.get(source_id, "not measured yet")
            if row["status"] == "pending":
                row["reason"] = pending.get(source_id, row["reason"])
        _mark_outdated_sources(dataset, rows, pending)
        rows = _mark_blocked_sources(dataset, rows)
        write_catalog(dataset, rows, merged_rules, resets.resplit, ignore_rule_errors=rules is None)
        if lines := format_changes(previous, dataset):
            logger.info("\n".join(lines))
        return rows


def reselect_clips(
    dataset: DatasetDirectory, rules: SelectionRules = SelectionRules(), resets: ResetOptions = ResetOptions()
) -> None:
    """Select again from the catalog's sources. No annotations are deleted, so a rejection can be undone."""
    with dataset.acquire_write_lock():
        merged_rules = merge_with_stored_rules(dataset, rules, resets)
        if list_file_names(dataset.inputs_directory):
            update_consent_marks(dataset)
        write_catalog(dataset, _read_source_rows(dataset), merged_rules, resets.resplit)


@contextmanager
def preview_selection(
    dataset: DatasetDirectory, rules: SelectionRules, resets: ResetOptions
) -> Iterator[DatasetDirectory]:
    """Yield a temporary view of `dataset` with the catalog that `reselect_clips` would write."""
    with dataset.acquire_lock_if_writable(), create_temporary_catalog_view(dataset) as overlay:
        merged_rules = merge_with_stored_rules(dataset, rules, resets)
        write_catalog(overlay, _read_source_rows(overlay), merged_rules, resets.resplit, dry_run=True)
        yield overlay


def apply_pending_review_decisions(dataset: DatasetDirectory) -> None:
    """Apply the keep and reject decisions of a `tiktok3k review` that is still running, or was killed."""
    if catalog.is_catalog_stale(dataset):
        reselect_clips(dataset)


def merge_with_stored_rules(
    dataset: DatasetDirectory, rules: SelectionRules, resets: ResetOptions
) -> SelectionRules:
    """Return the rules that a selection with these flags would use. Raise if one of the flags is invalid.

    It also fetches the text encoder for a new `--tag` value, so that a Slurm job needs no internet access.
    """
    load_rule_plugins(rules.rule)
    if rules.where:
        validate_where_syntax(rules.where)
    stored = {} if resets.reset_rules else catalog.read_stored_rules(dataset)
    unknown_names = sorted(stored.keys() - {field.name for field in fields(SelectionRules)})
    require(
        not unknown_names,
        f"{dataset} has rules of a later release: {list(map(format_flag_name, unknown_names))}; "
        f"upgrade tiktok3k, or discard all stored rules with `tiktok3k select {dataset} --reset-rules`",
    )
    merged_rules = rules.apply_to(stored)
    if rules.tag:
        load_tag_embeddings(dataset, merged_rules)
    return merged_rules


def _read_source_rows(dataset: DatasetDirectory) -> list[SourceRow]:
    rows = catalog.read_sources(dataset).to_pylist()
    _mark_outdated_sources(dataset, rows, {})
    return _mark_blocked_sources(dataset, rows)


def _mark_outdated_sources(
    dataset: DatasetDirectory, rows: list[SourceRow], pending: Mapping[str, str]
) -> None:
    """Mark the rows whose old-version measurements could not be replaced. Clips and annotations are kept."""
    failures = read_failures(dataset)
    if not (failures or pending or any(map(is_marked_outdated, rows))):
        return  # listing the outdated sources takes a system call for each one
    outdated_ids = list_outdated_sources(dataset)
    for row in rows:
        source_id = row["source_id"]
        if source_id not in outdated_ids:
            if is_marked_outdated(row):
                row["status"], row["reason"] = "ok", None
        elif row["status"] == "ok" and source_id in failures:  # a rerun would not try it again
            row["reason"] = (
                f"its outdated measurements are used, since measuring failed: {failures[source_id]}"
            )
        elif row["status"] == "ok" and source_id in pending:
            row["status"] = "pending"
            row["reason"] = f"{OUTDATED_REASON}; the last attempt ended with: {pending[source_id]}"


def _mark_blocked_sources(dataset: DatasetDirectory, rows: list[SourceRow]) -> list[SourceRow]:
    """Return `rows` with blocked sources marked `removed`, and those with a deletion tombstone redacted."""
    blocked, tombstones = list_blocked_sources(dataset), list_tombstones(dataset)
    rows = [build_redacted_row(row["source_id"]) if row["source_id"] in tombstones else row for row in rows]
    for row in rows:
        if row["source_id"] in blocked and row["status"] != "removed":
            row["status"], row["reason"] = "removed", blocked[row["source_id"]]
    return rows
