import numpy as np
import pytest
import torch
from torch import nn

from planewise.networks import decoders


def fit_reference(embedding, X, widths, epochs):
    """Return the outputs after training with torch's own layers and optimizer."""
    points = (embedding - embedding.min(axis=0)) / np.ptp(embedding, axis=0)
    points, targets = torch.tensor(points).float(), torch.tensor(X).float()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sizes = zip([2, *widths], [*widths, X.shape[1]], strict=True)
        layers = [layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())]
    network = nn.Sequential(*layers[:-1], nn.Sigmoid())
    optimizer = torch.optim.Adam(network.parameters(), lr=0.001)
    for _ in range(epochs):
        for batch, target in zip(points.split(128), targets.split(128), strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(batch), target).backward()
            optimizer.step()
    return network(points).detach().numpy()


@pytest.fixture
def surface():
    rng = np.random.default_rng(0)
    embedding = rng.uniform(-40, 90, (300, 2))
    return embedding, np.sin(embedding @ rng.normal(size=(2, 4)) / 30) / 2.2 + 0.5


def test_large_nninv_equals_plain_torch_training(surface, monkeypatch):
    monkeypatch.setattr(decoders, "LARGE_WIDTHS", (32, 32))
    fitted = decoders.fit_large_nninv(*surface, epochs=20)(surface[0])
    assert np.allclose(fitted, fit_reference(*surface, (32, 32), 20), atol=1e-4)
    assert not np.allclose(fitted, fit_reference(*surface, (32, 32), 19), atol=1e-4)


def test_large_nninv_stops_after_five_epochs_without_improvement(surface, monkeypatch):
    monkeypatch.setattr(decoders, "LARGE_WIDTHS", (32, 32))
    constant = np.full_like(surface[1], 0.5)
    monkeypatch.setattr(decoders, "mse_loss", lambda *pair: nn.functional.mse_loss(*pair) + 1e9)
    # No epoch after the first lowers the loss, so the sixth is the last.
    fits = [
        decoders.fit_large_nninv(surface[0], constant, epochs=n)(surface[0]) for n in (5, 6, 150)
    ]
    assert np.array_equal(fits[1], fits[2])
    assert not np.array_equal(fits[0], fits[1])
