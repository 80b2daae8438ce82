"""Derives the identifiers of video creators and of video files."""

from unicodedata import normalize

_SOURCE_ID_LENGTH = 16
_UNKNOWN_CREATOR_NAMES = ("", "-", "?", "n/a", "na", "none", "unknown")


def normalize_creator(creator: str | None) -> str | None:
    """Return `creator` as a case-folded `@name` key, or None for a placeholder such as "n/a"."""
    name = " ".join(normalize("NFKC", creator or "").casefold().lstrip("@ ").split())
    return None if name in _UNKNOWN_CREATOR_NAMES else f"@{name}"


def get_content_source_id(sha256: str) -> str:
    """Return the `source_id`, a video's id in the dataset, from the SHA-256 hex digest of its file."""
    return sha256[:_SOURCE_ID_LENGTH]
