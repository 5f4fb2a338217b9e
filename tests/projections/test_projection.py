import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, minmax_scale

from oracles.tgt import make_reference_model
from planewise import InputError, Projection, fit_projection, load_dataset
from planewise.networks.numpy_network import NumpyNetwork, apply_tanh
from planewise.projections.classic import NeighborIndex, NoComponentsError
from planewise.projections.projector import EncoderProjector, Projector

CLASSIC = ["pca", "tsvd", "spca", "kpca", "isomap", "lle"]
SEEDS = minmax_scale(load_dataset("seeds").X.to_numpy())
NEW = SEEDS[::4] + np.random.default_rng(0).normal(0, 0.1, SEEDS[::4].shape)


@pytest.mark.parametrize("name", CLASSIC)
def test_transform_equals_scikit_learn(name):
    projection, expected = fit_projection(name, SEEDS), make_reference_model(name).fit(SEEDS)
    np.testing.assert_allclose(projection.transform(NEW), expected.transform(NEW), atol=1e-8)
    np.testing.assert_allclose(projection.embedding, expected.transform(SEEDS), atol=1e-8)
    np.testing.assert_allclose(
        projection.transform(NEW[3:4]), projection.transform(NEW)[3:4], atol=1e-12
    )


def make_encoder(outputs, activation="elu"):
    rng = np.random.default_rng(0)
    weights = tuple(rng.normal(0, 0.5, shape) for shape in [(7, 9), (9, 5), (5, outputs)])
    biases = tuple(rng.normal(0, 0.5, weight.shape[1]) for weight in weights)
    return EncoderProjector(
        NumpyNetwork(weights, biases, activation=activation), 0.5 if outputs == 4 else 0
    )


@pytest.mark.parametrize("name", [*CLASSIC, "elu", "relu", "gaussian", "rescaled"])
def test_exact_jacobian_equals_finite_differences(name):
    others = {"elu": make_encoder(2), "relu": make_encoder(2, "relu"), "gaussian": make_encoder(4)}
    others["rescaled"] = make_encoder(2).rescaled(3, units=np.arange(1, 8))
    projector = others.get(name) or fit_projection(name, SEEDS).projector_
    step = np.full(7, 1e-8)
    both = projector.linearize(NEW, step), Projector.linearize(projector, NEW, step)
    for exact, approximate in zip(*both, strict=True):
        np.testing.assert_allclose(exact, approximate, atol=1e-4 * np.abs(approximate).max())


def test_compiled_tanh_and_elu_equal_numpy_in_double_precision():
    magnitudes = np.r_[0, np.geomspace(1e-300, 1e300, 601), np.linspace(0, 50, 5001), np.inf]
    x = np.r_[magnitudes, -magnitudes, np.nan][:, None]
    np.testing.assert_allclose(apply_tanh(x.copy()), np.tanh(x), rtol=2e-15)
    network = NumpyNetwork((np.eye(1),) * 2, (np.zeros(1),) * 2, activation="elu")
    np.testing.assert_allclose(network(x), np.where(x > 0, x, np.expm1(x.clip(max=0))), rtol=2e-15)


@pytest.mark.parametrize("neighbor_count", [2, 7, 29])
def test_neighbor_index_equals_stable_sort_with_ties(neighbor_count):
    half = np.random.default_rng(0).integers(-2, 3, (15, 3)).astype(float)
    X = np.vstack([half, -half])  # With a mean of 0, all distances are exact.
    nearest, *_ = NeighborIndex.from_samples(X, neighbor_count).find_neighbors(X + 1)
    expected = cdist(X + 1, X).argsort(kind="stable")[:, :neighbor_count]
    assert np.array_equal(nearest, expected)


def test_isomap_jacobian_counts_duplicate_neighbors_once():
    projector = fit_projection("isomap", np.vstack([SEEDS, SEEDS[::2]]), n_neighbors=9).projector_
    step = np.full(7, 1e-8)
    (_, exact), (_, expected) = (
        projector.linearize(NEW, step),
        Projector.linearize(projector, NEW, step),
    )
    np.testing.assert_allclose(exact, expected, atol=1e-4 * np.abs(expected).max())


def test_encoder_transform_shifted_equals_generic_version():
    shift = NEW, np.array([5, 1]), np.random.default_rng(0).normal(size=(300, 2))
    expected = Projector.transform_shifted(make_encoder(4), *shift)
    np.testing.assert_allclose(make_encoder(4).transform_shifted(*shift), expected, atol=1e-12)


@pytest.mark.parametrize("name", ["pca", "kpca"])
def test_rescaled_projector_applies_zoom_and_units(name):
    projection, units = fit_projection(name, SEEDS), np.arange(1, 8)
    rescaled = projection.projector_.rescaled(20, units=units)
    np.testing.assert_allclose(rescaled.transform(SEEDS / units), 20 * projection.embedding)


