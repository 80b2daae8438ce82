"""A motion autoencoder whose latents are projected into the embedding space of a text encoder.

A window is two seconds of bone features: each bone's 2D direction, and the position of the pelvis.
"""

import math
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tiktok3k.dataset.layout import check_format_version
from tiktok3k.errors import require, wrap_parse_errors
from tiktok3k.storage.atomic import write_atomically
from training.motion.bones import (
    BONE_X_COLUMNS,
    BONE_Y_COLUMNS,
    BONES,
    FEATURE_COUNT,
    FPS,
    decode_bone_features,
)
from training.motion.text import TextEncoder

FORMAT_VERSION = 1
MODEL_FILE_NAME = "motion.safetensors"
MODEL_FPS = 12
WINDOW_FRAME_COUNT = 24
"""One latent encodes this many frames: two seconds."""
_LATENT_DIM, _HIDDEN_DIM, _EMBEDDING_DIM = 48, 512, 384
_OVERLAP_FRAME_COUNT = 6
_CANDIDATE_COUNT = 12
"""The windows that are decoded at each step, of which the one that continues the motion best is used."""
_SIMILARITY_MARGIN = 0.03
"""Latents whose cosine similarity to the prompt is within this of the best one are matches."""
_MIN_MATCH_COUNT = 8
_SAMPLING_NOISE_SCALE = 0.1
_ANGLE_SIGMA_FRAMES = 1.2


class MotionModel(nn.Module):
    """Encodes windows of bone features, and stores `latent_count` training latents to sample from.

    The attribute names are checkpoint keys.
    """

    codes: Tensor
    """[latent_count, latent_dim]: the latents of training windows, which decode to plausible motion."""
    lengths: Tensor
    """[bones]: the median bone lengths, in torso lengths."""
    rest: Tensor
    """[FEATURE_COUNT]: the mean pose."""

    def __init__(self, latent_count: int) -> None:
        super().__init__()
        self.encoder = _build_mlp(WINDOW_FRAME_COUNT * FEATURE_COUNT, _LATENT_DIM)
        self.decoder = _build_mlp(_LATENT_DIM, WINDOW_FRAME_COUNT * FEATURE_COUNT)
        self.to_map = _build_mlp(_LATENT_DIM, _EMBEDDING_DIM)  # projects into the text embedding space
        self.register_buffer("codes", torch.zeros(latent_count, _LATENT_DIM))
        self.register_buffer("lengths", torch.zeros(len(BONES)))
        self.register_buffer("rest", torch.zeros(FEATURE_COUNT))

    def encode_motions(self, motions: Tensor) -> Tensor:
        """Map [batch, WINDOW_FRAME_COUNT, FEATURE_COUNT] to latents [batch, latent_dim]."""
        return self.encoder((motions - self.rest).flatten(1))

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Map `latents` [batch, latent_dim] to [batch, WINDOW_FRAME_COUNT, FEATURE_COUNT]."""
        return self.decoder(latents).view(-1, WINDOW_FRAME_COUNT, FEATURE_COUNT) + self.rest

    def embed_latents(self, latents: Tensor) -> Tensor:
        """Return unit vectors in the frozen text encoder's space, which generalizes to unseen words."""
        return F.normalize(self.to_map(latents))

    @torch.no_grad()
    def generate_keypoints(
        self, prompt: str, seconds: float, seed: int = 0, text_encoder: TextEncoder | None = None
    ) -> np.ndarray:
        """Return [frames, 308 keypoints, 3] of x, y and confidence, in pixels of `CANVAS_SIZE`, at `FPS`.

        Windows are decoded from the stored latents most similar to `prompt`, and cross-faded in sequence.
        """
        require(prompt.strip(), f"--prompt must not be empty, got {prompt!r}")
        generator = torch.Generator().manual_seed(seed)
        matches = self._retrieve_latents((text_encoder or TextEncoder())([prompt])[0])
        motion = torch.zeros(0, FEATURE_COUNT)
        while len(motion) < seconds * MODEL_FPS + 1:
            latents = matches[torch.randperm(len(matches), generator=generator)[:_CANDIDATE_COUNT]]
            noise = (
                _SAMPLING_NOISE_SCALE
                * self.codes.std(0).nan_to_num()
                * torch.randn(latents.shape, generator=generator)
            )
            candidates = self.decode_latents(latents + noise)
            motion = _append_best_window(motion, candidates) if len(motion) else candidates[0]
        frame_count = len(motion) * FPS // MODEL_FPS
        features = cv2.resize(motion.numpy(), (FEATURE_COUNT, frame_count), interpolation=cv2.INTER_CUBIC)
        features = _smooth_bone_angles(features)[: math.ceil(seconds * FPS)]
        return decode_bone_features(features, self.lengths.numpy())

    def save_weights(self, directory: Path) -> None:
        """Write the weights and buffers to `directory`, atomically."""
        with write_atomically(directory / MODEL_FILE_NAME) as temporary_path:
            save_file(self.state_dict(), temporary_path, {"format_version": str(FORMAT_VERSION)})

    @classmethod
    def from_directory(cls, directory: Path) -> "MotionModel":
        """Load the model that `save_weights` wrote to `directory`."""
        path = directory / MODEL_FILE_NAME
        with wrap_parse_errors(path), safe_open(path, "pt") as file:
            check_format_version(int(file.metadata()["format_version"]), path, FORMAT_VERSION)
        weights = load_file(path)
        model = cls(len(weights["codes"]))
        model.load_state_dict(weights)
        return model

    def _retrieve_latents(self, text_embedding: Tensor) -> Tensor:
        similarities = self.embed_latents(self.codes) @ text_embedding
        # A vague prompt is about equally similar to many latents, and a precise one to few.
        match_count = int((similarities > similarities.max() - _SIMILARITY_MARGIN).sum())
        return self.codes[similarities.argsort(descending=True)[: max(match_count, _MIN_MATCH_COUNT)]]


def _build_mlp(input_dim: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_dim, _HIDDEN_DIM),
        nn.GELU(),
        nn.Linear(_HIDDEN_DIM, _HIDDEN_DIM),
        nn.GELU(),
        nn.Linear(_HIDDEN_DIM, output_dim),
    )


def _append_best_window(motion: Tensor, candidates: Tensor) -> Tensor:
    """Cross-fade `motion` into the candidate whose first frames are closest to its last frames."""
    overlap = _OVERLAP_FRAME_COUNT
    window = candidates[(candidates[:, :overlap] - motion[-overlap:]).square().sum((1, 2)).argmin()]
    transition = torch.lerp(motion[-overlap:], window[:overlap], torch.linspace(0, 1, overlap)[:, None])
    return torch.cat([motion[:-overlap], transition, window[overlap:]])


def _smooth_bone_angles(features: np.ndarray) -> np.ndarray:
    """Smooth in place, because a bone that crosses the viewing axis would flip within one frame."""
    angles = np.unwrap(np.arctan2(features[:, BONE_Y_COLUMNS], features[:, BONE_X_COLUMNS]), axis=0)
    angles = cv2.GaussianBlur(angles, (1, 0), sigmaX=1, sigmaY=_ANGLE_SIGMA_FRAMES)
    features[:, BONE_X_COLUMNS], features[:, BONE_Y_COLUMNS] = np.cos(angles), np.sin(angles)
    return features
