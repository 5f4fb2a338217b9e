import numpy as np
import pandas as pd
import pytest

import planewise as pw
from oracles import deepview
from planewise.inverses import KernelInverse, fit_kernel, fit_linear
from planewise.networks.decoders import fit_nninv


@pytest.mark.parametrize("side", [0.05, 1, 20])
def test_chebyshev_series_equals_2000_gradient_steps(side):
    rng = np.random.default_rng(0)
    embedding, X, points = (
        rng.normal(size=(90, 2)) * side + 100,
        rng.random((90, 7)),
        rng.normal(size=(40, 2)) * side + 100,
    )
    expected = deepview.fit_inverse_values(deepview.compute_weights(embedding, embedding), X)
    fitted = fit_kernel(embedding, X)
    assert np.allclose(fitted.values, expected, atol=1e-3)
    assert np.allclose(
        fitted(points), deepview.compute_weights(points, embedding) @ expected, atol=1e-3
    )
    assert not np.allclose(X, expected, atol=1e-2)


def test_kernel_inverse_refuses_too_many_samples():
    with pytest.raises(pw.InputError, match="15,000"):
        fit_kernel(np.zeros((20_000, 2)), np.zeros((20_000, 3)))


def test_nninv_fits_curved_surface_better_than_linear():
    points = np.random.default_rng(0).uniform(-40, 90, (700, 2))
    X = np.sin(points @ np.random.default_rng(1).normal(size=(2, 6)) / 30) / 2.2 + 0.5
    errors = [
        np.mean((fit(points[:500], X[:500])(points[500:]) - X[500:]) ** 2)
        for fit in (fit_nninv, fit_linear)
    ]
    assert errors[0] < 0.05 * X.var() < errors[1]


@pytest.mark.parametrize("side", [0.02, 0.5, 2])
def test_interpolated_kernel_equals_oracle(side):
    rng = np.random.default_rng(0)
    embedding, values = (
        rng.normal(size=(2000, 2)) * 4,
        rng.normal(size=(2000, 5)).astype(np.float32),
    )
    patch = 1 + side * rng.random((1600, 2))
    assert np.allclose(
        KernelInverse(embedding, values)(patch),
        deepview.compute_weights(patch, embedding) @ values,
        atol=2e-6,
        rtol=0,
    )


def test_fit_inverse_aligns_embedding_by_index():
    X = pd.DataFrame(np.random.default_rng(0).random((30, 2)), np.arange(30) * 2, ["a", "b"])
    inverse = pw.fit_inverse("linear", X.sample(frac=1, random_state=0), X)
    np.testing.assert_allclose(inverse(X.to_numpy()), X, atol=1e-5)
