"""Reads a manifest file of any supported format as rows of strings.

A manifest is the user's table of videos to ingest, with a URL or path in each row. `parser` interprets the
rows.
"""

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from curation.limits import MAX_MANIFEST_BYTES, MAX_ROW_COUNT
from tiktok3k.errors import Tiktok3kError, require

type RawTable = list[tuple[int, list[str]]]
"""The (row_number, cells) of each non-blank row. Row numbers are 1-based, as an editor displays them."""
type _NumberedRows = Iterator[tuple[int, list[Any]]]

URL_COLUMNS = ("url", "link", "path", "file", "video")
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROW_COUNT = 100
"""The header must be within this many rows of the start. Title rows may precede it."""
_ENCODINGS = [
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"),
    *("cp1252", "cp1251", "cp932", "gb18030", "cp949"),
]
"""Unicode, and the Windows code pages for Western European, Cyrillic, Japanese, Chinese and Korean text."""
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_IGNORED_JSON_LINE = re.compile(r"\s*($|#|//|```)")
"""A blank line, a comment or a Markdown code fence."""
_ALPHANUMERIC = re.compile("[A-Za-z0-9]")
_INVISIBLE_CHARACTER_MAP = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a")) | {0xA0: " "}
"""Deletes byte order marks, zero-width characters and DOS end-of-file marks, and maps no-break spaces."""


def normalize_column_name(cell: str) -> str:
    """Return the header cell `cell` in lowercase snake case, without surrounding markup or quotes."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", cell).lower().strip("#*:'\" "))


def is_header(cells: Iterable[str]) -> bool:
    """Return whether any of `cells` names one of `URL_COLUMNS`."""
    return any(normalize_column_name(cell) in URL_COLUMNS for cell in cells)


def read_raw_table(path: Path) -> RawTable:
    """Read a delimited text, JSON, JSON Lines, xlsx or Parquet file, enforcing the size and row limits."""
    byte_count, suffix = path.stat().st_size, path.suffix.lower()
    require(
        byte_count <= MAX_MANIFEST_BYTES,
        f"{path} has {byte_count:,} bytes, over the limit of {MAX_MANIFEST_BYTES // 10**6} MB for a manifest",
    )
    require(
        suffix not in (".xls", ".ods", ".numbers"),
        f"cannot read {suffix} files; save {path} as .xlsx or .csv",
    )
    read_rows = {".xlsx": _read_xlsx, ".xlsm": _read_xlsx, ".parquet": _read_parquet}.get(suffix, _read_text)
    row_limit_message = f"{path} is over the limit of {MAX_ROW_COUNT:,} rows; ingest it in parts"
    if read_rows is _read_text and suffix != ".json":
        require(not _exceeds_row_limit(path), row_limit_message)
    max_row_count = MAX_ROW_COUNT + 1  # including the header
    try:
        rows = ((row_number, list(map(_format_cell, cells))) for row_number, cells in read_rows(path))
        table = list(
            islice(((row_number, cells) for row_number, cells in rows if any(cells)), max_row_count + 1)
        )
    except (ValueError, KeyError, ParseError, csv.Error, zipfile.BadZipFile) as error:
        raise Tiktok3kError(f"cannot read {path}: {error}") from error
    require(len(table) <= max_row_count, row_limit_message)
    return table


def _exceeds_row_limit(path: Path) -> bool:
    """Count the rows of a text file in constant memory, before decoding it. The count is a lower bound."""
    row_count = quote_count = 0
    with path.open(encoding="latin-1") as file:
        for line in file:
            quote_count += line.count('"')
            is_outside_quotes = quote_count % 2 == 0
            row_count += is_outside_quotes and bool(_ALPHANUMERIC.search(line))
            if row_count > MAX_ROW_COUNT + HEADER_SEARCH_ROW_COUNT:
                return True
    return False


def _format_cell(cell: object) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else str(cell).translate(_INVISIBLE_CHARACTER_MAP).strip()


def _read_text(path: Path) -> _NumberedRows:
    from charset_normalizer import from_path

    # `cp_isolation` lists the encodings to try, and `threshold=1` rejects none for unusual characters.
    candidates = from_path(path, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False)
    # Prefer UTF-8: accented UTF-8 can score higher as Japanese, but other encodings are not valid UTF-8.
    best_match = min(
        candidates,
        key=lambda match: "utf_8" not in match.could_be_from_charset or "\0" in str(match),
        default=None,
    )
    unsupported_format = (
        "it is neither a video nor a manifest (CSV, TSV, xlsx, JSON Lines, Parquet or a URL list)"
    )
    if best_match is None:
        raise ValueError(unsupported_format)
    if "\0" in (text := str(best_match)):
        row_number = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"row {row_number} contains a NUL character; delete it, or else {unsupported_format}"
        )
    lines = io.StringIO(text.translate(_INVISIBLE_CHARACTER_MAP), newline=None).readlines()
    if path.suffix.lower() in _JSON_SUFFIXES and text.lstrip().startswith("["):
        return _tabulate_records(enumerate(json.loads(text), 1))
    if next(filterfalse(_IGNORED_JSON_LINE.match, lines), "").lstrip().startswith("{"):
        return _tabulate_records(_parse_json_lines(lines))
    return _parse_delimited_lines(lines)


def _parse_json_lines(lines: list[str]) -> Iterator[tuple[int, object]]:
    for row_number, line in enumerate(lines, 1):
        if not _IGNORED_JSON_LINE.match(line):
            try:
                yield row_number, json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"row {row_number} is not JSON: {error.msg}") from error


def _tabulate_records(numbered_records: Iterable[tuple[int, Any]]) -> _NumberedRows:
    """Yield the union of the records' keys as row 0, then one row per record. A scalar record is a URL."""
    records = [
        (row_number, _normalize_record(record))
        for row_number, record in islice(numbered_records, MAX_ROW_COUNT + 1)
    ]
    columns = list(dict.fromkeys(key for _, record in records for key in record))
    yield 0, columns
    yield from ((row_number, [record.get(column) for column in columns]) for row_number, record in records)


