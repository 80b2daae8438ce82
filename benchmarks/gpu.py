"""Runs all GPU tests and benchmarks. It continues after a failure."""

import subprocess
import sys
from typing import Literal

from tiktok3k.cli import run_command

Step = Literal["tests", "annotate", "train", "sample", "small-cards"]
_COMMANDS: dict[Step, list[str]] = {
    "tests": ["pytest --quiet tests/models tests/annotate/test_sapiens.py -k gpu"],
    "annotate": ["benchmarks.gpu_annotate"],
    "train": ["benchmarks.gpu_train"],
    "sample": ["benchmarks.gpu_sample"],
    "small-cards": [
        "benchmarks.gpu_train --memory-gb 40",
        "benchmarks.gpu_train --memory-gb 24 --lora-rank 64",
    ],
}


def main(*steps: Step) -> int:
    """Run STEPS, or all of them, from the repository root, each in a new process."""
    failed_commands = []
    for command in (command for step in steps or _COMMANDS for command in _COMMANDS[step]):
        print(f"\n$ python -m {command}", flush=True)
        if subprocess.run([sys.executable, "-u", "-m", *command.split()]).returncode:
            failed_commands.append(command)
    print(f"\nFailed: {'; '.join(failed_commands)}" if failed_commands else "\nAll steps ran.")
    return int(bool(failed_commands))


if __name__ == "__main__":
    run_command("python -m benchmarks.gpu", main)
