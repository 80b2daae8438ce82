"""Builds the rows of a dataset's table of videos from its manifests, download records and consent columns.

An entry is a stored row of a manifest, the user's table of videos. It names one source (an input video) or a
listing (a profile, playlist or search), and may state the filmed person's consent. A release row, from
`tiktok3k export --format release`, also fixes one clip's times and crop.
"""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from curation.download.listings import iter_listed_videos
from curation.download.options import ListingFilter
from curation.download.records import DownloadRecord, compute_url_key, read_record
from curation.download.urls import redact_secrets
from curation.input_records import ENTRY_ONLY_KEYS, InputEntry
from curation.manifest.consent import AMBIGUOUS_CONSENT, Consent, read_consent
from curation.manifest.parser import RELEASE_COLUMNS
from tiktok3k.dataset.catalog import SOURCE_SCHEMA
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow

type _Columns = dict[str, Any]
"""A `SourceRow` under construction. Custom and release columns make its keys dynamic."""


def resolve_sources(
    dataset: DatasetDirectory, entries: Iterable[InputEntry], include_skipped: bool = False
) -> Iterator[SourceRow]:
    """Yield a row for each entry, or for each video of an entry that is a listing.

    The status "ok" means that the file is available locally, whether or not it has been analyzed. Videos
    that a listing's duration or title filter skips have a row only with `include_skipped`, or if consent is
    not given.
    """
    for entry in entries:
        for row in _resolve_entry(dataset, entry, include_skipped):
            yield cast(SourceRow, _escape_surrogates(row))


def _resolve_entry(dataset: DatasetDirectory, entry: InputEntry, include_skipped: bool) -> Iterator[_Columns]:
    row: _Columns = dict.fromkeys(SOURCE_SCHEMA.names)
    row |= {name: value for name, value in entry.items() if name not in ENTRY_ONLY_KEYS}
    if (consent := read_consent(entry)) and consent.answer != "yes":
        row |= {"status": "removed", "reason": _format_consent_reason(consent, entry.get("row_number"))}
    if "key" not in entry:
        yield _apply_release_columns(row)
    elif (record := read_record(dataset, entry["key"])).entries:
        listing_filter = ListingFilter(**entry.get("listing_filter", {}))
        for video in iter_listed_videos(dataset, record):
            if include_skipped or row["status"] == "removed" or not video.is_skipped_by(listing_filter):
                video_row = row | {"input": redact_secrets(video.url), "playlist": row["input"]}
                video_row |= {
                    name: value
                    for name, value in video.metadata.items()
                    if name != "duration_s" and not row.get(name)
                }
                yield _apply_download_record(dataset, video_row, compute_url_key(video.url), video.record)
    else:
        yield _apply_download_record(dataset, row, entry["key"], record)


def _format_consent_reason(consent: Consent, row_number: int | None) -> str:
    if consent.answer == "no":
        return "the manifest says that there is no consent"
    location = f" in row {row_number}" if row_number else ""
    return f"{AMBIGUOUS_CONSENT}: {consent.column} is {consent.value!r}{location}; write yes or no"


def _apply_download_record(
    dataset: DatasetDirectory, row: _Columns, url_key: str, record: DownloadRecord
) -> _Columns:
    row |= {name: value for name, value in record.columns.items() if not row.get(name)}
    row["source_id"] = record.source_id or url_key
    if row["status"] == "removed":
        return row
    if record.failure:
        return row | {"status": "failed", "reason": record.failure}
    if not record.file or not (path := dataset.downloads_directory / record.file).exists():
        return row | {"status": "pending", "reason": "not downloaded yet"}
    row |= {
        "status": "ok",
        "file_from_dataset": str(path.relative_to(dataset.root)),
        "file_bytes": path.stat().st_size,
        "file_sha256": record.sha256,
    }
    return _apply_release_columns(row)


def _apply_release_columns(row: _Columns) -> _Columns:
    """Use a release row's clip if the file's SHA-256 matches. Otherwise the video is segmented as usual."""
    if not all(row.get(column) for column in RELEASE_COLUMNS):
        return row
    release = {column: row.pop(column, None) for column in (*RELEASE_COLUMNS, "frames")}
    if row["status"] != "ok":
        return row
    if release["sha256"] != row["file_sha256"]:
        return row | {"reason": "it has changed since the release"}
    return row | {"released_crop": row["released_crop"] or release["crop"]}


def _escape_surrogates(row: _Columns) -> _Columns:
    """Escape lone surrogates. File names and JSON strings can contain them, but Parquet requires UTF-8."""
    if all(text.isascii() for text in (*row, *row.values()) if isinstance(text, str)):
        return row

    def escape_text(value: Any) -> Any:
        return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value

    escaped = {escape_text(name): escape_text(value) for name, value in row.items()}
    if row["status"] == "ok" and escaped["file_from_dataset"] != row["file_from_dataset"]:
        escaped |= {"status": "failed", "reason": "its path is not valid UTF-8; rename the file or directory"}
    return escaped
