"""The default solver: a deterministic search over supports and amounts, and over scale factors.

A linear model proposes candidates, the objective ranks them, and a pattern search refines the
amounts. A candidate holds an offset for each group, and translations are differences of offsets,
so one pair and all pairs on a shared support use the same search.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numba
import numpy as np

from planewise.parallel import show_progress
from planewise.tgt.objective import Evaluation, PairObjective, compute_redundancy, compute_size_cost
from planewise.tgt.problem import TranslationProblem

N_BEAM_FEATURES, BEAM_WIDTH, MAX_BEAM_DEPTH = 12, 6, 4
N_SMALLER_SUPPORTS = 2  # Evaluated for each size below the depth of the beam search.
BEAM_SIZE_PENALTY = 0.1  # For `compute_size_cost`, in units of the relative residual.
DIFFERENCE_MULTIPLES = np.array([[0.2], [1], [1.5], [2.2]])  # Of the mean difference.
N_REFERENCE_CANDIDATES = 1 + len(DIFFERENCE_MULTIPLES)
MIN_MULTIPLE = 0.2  # A least-squares fit keeps at least this multiple of the mean difference.
MIN_RELATIVE_DIFFERENCE, MIN_RELATIVE_EFFECT = 0.1, 0.001  # Fractions of the largest feature's.
N_REFINED_SUPPORTS = 3  # Including the reference support.
MAX_NARROW_FEATURES = 50  # A table with more free features is wide.
NEW_FEATURE_PENALTY = 0.012  # Outside the reference support: a smaller amount alone must not win.
MIN_SCORE_LEAD = 0.02  # To replace the reference support in a wide table, or under a surrogate.
COARSE_STEPS, FINE_STEPS = (0.25,), (0.15, 0.06)  # Before and after the support is selected.
SCALE_FACTORS = (0.5, 0.7, 1.4, 2.0)
MIN_SCALING_GAIN = 0.01  # A factor complicates an explanation, so it must gain this much score.


@dataclass(frozen=True, eq=False)
class CandidateGenerator:
    """Proposes candidates from a linear model of the projection.

    In each feature the offsets are a multiple of the group means, which preserves the order of
    the groups. A feature's amount is the range of its offsets.
    """

    profiles: np.ndarray  # (n_features, n_groups): the centered means, scaled to a range of 1.
    differences: np.ndarray  # (n_features,): the amounts of the mean difference.
    lower: np.ndarray  # (n_features,): the limits that all pairs allow.
    upper: np.ndarray
    effects: np.ndarray  # (n_features, 2 * n_groups): the displacements for an amount of 1.
    target: np.ndarray  # (2 * n_groups,): the centered centroids.
    is_redundant: np.ndarray  # Whether a near copy of a feature moves the embedding much more.
    group_std: np.ndarray | None  # Under a surrogate, each feature's deviation between all groups.

    @classmethod
    def from_search(cls, search: "TranslationSearch") -> Self:
        """Build the model of the groups of `search`, within the limits of all its objectives."""
        problem, groups, objectives = search.problem, search.groups, search.objectives
        means, centroids = problem.means[groups] / problem.feature_scale, problem.centres[groups]
        ranges = means.max(axis=0) - means.min(axis=0)
        ranges[ranges < 1e-9] = 0
        lower, upper = np.full(len(ranges), -np.inf), np.where(ranges > 0, np.inf, 0)
        for pair in objectives:  # NaN marks a feature in which the pair does not differ.
            difference = np.where(np.abs(pair.mean_difference) > 1e-9, pair.mean_difference, np.nan)
            low, high = np.sort(pair.limits * (ranges / difference), axis=0)
            lower, upper = np.fmax(lower, low), np.fmin(upper, high)
        profiles = ((means - means.sum(0) / len(groups)) / np.where(upper == 0, np.inf, ranges)).T
        effects = (profiles[:, :, None] * search.jacobian[:, None]).reshape(len(ranges), -1)
        target = (centroids - centroids.sum(axis=0) / len(groups)).ravel()
        is_redundant, group_std = np.asarray(objectives[0].redundancy) > 0, None
        if problem.fidelity is not None:
            counts = list(map(len, problem.rows))
            deviations = problem.means - np.average(problem.means, 0, counts)
            group_std = np.average(deviations**2, 0, counts) ** 0.5 / problem.feature_scale
        return cls(profiles, ranges, lower, upper, effects, target, is_redundant, group_std)

    def propose_candidates(self, k: int) -> np.ndarray:
        """Return offsets (n_candidates, n_groups, n_features) with at most `k` features.

        The first `N_REFERENCE_CANDIDATES` have the reference support: the features that contribute
        most to the centroid difference. A surrogate attributes contributions arbitrarily, so under
        one it has those that differ most, weighted by `group_std` to stabilize their ranking.
        """
        alignments = self.effects @ self.target
        sizes = self.differences * np.linalg.norm(self.profiles, axis=1)
        effects = self.differences * np.linalg.norm(self.effects, axis=1)
        sizes[effects < MIN_RELATIVE_EFFECT * effects.max()] = 0
        sizes[sizes < MIN_RELATIVE_DIFFERENCE * sizes.max()] = 0
        contributions = self.differences * alignments * ~self.is_redundant
        contributions[contributions < MIN_RELATIVE_DIFFERENCE**2 * contributions.max()] = 0
        extremes = np.copysign(self.differences + 3, alignments).clip(self.lower, self.upper)
        leading = contributions, sizes
        if self.group_std is not None:
            leading = sizes * self.group_std, contributions
        rankings = np.array([*leading, effects, extremes * alignments])
        ranks = _sort_descending(rankings).argsort()
        supports = (ranks < k) & (rankings > 0)
        fitted, unfitted = self._fit_amounts(supports)[0], supports * self.differences
        pool = np.flatnonzero(ranks[2:].min(axis=0) < N_BEAM_FEATURES)
        candidates = [fitted[:1], DIFFERENCE_MULTIPLES * unfitted[0]]
        candidates += [fitted[1:], DIFFERENCE_MULTIPLES * unfitted[1], unfitted[2:3]]
        candidates.append(self._run_beam_search(pool, min(k, len(pool), MAX_BEAM_DEPTH)))
        return self._build_offsets(np.concatenate(candidates))

    def swap_smallest_feature(self, offsets: np.ndarray) -> np.ndarray:
        """Return reference candidates with the top contributor in place of the smallest amount."""
        amounts = np.ptp(offsets, axis=0)
        retained = _sort_descending(amounts)[: np.count_nonzero(amounts)][:-1]
        contributions = self.differences * (self.effects @ self.target)
        contributions[retained] = -np.inf
        multiples = np.zeros((N_REFERENCE_CANDIDATES, len(amounts)))
        multiples[:, retained] = np.linspace(0.05, 1, len(multiples))[:, None]
        multiples[:, contributions.argmax()] = 1
        return self._build_offsets(multiples * self.differences)

    def _fit_amounts(
        self, supports: np.ndarray, features: np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Solve bounded least squares on each mask of `supports` over `features`."""
        lower = np.minimum(MIN_MULTIPLE * self.differences, self.upper)
        rows = np.where(self.lower == 0, lower, self.lower), self.differences, self.upper
        limits = np.ascontiguousarray(np.array(rows)[:, features])
        return _solve_bounded(supports, self.target, self.effects[features], limits)

    def _build_offsets(self, amounts: np.ndarray) -> np.ndarray:
        return amounts.clip(self.lower, self.upper)[:, None] * self.profiles.T

    def _run_beam_search(self, features: np.ndarray, depth: int) -> np.ndarray:
        """Grow supports by one of `features` at a time. Return the best amounts of each size."""
        bits, beam, results = 1 << np.arange(len(features)), np.zeros(1, int), []
        norms = np.linalg.norm(self.differences), np.linalg.norm(self.target) or 1
        for size in range(1, depth + 1):
            extended = np.unique((beam[:, None] | bits)[beam[:, None] & bits == 0])  # Bit masks.
            amounts, residuals = self._fit_amounts(extended[:, None] & bits > 0, features)
            size_costs = compute_size_cost(amounts, self.differences[features], norms[0])
            best = _sort_descending(-residuals / norms[1] - BEAM_SIZE_PENALTY * size_costs)
            beam = extended[best[:BEAM_WIDTH]]
            results.append(amounts[best[: BEAM_WIDTH if size == depth else N_SMALLER_SUPPORTS]])
        return np.concatenate(results) @ (features[:, None] == np.arange(len(self.differences)))


