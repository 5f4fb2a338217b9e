"""Inspection of a model on real samples: its methods, classes, output type and threshold."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy.special import gammaln, logit, softmax, xlogy

from planewise.models.adapters import (
    InputAdapter,
    Inputs,
    adapt_input,
    copy_rows,
    count_rows,
    get_static_batch_size,
)
from planewise.models.classifier import (
    REAL_HINT,
    ClassifierAdapter,
    Predictions,
    convert_model_errors,
    expand_binary,
)
from planewise.tables import align_rows, as_table, get_library
from planewise.validation import InputError, validate_choice, validate_integer

#: For each `output_type`, the methods of an estimator in order of preference.
ESTIMATOR_METHODS = {
    "auto": ("predict_proba", "decision_function", "predict"),
    "probabilities": ("predict_proba", "decision_function", "predict"),
    "logits": ("decision_function", "predict_proba", "predict"),
    "scores": ("decision_function", "predict_proba", "predict"),
    "labels": ("predict",),
}
#: Estimators whose `predict` is the argmax of `predict_proba`, so that one call gives both.
ARGMAX_ESTIMATORS = {
    "DecisionTreeClassifier",
    "ExtraTreesClassifier",
    "GaussianNB",
    "HistGradientBoostingClassifier",
    "KNeighborsClassifier",
    "LogisticRegression",
    "MLPClassifier",
    "RandomForestClassifier",
}
PROBE_SIZE = 32  # Real samples on which the input format and the output key are determined.
MIN_VOTE_SHARE = 1e-6  # Beside a smaller probability, a zero is rounding and not a vote count.
MIN_ORDER_EVIDENCE = 4  # Log-likelihood ratio. Seven samples that all favor another order reach it.


def adapt_classifier(
    model: Any,
    X: Inputs,
    y: Any = None,
    *,
    classes: Sequence[Any] | None = None,
    output_type: str | None = "auto",
    batch_size: int = 8192,
    categories: Iterable[Any] | None = None,
) -> tuple[ClassifierAdapter, Predictions]:
    """Determine how to call and read `model` from one pass over `X`, and return its predictions.

    The arguments are as for `decision_map`. `categories` replaces those of a Categorical `y`.
    """
    output_type = validate_choice("output_type", output_type or "auto", ESTIMATOR_METHODS)
    batch_size = validate_integer("batch_size", batch_size)
    batch_size = min(batch_size, get_static_batch_size(model) or batch_size)
    labels, model_classes = as_labels(y, X), _read_classes(model)
    names = None if classes is None else _as_index(classes)
    known = labels if names is None else names.to_numpy()
    classifier = _bind_methods(model, X, known, output_type, batch_size)
    batches = classifier.map_batches(
        lambda rows: classifier.call_model(copy_rows(X, rows), REAL_HINT), count_rows(X)
    )
    predicted: Any
    outputs: Any
    predicted, outputs = (
        None if parts[0] is None else np.concatenate(parts) for parts in zip(*batches, strict=True)
    )

    if outputs is None or _has_pairwise_outputs(model, classifier.output_type, outputs, predicted):
        classifier, outputs = replace(classifier, output_type="labels", score_function=None), None
        if model_classes is None:
            model_classes = _list_predicted_classes(predicted, known, is_ordered=names is not None)
        output_count = len(model_classes)
    else:
        output_type = _infer_output_type(outputs, classifier.output_type, model_classes, labels)
        classifier = replace(classifier, output_type=output_type)
        output_count = max(2, outputs.shape[1])
    if model_classes is not None and len(model_classes) != output_count:
        model_classes = None
    if names is not None:
        resolved = _validate_classes(names, output_count, model_classes)
    elif model_classes is not None:
        resolved = model_classes
    else:
        categories = _get_categories(y) if categories is None else categories
        resolved = _infer_classes(output_count, labels, categories)
    label_values = np.arange(output_count) if model_classes is None else model_classes
    if predicted is not None and outputs is not None and predicted.dtype.kind in "iu":
        top = expand_binary(outputs, classifier.output_type).argmax(axis=1)
        if np.sum(top == predicted) > np.sum(label_values[top] == predicted.astype(object)):
            label_values = np.arange(
                output_count
            )  # skorch predicts indices, whatever `classes_` is.

    classifier = replace(classifier, classes=resolved, label_values=label_values)
    is_float = outputs is not None and outputs.dtype.kind == "f"
    epsilon = float(np.finfo(outputs.dtype if is_float else float).eps)
    class_indices, outputs = classifier.parse_outputs(predicted, outputs, REAL_HINT)
    if labels is not None:
        validate_labels(resolved, labels)
        if names is None and model_classes is None:
            _validate_class_order(resolved, class_indices, labels)
    candidates = _list_margin_rules(classifier, _get_final_estimator(model), X, outputs, epsilon)
    return _select_margin_rule(candidates, X, class_indices, outputs)


def _bind_methods(
    model: Any, X: Inputs, labels: np.ndarray | None, output_type: str, batch_size: int
) -> ClassifierAdapter:
    """Select the methods of `model` to call, and their input format."""
    final = _get_final_estimator(model)
    is_sklearn = type(final).__module__.startswith("sklearn.")
    has_classes = _read_classes(model) is not None
    methods = []
    if is_estimator := has_classes and hasattr(model, "predict"):
        methods = [name for name in ESTIMATOR_METHODS[output_type] if hasattr(model, name)]
        function = getattr(model, methods[0])
    elif callable(model):
        function = model
    elif not is_sklearn and hasattr(model, "predict_proba"):
        function = model.predict_proba
    elif hasattr(model, "predict") and not hasattr(model, "fit"):  # An XGBoost or LightGBM booster.
        function = getattr(model, "inplace_predict", model.predict)
    else:
        raise InputError(
            f"{type(model).__name__} is not a fitted classifier with `classes_`, nor a torch "
            "module. Fit it, or pass a function that returns the class probabilities of samples."
        )
    probe = copy_rows(X, slice(min(PROBE_SIZE, batch_size)))
    with convert_model_errors(REAL_HINT):
        adapter, output = adapt_input(function, probe)
    key = select_output(output, count_rows(probe), labels)
    classifier = ClassifierAdapter(
        batch_size, output_type, adapter, output_key=key, is_thread_safe=is_sklearn
    )
    method = methods[0] if methods else getattr(function, "__name__", "") if has_classes else ""
    if output_type == "labels" or method == "predict":
        return replace(classifier, score_function=None, label_function=adapter)
    if method == "decision_function" and output_type == "auto":
        classifier = replace(classifier, output_type="scores")
    if not (is_estimator and isinstance(adapter, InputAdapter)):
        return classifier
    is_argmax = is_sklearn and type(final).__name__ in ARGMAX_ESTIMATORS
    bound = {name: replace(adapter, function=getattr(model, name)) for name in methods[1:]}
    return replace(
        classifier,
        label_function=None if is_argmax else bound["predict"],
        decision_function=bound.get("decision_function"),
        is_linear=is_argmax and type(model).__name__ == "LogisticRegression",
    )


def _read_classes(model: Any) -> np.ndarray | None:
    """Return `classes_` of an estimator, or of the estimator that a method is bound to."""
    classes = getattr(getattr(model, "__self__", model), "classes_", None)
    if classes is None:
        return None
    if np.ndim(classes[0]):
        raise InputError("The model predicts several labels per sample; a map shows one.")
    if len(classes) < 2:
        raise InputError(f"The model has one class, {np.array(classes).tolist()}; it needs two.")
    return np.array(classes)


def _get_final_estimator(model: Any) -> Any:
    """Unwrap pipelines and searches."""
    if hasattr(model, "steps"):
        return _get_final_estimator(model.steps[-1][1])
    return (
        _get_final_estimator(model.best_estimator_) if hasattr(model, "best_estimator_") else model
    )


def select_output(output: Any, row_count: int, labels: np.ndarray | None) -> Any:
    """Return the key of the class scores among several outputs, or None for a single output."""
    if not isinstance(output, tuple | Mapping):
        return None
    candidates = {}
    for key, part in output.items() if isinstance(output, Mapping) else enumerate(output):
        if getattr(part, "ndim", 0) in (1, 2) and part.shape[0] == row_count:
            matrix = np.asarray(as_table(part)).reshape(row_count, -1)
            if matrix.dtype.kind == "f":
                candidates[key] = expand_binary(matrix, "logits")
    if labels is not None and len(candidates) > 1:
        class_count = len(pd.unique(labels))
        candidates = {key: part for key, part in candidates.items() if part.shape[1] == class_count}
    if len({part.argmax(axis=1).tobytes() for part in candidates.values()}) != 1:
        raise InputError(
            "The model has several outputs, and the class scores cannot be identified. Pass y or "
            "`classes=`, or wrap the model in a module or function that returns only the scores."
        )
    return next(iter(candidates))


def _has_pairwise_outputs(
    model: Any, output_type: str, outputs: np.ndarray, predicted: Any
) -> bool:
    """Return whether decision values have a column per pair of classes, and not per class."""
    classes = _read_classes(model)
    if output_type != "scores" or classes is None or len(classes) == 2:
        return False
    final = _get_final_estimator(getattr(model, "__self__", model))
    is_pairwise = getattr(final, "decision_function_shape", "") == "ovo"
    is_pairwise |= outputs.shape[1] != len(classes)
    if predicted is None and is_pairwise:
        raise InputError("The function returns one-vs-one scores. Pass the estimator itself.")
    if predicted is None or is_pairwise:
        return is_pairwise
    return bool(np.mean(classes[outputs.argmax(axis=1)] == predicted) < 0.8)


def _infer_output_type(
    outputs: np.ndarray, declared: str, model_classes: np.ndarray | None, labels: np.ndarray | None
) -> str:
    """Infer the output type from the real samples' `outputs`, or validate the `declared` one."""
    is_label = outputs.dtype.kind not in "fiub"
    if not is_label and declared == "auto" and outputs.shape[1] == 1 and outputs.dtype != bool:
        values = set(np.unique(outputs).tolist())
        known = set() if labels is None else set(pd.unique(labels).tolist())
        is_integral = all(value.is_integer() for value in values) and not values <= {0, 1}
        is_label = outputs.dtype.kind != "f" or is_integral or values <= known != {0, 1}
    if is_label:
        raise InputError(
            f"The model returns labels, such as {outputs.ravel()[:1].tolist()[0]!r}, where class "
            'scores are expected. Return probabilities, or pass `output_type="labels"`.'
        )
    if np.isnan(outputs).any():
        raise InputError(f"The model returned NaN. {REAL_HINT}")
    low, high, sums = outputs.min(), outputs.max(), outputs.sum(axis=1, dtype=float)
    is_bounded = low >= -1e-6 and high <= 1 + 1e-6
    has_constant_sum = outputs.shape[1] > 1 and low >= 0 and np.ptp(sums) <= 1e-3 * sums.max()
    if declared == "auto" and is_bounded:
        return "probabilities"
    if declared == "auto" and has_constant_sum:
        raise InputError(
            f"The model's outputs sum to {sums[0]:.3g}, like counts or percentages. Divide them by "
            'their sum, or pass `output_type="logits"` to apply a softmax.'
        )
    if declared == "auto":
        return "logits" if model_classes is None else "scores"
    is_distribution = bool(has_constant_sum and abs(sums[0] - 1) <= 1e-3)
    if not is_bounded if declared == "probabilities" else is_distribution:
        raise InputError(
            f"output_type={declared!r} contradicts the model's outputs, which range from "
            f"{low:.3g} to {high:.3g}{' and sum to 1' * is_distribution}."
        )
    return declared


