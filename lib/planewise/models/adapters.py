"""Input adapters, which call a user's estimator, torch module or function in its own format."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from planewise.tables import FeatureSchema, Table, as_table, get_library
from planewise.validation import InputError, format_suggestion

if TYPE_CHECKING:
    import torch

#: Samples in the user's own type: an array, sparse matrix, tensor, data frame or AnnData.
type Inputs = Any

_EVAL_MODE_LOCK = threading.RLock()  # Concurrent calls must not restore each other's modes.


def copy_rows(X: Inputs, rows: np.ndarray | list[int] | slice = slice(None)) -> Inputs:
    """Copy `rows` of `X`, keeping its type, dtypes and device. Masked entries become NaN."""
    match get_library(X):
        case "numpy":
            return as_table(X)[rows].copy()
        case "pandas":
            return X.iloc[rows].copy()
        case "sparse":
            return X.tocsr()[rows].asformat(X.format, copy=True)
        case "torch":
            return X.detach()[rows].clone()
        case "anndata":
            return X[rows].to_memory() if X.isbacked else X[rows].copy()
    return nw.from_native(X, eager_only=True)[rows].clone().to_native()


def count_rows(X: Inputs) -> int:
    """Return the number of samples in `X`."""
    return X.shape[0] if sparse.issparse(X) else len(X)


@dataclass(frozen=True, eq=False)
class InputFormat:
    """The type, dtypes and device of a user's samples, in which synthetic samples are built."""

    schema: FeatureSchema
    template: Inputs  # Zero rows of the samples.
    nan_columns: tuple[str, ...] = ()  # Arrow float columns that use NaN and never null.

    @classmethod
    def from_inputs(cls, X: Inputs) -> Self:
        """Read the format of `X`."""
        schema, nan_columns = FeatureSchema.from_table(X), []
        if schema.library not in ("numpy", "sparse", "pandas"):
            columns = nw.from_native(X, eager_only=True).iter_columns()
            nan_columns = [c.name for c in columns if c.dtype.is_float() and not c.null_count()]
        return cls(schema, copy_rows(X, slice(0)), tuple(nan_columns))

    def convert_samples(self, X: Any, table: Table) -> Inputs:
        """Return real samples in this format. `table` holds the schema's columns of `X`."""
        library, names = get_library(X), self.schema.names
        if library != get_library(self.template) or library in ("numpy", "pandas"):
            return self.convert_table(table)
        if names is None:
            return X if tuple(X.shape) == table.shape else self.convert_table(table)
        if library == "anndata":
            return X if list(X.var_names) == names else copy_rows(X)[:, names]
        return _select_columns(names, X)

    def convert_table(self, table: Table) -> Inputs:
        """Convert a pandas table or an array with the schema's columns to this format."""
        template = self.template
        match get_library(template):
            case "numpy" | "pandas":
                return table
            case "sparse":
                return type(template)(table)
            case "torch":
                import torch

                dtype = template.dtype if template.is_floating_point() else None
                return torch.tensor(
                    np.ascontiguousarray(table), dtype=dtype, device=template.device
                )
            case "anndata":
                values = np.asarray(table)
                values = type(template.X)(values) if sparse.issparse(template.X) else values
                return type(template)(values, var=template.var)
        frame = nw.from_native(self.schema.restore_type(table), eager_only=True)
        for name, dtype in nw.from_native(template, eager_only=True).schema.items():
            column = frame[name]
            if column.dtype != dtype:
                if column.dtype.is_float() and dtype.is_integer():
                    column = column.round()
                column = (column.cast(nw.String) if dtype == nw.Enum else column).cast(dtype)
            frame = frame.with_columns(
                column.fill_null(np.nan) if name in self.nan_columns else column
            )
        return frame.to_native()


@dataclass(frozen=True, eq=False)
class InputAdapter:
    """Calls `function` on `convert(X)`."""

    function: Callable[[Any], Any]
    convert: Callable[[Inputs], Any]

    def __call__(self, X: Inputs) -> Any:
        return self.function(self.convert(X))


