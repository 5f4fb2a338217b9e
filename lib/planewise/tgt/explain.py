"""Entry points that run a solver on a problem, and tabulate translations beside baselines."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from itertools import permutations
from typing import Any, Literal

import numpy as np
import pandas as pd

from planewise.parallel import limit_to_one_thread
from planewise.plotting.data import format_signed
from planewise.tables import as_table
from planewise.tgt.cross_validation import PairResults, cross_validate_search, validate_in_sample
from planewise.tgt.explanation import AnnDataSource, Explanation
from planewise.tgt.groups import sort_group_names
from planewise.tgt.problem import (
    Bounds,
    TranslationProblem,
    get_feature_index,
    keep_largest_amounts,
)
from planewise.tgt.published import Published
from planewise.tgt.search import MAX_NARROW_FEATURES, fit_scale_factors, search_translations
from planewise.validation import InputError, validate_choice, validate_integer, validate_real

DEFAULT_K = 3

type Solver = str | Published | Callable[[TranslationProblem, int], np.ndarray]


def explain_groups(
    X: Any,
    projection: Any,
    groups: Any,
    k: int | Literal["auto"] | None = None,
    epsilon: float | None = None,
    frozen: Iterable[Hashable] | None = (),
    bounds: Bounds = "mean",
    solver: Solver = "auto",
    random_state: int = 0,
    *,
    max_shift: float | None = None,
    distance: str = "plain",
    stretch: bool = False,
    layer: str | None = None,
    use_raw: bool = False,
    device: str = "cpu",
) -> Explanation:
    """Find, for each pair of groups a and b, a sparse delta such that r(a + delta) matches r(b).

    The problem is that of Transitive Global Translations (Plumb et al. 2020), but the default
    solver treats each pair separately, and is not transitive. The delta from b to a is the
    negative of that from a to b. A pair counts as explained only if its translation scores
    significantly above no translation on held-out samples: see `pairs["explained"]`.

    Parameters
    ----------
    X : table of shape (n_samples, n_features)
        An array, data frame, sparse matrix or AnnData. Text columns and missing values are
        encoded as indicator features, and the projection is then replaced by a surrogate.
    projection : transformer, callable, torch module or array of shape (n_samples, 2)
        The fitted projection r, of which the first two components count, or a key of an AnnData's
        `obsm`. Coordinates, a fitted t-SNE, and a stochastic or batch-dependent projection are
        replaced by a surrogate, which must predict held-out samples well.
    groups : array-like of shape (n_samples,)
        Labels, or a column of an AnnData's `obs`. A Series is aligned with the index of `X`.
        Missing labels are excluded, as are -1, -2 and -3 beside cluster labels from 0.
    k : int or "auto", default=None
        The maximum number of features in a translation. "auto" selects, for each pair, the
        smallest number up to 500 that achieves 90% of the gain of all features. None is "auto" if
        over 50 features can change and `solver` is "auto" or "transitive", and otherwise 3.
    epsilon : float, default=None
        The matching radius in the embedding. None selects the smallest at which each group matches
        95% of itself.
    frozen : list, default=()
        The names of features that must not change.
    bounds : {"mean", "data"}, dict or None, default="mean"
        "mean" keeps a translated group's mean within each observed range, and an amount within 4
        times the mean difference. "data" keeps 95% of the group in range, but allows the mean
        difference. A dict of `(low, high)` by feature binds every sample, and leaves other features
        at "data". No amount opposes the mean difference, unless None removes all of this.
    solver : {"auto", "transitive", "published"}, Published or callable, default="auto"
        "auto" is a deterministic, unit-invariant search for each pair. "transitive" uses one set
        of features for all pairs, so that a to b plus b to c equals a to c. "published" is the
        replication's gradient descent, which `Published` configures and which ignores
        the observed range. A function `solver(problem, k)` maps a `TranslationProblem` to `deltas`.
    random_state : int, default=0
        Seeds the cross-validation splits and the published solver.
    max_shift : float, default=None
        The largest amount, in standard deviations of its feature, under every solver. It replaces
        the limit of the observed range. A dict of `bounds` and the sign constraint still apply.
    distance : {"plain", "squared"}, default="plain"
        Whether `epsilon` bounds the squared distance, as in the papers' equations.
    stretch : bool, default=False
        Whether each changed feature may also be scaled.
    layer : str, default=None
        The key of an AnnData's `layers` to read instead of its `X`.
    use_raw : bool, default=False
        Whether to read an AnnData's `raw` instead of its `X`.
    device : str, default="cpu"
        The device on which a surrogate trains.

    Returns
    -------
    Explanation

    Examples
    --------
    >>> import planewise as pw
    >>> iris = pw.load_dataset("iris")
    >>> explanation = pw.explain_groups(iris.X, pw.fit_projection("pca", iris.X), iris.y)
    >>> bool(explanation.between("setosa", "versicolor")["petal length (cm)"] > 0)
    True
    """
    if k is not None:
        k = validate_choice("k", k, ["auto"]) if isinstance(k, str) else validate_integer("k", k)
    solver = _resolve_solver(solver)
    if k == "auto" and not isinstance(solver, str):
        raise InputError("k='auto' requires solver='auto' or 'transitive'. Pass an integer k.")
    if stretch and solver == "transitive":
        raise InputError("stretch=True scales each pair separately; solver='transitive' cannot.")
    source = AnnDataSource(layer, use_raw)
    problem = TranslationProblem(
        source.select_values(X),
        projection,
        groups,
        epsilon,
        frozen=frozen,
        bounds=bounds,
        max_shift=max_shift,
        distance=distance,
        sort=False,  # Renaming the groups must not change the result.
        random_state=random_state,
        device=device,
    )
    if k is None:
        is_wide = len(problem.free) > MAX_NARROW_FEATURES
        k = "auto" if is_wide and isinstance(solver, str) else DEFAULT_K
    if isinstance(solver, str):
        results = cross_validate_search(problem, k, solver == "transitive")
    else:
        solutions, stop_reason = _run_solver(problem, [int(k)], solver)
        results = validate_in_sample(problem, int(k), solutions[int(k)], stop_reason)
    return replace(_build_explanation(problem, k, results, stretch), source=source)


def solve_translations(
    problem: TranslationProblem, ks: Iterable[int], solver: Solver = "auto"
) -> dict[int, np.ndarray]:
    """Find translations for several values of k. A built-in solver shares work among them.

    Parameters
    ----------
    problem : TranslationProblem
    ks : list of int
        The maximum numbers of features in a translation.
    solver : {"auto", "transitive", "published"}, Published or callable, default="auto"
        As in `explain_groups`.

    Returns
    -------
    dict of ndarray of shape (n_groups, n_groups, n_features)
        The translations, by k.

    Examples
    --------
    >>> import planewise as pw
    >>> iris = pw.load_dataset("iris")
    >>> problem = pw.TranslationProblem(iris.X, pw.fit_projection("pca", iris.X), iris.y)
    >>> pw.solve_translations(problem, [1, 2])[2].shape
    (3, 3, 4)
    """
    sizes = [validate_integer("k", k) for k in ks] if isinstance(ks, Iterable) else []
    if not sizes:
        raise InputError(f"ks must be a non-empty list of integers, such as [1, 3]; got {ks!r}.")
    return _run_solver(problem, sizes, _resolve_solver(solver))[0]


def score_translations(
    X: Any,
    projection: Any,
    groups: Any,
    translations: Mapping[tuple[Any, Any], Mapping[Any, float]] | pd.DataFrame,
    epsilon: float | None = None,
    *,
    distance: str = "plain",
    layer: str | None = None,
    use_raw: bool = False,
    random_state: int = 0,
    device: str = "cpu",
) -> pd.DataFrame:
    """Score given translations with the metrics and baselines of `explain_groups`.

    Parameters
    ----------
    X, projection, groups, epsilon, distance, layer, use_raw, random_state, device
        As in `explain_groups`.
    translations : dict or DataFrame
        `{(source, target): {feature: amount}}`, or a table with the columns source, target,
        feature and amount, such as `Explanation.changes`. Other features are unchanged.

    Returns
    -------
    DataFrame
        A row for each given pair, as in `Explanation.pairs`. The mean difference is truncated to
        the number of features that the pair changes.

    Examples
    --------
    >>> import planewise as pw
    >>> iris = pw.load_dataset("iris")
    >>> amounts = {("setosa", "versicolor"): {"petal length (cm)": 3.5}}
    >>> table = pw.score_translations(iris.X, pw.fit_projection("pca", iris.X), iris.y, amounts)
    >>> bool(table["gap closed"][0] > 0)
    True
    """
    amounts_by_pair = _parse_translations(translations)
    X = AnnDataSource(layer, use_raw).select_values(X)
    problem = TranslationProblem(
        X, projection, groups, epsilon, distance=distance, random_state=random_state, device=device
    )
    deltas, k_by_pair, names = problem.no_translation(), {}, problem.groups
    for pair, amounts in amounts_by_pair.items():
        a, b = (names.index(validate_choice("group", name, names)) for name in pair)
        if a == b:
            raise InputError(f"A translation requires two different groups; got {pair!r}.")
        for feature, amount in amounts.items():
            index = get_feature_index("feature", feature, problem.columns)
            deltas[a, b, index] = validate_real(f"The amount of {feature!r}", amount)
        k_by_pair[a, b] = int(np.count_nonzero(deltas[a, b]))
    return _build_score_table(problem, deltas, problem.scores(deltas), k_by_pair)


def _resolve_solver(solver: Solver) -> Solver:
    """Validate `solver`. A string is returned only for the built-in searches."""
    if not (isinstance(solver, Published) or callable(solver)):
        validate_choice("solver", solver, ("auto", "transitive", "published"))
    return Published() if solver == "published" else solver


def _run_solver(
    problem: TranslationProblem, ks: list[int], solver: Solver
) -> tuple[dict[int, np.ndarray], str]:
    """Return the translations by k, and the reason why the solver stopped."""
    # Threads slow down the many small products, and their rounding could change a selection.
    with limit_to_one_thread():
        if isinstance(solver, str):
            return search_translations(problem, ks, solver == "transitive"), ""
        if not isinstance(solver, Published):
            deltas = {k: _validate_deltas(solver(problem, k), problem, k) for k in ks}
            return deltas, "the solver returned"
        result = solver.descend(problem)
        best_fits = {k: result.find_best_fit(problem, k, solver.keep) for k in ks}
    steps = result.steps[best_fits[max(ks)]]
    stop_reason = "step limit" if steps == solver.max_steps else f"no gain after {steps:,} steps"
    deltas = {k: result.get_deltas(k, solver.keep, fit) for k, fit in best_fits.items()}
    return {k: problem.clip_amounts(deltas[k]) for k in ks}, stop_reason


def _validate_deltas(deltas: np.ndarray, problem: TranslationProblem, k: int) -> np.ndarray:
    """Check a custom solver's result for shape, sparsity, antisymmetry and constraints."""
    shape = problem.no_translation().shape
    if not isinstance(deltas, np.ndarray) or deltas.shape != shape or not np.isfinite(deltas).all():
        raise InputError(f"solver must return an array of finite numbers, of shape {shape}.")
    deltas = deltas.astype(float)
    if np.count_nonzero(deltas, axis=-1).max() > k:
        raise InputError(f"solver changed more than k={k} features for a pair.")
    if not np.allclose(deltas, -deltas.swapaxes(0, 1), atol=0):
        raise InputError("solver must return deltas[b, a] equal to the negative of deltas[a, b].")
    for index in np.setdiff1d(np.flatnonzero(deltas.any(axis=(0, 1))), problem.free):
        name = problem.features[index]
        raise InputError(f"solver changed {name!r}, a frozen or constant feature.")
    if not np.allclose(deltas, problem.clip_amounts(deltas), rtol=1e-9, atol=0):
        raise InputError("solver exceeded max_shift. Apply `problem.clip_amounts` to its result.")
    bounded = np.flatnonzero(problem.constraints.is_explicit)
    for a, b in problem.pairs:
        (lower, upper), amounts = problem.room(a, b, bounded), deltas[a, b, bounded]
        for index in bounded[(amounts < lower) | (amounts > upper)]:
            raise InputError(f"solver moved {problem.features[index]!r} out of its bounds.")
    return deltas


