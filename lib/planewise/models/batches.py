"""Streaming of tensors, tables, texts, tokenizer outputs, Datasets and DataLoaders in batches."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from planewise.models.adapters import Inputs, copy_rows, count_rows, is_torch_module
from planewise.parallel import make_batch_slices
from planewise.tables import as_table, get_index, get_library
from planewise.validation import InputError, validate_integer

DEFAULT_BATCH_SIZE = 32
LABEL_KEYS = ("labels", "label", "target", "y")
MIN_SENTENCE_WORDS = 4  # Mean count, above which a column that repeats its values is still text.


@dataclass(frozen=True, eq=False)
class Batch:
    """The arguments of one call of a network, with the labels and texts that came with them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any = None
    texts: list[str] | None = None

    @classmethod
    def from_item(cls, item: Any, model: Any) -> Self:
        """Match a tensor, tuple or mapping to the parameters of `model.forward`."""
        signature = _get_signature(model)
        if isinstance(item, Mapping):
            labels = next((item[key] for key in LABEL_KEYS if key in item), None)
            texts = next((list(value) for value in item.values() if _is_text_list(value)), None)
            tensors = {
                key: _as_tensor(value)
                for key, value in item.items()
                if key not in LABEL_KEYS and not _is_text_list(value)
            }
            named = {key: value for key, value in tensors.items() if key in signature.parameters}
            for kwargs in filter(None, [tensors, named]):
                with suppress(TypeError):
                    signature.bind(**kwargs)
                    return cls((), kwargs, labels, texts)
            values = list(tensors.values()) or [texts]
            return cls((tensors if len(values) > 1 else values[0],), {}, labels, texts)
        if _is_text_list(item):
            return cls((list(item),), {}, None, list(item))
        if not isinstance(item, tuple | list):
            return cls((_as_tensor(item),), {})
        # A tuple holds the inputs, then the labels. An optional input has several values a sample.
        count = 1
        for parameter in list(signature.parameters.values())[1 : len(item)]:
            is_matrix = np.prod(np.shape(item[count])[1:]) > 1
            if parameter.kind != parameter.POSITIONAL_OR_KEYWORD or not (
                is_matrix or parameter.default is parameter.empty
            ):
                break
            count += 1
        labels = item[count] if count < len(item) else None
        if count == 1:
            return replace(cls.from_item(item[0], model), labels=labels)
        return cls(tuple(item[:count]), {}, labels)

    @property
    def inputs(self) -> list[Any]:
        """The tensors or lists of texts among the arguments."""
        values = [*self.args, *self.kwargs.values()]
        return [x for v in values for x in (v.values() if isinstance(v, Mapping) else [v])]

    def __len__(self) -> int:
        return len(self.inputs[0])

    def map_inputs(self, function: Any) -> Self:
        """Return the batch with `function` applied to each of `inputs`, without its labels."""

        def apply_function(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: function(part) for key, part in value.items()}
            return function(value)

        return type(self)(tuple(map(apply_function, self.args)), apply_function(self.kwargs))


