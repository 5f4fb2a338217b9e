from itertools import islice

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from torch.nn.utils import parameters_to_vector

from oracles import scvis as oracle
from planewise import fit_projection, load_dataset
from planewise.networks import scvis

WINE = load_dataset("wine")


@pytest.mark.parametrize(("step", "tail"), [(1, 1), (7, 2), (500, 2)])
def test_explicit_gradients_equal_autograd(step, tail):
    generator, X = torch.Generator().manual_seed(0), np.random.default_rng(0).random((40, 3))
    decoder, encoder = (
        scvis._build_network(widths, scvis.RECIPES["replication"], generator)
        for widths in ([2, 8, 8, 6], [3, 8, 8, 32, 4])
    )
    decoder[-1][-1] = -16  # This variance is clamped, as are two of the degrees of freedom.
    parameters = [torch.tensor([0.05, 2.5, 11]), *decoder, *encoder]
    parameters = [parameter.double().requires_grad_() for parameter in parameters]
    arguments = parameters, torch.tensor(X), torch.tensor(scvis.compute_affinities(X))

    def compute_expected(step):
        loss = oracle.compute_loss(*arguments, step, tail, generator.manual_seed(1))
        return parameters_to_vector(
            each.contiguous() for each in torch.autograd.grad(loss, parameters)
        )

    with torch.no_grad():
        gradients = scvis.compute_gradients(*arguments, step, tail, generator.manual_seed(1))
    actual = parameters_to_vector(gradients)
    np.testing.assert_allclose(actual, compute_expected(step), rtol=1e-5, atol=1e-6)
    assert not np.allclose(actual, compute_expected(2), atol=1e-3)


def test_affinities_have_target_entropy_at_any_scale():
    for scale in (1e-6, 1, 1e6):
        affinities = scvis.compute_affinities(WINE.X.to_numpy()[:100] * scale)
        np.testing.assert_allclose(
            stats.entropy(affinities, axis=1), scvis.TARGET_ENTROPY, atol=0.01
        )
        assert not affinities.diagonal().any()
    assert np.isfinite(scvis.compute_affinities(np.ones((5, 2)))).all()


@pytest.mark.parametrize("tail", [1, 2])
def test_tsne_gradient_equals_autograd(tail):
    points, z = np.random.default_rng(0).normal(0, 3, (2, 80, 2))
    affinities, z = (
        torch.tensor(scvis.compute_affinities(points)),
        torch.tensor(z, requires_grad=True),
    )
    [expected] = torch.autograd.grad(oracle.compute_tsne_cost(z, affinities, tail), z)
    np.testing.assert_allclose(
        scvis.compute_tsne_gradient(z.detach(), affinities, tail), expected, atol=1e-7
    )
    assert not np.allclose(
        scvis.compute_tsne_gradient(z.detach(), affinities, 3 - tail), expected, atol=1e-3
    )


def test_batches_are_full_and_small_table_is_one_batch():
    generator = torch.Generator().manual_seed(0)
    first, second, third = islice(scvis._generate_full_batches(250, 100, generator), 3)
    assert len({*first.tolist(), *second.tolist()}) == 200 and len(third) == 100
    assert next(scvis._generate_full_batches(60, 100, generator)).tolist() == list(range(60))


def test_vae_separates_classes_in_mixed_units():
    state = torch.get_rng_state()
    vae = fit_projection("vae", WINE.X, steps=300).embedding
    unscaled = fit_projection("pca", WINE.X, scale=False).embedding
    assert cross_val_score(KNeighborsClassifier(), vae, WINE.y).mean() > 0.88
    assert cross_val_score(KNeighborsClassifier(), unscaled, WINE.y).mean() < 0.88
    assert torch.equal(state, torch.get_rng_state())


def test_seed_determines_network():
    first, again, other = (
        scvis.fit_scvis(WINE.X.to_numpy(), seed, steps=3).weights[0] for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again) and not np.allclose(first, other)
