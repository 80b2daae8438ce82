"""Registers Meta's Sapiens and Sapiens2 models as annotators, with their weights, resources and cost.

An annotator predicts maps: `skeleton` (keypoints), `seg` (body parts), `depth` and `normal`, here with one
network each. Its spec is its settings. The self-check compares a few frames' output with that of `lite`, the
annotator for CPUs, which is based on the pose model BlazePose.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from annotate.annotators.base import AnnotatorFactory
from annotate.config import CPUS_PER_GPU, AnnotationSpec, AnnotatorOptions
from annotate.plugin import AnnotatorPlugin, ValidationReport
from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.cluster.tasks import WorkerResources
from tiktok3k.errors import require
from tiktok3k.models.download import MODEL_FILES, fetch_hub_model, fetch_pose_model, get_model_revision

if TYPE_CHECKING:
    from annotate.annotators.sapiens.annotator import SapiensAnnotator
    from tiktok3k.video.clip import VideoClip

_GPU_TFLOP_PER_S = 250
"""A conservative estimate for an H100."""
_CPU_TFLOP_PER_S = 0.05
_FLOAT32_BYTES = 4
_BASE_MEMORY_GB = 4
"""A worker's host memory without the weights."""
_STALL_TIMEOUT_S = 1800
"""Compiling four networks, or the first frame on a CPU, can take this long."""
_VALIDATION_FRAME_RANGE = 120
"""The self-check samples its frames from this many at the start of a clip."""


class _ModelSize(NamedTuple):
    parameter_billions: float
    tflop_per_frame: tuple[float, float, float, float]
    """Of each network, in the order of `MAP_NAMES`."""


@dataclass(frozen=True, kw_only=True)
class _Generation:
    """Sapiens (`number` 1) or Sapiens2. `depth_task` is the task in its depth model's name on the hub."""

    number: int
    model_name_format: str
    depth_task: str
    files: Sequence[str]
    license_notice: str
    sizes: Mapping[str, _ModelSize]

    def create_plugin(self) -> AnnotatorPlugin:
        return AnnotatorPlugin(
            load_annotator=self._create_annotator,
            sizes=tuple(self.sizes),
            supports_gpu=True,
            fetch_weights=self._fetch_weights,
            get_revisions=lambda factory: {
                name: get_model_revision(factory.models[name]) for name in factory.spec.maps
            },
            get_resources=self._get_resources,
            estimate_seconds_per_frame=self._estimate_seconds_per_frame,
            check_weights=lambda factory: all(
                load() for load in self._create_annotator(factory).loaders.values()
            ),
            validate_annotator=_validate_annotator,
        )

    def _fetch_weights(self, spec: AnnotationSpec, options: AnnotatorOptions) -> dict[str, Path]:
        """Return each map's model directory, and as "lite" the BlazePose model that the self-check uses."""
        models = {"lite": fetch_pose_model()}
        for map_name in spec.maps:
            task = {"skeleton": "pose", "depth": self.depth_task}.get(map_name, map_name)
            name = self.model_name_format.format(task=task, size=spec.size)
            if options.weights:
                require(
                    (options.weights / name).is_dir(), f"--weights {options.weights} has no directory {name}"
                )
            location = str(options.weights / name) if options.weights else f"facebook/{name}"
            models[map_name] = fetch_hub_model(location, self.files, self.license_notice)
        return models

    def _get_resources(self, factory: AnnotatorFactory) -> WorkerResources:
        network_gb = _FLOAT32_BYTES * self.sizes[factory.spec.size].parameter_billions
        host_network_count = 1 if factory.uses_gpu else len(factory.spec.maps)
        return WorkerResources(
            memory_gb=_BASE_MEMORY_GB + network_gb * host_network_count,
            workers_per_gpu=int(factory.uses_gpu),
            cpu_count=CPUS_PER_GPU,
            stall_timeout_s=_STALL_TIMEOUT_S,
        )

    def _estimate_seconds_per_frame(self, spec: AnnotationSpec, uses_gpu: bool) -> float:
        tflop = dict(zip(MAP_NAMES, self.sizes[spec.size].tflop_per_frame, strict=True))
        return sum(tflop[name] for name in spec.maps) / (_GPU_TFLOP_PER_S if uses_gpu else _CPU_TFLOP_PER_S)

    def _create_annotator(self, factory: AnnotatorFactory) -> "SapiensAnnotator":
        """Return the annotator, which reads its weights on its first call."""
        from annotate.annotators.sapiens.annotator import SapiensAnnotator
        from annotate.annotators.sapiens.sapiens1 import load_sapiens1
        from annotate.annotators.sapiens.sapiens2 import load_sapiens2
        from tiktok3k.models.runtime import Runtime

        def load_network(map_name: str) -> object:
            directory = factory.models[map_name]
            return load_sapiens2(directory, map_name) if self.number == 2 else load_sapiens1(directory)

        options = factory.options
        runtime = Runtime.select_for_inference(options.device, compile=not options.no_compile)
        loaders = {map_name: partial(load_network, map_name) for map_name in factory.spec.maps}
        precisions = runtime.list_reduced_precisions(options.precision)
        return SapiensAnnotator(loaders, self.number, runtime, options.batch_size, precisions)