@dataclass(frozen=True, eq=False)
class TranslationSearch:
    """The search for offsets of `groups`, on one support for all their pairs' `objectives`."""

    problem: TranslationProblem
    groups: list[int]
    objectives: list[PairObjective]

    def with_problem(self, problem: TranslationProblem, size: int) -> Self:
        """Return this search on other samples of the same groups, subsampled to `size`."""
        objectives = [replace(old, problem=problem, subsample_size=size) for old in self.objectives]
        return replace(self, problem=problem, objectives=objectives)

    @cached_property
    def jacobian(self) -> np.ndarray:
        """The mean Jacobian of the pairs."""
        return np.add.reduce([pair.jacobian for pair in self.objectives]) / len(self.objectives)

    @cached_property
    def generator(self) -> CandidateGenerator:
        """The source of candidates."""
        return CandidateGenerator.from_search(self)

    def get_amounts(self, offsets: np.ndarray, objective: PairObjective) -> np.ndarray:
        """Return one pair's translations under `offsets` (..., n_groups, n_features)."""
        a, b = self.groups.index(objective.a), self.groups.index(objective.b)
        return (offsets[..., b, :] - offsets[..., a, :]).clip(*objective.limits)

    def evaluate_offsets(
        self, candidates: np.ndarray, objectives: list[PairObjective] | None = None
    ) -> list[Evaluation]:
        """Evaluate `candidates` on each of `objectives`, by default on all."""
        objectives = objectives or self.objectives
        return [pair.evaluate_amounts(self.get_amounts(candidates, pair)) for pair in objectives]

    def fit(self, k: int, *, refine: bool = True) -> np.ndarray:
        """Return offsets (n_groups, n_features) with at most `k` non-zero features."""
        candidates = self.generator.propose_candidates(k)
        evaluations, references = self.evaluate_offsets(candidates), slice(N_REFERENCE_CANDIDATES)
        if (values := _average_values(evaluations))[references].max() == -np.inf:
            # The reference support diverges, but one swap may preserve most of it.
            candidates[references] = self.generator.swap_smallest_feature(candidates[2])
            evaluations = self.evaluate_offsets(candidates)
            values = _average_values(evaluations)
        best_by_support: dict[bytes, int] = {}
        for index in (int(values[references].argmax()), *_sort_descending(values).tolist()):
            if values[index] > -np.inf:
                best_by_support.setdefault(candidates[index].any(axis=0).tobytes(), index)
        indices = list(best_by_support.values())[:N_REFINED_SUPPORTS]
        if not indices:
            return np.zeros_like(candidates[0])
        if refine:
            refined = [self._refine_offsets(candidates[index], COARSE_STEPS) for index in indices]
            candidates, indices = np.array(refined), list(range(len(refined)))
            evaluations = self.evaluate_offsets(candidates)
            values = _average_values(evaluations)
        has_new_features = candidates[..., ~candidates[indices[0]].any(axis=0)].any(axis=(1, 2))
        best = max(indices, key=(values - NEW_FEATURE_PENALTY * has_new_features).__getitem__)
        is_noisy = self.problem.fidelity is not None or len(self.problem.free) > MAX_NARROW_FEATURES
        if is_noisy and best != indices[0] and not self._has_lead(evaluations, best, indices[0]):
            best = indices[0]
        return self._refine_offsets(candidates[best], FINE_STEPS) if refine else candidates[best]

    def _has_lead(self, evaluations: list[Evaluation], index: int, reference: int) -> bool:
        """Return whether candidate `index` leads `reference` by more than sampling error."""
        lead, variance = 0.0, 0.0
        for objective, result in zip(self.objectives, evaluations, strict=True):
            lead += result.score[index] - result.score[reference]
            gains = result.sample_scores[index] - result.sample_scores[reference]
            variance += objective.estimate_variance(gains)
        # Correct for multiple tests: 1 standard error for 10 features, and 5 for 1,000.
        n_errors = np.log10(len(self.problem.free)) ** 1.5
        return lead > max(n_errors * variance**0.5, MIN_SCORE_LEAD * len(self.objectives))

    def _refine_offsets(self, offsets: np.ndarray, step_sizes: tuple[float, ...]) -> np.ndarray:
        """Run a pattern search on the support of `offsets`, one group at a time."""
        groups = self.groups[1:] if len(self.objectives) == 1 else self.groups
        for step_size, group in product(step_sizes if offsets.any() else (), groups):
            objectives = [pair for pair in self.objectives if group in (pair.a, pair.b)]
            index, axis = self.groups.index(group), objectives[0].centroid_difference
            steps = step_size * self._build_pattern(offsets, index, axis)
            for objective in objectives:
                current = self.get_amounts(offsets, objective)
                sign = 1 if objective.b == group else -1
                steps = sign * (np.clip(current + sign * steps, *objective.limits) - current)
            trials = np.repeat(offsets[None], len(steps), axis=0)
            trials[:, index] += steps
            ranges = np.ptp(trials, axis=1)[:, offsets.any(axis=0)]
            trials = trials[(ranges > 1e-9 * ranges[0]).all(axis=1)]  # Preserve the support.
            offsets = trials[_average_values(self.evaluate_offsets(trials, objectives)).argmax()]
        return offsets

    def _build_pattern(self, offsets: np.ndarray, index: int, axis: np.ndarray) -> np.ndarray:
        """Return 0 and ± steps: radial, along and across `axis`, and in the 2 largest amounts."""
        support = offsets.any(axis=0)
        radial = (len(offsets) * offsets[index] - offsets.sum(axis=0)) / (len(offsets) - 1)
        steps = [radial]
        if support.sum() > 1:
            axes = np.array([axis, axis[::-1] * [-1, 1]]) / 2
            steps += list(solve_min_norm(support[:, None] * self.jacobian, axes))
            largest = _sort_descending(np.abs(radial))[:2, None]
            steps += list(1.5 * radial * (largest == np.arange(len(radial))))
        return np.vstack([np.zeros_like(radial), steps, np.negative(steps)])


