"""Caches the version of each measurements file, so that selecting clips does not open every file.

A source is an input video, and its measurements are the per-frame analysis that `ingest` stores for it. They
are outdated if they were stored with an earlier `MEASUREMENT_VERSION`.
"""

from contextlib import suppress

from curation.measure.measurements import (
    EXCLUDED_VIDEO_ID_PREFIX,
    get_measurements_path,
    is_outdated,
    list_measured_sources,
    read_measurement_version,
)
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow
from tiktok3k.errors import CorruptDataError, Tiktok3kError
from tiktok3k.storage.atomic import read_json, write_json

OUTDATED_REASON = (
    "its measurements are outdated, and its clips stay until `tiktok3k ingest` measures it again"
)
"""The start of the `reason` of a source that is `pending` (to be retried) because it is outdated."""

_CACHE_FILE = "measurement_versions.json"


def read_measurement_versions(dataset: DatasetDirectory) -> dict[str, int]:
    """Return the version of each readable measurements file, by source id.

    Ids with `EXCLUDED_VIDEO_ID_PREFIX` are omitted: their videos are not in the dataset, and cannot be
    measured again.
    """
    path = dataset.catalog_directory / _CACHE_FILE  # beside the table of clips
    cached: dict[str, dict[str, int]] = {"versions": {}, "mtimes_ns": {}}
    with suppress(FileNotFoundError, CorruptDataError):
        cached = read_json(path)
    versions, mtimes_ns = {}, {}
    for source_id in list_measured_sources(dataset):
        version = cached["versions"].get(source_id)
        if version is not None and not is_outdated(version):  # a file's version never decreases
            versions[source_id] = version
        elif not source_id.startswith(EXCLUDED_VIDEO_ID_PREFIX):
            with suppress(FileNotFoundError, Tiktok3kError):  # the reader of its arrays reports the error
                mtime_ns = get_measurements_path(dataset, source_id).stat().st_mtime_ns
                if version is None or mtime_ns != cached["mtimes_ns"].get(source_id):
                    version = read_measurement_version(dataset, source_id)
                versions[source_id] = version
                if is_outdated(version):
                    mtimes_ns[source_id] = mtime_ns
    if (current := {"versions": versions, "mtimes_ns": mtimes_ns}) != cached:
        with suppress(OSError):  # `status` also works on a read-only dataset
            write_json(path, current)
    return versions


def list_outdated_sources(dataset: DatasetDirectory) -> set[str]:
    """List the sources that were measured with an earlier `MEASUREMENT_VERSION`."""
    versions = read_measurement_versions(dataset)
    return {source_id for source_id, version in versions.items() if is_outdated(version)}


def is_marked_outdated(source: SourceRow) -> bool:
    """Return whether `source` is `pending` only because its measurements are outdated."""
    return source["status"] == "pending" and (source["reason"] or "").startswith(OUTDATED_REASON)
