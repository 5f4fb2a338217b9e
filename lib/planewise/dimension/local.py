"""Local intrinsic dimension of samples or of a backprojected grid, by PCA, MLE or TwoNN."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np

from planewise.neighbors import find_nearest_neighbors
from planewise.outliers import MIN_SAMPLES
from planewise.parallel import make_batch_slices, map_in_threads, show_progress
from planewise.tables import as_matrix, as_table, get_feature_names
from planewise.units import compute_inlier_moments, should_scale, validate_shared_unit
from planewise.validation import InputError, validate_choice, validate_device, validate_integer

TWONN_DISCARD_FRACTION = 0.1  # Of the largest distance ratios, as in Facco et al.
TIE_TOLERANCE = 1e-6  # Relative. Distances are accurate to about float32's precision.

type Estimator = str | Callable[[np.ndarray], float]

DISTANCE_ESTIMATORS = ("mle", "twonn")
DEFAULT_NEIGHBOR_COUNTS = {"pca": 120, "mle": 20, "twonn": 10}
MIN_SHARE = 0.01  # Of the variance, for an axis to count under `rule="share"`.
MAX_DYNAMIC_RANGE = 2.0**36  # Relative to a typical offset. float32 must hold both squares.

BAND_HEIGHT = 40  # Pixel rows. Pixels are evaluated in square patches of this side.
MAX_FLOAT64_VALUES = 250_000_000  # 2 GB. More values are stored in float32.
SKETCH_WIDTH = 32


@dataclass(frozen=True, eq=False)
class NeighborGraph:
    """The nearest neighbors of the distinct points, ascending, without the point itself.

    Attributes
    ----------
    indices, distances : ndarray of shape (n_distinct, n_neighbors)
    rows : ndarray of shape (n_points,)
        Each point's row in those arrays, or -1 for a point of dimension 0.
    """

    indices: np.ndarray
    distances: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_points(cls, points: np.ndarray, k: int, sketch_width: int | None = None) -> Self:
        """Search `k` neighbors. Duplicates are merged, since a distance of 0 has no logarithm."""
        from planewise.dimension.search import find_sorted_neighbors  # numba imports slowly.

        indices, distances = find_sorted_neighbors(points, k + 1, sketch_width)
        originals, first_indices = np.arange(len(points)), dict[bytes, int]()
        for index in np.flatnonzero(distances[:, 1] == 0):
            key = (points[index] + 0.0).tobytes()  # The addition turns -0.0 into 0.0.
            originals[index] = first_indices.setdefault(key, int(index))
        distinct, rows = np.unique(originals, return_inverse=True)
        if len(distinct) <= k:
            raise InputError(
                f"n_neighbors={k} needs {k + 1} distinct points, but there are {len(distinct)}."
            )
        if len(distinct) < len(points):
            indices, distances = find_sorted_neighbors(points[distinct], k + 1, sketch_width)
        return cls(indices[:, 1:].astype(np.int32), distances[:, 1:].clip(min=1e-300), rows)

    def estimate_dimension(self, estimator: str, k: int) -> tuple[float, np.ndarray]:
        """Return the global estimate and each point's, from the `k` nearest neighbors."""
        distances = self.distances[:, : 2 if estimator == "twonn" else k]
        log_ratios = np.log(distances[:, -1:] / distances).sum(axis=1)
        if np.mean(log_ratios < TIE_TOLERANCE) > 0.5:
            raise InputError(
                f"estimator={estimator!r} is undefined here: most points are equally far from "
                f"their {distances.shape[1]} nearest neighbors, as on a lattice. Use 'pca'."
            )
        if estimator == "mle":
            inverses = log_ratios / (k - 1)
            mean = 1 / inverses.mean()
        else:
            # Each log ratio is exponential with rate d, so k / (a sum of k + 1) is unbiased.
            inverses = (log_ratios + log_ratios[self.indices[:, :k]].sum(axis=1)) / k
            x = np.sort(log_ratios)[: int(len(log_ratios) * (1 - TWONN_DISCARD_FRACTION))]
            y = -np.log1p(-np.arange(1, len(x) + 1) / len(log_ratios))
            mean = x @ y / (x @ x)
        with np.errstate(divide="ignore"):
            return float(mean), np.append(1 / inverses, 0)[self.rows]


