"""The time of a training step against a plain diffusers loop, with random weights."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import gpu_timing
from benchmarks.common import report_metric
from benchmarks.models import build_random_svd
from tiktok3k.cli import run_command
from tiktok3k.models.runtime import Runtime
from tiktok3k.shards.stream import ClipStream
from training.config import TrainingConfig
from training.model.components import assemble_models, normalize_pixels
from training.model.denoiser import ADDED_TIME_IDS
from training.model.sampler import VideoSampler
from training.trainer.data_loader import iter_batches
from training.trainer.trainer import Trainer, create_accelerator
from training.trainer.validation import compute_validation_loss, generate_sample_video


def main(
    timed_step_count: int = 12,
    memory_gb: float | None = None,
    config_options: TrainingConfig = TrainingConfig(),
) -> None:
    """Use `--preset tiny --timed-step-count 2` to try it on a CPU.

    Args:
        timed_step_count: The number of steps to average over.
        memory_gb: Limit torch to this much GPU memory, as on a smaller GPU, and skip the plain loop.
        config_options: The training flags.
    """
    gpu_timing.print_device()
    config = replace(config_options.apply_preset(), tracker="none")
    runtime = Runtime.select_for_diffusion(compile=config.compile, training=True)
    with tempfile.TemporaryDirectory() as directory:
        stream = gpu_timing.create_synthetic_stream(Path(directory), config)
        if memory_gb:
            torch.cuda.set_per_process_memory_fraction(memory_gb * 1e9 / torch.cuda.mem_get_info()[1])
            measure_step_seconds(stream, config, runtime, timed_step_count)
            return
        plain_s = measure_plain_step_seconds(stream.get_sample(0), config, runtime, timed_step_count)
        report_metric("A step of the plain loop", plain_s, unit=" s")
        report_metric(
            "Speed over the plain loop",
            plain_s / measure_step_seconds(stream, config, runtime, timed_step_count),
            min_value=2,
        )


def measure_step_seconds(
    stream: ClipStream, config: TrainingConfig, runtime: Runtime, step_count: int
) -> float:
    """Time `Trainer.train_step`, with data loading. Also report its memory, and that of validation."""
    gpu_timing.reset_peak_memory()
    with runtime.device:
        parts = build_random_svd(config.preset)
    model, frozen = assemble_models(*parts, config, runtime, training=True)
    trainer, results = Trainer(model, frozen, config, create_accelerator(config, Path())), []
    with closing(iter_batches(stream, config, runtime.device.type == "cuda")) as batches:
        gpu_timing.warm_up("Training", lambda: [trainer.train_step(batches) for _ in range(2)])
        step_s = gpu_timing.measure_seconds(lambda: results.append(trainer.train_step(batches)), step_count)
        report_metric("A step", step_s, unit=" s")
        wait_s = sum(result.data_wait_s for result in results) / step_count
        report_metric("Waiting for data", 100 * wait_s / step_s, max_value=2, unit="%")
        report_metric("Peak GPU memory of a step", gpu_timing.get_peak_memory_gb(), unit=" GB")
        gpu_timing.print_profile(lambda: trainer.train_step(batches))
    gpu_timing.reset_peak_memory()
    sampler = VideoSampler(model, frozen, config)
    with torch.compiler.set_stance("force_eager"):
        validation_s = gpu_timing.measure_seconds(
            lambda: (compute_validation_loss(sampler, stream), generate_sample_video(sampler, stream))
        )
    report_metric(
        f"Peak GPU memory of validation ({validation_s:.0f} s)", gpu_timing.get_peak_memory_gb(), unit=" GB"
    )
    return step_s


def measure_plain_step_seconds(
    sample: dict[str, Any], config: TrainingConfig, runtime: Runtime, step_count: int
) -> float:
    """Time stock Stable Video Diffusion with a float32 VAE, gradient checkpointing, autocast and AdamW."""
    with runtime.device:
        unet, vae, clip, _, _ = build_random_svd(config.preset)
    clip.to(runtime.dtype)
    unet.train().enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-5)
    images = (
        normalize_pixels(torch.cat([sample["reference"][None], sample["rgb"]]))
        .contiguous()
        .to(runtime.device)
    )
    time_ids = torch.tensor([ADDED_TIME_IDS], device=runtime.device)

    def run_step() -> None:
        with torch.no_grad():
            latents = torch.cat([vae.encode(chunk).latent_dist.mean for chunk in images.split(4)])
            token = clip(F.interpolate(images[:1], (224, 224)).to(runtime.dtype)).image_embeds[:, None]
        noise = torch.randn_like(latents[1:])
        inputs = torch.cat([latents[1:] + noise, latents[:1].expand_as(noise)], 1)
        with torch.autocast(runtime.device.type, torch.bfloat16, runtime.dtype == torch.bfloat16):
            output = unet(inputs[None], 0.0, token, time_ids).sample
        (loss := (output.float() - noise).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    gpu_timing.measure_seconds(run_step, 2)
    return gpu_timing.measure_seconds(run_step, step_count)


if __name__ == "__main__":
    run_command("python -m benchmarks.gpu_train", main)
