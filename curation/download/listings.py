"""Reads and merges listings: the video URLs of a profile, channel, playlist, feed or search.

A listing is stored as a `DownloadRecord` whose `entries` are those URLs. Each video has its own record.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from curation.download.options import ListingFilter
from curation.download.records import DownloadRecord, compute_url_key, read_record
from curation.download.urls import normalize_url
from tiktok3k.dataset.layout import DatasetDirectory


class ListedVideo(NamedTuple):
    """One entry of a listing."""

    url: str
    """The result of `normalize_url`."""
    record: DownloadRecord
    metadata: dict[str, Any]
    """The known `title`, `duration_s` and uploader names. The video's page overrides the listing."""

    def is_skipped_by(self, listing_filter: ListingFilter) -> bool:
        """Return whether `listing_filter` excludes it. A video that was downloaded is never skipped."""
        return not self.record.file and not listing_filter.accepts_video(self.metadata)


def iter_listed_videos(dataset: DatasetDirectory, listing: DownloadRecord) -> Iterator[ListedVideo]:
    """Yield the entries of `listing` that have a valid URL, each once."""
    urls = {}
    for entry in listing.entries:
        with suppress(ValueError):
            urls[normalize_url(entry)] = entry
    for url, entry in urls.items():
        record = read_record(dataset, compute_url_key(url))
        yield ListedVideo(url, record, listing.entry_metadata.get(entry, {}) | record.metadata)


def extend_listing(stored: DownloadRecord, fetched: DownloadRecord) -> DownloadRecord:
    """Append the new entries of `fetched`. A video stays in the dataset when its site stops listing it."""
    return replace(
        fetched,
        entries=list(dict.fromkeys([*stored.entries, *fetched.entries])),
        entry_metadata=stored.entry_metadata | fetched.entry_metadata,
    )


def is_listing_truncated(listing: DownloadRecord, playlist_limit: int) -> bool:
    """Return whether fetching `listing` with `playlist_limit` could give more entries."""
    reached_limit = listing.reached_limit
    if reached_limit is None:
        reached_limit = len(listing.entries) == listing.playlist_limit
    return reached_limit and listing.playlist_limit < playlist_limit