@dataclass(frozen=True, eq=False)
class LocalDimension:
    """The intrinsic dimension around each point, as `local_dimension` returns it.

    Attributes
    ----------
    spectra : ndarray of shape (n_points, n_axes)
        Each neighborhood's fractions of variance, descending. Only "pca" has any axes.
    n_neighbors : int
    threshold : float
    rule : {"cumulative", "share"}
    scaled : bool
        Whether the columns were divided by their standard deviations.
    estimator : {"pca", "mle", "twonn", "custom"}
    """

    spectra: np.ndarray
    n_neighbors: int
    threshold: float = 0.95
    rule: str = "cumulative"
    scaled: bool = False
    estimator: str = "pca"
    graph: NeighborGraph | None = None
    custom_estimates: np.ndarray | None = None

    @classmethod
    def from_graph(cls, graph: NeighborGraph, estimator: str) -> Self:
        """Create the result of "mle" or "twonn"."""
        k = graph.indices.shape[1]
        graph.estimate_dimension(estimator, k)  # An undefined estimate raises here, and not later.
        return cls(np.empty((len(graph.rows), 0)), k, estimator=estimator, graph=graph)

    @classmethod
    def from_function(
        cls, function: Callable, neighborhoods: Iterable[np.ndarray], point_count: int, k: int
    ) -> Self:
        """Create the result of a custom estimator, called on each of `neighborhoods`."""
        estimates = np.empty(point_count)
        for index, points in enumerate(show_progress(neighborhoods, "Dimension", point_count)):
            value = function(points)
            if np.shape(value) != () or np.asarray(value).dtype.kind not in "iuf":
                raise InputError(f"estimator must return one number, not {value!r:.60}.")
            estimates[index] = value
        return cls(np.empty((point_count, 0)), k, estimator="custom", custom_estimates=estimates)

    @cached_property
    def pointwise(self) -> np.ndarray:
        """The dimension at each point: an integer for "pca", and otherwise a float."""
        if self.graph is not None:
            return self.graph.estimate_dimension(self.estimator, self.n_neighbors)[1]
        if self.custom_estimates is not None:
            return self.custom_estimates
        batches = make_batch_slices(*self.spectra.shape)
        return np.concatenate([self._count_axes(self.spectra[batch]) for batch in batches])

    @property
    def mean(self) -> float:
        """The mean of `pointwise`. "mle" takes the harmonic mean, and "twonn" fits all points."""
        if self.graph is not None:
            return self.graph.estimate_dimension(self.estimator, self.n_neighbors)[0]
        return float(self.pointwise.mean())

    @property
    def planarity(self) -> np.ndarray:
        """Each point's fraction of variance along its two principal axes. Only for "pca"."""
        if self.estimator != "pca":
            raise InputError(f"planarity needs estimator='pca', not {self.estimator!r}.")
        return self.spectra[:, :2].sum(axis=1)

    @property
    def capped(self) -> bool:
        """Whether too few points limit the estimate, so that the true dimension may be higher.

        For "pca": under three neighbors per dimension. For "mle" and "twonn": a mean above
        2 log10(n) for n distinct points (Eckmann and Ruelle). For a function: False.
        """
        if self.graph is not None:
            return bool(self.mean > 2 * np.log10(len(self.graph.indices)))
        return (self.n_neighbors - 1) / 3 < self.mean < self.spectra.shape[1]

    def recount(
        self,
        threshold: float | None = None,
        rule: str | None = None,
        *,
        n_neighbors: int | None = None,
    ) -> Self:
        """Estimate again with other settings, without a new search. None keeps a setting.

        Parameters
        ----------
        threshold : float, default=None
        rule : {"cumulative", "share"}, default=None
            Both only for "pca".
        n_neighbors : int, default=None
            Only for "mle" and "twonn", and at most the number that was searched.

        Returns
        -------
        LocalDimension
        """
        given = {"threshold": threshold, "rule": rule, "n_neighbors": n_neighbors}
        changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        for name in changes:
            if self.estimator not in (DISTANCE_ESTIMATORS if name == "n_neighbors" else ["pca"]):
                raise InputError(f"recount cannot change {name} for estimator={self.estimator!r}.")
        result = replace(self, **changes)
        _validate_count_rule(result.threshold, result.rule)
        if self.graph is not None:
            validate_integer("n_neighbors", result.n_neighbors, 2, self.graph.indices.shape[1])
        return result

    def _count_axes(self, spectra: np.ndarray) -> np.ndarray:
        if self.rule == "share":
            return (spectra >= MIN_SHARE).sum(axis=1)
        counts = (np.cumsum(spectra, axis=1, dtype=float) <= self.threshold).sum(axis=1) + 1
        return np.minimum(counts, (spectra > 0).sum(axis=1))

    def __repr__(self) -> str:
        rule = f"threshold {self.threshold}" if self.rule == "cumulative" else "1% rule"
        settings = rule if self.estimator == "pca" else f"{self.estimator} estimator"
        if self.scaled:
            settings += ", scaled columns"
        if self.capped:
            limit = "neighbour" if self.estimator == "pca" else "sample"
            settings += f"; the {limit} count caps it, so the true dimension may be higher"
        size = f"{len(self.spectra):,} points, {self.n_neighbors} neighbours"
        return f"LocalDimension(mean {self.mean:.2f} over {size}, {settings})"


