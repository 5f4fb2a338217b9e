"""Extraction of a hidden layer's activations, in one pass over the samples."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd

from planewise.features.previews import ThumbnailBuilder, decode_tokens, get_channel_axis
from planewise.models import (
    Batch,
    BatchStream,
    concatenate_labels,
    convert_model_errors,
    is_streamed,
    is_torch_module,
    select_output,
)
from planewise.parallel import show_progress
from planewise.tables import FeatureSchema, as_matrix, as_table
from planewise.validation import InputError, validate_choice

if TYPE_CHECKING:
    import torch

    from planewise.models.network import Head, Layer, Network

EXAMPLE_COUNT = 4  # Samples on which other layers are tested, after one is refused.


@dataclass(frozen=True, eq=False)
class Extraction:
    """The activations of some samples, with the labels and previews that their source held."""

    activations: np.ndarray
    labels: np.ndarray | None
    previews: np.ndarray | None


class Extractor(Protocol):
    """The part of a model before a hidden layer."""

    @property
    def layer_name(self) -> str:
        """The value of `feature_layer` that selects the layer."""

    def open_stream(self, X: Any) -> BatchStream:
        """Wrap a user's samples, or one sample."""

    def extract_samples(self, stream: BatchStream) -> Extraction:
        """Compute all activations, and verify that the head reproduces the model on them."""

    def extract_first_batch(self, stream: BatchStream) -> np.ndarray:
        """Compute the activations of the first samples."""


@dataclass(eq=False)
class NetworkExtractor:
    """Runs a torch module up to `layer`. The first pass selects `output_key` and `head`."""

    network: Network
    layer: Layer
    schema: FeatureSchema | None  # Of a table with column names.
    batch_size: int | None
    known_labels: Any  # Their number identifies the class scores among several outputs.
    output_key: Any = None
    head: Head | None = None

    @property
    def layer_name(self) -> str:
        return self.layer.name

    def open_stream(self, X: Any) -> BatchStream:
        sample_shape = getattr(self.network.example.inputs[0], "shape", [0, None])[1:]
        if self.schema is not None and not is_streamed(X):
            X = self.schema.select_columns(X)
        elif getattr(X, "shape", None) == sample_shape:
            X = X[None]
        return BatchStream(X, self.batch_size)

    def extract_first_batch(self, stream: BatchStream) -> np.ndarray:
        from planewise.models.network import as_array

        batch = stream.peek_batch(self.network.module)
        return as_array(self.network.capture_layers(batch, [self.layer])[0][0])

    def extract_samples(self, stream: BatchStream) -> Extraction:
        import torch

        from planewise.models.network import as_array, select_sample

        parts, scores, label_batches, builder = [], [], [], ThumbnailBuilder()
        texts: list[str] = decode_tokens(stream.X)
        examples: list[Batch] = []
        batches = stream.iterate_batches(self.network.module)
        for batch in show_progress(batches, "Running the network", stream.batch_count):
            moved = self.network.move_batch(batch)  # Thumbnails are also faster on a GPU.
            [activation], outputs = self.network.capture_layers(moved, [self.layer])
            parts.append(as_array(activation))
            scores.append(_select_score_candidates(outputs, len(batch)))
            label_batches.append(batch.labels)
            texts += batch.texts or []
            if get_channel_axis(getattr(batch.inputs[0], "shape", ())):
                builder.add_images(moved.inputs[0])
            rows = range(min(len(batch), EXAMPLE_COUNT - len(examples)))
            examples += [select_sample(batch, row) for row in rows]
        activations = _concatenate_activations(parts, self.layer_name)
        outputs = {key: torch.cat([each[key] for each in scores]) for key in scores[0]}
        labels = concatenate_labels(label_batches)

        heads = [self.head]
        if self.head is None:
            known = labels if self.known_labels is None else np.ravel(as_table(self.known_labels))
            self.output_key, self.known_labels = "logits", None
            if "logits" not in outputs:
                self.output_key = select_output(outputs, len(activations), known)
            heads = [*self.network.list_heads(self.layer, activation, self.output_key)]
        expected, size = outputs[self.output_key], len(parts[0])
        head = next(
            (h for h in heads if h and h.matches_outputs(activations, expected, size)), None
        )
        if head is None:
            names = self.network.suggest_layers(self.layer, examples, self.output_key)
            raise InputError(
                f"The network's output is not a function of the layer {self.layer_name!r} alone: "
                "a skip connection, a second input or randomness bypasses it. These values of "
                f"`feature_layer` work: {', '.join(map(repr, names)) or 'none'}."
            )
        self.head = head
        previews = np.array(texts, object) if len(texts) == len(activations) else None
        previews = builder.build_thumbnails() if builder.batches else previews
        return Extraction(activations, labels, previews)


