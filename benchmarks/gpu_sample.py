"""The time to generate one context window of frames, against diffusers' Stable Video Diffusion pipeline.

The weights are random.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers import StableVideoDiffusionPipeline
from PIL import Image
from transformers import CLIPImageProcessor

from benchmarks import gpu_timing
from benchmarks.common import report_metric
from benchmarks.models import build_random_svd
from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.cli import run_command
from tiktok3k.models.runtime import Runtime
from training.config import TrainingConfig
from training.model.components import assemble_models
from training.model.sampler import VideoSampler
from training.model.sampling_config import SamplingConfig


def main(sampling_steps: int = 25, config_options: TrainingConfig = TrainingConfig()) -> None:
    """Use `--preset tiny --sampling-steps 2` to try it on a CPU."""
    gpu_timing.print_device()
    config = config_options.apply_preset()
    runtime = Runtime.select_for_diffusion(compile=config.compile)
    with tempfile.TemporaryDirectory() as directory:
        sample = gpu_timing.create_synthetic_stream(Path(directory), config).get_sample(0)
    pipeline_s = measure_pipeline_seconds(sample, config, runtime, sampling_steps)
    report_metric("The diffusers pipeline", pipeline_s, unit=" s")
    sampler_s = measure_sampler_seconds(sample, config, runtime, sampling_steps)
    report_metric("Speed over the diffusers pipeline", pipeline_s / sampler_s, min_value=2)


def measure_sampler_seconds(
    sample: dict[str, Any], config: TrainingConfig, runtime: Runtime, step_count: int
) -> float:
    """Time `VideoSampler` from a reference image and pose maps to frames, as `animate` runs it."""
    with runtime.device:
        parts = build_random_svd(config.preset)
    sampler = VideoSampler(*assemble_models(*parts, config, runtime, training=False), config)

    def generate_frames(step_count: int) -> None:
        poses = sampler.encode_pose_maps([{name: sample[name] for name in MAP_NAMES}])
        sampling = SamplingConfig(sampling_steps=step_count)
        list(sampler.decode_frames(sampler.sample_latents(sample["reference"], poses, sampling, quiet=True)))

    gpu_timing.warm_up("Sampling", lambda: generate_frames(2))
    gpu_timing.reset_peak_memory()
    seconds = gpu_timing.measure_seconds(lambda: generate_frames(step_count))
    report_metric(f"{config.frames} frames in {step_count} steps", seconds, unit=" s")
    gpu_timing.print_profile(lambda: generate_frames(min(step_count, 5)))
    report_metric("Peak GPU memory", gpu_timing.get_peak_memory_gb(), max_value=16, unit=" GB")
    return seconds


def measure_pipeline_seconds(
    sample: dict[str, Any], config: TrainingConfig, runtime: Runtime, step_count: int
) -> float:
    """Time the diffusers pipeline in float16, as documented. It has one CLIP token and no pose input."""
    with runtime.device:
        unet, vae, clip, _, scheduler = build_random_svd(config.preset)
    pipeline = StableVideoDiffusionPipeline(vae, clip, unet.eval(), scheduler, CLIPImageProcessor())
    pipeline.to(dtype=torch.float16 if runtime.device.type == "cuda" else torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    reference_image = Image.fromarray(sample["reference"].permute(1, 2, 0).numpy())
    arguments = (reference_image, config.height, config.width, config.frames)
    pipeline(*arguments, 2, output_type="np")
    return gpu_timing.measure_seconds(lambda: pipeline(*arguments, step_count, output_type="np"))


if __name__ == "__main__":
    run_command("python -m benchmarks.gpu_sample", main)
