"""Loads transformers models."""

from pathlib import Path
from typing import Any

import numpy as np

from tiktok3k.errors import require, wrap_parse_errors

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_MAX_REPORTED_KEYS = 3


def load_frozen_model(model_class: Any, directory: Path, **options: Any) -> Any:
    """Load a model in eval mode without gradients. Raise for missing weights, which would stay random."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with wrap_parse_errors(f"the model in {directory}", "delete it and download it again"):
        model, loading_info = model_class.from_pretrained(directory, output_loading_info=True, **options)
    missing_keys = sorted(loading_info["missing_keys"])
    examples = ", ".join(missing_keys[:_MAX_REPORTED_KEYS])
    require(not missing_keys, f"{directory} is not a {model_class.__name__}: it lacks {examples}")
    return model.eval().requires_grad_(False)
