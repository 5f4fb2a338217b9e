"""The spectra of neighborhoods: their fractions of variance along their principal axes.

The backends agree up to rounding. Each is the fastest for some shape of data. LAPACK solves one
eigenvalue problem at a time, mostly in scalar code. The kernels here solve one per SIMD lane.
"""

import numpy as np
from numpy import float32
from scipy.linalg import qr

from planewise import neighbors as exact
from planewise.dimension import search
from planewise.dimension.search import jit, make_spaced_indices
from planewise.dimension.simd import (
    LANE_COUNT,
    broadcast,
    is_any,
    load_vector,
    select,
    store_vector,
)
from planewise.neighbors import compute_squared_norms
from planewise.parallel import make_batch_slices, map_in_threads

MAX_GRAM_SAMPLES = 10_000  # Their inner products take 0.4 GB.
GRAM_ERROR = 4e-6  # Bounds the rounding of inner products, relative to the squared norms.
MAX_SCATTER_WIDTH = 128  # With more columns, BLAS computes a scatter matrix faster.
#: The widths tried for a surface's spectra before the full space. Each tuple shares one basis.
BASIS_WIDTHS = ((8, 16, 32), (64,))
MIN_BASIS_QUERIES = 5  # Fewer are measured in the full space faster than a basis is fitted.
MAX_MISSING_VARIANCE = 2e-3  # Of a surface's spectrum. It bounds the error of `recount`.
QR_BATCH_SIZE = 4 * LANE_COUNT  # Matrices iterated together, to hide the latency of a division.
LABEL = "Local dimension"


def compute_spectra(points: np.ndarray, k: int) -> np.ndarray:
    """Compute the spectrum of the `k` nearest points of each of the float64 `points`."""
    point_count, width = points.shape
    spectra = np.empty((point_count, min(k, width)), float32)
    if width <= search.MAX_TILED_WIDTH:
        index = search.TileIndex.from_points(points, width)

        def process_tile(tile: int) -> None:
            queries, neighbors, _ = index.search_tile(tile, k)
            spectra[queries] = _compute_full_spectra(points, neighbors)

        map_in_threads(process_tile, range(index.tile_count), LABEL)
        return spectra
    is_accurate = np.zeros(point_count, bool)
    if k < point_count <= MAX_GRAM_SAMPLES and k <= width:
        spectra, is_accurate = _compute_from_gram_matrix(points, k)
    if not is_accurate.all():
        spectra[~is_accurate] = _compute_for_queries(points, np.flatnonzero(~is_accurate), k)
    return spectra


