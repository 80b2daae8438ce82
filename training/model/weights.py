"""Locates or downloads the weights of Stable Video Diffusion (SVD) and DINOv2, without loading them."""

from pathlib import Path

from tiktok3k.models.download import fetch_hub_model
from training.config import TrainingConfig

SVD_FILES = (
    "unet/config.json",
    "unet/diffusion_pytorch_model.safetensors",
    "vae/config.json",
    "vae/diffusion_pytorch_model.safetensors",
    "image_encoder/config.json",
    "image_encoder/model.safetensors",
    "scheduler/scheduler_config.json",
)
_SVD_LICENSE_NOTICE = "Stability AI's license limits commercial use."


def fetch_pretrained_weights(config: TrainingConfig, run_directory: Path) -> tuple[Path, Path | None]:
    """Return the directories of SVD and of DINOv2, which is None if only CLIP is used (`--clip-only`).

    A run of `--preset tiny`, a small random model for CPUs, stores both under `run_directory`.
    """
    if config.preset == "tiny":
        base_directory = run_directory.absolute() / "base"
        svd_name, dino_name = str(base_directory), str(base_directory / "dino")
    else:
        svd_name, dino_name = config.base, config.dino
    svd_directory = fetch_hub_model(svd_name, SVD_FILES, _SVD_LICENSE_NOTICE)
    return svd_directory, None if config.clip_only else fetch_hub_model(dino_name)
