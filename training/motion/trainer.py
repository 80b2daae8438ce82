"""Trains the text-to-motion model on the keypoints and text labels of a dataset.

A window is `WINDOW_FRAME_COUNT` frames of bone features: the 2D directions of the limbs. Shards are tar files
of annotated clips, and `annotations` names one pose model's shards. The catalog is the table of clips, a
snapshot is a saved copy of it, and the manifest is the user's table of input videos.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DATASET_MARKER_FILE, DatasetDirectory
from tiktok3k.diagnostics.progress import create_progress_bar
from tiktok3k.errors import require
from tiktok3k.shards.decoding import load_array
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.shards.shard_reader import ShardReader
from training.motion.bones import encode_bone_features, is_frontal, is_full_body_visible
from training.motion.model import MODEL_FPS, WINDOW_FRAME_COUNT, MotionModel
from training.motion.text import TextEncoder

_TEXT_FIELDS = ("caption", "genre", "title")
_INDEX_BATCH_SIZE = 64
_BATCH_SIZE = 128
_MAX_LATENT_COUNT = 20_000
_WINDOW_STRIDE = 2
_MAX_LEARNING_RATE, _WARMUP_FRACTION, _SCHEDULE_EXTRA_STEPS = 2e-3, 0.15, 10
_LATENT_NOISE_STD = 0.1
_RECONSTRUCTION_WEIGHT, _LATENT_NORM_WEIGHT, _CONTRASTIVE_WEIGHT, _COSINE_WEIGHT = 10, 0.02, 0.1, 10
_LOGIT_SCALE = 10


@dataclass(frozen=True)
class MotionExample:
    """One training clip."""

    features: np.ndarray
    """[frames, FEATURE_COUNT], at `MODEL_FPS`."""
    bone_lengths: np.ndarray
    texts: list[str]
    """Its caption, genre and title, where present."""


def read_examples(
    dataset: str | Path, annotations: str | None = None, snapshot: str | None = None
) -> list[MotionExample]:
    """Read the training clips that show the full body for at least one window. Raise if none has text."""
    shards = ShardReader(dataset, annotations=annotations, snapshot=snapshot)
    captions, examples, has_text = _read_catalog_captions(dataset, snapshot), [], False
    rows = (row for batch in shards.index.to_batches(_INDEX_BATCH_SIZE) for row in batch.to_pylist())
    for row in rows:
        if row["split"] != "train":
            continue
        sample = SampleReader(row, shards.read_range)
        # A member is a file in the tar, and `provenance` is the metadata of the clip's video.
        provenance = json.loads(sample.read_member("json"))["provenance"]
        provenance["caption"] = captions.get(row["clip_id"]) or provenance.get("caption")
        texts = [provenance[name] for name in _TEXT_FIELDS if provenance.get(name)]
        has_text |= bool(texts)
        keypoints = load_array(sample.read_member("skeleton.npy"))
        indices = np.arange(0, len(keypoints) - 0.5, row["fps"] / MODEL_FPS).round().astype(int)
        if len(indices) >= WINDOW_FRAME_COUNT and is_full_body_visible(keypoints):
            examples.append(MotionExample(*encode_bone_features(keypoints[indices]), texts))
    require(
        has_text,
        f"no training clip of {dataset} has text; add a `caption` or `genre` column to the manifest, "
        "then run ingest and annotate again",
    )
    require(
        any(example.texts for example in examples),
        f"no training clip of {dataset} has text and shows the full body",
    )
    return examples


def _read_catalog_captions(location: str | Path, snapshot: str | None) -> dict[str, str | None]:
    """Return the manifest's or else the generated caption by clip id, if a local catalog has that column."""
    if not Path(location, DATASET_MARKER_FILE).is_file():
        return {}
    dataset = DatasetDirectory.from_path(Path(location)).select_snapshot(snapshot)
    if (
        not catalog.has_catalog(dataset)
        or "caption" not in (clips := catalog.read_clips(dataset)).column_names
    ):
        return {}
    return dict(zip(clips["clip_id"].to_pylist(), clips["caption"].to_pylist(), strict=True))


