"""Evaluates the plugins that `--rule` names, and reads their verdicts: the clips that each one rejects.

The catalog (the dataset's table of clips) stores the verdicts, so that videos can be reviewed and removed on
a machine that lacks a plugin. An extractor is a plugin that computes and stores features of each clip.
"""

import logging
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from curation.select.rule_plugins import Rule, RuleInput, load_rule_plugins
from curation.select.rules import REASONS, REVIEW_REASONS, SelectionRules
from curation.select.threshold_rules import THRESHOLD_RULES
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import CorruptDataError, Tiktok3kError, require
from tiktok3k.formatting import format_count, strip_control_characters

if TYPE_CHECKING:
    from tiktok3k.features.store import FeatureStore

logger = logging.getLogger(__name__)

VERDICTS_METADATA_KEY = "rule_plugins"


class PluginVerdicts(TypedDict):
    """What the metadata of the clips table stores for one plugin."""

    reason: str
    description: str
    rejected_clip_ids: list[str]
    """Before review decisions, so that undoing a keep decision restores the rejection."""


@dataclass(frozen=True)
class PluginResults:
    """The results of all plugins in one selection."""

    verdicts: dict[str, PluginVerdicts] = field(default_factory=dict)
    """By plugin name."""
    clip_ids_without_features: dict[str, set[str]] = field(default_factory=dict)
    """By extractor name."""

    def log_missing_features(self, dataset: DatasetDirectory, kept_ids: set[str]) -> None:
        """Warn about the clips that lack features. Only kept clips count, since only those are extracted."""
        for name, clip_ids in self.clip_ids_without_features.items():
            if clip_count := len(clip_ids & kept_ids):
                logger.warning(
                    f"The rules that need the features {name!r} skipped "
                    f"{format_count(clip_count, 'kept clip')} without them. "
                    f"Run `tiktok3k features {dataset} {name}`, then `tiktok3k select {dataset}`."
                )


def get_reason_descriptions(dataset: DatasetDirectory) -> dict[str, str]:
    """Return the description of every possible rejection reason in `dataset`. It imports no plugin."""
    plugin_descriptions = {
        verdicts["reason"]: strip_control_characters(verdicts["description"])
        for verdicts in _read_stored_verdicts(dataset).values()
    }
    return REASONS | REVIEW_REASONS | plugin_descriptions


def evaluate_rule_plugins(
    dataset: DatasetDirectory, clips: Sequence[RuleInput], options: SelectionRules, ignore_errors: bool
) -> PluginResults:
    """Evaluate each plugin of `options.rule` on `clips`.

    A plugin that cannot be imported keeps its stored verdicts, with a warning. With `ignore_errors`, so does
    one that raises. Any other failure of a plugin raises `Tiktok3kError`.
    """
    results, stored_verdicts = PluginResults(), _read_stored_verdicts(dataset)
    for name in options.rule:
        rule = None
        try:
            _require_module_outside_dataset(dataset, name)
            rule = load_rule_plugins([name])[name]
            if rule in THRESHOLD_RULES:  # it is always on
                continue
            used_reasons = {*REASONS, *REVIEW_REASONS, *(x["reason"] for x in results.verdicts.values())}
            require(
                rule.reason not in used_reasons,
                f"the rule {name!r} has the reason {rule.reason!r}, which is already in use",
            )
            results.verdicts[name] = _evaluate_rule(dataset, name, rule, clips, options, results)
        except Tiktok3kError as error:
            if name not in stored_verdicts or (rule is not None and not ignore_errors):
                raise
            message = (
                f"The rule {name!r} keeps its stored verdicts and rejects no new clip: {error}. "
                f"To drop it, run `tiktok3k select {dataset} --rule none`."
            )
            logger.warning(strip_control_characters(message))
            results.verdicts[name] = _filter_verdicts(stored_verdicts[name], {x["clip_id"] for x in clips})
    return results


def _evaluate_rule(
    dataset: DatasetDirectory,
    name: str,
    rule: Rule,
    clips: Sequence[RuleInput],
    options: SelectionRules,
    results: PluginResults,
) -> PluginVerdicts:
    stores = {extractor: open_feature_store(dataset, extractor) for extractor in rule.features}
    rejected_clip_ids = []
    for clip in clips:
        features = {}
        for extractor, store in stores.items():
            if store is not None and (values := _read_features(store, clip)) is not None:
                features[extractor] = values
            else:
                results.clip_ids_without_features.setdefault(extractor, set()).add(clip["clip_id"])
        if len(features) < len(stores):
            continue
        try:
            is_accepted = rule.accepts_clip({**clip, "features": features}, options)
            if not isinstance(is_accepted, bool | np.bool_):
                raise TypeError(f"accepts_clip must return a bool, got {type(is_accepted).__name__}")
        except Exception as error:
            raise Tiktok3kError(
                f"the rule {name!r} failed on clip {clip['clip_id']} with {error!r}; "
                "--verbose shows the traceback, and `--rule none` drops the rule"
            ) from error
        if not is_accepted:
            rejected_clip_ids.append(clip["clip_id"])
    return {"reason": rule.reason, "description": rule.description, "rejected_clip_ids": rejected_clip_ids}


def open_feature_store(dataset: DatasetDirectory, extractor: str) -> FeatureStore | None:
    """Return None if `extractor` has never run on `dataset`."""
    from tiktok3k.features.store import FeatureStore  # `tiktok3k status` imports this module

    try:
        return FeatureStore.from_dataset(dataset, extractor)
    except CorruptDataError:
        raise
    except Tiktok3kError:
        return None


def _read_features(store: FeatureStore, clip: RuleInput) -> dict[str, Any] | None:
    from tiktok3k.features.store import get_feature_key

    try:
        return store.read_features(get_feature_key(clip))
    except FileNotFoundError:
        return None


def _filter_verdicts(verdicts: PluginVerdicts, clip_ids: Collection[str]) -> PluginVerdicts:
    """Drop the ids that are not in `clip_ids`, so that none of a removed video remains."""
    return {**verdicts, "rejected_clip_ids": [x for x in verdicts["rejected_clip_ids"] if x in clip_ids]}


def _read_stored_verdicts(dataset: DatasetDirectory) -> dict[str, PluginVerdicts]:
    return catalog.read_clips_metadata(dataset).get(VERDICTS_METADATA_KEY, {})


def _require_module_outside_dataset(dataset: DatasetDirectory, name: str) -> None:
    """Raise if the stored `package.module:Name` would import a file of the dataset, which is untrusted."""
    module_name, separator, _ = name.partition(":")
    if (
        not separator or module_name in sys.modules
    ):  # `merge_with_stored_rules` imports those that the user names
        return
    for entry in sys.path:
        path = Path(entry).resolve()
        for part in module_name.split("."):
            path /= part
            require(
                not (path.resolve().is_relative_to(dataset.root) and any(path.parent.glob(f"{part}*"))),
                f"its module is inside the dataset, so only an explicit `--rule {name}` imports it",
            )
