import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from planewise.dimension.search import TILE_SIZE, TileIndex, find_sorted_neighbors

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(1500, 21))
TABLES = {
    "noise": NOISE,
    "surface": np.sin(3 * RNG.random((1500, 2)) @ NOISE[:2]),
    "one column": NOISE[:, :1].copy(),
    "tiny clusters far apart": NOISE * 1e-9 + np.repeat([0, 1, 5], 500)[:, None],
    "more duplicates than a tile holds": np.vstack([NOISE[:600], np.ones((2 * TILE_SIZE, 21))]),
    "ties": RNG.integers(0, 3, (1500, 6)).astype(float),
    "tiny values and an outlier": np.vstack([NOISE * 1e-30, np.ones(21)]),
}


def is_exact(index, k):
    results = [index.search_tile(tile, k) for tile in range(index.tile_count)]
    queries, neighbors, squared = (np.concatenate(part) for part in zip(*results, strict=True))
    expected = cdist(index.points[queries], index.points, "sqeuclidean")
    return (
        np.array_equal(np.sort(queries), np.arange(len(index.points)))
        and np.diff(np.sort(neighbors)).all()
        and np.allclose(squared, np.take_along_axis(expected, neighbors, 1), rtol=1e-12, atol=0)
        and np.allclose(np.sort(squared), np.sort(expected)[:, :k], rtol=1e-12, atol=0)
    )


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(("width", "k"), [(3, 2), (21, 30), (3, TILE_SIZE + 44)])
def test_tile_search_equals_brute_force(name, width, k):
    assert is_exact(TileIndex.from_points(TABLES[name], width), k)


@given(st.integers(0, 99), st.integers(1, 400), st.sampled_from([2, 50, 10**9]))
def test_tile_search_is_exact_with_ties_and_mixed_scales(seed, k, n_values):
    rng = np.random.default_rng(seed)
    points = rng.integers(n_values, size=(400, 3)) / n_values * rng.choice([1, 1e-6], (400, 1))
    assert is_exact(TileIndex.from_points(points, 2), k)


def test_inflated_sketch_loses_neighbors():
    index = TileIndex.from_points(NOISE, 21)
    assert not is_exact(index._replace(sketch=index.sketch * np.float32(1.1)), 30)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(("noise", "k"), [(0, 3), (0.01, 21), (0, 300), (1, 21)])
def test_wide_search_equals_brute_force(name, noise, k):
    rng, X = np.random.default_rng(0), TABLES[name][::2]
    X = X @ rng.normal(size=(X.shape[1], 150)) + rng.normal(0, noise, (len(X), 150))
    neighbors, distances = find_sorted_neighbors(X, k)
    expected = cdist(X[::9], X)
    np.testing.assert_allclose(distances[::9], np.sort(expected)[:, :k], rtol=1e-5)
    actual = np.take_along_axis(expected, neighbors[::9], 1)
    np.testing.assert_allclose(distances[::9], actual, rtol=1e-5)
