import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA, SparsePCA
from sklearn.manifold import TSNE
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, minmax_scale

from planewise import InputError, Projection, TranslationProblem, explain_groups, load_dataset
from planewise.projections.adapters import TorchProjector
from planewise.projections.projector import LinearProjector, Projector

SEEDS = load_dataset("seeds")
X = minmax_scale(SEEDS.X.to_numpy())
WEIGHTS = np.random.default_rng(0).normal(size=(7, 2))


def project_with_noise(X, rng=np.random.default_rng(0)):  # noqa: B008
    return X @ WEIGHTS + rng.normal(0, 0.02, (len(X), 2))


def project_with_batch_mean(X):
    return (X - X.mean(axis=0)) @ WEIGHTS


@pytest.mark.parametrize("projection", [project_with_noise, project_with_batch_mean])
def test_nondeterministic_projection_gets_stable_surrogate(projection):
    explanation = explain_groups(X, projection, SEEDS.y)
    assert explanation.fidelity > 0.95 and "surrogate" in explanation.sentence("Kama", "Rosa")
    assert explanation.score(X, SEEDS.y).equals(explanation.score(X + 1e-6, SEEDS.y))
    np.testing.assert_allclose(
        explanation.transform(X[:5] + 1e-6), explanation.embedding[:5], atol=1e-4
    )
    assert not np.allclose(projection(X[:5] + 1e-6), projection(X)[:5], atol=1e-4)


@pytest.mark.slow
def test_umap_transform_gets_surrogate():
    from umap import UMAP

    explanation = explain_groups(X, UMAP(random_state=0, n_jobs=1).fit(X), SEEDS.y)
    assert explanation.fidelity > 0.9
    assert explanation.score(X, SEEDS.y).equals(explanation.score(X + 1e-6, SEEDS.y))


def test_tsne_and_its_coordinates_get_same_surrogate():
    tsne = TSNE(random_state=0, max_iter=400).fit(X)
    fitted, ready = (
        explain_groups(X, each, SEEDS.y) for each in (tsne, pd.DataFrame(tsne.embedding_))
    )
    assert np.array_equal(fitted.deltas, ready.deltas) and fitted.fidelity > 0.9
    assert fitted.pairs["score"].mean() > fitted.pairs["no translation"].mean() + 0.4


def test_unpredictable_coordinates_are_rejected():
    with pytest.raises(InputError, match="held-out fidelity"):
        explain_groups(X, np.random.default_rng(0).permutation(X @ WEIGHTS), SEEDS.y)
    with pytest.raises(InputError, match="at least 30 rows"):
        explain_groups(X[::10], X[::10] @ WEIGHTS, SEEDS.y[::10])


@pytest.mark.parametrize(
    ("projection", "linear"),
    [
        (lambda X: X @ WEIGHTS + 4, True),
        (lambda X: np.tanh(X @ WEIGHTS), False),
        (
            lambda X: X.clip(0, 1) @ WEIGHTS,
            False,
        ),  # Linear on the samples, but not on translated ones.
    ],
)
def test_only_linear_function_becomes_linear_projector(projection, linear):
    problem = TranslationProblem(X, projection, SEEDS.y)
    assert isinstance(problem.projector, LinearProjector) == linear and problem.fidelity is None
    np.testing.assert_allclose(problem.projector.transform(X + 1), projection(X + 1), atol=1e-9)


def test_torch_jacobian_matches_finite_differences_and_mode_is_restored():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = torch.nn.Sequential(
            torch.nn.Linear(7, 9), torch.nn.Dropout(), torch.nn.Tanh(), torch.nn.Linear(9, 2)
        )
    projector = TranslationProblem(X, module.double(), SEEDS.y).projector
    assert isinstance(projector, TorchProjector) and module.training
    step = np.full(7, 1e-7)
    np.testing.assert_allclose(
        projector.linearize(X, step)[1], Projector.linearize(projector, X, step)[1], atol=1e-6
    )


class Autoencoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor(WEIGHTS))

    def forward(self, X):
        code = torch.tanh(X @ self.weights / 4)
        return code @ self.weights.T, code


def test_narrowest_module_output_is_selected():
    explanation = explain_groups(X, Autoencoder(), SEEDS.y)
    np.testing.assert_allclose(explanation.embedding, np.tanh(X @ WEIGHTS / 4))


@pytest.mark.parametrize("model", [SparsePCA(2, alpha=0.1, random_state=0), PCA(6), PCA()])
def test_decomposition_is_explained_on_first_two_axes(model):
    explanation = explain_groups(X, model.fit(X), SEEDS.y)
    np.testing.assert_allclose(explanation.embedding, model.transform(X)[:, :2], atol=1e-9)
    np.testing.assert_allclose(explanation.transform(X[:1]), explanation.embedding[:1], atol=1e-9)
    assert (
        explanation.fidelity is None
        and (explanation.pairs["score"] > explanation.pairs["no translation"]).all()
    )


class TransductiveProjection:
    embedding_ = X @ WEIGHTS

    def transform(self, X):
        raise NotImplementedError


def test_embedding_is_used_if_transform_is_not_implemented():
    explanation = explain_groups(X, TransductiveProjection(), SEEDS.y)
    np.testing.assert_allclose(explanation.embedding, TransductiveProjection.embedding_, atol=1e-6)


@pytest.mark.slow
def test_densmap_gets_surrogate():
    from umap import UMAP

    model = UMAP(densmap=True, random_state=0, n_jobs=1).fit(X)
    assert explain_groups(X, model, SEEDS.y).fidelity > 0.9


@pytest.mark.parametrize(
    ("projection", "message"),
    [
        (PCA(2), "NotFittedError"),
        (Projection(), "NotFittedError"),
        (TSNE(), "Fit it first"),
        (lambda X: X["area"], "IndexError"),
        (lambda X: (1, 2), "two columns"),
        (lambda X: X[:, 0], "one point per row"),
        (lambda X: np.full((len(X), 2), np.nan), "holds nan"),
        (StandardScaler().fit(X), "two columns that you plot"),
        (PCA(2).fit(X[:, :5]), "expecting 5 features"),
        (Projection().fit(X[:, :5]), r"the fit had \(5,\)"),
        (torch.nn.Unflatten(1, (3, 3)), "RuntimeError"),
        (object(), "The embedding"),
    ],
)
def test_failing_projection_raises_input_error(projection, message):
    with pytest.raises(InputError, match=message):
        explain_groups(X, projection, SEEDS.y)


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_pipeline(StandardScaler(), Projection("isomap")).fit(X),
        Autoencoder,
        lambda: np.tanh(3 * (X - 0.5) @ WEIGHTS),
    ],
    ids=["pipeline", "torch", "surrogate"],
)
def test_explanation_survives_pickling(make):
    explanation = explain_groups(X, make(), SEEDS.y, k=1)
    restored = pickle.loads(pickle.dumps(explanation))
    assert not isinstance(restored.projector, LinearProjector)
    np.testing.assert_array_equal(restored.transform(X + 0.1), explanation.transform(X + 0.1))
    assert restored.table().equals(explanation.table())
