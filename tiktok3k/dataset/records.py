"""The row types of a dataset's tables of sources and clips.

A source is an input video, and a manifest is the user's table of them. The catalog is these two tables. A
reader that selects columns gets rows with only those keys.
"""

from typing import Literal, TypedDict

SourceStatus = Literal["ok", "failed", "pending", "removed"]
"""A pending source is not downloaded or analyzed yet, and a rerun tries it again."""


class SourceRow(TypedDict, total=False):
    """A row of `catalog/sources.parquet`. A manifest's other columns follow these, as strings."""

    source_id: str
    input: str
    """The URL or path as it was written, without secrets."""
    status: SourceStatus
    reason: str | None
    """Explains `status`."""
    transitions: list[list[float]] | None
    """The [start_s, end_s] of each cut or fade. Both are equal for a hard cut."""
    duration_s: float | None
    start_s: float | None
    end_s: float | None
    asked_split: str | None
    """The split that the manifest requests."""
    split: str | None
    released_crop: str | None
    """A fixed crop: "x y width height" from a published dataset's manifest, or "whole" with `--no-filter`."""
    file: str | None
    """The absolute path of a local file; None for a download."""
    file_from_dataset: str
    """The path relative to the dataset. This and the next two are None until the file exists."""
    file_bytes: int
    file_sha256: str
    creator: str | None
    license: str | None
    consent: str | None
    """Whether the filmed person permits the use of the video."""
    genre: str | None
    caption: str | None
    title: str | None
    link: str | None


class ClipRow(TypedDict, total=False):
    """A row of `catalog/clips.parquet`: one segment (time range) of a source, kept as a clip or rejected.

    `framing`, the scores and `track` are None for a segment that no filter could pass, such as a fade.
    Each custom label of `--tag` adds the columns `NAME` and `NAME_confidence`.
    """

    clip_id: str
    source_id: str
    start_s: float
    end_s: float
    """Exclusive."""
    frames: int
    fps: float
    width: int
    height: int
    crop_x: int
    crop_y: int
    """These four are the frame without letterbox borders, in pixels, after the rotation tag is applied."""
    framing: str
    """How much of the body is visible: full, knees, upper or face."""
    quality: float
    """Combines the image and motion scores, to rank clips."""
    motion: float
    """The movement of the limbs along the spine, in torso lengths."""
    person_score: float
    """The median confidence of the person detector."""
    dancer_height: float
    """As a fraction of the frame height."""
    sharpness: float
    brightness: float
    camera_motion: float
    text_on_dancer: float
    text_in_picture: float
    """This and the previous are the fractions of the frame and of the dancer under text overlays."""
    dance_score: float | None
    """From 0 to 1: dance, as opposed to exercise, sport or another activity."""
    real_score: float | None
    """From 0 to 1: a real person, as opposed to a cartoon or a rendering."""
    genre: str | None
    setting: str | None
    """indoor, outdoor, studio or stage. These four are None for a source ingested by release 0.1.0."""
    camera: str | None
    """static or moving. None in front of a plain backdrop, and for a source ingested by release 0.1.0."""
    genre_confidence: float | None
    setting_confidence: float | None
    camera_confidence: float | None
    """These three are from 0 to 1, and 1 for a manifest's value."""
    track: list[float]
    """The dancer's bounding boxes, as a flattened [box_count, 5]: time_s, left, top, right and bottom."""
    kept: bool
    """Whether it passed the filter rules and human review."""
    reasons: list[str]
    """Why the segment was rejected."""
    approved: bool
    """Whether it is exempt from the quality thresholds, as after a review."""
    duplicate_of: str | None
    split: str | None
    source_row: int
    """The index of the clip's row in `sources.parquet`."""
    provenance: str
    """The source's metadata, such as creator and license, as a JSON object."""
    caption: str | None
    """The manifest's caption, or else a generated one. None in a catalog that release 0.1.0 wrote."""
    caption_origin: Literal["manifest", "model", "tags"] | None
