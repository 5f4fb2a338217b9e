"""`benchmark_maps`: a comparison of map methods on held-out samples, as a tidy table."""

from __future__ import annotations

import inspect
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from planewise.datasets import Dataset, load_dataset
from planewise.dimension import local_dimension
from planewise.features import TableEncoder
from planewise.maps.grid import MAX_RESOLUTION
from planewise.maps.map import DecisionMap
from planewise.maps.methods import METHODS, decision_map
from planewise.maps.quality import compute_metrics
from planewise.models import (
    CLASSIFIER_NAMES,
    Inputs,
    as_labels,
    copy_rows,
    fit_classifier,
    is_torch_module,
)
from planewise.parallel import show_progress
from planewise.validation import InputError, validate_choice, validate_integer, validate_real

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KEY_COLUMNS = ["dataset", "classifier", "method", "seed"]
MAIN_METRICS = (
    *("data consistency", "margin rank", "rival", "error auc", "confidence rank"),
    *("probability error", "trustworthiness", "coverage", "round-trip error"),
    *("round-trip dimension", "pixel dimension", "fit seconds"),
)
MODEL_INDEPENDENT_METHODS = ("pca", "dbm", "sdbm")
RESERVED_SETTINGS = ("model", "X", "y", "resolution", "random_state")
WARM_UP_SAMPLES = 100
MAX_SCORED_PIXEL_VALUES = 100_000_000  # Pixels x features. Wider samples get a coarser grid.


@dataclass(frozen=True, eq=False)
class Split:
    """One data set under one seed, and the models that were fitted to its `train` rows."""

    dataset: Any
    seed: int
    X: Inputs
    y: np.ndarray
    train: np.ndarray
    test: np.ndarray
    models: dict[Any, Any]

    def copy_samples(self, rows: np.ndarray) -> tuple[Inputs, np.ndarray]:
        """Copy the samples and labels of `rows`, so that no method can alter another's."""
        return copy_rows(self.X, rows), self.y[rows]

    def select_subset(self, count: int) -> Split:
        """Keep about `count` rows of each part, including one of each class."""
        train, test = (
            rows[np.union1d(range(len(rows))[:count], np.unique(self.y[rows], True)[1])]
            for rows in (self.train, self.test)
        )
        return replace(self, train=train, test=test)


