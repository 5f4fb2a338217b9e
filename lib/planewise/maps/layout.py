"""The layout of the guided map: convex zones, and the position of each sample in its zone."""

from dataclasses import dataclass, replace
from typing import Self

import numba
import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import rankdata

from planewise.maps.grid import Grid
from planewise.models import Predictions
from planewise.parallel import make_batch_slices, show_progress

UNIT_SQUARE = (0, 1, 0, 1)
DEPTH_BIN_COUNT = 4  # In each bin, a zone needs area for its samples.
LOW_MARGIN_FRACTION = 0.3  # Of the samples, whose runner-up classes request a shared boundary.
ADJACENCY_WEIGHT = 36  # Of the requested boundaries, relative to the area term.
HALF_SATURATION = 0.1  # A boundary with this fraction of its requested share scores one half.
INITIAL_TEMPERATURE = 0.16
STEPS_PER_PAIR = (100, 220)  # Per ordered pair of classes, at 4,000 and at 8,000 samples.
MAX_DISTANCE_COUNT = 2e8  # Per annealing run. Limits the steps from 12 classes on.
MAX_ANNEALED_ZONES = 15  # More zones keep equal areas, and only their classes are assigned.
MAX_GAIN_COUNT = 5e7  # Per assignment of classes. Limits the swaps from 108 classes on.


