"""Annotation speed with Meta's Sapiens2, from a video file to encoded outputs, against a transformers loop.

The weights are random, so this needs neither the Hugging Face Hub nor Ray. A task is one worker process of a
Slurm job.
"""

import math
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Sapiens2ImageProcessor

from annotate.annotators.base import AnnotatorFactory
from annotate.annotators.sapiens.annotator import SapiensAnnotator
from annotate.annotators.sapiens.sapiens2 import load_sapiens2
from annotate.config import AnnotationSpec, AnnotatorOptions
from annotate.pipeline import annotate_clip
from benchmarks import gpu_timing
from benchmarks.common import report_metric
from benchmarks.models import build_random_sapiens2
from tiktok3k.body.annotations import MAP_NAMES, FrameAnnotations
from tiktok3k.cli import run_command
from tiktok3k.diagnostics.timing import format_section_seconds, pop_section_seconds
from tiktok3k.models.runtime import Precision, Runtime, select_device
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene
from tiktok3k.video.clip import VideoClip
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.geometry import Crop, Size
from tiktok3k.video.writer import VideoWriter

_FPS = 30
_TARGET_FPS_BY_PRECISION = {"bfloat16": 25, "float8": 32}


def main(
    size: str = "0.4b", frame_count: int = 450, height: int = 1024, batch_size: int | None = None
) -> None:
    """Use `--size tiny --frame-count 8 --height 256` to try it on a CPU."""
    gpu_timing.print_device()
    runtime = Runtime.select_for_inference(compile=True)
    precisions = [name for name in _TARGET_FPS_BY_PRECISION if name in runtime.list_reduced_precisions()] or [
        "float32"
    ]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        ground_truth = write_inputs(directory, size, frame_count, height)
        clip = build_clip(directory, frame_count, height)
        baseline_fps = measure_baseline_throughput(directory, clip, runtime)
        report_metric("Plain transformers loop", baseline_fps, unit=" frames/s")
        for precision in precisions:
            rate = measure_throughput(directory, clip, ground_truth, runtime, precision, batch_size)
            report_metric(
                f"End to end in {precision}",
                rate,
                min_value=_TARGET_FPS_BY_PRECISION.get(precision),
                unit=" frames/s",
            )
            report_metric("Over the plain loop", rate / baseline_fps, min_value=3)
        program = (
            f"from {__spec__.name} import annotate_first_frame\n"
            f"annotate_first_frame({directory_name!r}, {height})"
        )
        start_task = partial(subprocess.run, [sys.executable, "-c", program], check=True)
        # This also compiles the higher precisions that a worker falls back to if its outputs are inaccurate.
        gpu_timing.warm_up("A new task", start_task)
        report_metric(
            "From a task's start to its first frame",
            gpu_timing.measure_seconds(start_task),
            max_value=60,
            unit=" s",
        )


