"""Parses the INPUT argument of `tiktok3k ingest` into `ManifestRow` objects.

INPUT is a directory, a video file, a URL, or a manifest: a table with the URL or path of a video in each row.
The TikTok benchmark is a public dance dataset, whose test videos are recognized by name.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from curation.download.urls import is_url, redact_secrets
from curation.limits import MAX_ROW_COUNT
from curation.manifest.columns import resolve_column_names
from curation.manifest.paths import (
    get_tiktok_benchmark_split,
    has_video_suffix,
    is_dataset,
    is_remote,
    is_url_or_file,
    list_videos,
    resolve_local_path,
)
from curation.manifest.readers import DELIMITERS, HEADER_SEARCH_ROW_COUNT, RawTable, is_header, read_raw_table
from curation.manifest.values import parse_seconds, parse_split
from tiktok3k.dataset.layout import WHOLE_SOURCE_CROP
from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.storage.csv_io import unescape_formula

RELEASE_COLUMNS = ("clip_id", "crop", "sha256")
"""A row with all of these specifies one clip of a published dataset, from `export --format release`."""

_CROP = re.compile(r"\d+ \d+ [1-9]\d* [1-9]\d*")
_COMMENT_PREFIX = re.compile(r"#( |#|$|https?:)|```")
_TOTAL_LABEL = re.compile(
    r"((grand |sub-?)?totals?|sum|count|summe|gesamt|totale|合计|总计|合計)([\s:(][^/.]*)?", re.I
)
_MAX_EXCERPT_LENGTH = 200


@dataclass(frozen=True)
class ManifestRow:
    """One requested video, or a time span of it."""

    input: str
    """The URL or path as it was written."""
    path: Path | None
    """None for a URL."""
    start_s: float | None = None
    end_s: float | None = None
    split: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    """The other non-empty cells, such as `creator` and `license`, by column name."""
    row_number: int | None = None
    """1-based, as an editor displays it."""


def read_manifest_rows(argument: str) -> list[ManifestRow]:
    """Return the rows of `argument`: a manifest, a directory, a video or a URL. Raise if there are none."""
    path = Path(argument)
    if is_remote(argument, Path()):
        return [ManifestRow(argument, None)]
    require(
        path.exists(),
        f"{argument} does not exist; INPUT is a manifest, a directory, a video, a URL or ytsearchN:TEXT",
    )
    require(
        not is_dataset(path),
        f"{argument} is a dataset, and INPUT is what to add to one: "
        f"tiktok3k ingest INPUT --dataset {argument}",
    )
    if path.is_dir():
        rows = [
            ManifestRow(str(video), video.resolve(), split=get_tiktok_benchmark_split(video))
            for video in list_videos(path)
        ]
        require(
            len(rows) <= MAX_ROW_COUNT,
            f"{argument} has {len(rows):,} videos, over the limit of {MAX_ROW_COUNT:,}; ingest it in parts",
        )
    elif has_video_suffix(argument):
        rows = [ManifestRow(argument, path.resolve())]
    else:
        rows = _parse_manifest_file(path)
    require(rows, f"{argument} contains no videos")
    return rows


def _parse_manifest_file(path: Path) -> list[ManifestRow]:
    table, base_directory = read_raw_table(path), path.absolute().parent
    header_index = next(
        (index for index, (_, cells) in enumerate(table[:HEADER_SEARCH_ROW_COUNT]) if is_header(cells)), None
    )
    if header_index is None:
        header, body = ["url"], _parse_headerless_list(table, path)
    else:
        header, body = table[header_index][1], table[header_index + 1 :]
    body = [
        (row_number, cells)
        for row_number, cells in body
        if cells != header and not _is_comment(cells, base_directory) and not _is_total(cells, base_directory)
    ]
    column_names = resolve_column_names(header, body, path)
    rows = []
    for row_number, cells in body:
        try:
            rows.append(_parse_row(cells, column_names, row_number, base_directory))
        except ValueError as error:
            raise Tiktok3kError(redact_secrets(f"{path}, row {row_number}: {error}")) from error
    return rows


def _is_comment(cells: list[str], base_directory: Path) -> bool:
    return bool(_COMMENT_PREFIX.match(cells[0])) and not is_url_or_file(cells[0], base_directory)


def _is_total(cells: list[str], base_directory: Path) -> bool:
    """Return whether `cells` is a spreadsheet's totals row."""
    return bool(_TOTAL_LABEL.fullmatch(next(filter(None, cells), ""))) and not any(
        is_url_or_file(cell, base_directory) or has_video_suffix(cell) for cell in cells
    )


def _parse_headerless_list(table: RawTable, path: Path) -> RawTable:
    """Return `table` as a single column. Without a header, each line must be one URL or path."""
    base_directory = path.absolute().parent
    lines = [
        (row_number, "\t".join(cells).rstrip(DELIMITERS))
        for row_number, cells in table
        if not _is_comment(cells, base_directory)
    ]
    if lines:
        row_number, first_line = lines[0]
        is_delimited = any(all(delimiter in line for _, line in lines) for delimiter in DELIMITERS)
        is_url_or_video = is_url(first_line) or has_video_suffix(first_line)
        require(
            resolve_local_path(first_line, base_directory).is_file()
            or (is_url_or_video and not is_delimited),
            f"{path} has no `url` column (or `path`, `link`, `video`, `file`) and is not a list of URLs; "
            f"row {row_number or 1} is: {redact_secrets(first_line)[:_MAX_EXCERPT_LENGTH]}",
        )
    return [(row_number, [line]) for row_number, line in lines]


def _parse_row(
    cells: list[str], column_names: list[str], row_number: int, base_directory: Path
) -> ManifestRow:
    if any(cells[len(column_names) :]):
        raise ValueError(
            f"it has {len(cells)} cells but the header has {len(column_names)}; "
            "quote the values that contain the delimiter"
        )
    values = {name: cell for name, cell in zip(column_names, cells, strict=False) if cell}
    if "url" not in values:
        raise ValueError("it has no URL or path")
    if all(name in values for name in RELEASE_COLUMNS):  # the export escapes spreadsheet formulas
        values = {name: unescape_formula(value) for name, value in values.items()}
        # `WHOLE_SOURCE_CROP` means that the clip is the whole video, uncropped.
        if values["crop"] != WHOLE_SOURCE_CROP and not _CROP.fullmatch(values["crop"]):
            raise ValueError(f"crop {values['crop']!r} is not x, y, width and height")
    location = values.pop("url")
    start_s, end_s = _pop_value(values, "start", parse_seconds), _pop_value(values, "end", parse_seconds)
    if end_s is not None and end_s <= (start_s or 0):
        raise ValueError(f"end ({end_s:g} s) must be greater than start ({start_s or 0:g} s)")
    split = _pop_value(values, "split", parse_split)
    path = None if is_remote(location, base_directory) else resolve_local_path(location, base_directory)
    if path and not split:
        split = get_tiktok_benchmark_split(path)
    return ManifestRow(location, path, start_s, end_s, split, values, row_number)


def _pop_value[T](values: dict[str, str], column: str, parse: Callable[[str], T]) -> T:
    """Remove `column` from `values` and parse it. A `ValueError` names the column and its text."""
    text = values.pop(column, "")
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"{column} {text!r} {error}") from error
