"""Formats the stored reasons for which clips could not be annotated, or their features extracted.

A key identifies one clip's result, and starts with its clip id.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from tiktok3k.formatting import strip_control_characters
from tiktok3k.shards.unpacked import get_clip_id
from tiktok3k.storage.atomic import read_json

_MAX_LISTED_FAILURE_COUNT = 10


def format_failures(keys: Sequence[str], get_failure_path: Callable[[str], Path]) -> list[str]:
    """Return a line with the clip id and reason for each of the first few `keys`, and one for the rest."""
    reasons = {key: read_json(get_failure_path(key))["reason"] for key in keys[:_MAX_LISTED_FAILURE_COUNT]}
    lines = [f"  failed: {get_clip_id(key)}: {strip_control_characters(reasons[key])}" for key in reasons]
    if (unlisted_count := len(keys) - len(lines)) > 0:
        lines.append(f"  and {unlisted_count:,} more failed")
    return lines
