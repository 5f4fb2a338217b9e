"""Encoding of a table with categories, missing values and outliers as numeric features."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_integer_dtype, is_numeric_dtype

from planewise.features.scaling import ColumnScaler
from planewise.parallel import make_batch_slices
from planewise.tables import FeatureSchema, Table, as_matrix, as_table, get_feature_names
from planewise.validation import InputError, validate_choice

SCALINGS = ("auto", "minmax")
MAX_LEVELS = 1000  # Per categorical column.
MAX_ONE_HOT_VALUES = 250_000_000  # Rows x levels of all categorical columns: 2 GB in float64.
MIN_OUTLIER_COUNT = 3  # Outliers required for a column to get an indicator feature.


class Indicator(NamedTuple):
    """A 0/1 feature that marks the missing values or the outliers of a numeric column."""

    column: int
    kind: str  # "missing", "very low" or "very high".
    value: float  # The value to which it decodes.


class TableEncoder:
    """Encodes samples as features in [0, 1], and decodes features to samples of the same dtypes.

    A numeric column is scaled, and any other is one-hot encoded. A missing value becomes the median
    of its column and sets an indicator.

    Attributes
    ----------
    columns : FeatureSchema
    names : list
        The features: numeric columns, then `column = level`, then `column is missing`.
    numeric_names : list
    levels : dict of Index
        The values of each categorical column.
    indicators : list of Indicator
    scale : ColumnScaler
        The scaler of the numeric columns.

    Examples
    --------
    >>> table = pd.DataFrame({"size": [2.0, None, 6.0], "tree": ["oak", "elm", "oak"]})
    >>> encoder = TableEncoder.from_table(table)
    >>> encoder.names
    ['size', 'tree = oak', 'tree = elm', 'size is missing']
    >>> encoder.encode(table)[1]
    array([0.5, 0. , 1. , 1. ])
    """

    def __init__(
        self, columns: FeatureSchema, table: Table, scaling: str, column_order: Sequence[Any]
    ) -> None:
        self.columns, self.scaling = columns, scaling
        table = flatten_samples(table)
        self._names = pd.Index(get_feature_names(table))
        self._is_matrix = isinstance(table, np.ndarray)
        self._dtypes = dict(zip(self._names, pd.DataFrame(table[:0]).dtypes, strict=True))
        order = list(self._names)
        if len(column_order):
            order = [*column_order, *sorted(set(order) - set(column_order), key=str)]
        self.levels = {
            name: _find_levels(table[name])
            for name in ([] if self._is_matrix else order)
            if is_bool_dtype(self._dtypes[name]) or not is_numeric_dtype(self._dtypes[name])
        }
        self._validate_size(len(table))
        self.numeric_names = [name for name in order if name not in self.levels]
        self._numeric_index = pd.Index(self.numeric_names)
        self._columns_by_dtype: dict[Any, list[int]] = {}
        for column, name in enumerate(self.numeric_names):
            self._columns_by_dtype.setdefault(self._dtypes[name], []).append(column)

        values = self._extract_numeric(table)
        batches = make_batch_slices(values.shape[1], len(values), 1 << 18)  # Fits the CPU cache.
        self.medians = np.hstack([np.empty(0), *(_compute_medians(values[:, b]) for b in batches)])
        if scaling == "minmax":
            self.scale = ColumnScaler.fit_min_max(values)
        elif self._is_matrix and len(columns.shape) > 1:
            self.scale = ColumnScaler.fit_shared(values)
        else:
            self.scale = ColumnScaler.fit_robust(values)
        # An integer array holds pixels, counts or token ids, which are invalid outside its range.
        is_integer_array = self._is_matrix and table.dtype.kind != "f"
        self._integer_range = (values.min(), values.max()) if is_integer_array else None
        self.indicators = []
        for kind, mask in self._compute_masks(values).items():
            minimum = 1 if kind == "missing" else MIN_OUTLIER_COUNT
            for column in np.flatnonzero(mask.sum(axis=0) >= minimum).tolist():
                marked = np.sort(values[mask[:, column], column]).astype(float)
                self.indicators.append(Indicator(column, kind, marked[len(marked) // 2]))

        self.names = list(self.numeric_names)
        for name, levels in self.levels.items():
            self.names += [f"{name} = {level}" for level in levels]
        self.names += [f"{self.numeric_names[i.column]} is {i.kind}" for i in self.indicators]

    @classmethod
    def from_table(cls, X: Any, scaling: str = "auto", *, column_order: Sequence[Any] = ()) -> Self:
        """Fit an encoder to `X`, with `scaling` as for `decision_map`.

        The columns in `column_order` are encoded first, whatever their order in `X`.
        """
        table = as_table(X)
        if table.ndim < 2 or 0 in table.shape:
            raise InputError(
                f"X must have one row per sample and at least one feature, not shape {table.shape}."
            )
        validate_choice("scaling", scaling, SCALINGS)
        return cls(FeatureSchema.from_table(X), table, scaling, column_order)

    @property
    def is_affine(self) -> bool:
        """Whether `decode` is an affine function."""
        has_integers = any(dtype.kind != "f" for dtype in self._columns_by_dtype)
        return self.scaling == "minmax" and not (self.levels or self.indicators or has_integers)

    def select_columns(self, X: Any) -> Table:
        """Select the fitted columns of `X`, with their values unchanged."""
        table = self.columns.select_columns(X)
        if len(table) == 0:
            raise InputError("X has no rows.")
        if self.columns.names is None:
            return np.asarray(table)
        is_untyped = isinstance(X, pd.Series | np.ndarray | list)
        return self.restore_dtypes(pd.DataFrame(table)) if is_untyped else table

    def restore_dtypes(self, table: pd.DataFrame) -> pd.DataFrame:
        """Cast the columns of `table` to the fitted dtypes, wherever that changes no value."""
        table = table.infer_objects()
        for name, current in table.dtypes.items():
            dtype = self._dtypes[name]
            if isinstance(dtype, pd.CategoricalDtype):
                values = table[name].astype(object)
                categories = dict.fromkeys([*dtype.categories, *values.dropna().unique()])
                table[name] = pd.Categorical(values, list(categories), dtype.ordered)
            elif current != dtype:
                with suppress(TypeError, ValueError):
                    column, cast = table[name], table[name].astype(dtype)
                    if (
                        cast.isna().equals(column.isna())
                        and (cast.dropna() == column.dropna()).all()
                    ):
                        table[name] = cast
        return table

    def to_numeric(self, X: Any) -> pd.DataFrame:
        """Encode `X` without scaling, as a table with the columns `names`."""
        table = self._select_flat(X)
        values = np.hstack(self._encode_blocks(table), dtype=float)
        return pd.DataFrame(values, getattr(table, "index", None), self.names, copy=False)

    def encode(self, X: Any) -> np.ndarray:
        """Encode `X` as features of shape (n_samples, len(names))."""
        values, *blocks = self._encode_blocks(self._select_flat(X))
        features = self.scale.transform(values)
        return np.ascontiguousarray(np.hstack([features, *blocks]) if blocks else features)

    def decode(self, features: np.ndarray) -> Table:
        """Decode `features` to a pandas table or an array. Integer columns are rounded."""
        start = len(self.numeric_names)
        values = self.scale.inverse_transform(features[:, :start])
        for feature, indicator in enumerate(
            self.indicators, len(self.names) - len(self.indicators)
        ):
            values[features[:, feature] > 0.5, indicator.column] = indicator.value
        if self._is_matrix:
            [dtype] = self._columns_by_dtype
            if self._integer_range is not None:
                values = np.clip(values, *self._integer_range, out=values).round(out=values)
            return values.astype(dtype, copy=False).reshape(-1, *self.columns.shape)

        blocks = []
        for dtype, columns in self._columns_by_dtype.items():
            block = values if len(columns) == start else values[:, columns]
            if is_integer_dtype(dtype):
                limits = np.iinfo(dtype.type)
                block = np.clip(block, limits.min, np.nextafter(limits.max, 0)).round()
            block = pd.DataFrame(block, columns=self._numeric_index[columns], copy=False)
            blocks.append(block.astype(dtype))
        for name, levels in self.levels.items():
            level_indices = features[:, start : start + len(levels)].argmax(axis=1)
            blocks.append(pd.Series(levels[level_indices], dtype=levels.dtype, name=name))
            start += len(levels)
        table = pd.concat(blocks, axis=1)[self._names]
        return table.to_numpy() if self.columns.names is None else table

    def _select_flat(self, X: Any) -> Table:
        table = self.columns.select_columns(X)
        return flatten_samples(np.asarray(table) if self.columns.names is None else table)

    def _validate_size(self, row_count: int) -> None:
        level_count = sum(len(levels) for levels in self.levels.values())
        if row_count * level_count > MAX_ONE_HOT_VALUES:
            largest = max(self.levels, key=lambda name: len(self.levels[name]))
            raise InputError(
                f"X has {row_count:,} rows and {level_count:,} levels, of which {largest!r} has "
                f"{len(self.levels[largest]):,}. The limit on rows x levels is "
                f"{MAX_ONE_HOT_VALUES:,}. Pass at most {MAX_ONE_HOT_VALUES // level_count:,} rows, "
                "or merge rare levels."
            )

    def _encode_blocks(self, table: Table) -> list[np.ndarray]:
        """Return the imputed numeric columns, then the blocks of 0/1 columns."""
        self._validate_size(len(table))
        values = self._extract_numeric(table)
        is_missing = np.isnan(values)
        blocks = [np.where(is_missing, self.medians, values) if is_missing.any() else values]
        for name, levels in self.levels.items():
            level_indices = levels.get_indexer(table[name])
            level_indices[table[name].isna()] = levels.isna().argmax() if levels.hasnans else -1
            blocks.append(level_indices[:, None] == np.arange(len(levels)))
        if self.indicators:
            masks = self._compute_masks(values)
            blocks += [masks[each.kind][:, [each.column]] for each in self.indicators]
        return blocks

    def _compute_masks(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "missing": np.isnan(values),
            "very low": values < self.scale.lower_bounds,
            "very high": values > self.scale.upper_bounds,
        }

    def _extract_numeric(self, table: Table) -> np.ndarray:
        try:
            if isinstance(table, pd.DataFrame):
                values = table[self._numeric_index].to_numpy(float, na_value=np.nan)
            else:  # float32 is kept, to avoid copying a wide table.
                values = table if table.dtype == np.float32 else table.astype(float, copy=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"A numeric column of X holds a non-numeric value: {error}") from error
        if np.isinf(values).any():
            row, column = np.argwhere(np.isinf(values))[0]
            raise InputError(f"X is infinite in row {row}, column {self.numeric_names[column]!r}.")
        return values


@dataclass(frozen=True)
class IndicatorSchema(FeatureSchema):
    """The unscaled encoded columns of a table, without the first of a column's two levels.

    The mean of a 0/1 column is the share of its level, so a translation changes that share.
    `parts` lists the encoded columns of each original column.
    """

    encoder: TableEncoder = field(kw_only=True)
    parts: dict[Any, list[Any]] = field(kw_only=True)

    @classmethod
    def from_table(cls, X: Any) -> Self:
        """Fit the encoded columns of `X`."""
        encoder = TableEncoder.from_table(X, "minmax")
        remaining = iter(encoder.names)
        parts = {name: [next(remaining)] for name in encoder.numeric_names}
        for name, levels in encoder.levels.items():
            names = [next(remaining) for _ in levels]
            parts[name] = names[1:] if len(levels) == 2 else names
        for indicator in encoder.indicators:
            parts[encoder.numeric_names[indicator.column]].append(next(remaining))
        names = [part for each in parts.values() for part in each]
        return cls(names, (len(names),), "pandas", encoder=encoder, parts=parts)

    def to_matrix(self, X: Any, name: str = "X") -> np.ndarray:
        """Encode `X` in its own units."""
        return as_matrix(self.encoder.to_numeric(X)[self.names], name)

    def replace_values(self, X: Any, values: np.ndarray) -> Any:
        """Return a copy of `X` with the numbers of `values`, and its shares of levels and NaN."""
        table: Any = self.encoder.select_columns(X).copy()
        if isinstance(table, np.ndarray):
            table = pd.DataFrame(table.reshape(len(table), -1), columns=get_feature_names(table))
        target = pd.DataFrame(values, columns=self.names)
        changes = (target - self.to_matrix(X)).mean()
        for name, parts in self.parts.items():
            change = changes[parts].to_numpy()
            if not change.any():
                continue
            if name in self.encoder.levels:
                levels = self.encoder.levels[name]
                before = levels.get_indexer(table[name])
                after = _reassign_levels(before, np.r_[np.zeros(len(levels) - len(parts)), change])
                table.loc[after != before, name] = levels[after[after != before]]
            else:
                is_missing = _reassign_levels(
                    table[name].isna().to_numpy(int), np.r_[0, change[1:]]
                )
                table[name] = np.where(is_missing, np.nan, target[name])
        if self.encoder.columns.names is None:
            return table.to_numpy().reshape(np.shape(as_table(X)))
        return self.encoder.columns.replace_values(X, table)


def is_numeric_table(table: Table) -> bool:
    """Return whether `table` needs no encoding: it is 2-D and numeric, with no missing value."""
    if isinstance(table, pd.DataFrame):
        has_text = len(table.select_dtypes(exclude=["number", "bool"]).columns)
        return not has_text and not table.isna().any(axis=None)
    if table.ndim != 2 or not table.size:
        return table.ndim <= 2
    if table.dtype.kind in "fiub":
        return not np.isnan(table.min())
    return is_numeric_table(flatten_samples(table))


def flatten_samples(table: Table) -> Table:
    """Reshape an array to one row per sample. An array that holds text becomes a data frame."""
    if isinstance(table, pd.DataFrame):
        return table
    table = table.reshape(len(table), math.prod(table.shape[1:]))
    if table.dtype.kind in "fiub":
        return table
    return pd.DataFrame(table, columns=get_feature_names(table)).infer_objects()


def _find_levels(column: pd.Series) -> pd.Index:
    """Return the distinct values of `column`. None and NaN count as one."""
    levels = pd.Index(column.unique(), dtype=column.dtype)
    levels = levels.delete(np.flatnonzero(levels.isna())[1:])
    if len(levels) > MAX_LEVELS:
        raise InputError(
            f"Column {column.name!r} has {len(levels):,} distinct values; the limit for a category "
            f"is {MAX_LEVELS:,}. Convert it to numbers, or remove it from X and from the model."
        )
    return levels


def _compute_medians(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values, axis=0)  # NaN sorts last.
    counts = np.count_nonzero(~np.isnan(ordered), axis=0)
    middle = np.take_along_axis(ordered, np.array([(counts - 1) // 2, counts // 2]), axis=0)
    return np.nan_to_num(middle.mean(axis=0, dtype=float))


def _reassign_levels(level_indices: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Reassign the fewest samples that change the share of each level by `change`.

    Levels whose `change` is 0 absorb the remainder, in proportion to their shares.
    """
    known = level_indices[level_indices >= 0]
    counts = np.bincount(known, minlength=len(change))
    is_changed = np.abs(change) > 1e-12
    targets = np.where(is_changed, np.maximum(counts + change * len(known), 0), 0)
    weights = np.where(is_changed, 0, counts + 1e-9)
    if weights.any():
        targets += weights / weights.sum() * max(len(known) - targets.sum(), 0)
    if not targets.any():
        return level_indices
    cumulative = np.round(np.cumsum(targets) / targets.sum() * len(known))
    targets = np.diff(cumulative, prepend=0).astype(int)
    rows = np.concatenate([np.flatnonzero(level_indices == i)[n:] for i, n in enumerate(targets)])
    reassigned = level_indices.copy()
    reassigned[rows] = np.repeat(np.arange(len(change)), np.maximum(targets - counts, 0))
    return reassigned