def _parse_translations(translations: Any) -> Mapping[tuple[Any, Any], Any]:
    """Return each pair's amounts by feature."""
    table = None if isinstance(translations, Mapping) else as_table(translations, "translations")
    if isinstance(table, pd.DataFrame) and {"source", "target", "feature", "amount"} <= set(table):
        if "factor" in table and (table["factor"] != 1).any():
            raise InputError("translations has scale factors. Use `Explanation.score` instead.")
        by_pair = table.groupby(["source", "target"], sort=False)
        translations = {pair: rows.set_index("feature")["amount"] for pair, rows in by_pair}
    if isinstance(translations, Mapping) and translations:
        has_pairs = all(isinstance(pair, tuple) and len(pair) == 2 for pair in translations)
        if has_pairs and all(isinstance(v, Mapping | pd.Series) for v in translations.values()):
            return translations
    raise InputError(
        "translations must be {(source, target): {feature: amount}}, or a table with the columns "
        "source, target, feature and amount."
    )


def _build_explanation(
    problem: TranslationProblem, k: int | str, results: PairResults, stretch: bool
) -> Explanation:
    """Assemble the `results` of the pairs a < b, with the groups sorted by name."""
    deltas = problem.no_translation()
    for (a, b), result in results.items():
        deltas[a, b] = result.delta
        deltas[b, a] -= deltas[a, b]
    factors = fit_scale_factors(problem, deltas) if stretch else None
    scores = problem.scores(deltas) if factors is None else problem.score_stretched(deltas, factors)

    names = sort_group_names(problem.groups)
    order = [problem.groups.index(name) for name in names]
    results = {pair: results[min(pair), max(pair)] for pair in permutations(order, 2)}
    k_by_pair = {pair: result.k for pair, result in results.items()}
    pairs = _build_score_table(problem, deltas, scores, k_by_pair)
    reasons = pd.Series([result.reason for result in results.values()])
    reasons[(reasons == "") & (pairs["gap closed"] < 0)] = "the translation takes the centres apart"
    pairs["held out"] = [result.held_out_score for result in results.values()]
    pairs["explained"], pairs["reason"] = reasons == "", reasons
    pairs["stopped"] = [result.stop_reason for result in results.values()]
    curve = [
        (problem.groups[a], problem.groups[b], *point)
        for (a, b), result in results.items()
        for point in result.score_by_k.items()
    ]
    index = np.ix_(order, order)
    sources, targets = pd.Index(names, name="source"), pd.Index(names, name="target")
    scaling = None if factors is None else (factors[index], problem.compute_pivots(deltas)[index])
    return Explanation(
        members={problem.groups[group]: problem.rows[group] for group in order},
        features=problem.features,
        k=k,
        epsilon=problem.epsilon,
        correctness=pd.DataFrame(scores[0][index], sources, targets),
        coverage=pd.DataFrame(scores[1][index], sources, targets),
        pairs=pairs,
        changes=_build_change_table(problem, factors, results, pairs["explained"]),
        curve=pd.DataFrame(curve, columns=["source", "target", "k", "score"]),
        means=pd.DataFrame(problem.means[order], names, problem.features),
        spread=pd.Series(problem.feature_scale, problem.features),
        embedding=problem.embedding,
        left_out=int(np.sum(~problem.is_grouped)),
        fidelity=problem.fidelity,
        deltas=deltas[index],
        scaling=scaling,
        projector=problem.projector,
        columns=problem.columns,
        domain=problem.domain,
    )