def benchmark_maps(
    datasets: Any,
    classifiers: Any = "logistic",
    methods: Any = METHODS,
    seeds: Iterable[int] = (0, 1, 2),
    *,
    test_size: float = 0.25,
    resolution: int = 200,
    dimension_resolution: int | None = None,
    n_neighbors: int = 120,
    return_maps: bool = False,
    **settings: Any,
) -> Any:
    """Score each method under each classifier, data set and seed, on held-out samples.

    A seed determines one stratified split, which all classifiers and methods share. All metrics of
    a map come from one fit. Each method and model first runs untimed on 100 samples, so
    that times exclude imports and compilation. `datasets`, `classifiers` and `methods` each take
    one entry, a list, or a dict by display name.

    Parameters
    ----------
    datasets : name for `load_dataset`, Dataset, or (X, y)
    classifiers : name for `fit_classifier`, estimator, or function, default="logistic"
        An estimator is cloned and fitted to the training samples, with the seed as any unset
        `random_state`. A function `(X, y, random_state)` returns a fitted model.
    methods : name, function, or dict, default=all names
        A `method` of `decision_map`, or a dict of its arguments such as
        `{"method": "dbm", "inverse": fit_rbf}`. With `"transductive": True`, the map is fitted to
        the test samples without their labels, and its round trip is scored on training samples.
    seeds : sequence of int, default=(0, 1, 2)
    test_size : float, default=0.25
        The fraction of each class that is held out.
    resolution : int, default=200
    dimension_resolution : int, default=None
        The most pixels per side for "pixel dimension", the slowest metric. None keeps `resolution`.
    n_neighbors : int, default=120
        For the local dimensions, but at most the number of test samples or pixels.
    return_maps : bool, default=False
        Also return the maps with their test samples, by (dataset, classifier, method, seed).
    **settings
        Arguments of `decision_map` for all methods, such as `scaling`.

    Returns
    -------
    DataFrame
        With the columns `dataset`, `classifier`, `method`, `seed`, `metric` and `value`. A map that
        raises has the one metric "failed". Its error is a warning, and is in `attrs["errors"]`.

    Examples
    --------
    >>> import planewise as pw
    >>> table = pw.benchmark_maps("iris", "tree", ["pca"], seeds=[0, 1], resolution=40)
    >>> pw.summarize_benchmark(table, ["pixel dimension"]).iloc[0].to_dict()
    {'seeds': 2, 'pixel dimension': '2.000 ± 0.000'}
    """
    validate_integer("resolution", resolution, 2, MAX_RESOLUTION)
    side = resolution if dimension_resolution is None else dimension_resolution
    score_surface = partial(
        _score_surface,
        resolution=validate_integer("dimension_resolution", side, 2),
        n_neighbors=validate_integer("n_neighbors", n_neighbors, 2, 5000),
    )
    validate_real("test_size", test_size, 0, 1)
    seeds = [validate_integer("seed", seed, 0, 2**32 - 1) for seed in _as_list(seeds)]
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds must be one or more distinct integers; got {seeds}.")
    is_one_method = isinstance(methods, Mapping) and bool(methods.keys() & {"method", "projection"})
    methods = _get_named_entries("methods", [methods] if is_one_method else methods)
    methods = {name: _validate_method(method, settings) for name, method in methods.items()}
    classifiers = _get_named_entries("classifiers", classifiers)
    is_pair = isinstance(datasets, tuple) and not isinstance(datasets[0], str | Dataset | tuple)
    splits = [
        _fit_split(name, *_load_samples(name, data), classifiers, seed, test_size)
        for name, data in _get_named_entries(
            "datasets", [datasets] if is_pair else datasets
        ).items()
        for seed in seeds
    ]

    small = splits[0].select_subset(WARM_UP_SAMPLES)
    _run_untimed(settings | {"method": "pca"}, small)
    small = replace(small, models=dict(islice(small.models.items(), 1)))
    rows, maps, errors = [], {}, []
    for name, method in show_progress(methods.items(), "Benchmark", len(methods)):
        _run_untimed(method, small)
        for split in splits:
            for classifier, result, metrics in _run_method(
                method, split, resolution, score_surface
            ):
                key = split.dataset, classifier, name, split.seed
                rows += [(*key, metric, float(value)) for metric, value in metrics.items()]
                if isinstance(result, Exception):
                    context = f"{name} failed on {split.dataset}, {classifier}, seed {split.seed}"
                    errors.append(f"{context}. {type(result).__name__}: {result}")
                elif return_maps:
                    maps[key] = result
    table = pd.DataFrame(rows, columns=[*KEY_COLUMNS, "metric", "value"])
    table.attrs["errors"] = errors
    if errors:
        warnings.warn("\n".join(errors), RuntimeWarning, stacklevel=2)
    return (table, maps) if return_maps else table


def summarize_benchmark(
    table: pd.DataFrame, metrics: Sequence[str] | None = None, digits: int = 3
) -> pd.DataFrame:
    """Format the mean ± standard deviation over seeds, with a column for each metric.

    Parameters
    ----------
    table : DataFrame
        The result of `benchmark_maps`, or some of its rows.
    metrics : sequence of str, default=None
        None selects twelve main metrics.
    digits : int, default=3

    Returns
    -------
    DataFrame
        Indexed by data set, classifier and method. `seeds` counts the seeds that did not fail.
    """
    from planewise.plotting.summary import format_summary

    return format_summary(table, _select_metrics(table, metrics), digits)


def plot_benchmark(table: pd.DataFrame, metrics: Sequence[str] | None = None) -> Figure:
    """Draw the mean ± standard deviation over seeds, with a panel for each metric.

    Parameters
    ----------
    table, metrics
        As for `summarize_benchmark`.

    Returns
    -------
    matplotlib Figure
        With a row for each method, a color for each data set and classifier, and chance levels.
    """
    from planewise.plotting.summary import plot_summary

    return plot_summary(table, _select_metrics(table, metrics), "method")


