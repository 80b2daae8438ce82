"""Zero-shot classification with the prompts of `prompts.toml`.

Their embeddings ship with the package, so selecting clips loads no model. Run this module to update them.
"""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

from tiktok3k.vision.siglip import LOGIT_SCALE, TextEncoder

_PROMPTS_PATH = Path(__file__).with_name("prompts.toml")
_EMBEDDINGS_PATH = _PROMPTS_PATH.with_suffix(".npz")


@dataclass(frozen=True)
class ZeroShotClassifier:
    """A softmax over prompts. The probability of a class is the sum over its prompts."""

    class_names: list[str]
    prompt_embeddings: np.ndarray
    """float32 [prompt_count, 768], grouped by class."""
    class_offsets: np.ndarray
    """[class_count]: the index of each class's first prompt."""

    @classmethod
    def from_prompts(
        cls, prompts: Mapping[str, Sequence[str]], embed_texts: Callable[[list[str]], np.ndarray]
    ) -> Self:
        """Build the classifier of `prompts`, which are by class name."""
        embeddings = embed_texts([text for texts in prompts.values() for text in texts])
        offsets = np.cumsum([0, *map(len, prompts.values())])[:-1]
        return cls(list(prompts), embeddings.astype(np.float32), offsets)

    def compute_probabilities(self, embeddings: np.ndarray) -> np.ndarray:
        """Map image `embeddings` [..., 768] to probabilities [..., class_count]."""
        logits = LOGIT_SCALE * embeddings @ self.prompt_embeddings.T
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return np.add.reduceat(weights, self.class_offsets, -1) / weights.sum(-1, keepdims=True)


@cache
def read_prompts() -> dict[str, dict[str, list[str]]]:
    """Read the prompts, by classifier and class."""
    return tomllib.loads(_PROMPTS_PATH.read_text("utf-8"))


@cache
def load_classifier(name: str) -> ZeroShotClassifier:
    """Load the classifier of the table `name` in `prompts.toml`."""
    with np.load(_EMBEDDINGS_PATH) as file:
        embeddings = dict(zip(file["texts"].tolist(), file["embeddings"], strict=True))
    return ZeroShotClassifier.from_prompts(
        read_prompts()[name], lambda texts: np.stack([embeddings[text] for text in texts])
    )


def write_prompt_embeddings() -> None:
    """Embed every prompt, and store the results beside `prompts.toml`."""
    texts = sorted({text for table in read_prompts().values() for texts in table.values() for text in texts})
    np.savez(_EMBEDDINGS_PATH, texts=texts, embeddings=TextEncoder().embed_texts(texts).astype(np.float16))


if __name__ == "__main__":
    write_prompt_embeddings()
