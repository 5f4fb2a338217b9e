"""Invertible scaling of numeric columns to [0, 1]."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from planewise.outliers import (
    MAX_QUANTILE_SAMPLES,
    OUTLIER_RANGE_FACTOR,
    compute_inlier_range,
    compute_outlier_bounds,
)

#: A tail is long if the 95th percentile lies this many interquartile ranges above the 75th.
#: That ratio is 0.7 for a Gaussian, 1.5 for an exponential, and 2.2 for a standard lognormal.
LONG_TAIL_RATIO = 2
MIN_POSITIVE_COUNT = 30  # Positive values required to test a column for a long tail.
MAX_EXPONENT = 60  # Keeps sinh within the range of float32.
MAX_FRACTIONAL_VALUES = 10  # Distinct values of a discrete column that are not all integers.
MAX_INTEGER_VALUES = 1000  # Distinct values of a discrete column of integers.
MAX_DISCRETE_COLUMNS = 100  # A table with more holds pixels or counts, and has no discrete column.
MAX_SPACING_RATIO = 10  # Discrete values that are spaced more unevenly (1, 2, 99) become ranks.


@dataclass(frozen=True, eq=False)
class ColumnTransform:
    """Applies asinh(x / cofactor) to long-tailed columns, and ranks uneven discrete values."""

    cofactors: np.ndarray  # 0 for a column without a long tail.
    ranked_values: dict[int, np.ndarray] = field(default_factory=dict)

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Transform `X` from the data's units."""
        columns = np.flatnonzero(self.cofactors)
        if len(columns) or self.ranked_values:
            X = X.astype(float)
            X[:, columns] = np.arcsinh(X[:, columns] / self.cofactors[columns])
        for column, values in self.ranked_values.items():
            X[:, column] = np.interp(X[:, column], values, np.arange(len(values)))
        return X

    def inverse_transform(self, X: np.ndarray) -> np.ndarray:
        """Overwrite `X` with its values in the data's units, and return it."""
        columns = np.flatnonzero(self.cofactors)
        exponents = np.clip(X[:, columns], -MAX_EXPONENT, MAX_EXPONENT)
        X[:, columns] = np.sinh(exponents) * self.cofactors[columns]
        for column, values in self.ranked_values.items():
            X[:, column] = np.interp(X[:, column], np.arange(len(values)), values)
        return X


