"""The weights files of the networks that score generated videos, and where to download them.

They are for FID, LPIPS, and the video metrics FID-VID and FVD (Fréchet video distance).
"""

import logging
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from tiktok3k.errors import Tiktok3kError
from tiktok3k.storage.atomic import write_atomically

logger = logging.getLogger(__name__)

_DISCO_ARCHIVE_URL = "https://drive.google.com/file/d/1J8w3fGj6H6kmcW9G8Ff6tRQofblaG5Vn/view"
"""The evaluation networks of DisCo (Wang et al., 2024), whose protocol the metrics follow."""


class WeightFile(NamedTuple):
    """The published weights of one network."""

    name: str
    """With a `url`, the stem ends in the first hex digits of the file's SHA-256, as on PyTorch Hub."""
    url: str | None = None
    """None if the file has no direct link, and must be downloaded manually."""

    def format_hint(self) -> str:
        """Return how to get the file."""
        return (
            "run `tiktok3k models evaluate`"
            if self.url
            else f"copy it from DisCo's archive, {_DISCO_ARCHIVE_URL}"
        )


WEIGHT_FILES = {
    "fid": WeightFile(
        "pt_inception-2015-12-05-6726825d.pth",
        "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
        "pt_inception-2015-12-05-6726825d.pth",
    ),
    "lpips": WeightFile("vgg16-397923af.pth", "https://download.pytorch.org/models/vgg16-397923af.pth"),
    "fid_vid": WeightFile("resnet-50-kinetics.pth"),
    "fvd": WeightFile("i3d_pretrained_400.pt"),
}
"""By metric."""


def get_default_weights_directory() -> Path:
    """Return the default of `--weights`."""
    return user_cache_path("tiktok3k") / "metrics"


def find_weight_paths(directory: Path) -> dict[str, Path]:
    """Return the path of each metric's file that exists in `directory`."""
    paths = {metric: directory / file.name for metric, file in WEIGHT_FILES.items()}
    return {metric: path for metric, path in paths.items() if path.is_file()}


def describe_missing_weights(directory: Path) -> dict[str, str]:
    """Return the expected path and the source of each metric's file that `directory` lacks."""
    paths = find_weight_paths(directory)
    return {
        metric: f"needs {directory / file.name}; {file.format_hint()}"
        for metric, file in WEIGHT_FILES.items()
        if metric not in paths
    }


def download_weights(directory: Path) -> None:
    """Download and verify the missing files that have a URL. One failure does not stop the others."""
    from torch.hub import download_url_to_file

    errors = []
    for file in WEIGHT_FILES.values():
        if not file.url or (path := directory / file.name).is_file():
            continue
        logger.info("Downloading %s", file.url)
        try:
            with write_atomically(path) as temporary_path:
                sha256_prefix = path.stem.rpartition("-")[2]
                download_url_to_file(file.url, str(temporary_path), sha256_prefix, progress=False)
        except (OSError, HTTPException, RuntimeError) as error:  # RuntimeError is a checksum mismatch
            errors.append(f"cannot download {file.url} to {path}: {error}")
    if errors:
        raise Tiktok3kError("\n".join(errors))
