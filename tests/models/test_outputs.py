"""Class order, output type and margins are read from the model, or an argument is required."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skorch
import torch
import xgboost
from scipy.special import expit, logit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

import planewise as pw

LEVELS = ["low", "medium", "high"]


def make_pca_map(model, X, y=None, **options):
    return pw.decision_map(model, X, y, "pca", 8, **options)


def make_blobs(class_count, separation=8):
    """Return samples that are also the logits of their class indices, and those indices."""
    indices = np.arange(120) % class_count
    noise = np.random.default_rng(0).normal(size=(120, class_count))
    return separation * np.eye(class_count)[indices] + noise, indices


@pytest.mark.parametrize("categories", [LEVELS, [str(i) for i in range(12)], [3, 1, 2]])
def test_class_order_follows_categories(categories):
    X, indices = make_blobs(len(categories))
    y = pd.Categorical.from_codes(indices, categories)
    variants = [y, pd.Series(y)]
    if isinstance(categories[0], str):
        variants.append(pl.Series(list(y), dtype=pl.Enum(categories)))
    for labels in variants:
        decision_map = make_pca_map(torch.nn.Identity(), X, labels)
        assert list(decision_map.predictions) == list(y)
        assert decision_map.compare(np.copy).flips.empty


@pytest.mark.parametrize("classes", [LEVELS, ["yes", "no"], [*"abcdefghji"]])
def test_wrong_sorted_order_requires_classes(classes):
    X, indices = make_blobs(len(classes))
    y = np.array(classes)[indices]
    with pytest.raises(pw.InputError, match=r"100% in the order.*classes="):
        make_pca_map(np.copy, X, y)
    assert np.array_equal(make_pca_map(np.copy, X, y, classes=classes).predictions, y)
    decision_map = make_pca_map(LogisticRegression().fit(X, y), X, y)
    for method in (decision_map.with_model, decision_map.compare):
        with pytest.raises(pw.InputError, match="classes="):
            method(np.copy)
    assert decision_map.compare(np.copy, classes=classes).flips.empty


@pytest.mark.parametrize("class_count", [2, 5, 25])
def test_chance_accuracy_is_not_mistaken_for_wrong_order(class_count):
    for seed in range(10):
        X, indices = make_blobs(class_count)
        y = np.random.default_rng(seed).permutation(indices)
        assert np.array_equal(make_pca_map(np.copy, X, y).predictions, indices)


def test_classes_names_outputs_of_estimator_fitted_on_indices():
    X, indices = make_blobs(3)
    y, model = np.array(LEVELS)[indices], xgboost.XGBClassifier(n_estimators=3).fit(X, indices)
    with pytest.raises(pw.InputError, match="classes="):
        make_pca_map(model, X, y)
    assert np.array_equal(make_pca_map(model, X, y, classes=LEVELS).predictions, y)


@pytest.mark.parametrize(
    "function",
    [
        lambda X: softmax(X, axis=1).round(2),
        lambda X: expit(X - 4),
        lambda X: torch.tensor(X).bfloat16().softmax(dim=1),
    ],
)
def test_unnormalized_probabilities_are_unchanged(function):
    X, y = make_blobs(3)
    expected = torch.as_tensor(function(X)).double()
    assert np.array_equal(make_pca_map(function, X, y).probabilities, expected)


def test_lightgbm_one_vs_all_probabilities_are_unchanged():
    X, y = make_blobs(3)
    parameters = {"objective": "multiclassova", "num_class": 3, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(X, y), 20)
    assert np.array_equal(make_pca_map(booster, X, y).probabilities, booster.predict(X))


@pytest.mark.parametrize("classes", [[1.0, 2.0], [-1.0, 1.0], [0.25, 0.75], [0, 1], ["a", "b"]])
def test_function_that_returns_labels_requires_output_type(classes):
    X, indices = make_blobs(2)
    y = np.array(classes)[indices]

    def predict(samples):
        return np.array(classes)[samples.argmax(axis=1)]

    with pytest.raises(pw.InputError, match='output_type="labels"'):
        make_pca_map(predict, X, y)
    decision_map = make_pca_map(predict, X, y, output_type="labels")
    assert np.array_equal(decision_map.predictions, y) and not decision_map.has_probabilities


def test_bound_predict_method_is_read_as_labels():
    X, indices = make_blobs(2)
    tree = DecisionTreeClassifier().fit(X, indices + 1.0)
    assert np.array_equal(make_pca_map(tree.predict, X).predictions, indices + 1)


def test_output_type_overrides_inference():
    X, y = make_blobs(3)
    decision_map = make_pca_map(lambda samples: samples / 99 + 0.5, X, y, output_type="logits")
    assert np.allclose(decision_map.probabilities, softmax(X / 99, axis=1))
    assert not decision_map.with_model(np.copy, output_type="scores").has_probabilities


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (np.copy, {"output_type": "probabilities"}, "contradicts"),
        (lambda X: softmax(X, axis=1), {"output_type": "logits"}, "sum to 1"),
        (lambda X: 100 * softmax(X, axis=1), {}, "percentages"),
        (np.copy, {"output_type": "logit"}, "'logits'"),
        (np.copy, {"classes": [0, 1]}, "3 distinct labels"),
        (np.copy, {"batch_size": 0}, "batch_size"),
        (lambda X: X[:, :2], {}, "classes="),
        (lambda X: X * np.nan, {}, "NaN"),
        (lambda X: X[:1], {}, "one row of class scores"),
        (DecisionTreeClassifier().fit([[0, 0, 0]], [1]), {}, "one class"),
    ],
)
def test_unreadable_output_is_rejected(function, options, message):
    with pytest.raises(pw.InputError, match=message):
        make_pca_map(function, *make_blobs(3), **options)


def test_uncalibrated_scores_are_not_called_probabilities():
    X, y = make_blobs(3)
    X = X.astype(np.float32)
    options = {"max_epochs": 5, "lr": 0.5, "train_split": None, "verbose": 0}
    network = skorch.NeuralNetClassifier(
        torch.nn.Linear(3, 3), criterion=torch.nn.MultiMarginLoss, **options
    )
    for model, expected in [(network, False), (LinearSVC(), False), (LogisticRegression(), True)]:
        decision_map = make_pca_map(model.fit(X, y), X, y)
        assert decision_map.has_probabilities == expected
        assert 0 <= decision_map.confidence.min() <= decision_map.confidence.max() <= 1
        label = decision_map.plot(layer="confidence").images[0].colorbar.ax.get_xlabel()
        label += decision_map.plot(layer="confidence").images[0].colorbar.ax.get_ylabel()
        assert ("probability" in label) == expected


@pytest.mark.parametrize("class_count", [3, 4])
def test_one_vs_one_scores_are_not_read_as_class_scores(class_count):
    X, y = make_blobs(class_count, 3)
    svc = SVC(decision_function_shape="ovo")
    search = GridSearchCV(svc, {"C": [1]}, cv=2).fit(X, y)
    expected = make_pca_map(search.best_estimator_, X, y).rows
    pd.testing.assert_frame_equal(make_pca_map(search, X, y).rows, expected)
    assert (expected["margin"] > 0).all()
    bagging = BaggingClassifier(svc, 3, random_state=0).fit(X, y)
    assert np.array_equal(make_pca_map(bagging, X, y).predictions, bagging.predict(X))


@pytest.mark.parametrize("pos_label", [1, 0])
@pytest.mark.parametrize("separation", [1, 8])
def test_margin_is_zero_at_fixed_threshold(pos_label, separation):
    X, y = make_blobs(2, separation)
    for estimator, method, expected in [
        (LogisticRegression(), "predict_proba", lambda p: logit(p) - logit(0.1)),
        (RandomForestClassifier(9, random_state=0), "predict_proba", lambda p: 2 * (p - 0.1)),
        (LogisticRegression(), "decision_function", lambda value: value - 0.1),
        (SVC(), "decision_function", lambda value: value - 0.1),
    ]:
        options = {"threshold": 0.1, "pos_label": pos_label, "response_method": method}
        model = make_pipeline(StandardScaler(), FixedThresholdClassifier(estimator, **options))
        response = getattr(model.fit(X, y), method)(X)
        response = response[:, pos_label] if response.ndim == 2 else response * (2 * pos_label - 1)
        assert np.allclose(make_pca_map(model, X, y).rows["margin"], np.abs(expected(response)))


class UndeclaredThreshold(ClassifierMixin, BaseEstimator):
    classes_ = np.array([0, 1])

    def predict_proba(self, X):
        return softmax(X, axis=1)

    def predict(self, X):
        return (self.predict_proba(X)[:, 1] > 0.2).astype(int)


def test_margin_is_zero_at_tuned_or_undeclared_threshold():
    X, y = make_blobs(2, 1)
    tuned = TunedThresholdClassifierCV(LogisticRegression(), scoring="f1", cv=2).fit(X, y)
    for model, threshold in [(tuned, tuned.best_threshold_), (UndeclaredThreshold(), 0.2)]:
        expected = np.abs(logit(model.predict_proba(X)[:, 1]) - logit(threshold))
        assert np.allclose(make_pca_map(model, X, y).rows["margin"], expected, atol=0.1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("class_count", [2, 4])
def test_svc_margins_follow_decision_values(class_count):
    X, y = make_blobs(class_count, 0.7)
    model = SVC(probability=True, random_state=0).fit(X[:31], y[:31])
    decision_map = make_pca_map(model, X, y)
    assert (model.predict_proba(X).argmax(axis=1) != model.predict(X)).any()
    assert decision_map.rows["margin"].min() >= 0 and (decision_map.rows["margin"] > 0).mean() > 0.9
    assert np.array_equal(decision_map.probabilities, model.predict_proba(X))


@pytest.mark.parametrize("class_count", [2, 3])
def test_saturated_probabilities_keep_logit_margins(class_count):
    X, y = make_blobs(class_count, 2)
    model = LogisticRegression().fit(X, y)
    extreme = np.vstack([X, 6 * X[:6], 15 * X[:6], 900 * X[:6]])
    assert (model.predict_proba(extreme) == 0).any()
    logits = np.column_stack([np.zeros((138, 3 - class_count)), model.decision_function(extreme)])
    expected = np.diff(np.sort(logits)[:, -2:]).ravel()
    for decision_map in (make_pca_map(model, extreme), make_pca_map(model, X).with_rows(extreme)):
        assert np.allclose(decision_map.rows["margin"], expected, atol=1e-3)
    margins = make_pca_map(lambda samples: model.predict_proba(samples), extreme).rows["margin"]
    assert np.allclose(margins[:120], expected[:120]) and np.isfinite(margins).all()


@pytest.mark.parametrize("classes", [LEVELS, [1, 2, 3]])
def test_skorch_predictions_are_indices_of_its_classes(classes):
    X, indices = make_blobs(3)
    module = torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Softmax(dim=1))
    model = skorch.NeuralNetClassifier(module, classes=classes).initialize()
    predictions = make_pca_map(model, X.astype(np.float32)).predictions
    assert np.array_equal(predictions, np.array(classes)[indices])
