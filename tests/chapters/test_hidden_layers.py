"""The estimator and the measurements of the chapter on hidden layers, each with a control."""

import numpy as np
import pytest
import torch

from definitions import load_definitions


@pytest.fixture(scope="module")
def chapter():
    return load_definitions("hidden-layers", resolution=30)


@pytest.mark.parametrize("dimension", [2, 5])
def test_adaptive_estimator_recovers_dimension_of_sphere(chapter, dimension):
    X = np.random.default_rng(0).normal(size=(1500, dimension + 1))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    estimate = chapter.estimate_adaptive_dimension(np.vstack([X, X[:100]]))
    assert estimate["adaptive"] == pytest.approx(dimension, rel=0.1)


def test_adaptive_neighborhoods_shrink_where_density_varies(chapter):
    rng = np.random.default_rng(0)
    uniform = rng.uniform(size=(1500, 2))
    spreads = np.geomspace(0.001, 0.05, 1500)[:, None]
    clustered = uniform[np.arange(1500) % 20] + spreads * rng.normal(size=(1500, 2))
    sizes = [chapter.estimate_adaptive_dimension(X)["median k"] for X in (uniform, clustered)]
    assert sizes[0] > 2 * sizes[1]


def test_linear_map_has_dimension_two_and_its_layer_has_more(chapter):
    torch.manual_seed(0)
    X, network = torch.randn(400, 8), torch.nn.Sequential(torch.nn.Linear(8, 3))
    flat = chapter.measure_map((network, X, None, {"feature_layer": "penultimate"}), "pca")
    layer = chapter.measure_layer(X.numpy())
    for name in chapter.ALL_ESTIMATORS:
        assert flat[name] == pytest.approx(2, abs=0.25) and layer[name] > 5


def test_encoder_is_absent_without_cached_weights(chapter, monkeypatch, tmp_path):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert not chapter.has_encoder(allow_download=False)
