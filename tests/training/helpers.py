"""Runs commands without paying again for the imports of torch and diffusers."""

import csv
import multiprocessing
import os
import runpy
import sys
from unittest.mock import patch

import psutil
import pytest

from tiktok3k.options import format_flags

_PRELOADED_MODULES = [
    __name__,
    "training.trainer.loop",
    "training.model.tiny",
    "torch.utils.tensorboard",
    "pandas",
]
_FORK_SERVER = multiprocessing.get_context("forkserver")


def run_module(module_name, *arguments):
    """Run `python -m MODULE_NAME ARGUMENTS...` in this process, and require the exit status 0."""
    with (
        patch.object(sys, "argv", [module_name, *map(str, arguments)]),
        patch("tiktok3k.cli.configure_logging"),
        patch("tiktok3k.cli.atexit"),
        pytest.raises(SystemExit) as exit_info,
    ):
        runpy.run_module(module_name, run_name="__main__")
    assert not exit_info.value.code


def start_training_process(*arguments, **environment):
    """Start `python -m training.train ARGUMENTS...`, forked from a server that has imported the trainer."""
    _FORK_SERVER.set_forkserver_preload(_PRELOADED_MODULES)
    process = _FORK_SERVER.Process(target=_run_training, args=(list(map(str, arguments)), environment))
    process.start()
    return process


def send_signal_to_tree(process, signal_number):
    """Signal `process` and its descendants, as Slurm does, and return its exit code."""
    for member in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
        member.send_signal(signal_number)
    process.join(60)
    return process.exitcode


def _run_training(arguments, environment):
    os.environ.update(environment)
    sys.argv[1:] = arguments
    runpy.run_module("training.train", run_name="__main__")


TINY_OVERRIDES = {
    "preset": "tiny",
    "height": 64,
    "width": 40,
    "frames": 2,
    "autoencoder_steps": 0,
    "global_batch": 2,
    "ema_decay": 0.9,
}
STEP_COUNT = 16
TINY_FLAGS = format_flags(TINY_OVERRIDES)


def read_losses(run_directory):
    """Read the training loss of each logged step."""
    path = run_directory / "losses.csv"
    return (
        [float(row["loss"]) for row in csv.DictReader(path.read_text().splitlines())] if path.exists() else []
    )