def _list_margin_rules(
    classifier: ClassifierAdapter, estimator: Any, X: Inputs, outputs: np.ndarray, epsilon: float
) -> list[ClassifierAdapter]:
    """List the margin units and thresholds that `estimator` may decide by, most likely first."""
    is_binary, candidates = len(classifier.classes) == 2, [classifier]
    if classifier.output_type in ("probabilities", "labels"):
        has_logits = False
        is_pairwise = getattr(estimator, "decision_function_shape", "") == "ovo" and not is_binary
        if classifier.decision_function is not None and not is_pairwise:
            rows = slice(min(PROBE_SIZE, classifier.batch_size))
            values = classifier.compute_decision_values(copy_rows(X, rows))
            if values.shape == outputs[rows].shape:
                has_logits = np.allclose(softmax(values, axis=1), outputs[rows], 1e-3, 2 * epsilon)
                candidates.append(replace(classifier, margin_unit="decision"))
        smallest = outputs.min(axis=0 if is_binary else None, where=outputs > 0, initial=1)
        is_logarithmic = has_logits or outputs.min() > 0 or smallest.min() < MIN_VOTE_SHARE
        candidates[0] = replace(
            classifier,
            margin_unit="log-probability" if is_logarithmic else "probability",
            probability_floor=np.minimum(smallest, epsilon) / 2,
            decision_function=classifier.decision_function if has_logits else None,
            saturation_limit=1e4 * epsilon * is_binary,
        )
    else:
        candidates = [replace(classifier, decision_function=None)]
    # An SVC calibrates its probabilities separately, and decides by its decision values.
    uses_decision = getattr(estimator, "response_method", "") == "decision_function"
    if uses_decision or getattr(estimator, "probability", False) is True:
        candidates.reverse()

    threshold = getattr(estimator, "best_threshold_", getattr(estimator, "threshold", None))
    if is_binary and isinstance(threshold, Real) and hasattr(estimator, "response_method"):
        first, lead = candidates[0], float(threshold)
        if first.margin_unit == "probability":
            lead = 2 * lead - 1
        elif first.margin_unit != "decision" and first.output_type == "probabilities":
            lead = logit(np.clip(lead, epsilon, 1 - epsilon))
        sign = -1 if getattr(estimator, "pos_label", None) == first.label_values[0] else 1
        candidates[:1] = [replace(first, threshold=each * lead) for each in (sign, -sign)]
    return candidates


