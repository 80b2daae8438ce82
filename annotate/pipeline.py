"""Annotates one clip, from its frames to the members (files) of its WebDataset sample."""

from collections.abc import Mapping
from typing import Any

from annotate.annotators.base import Annotator
from annotate.quality import QualityAccumulator, check_quality
from annotate.temporal.depth_alignment import DepthAligner
from annotate.temporal.keypoint_smoothing import smooth_keypoints
from tiktok3k.cluster.tasks import HeartbeatCallback
from tiktok3k.diagnostics.timing import time_iteration, time_section
from tiktok3k.shards.sample_writer import SampleWriter
from tiktok3k.shards.unpacked import SampleMembers
from tiktok3k.video.clip import VideoClip


def annotate_clip(
    clip: VideoClip,
    annotator: Annotator,
    maps: tuple[str, ...],
    metadata: Mapping[str, Any],
    heartbeat: HeartbeatCallback = lambda: None,
    parallel: bool = False,
    should_check_quality: bool = True,
) -> SampleMembers:
    """Annotate `clip`, apply temporal smoothing, and return the encoded members of its sample.

    Args:
        clip: The frames and the dancer's boxes.
        annotator: The model that predicts each frame's keypoints, body parts, depth and normals.
        maps: Which of `skeleton` (keypoints), `seg` (body parts), `depth` and `normal` to store.
        metadata: Fields for the sample's JSON member.
        heartbeat: Called after each frame, to show that the process is not hung.
        parallel: Encode each video on a thread of its own.
        should_check_quality: Whether to raise `InputError` if the dancer is not detected reliably.

    Raises:
        InputError: The annotations fail the quality thresholds.
    """
    quality, depth_aligner = QualityAccumulator(maps), DepthAligner()
    with SampleWriter(clip.fps, maps, parallel) as writer:
        frames = time_iteration("decode", clip.iter_frames())
        for frame, annotations in annotator(frames, clip.interpolate_boxes()):
            writer.write_frame(frame, annotations)
            with time_section("postprocess"):
                quality.add_frame(annotations)
                depth_aligner.add_frame(annotations)
            heartbeat()
    with time_section("postprocess"):
        keypoints = smooth_keypoints(writer.raw_keypoints, clip.fps)
        quality_metrics = quality.compute_metrics(writer.raw_keypoints, keypoints)
        if should_check_quality:
            check_quality(quality_metrics)
        depth_ranges = depth_aligner.align_ranges(writer.depth_ranges, clip.fps)
    # `source_window` is the clip's crop of the original video.
    source_span = {"start_s": clip.start_s, "end_s": clip.end_s, "source_window": list(clip.source_crop)}
    return writer.build_members(
        keypoints, depth_ranges, {**metadata, **source_span, "quality": quality_metrics}
    )
