"""Parquet tables with a JSON object in their schema metadata."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tiktok3k.dataset.layout import FORMAT_VERSION, check_format_version
from tiktok3k.storage.atomic import write_atomically


def write_table(path: Path, table: pa.Table, metadata: dict[str, Any]) -> None:
    """Atomically write `table` with page checksums. The format version is added to `metadata`."""
    schema_metadata = {"tiktok3k": json.dumps({**metadata, "format_version": FORMAT_VERSION})}
    with write_atomically(path) as temporary_path:
        pq.write_table(
            table.replace_schema_metadata(schema_metadata),
            temporary_path,
            compression="zstd",
            write_page_checksum=True,
        )


def read_table(
    file: Path | IO[bytes], columns: Sequence[str] | None = None
) -> tuple[pa.Table, dict[str, Any]]:
    """Return the table, or its `columns`, and its metadata. Verify page checksums and the format version."""
    with pq.ParquetFile(file, page_checksum_verification=True) as parquet:
        metadata = json.loads(parquet.schema_arrow.metadata[b"tiktok3k"])
        check_format_version(metadata["format_version"], "the dataset")
        return parquet.read(columns, use_threads=False), metadata


def read_row(table: pa.Table, index: int) -> Any:
    """Return row `index` of `table` as a dict, which the caller annotates with the table's row type."""
    return table.slice(index, 1).to_pylist()[0]
