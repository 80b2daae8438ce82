"""Keeps or rejects each clip, and stores the result as the catalog: the tables of sources and clips.

A source is an input video. The exclusions are the list of sources and clips that shard readers must skip.
Verdicts are the clips that a user's rule rejects, and decisions are a reviewer's keeps, rejections and trims.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from curation.select.cache import SCORER_VERSION
from curation.select.catalog_tables import build_clips_table, build_sources_table
from curation.select.exclusions import update_exclusions
from curation.select.plugin_verdicts import VERDICTS_METADATA_KEY
from curation.select.rules import SelectionRules
from curation.select.selection import select_clips
from curation.select.splits import read_splits, write_splits
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow
from tiktok3k.dataset.tables import write_table


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A selection creates several containers for each clip, which the collector would traverse many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collection()
def write_catalog(
    dataset: DatasetDirectory,
    sources: list[SourceRow],
    rules: SelectionRules,
    resplit: bool = False,
    ignore_rule_errors: bool = False,
    dry_run: bool = False,
) -> None:
    """Select clips from `sources`, and update the exclusions. The caller holds the dataset's lock.

    Args:
        dataset: The dataset.
        sources: The rows of the sources table.
        rules: All rules.
        resplit: Discard the stored splits.
        ignore_rule_errors: Keep the stored verdicts of a plugin or a `--where` that fails.
        dry_run: Write neither splits nor exclusions. `dataset` must have a temporary catalog, from
            `create_temporary_catalog_view`.
    """
    decisions_hash = catalog.compute_decisions_hash(dataset)
    stored_splits = {} if resplit else read_splits(dataset)
    clips, data = select_clips(dataset, sources, stored_splits, rules, ignore_rule_errors)
    if not dry_run:
        write_splits(dataset, stored_splits | {x["source_id"]: x["split"] for x in sources if x["split"]})
    clips_table = build_clips_table(clips, data.table, sources, rules)
    metadata = {
        "rules": rules.to_stored_rules(),
        "decisions": decisions_hash,
        "scorer_version": SCORER_VERSION,
        VERDICTS_METADATA_KEY: data.plugin_results.verdicts,
        **data.metadata,
    }
    write_table(dataset.catalog_directory / catalog.SOURCES_FILE, build_sources_table(sources), {})
    write_table(dataset.catalog_directory / catalog.CLIPS_FILE, clips_table, metadata)
    if not dry_run:
        update_exclusions(dataset)
    if rules.rule:
        data.plugin_results.log_missing_features(dataset, {clip["clip_id"] for clip in clips if clip["kept"]})
