"""Inverse projections, from the plane to data.

DeepView's (Schulz et al.) is a weighted mean of one fitted vector per sample. The networks are in
`planewise.networks`.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numba
import numpy as np
from numpy.polynomial import Chebyshev
from numpy.polynomial.chebyshev import chebpts1, chebvander
from scipy.linalg import cho_factor, cho_solve
from scipy.linalg.blas import ssyrk
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist

from planewise.features import TableEncoder
from planewise.neighbors import compute_squared_norms
from planewise.networks.numpy_network import NumpyNetwork
from planewise.parallel import limit_to_one_thread, make_batch_slices, show_elapsed_time
from planewise.tables import align_rows, as_matrix
from planewise.validation import InputError, validate_choice, validate_integer

type Transform = Callable[[np.ndarray], np.ndarray]

INVERSE_NAMES = ("nninv", "nninv-large", "triangulated", "kernel", "linear")

DESCENT_STEPS, LEARNING_RATE, KERNEL_SHARPNESS = 2000, 0.1, 500
MAX_SAMPLES = 15_000  # The weights between samples fill a square matrix.
BATCH_SIZE = 1600  # Points evaluated together.
#: Pairs of an anchor's distance from a batch, in half sides, and the Chebyshev nodes per side.
INTERPOLATION_LEVELS = ((6, 6), (1.5, 14))
SERIES_SHIFT = 20  # c in `_fit_values`. The series is shortest near this value.

MEMBER_FRACTION = 0.7  # Of the samples: the number of centroids, and of each triangle's members.
KMEANS_RUNS = 10  # scikit-learn's default in 2023.
CORNER_MARGIN = 1.1  # From the embedding's bounding box to the outer corners, in mean sides.
#: Many samples are vertices. This relative offset makes their triangle independent of query order.
TIE_BREAK_OFFSET = np.array([1e-9, 0.618e-9])


@dataclass(frozen=True, eq=False, repr=False)
class Inverse:
    """A callable from points of shape (n_points, 2) to samples in the data's units and type."""

    name: str
    encoder: TableEncoder
    to_features: Transform

    def __call__(self, points: Any) -> Any:
        features = self.to_features(as_points(points))
        return self.encoder.columns.restore_type(self.encoder.decode(features))

    def __repr__(self) -> str:
        return f"Inverse({self.name!r}: samples of shape {self.encoder.columns.shape})"


def fit_inverse(
    name: str,
    embedding: Any,
    X: Any,
    random_state: int = 0,
    *,
    device: str = "cpu",
    epochs: int | None = None,
) -> Inverse:
    """Fit B to minimize the sum of |B(p) - x|², over the samples x and their points p.

    Parameters
    ----------
    name : {"nninv", "nninv-large", "triangulated", "kernel", "linear"}
        A network (Espadoto et al.), small or as Wang and Telea ran it; DeepView's
        weighted mean (Schulz et al.), as they ran it or in its later, smooth form; or a plane.
    embedding : array-like of shape (n_samples, 2)
    X : table of any library, or array of shape (n_samples, ...)
        It is scaled as by `decision_map`: "minmax" if it lies within [0, 1], and otherwise "auto".
    random_state : int, default=0
    device : str, default="cpu"
        The torch device on which a network trains.
    epochs : int, default=None
        For a network. None means 50, and at most 150 for "nninv-large".

    Returns
    -------
    Inverse
        A callable from points to samples in the units and type of `X`. It pickles, and
        `decision_map` takes it as `inverse`.

    Examples
    --------
    >>> import planewise as pw
    >>> X = pw.load_dataset("iris").X
    >>> inverse = pw.fit_inverse("linear", X.iloc[:, 2:], X)
    >>> inverse([[4.0, 1.3]]).round(1).to_numpy()
    array([[5.9, 3. , 4. , 1.3]])
    """
    encoder = TableEncoder.from_table(X, "minmax")
    low, span = encoder.scale.low, encoder.scale.span
    if encoder.levels or (low < 0).any() or (low + span > 1 + 1e-9).any():
        encoder = TableEncoder.from_table(X)
    features = encoder.encode(X)
    embedding = as_embedding(align_rows(embedding, X, "embedding"), len(features), "embedding")
    to_features = fit_feature_inverse(name, embedding, features, random_state, device, epochs)
    return Inverse(name, encoder, to_features)


