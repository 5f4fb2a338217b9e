"""Feature spaces, in which a map is fitted and its model is evaluated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from planewise.features.encoder import TableEncoder
from planewise.features.previews import as_previews
from planewise.models import (
    BatchStream,
    ClassifierAdapter,
    InputFormat,
    Inputs,
    Predictions,
    adapt_classifier,
    as_labels,
    collect_samples,
    copy_rows,
    get_fitted_names,
    validate_labels,
)
from planewise.parallel import show_elapsed_time
from planewise.tables import FeatureSchema, get_index
from planewise.validation import InputError

BATCH_VALUES = 1 << 20  # Features per call of the model, if no batch_size is given.
MAX_DEFAULT_BATCH_SIZE = 8192


@dataclass(frozen=True, eq=False)
class Samples:
    """A private copy of real samples as the classifier takes them, with labels and predictions.

    `previews` is None, an object array of strings, or uint8 thumbnails of shape (n_samples, height,
    width, 1 or 3) with at most 48 pixels a side.
    """

    inputs: Inputs
    labels: np.ndarray | None
    predictions: Predictions
    previews: np.ndarray | None = None
    source: BatchStream | None = None  # Of a hidden layer's inputs, for a pass of another network.

    def __len__(self) -> int:
        return len(self.predictions.class_indices)

    @property
    def index(self) -> pd.Index | None:
        """The row labels of a pandas table or an AnnData."""
        return get_index(self.inputs)

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return a copy of `rows`."""
        labels = None if self.labels is None else self.labels[rows]
        previews = None if self.previews is None else self.previews[rows]
        predictions = self.predictions.select_rows(rows)
        return type(self)(copy_rows(self.inputs, rows), labels, predictions, previews)

    def with_previews(self, samples: Any) -> Self:
        """Return a copy that shows the texts or images in `samples`, unless that is None."""
        if samples is None:
            return self
        return replace(self, previews=as_previews(samples, self.inputs, len(self)))