@dataclass(frozen=True, eq=False)
class TorchAdapter:
    """Calls a torch module in eval mode. A `dtype` or `device` of None keeps that of the input."""

    module: "torch.nn.Module"
    dtype: "torch.dtype | None" = None
    device: "torch.device | None" = None
    static_batch_size: int | None = None  # Of an exported graph. Smaller batches are padded.

    def __call__(self, X: Inputs) -> Any:
        import torch

        with torch.no_grad():
            return self.forward(self.convert(X))

    def convert(self, X: Inputs) -> "torch.Tensor":
        """Convert `X` to a tensor that the module accepts."""
        import torch

        if not torch.is_tensor(X):
            array = np.asarray(as_table(X))
            X = torch.tensor(np.ascontiguousarray(array, float if array.dtype == object else None))
        return X.to(device=self.device, dtype=self.dtype)

    def forward(self, inputs: "torch.Tensor") -> Any:
        """Return the module's output tensor, or a dict of its output tensors."""
        import torch

        row_count = len(inputs)
        if self.static_batch_size:
            inputs = inputs[torch.arange(self.static_batch_size) % row_count]
        with use_eval_mode(self.module):
            output = self.module(inputs)
        rows = slice(row_count if self.static_batch_size else None)
        if not isinstance(output, Mapping | tuple | list):
            return output[rows] if self.static_batch_size else output
        items = output.items() if isinstance(output, Mapping) else enumerate(output)
        return {key: part[rows] for key, part in items if torch.is_tensor(part) and part.ndim}


@contextmanager
def use_eval_mode(module: "torch.nn.Module") -> Iterator[None]:
    """Put `module` in eval mode, then restore its modes, attributes and merged weights."""
    with _EVAL_MODE_LOCK:
        yield from _switch_modes(module)


def _switch_modes(module: "torch.nn.Module") -> Iterator[None]:
    import torch

    states = {part: dict(vars(part)) for part in module.modules()}
    modes = {part: getattr(part, "training", False) for part in states}  # Frozen: no attribute.
    # An overridden train() may merge weights, as LoRA does, and unmerging them is inexact.
    weights = [
        (parameter, parameter.detach().clone())
        for part, is_training in modes.items()
        if is_training and type(part).train is not torch.nn.Module.train
        for parameter in part.parameters(recurse=False)
    ]

    def set_modes(targets: Mapping["torch.nn.Module", bool]) -> None:
        for part, is_training in targets.items():
            if getattr(part, "training", False) != is_training:
                with suppress(NotImplementedError):  # An exported graph has one mode.
                    part.train(is_training)

    try:
        set_modes(dict.fromkeys(modes, False))
        yield
    finally:
        set_modes(modes)
        for parameter, value in weights:
            parameter.data.copy_(value)
        for part, state in states.items():
            for name in vars(part).keys() - state.keys():
                del vars(part)[name]
            vars(part).update(state)