def local_dimension(
    X: Any,
    n_neighbors: int | None = None,
    threshold: float = 0.95,
    *,
    rule: str = "cumulative",
    estimator: Estimator = "pca",
    scale: bool | str = "auto",
    device: str = "cpu",
) -> LocalDimension:
    """Estimate the intrinsic dimension around each sample of `X`.

    d = min {d : (λ1 + ... + λd) / (λ1 + ... + λn) > threshold}, Algorithm 1 of Wang and Telea.
    The λ are the eigenvalues of the covariance of the sample's nearest samples, itself included.

    Parameters
    ----------
    X : table of any library, or array of shape (n_samples, n_features)
    n_neighbors : int, default=None
        None means 120, including the sample; 20 other samples for "mle", and 10 for "twonn".
    threshold : float, default=0.95
        For "pca": the fraction of a neighborhood's variance that its dimensions must explain.
    rule : {"cumulative", "share"}, default="cumulative"
        For "pca": "share" counts instead the eigenvalues with at least 1% of the variance.
    estimator : {"pca", "mle", "twonn"} or callable, default="pca"
        The equation above, or the estimator of Levina and Bickel or of Facco et al., both of which
        merge duplicate samples. A function takes a neighborhood of shape (n_neighbors,
        n_features), nearest first, and returns its dimension.
    scale : bool or "auto", default="auto"
        Whether to divide each column by its standard deviation. "auto" scales a data frame. It
        leaves an array unscaled, and refuses one whose columns seem to be in different units.
    device : str, default="cpu"
        Any valid torch device. The estimate runs on the CPU.

    Returns
    -------
    LocalDimension

    Examples
    --------
    >>> import numpy as np
    >>> import planewise as pw
    >>> plane = np.random.default_rng(0).random((500, 2)) @ np.eye(2, 5)
    >>> pw.local_dimension(plane, n_neighbors=30)
    LocalDimension(mean 2.00 over 500 points, 30 neighbours, threshold 0.95)
    >>> round(pw.local_dimension(plane, estimator="mle").mean)
    2
    """
    scaled, table = should_scale(X, scale), as_table(X)
    X, names = as_matrix(table), get_feature_names(table)
    k = _validate_settings(len(X), n_neighbors, threshold, rule, estimator)
    validate_device(device)
    if scaled:
        X = X / compute_inlier_moments(X)[1]
    elif scale == "auto":
        validate_shared_unit(X, names)
    points = _normalize_points(X, names)
    if callable(estimator):
        neighborhoods = (X[indices] for indices in find_nearest_neighbors(points, k)[0])
        result = LocalDimension.from_function(estimator, neighborhoods, len(X), k)
    elif estimator in DISTANCE_ESTIMATORS:
        result = LocalDimension.from_graph(NeighborGraph.from_points(points, k), estimator)
    else:
        from planewise.dimension.spectra import compute_spectra  # numba imports slowly.

        result = LocalDimension(compute_spectra(points, k), k, threshold, rule)
    return replace(result, scaled=scaled)


