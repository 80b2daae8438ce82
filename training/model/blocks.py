"""Faster forward passes for diffusers' Stable Video Diffusion blocks, with the same weights and results.

Activations stay channels-last, so an image and its tokens are views of each other and the temporal layers
need no transposition. Frames are folded into the batch dimension, as in diffusers. `h` and `w` are the height
and width of the activations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.resnet import ResnetBlock2D, SpatioTemporalResBlock
from diffusers.models.transformers.transformer_temporal import TransformerSpatioTemporalModel
from torch import Tensor, nn

from tiktok3k.models.layers import (
    apply_gated_linear,
    apply_group_norm,
    compute_attention,
    convert_to_images,
    convert_to_tokens,
)
from tiktok3k.models.runtime import Runtime


def optimize_blocks(network: nn.Module, runtime: Runtime, first_token_only: bool = True) -> None:
    """Replace the forward pass of each block of a UNet, VAE encoder or VAE decoder.

    Args:
        network: Modified in place. Its parameters keep their names and values.
        runtime: If `runtime.compiled`, blocks of equal shape share one compiled graph.
        first_token_only: Whether temporal cross-attention attends only to the first context token.
    """
    module: Any
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            layout = torch.channels_last if module.weight.ndim == 4 else torch.channels_last_3d
            module.weight.data = module.weight.data.contiguous(memory_format=layout)
        elif isinstance(module, ResnetBlock2D):
            module.forward = partial(runtime.compile_function(_run_spatial_resnet), module)
        elif isinstance(module, SpatioTemporalResBlock):
            module.forward = partial(_run_resnet, module, runtime.compile_function(_run_temporal_resnet))
        elif isinstance(module, TransformerSpatioTemporalModel):
            module.forward = partial(runtime.compile_function(_run_transformer), module, first_token_only)


def list_blocks(network: nn.Module) -> list[nn.Module]:
    """List the residual and transformer blocks, which hold nearly all activations."""
    block_classes = (SpatioTemporalResBlock, TransformerSpatioTemporalModel)
    return [module for module in network.modules() if isinstance(module, block_classes)]


def _run_resnet(
    block: Any,
    run_temporal: Callable[..., Tensor],
    hidden_states: Tensor,
    temb: Tensor | None = None,
    image_only_indicator: Any = None,
) -> Tensor:
    """Run the spatial and temporal blocks, compiled separately: the latter has far fewer distinct shapes."""
    hidden_states = block.spatial_res_block(hidden_states, temb)
    frame_count = image_only_indicator.shape[1]
    return run_temporal(block.temporal_res_block, block.time_mixer, hidden_states, temb, frame_count)


def _run_spatial_resnet(block: Any, images: Tensor, temb: Tensor | None) -> Tensor:
    # images: [batch * frames, channels, h, w]; temb (the timestep embedding): [batch * frames, temb_channels]
    hidden_states = block.conv1(F.silu(_run_group_norm(block.norm1, images)).to(images.dtype))
    if temb is not None:
        hidden_states = hidden_states + block.time_emb_proj(F.silu(temb))[..., None, None]
    hidden_states = block.conv2(F.silu(_run_group_norm(block.norm2, hidden_states)).to(images.dtype))
    return hidden_states + (images if block.conv_shortcut is None else block.conv_shortcut(images))


def _run_temporal_resnet(
    block: Any, mixer: Any, images: Tensor, temb: Tensor | None, frame_count: int
) -> Tensor:
    def apply_norm_and_conv(norm: nn.GroupNorm, conv: Any, videos: Tensor) -> Tensor:
        videos = F.silu(_run_group_norm(norm, videos)).to(images.dtype)
        return F.conv2d(videos, conv.weight[..., 0], conv.bias, padding=(1, 0))

    # On [batch, channels, frames, h * w], a (3, 1, 1) Conv3d is a Conv2d.
    videos = convert_to_tokens(images).unflatten(0, (-1, frame_count)).permute(0, 3, 1, 2)
    hidden_states = apply_norm_and_conv(block.norm1, block.conv1, videos)
    if temb is not None:
        hidden_states = (
            hidden_states + block.time_emb_proj(F.silu(temb)).unflatten(0, (-1, frame_count)).mT[..., None]
        )
    hidden_states = apply_norm_and_conv(block.norm2, block.conv2, hidden_states)
    videos = videos + _get_temporal_weight(mixer).to(videos.dtype) * hidden_states
    return convert_to_images(videos.permute(0, 2, 3, 1).flatten(0, 1), images.shape[2])


def _run_transformer(
    block: Any,
    first_token_only: bool,
    images: Tensor,
    encoder_hidden_states: Tensor,
    image_only_indicator: Tensor,
    return_dict: bool,
) -> tuple[Tensor]:
    """Replace `TransformerSpatioTemporalModel.forward` on `images`, [batch * frames, channels, h, w]."""
    batch_size, frame_count = image_only_indicator.shape
    context = encoder_hidden_states[::frame_count]  # [batch, tokens, dim], repeated per frame in diffusers
    tokens = block.proj_in(convert_to_tokens(_run_group_norm(block.norm, images).to(images.dtype)))
    frame_indices = torch.arange(frame_count, device=tokens.device).repeat(batch_size)
    frame_embedding = block.time_pos_embed(block.time_proj(frame_indices).to(tokens.dtype))[:, None]
    for spatial, temporal in zip(block.transformer_blocks, block.temporal_transformer_blocks, strict=True):
        normalized = spatial.norm1(tokens).to(tokens.dtype)  # [batch * frames, h * w, channels]
        tokens = tokens + _run_attention(spatial.attn1, normalized, normalized)
        tokens = _add_cross_attention(spatial, tokens, context)
        tokens = tokens + _run_feed_forward(spatial.ff, spatial.norm3(tokens))

        temporal_tokens = tokens + frame_embedding
        temporal_tokens = temporal_tokens + _run_feed_forward(
            temporal.ff_in, temporal.norm_in(temporal_tokens)
        )
        temporal_tokens = temporal_tokens + _run_temporal_attention(
            temporal.attn1, temporal.norm1(temporal_tokens).to(temporal_tokens.dtype), batch_size
        )
        temporal_tokens = _add_cross_attention(
            temporal, temporal_tokens, context[:, :1] if first_token_only else context
        )
        temporal_tokens = temporal_tokens + _run_feed_forward(temporal.ff, temporal.norm3(temporal_tokens))
        tokens = tokens + _get_temporal_weight(block.time_mixer).to(tokens.dtype) * (temporal_tokens - tokens)
    return (images + convert_to_images(block.proj_out(tokens), images.shape[2]),)


def _add_cross_attention(layer: Any, tokens: Tensor, context: Tensor) -> Tensor:
    """Attend from all pixels and frames of a video to its `context`, without repeating the context."""
    videos = tokens.reshape(len(context), -1, tokens.shape[-1])
    # Attention over one key does not depend on the query, so one query suffices for the whole video.
    queries = videos[:, :1].detach() if context.shape[1] == 1 else videos
    return (videos + _run_attention(layer.attn2, layer.norm2(queries), context)).view_as(tokens)


def _run_attention(attention: Any, tokens: Tensor, context: Tensor) -> Tensor:
    return attention.to_out[0](compute_attention(*_project_heads(attention, tokens, context)))


def _run_temporal_attention(attention: Any, tokens: Tensor, batch_size: int) -> Tensor:
    # Each is [batch, frames, h * w, heads, head_dim].
    query, key, value = (
        heads.unflatten(0, (batch_size, -1)) for heads in _project_heads(attention, tokens, tokens)
    )
    if torch.compiler.is_compiling():
        # Attention kernels work on tiles of 64 or more tokens, which a few frames would leave nearly empty.
        scores = (query.float()[:, :, None] * key.float()[:, None]).sum(-1) * attention.scale
        output = (scores.softmax(2)[..., None] * value[:, None]).sum(2).to(value.dtype).flatten(3)
    else:
        output = compute_attention(*(heads.transpose(1, 2).flatten(0, 1) for heads in (query, key, value)))
        output = output.unflatten(0, (batch_size, -1)).transpose(1, 2)
    return attention.to_out[0](output.flatten(0, 1))


def _project_heads(attention: Any, tokens: Tensor, context: Tensor) -> list[Tensor]:
    projections = attention.to_q(tokens), attention.to_k(context), attention.to_v(context)
    return [projection.unflatten(-1, (attention.heads, -1)) for projection in projections]


def _run_feed_forward(network: Any, tokens: Tensor) -> Tensor:
    geglu, _, output = network.net
    if type(geglu.proj) is not nn.Linear:  # LoRA wraps it
        return network(tokens)
    return output(apply_gated_linear(tokens, geglu.proj.weight, geglu.proj.bias, "gelu"))


def _run_group_norm(norm: nn.GroupNorm, images: Tensor) -> Tensor:
    return apply_group_norm(images, norm.num_groups, norm.eps, norm.weight, norm.bias)


def _get_temporal_weight(mixer: Any) -> Tensor:
    """Return the weight that the `AlphaBlender` `mixer` assigns to the temporal branch."""
    alpha = mixer.mix_factor.sigmoid()
    return alpha if mixer.switch_spatial_to_temporal_mix else 1 - alpha
