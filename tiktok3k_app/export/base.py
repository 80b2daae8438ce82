"""The exporter plugin interface and its registry.

A plugin writes one clip at a time, and is selected with `--format package.module:BOXES`:

    def write_boxes(clip: ExportedClip, path: Path) -> None:
        path.write_text(json.dumps(clip.row["track"]))  # the dancer's bounding boxes

    BOXES = Exporter(name="boxes", suffix=".json", write_clip=write_boxes)

`write_export` omits removed, unconsented and rejected clips, protects edited files, skips up-to-date clips,
and records the files for `tiktok3k remove`. A clip's sample is its stored frames and annotations, and its
provenance is the metadata of its video, such as creator and license. A window is `--frames` consecutive
frames of a clip.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tiktok3k.errors import require
from tiktok3k.registry import Registry
from tiktok3k_app.export.options import PoseStyleName, Split

if TYPE_CHECKING:
    from tiktok3k_app.export.clip import ExportedClip

CLIPS_DIRECTORY = "clips"
DEFAULT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ExportFile:
    """A file or directory of an export."""

    name: str
    """The POSIX path relative to the output directory."""
    write: Callable[..., object]
    """Called as `write(clips, path)`, where `clips` is an iterator and `path` is as for `write_clip`."""
    clips: Sequence[ExportedClip] = ()
    """The clips whose data it contains. It is rewritten if one changes, and deleted if one is removed."""
    inputs: object = None
    """Any other JSON value that its content depends on."""


def build_window_columns(clip: ExportedClip) -> dict[str, Any]:
    """Return the table columns that describe the output's frames."""
    return {
        "start_frame": clip.frame_indices[0],
        "frames": len(clip.frame_indices),
        "fps": clip.fps,
        **clip.size._asdict(),
    }


def build_default_metadata_row(clip: ExportedClip) -> dict[str, Any]:
    """Return the clip's `file_name` if it has one, its `clip_id`, `split`, provenance and `caption`."""
    columns: dict[str, Any] = {"file_name": clip.file_name} if clip.file_name else {}
    columns |= {"clip_id": clip.row["clip_id"], "split": clip.row["split"]}
    if clip.options.window_options:
        columns |= build_window_columns(clip)
    provenance = clip.provenance | ({"caption": clip.caption} if clip.caption else {})
    return columns | {name: value for name, value in provenance.items() if name not in columns}


@dataclass(frozen=True, kw_only=True)
class Exporter:
    """An export format: `clips/NAME{suffix}` for each clip, and a CSV table with one row per clip."""

    name: str
    """Identifies the format in an export's records, and names the default output directory."""
    suffix: str = ""
    """Such as ".json" or ".{split}.tar"; empty for a directory."""
    write_clip: Callable[[ExportedClip, Path], object] | None = None
    """Creates a file or a directory at the path, which is temporary but has the final base name. Anything
    written next to that path is discarded. Calls run concurrently on threads. None for a table-only format.
    """
    list_extra_files: Callable[[Sequence[ExportedClip]], Iterable[ExportFile]] | None = None
    """Lists the files outside `clips/`, such as an index of all clips."""
    version: int = DEFAULT_VERSION
    """Increment it when the output changes, so that a rerun writes every file again."""
    requires_annotations: bool = True
    """If True, the selected clips must be annotated, and those whose annotation failed are omitted."""
    cache_key_columns: tuple[str, ...] | None = None
    """The columns of `ExportedClip.row` that `write_clip` reads; None for all. A rerun writes a clip again
    if one of them, or its sample, has changed.
    """
    build_metadata_row: Callable[[ExportedClip], Mapping[str, Any]] = build_default_metadata_row
    """`remove` finds a row by its clip id, so a `clip_id` column is added to a row without one."""
    table_name: Literal["metadata.csv", "manifest.csv"] = "metadata.csv"
    default_split: Split | None = None
    """The split to export without `--split`; None for all."""
    default_caption: str | None = None
    """The `caption` of a clip that has none. Using it logs a warning."""
    supports_resampling: bool = False
    """Whether the format takes `--fps`, `--frames` and `--buckets`, which resample, cut and resize clips."""
    size_multiple: int = 2
    """Both sides of `ExportedClip.size` are multiples of this."""
    pose_style: PoseStyleName | None = None
    """The default of `--pose-style`; None if the format has no pose images."""

    def __post_init__(self) -> None:
        require(
            re.fullmatch(r"\w[\w.-]*", self.name),
            f"Exporter.name must consist of letters, digits, '_', '.' and '-', got {self.name!r}",
        )
        require(
            re.fullmatch(r"(\.([\w.-]|\{split\})+)?", self.suffix),
            f"Exporter.suffix must be empty or a file extension such as '.json', got {self.suffix!r}",
        )


EXPORTERS = Registry(
    "exporter",
    Exporter,
    "tiktok3k.exporters",
    {
        "clips": "tiktok3k_app.export.formats.clips:CLIPS",
        "champ": "tiktok3k_app.export.formats.champ:CHAMP",
        "diffsynth": "tiktok3k_app.export.formats.wan:DIFFSYNTH",
        "wan-animate": "tiktok3k_app.export.formats.wan:WAN_ANIMATE",
        "coco": "tiktok3k_app.export.formats.coco:COCO",
        "openpose": "tiktok3k_app.export.formats.openpose:OPENPOSE",
        "huggingface": "tiktok3k_app.export.formats.huggingface:HUGGINGFACE",
        "release": "tiktok3k_app.export.formats.release:RELEASE",
    },
)
