"""Detection of extreme values, such as the sentinel -999, which must not determine a scale."""

from collections.abc import Sequence

import numpy as np

TAIL_FRACTION = 0.05  # Of a column's values, trimmed at each end to give its central range.
#: An outlier lies this many central ranges outside that range: 35 deviations for a Gaussian.
OUTLIER_RANGE_FACTOR = 10
MIN_SAMPLES = 10  # Required to estimate bounds, and for outliers to count as a cluster.
MAX_QUANTILE_SAMPLES = 1000


def compute_outlier_bounds(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's 5th and 95th percentiles, extended by 10 times their difference.

    NaN is ignored. The bounds are infinite for a column whose quartiles are equal, such as a rare
    flag or a gene's counts.
    """
    indices = np.random.default_rng(0).permutation(len(X))[:MAX_QUANTILE_SAMPLES]
    ordered = np.sort(X[indices], axis=0)  # NaN sorts last.
    counts = np.count_nonzero(~np.isnan(ordered), axis=0)
    tail, quarter = np.maximum(1, (TAIL_FRACTION * counts).astype(int)), counts // 4
    ranks = np.clip([tail, quarter, counts - 1 - quarter, counts - 1 - tail], 0, len(indices) - 1)
    quantiles = np.take_along_axis(ordered, ranks, axis=0).astype(float)
    low, lower_quartile, upper_quartile, high = quantiles
    is_bounded = (counts >= MIN_SAMPLES) & (upper_quartile > lower_quartile)
    margin = np.where(is_bounded, OUTLIER_RANGE_FACTOR * (high - low), np.inf)
    return np.nan_to_num(low) - margin, np.nan_to_num(high) + margin


def is_outlier(X: np.ndarray) -> np.ndarray:
    """Return a mask of the entries of `X` outside their column's outlier bounds.

    >>> is_outlier(np.array([*range(20), -999.0])[:, None]).nonzero()[0]
    array([20])
    """
    low, high = compute_outlier_bounds(X)
    return (low > X) | (high < X)


def compute_inlier_range(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's minimum and maximum, ignoring outliers and NaN."""
    low, high = np.fmin.reduce(X, axis=0).astype(float), np.fmax.reduce(X, axis=0).astype(float)
    lower_bound, upper_bound = compute_outlier_bounds(X)
    for column in np.flatnonzero((low < lower_bound) | (high > upper_bound)):
        values = X[:, column]
        inliers = values[(values >= lower_bound[column]) & (values <= upper_bound[column])]
        low[column], high[column] = inliers.min(), inliers.max()
    return low, high


def find_outlier_samples(X: np.ndarray) -> np.ndarray:
    """Return a mask of the samples with an outlier, if there are fewer than `MIN_SAMPLES`."""
    has_outlier = is_outlier(X).any(axis=1)
    return has_outlier & (has_outlier.sum() < MIN_SAMPLES)


def replace_outliers(X: np.ndarray, groups: Sequence[np.ndarray] = ()) -> np.ndarray:
    """Replace each outlier by the median of its group, or of its column if it is in no group.

    `groups` holds sample indices. A group whose median is itself an outlier keeps its values,
    since they characterize it. If nothing is replaced, return `X` itself.
    """
    low, high = compute_outlier_bounds(X)
    result = X
    for column in np.flatnonzero((X.min(axis=0) < low) | (X.max(axis=0) > high)):
        values = X[:, column]
        medians = np.full_like(values, np.median(values))
        for indices in groups:
            medians[indices] = np.median(values[indices])
        replaced = (values < low[column]) | (values > high[column])
        replaced &= (low[column] <= medians) & (medians <= high[column])
        if replaced.any():
            result = X.copy() if result is X else result
            result[replaced, column] = medians[replaced]
    return result