def _compute_from_gram_matrix(points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Multiply each pair of points once. Return the spectra, and where float32 sufficed."""
    centered = np.subtract(points, points.mean(axis=0), out=np.empty(points.shape, float32))
    # With similar points adjacent, most of a neighborhood's products are in the CPU cache.
    landmarks = centered[make_spaced_indices(len(centered), 64)]
    nearest_landmarks = exact.compute_squared_distances(centered, landmarks).argmin(axis=1)
    order = nearest_landmarks.argsort(kind="stable")
    products = _compute_gram_matrix(centered[order])
    norms = products.diagonal().copy()
    spectra, is_accurate = np.empty((len(points), k), float32), np.zeros(len(points), bool)

    def process_batch(batch: slice) -> None:
        queries, keys = order[batch], norms / 2 - products[batch]
        limits = np.partition(keys, k - 1)[:, k - 1]
        radii = np.sqrt(np.maximum(2 * limits + norms[batch], 0))
        errors = GRAM_ERROR * (np.sqrt(norms[batch]) + radii) ** 2
        is_member = keys <= (limits + errors)[:, None]
        counts = is_member.sum(axis=1, dtype=np.int16)
        is_resolved = counts <= 2 * k
        for row in np.flatnonzero(is_resolved & (counts > k)):  # Break near ties in float64.
            tied = np.flatnonzero(is_member[row] & (keys[row] >= limits[row] - errors[row]))
            squared = compute_squared_norms(points[order[tied]] - points[queries[row]])
            is_member[row, tied[squared.argsort()[k - counts[row] :]]] = False
        neighbors = np.flatnonzero(is_member[is_resolved]).reshape(-1, k) % len(points)
        values = compute_eigenvalues(_gather_gram_matrices(products, neighbors))
        spectra[queries[is_resolved]] = _normalize_rows(values)
        is_accurate[queries[is_resolved]] = values.sum(axis=1) > 1e-2 * norms[neighbors].sum(axis=1)

    batch_size = min(QR_BATCH_SIZE, _get_batch_size(k))
    map_in_threads(process_batch, make_batch_slices(len(points), 1, batch_size), LABEL)
    return spectra, is_accurate


def _compute_gram_matrix(X: np.ndarray) -> np.ndarray:
    """Compute `X @ X.T` by blocks. NumPy mirrors its triangle more slowly than it multiplies."""
    products = np.empty((len(X), len(X)), X.dtype)

    def fill_block(batch: slice) -> None:
        block = np.matmul(X[: batch.stop], X[batch].T, out=products[: batch.stop, batch])
        for above in make_batch_slices(batch.start, 1, 256):
            products[batch, above] = block[above].T

    map_in_threads(fill_block, make_batch_slices(len(X), 1, 256)[::-1], "Neighbors")
    return products


def _compute_for_queries(points: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    """Compute the spectra at the indices `queries`, after a float64 search."""
    neighbors, distances = exact.find_nearest_neighbors(
        points, k, None if len(queries) == len(points) else points[queries]
    )
    # float32 is faster, and suffices unless a neighborhood is tiny relative to its position.
    single = points.astype(float32)
    fits_float32 = distances[:, -1] ** 2 > 1e-4 * compute_squared_norms(points)[queries]

    def process_batch(batch: slice) -> np.ndarray:
        source = single if fits_float32[batch].all() else points
        return _compute_full_spectra(source, neighbors[batch])

    batches = make_batch_slices(len(queries), 1, 64)
    return np.concatenate(map_in_threads(process_batch, batches, LABEL))


def compute_surface_spectra(
    points: np.ndarray, k: int, sketch_width: int, threshold: float, min_share: float
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Compute the spectra of `points` near a surface, in a small basis for each tile.

    A basis is widened until the variance that it omits cannot change the count of axes, either up
    to the cumulative `threshold` or of at least `min_share`. Return pairs of point indices and
    their spectra, without the trailing zeros. A point that is absent has no variance.
    """
    index = search.TileIndex.from_points(points, sketch_width)
    axis_count = min(k, points.shape[1])
    blocks: list[tuple[np.ndarray, np.ndarray]] = []

    def process_tile(tile: int) -> None:
        queries, neighbors, squared = index.search_tile(tile, k)
        mean_squares = squared.mean(axis=1)
        is_pending = mean_squares > 0
        for widths in BASIS_WIDTHS:
            rows = np.flatnonzero(is_pending)
            if widths[0] >= axis_count or len(rows) < MIN_BASIS_QUERIES:
                break
            members = np.column_stack([queries, neighbors])[rows]
            coordinates, members = _project_on_local_basis(points, members, widths[-1])
            centers, members = coordinates[members[:, 0]], members[:, 1:].copy()
            means, squares = _compute_moments(coordinates, centers, members)
            totals = mean_squares[rows] - compute_squared_norms(means)  # Upper bounds.
            retained = np.cumsum(squares - means**2, axis=1)
            # float32 cannot resolve a nearly constant region next to a discontinuity.
            fits_float32 = totals > 1e-4 * compute_squared_norms(centers)
            for width in (width for width in widths if width < axis_count):
                # Widening within a basis is cheap, so only the last width gets the full tolerance.
                tolerance = MAX_MISSING_VARIANCE / (1 if width == widths[-1] else 4)
                is_covered = retained[:, :width][:, -1] >= (1 - tolerance) * totals
                tried = is_pending[rows] & fits_float32 & is_covered
                if not tried.any():
                    continue
                shares = _compute_variances(coordinates[:, :width].copy(), members[tried])
                shares /= totals[tried, None]
                is_final = _is_count_determined(shares, threshold, min_share)
                blocks.append((queries[rows[tried][is_final]], shares[is_final]))
                is_pending[rows[tried][is_final]] = False
        if is_pending.any():
            shares = _compute_full_spectra(points, neighbors[is_pending])
            blocks.append((queries[is_pending], shares))

    map_in_threads(process_tile, range(index.tile_count), "Dimension per pixel")
    return blocks


def _project_on_local_basis(
    points: np.ndarray, indices: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `points[indices]` on approximate principal axes, and their positions."""
    is_used, positions = np.zeros(len(points), bool), np.empty(len(points), np.intp)
    is_used[indices] = True
    used = np.flatnonzero(is_used)
    positions[used] = np.arange(len(used))
    center = points[indices[len(indices) // 2, 0]]
    # The basis spans a few of the points. A poor one costs time, and no accuracy.
    sample = points[used[make_spaced_indices(len(used), width + 8)]] - center
    basis = qr(sample.T, mode="economic", check_finite=False)[0]
    coordinates = np.empty((len(used), basis.shape[1]), points.dtype)
    for batch in make_batch_slices(len(used), len(center), 1 << 17):
        np.matmul(_gather_offsets(points, used[batch], center), basis, out=coordinates[batch])
    rotation = np.linalg.eigh(coordinates.T @ coordinates)[1][:, ::-1]
    return _pad_columns(coordinates @ rotation[:, :width]), positions[indices]


@jit
def _gather_offsets(points: np.ndarray, rows: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Compute `points[rows] - center` in one pass."""
    offsets = np.empty((len(rows), len(center)), points.dtype)
    for i, row in enumerate(rows):
        for axis in range(len(center)):
            offsets[i, axis] = points[row, axis] - center[axis]
    return offsets


def _pad_columns(X: np.ndarray) -> np.ndarray:
    """Convert `X` to float32, with zero columns up to a multiple of `LANE_COUNT`."""
    padded = np.zeros((len(X), X.shape[1] + -X.shape[1] % LANE_COUNT), float32)
    padded[:, : X.shape[1]] = X
    return padded


def _is_count_determined(shares: np.ndarray, threshold: float, min_share: float) -> np.ndarray:
    """Test whether both rules give the same counts wherever the missing variance lies."""
    # Each true share, and each cumulative sum, is at most `missing` above its computed value.
    sums = np.cumsum(shares, axis=1)
    missing = np.maximum(1 - sums[:, -1:], 0)
    is_ambiguous = (sums <= threshold) & (threshold < sums + missing)
    is_ambiguous |= (shares < min_share) & (shares + missing >= min_share)
    return ~is_ambiguous.any(axis=1) & (missing[:, 0] <= MAX_MISSING_VARIANCE)


def _compute_full_spectra(X: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Compute spectra in all columns of `X`."""
    return _normalize_rows(_compute_variances(X, neighbors))


def _compute_variances(X: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Compute the eigenvalues of each neighborhood's covariance, descending."""
    count, k = neighbors.shape
    size = min(k, X.shape[1])
    is_narrow = X.shape[1] <= min(k, MAX_SCATTER_WIDTH)
    multiply = _compute_scatter_matrices if is_narrow else _compute_product_matrices
    variances = np.empty((count, size), float32)
    for batch in make_batch_slices(count, 1, _get_batch_size(size)):
        variances[batch] = compute_eigenvalues(multiply(X, neighbors[batch]))[:, :size] / k
    return variances


def _compute_product_matrices(X: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Compute each neighborhood's scatter matrix or centered Gram matrix, whichever is smaller."""
    (count, k), width = neighbors.shape, X.shape[1]
    matrices = np.empty((count, min(k, width), min(k, width)), float32)
    for batch in make_batch_slices(count, k * width, 1 << 17):  # A batch fits the CPU cache.
        points = X[neighbors[batch]]
        if points.dtype != float32:
            # Offsets from one member have the neighborhood's magnitude, so float32 is accurate.
            points = np.subtract(points, points[:, -1:], out=np.empty(points.shape, float32))
        points -= np.full((1, k), 1 / k, float32) @ points
        factor = points.mT if width < k else points
        np.matmul(factor, factor.mT, out=matrices[batch])
    return matrices


def _get_batch_size(size: int) -> int:
    """Return a power of two of `size` x `size` matrices that take about 2 MB and fill all lanes."""
    return max(LANE_COUNT, (1 << 19) >> (size * size).bit_length())


def _normalize_rows(values: np.ndarray) -> np.ndarray:
    """Divide each row by its sum. A row of zeros stays zero."""
    total = values.sum(axis=1, keepdims=True)
    return values / np.where(total > 0, total, 1)


@jit
def _compute_moments(
    X: np.ndarray, centers: np.ndarray, neighbors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute each neighborhood's mean offset from its center, and its mean squared offset."""
    k, block_count = neighbors.shape[1], X.shape[1] // LANE_COUNT
    means, squares = np.empty(centers.shape, float32), np.empty(centers.shape, float32)
    for index in range(len(neighbors)):
        for block in range(block_count):
            center = load_vector(centers, index * block_count + block)
            total = square = broadcast(float32(0))
            for j in range(k):
                offset = load_vector(X, neighbors[index, j] * block_count + block) - center
                total, square = total + offset, square + offset * offset
            store_vector(means, index * block_count + block, total / broadcast(float32(k)))
            store_vector(squares, index * block_count + block, square / broadcast(float32(k)))
    return means, squares


@jit
def _compute_scatter_matrices(X: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Compute the lower triangle of each neighborhood's covariance times its size, zero-padded."""
    (count, k), width = neighbors.shape, X.shape[1]
    block_count = (width + LANE_COUNT - 1) // LANE_COUNT
    size, zero = block_count * LANE_COUNT, broadcast(float32(0))
    matrices, Y = np.empty((count, size, size), float32), np.zeros((k, size), float32)
    for index in range(count):
        # Offsets from one member have the neighborhood's magnitude, so float32 is accurate.
        origin = np.uintp(neighbors[index, 0])
        for j in range(k):
            member = np.uintp(neighbors[index, j])
            for axis in range(width):
                Y[j, axis] = X[member, axis] - X[origin, axis]
        for block in range(block_count):
            total = zero
            for j in range(k):
                total = total + load_vector(Y, j * block_count + block)
            mean = total / broadcast(float32(k))
            for j in range(k):
                position = j * block_count + block
                store_vector(Y, position, load_vector(Y, position) - mean)
            for other in range(block + 1):
                s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zero
                a = block * LANE_COUNT
                for j in range(k):
                    y = load_vector(Y, j * block_count + other)
                    s0, s1 = s0 + y * broadcast(Y[j, a]), s1 + y * broadcast(Y[j, a + 1])
                    s2, s3 = s2 + y * broadcast(Y[j, a + 2]), s3 + y * broadcast(Y[j, a + 3])
                    s4, s5 = s4 + y * broadcast(Y[j, a + 4]), s5 + y * broadcast(Y[j, a + 5])
                    s6, s7 = s6 + y * broadcast(Y[j, a + 6]), s7 + y * broadcast(Y[j, a + 7])
                for row, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                    store_vector(matrices, (index * size + a + row) * block_count + other, total)
    return matrices


@jit
def _gather_gram_matrices(products: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Gather the lower triangle of each neighborhood's centered Gram matrix from all `products`."""
    count, k = neighbors.shape
    matrices, sums, means = np.empty((count, k, k), float32), np.empty(k), np.empty(k, float32)
    for index in range(count):
        for i in range(k):
            row, total = np.uintp(neighbors[index, i]), 0.0
            for j in range(i + 1):
                matrices[index, i, j] = products[row, np.uintp(neighbors[index, j])]
            for j in range(i):
                total += matrices[index, i, j]
                sums[j] += matrices[index, i, j]
            sums[i] = total + matrices[index, i, i]
        overall_mean = sums.sum() / (k * k)
        for i in range(k):
            means[i] = sums[i] / k - overall_mean / 2
            for j in range(i + 1):
                matrices[index, i, j] -= means[i] + means[j]
    return matrices


def compute_eigenvalues(matrices: np.ndarray) -> np.ndarray:
    """Compute each semi-definite matrix's eigenvalues, descending, to about 1e-7 of its trace.

    Only the lower triangles are read.
    """
    traces = np.maximum(np.trace(matrices, axis1=1, axis2=2), 0)
    values = _compute_scaled_eigenvalues(matrices, np.where(traces > 0, traces, 1))
    values.sort(axis=1)
    return np.maximum(values[:, ::-1], 0) * traces[:, None]


@jit
def _compute_scaled_eigenvalues(matrices: np.ndarray, traces: np.ndarray) -> np.ndarray:
    """Compute the unsorted eigenvalues of each matrix divided by its trace."""
    count, n, _ = matrices.shape
    values, A = np.empty((count, n), float32), np.empty((n, n, LANE_COUNT), float32)
    diagonals, squares = np.zeros((n, QR_BATCH_SIZE)), np.zeros((n, QR_BATCH_SIZE))
    for first in range(0, count, QR_BATCH_SIZE):
        size = min(QR_BATCH_SIZE, count - first)
        for start in range(0, size, LANE_COUNT):
            for i in range(n):
                for lane in range(LANE_COUNT):
                    index = np.uintp(min(first + start + lane, count - 1))
                    for j in range(i + 1):
                        A[i, j, lane] = matrices[index, i, j]
            _reduce_to_tridiagonal(A, traces[first + start :], diagonals, squares, start)
        _run_qr_iteration(diagonals, squares)
        for lane in range(size):
            for i in range(n):
                values[first + lane, i] = diagonals[i, lane]
    return values


@jit
def _reduce_to_tridiagonal(
    A: np.ndarray, traces: np.ndarray, diagonals: np.ndarray, squares: np.ndarray, start: int
) -> None:
    """Apply Householder reflections I - u uᵀ to each lane of `A`, of shape (n, n, `LANE_COUNT`).

    The columns of `diagonals` and `squares` from `start` receive the diagonal and the squared
    subdiagonal. One pass over the lower triangle subtracts the previous reflection's v wᵀ + w vᵀ,
    and computes the next one's p = A u.
    """
    n, zero, half = len(A), broadcast(float32(0)), broadcast(float32(0.5))
    u, p = np.zeros((n, LANE_COUNT), float32), np.zeros((n, LANE_COUNT), float32)
    v, w = np.zeros((n, LANE_COUNT), float32), np.zeros((n, LANE_COUNT), float32)
    scalars = np.empty(LANE_COUNT, float32)
    for lane in range(LANE_COUNT):
        scalars[lane] = 1 / max(traces[min(lane, len(traces) - 1)], 1e-38)
    scale = load_vector(scalars, 0)
    for i in range(n):
        for j in range(i + 1):
            store_vector(A, i * n + j, load_vector(A, i * n + j) * scale)
    for i in range(n - 1):  # A pair of rows includes one entry above the diagonal.
        store_vector(A, i * n + i + 1, load_vector(A, (i + 1) * n + i))
    for m in range(n - 1, -1, -1):
        vm, wm, square = load_vector(v, m), load_vector(w, m), zero
        for j in range(m + 1):
            value = load_vector(A, m * n + j) - vm * load_vector(w, j) - wm * load_vector(v, j)
            store_vector(u, j, value)
            square = square + value * value if j < m else square
        store_vector(scalars, 0, square)
        for lane in range(LANE_COUNT):
            diagonals[m, start + lane], squares[m, start + lane] = u[m, lane], scalars[lane]
            u[m, lane], last, norm = 0, u[m - 1, lane], np.sqrt(scalars[lane])
            u[m - 1, lane] = last + np.copysign(norm, last)
            scalars[lane] = 1 / np.sqrt(norm * (norm + abs(last))) if norm > 1e-15 else 0
        scale = load_vector(scalars, 0)
        for j in range(m):
            store_vector(u, j, load_vector(u, j) * scale)
        for i in range(0, m, 2):
            u0, v0, w0 = load_vector(u, i), load_vector(v, i), load_vector(w, i)
            u1, v1, w1 = load_vector(u, i + 1), load_vector(v, i + 1), load_vector(w, i + 1)
            p0 = p1 = zero
            for j in range(i + 2):
                uj, vj, wj = load_vector(u, j), load_vector(v, j), load_vector(w, j)
                a0 = load_vector(A, i * n + j) - v0 * wj - w0 * vj
                a1 = load_vector(A, (i + 1) * n + j) - v1 * wj - w1 * vj
                store_vector(A, i * n + j, a0)
                store_vector(A, (i + 1) * n + j, a1)
                store_vector(p, j, load_vector(p, j) + a0 * u0 + a1 * u1)
                p0, p1 = p0 + a0 * uj, p1 + a1 * uj
            store_vector(p, i, p0)
            store_vector(p, i + 1, p1)
        product = zero
        for j in range(m):
            product = product + load_vector(u, j) * load_vector(p, j)
        for j in range(m):
            store_vector(v, j, load_vector(u, j))
            store_vector(w, j, load_vector(p, j) - half * product * load_vector(u, j))


@jit
def _run_qr_iteration(diagonals: np.ndarray, squares: np.ndarray) -> None:
    """Replace each column of `diagonals` by the eigenvalues of its tridiagonal matrix.

    This is the QR iteration of Pal, Walker and Kahan, as in LAPACK's `dsterf`, with Wilkinson's
    shift. All columns deflate together, so floors replace the branches that avoid dividing by 0.
    """
    block_count, one = QR_BATCH_SIZE // LANE_COUNT, broadcast(1.0)
    shifts, gammas = np.empty(QR_BATCH_SIZE), np.empty(QR_BATCH_SIZE)
    pivots, sines = np.empty(QR_BATCH_SIZE), np.empty(QR_BATCH_SIZE)
    for m in range(len(diagonals) - 1, 0, -1):
        for _ in range(30):  # About three sweeps suffice.
            largest = broadcast(0.0)
            for block in range(block_count):
                largest = largest + load_vector(squares, m * block_count + block)
            if not is_any(broadcast(1e-16) < largest):
                break
            for lane in range(QR_BATCH_SIZE):
                gap = (diagonals[m - 1, lane] - diagonals[m, lane]) / 2
                root = np.copysign(np.sqrt(gap * gap + squares[m, lane] + 1e-60), gap)
                shifts[lane] = diagonals[m, lane] - squares[m, lane] / (gap + root)
                gamma = diagonals[0, lane] - shifts[lane]
                gammas[lane] = gamma if gamma * gamma > 1e-130 else 1e-60
                pivots[lane], sines[lane] = gammas[lane] * gammas[lane], 0
            for position in range(m * block_count):  # Row `position // block_count`.
                block, below = position % block_count, position + block_count
                square, floor = load_vector(squares, below), broadcast(1e-30)
                square = select(square < floor, floor, square)
                pivot, previous = load_vector(pivots, block), load_vector(gammas, block)
                total, diagonal = pivot + square, load_vector(diagonals, below)
                store_vector(squares, position, load_vector(sines, block) * total)
                inverse = one / (total * pivot)
                cosine, sine = pivot * pivot * inverse, square * pivot * inverse  # Both squared.
                gamma = cosine * (diagonal - load_vector(shifts, block)) - sine * previous
                gamma = select(broadcast(1e-130) < gamma * gamma, gamma, broadcast(1e-60))
                store_vector(diagonals, position, previous + diagonal - gamma)
                store_vector(pivots, block, gamma * gamma * total * total * inverse)
                store_vector(gammas, block, gamma)
                store_vector(sines, block, sine)
            for lane in range(QR_BATCH_SIZE):
                squares[m, lane] = sines[lane] * pivots[lane]
                diagonals[m, lane] = shifts[lane] + gammas[lane]
