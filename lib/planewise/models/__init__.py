"""Adapters that expose estimators, torch modules and callables through one interface."""

from planewise.models.adapters import (
    InputAdapter,
    InputFormat,
    Inputs,
    TorchAdapter,
    adapt_input,
    copy_rows,
    get_fitted_names,
    is_torch_module,
)
from planewise.models.batches import (
    Batch,
    BatchStream,
    collect_samples,
    concatenate_labels,
    is_streamed,
)
from planewise.models.classifier import ClassifierAdapter, Predictions, convert_model_errors
from planewise.models.inspection import adapt_classifier, as_labels, select_output, validate_labels
from planewise.models.training import CLASSIFIER_NAMES, fit_classifier

__all__ = [
    "CLASSIFIER_NAMES",
    "Batch",
    "BatchStream",
    "ClassifierAdapter",
    "InputAdapter",
    "InputFormat",
    "Inputs",
    "Predictions",
    "TorchAdapter",
    "adapt_classifier",
    "adapt_input",
    "as_labels",
    "collect_samples",
    "concatenate_labels",
    "convert_model_errors",
    "copy_rows",
    "fit_classifier",
    "get_fitted_names",
    "is_streamed",
    "is_torch_module",
    "select_output",
    "validate_labels",
]
