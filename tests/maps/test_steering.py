import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import planewise as pw


@pytest.mark.parametrize("method", ["guided", "deepview"])
def test_through_passes_through_sample(method, get_map, blobs):
    decision_map, sample = get_map(method), blobs[2].X.iloc[3]
    points = decision_map.project(sample)
    assert np.allclose(decision_map.through(sample).backproject(points), sample, atol=1e-6)
    assert not np.allclose(decision_map.backproject(points), sample, atol=1e-2)
    assert np.allclose(
        decision_map.through(7).backproject(decision_map.embedding[7]),
        blobs[1].X.iloc[7],
        atol=1e-6,
    )


def test_along_shifts_in_data_units(two_classes):
    X, y = two_classes
    X = pd.DataFrame(X * [1000, 1, 1, 0], columns=list("abcd"))
    decision_map = pw.decision_map(LogisticRegression().fit(X, y), X, y, "pca", 20)

    def compute_shift(moved):
        return moved.backproject(decision_map.points) - decision_map.backproject(
            decision_map.points
        )

    assert np.allclose(compute_shift(decision_map.along("a", 250)), [250, 0, 0, 0])
    assert np.allclose(
        compute_shift(decision_map.along(pd.Series({"d": 1, "b": -2}), 0.5)), [0, -1, 0, 0.5]
    )
    assert set(decision_map.along("a", 1e5).labels.ravel()) == {1}
    with pytest.raises(pw.InputError, match="'e'"):
        decision_map.along("e")


def test_boundary_layer_is_exact_for_linear_model(two_classes):
    X, y = two_classes
    model = LogisticRegression().fit(X, y)
    decision_map = pw.decision_map(model, X, y, "pca", 48)
    margin = lambda each: model.decision_function(each.backproject(each.points)).reshape(48, 48)  # noqa: E731
    exact = np.abs(margin(decision_map)) / np.linalg.norm(model.coef_ * np.ptp(X, axis=0))
    assert np.allclose(decision_map.layer("boundary"), exact, rtol=0.02)
    assert (
        np.abs(margin(decision_map.toward_boundary(1))).mean()
        < 0.05 * np.abs(margin(decision_map)).mean()
    )


def test_stretch_and_distance_match_known_plane():
    X = np.random.default_rng(0).random((400, 3))
    X[:, 2], X[:2] = 0, [[0, 0, 0], [1, 1, 1]]
    model = lambda rows: np.column_stack([rows[:, 0] < 0.5, rows[:, 0] >= 0.5])  # noqa: E731
    decision_map = pw.decision_map(
        model,
        X,
        resolution=30,
        projection=lambda rows: 5 * rows[:, :2],
        inverse=lambda p: p / 5 @ np.eye(2, 3),
    )
    assert np.allclose(decision_map.layer("stretch"), np.sqrt(2))
    lifted = decision_map.along("x2", 0.4)
    assert (
        decision_map.layer("distance").mean() < 0.05
        and lifted.layer("distance").min() >= 0.4 - 1e-6
    )
    assert decision_map.layer("extrapolation").mean() < 0.15 and lifted.layer("extrapolation").all()


def test_follow_changes_predictions_only_for_used_feature(two_classes):
    X, y = two_classes
    X[:, 1] += 6 * y
    model = lambda rows: 1 / (1 + np.exp(3 - rows[:, 0]))  # noqa: E731
    decision_map = pw.decision_map(model, X, y, "pca", 20)
    used, unused = (
        decision_map.follow(pw.explain_groups(X, decision_map.project, y, k=1, frozen=[name]))
        for name in ("x1", "x0")
    )
    assert used["after"].min() > 0.95 and max(unused["after"].max(), used["before"].max()) < 0.05
    assert (
        len(decision_map.plot(explanation=pw.explain_groups(X, decision_map.project, y)).texts) == 2
    )
    overlapping = pw.explain_groups(
        X, decision_map.project, np.random.default_rng(0).permutation(y)
    )
    assert len(decision_map.plot(explanation=overlapping).texts) == 0
