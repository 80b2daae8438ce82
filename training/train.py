"""`python -m training.train`: fine-tunes a model on the shards of one or more datasets.

The model is Stable Video Diffusion (SVD), conditioned on a person's photo (appearance) and on poses. A shard
is a WebDataset tar file of annotated clips. `--preset dancer` is the full model of the DANCER paper, and
`--preset tiny` is a small one for CPUs.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tiktok3k.cli import run_command
from tiktok3k.cluster.slurm import SlurmOptions
from tiktok3k.errors import require
from training.config import DatasetWeights, TrainingConfig
from training.trainer.run_directory import TrainingRun
from training.trainer.slurm_job import submit_training_job

EXIT_CODE_INTERRUPTED = 75
"""The exit code after a stop signal: a checkpoint is saved, and steps remain."""


def run_train(
    *datasets: Annotated[str, Parameter(name="DATASET")],
    out: Path,
    weights: Annotated[list[float] | None, Parameter(consume_multiple=True)] = None,
    init_from: Path | None = None,
    force: bool = False,
    profile: bool = False,
    config_options: TrainingConfig = TrainingConfig(),
    slurm_options: SlurmOptions = SlurmOptions(),
) -> int:
    """Fine-tune SVD with the appearance and pose modules, or resume a run.

    Args:
        datasets: The directory or fsspec URL of each dataset to train on.
        out: The run directory. If it holds a run, training resumes with the stored config.
        weights: The sampling weight of each dataset. Default: equal weights.
        init_from: Initialize from the weights of this run, for a second training stage.
        force: Continue even if the config or the clips changed, or a dataset is only partly annotated.
        profile: Profile the fourth step, and write the result to RUN/profile.
        config_options: The hyperparameters.
        slurm_options: Whether and how to submit a Slurm job.
    """
    dataset_weights = _parse_dataset_weights(datasets, weights)
    from training.trainer.setup import plan_run

    run = plan_run(dataset_weights, out, config_options, init_from, _get_world_size(slurm_options), force)
    current_step = max(run.checkpoint_steps, default=0)
    if current_step < run.config.steps:
        _validate_environment(run, slurm_options.slurm)
        if slurm_options.slurm:
            job_id = submit_training_job(run, dataset_weights, slurm_options, force, profile)
            print(f"Submitted job {job_id}. Its log is {out}/slurm-{job_id}.log")
            return 0
        from training.trainer.loop import train_model

        current_step = train_model(run, dataset_weights, profile)
    return _report_result(run, current_step)


def _parse_dataset_weights(datasets: Sequence[str], weights: Sequence[float] | None) -> DatasetWeights:
    require(datasets, "no dataset was passed; run `tiktok3k train DIR --out RUN`")
    require(len(set(datasets)) == len(datasets), f"datasets must be distinct, got {', '.join(datasets)}")
    weights = weights or [1.0] * len(datasets)
    require(
        len(weights) == len(datasets),
        f"--weights must have one value per dataset ({len(datasets)}), got {len(weights)}",
    )
    return dict(zip(datasets, weights, strict=True))


def _get_world_size(slurm_options: SlurmOptions) -> int:
    if slurm_options.slurm:
        return slurm_options.nodes * (slurm_options.gpus or 1)
    return int(os.environ.get("WORLD_SIZE", 1))


def _validate_environment(run: TrainingRun, uses_slurm: bool) -> None:
    """Raise unless the GPU, experiment tracker and pretrained weights are available. Download the weights."""
    from tiktok3k.models.runtime import select_device
    from training.model.weights import fetch_pretrained_weights
    from training.trainer.metrics_logger import require_tracker

    config = run.config
    if config.preset != "tiny" and config.base == TrainingConfig().base and not uses_slurm:
        require(select_device().type == "cuda", "--preset dancer needs a GPU; use --slurm, or --preset tiny")
    require_tracker(config.tracker)
    if config.preset != "tiny":
        fetch_pretrained_weights(config, run.directory)


def _report_result(run: TrainingRun, step: int) -> int:
    """Print the summary on rank 0, and return the exit code."""
    is_finished = step >= run.config.steps
    if os.environ.get("RANK", "0") == "0":
        print(f"Step {step:,} of {run.config.steps:,} is saved in {run.get_checkpoint_path(step)}")
        if is_finished:
            print(f"Next: tiktok3k animate {run.directory} --reference PHOTO --driving VIDEO --out dance.mp4")
        else:
            print("Stopped. Run the same command to resume.")
    return 0 if is_finished else EXIT_CODE_INTERRUPTED


if __name__ == "__main__":
    run_command("python -m training.train", run_train)
