"""Stores the result of each download in one JSON file per URL.

A listing is the list of video URLs in a profile, channel, playlist or search. A URL key is the hash that
`compute_url_key` returns.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.storage.atomic import list_file_names, read_json, write_json
from tiktok3k.storage.hashing import compute_short_hash

_RECORD_SUFFIX = ".link.json"


@dataclass(frozen=True, kw_only=True)
class DownloadRecord:
    """The result for one URL. The field names are the JSON keys.

    A video has `file`, a listing has `entries`, and an invalid URL has `failure`. Otherwise it is retried.
    """

    source_id: str | None = None
    """The video's id in the dataset: a hash of its id on the site, or else of its content."""
    file: str | None = None
    """The file name in the downloads directory."""
    sha256: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    """The site's metadata, such as `creator`, `license` and `title`, by column name."""
    duration_s: float | None = None
    """The duration that the site states."""
    entries: list[str] = field(default_factory=list)
    """The URLs in a listing."""
    entry_metadata: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `metadata` that the listing gives for each of `entries`."""
    playlist_limit: int = 0
    """The `--playlist-limit` with which `entries` was fetched."""
    reached_limit: bool | None = None
    """Whether that limit ended the listing. None in a record of release 0.1.0."""
    failure: str | None = None
    refusals: int = 0
    """The number of attempts that ended in an error that may mean an invalid URL or a blocked client."""

    def __post_init__(self) -> None:
        # Deleting an entry, as `tiktok3k remove` does, must delete its title and creator too.
        metadata = {
            entry: self.entry_metadata[entry] for entry in self.entries if entry in self.entry_metadata
        }
        object.__setattr__(self, "entry_metadata", metadata)

    @property
    def metadata(self) -> dict[str, Any]:
        """`columns`, and `duration_s` if it is known."""
        return {**self.columns, "duration_s": self.duration_s} if self.duration_s else dict(self.columns)


def compute_url_key(url: str) -> str:
    """Return the hash that identifies the normalized `url` in file names."""
    return compute_short_hash("link", url)  # the prefix is part of the stored format


def get_record_path(dataset: DatasetDirectory, key: str) -> Path:
    """Return the path of the record for the URL key `key`."""
    return dataset.downloads_directory / f"{key}{_RECORD_SUFFIX}"


def read_record(dataset: DatasetDirectory, key: str) -> DownloadRecord:
    """Return the record for the URL key `key`, or an empty record if none is stored."""
    try:
        return DownloadRecord(**read_json(get_record_path(dataset, key)))
    except FileNotFoundError:
        return DownloadRecord()


def read_records(dataset: DatasetDirectory) -> dict[str, DownloadRecord]:
    """Return all records by URL key."""
    keys = [
        name.partition(".")[0]
        for name in list_file_names(dataset.downloads_directory)
        if name.endswith(_RECORD_SUFFIX)
    ]
    return {key: read_record(dataset, key) for key in keys}


def write_record(dataset: DatasetDirectory, key: str, record: DownloadRecord) -> None:
    """Atomically write the record for the URL key `key`."""
    write_json(get_record_path(dataset, key), asdict(record))
