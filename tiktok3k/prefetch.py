"""Prefetching of an iterator on a background thread."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_END: Any = object()


def prefetch_items[T](items: Iterable[T], buffer_size: int) -> Iterator[T]:
    """Yield `items` in order, prefetching up to `buffer_size` of them on one background thread."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as executor:
        futures = deque(executor.submit(next, iterator, _END) for _ in range(buffer_size))
        try:
            while (item := futures.popleft().result()) is not _END:
                futures.append(executor.submit(next, iterator, _END))
                yield item
        finally:
            executor.shutdown(cancel_futures=True)
