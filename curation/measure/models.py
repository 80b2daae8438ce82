"""The networks that analyze each input video: person detector, pose estimator and image encoder."""

from pathlib import Path
from typing import NamedTuple, Self

from tiktok3k.models.download import fetch_pose_model
from tiktok3k.models.onnx_models import IMAGE_ENCODER, PERSON_DETECTOR


class ModelPaths(NamedTuple):
    """Local files, so that a worker needs no internet access."""

    detector: Path
    pose: Path
    image_encoder: Path

    @classmethod
    def fetch_files(cls) -> Self:
        """Download and convert the models that are not cached."""
        return cls(PERSON_DETECTOR.fetch_file(), fetch_pose_model(), IMAGE_ENCODER.fetch_file())
