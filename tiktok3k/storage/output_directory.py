"""Output directories in which a command replaces only its own, unedited files.

Each output has a record: a JSON file in `RECORDS_DIRECTORY` with its name, checksum and metadata.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tiktok3k.errors import CorruptDataError, Tiktok3kError
from tiktok3k.storage.atomic import (
    commit_file,
    list_file_names,
    read_json,
    reserve_temporary_path,
    write_atomically,
    write_json,
)
from tiktok3k.storage.hashing import compute_short_hash

RECORDS_DIRECTORY = ".tiktok3k"


class OutputDirectory:
    """Records a checksum of each file or directory that it writes. Names are paths relative to `root`."""

    def __init__(self, root: Path, overwrite: bool = False) -> None:
        self.root, self._overwrite = root, overwrite

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Raise for the first of `names` that exists and does not match a recorded checksum."""
        for name in () if self._overwrite else names:
            if (path := self.root / name).exists() and not self._is_unedited(name):
                cause = "has been edited" if self._get_record_path(name).exists() else "exists already"
                raise Tiktok3kError(f"{path} {cause}; choose another --out, or add --overwrite to replace it")

    @contextmanager
    def write_entry(self, name: str, **metadata: Any) -> Iterator[Path]:
        """Yield a temporary path, which then atomically becomes `name`. `metadata` goes into its record."""
        path = self.root / name
        with reserve_temporary_path(path.parent) as temporary_path:
            yield temporary_path
            self.require_replaceable([name])
            # In this order, a kill leaves no file that differs from its record.
            self.delete_entry(name)
            self._write_record(name, _compute_checksum(temporary_path), metadata)
            commit_file(temporary_path, path)

    @contextmanager
    def edit_file(self, name: str, **metadata: Any) -> Iterator[Path]:
        """Like `write_entry`, but accept a file that the user has edited, and keep it marked as edited."""
        with write_atomically(self.root / name) as temporary_path:
            yield temporary_path
            checksum = _compute_checksum(temporary_path) if self._is_unedited(name) else "edited"
        self._write_record(name, checksum, metadata)

    def delete_entry(self, name: str) -> None:
        """Delete `name` and its record, edited or not."""
        path = self.root / name
        if path.exists():
            with reserve_temporary_path(path.parent) as temporary_path:
                path.rename(temporary_path)
        self._get_record_path(name).unlink(missing_ok=True)

    def read_metadata(self) -> dict[str, dict[str, Any]]:
        """Return the metadata of each recorded name."""
        metadata = {}
        for file_name in list_file_names(self.root / RECORDS_DIRECTORY):
            with suppress(CorruptDataError):
                record = read_json(self.root / RECORDS_DIRECTORY / file_name)
                if (self.root / record["name"]).resolve().is_relative_to(self.root.resolve()):
                    metadata[record["name"]] = record["metadata"]
        return metadata

    def _is_unedited(self, name: str) -> bool:
        with suppress(FileNotFoundError, CorruptDataError):
            return read_json(self._get_record_path(name))["checksum"] == _compute_checksum(self.root / name)
        return False

    def _write_record(self, name: str, checksum: str, metadata: dict[str, Any]) -> None:
        write_json(self._get_record_path(name), {"name": name, "checksum": checksum, "metadata": metadata})

    def _get_record_path(self, name: str) -> Path:
        return self.root / RECORDS_DIRECTORY / f"{compute_short_hash(name)}.json"


def _compute_checksum(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
        digest.update(bytes(file.relative_to(path)))
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()
