"""Aggregates the stored results of clips into metrics with confidence intervals.

The jackknife recomputes a metric with some clips left out. `fid`, `fid_vid` and `fvd` are Fréchet distances
between network features of real and generated frames or videos. `follows_*` measure how closely a video
follows its input poses, and `legacy_*` reproduce the bugs of published evaluation code.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from training.evaluation.clips import EvaluationClip
from training.evaluation.evaluator import ROLES, Evaluator
from training.evaluation.frechet import FeatureStatistics, compute_frechet_distance
from training.evaluation.intervals import CONFIDENCE_LEVEL, compute_interval

METRIC_ORDER = ("fid", "ssim", "psnr", "lpips", "l1", "fid_vid", "fvd", "follows_joint", "follows_limb")
_FRECHET_METRICS = ("fid", "fid_vid", "fvd")
_MAX_FRECHET_GROUP_COUNT = 10
"""The jackknife omits groups of clips, because each distance of 2048 features takes seconds."""
_MIN_FRECHET_SAMPLE_COUNT = 2


class _Estimate(NamedTuple):
    value: float
    leave_one_out_values: Sequence[float]
    """Empty if there are too few clips for an interval."""


def summarize_results(
    clips: Sequence[EvaluationClip], result_paths: Sequence[Path], evaluator: Evaluator
) -> dict[str, Any]:
    """Return the metrics of `scores.json`. `result_paths` has the stored `ClipResult` of each of `clips`."""
    names = [*METRIC_ORDER, *(f"legacy_{name}" for name in METRIC_ORDER if evaluator.legacy)]
    clip_values = [_read_arrays(path, names) for path in result_paths]
    estimates = {name: _estimate_mean([values[name] for values in clip_values]) for name in clip_values[0]}
    skip_reasons = dict(evaluator.skip_reasons)
    sample_counts = {"videos": len(clips), "frames": sum(len(values["l1"]) for values in clip_values)}
    for name in (name for name in _FRECHET_METRICS if name in evaluator.networks):
        sample_counts[name], estimate = _estimate_frechet_distance(name, result_paths)
        if estimate:
            estimates[name] = estimate
        else:
            skip_reasons[name] = f"needs at least two samples, got {sample_counts[name]}"
    estimates = {name: estimates[name] for name in names if name in estimates}
    return {
        "scores": {name: estimate.value for name, estimate in estimates.items()},
        "intervals": {
            name: compute_interval(*estimate)
            for name, estimate in estimates.items()
            if estimate.leave_one_out_values
        },
        "confidence_level": CONFIDENCE_LEVEL,
        "not_scored": skip_reasons,
        "protocol": evaluator.protocol,  # the frame size, and the length and stride of frame windows
        "samples": sample_counts,
        "weights_sha256": evaluator.weights_sha256,
        "clips": list(map(_build_clip_record, clips, clip_values)),
    }


def _build_clip_record(clip: EvaluationClip, values: Mapping[str, np.ndarray]) -> dict[str, Any]:
    scores = {name: float(array.mean(dtype=np.float64)) for name, array in values.items()}
    return {"name": clip.name, "frames": len(values["l1"]), **clip.identity, "scores": scores}


def _read_arrays(path: Path, keys: Sequence[str]) -> dict[str, np.ndarray]:
    with np.load(path) as arrays:
        return {key: arrays[key] for key in keys if key in arrays}


def _estimate_mean(clip_values: Sequence[np.ndarray]) -> _Estimate:
    """Average over all values, so that a per-frame metric weights each clip by its length."""
    sums = np.array([values.sum(dtype=np.float64) for values in clip_values])
    counts = np.array([len(values) for values in clip_values])
    leave_one_out_means = ((sums.sum() - sums) / (counts.sum() - counts)).tolist() if len(sums) > 1 else []
    return _Estimate(float(sums.sum() / counts.sum()), leave_one_out_means)


def _estimate_frechet_distance(metric: str, paths: Sequence[Path]) -> tuple[int, _Estimate | None]:
    """Return the sample count, and the distance if there are enough samples."""
    real, generated, paths = _accumulate_statistics(metric, paths)
    if real.count < _MIN_FRECHET_SAMPLE_COUNT:
        return real.count, None
    distance, leave_one_out_distances = compute_frechet_distance(real, generated), []
    group_count = min(len(paths), _MAX_FRECHET_GROUP_COUNT)
    for group_index in range(group_count if group_count > 1 else 0):
        group_real, group_generated, _ = _accumulate_statistics(metric, paths[group_index::group_count])
        if real.count - group_real.count < _MIN_FRECHET_SAMPLE_COUNT:
            return real.count, _Estimate(distance, [])
        leave_one_out_distances.append(
            compute_frechet_distance(real - group_real, generated - group_generated)
        )
    return real.count, _Estimate(distance, leave_one_out_distances)


def _accumulate_statistics(
    metric: str, paths: Sequence[Path]
) -> tuple[FeatureStatistics, FeatureStatistics, list[Path]]:
    """Return the real and generated statistics, and the `paths` whose clips are long enough for `metric`."""
    real, generated, used_paths = FeatureStatistics(), FeatureStatistics(), []
    for path in paths:
        if features := _read_arrays(path, [f"{metric}.{role}" for role in ROLES]):
            real.add_features(features[f"{metric}.real"])
            generated.add_features(features[f"{metric}.generated"])
            used_paths.append(path)
    return real, generated, used_paths
