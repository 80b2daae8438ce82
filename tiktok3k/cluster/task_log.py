"""Stores the tracebacks and timings of worker tasks in a dataset's `jobs` directory."""

import logging
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tiktok3k.cluster.tasks import TaskOutcome
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.diagnostics.timing import format_section_seconds
from tiktok3k.errors import CorruptDataError
from tiktok3k.formatting import format_count
from tiktok3k.storage.atomic import (
    create_process_token,
    list_file_names,
    read_json,
    write_atomically,
    write_json,
)

logger = logging.getLogger(__name__)

_FLUSH_INTERVAL_S = 60


class TaskLog:
    """Records the outcomes of one run of `command`. A write error, as on a full disk, is ignored."""

    def __init__(self, dataset: DatasetDirectory, command: str) -> None:
        self._tracebacks_directory = dataset.jobs_directory / "tracebacks"
        self._previous_tracebacks = list_file_names(self._tracebacks_directory)
        self._timings_path = dataset.jobs_directory / "timings" / f"{create_run_name(command)}.json"
        self._timings: list[dict[str, float]] = []  # no ids, so removing a video needs no cleanup here
        self._flush_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._flush_timings()

    def record_outcome(self, task_id: str, outcome: TaskOutcome[Any]) -> None:
        """Store the task's timings and traceback, or delete the traceback of an earlier attempt."""
        result, path = outcome.result, self._tracebacks_directory / f"{task_id}.log"
        logger.debug("%s: %s; %s", task_id, result.status, format_section_seconds(result.section_seconds))
        if result.traceback:
            logger.debug("%s", result.traceback)
            with suppress(OSError), write_atomically(path) as temporary_path:
                temporary_path.write_text(result.traceback, encoding="utf-8", errors="backslashreplace")
        elif path.name in self._previous_tracebacks:
            with suppress(OSError):
                path.unlink()
        if result.status == "ok":
            self._timings.append(
                {section: round(value, 3) for section, value in result.section_seconds.items()}
            )
        if time.monotonic() - self._flush_time > _FLUSH_INTERVAL_S:
            self._flush_timings()

    def _flush_timings(self) -> None:
        self._flush_time = time.monotonic()
        if self._timings:
            with suppress(OSError):
                write_json(self._timings_path, self._timings)


def create_run_name(command: str) -> str:
    """Return a unique name that sorts by time."""
    return f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{create_process_token()[-4:]}"


def format_timings_and_tracebacks(dataset: DatasetDirectory) -> list[str]:
    """Return lines for `tiktok3k status`: each command's last timings, and the newest traceback."""
    lines = []
    for command in ("ingest", "features", "annotate"):
        if path := max(dataset.jobs_directory.glob(f"timings/{command}-*.json"), default=None):
            with suppress(CorruptDataError):
                tasks, totals = read_json(path), Counter[str]()
                for section_seconds in tasks:
                    totals.update(section_seconds)
                lines.append(
                    f"Last {command}, {format_count(len(tasks), 'task')}: {format_section_seconds(totals)}"
                )
    if paths := list(dataset.jobs_directory.glob("tracebacks/*.log")):
        newest = max(paths, key=_get_modification_time)
        lines.append(
            f"{format_count(len(paths), 'task')} raised an exception; the newest traceback is {newest}"
        )
    return lines


def _get_modification_time(path: Path) -> float:
    with suppress(FileNotFoundError):  # a running job may have deleted it
        return path.stat().st_mtime
    return 0
