"""Stores per-clip features, such as embeddings, as `features/NAME/CLIP_ID-SOURCE_ID.vVERSION.npz`.

NAME is that of the extractor plugin, and SOURCE_ID identifies the video that the clip was cut from.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError, require, wrap_parse_errors
from tiktok3k.features.base import Features
from tiktok3k.features.extractors import FEATURE_EXTRACTORS
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.storage.atomic import list_file_names, read_json, write_atomically, write_json

logger = logging.getLogger(__name__)

_RECORD_FILE = "extractor.json"


def get_feature_key(clip: Mapping[str, Any]) -> str:
    """Return `CLIP_ID-SOURCE_ID` for `clip`, a row of the dataset's table of clips."""
    return f"{clip['clip_id']}-{clip['source_id']}"


@dataclass(frozen=True)
class FeatureStore:
    """The results of one version of one extractor. Those of other versions count as missing."""

    dataset: DatasetDirectory
    name: str
    plugin: str
    """The name by which the registry finds the extractor."""
    version: int

    @classmethod
    def from_dataset(cls, dataset: DatasetDirectory, name: str) -> Self:
        """Open the features `name` at the installed extractor's version, or else at the recorded one."""
        path = dataset.features_directory / name / _RECORD_FILE
        require(
            path.exists(), f"{dataset} has no features {name!r}; run `tiktok3k features {dataset} {name}`"
        )
        record = read_json(path)
        version = record["version"]
        # A dataset may come from anyone, so a module that it names is never imported.
        if record["plugin"] in FEATURE_EXTRACTORS.list_names():
            try:
                version = FEATURE_EXTRACTORS.load_plugin(record["plugin"]).version
            except Tiktok3kError as error:
                logger.debug("Using the recorded version of %s: %s", name, error)
        return cls(dataset, name, record["plugin"], version)

    @property
    def directory(self) -> Path:
        """The directory that holds this extractor's files."""
        return self.dataset.features_directory / self.name

    def get_path(self, key: str) -> Path:
        """Return the path of the features of `key`, which is from `get_feature_key`."""
        return self.directory / f"{key}.v{self.version}.npz"

    def get_failure_path(self, key: str) -> Path:
        """Return the path of the file that records why `key` failed."""
        return self.directory / f"{key}.v{self.version}.failed.json"

    def list_keys(self) -> set[str]:
        """List the keys that have features, except for clips that are removed, rejected or lack consent."""
        is_excluded = Exclusions.from_dataset(self.dataset).is_excluded
        return {key for key in self._list_keys_with_suffix("npz") if not is_excluded(key)}

    def list_failed_keys(self) -> set[str]:
        """List the keys on which the extractor failed."""
        return self._list_keys_with_suffix("failed.json")

    def read_features(self, key: str) -> dict[str, Any]:
        """Read the features of `key`. Numeric arrays stay arrays; the rest become Python values."""
        hint = f"run `tiktok3k verify {self.dataset} --repair`"
        with wrap_parse_errors(path := self.get_path(key), hint), np.load(path) as file:
            arrays = dict(file)
        return {
            name: array.tolist() if array.ndim == 0 or array.size == 0 or array.dtype.kind == "U" else array
            for name, array in arrays.items()
        }

    def write_features(self, key: str, features: Features) -> None:
        """Write the features of `key` atomically."""
        arrays: dict[str, Any] = {name: np.asarray(value) for name, value in features.items()}
        for name, array in arrays.items():
            require(
                array.dtype.kind in "biufU",  # bool, int, unsigned int, float or str
                f"the feature {self.name}.{name} must be a number, a string, a list of either or an array, "
                f"got {type(features[name]).__name__}",
            )
        with write_atomically(self.get_path(key)) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)

    def write_extractor_record(self) -> None:
        """Record the extractor and its version, for readers that do not have it installed."""
        write_json(self.directory / _RECORD_FILE, {"plugin": self.plugin, "version": self.version})

    def delete_replaced_versions(self) -> None:
        """Delete the files of other versions, for the keys that this version has."""
        keys = self._list_keys_with_suffix("npz")
        for name in list_file_names(self.directory):
            if (key := name.partition(".")[0]) in keys and name != self.get_path(key).name:
                (self.directory / name).unlink(missing_ok=True)

    def _list_keys_with_suffix(self, extension: str) -> set[str]:
        suffix = f".v{self.version}.{extension}"
        return {
            name.removesuffix(suffix) for name in list_file_names(self.directory) if name.endswith(suffix)
        }


def list_feature_stores(dataset: DatasetDirectory) -> list[FeatureStore]:
    """Open the features of every extractor that has run on `dataset`."""
    paths = sorted(dataset.features_directory.glob(f"*/{_RECORD_FILE}"))
    return [FeatureStore.from_dataset(dataset, path.parent.name) for path in paths]