def build_searches(problem: TranslationProblem, transitive: bool) -> list[TranslationSearch]:
    """Return one search for all pairs if `transitive`, and otherwise one for each pair."""
    pairs = show_progress(problem.pairs, "Linearizing the projection")
    objectives = [PairObjective.from_problem(problem, a, b) for a, b in pairs]
    redundancy = compute_redundancy(objectives)
    objectives = [replace(objective, redundancy=redundancy) for objective in objectives]
    if transitive:
        return [TranslationSearch(problem, list(range(len(problem.rows))), objectives)]
    return [TranslationSearch(problem, [pair.a, pair.b], [pair]) for pair in objectives]


def search_translations(
    problem: TranslationProblem, ks: list[int], transitive: bool
) -> dict[int, np.ndarray]:
    """Return `deltas` with at most k features, for each k of `ks`."""
    deltas = {k: problem.no_translation() for k in ks}
    tasks = list(product(build_searches(problem, transitive), deltas))
    for search, k in show_progress(tasks, "Explaining pairs"):
        offsets = search.fit(k)
        for pair in search.objectives:
            deltas[k][pair.a, pair.b] = search.get_amounts(offsets, pair) * problem.feature_scale
    return {k: forward - forward.swapaxes(0, 1) for k, forward in deltas.items()}