def _build_score_table(
    problem: TranslationProblem,
    deltas: np.ndarray,
    scores: np.ndarray,
    k_by_pair: dict[tuple[int, int], int],
) -> pd.DataFrame:
    """Tabulate each pair's `scores` beside the baselines with the same number of features."""
    # Ranking by raw or by standardized size alone can give a weak baseline, so take the better.
    dense, truncated = problem.mean_difference(), np.stack([problem.no_translation()] * 2)
    for (a, b), k in k_by_pair.items():
        unclipped = (problem.means[b] - problem.means[a]) * (dense[a, b] != 0)
        for i, keys in enumerate((unclipped, unclipped / problem.spread)):
            truncated[i, a, b] = keep_largest_amounts(dense[a, b], k, keys)
    difference_scores = problem.scores(truncated).mean(axis=0).max(axis=0)
    zero_scores = problem.scores(problem.no_translation()).mean(axis=0)
    fractions_closed, records = problem.gap_closed(deltas), []
    for a, b in k_by_pair:
        support, rows = np.flatnonzero(deltas[a, b]), problem.rows[a]
        values = problem.domain.shift_values(problem.X_clean, rows, support, deltas[a, b, support])
        low, high = problem.constraints.observed_range[:, support]
        record = {
            "source": problem.groups[a],
            "target": problem.groups[b],
            "features": len(support),
            "correctness": scores[0, a, b],
            "coverage": scores[1, a, b],
            "score": scores[:, a, b].mean(),
            "no translation": zero_scores[a, b],
            "mean difference": difference_scores[a, b],
            "gap closed": fractions_closed[a, b],
            "out of range": ((values < low) | (values > high)).any(axis=1).mean(),
        }
        records.append(record)
    return pd.DataFrame(records)


