"""UMAP (McInnes et al.) on an exact neighbor graph, with a deterministic transform.

The layout has the arithmetic and the random draws of umap-learn, and the tests compare the two bit
for bit. Optimization amplifies rounding, so any change to either gives another embedding. The one
difference is in `_initialize_layout`.
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numba
import numpy as np
from numba.extending import register_jitable
from numpy import float32
from numpy.polynomial.chebyshev import chebpts1
from numpy.polynomial.polynomial import polyvander
from numpy.random import RandomState
from scipy import sparse
from scipy.optimize import curve_fit
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import ArpackError, eigsh
from scipy.spatial.distance import cdist
from sklearn.manifold import SpectralEmbedding

from planewise.neighbors import find_nearest_neighbors
from planewise.parallel import (
    limit_to_one_thread,
    run_in_worker_process,
    show_elapsed_time,
    show_progress,
)
from planewise.projections.projector import Projector
from planewise.tables import as_matrix
from planewise.validation import InputError

#: Each sample's neighbor indices and distances, ascending.
type Graph = tuple[np.ndarray, np.ndarray]
type Point = tuple[float32, float32]

jit = numba.njit(cache=True, nogil=True, error_model="numpy")
MAX_EXACT_SAMPLES = 20_000  # Above this, umap-learn's approximate search builds the graph.
MAX_MAGNITUDE = 1e35  # Larger values can overflow a sum of distances.
NEGATIVE_SAMPLE_RATE = 5
MAX_GRADIENT = 4.0
#: Per word of the generator: its lowest significant bit, and its three shifts.
TAUSWORTHE_PARAMETERS = ((2, 13, 19, 12), (8, 2, 25, 4), (16, 3, 11, 17))
ATTRACTION, REPULSION = 0, 1
#: Squared distances whose float32 bits differ only in this many low bits share one cubic.
INTERVAL_BITS = 16
INTERPOLATION_ERROR = 1e-9  # An upper bound on a cubic's relative error.


@dataclass(frozen=True, eq=False)
class UmapProjection(Projector):
    """A fitted layout. `search` finds a query's neighbors among the fitted samples."""

    embedding: np.ndarray
    search: Callable[[np.ndarray], Graph]

    def transform(self, X: Any) -> np.ndarray:
        """Find the equilibrium of each sample's attraction to its neighbors' points.

        A fitted sample keeps its point. umap-learn's `transform` is stochastic, and depends on the
        other samples of the batch.
        """
        indices, distances = self.search(as_matrix(X))
        # Shepard's weights: unbounded at a fitted sample, and zero at the farthest neighbor.
        radius = distances[:, -1:] + 1e-300
        weights = (1 / (distances / radius + 1e-9) - 1) ** 2 + 1e-18
        anchors, attraction = self.embedding[indices], weights
        for _ in range(20):
            points = np.einsum(
                "nk,nkd->nd", attraction / attraction.sum(axis=1, keepdims=True), anchors
            )
            attraction = weights / (1 + ((anchors - points[:, None]) ** 2).sum(axis=2))
        return points

    def __repr__(self) -> str:
        return f"UmapProjection({len(self.embedding):,} samples)"


def fit_umap(
    X: np.ndarray, random_state: int = 0, n_neighbors: int = 15, min_dist: float = 0.1
) -> UmapProjection:
    """Fit UMAP on Euclidean distances."""
    X, k, rng = np.array(X), min(n_neighbors, len(X) - 1), RandomState(random_state)
    if len(X) <= MAX_EXACT_SAMPLES:
        graph = find_nearest_neighbors(X, k)
    else:  # The import and the search change numba's and OpenMP's global settings.
        with show_elapsed_time("Neighbors"):
            graph, rng = run_in_worker_process(_find_approximate_neighbors, X, k, rng)
    return UmapProjection(
        optimize_umap_layout(X, graph, rng, min_dist),
        functools.partial(find_nearest_neighbors, X, k),
    )


def _find_approximate_neighbors(
    X: np.ndarray, k: int, rng: RandomState
) -> tuple[Graph, RandomState]:
    """Return the graph of NN-descent, and `rng` in its state after the search."""
    search, X = _import_umap().umap_.nearest_neighbors, np.ascontiguousarray(X, float32)
    with warnings.catch_warnings(action="ignore"):  # It warns of missing neighbors.
        return search(X, k, "euclidean", {}, False, rng, n_jobs=1)[:2], rng


