"""The cold-start time of every command and public function against its baseline.

A baseline, from `benchmarks.baselines`, does the command's minimum work with third-party libraries alone.
"""

import http.server
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from cyclopts import Parameter
from PIL import Image

from benchmarks import baselines
from benchmarks.common import build_cli_command
from tiktok3k.cli import run_command
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.video.reader import VideoReader
from training.model.sampler import compute_context_windows

TRAINING_STEP_COUNT = 30
MOTION_STEP_COUNT = 1000
STREAM_SAMPLE_COUNT = 100
MAX_URL_COUNT = 200
CAPTION_COUNT = 7
ANIMATION_S = 2
# The defaults of `animate` for a model trained with `--preset tiny`.
_SAMPLING_STEP_COUNT, _WINDOW_FRAME_COUNT, _WINDOW_OVERLAP = 25, 8, 2
_GUIDANCE_BATCH_SIZE = 2  # classifier-free guidance: one unconditional and one conditional input
_DECODE_PROGRAM = """import glob, sys, tiktok3k, webdataset
for sample in webdataset.WebDataset(glob.glob(sys.argv[1] + "/shards/*.tar"), shardshuffle=False):
    tiktok3k.decode(sample)"""
_STREAM_PROGRAM = f"""import sys, tiktok3k
stream = tiktok3k.ClipStream(sys.argv[1], max_enlargement=20)
for _ in zip(range({STREAM_SAMPLE_COUNT}), stream): pass"""


class Case(NamedTuple):
    """A command line, and the command line of its baseline."""

    name: str
    command: list[str]
    baseline: list[str]


def main(
    video_directory: Path,
    work_directory: Path,
    *rules: Annotated[str, Parameter(allow_leading_hyphen=True)],
    only: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
) -> None:
    """Print the seconds of each command, those of its baseline, and their ratio.

    Args:
        video_directory: MP4 files, of which at least two show a dancer.
        work_directory: For the dataset and the training run.
        rules: Flags for `ingest`.
        only: Run only the cases whose names have these prefixes, on the files of an earlier call.
    """
    video_directory, work_directory = video_directory.resolve(), work_directory.resolve()
    output_directory = work_directory / "out"
    output_directory.mkdir(parents=True, exist_ok=True)
    ratios = {}
    with _serve_directory(video_directory) as base_url:
        for case in _iter_cases(video_directory, work_directory, output_directory, base_url, rules):
            if not only or case.name.startswith(only):
                command_s = _measure_seconds(case.command, output_directory)
                baseline_s = _measure_seconds(case.baseline, output_directory)
                ratio = ratios[case.name] = command_s / baseline_s
                print(f"{case.name:22}{command_s:8.2f} s{baseline_s:8.2f} s{ratio:7.1f}x", flush=True)
    print("Highest ratios:", ", ".join(sorted(ratios, key=ratios.get, reverse=True)[:5]))


def _iter_cases(
    video_directory: Path, work_directory: Path, output_directory: Path, base_url: str, rules: tuple[str, ...]
) -> Iterator[Case]:
    """Yield the cases lazily, since later ones are built from the output of earlier ones."""
    dataset = work_directory / "dataset"
    paths = sorted(video_directory.rglob("*.mp4"))
    url_file, manifest = work_directory / "links.txt", work_directory / "manifest.csv"
    url_file.write_text(
        "".join(f"{base_url}/{path.relative_to(video_directory)}\n" for path in paths[:MAX_URL_COUNT])
    )
    rows = "".join(f"{path},dance {index % CAPTION_COUNT},train\n" for index, path in enumerate(paths))
    manifest.write_text(f"url,caption,split\n{rows}")
    catalog_baseline = build_baseline_command(baselines.read_catalog, dataset)

    yield Case("help", build_cli_command("--help"), build_baseline_command(baselines.start_python))
    download_flags = ["--dataset", output_directory / "dataset", "--download-only", "--pause-seconds=0"]
    yield Case(
        "download",
        build_cli_command("ingest", url_file, *download_flags),
        build_baseline_command(baselines.download_urls, url_file, output_directory),
    )
    yield Case(
        "models --check",
        build_cli_command("models", "ingest", "--check"),
        build_baseline_command(baselines.load_detector),
    )
    ingest_command = build_cli_command("ingest", manifest, "--dataset", dataset, *rules)
    yield Case("ingest", ingest_command, build_baseline_command(baselines.decode_videos, video_directory))
    yield Case("again: ingest", ingest_command, catalog_baseline)
    yield Case("select", build_cli_command("select", dataset), catalog_baseline)
    yield Case("dry-run", build_cli_command("annotate", dataset, "--dry-run"), catalog_baseline)
    annotate_command = build_cli_command("annotate", dataset, "--annotator=lite")
    yield Case("annotate", annotate_command, build_baseline_command(baselines.annotate_samples, dataset))
    yield Case("again: annotate", annotate_command, catalog_baseline)
    yield Case("status", build_cli_command("status", dataset), catalog_baseline)
    yield Case("report", build_cli_command("report", dataset, "--out", output_directory), catalog_baseline)
    yield Case(
        "verify",
        build_cli_command("verify", dataset),
        build_baseline_command(baselines.compute_checksums, dataset),
    )
    for export_format, baseline in {
        "clips": build_baseline_command(baselines.transcode_videos, video_directory),
        "champ": build_baseline_command(baselines.encode_pngs, dataset),
        "diffsynth": build_baseline_command(baselines.transcode_rgb_and_seg, dataset),
        "coco": build_baseline_command(baselines.write_keypoints, dataset, output_directory, "clip"),
        "openpose": build_baseline_command(baselines.write_keypoints, dataset, output_directory, "frame"),
        "release": catalog_baseline,
    }.items():
        command = build_cli_command("export", dataset, "--format", export_format, "--out", output_directory)
        yield Case(f"export {export_format}", command, baseline)
    yield Case(
        "decode()",
        [sys.executable, "-c", _DECODE_PROGRAM, str(dataset)],
        build_baseline_command(baselines.decode_arrays, dataset),
    )
    yield Case(
        "ClipStream",
        [sys.executable, "-c", _STREAM_PROGRAM, str(dataset)],
        build_baseline_command(baselines.decode_training_samples, dataset, STREAM_SAMPLE_COUNT),
    )
    yield Case(
        "evaluate",
        build_cli_command("evaluate", video_directory, video_directory, "--out", output_directory),
        build_baseline_command(baselines.decode_videos, video_directory, video_directory),
    )

    kept_files = _list_kept_source_files(dataset)
    first_video, last_video = kept_files[0], kept_files[-1]
    yield Case(
        "match",
        build_cli_command("match", first_video, last_video),
        build_baseline_command(baselines.estimate_poses, first_video, last_video),
    )
    yield from _iter_training_cases(dataset, first_video, work_directory, output_directory)
    dataset_copy = work_directory / "dataset_copy"
    shutil.rmtree(dataset_copy, ignore_errors=True)
    shutil.copytree(dataset, dataset_copy)
    yield Case(
        "remove",
        build_cli_command("remove", dataset_copy, "--source", first_video, "--yes"),
        build_baseline_command(baselines.copy_shard, dataset, output_directory),
    )


