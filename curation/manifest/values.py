"""Parses the time and split cells of a manifest, the user's table of videos to ingest.

Each parser raises `ValueError` with a message that the caller appends to the cell's text.
"""

import re
import unicodedata

_TIMESTAMP = re.compile(
    r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?|[.,]\d+|\d(?:[.,]\d+)?e[+-]?\d+)\s*(?:s|secs?|seconds?)?"
)
_NULL_VALUES = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "nan", "null", "none"}
_SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "val"
)


def parse_seconds(text: str) -> float | None:
    """Parse `12.5`, `12,5`, `0:12.5` or `1:00:12` as seconds. Return None for a null value such as `n/a`."""
    if text.lower() in _NULL_VALUES:
        return None
    match = _TIMESTAMP.fullmatch(unicodedata.normalize("NFKC", text).lower())
    if not match:
        raise ValueError("is not a time; write seconds, as 12.5 or 0:12.5")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(
            f"could be {text.replace(',', '.')} or {text.replace(',', '')} seconds; write one of those"
        )
    hours = int(match[1] or 0)
    minutes = int(match[2] or 0)
    seconds = float(match[3].replace(",", "."))
    if (match[2] and seconds >= 60) or (match[1] and minutes >= 60):
        raise ValueError("is not a time: minutes and seconds must be less than 60")
    return hours * 3600 + minutes * 60 + seconds


def parse_split(text: str) -> str | None:
    """Return "train", "val" or "test", or None for a null value such as `n/a`."""
    if text.lower() in _NULL_VALUES:
        return None
    if text.lower() not in _SPLIT_ALIASES:
        raise ValueError("is not a split; write train, val or test, or leave it empty")
    return _SPLIT_ALIASES[text.lower()]
