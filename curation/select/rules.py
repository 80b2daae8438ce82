"""The options of `tiktok3k select`, and the reasons for which it rejects a segment (a candidate clip).

The manifest is the user's list of inputs, and the catalog is the dataset's table of segments. A tag is a
predicted category. A withdrawn video is one that was removed, refused consent or shows a minor; an excluded
one was passed to `--exclude-like`. A source is an input video, and its creator is the account that posted it.
"""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, Self

from cyclopts import Parameter

from curation.select.rule_plugins import RuleInput
from curation.select.tag_lists import CLEAR_VALUE, format_tag_lists, parse_tag_lists
from curation.select.threshold_rules import THRESHOLD_RULES
from tiktok3k.errors import require
from tiktok3k.formatting import strip_control_characters
from tiktok3k.options import (
    NegatableFlag,
    PartialOptions,
    flatten_options,
    format_flag_name,
    format_flags,
    group_flag,
    group_options,
    require_in_range,
    require_non_negative,
)

WHERE_REASON, CREATOR_LIMIT_REASON = "where_mismatch", "over_creator_limit"
REASONS = {
    "outside_span": "outside the manifest's start and end",
    "transition": "a dissolve, fade or wipe",
    "damaged": "damaged or missing frames",
    "blank": "blank frames",
    "frozen": "frozen frames or end card",
    "no_person": "nobody in view",
    "second_person": "a second person in view",
    **{rule.reason: rule.description for rule in THRESHOLD_RULES},
    WHERE_REASON: "does not match --where",
    "excluded": "duplicates an excluded or withdrawn video",
    "withheld": "duplicates a video whose consent is ambiguous",
    "links_splits": "would link two splits",  # by a duplicate or creator, leaking data between them
    "duplicate": "duplicate of a better clip",
    CREATOR_LIMIT_REASON: "not among its creator's best --max-per-creator clips",
    "over_target": "not among the best --target clips",
    "rejected": "rejected in review",
}
"""The description of each built-in reason. `get_reason_descriptions` adds those of rule plugins."""
REVIEW_REASONS = {
    "under_age": "may be under age",
    "no_consent": "no consent",
    "not_one_dancer": "not one person dancing",
    "poor_picture": "poor image quality",
    "poor_annotation": "poor annotation",
    "trimmed": "trimmed away",
    "proposed": "accepted proposal",  # a rejection suggested by a model fitted to the reviewer's decisions
    "other": "another reason",
}
"""The reasons that a reviewer adds to `rejected`."""
NO_RULE_PLUGINS = CLEAR_VALUE
"""The value of `--rule` that clears the stored plugins."""

_OPTIONAL_FIELDS = ("rule", "tag", "where", "balance", "max_per_creator")
"""They are stored only if they are set, so that a release without them can read the other rules."""
_FRACTION_FIELDS = (
    "long_share",
    "min_dance_score",
    "min_real_score",
    "min_dancer_height",
    "max_text_on_dancer",
    "min_brightness",
    "max_brightness",
)


