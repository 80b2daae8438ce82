import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k.storage.atomic import (
    create_process_token,
    delete_stale_temporary_files,
    list_file_names,
    write_atomically,
)
from tiktok3k.storage.lease import acquire_lease


def test_write_atomically_keeps_old_file_on_error(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyError), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyError
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_lease_is_mutually_exclusive(tmp_path):
    (counter := tmp_path / "counter").write_text("0")

    def increment_counter(_):
        with acquire_lease(tmp_path / ".lease"):
            value = int(counter.read_text())
            time.sleep(0.002)
            counter.write_text(str(value + 1))

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(increment_counter, range(30)))
    assert counter.read_text() == "30"


def test_lease_and_temporary_files_of_dead_process_are_deleted(tmp_path):
    script = (
        "import os, sys, pathlib; from tiktok3k.storage import atomic, lease\n"
        "directory = pathlib.Path(sys.argv[1])\n"
        "with lease.acquire_lease(directory / '.lease'), "
        "atomic.write_atomically(directory / 'a') as path: path.touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    (live_process_file := tmp_path / f".{create_process_token()}.tmp").touch()
    with acquire_lease(tmp_path / ".lease"):
        delete_stale_temporary_files(tmp_path)
    assert list(tmp_path.iterdir()) == [live_process_file]


def test_lease_expires_without_renewal(tmp_path):
    (tmp_path / ".lease").mkdir()
    (tmp_path / ".lease/00000000-1-00000000").touch()
    with acquire_lease(tmp_path / ".lease", expiry_s=0.2):
        assert "00000000-1-00000000" not in list_file_names(tmp_path / ".lease")


def test_dataset_creation_rejects_conflicting_directory(tmp_path):
    (tmp_path / "downloads").mkdir()
    with pytest.raises(Tiktok3kError, match="already holds downloads"):
        DatasetDirectory.ensure_dataset(tmp_path)
