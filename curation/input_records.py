"""The JSON files in a dataset's `inputs/` directory: one record for each ingested INPUT.

INPUT is the argument of `tiktok3k ingest`: a directory, a video, a URL or a manifest (a table of videos). A
source is one of its videos, and the catalog is the dataset's tables of sources and clips.
"""

from typing import Any, NotRequired, TypedDict

from tiktok3k.dataset.catalog import has_catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow
from tiktok3k.errors import CorruptDataError
from tiktok3k.storage.atomic import list_file_names, read_json

ENTRY_ONLY_KEYS = ("key", "changed_ns", "row_number", "listing_filter")
"""The keys of `InputEntry` that are not catalog columns."""


class InputEntry(SourceRow, total=False):
    """A stored manifest row: the source columns that are known before downloading, and any custom columns."""

    key: str
    """The hash of the normalized URL. Absent for a local file or an invalid URL."""
    changed_ns: int
    """The ctime of a local file. With the path and the size, it validates the cached `file_sha256`."""
    row_number: int | None
    """The manifest row. Stored only if consent is ambiguous, for the message that reports it."""
    listing_filter: dict[str, Any]
    """For a URL, the duration and title filters for a playlist's videos: fields of `ListingFilter`."""


class InputRecord(TypedDict):
    """The stored state of one INPUT."""

    names: list[str]
    """Hashes of the URL, or of the absolute and dataset-relative paths. Any match identifies the input."""
    time: float
    """The Unix time at which an ingest last changed `entries`."""
    entries: list[InputEntry]
    listing_filter: NotRequired[dict[str, Any]]
    no_filter: NotRequired[bool]
    """Whether `--no-filter` applies, which takes each source whole as one clip."""
    past_entries: NotRequired[list[InputEntry]]
    """Replaced and deleted entries, through which `tiktok3k remove` can still find their sources."""


def read_input_records(dataset: DatasetDirectory) -> dict[str, InputRecord]:
    """Return all records by file name. Raise `CorruptDataError` if there is a catalog but no record."""
    catalog_exists = has_catalog(dataset)  # checked first, because another process may be creating both
    file_names = sorted(list_file_names(dataset.inputs_directory))
    if catalog_exists and not file_names:
        raise CorruptDataError(
            f"{dataset.inputs_directory} is missing or empty, and the catalog is built from it. Restore it, "
            f"or move {dataset.catalog_directory} away and ingest every input again with your selection rules"
        )
    return {name: read_json(dataset.inputs_directory / name) for name in file_names}
