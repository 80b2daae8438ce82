"""Annotation and cropping of the reference image and the driving video.

The reference image shows the person to animate, and the driving video supplies the poses. An annotator is a
model that predicts maps: keypoints (`skeleton`), body parts, depth and normals. Its spec is its settings, and
its revisions identify its weights. `SubjectLocator` detects the main person.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from annotate.annotators.base import AnnotatorFactory, require_gpu
from annotate.config import AnnotationSpec, AnnotatorOptions
from annotate.pipeline import annotate_clip
from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.shards.transforms import CropResizeTransform, compute_dancer_crop
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.geometry import Size
from tiktok3k.vision.subject_locator import SubjectLocator
from training.animate.image_io import read_image
from training.trainer.run_directory import TrainingRun


@dataclass(frozen=True)
class ReferenceImage:
    """The reference image, cropped and resized to the model's resolution."""

    image: np.ndarray
    """RGB, uint8 [height, width, 3]."""
    keypoints: np.ndarray
    """[308 keypoints, 3]: x and y in pixels of `image`, and confidence."""


class InputPreprocessor:
    """Annotates inputs as the run's training data was annotated, unless `annotator_options` differ."""

    def __init__(self, run: TrainingRun, annotator_options: AnnotatorOptions) -> None:
        spec_fields = {name: value for name, value in (run.annotator or {}).items() if name != "revisions"}
        self._spec = annotator_options.resolve_spec(AnnotationSpec(**spec_fields))
        self._output_size = Size(run.config.width, run.config.height)
        if annotator_options.uses_gpu(self._spec):
            require_gpu()
        self._locator = SubjectLocator()
        # One video is too little work to amortize compilation.
        factory = AnnotatorFactory.fetch_weights(self._spec, replace(annotator_options, no_compile=True))
        self._annotator = factory.load_annotator()

    def prepare_reference(self, path: Path) -> ReferenceImage:
        """Read the image, detect the person's keypoints, and crop around them."""
        image = read_image(path)
        if (box := self._locator.locate_in_image(image)) is None:
            raise Tiktok3kError(f"no person was detected in --reference {path}")
        _, maps = next(self._annotator([YuvImage.from_rgb(image)], box[None]))
        height, width, _ = image.shape
        crop = compute_dancer_crop(maps.skeleton, Size(width, height), self._output_size)
        interpolation = cv2.INTER_AREA if crop.width > self._output_size.width else cv2.INTER_CUBIC
        return ReferenceImage(
            cv2.resize(image[crop.slices], self._output_size, interpolation=interpolation),
            CropResizeTransform(crop, self._output_size).transform_keypoints(maps.skeleton),
        )

    def annotate_driving_video(self, path: Path, start_s: float, end_s: float) -> tuple[SampleReader, float]:
        """Return the annotated time range, and the timestamp of its first frame in seconds."""
        clip = self._locator.locate_in_video(path, self._spec.max_height, start_s, end_s)
        encoded_files = annotate_clip(clip, self._annotator, self._spec.maps, {"clip_id": path.name})
        return SampleReader.from_members(encoded_files), clip.start_s
