"""`tiktok3k export`: writes a dataset's clips in the formats of other tools.

A kept clip is one that passed the dataset's filter rules and review. The catalog is the table of clips, and a
snapshot is a saved copy of it. An annotation set is one model's annotations. A manifest is a CSV file of
videos.
"""

from pathlib import Path
from typing import Annotated

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import require
from tiktok3k.formatting import format_count
from tiktok3k.options import group_flag, require_in_range
from tiktok3k_app.export.base import EXPORTERS
from tiktok3k_app.export.options import ExportOptions, PoseStyleName, Split


def run_export(
    dataset: Path,
    /,
    *,
    format: str = "clips",
    out: Path | None = None,
    split: Annotated[Split | None, group_flag("Clips")] = None,
    where: Annotated[str | None, group_flag("Clips")] = None,
    annotations: Annotated[str | None, group_flag("Clips")] = None,
    snapshot: Annotated[str | None, group_flag("Clips")] = None,
    fps: Annotated[float | None, group_flag("Frames")] = None,
    frames: Annotated[int | None, group_flag("Frames")] = None,
    buckets: Annotated[str | None, group_flag("Frames")] = None,
    pose_style: Annotated[PoseStyleName | None, group_flag("Frames")] = None,
    weight_by_confidence: Annotated[bool, group_flag("Frames")] = False,
    workers: int | None = None,
    overwrite: bool = False,
) -> None:
    """Export the kept clips in a format that other tools read. Up-to-date files are skipped.

    Args:
        dataset: The dataset directory.
        format: `clips` writes mp4 files with audio. `champ`, `diffsynth` and `wan-animate` write those
            trainers' layouts. `coco` and `openpose` write keypoints. `huggingface` writes a dataset
            repository to upload. `release` writes a manifest from which `ingest` rebuilds the clips.
            A plugin is selected by its name, or as `package.module:Name`.
        out: The output directory; export/FORMAT by default.
        split: Export only this split. The trainers' layouts default to `train`.
        where: Export only the clips for which this SQL expression over the catalog's columns is true,
            such as "quality > 0.5 AND creator = 'ada'".
        annotations: The name of the annotation set to read; omit it for the default set.
        snapshot: Export the clips and splits of this snapshot instead of the current catalog's.
        fps: Resample to this frame rate, by the nearest frame. Each clip keeps its own by default.
        frames: Cut each clip into consecutive windows of this many frames. The remainder is dropped.
        buckets: Crop and scale each clip to the size with the nearest aspect ratio: `480p`, `720p`, or
            heights and widths such as 832x480,480x832.
        pose_style: How pose images are drawn. The default is what the format's model was trained on.
        weight_by_confidence: Dim each point and limb of a pose image by its confidence.
        workers: The number of files to write at once; the number of CPUs by default.
        overwrite: Replace a different export in --out, and files that were edited.
    """
    from curation.catalog_builder import apply_pending_review_decisions
    from tiktok3k_app.export.runner import write_export

    exporter = EXPORTERS.load_plugin(format)
    options = ExportOptions(
        split=split or exporter.default_split,
        where=where,
        fps=fps,
        frames=frames,
        buckets=buckets,
        pose_style=pose_style,
        weight_by_confidence=weight_by_confidence,
    )
    require_in_range(1, workers=workers)
    dataset_directory, output_directory = (
        DatasetDirectory.from_path(dataset),
        out or Path("export", exporter.name),
    )
    require(
        not output_directory.resolve().is_relative_to(dataset_directory.root),
        f"--out must lie outside the dataset {dataset}, or `remove` would not find the export; "
        f"got {output_directory}",
    )
    view = dataset_directory.select_annotation_set(annotations).select_snapshot(snapshot)
    apply_pending_review_decisions(dataset_directory)
    clips = write_export(view, exporter, output_directory, options, overwrite=overwrite, worker_count=workers)
    clip_count = format_count(len({clip.row["clip_id"] for clip in clips}), "clip")
    window_count = f"{format_count(len(clips), 'window')} of " if frames else ""
    print(f"Wrote {window_count}{clip_count} to {output_directory}")
