"""The small multilayer perceptrons that score candidates for a cut or another video transition.

`benchmarks/train_shot_classifiers.py` trains them, and must be run again after any change to their inputs.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")


class Candidate(NamedTuple):
    """Two frames that may be on opposite sides of a transition."""

    first_index: int
    last_index: int
    features: np.ndarray
    """float32 [feature_count]."""


class Classifier(NamedTuple):
    """A binary classifier with one hidden ReLU layer."""

    hidden_weight: np.ndarray
    """[feature_count, hidden_size]."""
    hidden_bias: np.ndarray
    """[hidden_size]."""
    output_weight: np.ndarray
    """[hidden_size]."""
    output_bias: np.ndarray
    """A scalar."""

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        """Return the logits [...] of `features` [..., feature_count]."""
        hidden = np.maximum(features @ self.hidden_weight + self.hidden_bias, 0)
        return hidden @ self.output_weight + self.output_bias


@cache
def load_classifier(name: str) -> Classifier:
    """Load `name`.npz from `WEIGHTS_DIRECTORY`."""
    with np.load(WEIGHTS_DIRECTORY / f"{name}.npz") as weights:
        return Classifier(**weights)
