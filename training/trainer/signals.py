"""Handling of the signals that make a run save a checkpoint and exit."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def catch_stop_signals() -> Iterator[list[int]]:
    """Append each stop signal to the yielded list, instead of running its previous handler."""
    caught_signals: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        caught_signals.append(signal_number)

    previous_handlers = {
        signal_number: signal.signal(signal_number, record_signal) for signal_number in STOP_SIGNALS
    }
    try:
        yield caught_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Block stop signals. Processes started in this context inherit the mask, and never receive them."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
