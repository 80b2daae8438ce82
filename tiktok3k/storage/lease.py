"""A lease: a lock between processes that expires unless its holder renews it.

It uses no file locks, which network file systems (NFS, Lustre) do not always share between nodes.
"""

import errno
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tiktok3k.storage.atomic import create_process_token, has_process_exited, reserve_temporary_path

logger = logging.getLogger(__name__)

_RENEWALS_PER_EXPIRY = 10
_POLL_INTERVAL_S = 0.05
_ATTEMPTS_BEFORE_LOGGING = 40


@contextmanager
def acquire_lease(path: Path, expiry_s: float = 60) -> Iterator[None]:
    """Block until the lease at `path` is acquired, and hold it for the duration of the block.

    The lease is a directory with one file, named after its owner, whose mtime a thread renews. It expires
    after `expiry_s` without renewal. A directory can be renamed onto an empty directory but not onto a
    non-empty one, so exactly one waiting process succeeds.
    """
    owner_path = path / create_process_token()
    _wait_for_lease(owner_path, expiry_s)
    released = threading.Event()

    def renew_lease() -> None:
        while not released.wait(expiry_s / _RENEWALS_PER_EXPIRY):
            with suppress(OSError):
                owner_path.touch()

    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        released.set()
        renewal_thread.join()
        owner_path.unlink(missing_ok=True)
        with suppress(OSError):  # the next owner may have acquired it already
            path.rmdir()


def _wait_for_lease(owner_path: Path, expiry_s: float) -> None:
    # Expiry is measured on the local clock, since the clocks of two nodes can differ.
    first_seen_times: dict[tuple[Path, int], float] = {}
    with reserve_temporary_path(owner_path.parent.parent) as candidate_directory:
        candidate_directory.mkdir()
        (candidate_directory / owner_path.name).touch()
        for attempt in itertools.count():
            try:
                candidate_directory.rename(owner_path.parent)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            with suppress(FileNotFoundError):
                for holder_path in owner_path.parent.iterdir():
                    first_seen_time = first_seen_times.setdefault(
                        (holder_path, holder_path.stat().st_mtime_ns), time.monotonic()
                    )
                    if has_process_exited(holder_path.name) or time.monotonic() - first_seen_time > expiry_s:
                        holder_path.unlink()
            if attempt == _ATTEMPTS_BEFORE_LOGGING:
                logger.info("Waiting for another command that is writing to %s", owner_path.parent.parent)
            time.sleep(_POLL_INTERVAL_S)
