"""Column units: the rule for when to scale, column deviations, and the affine map."""

from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from planewise.outliers import MAX_QUANTILE_SAMPLES, is_outlier
from planewise.parallel import make_batch_slices
from planewise.validation import InputError, validate_choice

#: A column is constant if its range, relative to its magnitude, is within this rounding error.
FLOAT32_ROUNDING = 8 * float(np.finfo(np.float32).eps)
FLOAT64_ROUNDING = 64 * float(np.finfo(np.float64).eps)
#: Up to 3 columns dominate if they hold 95% of the variance, and the widest has 10 times the
#: median deviation.
MAX_DOMINANT_COLUMNS, DOMINANT_VARIANCE, DOMINANT_STD_RATIO = 3, 0.95, 10
MAX_NOISE_STD_RATIO = 1.5  # Between columns that hold the same noise.


def should_scale(X: Any, scale: bool | str) -> bool:
    """Resolve a `scale` argument: "auto" is True for a data frame of any library.

    Named columns are separate quantities, each in its own unit. The columns of an array or an
    AnnData are pixels, counts or coordinates in one unit.
    """
    if validate_choice("scale", scale, ("auto", True, False)) == "auto":
        return nw.dependencies.is_into_dataframe(X)
    return bool(scale)


def validate_shared_unit(X: np.ndarray, names: list[Any]) -> None:
    """Refuse `X` if a few columns dominate, unless the rest is uniform noise around a subspace."""
    X = X[np.random.default_rng(0).permutation(len(X))[:MAX_QUANTILE_SAMPLES]].astype(float)
    X = X[~is_outlier(X).any(axis=1)] if X.shape[1] < len(X) / 10 else X
    std = np.nan_to_num(compute_column_std(X), posinf=0)
    order = np.argsort(-std)[: np.count_nonzero(std)]
    if len(order) < 2:
        return
    std = std[order]
    shares = np.cumsum(std**2) / np.sum(std**2)
    count = np.count_nonzero(shares <= DOMINANT_VARIANCE) + 1
    if count > MAX_DOMINANT_COLUMNS or std[0] < DOMINANT_STD_RATIO * std[len(std) // 2]:
        return

    # A thin line or plane leaves equal residuals in most columns. Mixed units do not.
    count = max(count, np.count_nonzero(std[:MAX_DOMINANT_COLUMNS] > std[0] / DOMINANT_STD_RATIO))
    wide, narrow = np.split((X - X.mean(axis=0))[:, order], [count], axis=1)
    residuals = (narrow - wide @ np.linalg.lstsq(wide, narrow)[0]).std(axis=0)
    is_uniform = np.median(residuals) <= MAX_NOISE_STD_RATIO * residuals.min()
    has_integers = (X[:, order[count:]] % 1 == 0).all(axis=0).any()
    if (is_uniform and not has_integers) or np.median(residuals) < 1e-5 * std[-1]:
        return
    raise InputError(
        f"Column {names[order[0]]!r} holds {shares[0]:.1%} of the variance, so the columns seem to "
        "be in different units, and the narrow ones would not count. Pass `scale=True` to "
        "standardize them, or `scale=False` to measure X unscaled."
    )


def compute_column_std(X: np.ndarray, mask: np.ndarray | bool = True) -> np.ndarray:
    """Compute each column's standard deviation over the entries in `mask`, in float64.

    A column that is constant up to rounding gets infinity, so that division maps it to 0.
    """
    mean, counts = _compute_column_mean(X, mask)
    sums = []
    for batch in make_batch_slices(*X.shape):
        offsets, included = X[batch] - mean, mask if isinstance(mask, bool) else mask[batch]
        sums.append(np.square(offsets, out=offsets, where=included).sum(axis=0, where=included))
    return np.where(_is_constant(X, mask), np.inf, np.sqrt(np.sum(sums, axis=0) / counts))


def compute_inlier_moments(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute each column's mean and `compute_column_std`, ignoring outliers and NaN."""
    excluded = is_outlier(X) | np.isnan(X)
    mask = ~excluded if excluded.any() else True
    return _compute_column_mean(X, mask)[0], compute_column_std(X, mask)


def _compute_column_mean(X: np.ndarray, mask: np.ndarray | bool) -> tuple[np.ndarray, Any]:
    counts = len(X) if mask is True else np.sum(mask, axis=0).clip(min=1)
    return X.sum(axis=0, dtype=float, where=mask) / counts, counts


def _is_constant(X: np.ndarray, mask: np.ndarray | bool) -> np.ndarray:
    """Return a mask of the columns that vary by rounding at most, such as a sum of shares."""
    values = X if mask is True else np.where(mask, X, np.nan)
    low, high = np.fmin.reduce(values, dtype=float), np.fmax.reduce(values, dtype=float)
    span, magnitude = high - low, np.maximum(abs(low), abs(high))
    is_constant = ~(span > FLOAT64_ROUNDING * magnitude)
    # A float32 column may have been converted with the rest of its table. Integers are exact.
    for column in np.flatnonzero(~is_constant & (span <= FLOAT32_ROUNDING * magnitude)):
        distinct = np.unique(values[~np.isnan(values[:, column]), column])
        is_float32 = np.array_equal(distinct, distinct.astype(np.float32))
        is_constant[column] = is_float32 and (distinct % 1).any()
    return is_constant


@dataclass(frozen=True, eq=False)
class AffineMap:
    """`(X - center) @ weights + offset`. A scalar or vector of `weights` scales each column."""

    center: np.ndarray | float
    weights: np.ndarray | float
    offset: np.ndarray | float = 0.0

    @classmethod
    def from_inlier_moments(cls, X: np.ndarray) -> Self:
        """Create the map that standardizes the columns of `X`, and maps a constant one to 0."""
        mean, std = compute_inlier_moments(X)
        return cls(mean, 1 / std)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        multiply = np.matmul if np.ndim(self.weights) == 2 else np.multiply
        return multiply(X - self.center, self.weights) + self.offset
