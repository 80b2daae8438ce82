"""Looks up what a sample's shard does not store: its current caption, and its source's audio.

A sample is one annotated clip in a shard (a WebDataset tar file), and its source is the video that it was cut
from. The catalog is the dataset's tables of sources and clips, and a snapshot is a saved copy of it.
"""

import io
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory, get_relative_catalog_path
from tiktok3k.dataset.records import SourceRow
from tiktok3k.dataset.tables import read_table
from tiktok3k.errors import Tiktok3kError, require, wrap_parse_errors
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.shards.shard_reader import MissingFileError, ShardReader
from tiktok3k.shards.unpacked import get_source_id
from tiktok3k.video.audio import AudioClip

_CAPTION_COLUMNS = ("clip_id", "caption")
_FILE_COLUMNS = ("source_id", "file", "file_from_dataset", "file_bytes")


class CaptionLookup:
    """The captions of the catalog or snapshot at the time of opening, or else those stored in the samples."""

    def __init__(self, shards: ShardReader) -> None:
        clips = shards.snapshot.clips if shards.snapshot else _read_catalog_captions(shards)
        self._captions: dict[str, str | None] = {}
        if clips is not None and "caption" in clips.column_names:
            self._captions = dict(zip(*(clips[name].to_pylist() for name in _CAPTION_COLUMNS), strict=True))

    def read_caption(self, sample: SampleReader) -> str:
        """Return the caption of `sample`, or an empty string."""
        if (clip_id := sample.row["clip_id"]) in self._captions:
            return self._captions[clip_id] or ""
        source_metadata = sample.read_metadata().get("provenance", {})
        return source_metadata.get("caption") or ""


class SourceAudioLookup:
    """Reads audio from the source videos of a local dataset."""

    def __init__(self, shards: ShardReader) -> None:
        directory = shards.local_directory
        if directory is None or not catalog.has_catalog(DatasetDirectory(directory)):
            raise Tiktok3kError(
                "the member audio is read from the source videos, so it needs a local dataset with its "
                f"catalog; got {shards.location}"
            )
        self._dataset = DatasetDirectory(directory).select_snapshot(
            shards.snapshot.name if shards.snapshot else None
        )
        sources = catalog.read_sources(self._dataset, _FILE_COLUMNS).to_pylist()
        self._sources: dict[str, SourceRow] = {row["source_id"]: row for row in sources if row["file_bytes"]}

    def read_audio(self, sample: SampleReader, offset_s: float, duration_s: float) -> AudioClip | None:
        """Read `duration_s` from `offset_s` into the clip, or return None if its source has no audio.

        The last requested frame can outlast the clip, and that time is silent.
        """
        metadata = sample.read_metadata()
        start_s = metadata["start_s"] + offset_s
        end_s = max(start_s, min(start_s + duration_s, metadata["end_s"]))
        audio = AudioClip.from_file(self._resolve_source_path(sample), start_s, end_s)
        return audio and audio.fit_duration(duration_s)

    def _resolve_source_path(self, sample: SampleReader) -> Path:
        source_id = get_source_id(sample.row[SAMPLE_KEY_COLUMN])
        require(
            source_id in self._sources,
            f"cannot read the audio of clip {sample.row['clip_id']}: the catalog of {self._dataset} has no "
            f"video for source {source_id}",
        )
        return catalog.resolve_source_path(self._dataset, self._sources[source_id])


def _read_catalog_captions(shards: ShardReader) -> pa.Table | None:
    """Return None for a copy of the shards alone. A catalog of release 0.1.0 has no `caption` column."""
    path = f"{get_relative_catalog_path(None)}/{catalog.CLIPS_FILE}"
    with suppress(MissingFileError):
        file = io.BytesIO(shards.read_file(path))
        with wrap_parse_errors(f"{shards.location}/{path}"):
            return read_table(file, _CAPTION_COLUMNS)[0]
    return None
