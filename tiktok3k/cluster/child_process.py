"""The command line and environment of a Python child process that imports the same modules as its parent."""

import os
import sys
from pathlib import Path


def build_module_command(module_name: str, *arguments: str) -> list[str]:
    """Return the command that runs `module_name`, without adding the working directory to `sys.path`."""
    return [sys.executable, "-P", "-m", module_name, *arguments]


def build_child_environment() -> dict[str, str]:
    """Return this process's environment with its `sys.path`, and one OpenMP thread unless that is set."""
    python_path = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    return {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": python_path}