def _select_margin_rule(
    candidates: list[ClassifierAdapter], X: Inputs, class_indices: np.ndarray, outputs: np.ndarray
) -> tuple[ClassifierAdapter, Predictions]:
    """Return the first of `candidates` whose scores contradict the fewest `class_indices`."""
    results = []
    for candidate in candidates:
        predictions = candidate.build_predictions(X, class_indices, outputs)
        conflict_count = np.count_nonzero(predictions.compute_leads(class_indices) < -1e-9)
        if conflict_count == 0:
            return candidate, predictions
        results.append((conflict_count, candidate, predictions))
    _, classifier, predictions = min(results, key=lambda result: result[0])
    if len(classifier.classes) == 2:
        # An undeclared threshold lies between the leads of the two predicted classes.
        leads = predictions.scores[:, 1] - predictions.scores[:, 0]
        low = leads.max(where=class_indices == 0, initial=leads.min())
        high = leads.min(where=class_indices == 1, initial=leads.max())
        if low <= high:
            classifier = replace(classifier, threshold=classifier.threshold + (low + high) / 2)
            predictions = classifier.build_predictions(X, class_indices, outputs)
    return classifier, predictions


def as_labels(y: Any, X: Inputs, indexed: Any = None) -> np.ndarray | None:
    """Copy `y` to an array with one label per sample, in the row order of `indexed` or `X`."""
    if y is None:
        return None
    y = align_rows(y, X if indexed is None else indexed)
    labels = np.array(as_table(y, "y") if get_library(y) == "torch" or np.ma.is_masked(y) else y)
    if labels.shape[1:] not in [(), (1,)] or labels.ndim == 0:
        raise InputError(
            f"y must hold one label per sample; got shape {labels.shape}. "
            "If it is one-hot, pass `y.argmax(axis=1)`."
        )
    if len(labels) != count_rows(X):
        raise InputError(f"X has {count_rows(X)} rows, but y has {len(labels)}.")
    if (is_missing := pd.isna(labels)).any():
        raise InputError(f"y has no label in row {is_missing.argmax()}. Drop such rows, or omit y.")
    return labels.ravel()


