"""A copy-on-write view of a dataset, in which `select` can write the catalog without changing the dataset.

The catalog is the dataset's tables of videos and clips. The measurements are the arrays that `ingest` stores.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from curation.select.cache import SCORER_VERSION
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.storage.atomic import list_file_names


@dataclass(frozen=True)
class _OverlayDirectory(DatasetDirectory):
    overlays: dict[Path, Path] = field(default_factory=dict, compare=False)
    """For a directory of the dataset, a temporary one with a symbolic link to each of its files."""

    @property
    def catalog_directory(self) -> Path:
        path = super().catalog_directory
        return self.overlays.get(path, path)

    @property
    def measurements_directory(self) -> Path:
        path = super().measurements_directory
        return self.overlays.get(path, path)


@contextmanager
def create_temporary_catalog_view(dataset: DatasetDirectory) -> Iterator[DatasetDirectory]:
    """Yield a view of `dataset` whose catalog is temporary. An atomic write replaces only a symbolic link."""
    directories = [dataset.catalog_directory]
    # `SCORER_VERSION` versions the code that cuts and scores clips. After it changes, `select` also records
    # the time ranges of the kept clips beside their measurements.
    if catalog.read_scorer_version(dataset) != SCORER_VERSION:
        directories.append(dataset.measurements_directory)
    with TemporaryDirectory(prefix="tiktok3k-") as temporary_directory:
        overlays = {directory: Path(temporary_directory, directory.name) for directory in directories}
        for directory, overlay in overlays.items():
            overlay.mkdir()
            for name in list_file_names(directory):
                (overlay / name).symlink_to(directory / name)
        yield _OverlayDirectory(dataset.root, overlays=overlays)
