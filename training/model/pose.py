"""The DANCER paper's Pose Rendering Module, which encodes pose images for Stable Video Diffusion (SVD).

The pose images, or maps, are each frame's drawn keypoints (`skeleton`), body-part ids (`seg`), depth and
normals. In shape comments, `h` and `w` are the latent height and width.
"""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiktok3k.body.visualization import PART_COLORS
from tiktok3k.models.runtime import Runtime

DENSE_MAPS = ("seg", "depth", "normal")
"""The pose maps with a value at every pixel of the person: body part, depth and surface normal. The fourth
pose map, the skeleton, is a sparse line drawing."""
_HEAD_DIM = 32
# The position embedding spans wavelengths of about 3 to 200 latent pixels.
_MAX_FREQUENCY = 2
_FREQUENCY_RATIO = 64
_POSITION_EMBEDDING_SCALE = 2


class PoseRenderingModule(nn.Module):
    """Encodes the skeleton map, which cross-attends to the segmentation, depth and normal maps.

    Args:
        channels: The channel count of the pose features.
        unet_channels: The output channel count of the UNet's `conv_in`.
        use_dense_maps: If False, only the skeleton is encoded.
        use_position_embedding: Add a position embedding and a residual connection to the attention.
    """

    part_colors: Tensor

    def __init__(
        self,
        channels: int,
        unet_channels: int,
        use_dense_maps: bool = True,
        use_position_embedding: bool = True,
    ) -> None:
        super().__init__()
        map_names = ("skeleton", *DENSE_MAPS) if use_dense_maps else ("skeleton",)
        self.encoders = nn.ModuleDict(
            {name: _build_encoder(1 if name == "depth" else 3, channels) for name in map_names}
        )
        # `join` merges the dense maps' features, and `out` projects to the UNet (H1 and H2 in the paper).
        self.join = nn.Conv2d(len(DENSE_MAPS) * channels, channels, 1) if use_dense_maps else None
        self.attention = _CrossAttention(channels, use_position_embedding) if use_dense_maps else None
        self.out = nn.Conv2d(channels, unet_channels, 1)
        for parameter in self.out.parameters():  # so that training starts from SVD's output
            nn.init.zeros_(parameter)
        self.register_buffer("part_colors", torch.from_numpy(PART_COLORS.copy()), persistent=False)

    def optimize_encoders(self, runtime: Runtime) -> None:
        """Store the convolutions channels-last, and compile the encoders if `runtime.compiled`."""
        self.to(memory_format=torch.channels_last)
        for encoder in self.encoders.values():
            encoder.forward = partial(runtime.compile_function(_run_encoder), encoder)

    def forward(self, pose_maps: Mapping[str, Tensor], map_mask: Tensor) -> Tensor:
        """Return the pose features, [frames, channels, h, w]. The caller projects them with `out`.

        Args:
            pose_maps: `skeleton` and each of `DENSE_MAPS`, [frames, 1 or 3, height, width].
            map_mask: [frames, 3], 1 to keep each of `DENSE_MAPS`. An all-zero map is also dropped.
        """
        skeleton_features = self.encoders["skeleton"](pose_maps["skeleton"] / 255)  # [frames, channels, h, w]
        if self.join is None or self.attention is None:
            return skeleton_features
        segmentation_rgb = self.part_colors[pose_maps["seg"][:, 0].int()].permute(0, 3, 1, 2)
        dense_maps = segmentation_rgb / 255, pose_maps["depth"], pose_maps["normal"] / 255
        dense_features = [  # each [frames, channels, h, w]
            self.encoders[name](images) * (mask * images.flatten(1).any(1)).view(-1, 1, 1, 1)
            for name, images, mask in zip(DENSE_MAPS, dense_maps, map_mask.T, strict=True)
        ]
        return self.attention(skeleton_features, self.join(torch.cat(dense_features, 1)))


def _build_encoder(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build a CNN that downsamples by 8, to the latent resolution."""
    stage_channels = [out_channels // 8, out_channels // 4, out_channels // 2, out_channels]
    convolutions = [nn.Conv2d(in_channels, stage_channels[0], 3, padding=1)]
    for previous_channels, channels in pairwise(stage_channels):
        convolutions += [
            nn.Conv2d(previous_channels, channels, 4, stride=2, padding=1),
            nn.Conv2d(channels, channels, 3, padding=1),
        ]
    for convolution in convolutions:  # torch's default initialization would shrink activations in each layer
        nn.init.kaiming_normal_(convolution.weight)
        nn.init.zeros_(convolution.get_parameter("bias"))
    return nn.Sequential(*(layer for convolution in convolutions for layer in (convolution, nn.SiLU())))


def _run_encoder(encoder: nn.Module, hidden_states: Tensor) -> Tensor:
    for layer in encoder.children():
        hidden_states = layer(hidden_states)
    return hidden_states


class _CrossAttention(nn.Module):
    """Multi-head attention within a frame, with skeleton features as queries and dense ones as context."""

    def __init__(self, channels: int, use_position_embedding: bool) -> None:
        super().__init__()
        self._use_position_embedding = use_position_embedding
        self._head_count = max(channels // _HEAD_DIM, 1)
        self.query, self.key, self.value, self.out = (nn.Linear(channels, channels) for _ in range(4))
        with torch.no_grad():  # with equal projections, each position initially attends to itself
            self.key.weight.copy_(nn.init.orthogonal_(self.query.weight))

    def forward(self, skeleton_features: Tensor, dense_features: Tensor) -> Tensor:
        query_tokens = skeleton_features.flatten(2).transpose(1, 2)  # [frames, h * w, channels]
        context_tokens = dense_features.flatten(2).transpose(1, 2)
        position_embedding = _build_sincos_embedding(skeleton_features) if self._use_position_embedding else 0
        query = self._split_heads(self.query(query_tokens + position_embedding))
        key = self._split_heads(self.key(context_tokens + position_embedding))
        value = self._split_heads(self.value(context_tokens))
        hidden_states = F.scaled_dot_product_attention(query, key, value)  # [frames, heads, h * w, head_dim]
        hidden_states = self.out(hidden_states.transpose(1, 2).flatten(2))  # [frames, h * w, channels]
        if self._use_position_embedding:
            hidden_states = query_tokens + hidden_states
        return hidden_states.transpose(1, 2).reshape(skeleton_features.shape)

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self._head_count, -1)).transpose(1, 2)


def _build_sincos_embedding(features: Tensor) -> Tensor:
    """Return the 2D position embedding, [h * w, channels], of `features`, [frames, channels, h, w]."""
    (_, channels, height, width), device = features.shape, features.device
    frequencies = _MAX_FREQUENCY * _FREQUENCY_RATIO ** -torch.linspace(0, 1, channels // 4, device=device)
    positions = torch.cartesian_prod(torch.arange(height, device=device), torch.arange(width, device=device))
    angles = (positions.view(-1, 2, 1) * frequencies).flatten(1)  # [h * w, channels / 2]
    return _POSITION_EMBEDDING_SCALE * torch.cat([angles.sin(), angles.cos()], -1)
