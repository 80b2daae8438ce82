"""Replacements for the Ray workers of `ingest` and `annotate`, so that the commands run in this process."""

import json
import shutil
from functools import cache

from tests.support import create_solo_scene, read_source_rows
from tiktok3k.shards.sample_writer import SampleWriter
from tiktok3k.shards.unpacked import get_unpacked_sample_path, write_unpacked_sample
from tiktok3k.synthetic.datasets import iter_ground_truth_frames
from tiktok3k.video.geometry import Size


@cache
def build_template_sample():
    with SampleWriter(24, ["seg"]) as writer:
        for image, annotations in iter_ground_truth_frames(create_solo_scene(1, size=Size(36, 64)), 2, 24):
            writer.write_frame(image, annotations)
    return writer.build_members(writer.raw_keypoints, writer.depth_ranges, {})


def write_synthetic_samples(plan, keys, factory, *_):
    """Replace `annotate_clips`: each clip gets a sample of two small frames."""
    for task in plan.iter_tasks(keys):
        members = build_template_sample()
        metadata = {name: task.clip[name] for name in ("clip_id", "source_id", "start_s", "end_s")}
        metadata["annotator"] = {**factory.spec.to_dict(), "revisions": factory.revisions}
        metadata = {"quality": {}} | json.loads(members["json"]) | metadata
        write_unpacked_sample(
            get_unpacked_sample_path(plan.dataset, task.key), {**members, "json": json.dumps(metadata)}
        )
    return {}


def copy_measurements(measured_dataset, dataset, tasks, *_):
    """Replace `measure_sources`: a video gets the measurements of the source whose size is nearest below.

    So a copy of a video with a few bytes appended is another source with the same footage.
    """
    rows = [row for row in read_source_rows(measured_dataset) if row["status"] == "ok"]
    dataset.measurements_directory.mkdir(exist_ok=True)
    for task in tasks:
        byte_count = task.path.stat().st_size
        row = max((row for row in rows if row["file_bytes"] <= byte_count), key=lambda row: row["file_bytes"])
        shutil.copy(
            measured_dataset / f"measurements/{row['source_id']}.safetensors",
            dataset.measurements_directory / f"{task.source_id}.safetensors",
        )
    return {}
