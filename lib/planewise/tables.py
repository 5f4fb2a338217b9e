"""Conversion of any table to pandas or NumPy, and matching of columns by name and rows by index."""

from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from planewise.validation import InputError, format_suggestion

MAX_DENSE_VALUES = 500_000_000  # Limit for densifying a sparse matrix: 4 GB in float64.

type Table = pd.DataFrame | np.ndarray


def get_library(X: Any) -> str:
    """Return "numpy", "sparse", "torch", "anndata" or a narwhals backend, such as "pandas"."""
    if isinstance(X, pd.DataFrame | np.ndarray):
        return "numpy" if isinstance(X, np.ndarray) else "pandas"
    if sparse.issparse(X):
        return "sparse"
    if nw.dependencies.is_into_dataframe(X):
        return nw.from_native(X, eager_only=True).implementation.value
    return "anndata" if hasattr(X, "var_names") else "torch" if hasattr(X, "detach") else "numpy"


def as_table(X: Any, name: str = "X") -> Table:
    """Convert a data frame or an AnnData to pandas, and any other input to an array.

    Masked entries become NaN. The result may share memory with `X` and must not be modified.
    """
    library = get_library(X)
    if library in ("numpy", "sparse", "torch"):
        return _as_array(X, name)
    if library == "anndata":
        values = _as_array((X.to_memory() if X.isbacked else X).X, name)
        table = pd.DataFrame(values, X.obs_names, X.var_names, copy=False)
    else:
        table = X if library == "pandas" else nw.from_native(X, eager_only=True).to_pandas()
    if table.columns.has_duplicates:
        duplicate = table.columns[table.columns.duplicated()][0]
        raise InputError(f"{name} has more than one column named {duplicate!r}.")
    return table


def _as_array(X: Any, name: str) -> np.ndarray:
    if X is None:
        raise InputError(f"{name} holds no values. If it is an AnnData, pass `to_df(layer=...)`.")
    if sparse.issparse(X):
        if X.shape[0] * X.shape[-1] > MAX_DENSE_VALUES:
            raise InputError(
                f"{name} has {X.shape[0]:,} rows x {X.shape[-1]:,} columns; the limit for a sparse "
                f"matrix is {MAX_DENSE_VALUES:,} entries. Pass fewer rows or columns."
            )
        return X.toarray()
    if np.ma.is_masked(X):
        dtype = X.dtype if X.dtype.kind == "f" else float if X.dtype.kind in "iub" else object
        return np.asarray(X.astype(dtype).filled(np.nan))
    if get_library(X) == "torch":  # NumPy has no bfloat16, and float32 represents it exactly.
        X = (X.float() if str(X.dtype) == "torch.bfloat16" else X).detach().cpu()
    try:
        return np.asarray(X)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a table: {error}") from error


def as_matrix(X: Any, name: str = "X") -> np.ndarray:
    """Convert `X` to a finite float32 or float64 matrix, which may share memory with `X`."""
    table = as_table(X, name)
    if table.ndim != 2 or 0 in table.shape:
        raise InputError(
            f"{name} must have a row per sample and a column per feature, not shape {table.shape}."
        )
    matrix = _as_floats(table, name)
    if not (np.isfinite(matrix.min()) and np.isfinite(matrix.max())):
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        location = f"row {row}, column {get_feature_names(table)[column]!r}"
        raise InputError(f"{name} holds {matrix[row, column]} in {location}.")
    return matrix


def _as_floats(table: Table, name: str) -> np.ndarray:
    if isinstance(table, pd.DataFrame):
        for column in table.select_dtypes(exclude=["number", "bool"]).columns:
            raise InputError(f"{name} must be numeric, but its column {column!r} is not.")
    matrix = np.asarray(table)
    if matrix.dtype in (np.float32, np.float64):
        return matrix
    try:
        if isinstance(table, pd.DataFrame):
            return table.to_numpy(float, na_value=np.nan)
        return matrix.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a table of numbers: {error}") from error


def get_feature_names(table: Table) -> list[Any]:
    """Return the column names of a data frame, or x0, x1, ... for an array."""
    if isinstance(table, pd.DataFrame):
        return list(table.columns)
    return [f"x{i}" for i in range(int(np.prod(table.shape[1:])))]


def get_index(X: Any) -> pd.Index | None:
    """Return the row labels of a pandas object or an AnnData, else None."""
    if isinstance(X, pd.Series | pd.DataFrame):
        return X.index
    return X.obs_names if get_library(X) == "anndata" else None


