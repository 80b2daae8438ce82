"""Stratifies clips for `--balance`, which divides `--target` equally among the combinations of column values.

A cell is one such combination, as in a contingency table. A tag is a column that a classifier predicts. The
manifest is the user's list of inputs, and the catalog is the dataset's table of clips. A clip's `provenance`
is its manifest row as JSON, and its `framing` is how much of the body is visible.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from curation.select.rules import SelectionRules
from tiktok3k.dataset import catalog
from tiktok3k.errors import require

type Cell = tuple[str | None, ...]
"""One lowercase value for each balanced column, or None where a clip has none."""

_CLIP_COLUMNS = (*catalog.TAG_NAMES, "framing")
_SEPARATORS = re.compile(r"[-_\s]")
_MAX_CELL_COUNT = 10_000
"""With more combinations of values, only those that have a clip count as cells."""


@dataclass(frozen=True)
class CellDistribution:
    """The number of kept clips in each cell."""

    columns: Sequence[str]
    clip_counts: dict[Cell, int]
    """It includes the empty cells."""
    quota: int
    """An equal fraction of `--target`, or without one, of the kept clips. It is at least 1."""

    def list_underfilled_cells(self) -> list[tuple[Cell, int]]:
        """List the cells below `quota` with their counts, lowest first. Cells with a None are omitted."""
        items = [(cell, n) for cell, n in self.clip_counts.items() if n < self.quota and None not in cell]
        return sorted(items, key=lambda item: item[1])


def get_cell(
    clip: Mapping[str, Any],
    manifest_row: Mapping[str, Any],
    columns: Sequence[str],
    tags: Mapping[str, Sequence[str]],
) -> Cell:
    """Return the cell of `clip`. `tags` are the user's tag lists, by name."""
    values = (
        manifest_row.get(name) or (clip.get(name) if name in _CLIP_COLUMNS or name in tags else None)
        for name in columns
    )
    return tuple(
        _normalize_value(value, name, tuple(tags.get(name, ()))) if value else None
        for name, value in zip(columns, values, strict=True)
    )


@cache
def _normalize_value(value: str, column: str, tag_list: tuple[str, ...]) -> str:
    """Return `value` in lowercase, or the classifier's label if that differs only in its separators."""
    labels = _list_predictable_values(column, {column: tag_list} if tag_list else {})
    labels_by_key = {_SEPARATORS.sub("", label): label for label in labels}
    lowercase = value.lower()
    return lowercase if lowercase in labels else labels_by_key.get(_SEPARATORS.sub("", lowercase), lowercase)


def validate_balance_columns(rules: SelectionRules, manifest_columns: Collection[str]) -> None:
    """Raise unless each of `rules.balance` is a tag, `framing` or one of `manifest_columns`."""
    names = list(dict.fromkeys([*_CLIP_COLUMNS, *rules.tag_lists, *sorted(manifest_columns)]))
    for name in rules.balance:
        require(name in names, f"--balance must be among {', '.join(names)}, or `none`, got {name!r}")


def format_cell(cell: Cell) -> str:
    """Format as `ballet / outdoor`."""
    return " / ".join(value or "unspecified" for value in cell)


def list_cell_columns(rules: SelectionRules) -> list[str]:
    """List the catalog columns that `compute_cell_distribution` needs."""
    return list(dict.fromkeys(["provenance", *_CLIP_COLUMNS, *rules.tag_lists]))


def compute_cell_distribution(
    clips: Sequence[Mapping[str, Any]], rules: SelectionRules, columns: Sequence[str]
) -> CellDistribution:
    """Count the kept `clips` in each combination of the values of `columns`."""
    tag_lists = rules.tag_lists
    manifest_rows = [json.loads(clip["provenance"]) for clip in clips]
    counts = Counter(get_cell(*rows, columns, tag_lists) for rows in zip(clips, manifest_rows, strict=True))
    values = [{cell[index] or "" for cell in counts} - {""} for index in range(len(columns))]
    for name, column_values in zip(columns, values, strict=True):
        if any(clip.get(name) and not row.get(name) for clip, row in zip(clips, manifest_rows, strict=True)):
            column_values.update(_list_predictable_values(name, tag_lists))
    is_small = math.prod(map(len, values)) <= _MAX_CELL_COUNT
    empty_cells: dict[Cell, int] = dict.fromkeys(product(*map(sorted, values)) if is_small else (), 0)
    clip_counts = empty_cells | counts
    total_count = len(clips) if rules.target is None else rules.target
    return CellDistribution(columns, clip_counts, max(total_count // max(len(clip_counts), 1), 1))


def _list_predictable_values(name: str, tag_lists: Mapping[str, Sequence[str]]) -> list[str]:
    from curation.select.content.prompts import read_prompts

    values = {"camera": ("static", "moving"), **read_prompts(), **tag_lists}.get(name, ())
    return [value.lower() for value in values]
