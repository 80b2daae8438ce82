"""Parses sample keys, and stores each unpacked sample as a ZIP file, which has checksums.

A sample is one annotated clip, and is unpacked until it is moved into a shard (a WebDataset tar file). Its
key is `CLIP_ID-SOURCE_ID-HASH`, where the source is the video that the clip was cut from, and the hash covers
the clip's geometry and the settings of the annotating model.
"""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import wrap_parse_errors
from tiktok3k.storage.atomic import list_file_names, write_atomically

_SUFFIX = ".zip"

SampleMembers = dict[str, bytes]
"""The content of a sample's files by name, such as `rgb.mp4`."""


def get_source_id(sample_key: str) -> str:
    """Return the source id in `sample_key`."""
    return sample_key.split("-")[1]


def get_clip_id(sample_key: str) -> str:
    """Return the clip id in `sample_key`."""
    return sample_key.partition("-")[0]


def get_unpacked_sample_path(dataset: DatasetDirectory, sample_key: str) -> Path:
    """Return the path of an unpacked sample, which may not exist."""
    return dataset.annotations_directory / f"{sample_key}{_SUFFIX}"


def list_unpacked_sample_keys(dataset: DatasetDirectory) -> set[str]:
    """List the keys of the unpacked samples."""
    return {
        name.removesuffix(_SUFFIX)
        for name in list_file_names(dataset.annotations_directory)
        if name.endswith(_SUFFIX)
    }


def write_unpacked_sample(path: Path, members: SampleMembers) -> None:
    """Write `members` to `path` atomically."""
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def read_unpacked_sample(path: Path, names: Sequence[str] = ()) -> SampleMembers:
    """Read the files `names` of the sample, or all of them if `names` is empty."""
    with wrap_parse_errors(path, "delete it and run `tiktok3k annotate`"), zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in names or archive.namelist()}
