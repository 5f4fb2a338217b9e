import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import planewise as pw
from planewise.maps import guided as guided_module
from planewise.maps.grid import WIDE_FEATURE_COUNT


@pytest.fixture(scope="module")
def wide():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=400)
    X = (2 * np.eye(3, 6)[y] + rng.normal(size=(400, 6))) @ rng.normal(
        size=(6, WIDE_FEATURE_COUNT + 1)
    )
    return LogisticRegression(C=1 / WIDE_FEATURE_COUNT).fit(X, y), X, y


def test_wide_table_is_refined_by_default(wide):
    _, X, y = wide
    quick, full = (pw.decision_map(*wide, "pca", 80, refine=refine) for refine in (None, False))
    assert (quick.refine, full.refine) == (True, False)
    assert np.mean(quick.labels == full.labels) >= 0.999
    assert not pw.decision_map(
        lambda rows: rows[:, :3], X[:, :WIDE_FEATURE_COUNT], y, "pca", 2
    ).refine


def test_wide_table_approximations_preserve_quality(wide, monkeypatch):
    model, X, y = wide

    def compute_scores():
        decision_map = pw.decision_map(model, X[:300], y[:300], resolution=2)
        reconstructed = decision_map.backproject(decision_map.project(X[300:]))
        kept = np.mean(model.predict(reconstructed) == model.predict(X[300:]))
        return kept, np.mean((reconstructed - X[300:]) ** 2)

    kept, error = compute_scores()
    monkeypatch.setattr(guided_module, "WIDE_FEATURE_COUNT", np.inf)
    plain_kept, plain_error = compute_scores()
    assert kept >= plain_kept - 0.02
    assert error <= 1.05 * plain_error < X.var(axis=0).mean()  # The mean sample's error.
