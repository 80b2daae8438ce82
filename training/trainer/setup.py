"""Validation of a run's data and config, and initialization of its directory.

A sample key identifies one annotated clip. Exclusions are clips that the user removed or rejected, or that
lack consent. The catalog is the dataset's table of clips, a snapshot is a saved copy of it, and shards are
the tar files that training reads. The `tiny` preset is a small, randomly initialized model for CPUs. An
annotation set is a named alternative version of a dataset's annotations, with its own shards.
"""

import shutil
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path

import numpy as np
import torch

from annotate.jobs.plan import AnnotationPlan
from tiktok3k.dataset.catalog import has_catalog
from tiktok3k.dataset.layout import DATASET_MARKER_FILE, DatasetDirectory
from tiktok3k.errors import require
from tiktok3k.formatting import format_count
from tiktok3k.shards.index import SAMPLE_KEY_COLUMN
from tiktok3k.shards.shard_reader import ShardReader
from tiktok3k.shards.stream import ClipStream
from tiktok3k.storage.atomic import (
    commit_file,
    delete_stale_temporary_files,
    list_file_names,
    reserve_temporary_path,
)
from training.config import DatasetWeights, TrainingConfig
from training.dataset_usage import record_training_videos
from training.trainer.data_loader import open_stream
from training.trainer.run_directory import RUN_FILE, TrainingRun

_ARCHITECTURE_FIELDS = (
    *("preset", "base", "dino", "clip_only", "skeleton_only"),
    *("pose_width", "pose_positions", "lora_rank"),  # `pose_width` is a channel count
)
"""The config fields that determine the architecture, which a run inherits from `--init-from`."""
_STEPS_PER_VAE_STEP = 4
"""The ratio of `--steps` to the default `--autoencoder-steps`."""
_SAMPLES_PER_VAE_BATCH = 2


def plan_run(
    datasets: DatasetWeights,
    run_directory: Path,
    requested_config: TrainingConfig,
    init_from: Path | None,
    world_size: int,
    force: bool,
) -> TrainingRun:
    """Resolve and validate the config and data of a new or resumed run, without writing any file."""
    stored_run = TrainingRun.from_directory(run_directory) if (run_directory / RUN_FILE).exists() else None
    require(
        stored_run or not list_file_names(run_directory),
        f"--out {run_directory} is not a training run and is not empty; choose another --out",
    )
    resumed_run = stored_run if stored_run and stored_run.checkpoint_steps else None
    if resumed_run:
        config = resumed_run.merge_resume_config(requested_config.overrides, force)
        resolved_init_from = resumed_run.init_from
    elif stored_run and not requested_config.overrides and not init_from:  # as in a submitted Slurm job
        config, resolved_init_from = TrainingConfig(**asdict(stored_run.config)), stored_run.init_from
    else:
        config = _resolve_new_config(requested_config, init_from)
        resolved_init_from = str(init_from.resolve()) if init_from else None
    config = _resolve_global_batch(config, world_size)

    if not force:
        _require_annotations(datasets, config)
    readers = open_stream(datasets, "train", config).readers
    # `digest` is a hash of a dataset's sample keys and splits, and `annotator` describes its pose model.
    indexes = [[reader.digest, weight] for reader, weight in zip(readers, datasets.values(), strict=True)]
    if resumed_run and not force:
        require(
            resumed_run.indexes == indexes or _has_only_exclusions(resumed_run, readers, datasets),
            f"{run_directory} was started with different clips or --weights. Start a second stage with "
            "--init-from and another --out, or resume anyway with --force",
        )
    return TrainingRun(run_directory, config, indexes, readers[0].annotator, resolved_init_from)


def initialize_run_directory(run: TrainingRun, datasets: DatasetWeights) -> None:
    """Write the run's metadata and, for the `tiny` preset, its base model. Call it on rank 0 only."""
    run.write_file()
    config = run.config
    readers = [
        ShardReader(location, annotations=config.annotations, snapshot=config.snapshot)
        for location in datasets
    ]
    run.write_sample_keys([_list_sample_keys(reader) for reader in readers])
    for location, reader in zip(datasets, readers, strict=True):
        record_training_videos(location, reader, run.directory)
    for directory in (run.directory, run.checkpoints_directory, run.samples_directory):
        delete_stale_temporary_files(directory)
    if config.preset == "tiny" and not (run.directory / "base").exists():
        _write_base_model(run, datasets)


