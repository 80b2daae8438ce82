"""Downloads the URLs of one site sequentially, with retries.

A site that blocks this client returns the same errors as an invalid URL. To tell them apart, the queue
requests a probe URL: one that was downloaded successfully before.
"""

import random
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from yt_dlp import YoutubeDL

from curation.download.errors import AmbiguousError, NoVideoError, TransientError
from curation.download.records import DownloadRecord, compute_url_key, read_record
from curation.download.ytdlp import download_url, probe_url
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import InputError

MAX_ATTEMPTS = 3
MAX_RETRY_AFTER_S = 60
"""A longer `Retry-After` defers the URL to a later run."""
_MIN_BACKOFF_BASE_S = 0.2
PROBE_ERROR_THRESHOLD = 3
"""After this many consecutive errors, the queue continues only while the site serves a probe URL."""
MAX_CONSECUTIVE_ERRORS = 12
"""After this many consecutive errors, the queue stops unconditionally."""


@dataclass(kw_only=True)
class SiteQueue:
    """The downloads from one site.

    An `AmbiguousError` makes a URL fail only if it occurs on two separate attempts, and the site serves a
    probe URL directly after the second.
    """

    dataset: DatasetDirectory
    client: YoutubeDL
    pause_s: float
    stop_event: threading.Event
    probe_urls: list[str]
    should_download: Callable[[str, DownloadRecord], bool]
    """Called with a video's URL and metadata, before its file is downloaded."""
    store_record: Callable[[str, DownloadRecord], None]
    """Stores and reports the result for a URL."""
    pending: dict[str, str] = field(default_factory=dict)
    """The reason for each URL that is deferred to a later run."""
    _errors: dict[str, Exception] = field(default_factory=dict)
    """The errors since the last success or confirmed invalid URL, by URL."""
    _ambiguous_urls: list[str] = field(default_factory=list)

    def download_urls(self, urls: Iterable[str]) -> None:
        """Fetch one batch of `urls`. The count of consecutive errors carries over to the next batch."""
        # `refusals` counts a URL's ambiguous errors. Such URLs go last, so they cannot starve the others.
        self._process_urls(sorted(urls, key=lambda url: self._read_record(url).refusals))
        if len(self._errors) >= PROBE_ERROR_THRESHOLD or self.stop_event.is_set():
            return
        for url, error in self._errors.items():
            if isinstance(error, NoVideoError) and not self.probe_urls:
                self._finish_url(url, DownloadRecord(failure=str(error)))
        if self.probe_urls:
            self._errors.clear()
            self._process_urls(self._ambiguous_urls, is_second_pass=True)
            self._ambiguous_urls.clear()

    def _process_urls(self, urls: Iterable[str], is_second_pass: bool = False) -> None:
        queue = deque(urls)
        if is_second_pass and queue:
            self.stop_event.wait(self.pause_s)
        while queue and not self.stop_event.is_set() and not self._is_client_blocked():
            url = queue.popleft()
            try:
                record = self._fetch_with_retries(url)
                self._errors.clear()
                self.probe_urls = [url] if record.file else self.probe_urls
                self._finish_url(url, record)
            except InputError as error:
                self._finish_url(url, DownloadRecord(failure=str(error)))
            except (TransientError, AmbiguousError, OSError) as error:
                self._handle_error(url, error)
            if queue:
                self.stop_event.wait(self.pause_s)
        for url in queue:
            self.pending.setdefault(url, "not requested, because earlier requests to the site failed")

    def _handle_error(self, url: str, error: Exception) -> None:
        record = self._read_record(url)
        if isinstance(error, AmbiguousError):
            if record.refusals and self._probe_site():
                self._errors.clear()
                self._finish_url(url, DownloadRecord(failure=str(error)))
                return
            record = replace(record, refusals=record.refusals + 1)
            self._ambiguous_urls.append(url)
        self._errors[url], self.pending[url] = error, str(error)
        self.store_record(url, record)

    def _finish_url(self, url: str, record: DownloadRecord) -> None:
        self.pending.pop(url, None)
        self.store_record(url, record)

    def _is_client_blocked(self) -> bool:
        error_count = len(self._errors)
        if error_count < PROBE_ERROR_THRESHOLD:
            return False
        has_transient_error = not all(isinstance(error, AmbiguousError) for error in self._errors.values())
        return has_transient_error or error_count >= MAX_CONSECUTIVE_ERRORS or not self._probe_site()

    def _probe_site(self) -> bool:
        if not self.probe_urls or self.stop_event.wait(self.pause_s):
            return False
        # Choose randomly, because a video from an earlier run may have been deleted from the site.
        return probe_url(self.client, random.choice(self.probe_urls), self.dataset.downloads_directory)

    def _fetch_with_retries(self, url: str) -> DownloadRecord:
        should_download = partial(self.should_download, url)
        for attempt in range(1, MAX_ATTEMPTS):
            try:
                return download_url(self.client, url, self.dataset.downloads_directory, should_download)
            except TransientError as error:
                delay_s = max(error.retry_after_s, max(self.pause_s, _MIN_BACKOFF_BASE_S) * 2**attempt)
                if error.retry_after_s > MAX_RETRY_AFTER_S or self.stop_event.wait(delay_s):
                    raise
        return download_url(self.client, url, self.dataset.downloads_directory, should_download)

    def _read_record(self, url: str) -> DownloadRecord:
        return read_record(self.dataset, compute_url_key(url))
