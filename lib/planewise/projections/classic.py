"""Six classic projections, fitted by scikit-learn and converted to a `Projector`.

Isomap and LLE get compiled transforms, since scikit-learn's loop over samples in Python.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import numba
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, shortest_path
from sklearn.decomposition import PCA, KernelPCA, SparsePCA, TruncatedSVD
from sklearn.manifold import LocallyLinearEmbedding
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import kneighbors_graph

from planewise.networks.numpy_network import apply_tanh
from planewise.parallel import make_batch_slices
from planewise.projections.projector import LinearProjector, Projector, Tangent
from planewise.validation import InputError

#: Kernel PCA and Isomap store a matrix of all pairs of samples. LLE factorizes a sparse one.
MAX_PAIRWISE_SAMPLES = 10_000

RIDGE = 1e-3  # scikit-learn's regularization of LLE's weights.
MAX_BATCH_DISTANCES = 1 << 17  # Distances in a batch, which fit the CPU cache.


class NoComponentsError(InputError):
    """The fit has fewer than two components."""


def fit_pca(X: np.ndarray, random_state: int) -> Projector:
    """Fit PCA, accurately even if a column's mean is large relative to its deviation."""
    # scikit-learn's covariance solver multiplies before it centers, with an error of eps * mean².
    sample = X[:: max(1, len(X) // 200)]
    mean, std = sample.mean(axis=0, dtype=float), sample.std(axis=0, dtype=float)
    is_offset = np.finfo(X.dtype).eps * mean**2 > 1e-5 * np.sort(std)[-2:][0] ** 2
    origin = np.where(is_offset, mean, 0).astype(X.dtype)
    model = PCA(2, random_state=random_state).fit(X - origin if is_offset.any() else X)
    return _make_linear_projector(model.components_, model.mean_ + origin.astype(float))


def fit_tsvd(X: np.ndarray, random_state: int) -> Projector:
    """Fit truncated SVD, which does not center."""
    model = TruncatedSVD(2, n_iter=7, random_state=random_state).fit(X)
    return _make_linear_projector(model.components_, np.zeros(X.shape[1]))


def fit_spca(X: np.ndarray, random_state: int, alpha: float = 1e-4) -> Projector:
    """Fit sparse PCA. Its components are not orthogonal, so the projector regresses on them."""
    model = SparsePCA(2, alpha=alpha, random_state=random_state).fit(X)
    components = model.components_.astype(float)
    gram = components @ components.T + model.ridge_alpha * np.eye(2)
    return _make_linear_projector(np.linalg.solve(gram, components), model.mean_)


def fit_kpca(X: np.ndarray, random_state: int, gamma: float | None = None) -> Projector:
    """Fit kernel PCA with the kernel tanh(gamma x·y + 1)."""
    X, settings = _prepare_pairwise_fit("kpca", X, random_state, 2)
    model = KernelPCA(kernel="sigmoid", gamma=gamma, **settings)
    try:
        has_components = model.fit(X).eigenvalues_.min() > 1e-9
    except ValueError:  # This kernel is not positive definite.
        has_components = False
    if not has_components:
        raise NoComponentsError(
            f"Sigmoid kernel PCA has no two components here, where values reach {abs(X).max():g}. "
            "The kernel saturates on large values: scale the features."
        )
    width = X.shape[1] if gamma is None else 1 / gamma
    return SigmoidKernelProjector(
        X / width, *_compute_output_layer(model, np.tanh(X @ X.T / width + 1))
    )


def fit_lle(X: np.ndarray, random_state: int, n_neighbors: int = 8) -> Projector:
    """Fit locally linear embedding."""
    X, settings = _prepare_pairwise_fit("lle", X, random_state, n_neighbors)
    model = LocallyLinearEmbedding(n_neighbors=n_neighbors, **settings).fit(X)
    return LleProjector(
        NeighborIndex.from_samples(X, n_neighbors), np.ascontiguousarray(model.embedding_)
    )


def fit_isomap(X: np.ndarray, random_state: int, n_neighbors: int = 8) -> Projector:
    """Fit kernel PCA on shortest paths, since scikit-learn's `Isomap` takes no seed."""
    X, settings = _prepare_pairwise_fit("isomap", X, random_state, n_neighbors)
    paths = np.ascontiguousarray(
        shortest_path(_build_connected_graph(X, n_neighbors), directed=False)
    )
    kernel = -0.5 * paths**2
    model = KernelPCA(kernel="precomputed", **settings).fit(kernel)
    weights, offset = _compute_output_layer(model, kernel)
    return IsomapProjector(
        NeighborIndex.from_samples(X, n_neighbors), paths, np.ascontiguousarray(weights.T), offset
    )


@dataclass(frozen=True, eq=False)
class SigmoidKernelProjector(Projector):
    """Kernel PCA: `tanh(X @ samples.T + 1) @ weights + offset`."""

    samples: np.ndarray
    weights: np.ndarray
    offset: np.ndarray

    def transform(self, X: np.ndarray) -> np.ndarray:
        batches = make_batch_slices(len(X), len(self.samples), MAX_BATCH_DISTANCES)
        points = [self._compute_kernel(X[batch]) @ self.weights for batch in batches]
        return np.concatenate(points) + self.offset

    def linearize(self, X: np.ndarray, step: np.ndarray) -> Tangent:
        kernel = self._compute_kernel(X)
        embedding = kernel @ self.weights + self.offset
        derivative = np.subtract(1, np.square(kernel, out=kernel), out=kernel)
        return embedding, (derivative @ self._weighted_samples).reshape(len(X), 2, X.shape[1])

    @cached_property
    def _weighted_samples(self) -> np.ndarray:
        """The samples times each axis's weights, of shape (n_samples, 2 * n_features)."""
        return np.hstack([self.samples * weights[:, None] for weights in self.weights.T])

    def _compute_kernel(self, X: np.ndarray) -> np.ndarray:
        products = X @ self.samples.T
        products += 1
        return apply_tanh(products)


def _make_linear_projector(components: np.ndarray, mean: np.ndarray) -> LinearProjector:
    components = components.astype(float)
    return LinearProjector(components.T, -components @ mean)


def _prepare_pairwise_fit(
    name: str, X: np.ndarray, random_state: int, n_neighbors: int
) -> tuple[np.ndarray, dict[str, Any]]:
    """Validate the sample count. Return `X` in float64, and the eigensolver's settings."""
    if not n_neighbors < len(X) <= MAX_PAIRWISE_SAMPLES:
        raise InputError(
            f"{name} takes {n_neighbors + 1} to {MAX_PAIRWISE_SAMPLES:,} samples, not {len(X):,}."
        )
    solver = "dense" if len(X) <= 2000 else "arpack"
    settings = {"n_components": 2, "eigen_solver": solver, "random_state": random_state}
    return X.astype(float), settings


def _build_connected_graph(X: np.ndarray, n_neighbors: int) -> sparse.csr_matrix:
    """Build the neighbor graph, joining each pair of components at their closest samples."""
    graph = kneighbors_graph(X, n_neighbors, mode="distance").tocoo()
    component_count, labels = connected_components(graph)
    starts, ends, lengths = list(graph.row), list(graph.col), list(graph.data)
    components = [np.flatnonzero(labels == label) for label in range(component_count)]
    for earlier, later in combinations(components, 2):
        distances = pairwise_distances(X[later], X[earlier])
        i, j = np.unravel_index(distances.argmin(), distances.shape)
        starts.append(later[i])
        ends.append(earlier[j])
        lengths.append(distances[i, j])
    return sparse.csr_matrix((lengths, (starts, ends)), shape=graph.shape)


def compute_kernel_weights(model: KernelPCA) -> np.ndarray:
    """Compute the weights for which kernel PCA is `kernel row @ weights` plus an offset."""
    eigenvalues = np.where(model.eigenvalues_ > 0, model.eigenvalues_, np.inf)
    weights = model.eigenvectors_ / np.sqrt(eigenvalues)
    return weights - weights.mean(axis=0)


def _compute_output_layer(model: KernelPCA, kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    weights = compute_kernel_weights(model)
    return weights, -kernel.mean(axis=0) @ weights


@dataclass(frozen=True, eq=False)
class NeighborIndex:
    """The fitted samples, centered to avoid cancellation in their inner products."""

    rows: np.ndarray
    center: np.ndarray
    half_norms: np.ndarray
    #: One entry per neighbor. numba compiles for a tuple's length, and unrolls loops over it.
    slots: tuple[int, ...]

    @classmethod
    def from_samples(cls, X: np.ndarray, n_neighbors: int) -> Self:
        """Index the samples `X`."""
        centered = np.ascontiguousarray(X - X.mean(axis=0))
        half_norms = np.square(centered).sum(axis=1) / 2
        return cls(centered, X.mean(axis=0), half_norms, (0,) * n_neighbors)

    def split_batches(self, X: np.ndarray) -> list[np.ndarray]:
        """Split `X` into batches for `find_neighbors`."""
        count = len(self.rows)
        batches = make_batch_slices(len(X), count, max(MAX_BATCH_DISTANCES, 64 * count))
        return [X[batch] for batch in batches]

    def find_neighbors(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
        """Return each query's nearest samples, its offset vectors to them, and `slots`."""
        X = np.ascontiguousarray(X - self.center)
        nearest, offsets = _find_neighbors(
            X, self.rows, X @ self.rows.T, self.half_norms, self.slots
        )
        return nearest, offsets, self.slots


@dataclass(frozen=True, eq=False)
class IsomapProjector(Projector):
    """Isomap: a query's distance to a sample is the shortest path through one of its neighbors."""

    samples: NeighborIndex
    paths: np.ndarray
    weights: np.ndarray
    offset: np.ndarray

    def transform(self, X: np.ndarray) -> np.ndarray:
        batches = map(self.samples.find_neighbors, self.samples.split_batches(X))
        points = [_project_isomap(*batch, self.paths, self.weights, False)[0] for batch in batches]
        return np.concatenate(points) + self.offset

    def linearize(self, X: np.ndarray, step: np.ndarray) -> Tangent:
        nearest, offsets, slots = self.samples.find_neighbors(X)
        embedding, coefficients = _project_isomap(
            nearest, offsets, slots, self.paths, self.weights, True
        )
        return embedding + self.offset, coefficients @ offsets


@dataclass(frozen=True, eq=False)
class LleProjector(Projector):
    """LLE: the mean of the neighbors' points, with the weights that best reconstruct the query."""

    samples: NeighborIndex
    embedding: np.ndarray
    ridge: float = RIDGE

    def transform(self, X: np.ndarray) -> np.ndarray:
        batches = map(self.samples.find_neighbors, self.samples.split_batches(X))
        points = [_project_lle(*batch, self.embedding, self.ridge, False)[0] for batch in batches]
        return np.concatenate(points)

    def linearize(self, X: np.ndarray, step: np.ndarray) -> Tangent:
        nearest, offsets, slots = self.samples.find_neighbors(X)
        embedding, coefficients = _project_lle(
            nearest, offsets, slots, self.embedding, self.ridge, True
        )
        return embedding, coefficients @ offsets


@numba.njit(cache=True, nogil=True)
def _find_neighbors(
    X: np.ndarray, rows: np.ndarray, products: np.ndarray, half_norms: np.ndarray, slots: tuple
) -> Tangent:
    n = len(slots)
    nearest = np.zeros((len(X), n), np.intp)
    offsets = np.empty((len(X), n, X.shape[1]))
    keys, smallest = np.empty(len(rows)), np.empty(n)
    candidates = np.empty(len(rows), np.uintp)
    for i in range(len(X)):
        for j in range(len(rows)):
            keys[j] = half_norms[j] - products[i, j]
        # The minima of n disjoint subsets bound the n-th smallest key. Filtering by that bound
        # avoids most of the insertion sort's mispredicted branches.
        smallest[:] = np.inf
        for block in range(len(rows) // n):
            for slot in range(n):
                smallest[slot] = min(smallest[slot], keys[block * n + slot])
        max_key, candidate_count = -np.inf, 0
        for slot in range(n):
            max_key, smallest[slot] = max(max_key, smallest[slot]), np.inf
        for j in range(len(rows)):
            candidates[np.uintp(candidate_count)] = j
            candidate_count += keys[j] <= max_key
        for index in candidates[:candidate_count]:
            key = keys[index]
            if key < smallest[n - 1]:
                slot = n - 1
                while slot and smallest[slot - 1] > key:
                    smallest[slot], nearest[i, slot] = smallest[slot - 1], nearest[i, slot - 1]
                    slot -= 1
                smallest[slot], nearest[i, slot] = key, index
        for slot in range(n):
            for feature in range(X.shape[1]):
                offsets[i, slot, feature] = rows[nearest[i, slot], feature] - X[i, feature]
    return nearest, offsets


@numba.njit(cache=True, nogil=True, fastmath=True, inline="always")
def _compute_dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@numba.njit(cache=True, nogil=True, fastmath=True)
def _project_isomap(
    nearest: np.ndarray,
    offsets: np.ndarray,
    slots: tuple,
    paths: np.ndarray,
    weights: np.ndarray,
    jacobian: bool,
) -> Tangent:
    """Compute the embedding, and the coefficient of each offset vector in its Jacobian."""
    n = len(slots)
    embedding, coefficients = np.empty((len(offsets), 2)), np.zeros((len(offsets), 2, n))
    # Two buffers alternate: a minimum in place compiles to masked stores, which are slow on AMD.
    buffers, lengths = np.empty((2, len(paths))), np.empty(n)
    distances = buffers[n % 2]
    for i in range(len(offsets)):
        buffers[0] = 1e150
        for slot in range(n):
            length = lengths[slot] = np.sqrt(_compute_dot(offsets[i, slot], offsets[i, slot]))
            source, target, neighbor = slot % 2, (slot + 1) % 2, nearest[i, slot]
            for j in range(len(paths)):
                buffers[target, j] = min(buffers[source, j], paths[neighbor, j] + length)
        for axis in range(2):
            total = 0.0
            for j in range(len(paths)):
                total += weights[axis, j] * distances[j] * distances[j]
            embedding[i, axis] = -0.5 * total
        for slot in range(n if jacobian else 0):
            length, neighbor, x, y = lengths[slot], nearest[i, slot], 0.0, 0.0
            for j in range(len(paths)):
                # A distance is zeroed once counted, so that a tie goes to the first neighbor.
                distance = distances[j] * (paths[neighbor, j] + length == distances[j])
                distances[j] -= distance
                x, y = x + weights[0, j] * distance, y + weights[1, j] * distance
            if length:
                coefficients[i, 0, slot], coefficients[i, 1, slot] = x / length, y / length
    return embedding, coefficients


@numba.njit(cache=True, nogil=True, fastmath=True)
def _project_lle(
    nearest: np.ndarray,
    offsets: np.ndarray,
    slots: tuple,
    fitted: np.ndarray,
    ridge: float,
    jacobian: bool,
) -> Tangent:
    """Compute the same for LLE. LAPACK's call overhead would dominate such small systems."""
    n = len(slots)
    embedding, coefficients = np.zeros((len(offsets), 2)), np.zeros((len(offsets), 2, n))
    # The Gram matrix, then three right-hand sides: ones, and both coordinates.
    system = np.empty((n, n + 3))
    for i in range(len(offsets)):
        trace = 0.0
        for a in range(n):
            for b in range(a + 1):
                system[a, b] = system[b, a] = _compute_dot(offsets[i, a], offsets[i, b])
            trace += system[a, a]
            system[a, n] = 1.0
            system[a, n + 1] = fitted[nearest[i, a], 0]
            system[a, n + 2] = fitted[nearest[i, a], 1]
        for a in range(n):
            system[a, a] += ridge * (trace or 1.0)
        for a in range(n):  # Gauss-Jordan. A positive definite matrix needs no pivoting.
            inverse = 1 / system[a, a]
            for column in range(n + 3):
                system[a, column] *= inverse
            for b in range(n):
                factor = system[b, a] if b != a else 0.0
                for column in range(a, n + 3):
                    system[b, column] -= factor * system[a, column]
        total = system[:, n].sum()
        for axis in range(2):
            embedding[i, axis] = system[:, n + 1 + axis].sum() / total
            ridge_term = 0.0
            for a in range(n if jacobian else 0):
                coefficients[i, axis, a] = (
                    system[a, n + 1 + axis] - embedding[i, axis] * system[a, n]
                )
                ridge_term += 2 * ridge * coefficients[i, axis, a] * system[a, n] / total
            for a in range(n if jacobian else 0):
                coefficients[i, axis, a] += ridge_term
    return embedding, coefficients
