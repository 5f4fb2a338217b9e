"""Layers: one value per pixel besides its class. Distances are measured in feature space."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from planewise.features import FeatureSpace
from planewise.maps.grid import WIDE_FEATURE_COUNT
from planewise.neighbors import compute_squared_distances, find_nearest_neighbors
from planewise.parallel import make_batch_slices, show_progress

MAX_REFERENCES = 2000
BISECTION_STEPS = 7
DEEPFOOL_CANDIDATES = [3] + [1] * 11  # Classes per iteration. Each costs a backward pass.
DEEPFOOL_OVERSHOOT = 1.05
DEEPFOOL_BATCH_SIZE = 256


def find_boundary_steps(
    space: FeatureSpace, references: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """Return, for each row of `features`, the shortest candidate step across a boundary, or NaN.

    The candidates follow DeepFool, if `space` has gradients; a linear fit of the log-probabilities
    on `references`, which is exact for a linear model; and the nearest reference of another class.
    Each is verified and bisected on the model, so its length is an upper bound on the distance.
    """
    rows = np.linspace(0, len(references) - 1, min(len(references), MAX_REFERENCES)).astype(int)
    references, class_indices = references[rows], space.classify(features)
    distances = compute_squared_distances(features, references)
    distances[class_indices[:, None] == space.classify(references)] = np.inf
    candidates = [
        compute_deepfool_steps(space, features, class_indices),
        1.25 * _compute_linear_steps(space, references, features, class_indices),
        references[distances.argmin(axis=1)] - features,
    ]
    best_steps, best_lengths = np.full(features.shape, np.nan), np.full(len(features), np.inf)
    for steps in (candidate for candidate in candidates if candidate is not None):
        lengths = np.linalg.norm(steps, axis=1)
        high = np.minimum(1, best_lengths / (lengths + 1e-300))
        rows = np.flatnonzero(space.classify(features + high[:, None] * steps) != class_indices)
        if len(rows):
            starts, steps, high, low = features[rows], steps[rows], high[rows], np.zeros(len(rows))
            for _ in show_progress(range(BISECTION_STEPS), "Locating boundaries"):
                middle = (low + high) / 2
                is_crossed = space.classify(starts + middle[:, None] * steps) != class_indices[rows]
                low, high = np.where(is_crossed, low, middle), np.where(is_crossed, middle, high)
            best_steps[rows], best_lengths[rows] = high[:, None] * steps, high * lengths[rows]
    return best_steps


def compute_deepfool_steps(
    space: FeatureSpace, features: np.ndarray, class_indices: np.ndarray
) -> np.ndarray | None:
    """Step to the linearized boundary until the real one is crossed (Moosavi-Dezfooli et al.).

    Return None if `space` has no gradients.
    """
    steps = np.zeros(features.shape)
    batch_size = min(DEEPFOOL_BATCH_SIZE, space.classifier.batch_size)
    for batch in show_progress(make_batch_slices(len(features), 1, batch_size), "DeepFool"):
        rows = np.arange(batch.start, batch.stop)
        for count in DEEPFOOL_CANDIDATES:
            result = space.compute_jacobian(
                features[rows] + steps[rows], class_indices[rows], count
            )
            if result is None:
                return None
            leads, jacobian = result
            squared_norms = np.vecdot(jacobian, jacobian) + 1e-30
            nearest = np.arange(len(rows)), np.argmin(leads / np.sqrt(squared_norms), axis=1)
            step = -jacobian[nearest] * ((leads + 1e-4) / squared_norms)[nearest][:, None]
            is_active = (leads[:, 0] >= 0) & np.isfinite(step).all(axis=1) & step.any(axis=1)
            rows = rows[is_active]
            # A vanishing gradient gives an unbounded step.
            steps[rows] += DEEPFOOL_OVERSHOOT * np.clip(step[is_active], -1, 1)
            if len(rows) == 0:
                break
    return steps


def _compute_linear_steps(
    space: FeatureSpace, references: np.ndarray, features: np.ndarray, class_indices: np.ndarray
) -> np.ndarray:
    """Step to the nearest boundary of a ridge regression of log-probabilities on `references`."""
    centered = references - references.mean(axis=0)
    targets = np.log(space.predict_proba(references) + 1e-30)
    is_wide = centered.shape[1] > len(centered)
    gram = centered @ centered.T if is_wide else centered.T @ centered
    gram[np.diag_indices_from(gram)] += 1e-6 * gram.trace() / len(gram) + 1e-12
    if is_wide:
        jacobian = (centered.T @ np.linalg.solve(gram, targets)).T
    else:
        jacobian = np.linalg.solve(gram, centered.T @ targets).T
    scores, rows = np.log(space.predict_proba(features) + 1e-30), np.arange(len(features))
    if space.classifier.margin_unit == "log-probability":
        scores[:, 1] -= space.classifier.threshold
    leads = scores[rows, class_indices, None] - scores
    squared_norms = compute_squared_distances(jacobian, jacobian)[class_indices] + 1e-12
    distances = np.abs(leads) / np.sqrt(squared_norms)
    distances[rows, class_indices] = np.inf
    nearest = distances.argmin(axis=1)
    directions = jacobian[nearest] - jacobian[class_indices]
    return directions * (leads / squared_norms)[rows, nearest, None]


if TYPE_CHECKING:
    from planewise.maps.map import DecisionMap

COARSE_RESOLUTION = 64  # Expensive layers are smooth, so they are interpolated from this grid.


@dataclass(frozen=True)
class Layer:
    """The title of a layer, and the function that computes it."""

    title: str
    compute: Callable[[DecisionMap], np.ndarray]


def compute_sample_distance(decision_map: DecisionMap) -> np.ndarray:
    """Return the distance from each pixel's features to the nearest fitted sample."""
    references = decision_map.space.transform(decision_map.fitted_samples.inputs)
    return _interpolate_coarse(decision_map, partial(_compute_nearest_distances, references))


