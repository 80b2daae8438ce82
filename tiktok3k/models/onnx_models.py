"""Networks that run on ONNX Runtime, so that a process needs neither torch nor transformers to use them."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tiktok3k.errors import wrap_parse_errors
from tiktok3k.models.download import (
    DETECTOR_MODEL_ID,
    fetch_hub_model,
    get_model_cache_directory,
    get_model_revision,
)
from tiktok3k.storage.atomic import write_atomically
from tiktok3k.storage.lease import acquire_lease

logger = logging.getLogger(__name__)

SIGLIP_MODEL_ID = "google/siglip-base-patch16-224"  # an image-text model


@dataclass(frozen=True)
class OnnxModel:
    """A network from the Hugging Face Hub, which is converted to ONNX on first use."""

    name: str
    """The key of its converter in `onnx_conversion.CONVERTERS`."""
    model_id: str
    version: int = 1
    """Increment it when the conversion changes."""

    def fetch_file(self) -> Path:
        """Return the path of the converted model. Download and convert it if it is not cached."""
        source_directory = fetch_hub_model(self.model_id)
        revision = get_model_revision(source_directory)[:16]
        path = get_model_cache_directory() / f"{self.name}-{revision}-v{self.version}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with acquire_lease(path.with_suffix(".lease")):  # a lock, so that only one process converts it
                if not path.exists():
                    from tiktok3k.models.onnx_conversion import CONVERTERS

                    logger.info("Converting %s to ONNX, once: %s", self.model_id, path)
                    with write_atomically(path) as temporary_path:
                        CONVERTERS[self.name](source_directory, temporary_path)
        return path


PERSON_DETECTOR = OnnxModel("detr-person", DETECTOR_MODEL_ID, version=2)
IMAGE_ENCODER = OnnxModel("siglip-image", SIGLIP_MODEL_ID, version=2)
TEXT_ENCODER = OnnxModel("siglip-text", SIGLIP_MODEL_ID)


class OnnxSession:
    """A model with one input and one output, on one CPU thread."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        options: Any = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        with wrap_parse_errors(path, "delete it to convert the model again"):
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """Run the forward pass."""
        return self._session.run(None, {"batch": batch})[0]
