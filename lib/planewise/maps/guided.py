"""The guided map's surface: a projection by predictions, and an inverse that the model verifies."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from planewise.features import FeatureSpace, Samples
from planewise.maps.grid import WIDE_FEATURE_COUNT, Grid
from planewise.maps.layout import (
    BOUNDARY_OFFSET,
    Layout,
    LayoutObjective,
    Zones,
    compute_bandwidth,
    compute_kernel_weights,
    fit_layout,
)
from planewise.maps.surface import Surface
from planewise.models import Inputs, Predictions, copy_rows
from planewise.neighbors import find_nearest_neighbors
from planewise.parallel import make_batch_slices, show_elapsed_time, show_progress

COMPONENT_COUNT = 50  # Principal components in which samples are compared.
MAX_FITTED_SAMPLES = 5000  # For the layout and the inverse. All samples are projected.
SYNTHESIS_NEIGHBOR_COUNT = 30
SYNTHESIS_FRACTIONS = (0.3, 0.5)  # Of the distance from a sample to its neighbor.
CORRECTION_RADII = (0.004, 0.008, 0.016, 0.03, 0.06)
CORRECTION_ANGLES = np.arange(8) * np.pi / 4
INVERSE_EXTENT = (-0.05, 1.05, -0.05, 1.05)  # Covers the unit square and the map's padding.
INVERSE_RESOLUTION = 52
MAX_INVERSE_VALUES = 50_000_000  # Nodes x features. Wider samples get a coarser lattice.
SPARSITY_THRESHOLDS = (0, 0.1, 0.2, 0.3)
BISECTION_STEPS = 3
MAX_MATCHED_DEPTH = 0.4  # Up to this normalized depth, a node's margin must match its depth.
REPAIR_RADII = (1.5, 2, 2.5, 3, 4, 5, 6, 7)  # In lattice steps, one per round.
REPAIR_FRACTION = 0.5  # Of the distance to the anchor, per round.
MIN_PROBE_DEPTH = 0.4  # In lattice steps. A smaller error of a boundary is tolerated.


@dataclass(frozen=True, eq=False)
class GridInterpolator:
    """Interpolates the features at the nodes of `lattice`, and zeroes those below `thresholds`."""

    lattice: Grid
    values: np.ndarray
    thresholds: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.apply_thresholds(self.lattice.compute_interpolation(points) @ self.values)

    def apply_thresholds(self, values: np.ndarray) -> np.ndarray:
        """Soft-threshold positive `values`, and rescale them so that 1 stays 1."""
        if not self.thresholds.any():
            return values
        return np.maximum(values - self.thresholds, np.minimum(values, 0)) / (1 - self.thresholds)

    def invert_thresholds(self, features: np.ndarray) -> np.ndarray:
        """Return the values that `apply_thresholds` maps to `features`."""
        return features * (1 - self.thresholds) + self.thresholds * (features > 0)


@dataclass(frozen=True, eq=False)
class GuidedProjection:
    """Projects a sample by its principal components and the model's prediction for it."""

    space: FeatureSpace
    mean: np.ndarray
    axes: np.ndarray
    layout: Layout
    inverse: GridInterpolator

    def __call__(self, inputs: Inputs) -> np.ndarray:
        predictions = self.space.classifier.predict(inputs)
        components = (self.space.transform(inputs) - self.mean) @ self.axes
        embedding = self.layout.transform(components, predictions)
        return self.correct_misplaced_points(embedding, predictions.class_indices)

    def correct_misplaced_points(
        self, embedding: np.ndarray, class_indices: np.ndarray
    ) -> np.ndarray:
        """Move points, in place, to where the model predicts their class, if that is nearby."""
        rows = np.flatnonzero(self._classify_points(embedding) != class_indices)
        for radius in CORRECTION_RADII:
            if len(rows) == 0:
                break
            offsets = radius * np.column_stack(
                [np.cos(CORRECTION_ANGLES), np.sin(CORRECTION_ANGLES)]
            )
            points = (embedding[rows, None] + offsets).reshape(-1, 2)
            expected = np.repeat(class_indices[rows], len(offsets))
            zone_classes, _, depths = self.layout.objective.zones.locate_points(points)
            scores = np.where(zone_classes == expected, depths, -depths)
            scores[self._classify_points(points) != expected] = -np.inf
            scores = scores.reshape(-1, len(offsets))
            is_found = np.isfinite(scores).any(axis=1)
            embedding[rows[is_found]] += offsets[scores[is_found].argmax(axis=1)]
            rows = rows[~is_found]
        return embedding

    def _classify_points(self, points: np.ndarray) -> np.ndarray:
        def synthesize_inputs(batch: np.ndarray) -> Inputs:
            return self.space.synthesize_inputs(self.inverse(batch))

        return self.space.classifier.classify(points, synthesize_inputs)[0]