class BatchStream:
    """Iterates over `X` in batches, in the same order each time. It pickles as None.

    A shuffled DataLoader is read in the order of its dataset, with which `y` and `samples` align.
    """

    def __init__(self, X: Any, batch_size: int | None = None) -> None:
        self.batch_size = None if batch_size is None else validate_integer("batch_size", batch_size)
        self.index, self.texts = get_index(X), read_texts(X)
        self.X: Any = _make_loader(X, self.batch_size) if is_streamed(X) else X
        self._started: Iterator[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @property
    def batch_count(self) -> int | None:
        """The number of batches, if it is known."""
        with suppress(TypeError):
            if is_streamed(self.X):
                return len(self.X)
            X = next(iter(self.X.values())) if isinstance(self.X, Mapping) else self.X
            return len(_make_slices(count_rows(X), self.batch_size))
        return None

    def peek_batch(self, model: Any) -> Batch:
        """Return the first batch, which the next iteration does not load again."""
        items = self._started or self._iterate_items()
        if not (first := list(islice(items, 1))):
            raise InputError("X has no samples. An iterator can be read only once.")
        self._started = chain(first, items)
        return Batch.from_item(first[0], model)

    def iterate_batches(self, model: Any) -> Iterator[Batch]:
        """Yield the batches as arguments of `model`."""
        self.peek_batch(model)
        items, self._started = self._started or iter(()), None
        return (Batch.from_item(item, model) for item in items)

    def _iterate_items(self) -> Iterator[Any]:
        X: Any = self.X if self.texts is None else self.texts
        size = self.batch_size
        if isinstance(X, Mapping):
            X = {k: v if _is_text_list(v) else _as_tensor(v) for k, v in X.items()}
            for rows in _make_slices(len(next(iter(X.values()), ())), size):
                yield {key: value[rows] for key, value in X.items()}
        elif is_streamed(X):
            yield from _iterate_loader(X)
        elif self.texts is not None:
            yield from (X[rows] for rows in _make_slices(len(X), size))
        else:
            is_sliceable = get_library(X) == "torch"  # Avoids a copy: the network gets its own.
            X = as_table(X) if get_library(X) == "numpy" else X
            for rows in _make_slices(count_rows(X), size):
                yield X[rows] if is_sliceable else copy_rows(X, rows)


def is_streamed(X: Any) -> bool:
    """Return whether `X` is a Dataset, a DataLoader, an iterator, or a list of tensor samples."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    if isinstance(X, list) and X and isinstance(X[0], tuple | Mapping):
        return any(map(torch.is_tensor, X[0].values() if isinstance(X[0], Mapping) else X[0]))
    if isinstance(X, list) and X:
        return torch.is_tensor(X[0])
    return isinstance(X, torch.utils.data.Dataset | torch.utils.data.DataLoader | Iterator)


def collect_samples(X: Any, y: Any, model: Any = None) -> tuple[Inputs, Any]:
    """Concatenate a streamed `X` to one tensor. Its own labels replace a `y` of None."""
    has_tensors = isinstance(X, Mapping) and "torch" in map(get_library, X.values())
    if not (isinstance(X, BatchStream) or is_streamed(X) or has_tensors):
        return X, y
    import torch

    stream = X if isinstance(X, BatchStream) else BatchStream(X)
    batches = list(stream.iterate_batches(model))
    tensors = [tensor for batch in batches for tensor in batch.inputs]
    shapes = {getattr(tensor, "shape", (0, None))[1:] for tensor in tensors}
    if len(tensors) > len(batches) or len(shapes) > 1 or not torch.is_tensor(tensors[0]):
        raise InputError(
            "A map of the input requires one tensor of one shape per sample. "
            'Pass `feature_layer="penultimate"`.'
        )
    return torch.cat(tensors), concatenate_labels([b.labels for b in batches]) if y is None else y


def concatenate_labels(batches: list[Any]) -> np.ndarray | None:
    """Join the labels of consecutive batches, or return None if one has none."""
    if any(labels is None for labels in batches):
        return None
    return np.concatenate([as_table(labels, "y") for labels in batches])


def read_texts(X: Any) -> list[str] | None:
    """Return `X` as strings if it is a sequence of them, or one column that holds no categories."""
    if isinstance(X, str):
        return [X]
    if nw.dependencies.is_into_series(X):
        X = X.to_numpy()
    is_column = getattr(X, "shape", ())[1:] == (1,) and get_library(X) not in ("torch", "sparse")
    values = np.asarray(as_table(X))[:, 0] if is_column else X
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "OUT":
        values = values.tolist()
    if not (isinstance(values, list | tuple) and any(isinstance(each, str) for each in values)):
        return None
    texts = [each for each in values if isinstance(each, str)]
    is_repeated = is_column and len(set(texts)) <= len(texts) / 2
    if is_repeated and np.mean([len(text.split()) for text in texts]) < MIN_SENTENCE_WORDS:
        return None
    if len(texts) < len(values) and len(texts) + pd.isna(pd.Series(values)).sum() == len(values):
        row = next(row for row, value in enumerate(values) if not isinstance(value, str))
        raise InputError(f"X has no text in row {row}. Drop such rows.")
    return texts if len(texts) == len(values) else None


def _make_loader(X: Any, batch_size: int | None) -> Iterable[Any]:
    """Return a loader of each sample of `X`, in a fixed order if `X` has indices."""
    import torch
    from torch.utils.data import DataLoader, IterableDataset

    if isinstance(X, Iterator):
        return X
    if not isinstance(X, DataLoader):
        return DataLoader(X, batch_size or DEFAULT_BATCH_SIZE, generator=torch.Generator())
    if X.batch_sampler is None or isinstance(X.dataset, IterableDataset):
        return X
    sampler: Any = X.batch_sampler if X.batch_size is None else [X.sampler]
    with torch.random.fork_rng(devices=[]):
        first, second = ([index for batch in sampler for index in batch] for _ in range(2))
        size = batch_size or X.batch_size or len(next(iter(sampler), [0]))
    options = {name: getattr(X, name) for name in ("num_workers", "collate_fn", "worker_init_fn")}
    indices = first if first == second else sorted(set(map(int, first)))
    return DataLoader(X.dataset, size, sampler=indices, generator=torch.Generator(), **options)


def _iterate_loader(loader: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from loader
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"X cannot be read in batches: {error} A Dataset must return tensors of one shape; "
            "otherwise give it a transform, or pass a DataLoader with a `collate_fn`."
        ) from error


def _make_slices(row_count: int, batch_size: int | None) -> list[slice]:
    return make_batch_slices(row_count, 1, batch_size or DEFAULT_BATCH_SIZE)


def _get_signature(model: Any) -> inspect.Signature:
    with suppress(TypeError, ValueError):  # A traced module has no signature.
        if is_torch_module(model):
            return inspect.signature(model.forward)
    return inspect.Signature()


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)


def _as_tensor(value: Any) -> Any:
    import torch

    if torch.is_tensor(value):
        return value
    try:
        return torch.tensor(np.ascontiguousarray(as_table(value)))
    except (InputError, TypeError) as error:
        raise InputError(
            f"X must hold numbers of one shape, not {type(value).__name__}. Call a tokenizer with "
            '`padding=True, return_tensors="pt"`, and convert images to tensors.'
        ) from error
