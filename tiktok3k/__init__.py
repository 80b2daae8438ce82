"""Read datasets: `DatasetReader` for analysis, `ClipStream` for training, `decode` for WebDataset."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiktok3k.dataset_reader import DatasetReader
    from tiktok3k.errors import Tiktok3kError
    from tiktok3k.search import ClipSearch
    from tiktok3k.shards.decoding import decode
    from tiktok3k.shards.stream import ClipStream

__all__ = ["ClipSearch", "ClipStream", "DatasetReader", "Tiktok3kError", "decode"]
__version__ = "0.1.0"

# ONNX Runtime reports usage from the moment that any library imports it, unless this is set.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_MODULE_NAMES = {
    "ClipSearch": "tiktok3k.search",
    "ClipStream": "tiktok3k.shards.stream",
    "DatasetReader": "tiktok3k.dataset_reader",
    "Tiktok3kError": "tiktok3k.errors",
    "decode": "tiktok3k.shards.decoding",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that commands which need neither torch nor PyAV start quickly.
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_NAMES[name]), name)
