"""Embeds images and texts with Google's SigLIP. Their dot product is high if the text describes the image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tiktok3k.models.download import fetch_hub_model
from tiktok3k.models.onnx_models import SIGLIP_MODEL_ID, TEXT_ENCODER, OnnxSession

IMAGE_SIDE = 224
LOGIT_SCALE = 117.3
"""The model's learned factor from a cosine similarity to a logit."""

_TOKEN_COUNT = 64
_END_TOKEN = "</s>"
_TOKENIZER_FILE = "tokenizer.json"


class ImageEncoder:
    """SigLIP's image encoder. `model_path` is from `IMAGE_ENCODER.fetch_file`."""

    def __init__(self, model_path: Path) -> None:
        self._session = OnnxSession(model_path)

    def embed_image(self, rgb: np.ndarray) -> np.ndarray:
        """Return the float32 [768] unit vector of uint8 `rgb` [IMAGE_SIDE, IMAGE_SIDE, 3]."""
        return self._session(rgb.transpose(2, 0, 1)[None].astype(np.float32, order="C") / 127.5 - 1)


class TextEncoder:
    """SigLIP's text encoder, which is downloaded and converted on first use."""

    def __init__(self) -> None:
        from tokenizers import Tokenizer

        directory = fetch_hub_model(SIGLIP_MODEL_ID, [_TOKENIZER_FILE])
        self._tokenizer = Tokenizer.from_file(str(directory / _TOKENIZER_FILE))
        self._tokenizer.enable_truncation(_TOKEN_COUNT)
        self._tokenizer.enable_padding(length=_TOKEN_COUNT, pad_id=self._tokenizer.token_to_id(_END_TOKEN))
        self._session = OnnxSession(TEXT_ENCODER.fetch_file())

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return float32 [text_count, 768] unit vectors. A text is truncated to 64 tokens."""
        return np.stack(
            [self._session(np.array([self._tokenizer.encode(text).ids], np.int64)) for text in texts]
        )
