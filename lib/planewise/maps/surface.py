"""The surface of a map in feature space, and the offsets that steer it without training."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_number

from planewise.features import FeatureSpace, InputSpace, TableEncoder, require_input_space
from planewise.inverses import Transform
from planewise.models import Inputs
from planewise.tables import Table, as_table
from planewise.validation import InputError, validate_choice


@dataclass(frozen=True, eq=False)
class GaussianWeight:
    """Returns amount * exp(-|p - center|² / (2 width²)) for each point p, as one column."""

    center: np.ndarray
    width: np.ndarray
    amount: float

    def __call__(self, points: np.ndarray) -> np.ndarray:
        squared = np.sum(((points - self.center) / self.width) ** 2, axis=1, keepdims=True)
        return self.amount * np.exp(-squared / 2)


@dataclass(frozen=True, eq=False)
class Surface:
    """A projection of inputs to the plane, its inverse to features, and the fitted embedding."""

    name: str
    embedding: np.ndarray
    inverse: Transform
    projection: Callable[[Inputs], np.ndarray] | None = None
    corners: tuple[tuple[float, float], ...] = ()  # Points that the map's extent must include.
    #: Functions of (points, decoded samples) that restore values which features cannot represent.
    overrides: tuple[Callable[[np.ndarray, Table], Table], ...] = ()

    def project(self, inputs: Inputs) -> np.ndarray:
        """Return the points of real samples."""
        if self.projection is None:
            raise InputError(
                "This map was made from coordinates alone, so it cannot place new points. "
                "Make it from a projection that has `transform`."
            )
        return np.asarray(self.projection(inputs), float)

    def decode_points(self, space: InputSpace, points: np.ndarray) -> Table:
        """Return the synthetic samples at `points`, as a pandas table or an array."""
        table = space.encoder.decode(self.inverse(points))
        for override in self.overrides:
            table = override(points, table)
        return table

    def synthesize_inputs(self, space: FeatureSpace, points: np.ndarray) -> Inputs:
        """Return the inputs that the classifier receives at `points`."""
        if not self.overrides:
            return space.synthesize_inputs(self.inverse(points))
        space = require_input_space(space, "Overriding values")
        return space.input_format.convert_table(self.decode_points(space, points))

    def add_offset(
        self, suffix: str, weigh: Callable[[np.ndarray], Any], steps: np.ndarray
    ) -> Self:
        """Return the surface inverse(p) + weigh(p) @ steps, with `suffix` added to its name."""
        inverse = partial(_apply_offset, self.inverse, weigh, steps)
        return replace(self, name=f"{self.name}, {suffix}", inverse=inverse)

    def bend_through(
        self, space: FeatureSpace, inputs: Inputs, center: np.ndarray, amount: float, radius: float
    ) -> Self:
        """Return the surface that reaches the one sample in `inputs` at `center`, for amount 1."""
        target = space.transform(inputs)
        weight = GaussianWeight(center, radius * (np.ptp(self.embedding, axis=0) + 1e-300), amount)
        surface = self.add_offset("bent", weight, target - self.inverse(center))
        if isinstance(space, InputSpace):
            sample = as_table(inputs)
            pair = (np.asarray(x, object).ravel() for x in (sample, space.encoder.decode(target)))
            is_lost = np.array([not _are_equal(*values) for values in zip(*pair, strict=True)])
            if is_lost.any():  # An outlier, or a level or missing value that the fit never had.
                override = partial(_override_values, space.encoder, weight, sample, is_lost)
                return replace(surface, overrides=(*self.overrides, override))
        return surface

    def shift_along(self, encoder: TableEncoder, direction: Any, amount: float) -> Self:
        """Return the surface shifted by `amount` * `direction`, in the data's units."""
        indices = {name: index for index, name in enumerate(encoder.names)}
        shift = np.zeros(len(indices))
        for name, value in _parse_direction(direction, encoder).items():
            if name not in indices:
                validate_choice("feature", name, indices)
            shift[indices[name]] = amount * value
        if not np.isfinite(shift).all():
            raise InputError("direction must be finite.")
        inverse = partial(_apply_shift, self.inverse, encoder, shift)
        return replace(self, name=f"{self.name}, moved", inverse=inverse)


def _parse_direction(direction: Any, encoder: TableEncoder) -> Mapping[Any, float] | pd.Series:
    """Convert `direction` to amounts by name. A vector follows the numeric columns of X."""
    if isinstance(direction, Mapping | pd.Series):
        return direction
    if np.isscalar(direction) or (isinstance(direction, tuple) and direction in encoder.names):
        if isinstance(direction, Integral) and encoder.columns.names is None:
            direction = f"x{int(direction) + len(encoder.numeric_names) * (int(direction) < 0)}"
        return {direction: 1}
    columns = encoder.columns.names or encoder.numeric_names
    names = [name for name in columns if name not in encoder.levels]
    vector = np.asarray(as_table(direction, "direction"), float).ravel()
    if len(vector) not in (len(names), len(encoder.names)):
        raise InputError(
            f"direction must have one entry for each of {len(names)} features, not {len(vector)}."
        )
    return dict(zip(names + encoder.names[len(names) :], vector, strict=False))


def _apply_offset(
    inverse: Transform, weigh: Callable[[np.ndarray], Any], steps: np.ndarray, points: np.ndarray
) -> np.ndarray:
    return inverse(points) + weigh(points) @ steps


def _apply_shift(
    inverse: Transform, encoder: TableEncoder, shift: np.ndarray, points: np.ndarray
) -> np.ndarray:
    features, count = inverse(points), len(encoder.numeric_names)
    numeric = encoder.scale.shift_features(features[:, :count], shift[:count])
    if count == len(shift):
        return numeric
    return np.hstack([numeric, features[:, count:] + shift[count:]])


def _are_equal(first: Any, second: Any) -> bool:
    if pd.isna(first) or pd.isna(second):
        return pd.isna(first) == pd.isna(second)
    if is_number(first) and is_number(second):
        return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-12)
    return first == second


def _override_values(
    encoder: TableEncoder,
    weight: GaussianWeight,
    sample: Table,
    is_lost: np.ndarray,
    points: np.ndarray,
    table: Table,
) -> Table:
    """Copy the `is_lost` values of `sample` to the rows of `table` whose weight exceeds 0.5."""
    is_near = weight(points) > 0.5
    if isinstance(table, np.ndarray):
        return np.where((is_near & is_lost).reshape(table.shape), sample, table)
    rows = np.where(is_near[:, 0], len(table), np.arange(len(table)))
    for name in table.columns[is_lost]:
        values = pd.concat([table[name], pd.DataFrame(sample)[name]], ignore_index=True)
        table[name] = values.array[rows]
    return encoder.restore_dtypes(table)
