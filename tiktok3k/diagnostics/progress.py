"""Progress of long commands: a bar on a terminal, and periodic lines in a log file."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

LOG_INTERVAL_S = 30.0
_LOG_FORMAT = "{desc}: {n_fmt} of {total_fmt} ({rate_fmt}), {elapsed} elapsed, {remaining} left{postfix}"


class _ProgressLog(tqdm):
    monitor_interval = 0  # tqdm's monitor thread would refresh every 10 s

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.n > self.initial:
            logger.info("%s", str(self))

    def close(self) -> None:
        self.disable = True  # the command prints its own summary


def create_progress_bar(
    items: Iterable[Any] | None = None, *, description: str, unit: str, quiet: bool = False, **options: Any
) -> tqdm:
    """Return a tqdm over `items`, or one to update manually. `options` are tqdm's."""
    options |= {"desc": description, "unit": unit, "disable": quiet}
    if sys.stderr.isatty():
        return tqdm(items, **options)
    return _ProgressLog(items, mininterval=LOG_INTERVAL_S, miniters=1, bar_format=_LOG_FORMAT, **options)
