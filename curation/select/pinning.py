"""Pins clips: preserves their time span and crop when a new version of this program analyzes a video again.

A clip's id depends on its span, and annotations, features, exports and snapshots depend on the id.

A source is an input video, and the catalog is the dataset's table of clips. A kept clip is one that passed
the dataset's filter rules and review. `long_share` is the fraction of time spans longer than `max_seconds`
that are not split into shorter clips.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.storage.atomic import list_file_names, read_json, write_json

_CROP_COLUMNS = ("crop_x", "crop_y", "width", "height")


class PinnedClip(NamedTuple):
    """A clip that an earlier version kept."""

    start_s: float
    end_s: float
    crop: list[int]
    """The x, y, width and height in pixels."""
    is_approved: bool
    """Whether a reviewer kept it. Any other clip is unpinned if a cut or a fade is found in it."""


def pin_kept_clips(
    dataset: DatasetDirectory, source_ids: Collection[str], output: DatasetDirectory | None = None
) -> None:
    """Record the clips of `source_ids` that the catalog keeps, in `output` or else in `dataset`."""
    if not source_ids or not catalog.has_catalog(dataset):
        return
    rules, clips = catalog.read_stored_rules(dataset), defaultdict(list)
    columns = ["source_id", "start_s", "end_s", "kept", "approved", *_CROP_COLUMNS]
    for row in catalog.read_clips(dataset, columns).to_pylist():
        if row["kept"] and row["source_id"] in source_ids:
            crop = [row[name] for name in _CROP_COLUMNS]
            clips[row["source_id"]].append(
                PinnedClip(row["start_s"], row["end_s"], crop, bool(row["approved"]))
            )
    suffix = _format_suffix(rules["max_seconds"], rules["long_share"])
    for source_id, pinned_clips in clips.items():
        write_json((output or dataset).measurements_directory / (source_id + suffix), pinned_clips)


def list_pin_files(dataset: DatasetDirectory, max_seconds: float, long_share: float) -> dict[str, str]:
    """Return file names by source id. Clips stay pinned only under the rules with which they were split."""
    suffix = _format_suffix(max_seconds, long_share)
    names = list_file_names(dataset.measurements_directory)
    return {name.removesuffix(suffix): name for name in names if name.endswith(suffix)}


def read_pinned_clips(dataset: DatasetDirectory, file_name: str | None) -> list[PinnedClip]:
    """Read a file that `list_pin_files` returned, or return no clips for None."""
    if file_name is None:
        return []
    return [PinnedClip(*clip) for clip in read_json(dataset.measurements_directory / file_name)]


def _format_suffix(max_seconds: float, long_share: float) -> str:
    return f".pinned-{max_seconds:g}-{long_share:g}.json"