@functools.cache
def _import_umap() -> ModuleType:
    """Import umap with numba's disk cache on. It otherwise compiles for 20 s in every process.

    This patches numba, so only a worker process may call it.
    """
    njit: Any = numba.njit

    def compile_with_cache(*args: Any, **options: Any) -> Any:
        # One function is compiled both serially and in parallel, which the cache would confuse.
        is_parallel_copy = options.get("parallel") and args and callable(args[0])
        if not is_parallel_copy:
            options.setdefault("cache", True)
        return njit(*args, **options)

    # It warns of missing notebook widgets.
    with (
        mock.patch.object(numba, "njit", compile_with_cache),
        warnings.catch_warnings(action="ignore"),
    ):
        import umap
    return umap


def optimize_umap_layout(
    X: np.ndarray, graph: Graph, rng: RandomState, min_dist: float = 0.1
) -> np.ndarray:
    """Compute the UMAP embedding of `graph`. `X` only arranges its disconnected components."""
    if len(X) < 5:
        raise InputError(f"UMAP needs at least 5 samples, not {len(X)}.")
    if (largest := float(max(X.max(), -X.min()))) > MAX_MAGNITUDE:
        raise InputError(
            f"UMAP computes in float32, and takes values up to {MAX_MAGNITUDE:g}; got {largest:g}."
        )
    epoch_count = 500 if len(X) <= 10_000 else 200
    with show_elapsed_time("UMAP initialization"), limit_to_one_thread():
        weights = _build_fuzzy_graph(graph, epoch_count)
        points = _initialize_layout(X, weights, rng)
        forces = Forces.from_min_dist(min_dist)
    edges = Edges.from_weights(weights, epoch_count)
    # Each point has its own generator, whose seed includes the bits of its first coordinate.
    states = rng.randint(1 - 2**31, 2**31 - 2, 3) + points[:, :1].astype(float).view(np.int64)
    for epoch in show_progress(range(epoch_count), "UMAP"):
        _run_epoch(points, edges, forces, states, epoch, 1 - max(epoch - 1, 0) / epoch_count)
    return points.astype(float)


def _build_fuzzy_graph(graph: Graph, epoch_count: int) -> sparse.coo_array:
    """Return the fuzzy union of the memberships, without edges that no epoch would sample."""
    indices, distances = graph
    memberships = _compute_memberships(np.ascontiguousarray(distances, float32))
    rows = np.indices(indices.shape)[0]
    is_edge = (indices != rows) & (indices >= 0)  # NN-descent marks a missing neighbor with -1.
    directed = sparse.csr_array(
        (memberships[is_edge], (rows[is_edge], indices[is_edge])), shape=(len(rows), len(rows))
    )
    weights = (directed + directed.T - directed * directed.T).tocoo()
    weights.data[weights.data < weights.data.max() / epoch_count] = 0
    weights.eliminate_zeros()
    return weights


@jit
def _compute_memberships(distances: np.ndarray) -> np.ndarray:
    """Compute exp(-max(d - ρ, 0) / σ) for the k distances d of each row.

    ρ is the row's smallest positive distance. Bisection finds the σ at which the memberships after
    the first sum to log2(k).
    """
    memberships, k = np.empty_like(distances), distances.shape[1]
    mean_distance = distances.mean()
    for i, row in enumerate(distances):
        rho, low, sigma, high = float32(0), 0.0, 1.0, np.inf
        for distance in row:
            rho = rho or distance
        for _ in range(64):
            total = 0.0
            for distance in row[1:]:
                total += np.exp(-max(distance - rho, 0.0) / sigma)
            if abs(total - np.log2(k)) < 1e-5:
                break
            low, high = (low, sigma) if total > np.log2(k) else (sigma, high)
            sigma = 2 * sigma if high == np.inf else (low + high) / 2
        scale = float32(max(sigma, 1e-3 * (row.sum() / k if rho else mean_distance)))
        for j, distance in enumerate(row):
            memberships[i, j] = np.exp(-max(distance - rho, float32(0)) / scale)
    return memberships


