"""The layout of a dataset directory.

The catalog is its tables of sources (input videos) and clips, and a snapshot is a named, read-only copy of
it. An annotation set is one model's annotations, as WebDataset shards (tar files) with one sample per clip.
The exclusions list the clips that readers must skip, such as removed ones.
"""

import os
import re
import secrets
import shlex
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tiktok3k.errors import Tiktok3kError, require
from tiktok3k.storage.atomic import delete_stale_temporary_files, list_file_names, read_json, write_json
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.storage.lease import acquire_lease

FORMAT_VERSION = 1
SPLITS = ("train", "val", "test")
SNAPSHOT_SPLIT = "snapshot"
"""The shard prefix and index `split` of samples that only a snapshot needs."""
WHOLE_SOURCE_CROP = "whole"
"""The `released_crop` (fixed crop) of a source that `ingest --no-filter` takes as one uncropped clip."""
DATASET_MARKER_FILE = "dataset.json"
"""It marks a directory as a dataset, and holds its format version and id."""
UNNAMED_SET = "none"
"""The value of `--annotations` that selects the unnamed annotation set."""

_ANNOTATION_SETS, _SNAPSHOTS = "annotation_sets", "snapshots"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def parse_annotation_set_name(name: str | None) -> str | None:
    """Return None for `UNNAMED_SET`, and else `name`."""
    return None if name == UNNAMED_SET else name


def get_relative_shards_path(annotation_set: str | None) -> str:
    """Return the POSIX path of a set's shards directory, relative to the dataset. None is the unnamed set.

    That directory is self-contained: it holds the set's index and a copy of the exclusions.
    """
    if annotation_set is None:
        return "shards"
    return f"{_ANNOTATION_SETS}/{_validate_name(annotation_set, 'an annotation set')}/shards"


def get_relative_catalog_path(snapshot: str | None) -> str:
    """Return the POSIX path of a snapshot's directory, relative to the dataset. None is the catalog."""
    return "catalog" if snapshot is None else f"{_SNAPSHOTS}/{_validate_name(snapshot, 'a snapshot')}"


def is_unfiltered(row: Mapping[str, Any]) -> bool:
    """Return whether `ingest --no-filter` applies to `row`, a row that describes a source."""
    return row.get("released_crop") == WHOLE_SOURCE_CROP


def check_format_version(version: int, description: object, max_version: int = FORMAT_VERSION) -> None:
    """Raise if `version` exceeds `max_version`. `description` names the data in the error message."""
    require(
        version <= max_version,
        f"{description} has format version {version}, and this release reads up to {max_version}; "
        "upgrade tiktok3k",
    )


