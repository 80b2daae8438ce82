"""`tiktok3k review`: serves the page on which a person keeps, rejects and trims clips.

A clip is withdrawn if its video lacks consent or shows a minor. It is then deleted from exported copies too.
"""

import logging
import secrets
import signal
import sys
from contextlib import suppress
from pathlib import Path

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.formatting import strip_control_characters
from tiktok3k.options import require_in_range

_MAX_PORT = 65535
_TOKEN_BYTE_COUNT = 24
_SERVER_THREAD_COUNT = 12
_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def run_review(dataset: Path, /, *, port: int = 0) -> None:
    """Keep, reject or trim clips in a browser. Each decision is saved immediately.

    Args:
        dataset: The dataset directory.
        port: The port on 127.0.0.1; by default a free one.
    """
    require_in_range(0, _MAX_PORT, port=port)
    from waitress import create_server

    from tiktok3k_app.review.server import create_app
    from tiktok3k_app.review.session import ReviewSession

    session = ReviewSession(DatasetDirectory.from_path(dataset))
    for signal_number in _TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # `nohup` ignores SIGHUP
            signal.signal(signal_number, _exit_on_signal)
    try:
        session.start_threads()
        token = secrets.token_urlsafe(_TOKEN_BYTE_COUNT)
        logging.getLogger("waitress").setLevel(logging.ERROR)
        server = create_server(
            create_app(session, token), host="127.0.0.1", port=port, threads=_SERVER_THREAD_COUNT
        )
        port = server.effective_port
        print(f"Open http://127.0.0.1:{port}/?token={token}")
        print(
            f"From another machine, first run: ssh -L {port}:127.0.0.1:{port} THIS_HOST\nStop with Ctrl-C.",
            flush=True,
        )
        server.run()
    finally:
        _ignore_termination_signals()
        changed_exports = session.close()
    with suppress(OSError):  # after SIGHUP, the terminal may be closed
        for path in changed_exports:
            print(f"Deleted withdrawn clips from the export {strip_control_characters(str(path))}")
        print(f"Next: tiktok3k annotate {session.dataset}", flush=True)


def _exit_on_signal(*_: object) -> None:
    _ignore_termination_signals()
    sys.exit(0)


def _ignore_termination_signals() -> None:
    """Protect the shutdown: a terminal that closes sends SIGHUP more than once."""
    for signal_number in _TERMINATION_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