def _build_change_table(
    problem: TranslationProblem, factors: np.ndarray | None, results: PairResults, mask: pd.Series
) -> pd.DataFrame:
    """Tabulate each pair's changed features, largest first. `mask` marks the explained pairs."""
    features, records = problem.features, []
    for ((a, b), result), is_explained in zip(results.items(), mask, strict=True):
        sign = 1 if a < b else -1
        delta, difference = sign * result.delta, problem.means[b] - problem.means[a]
        sizes = delta / problem.feature_scale
        for j in sorted(np.flatnonzero(sizes).tolist(), key=lambda j: -abs(sizes[j])):
            substitutes = " or ".join(
                f"{features[index]} ({format_signed(sign * amount)})"
                for index, amount in result.substitutes.get(j, [])
            )
            names = problem.groups[a], problem.groups[b], features[j]
            values = delta[j], difference[j], sizes[j], result.stability[j]
            factor = 1.0 if factors is None else factors[a, b, j]
            records.append((*names, *values, substitutes, is_explained, factor))
    columns = ["source", "target", "feature", "amount", "difference", "standard deviations"]
    columns += ["stability", "substitutes", "explained"]
    changes = pd.DataFrame(records, columns=[*columns, "factor"]).astype({"explained": bool})
    return changes[columns] if factors is None else changes
