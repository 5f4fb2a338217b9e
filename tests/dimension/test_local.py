import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist

import planewise as pw
from oracles.dimension import compute_local_dimensions, count_dimensions
from oracles.samples import sample
from planewise.dimension.spectra import compute_eigenvalues
from planewise.neighbors import find_nearest_neighbors


def make_subspace(dimension, n=400, width=12, seed=0):
    rng = np.random.default_rng(seed)
    return rng.random((n, dimension)) @ np.linalg.qr(rng.normal(size=(width, width)))[0][:dimension]


@pytest.mark.parametrize("dimension", [1, 2, 3, 5])
def test_subspace_has_its_dimension_under_both_rules(dimension):
    result = pw.local_dimension(make_subspace(dimension))
    assert set(result.pointwise) == set(result.recount(rule="share").pointwise) == {dimension}
    assert not result.capped


@pytest.mark.parametrize("name", ["mnist", "blobs30"])
def test_pca_equals_scikit_dimension_on_same_neighborhoods(name):
    from skdim.id import lPCA

    X = sample(name, 150).X.to_numpy()
    expected = (
        lPCA(ver="ratio", alphaRatio=0.95)
        .fit_pw(X, precomputed_knn=find_nearest_neighbors(X, 40)[0])
        .dimension_pw_
    )
    assert np.array_equal(pw.local_dimension(X, 40).pointwise, expected)
    assert not np.array_equal(pw.local_dimension(X, 40, threshold=0.9).pointwise, expected)


@given(st.integers(0, 999), st.integers(1, 40), st.integers(2, 40), st.floats(0.5, 0.99))
def test_pca_equals_oracle(seed, width, k, threshold):
    X = np.random.default_rng(seed).normal(size=(50, width)) * 0.8 ** np.arange(width)
    assert np.array_equal(
        pw.local_dimension(X, k, threshold).pointwise,
        compute_local_dimensions(X, np.arange(50), k, threshold),
    )


@pytest.mark.parametrize("cluster_scale", [1, 1e-3, 1e-7])
def test_wide_table_with_tiny_cluster_equals_oracle(cluster_scale):
    X = np.random.default_rng(0).normal(size=(400, 130)) * 0.97 ** np.arange(130)
    X[::3] = X[::3] * cluster_scale + 2
    result = pw.local_dimension(X, 40).pointwise
    assert np.array_equal(result[::3], compute_local_dimensions(X - 2, np.arange(0, 400, 3), 40))
    assert np.array_equal(result[1::3], compute_local_dimensions(X, np.arange(1, 400, 3), 40))


def test_neighbors_tied_in_float32_are_distinguished():
    X = np.zeros((6, 130))
    X[:, :3] = [[0, 0, 0], [0.9, 0, 0], [-1, 0, 0], [0, 1, 0], [0, 0, 5], [0, 0, 6]]
    X += np.linspace(0, 1e-12, 6)[:, None]  # No column is constant.
    for longer, dimension in [(2, 2), (3, 1)]:
        table = X.copy()
        table[longer] *= 1 + 1e-9
        assert pw.local_dimension(table, 3, scale=False).pointwise[0] == dimension


