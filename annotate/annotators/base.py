"""Joins an annotator plugin with the user's options and the paths of its weights.

An annotator is a model that predicts maps: keypoints, body parts, depth and normals. Its spec is the settings
that affect its output. The built-in ones are Meta's Sapiens models and `lite`, which needs no GPU.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from annotate.config import AnnotationSpec, AnnotatorOptions
from annotate.plugin import Annotator, AnnotatorPlugin
from tiktok3k.errors import require


@dataclass(frozen=True)
class AnnotatorFactory:
    """An annotator whose weights are on disk, so that a node without internet access can load it."""

    spec: AnnotationSpec
    options: AnnotatorOptions
    models: dict[str, Path]
    """The result of the plugin's `fetch_weights`."""

    @classmethod
    def fetch_weights(cls, spec: AnnotationSpec, options: AnnotatorOptions) -> Self:
        """Download the weights that are not cached, and return the factory."""
        return cls(spec, options, spec.load_plugin().fetch_weights(spec, options))

    @property
    def plugin(self) -> AnnotatorPlugin:
        """The plugin that `spec` names."""
        return self.spec.load_plugin()

    @property
    def revisions(self) -> dict[str, str]:
        """Identifies the weights and the plugin's version. Version 1 is implied."""
        version = {"version": str(self.plugin.version)} if self.plugin.version != 1 else {}
        return self.plugin.get_revisions(self) | version

    @property
    def uses_gpu(self) -> bool:
        """Whether the annotator runs on a GPU."""
        return self.options.uses_gpu(self.spec)

    def load_annotator(self) -> Annotator:
        """Load the annotator in this process."""
        if self.uses_gpu:
            require_gpu()
        return self.plugin.load_annotator(self)


def require_gpu() -> None:
    """Raise an error that lists the alternatives if this machine has no GPU."""
    from tiktok3k.models.runtime import select_device

    require(
        select_device().type == "cuda",
        "there is no GPU here. Use --annotator lite for approximate maps on a CPU, --slurm for a cluster's "
        "GPUs, or --device cpu to run Sapiens at an estimated several minutes a frame",
    )
