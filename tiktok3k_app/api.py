"""Runs any `tiktok3k` command from Python."""

from pkgutil import resolve_name

from cyclopts import CycloptsError

from tiktok3k.cli import create_app
from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.options import format_flags
from tiktok3k_app.main import COMMANDS


def run_command(name: str, /, *arguments: object, **flags: object) -> None:
    """Run `tiktok3k NAME ARGUMENTS --FLAGS` in this process.

    Args:
        name: The subcommand, such as "ingest".
        *arguments: Its positional arguments.
        **flags: Its flags, with underscores, as in `min_seconds=8`. A list repeats a flag, and None omits it.

    Raises:
        Tiktok3kError: Where the command would exit with a status other than 0.
    """
    require(name in COMMANDS, f"name must be one of {', '.join(COMMANDS)}, got {name!r}")
    app = create_app(f"tiktok3k {name}")
    app.default(resolve_name(COMMANDS[name][0]))
    tokens = format_flags({flag: value for flag, value in flags.items() if value is not None})
    try:
        command, bound, _ = app.parse_args(
            [*tokens, "--", *map(str, arguments)], print_error=False, exit_on_error=False
        )
    except CycloptsError as error:
        raise Tiktok3kError(str(error)) from error
    exit_status = command(*bound.args, **bound.kwargs)
    require(
        not exit_status, f"tiktok3k {name} stopped early with status {exit_status}; call it again to resume"
    )
