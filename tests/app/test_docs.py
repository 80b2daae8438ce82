"""The links and the command lines of the README and the manual."""

import re
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tiktok3k.cli import create_app
from tiktok3k_app.main import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@cache
def list_flags(command):
    app = create_app(command)
    app.default(resolve_name(COMMANDS[command][0]))
    names = {name for argument in app.assemble_argument_collection() for name in argument.names}
    return names | {"--config", "--help", "--verbose"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


# benchmarks.md names modules of `benchmarks` that share their names with commands.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "benchmarks"], ids=lambda page: page.name
)
def test_command_lines_use_existing_flags(page):
    pattern = rf"(?:`|tiktok3k )({'|'.join(COMMANDS)}) ([^`#\n]*)"
    for command, arguments in re.findall(pattern, page.read_text()):
        assert set(re.findall(r"(?<= )--[a-z-]+", f" {arguments}")) <= list_flags(command), command