def _resolve_new_config(requested_config: TrainingConfig, init_from: Path | None) -> TrainingConfig:
    inherited_fields = {}
    if init_from:
        initial_config = TrainingRun.from_directory(init_from).config
        inherited_fields = {name: getattr(initial_config, name) for name in _ARCHITECTURE_FIELDS}
    return TrainingConfig(**inherited_fields | requested_config.overrides).apply_preset()


def _resolve_global_batch(config: TrainingConfig, world_size: int) -> TrainingConfig:
    samples_per_pass = config.batch_size * world_size
    global_batch = config.global_batch or samples_per_pass
    require(
        global_batch % samples_per_pass == 0,
        f"--global-batch must be a multiple of --batch-size ({config.batch_size}) times the process count "
        f"({world_size}), got {global_batch}",
    )
    return replace(config, global_batch=global_batch)


def _require_annotations(datasets: DatasetWeights, config: TrainingConfig) -> None:
    """Raise if a local dataset has clips that are not annotated and written to shards."""
    for location in datasets:
        if not Path(location, DATASET_MARKER_FILE).exists():
            continue
        dataset = DatasetDirectory.from_path(Path(location))
        if not has_catalog(dataset):
            continue
        dataset = dataset.select_annotation_set(config.annotations).select_snapshot(config.snapshot)
        plan, command = AnnotationPlan(dataset), f"tiktok3k {dataset.format_annotate_command()}"
        require(
            not plan.missing_keys,
            f"{dataset} has {format_count(len(plan.missing_keys), 'clip')} still to annotate; "
            f"run `{command}`, or train on the annotated clips with --force",
        )
        # A sample needs repacking if the shards disagree with the catalog. A snapshot has its own splits.
        require(
            config.snapshot or not plan.find_sample_keys_to_repack(splits_only=True),
            f"the shards of {dataset} do not match its catalog; run `{command}`",
        )


def _list_sample_keys(reader: ShardReader) -> list[str]:
    rows = reader.index.select([SAMPLE_KEY_COLUMN, "split"]).to_pylist()
    return [f"{row[SAMPLE_KEY_COLUMN]}/{row['split']}" for row in rows]


def _has_only_exclusions(run: TrainingRun, readers: list[ShardReader], datasets: DatasetWeights) -> bool:
    """Return whether the data differs from the run's by exclusions alone, which must not stop a long job."""
    stored_keys = run.read_sample_keys()
    if stored_keys is None or [weight for _, weight in run.indexes] != list(datasets.values()):
        return False
    return all(
        [key for key in keys if not reader.exclusions.is_excluded(key)] == _list_sample_keys(reader)
        for keys, reader in zip(stored_keys, readers, strict=True)
    )


def _write_base_model(run: TrainingRun, datasets: DatasetWeights) -> None:
    """Copy the `tiny` base model from `run.init_from`, or create one and train its VAE."""
    from training.model.tiny import write_tiny_base

    config = run.config
    with reserve_temporary_path(run.directory) as temporary_path:
        if run.init_from:
            shutil.copytree(Path(run.init_from, "base"), temporary_path)
        else:
            step_count = config.autoencoder_steps
            if step_count is None:
                step_count = config.steps // _STEPS_PER_VAE_STEP
            stream = open_stream(datasets, "train", replace(config, frames=1))
            write_tiny_base(temporary_path, config.seed, _iter_vae_batches(stream, config.seed), step_count)
        commit_file(temporary_path, run.directory / "base")


def _iter_vae_batches(stream: ClipStream, seed: int) -> Iterator[torch.Tensor]:
    """Yield uint8 [batch, 3, height, width], with permuted RGB channels so that the VAE learns all hues."""
    rng = np.random.default_rng(seed)
    for start in count(0, _SAMPLES_PER_VAE_BATCH):
        samples = map(stream.get_sample, range(start, start + _SAMPLES_PER_VAE_BATCH))
        images = [image for sample in samples for image in (sample["rgb"][0], sample["reference"])]
        yield torch.stack([image[rng.permutation(3)] for image in images])
