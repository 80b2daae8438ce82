"""Formats counts, durations and untrusted text for the terminal."""

_INTEGER_THRESHOLD_S = 10
_MINUTES_THRESHOLD_S = 120
_HOURS_THRESHOLD_S = 7200
"""The durations at which `format_duration` drops the decimal, and changes to minutes and to hours."""


def strip_control_characters(text: str) -> str:
    """Replace non-printable characters with spaces, so that `text` cannot control a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_count(count: int, noun: str) -> str:
    """Format as `1 clip` or `1,200 clips`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    """Format as `4.2 s`, `42 s`, `5 min` or `2.5 h`."""
    if seconds < _MINUTES_THRESHOLD_S:
        return f"{seconds:.{1 if seconds < _INTEGER_THRESHOLD_S else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < _HOURS_THRESHOLD_S else f"{seconds / 3600:.1f} h"