def find_extrapolation(decision_map: DecisionMap) -> np.ndarray:
    """Mark the pixels that are farther from the samples than those are from each other."""
    size = np.ptp(decision_map.surface.embedding, axis=0) + 1e-300
    embedding = decision_map.surface.embedding / size
    in_plane = _compute_nearest_distances(embedding, decision_map.points / size)
    is_far = in_plane > max(0.05, 1.5 * _compute_spacing(embedding, 0.95))
    references = decision_map.space.transform(decision_map.fitted_samples.inputs)
    in_space = _interpolate_coarse(decision_map, partial(_compute_nearest_distances, references))
    return is_far.reshape(in_space.shape) | (in_space > _compute_spacing(references, 0.99))


def compute_stretch(decision_map: DecisionMap) -> np.ndarray:
    """Return the distance in feature space per width of the embedding."""
    grid, surface, points = decision_map.grid, decision_map.surface, decision_map.points
    half_steps = np.diag(grid.size / grid.shape[::-1] / 2)
    steps_per_width = np.ptp(surface.embedding, axis=0) / (2 * half_steps.diagonal())

    def compute_batch(rows: slice) -> np.ndarray:
        differences = [
            surface.inverse(points[rows] + step) - surface.inverse(points[rows] - step)
            for step in half_steps
        ]
        lengths = [np.linalg.norm(difference, axis=1) for difference in differences]
        return np.hypot(*(lengths * steps_per_width[:, None]))

    batches = decision_map.space.classifier.map_batches(compute_batch, len(points))
    return np.concatenate(batches).reshape(grid.shape)


def compute_boundary_distance(decision_map: DecisionMap) -> np.ndarray:
    """Return an upper bound on the distance from each pixel's features to a decision boundary."""
    space = decision_map.space
    references = space.transform(decision_map.fitted_samples.inputs)

    def compute_lengths(features: np.ndarray) -> np.ndarray:
        return np.linalg.norm(find_boundary_steps(space, references, features), axis=1)

    is_wide = space.feature_count > WIDE_FEATURE_COUNT
    return _interpolate_coarse(decision_map, compute_lengths, COARSE_RESOLUTION // (1 + is_wide))


def compute_dimension(decision_map: DecisionMap) -> np.ndarray:
    """Return the local intrinsic dimension at each pixel."""
    return decision_map.local_dimension().pointwise.reshape(decision_map.grid.shape)


LAYERS = {
    "confidence": Layer("probability of the predicted class", lambda each: each.confidence),
    "distance": Layer("distance to the nearest sample", compute_sample_distance),
    "extrapolation": Layer("extrapolation", find_extrapolation),
    "stretch": Layer("stretch of the inverse", compute_stretch),
    "dimension": Layer("local dimension", compute_dimension),
    "boundary": Layer("upper bound on the distance to a boundary", compute_boundary_distance),
}


def get_layer_title(name: str, has_probabilities: bool) -> str:
    """Return the title of a layer, which calls the confidence a probability only if it is one."""
    is_score = name == "confidence" and not has_probabilities
    return "uncalibrated score of the predicted class" if is_score else LAYERS[name].title


def _interpolate_coarse(
    decision_map: DecisionMap,
    function: Callable[[np.ndarray], np.ndarray],
    resolution: int = COARSE_RESOLUTION,
) -> np.ndarray:
    """Apply `function` to the features of a coarse grid, and interpolate it at every pixel."""
    coarse = decision_map.grid.limit_resolution(resolution)
    values = function(decision_map.surface.inverse(coarse.points))
    values = coarse.compute_interpolation(decision_map.points) @ values
    return values.reshape(decision_map.grid.shape)


def _compute_nearest_distances(references: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return find_nearest_neighbors(references, 1, queries)[1][:, 0]


def _compute_spacing(points: np.ndarray, quantile: float) -> float:
    """Return a `quantile` of the distance from a point to its nearest distinct neighbor."""
    queries = points[:: max(1, len(points) // 500)]
    distances = find_nearest_neighbors(points, min(10, len(points)), queries)[1]
    nearest = np.where(distances > 1e-6, distances, distances[:, -1:]).min(axis=1)
    return float(np.quantile(nearest, quantile))
