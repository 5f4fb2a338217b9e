import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from planewise.neighbors import find_nearest_neighbors


@given(
    st.integers(0, 999),
    st.integers(1, 20),
    st.integers(1, 30),
    st.sampled_from([1e-9, 1, 1e9]),
    st.sampled_from([0, 1e4]),
)
def test_find_nearest_neighbors_equals_brute_force(seed, width, k, scale, offset):
    X = (np.random.default_rng(seed).normal(size=(60, width)) + offset) * scale
    indices, distances = find_nearest_neighbors(X, k)
    assert np.array_equal(indices, np.argsort(cdist(X, X), axis=1)[:, :k])
    assert np.allclose(distances / scale, np.sort(cdist(X, X), axis=1)[:, :k] / scale)


def test_tiny_distant_clusters_keep_neighbor_order():
    X = np.random.default_rng(0).normal(size=(90, 10)) * 1e-9 + np.repeat([0, 1, 5], 30)[:, None]
    assert np.array_equal(find_nearest_neighbors(X, 5)[0], np.argsort(cdist(X, X), axis=1)[:, :5])


def test_sample_is_first_neighbor_among_its_duplicates():
    indices, _ = find_nearest_neighbors(np.repeat(np.eye(8), 6, axis=0), 4)
    assert np.array_equal(indices[:, 0], np.arange(48))
    assert all(len(set(row)) == 4 and len(set(row // 6)) == 1 for row in indices)
