"""Looks up every source with data in a dataset, even if its file or manifest row has been deleted.

A source is an input video, a manifest is the user's table of them, and an entry is a stored manifest row. The
catalog is the table of clips. A sample is the stored annotations of one clip; its key contains the ids of the
clip and the source, and its provenance is a copy of the source's metadata.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import cast

from curation.download.records import compute_url_key, read_record, read_records
from curation.download.urls import normalize_url
from curation.identity import get_content_source_id, normalize_creator
from curation.inputs import list_creators, list_past_and_current_entries
from curation.measure.measurements import EXCLUDED_VIDEO_ID_PREFIX, list_measured_sources
from curation.source_resolver import resolve_sources
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow
from tiktok3k.errors import CorruptDataError
from tiktok3k.shards.status import list_recorded_sample_keys
from tiktok3k.shards.unpacked import get_clip_id, get_source_id
from tiktok3k.video.formats import compute_content_sha256

_LOCATION_COLUMNS = ("input", "link", "playlist", "file")


class SourceLookup:
    """Finds source ids by location, creator or clip.

    Attributes:
        rows: At least one row per source, with `source_id`, `input` and any other known columns.
    """

    def __init__(self, dataset: DatasetDirectory) -> None:
        self._dataset, self._sample_keys = dataset, list_recorded_sample_keys(dataset)
        self.rows: list[SourceRow] = list(
            resolve_sources(dataset, list_past_and_current_entries(dataset), include_skipped=True)
        )
        # Inputs written by release 0.1.0 have no `past_entries`, but samples and downloads have provenance.
        known_ids = {row["source_id"] for row in self.rows}
        self.rows += self._read_provenance(
            key for key in self._sample_keys if get_source_id(key) not in known_ids
        )
        self.rows += [
            cast(
                SourceRow,
                {
                    **record.columns,
                    "source_id": record.source_id,
                    "input": record.columns.get("link", record.file),
                },
            )
            for record in read_records(dataset).values()
            if record.source_id and record.source_id not in known_ids
        ]
        # A measured source has a stored per-frame analysis. With `EXCLUDED_VIDEO_ID_PREFIX`, it is not in the
        # dataset.
        ids_without_rows = {*list_measured_sources(dataset), *map(get_source_id, self._sample_keys)}
        ids_without_rows -= {row["source_id"] for row in self.rows}
        self.rows += [
            {"source_id": source_id, "input": source_id}
            for source_id in sorted(ids_without_rows)
            if not source_id.startswith(EXCLUDED_VIDEO_ID_PREFIX)
        ]

    def find_by_name(self, name: str) -> set[str]:
        """Return the ids of the sources whose URL, path or id is `name`, or whose content is that file's."""
        source_ids, locations = {name}, {name, os.path.realpath(name)}
        if os.path.exists(name):  # noqa: PTH110 (a URL need not be a valid path)
            source_ids.add(get_content_source_id(compute_content_sha256(Path(name))))
        with suppress(ValueError):
            source_ids |= {
                key := compute_url_key(normalize_url(name)),
                read_record(self._dataset, key).source_id or key,
            }
        return {
            row["source_id"]
            for row in self.rows
            if row["source_id"] in source_ids or locations & {row.get(column) for column in _LOCATION_COLUMNS}
        }

    def find_by_creator(self, creator: str) -> set[str]:
        """Return the ids of the sources whose creator has the user name or display name `creator`."""
        key = normalize_creator(creator)
        return {
            row["source_id"] for row in self.rows if key and key in map(normalize_creator, list_creators(row))
        }

    def find_by_clip(self, clip_id: str) -> set[str]:
        """Return the id of the source of `clip_id`, as a set that is empty if the clip is unknown."""
        source_ids = {get_source_id(key) for key in self._sample_keys if get_clip_id(key) == clip_id}
        if catalog.has_catalog(self._dataset):
            clips = catalog.read_clips(self._dataset, ["clip_id", "source_id"]).to_pylist()
            source_ids |= {clip["source_id"] for clip in clips if clip["clip_id"] == clip_id}
        return source_ids

    def _read_provenance(self, sample_keys: Iterable[str]) -> list[SourceRow]:
        rows: list[SourceRow] = []
        if keys := list(sample_keys):
            from tiktok3k.shards.sample_reader import SampleStore  # its imports are slow

            store = SampleStore(self._dataset)
            for key in keys:
                with suppress(OSError, CorruptDataError):
                    metadata = json.loads(store.read_members(key, ["json"])["json"])
                    rows += [metadata["provenance"]] if metadata.get("provenance") else []
        return rows
