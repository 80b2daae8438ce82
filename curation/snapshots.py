"""Creates, redacts and deletes snapshots. `tiktok3k.dataset.snapshots` reads them.

A snapshot is a named, read-only copy of the catalog, the tables of sources (input videos) and clips. It has
only the kept clips, which passed filtering and review. `tombstones` are the ids of removed sources, and to
redact one is to erase everything but its id.
"""

from collections import Counter
from collections.abc import Collection

import pyarrow as pa

from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory, get_relative_catalog_path
from tiktok3k.dataset.sample_keys import KEY_COLUMNS
from tiktok3k.dataset.snapshots import CLIP_COUNTS_KEY, Snapshot
from tiktok3k.dataset.tables import read_table, write_table
from tiktok3k.dataset.tombstones import REMOVED_INPUT, build_redacted_row
from tiktok3k.errors import require
from tiktok3k.shards.exclusions import read_kept_clips
from tiktok3k.storage.atomic import reserve_temporary_path


def create_snapshot(dataset: DatasetDirectory, name: str) -> Snapshot:
    """Freeze the kept clips as the snapshot `name`. An existing one must have the same clips and splits."""
    directory = dataset.root / get_relative_catalog_path(name)
    with dataset.acquire_write_lock():
        clips = read_kept_clips(dataset)
        require(len(clips), f"{dataset} has no kept clips; see `tiktok3k status {dataset}`")
        if name in dataset.list_snapshot_names():
            snapshot, columns = Snapshot.from_dataset(dataset, name), [*KEY_COLUMNS, "split"]
            require(
                snapshot.clips.select(columns).equals(clips.select(columns)),
                f"{dataset} already has a snapshot {name!r}, with other clips or splits; choose another NAME",
            )
            return snapshot
        clip_counts = dict(Counter(clips["split"].to_pylist()))
        metadata = read_table(dataset.catalog_directory / catalog.CLIPS_FILE, ["kept"])[1]
        with reserve_temporary_path(dataset.snapshots_directory) as temporary_directory:
            write_table(temporary_directory / catalog.SOURCES_FILE, catalog.read_sources(dataset), {})
            write_table(
                temporary_directory / catalog.CLIPS_FILE, clips, metadata | {CLIP_COUNTS_KEY: clip_counts}
            )
            temporary_directory.rename(directory)
    return Snapshot(name, clips, clip_counts)


def delete_snapshot(dataset: DatasetDirectory, name: str) -> None:
    """Delete the snapshot `name`. The next `annotate` drops from the shards the clips that only it had."""
    with (
        dataset.acquire_write_lock(),
        reserve_temporary_path(dataset.snapshots_directory) as temporary_directory,
    ):
        dataset.select_snapshot(name).catalog_directory.rename(temporary_directory)


def list_snapshot_sources(dataset: DatasetDirectory) -> set[str]:
    """List the ids of the sources that any snapshot describes, without the redacted ones."""
    source_ids = set()
    for name in dataset.list_snapshot_names():
        view = dataset.select_snapshot(name)
        sources = catalog.read_sources(view, ["source_id", "input"]).to_pylist()
        source_ids |= {row["source_id"] for row in sources if row["input"] != REMOVED_INPUT}
        source_ids |= {*catalog.read_clips(view, ["source_id"])["source_id"].to_pylist()}
    return source_ids


def redact_snapshots(dataset: DatasetDirectory, tombstones: Collection[str]) -> None:
    """Delete the clips and the metadata of removed sources from every snapshot. The clip counts remain."""
    if not (removed_ids := list_snapshot_sources(dataset).intersection(tombstones)):
        return
    for name in dataset.list_snapshot_names():
        view = dataset.select_snapshot(name)
        sources = catalog.read_sources(view)
        rows = [
            build_redacted_row(row["source_id"]) if row["source_id"] in removed_ids else row
            for row in sources.to_pylist()
        ]
        clips, metadata = read_table(clips_path := view.catalog_directory / catalog.CLIPS_FILE)
        is_kept = [source_id not in removed_ids for source_id in clips["source_id"].to_pylist()]
        write_table(clips_path, clips.filter(pa.array(is_kept, pa.bool_())), metadata)
        write_table(
            clips_path.with_name(catalog.SOURCES_FILE), pa.Table.from_pylist(rows, sources.schema), {}
        )