def _initialize_layout(X: np.ndarray, weights: sparse.coo_array, rng: RandomState) -> np.ndarray:
    """Return the spectral embedding of `weights` with a little noise, scaled to [0, 10]²."""
    count, labels = connected_components(weights)
    if count == 1:
        points = _embed_component(weights, rng)
    else:
        points, rows = np.empty((len(X), 2), float32), weights.tocsr()
        centers = _arrange_components(X, labels, count, rng)
        for label, center in enumerate(centers):
            # umap-learn expands the square. On some processors a center's distance to itself then
            # rounds to 1e-8, and its component starts as a single point.
            distances = cdist([center], centers)
            radius, is_member = distances[distances > 0].min() / 2, labels == label
            if is_member.sum() < 4:
                offsets = rng.uniform(-radius, radius, (is_member.sum(), 2))
            else:
                offsets = _embed_component(rows[is_member][:, is_member].tocoo(), rng)
                offsets *= radius / np.abs(offsets).max()
            points[is_member] = offsets + center
    points = (points * (10 / np.abs(points).max())).astype(float32)
    points += rng.normal(scale=1e-4, size=points.shape).astype(float32)
    return np.ascontiguousarray(10 * (points - points.min(axis=0)) / np.ptp(points, axis=0))


def _arrange_components(
    X: np.ndarray, labels: np.ndarray, count: int, rng: RandomState
) -> np.ndarray:
    """Return a center for each of `count` components: on an axis, or by their centroids in `X`."""
    if count <= 4:
        axes = np.eye((count + 1) // 2, 2)
        return np.vstack([axes, -axes])[:count]
    centroids = [X[labels == label].astype(float32).mean(axis=0) for label in range(count)]
    model = SpectralEmbedding(affinity="precomputed", random_state=rng)
    with warnings.catch_warnings(action="ignore"):  # It warns of affinities that underflow to 0.
        centers = model.fit(np.exp(-cdist(centroids, centroids, "sqeuclidean"))).embedding_
    return centers / centers.max()


def _embed_component(weights: sparse.coo_array, rng: RandomState) -> np.ndarray:
    """Return the second and third eigenvectors of a connected graph's normalized Laplacian."""
    n = weights.shape[0]
    rng.normal(size=(n, 3))  # umap-learn draws these, for an eigensolver that it does not use.
    scaling = sparse.diags_array(1 / np.sqrt(weights.sum(axis=0)))
    laplacian = sparse.eye_array(n) - scaling @ weights @ scaling
    limits = {"ncv": max(7, int(n**0.5)), "maxiter": 5 * n, "tol": 1e-4}
    try:  # ARPACK restarts from a random vector if the graph has a symmetry.
        eigenvalues, vectors = eigsh(laplacian, 3, which="SM", v0=np.ones(n), rng=0, **limits)
    except ArpackError:  # The eigenvalues are too close to separate.
        return rng.uniform(-10, 10, (n, 2))
    return vectors[:, np.argsort(eigenvalues)[1:]]


class Edges(NamedTuple):
    """Directed edges, with the epochs between their samples, and the epochs of the next ones."""

    heads: np.ndarray
    tails: np.ndarray
    periods: np.ndarray
    next_positive: np.ndarray
    next_negative: np.ndarray

    @classmethod
    def from_weights(cls, weights: sparse.coo_array, epoch_count: int) -> "Edges":
        """Schedule each edge at a frequency proportional to its weight."""
        periods = epoch_count / (epoch_count * (weights.data / weights.data.max())).astype(float)
        heads, tails = np.array(weights.coords, np.uint32)
        return cls(heads, tails, periods, periods.copy(), periods / NEGATIVE_SAMPLE_RATE)


class Forces(NamedTuple):
    """The kernel 1 / (1 + a d²ᵇ), and piecewise cubic lower bounds on `_compute_force`'s size."""

    a: float
    b: float
    cubics: np.ndarray  # Of shape (2 kinds, intervals, 4 coefficients).

    @classmethod
    def from_min_dist(cls, min_dist: float) -> "Forces":
        """Fit the kernel to min(1, exp(min_dist - d)), and interpolate both of its forces."""
        distances = np.linspace(0, 3, 300)
        target = np.exp(-np.maximum(distances - min_dist, 0))
        a, b = curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), distances, target)[0]
        bits = np.arange(0, float32(np.inf).view(np.int32), 1 << INTERVAL_BITS, dtype=np.int32)
        bounds = bits.view(float32).astype(float)
        nodes = (chebpts1(4) + 1) / 2
        squared = bounds[:-1, None] + np.diff(bounds)[:, None] * nodes
        values = [_compute_force(kind, squared, a, b) for kind in (ATTRACTION, REPULSION)]
        to_coefficients = np.linalg.inv(polyvander(nodes * (1 << INTERVAL_BITS), 3)).T
        return cls(a, b, values @ to_coefficients * (1 - INTERPOLATION_ERROR))


