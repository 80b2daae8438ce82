"""A manifest (a CSV of videos, time spans and crops) from which `tiktok3k ingest` rebuilds the clips.

It has no pixels. A clip's source is the video that it was cut from, and its provenance is that video's
metadata.
"""

import os
from contextlib import suppress
from typing import Any

from tiktok3k.dataset.layout import WHOLE_SOURCE_CROP
from tiktok3k.errors import Tiktok3kError
from tiktok3k_app.export.base import Exporter
from tiktok3k_app.export.clip import ExportedClip

_OMITTED_PROVENANCE_KEYS = ("input", "link", "source_id", "playlist")
"""`url` replaces the first two, and `ingest` derives the others."""


def build_manifest_row(clip: ExportedClip) -> dict[str, Any]:
    """Return the clip's manifest row. The `url` of a local source is its path relative to the manifest."""
    row, source, provenance = clip.row, clip.source, clip.provenance
    url: str | None
    if source["file"]:
        path = clip.dataset.root / source["file_from_dataset"]
        with suppress(Tiktok3kError):  # a missing file is still listed
            path = clip.source_path
        url = os.path.relpath(path, clip.output_directory.resolve())
    else:
        url = provenance.get("link") or provenance.get("input")
    # An unfiltered clip is a whole video, from `ingest --no-filter`.
    return {
        "url": url,
        "start": f"{row['start_s']:.6f}",
        "end": f"{row['end_s']:.6f}",
        "crop": WHOLE_SOURCE_CROP
        if clip.is_unfiltered
        else "{crop_x} {crop_y} {width} {height}".format(**row),
        "split": row["split"],
        "clip_id": row["clip_id"],
        "frames": row["frames"],
        "sha256": source["file_sha256"],
        **{key: value for key, value in provenance.items() if key not in _OMITTED_PROVENANCE_KEYS},
    }


RELEASE = Exporter(
    name="release",
    requires_annotations=False,
    build_metadata_row=build_manifest_row,
    table_name="manifest.csv",
)