def _select_metrics(table: pd.DataFrame, metrics: Sequence[str] | None) -> list[str]:
    known = list(table["metric"].unique())
    if metrics is None:
        return [name for name in MAIN_METRICS if name in known] or known
    return [validate_choice("metric", name, known) for name in _as_list(metrics)]


def _as_list(entries: Any) -> list[Any]:
    is_collection = isinstance(entries, list | tuple | range | set | np.ndarray | Iterator)
    return list(entries) if is_collection else [entries]


def _get_named_entries(argument: str, entries: Any) -> dict[Any, Any]:
    """Return `entries` by display name. A repeated name gets its position as a suffix."""
    if not isinstance(entries, Mapping):
        entries = _as_list(entries)
        names = [_get_entry_name(entry) for entry in entries]
        names = [f"{n} {i}" if names.count(n) > 1 else n for i, n in enumerate(names, 1)]
        entries = dict(zip(names, entries, strict=True))
    if not entries:
        raise InputError(f"{argument} requires at least one entry.")
    return dict(entries)


def _get_entry_name(entry: Any) -> str:
    match entry:
        case str():
            return entry
        case Dataset():
            return entry.name
        case tuple() | list():
            return "data"
        case Mapping():
            return ", ".join(map(_get_entry_name, entry.values()))
        case int() | float():
            return str(entry)
    return getattr(entry, "__name__", type(entry).__name__)


