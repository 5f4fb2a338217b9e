"""Preparation of a user's table for a report: reading, sampling, folds and feature selection."""

import warnings
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from planewise.datasets import NOTE_COLUMNS, Dataset
from planewise.io import ReadLog, cast_to_integers, format_count, read_table
from planewise.outliers import compute_inlier_range, replace_outliers
from planewise.paths import PROJECT_ROOT
from planewise.projections import PROJECTION_NAMES
from planewise.report.models import (
    Model,
    get_encoded_categories,
    get_input_names,
    match_model_inputs,
)
from planewise.tables import as_matrix
from planewise.tgt import read_groups
from planewise.validation import InputError, validate_choice

EXAMPLE_PATH, EXAMPLE_LABEL = PROJECT_ROOT / "data" / "seeds.csv", "variety"
MIN_ROWS, MAX_ROWS, MAX_CLASSES, MAX_FEATURES = 30, 50_000, 100, 1000
MAX_GROUPS = 12  # Gives 66 pairs.
MAX_MAGNITUDE = 1e100  # Squares must be finite.
MIN_STRATUM_SIZE = 20  # Rows sampled from each class and group that has as many.
FOLD_COUNT = 4  # The last fold is the map's test set.


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows that a report analyzes. Each table is indexed by row number in the file."""

    data: Dataset  # Features for dimensions and explanations, with notes on all exclusions.
    model_data: Dataset | None  # The model's inputs and labels. None if there is no model.
    file_row_count: int  # Before sampling.
    folds: pd.Series
    duplicate_ids: pd.Series  # Equal for copies of one row, which are not independent samples.
    groups: pd.Series | None  # None if k-means is to find them.
    coordinates: np.ndarray | None  # A user's embedding.


def read_sample(params: SimpleNamespace, model: Model) -> Sample:
    """Read and prepare the table that the chapter's `params` name."""
    _validate_options(params)
    reserved = dict.fromkeys(params.coordinates, "it gives a coordinate")
    keep = [*reserved, params.groups] if params.groups else list(reserved)
    data = _read_indexed_table(params, columns=params.columns, drop=params.drop, keep=keep)
    if data.y is not None and data.y.name in [*reserved, *get_input_names(model)]:
        raise InputError(f"{data.y.name!r} is the label: not a coordinate or a model's input.")
    log = ReadLog(data.notes.itertuples(index=False, name=None))
    for name in params.frozen:
        validate_choice("feature to freeze", name, data.X.columns)
    strata = pd.DataFrame(data.y, index=data.X.index)
    if params.groups in data.X:
        reserved[params.groups] = "it gives the groups"
        strata[params.groups] = data.X[params.groups]
    log.extend(("column left out", name, reason) for name, reason in reserved.items())

    has_coordinates = data.X[params.coordinates].notna().all(axis=1).to_numpy()
    log.add_rows(data.X.index[~has_coordinates], "a coordinate is missing")
    _validate_strata(strata := strata[has_coordinates], data.name)
    positions = _sample_stratified(strata, params.n_samples, params.seed, log)
    data = data.select_rows(np.flatnonzero(has_coordinates)[positions])
    groups = None if params.n_groups else _get_groups(data, params.groups, log)
    coordinates = None
    if params.coordinates:
        coordinates = as_matrix(data.X[params.coordinates], "A coordinate")

    X = data.X.drop(columns=list(reserved))
    duplicate_ids = _find_duplicates(X, log)
    folds = _assign_folds(duplicate_ids, data.y, params.seed)
    labels = groups if data.y is None else data.y
    training_labels = None if labels is None else labels[folds < FOLD_COUNT - 1].dropna()
    features = _select_features(X, training_labels, log)

    model_data = None
    if not isinstance(model, str):
        model_data = _read_model_inputs(params, model, X, log)
    elif data.y is not None:
        y = data.y.astype(str) if data.y.dtype.kind == "f" else data.y  # Or 0.5 is continuous.
        model_data = replace(data, X=features, y=y)
    if model_data and (folds[model_data.X.index] == FOLD_COUNT - 1).sum() < 3:
        raise InputError("The table has too few distinct rows to hold out a test set.")
    features = _clip_outliers(features, groups, log)
    data = replace(data, X=features, notes=pd.DataFrame(log, columns=NOTE_COLUMNS))
    return Sample(data, model_data, len(strata), folds, duplicate_ids, groups, coordinates)