def align_rows(values: Any, X: Any, name: str = "y") -> Any:
    """Return per-sample `values` in the row order of `X`, if both have a pandas index.

    A permuted index is aligned. If either index is 0, 1, 2, ..., it may have been reset, so a
    permutation is ambiguous and raises. Unrelated indexes are matched by position.
    """
    index = get_index(X)
    if not isinstance(values, pd.Series | pd.DataFrame) or index is None:
        return values
    if len(values) != len(index) or values.index.equals(index):
        return values
    is_shared = values.index.to_flat_index().isin(index.to_flat_index())
    has_default = any(each.equals(pd.RangeIndex(len(index))) for each in (index, values.index))
    if not is_shared.any() or (has_default and not is_shared.all()):
        return values
    if is_shared.all() and values.index.is_unique and not has_default:
        return values.loc[index]
    raise InputError(
        f"The index of {name} differs from that of X in order or in part. Pass "
        f"`{name}.loc[X.index]` to match rows by index, or `{name}.to_numpy()` by position."
    )


@dataclass(frozen=True)
class FeatureSchema:
    """The columns of a fitted table, against which later tables are matched.

    Attributes
    ----------
    names : list or None
        The column names. None for an array.
    shape : tuple of int
        The shape of one sample.
    library : str
        The table type: "numpy", "sparse", or a narwhals backend, such as "polars".
    tensor_format : (str, str) or None
        The dtype and device of a torch tensor, whose `library` is "numpy".
    """

    names: list[Any] | None
    shape: tuple[int, ...]
    library: str = "numpy"
    tensor_format: tuple[str, str] | None = None

    @classmethod
    def from_table(cls, X: Any) -> Self:
        """Read the schema of `X`."""
        library = get_library(X)
        if library in ("pandas", "anndata"):
            return cls(
                list(X.columns if library == "pandas" else X.var_names), X.shape[1:], "pandas"
            )
        if library == "torch":
            return cls(
                None, tuple(X.shape[1:]), "numpy", (str(X.dtype).split(".")[1], str(X.device))
            )
        if library == "sparse":
            return cls(None, X.shape[1:], library)
        if library == "numpy":
            return cls(None, as_table(X).shape[1:])
        frame = nw.from_native(X, eager_only=True)
        return cls(frame.columns, frame.shape[1:], library)

    def select_columns(self, X: Any, name: str = "X") -> Table:
        """Select these columns of `X`, by name if both have names. One sample becomes one row."""
        table = as_table(X.to_frame().T.infer_objects() if isinstance(X, pd.Series) else X, name)
        if isinstance(table, pd.DataFrame) and self.names is not None:
            if list(table.columns) == self.names:
                return table
            for column in self.names:
                if column not in table.columns:
                    suggestion = format_suggestion(column, table.columns)
                    raise InputError(f"{name} lacks the column {column!r}.{suggestion}")
            return table[self.names]
        if table.shape == self.shape:
            table = np.asarray(table)[None]
        if table.shape[1:] != self.shape:
            raise InputError(
                f"A sample of {name} has shape {table.shape[1:]}, but the fit had {self.shape}."
            )
        return table if self.names is None else pd.DataFrame(table, columns=self.names, copy=False)

    def to_matrix(self, X: Any, name: str = "X") -> np.ndarray:
        """Select these columns of `X` as a finite matrix."""
        return as_matrix(self.select_columns(X, name), name)

    def restore_type(self, values: Table) -> Any:
        """Convert `values`, which has these columns, to the table type of the fit."""
        if self.names is None:
            array = np.asarray(values).reshape(-1, *self.shape)
            return sparse.csr_matrix(array) if self.library == "sparse" else array
        if not isinstance(values, pd.DataFrame):
            values = pd.DataFrame(values, columns=self.names, copy=False)
        if self.library == "pandas":
            return values
        return nw.from_arrow(values.reset_index(drop=True), backend=self.library).to_native()  # type: ignore[arg-type]

    def replace_values(self, X: Any, values: np.ndarray) -> Any:
        """Return a copy of `X`, of the same type, with `values` in these columns."""
        if isinstance(X, pd.Series):
            return self.replace_values(X.to_frame().T, values).iloc[0]
        schema = self.from_table(X)
        if schema.names is None:
            return (
                schema.restore_type(values) if sparse.issparse(X) else values.reshape(np.shape(X))
            )
        table = pd.DataFrame(as_table(X))
        replaced = pd.DataFrame(values, table.index, self.names or schema.names)
        table = pd.concat([replaced, table.drop(columns=replaced.columns)], axis=1)[schema.names]
        if get_library(X) != "anndata":
            return schema.restore_type(table)
        copy = X.to_memory(copy=True)
        copy.X = (
            sparse.csr_matrix(table.to_numpy()) if sparse.issparse(copy.X) else table.to_numpy()
        )
        return copy
