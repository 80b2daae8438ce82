"""A Hugging Face dataset repository: a dataset card, and a WebDataset tar file for each clip.

With one file per clip, `tiktok3k remove` deletes a clip without rewriting others, and an upload sends only
changes. A clip's sample is its stored frames and annotations, and the sample's members are its files.
Provenance is the metadata of a clip's video, such as creator and license.
"""

import io
import json
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from tiktok3k.dataset.layout import SPLITS
from tiktok3k.shards.schema import METADATA_MEMBER
from tiktok3k_app.export.base import CLIPS_DIRECTORY, Exporter, ExportFile, build_default_metadata_row
from tiktok3k_app.export.clip import ExportedClip

_SUFFIX = ".{split}.tar"
_GITIGNORE = ".tiktok3k*\n.tiktok3k/*\n*.tmp\n*.tmp/*\n"
"""`hf upload` skips these: the export's records and temporary files."""


def write_sample(clip: ExportedClip, path: Path) -> None:
    """Copy the clip's stored files, and add its split, caption and video metadata to the JSON file."""
    members = clip.sample.read_members()
    provenance = _drop_local_input(clip.provenance)
    added_fields = {"split": clip.row["split"], "caption": clip.caption, "provenance": provenance}
    members[METADATA_MEMBER] = json.dumps(json.loads(members[METADATA_MEMBER]) | added_fields).encode()
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in sorted(members.items()):
            header = tarfile.TarInfo(f"{clip.name}.{name}")
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))


def list_extra_files(clips: Sequence[ExportedClip]) -> Iterator[ExportFile]:
    """List the card and `.gitignore`. The card has no counts, so a user's edits outlast changes of clips."""
    splits = {clip.row["split"] for clip in clips}
    patterns = {
        split: f"{CLIPS_DIRECTORY}/*{_SUFFIX.format(split=split)}" for split in SPLITS if split in splits
    }
    environment = Environment(
        loader=PackageLoader("tiktok3k_app.report", "."), trim_blocks=True, lstrip_blocks=True
    )
    card = environment.get_template("export_card.md").render(shard_patterns=patterns)
    yield _create_text_file("README.md", card + "\n")
    yield _create_text_file(".gitignore", _GITIGNORE)


def _create_text_file(name: str, text: str) -> ExportFile:
    return ExportFile(name=name, write=lambda _, path: path.write_text(text, "utf-8"), inputs=text)


def _drop_local_input(columns: dict[str, Any]) -> dict[str, Any]:
    """Return `columns` without `input` if it is a path, which would publish the user's directory names."""
    is_url = str(columns.get("input")).startswith(("http://", "https://"))
    return {name: value for name, value in columns.items() if name != "input" or is_url}


HUGGINGFACE = Exporter(
    name="huggingface",
    suffix=_SUFFIX,
    write_clip=write_sample,
    list_extra_files=list_extra_files,
    build_metadata_row=lambda clip: _drop_local_input(build_default_metadata_row(clip)),
)
