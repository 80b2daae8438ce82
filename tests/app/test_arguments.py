"""How the command line handles flags, config files, invalid arguments and interruption."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests.support import (
    TIKTOK3K,
    run_cli,
)
from tiktok3k import cli
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k_app.api import run_command
from tiktok3k_app.commands import models
from tiktok3k_app.main import COMMANDS


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("ingest {dataset} --dataset {dataset}", "is a dataset, and INPUT"),
        ("report {dataset} --out {manifest}", "a file where a directory"),
        ("select {dataset} --min-seconds=30", "--max-seconds must be"),
        ("select {dataset} --min-dancer-height=25", "between 0 and 1"),
        ("select {dataset} --same-rules --min-side=1", "--same-rules cannot be combined with --min-side"),
        ("review {dataset} --port=99999", "--port must be"),
    ],
)
def test_cli_rejects_invalid_arguments(manifest, dataset, arguments, expected_message):
    command = [token.format(dataset=dataset, manifest=manifest) for token in arguments.split()]
    assert expected_message in run_cli(*command, expected_status=1)


def test_cli_prints_a_resume_hint_on_sigint(dataset):
    with DatasetDirectory.from_path(dataset).acquire_write_lock():
        process = subprocess.Popen([*TIKTOK3K, "select", dataset], stderr=subprocess.PIPE, text=True)
        assert "Waiting for another command" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == "Stopped. Run the same command to resume.\n"
    assert process.returncode == 130


def test_cli_exits_silently_when_its_stdout_pipe_is_closed():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    program = "from tiktok3k.cli import run_command; run_command('test', lambda: print('result'))"
    with os.fdopen(write_descriptor, "wb") as pipe:
        process = subprocess.run(
            [sys.executable, "-c", program], stdout=pipe, stderr=subprocess.PIPE, check=False
        )
    assert (process.returncode, process.stderr) == (141, b"")


def create_command_app(name):
    app = cli.create_app(name)
    app.default(resolve_name(COMMANDS[name][0]))
    return app


def parse_flags(command_line, config_path=None):
    """Return the keyword arguments that `tiktok3k COMMAND_LINE` passes to the command's function."""
    tokens = command_line.split()
    app = cli.create_app("tiktok3k")
    for name, (reference, summary) in COMMANDS.items():
        app.command(reference, name=name, help=summary)
    if config_path:
        app.config = partial(cli._apply_config_file, config_path)
    return app.parse_args(tokens, exit_on_error=False)[1].kwargs


def test_help_lists_every_command():
    listed_names = set(re.findall(r"^\W+([a-z-]+)  ", run_cli("--help"), re.MULTILINE))
    assert set(COMMANDS) <= listed_names


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_are_unique_and_grouped(command):
    arguments = create_command_app(command).assemble_argument_collection(parse_docstring=True)
    flags = [argument for argument in arguments if argument.show and argument.name.startswith("--")]
    names = [name for flag in flags for name in flag.names]
    assert len(names) == len(set(names))
    assert all(flag.parameter.help for flag in flags)
    assert max(Counter(flag.parameter.group[0].name for flag in flags).values(), default=0) <= 16


@pytest.mark.parametrize(
    ("command_line", "equivalent"),
    [
        ("annotate d --annotations hd", "annotate d --name hd"),
        ("ingest a.csv --out d", "ingest a.csv --dataset d"),
    ],
)
def test_common_and_released_spellings_are_equivalent(command_line, equivalent):
    assert parse_flags(command_line) == parse_flags(equivalent) != {}


def test_config_file_sets_a_flag_that_is_named_like_a_command(tmp_path):
    path = tmp_path / "flags.toml"
    path.write_text('snapshot = "paper"\nname = "hd"\nlimit = 3\nno-compile = true\n', "utf-8-sig")
    flags = parse_flags("annotate d --limit 5", path)
    assert (flags["snapshot"], flags["name"], flags["limit"]) == ("paper", "hd", 5)
    assert flags["options"].no_compile


def test_invalid_config_file_is_named_in_the_error(tmp_path):
    path = tmp_path / "flags.toml"
    path.write_text("min-seconds: 8")
    with pytest.raises(Tiktok3kError, match=r"flags\.toml is not TOML.*line 1"):
        parse_flags("select d", path)


def test_models_stores_the_metric_networks_in_the_weights_directory(monkeypatch):
    directories = []
    monkeypatch.setattr(
        models, "_fetch_metric_models", lambda directory, _: directories.append(directory) or []
    )
    run_command("models", "evaluate", weights="networks")
    assert directories == [Path("networks")]


def test_missing_package_of_a_subcommand_names_the_extra(tmp_path):
    (tmp_path / "psutil.py").write_text("raise ModuleNotFoundError(name='psutil')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    output = run_cli("demo", tmp_path, expected_status=1, env=environment)
    assert "this command needs psutil; install tiktok3k with its [all] extra" in output
