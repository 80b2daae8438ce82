"""The interface of annotators, and their registry.

An annotator is a model that predicts maps for each frame: keypoints (`skeleton`), body-part ids (`seg`),
`depth` and surface normals (`normal`). Its spec is the settings that affect its output, and its factory holds
the spec and the paths of its weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tiktok3k.cluster.tasks import WorkerResources
from tiktok3k.registry import Registry

if TYPE_CHECKING:
    import numpy as np

    from annotate.annotators.base import AnnotatorFactory
    from annotate.config import AnnotationSpec, AnnotatorOptions
    from tiktok3k.body.annotations import FrameAnnotations
    from tiktok3k.video.clip import VideoClip
    from tiktok3k.video.frame import YuvImage


class Annotator(Protocol):
    """A loaded model that annotates the frames of one clip per call."""

    def __call__(
        self, frames: Iterable[YuvImage], boxes: np.ndarray, /
    ) -> Iterator[tuple[YuvImage, FrameAnnotations]]:
        """Yield each of `frames` with its annotations.

        `boxes` is [frame_count, 4]: left, top, right and bottom of a loose box around the dancer, in pixels.
        """


@dataclass(frozen=True)
class ValidationReport:
    """The result of `AnnotatorPlugin.validate_annotator`."""

    warnings: list[str]
    sample_metadata: dict[str, Any] = field(default_factory=dict)
    """Added to the JSON metadata of each annotated clip."""


@dataclass(frozen=True, kw_only=True)
class AnnotatorPlugin:
    """How to fetch, load and schedule an annotator. Only `load_annotator` is required."""

    load_annotator: Callable[[AnnotatorFactory], Annotator]
    """Called once in each worker."""
    version: int = 1
    """Increment it when the results change. A dataset never mixes two versions."""
    sizes: tuple[str, ...] = ("default",)
    """The values of `--size`. The first is the default."""
    maps: tuple[str, ...] | None = None
    """The maps that it can produce, if not all of skeleton, seg, depth and normal."""
    supports_gpu: bool = False
    """If set, it gets a GPU unless `--device cpu` is given."""
    fetch_weights: Callable[[AnnotationSpec, AnnotatorOptions], dict[str, Path]] = lambda spec, options: {}
    """Called on the machine that has internet access. Its result becomes `AnnotatorFactory.models`."""
    get_revisions: Callable[[AnnotatorFactory], dict[str, str]] = lambda factory: {}
    """Identifies the weights. A dataset never mixes two revisions."""
    get_resources: Callable[[AnnotatorFactory], WorkerResources] = lambda factory: WorkerResources(
        memory_gb=4, workers_per_gpu=int(factory.uses_gpu)
    )
    estimate_seconds_per_frame: Callable[[AnnotationSpec, bool], float] = lambda spec, uses_gpu: 0.1
    """For one worker. It sizes Slurm arrays, and `--dry-run` prints it."""
    check_weights: Callable[[AnnotatorFactory], object] = lambda factory: factory.load_annotator()
    """What `tiktok3k models --check` runs."""
    validate_annotator: Callable[[AnnotatorFactory, Any, VideoClip], ValidationReport] | None = None
    """Called with the annotator and each worker's first clip. A `Tiktok3kError` stops the worker."""


ANNOTATORS = Registry(
    "annotator",
    AnnotatorPlugin,
    "tiktok3k.annotators",
    {
        "sapiens2": "annotate.annotators.sapiens.plugin:SAPIENS2",
        "sapiens": "annotate.annotators.sapiens.plugin:SAPIENS1",
        "lite": "annotate.annotators.lite_plugin:LITE",
    },
)
