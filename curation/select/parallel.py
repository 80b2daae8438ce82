"""Maps a function over batches, in one child process per CPU if there are enough batches to pay for them.

`multiprocessing` does not fit: forking is unsafe beside the thread that renews the dataset's lock, and its
other start methods run a caller's script again unless that has a `__main__` guard.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tiktok3k.cluster.child_process import build_child_environment, build_module_command
from tiktok3k.cluster.ray_session import get_cpu_count

BATCH_SIZE = 256
"""In videos or candidate clips."""
MIN_BATCHES_PER_PROCESS = 4
"""A process takes about 0.5 s to start."""
MAX_PROCESS_COUNT = 8


def map_batches[T, R](function: Callable[[T], R], batches: Sequence[T]) -> list[R]:
    """Return `function(batch)` for each of `batches`. It must be picklable and have no side effects."""
    process_count = min(get_cpu_count(), len(batches) // MIN_BATCHES_PER_PROCESS, MAX_PROCESS_COUNT)
    if process_count <= 1:
        return list(map(function, batches))
    partitions = [batches[index::process_count] for index in range(process_count)]
    with ThreadPoolExecutor(process_count) as executor:
        outputs = list(executor.map(partial(_run_child_process, function), partitions))
    # The batches of a failed child run again here, so that the caller gets the original exception.
    results = [
        list(map(function, partition)) if output is None else output
        for partition, output in zip(partitions, outputs, strict=True)
    ]
    return [results[index % process_count][index // process_count] for index in range(len(batches))]


def _run_child_process[T, R](function: Callable[[T], R], batches: Sequence[T]) -> list[R] | None:
    """Return None if the process fails."""
    process = subprocess.run(
        build_module_command(__name__),
        input=pickle.dumps((function, batches)),
        capture_output=True,
        env=build_child_environment(),
    )
    return None if process.returncode else pickle.loads(process.stdout)


def _serve_batches() -> None:
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    parent_pid = os.getppid()
    function, batches = pickle.load(sys.stdin.buffer)
    results = []
    for batch in batches:
        if os.getppid() != parent_pid:  # the parent was killed
            sys.exit(1)
        results.append(function(batch))
    pickle.dump(results, output)
    output.flush()


if __name__ == "__main__":
    _serve_batches()