def fit_scale_factors(problem: TranslationProblem, deltas: np.ndarray) -> np.ndarray:
    """Select scale factors on the support of `deltas` greedily, adding no bound violations."""
    factors, pivots = np.ones_like(deltas), problem.compute_pivots(deltas)
    low, high = problem.constraints.low, problem.constraints.high

    def evaluate_factor(a: int, b: int, factor: np.ndarray) -> tuple[float, np.ndarray]:
        scores, violations = [], np.zeros(len(factor), int)
        for pair, scale in (((a, b), factor), ((b, a), 1 / factor)):
            samples = problem.transform_group(pair[0], deltas[pair], scale, pivots[pair])
            scores.append(problem.score_points(problem.projector.transform(samples), pair[1]))
            violations += ((samples < low) | (samples > high)).sum(axis=0)
        return float(np.mean(scores)), violations

    for a, b in show_progress(problem.pairs, "Fitting scale factors"):
        best = factors[a, b]
        best_score, max_violations = evaluate_factor(a, b, best)
        for feature in np.flatnonzero(deltas[a, b]).tolist():
            if best_score >= 1 - MIN_SCALING_GAIN:
                break
            stds = [problem.X_clean[problem.rows[group], feature].std() for group in (a, b)]
            is_constant = min(stds) <= 1e-9 * problem.spread[feature]
            std_ratio = 1 if is_constant else np.clip(stds[1] / stds[0], 0.1, 10)
            for factor in (std_ratio, *SCALE_FACTORS):
                trial = np.where(np.arange(len(best)) == feature, factor, best)
                score, violations = evaluate_factor(a, b, trial)
                if score > best_score + MIN_SCALING_GAIN and (violations <= max_violations).all():
                    best, best_score = trial, score
        factors[a, b], factors[b, a] = best, 1 / best
    return factors


