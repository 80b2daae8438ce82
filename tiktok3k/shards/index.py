"""The shard index: a Parquet table with the byte range and checksum of every member and GOP of a sample.

A sample is one annotated clip in a shard (a WebDataset tar file), and its members are its files. A GOP (group
of pictures) is a run of video frames that decodes independently, or an array's rows for those frames.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, TypedDict

import pyarrow as pa

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tables import read_table, write_table
from tiktok3k.errors import wrap_parse_errors

INDEX_FILE = "index.parquet"

# The names in the file, which `MemberEntry` and `IndexRow` describe.
SAMPLE_KEY_COLUMN: Final = "annotation"
METADATA_HASH_COLUMN: Final = "label"
GOP_CENTERS_COLUMN: Final = "group_centres"
GOP_OFFSETS_FIELD: Final = "group_bounds"
GOP_CHECKSUMS_FIELD: Final = "group_crc32"


class MemberEntry(TypedDict):
    """The location and checksums of one member."""

    name: str
    offset: int
    """In bytes from the start of the shard."""
    size: int
    crc32: int
    group_bounds: list[int]
    """The byte offset of each GOP from the start of the member, followed by the end of the last."""
    group_crc32: list[int]
    """The checksum of each GOP."""


class IndexRow(TypedDict, total=False):
    """A row of `shards/index.parquet`. A reader that selects columns gets rows with only those keys."""

    clip_id: str
    annotation: str
    """The sample's unique key."""
    label: str
    """A hash of the sample's split and of its video's metadata (creator, license), as in its JSON member."""
    split: str
    shard: str
    shard_samples: int
    """The number of samples in the shard's file, including those that are no longer indexed."""
    frames: int
    fps: float
    width: int
    height: int
    near: float
    far: float
    """`near` and `far` bound the dancer's depth over the clip."""
    group_centres: list[list[float]]
    """The x and y of the dancer's center in the first frame of each GOP."""
    members: list[MemberEntry]


_MEMBER_TYPE = pa.struct(
    {
        "name": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "crc32": pa.uint32(),
        GOP_OFFSETS_FIELD: pa.list_(pa.int64()),
        GOP_CHECKSUMS_FIELD: pa.list_(pa.uint32()),
    }
)
SCHEMA = pa.schema(
    {
        "clip_id": pa.string(),
        SAMPLE_KEY_COLUMN: pa.string(),
        METADATA_HASH_COLUMN: pa.string(),
        "split": pa.string(),
        "shard": pa.string(),
        "shard_samples": pa.int32(),
        "frames": pa.int32(),
        "fps": pa.float64(),
        "width": pa.int32(),
        "height": pa.int32(),
        "near": pa.float32(),
        "far": pa.float32(),
        GOP_CENTERS_COLUMN: pa.list_(pa.list_(pa.float32())),
        "members": pa.list_(_MEMBER_TYPE),
    }
)
SUMMARY_COLUMNS = (
    "clip_id",
    SAMPLE_KEY_COLUMN,
    METADATA_HASH_COLUMN,
    "split",
    "shard",
    "shard_samples",
    "frames",
)
"""The columns that are fast to read."""


def format_repair_hint(dataset: object) -> str:
    """Return the end of the error message for a missing or corrupt index."""
    return f"rebuild it from the shards with: tiktok3k verify {dataset} --repair"


@dataclass(frozen=True)
class ShardIndex:
    """The table of `IndexRow`s, and the metadata that is stored with it."""

    table: pa.Table
    next_shard_number: int
    """For the next shard's file name. No number is reused, so a cached copy of a shard is never stale."""
    annotator: dict[str, object] | None = None
    """The name and settings of the model that annotated the samples."""
    replaced_shards: tuple[str, ...] = ()
    """Shard files that are about to be deleted. Any other that `table` does not list will be indexed."""

    @classmethod
    def from_dataset(cls, dataset: DatasetDirectory, columns: Sequence[str] | None = None) -> "ShardIndex":
        """Read `columns`, by default all. The index is empty if its file does not exist."""
        path = dataset.shards_directory / INDEX_FILE
        if not path.exists():
            return cls(SCHEMA.empty_table(), 0)
        with wrap_parse_errors(path, format_repair_hint(dataset)):
            table, metadata = read_table(path, columns)
        return cls(
            table,
            next_shard_number=metadata["next_number"],
            annotator=metadata["annotator"],
            replaced_shards=tuple(metadata.get("replaced_shards", ())),
        )

    @property
    def summary_rows(self) -> list[IndexRow]:
        """The rows, with only `SUMMARY_COLUMNS`."""
        return self.table.select(SUMMARY_COLUMNS).to_pylist()

    def write_file(self, dataset: DatasetDirectory) -> None:
        """Replace the index of `dataset` atomically."""
        write_table(
            dataset.shards_directory / INDEX_FILE,
            self.table,
            {
                "next_number": self.next_shard_number,
                "annotator": self.annotator,
                "replaced_shards": self.replaced_shards,
            },
        )
