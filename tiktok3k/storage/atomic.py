"""Atomic writes that survive a killed process, on local disks and on network file systems (NFS, Lustre)."""

import json
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tiktok3k.errors import wrap_parse_errors
from tiktok3k.storage.hashing import compute_short_hash

_MAX_TEMPORARY_AGE_S = 24 * 3600


def create_process_token() -> str:
    """Return a unique `HOST_HASH-PID-RANDOM`, which names the process that owns a temporary file or lock."""
    return f"{compute_short_hash(socket.gethostname())[:8]}-{os.getpid()}-{secrets.token_hex(4)}"


def has_process_exited(process_token: str) -> bool:
    """Return whether `process_token` belongs to an exited process on this host. False for any other host."""
    host_hash, _, remainder = process_token.partition("-")
    pid = remainder.partition("-")[0]
    if not (pid.isdecimal() and create_process_token().startswith(host_hash)):
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


@contextmanager
def reserve_temporary_path(directory: Path) -> Iterator[Path]:
    """Yield an unused path in `directory` for a file or directory, and delete it on exit."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f".{create_process_token()}.tmp"
    try:
        yield path
    finally:
        _delete_path(path)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` atomically if the block succeeds."""
    with reserve_temporary_path(path.parent) as temporary_path:
        yield temporary_path
        commit_file(temporary_path, path)


def commit_file(temporary_path: Path, path: Path) -> None:
    """Rename `temporary_path` to `path`, and fsync both it and the parent directory."""
    _sync_to_disk(temporary_path)
    temporary_path.replace(path)
    _sync_to_disk(path.parent)


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def read_json(path: Path) -> Any:
    """Parse `path`. Raise `CorruptDataError` if it is not valid JSON."""
    with wrap_parse_errors(path):
        return json.loads(path.read_bytes())


def list_file_names(directory: Path) -> set[str]:
    """List `directory` without hidden and temporary files. A missing directory counts as empty."""
    try:
        return {name for name in os.listdir(directory) if name[0] != "."}  # noqa: PTH208 (ten times as fast)
    except FileNotFoundError:
        return set()


def delete_stale_temporary_files(directory: Path) -> None:
    """Delete the temporary paths in `directory` whose owner has exited, or that are over a day old."""
    for path in directory.glob(".????????-*-????????.tmp"):
        with suppress(FileNotFoundError):
            if has_process_exited(path.stem[1:]) or time.time() - path.stat().st_mtime > _MAX_TEMPORARY_AGE_S:
                _delete_path(path)


def _delete_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
