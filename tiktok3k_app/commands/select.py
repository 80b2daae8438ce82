"""`tiktok3k select`: applies the selection rules again.

The rules are filters on each video's stored scores. The catalog is the resulting table of clips, each with a
verdict: kept or rejected. A video is withdrawn if the user removed it, or it lacks consent or shows a minor.
"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from curation.select.rules import ResetOptions, SelectionRules
from curation.summary import format_catalog_summary, suggest_next_command
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import require
from tiktok3k.options import format_flag_name


def run_select(
    dataset: Path,
    /,
    *,
    dry_run: bool = False,
    same_rules: Annotated[bool, Parameter(show=False)] = False,
    rules: SelectionRules = SelectionRules(),
    resets: ResetOptions = ResetOptions(),
) -> None:
    """Select the clips again, without decoding. Only the rules that are passed change.

    Args:
        dataset: The dataset directory.
        dry_run: Print what would change, and change nothing.
        same_rules: Fail if a flag would change the stored rules.
        rules: The selection rules to change.
        resets: Which stored state to discard first.
    """
    from curation.catalog_builder import preview_selection, reselect_clips
    from curation.removal import delete_withdrawn_data
    from curation.select.changes import CatalogVerdicts, format_changes

    directory = DatasetDirectory.from_path(dataset)
    rule_flags = [*map(format_flag_name, rules.overrides), *(["--reset-rules"] if resets.reset_rules else [])]
    require(not (same_rules and rule_flags), f"--same-rules cannot be combined with {', '.join(rule_flags)}")
    previous = CatalogVerdicts.from_catalog(directory)
    if dry_run:
        with preview_selection(directory, rules, resets) as preview:
            changes = format_changes(previous, preview, dry_run=True) or [
                "No clip would be gained, lost or moved."
            ]
            print(format_catalog_summary(preview), *changes, "Dry run: nothing was changed.", sep="\n")
        return
    reselect_clips(directory, rules, resets)
    delete_withdrawn_data(directory)
    changes = format_changes(previous, directory)
    print(format_catalog_summary(directory), *changes, suggest_next_command(directory), sep="\n")