def _validate_annotator(
    factory: AnnotatorFactory, annotator: "SapiensAnnotator", clip: "VideoClip"
) -> ValidationReport:
    from annotate.annotators.lite import LiteAnnotator
    from annotate.annotators.sapiens.annotator import CHECK_FRAME_COUNT
    from annotate.annotators.sapiens.validation import compare_with_transformers_processor, validate_outputs

    stride = max(min(clip.frame_count, _VALIDATION_FRAME_RANGE) // CHECK_FRAME_COUNT, 1)
    frames = list(islice(clip.iter_frames(), 0, CHECK_FRAME_COUNT * stride, stride))
    boxes = clip.interpolate_boxes()[::stride][: len(frames)]
    warnings = validate_outputs(annotator, LiteAnnotator(factory.models["lite"], ["seg"]), frames, boxes)
    if annotator.generation == 2:
        # Compare the pre- and postprocessing with those of the `transformers` image processor.
        warnings += compare_with_transformers_processor(annotator, frames[0].rgb, boxes[0])
    return ValidationReport(warnings, {"precision": dict(annotator.precisions)})


SAPIENS2 = _Generation(
    number=2,
    model_name_format="sapiens2-{task}-{size}",
    depth_task="pointmap",  # a 3D point per pixel, whose Z is the depth
    files=MODEL_FILES,
    license_notice="Sapiens2 License: it bars deepfakes, impersonation, biometric processing, surveillance "
    "and re-identification, and publications must acknowledge the models.",
    sizes={
        "0.4b": _ModelSize(0.4, (3.9, 3.6, 8.3, 5.0)),
        "0.8b": _ModelSize(0.8, (7.1, 6.8, 11.7, 8.3)),
        "1b": _ModelSize(1, (12.3, 11.6, 16.5, 13.1)),
        "5b": _ModelSize(5, (37.0, 36.7, 50.6, 42.4)),
    },
).create_plugin()
SAPIENS1 = _Generation(
    number=1,
    model_name_format="sapiens-{task}-{size}-torchscript",
    depth_task="depth",
    files=["*.pt2"],
    license_notice="CC BY-NC 4.0: for non-commercial use only.",
    sizes={
        "1b": _ModelSize(1, (12.3, 11.6, 16.5, 13.1)),
        "0.3b": _ModelSize(0.3, (3.0, 3.0, 3.5, 3.0)),
        "0.6b": _ModelSize(0.6, (5.7, 5.7, 6.2, 5.7)),
    },
).create_plugin()
