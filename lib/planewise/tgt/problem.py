"""The translation problem: groups in an embedding, their constraints, baselines and scores."""

import copy
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, permutations
from typing import Any, Literal, Self

import numpy as np

from planewise.features import IndicatorSchema, is_numeric_table
from planewise.outliers import TAIL_FRACTION, replace_outliers
from planewise.parallel import make_batch_slices, show_progress
from planewise.projections import EncoderProjector, LinearProjector, Projector, as_projector
from planewise.tables import FeatureSchema, align_rows, as_table, get_feature_names, get_library
from planewise.tgt.groups import read_groups, sort_group_names
from planewise.tgt.metrics import choose_epsilon, compute_neighbor_distances, find_matches
from planewise.units import compute_column_std
from planewise.validation import InputError, validate_choice, validate_integer, validate_positive

MAX_SUBSAMPLE_SIZE = 500  # Samples per group that are projected to evaluate a candidate.
MAX_OUT_OF_RANGE_FRACTION = 0.05  # Of a group, under bounds="data".
MAX_DIFFERENCE_MULTIPLE = 4  # The largest amount over the mean difference, under bounds="mean".

type Bounds = Literal["mean", "data"] | Mapping[Any, tuple[float | None, float | None]] | None


@dataclass(frozen=True, eq=False)
class FeatureConstraints:
    """The parsed `frozen`, `bounds` and `max_shift`. An explicit bound binds every sample."""

    free: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_explicit: np.ndarray
    observed_range: np.ndarray
    max_amounts: np.ndarray  # `max_shift` in the units of each feature, or infinity.
    bounds_mean_only: bool  # Whether the observed range binds a group's mean, and no sample.

    @classmethod
    def from_problem(cls, problem: "TranslationProblem", options: dict[str, Any]) -> Self:
        """Validate `frozen` and `bounds` in `options` against the columns of `problem`."""
        X, columns = problem.X_clean, problem.columns
        frozen, bounds, max_shift = options["frozen"], options["bounds"], options["max_shift"]
        max_amounts = (max_shift or np.inf) * problem.feature_scale
        observed_range = np.array([X.min(axis=0), X.max(axis=0)], float)
        low, high = observed_range.copy()
        is_free, is_explicit = high > low, np.zeros(X.shape[1], bool)
        encoded_names = columns.parts if isinstance(columns, IndicatorSchema) else {}
        if frozen is not None:
            for name in [frozen] if np.isscalar(frozen) else frozen:
                for encoded_name in encoded_names.get(name, [name]):
                    is_free[get_feature_index("frozen feature", encoded_name, columns)] = False
        if not is_free.any():
            raise InputError(f"All {len(is_free)} features of X are frozen or constant.")
        if max_shift:  # Only an indicator keeps its range, since it holds a proportion.
            indicators = set().union(*encoded_names.values()) - encoded_names.keys()
            is_numeric = [name not in indicators for name in problem.features]
            low[is_numeric], high[is_numeric] = -np.inf, np.inf
        if isinstance(bounds, Mapping):
            for name, interval in bounds.items():
                index = get_feature_index("bounded feature", name, columns)
                low[index], high[index] = _parse_interval(name, interval)
                is_explicit[index] = True
        elif bounds is None:
            low[:], high[:] = -np.inf, np.inf
        elif not isinstance(bounds, str) or bounds not in ("mean", "data"):
            raise InputError(f"bounds must be 'mean', 'data', None or a dict; got {bounds!r}.")
        free = np.flatnonzero(is_free)
        return cls(free, low, high, is_explicit, observed_range, max_amounts, bounds == "mean")

    def compute_slack(self, values: np.ndarray, mean: np.ndarray, features: slice) -> np.ndarray:
        """Return the largest feasible decrease and increase of one group's `features`."""
        values = mean[None] if self.bounds_mean_only else np.sort(values, axis=0)
        n_exempt = int(MAX_OUT_OF_RANGE_FRACTION * len(values))
        ranks, columns = np.where(self.is_explicit[features], 0, n_exempt), np.arange(len(mean))
        lowest = np.minimum(values[ranks, columns], mean)
        highest = np.maximum(values[-1 - ranks, columns], mean)
        return np.array([lowest - self.low[features], self.high[features] - highest])