def _validate_options(params: SimpleNamespace) -> None:
    validate_choice("projection", params.projection, (*PROJECTION_NAMES, "tsne"))
    if params.groups and params.n_groups:
        raise InputError("Pass groups or n_groups, not both.")
    if params.header is not None and not params.header.isdecimal():
        raise InputError(f"header must be a row number, or 0 for none; got {params.header!r}.")
    if params.coordinates and not len(params.coordinates) == len(set(params.coordinates)) == 2:
        raise InputError(f"coordinates must name two columns; got {params.coordinates}.")
    if params.n_samples > MAX_ROWS:
        raise InputError(f"n_samples must be at most {MAX_ROWS:,}; got {params.n_samples:,}.")


def _read_indexed_table(params: SimpleNamespace, **options: Any) -> Dataset:
    label = params.label or (None if params.table else EXAMPLE_LABEL)
    for name in ("separator", "decimal", "encoding", "sheet"):
        options[name] = getattr(params, name) or None
    options["header"] = None if params.header is None else int(params.header)
    data = read_table(
        params.table or EXAMPLE_PATH, label, keep_values=params.keep_values, **options
    )
    index = pd.Index(np.asarray(data.row_numbers), name="row")
    return replace(
        data, X=data.X.set_axis(index), y=None if data.y is None else data.y.set_axis(index)
    )


def _read_model_inputs(
    params: SimpleNamespace, model: Model, X: pd.DataFrame, log: ReadLog
) -> Dataset:
    """Read the columns that `model` requires, also those excluded from `X`, for the rows of `X`."""
    spellings = {name.replace(" ", "_"): name for name in X}  # As LightGBM stores them.
    spellings |= {name: name for name in X}
    names = [spellings.get(name, name) for name in get_input_names(model)] or list(X)
    categorical = dict(get_encoded_categories(model))
    keep = [name for name in names if name in categorical or name not in X]
    tables = []
    for verbatim in (False, True):
        data = _read_indexed_table(params, columns=names, keep=keep, verbatim=verbatim)
        data = data.select_rows(data.X.index.isin(X.index))
        tables.append(replace(data, X=data.X.reindex(columns=names)))  # Restores empty columns.
    log.add_rows(X.index.difference(data.X.index), "for the model only: it has no input values")
    return match_model_inputs(model, tables[0], tables[1], log)