def fit_feature_inverse(
    name: str,
    embedding: np.ndarray,
    features: np.ndarray,
    random_state: int,
    device: str,
    epochs: int | None = None,
) -> Transform:
    """Fit an inverse from `embedding` to `features`, which lie in [0, 1]."""
    validate_choice("inverse", name, INVERSE_NAMES)
    validate_integer("random_state", random_state, 0, 2**32 - 1)
    with show_elapsed_time(f"Fitting the {name} inverse"):
        if name == "triangulated":
            return fit_triangulated(embedding, features, random_state)
        if name == "kernel":
            return fit_kernel(embedding, features)
        if name == "linear":
            return fit_linear(embedding, features)
    from planewise.networks.decoders import fit_large_nninv, fit_nninv

    fit = fit_nninv if name == "nninv" else fit_large_nninv
    if epochs is None:
        return fit(embedding, features, random_state, device)
    return fit(embedding, features, random_state, device, validate_integer("epochs", epochs))


def fit_linear(embedding: np.ndarray, X: np.ndarray) -> NumpyNetwork:
    """Fit the least-squares affine map from `embedding` to `X`. It inverts PCA exactly."""
    origin, mean = embedding.mean(axis=0), X.mean(axis=0)
    return NumpyNetwork((np.linalg.lstsq(embedding - origin, X - mean)[0],), (mean,), origin)


def as_embedding(embedding: Any, sample_count: int, name: str) -> np.ndarray:
    """Copy `embedding` to a float64 matrix, which must hold one point per sample."""
    embedding = as_matrix(embedding, name).astype(float)
    if embedding.shape != (sample_count, 2):
        raise InputError(
            f"{name} must give {sample_count} rows of 2 coordinates, not shape {embedding.shape}."
        )
    return embedding


def as_points(points: Any) -> np.ndarray:
    """Convert one point or several to a finite matrix of shape (n_points, 2)."""
    points = as_matrix(np.atleast_2d(points), "points")
    if points.shape[1] != 2:
        raise InputError(f"points must have two columns, not {points.shape[1]}.")
    return points


@dataclass(frozen=True, eq=False)
class Triangulation:
    """A triangulation of the plane, with each triangle's members as one bit per sample."""

    mesh: Delaunay
    bits: np.ndarray
    n_samples: int

    def find_triangles(self, points: np.ndarray) -> np.ndarray:
        """Find each point's triangle, or the nearest for a point outside the mesh."""
        low, high = self.mesh.min_bound, self.mesh.max_bound
        offset = TIE_BREAK_OFFSET * (high - low)
        return self.mesh.find_simplex(np.clip(points, low, high - 2 * offset) + offset)

    def get_members(self, triangles: np.ndarray) -> np.ndarray:
        """Return the membership mask of shape (len(triangles), n_samples)."""
        return np.unpackbits(self.bits[triangles], axis=1, count=self.n_samples).view(bool)


