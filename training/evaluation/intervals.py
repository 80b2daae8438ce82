"""Confidence intervals by the jackknife (leave-one-out resampling).

It omits whole clips, since the frames of one clip are not independent.
"""

import math
from collections.abc import Sequence

import numpy as np

CONFIDENCE_LEVEL = 0.95
_INTEGRATION_STEP_COUNT = 20_000


def compute_interval(estimate: float, leave_one_out_estimates: Sequence[float]) -> tuple[float, float]:
    """Return the bounds around `estimate`, given its values without each of at least two groups of clips.

    For the mean of clips of equal length, this is Student's t interval.
    """
    degrees_of_freedom = len(leave_one_out_estimates) - 1
    standard_error = math.sqrt(degrees_of_freedom * np.var(leave_one_out_estimates))
    margin = _compute_t_quantile(degrees_of_freedom) * standard_error
    return estimate - margin, estimate + margin


def _compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the two-sided critical value. Importing SciPy for it would take as long as scoring a clip."""
    # With t = sqrt(degrees_of_freedom) * tan(angle), the density is cos(angle) ** (degrees_of_freedom - 1).
    angles = np.linspace(0, np.pi / 2, _INTEGRATION_STEP_COUNT + 1)
    cumulative = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees_of_freedom - 1))
    angle = np.interp(CONFIDENCE_LEVEL * cumulative[-1], cumulative, angles[1:])
    return math.sqrt(degrees_of_freedom) * math.tan(angle)
