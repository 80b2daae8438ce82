"""The interface between the evaluation loop and its two inputs: a training run, or two directories."""

from dataclasses import dataclass
from typing import Any, Protocol

from training.evaluation.evaluator import ClipResult, Evaluator


@dataclass(frozen=True)
class EvaluationClip:
    """A pair of a real and a generated video."""

    name: str
    identity: dict[str, Any]
    """Identifies the content of both videos. A stored result is reused only while this is unchanged."""
    source_id: str | None = None
    """For a dataset's clip, the video that it was cut from. Removing that deletes the files made from it."""


class ClipScorer(Protocol):
    """Lists the clips of one evaluation, and computes their image and video quality metrics."""

    clips: list[EvaluationClip]
    supports_threads: bool
    """Whether `score_clip` can run on several clips at once."""

    def score_clip(self, clip: EvaluationClip, evaluator: Evaluator) -> ClipResult | None:
        """Return the result, or None if the user removed or rejected `clip` in its dataset meanwhile."""

    def build_metadata(self) -> dict[str, Any]:
        """Return the keys of `scores.json` that describe the inputs."""
