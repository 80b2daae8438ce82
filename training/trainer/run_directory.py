"""The output directory of a training run: its metadata and checkpoints.

A sample key identifies one annotated clip, and contains the id of its source, the video that it was cut from.
A part is one file of a checkpoint: the weights, the optimizer state, or the moving average (EMA) of the
weights.
"""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tiktok3k.dataset.layout import check_format_version
from tiktok3k.errors import require, wrap_parse_errors
from tiktok3k.options import format_flag_name
from tiktok3k.shards.unpacked import get_source_id
from tiktok3k.storage.atomic import (
    commit_file,
    list_file_names,
    read_json,
    reserve_temporary_path,
    write_json,
)
from tiktok3k.video.formats import compute_content_sha256
from training.config import MUTABLE_ON_RESUME, TrainingConfig

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1
RUN_FILE = "run.json"
MODEL_PART, OPTIMIZER_PART, EMA_PART = "model", "optimiser", "ema"
"""The file stems of a checkpoint."""
_SAMPLE_KEYS_FILE = "clips.json"
_CHECKPOINT_PREFIX = "step-"


@dataclass(frozen=True)
class TrainingRun:
    """A training run. All fields except `directory` are keys of `run.json`."""

    directory: Path
    config: TrainingConfig
    indexes: list[list[Any]]
    """For each dataset, a hash of its annotated clips and their splits, and its sampling weight."""
    annotator: dict[str, Any] | None
    """The settings and weight hashes of the model that predicted the first dataset's poses."""
    init_from: str | None = None
    """The absolute path of the run that supplied the initial weights."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read `run.json`. Raise if it is missing or has an unsupported format version."""
        require(
            (directory / RUN_FILE).is_file(),
            f"{directory} is not a training run (it has no {RUN_FILE}); create one with `tiktok3k train`",
        )
        record = read_json(directory / RUN_FILE)
        check_format_version(record.pop("format_version"), directory, FORMAT_VERSION)
        return cls(directory, TrainingConfig(**record.pop("config")), **record)

    def write_file(self) -> None:
        """Write `run.json` atomically."""
        record = {name: value for name, value in asdict(self).items() if name != "directory"}
        write_json(self.directory / RUN_FILE, {"format_version": FORMAT_VERSION, **record})

    def write_sample_keys(self, keys: Sequence[Sequence[str]]) -> None:
        """Store each dataset's clips as `KEY/SPLIT`, to distinguish removed clips from other changes."""
        write_json(self.directory / _SAMPLE_KEYS_FILE, keys)

    def read_sample_keys(self) -> list[list[str]] | None:
        """Return what `write_sample_keys` stored, or None for a run of release 0.1.0."""
        return read_json(path) if (path := self.directory / _SAMPLE_KEYS_FILE).exists() else None

    def read_training_source_ids(self) -> set[str]:
        """Return the ids of the training videos. A run of release 0.1.0 did not record any."""
        keys = (key.rpartition("/") for keys in self.read_sample_keys() or () for key in keys)
        return {get_source_id(sample_key) for sample_key, _, split in keys if split == "train"}

    def merge_resume_config(self, overrides: Mapping[str, Any], force: bool) -> TrainingConfig:
        """Apply `overrides` to the stored config. Changes outside `MUTABLE_ON_RESUME` need `force`."""
        stored = asdict(self.config)
        config = TrainingConfig(**{**stored, **overrides})
        conflicts = [
            f"{format_flag_name(name)}={stored[name]} (got {value})"
            for name, value in overrides.items()
            if getattr(config, name) != stored[name] and name not in MUTABLE_ON_RESUME
        ]
        require(
            force or not conflicts,
            f"{self.directory} was started with {', '.join(conflicts)}. "
            "Omit the conflicting flags, choose another --out, or resume anyway with --force",
        )
        return config

    @property
    def samples_directory(self) -> Path:
        """The directory of validation videos."""
        return self.directory / "samples"

    @property
    def checkpoints_directory(self) -> Path:
        """The directory with one subdirectory per checkpoint."""
        return self.directory / "checkpoints"

    @property
    def checkpoint_steps(self) -> list[int]:
        """The steps that have a checkpoint on disk, in ascending order."""
        suffixes = [
            name.removeprefix(_CHECKPOINT_PREFIX)
            for name in list_file_names(self.checkpoints_directory)
            if name.startswith(_CHECKPOINT_PREFIX)
        ]
        return sorted(int(suffix) for suffix in suffixes if suffix.isdigit())

    def get_checkpoint_path(self, step: int) -> Path:
        """Return the checkpoint directory of `step`, which may not exist."""
        return self.checkpoints_directory / f"{_CHECKPOINT_PREFIX}{step:08d}"

    def require_checkpoint(self) -> None:
        """Raise unless the run has a checkpoint."""
        require(self.checkpoint_steps, f"{self.directory} has no checkpoint yet")

    def resolve_step(self, step: int | None) -> int:
        """Return `step`, or if it is None the latest one. Raise unless it has a checkpoint."""
        self.require_checkpoint()
        steps = self.checkpoint_steps
        require(
            step is None or step in steps,
            f"{self.directory} has no checkpoint of step {step}, only of {', '.join(map(str, steps))}; "
            "training deletes all but the last --keep-checkpoints",
        )
        return steps[-1] if step is None else step

    def compute_weight_hashes(self, step: int) -> dict[str, str]:
        """Return the SHA-256 of the model's weights at `step`, and of their EMA if any, by file name."""
        paths = [self._get_part_path(step, name) for name in (MODEL_PART, EMA_PART)]
        return {path.name: compute_content_sha256(path) for path in paths if path.exists()}

    def save_checkpoint(self, step: int, parts: Mapping[str, Mapping[str, "Tensor"]]) -> None:
        """Write a checkpoint atomically, one safetensors file per part, and then delete the oldest ones."""
        from safetensors.torch import save_file

        with reserve_temporary_path(self.checkpoints_directory) as temporary_directory:
            temporary_directory.mkdir()
            for name, tensors in parts.items():
                path = temporary_directory / f"{name}.safetensors"
                state_dict = {key: tensor.detach().contiguous() for key, tensor in tensors.items()}
                save_file(state_dict, path, {"format_version": str(FORMAT_VERSION)})
                commit_file(path, path)
            commit_file(temporary_directory, self.get_checkpoint_path(step))
        for old_step in self.checkpoint_steps[: -self.config.keep_checkpoints]:
            # Renaming first keeps a partly deleted checkpoint out of `checkpoint_steps`.
            with reserve_temporary_path(self.checkpoints_directory) as temporary_directory:
                shutil.move(self.get_checkpoint_path(old_step), temporary_directory)

    def load_checkpoint_file(self, *part_names: str, step: int | None = None) -> dict[str, "Tensor"]:
        """Load the first of `part_names` in the checkpoint of `step`, by default the latest, onto the CPU."""
        from safetensors.torch import load_file

        step = self.resolve_step(step)
        paths = [self._get_part_path(step, name) for name in part_names]
        path = next(filter(Path.exists, paths), paths[-1])
        with wrap_parse_errors(path, "delete its directory to resume from the previous checkpoint"):
            return load_file(path)

    def _get_part_path(self, step: int, part_name: str) -> Path:
        return self.get_checkpoint_path(step) / f"{part_name}.safetensors"