def _validate_strata(strata: pd.DataFrame, file_name: str) -> None:
    if len(strata) < MIN_ROWS:
        raise InputError(f"A report needs at least {MIN_ROWS} rows; {file_name} has {len(strata)}.")
    limit = min(MAX_CLASSES, len(strata) // 3)
    for name, count in strata.nunique().items():
        if not 2 <= count <= limit:
            raise InputError(
                f"There must be 2 to {limit} classes; {name!r} has {count:,} different values."
            )


def _sample_stratified(strata: pd.DataFrame, n_samples: int, seed: int, log: ReadLog) -> np.ndarray:
    """Return the positions of a random sample that keeps the rare values of each column."""
    order = np.random.default_rng(seed).permutation(len(strata))
    quota = min(MIN_STRATUM_SIZE, n_samples // max(1, strata.nunique().sum()))
    is_in_quota = np.zeros(len(strata), bool)
    for _, column in strata.iloc[order].items():
        is_in_quota |= column.groupby(column).cumcount().lt(quota).to_numpy()
    if len(strata) > n_samples:
        reason = f"{n_samples:,} rows were sampled"
        if is_in_quota.any():
            reason += f", with at least {quota} of each class or group that has as many"
        action = f"{format_count(len(strata) - n_samples, 'row')} left out"
        log.add_note(action, "a random choice", reason)
    return np.sort(order[np.argsort(~is_in_quota, kind="stable")][:n_samples])


def _get_groups(data: Dataset, column: str, log: ReadLog) -> pd.Series | None:
    """Return `column` with NaN for noise labels, or else `data.y`, in which -1 is a class."""
    groups = data.y
    if column in data.X:
        groups = cast_to_integers(data.X[column].dropna()).astype(object).reindex(data.X.index)
        groups = groups.where(groups.isin(list(read_groups(groups, len(groups)))))
    if groups is None:
        return None
    if groups.isna().any():
        action = f"{format_count(groups.isna().sum(), 'row')} left out"
        log.add_note(
            action, f"-1 or no value in {groups.name}", "for the explanations only: no group"
        )
    reason = f"for the explanations only: not among the {MAX_GROUPS} largest"
    for name in groups.value_counts().index[MAX_GROUPS:]:
        log.add_note("group left out", name, reason)
    return groups


def _find_duplicates(X: pd.DataFrame, log: ReadLog) -> pd.Series:
    """Return an id per row. Equal rows share one, unless the columns take so few values that
    independent samples are expected to be equal.
    """
    ids = pd.util.hash_pandas_object(X, index=False)
    if ids.is_unique:
        return ids
    collisions = [(X[x].value_counts(normalize=True, dropna=False) ** 2).sum() for x in X]
    if ids.nunique() * np.prod(collisions) >= 0.5:
        return X.index.to_series()
    action = f"{format_count(ids.duplicated().sum(), 'row')} kept"
    log.add_note(action, "duplicates of other analyzed rows", "copies are held out together")
    return ids


def _assign_folds(duplicate_ids: pd.Series, y: pd.Series | None, seed: int) -> pd.Series:
    """Assign shuffled folds, stratified by `y`. Duplicates share a fold, to prevent leakage."""
    rows = pd.DataFrame({"id": duplicate_ids, "class": 0 if y is None else y})
    distinct = rows.sample(frac=1, random_state=seed).drop_duplicates("id").set_index("id")
    return duplicate_ids.map(distinct.groupby("class").cumcount() % FOLD_COUNT)


def _select_features(X: pd.DataFrame, labels: pd.Series | None, log: ReadLog) -> pd.DataFrame:
    """Drop constant columns, and numeric columns beyond `MAX_FEATURES`."""
    constant = X.columns[X.nunique(dropna=False) < 2]
    log.extend(("column left out", name, "it has one value only") for name in constant)
    X = X.drop(columns=constant)
    flags = X.columns[X.nunique() == 1]  # One value and NaN are two categories.
    X = X.astype(dict.fromkeys(flags, object)) if len(flags) else X
    if X.shape[1] < 2:
        raise InputError(f"A report needs two features that vary; this table has {X.shape[1]}.")
    for name, count in X.select_dtypes(exclude="number").nunique().items():
        if count > MAX_FEATURES:
            raise InputError(f"Column {name!r} has {count:,} categories; the limit is 1,000.")
    numbers = X.select_dtypes("number")
    if numbers.shape[1] <= MAX_FEATURES:
        return X
    weakest = _rank_features(numbers, labels)[MAX_FEATURES:]
    reason = f"not among the {MAX_FEATURES:,} with the most signal"
    log.extend(("column left out", name, reason) for name in weakest)
    return X.drop(columns=weakest)


def _rank_features(X: pd.DataFrame, labels: pd.Series | None) -> pd.Index:
    """Rank columns by significant F statistic, then by loading on ten principal components."""
    from sklearn.feature_selection import f_classif
    from sklearn.utils.extmath import randomized_svd

    scaled = X.to_numpy(float)
    for limit in (3, np.inf):  # Clipping between the passes limits the influence of outliers.
        scaled = (scaled - np.nanmean(scaled, axis=0)) / np.nanstd(scaled, axis=0)
        scaled = np.nan_to_num(scaled.astype(np.float32), copy=False).clip(-limit, limit)
    _, singular_values, components = randomized_svd(scaled, 10, random_state=0)
    loadings = np.linalg.norm(singular_values[:, None] * components, axis=0)
    significant_f = np.zeros_like(loadings)
    if labels is not None:
        with warnings.catch_warnings(action="ignore"):  # Columns that are constant in these rows.
            f, p = f_classif(scaled[X.index.get_indexer(labels.index)], labels)
        significant_f = np.where(p < 1 / len(p), f, 0)  # Ranking by F alone would separate noise.
    return X.columns[np.lexsort([-loadings, -significant_f])]


def _clip_outliers(X: pd.DataFrame, groups: pd.Series | None, log: ReadLog) -> pd.DataFrame:
    """Clip outliers to the inlier range, unless they are typical of their group."""
    numbers = X.select_dtypes("number").astype(float)
    values = numbers.fillna(numbers.median()).to_numpy()
    members = [] if groups is None else list(groups.groupby(groups).indices.values())
    is_outlier = replace_outliers(values, members) != values
    low, high = compute_inlier_range(values)
    X = X.copy()
    for i in np.flatnonzero(is_outlier.any(axis=0)):
        name = numbers.columns[i]
        X[name] = numbers[name].mask(is_outlier[:, i], numbers[name].clip(low[i], high[i]))
        reason = f"outliers: the other analyzed values lie in [{low[i]:.4g}, {high[i]:.4g}]"
        log.add_note(f"{format_count(is_outlier[:, i].sum(), 'cell')} clipped", name, reason)
    is_too_large = X[numbers.columns].astype(float).abs().max() > MAX_MAGNITUDE
    if is_too_large.any():
        raise InputError(
            f"Column {is_too_large.idxmax()!r} has values beyond {MAX_MAGNITUDE:g}. "
            "If they mark missing values, empty those cells."
        )
    return X
