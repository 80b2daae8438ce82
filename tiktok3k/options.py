"""Helpers for dataclasses whose fields are command-line flags."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from cyclopts import Group, Parameter

from tiktok3k.errors import require

flatten_options = Parameter(name="*")
"""Decorates a dataclass whose fields are flags of the commands that take it."""
NegatableFlag = Annotated[bool, Parameter(negative_bool="no-", negative=None)]
"""A flag that also has a `--no-` form."""
_HELP_HEADINGS = (
    *("Clips", "Model", "Optimization", "Augmentation", "Ablations", "Performance", "Checkpoints and logs"),
    *("Motion source", "Frames", "Metrics", "Sampling", "Annotator"),
    *("Clip length", "Filter rules", "Tags and balance", "Splits"),
    *("Downloads", "Profiles, playlists and searches"),
    *("Workers", "Slurm", "General"),
)
"""In the order in which `--help` prints them, after a command's own flags."""
_GROUPS = {heading: Group(heading, sort_key=index) for index, heading in enumerate(_HELP_HEADINGS)}


def group_flag(heading: str) -> Parameter:
    """Return the `Annotated` metadata that lists a flag under `heading` in `--help`."""
    return Parameter(group=_GROUPS[heading])


def group_options(heading: str) -> Parameter:
    """Return a decorator like `flatten_options`. Fields without a `group_flag` are listed under `heading`."""
    return Parameter(name="*", group=_GROUPS[heading])


class PartialOptions:
    """The base of a frozen dataclass of flags that override stored settings."""

    def __new__(cls, **overrides: Any) -> Self:
        """Record the keyword arguments, which a dataclass cannot distinguish from defaults."""
        options = super().__new__(cls)
        options.__dict__["_overrides"] = overrides
        return options

    @property
    def overrides(self) -> dict[str, Any]:
        """The fields that were passed explicitly."""
        return self.__dict__["_overrides"]


def format_flag_name(field_name: str) -> str:
    """Return the flag of `field_name`, such as `--min-side` for `min_side`."""
    return f"--{field_name.replace('_', '-')}"


def format_flags(values: Mapping[str, Any]) -> list[str]:
    """Return the command-line arguments that set `values`, by field name. A sequence repeats its flag."""
    return [
        f"{format_flag_name(name)}={item}"
        for name, value in values.items()
        for item in (value if isinstance(value, list | tuple) else [value])
    ]


def require_in_range(min_value: float, max_value: float = math.inf, /, **values: float | None) -> None:
    """Raise unless each of `values`, by field name, is None or within the inclusive range."""
    bounds = f"at least {min_value:g}" if max_value == math.inf else f"from {min_value:g} to {max_value:g}"
    for name, value in values.items():
        is_valid = value is None or min_value <= value <= max_value
        require(is_valid, f"{format_flag_name(name)} must be {bounds}, got {value}")


def require_positive(**values: float | None) -> None:
    """Raise unless each of `values`, by field name, is None or greater than 0."""
    for name, value in values.items():
        require(value is None or value > 0, f"{format_flag_name(name)} must be greater than 0, got {value}")


def require_non_negative(options: Any) -> None:
    """Raise if a numeric field of the dataclass `options` is negative."""
    require_in_range(
        0, **{name: value for name, value in vars(options).items() if isinstance(value, int | float)}
    )
