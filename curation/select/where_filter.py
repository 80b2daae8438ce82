"""`select --where`: rejects the segments (candidate clips) for which a SQL expression is not true.

The manifest is the user's list of sources (input videos). The catalog is the dataset's table of segments.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from curation.select.rules import WHERE_REASON
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.where import compute_where_mask
from tiktok3k.errors import Tiktok3kError
from tiktok3k.formatting import strip_control_characters

logger = logging.getLogger(__name__)


def validate_where_syntax(expression: str) -> None:
    """Raise if `expression` does not parse. Its columns are checked once there are segments."""
    import duckdb

    try:
        duckdb.SQLExpression(expression)
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0]
        raise Tiktok3kError(f"--where {expression!r} is invalid: {cause}") from error


def find_mismatched_clips(
    dataset: DatasetDirectory,
    expression: str,
    clips: pa.Table,
    sources: Sequence[Mapping[str, Any]],
    manifest_columns: Collection[str],
    ignore_errors: bool,
) -> set[str]:
    """Return the ids of the `clips` for which `expression` is false or NULL.

    Args:
        dataset: The dataset.
        expression: It can use the columns of `clips`, and `manifest_columns` of each clip's source row.
        clips: The segments that have quality scores.
        sources: The sources table, which the `source_row` column of `clips` indexes.
        manifest_columns: Of all sources, so that a column exists before one of its rows has a segment.
        ignore_errors: If the stored expression fails, return the ids that it last rejected. It can fail
            after `tiktok3k remove` deletes the last row that has one of its columns.
    """
    if not clips.num_rows:
        return set()
    for name in sorted(set(manifest_columns) - set(clips.column_names)):
        values = pa.array([source.get(name) for source in sources], pa.string())
        clips = clips.append_column(name, values.take(clips["source_row"]))
    try:
        mask = compute_where_mask(clips, expression)
    except Tiktok3kError as error:
        if catalog.read_stored_rules(dataset).get("where") != expression:
            raise
        message = f"the stored {error}. To drop it, run `tiktok3k select {dataset} --where none`"
        if not ignore_errors:
            raise Tiktok3kError(strip_control_characters(message)) from error
        logger.warning(strip_control_characters(f"The verdicts of --where are unchanged, since {message}"))
        rows = catalog.read_clips(dataset, ["clip_id", "reasons"]).to_pylist()
        return {row["clip_id"] for row in rows if WHERE_REASON in row["reasons"]}
    return set(clips["clip_id"].filter(~mask).to_pylist())