def _validate_method(method: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `method`, after checking their names and the method's."""
    arguments = settings | (dict(method) if isinstance(method, Mapping) else {"method": method})
    names = [n for n in inspect.signature(decision_map).parameters if n not in RESERVED_SETTINGS]
    for name in arguments:
        validate_choice("setting", name, [*names, "transductive"])
    if not callable(arguments.get("method", "guided")):
        validate_choice("method", arguments.get("method", "guided"), METHODS)
    return arguments


def _load_samples(name: Any, data: Any) -> tuple[Inputs, np.ndarray]:
    data = load_dataset(data) if isinstance(data, str) else data
    pair = (data.X, data.y) if isinstance(data, Dataset) else data
    if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[1] is None:
        raise InputError(f"Data set {name} must be a name, a Dataset with labels, or (X, y).")
    X = copy_rows(pair[0])
    return X, np.asarray(as_labels(pair[1], X))


def _fit_split(
    name: Any, X: Inputs, y: np.ndarray, classifiers: dict[Any, Any], seed: int, test_size: float
) -> Split:
    """Hold out `test_size` of each class, but never all of it, and fit each classifier."""
    order = np.random.default_rng(seed).permutation(len(y))
    by_class = pd.Series(order).groupby(y[order])
    sizes = by_class.transform("size").to_numpy()
    is_test = by_class.cumcount().to_numpy() < np.minimum(np.round(test_size * sizes), sizes - 1)
    split = Split(name, seed, X, y, order[~is_test], order[is_test], {})
    if min(len(split.train), len(split.test)) < 5:
        raise InputError(
            f"test_size={test_size} splits {name} into {len(split.train)} training and "
            f"{len(split.test)} test samples; each part requires at least 5."
        )
    for key, classifier in classifiers.items():
        split.models[key] = _fit_model(classifier, *split.copy_samples(split.train), seed)
    return split


def _fit_model(classifier: Any, X: Inputs, y: np.ndarray, seed: int) -> Any:
    from sklearn.base import clone
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    if isinstance(classifier, str):
        validate_choice("classifier", classifier, CLASSIFIER_NAMES)
        encoder = TableEncoder.from_table(X)
        if not (encoder.levels or encoder.indicators):
            return fit_classifier(classifier, X, y, seed)
        encode = FunctionTransformer(encoder.to_numeric).fit(X)
        return make_pipeline(encode, fit_classifier(classifier, encoder.to_numeric(X), y, seed))
    if hasattr(classifier, "get_params"):
        model = clone(classifier)
        unset = [name for name, value in model.get_params().items() if value is None]
        model.set_params(**{name: seed for name in unset if name.endswith("random_state")})
        return model.fit(X, y)
    if not callable(classifier) or is_torch_module(classifier):
        raise InputError(
            "A classifier must be a name, a scikit-learn estimator, or a function "
            f"(X, y, random_state) that returns a fitted model; got {type(classifier).__name__}."
        )
    return classifier(X, y, seed)


def _run_untimed(arguments: dict[str, Any], split: Split) -> None:
    """Execute a method's and the models' code once. Its errors recur in the timed run."""
    with warnings.catch_warnings(action="ignore"):
        list(_run_method(arguments, split, 8, None))


def _run_method(
    arguments: dict[str, Any],
    split: Split,
    resolution: int,
    score_surface: Callable[[DecisionMap], dict[str, float]] | None,
) -> Iterator[tuple[Any, DecisionMap | Exception, dict[str, float]]]:
    """Yield each classifier's name, its map of the test samples or the error, and the metrics."""
    arguments = dict(arguments, resolution=2, random_state=split.seed)  # Pixels are timed apart.
    is_transductive = arguments.pop("transductive", False)
    # A network is mapped in its own feature space, and without labels SDBM learns predictions.
    is_shared = arguments.get("method") in MODEL_INDEPENDENT_METHODS and not (
        is_transductive
        or arguments.keys() - {"method", "inverse", "scaling", *RESERVED_SETTINGS}
        or any(map(is_torch_module, split.models.values()))
    )
    shared, surface_metrics = None, {}
    for classifier, model in split.models.items():
        try:
            if shared is None:
                fitted, fit_seconds = _fit_map(model, split, is_transductive, arguments)
            else:
                fitted = shared.with_model(model)
            result, pixel_seconds = _measure_call(fitted.window, resolution=resolution)
            result, project_seconds = _measure_call(
                result.with_rows, *split.copy_samples(split.test)
            )
            metrics = compute_metrics(result) if score_surface else {}
            if score_surface and shared is None:
                X_train = copy_rows(split.X, split.train[: len(split.test)])
                unseen = result.with_rows(X_train) if is_transductive else result
                surface_metrics = score_surface(unseen)
        except Exception as error:  # Any error of a user's code must leave the other results.
            yield classifier, error, {"failed": 1}
            continue
        shared = fitted if is_shared else None
        times = {"fit": fit_seconds, "project": project_seconds, "pixel": pixel_seconds}
        metrics |= surface_metrics | {f"{name} seconds": value for name, value in times.items()}
        yield classifier, result, metrics


def _fit_map(
    model: Any, split: Split, is_transductive: bool, arguments: dict[str, Any]
) -> tuple[DecisionMap, float]:
    if not is_transductive:
        return _measure_call(decision_map, model, *split.copy_samples(split.train), **arguments)
    classes = {} if hasattr(model, "classes_") else {"classes": np.unique(split.y)}
    return _measure_call(decision_map, model, copy_rows(split.X, split.test), **classes | arguments)


def _score_surface(unseen: DecisionMap, resolution: int, n_neighbors: int) -> dict[str, float]:
    """Measure the pixel dimension, and the round trip of samples that the fit has not seen."""
    space, fitted_features = unseen.space, unseen.space.transform(unseen.fitted_samples.inputs)
    features = space.transform(unseen.samples.inputs)
    returned = unseen.surface.inverse(unseen.embedding)
    # A feature that is nearly constant in the fitted samples would otherwise dominate the error.
    ranges = np.maximum(np.ptp(np.vstack([fitted_features, features]), axis=0), 1)
    max_side = int(np.sqrt(MAX_SCORED_PIXEL_VALUES / space.feature_count))
    grid = unseen.grid.limit_resolution(min(resolution, max_side))
    pixels = unseen if grid == unseen.grid else unseen.window(resolution=grid.shape)
    k = min(n_neighbors, len(features))
    return {
        "reconstruction error": np.mean((returned - features) ** 2),
        "round-trip error": np.mean(((returned - features) / ranges) ** 2),
        "chance round-trip error": np.mean(((fitted_features.mean(0) - features) / ranges) ** 2),
        "data dimension": local_dimension(features / ranges, k).mean,
        "round-trip dimension": local_dimension(returned / ranges, k).mean,
        "pixel dimension": pixels.local_dimension(min(n_neighbors, len(grid.points))).mean,
        "fitted samples": len(fitted_features),
    }


def _measure_call[R](function: Callable[..., R], *args: Any, **kwargs: Any) -> tuple[R, float]:
    """Return the result of the call, and its wall-clock seconds."""
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start