class FeatureSpace(Protocol):
    """A classifier as a function of a matrix of features, which is all that map algorithms use.

    *Inputs* are what `classifier` takes: the user's samples in `InputSpace`, or the activations of
    a layer if `classifier` is the remainder of a network.
    """

    classifier: ClassifierAdapter

    @property
    def feature_count(self) -> int:
        """The width of the feature matrix."""

    def read_inputs(self, X: Any) -> Inputs:
        """Convert a user's samples to inputs, which may share memory with `X`."""

    def transform(self, inputs: Inputs) -> np.ndarray:
        """Convert `inputs` to a new matrix of shape (n_samples, feature_count)."""

    def synthesize_inputs(self, features: np.ndarray) -> Inputs:
        """Convert `features` to inputs."""

    def with_model(
        self, model: Any, samples: Samples, **options: Any
    ) -> tuple["FeatureSpace", Samples]:
        """Return the space of another `model`, and `samples` with that model's predictions."""

    def compute_jacobian(
        self, features: np.ndarray, class_indices: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the `count` smallest leads of `class_indices` and their gradients, or None."""
        return None

    def get_affine_logits(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """Return the logits as a function of features if that is affine, else None."""
        return None

    def read_samples(self, X: Any, y: Any = None) -> Samples:
        """Copy and predict a user's samples."""
        X, y = collect_samples(X, y)
        inputs = copy_rows(self.read_inputs(X))
        labels = as_labels(y, inputs, X)
        if labels is not None:
            validate_labels(self.classifier.classes, labels)
        return Samples(inputs, labels, self.classifier.predict(inputs))

    def predict_samples(self, samples: Samples) -> Samples:
        """Return `samples`, which another model's space has read, with this model's predictions."""
        return replace(samples, predictions=self.classifier.predict(samples.inputs))

    def predict(self, features: np.ndarray) -> Predictions:
        """Return the predictions for `features`, with margins."""

        def predict_rows(rows: slice) -> Predictions:
            return self.classifier.predict_batch(self.synthesize_inputs(features[rows]))

        return Predictions.concatenate(self.classifier.map_batches(predict_rows, len(features)))

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        """Return the probabilities of `features`, of shape (n_samples, n_classes)."""

        def predict_rows(rows: slice) -> np.ndarray:
            return self.classifier.predict_proba_batch(self.synthesize_inputs(features[rows]))

        return np.concatenate(self.classifier.map_batches(predict_rows, len(features)))

    def classify(self, features: np.ndarray) -> np.ndarray:
        """Return the class index of each row of `features`."""
        return self.classifier.classify(features, self.synthesize_inputs)[0]


@dataclass(frozen=True, eq=False)
class InputSpace(FeatureSpace):
    """The space of a model's own inputs: an encoded table, or a flattened tensor with one scale."""

    classifier: ClassifierAdapter
    encoder: TableEncoder
    input_format: InputFormat

    @classmethod
    def from_model(
        cls, model: Any, X: Any, y: Any, scaling: str, **options: Any
    ) -> tuple[Self, Samples]:
        """Fit the space to `X` and predict `X`. `options` are those of `adapt_classifier`."""
        column_order = get_fitted_names(model, FeatureSchema.from_table(X).names or [])
        with show_elapsed_time("Fitting the encoder"):
            encoder = TableEncoder.from_table(X, scaling, column_order=column_order)
        inputs = copy_rows(X)
        classifier, predictions = _adapt_model(model, inputs, y, encoder, **options)
        space = cls(classifier, encoder, InputFormat.from_inputs(inputs))
        return space, Samples(inputs, as_labels(y, inputs), predictions)

    @property
    def feature_count(self) -> int:
        return len(self.encoder.names)

    def read_inputs(self, X: Any) -> Inputs:
        X = collect_samples(X, None)[0]
        return self.input_format.convert_samples(X, self.encoder.select_columns(X))

    def transform(self, inputs: Inputs) -> np.ndarray:
        return self.encoder.encode(inputs)

    def synthesize_inputs(self, features: np.ndarray) -> Inputs:
        return self.input_format.convert_table(self.encoder.decode(features))

    def with_model(self, model: Any, samples: Samples, **options: Any) -> tuple[Self, Samples]:
        options["categories"] = self.classifier.classes
        classifier, predictions = _adapt_model(
            model, samples.inputs, samples.labels, self.encoder, **options
        )
        return replace(self, classifier=classifier), replace(samples, predictions=predictions)

    def compute_jacobian(
        self, features: np.ndarray, class_indices: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        if self.encoder.levels:
            return None
        inputs = self.synthesize_inputs(features)
        if (result := self.classifier.compute_lead_gradients(inputs, class_indices, count)) is None:
            return None
        leads, gradients = result
        numeric = slice(len(self.encoder.numeric_names))
        derivatives = self.encoder.scale.compute_derivatives(features[:, numeric])
        jacobian = np.zeros((*leads.shape, self.feature_count))
        jacobian[..., numeric] = gradients * derivatives[:, None]
        return leads, np.nan_to_num(jacobian)

    def get_affine_logits(self) -> Callable[[np.ndarray], np.ndarray] | None:
        return (
            self._compute_logits if self.encoder.is_affine and self.classifier.is_linear else None
        )

    def _compute_logits(self, features: np.ndarray) -> np.ndarray:
        return self.classifier.compute_decision_values(self.synthesize_inputs(features))


def require_input_space(space: FeatureSpace, operation: str) -> InputSpace:
    """Return `space` if its features decode to a user's samples, as `operation` requires."""
    if not isinstance(space, InputSpace):
        raise InputError(f"{operation} requires a map with `feature_layer='input'`.")
    return space


def get_batch_size(batch_size: int | None, feature_count: int) -> int:
    """Return `batch_size`, or the default for samples of `feature_count` features."""
    default = int(np.clip(BATCH_VALUES // feature_count, 1, MAX_DEFAULT_BATCH_SIZE))
    return default if batch_size is None else batch_size


def _adapt_model(
    model: Any,
    inputs: Inputs,
    y: Any,
    encoder: TableEncoder,
    batch_size: int | None,
    **options: Any,
) -> tuple[ClassifierAdapter, Predictions]:
    batch_size = get_batch_size(batch_size, len(encoder.names))
    return adapt_classifier(model, inputs, y, batch_size=batch_size, **options)