@dataclass(frozen=True, eq=False)
class KernelInverse:
    """p ↦ W(p) S, where W(p) holds 1 / (1 + a |p - anchor|²) per anchor, normalized to sum to 1.

    With `triangles`, only the members of p's triangle have a weight, so it is discontinuous.
    """

    anchors: np.ndarray
    values: np.ndarray
    triangles: Triangulation | None = None

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Backproject `points`, of shape (n_points, 2)."""
        results = np.empty((len(points), self.values.shape[1]), np.float32)
        for batch in make_batch_slices(len(points), 1, BATCH_SIZE):
            sums = self._compute_weighted_sums(points[batch])
            np.divide(sums[:, :-1], sums[:, -1:], out=results[batch])
        return results

    @cached_property
    def _summands(self) -> np.ndarray:
        return np.column_stack([self.values, np.ones(len(self.values), np.float32)])

    def _find_members(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the member masks of the triangles that contain a point, and each point's row."""
        if self.triangles is None:
            return np.ones((1, len(self.anchors)), bool), np.zeros(len(points), int)
        triangles, rows = np.unique(self.triangles.find_triangles(points), return_inverse=True)
        return self.triangles.get_members(triangles), rows

    def _compute_weighted_sums(self, points: np.ndarray) -> np.ndarray:
        """Compute the weighted sums of `values`, and in the last column the sum of the weights.

        A distant anchor's weight is smooth over a batch. Its term is computed at a few Chebyshev
        nodes and interpolated, to float32's precision: once if the anchor is a member of every
        triangle of the batch, and otherwise once per triangle.
        """
        members, triangles = self._find_members(points)
        points, anchors = _scale_to_kernel_units(points, self.anchors)
        half_sides = np.ptp(points, axis=0) / 2 + 1e-9
        box_offsets = np.maximum(np.abs(anchors) - half_sides, 0)
        distances = np.sqrt(1 + compute_squared_norms(box_offsets)) / half_sides.max()
        is_direct = members.any(axis=0)
        groupings = [(members.all(axis=0)[None], 0 * triangles), (members, triangles)]
        sums = np.zeros((len(points), self._summands.shape[1]), np.float32)
        for (min_distance, side), (masks, groups) in product(INTERPOLATION_LEVELS, groupings):
            is_far = is_direct & masks.any(axis=0) & (distances >= min_distance)
            cost = side**2 * (1.5 * len(masks) * is_far.sum() + len(points))
            if cost >= len(points) * is_far.sum():
                continue
            is_direct &= ~is_far
            nodes, interpolation = _build_interpolation(points / half_sides, side)
            weights = _compute_kernel(nodes * half_sides, anchors[is_far]) * masks[:, None, is_far]
            for group, node_sums in enumerate(np.tensordot(weights, self._summands[is_far], 1)):
                rows = groups == group if len(masks) > 1 else slice(None)
                sums[rows] += interpolation[rows] @ node_sums

        weights = _compute_kernel(points, anchors[is_direct])
        weights *= members[:, is_direct][triangles]
        sums += weights @ self._summands[is_direct]
        return sums


def fit_kernel(embedding: np.ndarray, X: np.ndarray) -> KernelInverse:
    """Fit DeepView's smooth inverse of 2024, in which every sample has a weight."""
    validate_sample_count(len(X))
    weights = _compute_kernel(*_scale_to_kernel_units(embedding, embedding))
    return KernelInverse(embedding, _fit_values(weights, X))


def fit_triangulated(embedding: np.ndarray, X: np.ndarray, random_state: int = 0) -> KernelInverse:
    """Fit DeepView's inverse of 2023, which Wang and Telea ran. See `build_triangulation`."""
    validate_sample_count(len(X))
    triangles = build_triangulation(embedding, random_state)
    weights = _compute_kernel(*_scale_to_kernel_units(embedding, embedding))
    weights *= triangles.get_members(triangles.find_triangles(embedding))
    return KernelInverse(embedding, _fit_values(weights, X), triangles)


def validate_sample_count(sample_count: int) -> None:
    """Refuse more than `MAX_SAMPLES` samples."""
    if sample_count > MAX_SAMPLES:
        raise InputError(
            f"DeepView's inverse takes at most {MAX_SAMPLES:,} samples, not {sample_count:,}. "
            "Pass a subset."
        )


