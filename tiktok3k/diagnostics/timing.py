"""The seconds that this process spends in each named section, such as `decode`, summed over its threads."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_END: Any = object()
_lock = threading.Lock()
_section_seconds: dict[str, float] = defaultdict(float)


def add_section_seconds(section: str, seconds: float) -> None:
    """Add time that was measured elsewhere, such as on a GPU."""
    with _lock:
        _section_seconds[section] += seconds


@contextmanager
def time_section(section: str) -> Iterator[None]:
    """Add the wall time of the block to `section`."""
    start_time = time.perf_counter()
    try:
        yield
    finally:
        add_section_seconds(section, time.perf_counter() - start_time)


def time_iteration[Item](section: str, items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`, adding the time that it takes to produce them to `section`."""
    iterator = iter(items)
    while True:
        with time_section(section):
            item = next(iterator, _END)
        if item is _END:
            return
        yield item


def pop_section_seconds() -> dict[str, float]:
    """Return the totals since the last call, and reset them."""
    with _lock:
        totals = dict(_section_seconds)
        _section_seconds.clear()
    return totals


def format_section_seconds(section_seconds: Mapping[str, float]) -> str:
    """Format as `decode 1.2 s, inference 3.4 s`."""
    return ", ".join(f"{section} {seconds:,.1f} s" for section, seconds in section_seconds.items())
