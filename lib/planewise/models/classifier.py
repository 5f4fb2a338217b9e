"""The classifier adapter: one prediction interface for estimators, torch modules and functions."""

import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from planewise.models.adapters import InputAdapter, Inputs, TorchAdapter, copy_rows, count_rows
from planewise.parallel import make_batch_slices, map_in_threads, show_progress
from planewise.tables import as_table
from planewise.validation import InputError

REAL_HINT = "It must accept X as it is given here."
SYNTHETIC_HINT = (
    "The input was a batch of synthetic samples. If the model accepts only certain values in a "
    "column, give that column the dtype `category`, or wrap the model in a function that rounds it."
)


@dataclass(frozen=True, eq=False)
class Predictions:
    """A model's output for some samples.

    Attributes
    ----------
    class_indices : ndarray of shape (n_samples,)
        The index of each predicted class.
    probabilities : ndarray of shape (n_samples, n_classes)
    scores : ndarray of shape (n_samples, n_classes)
        Scores in the unit of margins. Two classes tie at the model's decision threshold.
    is_logarithmic : bool
        Whether `scores` are log-probabilities or decision values, as opposed to probabilities.
    """

    class_indices: np.ndarray
    probabilities: np.ndarray
    scores: np.ndarray
    is_logarithmic: bool

    @classmethod
    def concatenate(cls, batches: list[Self]) -> Self:
        """Join the predictions of consecutive `batches`."""
        arrays = zip(*((b.class_indices, b.probabilities, b.scores) for b in batches), strict=True)
        class_indices, probabilities, scores = map(np.concatenate, arrays)
        return cls(class_indices, probabilities, scores, batches[0].is_logarithmic)

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        """Return the predictions for `rows`."""
        arrays = self.class_indices[rows], self.probabilities[rows], self.scores[rows]
        return type(self)(*arrays, self.is_logarithmic)

    def get_probabilities(self, class_indices: np.ndarray) -> np.ndarray:
        """Return the probability of one class per sample."""
        return self.probabilities[np.arange(len(class_indices)), class_indices]

    def compute_leads(self, class_indices: np.ndarray) -> np.ndarray:
        """Return the score of one class per sample, minus the highest score of another."""
        assumed, rows = replace(self, class_indices=class_indices), np.arange(len(class_indices))
        return self.scores[rows, class_indices] - self.scores[rows, assumed.runner_up_indices]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of the predicted class."""
        return self.get_probabilities(self.class_indices)

    @cached_property
    def runner_up_indices(self) -> np.ndarray:
        """The index of the highest-scoring other class."""
        scores = self.scores.copy()
        scores[np.arange(len(scores)), self.class_indices] = -np.inf
        return scores.argmax(axis=1)

    @property
    def has_runner_up(self) -> np.ndarray:
        """False where several other classes tie at probability zero."""
        scores = self.scores[np.arange(len(self.scores)), self.runner_up_indices]
        is_distinct = (self.scores.shape[1] == 2) | (scores > self.scores.min(axis=1))
        return is_distinct | (self.get_probabilities(self.runner_up_indices) > 0)

    @cached_property
    def margins(self) -> np.ndarray:
        """The lead of the predicted class. Zero where `predict` overrules the scores."""
        return np.maximum(self.compute_leads(self.class_indices), 0)


@dataclass(frozen=True, eq=False)
class ClassifierAdapter:
    """A user's classifier, with its input format, class order, output type and threshold."""

    batch_size: int
    output_type: str  # Of `score_function`: "probabilities", "logits", "scores" or "labels".
    score_function: InputAdapter | TorchAdapter | None
    label_function: InputAdapter | TorchAdapter | None = None  # None: the highest output decides.
    decision_function: InputAdapter | None = None  # Beside `predict_proba`, for margins.
    output_key: Any = None  # Selects the scores among several outputs.
    is_thread_safe: bool = False
    is_linear: bool = False  # Whether the logits are an affine function of the inputs.
    classes: np.ndarray = field(default_factory=lambda: np.empty(0))
    label_values: np.ndarray = field(default_factory=lambda: np.empty(0))  # Of `label_function`.
    margin_unit: str = "log-probability"  # Or "probability", or "decision".
    threshold: float = 0.0  # The lead of the second of two classes where the decision changes.
    probability_floor: np.ndarray | float = 0.0  # Replaces a probability that rounds to zero.
    saturation_limit: float = 0.0  # Below this, a probability 1 - p has too few significant digits.

    @property
    def has_probabilities(self) -> bool:
        """Whether the model defines probabilities, and not only uncalibrated scores or labels."""
        return self.output_type in ("probabilities", "logits")

    def map_batches[R](self, function: Callable[[slice], R], row_count: int) -> list[R]:
        """Apply `function` to each batch of `row_count` rows, in threads if the model allows."""
        batches = make_batch_slices(row_count, 1, self.batch_size)
        if self.is_thread_safe or len(batches) == 1:
            return map_in_threads(function, batches, "Evaluating the model")
        return [function(rows) for rows in show_progress(batches, "Evaluating the model")]

    def predict(self, X: Inputs) -> Predictions:
        """Predict real samples. The model receives copies of `X`."""
        return Predictions.concatenate(
            self.map_batches(
                lambda rows: self.predict_batch(copy_rows(X, rows), REAL_HINT), count_rows(X)
            )
        )

    def predict_batch(self, X: Inputs, hint: str = SYNTHETIC_HINT) -> Predictions:
        """Predict one batch, with margins. The model may overwrite `X`."""
        original = X if self.decision_function is None else copy_rows(X)
        return self.build_predictions(
            original, *self.parse_outputs(*self.call_model(X, hint), hint)
        )

    def predict_proba_batch(self, X: Inputs) -> np.ndarray:
        """Return the probabilities of one batch. The model may overwrite `X`."""
        scorer = self if self.score_function is None else replace(self, label_function=None)
        return self._compute_probabilities(self.parse_outputs(*scorer.call_model(X))[1])

    def classify(
        self, points: np.ndarray, synthesize: Callable[[np.ndarray], Inputs]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the class index and the confidence of `synthesize(points)`, batch by batch."""

        def classify_rows(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            indices, outputs = self.parse_outputs(*self.call_model(synthesize(points[rows])))
            return indices, self._compute_probabilities(outputs)[np.arange(len(indices)), indices]

        class_indices, confidence = zip(*self.map_batches(classify_rows, len(points)), strict=True)
        return np.concatenate(class_indices), np.concatenate(confidence)

    def compute_decision_values(self, X: Inputs) -> np.ndarray:
        """Return the output of `decision_function` for one batch, with one column per class."""
        return expand_binary(_call_function(self.decision_function, X, REAL_HINT), "scores")

    def compute_lead_gradients(
        self, X: Inputs, class_indices: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the `count` smallest log-probability leads of `class_indices`, and gradients.

        The shapes are (n_samples, count) and (n_samples, count, n_values). Return None unless the
        model is a differentiable torch module.
        """
        if not isinstance(self.score_function, TorchAdapter):
            return None
        import torch

        try:
            with torch.inference_mode(False), torch.enable_grad():
                inputs = self.score_function.convert(X).clone().requires_grad_()
                scores = self.score_function.forward(inputs.clone())
                scores = scores if self.output_key is None else scores[self.output_key]
                scores = scores.reshape(len(inputs), -1)
                is_probability = self.output_type == "probabilities"
                if scores.shape[1] == 1:
                    scores = torch.hstack([1 - scores if is_probability else 0 * scores, scores])
                scores = torch.log(scores + 1e-30) if is_probability else scores
                indices = torch.tensor(class_indices, device=scores.device)[:, None]
                leads = (scores.gather(1, indices) - scores).scatter(1, indices, np.inf)
                leads = leads.topk(min(count, scores.shape[1] - 1), largest=False).values
                gradients = [
                    torch.autograd.grad(lead.sum(), inputs, retain_graph=True)[0].flatten(1)
                    for lead in leads.T
                ]
        except RuntimeError:  # The module takes integers, detaches its input, or calls NumPy.
            return None
        return np.asarray(as_table(leads), float), np.stack(list(map(as_table, gradients)), 1)

    def call_model(self, X: Inputs, hint: str = SYNTHETIC_HINT) -> tuple[Any, Any]:
        """Return the raw labels and the raw outputs of one batch. Either may be None."""
        labels = outputs = None
        if self.label_function is not None:
            inputs = X if self.score_function is None else copy_rows(X)
            labels = _call_function(self.label_function, inputs, hint, self.output_key)[:, 0]
        if self.score_function is not None:
            outputs = _call_function(self.score_function, X, hint, self.output_key)
        return labels, outputs

    def parse_outputs(
        self, labels: Any, outputs: Any, hint: str = SYNTHETIC_HINT
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return class indices, and finite outputs with one column per class."""
        if labels is not None:
            class_indices = pd.Index(self.label_values).get_indexer(labels)
            if (class_indices < 0).any():
                raise InputError(
                    f"The model predicted {labels[class_indices.argmin()]!r}, which is not among "
                    f"its classes {self.classes.tolist()[:20]}. Pass `classes=`."
                )
        if outputs is None:
            return class_indices, np.eye(len(self.classes))[class_indices]
        outputs = expand_binary(outputs, self.output_type)
        if not np.isfinite(outputs).all():  # A log-probability of -inf is valid.
            lowest = outputs.max(axis=1, keepdims=True) + np.log(np.finfo(float).tiny)
            outputs = np.where(np.isneginf(outputs), lowest, outputs)
            if not np.isfinite(outputs).all():
                raise InputError(f"The model returned NaN or infinity. {hint}")
        return (outputs.argmax(axis=1) if labels is None else class_indices), outputs

    def build_predictions(
        self, X: Inputs, class_indices: np.ndarray, outputs: np.ndarray
    ) -> Predictions:
        """Convert the parsed `outputs` for `X` to probabilities, and to scores in `margin_unit`."""
        probabilities, tiny = self._compute_probabilities(outputs), np.finfo(float).tiny
        scores, rows = probabilities.copy(), np.empty(0, int)
        if self.margin_unit == "decision":
            rows = np.arange(len(scores))
        elif self.margin_unit == "log-probability":
            scores = np.log(np.maximum(np.where(scores > 0, scores, self.probability_floor), tiny))
            # The logarithm is inaccurate after an underflow, or after a cancellation in 1 - p.
            is_saturated = probabilities.min(axis=1) < tiny
            if self.output_type in ("logits", "scores"):
                scores[is_saturated] = outputs[is_saturated]
            elif self.decision_function is not None:
                rows = np.flatnonzero(is_saturated | (outputs[:, 0] < self.saturation_limit))
        if len(rows):
            batches = self.map_batches(
                lambda batch: self.compute_decision_values(copy_rows(X, rows[batch])), len(rows)
            )
            scores[rows] = np.concatenate(batches)
        scores[:, 1] -= self.threshold
        return Predictions(class_indices, probabilities, scores, self.margin_unit != "probability")

    def _compute_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        is_unbounded = self.output_type in ("logits", "scores")
        return softmax(outputs, axis=1) if is_unbounded else np.clip(outputs, 0, 1)


def expand_binary(outputs: np.ndarray, output_type: str) -> np.ndarray:
    """Convert to float64. A single column is the output for the second of two classes."""
    outputs = np.asarray(outputs, float)
    if outputs.shape[1] > 1:
        return outputs
    first = 1 - outputs if output_type == "probabilities" else np.zeros_like(outputs)
    return np.hstack([first, outputs])


@contextmanager
def convert_model_errors(hint: str) -> Iterator[None]:
    """Re-raise an exception of the model as an `InputError` that ends with `hint`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = textwrap.shorten(str(error), 300)
        raise InputError(f"The model raised {type(error).__name__}({cause!r}). {hint}") from error


def _call_function(function: Any, X: Inputs, hint: str, key: Any = None) -> np.ndarray:
    """Return a copy of the output of `function`, as a matrix with one row per sample."""
    row_count = count_rows(X)
    with convert_model_errors(hint):
        output = function(X)
        output = np.array(as_table(output if key is None else output[key], "The model's output"))
    is_squeezed = row_count == 1 and output.ndim < 2
    if not is_squeezed and (output.shape[:1] != (row_count,) or np.squeeze(output[0]).ndim > 1):
        raise InputError(
            f"The model must return one row of class scores per sample; got shape {output.shape} "
            f"for {row_count} samples."
        )
    return output.reshape(row_count, -1)
