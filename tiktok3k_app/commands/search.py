"""`tiktok3k search`: ranks clips by the cosine similarity of their image-text embeddings to a query.

A kept clip is one that passed the dataset's filter rules and review. The catalog is the table of clips, and
provenance is the metadata of a clip's video. A tag is a predicted category, such as the dance genre.
"""

import logging
from json import dumps, loads
from pathlib import Path
from typing import Any

from tiktok3k.dataset.catalog import TAG_NAMES
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import require
from tiktok3k.formatting import format_count, strip_control_characters
from tiktok3k.search import DEFAULT_LIMIT, ClipSearch, format_missing_embeddings_hint

logger = logging.getLogger(__name__)


def run_search(
    dataset: Path,
    text: str | None = None,
    /,
    *,
    like: str | None = None,
    limit: int = DEFAULT_LIMIT,
    where: str | None = None,
    json: bool = False,
) -> None:
    """List the kept clips that match a description, or that look like one clip, best first.

    Args:
        dataset: The dataset directory.
        text: A description in English, such as "outdoor ballet".
        like: The id of a kept clip, instead of TEXT.
        limit: The maximum number of results.
        where: Search only the clips for which this SQL expression over the catalog's columns is true.
        json: Print a JSON array of the catalog rows, each with its `similarity`.
    """
    require(
        (text is None) != (like is None),
        'pass either a TEXT, such as "outdoor ballet", or --like CLIP_ID, but not both',
    )
    search = ClipSearch(dataset)
    if like is None:
        results = search.search_text(text or "", limit=limit, where=where)
    else:
        results = search.search_similar(like, limit=limit, where=where)
    if skipped_count := search.count_unsearchable_clips():
        advice = format_missing_embeddings_hint(DatasetDirectory.from_path(dataset))
        logger.warning("skipped %s without an embedding; %s", format_count(skipped_count, "clip"), advice)
    results = results.drop_columns("track")  # the dancer's boxes
    rows = [{**row, "provenance": loads(row["provenance"])} for row in results.to_pylist()]
    print(dumps(rows, indent=1) if json else _format_table(rows) if rows else "No clip matches.")


def _format_table(rows: list[dict[str, Any]]) -> str:
    lines = [["similarity", "clip_id", "seconds", *TAG_NAMES, "input"]]  # `input` is the video's URL or path
    lines += [
        [
            f"{row['similarity']:.3f}",
            row["clip_id"],
            f"{row['start_s']:.1f}-{row['end_s']:.1f}",
            *(row[name] or "" for name in TAG_NAMES),
            row["provenance"]["input"],
        ]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rows_text = ("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)
    return "\n".join(map(strip_control_characters, rows_text))