def train_motion_model(examples: list[MotionExample], step_count: int, seed: int) -> MotionModel:
    """Train the autoencoder and its text projection, then store the latents that generation samples."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    texts = sorted({text for example in examples for text in example.texts})
    text_embeddings = TextEncoder()(texts)
    text_indices = {text: index for index, text in enumerate(texts)}
    stored_windows = _select_stored_windows(examples, rng)
    model = MotionModel(len(stored_windows))
    # `lengths` is the bone lengths, `rest` the mean pose, and `codes` the latents that generation samples.
    model.lengths[:] = torch.from_numpy(np.median([example.bone_lengths for example in examples], 0))
    model.rest[:] = torch.from_numpy(np.mean([example.features.mean(0) for example in examples], 0))

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _MAX_LEARNING_RATE, step_count + _SCHEDULE_EXTRA_STEPS, pct_start=_WARMUP_FRACTION
    )
    for _ in create_progress_bar(range(step_count), description="Training", unit="step"):
        batch = [examples[index] for index in rng.integers(len(examples), size=_BATCH_SIZE).tolist()]
        targets = torch.from_numpy(np.stack([_sample_window(example, rng) for example in batch]))
        latents = model.encode_motions(targets)
        noisy_latents = latents + _LATENT_NOISE_STD * torch.randn_like(latents)
        errors = model.decode_latents(noisy_latents) - targets
        reconstruction_loss = errors.square().mean() + errors.diff(dim=1).square().mean()  # pose and velocity
        loss = _RECONSTRUCTION_WEIGHT * reconstruction_loss + _LATENT_NORM_WEIGHT * latents.square().mean()
        if labeled_rows := [row for row, example in enumerate(batch) if example.texts]:
            labels = torch.tensor([text_indices[rng.choice(batch[row].texts)] for row in labeled_rows])
            embeddings = model.embed_latents(noisy_latents[labeled_rows])
            loss = loss + _CONTRASTIVE_WEIGHT * _compute_contrastive_loss(embeddings, text_embeddings, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        model.codes[:] = model.encode_motions(torch.from_numpy(np.stack(stored_windows)))
    return model


def _select_stored_windows(examples: list[MotionExample], rng: np.random.Generator) -> list[np.ndarray]:
    """Return a random subset of the windows that face the camera, or of all windows if none does."""
    windows = [
        example.features[start : start + WINDOW_FRAME_COUNT]
        for example in examples
        for start in range(0, len(example.features) - WINDOW_FRAME_COUNT + 1, _WINDOW_STRIDE)
    ]
    windows = list(filter(is_frontal, windows)) or windows
    return [windows[index] for index in rng.permutation(len(windows))[:_MAX_LATENT_COUNT]]


def _sample_window(example: MotionExample, rng: np.random.Generator) -> np.ndarray:
    start = int(rng.integers(len(example.features) - WINDOW_FRAME_COUNT + 1))
    return example.features[start : start + WINDOW_FRAME_COUNT]


def _compute_contrastive_loss(motion_embeddings: Tensor, text_embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return InfoNCE from motions to all texts and from texts to the batch's motions, plus a cosine loss."""
    logits = _LOGIT_SCALE * motion_embeddings @ text_embeddings.T
    positives = (labels[:, None] == labels).float()
    motion_to_text = F.cross_entropy(logits, labels)
    text_to_motion = F.cross_entropy(logits[:, labels].T, positives / positives.sum(1, keepdim=True))
    # InfoNCE does not constrain the directions in which no two captions differ, where unseen words lie.
    cosine_loss = (1 - (motion_embeddings * text_embeddings[labels]).sum(1)).mean()
    return motion_to_text + text_to_motion + _COSINE_WEIGHT * cosine_loss
