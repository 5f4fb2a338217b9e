"""Quality metrics of a map, on held-out samples."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial import KDTree

from planewise.maps.grid import Grid, find_boundary_pixels

if TYPE_CHECKING:
    from planewise.maps.map import DecisionMap

MAX_RANKED_SAMPLES = 2000  # Trustworthiness ranks all pairs.
ROUND_TRIP_RESOLUTION = 32
#: "hidden doubt" is the share of samples below the first confidence on pixels above the second.
LOW_CONFIDENCE, HIGH_CONFIDENCE = 0.7, 0.9


@dataclass(frozen=True)
class Quality:
    """Metrics on held-out samples x, where f is the model and x' = inverse(project(x)).

    The *depth* of x is its distance in the plane from the nearest pixel of a class other than f(x).
    On such a pixel, it is minus the distance from the nearest pixel of f(x). *Low-margin* samples
    are the fifth with the smallest margins. Accuracy and both consistencies follow Wang, Machado
    and Telea (2023). An undefined metric is NaN.

    Attributes
    ----------
    accuracy : float
        The share with f(x') = y. NaN without labels.
    model_accuracy : float
        The share with f(x) = y. NaN without labels.
    data_consistency : float
        The share with f(x') = f(x).
    reconstruction_error : float
        The mean of (x' - x)², with each feature scaled to [0, 1].
    pixel_consistency : float
        The share of pixels that keep their class after a round trip.
    trustworthiness : float
        1 if all neighbors in the plane are neighbors in the data, and about 0.5 by chance.
    margin_rank : float
        Spearman's correlation of depth and margin. NaN if all margins are equal.
    rival : float
        The share of low-margin samples whose nearest other zone is their runner-up class.
    error_auc : float
        The ROC AUC of a small depth for f(x) ≠ y. NaN without errors.
    model_error_auc : float
        The same for a small margin, which needs no map.
    confidence_error : float
        The mean absolute difference of the confidence at x' and at x, over low-margin samples.
    missing_classes : list
        The classes that have no pixel.
    probability_error : float
        The mean total variation distance between the probabilities at x' and at x.
    confidence_rank : float
        Spearman's correlation of the confidence at x' and at x.
    coverage : float
        The number of occupied bins, in a grid of about one bin per sample, relative to its
        expectation for uniformly random points. Near 0 if the samples collapse to a few points.
    chance_rival : float
        The expected `rival` if the points were shuffled among the samples of each predicted class.
    """

    accuracy: float
    model_accuracy: float
    data_consistency: float
    reconstruction_error: float
    pixel_consistency: float
    trustworthiness: float
    margin_rank: float
    rival: float
    error_auc: float
    model_error_auc: float
    confidence_error: float
    missing_classes: list[Any]
    probability_error: float = np.nan
    confidence_rank: float = np.nan
    coverage: float = np.nan
    chance_rival: float = np.nan

    def to_series(self) -> pd.Series:
        """Return the numeric metrics by name."""
        names = [field.name for field in fields(self) if field.name != "missing_classes"]
        return pd.Series({name.replace("_", " "): getattr(self, name) for name in names})

    def __repr__(self) -> str:
        scores = ", ".join(f"{name} {value:.3g}" for name, value in self.to_series().items())
        return f"Quality({scores}, missing classes {reprlib.repr(self.missing_classes)})"


def compute_quality(decision_map: DecisionMap) -> Quality:
    """Score `decision_map` on its displayed samples."""
    metrics: dict[str, Any] = compute_metrics(decision_map) | {
        "missing classes": decision_map.missing_classes
    }
    return Quality(**{each.name: metrics[each.name.replace("_", " ")] for each in fields(Quality)})


def compute_metrics(decision_map: DecisionMap) -> dict[str, Any]:
    """Return the metrics of `Quality` by name, with their chance levels and sample counts."""
    space, surface, embedding = decision_map.space, decision_map.surface, decision_map.embedding
    predictions, labels = decision_map.samples.predictions, decision_map.y
    classes, features = predictions.class_indices, space.transform(decision_map.samples.inputs)
    at_points = space.classifier.predict(surface.synthesize_inputs(space, embedding))
    full_map = decision_map
    if not decision_map.grid.contains_points(surface.embedding).all():
        full_map = decision_map.window(decision_map.bounds)
    depths, adjacent = compute_depths(full_map.grid, full_map.class_indices, embedding, classes)
    low_margin = np.argsort(predictions.margins, kind="stable")[: max(1, len(features) // 5)]
    contested = low_margin[predictions.has_runner_up[low_margin]]
    runners_up = predictions.runner_up_indices[contested]
    is_uncertain = predictions.confidence < LOW_CONFIDENCE

    accuracy = model_accuracy = error_auc = model_error_auc = error_count = np.nan
    if labels is not None:
        is_error = decision_map.predictions != labels
        accuracy = _compute_mean(decision_map.classes[at_points.class_indices] == labels)
        model_accuracy, error_count = _compute_mean(~is_error), int(is_error.sum())
        error_auc = _compute_auc(depths, is_error)
        model_error_auc = _compute_auc(predictions.margins, is_error)

    pixels = decision_map.grid.limit_resolution(ROUND_TRIP_RESOLUTION).points
    returned = surface.project(surface.synthesize_inputs(space, pixels))
    before, after = (decision_map.classify_points(points)[0] for points in (pixels, returned))
    confidence_errors = np.abs(at_points.confidence - predictions.confidence)
    shuffled = at_points.probabilities[_shuffle_within_classes(classes)]
    return {
        "data consistency": _compute_mean(at_points.class_indices == classes),
        "margin rank": _compute_spearman(depths, predictions.margins),
        "rival": _compute_mean(adjacent[contested] == runners_up),
        "error auc": error_auc,
        "confidence rank": _compute_spearman(at_points.confidence, predictions.confidence),
        "probability error": _compute_variation(at_points.probabilities, predictions.probabilities),
        "trustworthiness": _compute_trustworthiness(features, embedding),
        "coverage": compute_coverage(full_map.grid, embedding),
        "reconstruction error": _compute_mean((surface.inverse(embedding) - features) ** 2),
        "confidence error": _compute_mean(confidence_errors[low_margin]),
        "hidden doubt": _compute_mean(at_points.confidence[is_uncertain] > HIGH_CONFIDENCE),
        "pixel consistency": _compute_mean(before == after),
        "missing classes": len(decision_map.missing_classes),
        "accuracy": accuracy,
        "model accuracy": model_accuracy,
        "model error auc": model_error_auc,
        "chance data consistency": _compute_match_rate(
            np.zeros_like(classes), at_points.class_indices, slice(None), classes
        ),
        "chance margin rank": 0.0,
        "chance rival": _compute_match_rate(classes, adjacent, contested, runners_up),
        "chance error auc": 0.5,
        "chance confidence rank": 0.0,
        "chance probability error": _compute_variation(shuffled, predictions.probabilities),
        "chance trustworthiness": 0.5,
        "test samples": len(classes),
        "low-margin samples": len(contested),
        "uncertain samples": int(is_uncertain.sum()),
        "misclassified samples": error_count,
    }


def compute_coverage(grid: Grid, embedding: np.ndarray) -> float:
    """Return the count of occupied bins in the extent of `grid`, relative to uniform points'."""
    side = max(2, round(np.sqrt(len(embedding))))
    bins = Grid(grid.extent, (side, side)).find_pixels(embedding[grid.contains_points(embedding)])
    return len(np.unique(bins)) / (side**2 * (1 - (1 - side**-2) ** len(embedding)))


def compute_depths(
    grid: Grid, pixel_classes: np.ndarray, embedding: np.ndarray, class_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's depth in the zone of its class, and the nearest other class or -1."""
    # The nearest pixel of a class is under the point, or on a boundary or the edge of the grid.
    is_edge = find_boundary_pixels(np.pad(pixel_classes, 1, constant_values=-1))[1:-1, 1:-1]
    edges, edge_classes = grid.points[is_edge.ravel()], pixel_classes[is_edge]
    point_classes = pixel_classes.ravel()[grid.find_pixels(embedding)]
    depths, adjacent = np.empty(len(class_indices)), point_classes.copy()
    for index in np.unique(class_indices):
        is_inside = (class_indices == index) & (point_classes == index)
        is_outside, is_own = (class_indices == index) & ~is_inside, edge_classes == index
        depths[is_inside], nearest = KDTree(edges[~is_own]).query(embedding[is_inside])
        adjacent[is_inside] = np.append(edge_classes[~is_own], -1)[nearest]
        depths[is_outside] = -KDTree(edges[is_own]).query(embedding[is_outside])[0]
    return depths, adjacent


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else np.nan


def _compute_variation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean total variation distance between the rows of two probability matrices."""
    return _compute_mean(np.abs(first - second).sum(axis=1) / 2)


def _compute_match_rate(
    groups: np.ndarray, values: np.ndarray, rows: np.ndarray | slice, expected: np.ndarray
) -> float:
    """Return the mean of `values[rows] == expected` over all shuffles of `values` in `groups`."""
    frequencies = pd.Series(values).groupby(groups).value_counts(normalize=True)
    pairs = pd.MultiIndex.from_arrays([groups[rows], expected])
    return _compute_mean(frequencies.reindex(pairs, fill_value=0).to_numpy())


def _shuffle_within_classes(class_indices: np.ndarray) -> np.ndarray:
    """Return a random permutation that maps each sample to one of the same class."""
    keys = np.random.default_rng(0).random(len(class_indices))
    permutation = np.empty(len(keys), int)
    permutation[np.argsort(class_indices, kind="stable")] = np.lexsort([keys, class_indices])
    return permutation


def _compute_auc(values: np.ndarray, is_error: np.ndarray) -> float:
    """Return the probability that an error has a smaller value than a correct prediction."""
    if is_error.all() or not is_error.any():
        return np.nan
    ranks = stats.rankdata(values)
    return float(0.5 + (ranks[~is_error].mean() - ranks[is_error].mean()) / len(ranks))


def _compute_spearman(first: np.ndarray, second: np.ndarray) -> float:
    if (first == first[0]).all() or (second == second[0]).all():
        return np.nan
    return float(stats.spearmanr(first, second).statistic)


def _compute_trustworthiness(features: np.ndarray, embedding: np.ndarray) -> float:
    from sklearn.manifold import trustworthiness

    rows = np.random.default_rng(0).permutation(len(features))[:MAX_RANKED_SAMPLES]
    k = min(7, (len(rows) - 1) // 2)
    return float(trustworthiness(features[rows], embedding[rows], n_neighbors=k)) if k else np.nan
