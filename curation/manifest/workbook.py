"""Streams the rows of an xlsx workbook, so that memory depends neither on its size nor on its formatting."""

import datetime
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.utils.cell import range_boundaries
from openpyxl.xml.constants import REL_NS, SHEET_MAIN_NS


def iter_workbook_rows(
    path: Path, is_header: Callable[[Any], bool], max_header_row: int
) -> Iterator[tuple[int, list[Any]]]:
    """Yield (row_number, cells) from the first sheet that has a header row, or else from the first sheet."""
    with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # they may be wrong, or include every formatted cell
        sheets_with_header = (
            sheet
            for sheet in workbook.worksheets
            if any(map(is_header, sheet.iter_rows(max_row=max_header_row, values_only=True)))
        )
        sheet = next(sheets_with_header, workbook.worksheets[0])
        urls = _read_hyperlinks(path, sheet._worksheet_path)
        for row_number, row in enumerate(sheet.iter_rows(), 1):
            if row:
                cells = enumerate(row, 1)
                yield (
                    row_number,
                    [urls.get((column, row_number)) or _get_cell_value(cell) for column, cell in cells],
                )


def _read_hyperlinks(path: Path, sheet_member: str) -> dict[tuple[int, int], str]:
    """Return the cells' hyperlink URLs by (column, row), which openpyxl's read-only mode omits."""
    urls = {}
    with ZipFile(path) as archive:
        if (relations_member := get_rels_path(sheet_member)) not in archive.namelist():
            return {}
        relations = get_dependents(archive, relations_member)
        if not (
            targets := {
                relation.Id: relation.Target for relation in relations if relation.Target.startswith("http")
            }
        ):
            return {}
        for _, element in iterparse(archive.open(sheet_member)):
            if element.tag == f"{{{SHEET_MAIN_NS}}}hyperlink" and element.get(f"{{{REL_NS}}}id") in targets:
                urls[range_boundaries(element.get("ref"))[:2]] = targets[element.get(f"{{{REL_NS}}}id")]
            element.clear()
    return urls


def _get_cell_value(cell: Any) -> object:
    value = cell.value
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        # A spreadsheet parses a typed 0:12 as h:mm and displays it unchanged, but the user means m:ss.
        return value.total_seconds() / (1 if "s" in cell.number_format.lower() else 60)
    return value
