"""Training samples per CPU second on one core, against PNG directories and MP4 files read with decord."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
from PIL import Image

from benchmarks.common import measure_cost, report_metric
from tiktok3k.body.dwpose import draw_dwpose
from tiktok3k.cli import run_command
from tiktok3k.shards.preview import iter_colorized_frames
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.shards.stream import ClipStream
from tiktok3k.shards.transforms import STACK_NAMES, CropResizeTransform, read_keypoints
from tiktok3k.video.geometry import Size

_SIZE = Size(576, 1024)
_SHORT_WINDOW = 8
_LONG_WINDOW, _LONG_WINDOW_FPS = 81, 16
_LONG_WINDOW_SIZES = (_SIZE, Size(480, 832))
_PAGE_BYTES = 4096

Loader = Callable[[int], Iterable[Any]]
"""Returns the tensors of a sample, given its number."""


def main(dataset: Path, sample_count: int = 40, frame_count: int = 240) -> None:
    """Load samples from the training clips of height 1024.

    The baselines' files are written with the default settings of Pillow and x264.

    Args:
        dataset: The dataset directory.
        sample_count: The number of 8-frame samples that each loader reads. It reads a quarter as many
            81-frame samples.
        frame_count: The maximum number of frames per clip to export for the 8-frame baselines.
    """
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    stream = ClipStream(dataset, max_enlargement=1.01)
    [shards] = stream.readers
    rows = [row for row in shards.index.to_pylist() if row["split"] == "train"]
    rows = [row for row in rows if row["height"] == _SIZE.height]
    stored_kb = sum(member["size"] for row in rows for member in row["members"]) / 1000
    report_metric("Size per frame", stored_kb / sum(row["frames"] for row in rows), max_value=50, unit=" kB")
    with tempfile.TemporaryDirectory() as temporary_directory:
        samples = {
            Path(temporary_directory, row["clip_id"]): SampleReader(row, shards.read_range) for row in rows
        }
        for directory, sample in samples.items():
            _export_short_window_files(sample, directory, frame_count)
        clips = [(directory, min(sample.row["frames"], frame_count)) for directory, sample in samples.items()]
        _compare_short_windows(stream, clips, sample_count)
        directories = {}
        for directory, sample in samples.items():
            if sample.size == _SIZE:  # otherwise the two loaders would decode different sizes
                directories[directory.name] = directory / "whole"
                _export_long_window_files(sample, directories[directory.name])
        for size in _LONG_WINDOW_SIZES:
            _compare_long_windows(dataset, directories, size, max(sample_count // 4, 1))


def _compare_short_windows(stream: ClipStream, clips: Sequence[tuple[Path, int]], sample_count: int) -> None:
    """Load 8 consecutive frames of RGB and four maps, and one RGB reference frame."""

    def load_sample(read_frames: Callable[[Path, list[int]], np.ndarray], number: int) -> list[torch.Tensor]:
        directory, frame_count = clips[number % len(clips)]
        generator = np.random.default_rng(number)
        start = int(generator.integers(frame_count - _SHORT_WINDOW + 1))
        indices = {name: list(range(start, start + _SHORT_WINDOW)) for name in STACK_NAMES}
        indices["rgb"].append(int(generator.integers(frame_count)))
        return [torch.from_numpy(read_frames(directory / name, indices[name])) for name in STACK_NAMES]

    loaders: dict[str, Loader] = {
        "stream": lambda number: stream.get_sample(number).values(),
        "PNG": partial(load_sample, _read_png_frames),
        "decord": partial(load_sample, _read_video_frames),
    }
    rates = _measure_rates("8 frames of RGB and four maps", loaders, range(sample_count))
    report_metric("Speed over PNG", rates["stream"] / rates["PNG"], min_value=5)
    report_metric("Speed over decord", rates["stream"] / rates["decord"], min_value=2)


def _compare_long_windows(
    dataset: Path, directories: Mapping[str, Path], size: Size, sample_count: int
) -> None:
    """Load 81 frames at 16 fps of RGB and DWPose images. Both loaders read the same frames at `size`."""
    open_stream = partial(
        ClipStream, dataset, frames=_LONG_WINDOW, size=(size.height, size.width), fps=_LONG_WINDOW_FPS
    )
    stream, window_stream = open_stream(members=("rgb", "dwpose")), open_stream(members="frame_indices")
    items = map(window_stream.get_sample, range(10 * sample_count))
    windows = {
        item["number"]: (directories[item["clip_id"]], item["frame_indices"].tolist())
        for item in items
        if item["clip_id"] in directories
    }

    def load_with_decord(number: int) -> list[torch.Tensor]:
        directory, indices = windows[number]
        return [
            torch.from_numpy(_read_video_frames(directory / name, indices, size))
            for name in ("rgb", "dwpose")
        ]

    loaders: dict[str, Loader] = {
        "stream": lambda number: stream.get_sample(number).values(),
        "decord": load_with_decord,
    }
    label = f"81 frames of RGB and pose at {size.height}x{size.width}"
    rates = _measure_rates(label, loaders, list(windows)[:sample_count])
    report_metric("Speed over decord", rates["stream"] / rates["decord"], min_value=3)


def _measure_rates(label: str, loaders: Mapping[str, Loader], numbers: Sequence[int]) -> dict[str, float]:
    """Print and return the samples per CPU second. Loaders alternate, so that all meet the same load."""

    def load_sample(loader: Loader, number: int) -> None:
        for tensor in filter(torch.is_tensor, loader(number)):
            # Read every page, so that lazily allocated memory is paid for.
            tensor.as_strided([tensor.numel()], [1])[:: _PAGE_BYTES // tensor.itemsize].max()

    cpu_s = dict.fromkeys(loaders, 0.0)
    for loader in loaders.values():
        load_sample(loader, numbers[0])  # imports and warms up
    for number in numbers:
        for name, loader in loaders.items():
            cpu_s[name] += measure_cost(partial(load_sample, loader, number)).cpu_s
    rates = {name: len(numbers) / seconds for name, seconds in cpu_s.items()}
    print(f"{label}, samples per second:", {name: round(rate, 2) for name, rate in rates.items()})
    return rates


def _export_short_window_files(sample: SampleReader, directory: Path, max_frame_count: int) -> None:
    """Write the first frames and their colorized maps as PNG and MP4."""
    with _open_videos(directory, STACK_NAMES) as write_frame:
        for index, images in enumerate(islice(iter_colorized_frames(sample, _SIZE.height), max_frame_count)):
            images["depth"] = cv2.cvtColor(images["depth"], cv2.COLOR_GRAY2RGB)
            for name, image in images.items():
                image = cv2.resize(image, _SIZE)
                Image.fromarray(image).save(directory / f"{name}{index}.png")
                write_frame(name, image)


def _export_long_window_files(sample: SampleReader, directory: Path) -> None:
    """Write all frames and their DWPose images as MP4."""
    frame_indices = range(sample.row["frames"])
    images = CropResizeTransform.from_full_frame(sample, _SIZE.height).iter_images(
        sample, "rgb", frame_indices
    )
    with _open_videos(directory, ("rgb", "dwpose")) as write_frame:
        for image, keypoints in zip(images, read_keypoints(sample, frame_indices), strict=True):
            write_frame("rgb", image)
            write_frame("dwpose", draw_dwpose(keypoints, np.zeros(image.shape, np.uint8)))


@contextmanager
def _open_videos(directory: Path, names: Sequence[str]) -> Iterator[Callable[[str, np.ndarray], None]]:
    """Create `directory`, and yield a function that appends an RGB image to one of its videos `names`."""
    directory.mkdir()
    containers = {name: av.open(directory / f"{name}.mp4", "w") for name in names}
    streams = {
        name: container.add_stream("libx264", 30, width=_SIZE.width, height=_SIZE.height)
        for name, container in containers.items()
    }
    yield lambda name, image: containers[name].mux(
        streams[name].encode(av.VideoFrame.from_ndarray(image, "rgb24"))
    )
    for name, container in containers.items():
        container.mux(streams[name].encode(None))
        container.close()


def _read_png_frames(prefix: Path, frame_indices: list[int]) -> np.ndarray:
    return np.stack([Image.open(f"{prefix}{index}.png") for index in frame_indices])


def _read_video_frames(prefix: Path, frame_indices: list[int], size: Size = _SIZE) -> np.ndarray:
    import decord

    video = decord.VideoReader(f"{prefix}.mp4", width=size.width, height=size.height, num_threads=1)
    return video.get_batch(frame_indices).asnumpy()


if __name__ == "__main__":
    run_command("python -m benchmarks.stream", main)
