"""The CPU time per frame of each thread of a GPU annotation worker, which limits its throughput.

A worker annotates clips with Meta's Sapiens models. Here their outputs (keypoints, segmentation, depth and
normals) come from `lite`, the CPU-only annotator, so only the CPU code around the models is timed.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np

from annotate.annotators.lite import LiteAnnotator
from annotate.annotators.sapiens.subject_mask import remove_bystanders
from annotate.config import CPUS_PER_GPU
from annotate.pipeline import annotate_clip
from benchmarks.clips import iter_first_clips
from benchmarks.common import report_metric
from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.cli import run_command
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.models.download import fetch_pose_model
from tiktok3k.shards.sample_writer import SampleWriter
from tiktok3k.video.clip import VideoClip

_CLIP_SIZE = (576, 1024)


def main(dataset: Path, frame_count: int = 96) -> None:
    """Use up to FRAME_COUNT frames of the first clip of each input video that is stored at 576x1024."""
    cv2.setNumThreads(1)
    lite = LiteAnnotator(fetch_pose_model(), MAP_NAMES)
    thread_seconds: Counter[str] = Counter()
    total_frame_count = clip_count = 0
    for _, clip in iter_first_clips(DatasetDirectory.from_path(dataset), frame_count):
        if clip.size == _CLIP_SIZE:
            thread_seconds.update(measure_threads(clip, lite))
            total_frame_count += clip.frame_count
            clip_count += 1
    print(f"{total_frame_count} frames of {clip_count} clips")
    for thread, seconds in thread_seconds.items():
        report_metric(f"  {thread}", 1000 * seconds / total_frame_count, unit=" ms/frame")
    report_metric("On one core", total_frame_count / thread_seconds.total(), unit=" frames/s")
    bottleneck_s = max(thread_seconds.total() / CPUS_PER_GPU, *thread_seconds.values())
    report_metric(
        f"On {CPUS_PER_GPU} cores", total_frame_count / bottleneck_s, min_value=40, unit=" frames/s"
    )


def measure_threads(clip: VideoClip, lite: LiteAnnotator) -> Counter[str]:
    """Return the CPU seconds of each thread of a GPU worker, by running their work sequentially."""
    seconds: Counter[str] = Counter()

    @contextmanager
    def measure_thread(thread: str) -> Iterator[None]:
        start_time = time.process_time()
        yield
        seconds[thread] += time.process_time() - start_time

    with measure_thread("decode"):
        images = [image for image in clip.iter_frames() if image.rgb.size]
    annotated_frames = list(lite(images, clip.interpolate_boxes()))
    with measure_thread("upload"):
        for image in images:
            np.stack([image.rgb]).copy()  # into a batch, then into pinned memory
    with measure_thread("bystander removal"):
        for (_, maps), box in zip(annotated_frames, clip.interpolate_boxes(), strict=True):
            remove_bystanders(maps.seg, maps.skeleton, box)

    encode_frame = SampleWriter._encode_frame

    def encode_and_measure(writer: SampleWriter, name: str, image: object) -> None:
        with measure_thread(f"encode {name}"):
            encode_frame(writer, name, image)

    with patch.object(SampleWriter, "_encode_frame", encode_and_measure), measure_thread("main"):
        annotate_clip(clip, lambda *_: iter(annotated_frames), MAP_NAMES, {})
    seconds["main"] -= sum(value for thread, value in seconds.items() if thread.startswith("encode"))
    return seconds


if __name__ == "__main__":
    run_command("python -m benchmarks.annotate_host", main)
