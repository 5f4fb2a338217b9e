"""The objective of a translation between two groups. Amounts are in standard deviations."""

from dataclasses import dataclass
from functools import cached_property
from math import hypot
from typing import NamedTuple, Self

import numpy as np

from planewise.projections import LinearProjector
from planewise.tgt.metrics import compute_squared_distances
from planewise.tgt.problem import MAX_SUBSAMPLE_SIZE, TranslationProblem, subsample_rows

N_SECANT_SAMPLES, N_SECANT_FEATURES = 16, 24
MIN_COPY_CORRELATION, MIN_REDUNDANCY, N_COPY_FEATURES = 0.98, 0.4, 200
# In the objective, a match falls linearly from 1 to 0 between these multiples of epsilon. A count
# of matches would be piecewise constant, and a search would overfit its steps.
MATCH_RADII = (0.7, 1.8)
# Penalty weights, in units of the score.
CENTROID_PENALTY = 0.1  # For the remaining centroid distance. It decides at a score of 0 or 1.
SIZE_PENALTY = 0.04  # For `compute_size_cost`. It scales with the score, to spare weak candidates.
COPY_PENALTY = 0.2  # Times the largest `compute_redundancy` of the changed features.
DIVERGENCE_PENALTY = 0.2  # If either group ends farther from the other's centroid than it started.


class Evaluation(NamedTuple):
    """The objective and its components, with one entry for each candidate."""

    value: np.ndarray  # The smoothed score minus the penalties.
    score: np.ndarray
    displacement: np.ndarray
    sample_scores: np.ndarray
    diverges: np.ndarray  # Whether the centroid distance increases, summed over both directions.


