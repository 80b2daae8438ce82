"""The trainable model: the UNet of Stable Video Diffusion (SVD), conditioned on appearance and pose.

The reference image shows the person to animate. Pose maps are images of each frame's drawn keypoints
(`skeleton`) and of its `DENSE_MAPS`: body parts, depth and normals. `h` and `w` are the latent height and
width.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tiktok3k.models.runtime import Runtime
from training.config import TrainingConfig
from training.model.appearance import AppearanceEnhancementModule
from training.model.blocks import list_blocks, optimize_blocks
from training.model.checkpointing import ActivationBudget
from training.model.pose import PoseRenderingModule

NOISE_AUG_STRENGTH = 0.02
"""The standard deviation of the noise added to the reference image."""
ADDED_TIME_IDS = (6.0, 127.0, NOISE_AUG_STRENGTH)
"""SVD's `added_time_ids`: `fps - 1`, `motion_bucket_id` and `noise_aug_strength`. Equal for all clips."""
LORA_TARGET_MODULES = ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"]


class DancerDenoiser(nn.Module):
    """SVD's v-prediction UNet, with the two further conditions of the DANCER paper.

    - `appearance` merges the reference image's CLIP embedding with each of its DINOv2 tokens. The UNet
      cross-attends to the resulting appearance tokens.
    - `pose` encodes each frame's pose maps. The resulting pose features are added to the output of
      the UNet's first convolution.

    Args:
        unet: diffusers' `UNetSpatioTemporalConditionModel`.
        dino_dim: The size of a DINOv2 token. None omits the appearance module, which leaves CLIP's one token.
        config: The architecture flags, each of which is explained where it is used.
        runtime: The device, precision and compilation settings.
    """

    def __init__(self, unet: Any, dino_dim: int | None, config: TrainingConfig, runtime: Runtime) -> None:
        super().__init__()
        self.unet = unet
        self.appearance = None
        if dino_dim:
            # `freeze_fusion` leaves this module untrained, so its last layer must not start at zero.
            self.appearance = AppearanceEnhancementModule(
                unet.config.cross_attention_dim, dino_dim, zero_init=not config.freeze_fusion
            )
            self.appearance.requires_grad_(not config.freeze_fusion)
        self.pose = PoseRenderingModule(
            channels=config.pose_width,  # the channel count of the CNNs that encode the pose maps
            unet_channels=unet.config.block_out_channels[0],
            use_dense_maps=not config.skeleton_only,
            use_position_embedding=config.pose_positions,  # in the attention from skeleton to dense maps
        )
        if rank := config.lora_rank:
            from peft import LoraConfig, inject_adapter_in_model

            lora_config = LoraConfig(r=rank, lora_alpha=rank, target_modules=LORA_TARGET_MODULES)
            inject_adapter_in_model(lora_config, unet)
        # Temporal layers copy their tokens to every latent pixel, so by default they get only the first one.
        optimize_blocks(unet, runtime, first_token_only=config.temporal_tokens == "first")
        self.pose.optimize_encoders(runtime)
        self._activation_budget: ActivationBudget | None = None

    def enable_gradient_checkpointing(self, budget_bytes: int = 0) -> None:
        """Enable gradient checkpointing for the activations that exceed `budget_bytes` of GPU memory."""
        self._activation_budget = ActivationBudget(budget_bytes)
        for module in (*self.pose.encoders.values(), *list_blocks(self.unet)):
            module.forward = partial(self._activation_budget.run_block, module.forward)

    def forward(
        self,
        sample: Tensor,
        timesteps: Tensor,
        clip_embeds: Tensor,
        dino_embeds: Tensor | None,
        pose_maps: Mapping[str, Tensor],
        appearance_mask: Tensor,
        pose_mask: Tensor,
        map_mask: Tensor,
    ) -> Tensor:
        """Predict the velocity, [batch, frames, 4, h, w]. In each mask, 1 keeps a condition and 0 drops it.

        Args:
            sample: [batch, frames, 8, h, w], the noisy latents followed by the reference latents.
            timesteps: [batch], `log(sigma) / 4`.
            clip_embeds: [batch, 1, clip_dim].
            dino_embeds: [batch, tokens, dino_dim], or None without the appearance module.
            pose_maps: `skeleton` and each of `DENSE_MAPS`, [batch, frames, channels, height, width].
            appearance_mask: [batch, 1], for the appearance tokens.
            pose_mask: [batch, 1], for all pose features.
            map_mask: [batch, 3], for the body part, depth and normal maps.
        """
        if self._activation_budget:
            self._activation_budget.reset_baseline()
        encoder_hidden_states = self.fuse_appearance_tokens(clip_embeds, dino_embeds)
        encoder_hidden_states = encoder_hidden_states * appearance_mask[..., None]

        # The pose module processes each frame independently, so frames are folded into the batch.
        frame_count = sample.shape[1]
        pose_maps = {name: maps.flatten(0, 1) for name, maps in pose_maps.items()}
        pose_mask, map_mask = (mask.repeat_interleave(frame_count, 0) for mask in (pose_mask, map_mask))
        pose_features = self.pose(pose_maps, map_mask)  # [batch * frames, pose_channels, h, w]
        pose_residual = self.pose.out(pose_features) * pose_mask[..., None, None]

        return self.run_unet(sample, timesteps, encoder_hidden_states, pose_residual)

    def fuse_appearance_tokens(self, clip_embeds: Tensor, dino_embeds: Tensor | None) -> Tensor:
        """Return the UNet's `encoder_hidden_states`, [batch, tokens, clip_dim]."""
        return clip_embeds if self.appearance is None else self.appearance(clip_embeds, dino_embeds)

    def run_unet(
        self, sample: Tensor, timesteps: Tensor, encoder_hidden_states: Tensor, pose_residual: Tensor | None
    ) -> Tensor:
        """Run the UNet, adding `pose_residual`, [batch * frames, 320, h, w], to the output of `conv_in`."""
        added_time_ids = torch.tensor([ADDED_TIME_IDS] * len(sample)).to(sample.device, non_blocking=True)

        def add_pose_residual(_module: nn.Module, _inputs: object, hidden_states: Tensor) -> Tensor:
            if pose_residual is not None:
                hidden_states = hidden_states + pose_residual.to(hidden_states.dtype)
            return hidden_states.contiguous(memory_format=torch.channels_last)

        with self.unet.conv_in.register_forward_hook(add_pose_residual):
            return self.unet(sample, timesteps, encoder_hidden_states, added_time_ids).sample

    def get_checkpoint_parameters(self) -> dict[str, Tensor]:
        """Return all parameters except the frozen ones of the UNet, which the base model supplies."""
        return {
            name: parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad or not name.startswith("unet.")
        }