@given(st.integers(0, 999), st.integers(1, 70), st.integers(1, 70))
def test_eigenvalues_equal_lapack(seed, size, rank):
    A = np.random.default_rng(seed).integers(-2, 3, size=(3, size, rank)).astype(np.float32)
    expected = np.linalg.eigvalsh((A @ A.mT).astype(float))[:, ::-1]
    assert np.allclose(
        compute_eigenvalues(A @ A.mT), expected, rtol=0, atol=3e-6 * expected.sum(axis=1).max()
    )


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 70))
def test_eigenvalues_of_degenerate_matrices_are_independent_of_their_batch(seed, size, count):
    rng = np.random.default_rng(seed)
    expected = rng.choice([0, 1e-12, 1e-4, 1], (count, size))
    expected *= 10.0 ** rng.integers(-15, 15, (count, 1))
    axes = np.linalg.qr(rng.normal(size=(count, size, size)))[0]
    axes[::2] = np.eye(size)
    matrices = np.tril((axes * expected[:, None]) @ axes.mT).astype(np.float32)
    errors = abs(compute_eigenvalues(matrices) - np.sort(expected)[:, ::-1])
    assert (errors <= 3e-6 * expected.sum(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("width", [5, 60, 125, 200])
@pytest.mark.parametrize("kind", ["scaled", "offset", "duplicates", "clusters"])
def test_spectra_equal_singular_values(kind, width):
    rng = np.random.default_rng(width)
    X = rng.normal(size=(260, width))
    X = {
        "scaled": X * np.logspace(-6, 6, width),
        "offset": X + 1e9,
        "duplicates": X[rng.integers(90, size=260)],
        "clusters": X + 8 * rng.normal(size=(2, width)).repeat(130, axis=0),
    }[kind]
    neighborhoods = X[cdist(X[::13], X).argsort(axis=1)[:, :70]] - X[::13, None]
    expected = np.linalg.svdvals(neighborhoods - neighborhoods.mean(axis=1, keepdims=True)) ** 2
    actual = pw.local_dimension(X, 70, scale=False).spectra[::13]
    np.testing.assert_allclose(actual, expected / expected.sum(axis=1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "paper"),
    [("blobs10", 9.67), ("blobs30", 26.05), ("blobs100", 66.13), ("mnist", 53.33)],
)
def test_data_dimensions_match_paper(name, paper):
    assert pw.local_dimension(sample(name, 5000).X.to_numpy()).mean == pytest.approx(paper, abs=0.3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_duplicate_samples_have_dimension_zero(dtype):
    result = pw.local_dimension(
        np.vstack([np.full((130, 12), 7.1), make_subspace(3)]).astype(dtype)
    )
    assert set(result.pointwise[:130]) == {0}
    assert set(result.pointwise[130:]) == {3}
    assert np.isfinite(result.spectra).all()
    assert pw.local_dimension(np.ones((130, 3))).mean == 0


@pytest.mark.parametrize("factor", [1e-30, 1e-6, 1e25])
def test_result_is_invariant_to_common_scale(factor):
    X = np.random.default_rng(0).normal(size=(300, 20))
    assert np.array_equal(pw.local_dimension(X * factor).pointwise, pw.local_dimension(X).pointwise)


def test_float32_samples_one_ulp_apart_are_resolved():
    steps = np.random.default_rng(0).integers(0, 4, (300, 9))
    X = (1 + steps * np.finfo(np.float32).eps).astype(np.float32)
    assert np.array_equal(pw.local_dimension(X).pointwise, pw.local_dimension(steps).pointwise)


def test_lattice_with_tied_distances_has_dimension_two():
    lattice = np.indices((15, 15)).reshape(2, -1).T @ np.eye(2, 5)
    assert set(pw.local_dimension(lattice).pointwise) == {2}


def test_outlier_leaves_other_samples_unchanged():
    X = np.random.default_rng(0).normal(size=(300, 20))
    assert np.array_equal(
        pw.local_dimension(np.vstack([X, X[0] + 1000])).pointwise[:-1],
        pw.local_dimension(X).pointwise,
    )


def test_repr_reports_neighbor_count_cap():
    assert "caps it" in repr(pw.local_dimension(np.random.default_rng(0).normal(size=(200, 150))))
    assert "caps it" not in repr(pw.local_dimension(make_subspace(5)))


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (make_subspace(2, n=50), {}, "50 points.*120"),
        (make_subspace(2), {"threshold": 95}, "95"),
        (make_subspace(2), {"n_neighbors": 2.5}, "2.5"),
        (make_subspace(2), {"rule": "shares"}, "'share'"),
        (make_subspace(2), {"estimator": "two_nn"}, "'twonn'"),
        (make_subspace(2), {"estimator": lambda points: points}, "one number"),
        (make_subspace(2), {"estimator": lambda points: None}, "one number"),
        (make_subspace(2, n=20), {"estimator": "mle"}, "20 points"),
        (np.ones((50, 3)), {"estimator": "mle"}, "21 distinct"),
        (np.indices((9, 9)).reshape(2, -1).T, {"estimator": "twonn"}, "lattice"),
        (
            np.vstack([make_subspace(2), 1e30 * make_subspace(2, n=20)]),
            {"scale": False},
            "20 different",
        ),
        (make_subspace(2), {"device": "abacus"}, "abacus"),
        (np.where(np.eye(200, 3, -1), np.nan, 1), {}, "row 1, column 'x0'"),
    ],
)
def test_invalid_input_error_names_value(X, options, message):
    with pytest.raises(pw.InputError, match=message):
        pw.local_dimension(X, **options)


@pytest.mark.parametrize("name", ["wine", "heart", "housing"])
def test_array_with_mixed_units_is_refused(name):
    X = pw.load_dataset(name).X
    with pytest.raises(pw.InputError, match=f"x{X.var().argmax()}'.*scale=True.*scale=False"):
        pw.local_dimension(X.to_numpy())
    scaled = pw.local_dimension(X.to_numpy(), scale=True).mean
    assert scaled == pytest.approx(pw.local_dimension(X / X.std(), scale=False).mean, abs=0.01)
    assert scaled > pw.local_dimension(X, scale=False).mean + 2


@pytest.mark.parametrize("name", ["iris", "blobs10", "mnist", "pbmc"])
def test_array_with_shared_unit_is_not_scaled(name):
    X = pw.load_dataset(name).X[:150].to_numpy()
    assert pw.local_dimension(X, 30).mean == pw.local_dimension(X, 30, scale=False).mean


@given(st.integers(0, 999), st.integers(1, 2), st.integers(3, 12), st.sampled_from([0, 1e-3]))
def test_thin_line_or_plane_is_not_refused(seed, dimension, width, noise):
    rng = np.random.default_rng(seed)
    axes = np.eye(dimension, width) + rng.choice([0, 0.02, 0.2]) * rng.normal(
        size=(dimension, width)
    )
    X = rng.random((300, dimension)) @ axes + rng.normal(0, noise, (300, width))
    assert pw.local_dimension(X).mean == pytest.approx(dimension, abs=0.05)


def test_outlier_affects_neither_scale_nor_unit_check():
    X = pw.load_dataset("wine").X.to_numpy()
    with_outlier = np.vstack([X, np.full(13, 99999)])
    result = pw.local_dimension(with_outlier, scale=True).pointwise[:-1]
    assert np.array_equal(result, pw.local_dimension(X, scale=True).pointwise)
    with pytest.raises(pw.InputError, match="x12"):
        pw.local_dimension(with_outlier)


def test_sparse_matrix_is_measured_or_refused_by_size():
    assert pw.local_dimension(sparse.csr_array(make_subspace(3))).mean == 3
    with pytest.raises(pw.InputError, match="20,000 rows x 50,000 columns"):
        pw.local_dimension(sparse.csr_array((20_000, 50_000)))


@pytest.mark.parametrize("value", [1e12, 1e30, 9.97e36, -3.4e38, -1e300])
@pytest.mark.parametrize(("width", "scale"), [(12, "auto"), (12, True), (130, False)])
def test_fill_value_leaves_other_samples_unchanged(value, width, scale):
    X = make_subspace(3, 600, width)
    X[7, 2] = value
    assert set(np.delete(pw.local_dimension(X, 60, scale=scale).pointwise, 7)) == {3}
    assert pw.local_dimension(X, estimator="mle", scale=scale).mean == pytest.approx(3, abs=0.4)


@pytest.mark.parametrize("name", ["mnist", "blobs10"])
def test_distance_estimators_equal_scikit_dimension(name):
    from skdim.id import MLE, TwoNN

    X = sample(name, 700).X.to_numpy()
    result = pw.local_dimension(X, estimator="mle")
    for k in (20, 7):
        expected, recounted = MLE().fit(X, n_neighbors=k), result.recount(n_neighbors=k)
        np.testing.assert_allclose(recounted.pointwise, expected.dimension_pw_, rtol=1e-4)
        assert recounted.mean == pytest.approx(expected.dimension_, rel=1e-5)
    twonn = pw.local_dimension(X, estimator="twonn").mean
    assert twonn == pytest.approx(TwoNN().fit(X).dimension_, rel=1e-5)
    assert twonn != pytest.approx(result.mean, rel=1e-3)


@pytest.mark.parametrize("estimator", ["mle", "twonn"])
@given(st.integers(0, 999), st.sampled_from([5, 130]), st.integers(1, 300))
def test_distance_estimators_merge_duplicates(estimator, seed, width, duplicate_count):
    X = make_subspace(3, 60, width, seed)
    indices = np.r_[:60, np.random.default_rng(seed).integers(5, size=duplicate_count)]
    expected, result = (pw.local_dimension(each, estimator=estimator) for each in (X, X[indices]))
    assert result.mean == pytest.approx(expected.mean, rel=1e-4)
    np.testing.assert_allclose(result.pointwise, expected.pointwise[indices], rtol=1e-3)


@pytest.mark.parametrize("estimator", ["mle", "twonn"])
def test_pointwise_estimates_separate_components_of_different_dimension(estimator):
    X = np.vstack([make_subspace(1, 500), make_subspace(3, 500) + 9])
    result = pw.local_dimension(X, estimator=estimator)
    assert result.pointwise[:500].mean() == pytest.approx(1, abs=0.15)
    assert result.pointwise[500:].mean() == pytest.approx(3, abs=0.4)
    assert not result.capped
    assert pw.local_dimension(make_subspace(12), estimator=estimator).capped


def test_custom_estimator_receives_neighborhoods_and_result_pickles():
    X = np.random.default_rng(0).normal(size=(150, 8)) + 5
    result = pw.local_dimension(X, 30, estimator=lambda points: count_dimensions(points))
    result = pickle.loads(pickle.dumps(result))
    assert np.array_equal(result.pointwise, pw.local_dimension(X, 30).pointwise)
    first_values = pw.local_dimension(X, estimator=lambda points: points[0, 0]).pointwise
    assert np.array_equal(first_values, X[:, 0])


@pytest.mark.parametrize(
    ("estimator", "changes"),
    [
        ("pca", {"n_neighbors": 10}),
        ("mle", {"n_neighbors": 21}),
        ("twonn", {"threshold": 0.9}),
        (len, {"rule": "share"}),
    ],
)
def test_recount_refuses_settings_that_need_another_estimate(estimator, changes):
    with pytest.raises(pw.InputError, match=next(iter(changes))):
        pw.local_dimension(make_subspace(2), estimator=estimator).recount(**changes)
