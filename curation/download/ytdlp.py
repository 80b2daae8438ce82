"""Downloads one URL with yt-dlp.

A listing is the list of video URLs in a profile, channel, playlist or search. An extractor is yt-dlp's plugin
for one site. A source id is a video's id in the dataset, and the manifest is the user's list of URLs.
An `AmbiguousError` means either an invalid URL or a site that blocks this client.
"""

import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from yt_dlp import YoutubeDL
from yt_dlp.extractor import gen_extractor_classes
from yt_dlp.utils import DownloadError, float_or_none

from curation.download.errors import (
    NO_USABLE_FORMAT,
    NOT_FOUND_STATUSES,
    AmbiguousError,
    NoVideoError,
    classify_error,
    get_http_error,
)
from curation.download.records import DownloadRecord
from curation.download.urls import get_search_count, is_query, is_url, redact_secrets
from curation.identity import get_content_source_id
from curation.limits import FILE_TOO_LARGE, MAX_FILE_BYTES
from tiktok3k.errors import InputError
from tiktok3k.storage.atomic import commit_file, reserve_temporary_path
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.video.formats import compute_content_sha256
from tiktok3k.video.muxing import mux_video_and_audio

type InfoDict = dict[str, Any]
"""yt-dlp's description of a video or a playlist."""

_HTTP_PROTOCOL_FILTER = "[protocol~='^(https?|m3u8_native|http_dash_segments)$']"
"""The other protocols need an external program."""
VIDEO_FORMAT = (
    f"bv*[vcodec!^=?bytevc2][format_note!*=?watermarked][format_note!*=?AI-upscaled]{_HTTP_PROTOCOL_FILTER}"
)
"""The best format with video, except for watermarked or upscaled ones and TikTok's undecodable bytevc2."""
AUDIO_FORMAT = f"ba{_HTTP_PROTOCOL_FILTER}/wa*{_HTTP_PROTOCOL_FILTER}"
"""The best audio-only format, or else the lowest-quality format that has audio."""
RESUME_ATTEMPT_COUNT = 10
_RESUME_BACKOFF_S = 0.1
_SOCKET_TIMEOUT_S = 30
_CREATOR_FIELDS = {
    "TikTok": ("uploader", "channel"),
    "Instagram": ("channel", "uploader"),
    "Youtube": ("uploader_id", "uploader"),
}
"""By extractor: the fields that hold the creator's user name and display name."""

logger = logging.getLogger(__name__)


def create_client(cookies: str | None, playlist_limit: int) -> YoutubeDL:
    """Create a client. That takes longer than a small download, so the URLs of a site share one."""
    return YoutubeDL(
        {
            "format": f"{VIDEO_FORMAT}/ba",  # the `ba` (best audio) fallback detects audio-only posts
            "format_sort": ["res:1080", "hasaud", "vcodec:h264"],  # up to 1080p, with audio, H.264
            "outtmpl": "%(format_id).50s.%(ext)s",
            "extract_flat": "in_playlist",
            "noplaylist": True,  # the URL of a video within a playlist selects only that video
            "playlistend": playlist_limit,
            "cookiefile": io.StringIO(cookies) if cookies else None,  # yt-dlp would rewrite a real file
            "socket_timeout": _SOCKET_TIMEOUT_S,
            "retries": RESUME_ATTEMPT_COUNT,
            "fragment_retries": RESUME_ATTEMPT_COUNT,
            # yt-dlp passes the retry index as the keyword argument `n`.
            "retry_sleep_functions": dict.fromkeys(("http", "fragment"), lambda n: _RESUME_BACKOFF_S * n),
            "skip_unavailable_fragments": False,
            "progress_hooks": [_enforce_size_limit],
            "fixup": "never",
            "cachedir": False,
            "logger": _RedactingLogger(),
        }
    )


def download_url(
    client: YoutubeDL, url: str, output_directory: Path, should_download: Callable[[DownloadRecord], bool]
) -> DownloadRecord:
    """Download the video at `url`, or return its listing. It raises the errors of `classify_error`.

    `should_download` gets a record of the video's metadata. If it returns False, that record is the result.
    """
    if re.match(r"https://www\.tiktok\.com/@[^/]*/photo/", url):
        raise InputError("it is a photo post, not a video")
    playlist_limit, search_count = client.params["playlistend"], get_search_count(url)
    client.params["playlistend"] = search_count or playlist_limit
    try:
        with _use_temporary_directory(client, output_directory):
            info = client.extract_info(url, download=False)
            videos = _flatten_playlist(info)[: client.params["playlistend"]]
            if len(videos) == 1 and videos[0].get("_type", "video") == "video":
                record = _build_metadata_record(videos[0])
                return (
                    _store_video(client, videos[0], output_directory) if should_download(record) else record
                )
    except DownloadError as error:
        classified_error = classify_error(error)
        if isinstance(classified_error, AmbiguousError) and (name := find_broken_extractor(url)):
            raise InputError(f"yt-dlp marks {name} as broken; list its videos in the manifest") from None
        raise classified_error from None
    finally:
        client.params["playlistend"] = playlist_limit
    entry_metadata = {
        entry: _build_metadata_record(video, is_from_listing=True).metadata
        for video in videos
        if is_url(entry := video.get("url") or "")
        and not is_query(entry)
        and video.get("live_status") not in ("is_live", "is_upcoming")
    }
    if not entry_metadata:
        raise NoVideoError("it is a playlist, profile or search without videos")
    return DownloadRecord(
        entries=list(entry_metadata),
        entry_metadata=entry_metadata,
        playlist_limit=playlist_limit,
        reached_limit=not search_count and len(videos) == playlist_limit,
    )


