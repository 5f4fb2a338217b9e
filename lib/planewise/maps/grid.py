"""The pixel grid, and its full and adaptive evaluation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import ndimage, sparse

from planewise.dimension import BAND_HEIGHT
from planewise.validation import InputError, validate_integer

#: Maps points of the plane to their class indices and confidences.
type PointClassifier = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

MAX_RESOLUTION = 4000
WIDE_FEATURE_COUNT = 2000  # Above this, a map is refined and uses float32 by default.
REFINEMENT_STEPS = (8, 4, 2, 1)  # Lattice spacings, in pixels.
MAX_ERROR_RATE = 1e-3  # Of an adaptive grid, relative to the full one.
ERROR_ALLOWANCE = 8  # Added to the errors in a random check, which misses as many with p = e^-8.


@dataclass(frozen=True)
class Grid:
    """Pixels that tile `extent` = (left, right, bottom, top). Row 0 is at the bottom."""

    extent: tuple[float, float, float, float]
    shape: tuple[int, int]

    @classmethod
    def from_extent(cls, extent: Any, resolution: Any) -> Self:
        """Validate `extent` and `resolution`, which is one number or (rows, columns)."""
        sides = np.asarray(extent, float).ravel()
        if len(sides) != 4 or not np.isfinite(sides).all() or (sides[::2] >= sides[1::2]).any():
            raise InputError(
                "extent must be (left, right, bottom, top) with left < right and bottom < top, "
                f"not {extent}."
            )
        pair = resolution if np.shape(resolution) == (2,) else (resolution, resolution)
        rows, columns = (validate_integer("resolution", side, 2, MAX_RESOLUTION) for side in pair)
        return cls(tuple(sides.tolist()), (rows, columns))

    @classmethod
    def from_points(cls, points: np.ndarray, resolution: Any, padding: float = 0) -> Self:
        """Cover the bounding box of `points`, extended by the fraction `padding` on each side."""
        low, high = points.min(axis=0), points.max(axis=0)
        offset = np.where(high > low, padding * (high - low), 0.5)
        return cls.from_extent(np.column_stack([low - offset, high + offset]), resolution)

    @property
    def size(self) -> np.ndarray:
        """The width and the height."""
        return np.subtract(self.extent[1::2], self.extent[::2])

    @property
    def points(self) -> np.ndarray:
        """The pixel centers, row by row."""
        rows, columns = np.indices(self.shape).reshape(2, -1) + 0.5
        return np.column_stack([columns, rows]) / self.shape[::-1] * self.size + self.extent[::2]

    def limit_resolution(self, resolution: int) -> Self:
        """Return a grid of the same extent with at most `resolution` pixels per side."""
        return self.from_extent(self.extent, np.minimum(self.shape, resolution))

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return whether each point lies within the extent."""
        return ((points >= self.extent[::2]) & (points <= self.extent[1::2])).all(axis=1)

    def find_pixels(self, points: np.ndarray) -> np.ndarray:
        """Return the flat index of the pixel that is nearest to each point."""
        sides = np.array(self.shape[::-1])
        positions = np.clip((points - self.extent[::2]) / self.size * sides, 0, sides - 1)
        return positions.astype(int) @ [1, sides[0]]

    def compute_interpolation(self, points: np.ndarray) -> sparse.csr_array:
        """Return the matrix that interpolates pixel values bilinearly at `points`."""
        sides = np.array(self.shape[::-1])
        positions = np.clip((points - self.extent[::2]) / self.size * sides - 0.5, 0, sides - 1)
        corners = np.minimum(positions.astype(int), sides - 2)
        x, y = (positions - corners).T
        weights = np.column_stack([(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y])
        weights = weights.astype(np.float32).ravel()
        pixels = (corners @ [1, sides[0]])[:, None] + [0, 1, sides[0], sides[0] + 1]
        starts = np.arange(0, weights.size + 1, 4)
        return sparse.csr_array((weights, pixels.ravel(), starts), (len(points), sides.prod()))


def find_boundary_pixels(class_indices: np.ndarray, connectivity: int = 1) -> np.ndarray:
    """Mark the pixels that share an edge with another class, or a corner for `connectivity=2`."""
    footprint = ndimage.generate_binary_structure(class_indices.ndim, connectivity)
    highest = ndimage.maximum_filter(class_indices, footprint=footprint)
    return highest != ndimage.minimum_filter(class_indices, footprint=footprint)


def evaluate_full_grid(classify: PointClassifier, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Classify every pixel, in bands, so that each batch is compact in the plane."""
    rows, columns = np.indices(grid.shape).reshape(2, -1)
    order = np.argsort(rows // BAND_HEIGHT * grid.shape[1] + columns, kind="stable")
    class_indices, confidence = classify(grid.points[order])
    inverse_order = np.argsort(order).reshape(grid.shape)
    return class_indices[inverse_order], confidence[inverse_order]


def evaluate_adaptive_grid(
    classify: PointClassifier, grid: Grid, embedding: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Classify a lattice and the pixels under `embedding`, and trace every boundary among them.

    Random pixels are then checked, in growing numbers, until they bound the error rate by
    `MAX_ERROR_RATE`. The confidence of the remaining pixels is interpolated.
    """
    from scipy.interpolate import griddata

    points = grid.points.reshape(*grid.shape, 2)
    class_indices, confidence = np.zeros(grid.shape, int), np.zeros(grid.shape)
    is_evaluated = np.zeros(grid.shape, bool)

    def evaluate_pixels(index: Any, is_selected: Any = True) -> int:
        """Evaluate the selected pixels at `index`, and return how many change class."""
        mask = np.zeros(grid.shape, bool)
        mask[index] = is_selected & ~is_evaluated[index]
        previous = class_indices[mask]
        if len(previous):
            class_indices[mask], confidence[mask] = classify(points[mask])
            is_evaluated[mask] = True
        return int(np.count_nonzero(class_indices[mask] != previous))

    def trace_boundaries(index: Any, connectivity: int) -> None:
        while evaluate_pixels(index, find_boundary_pixels(class_indices[index], connectivity)):
            pass

    for step in REFINEMENT_STEPS:
        lattice = np.ix_(*(np.union1d(np.arange(0, side, step), [side - 1]) for side in grid.shape))
        if step == REFINEMENT_STEPS[0]:
            evaluate_pixels(lattice)
        trace_boundaries(lattice, 1)
        nearest = ndimage.distance_transform_edt(
            ~is_evaluated, return_distances=False, return_indices=True
        )
        class_indices[:] = class_indices[tuple(nearest)]
    occupied = grid.find_pixels(embedding[grid.contains_points(embedding)])
    if evaluate_pixels(np.unravel_index(occupied, grid.shape)):
        trace_boundaries(..., 2)

    rng, fraction = np.random.default_rng(0), ERROR_ALLOWANCE / MAX_ERROR_RATE / is_evaluated.size
    while error_count := evaluate_pixels(..., rng.random(grid.shape) < fraction):
        trace_boundaries(..., 2)
        if (2 * error_count + ERROR_ALLOWANCE) / fraction <= MAX_ERROR_RATE * is_evaluated.size:
            break
        fraction *= 2
    if not is_evaluated.all():
        known, unknown = np.argwhere(is_evaluated), np.argwhere(~is_evaluated)
        confidence[~is_evaluated] = griddata(known, confidence[is_evaluated], unknown)
    return class_indices, confidence
