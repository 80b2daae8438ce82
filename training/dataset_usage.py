"""Records in a dataset which models and generated videos derive from it, for `tiktok3k remove`.

That command removes a source: an input video of the dataset. The shard index has a row for each annotated
clip, whose unique sample key contains the id of its source. An export is a directory of files that derive
from the dataset.
"""

from collections.abc import Iterable
from pathlib import Path

from tiktok3k.dataset.layout import DATASET_MARKER_FILE, DatasetDirectory
from tiktok3k.dataset.usage import EXPORT_MARKER, record_usage
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN
from tiktok3k.shards.shard_reader import ShardReader
from tiktok3k.shards.unpacked import get_source_id
from tiktok3k.storage.atomic import write_json


def record_training_videos(location: str | Path, reader: ShardReader, output_directory: Path) -> None:
    """Record the sources of the training split, if `location` is a dataset on disk and not a URL."""
    if Path(location, DATASET_MARKER_FILE).is_file():
        rows = reader.index.select([SAMPLE_KEY_COLUMN, "split"]).to_pylist()
        source_ids = {get_source_id(row[SAMPLE_KEY_COLUMN]) for row in rows if row["split"] == "train"}
        record_usage(DatasetDirectory.from_path(Path(location)), "run", output_directory, source_ids)


def record_evaluated_videos(location: str | Path, output_directory: Path, source_ids: Iterable[str]) -> None:
    """Record `output_directory` as an export, so that removing a source deletes its generated videos."""
    if Path(location, DATASET_MARKER_FILE).is_file():
        dataset = DatasetDirectory.from_path(Path(location))
        if not (marker_path := output_directory / EXPORT_MARKER).exists():
            write_json(marker_path, {"dataset": dataset.read_id(), "format": "evaluation"})
        record_usage(dataset, "export", output_directory, source_ids)
