"""The training loop, for a single process or for distributed training.

A `ClipStream` is an endless `IterableDataset` of frame sequences and their pose images. A stop signal, such
as SIGTERM, makes training save a checkpoint and exit.
"""

import logging
import time
from contextlib import closing, nullcontext
from pathlib import Path

from accelerate import Accelerator

from tiktok3k.diagnostics.profiler import record_profile
from tiktok3k.diagnostics.progress import create_progress_bar
from tiktok3k.formatting import format_count
from tiktok3k.models.runtime import Runtime
from tiktok3k.shards.stream import ClipStream
from tiktok3k.storage.lease import acquire_lease
from training.config import DatasetWeights
from training.model.components import load_svd
from training.model.sampler import VideoSampler
from training.trainer.data_loader import iter_batches, open_stream, open_validation_stream
from training.trainer.metrics_logger import MetricsLogger
from training.trainer.run_directory import TrainingRun
from training.trainer.setup import initialize_run_directory
from training.trainer.signals import catch_stop_signals
from training.trainer.state import load_weights
from training.trainer.trainer import Trainer, create_accelerator
from training.trainer.validation import run_validation

logger = logging.getLogger(__name__)

_PROFILE_WARMUP_STEPS = 3


def train_model(run: TrainingRun, datasets: DatasetWeights, profile: bool = False) -> int:
    """Open the data, lock and initialize the run directory, and train. Return the last saved step."""
    accelerator = create_accelerator(run.config, run.directory)
    train_stream = open_stream(datasets, "train", run.config)
    validation_stream, validation_split = open_validation_stream(datasets, run.config)
    if accelerator.is_main_process:
        print(_format_data_summary(train_stream, validation_split))
    accelerator.wait_for_everyone()
    # The lease is a file lock on the run directory, which keeps a second job from writing to it.
    with acquire_lease(run.directory / ".lease") if accelerator.is_main_process else nullcontext():
        if accelerator.is_main_process:
            initialize_run_directory(run, datasets)
        accelerator.wait_for_everyone()
        return run_training_loop(run, train_stream, validation_stream, accelerator, profile)


def run_training_loop(
    run: TrainingRun,
    train_stream: ClipStream,
    validation_stream: ClipStream,
    accelerator: Accelerator,
    profile: bool = False,
) -> int:
    """Train until `run.config.steps` or a stop signal. Return the last step, which has a checkpoint."""
    config, is_main = run.config, accelerator.is_main_process
    runtime = Runtime.select_for_diffusion(accelerator.device, config.compile, training=True)
    logger.debug("%s", runtime)
    model, frozen = load_svd(config, run.directory, runtime)  # Stable Video Diffusion: UNet; VAE and encoders
    if run.init_from and not run.checkpoint_steps:
        load_weights(model, TrainingRun.from_directory(Path(run.init_from)))
    trainer = Trainer(model, frozen, config, accelerator)
    state = trainer.state
    if run.checkpoint_steps:
        state.restore_checkpoint(run)
    assert config.global_batch
    train_stream.start = state.step * config.global_batch

    metrics_logger = MetricsLogger(run, accelerator, state.step) if is_main else None
    profile_step = min(state.step + _PROFILE_WARMUP_STEPS, config.steps - 1) if profile and is_main else None
    should_stop = False
    with (
        catch_stop_signals() as caught_signals,
        closing(iter_batches(train_stream, config, pin_memory=runtime.device.type == "cuda")) as batches,
        create_progress_bar(
            description="Training", unit="step", quiet=not is_main, initial=state.step, total=config.steps
        ) as progress_bar,
    ):
        while state.step < config.steps and not should_stop:
            with record_profile(run.directory / "profile") if state.step == profile_step else nullcontext():
                start_time = time.perf_counter()
                loss, data_wait_s, should_stop = trainer.train_step(batches, bool(caught_signals))
                step_s = time.perf_counter() - start_time
            progress_bar.set_postfix(loss=loss, refresh=False)
            progress_bar.update()
            if metrics_logger is None:  # only rank 0 logs, saves and validates
                continue
            metrics = {
                "loss": loss,
                "samples_per_s": config.global_batch / step_s,
                "data_wait_share": data_wait_s / step_s,  # the fraction of time spent waiting for data
            }
            metrics_logger.log_metrics(state.step, metrics)
            is_last_step = state.step == config.steps
            if is_last_step or should_stop or state.step % config.save_every == 0:
                state.save_checkpoint(run)
                logger.debug("saved the checkpoint of step %d", state.step)
            is_validation_step = is_last_step or state.step % config.validate_every == 0
            if is_validation_step and not should_stop and not caught_signals:
                sampler = VideoSampler(model, frozen, config)
                run_validation(sampler, validation_stream, metrics_logger, state.step)
        accelerator.wait_for_everyone()
    accelerator.end_training()
    return state.step


def _format_data_summary(train_stream: ClipStream, validation_split: str) -> str:
    skipped = "".join(
        f"; {clip_count:,} skipped as {reason.replace('_', ' ')}"
        for reason, clip_count in train_stream.skipped.items()
        if clip_count
    )
    clips = format_count(train_stream.clip_count, "clip")
    return f"Training on {clips}{skipped}; validating on {validation_split} clips"