@jit
def _run_epoch(
    points: np.ndarray, edges: Edges, forces: Forces, states: np.ndarray, epoch: int, rate: float
) -> None:
    """Attract the ends of each edge that is due, and repel its head from random points."""
    heads, tails, periods, next_positive, next_negative = edges
    for edge in range(len(heads)):
        if next_positive[edge] > epoch:
            continue
        i, j = heads[edge], tails[edge]
        head, tail = (points[i, 0], points[i, 1]), (points[j, 0], points[j, 1])
        points[j, 0], points[j, 1] = _move_point(tail, head, ATTRACTION, forces, rate)
        head = _move_point(head, tail, ATTRACTION, forces, rate)
        negative_period = periods[edge] / NEGATIVE_SAMPLE_RATE
        negative_count = int((epoch - next_negative[edge]) / negative_period)
        for _ in range(negative_count):
            k = np.uint32(_draw_integer(states, i) % len(points))
            if k != i:
                head = _move_point(head, (points[k, 0], points[k, 1]), REPULSION, forces, rate)
        points[i, 0], points[i, 1] = head
        next_positive[edge] += periods[edge]
        next_negative[edge] = _multiply_add(
            float(negative_count), negative_period, next_negative[edge]
        )


@numba.njit(inline="always")
def _move_point(point: Point, other: Point, kind: int, forces: Forces, rate: float) -> Point:
    """Return `point` after one gradient step toward or away from `other`.

    Powers would take most of the time, so the force is bounded by interpolation. It is computed
    only if its lower and upper bounds give different float32 coordinates.
    """
    offset = point[0] - other[0], point[1] - other[1]
    squared = _multiply_add(offset[1], offset[1], offset[0] * offset[0])
    if not squared > 0:
        return point
    bits = float32(squared).view(np.uint32)
    interval, t = bits >> INTERVAL_BITS, float(bits & (1 << INTERVAL_BITS) - 1)
    cubic = forces.cubics[kind, interval]
    bound = cubic[0] + t * cubic[1] + t * t * (cubic[2] + t * cubic[3])
    moved = _apply_force(point, offset, kind, bound, rate)
    if moved == _apply_force(point, offset, kind, bound * (1 + 2 * INTERPOLATION_ERROR), rate):
        return moved
    force = _compute_force(kind, np.float64(squared), forces.a, forces.b)
    return _apply_force(point, offset, kind, force, rate)


@register_jitable
def _apply_force(
    point: Point, offset: tuple[Any, Any], kind: int, force: float, rate: float
) -> Point:
    x = max(min(force * offset[0], MAX_GRADIENT), -MAX_GRADIENT)
    y = max(min(force * offset[1], MAX_GRADIENT), -MAX_GRADIENT)
    if kind == ATTRACTION:
        return float32(rate * x + point[0]), float32(rate * y + point[1])
    return float32(_multiply_add(rate, x, point[0])), float32(_multiply_add(rate, y, point[1]))


@register_jitable(error_model="numpy")
def _compute_force(kind: int, squared: Any, a: float, b: float) -> Any:
    """Return the cross-entropy's negative gradient, as a multiple of the offset of two points."""
    if kind == ATTRACTION:
        return -2 * a * b * squared ** (b - 1) / _multiply_add(a, squared**b, 1.0)
    return 2 * b / _multiply_add(a * squared**b, squared + 0.001, squared + 0.001)


@register_jitable(fastmath={"contract"})
def _multiply_add(x: Any, y: Any, z: Any) -> Any:
    """Compute x y + z with one rounding, where umap-learn's compiled code does."""
    return x * y + z


@numba.njit(inline="always")
def _draw_integer(states: np.ndarray, row: int) -> np.int32:
    """Advance L'Ecuyer's combined Tausworthe generator, whose three words are `states[row]`."""
    result = 0
    for column, (mask, q, right, left) in enumerate(TAUSWORTHE_PARAMETERS):
        word = states[row, column]
        word = ((word & -mask) << left & 0xFFFFFFFF) ^ ((word << q & 0xFFFFFFFF) ^ word) >> right
        states[row, column] = word
        result ^= word
    return np.int32(result)
