"""A logistic regression that predicts whether the reviewer keeps a clip.

Its logit is the rules' logit plus a linear function of the clip's features. The weights of that function are
regularized towards zero, so the model starts as the rules, and departs from them as decisions accumulate. The
rules are the dataset's filter thresholds, and their verdict is keep or reject. The learnable ones threshold
an estimated score, such as sharpness. A tag is a categorical label, such as the genre or the setting
(location). A slider is the review app's control for one threshold.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from curation.select.content.prompts import load_classifier
from tiktok3k.dataset import catalog
from tiktok3k_app.review.catalog_view import CatalogView
from tiktok3k_app.review.thresholds import LEARNABLE_SLIDERS, compute_rule_logits

_EMBEDDING_SCALE = 3.5
_CLASSIFIER_SCALES = {"setting": 2.5, "genre": 1.0}
_SCORE_SCALE = 0.3
_TAG_SCALE = 0.8
_INTERCEPT_SCALE = 1.5
"""Each scale is the prior standard deviation of the weights of one group of normalized features."""
_MAX_KEEP_LOGIT = 2.5
"""A reviewer may reject a clip that clearly passes the rules, so a keep is less certain than a rejection."""
_MIN_PROBABILITY = 1e-9
_MAX_STANDARD_SCORE = 3
_MIN_STANDARD_DEVIATION = 1e-3
_RULE_FEATURE_SCALE = 10
"""Scales up the rules' logit as a feature, so that L2 regularization barely shrinks its coefficient."""
_PRIOR_WEIGHT = 100
"""The weight of the pseudo-observations that hold the coefficient of the rules' logit near 1."""
_MAX_TAG_VALUE_COUNT = 30
"""Users can supply any number of genres. Only the most frequent values become features."""
_MAX_ITERATION_COUNT = 300


@dataclass(frozen=True)
class PreferenceModel:
    """The inputs of the model, for every clip of one `CatalogView` (the dataset's table of clips)."""

    features: np.ndarray
    """float32 [clip_count, feature_count]: embedding, zero-shot logits, scores, tags and a constant."""
    rule_logits: np.ndarray
    """[clip_count]: positive where the learnable rules keep the clip."""

    @classmethod
    def from_view(cls, view: CatalogView) -> Self:
        """Normalize the features over the clips of `view`. A missing value counts as the mean."""
        embeddings, has_embedding = view.embeddings, view.embeddings.any(1)
        groups = [
            _EMBEDDING_SCALE * _normalize_vectors(embeddings, has_embedding),
            *(
                scale * _normalize_vectors(_compute_class_logits(name, embeddings), has_embedding)
                for name, scale in _CLASSIFIER_SCALES.items()
            ),
            *(_SCORE_SCALE * _standardize_scores(view.columns[name]) for name in catalog.SCORE_COLUMNS),
            *(_TAG_SCALE * _encode_tag(view, name) for name in view.tag_names),
            np.full((len(embeddings), 1), _INTERCEPT_SCALE),
        ]
        return cls(np.hstack(groups, dtype=np.float32), compute_verdict_logits(view))

    def predict_logits(self, indices: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
        """Fit to the decisions `is_kept` on the rows `indices`, and return keep logits [clip_count]."""
        if not len(indices):
            return self.rule_logits
        from sklearn.linear_model import LogisticRegression  # its import takes about a second

        # scikit-learn has no offset term. The rules' logit is therefore a feature, and two
        # pseudo-observations state that a rule logit of 1 alone means a keep probability of sigmoid(1).
        inputs = np.column_stack([self.rule_logits[indices] * _RULE_FEATURE_SCALE, self.features[indices]])
        prior_inputs = np.zeros((2, inputs.shape[1]))
        prior_inputs[:, 0] = _RULE_FEATURE_SCALE
        prior_weights = _PRIOR_WEIGHT * compute_sigmoid(np.array([1, -1]))
        regression = LogisticRegression(fit_intercept=False, max_iter=_MAX_ITERATION_COUNT).fit(
            np.vstack([inputs, prior_inputs]),
            np.append(is_kept, [True, False]),
            np.append(np.ones(len(indices)), prior_weights),
        )
        rule_weight, *weights = regression.coef_[0]
        return rule_weight * _RULE_FEATURE_SCALE * self.rule_logits + self.features @ np.float32(weights)


def compute_verdict_logits(view: CatalogView) -> np.ndarray:
    """Return [clip_count]: the logits of the learnable rules, with the sign of their actual verdict."""
    logits = np.nan_to_num(compute_rule_logits(view.columns, view.rules, LEARNABLE_SLIDERS))
    keep_logits = _MAX_KEEP_LOGIT * np.tanh(logits.clip(min=0) / _MAX_KEEP_LOGIT)
    return np.where(view.passes_learnable_rules, keep_logits, logits.clip(max=0))


def compute_error_probabilities(keep_logits: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Return the probability that the reviewer disagrees with each verdict in `is_kept`."""
    return compute_sigmoid(np.where(is_kept, -keep_logits, keep_logits))


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Map logits to probabilities."""
    return np.exp(-np.logaddexp(0, -logits))


def _compute_class_logits(classifier_name: str, embeddings: np.ndarray) -> np.ndarray:
    """Return zero-shot logits [clip_count, class_count]. Few decisions suffice to fit their few weights."""
    logits = np.log(load_classifier(classifier_name).compute_probabilities(embeddings) + _MIN_PROBABILITY)
    return logits - logits.mean(1, keepdims=True)


def _normalize_vectors(vectors: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Center the rows `is_known`, and scale them to a mean squared norm of 1. The others become zero."""
    weights = is_known.astype(np.float32)
    known_count = max(weights.sum(), 1)
    vectors = vectors - weights @ vectors / known_count
    vectors *= weights[:, None]
    vectors /= max(np.linalg.norm(vectors) / np.sqrt(known_count), _MIN_STANDARD_DEVIATION)
    return vectors


def _standardize_scores(scores: np.ndarray) -> np.ndarray:
    """Return [clip_count, 1] standard scores, with 0 for NaN."""
    known_scores = scores[np.isfinite(scores)]
    if not len(known_scores):
        return np.zeros((len(scores), 1))
    standard_scores = (scores - known_scores.mean()) / max(known_scores.std(), _MIN_STANDARD_DEVIATION)
    return np.nan_to_num(standard_scores).clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)[:, None]


def _encode_tag(view: CatalogView, name: str) -> np.ndarray:
    """Return [clip_count, value_count]: a one-hot encoding, scaled by the tag's confidence."""
    values = [value for value, _ in view.count_tag_values(name)[:_MAX_TAG_VALUE_COUNT]]
    one_hot = view.columns[name][:, None] == np.array(values, object)
    return one_hot * np.nan_to_num(view.columns[f"{name}_confidence"])[:, None]
