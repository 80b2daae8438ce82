"""The download flags of `tiktok3k ingest`, which adds videos to a dataset.

A listing is the list of video URLs in a profile, channel, playlist or search.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.options import (
    PartialOptions,
    format_flag_name,
    group_flag,
    group_options,
    require_in_range,
)

_COOKIE_FIELD_COUNT = 7


@group_options("Downloads")
@dataclass(frozen=True, kw_only=True)
class DownloadOptions:
    """The download flags of `ingest`."""

    cookies: Path | None = None
    """A cookies.txt file in Netscape format. It is never modified."""
    pause_seconds: float | None = None
    """The pause between two URLs of one site. The default is 5 for video sites and 0.2 for other servers."""
    playlist_limit: Annotated[int, group_flag("Profiles, playlists and searches")] = 100
    """The maximum number of videos to list from one profile or playlist. `ytsearchN:` lists N instead."""
    refresh_listings: Annotated[bool, group_flag("Profiles, playlists and searches")] = False
    """Fetch the stored profiles, playlists and searches again, and add their new videos."""

    def __post_init__(self) -> None:
        require_in_range(1, playlist_limit=self.playlist_limit)
        require_in_range(0, pause_seconds=self.pause_seconds)

    def read_cookies(self) -> str | None:
        """Return the valid lines of `cookies` as a Netscape cookie file, or None if it is unset."""
        if self.cookies is None:
            return None
        lines = self.cookies.read_text("utf-8-sig", "replace").splitlines()
        cookies = [line for line in lines if len(line.split("\t")) == _COOKIE_FIELD_COUNT]
        require(
            cookies,
            f"--cookies {self.cookies} contains no cookies in Netscape format; export it as cookies.txt",
        )
        return "\n".join(["# Netscape HTTP Cookie File", *cookies, ""])


@group_options("Profiles, playlists and searches")
@dataclass(frozen=True, kw_only=True)
class ListingFilter(PartialOptions):
    """Selects the videos of a listing to download. It is stored, so later runs on that input reuse it."""

    min_video_seconds: float = 0
    """Skip the shorter videos of a profile, playlist or search."""
    max_video_seconds: float | None = None
    """Skip the longer videos; `none` removes the limit."""
    match_title: str = ""
    """Skip the videos whose title does not contain this regular expression, ignoring case."""
    reject_title: str = ""
    """Skip the videos whose title contains this regular expression, ignoring case."""

    def __post_init__(self) -> None:
        require_in_range(
            0, min_video_seconds=self.min_video_seconds, max_video_seconds=self.max_video_seconds
        )
        require(
            self.max_video_seconds is None or self.min_video_seconds <= self.max_video_seconds,
            f"--min-video-seconds {self.min_video_seconds} exceeds "
            f"--max-video-seconds {self.max_video_seconds}",
        )
        for name in ("match_title", "reject_title"):
            try:
                re.compile(pattern := getattr(self, name))
            except re.PatternError as error:
                raise Tiktok3kError(
                    f"{format_flag_name(name)} {pattern!r} is not a regular expression: {error}"
                ) from error

    def apply_to(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that differ from their defaults, after applying the passed flags to `stored`."""
        merged, defaults = asdict(ListingFilter(**{**stored, **self.overrides})), asdict(ListingFilter())
        return {name: value for name, value in merged.items() if value != defaults[name]}

    def accepts_video(self, metadata: Mapping[str, Any]) -> bool:
        """Return whether the `duration_s` and `title` in `metadata` pass. An unknown value passes."""
        if (duration_s := metadata.get("duration_s")) and (
            duration_s < self.min_video_seconds
            or (self.max_video_seconds is not None and duration_s > self.max_video_seconds)
        ):
            return False
        if not (title := metadata.get("title")):
            return True
        is_rejected = self.reject_title and re.search(self.reject_title, title, re.IGNORECASE)
        return not is_rejected and bool(re.search(self.match_title, title, re.IGNORECASE))
