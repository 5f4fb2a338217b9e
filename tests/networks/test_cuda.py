"""CUDA gives the CPU's results, up to the rounding that training amplifies."""

import numpy as np
import pytest
import torch

from planewise.networks import decoders, training

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a CUDA device.")

X = np.random.default_rng(0).random((301, 6))  # Its batches have two sizes.
# On the CPU, inputs perturbed by 3e-7 move an output by up to 0.006, and one step by over 0.016.
TOLERANCE = 0.01
FITS = {
    "nninv": lambda **options: decoders.fit_nninv(X[:, :2], X, **options)(X[:, :2]),
    "large": lambda **options: decoders.fit_large_nninv(X[:, :2], X, **options)(X[:, :2]),
    "regressor": lambda **options: training.fit_regressor(X, X[:, :2], **options)(X),
    "ssnp": lambda **options: decoders.fit_ssnp(X, np.arange(301) % 2, **options)[0](X),
}


def limit_steps(monkeypatch, steps, train=training.train_network):
    monkeypatch.setattr(
        training, "train_network", lambda *args, **kwargs: train(*args, **kwargs | {"steps": steps})
    )


@pytest.mark.parametrize("name", FITS)
def test_cuda_training_takes_the_same_steps_as_the_cpu(name, monkeypatch):
    limit_steps(monkeypatch, 12)
    expected, state = FITS[name](), torch.cuda.get_rng_state()
    with torch.inference_mode():
        np.testing.assert_allclose(FITS[name](device="cuda"), expected, atol=TOLERANCE)
    assert torch.equal(state, torch.cuda.get_rng_state())
    limit_steps(monkeypatch, 11)
    assert not np.allclose(FITS[name](device="cuda"), expected, atol=TOLERANCE)
