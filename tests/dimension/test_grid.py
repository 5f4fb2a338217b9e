import numpy as np
import pytest

from oracles.dimension import compute_local_dimensions, count_dimensions
from planewise.dimension import local
from planewise.dimension.local import estimate_grid_dimension, local_dimension

RNG = np.random.default_rng(0)
FREQUENCIES, PHASES, NOISE = (
    RNG.normal(size=(2, 80)),
    RNG.random(80) * 6,
    RNG.normal(size=(997, 80)),
)
SHAPE = (43, 57)  # Not a multiple of the patch size.
GRID = (np.indices(SHAPE)[::-1].transpose(1, 2, 0) + 0.5) / SHAPE[::-1]
POINTS = GRID.reshape(-1, 2)

SURFACES = {
    "smooth": lambda p: np.sin(2 * p @ FREQUENCIES + PHASES),
    "oscillating": lambda p: np.sin(14 * p @ FREQUENCIES + PHASES),
    "far from the origin": lambda p: 1e6 + 1e-3 * np.sin(8 * p @ FREQUENCIES + PHASES),
    "discontinuous": lambda p: (
        np.sin(3 * p @ FREQUENCIES + PHASES) * 1e-3 + (p[:, :1] > 0.43) * PHASES
    ),
    "folded": lambda p: (
        np.sin(np.abs(p - [0.47, 0]) @ FREQUENCIES + PHASES)
        + 0.05 * (p[:, :1] > 0.47) * np.cos(PHASES)
    ),
    "piecewise": lambda p: (
        np.sin(p @ FREQUENCIES) + 0.1 * NOISE[(p @ FREQUENCIES[:, :9] // 0.7).sum(1, int)]
    ),
    "float32": lambda p: np.sin(8 * p @ FREQUENCIES + PHASES).astype(np.float32),
    "noisy": lambda p: p @ FREQUENCIES + 0.02 * NOISE[(p @ [1e5, 7e6]).astype(int) % 997],
}


def estimate_surface(surface, **options):
    return estimate_grid_dimension(surface, GRID, **options)


@pytest.mark.parametrize("name", SURFACES)
def test_grid_dimension_equals_oracle(name):
    pixels, X = np.arange(0, 43 * 57, 11), SURFACES[name](POINTS)
    assert (
        np.mean(
            estimate_surface(SURFACES[name]).pointwise[pixels]
            == compute_local_dimensions(X - X[0], pixels)
        )
        >= 0.995
    )


def test_pixel_window_misses_neighbors_across_a_fold():
    X = SURFACES["folded"](POINTS).reshape(*SHAPE, -1)
    windowed = [count_dimensions(X[15:26, c - 5 : c + 6].reshape(121, -1)) for c in range(5, 50)]
    assert (
        np.mean(estimate_surface(SURFACES["folded"]).pointwise.reshape(SHAPE)[20, 5:50] == windowed)
        < 0.9
    )


@pytest.mark.parametrize(("k", "rule"), [(5, "cumulative"), (120, "share"), (1000, "cumulative")])
def test_grid_dimension_equals_local_dimension_for_other_settings(k, rule):
    surface = lambda p: SURFACES["oscillating"](p)[:, :20]  # noqa: E731
    expected = local_dimension(surface(POINTS), k, rule=rule)
    assert (
        np.mean(estimate_surface(surface, n_neighbors=k, rule=rule).pointwise == expected.pointwise)
        >= 0.995
    )


def test_float32_storage_keeps_dimensions(monkeypatch):
    expected = estimate_surface(SURFACES["far from the origin"])
    monkeypatch.setattr(local, "MAX_FLOAT64_VALUES", 0)
    assert (
        np.mean(estimate_surface(SURFACES["far from the origin"]).pointwise == expected.pointwise)
        >= 0.995
    )


def test_constant_region_has_dimension_zero():
    dimensions = estimate_surface(
        lambda p: np.sin(np.maximum(p[:, :1] - 0.5, 0) * (p @ FREQUENCIES) + PHASES)
    ).pointwise.reshape(SHAPE)
    assert set(dimensions[:, :28].ravel()) == {0}
    assert dimensions[:, 45:].min() >= 1


@pytest.mark.parametrize("estimator", ["mle", "twonn"])
def test_distance_estimators_are_unbiased_by_the_pixel_lattice(estimator):
    result = estimate_surface(SURFACES["smooth"], estimator=estimator)
    assert result.mean == pytest.approx(2, abs=0.15)
    assert result.pointwise.shape == (len(POINTS),)
    assert estimate_surface(SURFACES["noisy"], estimator=estimator).mean > 3
    assert local_dimension(SURFACES["smooth"](POINTS), estimator="mle").mean > 2.3


@pytest.mark.parametrize("estimator", ["mle", "twonn"])
def test_distance_estimators_locate_regions_of_different_dimension(estimator):
    def backproject(points):  # Constant on the left, a curve at the lower right, else a plane.
        x, y = points.T
        return np.column_stack([x, np.where(y > 0.5, y, 0), x * 0]) * (x > 0.3)[:, None]

    image = estimate_surface(backproject, estimator=estimator).pointwise.reshape(SHAPE)
    assert not image[:, :8].any()
    assert np.median(image[:18, 30:]) == pytest.approx(1, abs=0.2)
    assert np.median(image[25:, 30:]) == pytest.approx(2, abs=0.3)


def test_custom_estimator_receives_pixel_neighborhoods_in_data_units():
    surface = SURFACES["far from the origin"]
    result = estimate_surface(surface, n_neighbors=5, estimator=lambda points: points[0, 3])
    np.testing.assert_array_equal(result.pointwise, surface(POINTS)[:, 3])