@dataclass(frozen=True, eq=False)
class PairObjective:
    """Evaluates candidate translations (n_candidates, n_features) from group `a` to group `b`.

    `jacobian` (n_features, 2) is the displacement in the embedding per standard deviation.
    `redundancy` is the result of `compute_redundancy`.
    """

    problem: TranslationProblem
    a: int
    b: int
    jacobian: np.ndarray
    subsample_size: int = MAX_SUBSAMPLE_SIZE
    redundancy: np.ndarray | float = 0.0

    @classmethod
    def from_problem(cls, problem: TranslationProblem, a: int, b: int) -> Self:
        """Linearize the projection between the means of groups `a` and `b`."""
        means, step = problem.means, problem.feature_scale / 2
        samples = means[a] + np.array([[0.25], [0.75]]) * (means[b] - means[a])
        if (clip_range := problem.domain.clip_range) is not None:
            step = np.where(samples.max(axis=0) + step > clip_range[1], -step, step)
        tangents = problem.projector.linearize(samples, step)[1].mean(axis=0)
        jacobian = np.nan_to_num(tangents * problem.feature_scale).T
        if not _is_linear(problem):
            features, secants = cls(problem, a, b, jacobian, N_SECANT_SAMPLES)._measure_secants()
            jacobian[features] = secants
        return cls(problem, a, b, jacobian)

    @cached_property
    def mean_difference(self) -> np.ndarray:
        """The standardized mean of `b` minus that of `a`."""
        means = self.problem.means
        return (means[self.b] - means[self.a]) / self.problem.feature_scale

    @cached_property
    def centroid_difference(self) -> np.ndarray:
        """The centroid of `b` minus that of `a`, in the embedding."""
        return self.problem.centres[self.b] - self.problem.centres[self.a]

    @cached_property
    def limits(self) -> np.ndarray:
        """The lower and upper amounts, shrunk so that rounding cannot violate a bound."""
        limits = np.array(self.problem.room(self.a, self.b))
        return limits * (1 - 1e-12) / self.problem.feature_scale

    @cached_property
    def rows(self) -> list[np.ndarray]:
        """The indices of the subsamples of `a` and `b`."""
        rows = self.problem.rows
        return [subsample_rows(rows[group], self.subsample_size) for group in (self.a, self.b)]

    @cached_property
    def group_points(self) -> list[np.ndarray]:
        """The embedding of all samples of `a`, and of `b`."""
        return [self.problem.clean_embedding[self.problem.rows[i]] for i in (self.a, self.b)]

    @cached_property
    def sample_weights(self) -> np.ndarray:
        """Each sample's weight in the score. Both groups have the same total."""
        return np.concatenate([np.full(len(rows), 0.5 / len(rows)) for rows in self.rows])

    def evaluate_amounts(self, candidates: np.ndarray) -> Evaluation:
        """Evaluate `candidates` on the projection: correctness and coverage, in both directions.

        Coverage cannot be estimated from a subsample, so correctness replaces it for large groups.
        """
        problem, (projected, displacements) = self.problem, self._project_candidates(candidates)
        point_sets = [(projected[i], self.group_points[1 - i]) for i in range(2)]
        # Under a linear projection, coverage in one direction equals correctness in the other.
        if not _is_linear(problem) and max(map(len, self.group_points)) <= self.subsample_size:
            point_sets += [(self.group_points[i], projected[1 - i]) for i in range(2)]
        inner, outer = MATCH_RADII[0] * problem.epsilon, MATCH_RADII[1] * problem.epsilon
        parts = [compute_squared_distances(*point_set, inner, outer) for point_set in point_sets]
        squared = np.concatenate(parts, 1).reshape(len(candidates), len(parts) // 2, -1)
        sample_scores = (squared <= problem.epsilon**2).sum(axis=1) / squared.shape[1]
        score = sample_scores @ self.sample_weights
        distances = (np.sqrt(squared).clip(inner, outer) @ self.sample_weights).sum(axis=1)
        value = (outer - distances / squared.shape[1]) / (outer - inner)

        distance = hypot(*self.centroid_difference)
        residuals = np.hypot(*(displacements - self.centroid_difference).T).T
        residual = residuals.sum(axis=0) / (2 * max(distance, problem.epsilon / 10))
        increases = residuals - (distance + 1e-9 * problem.epsilon)
        norm = (self.mean_difference @ self.mean_difference) ** 0.5
        size_costs = compute_size_cost(candidates, self.mean_difference, norm)
        value -= SIZE_PENALTY * size_costs * (value + 0.05)
        value -= CENTROID_PENALTY * residual / (1 + residual)
        value -= COPY_PENALTY * ((candidates != 0) * self.redundancy).max(axis=1)
        value -= DIVERGENCE_PENALTY * (increases > 0).any(axis=0)
        diverges = increases.sum(axis=0) > 0
        return Evaluation(value, score, displacements.sum(axis=0) / 2, sample_scores, diverges)

    def estimate_variance(self, sample_scores: np.ndarray) -> float:
        """Estimate the sampling variance of the weighted mean of `sample_scores`."""
        groups = np.split(sample_scores, [len(self.rows[0])])
        return sum(scores.var() / max(len(scores) - 1, 1) for scores in groups) / 4

    def _project_candidates(self, candidates: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Return both translated groups, and the mean displacements of `a` and (negated) of `b`."""
        first, second = (self.problem.clean_embedding[rows] for rows in self.rows)
        if _is_linear(self.problem):
            shifts = candidates @ self.jacobian
            return [first + shifts[:, None], second - shifts[:, None]], np.array([shifts, shifts])
        support = np.flatnonzero(candidates.any(axis=0))
        amounts = candidates[:, support] * self.problem.feature_scale[support]
        # Clipping to the limits creates duplicate candidates. Project each only once.
        first_indices: dict[bytes, int] = {}
        originals = [first_indices.setdefault(row.tobytes(), i) for i, row in enumerate(amounts)]
        distinct = list(first_indices.values())
        inverse = np.searchsorted(distinct, originals)
        projected = [
            self.problem.project_shifted(rows, support, sign * amounts[distinct])[inverse]
            for rows, sign in zip(self.rows, (1, -1), strict=True)
        ]
        displacements = np.array([(projected[0] - first).mean(1), (second - projected[1]).mean(1)])
        return projected, np.where(np.isfinite(displacements), displacements, 0)

    def _measure_secants(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the top features and their secants, as tangents of a piecewise map mislead."""
        step = np.copysign(np.maximum(np.abs(self.mean_difference), 0.5), self.mean_difference)
        step = np.clip(step, *self.limits)
        free = np.flatnonzero(np.abs(step) > 1e-6)
        sizes = np.array([step, step * np.linalg.norm(self.jacobian, axis=1)])[:, free]
        ranks = np.argsort(np.argsort(-np.abs(sizes), axis=1, kind="stable")).min(axis=0)
        features = free[np.argsort(ranks, kind="stable")[:N_SECANT_FEATURES]]
        if not len(features):
            return features, np.empty((0, 2))
        candidates = step * (features[:, None] == np.arange(len(step)))
        return features, self._project_candidates(candidates)[1].mean(axis=0) / step[features, None]


def compute_redundancy(objectives: list[PairObjective]) -> np.ndarray:
    """Return, for each feature, 1 minus its effect over the largest effect of its near copies.

    It is 0 below `MIN_REDUNDANCY`, and under a surrogate, which attributes effects arbitrarily.
    """
    problem, redundancy = objectives[0].problem, np.zeros(len(objectives[0].jacobian))
    if problem.fidelity is not None:
        return redundancy
    ranges = np.ptp(problem.means, axis=0) / problem.feature_scale
    features = problem.free[np.argsort(-ranges[problem.free], kind="stable")[:N_COPY_FEATURES]]
    values = problem.X_clean[np.ix_(subsample_rows(np.flatnonzero(problem.is_grouped)), features)]
    is_copy = np.abs(compute_correlations(values, slice(None))) >= MIN_COPY_CORRELATION
    effects = np.mean([np.linalg.norm(pair.jacobian[features], axis=1) for pair in objectives], 0)
    # A feature that `max_shift` keeps from its own mean difference cannot replace another.
    is_copy &= (ranges * problem.feature_scale <= problem.constraints.max_amounts)[features]
    largest = np.maximum((is_copy * effects).max(axis=1), effects)
    redundancy[features] = (largest - effects) / np.where(largest > 0, largest, 1)
    return redundancy * (redundancy >= MIN_REDUNDANCY)


def compute_correlations(values: np.ndarray, features: np.ndarray | slice) -> np.ndarray:
    """Return the correlations of the columns `features` with all columns; 0 for a constant one."""
    centered = np.subtract(values, values[0], dtype=float)  # Exactly 0 in a constant column.
    centered -= centered.mean(axis=0)
    centered /= np.maximum(np.linalg.norm(centered, axis=0), np.finfo(float).tiny)
    return centered[:, features].T @ centered


def compute_size_cost(amounts: np.ndarray, differences: np.ndarray, scale: float) -> np.ndarray:
    """Return a cost from 0 to 1 that grows with the L1 norm of `amounts`, over the last axis.

    The part of an amount beyond its mean difference counts twice. The cost is 0.5 at `scale`.
    Of two features that differ alike, the cost prefers the one that moves the embedding more.
    """
    sizes = np.abs(amounts)
    within = np.minimum(sizes, np.abs(differences)) * (amounts * differences > 0)
    total = (2 * sizes - within).sum(axis=-1)
    return total / (total + scale + 1e-12)


def _is_linear(problem: TranslationProblem) -> bool:
    """Return whether a translation displaces all samples equally in the embedding."""
    return isinstance(problem.projector, LinearProjector) and not problem.domain.missing_indicators