def write_inputs(directory: Path, size: str, frame_count: int, height: int) -> list[FrameAnnotations]:
    """Write the models and a synthetic video. Return the ground truth, which repeats over the video."""
    for task in MAP_NAMES:
        with select_device():
            build_random_sapiens2(task, size).save_pretrained(directory / task)
    scene = SyntheticScene(1, [SyntheticDancer(1)], Size(height * 9 // 16, height))
    rendered = [scene.render_ground_truth(index / _FPS) for index in range(min(frame_count, 24))]
    rendered += rendered[::-1]
    with VideoWriter(directory / "video.mp4", _FPS) as video:
        for rgb, _ in islice(cycle(rendered), frame_count):
            video.write_frame(rgb)
    return [maps for _, maps in rendered]


def build_clip(directory: Path, frame_count: int, height: int) -> VideoClip:
    """Return the clip of the video that `write_inputs` wrote, with a constant person box."""
    size = Size(height * 9 // 16, height)
    track = np.array([[0, 0.1, 0.2, 0.9, 0.9]]) * [1, *size, *size]
    return VideoClip(
        directory / "video.mp4", 0, frame_count / _FPS, _FPS, frame_count, Crop(0, 0, *size), size, track
    )


def measure_throughput(
    directory: Path,
    clip: VideoClip,
    ground_truth: list[FrameAnnotations],
    runtime: Runtime,
    precision: Precision,
    batch_size: int | None,
) -> float:
    """Return frames per second. `precision` is forced, since an accuracy check needs trained weights."""
    loaders = {task: partial(load_sapiens2, directory / task, task) for task in MAP_NAMES}
    annotator = SapiensAnnotator(
        loaders, 2, runtime, batch_size, [precision], dict.fromkeys(MAP_NAMES, math.inf)
    )

    def annotate_frames(
        images: Iterable[YuvImage], boxes: np.ndarray
    ) -> Iterator[tuple[YuvImage, FrameAnnotations]]:
        """Yield the ground truth, since the noise from random weights is atypical encoder input."""
        return zip((image for image, _ in annotator(images, boxes)), cycle(ground_truth))

    short_clip = clip.truncate_frames(2 * annotator.batch_size)
    gpu_timing.reset_peak_memory()
    gpu_timing.warm_up(
        precision, lambda: annotate_clip(short_clip, annotate_frames, MAP_NAMES, {}, parallel=True)
    )
    pop_section_seconds()
    seconds = gpu_timing.measure_seconds(
        lambda: annotate_clip(clip, annotate_frames, MAP_NAMES, {}, parallel=True)
    )
    print(f"{seconds:.1f} s for {clip.frame_count} frames: {format_section_seconds(pop_section_seconds())}")
    report_metric("Peak GPU memory", gpu_timing.get_peak_memory_gb(), unit=" GB")
    gpu_timing.print_profile(
        lambda: list(annotator(short_clip.iter_frames(), short_clip.interpolate_boxes()))
    )
    return clip.frame_count / seconds


def measure_baseline_throughput(directory: Path, clip: VideoClip, runtime: Runtime) -> float:
    """Return the frames per second of the library's models and processor, with nothing encoded or stored."""
    models = {
        task: load_sapiens2(directory / task, task).model.to(runtime.device, runtime.dtype)
        for task in MAP_NAMES
    }
    _run_plain_loop(models, clip.truncate_frames(2))
    clip = clip.truncate_frames(16)
    return clip.frame_count / gpu_timing.measure_seconds(lambda: _run_plain_loop(models, clip))


def annotate_first_frame(directory: str, height: int) -> None:
    """Do what a new worker does: import, load the weights, select precisions and annotate."""
    models = {task: Path(directory, task) for task in MAP_NAMES}
    annotator = AnnotatorFactory(
        AnnotationSpec(), AnnotatorOptions(device=select_device().type), models
    ).load_annotator()
    clip = build_clip(Path(directory), 4, height)
    next(annotator(clip.iter_frames(), clip.interpolate_boxes()))
    print("Selected on random weights:", annotator.precisions)


@torch.inference_mode()
def _run_plain_loop(models: dict[str, Any], clip: VideoClip) -> None:
    left, top, right, bottom = clip.track[0, 1:].tolist()
    boxes, shapes = [[[left, top, right - left, bottom - top]]], [clip.size[::-1]]
    size = dict(zip(("height", "width"), models["seg"].config.image_size, strict=True))
    resizing_processor, padding_processor = (
        Sapiens2ImageProcessor(size=size, do_pad=pad) for pad in (False, True)
    )
    for image in clip.iter_frames():
        outputs = {}
        for task, model in models.items():
            processor = padding_processor if task in ("depth", "normal") else resizing_processor
            inputs = processor(image.rgb, boxes=boxes if task == "skeleton" else None, return_tensors="pt")
            outputs[task] = model(inputs.pixel_values.to(model.device))
        resizing_processor.post_process_pose_estimation(outputs["skeleton"], boxes)[0][0]["keypoints"].cpu()
        resizing_processor.post_process_semantic_segmentation(outputs["seg"], shapes)[0].cpu()
        padding_processor.post_process_pointmap_estimation(outputs["depth"], shapes)[0]["pointmap"].cpu()
        padding_processor.post_process_normal_estimation(outputs["normal"], shapes)[0]["normals"].cpu()


if __name__ == "__main__":
    run_command("python -m benchmarks.gpu_annotate", main)
