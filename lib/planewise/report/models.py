"""A report's model: loading, refitting, and the inputs on which a user's model was fitted."""

import io
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from planewise.datasets import Dataset
from planewise.features import TableEncoder
from planewise.io import ReadLog
from planewise.models import CLASSIFIER_NAMES, adapt_classifier, fit_classifier, get_fitted_names
from planewise.validation import InputError, validate_choice

#: One of `CLASSIFIER_NAMES`, or a user's fitted classifier.
type Model = str | BaseEstimator
#: Components of scikit-learn's classifiers that hold only numbers, but that skops does not trust.
SAFE_TYPES = re.compile(
    r"numpy\.dtype|sklearn\.(_loss\.(_loss|loss)\.\w+Loss"
    r"|_loss\.link\.(Interval|\w+Link|MultinomialLogit)"
    r"|ensemble\._hist_gradient_boosting\.(binning\._BinMapper|predictor\.TreePredictor)"
    r"|metrics\._dist_metrics\.\w+Distance(32|64)"
    r"|neighbors\.(_kd_tree\.KDTree|_ball_tree\.BallTree)"
    r"|neural_network\._stochastic_optimizers\.(Adam|SGD)Optimizer"
    r"|calibration\.(_CalibratedClassifier|_SigmoidCalibration))"
)
MAX_PROBED_COLUMNS = 20  # Each costs one prediction of the sample.


def load_model(model: str, *, trust: bool = False) -> Model:
    """Validate a classifier's name, or load a skops file. Unknown types require `trust`."""
    path = Path(model).expanduser()
    if not path.suffix:
        return validate_choice("model", model, CLASSIFIER_NAMES)
    if path.suffix.lower() != ".skops":
        raise InputError(
            f"{path.name} is not loaded, as a pickle can run any code. "
            "Save the model with skops.io.dump."
        )
    import skops.io

    try:
        types = skops.io.get_untrusted_types(file=path)
        untrusted = [name for name in types if not (trust or SAFE_TYPES.fullmatch(name))]
        fitted = None if untrusted else skops.io.load(path, trusted=types)
    except Exception as error:  # A corrupt file, or another version's, can raise anything.
        raise InputError(f"{path} cannot be read as a skops file: {error}") from error
    if untrusted:
        raise InputError(
            f"{path.name} holds types that are not known to be safe: {', '.join(untrusted)}. "
            "If you trust the file's author, pass --trust-model."
        )
    if not hasattr(fitted, "classes_"):
        raise InputError(f"{path.name} holds a {type(fitted).__name__}: not a fitted classifier.")
    return fitted


def fit_model(model: Model, X: pd.DataFrame, y: pd.Series, seed: int) -> BaseEstimator:
    """Fit the named classifier with its encoding, or a clone of a user's model, on `X` alone."""
    if isinstance(model, str):
        encoder = FunctionTransformer(TableEncoder.from_table(X).encode).fit(X)
        classifier = fit_classifier(model, encoder.transform(X), y, seed, scale=True)
        return make_pipeline(encoder, classifier)
    try:
        estimator = getattr(model, "best_estimator_", model)  # A search is not repeated.
        parameters = estimator.get_params()
        if any(isinstance(part, FrozenEstimator) for part in [estimator, *parameters.values()]):
            raise ValueError("a FrozenEstimator keeps what it has learned")
        unseeded = [x for x in parameters if x.endswith("random_state") and parameters[x] is None]
        estimator = clone(estimator).set_params(**dict.fromkeys(unseeded, seed))
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            return estimator.fit(X if get_input_names(model) else X.to_numpy(), y)
    except Exception as error:  # The user's model can raise anything.
        raise InputError(f"The model cannot be refitted: {error}") from error


def get_input_names(model: Model) -> list[str]:
    """Return the column names on which `model` was fitted; none if that was an array."""
    return get_fitted_names(model, list(getattr(model, "feature_names_in_", ())))