@dataclass(frozen=True, eq=False)
class EmbeddedSamples:
    """The features, points and predictions of the samples from which the inverse is averaged."""

    features: np.ndarray
    embedding: np.ndarray
    predictions: Predictions

    def compute_local_means(
        self, points: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return the kernel-weighted mean of `rows` at each point."""
        bandwidth = 0.7 * compute_bandwidth(len(self.features))
        weights = compute_kernel_weights(points, self.embedding[rows], bandwidth)
        weights /= weights.sum(axis=1, keepdims=True)
        if self.features.shape[1] <= WIDE_FEATURE_COUNT:
            return weights @ self.features[rows]
        # Per tile of points, skip distant samples, whose total weight is under 5% at any point.
        rows, tiles = np.arange(len(self.features))[rows], np.floor(6 * points) @ [1, 10]
        means = np.empty((len(points), self.features.shape[1]), np.float32)
        for tile in show_progress(np.unique(tiles), "Averaging samples"):
            tile_weights = weights[tiles == tile]
            is_near = tile_weights.max(axis=0) > 0.05 / len(rows)
            tile_weights = tile_weights[:, is_near] / tile_weights[:, is_near].sum(1, keepdims=True)
            for columns in make_batch_slices(means.shape[1], is_near.sum(), 1 << 20):
                means[tiles == tile, columns] = tile_weights @ self.features[rows[is_near], columns]
        return means

    def find_class_exemplars(
        self, points: np.ndarray, class_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a class's local mean and nearest sample, excluding its lowest margins."""
        means = np.empty((len(points), self.features.shape[1]), np.float32)
        nearest = np.empty(len(points), int)
        for index in np.unique(class_indices):
            rows, is_query = (
                np.flatnonzero(self.predictions.class_indices == index),
                class_indices == index,
            )
            margins = self.predictions.margins[rows]
            rows = rows[margins >= np.quantile(margins, 0.25)]
            means[is_query] = self.compute_local_means(points[is_query], rows)
            neighbors = find_nearest_neighbors(self.embedding[rows], 1, points[is_query])[0]
            nearest[is_query] = rows[neighbors[:, 0]]
        return means, nearest

    def find_anchors(self, space: FeatureSpace) -> np.ndarray:
        """Return per class a central row of large margin, or -1 if the class is far from convex."""
        anchors = np.full(self.predictions.scores.shape[1], -1)
        for index in np.unique(self.predictions.class_indices):
            rows = np.flatnonzero(self.predictions.class_indices == index)[:100]
            features, expected = self.features[rows], np.full(len(rows), index)
            leads = space.predict((features + features.mean(axis=0)) / 2).compute_leads(expected)
            anchor = rows[np.argmax(self.predictions.margins[rows] + leads)]
            if np.mean(space.classify((features + self.features[anchor]) / 2) == index) >= 0.8:
                anchors[index] = anchor
        return anchors


def fit_guided_surface(
    space: FeatureSpace, samples: Samples, geometry: float, random_state: int
) -> Surface:
    """Fit the zones, the layout of `samples` in them, and an inverse on which the model agrees.

    A sample x maps to the point p in the zone of its predicted class that minimizes

        s(x, p) + 0.2 log density(p) + geometry · (24 (√d(p) - √(m(x) + 0.04))² + 4 r(x, p)).

    s is the standardized squared distance from x to the prototype at p. d is the depth of p, and m
    the margin of x, both normalized. r is 0 if the zone nearest to p is that of the runner-up
    class, and otherwise up to 1, fading to 0 as the margin grows.
    """
    from sklearn.utils.extmath import randomized_svd

    rng, predictions = np.random.default_rng(random_state), samples.predictions
    features = _compute_features(space, samples)
    first_of_class = np.unique(predictions.class_indices, return_index=True)[1]
    rows = np.union1d(rng.permutation(len(features))[:MAX_FITTED_SAMPLES], first_of_class)
    subset, mean = features[rows].astype(np.float32, copy=False), features.mean(axis=0)
    centered = subset - mean.astype(np.float32)
    with show_elapsed_time("Principal components"):
        axes = randomized_svd(centered, COMPONENT_COUNT, n_iter=2, random_state=random_state)[2].T
        components = np.subtract(features, mean, out=features) @ axes

    real = predictions.select_rows(rows)
    pooled = _add_synthetic_samples(space, subset, components[rows], real, rng)
    layout = fit_layout(*pooled, geometry, rng)
    embedding = layout.transform(components, predictions)
    embedded = EmbeddedSamples(subset, embedding[rows], real)
    inverse = _fit_inverse(space, layout.objective, embedded, rng)
    projection = GuidedProjection(space, mean, axes, layout, inverse)
    embedding = projection.correct_misplaced_points(embedding, predictions.class_indices)
    return Surface("guided", embedding, inverse, projection, corners=((0, 0), (1, 1)))


def _compute_features(space: FeatureSpace, samples: Samples) -> np.ndarray:
    """Transform `samples`. Wide ones are transformed in batches to float32, to save memory."""
    if space.feature_count <= WIDE_FEATURE_COUNT:
        with show_elapsed_time("Encoding samples"):
            return space.transform(samples.inputs)
    features = np.empty((len(samples), space.feature_count), np.float32)
    for rows in show_progress(make_batch_slices(*features.shape, 1 << 21), "Encoding samples"):
        features[rows] = space.transform(copy_rows(samples.inputs, rows))
    return features


def _add_synthetic_samples(
    space: FeatureSpace,
    features: np.ndarray,
    components: np.ndarray,
    real: Predictions,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Predictions]:
    """Append points between neighbors, where a forest is not certain as on its training samples."""
    count, k = len(features), min(SYNTHESIS_NEIGHBOR_COUNT + 1, len(features))
    starts = np.arange(max(count, min(4 * count, 1000))) % count
    ends = find_nearest_neighbors(components, k)[0][starts, rng.integers(1, k, len(starts))]
    fractions = rng.uniform(*SYNTHESIS_FRACTIONS, (len(starts), 1)).astype(np.float32)

    def interpolate_rows(values: np.ndarray, rows: slice) -> np.ndarray:
        return values[starts[rows]] + fractions[rows] * (values[ends[rows]] - values[starts[rows]])

    batches = make_batch_slices(len(starts), space.feature_count, 1 << 22)
    synthetic = [space.predict(interpolate_rows(features, rows)) for rows in batches]
    pooled = Predictions.concatenate([real, *synthetic])
    components = np.vstack([components, interpolate_rows(components, slice(None))])
    has_zone = np.isin(pooled.class_indices, real.class_indices)
    return components[has_zone], pooled.select_rows(has_zone)


def _fit_inverse(
    space: FeatureSpace,
    objective: LayoutObjective,
    samples: EmbeddedSamples,
    rng: np.random.Generator,
) -> GridInterpolator:
    """Average the samples at each node, then move the node until its margin matches its depth."""
    zones = objective.zones
    lattice = zones.make_lattice(INVERSE_RESOLUTION)
    lattice = lattice.limit_resolution(int(np.sqrt(MAX_INVERSE_VALUES / space.feature_count)))
    lattice = replace(lattice, extent=INVERSE_EXTENT)
    means = samples.compute_local_means(lattice.points)
    inverse = GridInterpolator(lattice, means, np.zeros(1, np.float32))
    if len(zones.class_indices) == 1:
        return inverse
    classes, adjacent, depths = zones.locate_points(lattice.points)
    depths = depths / zones.max_depth
    depths -= np.minimum(BOUNDARY_OFFSET, depths / 2)
    inverse = _fit_thresholds(inverse, space, samples.features, classes)
    anchors = samples.find_anchors(space)

    def compute_margins(values: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Return the margins of `expected`, which are negative where another class is predicted."""
        predictions = space.predict(inverse.apply_thresholds(values))
        leads = np.abs(predictions.compute_leads(expected))
        return np.where(predictions.class_indices == expected, leads, -leads - 1e-9)

    # Beyond MAX_MATCHED_DEPTH, the margin has no upper limit.
    lower = objective.normalizer.inverse_transform(np.minimum(depths, MAX_MATCHED_DEPTH))
    upper = objective.normalizer.inverse_transform(depths)
    upper /= np.maximum(1 - depths / MAX_MATCHED_DEPTH, 1e-9)
    margins = compute_margins(inverse.values, classes)
    targets = np.clip(margins, lower, upper)
    if len(nodes := np.flatnonzero(targets != margins)):
        is_low, expected, targets = margins[nodes] < targets[nodes], classes[nodes], targets[nodes]
        ends, nearest = samples.find_class_exemplars(
            lattice.points[nodes], np.where(is_low, expected, adjacent[nodes])
        )
        # The mean of a class can lie outside that class, whereas a real sample cannot.
        is_outside = is_low & (compute_margins(ends, expected) < targets / 2)
        rows = np.where(anchors[expected] < 0, nearest, anchors[expected])[is_outside]
        ends[is_outside] = inverse.invert_thresholds(samples.features[rows])
        inverse.values[nodes] = _bisect_margins(
            lambda values: compute_margins(values, expected), targets, inverse.values[nodes], ends
        )
    if len(zones.class_indices) > 2:
        nodes = np.flatnonzero(depths < 0.3)
        pairs = np.column_stack([classes, adjacent])[nodes]
        _suppress_other_classes(inverse, space, samples, nodes, pairs)
    _repair_nodes(inverse, space, zones, samples.features, anchors, rng)
    return inverse


def _repair_nodes(
    inverse: GridInterpolator,
    space: FeatureSpace,
    zones: Zones,
    features: np.ndarray,
    anchors: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Move nodes toward their class's anchor where a tree model changes class between them."""
    points, step = inverse.lattice.points, inverse.lattice.size[0] / inverse.lattice.shape[0]
    classes, priorities = zones.locate_points(points)[0], np.zeros(len(points))
    for radius in show_progress(REPAIR_RADII, "Checking the inverse"):
        weights = priorities + 0.03
        probes = rng.choice(points, len(points) * 3 // 5, p=weights / weights.sum())
        probes += step * rng.uniform(-0.5, 0.5, probes.shape)
        expected, _, depths = zones.locate_points(probes)
        is_wrong = (space.classify(inverse(probes)) != expected) & (depths > MIN_PROBE_DEPTH * step)
        is_wrong &= anchors[expected] >= 0
        if not is_wrong.any():
            break
        # With the class as a third coordinate, a probe moves only the nodes of its own zone.
        errors, nodes = np.column_stack([probes, expected]), np.column_stack([points, classes])
        distances = find_nearest_neighbors(errors[is_wrong], 1, nodes)[1][:, 0]
        fractions = np.maximum(1 - distances / (radius * step), 0)
        rows, priorities = np.flatnonzero(fractions), np.maximum(0.7 * priorities, fractions > 0)
        steps = inverse.invert_thresholds(features[anchors[classes[rows]]]) - inverse.values[rows]
        inverse.values[rows] += REPAIR_FRACTION * fractions[rows, None] * steps


def _bisect_margins(
    compute_margins: Callable[[np.ndarray], np.ndarray],
    targets: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
) -> np.ndarray:
    """Return the values between `starts` and `ends` whose margins are `targets`."""

    def interpolate_values(fractions: np.ndarray) -> np.ndarray:
        return starts + fractions[:, None].astype(np.float32) * (ends - starts)

    low, high = np.zeros(len(targets)), np.ones(len(targets))
    at_low, at_high = compute_margins(starts), compute_margins(ends)
    for _ in show_progress(range(BISECTION_STEPS), "Fitting the inverse"):
        middle = (low + high) / 2
        at_middle = compute_margins(interpolate_values(middle))
        is_before = (at_middle < targets) == (at_low < targets)
        low, at_low = np.where(is_before, [middle, at_middle], [low, at_low])
        high, at_high = np.where(is_before, [high, at_high], [middle, at_middle])
    secant = np.divide(
        targets - at_low, at_high - at_low, np.ones(len(low)), where=at_high != at_low
    )
    return interpolate_values(low + np.clip(secant, 0, 1) * (high - low))


def _suppress_other_classes(
    inverse: GridInterpolator,
    space: FeatureSpace,
    samples: EmbeddedSamples,
    nodes: np.ndarray,
    pairs: np.ndarray,
) -> None:
    """Move `nodes` away from any probable class outside their pair, such as 8 between 1 and 0."""
    features, class_indices = samples.features, samples.predictions.class_indices
    classes = np.unique(class_indices)
    centers = np.array([features[class_indices == index].mean(axis=0) for index in classes])
    for _ in range(2):
        values = inverse.values[nodes]
        ratios = space.predict_proba(inverse.apply_thresholds(values))
        ratios /= np.maximum(ratios.max(axis=1, keepdims=True), 1e-300)
        np.put_along_axis(ratios, pairs, 0, axis=1)
        ratios = ratios[:, classes]
        step_sizes = np.interp(ratios.max(axis=1, keepdims=True), [0.4, 1], [0, 0.4])
        values = values + step_sizes * (values - centers[ratios.argmax(axis=1)])
        inverse.values[nodes] = np.clip(values, features.min(axis=0), features.max(axis=0))


def _fit_thresholds(
    inverse: GridInterpolator, space: FeatureSpace, features: np.ndarray, class_indices: np.ndarray
) -> GridInterpolator:
    """Zero small values of sparse features, which averaging creates and to which trees react.

    Select the smallest threshold whose agreement with `class_indices` is within 0.02 of the best.
    """
    is_sparse = np.mean(features == 0, axis=0) >= 0.2
    if not is_sparse.any():
        return inverse
    candidates = [
        replace(inverse, thresholds=np.float32(t) * is_sparse) for t in SPARSITY_THRESHOLDS
    ]
    predicted = [space.classify(each.apply_thresholds(inverse.values[::5])) for each in candidates]
    agreement = np.mean(predicted == class_indices[::5], axis=1)
    return candidates[np.argmax(agreement >= agreement.max() - 0.02)]