def test_pca_jacobian_equals_components():
    expected = make_reference_model("pca").fit(SEEDS).components_
    np.testing.assert_allclose(fit_projection("pca", SEEDS).jacobian(NEW)[3], expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("isomap", {"n_neighbors": 20}),
        ("lle", {"n_neighbors": 20}),
        ("kpca", {"gamma": 0.5}),
        ("spca", {"alpha": 0.5}),
    ],
)
def test_settings_match_scikit_learn(name, settings):
    expected = make_reference_model(name).set_params(**settings).fit(SEEDS).transform(NEW)
    projection = clone(Projection(name).set_params(**settings))
    pipeline = make_pipeline(FunctionTransformer(), projection).fit(SEEDS)
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(pipeline)).transform(NEW), expected, atol=1e-7
    )
    assert not np.allclose(fit_projection(name, SEEDS).transform(NEW), expected, atol=1e-3)


@pytest.mark.parametrize(
    "setting",
    [{"steps": 4}, {"tail": 2}, {"recipe": "original"}, {"deviations": 1}, {"scale": False}],
)
def test_each_vae_setting_changes_embedding(setting):
    plain = Projection("vae", steps=3).fit(3 * SEEDS)
    assert np.array_equal(clone(plain).fit(3 * SEEDS).embedding, plain.embedding)
    changed = clone(plain).set_params(**setting).fit(3 * SEEDS)
    assert not np.allclose(changed.embedding, plain.embedding)


@pytest.mark.filterwarnings("ignore:The number of connected", "ignore:Changing the sparsity")
def test_isomap_joins_components_like_scikit_learn():
    X = np.vstack([SEEDS[:30], SEEDS[:3], SEEDS[30:60] + 5, SEEDS[60:90] + np.arange(7)])
    expected = make_reference_model("isomap").fit_transform(X)
    np.testing.assert_allclose(fit_projection("isomap", X).embedding, expected, atol=1e-8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 5}, "no setting steps"),
        ({"neighbors": 5}, "'n_neighbors'"),
        ({"n_neighbors": 0}, "not 0"),
    ],
)
def test_invalid_setting_error_names_it(settings, message):
    with pytest.raises(InputError, match=message):
        fit_projection("isomap", SEEDS, **settings)


@pytest.mark.parametrize("name", ["seeds", "wine", "glass"])
def test_sigmoid_kernel_requires_scaled_features(name):
    X = load_dataset(name).X.to_numpy()
    with pytest.raises(NoComponentsError, match="scale the features"):
        fit_projection("kpca", X)
    assert fit_projection("kpca", minmax_scale(X)).embedding.std(axis=0).min() > 0


def test_columns_are_matched_by_name():
    X = load_dataset("iris").X
    projection = fit_projection("pca", X)
    np.testing.assert_array_equal(projection.transform(X[X.columns[::-1]]), projection.embedding)
    with pytest.raises(InputError, match="sepal width"):
        projection.transform(X.drop(columns="sepal width (cm)"))


@pytest.mark.parametrize(
    ("name", "X", "message"),
    [
        ("isomp", SEEDS, "'isomap'"),
        ("lle", SEEDS[:8], "not 8"),
        ("isomap", np.arange(20_002.0).reshape(-1, 2), "10,001"),
        ("pca", np.ones((9, 3)), "the same"),
        ("pca", pd.DataFrame({"a": [1, 2, np.nan], "b": 1}), "'a'"),
    ],
)
def test_invalid_input_error_names_value(name, X, message):
    with pytest.raises(InputError, match=message):
        fit_projection(name, X)


@pytest.mark.slow
def test_umap_takes_settings_and_pickles():
    projection = pickle.loads(pickle.dumps(fit_projection("umap", SEEDS, min_dist=0.9)))
    assert projection.embedding.std() != fit_projection("umap", SEEDS).embedding.std()
    np.testing.assert_allclose(
        projection.transform(SEEDS[:5] + 1e-9), projection.embedding[:5], atol=1e-4
    )


def test_large_isomap_is_reproducible_without_global_random_state():
    X, before = (
        np.random.default_rng(0).random((2001, 3)) * [3, 2, 1],
        pickle.dumps(np.random.mtrand._rand),
    )
    first, second = (fit_projection("isomap", X).embedding for _ in range(2))
    assert np.array_equal(first, second) and pickle.dumps(np.random.mtrand._rand) == before
    assert (
        abs(np.corrcoef(first[:, 0], X[:, 0])[0, 1])
        > 0.95
        > abs(np.corrcoef(first[:, 0], X[:, 2])[0, 1])
    )


@pytest.mark.parametrize(("dtype", "mean"), [(np.float32, 2020), (np.float64, 1e9)])
def test_pca_ignores_a_large_column_mean(dtype, mean):
    X = np.random.default_rng(0).normal([0, 0, 0, mean], [3, 2, 0.5, 0.1], (5000, 4)).astype(dtype)
    projection = fit_projection("pca", X)
    np.testing.assert_allclose(abs(projection.jacobian(X[:1])[0]), np.eye(2, 4), atol=0.05)
    np.testing.assert_allclose(projection.embedding.mean(axis=0), 0, atol=1e-3)