@dataclass(frozen=True, eq=False)
class Zones:
    """A power diagram of the unit square: p belongs to the region of least |p - site|² - weight."""

    class_indices: np.ndarray  # Of each region.
    sites: np.ndarray
    weights: np.ndarray
    depth_scale: float = 1.0

    @property
    def max_depth(self) -> float:
        """The target depth of the largest margins."""
        return self.depth_scale * 0.24 / len(self.class_indices) ** 0.28

    def make_lattice(self, resolution: int) -> Grid:
        """Return a grid on the unit square, finer than `resolution` if there are many zones."""
        root = np.sqrt(len(self.class_indices))
        resolution = int(max(resolution * np.clip(root / 5.5, 1, 2), 3 * root))
        return Grid(UNIT_SQUARE, (resolution, resolution))

    def locate_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each point's class, the class across its nearest boundary, and its depth."""
        regions, adjacent, depths = self.locate_in_regions(points)
        return self.class_indices[regions], self.class_indices[adjacent], depths

    def locate_in_regions(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the result of `locate_points`, with indices of regions instead of classes."""
        return _locate_points(np.ascontiguousarray(points, float), self.sites, self.weights)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _locate_points(
    points: np.ndarray, sites: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each point's region, the region across its nearest boundary, and its depth."""
    regions, adjacent = np.empty(len(points), np.intp), np.empty(len(points), np.intp)
    depths, powers = np.empty(len(points)), np.empty(len(sites))
    for i in range(len(points)):
        own = 0
        for j in range(len(sites)):
            x, y = points[i, 0] - sites[j, 0], points[i, 1] - sites[j, 1]
            powers[j] = x * x + y * y - weights[j]
            own = j if powers[j] < powers[own] else own
        nearest, depth = own, 2.0  # This exceeds any distance in the unit square.
        for j in range(len(sites)):
            x, y = sites[own, 0] - sites[j, 0], sites[own, 1] - sites[j, 1]
            distance = (powers[j] - powers[own]) / (2 * np.sqrt(x * x + y * y) + 1e-12)
            if j != own and distance < depth:
                nearest, depth = j, distance
        regions[i], adjacent[i], depths[i] = own, nearest, depth
    return regions, adjacent, depths


def fit_zones(predictions: Predictions, margin_share: float, rng: np.random.Generator) -> Zones:
    """Anneal the zones toward the areas and shared boundaries that `predictions` require.

    Only area within `max_depth` of a boundary counts. That favors long boundaries, along which
    samples can spread by similarity. Depth gets more range if the margin explains a larger
    `margin_share` of the variance.
    """
    # Classes are renumbered, so that outputs which are never predicted cost nothing.
    predicted, class_indices = np.unique(predictions.class_indices, return_inverse=True)
    zone_count = len(predicted)
    ranks = (rankdata(predictions.margins) - 0.5) / len(class_indices)
    bins = (ranks * DEPTH_BIN_COUNT).astype(int)
    sample_shares = _compute_shares(class_indices, bins, (zone_count, DEPTH_BIN_COUNT))
    sample_shares += 0.8 / zone_count / DEPTH_BIN_COUNT  # For rare classes.
    is_low = (ranks <= LOW_MARGIN_FRACTION) & predictions.has_runner_up
    is_low &= np.isin(predictions.runner_up_indices, predicted)
    runners_up = np.searchsorted(predicted, predictions.runner_up_indices[is_low])
    pair_shares = _compute_shares(class_indices[is_low], runners_up, (zone_count, zone_count))
    zones = _make_equal_zones(zone_count)
    depth_scale = min(1 + margin_share, 0.45 / np.sqrt(zone_count) / zones.max_depth)
    zones = _assign_classes(replace(zones, depth_scale=depth_scale), pair_shares, rng)
    points = zones.make_lattice(24).points

    def measure_regions(zones: Zones) -> tuple[np.ndarray, np.ndarray] | None:
        """Return shares of area and of boundaries, or None if a region misses the deepest bin."""
        regions, adjacent, depths = zones.locate_in_regions(points)
        bins = np.minimum(depths / zones.max_depth * DEPTH_BIN_COUNT, DEPTH_BIN_COUNT).astype(int)
        areas = _compute_shares(regions, bins, (zone_count, DEPTH_BIN_COUNT + 1))
        if not areas[:, -2:].any(axis=1).all():
            return None
        is_shallow = bins == 0
        boundaries = _compute_shares(regions[is_shallow], adjacent[is_shallow], pair_shares.shape)
        return areas[:, :DEPTH_BIN_COUNT] + 0.02 / zone_count / DEPTH_BIN_COUNT, boundaries

    def score_zones(zones: Zones, shares: tuple[np.ndarray, np.ndarray] | None) -> float:
        if shares is None:
            return -np.inf
        order = zones.class_indices.argsort()
        areas, boundaries = shares[0].take(order, 0), shares[1].take(order, 0).take(order, 1)
        coverage = boundaries / (boundaries + HALF_SATURATION * pair_shares + 1e-12)
        adjacency = np.vdot(pair_shares, coverage)
        return np.vdot(sample_shares, np.log(areas)) + ADJACENCY_WEIGHT * adjacency

    steps = np.interp(len(ranks), (4000, 8000), STEPS_PER_PAIR) * zone_count * (zone_count - 1)
    step_count = int(min(steps, MAX_DISTANCE_COUNT / len(points) / zone_count))
    step_count *= zone_count <= MAX_ANNEALED_ZONES
    shares = measure_regions(zones)
    score = score_zones(zones, shares)
    for temperature in show_progress(np.linspace(INITIAL_TEMPERATURE, 0, step_count), "Zones"):
        proposal = _perturb_zones(zones, rng)
        # A swap of classes leaves the regions unchanged.
        proposal_shares = shares if proposal.sites is zones.sites else measure_regions(proposal)
        proposal_score = score_zones(proposal, proposal_shares)
        if proposal_score > score - temperature * rng.exponential():
            zones, shares, score = proposal, proposal_shares, proposal_score
    return replace(zones, class_indices=predicted[zones.class_indices])


def _make_equal_zones(count: int) -> Zones:
    """Return `count` compact regions of similar area, by k-means from a Fibonacci lattice."""
    indices, side = np.arange(count), int(10 * np.sqrt(count))
    sites = np.column_stack([indices + 0.5, indices + 0.5]) * [1 / count, (np.sqrt(5) - 1) / 2] % 1
    sites = kmeans2(Grid(UNIT_SQUARE, (side, side)).points, sites, 20, minit="matrix")[0]
    return Zones(indices, sites, np.zeros(count))


def _assign_classes(zones: Zones, pair_shares: np.ndarray, rng: np.random.Generator) -> Zones:
    """Swap the classes of regions to maximize the sum of `pair_shares` over adjacent regions."""
    count, order = len(pair_shares), zones.class_indices.copy()
    shares = _compute_shares(
        *zones.locate_points(zones.make_lattice(64).points)[:2], (count, count)
    )
    is_adjacent, demand = count * (shares + shares.T) > 0.1, count * (pair_shares + pair_shares.T)
    for temperature in np.linspace(0.1, 0, int(min(40 * count, MAX_GAIN_COUNT / count**2))):
        weights = demand[np.ix_(order, order)]
        gains = is_adjacent @ weights
        gains += is_adjacent * weights - gains.diagonal()
        # The maximum under Gumbel noise samples a swap from the softmax of the gains.
        gains += gains.T - temperature * np.log(rng.standard_exponential(gains.shape))
        np.fill_diagonal(gains, -np.inf)
        pair = np.array(divmod(gains.argmax(), count))
        order[pair] = order[pair[::-1]]
    return replace(zones, class_indices=order)


def _perturb_zones(zones: Zones, rng: np.random.Generator) -> Zones:
    """Swap the classes of two regions, or move and resize one region."""
    first, second = rng.integers(len(zones.class_indices), size=2)
    if rng.random() < 0.25:
        class_indices = zones.class_indices.copy()
        class_indices[[first, second]] = class_indices[[second, first]]
        return replace(zones, class_indices=class_indices)
    step = 0.3 * 20 ** -rng.random() * rng.normal(size=3)
    sites, weights = zones.sites.copy(), zones.weights.copy()
    sites[first] += step[:2]
    weights[first] += 0.2 * step[2]
    return replace(zones, sites=sites, weights=weights)


def _compute_shares(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the normalized contingency table of the index arrays `rows` and `columns`."""
    counts = np.bincount(rows * shape[1] + columns, minlength=shape[0] * shape[1])
    return counts.reshape(shape) / max(1, len(rows))


DEPTH_WEIGHT = 24
RUNNER_UP_WEIGHT = 4
WRONG_ZONE_PENALTY = 1e6
FADE_QUANTILES = (0.15, 0.3)  # The runner-up penalty fades out between these margin quantiles.
FADE_PROBABILITY_MARGINS = (0.3, 0.6)  # It also weakens between these margins in probability.
BOUNDARY_OFFSET = 0.04  # Added to each normalized margin, so that no sample lies on a boundary.
QUANTILE_LEVELS = np.linspace(0, 1, 501)

LATTICE_RESOLUTION = 32  # Of the prototypes.
EPOCH_COUNT = 16
DENSITY_WEIGHT = 0.2  # Of the log-density of samples.
SOFTMIN_TEMPERATURE = 0.1
OUT_OF_BOUNDS_WEIGHT = 300  # Of the squared distance beyond the outermost nodes.
STENCIL_RADII = (2, 1, 0.4)  # In lattice steps.
STENCIL = np.linspace(-1, 1, 5)


@dataclass(frozen=True, eq=False)
class MarginNormalizer:
    """Maps a margin to [0, 1]: the mean of its rank among the fitted margins and its relative size.

    Rank alone fails for a forest, whose training margins are far larger than held-out ones.
    """

    quantiles: np.ndarray
    max_margin: float

    @classmethod
    def fit(cls, margins: np.ndarray) -> Self:
        """Fit to `margins`."""
        max_margin = max(float(np.quantile(margins, 0.98)), 1e-12)
        return cls(np.quantile(margins, QUANTILE_LEVELS), max_margin)

    def transform(self, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and highest normalized value of each margin, which differ for ties."""
        sizes = np.clip(margins / self.max_margin, 0, 1)
        low = 1 - np.interp(-margins, -self.quantiles[::-1], QUANTILE_LEVELS)
        high = np.interp(margins, self.quantiles, QUANTILE_LEVELS)
        return (low + sizes) / 2, (high + sizes) / 2

    def inverse_transform(self, normalized: np.ndarray) -> np.ndarray:
        """Return the margins that have the `normalized` values."""
        margins = self.max_margin * QUANTILE_LEVELS
        return np.interp(normalized, self.transform(margins)[1], margins)


@dataclass(frozen=True, eq=False)
class MarginTrend:
    """The part of the components that class and margin predict, in excess of the residual variance.

    Depth displays that part. If it also dominated the dissimilarity, samples would form a curve.
    """

    max_margin: float
    coefficients: np.ndarray  # Of quadratics, with shape (n_classes, 3, n_components).

    @classmethod
    def fit(cls, components: np.ndarray, predictions: Predictions) -> tuple[Self, float]:
        """Return the trend, and the share of the variance that the full regression explains."""
        coefficients = np.zeros((predictions.scores.shape[1], 3, components.shape[1]))
        trend = cls(MarginNormalizer.fit(predictions.margins).max_margin, coefficients)
        for index in np.unique(predictions.class_indices):
            is_member = predictions.class_indices == index
            basis = trend._compute_basis(predictions.margins[is_member])
            gram = basis.T @ basis + np.diag([0.01, 0.01, 0])
            coefficients[index] = np.linalg.solve(gram, basis.T @ components[is_member])
        residual = trend.subtract_from(components, predictions).var(axis=0).sum()
        share = np.clip(1 - residual / (components.var(axis=0).sum() + 1e-300), 1e-9, 1)
        coefficients *= max(0, 1 - np.sqrt((1 - share) / share))
        return trend, share

    def subtract_from(self, components: np.ndarray, predictions: Predictions) -> np.ndarray:
        """Return the residual components."""
        basis = self._compute_basis(predictions.margins)[:, None]
        return components - (basis @ self.coefficients[predictions.class_indices])[:, 0]

    def _compute_basis(self, margins: np.ndarray) -> np.ndarray:
        return np.vander(np.minimum(margins / self.max_margin, 1.2), 3)


@dataclass(frozen=True, eq=False)
class LayoutObjective:
    """Penalizes a wrong zone, and, weighted by `geometry`, a wrong depth or adjacent class."""

    zones: Zones
    normalizer: MarginNormalizer
    geometry: float

    def compute_costs(self, predictions: Predictions, points: np.ndarray) -> np.ndarray:
        """Return costs (n_samples, n_points) of `points` (n_samples or 1, n_points, 2)."""
        located = self.zones.locate_points(points.reshape(-1, 2))
        classes, adjacent, depths = (part.reshape(points.shape[:2]) for part in located)
        # Square roots make the penalty strictest at low margins, where the errors are.
        roots = np.sqrt(depths / self.zones.max_depth)
        targets = np.add(self.normalizer.transform(predictions.margins), BOUNDARY_OFFSET)
        low, high = np.sqrt(targets)[:, :, None]
        costs = DEPTH_WEIGHT * (roots - np.clip(roots, low, high)) ** 2
        penalties = self._compute_penalties(predictions)
        costs += RUNNER_UP_WEIGHT * np.take_along_axis(penalties, adjacent, axis=1)
        is_wrong = classes != predictions.class_indices[:, None]
        return self.geometry * costs + WRONG_ZONE_PENALTY * is_wrong

    def _compute_penalties(self, predictions: Predictions) -> np.ndarray:
        """Return a penalty per adjacent class: 0 for the runner-up, and more if less probable."""
        runner_up = predictions.get_probabilities(predictions.runner_up_indices)[:, None]
        penalties = 1 - np.minimum(predictions.probabilities, runner_up) / (2 * runner_up + 1e-300)
        penalties[np.arange(len(penalties)), predictions.runner_up_indices] = 0
        limits = np.interp(FADE_QUANTILES, QUANTILE_LEVELS, self.normalizer.quantiles)
        weights = np.interp(predictions.margins, limits, [1, 0])
        if not predictions.is_logarithmic:
            # Relative to a forest's training margins, most new samples would have low margins.
            weights *= np.interp(predictions.margins, FADE_PROBABILITY_MARGINS, [1, 0.2])
        return penalties * (weights * predictions.has_runner_up)[:, None]


@dataclass(frozen=True, eq=False)
class Layout:
    """A self-organizing map. Each prototype is the mean of the samples near its lattice node."""

    objective: LayoutObjective
    lattice: Grid
    prototypes: np.ndarray
    density_costs: np.ndarray
    trend: MarginTrend | None = None

    def compute_dissimilarity(
        self, components: np.ndarray, is_own: np.ndarray, nodes: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return squared distances to the prototypes of `nodes`, standardized where `is_own`.

        One set of weights then serves every table, and the effect of outliers is bounded.
        """
        prototypes = self.prototypes[nodes]
        squared = np.vecdot(prototypes, prototypes) - 2 * components @ prototypes.T
        weights = is_own / is_own.sum(axis=1, keepdims=True, dtype=squared.dtype)
        squared -= np.vecdot(squared, weights)[:, None]
        deviations = np.sqrt(np.vecdot(squared * squared, weights))
        return squared / (deviations[:, None] + 1e-12) + self.density_costs[nodes]

    def transform(self, components: np.ndarray, predictions: Predictions) -> np.ndarray:
        """Return the point of each sample, which is independent of the other samples."""
        if self.trend is not None:
            components = self.trend.subtract_from(components, predictions)
        batches = make_batch_slices(len(components), len(self.prototypes), 1 << 18)
        points = [
            self._minimize_costs(components[rows], predictions.select_rows(rows))
            for rows in show_progress(batches, "Projecting samples")
        ]
        return np.concatenate(points)

    def _minimize_costs(self, components: np.ndarray, predictions: Predictions) -> np.ndarray:
        """Start at the node of least cost, and move to the soft minimum of shrinking stencils."""
        nodes, side = self.lattice.points, self.lattice.shape[0]
        node_classes = self.objective.zones.locate_points(nodes)[0]
        is_own = _find_zone_nodes(node_classes, predictions.class_indices)
        dissimilarity = self.compute_dissimilarity(components, is_own)
        costs = dissimilarity + self.objective.compute_costs(predictions, nodes[None])
        embedding, images = nodes[costs.argmin(axis=1)], dissimilarity.reshape(-1, side, side)
        for radius in STENCIL_RADII:
            x, y = embedding.T[:, :, None] + radius / side * STENCIL
            points = np.stack(np.broadcast_arrays(x[:, None], y[:, :, None]), axis=-1)
            points = points.reshape(len(components), -1, 2)
            costs = _compute_node_weights(y, side) @ images @ _compute_node_weights(x, side).mT
            costs = costs.reshape(len(components), -1)
            costs += self.objective.compute_costs(predictions, points)
            excess = points - np.clip(points, nodes[0], nodes[-1])
            costs += OUT_OF_BOUNDS_WEIGHT * np.vecdot(excess, excess)
            embedding = np.vecdot(softmax(-costs / SOFTMIN_TEMPERATURE, axis=1)[:, None], points.mT)
        return embedding


def fit_layout(
    components: np.ndarray, predictions: Predictions, geometry: float, rng: np.random.Generator
) -> Layout:
    """Fit zones, then alternately assign and average samples at a shrinking bandwidth."""
    trend, margin_share = MarginTrend.fit(components, predictions)
    trend.coefficients[:] *= min(geometry, 1)  # At 0, depth does not display the margin.
    zones = fit_zones(predictions, margin_share, rng)
    objective = LayoutObjective(zones, MarginNormalizer.fit(predictions.margins), geometry)
    lattice = zones.make_lattice(LATTICE_RESOLUTION)
    components = trend.subtract_from(components, predictions).astype(np.float32)
    nodes, assignment, groups = lattice.points, np.empty(len(components), int), []
    node_classes = zones.locate_points(nodes)[0]
    for index in zones.class_indices:
        rows = np.flatnonzero(predictions.class_indices == index)
        own = np.flatnonzero(_find_zone_nodes(node_classes, index[None]))
        costs = objective.compute_costs(predictions.select_rows(rows), nodes[None, own])
        assignment[rows] = own[np.argmin(costs + rng.random(costs.shape), axis=1)]
        groups.append((rows, own, costs.astype(np.float32)))
    bandwidths = np.geomspace(0.2, compute_bandwidth(len(components)), EPOCH_COUNT)
    for bandwidth in show_progress(bandwidths, "Layout"):
        weights = compute_kernel_weights(nodes, nodes, bandwidth)
        counts = np.bincount(assignment, minlength=len(nodes)).astype(np.float32)
        sums = np.zeros((len(nodes), components.shape[1]), np.float32)
        np.add.at(sums, assignment, components)
        mass = weights @ counts
        density = mass / weights.sum(axis=1)
        density_costs = DENSITY_WEIGHT * np.log(density + 0.3 * density.mean())
        layout = Layout(objective, lattice, weights @ sums / mass[:, None], density_costs, trend)
        for rows, own, costs in groups:
            is_own = np.ones((1, len(own)), bool)
            dissimilarity = layout.compute_dissimilarity(components[rows], is_own, own)
            assignment[rows] = own[np.argmin(dissimilarity + costs, axis=1)]
    return layout


def compute_bandwidth(sample_count: int) -> float:
    """Return the final kernel bandwidth, which is larger for fewer samples."""
    return 0.44 / sample_count ** (1 / 3)


def compute_kernel_weights(
    points: np.ndarray, embedding: np.ndarray, bandwidth: float
) -> np.ndarray:
    """Return rational quadratic weights, whose heavy tails reach empty parts of the plane."""
    squared = cdist(points, embedding, "sqeuclidean").astype(np.float32)
    return np.square(np.square(1 / (1 + squared / np.float32(6 * bandwidth**2))))


def _find_zone_nodes(node_classes: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Mark the nodes of each of `class_indices`, or all nodes for a class that has none."""
    is_own = class_indices[:, None] == node_classes
    return is_own | ~is_own.any(axis=1, keepdims=True)


def _compute_node_weights(positions: np.ndarray, side: int) -> np.ndarray:
    """Return Gaussian weights of `side` nodes on one axis, for each of `positions`."""
    squared = (positions[..., None] * side - 0.5 - np.arange(side)) ** 2
    weights = np.exp(-1.5 * np.minimum(squared, 99))
    return weights / weights.sum(axis=-1, keepdims=True)