def _iter_training_cases(
    dataset: Path, driving_video: str, work_directory: Path, output_directory: Path
) -> Iterator[Case]:
    run_directory, motion_directory = work_directory / "run", work_directory / "motion"
    reference_path, output_path = work_directory / "reference.png", output_directory / "generated.mp4"
    flags = ["--preset=tiny", f"--steps={TRAINING_STEP_COUNT}", "--autoencoder-steps=0"]
    yield Case(
        "train",
        build_cli_command("train", dataset, "--out", run_directory, *flags),
        build_baseline_command(baselines.run_unet, run_directory, "train", TRAINING_STEP_COUNT),
    )
    with VideoReader(Path(driving_video)) as reader:
        frames = [frame.to_rgb() for frame in reader.iter_frames() if frame.time_s < ANIMATION_S]
    Image.fromarray(frames[len(frames) // 2]).save(reference_path)
    flags = ["--reference", reference_path, "--driving", driving_video, f"--seconds={ANIMATION_S}"]
    pass_count = _SAMPLING_STEP_COUNT * len(
        compute_context_windows(len(frames), _WINDOW_FRAME_COUNT, _WINDOW_OVERLAP)
    )
    yield Case(
        "animate",
        build_cli_command("animate", run_directory, *flags, "--out", output_path),
        build_baseline_command(baselines.run_unet, run_directory, "infer", pass_count, _GUIDANCE_BATCH_SIZE),
    )
    yield Case(
        "motion: train",
        build_cli_command("train-motion", dataset, "--out", motion_directory, f"--steps={MOTION_STEP_COUNT}"),
        build_baseline_command(baselines.train_motion, MOTION_STEP_COUNT),
    )
    yield Case(
        "motion: prompt",
        build_cli_command("animate", motion_directory, "--prompt=dance", "--pose-only", "--out", output_path),
        build_baseline_command(baselines.train_motion, 0),
    )


def build_baseline_command(function: Callable[..., None], *arguments: object) -> list[str]:
    """Return the command line that calls `function` of `benchmarks.baselines` in a new process."""
    return [sys.executable, "-m", baselines.__name__, function.__name__, *map(str, arguments)]


def _list_kept_source_files(dataset: Path) -> list[str]:
    """List the input video of each clip that passed the filters."""
    directory = DatasetDirectory.from_path(dataset)
    sources, clips = catalog.read_sources(directory).to_pylist(), catalog.read_clips(directory).to_pylist()
    return [sources[clip["source_row"]]["file"] for clip in clips if clip["kept"]]


def _measure_seconds(command: list[str], output_directory: Path) -> float:
    """Return the wall time of `command`, and empty `output_directory` afterward."""
    start_time = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    wall_s = time.perf_counter() - start_time
    if result.returncode:
        sys.exit(f"{command} failed with exit code {result.returncode}:\n{result.stderr}")
    shutil.rmtree(output_directory)
    output_directory.mkdir()
    return wall_s


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def _serve_directory(directory: Path) -> Iterator[str]:
    """Serve `directory` over HTTP on the loopback interface, and yield its base URL."""
    handler = partial(_QuietHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # yt-dlp closes its first connection early
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


if __name__ == "__main__":
    run_command("python -m benchmarks.commands", main)
