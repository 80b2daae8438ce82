"""Schedules downloads: sites run concurrently, and each site's URLs run sequentially with a rate limit.

The manifest is the user's list of URLs. A listing is the video URLs (entries) of a profile, playlist or
search. A URL key is the hash of a URL, and a source id that of a video. A tombstone is a marker file that
keeps a video, URL or creator (uploader) that the user removed from being downloaded again.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from curation.download.listings import extend_listing, is_listing_truncated, iter_listed_videos
from curation.download.options import DownloadOptions, ListingFilter
from curation.download.records import DownloadRecord, compute_url_key, read_record, write_record
from curation.download.urls import get_rate_limit_key, redact_secrets
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tombstones import list_tombstones, write_tombstones
from tiktok3k.formatting import strip_control_characters

if TYPE_CHECKING:
    from curation.download.site_queue import SiteQueue

type _ResultQueue = SimpleQueue[DownloadRecord | None]
"""None signals that one site has finished."""

_NESTED_LISTING_REASON = "it is a playlist within a playlist; list it in the manifest"
_ONLY_REMOVED_CREATORS_REASON = "it lists only videos of removed creators"
_MAX_CONCURRENT_SITES = 8
_MAX_PROBE_URL_COUNT = 20
"""A probe URL was downloaded before. Requesting it again shows whether the site blocks this client."""
_VIDEO_SITE_PAUSE_S = 5
_DEFAULT_PAUSE_S = 0.2
_VIDEO_SITES = {
    "tiktok.com",
    "douyin.com",
    "instagram.com",
    "youtube.com",
    "youtu.be",
    "bilibili.com",
    "facebook.com",
}

logger = logging.getLogger(__name__)


class Downloader:
    """Downloads the URLs of one manifest and the videos of its listings, in batches, with a thread per site.

    Call `list_missing_urls` and `download_urls` alternately, until the first returns an empty list.
    """

    def __init__(
        self,
        dataset: DatasetDirectory,
        options: DownloadOptions,
        manifest_urls: Iterable[str],
        has_removed_creator: Callable[[Mapping[str, Any], set[str]], bool],
        listing_filter: ListingFilter = ListingFilter(),
        blocked_keys: Iterable[str] = (),
    ) -> None:
        """`manifest_urls` are normalized. `blocked_keys` are URL keys and source ids never to request.

        `has_removed_creator` takes a video's metadata and the dataset's tombstones.
        """
        self._has_removed_creator = has_removed_creator
        self._dataset, self._options, self._filter = dataset, options, listing_filter
        self._manifest_urls = dict.fromkeys(manifest_urls)  # an ordered set
        self._blocked_keys, self._tombstones = set(blocked_keys), list_tombstones(dataset)
        self._cookies = options.read_cookies()
        self._stop_event = threading.Event()
        self._queues: dict[str, SiteQueue] = {}
        self._attempted_urls: set[str] = set()

    @property
    def pending(self) -> dict[str, str]:
        """The reason that each URL was deferred to a later run, by URL key."""
        queues = self._queues.values()
        return {compute_url_key(url): reason for queue in queues for url, reason in queue.pending.items()}

    def list_stored_listings(self) -> list[str]:
        """List the manifest's URLs that have a stored listing."""
        return [url for url, record in self._iter_manifest_records() if record.entries]

    def list_missing_urls(self) -> list[str]:
        """List the URLs that need a request and have had none in this run.

        Those of the manifest come first. The listings follow round-robin, so any prefix samples them all.
        """
        manifest_urls, urls_by_listing = [], []
        for url, record in self._iter_manifest_records():
            if record.entries:
                urls_by_listing.append(list(self._iter_missing_entries(record)))
                is_missing = is_listing_truncated(record, self._options.playlist_limit)
            else:
                is_missing = record.failure == _NESTED_LISTING_REASON or self._is_missing(record)
            if is_missing:
                manifest_urls.append(url)
        urls = dict.fromkeys(chain(manifest_urls, *zip_longest(*urls_by_listing)))
        return [url for url in urls if url and url not in self._attempted_urls]

    def download_urls(self, urls: list[str]) -> Iterator[DownloadRecord]:
        """Download each video and store each listing in `urls`, yielding the records as they are stored."""
        self._attempted_urls.update(urls)
        self._tombstones = list_tombstones(self._dataset)
        self._blocked_keys |= self._tombstones
        urls_by_site = defaultdict(list)
        for url in urls:
            urls_by_site[get_rate_limit_key(url)].append(url)
        results: _ResultQueue = SimpleQueue()
        with ThreadPoolExecutor(_MAX_CONCURRENT_SITES) as executor:
            futures = [
                executor.submit(self._download_from_site, site, site_urls, results)
                for site, site_urls in urls_by_site.items()
            ]
            for future in futures:
                future.add_done_callback(lambda _: results.put(None))
            try:
                for _ in futures:
                    yield from iter(results.get, None)
            except BaseException:
                self.stop_threads()
                raise
            for future in futures:
                future.result()

    def stop_threads(self) -> None:
        """Signal the threads to stop after their current download."""
        self._stop_event.set()

    def _iter_manifest_records(self) -> Iterator[tuple[str, DownloadRecord]]:
        for url in self._manifest_urls:
            if not self._is_blocked(url, record := read_record(self._dataset, compute_url_key(url))):
                yield url, record

    def _iter_missing_entries(self, listing: DownloadRecord) -> Iterator[str]:
        for video in iter_listed_videos(self._dataset, listing):
            if self._is_missing(video.record) and not (
                video.is_skipped_by(self._filter)
                or self._is_blocked(video.url, video.record)
                or self._has_removed_creator(video.metadata, self._tombstones)
            ):
                yield video.url

    def _is_missing(self, record: DownloadRecord) -> bool:
        has_file = record.file and (self._dataset.downloads_directory / record.file).exists()
        return not (has_file or record.failure or record.entries)

    def _is_blocked(self, url: str, record: DownloadRecord) -> bool:
        return not self._blocked_keys.isdisjoint((compute_url_key(url), record.source_id))

    def _download_from_site(self, site: str, urls: list[str], results: _ResultQueue) -> None:
        from curation.download.site_queue import SiteQueue
        from curation.download.ytdlp import create_client  # yt-dlp is slow to import

        with create_client(self._cookies, self._options.playlist_limit) as client:
            if queue := self._queues.get(site):
                queue.client, queue.store_record = client, partial(self._store_record, results)
                self._stop_event.wait(queue.pause_s)
            else:
                default_pause_s = _VIDEO_SITE_PAUSE_S if site in _VIDEO_SITES else _DEFAULT_PAUSE_S
                pause_s = self._options.pause_seconds
                queue = self._queues[site] = SiteQueue(
                    dataset=self._dataset,
                    client=client,
                    pause_s=default_pause_s if pause_s is None else pause_s,
                    stop_event=self._stop_event,
                    probe_urls=list(islice(self._iter_downloaded_urls(site), _MAX_PROBE_URL_COUNT)),
                    should_download=self._should_download,
                    store_record=partial(self._store_record, results),
                )
            queue.download_urls(urls)

    def _should_download(self, url: str, page_record: DownloadRecord) -> bool:
        """Decide on the metadata of the video's own page, since a listing may omit duration or creator."""
        if self._is_removed(page_record):
            return False
        return (
            url in self._manifest_urls
            or self._filter.accepts_video(page_record.metadata)
            or bool(read_record(self._dataset, compute_url_key(url)).file)
        )

    def _is_removed(self, record: DownloadRecord) -> bool:
        return record.source_id in self._tombstones or self._has_removed_creator(
            record.columns, self._tombstones
        )

    def _store_record(self, results: _ResultQueue, url: str, record: DownloadRecord) -> None:
        key = compute_url_key(url)
        stored = read_record(self._dataset, key)
        if record.entries and url not in self._manifest_urls:
            record = DownloadRecord(failure=_NESTED_LISTING_REASON)
        elif record.entries:
            record = extend_listing(stored, record)
            entries = [
                entry
                for entry in record.entries
                if not self._has_removed_creator(record.entry_metadata.get(entry, {}), self._tombstones)
            ]
            record = (
                replace(record, entries=entries)
                if entries
                else DownloadRecord(failure=_ONLY_REMOVED_CREATORS_REASON)
            )
        elif stored.entries:
            reason = record.failure or "it is a single video"
            logger.warning(
                "the stored listing of %s is kept: %s",
                *map(strip_control_characters, (redact_secrets(url), reason)),
            )
            record = stored
        if self._is_removed(record) and not record.file:
            write_tombstones(self._dataset, {key, record.source_id or key})
        else:
            write_record(self._dataset, key, record)
        results.put(record)

    def _iter_downloaded_urls(self, site: str) -> Iterator[str]:
        for manifest_url, manifest_record in self._iter_manifest_records():
            if get_rate_limit_key(manifest_url) == site:
                entries = (
                    (video.url, video.record) for video in iter_listed_videos(self._dataset, manifest_record)
                )
                for url, record in chain([(manifest_url, manifest_record)], entries):
                    if record.file and get_rate_limit_key(url) == site and not self._is_blocked(url, record):
                        yield url