def _fit_values(W: np.ndarray, X: np.ndarray) -> np.ndarray:
    """Compute S after 2,000 gradient steps of size 0.1 on |W S - X|² / 2, from S = X.

    Those steps add g(WᵀW) Wᵀ(X - W X), where g(λ) = (1 - (1 - 0.1 λ)²⁰⁰⁰) / λ. A Chebyshev series
    in μ = 1 / (1 + c λ) gives g in a dozen solves with I + c WᵀW, which is faster than an
    eigendecomposition unless X is wide.
    """
    X = X.astype(np.float32)
    W /= W.sum(axis=1, keepdims=True)
    gradient = W.T @ (X - W @ X)
    gram = ssyrk(1, W.T, lower=True)
    if len(X) <= X.shape[1]:
        eigenvalues, axes = np.linalg.eigh(gram)
        gains = _compute_gain(np.maximum(eigenvalues.astype(float), 1e-9)).astype(np.float32)
        return X + (axes * gains) @ (axes.T @ gradient)
    min_mu = 1 / (1 + SERIES_SHIFT * float(W.sum(axis=0).max()))  # No λ exceeds a column's sum.
    series = Chebyshev.interpolate(
        lambda mu: _compute_gain((1 / mu - 1) / SERIES_SHIFT), 60, domain=[min_mu, 1]
    )
    gram *= SERIES_SHIFT
    gram[np.diag_indices_from(gram)] += 1
    factor = cho_factor(gram, lower=True, overwrite_a=True, check_finite=False)
    offset, scale = map(float, series.mapparms())

    def apply_operator(values: np.ndarray) -> np.ndarray:
        return offset * values + scale * cho_solve(factor, values, check_finite=False)

    first, *rest, last = series.trim(1e-4).coef.astype(np.float32)
    current, previous = last * gradient, 0
    for coefficient in reversed(rest):  # Clenshaw's recurrence.
        current, previous = coefficient * gradient + 2 * apply_operator(current) - previous, current
    return X + first * gradient + apply_operator(current) - previous


def _compute_gain(eigenvalues: np.ndarray) -> np.ndarray:
    return (1 - (1 - LEARNING_RATE * eigenvalues) ** DESCENT_STEPS) / eigenvalues


def _scale_to_kernel_units(points: np.ndarray, anchors: np.ndarray) -> tuple[np.ndarray, ...]:
    """Center both on the bounding box of `points`, and scale them so that a = 1."""
    center = (points.max(axis=0) + points.min(axis=0)) / 2
    scale = np.sqrt(KERNEL_SHARPNESS / (np.ptp(anchors, axis=0).mean() or 1))
    return (points - center) * scale, (anchors - center) * scale


