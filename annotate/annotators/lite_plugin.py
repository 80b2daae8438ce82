"""Registers `lite`, the annotator that needs no GPU, without importing its implementation.

An annotator is a model that predicts maps: keypoints, body parts, depth and normals. This one is based on
Google's pose model BlazePose. `spec` is its settings, and revisions identify its weights.
"""

from annotate.annotators.base import AnnotatorFactory
from annotate.plugin import Annotator, AnnotatorPlugin
from tiktok3k.cluster.tasks import WorkerResources
from tiktok3k.models.download import POSE_SHA256, fetch_pose_model


def _load_annotator(factory: AnnotatorFactory) -> Annotator:
    from annotate.annotators.lite import LiteAnnotator

    return LiteAnnotator(factory.models["lite"], factory.spec.maps)


LITE = AnnotatorPlugin(
    load_annotator=_load_annotator,
    sizes=("full",),
    fetch_weights=lambda spec, options: {"lite": fetch_pose_model()},
    get_revisions=lambda factory: {"blazepose": POSE_SHA256[:16]},
    get_resources=lambda factory: WorkerResources(memory_gb=0.7),
    estimate_seconds_per_frame=lambda spec, uses_gpu: 0.055,
)
