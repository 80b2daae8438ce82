"""Tests `tiktok3k match` on a dance against itself, delayed and mirrored duplicates, and another dance.

`tiktok3k match` scores how closely one dance follows another. A `raw` score compares frames at equal times,
and a `shifted` score does so after removing the estimated lag.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import measure_cost, report_metric
from tiktok3k.cli import run_command
from tiktok3k.video.writer import VideoWriter
from training.match.align import align_sequences
from training.match.pose_sequences import PoseSequence, resolve_clip

_LONG_DURATION_S = 60
_LONG_FPS = 30


def main(video: Path, other_video: Path) -> None:
    """VIDEO and OTHER_VIDEO show different dances."""
    sequence = PoseSequence.from_clip(resolve_clip(video))
    keypoints, fps = sequence.keypoints, sequence.clip.fps
    frames = [image.rgb for image in sequence.clip.iter_frames()]
    self_score = align_sequences(keypoints, keypoints, fps).scores["joint"]["raw"]
    report_metric("Against itself", 100 * self_score, min_value=100, unit="%")
    with tempfile.TemporaryDirectory() as directory:
        for delay_s, is_mirrored in ((1, False), (0, True), (1, True)):
            with VideoWriter(path := Path(directory, f"{delay_s}{is_mirrored}.mp4"), fps) as writer:
                for frame in frames[:1] * round(delay_s * fps) + frames:
                    writer.write_frame(frame[:, ::-1] if is_mirrored else frame)
            alignment = align_sequences(keypoints, PoseSequence.from_clip(resolve_clip(path)).keypoints, fps)
            print(
                f"Delay {delay_s} s, mirrored {is_mirrored}: "
                f"estimated {alignment.lag_s:.3f} s, {alignment.mirrored}"
            )
            report_metric("  Lag error", abs(alignment.lag_s - delay_s) * fps, max_value=1, unit=" frames")
            shifted_score = min(scores["shifted"] for scores in alignment.scores.values())
            report_metric("  Score after shifting", 100 * shifted_score, min_value=95, unit="%")
    other_sequence = PoseSequence.from_clip(resolve_clip(other_video))
    other_keypoints = other_sequence.keypoints[other_sequence.resample_indices(fps)]
    print("Another dance:", align_sequences(keypoints, other_keypoints, fps).scores)
    long_shape = (_LONG_DURATION_S * _LONG_FPS, *keypoints.shape[1:])
    long_keypoints = [np.resize(array, long_shape) for array in (keypoints, other_sequence.keypoints)]
    cost = measure_cost(lambda: align_sequences(*long_keypoints, _LONG_FPS))
    report_metric(f"Aligning {_LONG_DURATION_S} s", cost.wall_s, max_value=1, unit=" s")


if __name__ == "__main__":
    run_command("python -m benchmarks.match", main)
