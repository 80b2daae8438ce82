"""Errors whose message is written for the user, and shown without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

_MAX_CAUSE_LENGTH = 80


class Tiktok3kError(Exception):
    """A command failed. The message names the cause and the next step."""


class InputError(Tiktok3kError):
    """One input is invalid, so a retry would not help. That item gets the status `failed`."""


class CorruptDataError(Tiktok3kError):
    """Stored bytes differ from what was written."""


def require(condition: object, message: str) -> None:
    """Raise `Tiktok3kError` with `message` unless `condition` is true."""
    if not condition:
        raise Tiktok3kError(message)


@contextmanager
def wrap_parse_errors(path: object, hint: str = "restore it from a backup") -> Iterator[None]:
    """Convert any library's error from parsing `path` to a `CorruptDataError` that ends with `hint`.

    Operating system errors, such as a missing file, propagate unchanged.
    """
    try:
        yield
    except (Tiktok3kError, MemoryError, ImportError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = str(error).strip().partition("\n")[0][:_MAX_CAUSE_LENGTH].rstrip(".")
        raise CorruptDataError(f"{path} is corrupt ({cause}); {hint}") from error