def solve_min_norm(jacobian: np.ndarray, displacements: np.ndarray) -> np.ndarray:
    """Solve `amounts @ jacobian = displacements` by ridge-regularized least squares."""
    gram = jacobian.T @ jacobian
    gram += (1e-6 * gram.trace() or 1) * np.eye(2)
    return (jacobian @ np.linalg.solve(gram, displacements.T)).T


@numba.njit(cache=True, nogil=True)
def _solve_bounded(
    supports: np.ndarray, target: np.ndarray, effects: np.ndarray, amount_limits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Minimize |amounts @ effects - target| within the limits, on each mask of `supports`.

    `amount_limits` has the rows lower, start and upper. Conjugate gradients run from the start, and
    restart whenever an amount reaches a limit. Return the amounts and the residual norms.
    """
    lower, start, upper = amount_limits[0], amount_limits[1], amount_limits[2]
    amounts, squared_norms = np.zeros(supports.shape), np.zeros(len(supports))
    gradient, direction, residual = np.zeros(len(start)), np.zeros(len(start)), target.copy()
    for s, x in enumerate(amounts):
        support = np.nonzero(supports[s])[0]
        previous, tolerance = np.inf, 0.0
        for j in support:
            x[j] = min(max(start[j], lower[j]), upper[j])
        for _ in range(3 * len(support) + 5):
            squared_norms[s] = current = slope = curvature = 0.0
            for axis in range(len(target)):
                residual[axis] = target[axis] - _sum_products(x, effects[:, axis], support)
                squared_norms[s] += residual[axis] ** 2
            for j in support:
                descent = _sum_products(effects[j], residual, range(len(target)))
                is_free = x[j] < upper[j] if descent > 0 else x[j] > lower[j]
                gradient[j] = descent * is_free
                current += gradient[j] ** 2
            tolerance, max_step = max(tolerance, 1e-8 * current), np.inf
            if current <= tolerance:
                break
            for j in support:
                direction[j] = gradient[j] + current / previous * direction[j]
                slope += gradient[j] * direction[j]
                if direction[j] != 0:
                    limit = upper[j] if direction[j] > 0 else lower[j]
                    max_step = min(max_step, (limit - x[j]) / direction[j] * (1 + 1e-9))
            for axis in range(len(target)):
                curvature += _sum_products(direction, effects[:, axis], support) ** 2
            step = min(slope / max(curvature, 1e-300), max_step)
            previous = np.inf if step == max_step else current
            for j in support:
                x[j] = min(max(x[j] + step * direction[j], lower[j]), upper[j])
    return amounts, np.sqrt(squared_norms)


@numba.njit(inline="always")
def _sum_products(first: np.ndarray, second: np.ndarray, indices: np.ndarray | range) -> float:
    total = 0.0
    for index in indices:
        total += first[index] * second[index]
    return total


def _average_values(evaluations: list[Evaluation]) -> np.ndarray:
    """Average the objective over pairs. For a single pair, a diverging candidate gets -inf."""
    if len(evaluations) == 1:
        return np.where(evaluations[0].diverges, -np.inf, evaluations[0].value.round(9))
    return np.mean([evaluation.value for evaluation in evaluations], axis=0).round(9)


def _sort_descending(values: np.ndarray) -> np.ndarray:
    """Argsort the last axis, in float32 so that rounding errors break no tie."""
    return (-values.astype(np.float32)).argsort(kind="stable")
