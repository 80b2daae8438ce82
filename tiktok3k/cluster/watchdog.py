"""Kills the processes that a command started if the command itself is killed, even by SIGKILL."""

import os
import select
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_POLL_INTERVAL_S = 0.5


@contextmanager
def kill_orphans() -> Iterator[None]:
    """If this process dies inside the block, kill the descendants that started inside it."""
    existing_child_pids = [child.pid for child in psutil.Process().children()]
    command = [sys.executable, "-P", __file__, *map(str, [os.getpid(), *existing_child_pids])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _watch_parent(parent_pid: int, *ignored_pids: int) -> None:
    """Track descendants until stdin closes, since an orphan cannot be traced to its former parent."""
    descendants: set[psutil.Process] = set()
    while not select.select([sys.stdin], [], [], _POLL_INTERVAL_S)[0]:
        with suppress(psutil.NoSuchProcess):
            descendants.update(psutil.Process(parent_pid).children(recursive=True))
    for process in descendants:
        with suppress(psutil.Error):  # psutil detects a reused pid
            if not {os.getpid(), *ignored_pids} & {member.pid for member in (process, *process.parents())}:
                process.kill()


if __name__ == "__main__":
    _watch_parent(*map(int, sys.argv[1:]))
