"""Diagnostics go to stderr through `logging`. A command's results go to stdout."""

import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PACKAGES = ("tiktok3k", "curation", "annotate", "training", "tiktok3k_app", "__main__")
_VERBOSE_VARIABLE = "TIKTOK3K_VERBOSE"
"""Propagates `--verbose` to Slurm jobs, which inherit the environment."""
_STDERR_DESCRIPTOR = 2
_STDERR_LOCK = threading.Lock()

LogEntry = tuple[str, int, str]
"""A logger's name, a level and a message."""


class _PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return prefix + record.message


def configure_logging(verbose: bool = False) -> None:
    """Send this project's log records to stderr; with `verbose`, debug records and timestamps too."""
    if verbose := verbose or bool(os.environ.get(_VERBOSE_VARIABLE)):
        os.environ[_VERBOSE_VARIABLE] = "1"
    handler = logging.StreamHandler()
    verbose_formatter = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(verbose_formatter if verbose else _PlainFormatter())
    for logger in map(logging.getLogger, _PACKAGES):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)


@contextmanager
def capture_logs() -> Iterator[list[LogEntry]]:
    """Collect this project's log records in a worker process, for `replay_logs` in the main process."""
    entries: list[LogEntry] = []

    class CaptureHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            entries.append((record.name, record.levelno, record.getMessage()))

    handler, loggers = CaptureHandler(), list(map(logging.getLogger, _PACKAGES))
    for logger in loggers:
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
    try:
        yield entries
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


@contextmanager
def redirect_native_stderr(logger: logging.Logger) -> Iterator[None]:
    """Send what C libraries write to stderr to `logger`, at debug level.

    It affects every thread of the process, so keep the block short.
    """
    with _STDERR_LOCK, tempfile.TemporaryFile() as file:
        original_descriptor = os.dup(_STDERR_DESCRIPTOR)
        try:
            os.dup2(file.fileno(), _STDERR_DESCRIPTOR)
            yield
        finally:
            os.dup2(original_descriptor, _STDERR_DESCRIPTOR)
            os.close(original_descriptor)
            file.seek(0)
            for line in file.read().decode(errors="replace").splitlines():
                logger.debug("%s", line)


def replay_logs(entries: list[LogEntry]) -> None:
    """Log the records that `capture_logs` collected, subject to this process's levels."""
    for name, level, message in entries:
        logging.getLogger(name).log(level, "%s", message)
