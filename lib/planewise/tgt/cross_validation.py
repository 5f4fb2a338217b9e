"""Decide whether a translation explains its pair, by repeated two-fold cross-validation."""

from dataclasses import dataclass, field, replace

import numpy as np

from planewise.parallel import limit_to_one_thread, show_progress
from planewise.tgt.objective import PairObjective, compute_correlations
from planewise.tgt.problem import MAX_SUBSAMPLE_SIZE, TranslationProblem, subsample_rows
from planewise.tgt.search import TranslationSearch, build_searches, solve_min_norm

N_SPLITS, FOLD_SUBSAMPLE_SIZE, MIN_GROUP_SIZE = 5, 128, 5
MIN_GAIN, MIN_STANDARD_ERRORS = 0.1, 2  # For a significant gain over no translation.
MIN_RELATIVE_GAIN = 0.5  # Of the gain of the dense mean difference, to explain a pair.
AUTO_RELATIVE_GAIN = 0.9  # Of the same gain, for k="auto" to stop.
MIN_OVERLAP_SCORE = 0.2  # With no translation, for groups to count as overlapping.
K_CANDIDATES = (1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 70, 100, 150, 200, 300, 500)
MIN_SUBSTITUTE_CORRELATION, MAX_SUBSTITUTE_LOSS = 0.7, 0.05


@dataclass(frozen=True, eq=False)
class PairResult:
    """One pair's translation and its assessment. `reason` is empty if the pair is explained."""

    k: int
    delta: np.ndarray
    reason: str
    held_out_score: float
    stability: np.ndarray
    stop_reason: str
    substitutes: dict[int, list[tuple[int, float]]]
    score_by_k: dict[int, float] = field(default_factory=dict)


type PairResults = dict[tuple[int, int], PairResult]


def cross_validate_search(
    problem: TranslationProblem, k: int | str, transitive: bool
) -> PairResults:
    """Run the default solver on all samples and on each fold. `k` is a count or "auto"."""
    results = {}
    with limit_to_one_thread():
        folds = problem.split_halves(N_SPLITS)
        for search in show_progress(build_searches(problem, transitive), "Explaining pairs"):
            fit = _select_k(search) if isinstance(k, str) else (k, search.fit(k), {})
            size, offsets, curves = fit
            for i, result in enumerate(_cross_validate_offsets(search, folds, size, offsets)):
                pair = search.objectives[i].a, search.objectives[i].b
                results[pair] = replace(result, score_by_k={n: curves[n][i] for n in curves})
    return results


def validate_in_sample(
    problem: TranslationProblem, k: int, deltas: np.ndarray, stop_reason: str
) -> PairResults:
    """Assess the `deltas` of a solver that runs only once, on the samples that it was fitted to."""
    results = {}
    for a, b in show_progress(problem.pairs, "Assessing pairs"):
        objective, delta = PairObjective.from_problem(problem, a, b), deltas[a, b]
        candidates = np.array([delta / problem.feature_scale, objective.mean_difference])
        sample_scores = objective.evaluate_amounts(candidates).sample_scores
        result = _validate_pair(objective, k, candidates[0], *sample_scores)
        results[a, b] = replace(result, delta=delta, held_out_score=np.nan, stop_reason=stop_reason)
    return results


def _select_k(search: TranslationSearch) -> tuple[int, np.ndarray, dict[int, np.ndarray]]:
    """Return the smallest sufficient k, its offsets, and the pairs' scores at each k tried."""
    max_k = min(len(search.problem.free), K_CANDIDATES[-1])
    pairs = search.objectives
    baselines = [pair.evaluate_amounts(np.outer([0, 1], pair.mean_difference)) for pair in pairs]
    zero_score, dense_score = np.mean([baseline.score for baseline in baselines], axis=0)
    required_gain = max(AUTO_RELATIVE_GAIN * (dense_score - zero_score), MIN_GAIN)
    offsets, curves, gains = {}, {}, {}
    for k in show_progress([*(k for k in K_CANDIDATES if k < max_k), max_k], "Selecting k"):
        for refine in (False, True):
            offsets[k] = search.fit(k, refine=refine)
            evaluations = search.evaluate_offsets(offsets[k][None])
            curves[k] = np.concatenate([pair.score for pair in evaluations])
            gains[k] = curves[k].mean() - zero_score
            if gains[k] < 2 / 3 * required_gain:  # Refinement cannot make up the remainder.
                break
        # If even the dense mean difference gains little, more features would only fit noise.
        if gains[k] >= required_gain or (dense_score - zero_score < MIN_GAIN and k >= 5):
            break
    if gains[k] < required_gain:
        best = max(gains.values())
        k = next(k for k, gain in gains.items() if gain >= min(best, AUTO_RELATIVE_GAIN * best))
    return k, offsets[k], curves


