import sys

import numpy as np
import pytest
import torch

from planewise import InputError, fit_projection
from planewise.networks import decoders, training

X = np.random.default_rng(0).random((40, 3))
FITS = {
    "nninv": lambda **options: decoders.fit_nninv(X[:, :2], X, **options),
    "large": lambda **options: decoders.fit_large_nninv(X[:, :2], X, **options),
    "scvis": lambda **options: fit_projection("vae", X, steps=3, **options).projector_.network,
    "regressor": lambda **options: training.fit_regressor(X, X[:, :2], **options),
    "ssnp": lambda **options: decoders.fit_ssnp(X, np.arange(40) % 2, **options)[0],
}


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    train = training.train_network
    monkeypatch.setattr(decoders, "LARGE_WIDTHS", (16, 16))
    monkeypatch.setattr(
        training, "train_network", lambda *args, **kwargs: train(*args, **kwargs | {"steps": 3})
    )


@pytest.mark.parametrize("name", FITS)
def test_default_dtype_does_not_change_network(name):
    expected = FITS[name]().weights[0]
    torch.set_default_dtype(torch.float64)
    try:
        assert np.array_equal(FITS[name]().weights[0], expected)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not np.array_equal(FITS[name](random_state=1).weights[0], expected)


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
@pytest.mark.parametrize("name", FITS)
def test_unavailable_device_error_names_it(name, device):
    with pytest.raises(InputError, match=device):
        FITS[name](device=device)


@pytest.mark.parametrize("flushing", [True, False])
def test_training_restores_thread_count_and_denormal_flag(flushing):
    threads = torch.get_num_threads()
    if not torch.set_flush_denormal(flushing):
        pytest.skip("This processor cannot flush denormals.")
    try:
        torch.set_num_threads(2)
        FITS["scvis"]()
        assert (sys.float_info.min / 2 == 0) == flushing and torch.get_num_threads() == 2
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.ELU])
def test_numpy_network_equals_torch(activation):
    layers = training.build_mlp([3, 8, 8, 2], torch.Generator().manual_seed(0), activation)
    expected = layers(training.to_tensor(X - 0.5)).detach()
    np.testing.assert_allclose(training.to_numpy_network(layers)(X - 0.5), expected, atol=1e-6)


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
    ids=["inference_mode", "no_grad", "autocast", "default_device"],
)
@pytest.mark.parametrize("name", FITS)
def test_callers_torch_mode_does_not_change_network(name, mode):
    expected = FITS[name]().weights[0]
    with mode():
        flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        assert np.array_equal(FITS[name]().weights[0], expected)
        assert flags == (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
