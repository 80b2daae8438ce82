"""The options of a dataset export, apart from its format and its output directory."""

from dataclasses import dataclass
from typing import Literal

from tiktok3k.errors import require

Split = Literal["train", "val", "test"]
PoseStyleName = Literal["dwpose", "wan-animate"]
_MIN_FPS, _MAX_FPS = 1, 120


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The flags of `tiktok3k export` with the same names, which `run_export` documents."""

    split: Split | None = None
    where: str | None = None
    """An SQL expression that filters the clips."""
    fps: float | None = None
    frames: int | None = None
    """Cut each clip into windows of this many frames."""
    buckets: str | None = None
    """The output sizes, of which each clip gets the one with the nearest aspect ratio."""
    pose_style: PoseStyleName | None = None
    """Draw skeleton images as the pose estimator DWPose does, or as the video model Wan-Animate does."""
    weight_by_confidence: bool = False

    def __post_init__(self) -> None:
        require(
            self.fps is None or _MIN_FPS <= self.fps <= _MAX_FPS,
            f"--fps must be between {_MIN_FPS} and {_MAX_FPS}, got {self.fps}",
        )
        require(self.frames is None or self.frames >= 1, f"--frames must be at least 1, got {self.frames}")

    @property
    def window_options(self) -> dict[str, object]:
        """The options that are set, of those that select frames and sizes."""
        options = {"fps": self.fps and float(self.fps), "frames": self.frames, "buckets": self.buckets}
        return {name: value for name, value in options.items() if value is not None}

    @property
    def pose_options(self) -> dict[str, object]:
        """The options that are set, of those that affect pose images."""
        options = {"pose_style": self.pose_style, "weight_by_confidence": self.weight_by_confidence}
        return {name: value for name, value in options.items() if value}