@dataclass(frozen=True, eq=False)
class PipelineExtractor:
    """Runs the transformers of a scikit-learn pipeline that takes texts."""

    pipeline: Any
    schema: FeatureSchema | None  # Of a table with one column of texts.
    layer_name: str = "penultimate"

    @property
    def head(self) -> Any:
        """The final estimator."""
        return self.pipeline[-1]

    def open_stream(self, X: Any) -> BatchStream:
        stream = BatchStream(X)
        if stream.texts is None and self.schema is not None:
            stream.texts = np.ravel(self.schema.select_columns(X)).tolist()
        if stream.texts is None:
            raise InputError(f"X must be a sequence of texts, not {type(X).__name__}.")
        return stream

    def extract_first_batch(self, stream: BatchStream) -> np.ndarray:
        return as_matrix(self._transform_texts((stream.texts or [])[:EXAMPLE_COUNT]))

    def extract_samples(self, stream: BatchStream) -> Extraction:
        features = self._transform_texts(stream.texts or [])
        activations = as_matrix(features, "The input of the pipeline's last step")
        with convert_model_errors("The last step must accept a dense matrix."):
            if not np.array_equal(self.head.predict(features), self.head.predict(activations)):
                raise InputError(
                    "The pipeline's last step predicts differently on a dense matrix. Pass "
                    "`model[-1]`, `model[:-1].transform(texts)` as X, and `samples=texts`."
                )
        return Extraction(activations, None, np.array(stream.texts, object))

    def _transform_texts(self, texts: list[str]) -> Any:
        names = getattr(self.pipeline, "feature_names_in_", None)
        with convert_model_errors("It must accept a list of texts, or a table of one column."):
            X = list(texts) if names is None else pd.DataFrame({names[0]: texts})
            return self.pipeline[:-1].transform(X)


def extract_features(
    network: Any,
    X: Any,
    layers: Any = ("penultimate",),
    *,
    pooling: str | None = None,
    batch_size: int | None = None,
) -> dict[str, np.ndarray]:
    """Compute the activations of several layers in one pass. The network is left unchanged.

    Parameters
    ----------
    network : torch module
    X : tensor, array, Dataset, DataLoader, tokenizer's output, or texts
        A shuffled DataLoader is read in the order of its dataset.
    layers : name or submodule, or a sequence of them, default=("penultimate",)
        A name of `network.named_modules()` selects that module's output; "penultimate", the input
        of the last linear layer; and "input", the samples.
    pooling : {None, "mean"}, default=None
        None flattens each activation. "mean" averages (channels, height, width) to channels, and
        (tokens, width) to width, over the tokens of the `attention_mask`.
    batch_size : int, default=None
        None means that of a DataLoader, and otherwise 32.

    Returns
    -------
    dict of ndarray of shape (n_samples, n_features)
        By name, in the order of `layers`.

    Examples
    --------
    >>> import planewise as pw
    >>> import torch
    >>> from torch import nn
    >>> network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, 2))
    >>> features = pw.extract_features(network, torch.ones(5, 1, 8, 8), ["input", "0"])
    >>> {name: values.shape for name, values in features.items()}
    {'input': (5, 64), '0': (5, 144)}
    """
    from planewise.models.network import Network, as_array

    if not is_torch_module(network):
        raise InputError(f"network must be a torch module, not {type(network).__name__}.")
    validate_choice("pooling", pooling, [None, "mean"])
    stream = BatchStream(X, batch_size)
    traced = Network.from_module(network, stream.peek_batch(network))
    layers = [layers] if isinstance(layers, str) or is_torch_module(layers) else layers
    resolved = [None if each == "input" else traced.find_layer(each) for each in layers]
    hidden = [layer for layer in dict.fromkeys(resolved) if layer is not None]
    parts: dict[Layer | None, list[np.ndarray]] = {layer: [] for layer in resolved}
    batches = stream.iterate_batches(traced.module)
    for batch in show_progress(batches, "Running the network", stream.batch_count):
        tensors = dict(zip(hidden, traced.capture_layers(batch, hidden)[0], strict=True))
        for layer, arrays in parts.items():
            if layer is None and isinstance(batch.inputs[0], list):
                raise InputError('The layer "input" requires tensors, not texts.')
            tensor = batch.inputs[0] if layer is None else tensors[layer]
            arrays.append(as_array(_average_positions(tensor, batch) if pooling else tensor))
    names = {layer: "input" if layer is None else layer.name for layer in parts}
    return {name: _concatenate_activations(parts.pop(key), name) for key, name in names.items()}


def _select_score_candidates(
    outputs: dict[Any, torch.Tensor], row_count: int
) -> dict[Any, torch.Tensor]:
    """Return the outputs that hold one row of floats per sample, on the CPU."""
    candidates = {
        key: value.reshape(row_count, -1).cpu().clone()
        for key, value in outputs.items()
        if value.is_floating_point() and len(value) == row_count and value[0].squeeze().ndim < 2
    }
    if not candidates:
        shapes = [tuple(value.shape) for value in outputs.values()]
        raise InputError(
            f"The model must return one row of class scores per sample; got shapes {shapes}. For "
            "an encoder, fit a classifier on `extract_features`, and map that."
        )
    return candidates


def _average_positions(tensor: torch.Tensor, batch: Batch) -> torch.Tensor:
    tensor = tensor.float()
    if tensor.ndim != 3:
        return tensor.flatten(2).mean(2) if tensor.ndim > 3 else tensor
    mask = batch.kwargs.get("attention_mask")
    if mask is None or mask.shape != tensor.shape[:2]:
        return tensor.mean(1)
    weights = mask.to(tensor)[..., None]
    return (tensor * weights).sum(1) / weights.sum(1).clamp(min=1)


def _concatenate_activations(parts: list[np.ndarray], name: str) -> np.ndarray:
    if len(widths := {part.shape[1] for part in parts}) > 1:
        raise InputError(
            f"The layer {name!r} has {min(widths)} to {max(widths)} values per sample. Pad all "
            'samples to one size, or use "penultimate", or `pooling="mean"` in `extract_features`.'
        )
    return as_matrix(np.concatenate(parts), f"The layer {name!r}")
