"""Sets the tags of segments (candidate clips). A tag is a categorical column, such as `genre`.

Its value comes from the manifest (the user's list of inputs), or by zero-shot classification among the values
that `--tag` lists, or from a built-in classifier. The catalog (the dataset's table of segments) stores the
text embeddings of the lists, so the text encoder loads only for a new value.
"""

import base64
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from curation.select.content.prompts import ZeroShotClassifier
from curation.select.rules import SelectionRules
from tiktok3k.dataset import catalog
from tiktok3k.dataset.embeddings import decode_embeddings
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.vision.siglip import TextEncoder

EMBEDDINGS_METADATA_KEY = "tag_embeddings"
MANIFEST_CONFIDENCE = 1.0

type TagEmbeddings = dict[str, dict[str, str]]
"""By tag name and value: the float16 [768] embedding of its prompt, in base64."""

_PROMPT_TEMPLATE = "a photo of a dancer, {name}: {value}"
_DECIMALS = 4


def list_tag_names(rules: SelectionRules) -> list[str]:
    """List the built-in tags, then the user's. Each is a column, and has a column `NAME_confidence`."""
    return list(dict.fromkeys([*catalog.TAG_NAMES, *rules.tag_lists]))


def load_tag_embeddings(dataset: DatasetDirectory, rules: SelectionRules) -> TagEmbeddings:
    """Return the embeddings of `rules.tag_lists`. Those that the catalog lacks are computed."""
    if not (tag_lists := rules.tag_lists):
        return {}
    stored = catalog.read_clips_metadata(dataset).get(EMBEDDINGS_METADATA_KEY, {})
    prompts = {
        (name, value): _PROMPT_TEMPLATE.format(name=name.replace("_", " "), value=value)
        for name, values in tag_lists.items()
        for value in values
        if value not in stored.get(name, {})
    }
    computed = dict(zip(prompts, _embed_prompts(tuple(prompts.values())) if prompts else (), strict=True))
    return {
        name: {value: computed.get((name, value)) or stored[name][value] for value in values}
        for name, values in tag_lists.items()
    }


def predict_tags(
    clips: Sequence[Any], clip_embeddings: pa.ChunkedArray, tag_embeddings: TagEmbeddings
) -> None:
    """Set each tag of `tag_embeddings` and its confidence. Both are None where `clip_embeddings` is null."""
    if not tag_embeddings:
        return
    embeddings = decode_embeddings(clip_embeddings)
    has_embedding = embeddings.any(1).tolist()
    for name, encoded in tag_embeddings.items():
        prompts = np.stack([np.frombuffer(base64.b64decode(text), np.float16) for text in encoded.values()])
        classifier = ZeroShotClassifier(list(encoded), prompts.astype(np.float32), np.arange(len(encoded)))
        probabilities = classifier.compute_probabilities(embeddings)  # [clip_count, value_count]
        confidences = probabilities.max(1).astype(float).round(_DECIMALS).tolist()
        predictions = zip(clips, has_embedding, probabilities.argmax(1).tolist(), confidences, strict=True)
        for clip, is_valid, index, confidence in predictions:
            clip[name] = classifier.class_names[index] if is_valid else None
            clip[f"{name}_confidence"] = confidence if is_valid else None


def apply_manifest_tags(
    clips: Sequence[Any], sources: Sequence[Mapping[str, Any]], tag_names: Sequence[str]
) -> None:
    """Replace a predicted tag with the cell of the manifest column of the same name, unless it is empty."""
    for name in tag_names:
        if any(values := [source.get(name) for source in sources]):
            for clip in clips:
                if value := values[clip["source_row"]]:  # the index of its input video in `sources`
                    clip[name], clip[f"{name}_confidence"] = value, MANIFEST_CONFIDENCE


@cache
def _embed_prompts(prompts: tuple[str, ...]) -> list[str]:
    embeddings = TextEncoder().embed_texts(prompts).astype(np.float16)
    return [base64.b64encode(embedding.tobytes()).decode() for embedding in embeddings]