def get_encoded_categories(part: Any, names: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
    """Yield the name and fitted categories of each column that an encoder in `part` reads."""
    children = part if isinstance(part, list | tuple) else []
    if isinstance(part, BaseEstimator):
        names = getattr(part, "feature_names_in_", names)
        if len(categories := getattr(part, "categories_", ())) == len(names):
            yield from zip(names, categories, strict=True)
        children = list(vars(part).values())
    for child in children:
        yield from get_encoded_categories(child, names)


def match_model_inputs(
    model: BaseEstimator, parsed: Dataset, verbatim: Dataset, log: ReadLog
) -> Dataset:
    """Select, for each column and the label, the parsing that `model` was fitted on.

    The default is `verbatim`, which is that of pandas. Rows that `model` rejects are dropped.
    """
    known, columns = dict(get_encoded_categories(model)), {}
    for name, column in parsed.X.items():
        raw = verbatim.X[name]
        if name in known and not (is_numeric_dtype(raw) and is_numeric_dtype(known[name])):
            columns[name] = _select_best_match([raw, column, raw.astype(str)], known[name])
            _check_categories(columns[name], known[name], log)
        else:  # pandas reads decimal commas, or "?" among numbers, as text.
            is_misread = is_numeric_dtype(column) and not is_numeric_dtype(raw)
            columns[name] = column if is_misread else raw
    X, y = pd.DataFrame(columns), parsed.y
    if y is not None:
        y = _select_best_match([y, pd.Series(verbatim.y), y.astype(str)], model.classes_)

    for is_usable in (np.ones(len(X), bool), X.notna().all(axis=1).to_numpy()):
        if not is_usable.any():
            break
        try:
            adapt_classifier(model, X[is_usable], None if y is None else y[is_usable])
        except InputError as error:
            failure = str(error)
        else:
            log.add_rows(X.index[~is_usable], "for the model only: it rejects missing values")
            return replace(parsed, X=X, y=y).select_rows(is_usable)
    unknown = [x for x in X if x in known and not _is_known(X[x].dropna(), known[x]).all()]
    unknown += [x for x in X if x not in known and not is_numeric_dtype(X[x])]
    hint = f" It may not know the values in {_format_values(unknown)}." if unknown else ""
    raise InputError(f"The model cannot take this table. {failure}{hint}")


def _select_best_match(candidates: list[pd.Series], categories: np.ndarray) -> pd.Series:
    return max(candidates, key=lambda column: _is_known(column, categories).sum())


def _is_known(column: pd.Series, categories: np.ndarray) -> pd.Series:
    accepts_missing = pd.isna(categories).any()
    return column.astype(object).isin(categories.tolist()) | (column.isna() & accepts_missing)


def _check_categories(column: pd.Series, categories: np.ndarray, log: ReadLog) -> None:
    values = column.dropna()
    unknown = values[~_is_known(values, categories)]
    examples = _format_values(unknown.unique())
    if len(unknown) > len(values) / 2:
        raise InputError(
            f"Column {column.name!r} holds {examples}, but the model was fitted on "
            f"{_format_values(categories)}. Pass the table in the form used for fitting."
        )
    if len(unknown):
        log.add_note("unknown to the model", column.name, f"it was fitted without {examples}")


def _format_values(values: Any) -> str:
    values = np.asarray(values, object).tolist()
    return ", ".join(map(repr, values[:8])) + (" and more" if len(values) > 8 else "")


def drop_ignored_columns(
    model: BaseEstimator, X: pd.DataFrame, features: Collection[str]
) -> tuple[BaseEstimator, pd.DataFrame]:
    """Remove the columns outside `features`, such as ids, that `model` requires but ignores.

    Return a pipeline that fills them with constants, and `X` without them. A column counts as
    ignored if the constant changes no output for any row of `X`.
    """
    candidates = X.drop(columns=X.columns.intersection(list(features))).nunique()
    if candidates.empty:
        return model, X
    expected = adapt_classifier(model, X)[1].probabilities
    constants: dict[str, Any] = {}
    result = model, X
    for name in candidates.nlargest(MAX_PROBED_COLUMNS).index:
        trial = constants | {name: X[name].iloc[0]}
        visible = X.drop(columns=list(trial))
        filler = FunctionTransformer(_fill_columns, kw_args={"values": trial, "order": list(X)})
        with suppress(InputError):
            pipeline = make_pipeline(filler.fit(visible), model)
            probabilities = adapt_classifier(pipeline, visible)[1].probabilities
            if np.allclose(probabilities, expected, rtol=1e-9, atol=0):  # Threads reorder sums.
                constants, result = trial, (pipeline, visible)
    return result


def _fill_columns(X: pd.DataFrame, values: dict[str, Any], order: list[str]) -> pd.DataFrame:
    return X.assign(**values)[order]
