"""The names of a sample's members, and the fields of its JSON member.

A sample is one annotated clip in a shard (a WebDataset tar file), and its members are its files. Its source
is the video that it was cut from.
"""

from typing import Any, Final, TypedDict

from tiktok3k.body.annotations import MAP_NAMES

RGB = "rgb"
SKELETON, SEG, DEPTH, NORMAL = MAP_NAMES
"""The smoothed keypoints, the body-part segmentation, the depth and the surface normals."""
SKELETON_RAW = "skeleton_raw"
"""The keypoints before temporal smoothing."""
DEPTH_RANGE = "depth_range"
"""Each frame's near and far depth: the minimum and the maximum over the dancer's pixels."""

ARRAY_NAMES = (SKELETON, SKELETON_RAW, DEPTH_RANGE)
"""The float32 arrays of every sample, each with one row per frame."""
METADATA_MEMBER = "json"
SAMPLE_KEY_FIELD: Final = "annotation"
"""The field of the JSON member that holds the sample's unique key."""
VIDEO_SUFFIX = ".mp4"
ARRAY_SUFFIX = ".npy"

DEPTH_LEVELS = 1023
"""The stored value of a frame's far depth. Its near depth is stored as 0."""
MIN_DEPTH_RANGE = 1e-9
"""The lower bound of `far - near` as a divisor."""


class SampleMetadata(TypedDict, total=False):
    """The JSON member of a sample. Only a sample in a shard has the last three keys."""

    format_version: int
    clip_id: str
    source_id: str
    annotator: dict[str, Any]
    """The name and settings of the model that annotated the clip."""
    start_s: float
    end_s: float
    source_window: list[int]
    """The x, y, width and height of the crop, in pixels of the source as a player shows it."""
    quality: dict[str, float]
    """Metrics of the annotations, by name."""
    frames: int
    fps: float
    width: int
    height: int
    videos: list[str]
    """The names of the video members, without their suffix."""
    annotation: str
    """The sample's unique key."""
    split: str
    provenance: dict[str, Any]
    """The source's metadata, such as its creator and license."""


def get_video_member(name: str) -> str:
    """Return the member name of the video `name`, such as `rgb.mp4`."""
    return name + VIDEO_SUFFIX


def get_array_member(name: str) -> str:
    """Return the member name of the array `name`, such as `skeleton.npy`."""
    return name + ARRAY_SUFFIX