@group_options("Filter rules")
@dataclass(frozen=True, kw_only=True)
class SelectionRules(PartialOptions):
    """The flags that select clips. The catalog stores them, and a later run changes only those it names."""

    min_seconds: Annotated[float, group_flag("Clip length")] = 4
    """The minimum duration of a clip."""
    max_seconds: Annotated[float, group_flag("Clip length")] = 20
    """Longer segments are split where the motion is lowest."""
    min_side: int = 360
    """The minimum width and height in pixels, without the letterbox."""
    min_motion: float = 0.12
    """Limb motion relative to the torso. Talking and posing score about 0.1, and dances 0.15 to 0.7."""
    min_dance_score: float = 0.5
    """From 0 to 1: dance, as opposed to exercise, sport or another activity. 0 disables the rule."""
    min_real_score: float = 0.5
    """From 0 to 1: a real person, as opposed to a cartoon or a rendering. 0 disables the rule."""
    min_dancer_height: float = 0.25
    """The dancer's minimum height, as a fraction of the frame's."""
    max_text_on_dancer: float = 0.025
    """The fraction of the dancer that static text overlays may cover; 1 disables the rule."""
    min_sharpness: float = 0
    """The slope of the strongest edges in the dancer's box, relative to their contrast."""
    min_brightness: float = 0
    """The minimum brightness of the dancer's box, from 0 to 1."""
    max_brightness: float = 1
    """The maximum brightness of the dancer's box, from 0 to 1."""
    max_camera_motion: float = math.inf
    """The maximum speed of the camera, in frame lengths per second."""
    full_body: NegatableFlag = False
    """Keep only clips that show the dancer down to the ankles."""
    keep_duplicates: NegatableFlag = False
    """Keep every duplicate, not only the best one."""
    target: Annotated[int | None, group_flag("Tags and balance")] = None
    """Keep the best clips up to this number, balanced over creators and scenes; `none` keeps all."""
    balance: Annotated[tuple[str, ...], Parameter(consume_multiple=True), group_flag("Tags and balance")] = ()
    """Tags or manifest columns, such as `genre setting`. --target is divided equally among the combinations
    of their values; `none` clears the list."""
    max_per_creator: Annotated[int | None, group_flag("Tags and balance")] = None
    """Keep at most this many clips of each named creator; `none` removes the limit."""
    where: str | None = None
    """A SQL condition on clip and manifest columns, such as "setting = 'outdoor'"; `none` clears it."""
    tag: Annotated[tuple[str, ...], group_flag("Tags and balance")] = ()
    """A tag to predict and its values, such as `outfit=dress,suit`. Repeat it for several. `outfit=none`
    deletes one, and `none` all."""
    long_share: Annotated[float, group_flag("Clip length")] = 0
    """The fraction of long segments, best first, that stay unsplit up to 60 seconds."""
    val_share: Annotated[float, group_flag("Splits")] = 0.05
    """The fraction of new creators and sources, without a split in the manifest, that go to val."""
    test_share: Annotated[float, group_flag("Splits")] = 0.05
    """The same for test."""
    rule: tuple[str, ...] = ()
    """A rule plugin, by name or as package.module:Name. Repeat it for several; `none` clears the list."""

    def __post_init__(self) -> None:
        require_non_negative(self)
        require_in_range(1, max_seconds=self.max_seconds)
        for name in _FRACTION_FIELDS:
            value = getattr(self, name)
            require(value <= 1, f"{format_flag_name(name)} must be between 0 and 1, got {value}")
        require_in_range(1, max_per_creator=self.max_per_creator)
        for name in ("rule", "balance"):
            object.__setattr__(self, name, _parse_names(name, getattr(self, name)))
        object.__setattr__(self, "tag", format_tag_lists(parse_tag_lists(_to_tuple(self.tag))))
        if self.where is not None:
            require(self.where.strip(), "--where is empty; expected a SQL condition, or `none` to clear it")
            if self.where.strip().lower() == CLEAR_VALUE:
                object.__setattr__(self, "where", None)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Build the rules of a catalog. A missing one has its default, and an unknown one is ignored."""
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    @property
    def tag_lists(self) -> dict[str, list[str]]:
        """The values of each `--tag`, by name."""
        return parse_tag_lists(self.tag)

    def apply_to(self, stored: Mapping[str, Any]) -> SelectionRules:
        """Return the `stored` rules with the explicit overrides applied. Tag lists are merged by name."""
        tag = (*stored.get("tag", ()), *_to_tuple(self.overrides.get("tag", ())))
        rules = SelectionRules.from_stored({**stored, **self.overrides, "tag": tag})
        require(
            rules.min_seconds <= rules.max_seconds or rules.long_share,
            f"--min-seconds is {rules.min_seconds:g}, so --max-seconds must be at least that, "
            f"and is {rules.max_seconds:g}",
        )
        require(
            rules.val_share + rules.test_share <= 1,
            f"--val-share {rules.val_share:g} and --test-share {rules.test_share:g} add up to more than 1",
        )
        return rules

    def to_stored_rules(self) -> dict[str, Any]:
        """Return the fields for the catalog's metadata."""
        return {name: value for name, value in asdict(self).items() if value or name not in _OPTIONAL_FIELDS}

    def get_rejection_reasons(self, clip: RuleInput) -> list[str]:
        """Return the reasons of the threshold rules that reject `clip`."""
        return [rule.reason for rule in THRESHOLD_RULES if not rule.accepts_clip(clip, self)]


@flatten_options
@dataclass(frozen=True, kw_only=True)
class ResetOptions:
    """The flags that discard stored rules or splits."""

    reset_rules: bool = False
    """Reset the rules that are not named to their defaults."""
    resplit: Annotated[bool, group_flag("Splits")] = False
    """Assign all splits again, by the manifests and the shares. This can move test clips into training."""


def get_primary_reason(reasons: Sequence[str]) -> str:
    """Return the reason under which summaries count a segment with `reasons`, or "" if it is kept."""
    return "trimmed" if "trimmed" in reasons else reasons[0] if reasons else ""


def format_rule_flags(values: Mapping[str, Any]) -> str:
    """Return the flags that set the rules `values`, by field name, quoted for a POSIX shell."""
    flags = format_flags({name: CLEAR_VALUE if x in (None, ()) else x for name, x in values.items()})
    pairs = (strip_control_characters(flag).split("=", 1) for flag in flags)
    return " ".join(f"{shlex.quote(flag)}={_quote_value(value)}" for flag, value in pairs)


def _quote_value(text: str) -> str:
    """Use double quotes around single ones where that is safe, which keeps SQL legible."""
    return f'"{text}"' if "'" in text and not re.search(r'["$`\\!]', text) else shlex.quote(text)


def _to_tuple(values: str | Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


def _parse_names(field_name: str, values: str | Sequence[str]) -> tuple[str, ...]:
    names = dict.fromkeys(_to_tuple(values))
    require(
        CLEAR_VALUE not in names or len(names) == 1,
        f"{format_flag_name(field_name)} {CLEAR_VALUE} cannot be combined with other values, "
        f"got {', '.join(names)}",
    )
    return tuple(name for name in names if name != CLEAR_VALUE)
