"""Logging of metrics and sample videos to the run directory and the experiment tracker."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from accelerate.tracking import get_available_trackers
from PIL import Image

from tiktok3k.errors import require
from tiktok3k.storage.atomic import write_atomically
from tiktok3k.video.writer import VideoWriter
from training.trainer.run_directory import TrainingRun

_METRIC_NAMES = ("loss", "validation_loss", "samples_per_s", "data_wait_share")
"""The last is the fraction of a step's time that was spent waiting for data."""
_CSV_COLUMNS = ("step", *_METRIC_NAMES)
_SAMPLE_VIDEO_FPS = 8


def require_tracker(name: str) -> None:
    """Raise unless the tracker is installed, because Accelerate would train without it."""
    choices = [*map(str, get_available_trackers()), "none"]
    require(name in choices, f"--tracker {name} is not installed; choose from {', '.join(choices)}")


class MetricsLogger:
    """Writes to `losses.csv`, `samples/` and the tracker.

    The constructor discards the metrics after `start_step`, which a killed run logged but did not checkpoint.
    """

    def __init__(self, run: TrainingRun, accelerator: Any, start_step: int) -> None:
        self._run, self._accelerator = run, accelerator
        self._csv_path = run.directory / "losses.csv"
        rows = self._csv_path.read_text().splitlines(keepends=True)[1:] if self._csv_path.exists() else []
        rows = [row for row in rows if row.endswith("\n") and int(row.partition(",")[0]) <= start_step]
        with write_atomically(self._csv_path) as temporary_path:
            temporary_path.write_text("".join([",".join(_CSV_COLUMNS), "\n", *rows]))
        accelerator.init_trackers("logs", init_kwargs={"tensorboard": {"purge_step": start_step + 1}})

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append the row of `step`, with empty cells for the columns that `metrics` lacks."""
        cells = [f"{metrics[name]:.8g}" if name in metrics else "" for name in _METRIC_NAMES]
        with self._csv_path.open("a") as file:
            print(step, *cells, sep=",", file=file)
        self._accelerator.log(dict(metrics), step)

    def log_validation_loss(self, step: int, loss: float) -> None:
        """Set `validation_loss` in the last row, which must be the row of `step`."""
        *rows, last_row = self._csv_path.read_text().splitlines()
        cells = last_row.split(",")
        cells[_CSV_COLUMNS.index("validation_loss")] = f"{loss:.8g}"
        with write_atomically(self._csv_path) as temporary_path:
            temporary_path.write_text("\n".join([*rows, ",".join(cells), ""]))
        self._accelerator.log({"validation_loss": loss}, step)

    def log_video(self, step: int, frames: list[np.ndarray]) -> None:
        """Write RGB `frames`, uint8 [height, width, 3], to an MP4 file and to the tracker."""
        with (
            write_atomically(self._run.samples_directory / f"step-{step:08d}.mp4") as temporary_path,
            VideoWriter(temporary_path, _SAMPLE_VIDEO_FPS) as writer,
        ):
            for frame in frames:
                writer.write_frame(frame)
        for tracker in self._accelerator.trackers:
            if tracker.name == "tensorboard":
                _write_gif_summary(tracker.tracker, step, frames)
            else:
                tracker.log_images({"sample": [Image.fromarray(frame) for frame in frames]}, step=step)


def _write_gif_summary(summary_writer: Any, step: int, frames: list[np.ndarray]) -> None:
    from tensorboard.compat.proto.summary_pb2 import Summary

    first_image, *other_images = map(Image.fromarray, frames)
    gif, frame_duration_ms = io.BytesIO(), 1000 // _SAMPLE_VIDEO_FPS
    first_image.save(
        gif, "GIF", save_all=True, append_images=other_images, duration=frame_duration_ms, loop=0
    )
    width, height = first_image.size
    image = Summary.Image(height=height, width=width, encoded_image_string=gif.getvalue())
    summary_writer.file_writer.add_summary(Summary(value=[Summary.Value(tag="sample", image=image)]), step)
