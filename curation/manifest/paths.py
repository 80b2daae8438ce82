"""Resolves the paths in a manifest (a table of videos to ingest), and lists the videos in a directory."""

import os
import re
import unicodedata
from pathlib import Path

from curation.download.urls import is_url
from tiktok3k.dataset.layout import DATASET_MARKER_FILE
from tiktok3k.video.formats import VIDEO_SUFFIXES, get_sequence_name, is_image_sequence

_DISCO_TEST_SEQUENCE = re.compile(
    r"(TiktokDance_)?(0033[5-9]|00340|(201_(002|005|021|024)|202_(006|007|025)|203_006)(_1x1)?)"
)
"""The ten test sequences that the DisCo paper defines for the TikTok dance benchmark."""


def list_videos(root: Path) -> list[Path]:
    """List the video files and directories of frames under `root`, skipping hidden files and datasets."""
    videos: list[Path] = []
    for parent, subdirectory_names, file_names in os.walk(root):
        directory = Path(parent)
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if not name.startswith(".") and not is_dataset(directory / name)
        ]
        videos += (
            directory / name for name in file_names if not name.startswith(".") and has_video_suffix(name)
        )
        if is_image_sequence(directory):
            videos.append(directory)
    return sorted(videos)


def is_dataset(path: Path) -> bool:
    """Return whether `path` is a tiktok3k dataset, whose own videos must not be ingested."""
    return (path / DATASET_MARKER_FILE).exists()


def has_video_suffix(path: str) -> bool:
    """Return whether `path` ends in a video file extension, ignoring case."""
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def get_tiktok_benchmark_split(video: Path) -> str | None:
    """Return "test" for an image sequence in the TikTok benchmark's test set, otherwise None."""
    return "test" if _DISCO_TEST_SEQUENCE.fullmatch(get_sequence_name(video)) else None


def is_remote(text: str, base_directory: Path) -> bool:
    """Return whether `text` is a URL. Without a scheme, an existing file of that name takes precedence."""
    return is_url(text) and ("://" in text or not (base_directory / text).is_file())


def is_url_or_file(text: str, base_directory: Path) -> bool:
    """Return whether `text` is a URL or the path of an existing file."""
    return is_url(text) or resolve_local_path(text, base_directory).is_file()


def resolve_local_path(text: str, base_directory: Path) -> Path:
    """Resolve `text` against `base_directory`, also trying Windows separators and Unicode NFC and NFD."""
    variants = [
        text,
        text.replace("\\", "/"),
        *(unicodedata.normalize(form, text) for form in ("NFC", "NFD")),
    ]
    # Path.expanduser raises for an unknown user name.
    paths = [base_directory / os.path.expanduser(variant) for variant in dict.fromkeys(variants)]  # noqa: PTH111
    return next((path.resolve() for path in paths if path.is_file()), paths[0])
