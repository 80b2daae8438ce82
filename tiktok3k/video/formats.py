"""Recognizes video files and image sequences, which are directories of numbered images."""

import hashlib
import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from tiktok3k.errors import InputError

_VIDEO_EXTENSIONS = "3gp asf avi dv flv gif m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts webm wmv"
VIDEO_SUFFIXES = frozenset(f".{suffix}" for suffix in _VIDEO_EXTENSIONS.split())
RELATIVE_MASK_DIRECTORY = "../masks"
"""The masks of an image sequence named `images`, relative to it, as in the TikTok benchmark."""
_FRAMES_DIRECTORY_NAME = "images"
"""The subdirectory in which some datasets store a video's frames."""
_FRAME_FILE_PATTERN = re.compile(
    r"(?!\.)(?P<prefix>.*?)(?P<number>\d+)\D*\.(?:png|jpe?g|bmp|webp)", re.IGNORECASE
)
_MIN_FRAME_COUNT = 16
_DEFAULT_FPS = 30.0
_ANNOTATION_DIRECTORY_PATTERN = re.compile(
    r"masks?|densepose|depth|normals?|(dw|open)?poses?|faces|hands|semantic_map", re.IGNORECASE
)


def list_frame_files(directory: Path) -> list[Path]:
    """List the numbered images in `directory`, sorted by their number."""
    return [directory / name for _, name in _list_numbered_names(directory)]


def group_frame_files(directory: Path) -> dict[str, list[Path]]:
    """Group the numbered images in `directory` by the text before their number, sorted by that number.

    Some models write all videos' frames to one directory. Raise `InputError` if a group has a number twice.
    """
    groups: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for number, name in _list_numbered_names(directory):
        groups[_FRAME_FILE_PATTERN.sub(r"\g<prefix>", name).rstrip("_-. ")].append((number, name))
    for numbered_names in groups.values():
        _require_unique_numbers(numbered_names)
    return {prefix: [directory / name for _, name in group] for prefix, group in groups.items()}


def require_unique_frame_numbers(directory: Path) -> None:
    """Raise `InputError` if sorting by number would interleave two sequences, such as frames and masks."""
    numbered_names = _list_numbered_names(directory)
    # A constant last number, as in `0001_720p.png`, is no frame number. Those files are sorted by name.
    if len(dict(numbered_names)) > 1:
        _require_unique_numbers(numbered_names)


def find_frames_directory(directory: Path) -> Path:
    """Return `directory`/images if it has numbered images, and else `directory`."""
    subdirectory = directory / _FRAMES_DIRECTORY_NAME
    return subdirectory if subdirectory.is_dir() and _list_numbered_names(subdirectory) else directory


def get_sequence_name(directory: Path) -> str:
    """Return NAME for an image sequence in the directory `NAME` or `NAME/images`."""
    directory = directory.resolve() if directory.name in ("", "..") else directory.absolute()
    return directory.parent.name if directory.name == _FRAMES_DIRECTORY_NAME else directory.name


def list_mask_files(source: Path) -> list[Path]:
    """List the mask of each frame of `source`, matched by number. The list is empty if any frame has none."""
    if (
        source.name != _FRAMES_DIRECTORY_NAME
        or not (directory := (source / RELATIVE_MASK_DIRECTORY).resolve()).is_dir()
    ):
        return []
    names = dict(_list_numbered_names(directory))
    numbers = [number for number, _ in _list_numbered_names(source)]
    return [directory / names[number] for number in numbers] if names.keys() >= set(numbers) else []


def is_annotation_directory(directory: Path) -> bool:
    """Return whether `directory` is named like the masks or poses that datasets store beside video frames."""
    return bool(_ANNOTATION_DIRECTORY_PATTERN.fullmatch(directory.name))


def is_image_sequence(directory: Path) -> bool:
    """Return whether `directory` holds enough numbered images for a video, and they are not annotations."""
    return not is_annotation_directory(directory) and len(list_frame_files(directory)) >= _MIN_FRAME_COUNT


def read_sequence_fps(directory: Path) -> float:
    """Return the frame rate in `directory`/fps.txt, or `_DEFAULT_FPS` if that file does not exist."""
    if not (path := directory / "fps.txt").exists():
        return _DEFAULT_FPS
    text = path.read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch(r"[1-9]\d{0,2}([.,]\d+)?", text):
        raise InputError(f"fps.txt must contain one number, such as 29.97, got {text[:20]!r}")
    return float(text.replace(",", "."))


def compute_content_sha256(path: Path) -> str:
    """Return the SHA-256 of a file, or of the frame rate and frames of an image sequence."""
    if path.is_dir():
        return hashlib.sha256(
            repr([read_sequence_fps(path), *map(compute_content_sha256, list_frame_files(path))]).encode()
        ).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_content_size(path: Path) -> int:
    """Return the size in bytes of a file, or of the frames of an image sequence."""
    return sum(file.stat().st_size for file in (list_frame_files(path) if path.is_dir() else [path]))


def _require_unique_numbers(numbered_names: list[tuple[int, str]]) -> None:
    for (number, name), (next_number, next_name) in pairwise(numbered_names):
        if number == next_number:
            raise InputError(
                f"{name} and {next_name} have the same frame number; give each sequence its own directory"
            )


def _list_numbered_names(directory: Path) -> list[tuple[int, str]]:
    matches = (_FRAME_FILE_PATTERN.fullmatch(path.name) for path in directory.iterdir())
    return sorted((int(match["number"]), match[0]) for match in matches if match)
