"""Shared command-line behavior, built on cyclopts: `--config` files, and errors without tracebacks."""

import atexit
import errno
import gc
import io
import logging
import os
import select
import sys
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

from cyclopts import App, ArgumentCollection, Parameter
from cyclopts.config import Dict

from tiktok3k import __version__
from tiktok3k.diagnostics.logs import configure_logging
from tiktok3k.errors import Tiktok3kError
from tiktok3k.options import group_flag

logger = logging.getLogger(__name__)

_SIGINT_EXIT_CODE = 130
_SIGPIPE_EXIT_CODE = 141
_HINTS_BY_ERRNO: dict[int | None, str] = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT), "\nFree some disk space, and run the same command to resume."
    ),
    **dict.fromkeys(
        (errno.EROFS, errno.EACCES), "\nGet write access to that directory, or use a copy of it."
    ),
    **dict.fromkeys((errno.EEXIST, errno.ENOTDIR), "\nThere is a file where a directory is needed."),
    errno.EISDIR: "\nThere is a directory where a file is needed.",
}


def create_app(name: str, summary: str | None = None) -> App:
    """Create a cyclopts app whose boolean flags have no `--no-` form by default."""
    return App(
        name=name,
        help=summary,
        version=__version__,
        default_parameter=Parameter(negative=(), show_default=_format_default),
        suppress_keyboard_interrupt=False,
    )


def _format_default(value: object) -> Any:
    """Return the default as `--help` prints it, or None if it only means that the flag is absent."""
    return None if value is None or value is False or value in ((), "") else str(value)


def run_command(name: str, command: Callable[..., int | None]) -> NoReturn:
    """Run the function `command` as the program `name`, and exit."""
    app = create_app(name)
    app.default(command)
    run_app(app)


def run_app(app: App) -> NoReturn:
    """Run `app` with the flags `--config` and `--verbose`, and exit. Expected errors print no traceback."""

    @app.meta.default
    def dispatch_command(
        *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
        config: Annotated[
            Path | None,
            Parameter(help="A TOML file with lines such as `min-seconds = 8`. Flags override it."),
            group_flag("General"),
        ] = None,
        verbose: Annotated[
            bool,
            Parameter(help="Log details, timings and tracebacks.", negative=(), show_default=False),
            group_flag("General"),
        ] = False,
    ) -> Any:
        configure_logging(verbose)
        # torchvision 0.25 enables FFmpeg's log, which reports errors that the video readers expect.
        logging.getLogger("libav").setLevel(logging.CRITICAL)
        if config:
            app.config = partial(_apply_config_file, config)
        return app(tokens)

    app.meta.suppress_keyboard_interrupt = False
    atexit.register(_skip_final_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            sys.exit(app.meta())
        except SystemExit:
            print(end="", flush=True)  # raises a write error while it can be handled
            raise
    except Tiktok3kError as error:
        logger.debug("The error was raised here", exc_info=True)
        sys.exit(f"error: {error}")
    except OSError as error:
        if isinstance(error, BrokenPipeError) and _is_stdout_closed():  # as in `tiktok3k search ... | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit
            sys.exit(_SIGPIPE_EXIT_CODE)
        logger.debug("The error was raised here", exc_info=True)
        sys.exit(f"error: {error}{_HINTS_BY_ERRNO.get(error.errno, '')}")
    except KeyboardInterrupt:
        print("Stopped. Run the same command to resume.", file=sys.stderr)
        sys.exit(_SIGINT_EXIT_CODE)
    except ImportError as error:
        # cyclopts wraps an error in the import of a subcommand.
        cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        if not isinstance(cause, ModuleNotFoundError):
            raise
        sys.exit(f"error: this command needs {cause.name}; install tiktok3k with its [all] extra")


def _is_stdout_closed() -> bool:
    """Return whether stdout is a pipe whose reader has exited."""
    poller = select.poll()
    poller.register(sys.stdout, select.POLLERR)
    return bool(poller.poll(0))


def _apply_config_file(path: Path, app: App, _: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Set the flags that the command line omits from the top-level keys of the TOML file at `path`."""
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise Tiktok3kError(f"--config {path} is not TOML in UTF-8: {error}") from error
    # With `use_commands_as_keys=False`, cyclopts drops keys that name a command, such as `snapshot`.
    Dict(values, source=str(path))(app, (), arguments)


def _skip_final_collection() -> None:
    """Skip garbage collection at exit, which takes over a second with torch and transformers loaded."""
    gc.freeze()
    if "triton" in sys.modules:  # its bindings would list every object that was not collected as a leak
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
