"""The interface of feature extractors.

A feature extractor computes values for each clip, such as an embedding or a caption. A kept clip is one that
passed the dataset's filter rules and review.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tiktok3k.cluster.tasks import WorkerResources
from tiktok3k.errors import require

if TYPE_CHECKING:
    from tiktok3k.video.clip import VideoClip

Features = Mapping[str, Any]
"""Named values of one clip. Each is a number, a string, a list of either, or a NumPy array."""


@dataclass(frozen=True, kw_only=True)
class FeatureExtractor:
    """A plugin that computes features of each kept clip."""

    name: str
    """The directory under `features/`, and the name by which filter rules and the Python API refer to it."""
    load_extractor: Callable[[], Callable[[VideoClip], Features]]
    """Called once in each worker. Its result is called for each clip."""
    version: int = 1
    """Increment it when the results change, so that stored ones are computed again."""
    fetch_weights: Callable[[], object] = lambda: None
    """Called before any worker starts, on the machine that has internet access."""
    resources: WorkerResources = WorkerResources(memory_gb=1)
    max_height: int = 1024
    """Frames are scaled down to at most this many pixels."""

    def __post_init__(self) -> None:
        require(
            re.fullmatch(r"\w[\w-]*", self.name), f"name must be letters, digits, _ and -, got {self.name!r}"
        )
