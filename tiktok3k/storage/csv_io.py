"""CSV files that are escaped against spreadsheet formula injection."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tiktok3k.storage.atomic import write_atomically

_FORMULA_PATTERN = re.compile(r"'*\s*[=+\-@\t\r]")


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write `rows` atomically under the union of their keys. Formula-like cells get a leading apostrophe."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        lines: list[Sequence[object]] = [columns, *([row.get(column) for column in columns] for row in rows)]
        csv.writer(file).writerows(map(_escape_formula, line) for line in lines)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `write_csv` added to `cell`, if any."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell
