"""Datasets of synthetic clips with ground-truth annotations.

A sample is one annotated clip, and its members are its files. It is written unpacked, as a file of its own,
and then packed into a shard (a WebDataset tar file). Its provenance is the metadata of its video, such as
creator and license.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tiktok3k.body.annotations import FrameAnnotations
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.shards.sample_writer import SampleWriter
from tiktok3k.shards.status import ExpectedSample
from tiktok3k.shards.sync import SHARD_BYTES, sync_shards
from tiktok3k.shards.unpacked import get_unpacked_sample_path, write_unpacked_sample
from tiktok3k.synthetic.scene import SyntheticScene
from tiktok3k.video.frame import YuvImage

AnnotatedFrames = Iterable[tuple[YuvImage, FrameAnnotations]]


def write_shards(
    dataset_directory: Path,
    clips: Mapping[str, AnnotatedFrames],
    fps: float,
    get_split_and_provenance: Callable[[str], tuple[str, dict]] = lambda clip_id: ("train", {}),
    shard_bytes: int = SHARD_BYTES,
) -> list[ExpectedSample]:
    """Write `clips`, keyed by clip ID, as the only samples of a dataset, and return their records."""
    dataset, samples = DatasetDirectory.ensure_dataset(dataset_directory), []
    for clip_id, frames in clips.items():
        with SampleWriter(fps) as writer:
            for image, annotations in frames:
                writer.write_frame(image, annotations)
        sample_key = f"{clip_id}-0"
        # The samples name their annotation model: `lite`, in its only variant, BlazePose "full".
        metadata = {"clip_id": clip_id, "annotator": {"name": "lite", "size": "full"}}
        members = writer.build_members(writer.raw_keypoints, writer.depth_ranges, metadata)
        write_unpacked_sample(get_unpacked_sample_path(dataset, sample_key), members)
        split, provenance = get_split_and_provenance(clip_id)
        samples.append(ExpectedSample(clip_id, sample_key, split, json.dumps(provenance)))
    sync_shards(dataset, samples, shard_bytes)
    return samples


def iter_ground_truth_frames(scene: SyntheticScene, frame_count: int, fps: float) -> AnnotatedFrames:
    """Yield the first `frame_count` frames of `scene`, which has one dancer, with their annotations."""
    for frame_index in range(frame_count):
        rgb, annotations = scene.render_ground_truth(frame_index / fps)
        yield YuvImage.from_rgb(rgb), annotations
