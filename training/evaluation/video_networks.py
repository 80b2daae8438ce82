"""The video classifiers whose features the metrics FID-VID and FVD (Fréchet video distance) compare.

Both were trained on the action dataset Kinetics. Module names match the keys of the published weights.
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet50

_KINETICS_CLASS_COUNT = 400
_I3D_BATCH_NORM_EPSILON = 1e-3
"""TensorFlow's default, with which I3D was trained. A weights file does not store it."""


def build_resnet3d() -> nn.Module:
    """Return ResNet-50 inflated to 3D, which maps [batch, 3, frames, height, width] to pooled features."""
    network = resnet50()
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Conv2d):
                stride = (1, 2, 2) if parent is network else layer.stride[0]
                kernel_size, padding = layer.kernel_size[0], int(layer.padding[0])
                convolution = nn.Conv3d(
                    layer.in_channels, layer.out_channels, kernel_size, stride, padding, bias=False
                )
                setattr(parent, name, convolution)
            elif isinstance(layer, nn.BatchNorm2d):
                setattr(parent, name, nn.BatchNorm3d(layer.num_features))
    network.maxpool = nn.MaxPool3d(3, 2, 1)
    network.avgpool = nn.AdaptiveAvgPool3d(1)
    network.fc = nn.Identity()
    return network


def build_i3d() -> nn.Module:
    """Return Inception I3D, which maps [batch, 3, 16, height, width] to the Kinetics-400 logits."""
    layers = OrderedDict[str, nn.Module](
        Conv3d_1a_7x7=_ConvBlock(3, 64, 7, 2),
        pool_2=_SameMaxPool((1, 3, 3), (1, 2, 2)),
        Conv3d_2b_1x1=_ConvBlock(64, 64, 1),
        Conv3d_2c_3x3=_ConvBlock(64, 192, 3),
        pool_3=_SameMaxPool((1, 3, 3), (1, 2, 2)),
        Mixed_3b=_InceptionBlock(192, 64, (96, 128), (16, 32), 32),
        Mixed_3c=_InceptionBlock(256, 128, (128, 192), (32, 96), 64),
        pool_4=_SameMaxPool((3, 3, 3), (2, 2, 2)),
        Mixed_4b=_InceptionBlock(480, 192, (96, 208), (16, 48), 64),
        Mixed_4c=_InceptionBlock(512, 160, (112, 224), (24, 64), 64),
        Mixed_4d=_InceptionBlock(512, 128, (128, 256), (24, 64), 64),
        Mixed_4e=_InceptionBlock(512, 112, (144, 288), (32, 64), 64),
        Mixed_4f=_InceptionBlock(528, 256, (160, 320), (32, 128), 128),
        pool_5=_SameMaxPool((2, 2, 2), (2, 2, 2)),
        Mixed_5b=_InceptionBlock(832, 256, (160, 320), (32, 128), 128),
        Mixed_5c=_InceptionBlock(832, 384, (192, 384), (48, 128), 128),
        mean=nn.AdaptiveAvgPool3d(1),
        logits=nn.Sequential(OrderedDict(conv3d=nn.Conv3d(1024, _KINETICS_CLASS_COUNT, 1))),
        flatten=nn.Flatten(),
    )
    return nn.Sequential(layers)


def _apply_same_padding(x: Tensor, kernel_size: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    """Apply TensorFlow's `SAME` padding, with which I3D was trained."""
    totals = [
        max(kernel - (length % step or step), 0)
        for length, kernel, step in zip(x.shape[2:], kernel_size, stride, strict=True)
    ]
    return F.pad(x, [side for total in reversed(totals) for side in (total // 2, total - total // 2)])


class _ConvBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(in_channels, out_channels, kernel_size, stride, bias=False)
        self.bn = nn.BatchNorm3d(out_channels, eps=_I3D_BATCH_NORM_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(
            self.bn(self.conv3d(_apply_same_padding(x, self.conv3d.kernel_size, self.conv3d.stride)))
        )


class _SameMaxPool(nn.Module):
    def __init__(self, kernel_size: tuple[int, ...], stride: tuple[int, ...]) -> None:
        super().__init__()
        self._kernel_size, self._stride = kernel_size, stride

    def forward(self, x: Tensor) -> Tensor:
        x = _apply_same_padding(x, self._kernel_size, self._stride)
        return F.max_pool3d(x, self._kernel_size, self._stride)


class _InceptionBlock(nn.Module):
    """Four parallel branches. Branches 1 and 2 take (bottleneck, output) channel counts."""

    def __init__(
        self, in_channels: int, branch0: int, branch1: tuple[int, int], branch2: tuple[int, int], branch3: int
    ) -> None:
        super().__init__()
        self.b0, self.b1a, self.b2a, self.b3b = (
            _ConvBlock(in_channels, channels, 1) for channels in (branch0, branch1[0], branch2[0], branch3)
        )
        self.b1b = _ConvBlock(*branch1, 3)
        self.b2b = _ConvBlock(*branch2, 3)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(
            [self.b0(x), self.b1b(self.b1a(x)), self.b2b(self.b2a(x)), self.b3b(F.max_pool3d(x, 3, 1, 1))], 1
        )
