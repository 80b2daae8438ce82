"""The Fréchet distance between two sets of network feature vectors, as in FID, accumulated in batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class FeatureStatistics:
    """The running first and second moments of feature vectors, in float64."""

    count: int = 0
    feature_sum: Any = 0.0
    outer_product_sum: Any = 0.0

    def add_features(self, features: np.ndarray) -> None:
        """Add a batch of [samples, dimensions]."""
        features = features.astype(np.float64)
        self.count += len(features)
        self.feature_sum += features.sum(0)
        self.outer_product_sum += features.T @ features

    def __sub__(self, subset: "FeatureStatistics") -> "FeatureStatistics":
        return FeatureStatistics(
            self.count - subset.count,
            self.feature_sum - subset.feature_sum,
            self.outer_product_sum - subset.outer_product_sum,
        )

    def compute_mean_and_covariance(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the unbiased covariance, which requires `count` >= 2."""
        mean = self.feature_sum / self.count
        return mean, (self.outer_product_sum - np.outer(self.feature_sum, mean)) / (self.count - 1)


def compute_frechet_distance(first: FeatureStatistics, second: FeatureStatistics) -> float:
    """Return the squared Fréchet distance between the Gaussians fitted to `first` and `second`.

    Symmetric factorizations keep the result real when there are fewer samples than dimensions.
    """
    first_mean, first_covariance = first.compute_mean_and_covariance()
    second_mean, second_covariance = second.compute_mean_and_covariance()
    root = _factor_covariance(first_covariance)
    cross_trace = np.sqrt(np.linalg.eigvalsh(root.T @ second_covariance @ root).clip(0)).sum()
    mean_distance = np.square(first_mean - second_mean).sum()
    trace_sum = np.trace(first_covariance) + np.trace(second_covariance)
    return max(float(mean_distance + trace_sum - 2 * cross_trace), 0)


def _factor_covariance(covariance: np.ndarray) -> np.ndarray:
    """Return `root` [dimensions, rank] with `root @ root.T == covariance`, by pivoted Cholesky."""
    from scipy.linalg.lapack import dpstrf

    factor, pivots, rank, _ = dpstrf(covariance, lower=True)
    return np.tril(factor[:, :rank])[np.argsort(pivots)]
