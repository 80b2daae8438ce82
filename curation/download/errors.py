"""Classifies yt-dlp's errors. A URL fails permanently only on evidence that the URL itself is invalid."""

import re
from http import HTTPStatus

from yt_dlp.networking.exceptions import HTTPError, TransportError
from yt_dlp.utils import ContentTooShortError, DownloadError, UnsupportedError, remove_terminal_sequences

from curation.download.urls import redact_secrets
from tiktok3k.errors import InputError

NOT_FOUND_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
NO_USABLE_FORMAT = "it has no decodable video format without a watermark"
_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)
_TRANSIENT_MESSAGE = re.compile(
    "Did not get any data|unable to (write|open)|Giving up|Got error|fragment", re.I
)
_RATE_LIMIT_MESSAGE = re.compile(
    "rate.?limit|too many requests|try again later|not a bot|captcha|challenge", re.I
)
_PERMANENT_MESSAGE = re.compile(
    "private video|(account|video) is private|do not have permission to view|has been (removed|terminated)"
    "|no longer available|does not have any videos|no video in this post|DRM protected",
    re.I,
)


class TransientError(Exception):
    """A network error, a server error or a rate limit. It never makes a URL fail permanently."""

    def __init__(self, reason: str, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


class AmbiguousError(Exception):
    """The URL is invalid or the site blocks this client. Only requests for other URLs can tell which."""


class NoVideoError(AmbiguousError):
    """The page has no usable video. If that occurs for many URLs, the site may be blocking this client."""


def get_http_error(error: DownloadError) -> HTTPError | None:
    """Return the HTTP error response that caused `error`, if one did."""
    return cause if isinstance(cause := _get_cause(error), HTTPError) else None


def classify_error(error: DownloadError) -> InputError | TransientError | AmbiguousError:
    """Convert `error` to an exception without passwords or tokens. `InputError` is a permanent failure."""
    message = remove_terminal_sequences(str(error)).removeprefix("ERROR: ").strip()
    message = redact_secrets(
        re.split(r"\n| \(caused by|; please report", re.sub(r"^\[[\w:]+\] (\S+: )?", "", message))[0]
    )
    if http_error := get_http_error(error):
        message = f"the server returned HTTP {http_error.status} {http_error.reason}"
        if http_error.status in _TRANSIENT_STATUSES or http_error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            retry_after = http_error.response.headers.get("Retry-After", "")
            return TransientError(message, float(retry_after) if retry_after.isdecimal() else 0)
        return InputError(message) if http_error.status in NOT_FOUND_STATUSES else AmbiguousError(message)
    cause = _get_cause(error)
    if isinstance(cause, UnsupportedError):
        return NoVideoError("there is no video at this URL")
    if "Requested format is not available" in message:
        return NoVideoError(NO_USABLE_FORMAT)
    if _RATE_LIMIT_MESSAGE.search(message):
        return TransientError(message, retry_after_s=float("inf"))  # no retry in this run
    if isinstance(cause, TransportError | ContentTooShortError | OSError) or _TRANSIENT_MESSAGE.search(
        message
    ):
        return TransientError(message)
    return InputError(message) if _PERMANENT_MESSAGE.search(message) else AmbiguousError(message)


def _get_cause(error: DownloadError) -> BaseException | None:
    cause = error.exc_info[1] if error.exc_info else None
    return getattr(cause, "cause", None) or cause
