"""Hard-links or copies files between datasets. A dataset never changes a file in place, so a link is safe."""

import shutil
from collections.abc import Callable
from pathlib import Path

from tiktok3k.storage.atomic import list_file_names, write_atomically


def link_or_copy_file(source_path: Path, path: Path) -> None:
    """Create `path` as a hard link to `source_path`, or else as a copy. An existing `path` is kept."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.hardlink_to(source_path.resolve())
    except OSError:  # another file system, or another user's file
        with write_atomically(path) as temporary_path:
            shutil.copyfile(source_path, temporary_path)


def link_or_copy_files(
    source_directory: Path, directory: Path, is_selected: Callable[[str], bool] = lambda name: True
) -> None:
    """Apply `link_or_copy_file` to each file of `source_directory` whose name `is_selected`."""
    for name in sorted(filter(is_selected, list_file_names(source_directory))):
        link_or_copy_file(source_directory / name, directory / name)