def _compute_kernel(points: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    x, y = np.array(points.T, np.float32, order="C")
    anchor_x, anchor_y = np.array(anchors.T, np.float32, order="C")
    weights = np.empty((len(points), len(anchors)), np.float32)
    for batch in make_batch_slices(*weights.shape, 1 << 16):  # A block fits the CPU cache.
        block = np.square(x[batch, None] - anchor_x, out=weights[batch])
        block += np.square(y[batch, None] - anchor_y)
        block += 1
        np.reciprocal(block, out=block)
    return weights


def _build_interpolation(points: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Chebyshev nodes in [-1, 1]², and each node's weight at each of `points`."""
    ticks = chebpts1(side)
    axis_weights = chebvander(points, side - 1) @ np.linalg.inv(chebvander(ticks, side - 1))
    axis_weights = axis_weights.astype(np.float32)
    nodes = np.stack(np.meshgrid(ticks, ticks, indexing="ij"), axis=-1).reshape(-1, 2)
    weights = axis_weights[:, 0, :, None] * axis_weights[:, 1, None, :]
    return nodes, weights.reshape(len(points), -1)


def build_triangulation(embedding: np.ndarray, random_state: int = 0) -> Triangulation:
    """Triangulate 0.7 N k-means centroids of the N samples, and four corners far outside them.

    A triangle's vertices take turns to add their nearest remaining sample, until it has 0.7 N
    members (`Stochastic_Embedding.py` of wuyuyu1024/DeepView, at 5a280bb).
    """
    size = max(1, int(MEMBER_FRACTION * len(embedding)))
    margin = CORNER_MARGIN * (np.ptp(embedding, axis=0).mean() or 1)
    left, bottom = embedding.min(axis=0) - margin
    right, top = embedding.max(axis=0) + margin
    corners = [[left, bottom], [right, bottom], [left, top], [right, top]]
    mesh = Delaunay(np.vstack([corners, _fit_centroids(embedding, size, random_state)]))

    queues = np.empty((mesh.npoints, size), np.uint16)  # MAX_SAMPLES is below 2¹⁶.
    for batch in make_batch_slices(mesh.npoints, len(embedding)):
        queues[batch] = cdist(mesh.points[batch], embedding).argsort(axis=1)[:, :size]
    bits = [
        np.packbits(_select_members(queues, mesh.simplices[batch], len(embedding)), axis=1)
        for batch in make_batch_slices(mesh.nsimplex, 1, 2000)
    ]
    return Triangulation(mesh, np.concatenate(bits), len(embedding))


def _fit_centroids(embedding: np.ndarray, count: int, random_state: int) -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    # Threaded sums round nondeterministically. The warning is of duplicates, which Delaunay drops.
    with limit_to_one_thread(), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        models = [
            KMeans(count, init=embedding[indices], n_init=1).fit(embedding)
            for indices in _select_initial_centroids(embedding, count, random_state)
        ]
    return min(models, key=lambda model: model.inertia_).cluster_centers_


def _select_initial_centroids(embedding: np.ndarray, count: int, random_state: int) -> np.ndarray:
    """Select samples by scikit-learn's greedy k-means++, for all runs of k-means at once."""
    rng, runs = np.random.default_rng(random_state), np.arange(KMEANS_RUNS)
    selected = [rng.integers(len(embedding), size=KMEANS_RUNS)]
    potentials = cdist(embedding[selected[0]], embedding, "sqeuclidean").astype(np.float32)
    trial_count, (x, y) = 2 + int(np.log(count)), np.array(embedding.T, float, order="C")
    trial_potentials = np.empty((KMEANS_RUNS, trial_count, len(embedding)), np.float32)
    for draws in rng.random((count - 1, KMEANS_RUNS, trial_count)):
        trials = _evaluate_trials(x, y, potentials, draws, trial_potentials)
        best = trial_potentials.sum(axis=2).argmin(axis=1)
        selected.append(trials[runs, best])
        potentials = trial_potentials[runs, best]
    return np.transpose(selected)


@numba.njit(cache=True, nogil=True)
def _evaluate_trials(
    x: np.ndarray, y: np.ndarray, potentials: np.ndarray, draws: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Select a sample for each uniform draw, in proportion to its run's `potentials`.

    `out` receives the potentials, or squared distances to the nearest centroid, that would result.
    """
    trials, cumulative = np.empty(draws.shape, np.intp), np.empty(len(x))
    for run in range(len(draws)):
        total = 0.0
        for i in range(len(x)):
            total += potentials[run, i]
            cumulative[i] = total
        for trial in range(draws.shape[1]):
            trials[run, trial] = j = np.searchsorted(cumulative, draws[run, trial] * total)
            center_x, center_y = x[j], y[j]
            for i in range(len(x)):
                squared = np.float32((x[i] - center_x) ** 2 + (y[i] - center_y) ** 2)
                out[run, trial, i] = min(squared, potentials[run, i])
    return trials


@numba.njit(cache=True, nogil=True)
def _select_members(queues: np.ndarray, triangles: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the member masks of `triangles`, whose vertices take samples from `queues` in turn."""
    members = np.zeros((len(triangles), sample_count), np.bool_)
    for row in range(len(triangles)):
        cursors = np.zeros(3, np.uint32)
        for count in range(queues.shape[1]):
            turn = count % 3
            vertex = triangles[row, turn]
            while members[row, queues[vertex, cursors[turn]]]:
                cursors[turn] += np.uint32(1)
            members[row, queues[vertex, cursors[turn]]] = True
    return members
