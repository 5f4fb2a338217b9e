"""Compiled equivalents of scikit-learn estimators reproduce their embeddings."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA, KernelPCA
from sklearn.manifold import Isomap, LocallyLinearEmbedding
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler

import planewise as pw
from planewise.projections.adapters import PipelineProjector
from planewise.units import AffineMap

WINE = pw.load_dataset("wine")
SCALED = (WINE.X - WINE.X.mean()) / WINE.X.std()
ESTIMATORS = [
    Isomap(n_neighbors=12, n_components=3),
    LocallyLinearEmbedding(n_neighbors=8, reg=0.1, random_state=0),
    pw.Projection("isomap"),
    *(KernelPCA(2, kernel=kernel) for kernel in ("rbf", "poly", "sigmoid", "cosine")),
]


def assert_projector_matches(X, model):
    """Assert that the projector of `model` equals it on translated samples, and return it."""
    projector = pw.TranslationProblem(X, model, WINE.y).projector
    moved = X + X.std() * np.random.default_rng(0).normal(0, 0.5, X.shape[1])
    expected = model.transform(moved)[:, :2]
    np.testing.assert_allclose(projector.transform(moved.to_numpy()), expected, atol=1e-6)
    return projector


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_estimator_in_pipeline_is_compiled(estimator):
    pipeline = make_pipeline(StandardScaler(), clone(estimator)).fit(WINE.X)
    assert isinstance(assert_projector_matches(WINE.X, pipeline).preprocess, AffineMap)


@pytest.mark.parametrize("estimator", ESTIMATORS[:2], ids=str)
def test_standalone_estimator_is_compiled(estimator):
    assert isinstance(
        assert_projector_matches(SCALED, clone(estimator).fit(SCALED)), PipelineProjector
    )


@pytest.mark.parametrize(
    ("step", "is_affine"),
    [(PCA(5), True), (Normalizer(), False), (MinMaxScaler(clip=True), False)],
    ids=str,
)
def test_only_affine_steps_become_affine_map(step, is_affine):
    pipeline = make_pipeline(step, Isomap(n_neighbors=12)).fit(SCALED)
    assert isinstance(assert_projector_matches(SCALED, pipeline).preprocess, AffineMap) == is_affine


def test_unsupported_estimator_is_not_compiled():
    patched = KernelPCA(2, kernel="rbf").fit(SCALED)
    patched.transform = lambda X: KernelPCA.transform(patched, X) * 2
    for model in (Isomap(n_neighbors=12, p=1).fit(SCALED), patched):
        assert not isinstance(assert_projector_matches(SCALED, model), PipelineProjector)