def _normalize_record(record: object) -> dict[str, object]:
    if not isinstance(record, dict):
        return {"url": record}
    return {normalize_column_name(key): value for key, value in record.items()}


def _detect_header(lines: list[str]) -> tuple[int, str]:
    """Return the index of the header line, and the delimiter that splits it into the most columns.

    With one column or no header, the delimiter is NUL, so that each line is a single cell.
    """
    for index, line in enumerate(lines[:HEADER_SEARCH_ROW_COUNT]):
        candidates = [
            (len(cells), delimiter)
            for delimiter in DELIMITERS
            if is_header(cells := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        ]
        if candidates:
            column_count, delimiter = max(candidates)
            return index, delimiter if column_count > 1 else "\0"
    return 0, "\0"


def _parse_delimited_lines(lines: list[str]) -> _NumberedRows:
    header_index, delimiter = _detect_header(lines)
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
    row_number = header_index + 1
    try:
        for cells in reader:
            end_index = header_index + reader.line_num
            is_multiline = cells and "\n" in cells[-1]
            if is_multiline and sum(line.count('"') for line in lines[row_number - 1 : end_index]) % 2:
                raise csv.Error
            yield row_number, cells
            row_number = end_index + 1
    except csv.Error as error:
        raise ValueError(
            f"row {row_number} opens a quote that is never closed, or has a cell of over "
            f"{csv.field_size_limit():,} characters"
        ) from error


def _read_xlsx(path: Path) -> _NumberedRows:
    from curation.manifest.workbook import iter_workbook_rows  # openpyxl is slow to import

    return iter_workbook_rows(
        path, lambda cells: is_header(map(_format_cell, cells)), HEADER_SEARCH_ROW_COUNT
    )


def _read_parquet(path: Path) -> _NumberedRows:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        records = (record for batch in file.iter_batches() for record in batch.to_pylist())
        yield from _tabulate_records(enumerate(records, 1))