@dataclass(frozen=True)
class DatasetDirectory:
    """The paths of one dataset. It holds no state, so it can be sent to workers."""

    root: Path
    """Absolute, so that it is valid in every worker."""
    annotation_set: str | None = None
    """The set that `shards_directory` and `annotations_directory` belong to. None is the unnamed set."""
    snapshot: str | None = None
    """The snapshot that `catalog_directory` refers to. None is the current catalog."""

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Open an existing dataset."""
        if not (marker := path / DATASET_MARKER_FILE).is_file():
            require(not _has_tables(path), f"{marker} is missing; copy it from the original dataset")
            raise Tiktok3kError(
                f"{path} is not a dataset; create one with: tiktok3k ingest INPUT --dataset DIR"
            )
        check_format_version(read_json(marker)["format_version"], path)
        return cls(path.resolve())

    @classmethod
    def ensure_dataset(cls, path: Path) -> Self:
        """Open the dataset, creating it first if it does not exist."""
        if not ((path / DATASET_MARKER_FILE).exists() or _has_tables(path)):
            conflicts = sorted(
                list_file_names(path) & {child.name for child in cls(path)._list_subdirectories()}
            )
            require(
                not conflicts
                or (path / DATASET_MARKER_FILE).exists(),  # another command may have just created it
                f"{path} is not a dataset but already holds {', '.join(conflicts)}; choose another --dataset",
            )
            write_json(
                path / DATASET_MARKER_FILE, {"format_version": FORMAT_VERSION, "id": secrets.token_hex(8)}
            )
        return cls.from_path(path)

    def select_annotation_set(self, name: str | None, must_exist: bool = True) -> Self:
        """Return a view whose shards and annotations directories are those of the annotation set `name`.

        None or `UNNAMED_SET` selects the unnamed set. All other paths are shared, so the view can be passed
        wherever a dataset is expected, such as to `AnnotationPlan` or `SampleStore`.

        Raises:
            Tiktok3kError: `name` is invalid, or with `must_exist` there is no such set.
        """
        name = parse_annotation_set_name(name)
        view = replace(self, annotation_set=name)
        if name is not None and not view.shards_directory.parent.is_dir() and must_exist:
            raise Tiktok3kError(
                f"{self} has no annotation set {name!r} (it has: "
                f"{', '.join(self.list_annotation_set_names()) or 'no named set'}); "
                f"pass --annotations {UNNAMED_SET} for the unnamed set, or create {name!r} "
                f"with: tiktok3k {view.format_annotate_command()}"
            )
        return view

    def select_snapshot(self, name: str | None) -> Self:
        """Return a read-only view whose catalog is the snapshot `name`. None selects the current catalog.

        Its tables have the catalog's columns, and no rejected clips. Exclusions apply as to the catalog.
        `acquire_write_lock` raises on it, so apply pending review decisions before selecting a snapshot.

        Raises:
            Tiktok3kError: `name` is invalid, or there is no such snapshot.
        """
        view = replace(self, snapshot=name)
        if name is not None and not (view.catalog_directory / "clips.parquet").exists():
            raise Tiktok3kError(
                f"{self} has no snapshot {name!r} (it has: {', '.join(self.list_snapshot_names()) or 'none'})"
            )
        return view

    def list_annotation_set_names(self) -> list[str]:
        """List the names of the named annotation sets."""
        paths = self.annotation_sets_directory.glob("*/")
        return sorted(path.name for path in paths if _NAME.fullmatch(path.name))

    def list_annotation_sets(self) -> list[Self]:
        """List a view of each annotation set, starting with the unnamed one, which may be empty."""
        return [replace(self, annotation_set=name) for name in (None, *self.list_annotation_set_names())]

    def list_snapshot_names(self) -> list[str]:
        """List the names of the snapshots."""
        paths = self.snapshots_directory.glob("*/clips.parquet")
        return sorted(path.parent.name for path in paths if _NAME.fullmatch(path.parent.name))

    def format_annotate_command(self) -> str:
        """Return the command that annotates this view's set and catalog, without the leading `tiktok3k`."""
        return f"annotate {self}{self._format_view_flags()}"

    def format_train_command(self) -> str:
        """Return a command that trains on this view, without the leading `tiktok3k`."""
        return f"train {self}{self._format_view_flags()} --out runs/first"

    def __str__(self) -> str:
        """Return the path as a user would type it in a shell."""
        cwd = Path.cwd()
        return shlex.quote(str(self.root.relative_to(cwd) if self.root.is_relative_to(cwd) else self.root))

    @property
    def inputs_directory(self) -> Path:
        """The list of videos in each input of `tiktok3k ingest`."""
        return self.root / "inputs"

    @property
    def downloads_directory(self) -> Path:
        """Downloaded videos, and a record for each URL."""
        return self.root / "downloads"

    @property
    def measurements_directory(self) -> Path:
        """The per-frame analysis of each source: cuts, people, poses and image quality."""
        return self.root / "measurements"

    @property
    def decisions_directory(self) -> Path:
        """What a reviewer kept, rejected or trimmed."""
        return self.root / "decisions"

    @property
    def tombstones_directory(self) -> Path:
        """An empty file (tombstone) for each removed source, URL or creator, which blocks its return."""
        return self.root / "removed"

    @property
    def consent_directory(self) -> Path:
        """An empty file for each source for which the filmed person's consent is refused or ambiguous."""
        return self.root / "consent"

    @property
    def usage_directory(self) -> Path:
        """The locations of this dataset's exports and training runs."""
        return self.root / "usage"

    @property
    def catalog_directory(self) -> Path:
        """The tables of sources and clips."""
        return self.root / get_relative_catalog_path(self.snapshot)

    @property
    def snapshots_directory(self) -> Path:
        """A frozen catalog for each snapshot."""
        return self.root / _SNAPSHOTS

    @property
    def annotation_sets_directory(self) -> Path:
        """The `annotations` and `shards` directories of each named annotation set."""
        return self.root / _ANNOTATION_SETS

    @property
    def annotations_directory(self) -> Path:
        """Annotated clips that are not packed into a shard."""
        return self.shards_directory.with_name("annotations")

    @property
    def shards_directory(self) -> Path:
        """The tar files, their index and the exclusions."""
        return self.root / get_relative_shards_path(self.annotation_set)

    @property
    def features_directory(self) -> Path:
        """Per-clip features, such as embeddings, in a directory for each extractor."""
        return self.root / "features"

    @property
    def jobs_directory(self) -> Path:
        """Slurm task lists and logs, timings, tracebacks and profiles."""
        return self.root / "jobs"

    @property
    def previews_directory(self) -> Path:
        """Cached thumbnails and preview videos."""
        return self.root / "previews"

    def list_clip_directories(self) -> list[Path]:
        """List the directories whose files show one clip each, and have its source's id in their names."""
        return [
            *(view.annotations_directory for view in self.list_annotation_sets()),
            self.previews_directory,
            *self.features_directory.glob("*/"),
        ]

    def read_id(self) -> str:
        """Return an id that survives a move. A dataset of release 0.1.0 is identified by its path."""
        return read_json(self.root / DATASET_MARKER_FILE).get("id") or compute_short_hash(self.root)

    def acquire_write_lock(self) -> AbstractContextManager[None]:
        """Return the lock for rebuilding the catalog or the shards: a lease, so a dead holder loses it."""
        require(self.snapshot is None, f"the snapshot {self.snapshot} of {self} is read-only")
        return acquire_lease(self.root / ".lease")

    def acquire_lock_if_writable(self) -> AbstractContextManager[None]:
        """Like `acquire_write_lock`, for a command that only reads. A read-only dataset needs no lock."""
        return self.acquire_write_lock() if os.access(self.root, os.W_OK) else nullcontext()

    def acquire_exclusions_lock(self) -> AbstractContextManager[None]:
        """Return the lock for writing the exclusions, which must not wait for a shard write."""
        return acquire_lease(self.root / ".exclusions-lease")

    def delete_stale_temporary_files(self) -> None:
        """Delete the partial files of killed processes."""
        for directory in {
            self.root,
            *(path for view in self.list_annotation_sets() for path in view._list_subdirectories()),
            *self.features_directory.glob("*/"),
            *self.snapshots_directory.glob("*/"),
        }:
            delete_stale_temporary_files(directory)

    def _format_view_flags(self) -> str:
        flags = {"--annotations": self.annotation_set, "--snapshot": self.snapshot}
        return "".join(f" {flag} {name}" for flag, name in flags.items() if name)

    def _list_subdirectories(self) -> list[Path]:
        return [getattr(self, name) for name in dir(self) if name.endswith("_directory")]


def _validate_name(name: str, description: str) -> str:
    require(
        _NAME.fullmatch(name),
        f"the name of {description} must be at most 64 letters, digits, '_', '.' or '-', "
        f"and start with a letter or digit, got {name!r}",
    )
    return name


def _has_tables(path: Path) -> bool:
    return (path / "catalog/clips.parquet").exists() or (path / "shards/index.parquet").exists()