def _get_categories(y: Any) -> list[Any] | None:
    """Return the categories of a pandas Categorical or a polars Enum, in their order."""
    if isinstance(y, pd.DataFrame):
        y = y.iloc[:, 0]
    if isinstance(getattr(y, "dtype", None), pd.CategoricalDtype):
        return list(y.dtype.categories)
    if nw.dependencies.is_into_series(y):
        dtype = nw.from_native(y, series_only=True).dtype
        return list(dtype.categories) if isinstance(dtype, nw.Enum) else None
    return None


def _infer_classes(
    output_count: int, labels: np.ndarray | None, categories: Iterable[Any] | None
) -> np.ndarray:
    """Name the outputs by `categories`, else by the sorted `labels`, else by their indices."""
    observed = [] if labels is None else pd.unique(labels).tolist()
    candidates = [] if categories is None else [list(categories)]
    candidates += [[name for name in each if name in observed] for each in candidates]
    if len({isinstance(label, str) for label in observed}) == 1:
        candidates.append(sorted(observed))
    for candidate in candidates:
        if len(candidate) == output_count:
            return pd.Index(candidate).to_numpy()
    if not set(observed) <= set(range(output_count)):
        raise InputError(
            f"The model has {output_count} outputs, but y has {len(observed)} classes. "
            "Pass `classes=` with the label of each output."
        )
    return np.arange(output_count)