@dataclass(frozen=True, eq=False)
class ColumnScaler:
    """Maps each column x to (nonlinearity(x) - low) / span. A constant column has a span of 1."""

    low: np.ndarray
    span: np.ndarray
    nonlinearity: ColumnTransform
    lower_bounds: np.ndarray  # Outliers below these map to 0.
    upper_bounds: np.ndarray  # Outliers above these map to 1.
    discrete_values: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def fit_min_max(cls, X: np.ndarray) -> Self:
        """Fit the range of each column of `X`, which may hold NaN."""
        low = np.nan_to_num(np.fmin.reduce(X, axis=0)).astype(float)
        span = np.nan_to_num(np.fmax.reduce(X, axis=0)) - low
        bounds, identity = np.full(len(low), np.inf), ColumnTransform(np.zeros(len(low)))
        return cls(low, np.where(span > 0, span, 1), identity, -bounds, bounds)

    @classmethod
    def fit_shared(cls, X: np.ndarray) -> Self:
        """Fit one range, without outliers, to all columns of `X`."""
        lows, highs = np.nan_to_num(compute_inlier_range(X))
        low = np.full(len(lows), lows.min())
        span = np.full(len(lows), highs.max() - lows.min() or 1)
        bounds = low - OUTLIER_RANGE_FACTOR * span, low + (1 + OUTLIER_RANGE_FACTOR) * span
        return cls(
            low, span, ColumnTransform(np.zeros(len(low))), *bounds, _find_discrete_values(X)
        )

    @classmethod
    def fit_robust(cls, X: np.ndarray) -> Self:
        """Fit each column so that neither a long tail nor an outlier compresses its inliers."""
        cofactors = _compute_cofactors(X)
        X = _drop_outlier_samples(X, ColumnTransform(cofactors))
        discrete_values, ranked_values = _find_discrete_values(X), {}
        for column, values in discrete_values.items():
            if np.diff(values).max() > MAX_SPACING_RATIO * np.diff(values).min():
                ranked_values[column], cofactors[column] = values, 0
        nonlinearity = ColumnTransform(cofactors, ranked_values)
        X = nonlinearity.transform(X)
        low, high = np.nan_to_num(compute_inlier_range(X))
        span = np.where(high > low, high - low, 1)
        bounds = np.array(compute_outlier_bounds(X))
        defaults = [low - OUTLIER_RANGE_FACTOR * span, high + OUTLIER_RANGE_FACTOR * span]
        lower, upper = nonlinearity.inverse_transform(
            np.where(np.isfinite(bounds), bounds, defaults)
        )
        return cls(low, span, nonlinearity, lower, upper, discrete_values)

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Scale `X` from the data's units to [0, 1]."""
        features = self.nonlinearity.transform(X) - self.low
        features /= self.span
        features[self.lower_bounds > X] = 0
        features[self.upper_bounds < X] = 1
        return features

    def inverse_transform(self, features: np.ndarray) -> np.ndarray:
        """Convert `features` to the data's units. A discrete column takes its nearest value."""
        X = self._unscale_features(features)
        for column, values in self.discrete_values.items():
            midpoints = (values[1:] + values[:-1]) / 2
            X[:, column] = values[np.searchsorted(midpoints, X[:, column])]
        return X

    def shift_features(self, features: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """Add `amounts`, in the data's units, to `features`."""
        columns = [*np.flatnonzero(self.nonlinearity.cofactors), *self.nonlinearity.ranked_values]
        if not amounts[columns].any():
            return features + amounts / self.span
        X = self._unscale_features(features) + amounts
        return (self.nonlinearity.transform(X) - self.low) / self.span

    def compute_derivatives(self, features: np.ndarray) -> np.ndarray:
        """Return the derivative of each column's value with respect to its feature."""
        X = features.astype(float) * self.span + self.low
        above, below = (
            self.nonlinearity.inverse_transform(X + h * self.span) for h in (1e-4, -1e-4)
        )
        return (above - below) / 2e-4

    def _unscale_features(self, features: np.ndarray) -> np.ndarray:
        X = features * self.span
        X += self.low
        return self.nonlinearity.inverse_transform(X)


def scale_min_max(X: np.ndarray) -> np.ndarray:
    """Scale each column of `X` to [0, 1]. A constant column becomes 0."""
    return ColumnScaler.fit_min_max(X).transform(X)


def _compute_cofactors(X: np.ndarray) -> np.ndarray:
    """Return the 2nd percentile of the positive values of each long-tailed column, else 0."""
    rows = np.random.default_rng(0).permutation(len(X))[:MAX_QUANTILE_SAMPLES]
    ordered = np.sort(X[rows], axis=0)  # NaN sorts last.
    positive_counts = np.count_nonzero(ordered > 0, axis=0)
    ranks = np.outer([0.02, 0.25, 0.75, 0.95], positive_counts - 1).astype(int)
    ranks = np.clip(np.count_nonzero(ordered <= 0, axis=0) + ranks, 0, len(rows) - 1)
    small, lower, upper, high = np.take_along_axis(ordered, ranks, axis=0).astype(float)
    is_long = (upper > lower) & (high - upper > LONG_TAIL_RATIO * (upper - lower))
    is_signed = np.count_nonzero(ordered < 0, axis=0) > 0.05 * len(rows)
    return np.where(is_long & ~is_signed & (positive_counts >= MIN_POSITIVE_COUNT), small, 0)


def _drop_outlier_samples(X: np.ndarray, nonlinearity: ColumnTransform) -> np.ndarray:
    """Drop samples that are outliers in most columns, since a sparse column has no bounds."""
    transformed = nonlinearity.transform(X)
    lower, upper = compute_outlier_bounds(transformed)
    outlier_counts = np.count_nonzero((transformed < lower) | (transformed > upper), axis=1)
    is_outlier = outlier_counts >= max(2, np.isfinite(upper).sum() / 2)
    return X[~is_outlier] if is_outlier.any() else X


def _find_discrete_values(X: np.ndarray) -> dict[int, np.ndarray]:
    """Return the values of each column that repeats a few values, or many integers."""
    head = np.sort(X[: 4 * MAX_FRACTIONAL_VALUES], axis=0)  # Excludes most continuous columns.
    is_continuous = (head[1:] > head[:-1]).sum(axis=0) >= MAX_FRACTIONAL_VALUES
    is_continuous &= (head > np.floor(head)).any(axis=0)
    discrete_values = {}
    for column in np.flatnonzero(~is_continuous).tolist():
        values = X[:, column].astype(float)
        values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        limit = min(MAX_FRACTIONAL_VALUES, len(X) // 2)
        if np.array_equal(values, values.round()):
            limit = max(limit, min(len(X) // 4, MAX_INTEGER_VALUES))
        elif np.mean(counts == 1) >= 0.5:  # A sparse continuous column: few values, no repeats.
            continue
        if 2 <= len(values) <= limit:
            discrete_values[column] = values
        if len(discrete_values) > MAX_DISCRETE_COLUMNS:
            return {}
    return discrete_values
