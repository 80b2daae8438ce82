"""The networks of FID, LPIPS, FID-VID and FVD. Batches of frames are uint8 [frames, height, width, 3].

FID compares Inception features of frames, and LPIPS compares VGG features. FID-VID and FVD compare features
of short videos, from classifiers trained on the action dataset Kinetics.
"""

import io
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tiktok3k.errors import require
from tiktok3k.models.runtime import select_device
from tiktok3k.models.weight_files import read_checkpoint
from training.evaluation.video_networks import build_i3d, build_resnet3d

_KINETICS_MEAN = (114.7748, 107.7354, 99.4750)
"""Of the RGB channels, from 0 to 255."""
_I3D_INPUT_SIDE, _RESNET_INPUT_SIDE = 224, 112


def _convert_to_tensor(frames: np.ndarray) -> Tensor:
    return torch.tensor(frames, device=select_device()).movedim(-1, 1)


def _prepare_for_inference(network: nn.Module) -> nn.Module:
    return network.eval().requires_grad_(False).to(select_device())


def _sanitize_checkpoint(path: Path) -> io.BytesIO:
    """Return the tensors of `path` in the current format, for a library that calls `torch.load` itself."""
    torch.save(read_checkpoint(path), file := io.BytesIO())
    file.seek(0)
    return file


def load_inception(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that maps frames to their [frames, 2048] Inception-v3 features."""
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    weights = _sanitize_checkpoint(path)
    network = _prepare_for_inference(
        FeatureExtractorInceptionV3("inception", ["2048"], feature_extractor_weights_path=weights)
    )
    return lambda frames: network(_convert_to_tensor(frames))[0].cpu().numpy()


def load_lpips(path: Path) -> Callable[..., np.ndarray]:
    """Return a function of (real, generated, normalize) that computes the LPIPS of each frame.

    `normalize=False` reproduces the published code, which passes [0, 1] where the network expects [-1, 1].
    """
    import lpips

    linear_heads = _sanitize_checkpoint(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth")
    with warnings.catch_warnings(action="ignore"):
        network = lpips.LPIPS(net="vgg", pnet_rand=True, model_path=linear_heads, verbose=False)
    weights = read_checkpoint(path)
    network.net.load_state_dict(
        {name: weights[f"features.{name.partition('.')[2]}"] for name in network.net.state_dict()}
    )
    _prepare_for_inference(network)

    def compute_lpips(real: np.ndarray, generated: np.ndarray, normalize: bool) -> np.ndarray:
        distances = network(
            _convert_to_tensor(real) / 255, _convert_to_tensor(generated) / 255, normalize=normalize
        )
        return distances.flatten().cpu().numpy()

    return compute_lpips


class VideoFeatureExtractor:
    """The Kinetics network of `metric`: I3D (a 3D Inception) for `fvd`, and a 3D ResNet-50 for `fid_vid`."""

    def __init__(self, metric: str, path: Path) -> None:
        self._is_i3d = metric == "fvd"
        self._network = build_i3d() if self._is_i3d else build_resnet3d()
        checkpoint = read_checkpoint(path)
        state_dict = checkpoint.get("state_dict", checkpoint)
        weights = {name.removeprefix("module."): value for name, value in state_dict.items()}
        missing_keys = self._network.load_state_dict(weights, strict=False).missing_keys
        require(
            not missing_keys,
            f"{path} is not the network for {metric}: missing keys {', '.join(missing_keys[:3])}",
        )
        _prepare_for_inference(self._network)

    def preprocess_frame(self, frame: np.ndarray) -> Tensor:
        """Resize and normalize one uint8 [height, width, 3] frame to float32 [3, side, side]."""
        side = _I3D_INPUT_SIDE if self._is_i3d else _RESNET_INPUT_SIDE
        resized = np.asarray(Image.fromarray(frame).resize((side, side), Image.Resampling.BICUBIC))
        pixels = _convert_to_tensor(resized[None])[0]
        if self._is_i3d:
            return pixels / 127.5 - 1
        return pixels - torch.tensor(_KINETICS_MEAN).view(3, 1, 1).to(pixels.device)

    def __call__(self, windows: list[list[Tensor]]) -> np.ndarray:
        """Return [len(windows), features] for windows of preprocessed frames."""
        return self._network(torch.stack([torch.stack(window, 1) for window in windows])).cpu().numpy()
