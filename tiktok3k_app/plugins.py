"""Everything that a plugin imports. These names are stable, wherever their modules move.

An annotator is a model that predicts keypoints, body parts, depth and normals. A feature extractor computes
per-clip values, such as embeddings. A rule filters clips, and an exporter writes them in a file format.
"""

from annotate.plugin import AnnotatorPlugin
from curation.select.rule_plugins import Rule
from tiktok3k.body.annotations import FrameAnnotations
from tiktok3k.body.keypoints import NAMES as KEYPOINT_NAMES
from tiktok3k.body.parts import NAMES as PART_NAMES
from tiktok3k.cluster.tasks import WorkerResources
from tiktok3k.errors import InputError
from tiktok3k.features.base import FeatureExtractor
from tiktok3k_app.export.base import Exporter, ExportFile

__all__ = [
    "KEYPOINT_NAMES",
    "PART_NAMES",
    "AnnotatorPlugin",
    "ExportFile",
    "Exporter",
    "FeatureExtractor",
    "FrameAnnotations",
    "InputError",
    "Rule",
    "WorkerResources",
]
