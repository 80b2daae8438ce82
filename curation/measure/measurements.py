"""The measurements of a source (an input video): its stored per-frame analysis, before any filtering.

A shot is the frames between two transitions, which are cuts, fades or wipes. The primary person is the
largest confidently detected one. A fingerprint is a tiny grayscale copy of the video, by which duplicates are
found. A tombstone is the record that a source was removed.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from tiktok3k.dataset.embeddings import EMBEDDING_SIZE
from tiktok3k.dataset.layout import FORMAT_VERSION, DatasetDirectory, check_format_version
from tiktok3k.errors import require, wrap_parse_errors
from tiktok3k.storage.atomic import list_file_names, read_json, write_atomically, write_json

MEASUREMENT_VERSION = 2
"""Increment it when an array is added or its values change, so that `ingest` measures each source again.
A new field of `SourceMeasurements` needs a default, which is used until then.
"""
FINGERPRINT_HZ = 12
FINGERPRINT_SIDE = 8
EXCLUDED_VIDEO_ID_PREFIX = "like-"
"""Marks the id of a video that is not part of the dataset: one given to `--exclude-like`, or a removed one.
Only its fingerprint is used, to find and exclude its duplicates.
"""

_SUFFIX = ".safetensors"
_FAILURE_SUFFIX = ".failed.json"


@dataclass(frozen=True)
class MeasureTask:
    """A video file to measure, and the id under which its measurements are stored."""

    source_id: str
    path: Path

    @property
    def needs_person_detection(self) -> bool:
        """False for a video of which only the fingerprint is needed."""
        return not self.source_id.startswith(EXCLUDED_VIDEO_ID_PREFIX)


@dataclass(frozen=True, kw_only=True)
class SourceMeasurements:
    """The arrays that one decode of a source produces. `columns.py` names their columns.

    Frame indices start at 0, spans are [start, end), and coordinates refer to the frame as displayed.
    """

    fps: np.ndarray
    """Scalar: the nominal frame rate."""
    times: np.ndarray
    """[frame_count + 1]: the presentation time of each frame, and the end of the last one, in seconds."""
    missing_s: np.ndarray
    """Scalar: the duration in the header minus the decoded duration."""
    blank: np.ndarray
    repeated: np.ndarray
    damaged: np.ndarray
    """bool [frame_count]: whether a frame is blank, equals the previous one, or has a decode error."""
    camera: np.ndarray
    """[frame_count]: the camera motion since the previous frame, as a fraction of the frame's longer side."""
    transitions: np.ndarray
    """[transition_count, 2]: spans of frames, empty for a hard cut."""
    shots: np.ndarray
    """int32 [shot_count, 8]; see `ShotColumn`."""
    detections: np.ndarray = field(metadata={"stored_key": "sightings"})
    """[detection_count, 8]: the person detector's results; see `DetectionColumn`."""
    pose_times: np.ndarray
    """[pose_count], in seconds."""
    keypoints: np.ndarray = field(metadata={"stored_key": "points"})
    """float16 [pose_count, 33, 3]: normalized x and y, and confidence; all 0 without a person."""
    torso_colors: np.ndarray = field(metadata={"stored_key": "colours"})
    """uint8 [pose_count, 3]: the median RGB of the torso."""
    quality: np.ndarray
    """[sample_count, 3]: the time of each sampled frame, and the person's sharpness and brightness."""
    text_coverage: np.ndarray = field(metadata={"stored_key": "lettering"})
    """[window_count, 3]: the area under text overlays, per window of frames; see `TextColumn`."""
    fingerprint: np.ndarray
    """float16 [seconds * FINGERPRINT_HZ, 8, 8]: grayscale thumbnails, without letterboxing."""
    background_motion: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    """[sample_count, 2]: the time, and the background's shift per second as a fraction of the longer side."""
    embedding_times: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """[sample_count], in seconds. Version 1 has no embeddings."""
    embeddings: np.ndarray = field(default_factory=lambda: np.zeros((0, EMBEDDING_SIZE), np.float16))
    """float16 [sample_count, 768]: unit vectors of the image-text model SigLIP, for crops of the person."""

    def write_file(self, dataset: DatasetDirectory, source_id: str) -> None:
        """Store the measurements atomically, and delete the record of an earlier failure."""
        write_arrays(dataset, source_id, {key: getattr(self, name) for name, key in _STORED_KEYS.items()})
        delete_failure(dataset, source_id)

    @classmethod
    def from_file(cls, dataset: DatasetDirectory, source_id: str) -> Self:
        """Read all arrays of `source_id`. A field with a default may be absent from an outdated file."""
        with _open_measurements(dataset, source_id) as file:
            stored_keys = set(file.keys())
            return cls(
                **{
                    name: file.get_tensor(key)
                    for name, key in _STORED_KEYS.items()
                    if key in stored_keys or not is_outdated(_get_version(file))
                }
            )