def _validate_settings(
    point_count: int, n_neighbors: int | None, threshold: float, rule: str, estimator: Estimator
) -> int:
    """Validate an estimator's settings, and return `n_neighbors` or its default."""
    if not callable(estimator):
        validate_choice("estimator", estimator, ("pca", *DISTANCE_ESTIMATORS))
    excludes_point = estimator in DISTANCE_ESTIMATORS
    if n_neighbors is None:
        n_neighbors = DEFAULT_NEIGHBOR_COUNTS["pca" if callable(estimator) else estimator]
    k = validate_integer("n_neighbors", n_neighbors, 2, 5000)
    if k + excludes_point > point_count:
        raise InputError(f"There are {point_count} points, too few for n_neighbors={k}.")
    _validate_count_rule(threshold, rule)
    return k


def _validate_count_rule(threshold: float, rule: str) -> None:
    if not (isinstance(threshold, Real) and 0 < float(threshold) < 1):
        raise InputError(f"threshold must lie between 0 and 1, not {threshold!r}.")
    validate_choice("rule", rule, ("cumulative", "share"))


def _normalize_points(X: np.ndarray, names: list[Any]) -> np.ndarray:
    """Drop constant columns, and scale by a power of two so that squares fit float32.

    A fill value such as 1e30 would make all other squares underflow. It is clipped, which leaves
    its sample far from all others.
    """
    low, high = X.min(axis=0).astype(float), X.max(axis=0).astype(float)
    sample = X[:: max(1, len(X) // 100)].astype(float)
    median = np.median(sample, axis=0)
    offsets = abs(sample - median).max(axis=1)
    limit = MAX_DYNAMIC_RANGE * np.median(offsets[offsets > 0]) if offsets.any() else np.inf
    extreme_columns = np.flatnonzero((median - low > limit) | (high - median > limit))
    for column in extreme_columns:
        values = np.unique(X[abs(X[:, column] - median[column]) > limit, column])
        if len(values) >= MIN_SAMPLES:
            raise InputError(
                f"Column {names[column]!r} holds {len(values)} different values, such as "
                f"{values[0]:g}, that are over {MAX_DYNAMIC_RANGE:.0e} times as far from the "
                "median as a typical sample is. Remove those samples, or take a logarithm."
            )
    origin = low
    if len(extreme_columns):
        X, low, high = (np.clip(each, median - limit, median + limit) for each in (X, low, high))
        origin = median
    is_varying = high > low if (high > low).any() else np.ones(len(low), bool)
    points = X.compress(is_varying, axis=1).astype(float, copy=False)
    points -= origin[is_varying]
    points *= np.ldexp(1.0, -np.frexp((high - low).max())[1])
    return points


def estimate_grid_dimension(
    backproject: Callable[[np.ndarray], np.ndarray],
    grid: np.ndarray,
    n_neighbors: int | None = None,
    threshold: float = 0.95,
    rule: str = "cumulative",
    device: str = "cpu",
    estimator: Estimator = "pca",
) -> LocalDimension:
    """Estimate the dimension at each `backproject(pixel)`. `grid` has shape (rows, columns, 2).

    Neighbors are found in data space. The settings are those of `local_dimension`.
    """
    from planewise.dimension import search, spectra  # numba imports slowly.

    indices = np.arange(grid[..., 0].size).reshape(grid.shape[:2])
    k = _validate_settings(indices.size, n_neighbors, threshold, rule, estimator)
    validate_device(device)
    bands, strips = (make_batch_slices(side, 1, BAND_HEIGHT) for side in grid.shape[:2])
    patches = [indices[band, strip] for band in bands for strip in strips]
    uses_centers = callable(estimator) or estimator == "pca"
    positions = grid.reshape(-1, 2) if uses_centers else _sample_positions(grid, patches)
    points, origin, factor = _backproject_patches(backproject, positions, patches)
    if callable(estimator):
        neighbors = search.find_sorted_neighbors(points, k, SKETCH_WIDTH)[0]
        neighborhoods = (points[members] / factor + origin for members in neighbors)
        return LocalDimension.from_function(estimator, neighborhoods, len(points), k)
    if estimator == "pca":
        blocks = spectra.compute_surface_spectra(points, k, SKETCH_WIDTH, threshold, MIN_SHARE)
        shares = np.zeros((len(points), min(k, points.shape[1])), np.float32)
        del points  # This lowers the peak memory, since `shares` is not resident yet.
        for pixels, block in blocks:
            shares[pixels, : block.shape[1]] = block
        return LocalDimension(shares, k, threshold, rule)
    graph = NeighborGraph.from_points(points, k, SKETCH_WIDTH)
    graph.rows[np.bincount(graph.rows)[graph.rows] > k] = -1  # The surface is constant there.
    return LocalDimension.from_graph(graph, estimator)


def _sample_positions(grid: np.ndarray, patches: list[np.ndarray]) -> np.ndarray:
    """Draw one uniform position per pixel, and assign each to a nearby pixel of its patch.

    MLE and TwoNN assume independent samples. On the pixels' centers, a plane's MLE would be 3.4
    and its TwoNN infinite. Jitter within each pixel would still bias both.
    """
    rng, (row_count, column_count) = np.random.default_rng(0), grid.shape[:2]
    row_step = (grid[-1, 0] - grid[0, 0]) / max(1, row_count - 1)
    column_step = (grid[0, -1] - grid[0, 0]) / max(1, column_count - 1)
    positions = np.empty((row_count * column_count, 2))
    for patch in patches:
        y = rng.permuted(np.sort(rng.random(patch.size)).reshape(patch.shape), axis=1)
        x = np.sort(rng.random(patch.shape), axis=1)
        y, x = y[..., None] * patch.shape[0] - 0.5, x[..., None] * patch.shape[1] - 0.5
        positions[patch] = grid[divmod(patch[0, 0], column_count)] + y * row_step + x * column_step
    return positions


def _backproject_patches(
    backproject: Callable[[np.ndarray], np.ndarray],
    positions: np.ndarray,
    patches: list[np.ndarray],
) -> tuple[np.ndarray, np.ndarray | float, float]:
    """Return `(backproject(positions) - origin) * factor`, with `origin` and `factor`.

    The factor is a power of two that keeps squares within float32's range.
    """
    from planewise.dimension import search

    probe = backproject(positions[search.make_spaced_indices(len(positions), 500)])
    size = len(positions) * probe.shape[1]
    dtype = np.result_type(probe if size <= MAX_FLOAT64_VALUES else np.float32, np.float32)
    points = search.allocate_aligned(len(positions), probe.shape[1], dtype)
    is_converted = dtype != probe.dtype
    origin = probe.mean(axis=0) if is_converted else 0.0  # Centering preserves digits.
    factor = np.ldexp(dtype.type(1), -np.frexp(np.ptp(probe, axis=0).max())[1])

    def fill_patch(patch: np.ndarray) -> None:
        samples = backproject(positions[patch.ravel()])
        points[patch.ravel()] = (samples - origin if is_converted else samples) * factor

    map_in_threads(fill_patch, patches, "Backprojecting")
    return points, origin, factor
