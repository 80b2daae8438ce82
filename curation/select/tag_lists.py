"""Parses `--tag`, which names a column to predict and its classes, such as `outfit=dress,suit`."""

import re
from collections.abc import Iterable, Mapping, Sequence

from curation.select.records import Segment
from tiktok3k.dataset.records import SourceRow
from tiktok3k.errors import require

CLEAR_VALUE = "none"
"""The flag value that clears a stored list or expression."""

_MIN_VALUE_COUNT = 2
_REPLACEABLE_TAGS = {"genre", "setting"}
_RESERVED_NAMES = {*Segment.__optional_keys__, *SourceRow.__optional_keys__} - _REPLACEABLE_TAGS
"""The columns of the catalog: the tables of candidate clips (`Segment`) and input videos (`SourceRow`)."""
_PERSONAL_ATTRIBUTES = {"age", "race", "ethnicity", "gender", "sex"}


def parse_tag_lists(texts: Iterable[str]) -> dict[str, list[str]]:
    """Return the values by tag name.

    `texts` apply in order: `NAME=A,B` sets a list, `NAME=none` deletes it, and `none` deletes all.
    """
    tag_lists: dict[str, list[str]] = {}
    for text in texts:
        name, _, values_text = (part.strip() for part in text.partition("="))
        if text == CLEAR_VALUE:
            tag_lists.clear()
        elif values_text == CLEAR_VALUE:
            tag_lists.pop(name, None)
        else:
            values = list(dict.fromkeys(filter(None, (value.strip() for value in values_text.split(",")))))
            require(
                len(values) >= _MIN_VALUE_COUNT,
                f"--tag must be a name and two or more values, such as outfit=dress,suit, got {text!r}",
            )
            _validate_tag_name(name)
            tag_lists[name] = values
    return tag_lists


def format_tag_lists(tag_lists: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Return the texts that `parse_tag_lists` maps to `tag_lists`, sorted by name."""
    return tuple(f"{name}={','.join(values)}" for name, values in sorted(tag_lists.items()))


def _validate_tag_name(name: str) -> None:
    require(
        re.fullmatch(r"[a-z][a-z0-9_]*", name),
        f"the name of a --tag must be lowercase letters, digits and _, got {name!r}",
    )
    require(
        name not in _RESERVED_NAMES and not name.endswith("_confidence"),
        f"the --tag name {name!r} is reserved for a catalog column; choose another",
    )
    require(
        _PERSONAL_ATTRIBUTES.isdisjoint(name.split("_")),
        f"--tag {name!r} is not supported: tiktok3k does not predict age, race or gender",
    )
