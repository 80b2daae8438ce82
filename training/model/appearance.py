"""The DANCER paper's Appearance Enhancement Module, which encodes the image of the person to animate.

Its output replaces the CLIP embedding to which the UNet of Stable Video Diffusion (SVD) cross-attends.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class AppearanceEnhancementModule(nn.Module):
    """A residual MLP that fuses the CLIP image embedding with each DINOv2 token.

    With `zero_init`, every output token initially equals the CLIP embedding, so the UNet's cross-attention
    computes the same result as in SVD.
    """

    def __init__(self, clip_dim: int, dino_dim: int, zero_init: bool = True) -> None:
        super().__init__()
        self.hidden = nn.Linear(clip_dim + dino_dim, clip_dim)
        self.out = nn.Linear(clip_dim, clip_dim)
        if zero_init:
            nn.init.zeros_(self.out.weight)
            nn.init.zeros_(self.out.bias)

    def forward(self, clip_embeds: Tensor, dino_embeds: Tensor) -> Tensor:
        """Fuse [batch, 1, clip_dim] and [batch, tokens, dino_dim] into [batch, tokens, clip_dim]."""
        clip_embeds = clip_embeds.expand(-1, dino_embeds.shape[1], -1)  # [batch, tokens, clip_dim]
        hidden_states = torch.cat([clip_embeds, dino_embeds], -1)  # [batch, tokens, clip_dim + dino_dim]
        return clip_embeds + self.out(F.gelu(self.hidden(hidden_states)))
