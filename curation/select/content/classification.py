"""The content scores and tags of segments (candidate clips), from SigLIP image embeddings.

A shot is the frames between two cuts, and contains a segment. `dance_score` is the probability of a dance,
and `real_score` that of camera footage as opposed to animation.
"""

from typing import Any

import numpy as np

from curation.measure.columns import ShotColumn
from curation.measure.measurements import SourceMeasurements
from curation.select.content.prompts import load_classifier
from tiktok3k.dataset.embeddings import encode_embedding

MOVING_CAMERA_THRESHOLD = 0.01
"""The speed of the background, in lengths of the frame's longer side per second."""

SHOT_CONTEXT_WEIGHT = 0.5
"""The weight of the whole shot's embedding in the content scores, relative to the segment's own."""

_MIN_PROBABILITY = 1e-6


def sum_embeddings(
    measurements: SourceMeasurements, shot: np.ndarray, span_s: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the float32 [768] sums over a segment and over its shot, or None if neither has an embedding.

    `span_s` is the segment's start and end. If only one of the two has an embedded frame, both get its sum.
    """
    spans_s = span_s, measurements.times[shot[ShotColumn.SPAN]]
    sums = [
        measurements.embeddings[start:end].sum(0, np.float32)
        for start, end in measurements.embedding_times.searchsorted(spans_s).tolist()
        if end > start
    ]
    return (sums[0], sums[-1]) if sums else None


def classify_contents(
    segment_sums: np.ndarray, shot_sums: np.ndarray, movement_logits: np.ndarray
) -> dict[str, Any]:
    """Return the columns of the content scores, the tags and `embedding`.

    Args:
        segment_sums: [segment_count, 768]; see `sum_embeddings`.
        shot_sums: Likewise.
        movement_logits: [segment_count]: the log odds of a dance, from the body's movement.
    """
    embeddings = _normalize_rows(segment_sums)
    with_context = _normalize_rows(embeddings + SHOT_CONTEXT_WEIGHT * _normalize_rows(shot_sums))
    dance, other = np.maximum(_compute_probabilities("activity", with_context), _MIN_PROBABILITY).T
    dance_odds = dance / other * np.exp(movement_logits)
    real_probabilities, _ = _compute_probabilities("medium", with_context).T
    columns = {
        "dance_score": dance_odds / (1 + dance_odds),
        "real_score": real_probabilities,
        "embedding": list(map(encode_embedding, embeddings)),
    }
    for name in ("genre", "setting"):
        probabilities = _compute_probabilities(name, embeddings)
        columns[name] = np.take(load_classifier(name).class_names, probabilities.argmax(1))
        columns[f"{name}_confidence"] = probabilities.max(1)
    return columns


def classify_cameras(background_speeds: np.ndarray) -> dict[str, Any]:
    """Return the columns of the `camera` tag. Its confidence is 0.5 at the threshold, and approaches 1."""
    moving_probabilities = background_speeds**2 / (background_speeds**2 + MOVING_CAMERA_THRESHOLD**2)
    return {
        "camera": np.where(moving_probabilities > 0.5, "moving", "static"),
        "camera_confidence": np.maximum(moving_probabilities, 1 - moving_probabilities),
    }


def _compute_probabilities(classifier_name: str, embeddings: np.ndarray) -> np.ndarray:
    # One matrix-vector product per row, since the rounding of a matrix product depends on the batch size.
    return load_classifier(classifier_name).compute_probabilities(embeddings[:, None])[:, 0]


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.vecdot(vectors, vectors))[:, None]
