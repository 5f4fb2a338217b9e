"""The gradient descent of Plumb et al. (2020) and of its replication, batched over all fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations, takewhile
from typing import Literal, Self

import numba
import numpy as np

from planewise.parallel import limit_to_one_thread, show_progress
from planewise.tgt.metrics import find_matches
from planewise.tgt.problem import (
    TranslationProblem,
    compute_pairwise_differences,
    keep_largest_amounts,
)
from planewise.validation import (
    InputError,
    validate_choice,
    validate_integer,
    validate_positive,
    validate_real,
)

MAX_GRADIENT, LOSS_SMOOTHING, LOSS_TOLERANCE = 5.0, 0.99, 1e-4
FINITE_DIFFERENCE_STEP = float(np.sqrt(np.finfo(float).eps))
DEFAULT_LAMBDAS = tuple(i / 2 for i in range(11))


@dataclass(frozen=True, eq=False)
class DescentResult:
    """The result of `Published.descend`: one fit for each lambda and trial.

    `last` and `best` (n_fits, n_groups, n_features) hold each group's offset from group 0, at the
    last step and at the lowest loss. `keep` names one of them. `steps` counts each fit's steps.
    """

    last: np.ndarray
    best: np.ndarray
    steps: np.ndarray

    def get_deltas(self, k: int, keep: str = "last", fits: int | slice = slice(None)) -> np.ndarray:
        """Return the translations of `fits`, truncated to `k` features."""
        return keep_largest_amounts(compute_pairwise_differences(self._get_offsets(keep)[fits]), k)

    def find_best_fit(self, problem: TranslationProblem, k: int, keep: str = "last") -> int:
        """Return the index of the first fit with the highest mean correctness at `k` features.

        This is a branch and bound. An unscored pair counts as 1, and a fit is dropped once that
        upper bound is below the score of a fit whose pairs are all scored.
        """
        offsets, n_groups = self._get_offsets(keep), len(problem.rows)
        bounds = np.ones((len(offsets), n_groups, n_groups))
        bounds[:, *np.diag_indices(n_groups)] = problem.within_group_scores

        def score_pair(fits: np.ndarray, a: int, b: int) -> None:
            deltas = keep_largest_amounts(offsets[fits, b] - offsets[fits, a], k)
            points = problem.landed(a, problem.clip_amounts(deltas))
            matches = find_matches(points, problem.embedding[problem.rows[b]], problem.epsilon)
            bounds[fits, a, b] = matches.mean(axis=1)

        # A small source group is cheaper to project, and has the same weight in the mean.
        pairs = sorted(permutations(range(n_groups), 2), key=lambda p: len(problem.rows[p[0]]))
        active, completed = np.arange(len(offsets)), []
        for index, pair in enumerate(show_progress(pairs, "Scoring pairs")):
            score_pair(active, *pair)
            ranking = np.argsort(-bounds.mean(axis=(1, 2)), kind="stable")
            if index in (len(pairs) // 5, len(pairs) // 2) and ranking[0] not in completed:
                for remaining_pair in pairs[index + 1 :]:
                    score_pair(ranking[:1], *remaining_pair)
                completed.append(ranking[0])
                ranking = np.argsort(-bounds.mean(axis=(1, 2)), kind="stable")
            active = np.fromiter(takewhile(lambda fit: fit not in completed, ranking), int)
            if not len(active):
                break
        return int(ranking[0])

    def select_deltas(self, problem: TranslationProblem, k: int, keep: str = "last") -> np.ndarray:
        """Return the best fit's translations on `problem`, within `k` and `max_shift`."""
        return problem.clip_amounts(self.get_deltas(k, keep, self.find_best_fit(problem, k, keep)))

    def _get_offsets(self, keep: str) -> np.ndarray:
        return getattr(self, validate_choice("keep", keep, ("last", "best")))


