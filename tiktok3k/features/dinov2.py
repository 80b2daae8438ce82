"""An appearance embedding of each clip, for similarity search and clustering."""

from collections.abc import Callable
from functools import partial
from itertools import islice

import cv2
import numpy as np

from tiktok3k.cluster.tasks import WorkerResources
from tiktok3k.features.base import FeatureExtractor, Features
from tiktok3k.models.download import fetch_hub_model
from tiktok3k.video.clip import VideoClip

_SAMPLE_FRAME_COUNT = 4
_INPUT_HEIGHT = 224
_PATCH_SIZE = 14
_fetch_weights = partial(fetch_hub_model, "facebook/dinov2-small")


def _load_extractor() -> Callable[[VideoClip], Features]:
    import torch
    from transformers import Dinov2Model

    from tiktok3k.models.loading import IMAGENET_MEAN, IMAGENET_STD, load_frozen_model
    from tiktok3k.models.runtime import Runtime

    torch.set_num_threads(1)
    runtime = Runtime.select_for_inference()
    model = load_frozen_model(Dinov2Model, _fetch_weights()).to(runtime.device)

    @torch.inference_mode()
    def extract_features(clip: VideoClip) -> Features:
        """Return `embedding`, float32 [384]: the normalized mean class token of evenly spaced frames."""
        stride = max(clip.frame_count // _SAMPLE_FRAME_COUNT, 1)
        frames = islice(islice(clip.iter_frames(), stride // 2, None, stride), _SAMPLE_FRAME_COUNT)
        patch_count = max(round(_INPUT_HEIGHT * clip.size.width / clip.size.height / _PATCH_SIZE), 1)
        images = np.stack(
            [cv2.resize(frame.rgb, (patch_count * _PATCH_SIZE, _INPUT_HEIGHT)) for frame in frames]
        )
        pixels = torch.from_numpy((images / np.float32(255) - IMAGENET_MEAN) / IMAGENET_STD)
        with runtime.enable_autocast():
            tokens = model(pixels.permute(0, 3, 1, 2).to(runtime.device)).pooler_output  # [frames, 384]
        return {"embedding": torch.nn.functional.normalize(tokens.float().mean(0), dim=0).cpu().numpy()}

    return extract_features


DINOV2 = FeatureExtractor(
    name="dinov2",
    load_extractor=_load_extractor,
    fetch_weights=_fetch_weights,
    resources=WorkerResources(memory_gb=1.5, workers_per_gpu=8),
    max_height=_INPUT_HEIGHT,
)
