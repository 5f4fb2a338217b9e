"""Exact nearest neighbors of all samples, pruned by a sketch.

The sketch is an orthogonal projection onto approximate principal axes, so a distance in it is a
lower bound. A true distance is computed only if its bound is below the k-th distance so far.
"""

from typing import Any, NamedTuple, Self

import numba
import numpy as np
from numpy import float32
from scipy.linalg import qr
from scipy.spatial import cKDTree

from planewise.dimension.simd import (
    LANE_COUNT,
    broadcast,
    is_any,
    load_vector,
    select,
    store_vector,
)
from planewise.neighbors import compute_squared_norms, find_nearest_neighbors
from planewise.parallel import make_batch_slices, map_in_threads

FAST_MATH = {"reassoc", "contract", "nsz"}
jit = numba.njit(cache=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
MAX_TILED_WIDTH = 120  # With more columns, matrix products are faster than tiles.
TILE_SIZE = 512  # The maximum number of points in a tile.
PARTITION_WIDTH = 12  # The leading axes of a sketch, on which k-d trees split.
LIMIT_GROWTH = 1.3  # A group's first limit, relative to the last group's k-th squared distance.
COARSE_STEP_COUNT = 5  # Bisection steps that lower a limit during a search.
SKETCH_ERROR = 1e-5  # Bounds a sketch's rounding, relative to the distance from the center.
WIDE_SKETCH_WIDTH = 77  # Axes. With three more columns, a multiple of the SIMD width.
CHUNK_SIZE = 32  # Bounds that are tested together. It divides `GROUP_COUNT`.
GROUP_COUNT = 256  # The minima of this many groups of bounds give a query's first threshold.


class TileIndex(NamedTuple):
    """A k-d partition of `points`: tile t holds the points `order[starts[t] : starts[t + 1]]`."""

    points: np.ndarray
    order: np.ndarray
    starts: np.ndarray
    #: These two follow `order`. The sketch has shape (n_points, n_axes).
    sketch: np.ndarray
    errors: np.ndarray
    #: Each tile's bounding box in the sketch.
    lows: np.ndarray
    highs: np.ndarray

    @classmethod
    def from_points(cls, points: np.ndarray, width: int) -> Self:
        """Index `points`, whose squares must fit float32, by a sketch of at most `width` axes."""
        sample = points[make_spaced_indices(len(points), 2000)]
        center = np.median(sample, axis=0)
        axes = _estimate_principal_axes(sample - center, width)
        sketch = np.empty((len(points), axes.shape[1]), float32)
        errors = np.empty(len(points), float32)

        def project_batch(batch: slice) -> None:
            offsets = points[batch] - center
            # The square of a value below 1e-18 underflows.
            errors[batch] = SKETCH_ERROR * np.sqrt(compute_squared_norms(offsets)) + 1e-18
            sketch[batch] = offsets @ axes

        batches = make_batch_slices(len(points), len(center), 1 << 18)
        map_in_threads(project_batch, batches, "Sketching")
        order, starts = _partition_points(sketch[:, :PARTITION_WIDTH])
        sketch = sketch.take(order, axis=0)
        tiles = np.split(sketch, starts[1:-1])
        lows = np.array([tile.min(axis=0) for tile in tiles])
        highs = np.array([tile.max(axis=0) for tile in tiles])
        return cls(points, order, starts, sketch, errors[order], lows, highs)

    @property
    def tile_count(self) -> int:
        """The number of tiles."""
        return len(self.lows)

    def search_tile(self, tile: int, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the points of `tile`, their `k` nearest (unsorted), and the squared distances."""
        start, stop = self.starts[tile : tile + 2]
        # Adjacent queries are searched together, so they should share most of their neighbors.
        positions = start + cKDTree(self.sketch[start:stop, :PARTITION_WIDTH], 4).indices
        low, high = self.lows[tile], self.highs[tile]
        box_offsets = np.maximum(np.maximum(self.lows - high, low - self.highs), 0)
        tile_order = np.argsort(compute_squared_norms(self.lows + self.highs - (low + high)))
        groups = np.append(positions, positions[-1].repeat(-len(positions) % LANE_COUNT))
        neighbors = np.zeros((len(groups), k), np.intp)
        squared = np.zeros(neighbors.shape, self.points.dtype)
        box_distances = compute_squared_norms(box_offsets)
        _search_groups(self, groups, tile_order, box_distances, neighbors, squared)
        return self.order[positions], neighbors[: len(positions)], squared[: len(positions)]


def allocate_aligned(row_count: int, width: int, dtype: Any = float32) -> np.ndarray:
    """Allocate zeros that start on a cache line. NumPy requests huge pages, and numba does not."""
    memory = np.zeros(row_count * width + 16, dtype)
    offset = -memory.ctypes.data % 64 // memory.itemsize
    return memory[offset : offset + row_count * width].reshape(row_count, width)


def make_spaced_indices(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, max_count)).astype(int)


def find_sorted_neighbors(
    points: np.ndarray, k: int, sketch_width: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances of each point's `k` nearest, ascending, itself included.

    Pass `sketch_width` for points near a surface, which tiles suit at any width.
    """
    if sketch_width is None and points.shape[1] > MAX_TILED_WIDTH:
        neighbors, squared = _search_wide_points(points, k)
    else:
        index = TileIndex.from_points(points, sketch_width or points.shape[1])
        tiles = range(index.tile_count)
        results = map_in_threads(lambda tile: index.search_tile(tile, k), tiles, "Neighbors")
        queries, neighbors, squared = map(np.concatenate, zip(*results, strict=True))
        neighbors[queries], squared[queries] = neighbors.copy(), squared.copy()
    order = squared.argsort(axis=1)
    distances = np.sqrt(np.take_along_axis(squared, order, axis=1), dtype=float)
    return np.take_along_axis(neighbors, order, axis=1), distances


def _search_wide_points(points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Bound all squared distances by one narrow product, and verify the smallest in float32.

    For sketches p and residual norms r, |x - y|² >= |x|² + |y|² - 2 p(x)·p(y) - 2 r(x) r(y).
    """
    sample = points[make_spaced_indices(len(points), 600)]
    center, batches = sample.mean(axis=0), make_batch_slices(len(points), 1, 128)
    axes = _estimate_principal_axes((sample - center).astype(float32), WIDE_SKETCH_WIDTH, 2)
    centered = allocate_aligned(len(points), len(center) + -len(center) % 32)  # No scalar tail.

    def project_batch(batch: slice) -> np.ndarray:
        return np.subtract(points[batch], center, out=centered[batch, : len(center)]) @ axes

    sketch = np.concatenate(map_in_threads(project_batch, batches, "Sketching"))
    # With similar points adjacent, a query's candidates lie in few chunks, and in the CPU cache.
    order = cKDTree(sketch[:, :12], balanced_tree=False).indices
    sketch = sketch[order]
    norms, tolerance = compute_squared_norms(centered)[order], 3 * SKETCH_ERROR
    residuals = np.sqrt(np.maximum(norms - compute_squared_norms(sketch), 0) + tolerance * norms)
    lower_norms, ones = (1 - tolerance) * norms, np.ones_like(norms)
    left = np.column_stack([sketch, residuals, lower_norms, ones])
    right = np.column_stack([-2 * sketch, -2 * residuals, ones, lower_norms])
    right = np.pad(right, [(0, -len(right) % GROUP_COUNT), (0, 0)])
    neighbors, squared = np.zeros((len(points), k), np.intp), np.empty((len(points), k))

    def search_batch(batch: slice) -> None:
        bounds = left[batch] @ right.T
        bounds[:, len(points) :] = np.inf
        minima = bounds.reshape(len(bounds), -1, GROUP_COUNT).min(axis=1)
        rank = min(2 * k, GROUP_COUNT - 1)
        thresholds = np.partition(minima, rank)[:, rank].copy()
        outputs = neighbors[batch], squared[batch]
        _verify_candidates(centered, order, batch.start, bounds, thresholds, *outputs)

    map_in_threads(search_batch, batches, "Neighbors")
    # Search in float64 where the bounds were too weak, or the nearest distance is too small.
    queries = order[np.isinf(squared[:, -1]) | (squared[:, 1] <= 1e-4 * norms)]
    neighbors[order], squared[order] = neighbors.copy(), squared.copy()
    if len(queries):
        neighbors[queries] = find_nearest_neighbors(points, k, points[queries])[0]
        for query in queries:
            squared[query] = compute_squared_norms(points[neighbors[query]] - points[query])
    return neighbors, squared


@jit
def _verify_candidates(
    points: np.ndarray,
    order: np.ndarray,
    first: int,
    bounds: np.ndarray,
    thresholds: np.ndarray,
    neighbors: np.ndarray,
    squared: np.ndarray,
) -> None:
    """Insertion-sort each query's nearest, starting with the bounds up to its threshold.

    Once the batch has needed a tenth of its distances, the remaining queries get infinity.
    """
    k, budget = neighbors.shape[1], bounds.size // 10
    candidates = np.empty(bounds.shape[1], np.uintp)
    squared[:] = np.inf
    for i in range(len(bounds)):
        if budget < 0:
            break
        low, high = float32(-np.inf), thresholds[i]
        for _ in range(2):
            count = np.uintp(0)
            for chunk in range(bounds.shape[1] // CHUNK_SIZE):
                start, hit_count = np.uintp(chunk * CHUNK_SIZE), float32(0)
                for j in range(np.uintp(CHUNK_SIZE)):  # This loop is vectorized.
                    hit_count += float32(1) if bounds[i, start + j] <= high else float32(0)
                for j in range(np.uintp(CHUNK_SIZE if hit_count else 0)):
                    candidates[count] = start + j
                    count += np.uintp(bounds[i, start + j] <= high)
            for j in candidates[:count]:
                if not low < bounds[i, j] < squared[i, k - 1]:
                    continue
                budget -= 1
                query, neighbor, slot = np.uintp(order[first + i]), np.uintp(order[j]), k - 1
                value = float32(0)
                for axis in range(points.shape[1]):
                    value += (points[query, axis] - points[neighbor, axis]) ** 2
                if value < squared[i, slot]:
                    while slot and squared[i, slot - 1] > value:
                        squared[i, slot] = squared[i, slot - 1]
                        neighbors[i, slot] = neighbors[i, slot - 1]
                        slot -= 1
                    squared[i, slot], neighbors[i, slot] = value, neighbor
            low, high = high, float32(squared[i, k - 1])


def _estimate_principal_axes(offsets: np.ndarray, width: int, iterations: int = 4) -> np.ndarray:
    """Approximate `width` principal axes by subspace iteration. Poor axes only cost time."""
    axes = offsets[make_spaced_indices(len(offsets), min(width, offsets.shape[1]))].T
    for _ in range(iterations):
        axes = qr(offsets.T @ (offsets @ axes), mode="economic", check_finite=False)[0]
    return axes


def _partition_points(sketch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the leaves of a k-d tree that splits at midpoints, which separates clusters."""
    tree = cKDTree(sketch, TILE_SIZE, balanced_tree=False)
    nodes, starts = [tree.tree], [len(sketch)]
    while nodes:
        node = nodes.pop()
        if node.lesser is None:  # Duplicate points can overfill a leaf.
            starts += range(node.start_idx, node.end_idx, TILE_SIZE)
        else:
            nodes += [node.lesser, node.greater]
    return tree.indices, np.sort(starts)


@jit
def _search_groups(
    index: TileIndex,
    positions: np.ndarray,
    tile_order: np.ndarray,
    box_distances: np.ndarray,
    neighbors: np.ndarray,
    squared: np.ndarray,
) -> None:
    """Fill `neighbors` and `squared` for the queries `index.order[positions]`, one per lane.

    A group's limit on its k-th squared distance is guessed from the previous group. If a query has
    fewer than k points within it, the group is searched again without one.
    """
    points, order, starts, sketch, errors, lows, highs = index
    k = neighbors.shape[1]
    queries = np.empty((LANE_COUNT, points.shape[1]), points.dtype)
    sketched = np.empty((sketch.shape[1], LANE_COUNT), float32)
    limits, radii = np.full(LANE_COUNT, np.inf, points.dtype), np.empty(LANE_COUNT, float32)
    bounds = np.empty((TILE_SIZE, LANE_COUNT), float32)
    # The queries of a group share one list of candidates.
    candidates = np.empty(len(points) + 1, np.uintp)
    distances = np.empty((len(points), LANE_COUNT), points.dtype)
    first = 0
    while first < len(positions):
        error = float32(0)
        for lane in range(LANE_COUNT):
            position = positions[first + lane]
            error = max(error, errors[position])
            for axis in range(points.shape[1]):
                queries[lane, axis] = points[order[position], axis]
            for axis in range(len(sketched)):
                sketched[axis, lane] = sketch[position, axis]
        max_radius = _convert_limits_to_radii(limits, error, radii)
        is_guessed = max_radius < np.inf
        count, max_count = 0, 4 * k if is_guessed else k
        for tile in tile_order:
            if box_distances[tile] >= max_radius:
                continue
            radius, bound = load_vector(radii, 0), broadcast(float32(0))
            for axis in range(len(sketched)):
                value = load_vector(sketched, axis)
                low, high = broadcast(lows[tile, axis]), broadcast(highs[tile, axis])
                offset = value - select(value < low, low, select(high < value, high, value))
                bound = bound + offset * offset
            if not is_any(bound < radius):
                continue
            members, old_count = order[starts[tile] : starts[tile + 1]], count
            _compute_bounds(sketched, sketch[starts[tile] : starts[tile + 1]], bounds)
            for j, member in enumerate(members):  # A conditional write would be mispredicted.
                candidates[count] = member
                count += is_any(load_vector(bounds, j) < radius)
            _compute_distances(queries, points, candidates[old_count:count], distances[old_count:])
            if count >= max_count:
                count = _bisect_limits(limits, candidates[:count], distances, k, COARSE_STEP_COUNT)
                max_count = count + max(k, count // 2)
                max_radius = _convert_limits_to_radii(limits, error, radii)
        count = _bisect_limits(limits, candidates[:count], distances, k, 1 << 20)
        is_complete = True
        for lane in range(LANE_COUNT):
            row, limit, found_count = first + lane, limits[lane], 0
            for j in range(count):  # Fewer than k values are below the limit.
                neighbors[row, found_count] = candidates[j]
                squared[row, found_count] = distances[j, lane]
                found_count += distances[j, lane] < limit
            for j in range(count):
                if distances[j, lane] == limit and found_count < k:
                    neighbors[row, found_count], squared[row, found_count] = candidates[j], limit
                    found_count += 1
            is_complete &= found_count == k
        limits[:] = LIMIT_GROWTH * limits.max() if is_complete else np.inf
        first += LANE_COUNT if is_complete or not is_guessed else 0


@jit
def _convert_limits_to_radii(limits: np.ndarray, error: float32, radii: np.ndarray) -> float32:
    """Add the sketch's rounding `error` to squared `limits`, into `radii`. Return the largest."""
    max_radius = float32(0)
    for lane in range(LANE_COUNT):
        distance = np.sqrt(limits[lane]) * (1 + 2 * SKETCH_ERROR) + 2 * error
        radii[lane] = distance * distance if limits[lane] > 0 else 0  # k duplicates end a search.
        max_radius = max(max_radius, radii[lane])
    return max_radius


@jit
def _compute_bounds(queries: np.ndarray, sketch: np.ndarray, squared: np.ndarray) -> None:
    """Fill `squared[j]` with the squared distances from `sketch[j]` to each column of `queries`."""
    last = len(sketch) - 1
    for j in range(0, len(sketch), 4):  # Four independent sums hide the latency of an addition.
        j1, j2, j3 = min(j + 1, last), min(j + 2, last), min(j + 3, last)
        s0 = s1 = s2 = s3 = broadcast(float32(0))
        for axis in range(len(queries)):
            query = load_vector(queries, axis)
            d0, d1 = query - broadcast(sketch[j, axis]), query - broadcast(sketch[j1, axis])
            d2, d3 = query - broadcast(sketch[j2, axis]), query - broadcast(sketch[j3, axis])
            s0, s1, s2, s3 = s0 + d0 * d0, s1 + d1 * d1, s2 + d2 * d2, s3 + d3 * d3
        for row, total in ((j, s0), (j1, s1), (j2, s2), (j3, s3)):
            store_vector(squared, row, total)


@jit
def _compute_distances(Q: np.ndarray, X: np.ndarray, rows: np.ndarray, squared: np.ndarray) -> None:
    """Fill `squared[j]` with the squared distances from `X[rows[j]]` to the eight rows of `Q`."""
    for j, row in enumerate(rows):
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = X.dtype.type(0)
        for axis in range(X.shape[1]):  # This loop is vectorized, and reads `X` once.
            x = X[row, axis]
            s0, s1 = s0 + (x - Q[0, axis]) ** 2, s1 + (x - Q[1, axis]) ** 2
            s2, s3 = s2 + (x - Q[2, axis]) ** 2, s3 + (x - Q[3, axis]) ** 2
            s4, s5 = s4 + (x - Q[4, axis]) ** 2, s5 + (x - Q[5, axis]) ** 2
            s6, s7 = s6 + (x - Q[6, axis]) ** 2, s7 + (x - Q[7, axis]) ** 2
        for lane, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
            squared[j, lane] = total


@jit
def _bisect_limits(
    limits: np.ndarray, candidates: np.ndarray, distances: np.ndarray, k: int, step_count: int
) -> int:
    """Bisect each lane's limit toward its k-th smallest distance, if that is within the limit.

    Move the candidates within any limit first, and return their count. Both ends of the interval
    snap to values in `distances`, so enough steps give the k-th exactly.
    """
    number = limits.dtype.type
    zero, one, half = broadcast(number(0)), broadcast(number(1)), broadcast(number(0.5))
    low, high = zero, load_vector(limits, 0)
    middle = high
    for _ in range(step_count):
        counts, below, above = zero, zero, high
        for j in range(len(candidates)):
            value = load_vector(distances, j)
            is_above = middle < value
            counts = counts + select(is_above, zero, one)
            lower, upper = select(is_above, zero, value), select(is_above, value, high)
            below, above = select(below < lower, lower, below), select(upper < above, upper, above)
        is_too_low = counts < broadcast(number(k))
        low, high = select(is_too_low, above, low), select(is_too_low, high, below)
        if not is_any(low < high):
            break
        middle = half * (low + high)
        middle = select(middle < high, middle, low)
    store_vector(limits, 0, high)
    count = 0
    for j in range(len(candidates)):
        value = load_vector(distances, j)
        store_vector(distances, count, value)
        candidates[count] = candidates[j]
        count += is_any(value <= high)
    return count
