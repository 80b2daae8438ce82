"""The row type of a segment: a time span of a source (an input video), which is a candidate clip.

The catalog is the dataset's table of segments. The manifest is the user's list of inputs.
"""

from curation.select.rule_plugins import RuleInput


class Segment(RuleInput, total=False):
    """A catalog row with the columns that are used only while `select` keeps or rejects segments."""

    frame_reason: str
    """The rejection reason of its frames, which no threshold can change; "" for a segment with scores."""
    span_index: int
    """Among the manifest rows of its source, the first whose time span contains it."""
    parent_clip_id: str | None
    """For a segment that is split at `max_seconds`, and for each of its parts, that segment's id."""
    scene_hash: int | None
    """Segments from one camera position tend to have the same one."""
    embedding: bytes | None
    """Its image embedding, quantized to int8 by `encode_embedding`."""
    start_frame: int
    end_frame: int
    """These two are indices of its source's frames. The end is exclusive."""
    pose_activity: bytes | None
    """float64 [2, pose_count]: each pose's motion score and limb speed. None unless it may be split."""
    cache_key: str
    """Everything besides `max_seconds` that determines the segments of its source."""
    cache_index: int
    """Its row in the table of cached segments, `SegmentData.table`."""
    is_released: bool
    """Whether its manifest row gives its exact span and crop, as `export --format release` writes them."""


def get_duration_s(segment: Segment) -> float:
    """Return the duration of `segment` in seconds."""
    return segment["end_s"] - segment["start_s"]