_STORED_KEYS = {item.name: item.metadata.get("stored_key", item.name) for item in fields(SourceMeasurements)}
"""The key in the file, by field name."""


class DancerTrack(NamedTuple):
    """The primary person's pose times, keypoints and torso colors. By default they are empty."""

    times_s: np.ndarray = np.zeros(0)
    keypoints: np.ndarray = np.zeros((0, 33, 3))
    colors: np.ndarray = np.zeros((0, 3))


def read_dancer_track(dataset: DatasetDirectory, source_id: str) -> DancerTrack:
    """Return an empty track for a tombstone or an excluded video, which are compared by fingerprint only."""
    if source_id.startswith(EXCLUDED_VIDEO_ID_PREFIX):
        return DancerTrack()
    keys = [_STORED_KEYS[name] for name in ("pose_times", "keypoints", "torso_colors")]
    return DancerTrack(*read_arrays(dataset, source_id, keys).values())


def write_arrays(dataset: DatasetDirectory, source_id: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Store `arrays`, by stored key, with the current `MEASUREMENT_VERSION`."""
    contiguous = {key: np.array(array, order="C") for key, array in arrays.items()}
    metadata = {"format_version": json.dumps(FORMAT_VERSION), "measurement_version": str(MEASUREMENT_VERSION)}
    with write_atomically(get_measurements_path(dataset, source_id)) as temporary_path:
        temporary_path.write_bytes(save(contiguous, metadata))


def read_arrays(dataset: DatasetDirectory, source_id: str, keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Read the arrays with the stored `keys`."""
    with _open_measurements(dataset, source_id) as file:
        return {key: file.get_tensor(key) for key in keys}


def read_measurement_version(dataset: DatasetDirectory, source_id: str) -> int:
    """Read the `MEASUREMENT_VERSION` with which `source_id` was measured."""
    with _open_measurements(dataset, source_id) as file:
        return _get_version(file)


def get_current_version() -> int:
    """Return the version with which new measurements are stored."""
    return MEASUREMENT_VERSION


def is_outdated(version: int) -> bool:
    """Return whether `version` precedes `MEASUREMENT_VERSION`."""
    return version < MEASUREMENT_VERSION


def write_tombstone_fingerprint(dataset: DatasetDirectory, source_id: str) -> None:
    """Keep the fingerprint of a source that is being removed, and nothing that shows the person."""
    empty_arrays = {"pose_times": np.zeros(0), _STORED_KEYS["torso_colors"]: np.zeros((0, 3))}
    write_arrays(
        dataset,
        EXCLUDED_VIDEO_ID_PREFIX + source_id,
        read_arrays(dataset, source_id, ["fingerprint"]) | empty_arrays,
    )


def list_measured_sources(dataset: DatasetDirectory) -> set[str]:
    """List the ids that have measurements of any version, including those with `EXCLUDED_VIDEO_ID_PREFIX`."""
    names = list_file_names(dataset.measurements_directory)
    return {name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)}


def read_failures(dataset: DatasetDirectory) -> dict[str, str]:
    """Read the reason for each source that could not be measured."""
    directory = dataset.measurements_directory
    return {
        name.removesuffix(_FAILURE_SUFFIX): read_json(directory / name)["reason"]
        for name in list_file_names(directory)
        if name.endswith(_FAILURE_SUFFIX)
    }


def write_failure(dataset: DatasetDirectory, source_id: str, reason: str) -> None:
    """Record that `source_id` cannot be measured, so that only `--retry-failed` tries it again."""
    write_json(_get_failure_path(dataset, source_id), {"reason": reason})


def delete_failure(dataset: DatasetDirectory, source_id: str) -> None:
    """Delete the failure record of `source_id`, if there is one."""
    _get_failure_path(dataset, source_id).unlink(missing_ok=True)


def get_measurements_path(dataset: DatasetDirectory, source_id: str) -> Path:
    """Return the path of the measurements of `source_id`."""
    return dataset.measurements_directory / f"{source_id}{_SUFFIX}"


def _get_failure_path(dataset: DatasetDirectory, source_id: str) -> Path:
    return dataset.measurements_directory / f"{source_id}{_FAILURE_SUFFIX}"


@contextmanager
def _open_measurements(dataset: DatasetDirectory, source_id: str) -> Iterator[Any]:
    path = get_measurements_path(dataset, source_id)
    require(path.exists(), f"{path} is missing; run `tiktok3k ingest` again")
    with (
        wrap_parse_errors(path, "delete it and run `tiktok3k ingest` again"),
        safe_open(path, "numpy") as file,
    ):
        check_format_version(int(file.metadata()["format_version"]), path)
        yield file


def _get_version(file: Any) -> int:
    return int(file.metadata().get("measurement_version", 1))  # absent in release 0.1.0
