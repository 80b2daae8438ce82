"""Runs an `Exporter` over the selected clips, writing only the files that are missing or outdated.

The marker is a JSON file that identifies an export by its dataset, format and options. A window is `--frames`
consecutive frames of a clip, and a bucket is an output size. A clip's source is the video that it was cut
from, and its sample is its stored frames and annotations. A snapshot is a saved list of clips.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

from annotate.jobs.plan import AnnotationPlan
from tiktok3k.cluster.ray_session import get_cpu_count
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.usage import (
    EXPORT_MARKER,
    EXPORT_TABLES,
    delete_stale_export_files,
    purge_exports,
    record_usage,
)
from tiktok3k.diagnostics.progress import create_progress_bar
from tiktok3k.errors import require
from tiktok3k.options import format_flag_name
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.shards.windows import parse_buckets
from tiktok3k.storage.atomic import (
    list_file_names,
    read_json,
    reserve_temporary_path,
    write_json,
)
from tiktok3k.storage.csv_io import write_csv
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.storage.output_directory import OutputDirectory
from tiktok3k_app.export.base import CLIPS_DIRECTORY, DEFAULT_VERSION, Exporter, ExportFile
from tiktok3k_app.export.clip import ExportedClip
from tiktok3k_app.export.options import ExportOptions
from tiktok3k_app.export.selection import list_exported_clips

_UNRECORDED_CLIP_PATTERN = re.compile(r"[0-9a-f]{16}(\.mp4|\.json)?")
"""Matches the clips of an export of release 0.1.0, which kept no records."""


class _FileRecord(TypedDict):
    """The metadata that the output directory stores for a file."""

    key: str
    """A hash of every input that determines the file's content."""
    clips: dict[str, str]
    """The source id by clip id, which `purge_exports` reads."""


def write_export(
    dataset: DatasetDirectory,
    exporter: Exporter,
    output_directory: Path,
    options: ExportOptions = ExportOptions(),
    *,
    overwrite: bool = False,
    worker_count: int | None = None,
) -> list[ExportedClip]:
    """Synchronize the export in `output_directory` with `dataset`, and return its clips or windows."""
    _validate_options(dataset, exporter, options)
    plan = AnnotationPlan(dataset)  # lists the clips that passed the filters, and which are annotated
    output = OutputDirectory(output_directory, overwrite)
    clips = list_exported_clips(plan, exporter, output_directory, options)
    marker, marker_path = _build_marker(dataset, exporter, options), output_directory / EXPORT_MARKER
    stored_marker = read_json(marker_path) if marker_path.exists() else None
    require(clips or stored_marker == marker, _format_no_clips_message(dataset, options))
    require(
        stored_marker == marker or overwrite or not list_file_names(output_directory),
        f"{output_directory} holds {_format_marker_difference(stored_marker, marker)}; "
        "choose another --out, or add --overwrite",
    )

    files = _list_files(exporter, clips)
    # `plan.revisions` identifies the weights of the annotating model.
    records = {file.name: _build_file_record(file, exporter, plan.revisions) for file in files}
    stored_records = output.read_metadata()
    outdated_files = [
        file
        for file in files
        if stored_records.get(file.name) != records[file.name] or not (output_directory / file.name).exists()
    ]
    obsolete_names = set(stored_records) - {*records, exporter.table_name}
    if stored_marker not in (None, marker):
        obsolete_names |= _list_unrecorded_clips(output_directory) - {*records}
    output.require_replaceable(
        [*(file.name for file in outdated_files), *sorted(obsolete_names), exporter.table_name]
    )

    record_usage(dataset, "export", output_directory, (clip.row["source_id"] for clip in clips))
    for name in obsolete_names:
        output.delete_entry(name)
    write_json(marker_path, marker)
    delete_stale_export_files(output_directory)
    try:
        # The longest files start first, which balances the threads.
        outdated_files.sort(key=lambda file: -sum(clip.row["frames"] for clip in file.clips))
        with ThreadPoolExecutor(worker_count or get_cpu_count()) as executor:
            results = executor.map(lambda file: _write_file(output, file, records[file.name]), outdated_files)
            list(
                create_progress_bar(results, description="Exporting", unit="file", total=len(outdated_files))
            )
        with output.write_entry(exporter.table_name, clips=_get_source_ids(clips)) as path:
            write_csv(path, [_build_table_row(clip) for clip in _iter_copies(clips)])
    finally:
        # A source may have been withdrawn meanwhile: removed, or found to lack consent or show a minor.
        purge_exports(dataset, Exclusions.from_dataset(dataset).withdrawn_sources)
    require(clips, f"{_format_no_clips_message(dataset, options)}, so {output_directory} is now empty")
    return clips


def _validate_options(dataset: DatasetDirectory, exporter: Exporter, options: ExportOptions) -> None:
    require(
        exporter.table_name in EXPORT_TABLES,  # `remove` deletes rows only from these
        f"the table_name of the exporter {exporter.name!r} must be one of {', '.join(EXPORT_TABLES)}, "
        f"got {exporter.table_name!r}",
    )
    unsupported_options = {
        **({} if exporter.supports_resampling else options.window_options),
        **({} if exporter.pose_style else options.pose_options),
    }
    # An annotation set is one model's annotations, selected by `--annotations`.
    if dataset.annotation_set and not exporter.requires_annotations:
        unsupported_options["annotations"] = dataset.annotation_set
    require(
        not unsupported_options,
        f"--format {exporter.name} does not take {', '.join(map(format_flag_name, unsupported_options))}",
    )
    buckets = [] if options.buckets is None else parse_buckets(options.buckets)
    require(
        all(side % exporter.size_multiple == 0 for bucket in buckets for side in bucket),
        f"the sides of --buckets must be multiples of {exporter.size_multiple} for --format {exporter.name}, "
        f"got {options.buckets}",
    )