def _cross_validate_offsets(
    search: TranslationSearch, folds: list[TranslationProblem], k: int, offsets: np.ndarray
) -> list[PairResult]:
    """Assess `offsets`, fitted on all samples, by refitting on each fold."""
    fold_searches = [search.with_problem(fold, FOLD_SUBSAMPLE_SIZE) for fold in folds]
    fits = [fold.fit(k, refine=False) for fold in show_progress(fold_searches, "Cross-validating")]
    results = []
    for i, objective in enumerate(search.objectives):
        fold_objectives = [fold.objectives[i] for fold in fold_searches]
        fold_amounts = np.array(list(map(search.get_amounts, fits, fold_objectives)))
        dense_amounts = np.array([fold.mean_difference for fold in fold_objectives[:2]])
        rows = np.concatenate(objective.rows)
        is_held_out = np.array([~fold.is_grouped[rows] for fold in folds])
        scores = objective.evaluate_amounts(np.vstack([fold_amounts, dense_amounts])).sample_scores
        held_out_scores = (scores[: len(folds)] * is_held_out).sum(axis=0) / N_SPLITS
        dense_scores = (scores[len(folds) :] * is_held_out[:2]).sum(axis=0)
        amounts = search.get_amounts(offsets, objective)
        result = _validate_pair(objective, k, amounts, held_out_scores, dense_scores)
        results.append(replace(result, stability=(fold_amounts != 0).mean(axis=0)))
    return results


def _validate_pair(
    objective: PairObjective,
    k: int,
    amounts: np.ndarray,
    sample_scores: np.ndarray,
    dense_scores: np.ndarray,
) -> PairResult:
    """Assess `amounts` from the per-sample scores of the solver and the dense mean difference."""
    evaluation = objective.evaluate_amounts(np.outer([0, 1], amounts))
    zero_scores, final_scores = evaluation.sample_scores

    def compute_significant_gain(scores: np.ndarray) -> float:
        gain = (scores - zero_scores) @ objective.sample_weights
        error = objective.estimate_variance(scores - zero_scores) ** 0.5
        return gain if gain >= max(MIN_GAIN, MIN_STANDARD_ERRORS * error) else 0

    # The folds test the solver, so the returned translation must also gain significantly.
    gain = min(compute_significant_gain(sample_scores), compute_significant_gain(final_scores))
    dense_gain = compute_significant_gain(dense_scores)
    if min(map(len, objective.rows)) < MIN_GROUP_SIZE:
        reason = "a group has too few rows"
    elif gain and gain >= MIN_RELATIVE_GAIN * dense_gain:
        reason = ""
    elif dense_gain:
        reason = "more features are needed"
    elif evaluation.score[0] >= MIN_OVERLAP_SCORE:
        reason = "the groups overlap"
    else:
        reason = "no translation lands one group on the other"

    uses_all = np.count_nonzero(amounts) == k
    stop_reason = "k features used" if uses_all else "more features did not help"
    if evaluation.score[1] > 1 - 1e-9:
        stop_reason = "every point matched"
    substitutes = {} if reason else _find_substitutes(objective, amounts)
    delta, stability = amounts * objective.problem.feature_scale, np.full(len(amounts), np.nan)
    score = sample_scores @ objective.sample_weights
    return PairResult(k, delta, reason, score, stability, stop_reason, substitutes)


def _find_substitutes(
    objective: PairObjective, amounts: np.ndarray
) -> dict[int, list[tuple[int, float]]]:
    """Map the 5 largest features to correlated ones that score as well, with their amounts."""
    problem, groups = objective.problem, (objective.a, objective.b)
    features = np.argsort(-np.abs(amounts), kind="stable")[: np.count_nonzero(amounts)][:5]
    rows = [subsample_rows(problem.rows[group], MAX_SUBSAMPLE_SIZE // 4) for group in groups]
    values = problem.X_clean[np.concatenate(rows)]
    correlations = np.abs(compute_correlations(values, features)) * (amounts == 0)
    substitutes: dict[int, list[tuple[int, float]]] = {}
    for feature, correlation in zip(features, correlations, strict=True):
        top = np.argsort(-correlation, kind="stable")[:3]
        for substitute in top[correlation[top] >= MIN_SUBSTITUTE_CORRELATION]:
            if amount := _fit_substitute(objective, amounts, feature, substitute):
                substitutes.setdefault(feature, []).append((substitute, amount))
    return substitutes


def _fit_substitute(
    objective: PairObjective, amounts: np.ndarray, feature: int, substitute: int
) -> float:
    """Return the amount of `substitute` that replaces `feature` in `amounts`, or 0 if none does."""
    displacement = amounts[feature] * objective.jacobian[feature]
    estimate = solve_min_norm(objective.jacobian[substitute, None], displacement)[0]
    trials = np.tile(amounts, (4, 1))  # Row 0 is the unchanged reference.
    trials[1:, feature] = 0
    limits = objective.limits[:, substitute]
    trials[1:, substitute] = np.clip(estimate * np.array([1, 0.8, 1.25]), *limits)
    result = objective.evaluate_amounts(trials)
    # Without a test of the displacement, any feature could replace one that adds little score.
    errors = np.linalg.norm(result.displacement - result.displacement[0], axis=1)
    is_valid = errors <= 0.5 * np.linalg.norm(displacement)
    is_valid &= result.score >= result.score[0] - MAX_SUBSTITUTE_LOSS
    is_valid[0] = False
    best = np.where(is_valid, result.score, -1).argmax()
    return float(trials[best, substitute] * objective.problem.feature_scale[substitute])
