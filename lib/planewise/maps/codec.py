"""Compact encoding of real and synthetic samples, which the explorer decodes in the browser."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from planewise.features import InputSpace, flatten_samples, require_input_space
from planewise.maps.grid import Grid
from planewise.models import copy_rows
from planewise.parallel import make_batch_slices, show_progress
from planewise.tables import Table, as_table, get_feature_names
from planewise.validation import InputError

if TYPE_CHECKING:
    from planewise.maps.map import DecisionMap

MAX_COEFFICIENTS = 800_000
MAX_BASIS_VALUES = 150_000
MAX_BASIS_RANK = 128
MIN_PIXEL_ERROR = 2**-11  # Relative to a feature's range. Limits the displayed digits.


def create_codec(decision_map: DecisionMap, image: Sequence[int] | None) -> SampleCodec | None:
    """Return None if features mean nothing to a reader: those of a layer, or behind previews."""
    space, has_previews = decision_map.space, decision_map.samples.previews is not None
    if image or (
        isinstance(space, InputSpace) and (not has_previews or len(space.encoder.columns.shape) > 1)
    ):
        return SampleCodec(decision_map, image)
    return None


class SampleCodec:
    """Converts samples to float matrices for the explorer, and marks their discrete entries."""

    def __init__(self, decision_map: DecisionMap, image: Sequence[int] | None) -> None:
        self.space = require_input_space(decision_map.space, "image=")
        encoder = self.space.encoder
        if image and np.prod(image) != np.prod(encoder.columns.shape):
            raise InputError(
                f"image={tuple(image)} requires {np.prod(image)} values per sample; "
                f"got sample shape {encoder.columns.shape}."
            )
        shape = tuple(image or (side for side in encoder.columns.shape if side > 1))
        table = as_frame(as_table(decision_map.fitted_samples.inputs))
        self.image, self.names = shape if len(shape) > 1 else (), table.columns
        self.levels: dict[int, dict[str, int]] = {
            int(column): {} for column in np.flatnonzero(self.names.isin(list(encoder.levels)))
        }
        numeric = self.names.get_indexer(pd.Index(encoder.numeric_names))
        self.discrete_columns = [
            *self.levels,
            *numeric[list(encoder.scale.discrete_values)].tolist(),
        ]
        self.indicators = [(int(numeric[each.column]), each.value) for each in encoder.indicators]
        #: The columns that may hold a discrete value, a missing value or an outlier.
        self.exact_columns = sorted({*self.discrete_columns, *(c for c, _ in self.indicators)})

        values = self.encode_table(table)
        self.low, self.high = np.nan_to_num([np.fmin.reduce(values), np.fmax.reduce(values)])
        continuous = np.where(self.is_discrete(values), np.nan, values)
        span = np.fmax.reduce(continuous) - np.fmin.reduce(continuous)
        self.span = np.where(span > 0, span, 1)
        if self.image:
            self.low[:], self.high[:], self.span[:] = (
                self.low.min(),
                self.high.max(),
                self.span.max(),
            )
        self.mean = np.nan_to_num(pd.DataFrame(continuous).mean().to_numpy())
        self.std = np.nan_to_num(pd.DataFrame(continuous).std().to_numpy())
        #: Per column, each discrete value and its share of the samples. None is a missing value.
        self.frequencies = {}
        for column in [] if self.image else np.flatnonzero(np.isnan(continuous).any(axis=0)):
            discrete = values[np.isnan(continuous[:, column]), column]
            shares = pd.Series(discrete).value_counts(dropna=False) / len(values)
            self.frequencies[int(column)] = [
                (v if np.isfinite(v) else None, s) for v, s in shares.items()
            ]

    def encode_table(self, table: Table) -> np.ndarray:
        """Return a matrix with each level as its index in `levels`, and NaN for a missing value."""
        if not self.levels and isinstance(table, np.ndarray):
            return table.reshape(len(table), len(self.names)).astype(float)
        frame = as_frame(table)[self.names].copy()
        for column, known in self.levels.items():
            level_indices, levels = pd.factorize(frame.iloc[:, column])
            indices = [known.setdefault(str(level), len(known)) for level in levels]
            frame.isetitem(column, np.append(indices, np.nan)[level_indices])
        return frame.to_numpy(float, na_value=np.nan)

    def encode_samples(self, decision_map: DecisionMap, rows: np.ndarray) -> np.ndarray:
        """Encode `rows` of the displayed samples. Images are quantized to 256 levels."""
        values = self.encode_table(as_table(copy_rows(decision_map.samples.inputs, rows)))
        return np.round(values / self.span * 255) / 255 * self.span if self.image else values

    def format_samples(self, decision_map: DecisionMap, rows: np.ndarray) -> np.ndarray:
        """Return `rows` of the displayed samples as 8-bit images, or else as lists of values."""
        if not self.image:
            table = as_frame(as_table(copy_rows(decision_map.samples.inputs, rows))).iloc[:, :50]
            texts = table.astype(object).map(
                lambda v: f"{v:.6g}" if pd.api.types.is_float(v) else str(v)
            )
            entries = texts.mask(table.isna(), "missing").to_dict("records")
            return np.array(
                [", ".join(f"{k}={v}" for k, v in row.items()) for row in entries], object
            )
        values = np.nan_to_num((self.encode_samples(decision_map, rows) - self.low) / self.span)
        images = (255 * values.clip(0, 1)).round().astype(np.uint8).reshape(len(rows), *self.image)
        if images.ndim == 4 and self.image[0] < self.image[2]:
            images = np.moveaxis(images, 1, -1)
        return (
            images if images.ndim == 3 else images[..., np.minimum([0, 1, 2], images.shape[3] - 1)]
        )

    def encode_pixels(
        self, decision_map: DecisionMap, grid: Grid
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the encoded synthetic samples of `grid`, batch by batch."""
        points = grid.points
        batches = make_batch_slices(len(points), self.space.feature_count, 1 << 20)
        for pixels in show_progress(batches, "Encoding pixels"):
            table = decision_map.surface.decode_points(self.space, points[pixels])
            yield pixels, self.encode_table(table)

    def is_discrete(self, values: np.ndarray) -> np.ndarray:
        """Mark the entries that hold a discrete value, a missing value or an outlier."""
        mask = np.isnan(values)
        mask[:, self.discrete_columns] = True
        for column, value in self.indicators:
            mask[:, column] |= values[:, column] == value
        return mask

    def is_out_of_range(self, values: np.ndarray) -> np.ndarray:
        """Mark the entries outside the fitted samples' range, beyond float32 rounding."""
        tolerance = 1e-6 * np.maximum(np.abs(self.low), np.abs(self.high))
        mask = (values < self.low - tolerance) | (values > self.high + tolerance)
        mask[:, list(self.levels)] = False
        return mask

    def normalize_values(self, values: np.ndarray) -> np.ndarray:
        """Return deviations from the mean relative to the range, and 0 for discrete entries."""
        normalized = ((values - self.mean) / self.span).astype(np.float32)
        normalized[self.is_discrete(values)] = 0
        return normalized

    def to_dict(self) -> dict[str, Any]:
        """Return the parameters with which the page decodes values."""
        ranges = {
            name: getattr(self, name).tolist() for name in ("low", "high", "mean", "span", "std")
        }
        return ranges | {
            "features": [str(name) for name in self.names],
            "levels": {column: list(known) for column, known in self.levels.items()},
            "discrete": self.exact_columns,
            "frequencies": self.frequencies,
            "image": self.image,
        }


