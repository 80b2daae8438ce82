"""The speed of the `lite` annotator against the sum of its stages, and the error that encoding adds."""

import io
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from annotate.annotators.base import Annotator, AnnotatorFactory
from annotate.config import AnnotatorOptions
from annotate.pipeline import annotate_clip
from benchmarks.clips import MAX_HEIGHT, iter_first_clips
from benchmarks.common import measure_cost, report_metric
from tiktok3k.body.annotations import MAP_NAMES, FrameAnnotations
from tiktok3k.cli import run_command
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.shards.decoding import decode, iter_member_images
from tiktok3k.shards.sample_writer import ENCODINGS
from tiktok3k.video.clip import VideoClip
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.gop import decode_video
from tiktok3k.video.writer import VideoWriter
from tiktok3k.vision.pose import PoseEstimator, PoseRoi

_STAGES = ("decode", "network", "encode")


def main(dataset: Path, frame_count: int = 64, match: str = "") -> None:
    """Annotate the first kept clip of each source, on one core.

    Args:
        dataset: The dataset directory.
        frame_count: The maximum number of frames per clip.
        match: Use only sources whose input contains this string.
    """
    cv2.setNumThreads(1)
    spec = AnnotatorOptions(annotator="lite").resolve_spec()
    factory = AnnotatorFactory.fetch_weights(spec, AnnotatorOptions())
    annotator, estimator = factory.load_annotator(), PoseEstimator(factory.models["lite"])
    metrics, is_full_height = defaultdict(list), []
    for source, clip in iter_first_clips(DatasetDirectory.from_path(dataset), frame_count, match):
        clip_metrics = _measure_clip(clip, annotator, estimator)
        rounded = {name: round(value, 2) for name, value in clip_metrics.items()}
        print(Path(source["input"]).name, clip.size, rounded)
        for name, value in clip_metrics.items():
            metrics[name].append(value)
        is_full_height.append(clip.size.height == MAX_HEIGHT)
    means = {name: np.mean(values) for name, values in metrics.items()}
    frame_costs = {
        name: np.compress(is_full_height, metrics[name]).mean() for name in ("total", *_STAGES, "kB")
    }
    rounded = {name: round(float(value), 1) for name, value in frame_costs.items()}
    print(f"Per frame at height {MAX_HEIGHT}, in ms and kB:", rounded)
    report_metric("Frames per second on one core", 1000 / frame_costs["total"], min_value=15)
    stage_ms = sum(frame_costs[stage] for stage in _STAGES)
    report_metric("Time over decode + network + encode", frame_costs["total"] / stage_ms, max_value=1.3)
    report_metric(f"Size per frame at height {MAX_HEIGHT}", frame_costs["kB"], max_value=50, unit=" kB")
    report_metric("RGB PSNR", means["psnr"], min_value=40, unit=" dB")
    report_metric("Incorrect part labels", means["labels"], max_value=0)
    report_metric("Depth error over its range", means["depth"], max_value=0.2, unit="%")
    report_metric("Normal error", means["normal"], max_value=2, unit=" degrees")


def _measure_clip(clip: VideoClip, annotator: Annotator, estimator: PoseEstimator) -> dict[str, float]:
    """Return the CPU milliseconds of each stage, the encoding errors and the size, all per frame."""
    annotated_frames: list[tuple[YuvImage, FrameAnnotations]] = []
    rgb_frames: list[np.ndarray] = []

    def annotate_and_record(images, boxes):
        for result in annotator(images, boxes):
            annotated_frames.append(result)
            yield result

    costs = {"total": measure_cost(lambda: annotate_clip(clip, annotator, MAP_NAMES, {"clip_id": "clip"}))}
    members = annotate_clip(clip, annotate_and_record, MAP_NAMES, {"clip_id": "clip"})
    costs["decode"] = measure_cost(lambda: rgb_frames.extend(image.rgb for image in clip.iter_frames()))
    costs["network"] = measure_cost(
        lambda: [
            estimator.estimate_from_roi(rgb, PoseRoi.from_box(clip.interpolate_boxes()[0]))
            for rgb in rgb_frames
        ]
    )
    encoder_inputs = {"rgb": [image for image, _ in annotated_frames]}
    for name in ("seg", "depth", "normal"):
        encoder_inputs[name] = list(iter_member_images(decode_video(members[f"{name}.mp4"]), name))
    costs["encode"] = measure_cost(lambda: [_encode_frames(name, encoder_inputs[name]) for name in ENCODINGS])
    decoded = decode(members)
    errors = [
        _compute_encoding_errors(image, annotations, {name: array[index] for name, array in decoded.items()})
        for index, (image, annotations) in enumerate(annotated_frames)
        if annotations.seg.any()
    ]
    return {
        **{name: 1000 * cost.cpu_s / clip.frame_count for name, cost in costs.items()},
        **dict(zip(("psnr", "labels", "depth", "normal"), np.mean(errors, 0).tolist(), strict=True)),
        "kB": sum(map(len, members.values())) / clip.frame_count / 1000,
    }


def _encode_frames(name: str, frames: list) -> None:
    with VideoWriter(io.BytesIO(), 30, ENCODINGS[name]) as writer:
        for frame in frames:
            writer.write_frame(frame)


def _compute_encoding_errors(
    image: YuvImage, annotations: FrameAnnotations, decoded: dict[str, np.ndarray]
) -> tuple[float, ...]:
    """Return the RGB PSNR, the incorrect label count, the depth error (%) and the normal error (degrees)."""
    mask = annotations.seg > 0
    expected_depth, actual_depth = annotations.depth[mask].astype(float), decoded["depth"][mask].astype(float)
    # Depth alignment scales and shifts each frame on purpose, so a linear fit undoes that first.
    fitted_depth = np.polyval(np.polyfit(actual_depth, expected_depth, 1), actual_depth)
    depth_error = np.abs(fitted_depth - expected_depth).mean() / np.ptp(expected_depth)
    normals = annotations.normal[mask] - 127.5
    cosines = (normals * decoded["normal"][mask]).sum(1) / np.linalg.norm(normals, axis=1)
    return (
        cv2.PSNR(image.rgb, decoded["rgb"]),
        np.count_nonzero(annotations.seg != decoded["seg"]),
        100 * depth_error,
        np.degrees(np.arccos(cosines.clip(-1, 1))).mean(),
    )


if __name__ == "__main__":
    run_command("python -m benchmarks.annotate", main)
