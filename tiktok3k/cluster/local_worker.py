"""The program that `LocalBackend` runs in each child process.

It receives a pickled function that creates the worker, and then one item at a time for that worker to
process. It sends (frame_count, result) pairs: the number of video frames processed so far, and None for a
heartbeat or else a `TaskResult`.
"""

import pickle
import sys
import threading
import time
from multiprocessing.connection import Connection

from tiktok3k.cluster.tasks import TaskResult, WorkerHost

_MIN_HEARTBEAT_INTERVAL_S = 0.05


class _PipeWorkerHost(WorkerHost):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._send_time = connection, 0.0
        self._send_lock = threading.Lock()  # a worker may call the heartbeat from several threads

    def serve_calls(self) -> None:
        message = self._connection.recv_bytes()
        self._send_state(self.start_worker(lambda: pickle.loads(message)()))
        while True:  # until the parent kills this process, or `recv` raises EOFError
            self._send_state(self.process_item(self._connection.recv()))

    def _count_frame(self) -> None:
        super()._count_frame()
        if time.monotonic() - self._send_time > _MIN_HEARTBEAT_INTERVAL_S:
            self._send_state(None)

    def _send_state(self, result: TaskResult | None) -> None:
        with self._send_lock:
            self._connection.send((self.get_frame_count(), result))
            self._send_time = time.monotonic()


if __name__ == "__main__":
    _PipeWorkerHost(Connection(int(sys.argv[1]))).serve_calls()
