"""DeepView's Fisher distance (Schulz et al.): the change of predictions along a straight path."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import entr, softmax

from planewise.features import FeatureSpace
from planewise.neighbors import compute_squared_distances, select_smallest
from planewise.parallel import make_batch_slices, show_progress

SEGMENT_COUNT = 6
EUCLIDEAN_WEIGHT = 0.65
MAX_SAMPLED_PAIRS = 20_000


class Endpoints(NamedTuple):
    """The features, or the logits if those are affine, and the probabilities of path ends."""

    coordinates: np.ndarray
    probabilities: np.ndarray


@dataclass(frozen=True, eq=False)
class FisherMetric:
    """0.65 Euclidean distance / its maximum + 0.35 Fisher distance / its maximum, to `features`.

    With `affine_logits`, paths are interpolated in logit space, and only their ends are evaluated.
    """

    space: FeatureSpace
    affine_logits: Callable[[np.ndarray], np.ndarray] | None
    features: np.ndarray
    endpoints: Endpoints
    max_euclidean: float = 1.0
    max_fisher: float = 1.0

    @classmethod
    def fit(cls, space: FeatureSpace, features: np.ndarray, random_state: int) -> Self:
        """Find both maxima. Above 200 samples, that of the Fisher distance is a lower bound."""
        affine_logits, n = space.get_affine_logits(), len(features)
        ends = _compute_endpoints(space, affine_logits, features)
        metric = cls(space, affine_logits, features, ends)
        squared = max(
            compute_squared_distances(features[rows], features[rows.start :]).max()
            for rows in make_batch_slices(n, n)
        )
        is_exact = n * (n - 1) // 2 <= MAX_SAMPLED_PAIRS
        if is_exact:
            i, j = np.triu_indices(n, 1)
        else:
            i, j = np.random.default_rng(random_state).integers(n, size=(2, MAX_SAMPLED_PAIRS))
        lengths = metric._compute_lengths(ends, i, j)
        for _ in range(0 if is_exact else 3):  # Fix one end of the longest paths; vary the other.
            i, j = np.repeat(j[np.argsort(lengths)[-3:]], n), np.tile(np.arange(n), 3)
            lengths = metric._compute_lengths(ends, i, j)
        return replace(
            metric, max_euclidean=np.sqrt(squared) or 1.0, max_fisher=lengths.max() or 1.0
        )

    def find_neighbors(self, k: int, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and distances of the exact `k` nearest samples, nearest first."""
        batches = make_batch_slices(len(queries), len(self.features))
        results = [
            self._search_batch(queries[rows], k)
            for rows in show_progress(batches, "Fisher distances")
        ]
        indices, distances = (np.concatenate(part) for part in zip(*results, strict=True))
        return indices, distances

    def _search_batch(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate only paths whose lower bound is below the k-th distance, lowest bound first."""
        starts = _compute_endpoints(self.space, self.affine_logits, queries)
        weight = (1 - EUCLIDEAN_WEIGHT) / self.max_fisher
        euclidean = np.sqrt(compute_squared_distances(queries, self.features))
        euclidean = euclidean * (EUCLIDEAN_WEIGHT / self.max_euclidean)
        # By the triangle inequality, Fisher ≥ √JS of the ends, and JS ≥ ln 2 × Hellinger².
        roots = np.sqrt(starts.probabilities), np.sqrt(self.endpoints.probabilities)
        bounds = euclidean + weight * np.sqrt(np.log(2) * (compute_squared_distances(*roots) / 2))
        order = np.argsort(bounds, axis=1)
        bounds = np.take_along_axis(bounds, order, axis=1)
        distances = np.full(bounds.shape, np.inf)
        start, stop, limit = 0, k, np.full((len(queries), 1), np.inf)
        while (bounds[:, start:stop] < limit).any():
            rows, ranks = np.nonzero(bounds[:, start:stop] < limit)
            samples = order[rows, start + ranks]
            lengths = self._compute_lengths(starts, rows, samples)
            distances[rows, start + ranks] = euclidean[rows, samples] + weight * lengths
            limit = select_smallest(distances[:, :stop], k)[1][:, -1:]
            start, stop = stop, stop + stop // 2 + 1
        best = np.argsort(distances[:, :start], axis=1, kind="stable")[:, :k]
        return np.take_along_axis(order, best, axis=1), np.take_along_axis(distances, best, axis=1)

    def _compute_lengths(self, starts: Endpoints, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Sum √(Jensen-Shannon divergence) over the segments from `starts[i]` to sample `j`."""

        def compute_batch(pairs: slice) -> np.ndarray:
            position = starts.coordinates[i[pairs]]
            step = (self.endpoints.coordinates[j[pairs]] - position) / SEGMENT_COUNT
            stages = [starts.probabilities[i[pairs]]]
            for _ in range(SEGMENT_COUNT - 1):
                position += step
                is_affine = self.affine_logits is not None
                stages.append(
                    softmax(position, 1) if is_affine else self.space.predict_proba(position)
                )
            path = np.stack([*stages, self.endpoints.probabilities[j[pairs]]])
            entropy = entr(path).sum(axis=2)
            mixture = entr((path[1:] + path[:-1]) / 2).sum(axis=2)
            return np.sqrt(np.maximum(mixture - (entropy[1:] + entropy[:-1]) / 2, 0)).sum(axis=0)

        return np.concatenate(self.space.classifier.map_batches(compute_batch, len(i)))


def _compute_endpoints(
    space: FeatureSpace,
    affine_logits: Callable[[np.ndarray], np.ndarray] | None,
    features: np.ndarray,
) -> Endpoints:
    if affine_logits is None:
        return Endpoints(features, space.predict_proba(features))
    logits = affine_logits(features)
    return Endpoints(logits, softmax(logits, axis=1))
