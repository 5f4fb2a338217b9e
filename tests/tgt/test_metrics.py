import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from planewise.tgt.groups import find_groups
from planewise.tgt.metrics import (
    choose_epsilon,
    compute_neighbor_distances,
    compute_similarity,
    find_matches,
)


@given(
    st.integers(0, 999),
    st.sampled_from([1e-12, 0.3, 1.0, 50.0]),
    st.sampled_from([0, 1e6]),
    st.booleans(),
)
def test_find_matches_equals_distance_matrix_threshold(seed, epsilon, offset, lattice):
    rng = np.random.default_rng(seed)
    points, references = (
        rng.normal(offset, 3, (3, 30, 2)),
        rng.normal(offset, 3, (rng.integers(1, 40), 2)),
    )
    if lattice:
        points, references = points.round(), references.round()
    is_near = np.array([cdist(group, references) <= epsilon for group in points])
    assert np.array_equal(find_matches(points, references, epsilon), is_near.any(axis=2))
    assert np.array_equal(find_matches(references, points, epsilon), is_near.any(axis=1))


def test_find_matches_rejects_non_finite_points():
    points = np.array([[np.nan, 0], [np.inf, 0], [0, 0]])
    assert find_matches(points, points, 1).tolist() == [[False, False, True]]


@given(st.integers(0, 999))
def test_epsilon_is_smallest_radius_with_within_group_match(seed):
    rng = np.random.default_rng(seed)
    groups = [rng.normal(0, width, (rng.integers(20, 90), 2)) for width in (1, 3)]
    epsilon = choose_epsilon(groups)
    assert min(np.mean(compute_neighbor_distances(group) <= epsilon) for group in groups) >= 0.95
    assert (
        min(np.mean(compute_neighbor_distances(group) <= 0.999 * epsilon) for group in groups)
        < 0.95
    )
    small_group = np.array([[0.0, 0], [40, 40]])
    assert (
        choose_epsilon([*groups, small_group])
        == choose_epsilon([np.tile(group, (2, 1)) for group in groups])
        == epsilon
    )


def test_similarity_equals_equation_2():
    sparser, denser = np.zeros((2, 2, 2, 3))
    sparser[0, 1], denser[0, 1] = [3, -1, 0], [0.1, 0, 9]
    assert compute_similarity(sparser, denser).tolist() == [[1, 0.75], [0, 1]]


@pytest.mark.parametrize("count", [2, 3, 5])
def test_find_groups_recovers_separated_clusters(count):
    expected = np.repeat(np.arange(count), 40 - np.arange(count))
    angles = 2 * np.pi * expected / count
    points = 10 * np.c_[np.cos(angles), np.sin(angles)] + np.random.default_rng(0).normal(
        size=(len(expected), 2)
    )
    assert np.array_equal(find_groups(points), expected)
