"""What an exporter receives: a clip, or one window of it, at the export's frame rate and size.

A window is `--frames` consecutive frames, and a bucket is one of the output sizes in `--buckets`. A clip's
source is the video that it was cut from, and its sample is its stored frames and annotations. The catalog is
the dataset's table of clips, and the manifest is the user's list of inputs.
"""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from tiktok3k.body.dwpose import DWPOSE_STYLE, WAN_ANIMATE_STYLE, draw_dwpose
from tiktok3k.dataset.catalog import resolve_source_path
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import ClipRow, SourceRow
from tiktok3k.errors import require
from tiktok3k.shards.decoding import decode
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.shards.transforms import CropResizeTransform, read_keypoints
from tiktok3k.shards.windows import choose_bucket, compute_dancer_crop, list_windows, parse_buckets
from tiktok3k.video.geometry import Size, compute_centered_crop
from tiktok3k.video.writer import GOP_SIZE
from tiktok3k_app.export.base import CLIPS_DIRECTORY, Exporter
from tiktok3k_app.export.options import ExportOptions

_POSE_STYLES = {"dwpose": DWPOSE_STYLE, "wan-animate": WAN_ANIMATE_STYLE}
"""Skeleton images as the pose estimator DWPose and the video model Wan-Animate draw them."""


@dataclass(frozen=True, kw_only=True)
class ExportedClip:
    """A clip to export, or with `--frames` one window of it. Files are opened on first access.

    `fps`, `size`, `frame_indices`, `keypoints` and `iter_frames` follow `--fps`, `--frames` and `--buckets`.
    """

    row: ClipRow
    source: SourceRow
    """Only `source_id` and the `file*` columns."""
    is_unfiltered: bool = False
    """Whether it is a whole source, which `ingest --no-filter` accepts without cutting or filtering."""
    dataset: DatasetDirectory
    output_directory: Path
    exporter: Exporter
    options: ExportOptions
    sample_key: str
    open_sample: Callable[[str], SampleReader]
    window_index: int = 0

    @property
    def name(self) -> str:
        """The clip id, followed by the window's index if the export has `--frames`."""
        return self.row["clip_id"] + (f"_{self.window_index:03d}" if self.options.frames else "")

    @property
    def file_name(self) -> str | None:
        """The clip's file or directory, relative to `output_directory`; None in a table-only format."""
        suffix = self.exporter.suffix.format(split=self.row["split"])
        return f"{CLIPS_DIRECTORY}/{self.name}{suffix}" if self.exporter.write_clip else None

    @property
    def provenance(self) -> dict[str, Any]:
        """The source's metadata, such as `creator` and `license`, as a new dict."""
        return json.loads(self.row["provenance"])

    @property
    def caption(self) -> str | None:
        """The manifest's caption, or else a generated one, or else the exporter's `default_caption`."""
        return get_caption(self.row) or self.exporter.default_caption

    @cached_property
    def source_path(self) -> Path:
        """The whole source video or frame directory. The clip spans `start_s` to `end_s` of it."""
        return resolve_source_path(self.dataset, self.source)

    @cached_property
    def sample(self) -> SampleReader:
        """The whole clip's annotated sample. It is available only if the exporter `requires_annotations`."""
        require(
            self.exporter.requires_annotations,
            f"the exporter {self.exporter.name!r} reads samples, so it must set requires_annotations=True",
        )
        return self.open_sample(self.sample_key)

    @property
    def fps(self) -> float:
        """The output frame rate."""
        return self.options.fps or self.row["fps"]

    @property
    def input_size(self) -> Size:
        """The size of the sample, or of the source without its letterbox if the exporter reads no samples."""
        if self.exporter.requires_annotations:
            return self.sample.size
        return Size(self.row["width"] // 2 * 2, self.row["height"] // 2 * 2)

    @cached_property
    def size(self) -> Size:
        """The output size: a bucket, or `input_size` rounded down to the exporter's `size_multiple`."""
        if self.options.buckets:
            return choose_bucket(self.input_size, parse_buckets(self.options.buckets))
        multiple = self.exporter.size_multiple
        return Size(*(max(side // multiple, 1) * multiple for side in self.input_size))

    @cached_property
    def frame_indices(self) -> list[int]:
        """The index in the whole clip of each output frame."""
        return self._list_window_frames()[self.window_index]

    @cached_property
    def keypoints(self) -> np.ndarray:
        """float32 [frame_count, 308, 3]: x and y in output pixels, and confidence."""
        return self._transform.transform_keypoints(self._sample_keypoints)

    def list_windows(self) -> list[ExportedClip]:
        """List the clip's windows: itself without `--frames`, and none if it is too short."""
        window_count = len(self._list_window_frames()) if self.options.frames else 1
        return [replace(self, window_index=index) for index in range(window_count)]

    def read_arrays(self) -> dict[str, np.ndarray]:
        """Decode the whole sample into the arrays that `tiktok3k.decode` returns."""
        return decode(self.sample.read_members())

    def iter_frames(self, names: Collection[str]) -> Iterator[dict[str, np.ndarray]]:
        """Yield the [height, width, channels] images of each output frame, by name.

        `names` are `rgb`, `seg` (body parts), `depth` and `normal`, as in `CropResizeTransform.read_stacks`.
        """
        masked_names = {*names, "seg"} if {"depth", "normal"} & {*names} else names
        # Frames are decoded by GOP (group of pictures): a run of `GOP_SIZE` that decodes independently.
        for _, group in groupby(self.frame_indices, lambda index: index // GOP_SIZE):
            indices = list(group)
            keypoints = read_keypoints(self.sample, indices)
            stacks = self._transform.read_stacks(self.sample, indices, keypoints, masked_names)
            for position in range(len(indices)):
                yield {name: stacks[name][position] for name in names}

    def draw_pose(self, frame_index: int) -> np.ndarray:
        """Return the pose image of an output frame, as uint8 RGB [height, width, 3]."""
        return draw_dwpose(
            self.keypoints[frame_index],
            np.zeros((self.size.height, self.size.width, 3), np.uint8),
            style=_POSE_STYLES[self.options.pose_style or self.exporter.pose_style or "dwpose"],
            weight_by_confidence=self.options.weight_by_confidence,
        )

    def _list_window_frames(self) -> list[list[int]]:
        frame_count = self.sample.row["frames"] if self.exporter.requires_annotations else self.row["frames"]
        return list_windows(frame_count, self.row["fps"], self.options.fps, self.options.frames)

    @cached_property
    def _sample_keypoints(self) -> np.ndarray:
        return read_keypoints(self.sample, self.frame_indices)

    @cached_property
    def _transform(self) -> CropResizeTransform:
        width, height = self.input_size
        if self.options.buckets:
            crop = compute_dancer_crop(self._sample_keypoints, self.input_size, self.size)
        else:
            crop = compute_centered_crop((width / 2, height / 2), self.size, self.input_size)
        return CropResizeTransform(crop, self.size)


def get_caption(row: ClipRow) -> str | None:
    """Return the clip's caption, if any. A catalog without that column has it in `provenance`."""
    columns: dict[str, Any] = {**row}
    return columns.get("caption") or json.loads(row["provenance"]).get("caption")
