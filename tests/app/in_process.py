"""Runs `tiktok3k` command lines without the cost of a new interpreter."""

import io
from contextlib import redirect_stdout
from pkgutil import resolve_name

from tiktok3k.cli import create_app
from tiktok3k.errors import Tiktok3kError
from tiktok3k_app.main import COMMANDS


def run_in_process(name, *arguments, expected_status=0):
    """Like `run_cli`, for a command that starts no Ray. Return its stdout and its error message."""
    app = create_app(name)
    app.default(resolve_name(COMMANDS[name][0]))
    command, bound, _ = app.parse_args(list(map(str, arguments)), exit_on_error=False)
    with redirect_stdout(io.StringIO()) as output:
        try:
            status = command(*bound.args, **bound.kwargs) or 0
        except Tiktok3kError as error:
            status = 1
            print(f"error: {error}")
    assert status == expected_status, output.getvalue()
    return output.getvalue()
