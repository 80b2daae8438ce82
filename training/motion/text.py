"""Sentence embeddings for prompts and captions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoTokenizer, BertModel

from tiktok3k.models.download import MODEL_FILES, fetch_hub_model
from tiktok3k.models.loading import load_frozen_model

TEXT_MODEL_ID = "sentence-transformers/all-MiniLM-L6-v2"
TEXT_FILES = (*MODEL_FILES, "tokenizer.json", "tokenizer_config.json")
_BATCH_SIZE = 64
_MAX_TOKEN_COUNT = 128


class TextEncoder:
    """A frozen sentence encoder, which is downloaded on first use."""

    def __init__(self) -> None:
        directory = fetch_hub_model(TEXT_MODEL_ID, TEXT_FILES)
        self._tokenizer = AutoTokenizer.from_pretrained(directory)
        self._model = load_frozen_model(BertModel, directory)

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Return mean-pooled unit vectors, [len(texts), 384]."""
        embeddings = []
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = list(texts[start : start + _BATCH_SIZE])
            tokens = self._tokenizer(
                batch, padding=True, truncation=True, max_length=_MAX_TOKEN_COUNT, return_tensors="pt"
            )
            hidden_states = self._model(**tokens).last_hidden_state
            embeddings.append((hidden_states * tokens.attention_mask[..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(embeddings))