def find_broken_extractor(url: str) -> str | None:
    """Return the name of the extractor of `url` if yt-dlp marks it as broken. It makes no request."""
    extractor = next(extractor for extractor in gen_extractor_classes() if extractor.suitable(url))
    return None if extractor.working() else extractor.IE_NAME


def probe_url(client: YoutubeDL, url: str, output_directory: Path) -> bool:
    """Return whether the site serves the first 10 kB of the video at `url`."""
    client.params["test"] = True
    try:
        with _use_temporary_directory(client, output_directory):
            client.extract_info(url)
    except DownloadError, InputError:
        return False
    finally:
        client.params["test"] = False
    return True


@contextmanager
def _use_temporary_directory(client: YoutubeDL, parent: Path) -> Iterator[None]:
    with reserve_temporary_path(parent) as temporary_directory:
        client.params["paths"] = {"home": str(temporary_directory)}
        yield


def _flatten_playlist(info: InfoDict) -> list[InfoDict]:
    """List the videos of `info`. Nested playlists, such as the tabs of a channel, are interleaved."""
    if "entries" not in info:
        return [info]
    playlists = [_flatten_playlist(entry) for entry in info["entries"] if entry]
    return [video for video in chain.from_iterable(zip_longest(*playlists)) if video]


def _store_video(client: YoutubeDL, info: InfoDict, output_directory: Path) -> DownloadRecord:
    if info.get("is_live"):
        raise InputError("it is a live stream")
    if all(video_format.get("vcodec") == "none" for video_format in info.get("formats") or [info]):
        raise InputError("it has audio and no video, as a photo post does")
    if info.get("vcodec") == "none":
        raise NoVideoError(NO_USABLE_FORMAT)
    record = _build_metadata_record(info)
    path = next(output_directory.glob(f"{record.source_id}.video.*"), None) if record.source_id else None
    file = path or _download_with_audio(client, info)
    sha256 = compute_content_sha256(file)
    source_id = record.source_id or get_content_source_id(sha256)
    if path is None:
        commit_file(file, path := output_directory / f"{source_id}.video{file.suffix}")
    return replace(record, source_id=source_id, file=path.name, sha256=sha256)


def _build_metadata_record(info: InfoDict, is_from_listing: bool = False) -> DownloadRecord:
    """Return a record of the metadata in `info`, which is from the video's page or else from a listing."""
    extractor_key = info.get("extractor_key") or info.get("ie_key") or "Generic"
    # The only id and title of a plain file is its name, so identify it by its content, like a local file.
    has_site_id = not is_from_listing and extractor_key not in ("Generic", "HTML5MediaEmbed")
    user_name, display_name = map(info.get, _CREATOR_FIELDS.get(extractor_key, ("uploader", "")))
    values = {
        "creator": user_name or display_name,
        "creator_name": display_name,
        "license": info.get("license"),
    }
    values |= {"title": info.get("title")} if has_site_id or is_from_listing else {}
    values |= {"link": info.get("webpage_url")} if has_site_id else {}
    return DownloadRecord(
        source_id=compute_short_hash(extractor_key, info["id"]) if has_site_id else None,
        columns={name: redact_secrets(str(value)) for name, value in values.items() if value},
        duration_s=float_or_none(info.get("duration")),
    )


def _download_with_audio(client: YoutubeDL, info: InfoDict) -> Path:
    """Download the best video format. If it has no audio, add the audio of another format."""
    if not (video := _download_format(client, info, VIDEO_FORMAT)):
        raise InputError("the server returned HTTP 404 Not Found for every format of the video")
    if video.get("acodec") == "none" and (audio := _download_format(client, info, AUDIO_FORMAT)):
        return mux_video_and_audio(Path(video["filepath"]), Path(audio["filepath"]))
    return Path(video["filepath"])


def _download_format(client: YoutubeDL, info: InfoDict, selector: str) -> InfoDict | None:
    """Download the best format that matches `selector` and that the server still has, if there is one."""
    formats = info.get("formats") or [info]
    format_fields = set(chain.from_iterable(formats))  # `info` has the values of its default format
    video_fields = {name: value for name, value in info.items() if name not in format_fields}
    select_formats = client.build_format_selector(selector)
    while selected := next(iter(select_formats({"formats": formats, "incomplete_formats": False})), None):
        try:
            client.process_info(download := video_fields | selected)
            return download
        except DownloadError as error:
            if not (http_error := get_http_error(error)) or http_error.status not in NOT_FOUND_STATUSES:
                raise
        formats = [other for other in formats if other["format_id"] != selected["format_id"]]
    return None


class _RedactingLogger:
    """Passes yt-dlp's warnings to the debug log, without secrets. Its errors arrive as exceptions."""

    def warning(self, message: str) -> None:
        """Log `message` at debug level."""
        logger.debug("yt-dlp: %s", redact_secrets(message))

    def debug(self, message: str) -> None:
        """Discard `message`."""

    error = debug


def _enforce_size_limit(progress: dict[str, Any]) -> None:
    if max(progress.get("total_bytes") or 0, progress.get("downloaded_bytes") or 0) > MAX_FILE_BYTES:
        raise InputError(FILE_TOO_LARGE)
