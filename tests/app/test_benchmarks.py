"""Smoke tests: each GPU benchmark runs on tiny models and prints its last metric.

They check no measured value.
"""

from benchmarks import gpu_annotate, gpu_sample, gpu_train
from training.config import TrainingConfig

TINY_CONFIG = TrainingConfig(preset="tiny", height=64, width=40, frames=2)


def test_annotation_benchmark_runs(capsys):
    gpu_annotate.main("tiny", frame_count=4, height=256)
    assert "to its first frame" in capsys.readouterr().out


def test_training_benchmark_runs(capsys):
    gpu_train.main(1, config_options=TINY_CONFIG)
    assert "over the plain loop" in capsys.readouterr().out


def test_sampling_benchmark_runs(capsys):
    gpu_sample.main(2, TINY_CONFIG)
    assert "over the diffusers pipeline" in capsys.readouterr().out
