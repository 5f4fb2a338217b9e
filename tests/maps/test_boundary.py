import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import planewise as pw
from oracles import deepfool
from planewise.maps.layers import compute_deepfool_steps, find_boundary_steps
from planewise.models import TorchAdapter


@pytest.fixture(scope="module")
def cnn():
    """Return a small CNN, images whose every pixel spans [0, 1], and DeepFool's distances."""
    X, y = load_digits(return_X_y=True)
    X = (X[:600] / 16).reshape(-1, 1, 8, 8)
    X[0], X[1] = 0, 1
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first = [nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        module = nn.Sequential(*first, nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten())
        module.append(nn.Linear(64, 10))
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    images, labels = torch.tensor(X, dtype=torch.float32), torch.tensor(y[:600])
    for step in range(120):
        rows = slice(step % 6, None, 6)
        nn.functional.cross_entropy(module(images[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    decision_map = make_pca_map(module, X)
    return (
        module,
        X,
        np.array(
            [deepfool.distance(module, x) for x in decision_map.backproject(decision_map.points)]
        ),
    )


def make_pca_map(model, X):
    return pw.decision_map(model, X, method="pca", resolution=6, scaling="minmax")


class Wrapped(nn.Module):
    def __init__(self, module, postprocess):
        super().__init__()
        self.module, self.postprocess = module, postprocess

    def forward(self, X):
        return self.postprocess(self.module(X))


@pytest.mark.parametrize(
    "postprocess", [lambda s: s, lambda s: s.softmax(1), lambda s: {"scores": s, "loss": s.sum()}]
)
def test_boundary_layer_is_within_25_percent_of_deepfool(cnn, postprocess):
    module, X, oracle = cnn
    with torch.no_grad():
        ratios = make_pca_map(Wrapped(module, postprocess), X).layer("boundary").ravel() / oracle
    assert np.median(ratios) < 1.05 and np.quantile(ratios, 0.9) < 1.25
    assert module.training and all(weights.grad is None for weights in module.parameters())


def test_boundary_layer_is_looser_without_gradients(cnn):
    module, X, oracle = cnn
    for model in (TorchAdapter(module, torch.float32), Wrapped(module, torch.detach)):
        assert np.median(make_pca_map(model, X).layer("boundary").ravel() / oracle) > 1.25


def test_boundary_steps_end_in_another_class(cnn):
    decision_map = make_pca_map(*cnn[:2])
    points, classify = (
        decision_map.space.transform(decision_map.X)[:100],
        decision_map.space.classify,
    )
    steps = find_boundary_steps(
        decision_map.space, decision_map.space.transform(decision_map.X), points
    )
    assert (classify(points + steps) != classify(points)).all()


def test_deepfool_steps_account_for_units_and_long_tails():
    rng = np.random.default_rng(0)
    X = np.column_stack([1000 * rng.random(300), np.exp(2 * rng.normal(size=300))])
    module = nn.Linear(2, 1)
    module.load_state_dict({"weight": torch.tensor([[0.004, 1]]), "bias": torch.tensor([-3.0])})
    decision_map = pw.decision_map(module, X, method="pca", resolution=2)
    assert decision_map.space.encoder.scale.nonlinearity.cofactors[1] > 0
    points = decision_map.space.transform(decision_map.X)[
        np.argsort(decision_map.samples.predictions.margins)[:20]
    ]
    own = decision_map.space.classify(points)
    dense = np.indices((500, 500)).reshape(2, -1).T / 499
    others = own[:, None] != decision_map.space.classify(dense)
    exact = np.where(others, np.linalg.norm(points[:, None] - dense, axis=2), np.inf).min(axis=1)
    lengths = np.linalg.norm(compute_deepfool_steps(decision_map.space, points, own), axis=1)
    assert lengths == pytest.approx(exact, rel=0.15, abs=0.003)
