import gc
import os

import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import settings

os.environ["MPLBACKEND"] = "Agg"  # For child processes.
plt.switch_backend("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_user_directories(tmp_path_factory):
    """Redirect the cache and the downloads, so that no test touches the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLANEWISE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PLANEWISE_DATA", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture
def two_classes():
    X = np.random.default_rng(0).normal(size=(120, 4))
    y = np.arange(120) % 2
    X[:, 0] += 6 * y
    return X, y


@pytest.fixture(scope="module", autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exempt the imported modules from garbage collection, which would scan them repeatedly."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