@dataclass(frozen=True)
class Published:
    """Minimize |r(mean of a + delta) - centroid of b|² + lambda penalty(delta) by gradient descent.

    This is Equation 1 of Reijnaers et al. (2021), with the defaults of their code. It depends on
    the units of the features, and has no bounds: its results are only clipped to `max_shift`.

    Parameters
    ----------
    lambdas : tuple of float, default=(0, 0.5, ..., 5)
    trials : int, default=5
        The number of fits for each lambda.
    penalty : {"euclidean", "l1", "plumb"}, default="euclidean"
        The norm in their code, the norm in their equation, or the loss of Plumb et al.: half the
        squared error plus lambda times the mean absolute value.
    keep : {"last", "best"}, default="last"
        The iterate that a fit returns. Their code returns the last.
    learning_rate : float, default=5e-4
    steps_per_pair : int, default=10
        The number of steps before another pair of groups is sampled.
    n_iter_no_change : int, default=2000
        A fit stops after this many steps without a decrease in its smoothed loss.
    max_steps : int, default=200_000

    Examples
    --------
    >>> import planewise as pw
    >>> iris = pw.load_dataset("iris")
    >>> problem = pw.TranslationProblem(iris.X, pw.fit_projection("pca", iris.X), iris.y)
    >>> pw.Published(lambdas=(0, 0.5), trials=1).descend(problem).select_deltas(problem, k=2).shape
    (3, 3, 4)
    """

    lambdas: Sequence[float] = DEFAULT_LAMBDAS
    trials: int = 5
    penalty: Literal["euclidean", "l1", "plumb"] = "euclidean"
    keep: Literal["last", "best"] = "last"
    learning_rate: float = 5e-4
    steps_per_pair: int = 10
    n_iter_no_change: int = 2000
    max_steps: int = 200_000

    def __post_init__(self) -> None:
        validate_choice("penalty", self.penalty, ("euclidean", "l1", "plumb"))
        validate_choice("keep", self.keep, ("last", "best"))
        for name in ("trials", "steps_per_pair", "n_iter_no_change", "max_steps"):
            validate_integer(name, getattr(self, name))
        validate_positive("learning_rate", self.learning_rate)
        if np.ndim(self.lambdas) != 1 or not len(self.lambdas):
            raise InputError(f"lambdas must be a non-empty list of numbers; got {self.lambdas!r}.")
        lambdas = tuple(validate_real("Each of lambdas", value, 0) for value in self.lambdas)
        object.__setattr__(self, "lambdas", lambdas)  # Equal settings must have equal hashes.

    @classmethod
    def original(cls, lambdas: Sequence[float] = DEFAULT_LAMBDAS, trials: int = 5) -> Self:
        """Return the settings of Plumb et al.: their loss, learning rate 0.01, 5 steps per pair."""
        return cls(lambdas, trials, penalty="plumb", learning_rate=0.01, steps_per_pair=5)

    def descend(
        self, problem: TranslationProblem, random_state: int | None = None
    ) -> DescentResult:
        """Run one descent for each lambda and trial. The fits do not depend on k.

        Parameters
        ----------
        problem : TranslationProblem
        random_state : int, default=None
            None uses `problem.random_state`.
        """
        if problem.constraints.is_explicit.any():
            raise InputError("The published solver does not support bounds. Use solver='auto'.")
        rng = np.random.default_rng(problem.random_state if random_state is None else random_state)
        lambdas = np.repeat(self.lambdas, self.trials)
        n_fits, (n_groups, n_features) = len(lambdas), problem.means.shape
        last, best = np.zeros((2, n_fits, n_groups, n_features))
        steps, best_step = np.zeros((2, n_fits), int)
        state = last, best, steps, np.zeros(n_fits), np.full(n_fits, np.inf), best_step
        # The replication's forward differences give the penalty a subgradient of 1 at zero.
        loss = 1.0, lambdas, self.penalty == "l1", 1.0
        if self.penalty == "plumb":
            loss = 0.5, lambdas / n_features, True, 0.0
        rates = self.learning_rate * np.isin(np.arange(n_features), problem.free)
        settings = problem.means, problem.centres, *loss, rates, self.n_iter_no_change
        active, difference_step = np.arange(n_fits), np.full(n_features, FINITE_DIFFERENCE_STEP)
        with limit_to_one_thread():
            for step in show_progress(range(self.max_steps), "Gradient descent"):
                if step % self.steps_per_pair == 0:
                    a, b = sample_pairs(rng, n_fits, n_groups)
                    X = problem.means[a[active]] + last[active, b[active]] - last[active, a[active]]
                X = problem.domain.clip_values(problem.means[0], X)
                embedding, jacobian = problem.projector.linearize(X, difference_step)
                jacobian = np.ascontiguousarray(jacobian)
                active, X = _run_step(step, active, a, b, embedding, jacobian, *settings, *state)
                if not len(active):
                    break
        return DescentResult(last, best, steps)