def validate_labels(classes: np.ndarray, labels: np.ndarray) -> None:
    """Raise if neither of `classes` and `labels` contains the other: their encodings differ."""
    expected, observed = classes.tolist(), sorted(pd.unique(labels).tolist(), key=str)
    if not (set(observed) <= set(expected) or set(expected) <= set(observed)):
        raise InputError(
            f"The model's classes are {expected[:20]}, but the labels are {observed[:20]}. Pass "
            "the labels that the model was fitted on, or `classes=` with the label of each output."
        )


def _validate_class_order(
    classes: np.ndarray, class_indices: np.ndarray, labels: np.ndarray
) -> None:
    """Raise if another order of `classes` matches `labels` significantly better.

    The best order solves an assignment problem. It is compared with the assumed order by a sign
    test, with a penalty for the number of orders that were searched.
    """
    from scipy.optimize import linear_sum_assignment

    label_indices = pd.Index(classes, dtype=object).get_indexer(pd.Index(labels, dtype=object))
    counts = np.zeros((len(classes), len(classes)))
    np.add.at(counts, (class_indices[label_indices >= 0], label_indices[label_indices >= 0]), 1)
    outputs, order = linear_sum_assignment(counts + 1e-6 * np.eye(len(classes)), maximize=True)
    moved = outputs[order != outputs]
    gained, lost = counts[moved, order[moved]].sum(), counts[moved, moved].sum()
    if gained <= 1.5 * lost:
        return
    evidence = sum(xlogy(count, 2 * count / (gained + lost)) for count in (gained, lost))
    if evidence > MIN_ORDER_EVIDENCE + min(gammaln(len(moved) + 1), counts[moved].sum() / 4):
        accuracy = counts.trace() / len(labels)
        raise InputError(
            f"The model's accuracy on y is {accuracy:.0%} if its outputs are in the order "
            f"{classes.tolist()[:20]}, and {accuracy + (gained - lost) / len(labels):.0%} in the "
            f"order {classes[order].tolist()[:20]}. Pass `classes=` with the label of each output."
        )


def _list_predicted_classes(
    predicted: np.ndarray, labels: np.ndarray | None, is_ordered: bool
) -> np.ndarray:
    """Return the classes of a function that returns labels, or indices of ordered `labels`."""
    if labels is not None and is_ordered:
        return labels if set(predicted.tolist()) <= set(labels.tolist()) else np.arange(len(labels))
    if labels is not None:
        validate_labels(np.unique(predicted), labels)
    classes = np.unique(predicted if labels is None else np.concatenate([predicted, labels]))
    if len(classes) < 2:
        raise InputError(f"The model predicts one class, {classes.tolist()}. Pass `classes=`.")
    return classes


def _as_index(classes: Any) -> pd.Index:
    values = as_table(classes) if get_library(classes) == "torch" else classes
    if np.ndim(values) != 1:
        raise InputError(f"classes must be a list with the label of each output, not {classes!r}.")
    return pd.Index(list(values))


def _validate_classes(
    classes: pd.Index, output_count: int, model_classes: np.ndarray | None
) -> np.ndarray:
    if len(classes) != output_count or classes.has_duplicates:
        raise InputError(
            f"classes must hold {output_count} distinct labels, one per output; "
            f"got {classes.tolist()[:20]}."
        )
    order = [] if model_classes is None else model_classes.tolist()
    if set(classes) == set(order) and order not in (classes.tolist(), list(range(output_count))):
        raise InputError(f"`classes=` contradicts the model's own order, {order[:20]}.")
    return classes.to_numpy()
