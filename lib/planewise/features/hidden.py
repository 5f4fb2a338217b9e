"""The feature space of a hidden layer, and the choice between it and the input space."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from planewise.features.encoder import SCALINGS
from planewise.features.extraction import Extraction, Extractor, NetworkExtractor, PipelineExtractor
from planewise.features.spaces import FeatureSpace, InputSpace, Samples, get_batch_size
from planewise.models import (
    BatchStream,
    ClassifierAdapter,
    InputAdapter,
    Inputs,
    adapt_classifier,
    as_labels,
    collect_samples,
    is_streamed,
    is_torch_module,
    validate_labels,
)
from planewise.tables import FeatureSchema, align_rows, as_matrix, get_library
from planewise.validation import InputError, validate_choice

if TYPE_CHECKING:
    pass


MAX_INPUT_VALUES = 2000  # Per sample. Above it, `feature_layer="auto"` selects a hidden layer.
TRANSFER_COMPONENTS = 256  # From which one network's features are regressed on another's.
TEXT_ERROR = (
    "Texts cannot be interpolated, so their map needs a hidden layer. Pass a torch module with "
    "its tokenizer's output, a scikit-learn pipeline that takes texts, or a classifier with the "
    "embeddings as X and `samples=texts`."
)


@dataclass(frozen=True, eq=False)
class HiddenSpace(FeatureSpace):
    """The activations of a layer, as (activation - low) / span. `classifier` is the head."""

    classifier: ClassifierAdapter
    extractor: Extractor
    head: Any
    low: np.ndarray
    span: np.ndarray

    @classmethod
    def from_model(
        cls, model: Any, stream: BatchStream, y: Any, layer: Any, scaling: str, **options: Any
    ) -> tuple[Self, Samples]:
        """Split `model` at `layer` in one pass. `options` are those of `adapt_classifier`."""
        validate_choice("scaling", scaling, SCALINGS)
        has_names = get_library(stream.X) not in ("numpy", "torch", "sparse")
        schema = FeatureSchema.from_table(stream.X) if has_names else None
        extractor: NetworkExtractor | PipelineExtractor
        if is_torch_module(model):
            from planewise.models.network import Network

            network = Network.from_module(model, stream.peek_batch(model))
            known = y if options["classes"] is None else options["classes"]
            schema = schema if stream.texts is None else None
            extractor = NetworkExtractor(
                network, network.find_layer(layer), schema, options["batch_size"], known
            )
        elif stream.texts is not None and len(getattr(model, "steps", ())) > 1:
            validate_choice("feature_layer", layer, ["penultimate"])
            extractor = PipelineExtractor(model, schema)
        elif stream.texts is not None:
            raise InputError(TEXT_ERROR)
        else:
            raise InputError(
                f"feature_layer={layer!r} requires a torch module, or a pipeline that takes texts; "
                f"got {type(model).__name__}."
            )
        extraction = extractor.extract_samples(stream)
        activations, inputs = extraction.activations, _attach_index(extraction, stream)
        y = extraction.labels if y is None else align_rows(y, inputs)
        options["batch_size"] = get_batch_size(options["batch_size"], activations.shape[1])
        if options["output_type"] == "auto" and getattr(extractor, "output_key", None) == "logits":
            options["output_type"] = "logits"
        if options["classes"] is None:
            options["classes"] = _read_label_names(model, as_labels(y, activations))
        classifier, predictions = adapt_classifier(extractor.head, activations, y, **options)
        # One span preserves the layer's geometry, and does not amplify units that barely respond.
        low, span = activations.min(axis=0), np.ptp(activations, axis=0)
        span = span if scaling == "minmax" else np.full_like(span, span.max())
        space = cls(classifier, extractor, extractor.head, low, np.where(span > 0, span, 1))
        return space, Samples(
            inputs, as_labels(y, inputs), predictions, extraction.previews, stream
        )

    @property
    def layer_name(self) -> str:
        """The value of `feature_layer` that selects this layer."""
        return self.extractor.layer_name

    @property
    def feature_count(self) -> int:
        return len(self.low)

    def read_inputs(self, X: Any) -> Inputs:
        return self.extractor.extract_samples(self.extractor.open_stream(X)).activations

    def read_samples(self, X: Any, y: Any = None) -> Samples:
        stream = self.extractor.open_stream(X)
        extraction = self.extractor.extract_samples(stream)
        inputs = _attach_index(extraction, stream)
        labels = as_labels(extraction.labels if y is None else y, inputs)
        if labels is not None:
            validate_labels(self.classifier.classes, labels)
        predictions = self.classifier.predict(extraction.activations)
        return Samples(inputs, labels, predictions, extraction.previews, stream)

    def transform(self, inputs: Inputs) -> np.ndarray:
        activations = as_matrix(inputs, "activations")
        if activations.shape[1] != self.feature_count:
            raise InputError(
                f"The layer {self.layer_name!r} has {self.feature_count} values per sample in the "
                f"fit, not {activations.shape[1]}."
            )
        return (activations - self.low) / self.span

    def synthesize_inputs(self, features: np.ndarray) -> Inputs:
        return (features * self.span + self.low).astype(self.low.dtype, copy=False)

    def compute_jacobian(
        self, features: np.ndarray, class_indices: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        inputs = self.synthesize_inputs(features)
        result = self.classifier.compute_lead_gradients(inputs, class_indices, count)
        return None if result is None else (result[0], np.nan_to_num(result[1] * self.span))

    def with_model(
        self, model: Any, samples: Samples, **options: Any
    ) -> tuple[FeatureSpace, Samples]:
        has_layer = is_torch_module(model) and self.layer_name in dict(model.named_modules())
        if not (is_torch_module(model) or hasattr(model, "steps")):
            raise InputError(
                "A map of a hidden layer takes another network or pipeline of the same inputs, "
                f"not {type(model).__name__}."
            )
        other, other_samples = HiddenSpace.from_model(
            model,
            self.reopen_stream(samples),
            samples.labels,
            self.layer_name if has_layer else "penultimate",
            "auto",
            categories=self.classifier.classes,
            **options,
        )
        regression = ActivationRegression.fit(
            *(np.asarray(s.inputs) for s in (samples, other_samples))
        )
        names = ("score_function", "label_function", "decision_function")
        functions: dict[str, Any] = {name: getattr(other.classifier, name) for name in names}
        functions = {k: f and InputAdapter(f, regression) for k, f in functions.items()}
        classifier = replace(other.classifier, is_linear=False, **functions)
        space = TransferredSpace(classifier, self.extractor, self.head, self.low, self.span, other)
        return space, replace(samples, predictions=other_samples.predictions)

    def reopen_stream(self, samples: Samples) -> BatchStream:
        """Return the source of `samples`, after checking that it repeats its first batch."""
        if samples.source is None:
            raise InputError(
                "Another network needs the real samples, which a saved map of a hidden layer does "
                "not hold. Call `with_rows(X, y)` first."
            )
        first = self.extractor.extract_first_batch(samples.source)
        stored = np.asarray(samples.inputs)[: len(first)]
        if first.shape != stored.shape or np.abs(first - stored).max() > 0.02 * self.span.max():
            raise InputError(
                "X or the first network changed after the map was made, or X is random. Pass "
                "samples in a fixed order and without augmentation, and a copy of each checkpoint."
            )
        return samples.source


@dataclass(frozen=True, eq=False)
class TransferredSpace(HiddenSpace):
    """The layer of one network, with the predictions of another.

    Real samples pass through the whole `other` network. A synthetic activation has no input, so the
    other network's head receives the regression of its own activations on that one.
    """

    other: HiddenSpace

    def read_samples(self, X: Any, y: Any = None) -> Samples:
        return self.predict_samples(super().read_samples(X, y))

    def predict_samples(self, samples: Samples) -> Samples:
        activations = self.other.extractor.extract_samples(self.reopen_stream(samples)).activations
        return replace(samples, predictions=self.other.classifier.predict(activations))


@dataclass(frozen=True, eq=False)
class ActivationRegression:
    """A ridge regression between two layers. For equal widths it fits only their difference."""

    predict: Callable[[np.ndarray], np.ndarray]
    is_residual: bool

    @classmethod
    def fit(cls, source: np.ndarray, target: np.ndarray) -> Self:
        """Regress `target` on the principal components of `source`."""
        from sklearn.decomposition import PCA
        from sklearn.linear_model import RidgeCV
        from sklearn.pipeline import make_pipeline

        if len(source) < 5:
            raise InputError(f"Another network needs at least 5 samples, not {len(source)}.")
        is_residual = source.shape == target.shape
        is_residual = is_residual and bool((target - source).var(0).sum() < target.var(0).sum())
        pca = PCA(min(TRANSFER_COMPONENTS, *source.shape), random_state=0)
        alphas = np.logspace(-6, 0, 7) * (len(source) * source.var(axis=0).sum() or 1)
        pipeline = make_pipeline(pca, RidgeCV(alphas)).set_output(transform="default")
        pipeline.fit(source, target - source if is_residual else target)
        return cls(pipeline.predict, is_residual)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        source = np.asarray(inputs)
        target = self.predict(source).reshape(len(source), -1).astype(source.dtype)
        return target + source if self.is_residual else target


def fit_feature_space(
    model: Any, X: Any, y: Any, feature_layer: Any, scaling: str, **options: Any
) -> tuple[FeatureSpace, Samples]:
    """Fit the space that `feature_layer` selects. `options` are those of `adapt_classifier`."""
    stream = BatchStream(X, options["batch_size"])
    if feature_layer == "auto":
        feature_layer = "penultimate" if _needs_hidden_layer(model, stream) else "input"
    if feature_layer != "input":
        return HiddenSpace.from_model(model, stream, y, feature_layer, scaling, **options)
    if stream.texts is not None and np.ndim(X) == 1:
        raise InputError(TEXT_ERROR)
    if is_streamed(X) or (is_torch_module(model) and isinstance(X, Mapping)):
        X, y = collect_samples(stream, y, model)
    return InputSpace.from_model(model, X, y, scaling, **options)


def _needs_hidden_layer(model: Any, stream: BatchStream) -> bool:
    """Return whether samples cannot be interpolated, or are wide and a linear layer exists."""
    if stream.texts is not None or not is_torch_module(model):
        return stream.texts is not None
    from torch import nn

    try:
        first, *others = stream.peek_batch(model).inputs
    except (InputError, TypeError):  # X is not numeric. The input space encodes or refuses it.
        return False
    modules = list(model.modules())
    if others or isinstance(first, list):
        return True
    has_embedding = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in modules)
    has_tokens = has_embedding and not first.is_floating_point()
    is_wide = first[0].numel() > MAX_INPUT_VALUES
    return (has_tokens or is_wide) and any(isinstance(each, nn.Linear) for each in modules)


def _attach_index(extraction: Extraction, stream: BatchStream) -> Inputs:
    """Return the activations, as a table if the samples had a pandas index."""
    if stream.index is None:
        return extraction.activations
    return pd.DataFrame(extraction.activations, stream.index, copy=False)


def _read_label_names(model: Any, labels: np.ndarray | None) -> list[str] | None:
    """Return the label names of a Hugging Face configuration, if `labels` are among them."""
    names = getattr(getattr(model, "config", None), "id2label", None)
    if labels is None or not isinstance(names, Mapping) or not set(labels) <= set(names.values()):
        return None
    return [names[index] for index in sorted(names)]