def sample_pairs(rng: np.random.Generator, n: int, n_groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample `n` ordered pairs of distinct group indices uniformly."""
    a, offset = np.divmod(rng.integers(n_groups * (n_groups - 1), size=n), n_groups - 1)
    return a, (a + 1 + offset) % n_groups


@numba.njit(cache=True, nogil=True)
def _run_step(
    step: int,
    active: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    embedding: np.ndarray,
    jacobian: np.ndarray,
    means: np.ndarray,
    centroids: np.ndarray,
    error_weight: float,
    lambdas: np.ndarray,
    is_l1: bool,
    subgradient_at_zero: float,
    rates: np.ndarray,
    n_iter_no_change: int,
    offsets: np.ndarray,
    best_offsets: np.ndarray,
    steps: np.ndarray,
    mean_loss: np.ndarray,
    best_loss: np.ndarray,
    best_step: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Update each `active` fit in place. Return the unconverged fits and their translated means."""
    n_features = len(rates)
    remaining, X, n_remaining = np.empty_like(active), np.empty((len(active), n_features)), 0
    for i, fit in enumerate(active):
        source, target = offsets[fit, a[fit]], offsets[fit, b[fit]]
        dx, dy = embedding[i, 0] - centroids[b[fit], 0], embedding[i, 1] - centroids[b[fit], 1]
        total = 0.0
        for j in range(n_features):
            total += abs(target[j] - source[j]) if is_l1 else (target[j] - source[j]) ** 2
        norm = total if is_l1 else np.sqrt(total)
        loss = error_weight * (dx**2 + dy**2) + lambdas[fit] * norm
        smoothed = LOSS_SMOOTHING * mean_loss[fit] + (1 - LOSS_SMOOTHING) * loss
        mean_loss[fit] = smoothed if step else loss
        if mean_loss[fit] < best_loss[fit] - LOSS_TOLERANCE:
            best_loss[fit], best_step[fit] = mean_loss[fit], step
            for group in range(len(means)):
                for j in range(n_features):
                    best_offsets[fit, group, j] = offsets[fit, group, j]
        # Group 0 is the reference, with a fixed offset of 0. Other pairs split the update.
        source_weight = 0.0 if a[fit] == 0 else 1.0 if b[fit] == 0 else 0.5
        for j in range(n_features):
            delta = target[j] - source[j]
            size = abs(delta) if is_l1 else norm
            gradient = 2 * error_weight * (dx * jacobian[i, 0, j] + dy * jacobian[i, 1, j])
            gradient += lambdas[fit] * (delta / size if size != 0 else subgradient_at_zero)
            clipped = min(max(gradient, -MAX_GRADIENT), MAX_GRADIENT)
            update = rates[j] * clipped if np.isfinite(gradient) else 0.0
            source[j] += source_weight * update
            target[j] -= (1 - source_weight) * update
            X[n_remaining, j] = means[a[fit], j] + target[j] - source[j]
        steps[fit] = step + 1
        if step + 1 - best_step[fit] <= n_iter_no_change:
            remaining[n_remaining] = fit
            n_remaining += 1
    return remaining[:n_remaining], X[:n_remaining]
