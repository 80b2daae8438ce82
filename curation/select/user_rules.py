"""Applies `--where` and the `--rule` plugins, which the user writes, to segments (candidate clips).

The manifest lists the sources (input videos). A plugin's verdicts are the clips that it rejects.
"""

from collections.abc import Sequence

import pyarrow as pa

from curation.select.catalog_tables import build_rule_input_table, list_manifest_columns
from curation.select.plugin_verdicts import PluginResults, evaluate_rule_plugins
from curation.select.records import Segment
from curation.select.rules import WHERE_REASON, SelectionRules
from curation.select.where_filter import find_mismatched_clips
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow


def apply_user_rules(
    dataset: DatasetDirectory,
    clips: Sequence[Segment],
    segments: pa.Table,
    sources: Sequence[SourceRow],
    rules: SelectionRules,
    ignore_errors: bool,
) -> PluginResults:
    """Apply `rules.where` and the rule plugins to the segments not already rejected for their frames."""
    if not (rules.rule or rules.where):
        return PluginResults()
    scored_clips = {clip["clip_id"]: clip for clip in clips if not clip["frame_reason"]}
    table = build_rule_input_table(list(scored_clips.values()), segments, sources, rules)
    if rules.where:
        # The manifest's columns are appended directly, which is faster than parsing `provenance` (JSON).
        columns, manifest_columns = table.drop_columns("provenance"), list_manifest_columns(sources)
        ids = find_mismatched_clips(dataset, rules.where, columns, sources, manifest_columns, ignore_errors)
        for clip_id in ids & scored_clips.keys():
            scored_clips[clip_id]["reasons"].append(WHERE_REASON)
    if not rules.rule:
        return PluginResults()
    results = evaluate_rule_plugins(dataset, table.to_pylist(), rules, ignore_errors)
    for verdicts in results.verdicts.values():
        for clip_id in verdicts["rejected_clip_ids"]:
            scored_clips[clip_id]["reasons"].append(verdicts["reason"])
    return results