def _build_marker(dataset: DatasetDirectory, exporter: Exporter, options: ExportOptions) -> dict[str, Any]:
    """Return what identifies an export. A run with another identity needs `--overwrite`."""
    selection = {"where": options.where, "annotations": dataset.annotation_set, "snapshot": dataset.snapshot}
    return {
        "dataset": dataset.read_id(),
        "format": exporter.name,
        "split": options.split,
        **{name: value for name, value in selection.items() if value is not None},
        **options.window_options,
        **options.pose_options,
    }


def _format_marker_difference(stored_marker: Mapping[str, Any] | None, marker: Mapping[str, Any]) -> str:
    if stored_marker is None:
        return "other files"
    if stored_marker.get("dataset") != marker["dataset"]:
        return "an export of another dataset"
    differences = [
        f"no {format_flag_name(name)}"
        if stored_value is None
        else f"{format_flag_name(name)} {stored_value!r}"
        for name in {**stored_marker, **marker}
        if (stored_value := stored_marker.get(name)) != marker.get(name)
    ]
    return f"an export with {' and '.join(differences)}"


def _format_no_clips_message(dataset: DatasetDirectory, options: ExportOptions) -> str:
    conditions = [
        f" in the snapshot {dataset.snapshot}" if dataset.snapshot else "",
        f" that match --where {options.where!r}" if options.where else "",
        f" as long as --frames {options.frames}" if options.frames else "",
    ]
    return f"{dataset} has no kept {f'{options.split} ' if options.split else ''}clips{''.join(conditions)}"


def _list_files(exporter: Exporter, clips: Sequence[ExportedClip]) -> list[ExportFile]:
    """List every file of the export but its table."""

    def write_clip(file_clips: Iterator[ExportedClip], path: Path) -> None:
        assert exporter.write_clip
        exporter.write_clip(next(file_clips), path)

    files = [
        ExportFile(name=clip.file_name, write=write_clip, clips=[clip]) for clip in clips if clip.file_name
    ]
    names = {EXPORT_MARKER, *EXPORT_TABLES, *(file.name for file in files)}
    for file in exporter.list_extra_files(clips) if exporter.list_extra_files and clips else ():
        path = PurePosixPath(file.name)
        require(
            path.parts and not path.is_absolute() and ".." not in path.parts and str(path) not in names,
            f"ExportFile.name must be a unique path inside the export, got {file.name!r}",
        )
        names.add(str(path))
        files.append(file)
    return files


def _write_file(output: OutputDirectory, file: ExportFile, record: _FileRecord) -> None:
    # Libraries choose a file format by the suffix, so the path has the final base name. Other files are
    # deleted with the staging directory, because `remove` would have no record of them.
    with reserve_temporary_path(output.root / CLIPS_DIRECTORY) as staging_directory:
        staging_directory.mkdir()
        path = staging_directory / PurePosixPath(file.name).name
        file.write(_iter_copies(file.clips), path)
        require(path.exists(), f"the exporter did not create its path, {path.name}")
        with output.write_entry(file.name, **record) as temporary_path:
            path.rename(temporary_path)


def _iter_copies(clips: Sequence[ExportedClip]) -> Iterator[ExportedClip]:
    """Yield a copy of each clip, so that the sample and keypoints that it caches are freed after use."""
    return (replace(clip) for clip in clips)


def _build_table_row(clip: ExportedClip) -> dict[str, Any]:
    row, clip_id = dict(clip.exporter.build_metadata_row(clip)), clip.row["clip_id"]
    if any(clip_id in str(value) for value in row.values()):
        return row
    return {**row, "clip_id": clip_id}  # `remove` finds a row by its clip id


def _get_source_ids(clips: Sequence[ExportedClip]) -> dict[str, str]:
    return {clip.row["clip_id"]: clip.row["source_id"] for clip in clips}


def _build_file_record(file: ExportFile, exporter: Exporter, weight_revisions: object) -> _FileRecord:
    """Exports store the `key`, so a change to its derivation makes all of them outdated."""
    inputs = [value for clip in file.clips for value in _list_clip_inputs(clip, weight_revisions)]
    if exporter.version != DEFAULT_VERSION:
        inputs.append({"version": exporter.version})
    if file.inputs is not None:
        inputs.append(file.inputs)
    return {"key": compute_short_hash(exporter.name, inputs), "clips": _get_source_ids(file.clips)}


def _list_clip_inputs(clip: ExportedClip, weight_revisions: object) -> list[object]:
    row: Mapping[str, Any] = clip.row
    exporter, columns = clip.exporter, clip.exporter.cache_key_columns
    if columns is None:
        columns = tuple(sorted(row.keys() - {"source_row"}))  # it shifts when another source is removed
    unknown_columns = sorted(set(columns) - row.keys())
    require(
        not unknown_columns,
        f"the cache_key_columns of the exporter {exporter.name!r} are not in the catalog: {unknown_columns}",
    )
    inputs: list[object] = [clip.sample_key, weight_revisions] if exporter.requires_annotations else []
    inputs += [row[column] for column in columns]
    if clip.options.buckets and not exporter.requires_annotations:
        inputs.append(row["track"])  # the dancer's boxes position the crop
    if output_options := clip.options.window_options | clip.options.pose_options:
        inputs.append(output_options)
    return inputs


def _list_unrecorded_clips(output_directory: Path) -> set[str]:
    names = filter(_UNRECORDED_CLIP_PATTERN.fullmatch, list_file_names(output_directory / CLIPS_DIRECTORY))
    return {f"{CLIPS_DIRECTORY}/{name}" for name in names}
