"""The speed of `ingest` against decoding alone, PySceneDetect and Data-Juicer, on the same cores."""

import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np

from benchmarks.common import Cost, build_cli_command, measure_command_cost, measure_cost, report_metric
from tiktok3k.cli import run_command
from tiktok3k.cluster.ray_session import get_cpu_count

DATA_JUICER_OPERATORS = [
    {"video_split_by_scene_mapper": {"detector": "AdaptiveDetector", "threshold": 3.0}},
    {"video_duration_filter": {"min_duration": 4}},
    {"video_resolution_filter": {"min_width": 360, "min_height": 360}},
    {"video_motion_score_filter": {"size": 256, "sampling_fps": 2}},
    {"video_deduplicator": {}},
]


def main(video_directory: Path, data_juicer: Path | None = None, scenedetect: bool = True) -> None:
    """Ingest a directory twice, and process it with each baseline.

    Args:
        video_directory: A directory of MP4 files.
        data_juicer: The `dj-process` executable of an environment with Data-Juicer 1.6.1.
        scenedetect: Compare with PySceneDetect.
    """
    paths = sorted(video_directory.resolve().glob("*.mp4"))
    with ProcessPoolExecutor(get_cpu_count()) as pool:
        decode_s, signals_s = np.sum(list(pool.map(_measure_decode_and_signals, paths)), 0)
    print(f"{len(paths)} videos. Decoding: {decode_s:.1f} s CPU. Without networks: {signals_s:.1f} s CPU")
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        command = build_cli_command("ingest", video_directory, "--dataset", work_directory / "dataset")
        ingest_cost = measure_command_cost(command)
        print(f"ingest: {ingest_cost}")
        report_metric("CPU time over decoding", ingest_cost.cpu_s / decode_s, max_value=3.5)
        report_metric("CPU time over decoding, without networks", signals_s / decode_s, max_value=2)
        report_metric("Rerun", measure_command_cost(command).wall_s, max_value=2, unit=" s")
        if scenedetect:
            wall_s = _measure_scenedetect_seconds(paths, work_directory)
            report_metric(
                f"Speed over scenedetect ({wall_s:.0f} s)", wall_s / ingest_cost.wall_s, min_value=3
            )
        if data_juicer:
            cost = _measure_data_juicer_cost(data_juicer, paths, work_directory)
            report_metric(f"Speed over Data-Juicer ({cost})", cost.wall_s / ingest_cost.wall_s, min_value=5)


def _measure_decode_and_signals(path: Path) -> tuple[float, float]:
    """Return the CPU seconds of decoding `path`, and of measuring it with constant network outputs.

    One pose is reused for all frames, so that the signals that depend on a pose are still computed.
    """
    from curation.measure.worker import measure_video
    from tiktok3k.models.download import fetch_pose_model
    from tiktok3k.video.reader import VideoReader
    from tiktok3k.vision.pose import PoseEstimator

    def decode_video() -> None:
        with av.open(path) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for _ in container.decode(video=0):
                pass

    def detect_full_frame(*_: object) -> np.ndarray:
        return np.array([[0, 0, 1, 1, 1.0]])  # normalized left, top, right and bottom, and the score

    cv2.setNumThreads(1)
    with VideoReader(path) as reader:
        frame = next(reader.iter_frames())
        size = frame.size.limit_long_side(640)
        pose = PoseEstimator(fetch_pose_model()).estimate_from_box(
            frame.to_rgb(size), np.array([0, 0, *size])
        )
    estimator = SimpleNamespace(
        estimate_in_any_orientation=lambda *_: pose, estimate_from_roi=lambda *_: pose
    )
    decode_cost = measure_cost(decode_video)
    return decode_cost.cpu_s, measure_cost(lambda: measure_video(path, detect_full_frame, estimator)).cpu_s


def _measure_scenedetect_seconds(paths: list[Path], output_directory: Path) -> float:
    program = Path(sys.executable).with_name("scenedetect")
    commands = [
        [program, "-q", "-i", path, "-o", output_directory, "detect-adaptive", "split-video", "--quiet"]
        for path in paths
    ]
    start_time = time.perf_counter()
    with ThreadPoolExecutor(get_cpu_count()) as executor:
        list(executor.map(measure_command_cost, commands))
    return time.perf_counter() - start_time


def _measure_data_juicer_cost(program: Path, paths: list[Path], work_directory: Path) -> Cost:
    copies = [str(shutil.copy(path, work_directory)) for path in paths]  # it writes beside its inputs
    input_path, config_path = work_directory / "in.jsonl", work_directory / "recipe.yaml"
    input_path.write_text(
        "".join(json.dumps({"text": "<__dj__video>", "videos": [copy]}) + "\n" for copy in copies)
    )
    config = {
        "dataset_path": str(input_path),
        "export_path": str(work_directory / "out/out.jsonl"),
        "np": get_cpu_count(),
        "process": DATA_JUICER_OPERATORS,
    }
    config_path.write_text(json.dumps(config))
    return measure_command_cost([program, "--config", config_path], work_directory)


if __name__ == "__main__":
    run_command("python -m benchmarks.ingest", main)
