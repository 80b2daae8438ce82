"""The filter rules that the review page shows as sliders, and how far a clip is from their thresholds.

A segment is a time range of an input video, and a kept one is a clip. A rule is learnable if
`PreferenceModel`, which is fitted to the reviewer's decisions, may reverse its result.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from curation.select.rules import SelectionRules
from tiktok3k.errors import Tiktok3kError


class Slider(NamedTuple):
    """The range of one threshold's slider, which starts at 0."""

    column: str
    """The column of the table of clips that the rule tests."""
    max_value: float
    step: float
    logit_scale: float
    """Converts the logarithm of a clip's value over the threshold to the logit that the rule is right."""
    learnable_reason: str | None = None
    """The rule's rejection reason if it is learnable, which a rule on an exact value is not."""
    is_probability: bool = False
    """Whether the value is a probability, whose odds are compared with those of the threshold."""


SLIDERS = {  # column, max_value, step, logit_scale, learnable_reason
    "min_seconds": Slider("duration", 20, 0.5, 4),
    "min_side": Slider("short_side", 1080, 10, 12),
    "min_motion": Slider("motion", 0.8, 0.005, 4, "not_dancing"),
    "min_dance_score": Slider("dance_score", 1, 0.01, 0.7, "not_dance_content", is_probability=True),
    "min_real_score": Slider("real_score", 1, 0.01, 1, "not_real_person", is_probability=True),
    "min_dancer_height": Slider("dancer_height", 1, 0.01, 6, "dancer_too_small"),
    "max_text_on_dancer": Slider("text_on_dancer", 0.2, 0.005, 3, "text_on_dancer"),
    "min_sharpness": Slider("sharpness", 0.6, 0.01, 6, "blurry"),
    "min_brightness": Slider("brightness", 0.5, 0.01, 6),
}
LEARNABLE_SLIDERS = {name: slider for name, slider in SLIDERS.items() if slider.learnable_reason}
LEARNABLE_REASONS = tuple(slider.learnable_reason for slider in SLIDERS.values() if slider.learnable_reason)

_MAX_LOGIT = 5
_MIN_VALUE = 1e-4
"""The resolution of the stored scores. It keeps logarithms finite."""


def compute_rule_logits(
    columns: Mapping[str, np.ndarray], rules: SelectionRules, sliders: Mapping[str, Slider]
) -> np.ndarray:
    """Return [clip_count]: the keep logit of the strictest of `sliders`. It is 0 at that rule's threshold.

    A rule is skipped if it is disabled or the clip lacks its score. A segment without scores gets NaN.
    """
    logits = np.full(len(columns["motion"]), np.inf)
    for name, slider in sliders.items():
        if threshold := getattr(rules, name):
            margin = _compute_logarithm(columns[slider.column], slider) - _compute_logarithm(
                threshold, slider
            )
            logits = np.fmin(logits, slider.logit_scale * (margin if name.startswith("min") else -margin))
    return np.where(np.isnan(columns["motion"]), np.nan, _MAX_LOGIT * np.tanh(logits / _MAX_LOGIT))


def parse_thresholds(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the entries of `values` that name a slider, as numbers. Other rules keep their stored values."""
    return {name: _parse_threshold(name, values[name]) for name in SLIDERS if name in values}


def serialize_sliders(rules: SelectionRules) -> dict[str, dict[str, float]]:
    """Return each slider's current `value`, `max` and `step`, by rule name."""
    return {
        name: {"value": getattr(rules, name), "max": slider.max_value, "step": slider.step}
        for name, slider in SLIDERS.items()
    }


def _compute_logarithm(values: np.ndarray | float, slider: Slider) -> np.ndarray:
    logarithm = np.log(np.maximum(values, _MIN_VALUE))
    return logarithm - np.log(np.maximum(1 - values, _MIN_VALUE)) if slider.is_probability else logarithm


def _parse_threshold(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)):
            return int(number) if name == "min_side" else number
    raise Tiktok3kError(f"{name} must be a finite number, got {value!r}")