@dataclass(frozen=True, eq=False)
class FeatureDomain:
    """The values that translated samples can take.

    `clip_range` (2, n_features) is set if the projection is undefined outside the observed range.
    `missing_indicators` maps a feature's index to that of its "is missing" indicator.
    """

    clip_range: np.ndarray | None = None
    missing_indicators: dict[int, int] = field(default_factory=dict)

    def clip_values(
        self, original: np.ndarray, shifted: np.ndarray, features: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Clip the `shifted` values of `features`, but never past their `original` values."""
        if self.clip_range is None:
            return shifted
        low, high = self.clip_range[:, features]
        return np.clip(shifted, np.minimum(low, original), np.maximum(high, original))

    def shift_values(
        self, X: np.ndarray, rows: np.ndarray, features: np.ndarray, amounts: np.ndarray
    ) -> np.ndarray:
        """Return `X[rows, features] + amounts` within the domain. `amounts` broadcasts.

        An imputed value is shifted only by the fraction by which its indicator decreases.
        """
        original, indices = X[np.ix_(rows, features)], features.tolist()
        shifted = self.clip_values(original, original + amounts, features)
        for feature in self.missing_indicators.keys() & indices:
            column, indicator = indices.index(feature), self.missing_indicators[feature]
            is_missing = X[rows, indicator] == 1
            imputed, fraction = original[is_missing, column], np.zeros(1)
            if indicator in indices:
                fraction = (1 - shifted[..., is_missing, indices.index(indicator)]).clip(0, 1)
            change = shifted[..., is_missing, column] - imputed
            shifted[..., is_missing, column] = imputed + fraction * change
        return shifted


class TranslationProblem:
    """Groups in an embedding, with a matching radius and constraints: the input of every solver.

    Translations are arrays `deltas` of shape (n_groups, n_groups, n_features), in the units of
    `X`. `deltas[a, b]` translates the group with index a toward the group with index b.

    Parameters
    ----------
    X, projection, epsilon, frozen, bounds, max_shift, distance, random_state, device
        As in `explain_groups`.
    groups : array-like of shape (n_samples,), or dict
        Labels, or each group's sample indices by name. A dict sets the order of the groups.
    embedding : ndarray of shape (n_samples, 2), default=None
        Replaces the projection of `X`.
    sort : bool, default=True
        Whether to order labels by value. Otherwise they are in order of first appearance.

    Attributes
    ----------
    X : ndarray of shape (n_samples, n_features)
    features, groups : list
        The names.
    rows : list of ndarray
        Each group's sample indices.
    pairs : list of tuple
        The pairs of group indices (a, b) with a < b.
    projector : Projector
    embedding : ndarray of shape (n_samples, 2)
    epsilon : float
        The matching radius, not squared.
    fidelity : float or None
        The held-out R² of `projector`, if it is a surrogate.

    Examples
    --------
    >>> import planewise as pw
    >>> iris = pw.load_dataset("iris")
    >>> problem = pw.TranslationProblem(iris.X, pw.fit_projection("pca", iris.X), iris.y)
    >>> correctness, coverage = problem.scores(problem.mean_difference(k=2))
    >>> correctness.shape
    (3, 3)
    """

    def __init__(
        self,
        X: Any,
        projection: Any,
        groups: Any,
        epsilon: float | None = None,
        *,
        frozen: Iterable[Hashable] | None = (),
        bounds: Bounds = "mean",
        max_shift: float | None = None,
        distance: str = "plain",
        embedding: np.ndarray | None = None,
        sort: bool = True,
        random_state: int = 0,
        device: str = "cpu",
    ) -> None:
        validate_choice("distance", distance, ("plain", "squared"))
        if epsilon is not None:
            epsilon = validate_positive("epsilon", epsilon)
            epsilon = epsilon**0.5 if distance == "squared" else epsilon
        self.random_state = validate_integer("random_state", random_state, 0, 2**32 - 1)
        max_shift = None if max_shift is None else validate_positive("max_shift", max_shift)
        constraints = {"frozen": frozen, "bounds": bounds, "max_shift": max_shift}
        self._options: dict[str, Any] = {"X": X, "device": device, **constraints}
        if get_library(X) == "anndata" and isinstance(projection, str):
            needs_prefix = projection not in X.obsm and f"X_{projection}" in X.obsm
            key = f"X_{projection}" if needs_prefix else projection
            projection = X.obsm[validate_choice("embedding in obsm", key, list(X.obsm))]
        if get_library(X) == "anndata" and isinstance(groups, str):
            groups = X.obs[validate_choice("column of obs", groups, list(X.obs))]

        table, schema = as_table(X), FeatureSchema.from_table(X)
        self.columns = schema if is_numeric_table(table) else IndicatorSchema.from_table(X)
        self.X = self.columns.to_matrix(table)
        self.features = self.columns.names or get_feature_names(table)

        members = read_groups(align_rows(groups, X, "groups"), len(self.X))
        sort = sort and not isinstance(groups, Mapping)
        self.groups = sort_group_names(members) if sort else list(members)
        self.rows = [members[name] for name in self.groups]
        self.pairs = list(combinations(range(len(self.rows)), 2))

        if isinstance(projection, Projector):
            self.projector, self.fidelity = projection, None
        else:
            self.projector, self.fidelity = as_projector(
                align_rows(projection, X, "projection"),
                self.X,
                schema,
                table=None if self.columns is schema else table,
                inlier_rows=_select_inlier_rows(self.X, self.X_clean),
                device=device,
            )
        self.embedding = self.projector.transform(self.X) if embedding is None else embedding
        if (shape := np.shape(self.embedding)) != (len(self.X), 2):
            raise InputError(f"embedding must have shape ({len(self.X)}, 2); got {shape}.")
        self.epsilon = epsilon or choose_epsilon([self.clean_embedding[rows] for rows in self.rows])
        if not self.epsilon > 0:
            raise InputError("projection maps all grouped samples to an identical point.")

    def replace(self, **changes: Any) -> Self:
        """Return a copy of this problem with some parameters changed.

        Parameters
        ----------
        **changes
            Parameters of `TranslationProblem`. `epsilon` is kept unless it is set to None. The
            embedding is recomputed if `X` or `projection` changes and `embedding` is not given.
        """
        parameters: dict[str, Any] = self._options | {
            "projection": self.projector,
            "groups": dict(zip(self.groups, self.rows, strict=True)),
            "epsilon": self.epsilon,
            "random_state": self.random_state,
        }
        if not changes.keys() & {"X", "projection"}:
            parameters["embedding"] = self.embedding
        problem = type(self)(**parameters | changes)
        if "projection" not in changes:
            problem.fidelity = self.fidelity
        return problem

    def split_halves(self, n_splits: int) -> list[Self]:
        """Return the problems on both halves of `n_splits` random splits of each group.

        Scales and bounds remain those of all samples. A group of one sample is in both halves.
        """
        rng, halves = np.random.default_rng(self.random_state), []
        shared_names = ("constraints", "feature_scale", "clean_embedding", "domain", "_slack")
        shared = {name: getattr(self, name) for name in (*shared_names, "_activations")}
        for _ in range(n_splits):
            shuffled = [rng.permutation(rows) for rows in self.rows]
            for start in range(2):
                half = copy.copy(self)
                half.rows = [np.sort(rows[start % len(rows) :: 2]) for rows in shuffled]
                half.__dict__.update(shared)
                for name in ("means", "centres", "within_group_scores", "is_grouped"):
                    half.__dict__.pop(name, None)
                halves.append(half)
        return halves

    @cached_property
    def X_clean(self) -> np.ndarray:
        """`X` with outliers replaced by their group's median. Only reported scores use `X`."""
        return replace_outliers(self.X, self.rows)

    @cached_property
    def clean_embedding(self) -> np.ndarray:
        """The embedding of `X_clean`."""
        return self.embedding if self.X_clean is self.X else self.projector.transform(self.X_clean)

    @cached_property
    def constraints(self) -> FeatureConstraints:
        """The parsed `frozen`, `bounds` and `max_shift`."""
        return FeatureConstraints.from_problem(self, self._options)

    @cached_property
    def domain(self) -> FeatureDomain:
        """The values that translated samples can take."""
        indicators = {}
        if isinstance(self.columns, IndicatorSchema):
            for name, encoded_names in self.columns.parts.items():
                if encoded_names == [name, f"{name} is missing"]:
                    value_index, indicator_index = map(self.features.index, encoded_names)
                    indicators[value_index] = indicator_index
        return FeatureDomain(_detect_clip_range(self.projector, self.X), indicators)

    @property
    def free(self) -> np.ndarray:
        """The indices of the features that are neither frozen nor constant."""
        return self.constraints.free

    @cached_property
    def is_grouped(self) -> np.ndarray:
        """The mask of the samples that belong to a group."""
        return np.bincount(np.concatenate(self.rows), minlength=len(self.X)) > 0

    @cached_property
    def means(self) -> np.ndarray:
        """Each group's mean of the observed values, of shape (n_groups, n_features)."""
        means = np.zeros((len(self.rows), self.X.shape[1]))
        for mean, rows in zip(means, self.rows, strict=True):
            for batch in make_batch_slices(len(rows), self.X.shape[1]):
                mean += self.X_clean[rows[batch]].sum(axis=0, dtype=float)
            mean /= len(rows)
            for feature, indicator in self.domain.missing_indicators.items():
                if len(observed := rows[self.X[rows, indicator] == 0]):
                    mean[feature] = self.X_clean[observed, feature].mean()
        return means

    @cached_property
    def centres(self) -> np.ndarray:
        """Each group's centroid in the embedding, of shape (n_groups, 2)."""
        return np.array([self.clean_embedding[rows].mean(axis=0) for rows in self.rows])

    @cached_property
    def spread(self) -> np.ndarray:
        """The standard deviation of each feature's observed values; infinite if it is constant."""
        std = compute_column_std(self.X_clean)
        for feature, indicator in self.domain.missing_indicators.items():
            if np.isfinite(std[feature]):
                std[feature] = self.X_clean[self.X[:, indicator] == 0, feature].std()
        return std

    @cached_property
    def feature_scale(self) -> np.ndarray:
        """`spread`, with 1 for a constant feature."""
        return np.nan_to_num(self.spread, posinf=1)

    @cached_property
    def within_group_scores(self) -> np.ndarray:
        """The fraction of each group that has a neighbor of the same group within epsilon."""
        distances = (compute_neighbor_distances(self.embedding[rows]) for rows in self.rows)
        return np.array([np.mean(group <= self.epsilon) for group in distances])

    def no_translation(self) -> np.ndarray:
        """Return the baseline `deltas` of zeros."""
        return np.zeros((len(self.rows), len(self.rows), self.X.shape[1]))

    def mean_difference(self, k: int | None = None, *, standardize: bool = False) -> np.ndarray:
        """Return the baseline `deltas[a, b] = means[b] - means[a]`, on the free features.

        Amounts are clipped to `max_shift`.

        Parameters
        ----------
        k : int, default=None
            The number of largest differences to keep for each pair. None keeps all.
        standardize : bool, default=False
            Whether to rank differences in standard deviations instead of the units of `X`.
        """
        is_free = np.isin(np.arange(self.X.shape[1]), self.free)
        deltas = compute_pairwise_differences(self.means) * is_free
        if k is not None:
            deltas = keep_largest_amounts(deltas, k, deltas / self.spread if standardize else None)
        return self.clip_amounts(deltas)

    def clip_amounts(self, deltas: np.ndarray) -> np.ndarray:
        """Clip `deltas` (..., n_features) to `max_shift` standard deviations."""
        return deltas.clip(-self.constraints.max_amounts, self.constraints.max_amounts)

    def room(
        self, a: int, b: int, features: np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper limits of `deltas[a, b, features]` under the constraints.

        The interval contains 0, and only 0 for a frozen feature. Unless `bounds` is None, it
        excludes amounts whose sign opposes the mean difference.
        """
        (decrease_a, increase_a), (decrease_b, increase_b) = self._slack[a], self._slack[b]
        difference = self.means[b] - self.means[a]
        # Only an explicit bound or `max_shift` can exclude the observed mean difference.
        feasible = np.where(self.constraints.is_explicit, 0, difference)
        lower = np.minimum(-np.minimum(decrease_a, increase_b), feasible).clip(max=0)
        upper = np.maximum(np.minimum(increase_a, decrease_b), feasible).clip(min=0)
        if self._options["bounds"] is not None:
            lower[difference >= 0], upper[difference <= 0] = 0, 0
        if self._options["bounds"] == "mean" and not self._options["max_shift"]:
            largest = MAX_DIFFERENCE_MULTIPLE * np.abs(difference)
            lower, upper = np.maximum(lower, -largest), np.minimum(upper, largest)
        limits = np.zeros((2, len(difference)))
        limits[:, self.free] = self.clip_amounts(np.array([lower, upper]))[:, self.free]
        return limits[0, features], limits[1, features]

    def scores(self, deltas: np.ndarray, *, among: np.ndarray | None = None) -> np.ndarray:
        """Compute correctness and coverage (Plumb et al. 2020).

        Correctness is the fraction of translated group a within epsilon of a point of group b.
        Coverage is the fraction of group b within epsilon of a translated point.

        Parameters
        ----------
        deltas : ndarray of shape (..., n_groups, n_groups, n_features)
        among : ndarray of bool, of shape (n_samples,), default=None
            The samples to score, such as held-out ones. Every sample can still be a match, so the
            density is unchanged. A group without such a sample scores NaN.

        Returns
        -------
        ndarray of shape (2, ..., n_groups, n_groups)
            Correctness, then coverage. The diagonal holds `within_group_scores`.
        """
        shape = (len(self.rows), len(self.rows), self.X.shape[1])
        if deltas.shape[-3:] != shape:
            raise InputError(f"deltas must have shape {shape}; got {deltas.shape}.")
        batch = deltas.reshape(-1, *shape)
        scores = np.tile(np.diag(self.within_group_scores), (2, len(batch), 1, 1))
        for a, b in show_progress(list(permutations(range(len(self.rows)), 2)), "Scoring pairs"):
            masks = self.match_points(self.landed(a, batch[:, a, b]), b)
            for score, mask, rows in zip(scores, masks, (self.rows[a], self.rows[b]), strict=True):
                counted = mask if among is None else mask[:, among[rows]]
                score[:, a, b] = counted.mean(axis=1) if counted.size else np.nan
        return scores.reshape(2, *deltas.shape[:-1])

    def score_stretched(
        self, deltas: np.ndarray, factors: np.ndarray, pivots: np.ndarray | None = None
    ) -> np.ndarray:
        """Compute `scores` for `deltas` combined with scale `factors` of the same shape."""
        pivots = self.compute_pivots(deltas) if pivots is None else pivots
        scores = self.scores(deltas)
        for a, b in np.argwhere((factors != 1).any(axis=-1)):
            stretched = self.transform_group(a, deltas[a, b], factors[a, b], pivots[a, b])
            scores[:, a, b] = self.score_points(self.projector.transform(stretched), b)[:, 0]
        return scores

    def compute_pivots(self, deltas: np.ndarray) -> np.ndarray:
        """Return the fixed points of scaling for which the map b to a inverts the map a to b."""
        return (self.means[:, None] + self.means[None] - deltas) / 2

    def transform_group(
        self, a: int, delta: np.ndarray, factor: np.ndarray, pivot: np.ndarray
    ) -> np.ndarray:
        """Return the samples of group `a` after `apply_stretch`, within the `domain`."""
        X = self.X[self.rows[a]]
        stretched = apply_stretch(X, delta, factor, pivot)
        if self.domain.missing_indicators:
            rows, features = map(np.arange, X.shape)
            return self.domain.shift_values(X, rows, features, stretched - X)
        return self.domain.clip_values(X, stretched)

    def gap_closed(self, deltas: np.ndarray) -> np.ndarray:
        """Return, for each pair, the fraction of the centroid distance that `deltas` remove."""
        fractions = np.ones(deltas.shape[:2])
        for a, b in permutations(range(len(self.rows)), 2):
            rows, support = subsample_rows(self.rows[a]), np.flatnonzero(deltas[a, b])
            points = self.project_shifted(rows, support, deltas[a, b][None, support])[0]
            displacement = (points - self.clean_embedding[rows]).mean(axis=0)
            target = self.centres[b] - self.centres[a]
            if target.any():
                fractions[a, b] -= np.linalg.norm(target - displacement) / np.linalg.norm(target)
        return fractions

    def landed(self, a: int, deltas: np.ndarray) -> np.ndarray:
        """Project group `a` after one translation (n_features,), or a batch (n, n_features)."""
        if deltas.ndim == 1:
            return self.landed(a, deltas[None])[0]
        support = np.flatnonzero(deltas.any(axis=0))
        if not len(support):
            return self.embedding[self.rows[a]][None].repeat(len(deltas), axis=0)
        return self.project_shifted(self.rows[a], support, deltas[:, support], clean=False)

    def match_points(self, points: np.ndarray, b: int) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the `points` that match group `b`, and of its samples that they cover."""
        target = self.embedding[self.rows[b]]
        is_correct = find_matches(points, target, self.epsilon)
        return is_correct, find_matches(target, points, self.epsilon)

    def score_points(self, points: np.ndarray, b: int) -> np.ndarray:
        """Return correctness and coverage (2, n_batch) of `points` against group `b`."""
        return np.array([mask.mean(axis=1) for mask in self.match_points(points, b)])

    def project_shifted(
        self, rows: np.ndarray, features: np.ndarray, amounts: np.ndarray, *, clean: bool = True
    ) -> np.ndarray:
        """Project `rows` of `X_clean`, or of `X`, after adding each row of `amounts` to `features`.

        The result has shape (len(amounts), len(rows), 2).
        """
        X = self.X_clean if clean else self.X
        if self.domain.clip_range is not None:
            return self._project_within_domain(X, rows, features, amounts)
        batches = (X[rows[batch]] for batch in make_batch_slices(len(rows), X.shape[1]))
        if isinstance(self.projector, LinearProjector):
            embedding = self.clean_embedding if clean else self.embedding
            points = embedding[rows] + (amounts @ self.projector.weights[features])[:, None]
        elif type(self.projector) is EncoderProjector and clean:
            # A search shifts the same samples many times, so their first layer is cached, in
            # single precision. Reported scores use clean=False, and so double precision.
            if (key := rows.tobytes()) not in self._activations:
                activations = list(map(self.projector.network.apply_first_layer, batches))
                self._activations[key] = np.vstack(activations, dtype=np.float32)
            cached = self._activations[key]
            points = self.projector.transform_shifted_activations(cached, features, amounts)
        else:
            parts = [self.projector.transform_shifted(part, features, amounts) for part in batches]
            points = np.concatenate(parts, axis=1)
        indicators = self.domain.missing_indicators
        if columns := [indicators[feature] for feature in indicators if feature in features]:
            imputed = X[np.ix_(rows, columns)].any(axis=1)
            points[:, imputed] = self._project_within_domain(X, rows[imputed], features, amounts)
        return points

    def _project_within_domain(
        self, X: np.ndarray, rows: np.ndarray, features: np.ndarray, amounts: np.ndarray
    ) -> np.ndarray:
        points, n_features = np.empty((len(amounts), len(rows), 2)), X.shape[1]
        for batch in make_batch_slices(len(amounts) if len(rows) else 0, len(rows) * n_features):
            values = self.domain.shift_values(X, rows, features, amounts[batch, None])
            samples = np.tile(X[rows].astype(float), (len(values), 1, 1))
            samples[..., features] = values
            projected = self.projector.transform(samples.reshape(-1, n_features))
            points[batch] = projected.reshape(len(values), -1, 2)
        return points

    @cached_property
    def _slack(self) -> np.ndarray:
        """Each group's feasible decrease and increase, of shape (n_groups, 2, n_features)."""
        constraints, slack = self.constraints, np.empty((len(self.rows), 2, self.X.shape[1]))
        for group, rows in enumerate(self.rows):
            for batch in make_batch_slices(self.X.shape[1], len(rows)):
                values, mean = self.X[rows, batch], self.means[group, batch]
                if self.X_clean is not self.X:  # Explicit bounds also bind outliers inside them.
                    is_bound = constraints.is_explicit[batch] & (constraints.low[batch] <= values)
                    is_bound &= values <= constraints.high[batch]
                    values = np.where(is_bound, values, self.X_clean[rows, batch])
                slack[group, :, batch] = constraints.compute_slack(values, mean, batch)
        return slack

    @cached_property
    def _activations(self) -> dict[bytes, np.ndarray]:
        """First-layer activations by sample indices. As a property, it is in no cache key."""
        return {}

    def __repr__(self) -> str:
        size = f"{len(self.rows)} groups, {self.X.shape[1]:,} features"
        return f"TranslationProblem({size}, epsilon={self.epsilon:.3g})"


def compute_pairwise_differences(offsets: np.ndarray) -> np.ndarray:
    """Convert `offsets` (..., n_groups, n_features) to `deltas[..., a, b] = offsets[b] - [a]`."""
    return offsets[..., None, :, :] - offsets[..., :, None, :]


def keep_largest_amounts(deltas: np.ndarray, k: int, keys: np.ndarray | None = None) -> np.ndarray:
    """Zero all but `k` entries of each translation: the largest in |keys|, or else in |deltas|."""
    order = np.argsort(-np.abs(deltas if keys is None else keys), axis=-1, kind="stable")
    truncated = deltas.copy()
    np.put_along_axis(truncated, order[..., k:], 0, axis=-1)
    return truncated


def apply_stretch(
    X: np.ndarray, delta: np.ndarray, factor: np.ndarray, pivot: np.ndarray
) -> np.ndarray:
    """Scale `X` by `factor` about `pivot`, and translate it by `delta`."""
    return X + delta + (factor - 1) * (X - pivot)


def subsample_rows(rows: np.ndarray, size: int = MAX_SUBSAMPLE_SIZE) -> np.ndarray:
    """Select at most `size` of `rows`. Golden-ratio strides avoid aliasing with periodic data."""
    if len(rows) <= size:
        return rows
    return rows[(np.arange(size) * 0.6180339887498949 % 1 * len(rows)).astype(int)]


def get_feature_index(description: str, name: Hashable, columns: FeatureSchema) -> int:
    """Return the index of the column `name`. An array's columns are x0, x1, ... or 0, 1, ..."""
    names = columns.names
    if names is None:
        names = [f"x{index}" for index in range(int(np.prod(columns.shape)))]
        if isinstance(name, int | np.integer) and 0 <= name < len(names):
            return int(name)
    return names.index(validate_choice(description, name, names))


def _parse_interval(name: Hashable, interval: Any) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = interval
        low = -np.inf if low is None else float(low)
        high = np.inf if high is None else float(high)
        if low <= high:
            return low, high
    raise InputError(
        f"bounds[{name!r}] must be (low, high), with None for no limit; got {interval!r}."
    )


def _detect_clip_range(projector: Projector, X: np.ndarray) -> np.ndarray | None:
    """Return the observed range of `X` on each side where `projector` fails, as log1p does."""
    if isinstance(projector, LinearProjector | EncoderProjector):
        return None
    rng, observed_range = np.random.default_rng(0), np.array([X.min(axis=0), X.max(axis=0)], float)
    samples = X[rng.integers(len(X), size=32)]
    # Shift a random subset of the features, by 0.3 to 10 times their range.
    shifts = np.ptp(observed_range, axis=0) * np.geomspace(0.3, 10, len(samples))[:, None]
    shifts *= rng.random(samples.shape) < 0.5
    clip_range = observed_range.copy()
    for side, sign in enumerate((-1, 1)):
        with suppress(ValueError), np.errstate(all="ignore"):
            if np.isfinite(projector.transform(samples + sign * shifts)).all():
                clip_range[side] = sign * np.inf
    return clip_range if np.isfinite(clip_range).any() else None


def _select_inlier_rows(X: np.ndarray, X_clean: np.ndarray) -> np.ndarray | slice:
    """Exclude the 5% of samples with most outliers: in a wide table, nearly all may have one."""
    if X_clean is X:
        return slice(None)
    counts = np.count_nonzero(X_clean != X, axis=1)
    n_excluded = min(int(np.count_nonzero(counts)), max(1, int(TAIL_FRACTION * len(X))))
    return np.sort(np.argsort(-counts, kind="stable")[n_excluded:])