def is_torch_module(model: object) -> bool:
    """Return whether `model` is a torch module, without importing torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def get_static_batch_size(model: object) -> int | None:
    """Return the only batch size that a `torch.export` module accepts, if it has one."""
    if is_torch_module(model) and isinstance(model, sys.modules["torch"].fx.GraphModule):
        for node in model.graph.find_nodes(op="placeholder"):
            if "val" in node.meta and isinstance(size := node.meta["val"].shape[0], int):
                return size
    return None


def adapt_input(
    function: Any, probe: Inputs, tensor_format: tuple[str, str] | None = None
) -> tuple[InputAdapter | TorchAdapter, Any]:
    """Return the first adapter under which `function` accepts `probe`, and its output.

    The user's own format comes first. Any other holds the same values, and is used only if
    `function` raises. If all fail, the exception of `function` propagates. `tensor_format` is the
    dtype and device of the tensor from which `probe` was converted, if any.
    """
    adapters: list[InputAdapter | TorchAdapter] = [*_list_adapters(function, probe)]
    if tensor_format is not None:
        adapters.append(InputAdapter(function, partial(_convert_to_tensor, *tensor_format)))
    errors = []
    for adapter in adapters:
        try:
            return adapter, adapter(copy_rows(probe))
        except Exception as error:
            errors.append(error)
    raise errors[-1 if is_torch_module(function) else 0]


def _list_adapters(function: Any, X: Inputs) -> list[InputAdapter] | list[TorchAdapter]:
    library, schema = get_library(X), FeatureSchema.from_table(X)
    if is_torch_module(function):
        import torch

        tensors = (*function.parameters(), *function.buffers(), torch.empty(0))
        weight = next(tensor for tensor in tensors if tensor.is_floating_point())
        formats = [(None, None)] * (library == "torch")
        formats += [
            (None, weight.device),
            (weight.dtype, weight.device if weight.numel() else None),
        ]
        return [TorchAdapter(function, *each, get_static_batch_size(function)) for each in formats]

    model = getattr(function, "__self__", function)
    fitted_names = _read_fitted_names(model)
    converters: list[Callable[[Inputs], Any]] = [_return_unchanged]
    if library in ("sparse", "torch"):
        converters.append(as_table)
    if fitted_names and schema.names is not None:
        names = get_fitted_names(model, schema.names)
        converters = [as_table if library == "anndata" else _return_unchanged]
        if names != schema.names:
            converters = [partial(_select_columns, names)]
    elif fitted_names and library != "sparse" and schema.shape == (len(fitted_names),):
        converters = [FeatureSchema(fitted_names, schema.shape, "pandas").select_columns]
    elif schema.names is not None:
        # scikit-learn warns about column names that it did not see in `fit`.
        has_names = any(isinstance(name, str) for name in schema.names)
        if has_names and hasattr(model, "n_features_in_"):
            converters.insert(0, _convert_to_array)
        elif library == "anndata":
            converters.insert(0, as_table)
        if library == "anndata" and sparse.issparse(X.X):  # XGBoost reads absent entries as NaN.
            converters.insert(0, _get_matrix)
    return [InputAdapter(function, convert) for convert in converters]


def get_fitted_names(model: object, columns: list[Any]) -> list[Any]:
    """Return the `columns` that `model` was fitted on, in its order. Empty if it has no names.

    Raise if a fitted column is absent while another is unknown, since LightGBM ignores names.
    """
    fitted_names = _read_fitted_names(model)
    # LightGBM converts names to strings, with underscores for spaces.
    lookup = {str(name).replace(" ", "_"): name for name in columns} | {n: n for n in columns}
    names = [lookup[name] for name in fitted_names if name in lookup]
    unknown = set(columns) - set(names)
    for name in fitted_names:
        if name not in lookup and unknown:
            raise InputError(
                f"X lacks the column {name!r}, on which the model was fitted."
                f"{format_suggestion(name, sorted(unknown, key=str))}"
            )
    return names


def _read_fitted_names(model: Any) -> list[Any]:
    """Read the column names from an estimator, or from a LightGBM or XGBoost booster."""
    model = getattr(model, "__self__", model)
    names = getattr(model, "feature_names_in_", getattr(model, "feature_names", None))
    if callable(getattr(model, "feature_name", None)):
        names = model.feature_name()
    names = [] if names is None else np.asarray(names, object).tolist()
    return [] if names == [f"Column_{i}" for i in range(len(names))] else names


def _select_columns(names: list[Any], X: Inputs) -> Inputs:
    if get_library(X) in ("pandas", "anndata"):
        return pd.DataFrame(as_table(X))[names]
    return nw.from_native(X, eager_only=True).select(names).to_native()


def _return_unchanged(X: Inputs) -> Inputs:
    return X


def _convert_to_array(X: Inputs) -> np.ndarray:
    return np.asarray(as_table(X))


def _convert_to_tensor(dtype: str, device: str, X: np.ndarray) -> "torch.Tensor":
    import torch

    return torch.tensor(X, dtype=getattr(torch, dtype), device=device)


def _get_matrix(annotated: Inputs) -> Inputs:
    return annotated.X
