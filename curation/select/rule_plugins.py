"""The interface of filter rules, and their registry.

A rule accepts or rejects a segment, which is a candidate clip. The catalog is the dataset's table of them.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tiktok3k.dataset.records import ClipRow
from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.registry import Registry

if TYPE_CHECKING:
    from curation.select.rules import SelectionRules


class RuleInput(ClipRow, total=False):
    """A catalog row before selection: without `kept`, `reasons`, `approved`, `duplicate_of` and `split`."""

    features: dict[str, dict[str, Any]]
    """The clip's features, for each extractor in `Rule.features`."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A plugin that rejects clips, except those that the user accepted in `tiktok3k review`."""

    reason: str
    """The code that the `reasons` of a rejected clip store, such as "too_short"."""
    description: str
    """What summaries and the review page show for `reason`."""
    accepts_clip: Callable[[RuleInput, "SelectionRules"], bool]  # noqa: UP037 (not imported at run time)
    """Called with each segment that has quality scores, and the `select` options. False rejects it."""
    features: tuple[str, ...] = ()
    """The feature extractors whose results it reads. It is not called for a clip that lacks one of them."""

    def __post_init__(self) -> None:
        require(
            re.fullmatch(r"[a-z][a-z0-9_]*", self.reason),
            f"reason must be lowercase letters, digits and _, got {self.reason!r}",
        )
        require(
            not isinstance(self.features, str), f"features must be a tuple of names, got {self.features!r}"
        )


RULES = Registry(
    "rule",
    Rule,
    "tiktok3k.rules",
    {
        reason: f"curation.select.threshold_rules:{reason.upper()}"
        for reason in (
            *("not_dancing", "too_short", "not_real_person", "not_dance_content", "low_resolution"),
            *(
                "dancer_too_small",
                "not_full_body",
                "text_on_dancer",
                "blurry",
                "badly_exposed",
                "camera_motion",
            ),
        )
    },
)


def load_rule_plugins(names: Iterable[str]) -> dict[str, Rule]:
    """Import the rules `names`, and return them by name. Raise `Tiktok3kError` if one cannot be loaded."""
    rules = {}
    for name in names:
        try:
            rules[name] = RULES.load_plugin(name)
        except Tiktok3kError:
            raise
        except Exception as error:
            raise Tiktok3kError(f"cannot import the rule {name!r}: {error!r}") from error
    return rules