def compress_pixels(maps: list[DecisionMap], codec: SampleCodec) -> dict[str, np.ndarray]:
    """Approximate each pixel's normalized sample as `interpolate(coefficients) @ basis`.

    For few features, the basis is the identity, and the coefficients' lattice has every pixel.
    """
    grid, points = maps[0].grid, maps[0].points
    basis, step = _fit_basis(maps, codec)
    lattice = _make_lattice(grid, max(2, int(np.sqrt(MAX_COEFFICIENTS / len(maps) / len(basis)))))
    deltas, errors, out_of_range_counts, exact_values = [], [], [], []
    for each in maps:
        batches = [
            codec.normalize_values(v) @ basis.T for _, v in codec.encode_pixels(each, lattice)
        ]
        coefficients = np.clip(np.round(np.concatenate(batches) / step), -1e9, 1e9)
        deltas.append(
            np.diff(coefficients.T.astype(np.int32), prepend=np.int32(0))
        )  # Compressible.
        for pixels, values in codec.encode_pixels(each, grid):
            decoded = (lattice.compute_interpolation(points[pixels]) @ coefficients) @ (
                step * basis
            )
            residuals = np.abs(decoded - codec.normalize_values(values))
            is_discrete, columns = codec.is_discrete(values), codec.exact_columns
            errors.append(residuals.max(axis=1, where=~is_discrete, initial=MIN_PIXEL_ERROR))
            out_of_range_counts.append(codec.is_out_of_range(values).sum(axis=1))
            exact_values.append(np.where(is_discrete[:, columns], values[:, columns], np.inf))
    return {
        "lattice": np.array(lattice.shape, np.int32),
        "coefficients": np.array(deltas),
        "basis": step * basis,
        "error": np.exp2(np.ceil(np.log2(np.concatenate(errors)))).astype(np.float32),
        "outside": np.concatenate(out_of_range_counts).astype(np.int32),
        "exact": np.concatenate(exact_values).T,
    }


def _fit_basis(maps: list[DecisionMap], codec: SampleCodec) -> tuple[np.ndarray, float]:
    """Return the principal directions of the synthetic samples, and the quantization step."""
    from sklearn.utils.extmath import randomized_svd

    if len(codec.names) <= MAX_BASIS_RANK:
        return np.eye(len(codec.names), dtype=np.float32), 2.0**-16
    lattice = _make_lattice(maps[0].grid, int(48 / np.sqrt(len(maps))))
    batches = [codec.normalize_values(v) for m in maps for _, v in codec.encode_pixels(m, lattice)]
    rank = int(np.clip(MAX_BASIS_VALUES / len(codec.names), 3, MAX_BASIS_RANK))
    _, singular_values, basis = randomized_svd(
        np.concatenate(batches), rank, n_iter=2, random_state=0
    )
    basis = basis[singular_values >= 1e-4 * singular_values[0]]
    return basis.astype(np.float16).astype(np.float32), 2.0**-9


def _make_lattice(grid: Grid, resolution: int) -> Grid:
    """Return at most `resolution` points per side, from the first pixel center to the last."""
    shape = np.minimum(grid.shape, resolution)
    first, last = grid.points[[0, -1]]
    offset = (last - first) / (shape[::-1] - 1) / 2
    return Grid.from_extent(np.column_stack([first - offset, last + offset]), shape)


def as_frame(table: Table) -> pd.DataFrame:
    return pd.DataFrame(flatten_samples(table), columns=get_feature_names(table), copy=False)
