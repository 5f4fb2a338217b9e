import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import planewise as pw

pytestmark = pytest.mark.filterwarnings("error")


def make_pca_map(model, X, y=None):
    return pw.decision_map(model, X, y, "pca", resolution=30)


@pytest.mark.parametrize("names", [[99, 100], [-1, 1], ["no", "yes"], [False, True]])
def test_labels_equal_model_classes(names, two_classes):
    X, y = two_classes
    y = np.array(names)[y]
    model = LogisticRegression().fit(X, y)
    decision_map = make_pca_map(model, X, y)
    assert set(decision_map.labels.ravel()) == set(names)
    assert np.array_equal(make_pca_map(model.predict_proba, X, y).labels, decision_map.labels)
    assert np.array_equal(
        make_pca_map(lambda rows: model.predict_proba(rows)[:, 1], X, y).labels, decision_map.labels
    )


def test_pipeline_receives_text_missing_and_discrete_values(two_classes):
    X, y = two_classes
    table = pd.DataFrame(
        {"size": X[:, 0], "kind": np.where(y, "b", "a"), "code": y * 4 + 1, "flag": X[:, 1] > 0}
    )
    table.loc[3, "size"], table.loc[5, "kind"] = np.nan, None
    columns = make_column_transformer(
        (SimpleImputer(), ["size"]), (OneHotEncoder(), ["kind", "code", "flag"])
    )
    model = make_pipeline(columns, LogisticRegression()).fit(table, y)
    decision_map = make_pca_map(model, table, y)
    synthetic = decision_map.backproject(decision_map.points)
    assert list(synthetic) == list(table) and set(synthetic["code"]) == {1, 5}
    assert np.array_equal(model.predict(synthetic), decision_map.labels.ravel())
    assert np.array_equal(
        decision_map.project(table[table.columns[::-1]]), decision_map.project(table)
    )
    assert decision_map.quality(table, y).data_consistency > 0.95


def test_labels_follow_predict_rather_than_top_probability(two_classes):
    X, y = two_classes
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.97).fit(X, y)
    decision_map = make_pca_map(model, X, y)
    synthetic = decision_map.backproject(decision_map.points)
    assert np.array_equal(decision_map.labels.ravel(), model.predict(synthetic))
    assert not np.array_equal(
        decision_map.labels.ravel(), model.predict_proba(synthetic).argmax(axis=1)
    )


def test_image_module_is_evaluated_without_state_change():
    torch.manual_seed(0)
    images = torch.rand(60, 1, 6, 6)
    net = torch.nn.Sequential(
        torch.nn.Conv2d(1, 2, 3),
        torch.nn.BatchNorm2d(2),
        torch.nn.Dropout(),
        torch.nn.Flatten(),
        torch.nn.Linear(32, 3),
    )
    decision_map = make_pca_map(net, images)
    assert net.training and net[1].num_batches_tracked == 0
    synthetic = decision_map.backproject(decision_map.points)
    assert synthetic.shape == (900, 1, 6, 6)
    expected = net.eval()(synthetic).softmax(dim=1).max(dim=1)
    assert np.allclose(decision_map.confidence.ravel(), expected.values.detach(), atol=1e-5)
    assert np.array_equal(decision_map.labels.ravel(), expected.indices)


class WithFeatures(torch.nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.head, self.pack = torch.nn.Linear(4, 2), pack

    def forward(self, X):
        return self.pack(self.head(X), X)


@pytest.mark.parametrize(
    "pack",
    [
        lambda logits, features: (logits, features),
        lambda logits, features: [features, logits, None],
        lambda logits, features: {"loss": logits.sum(), "features": features, "logits": logits},
    ],
)
def test_class_scores_are_selected_among_module_outputs(pack, two_classes):
    X, y = two_classes
    torch.manual_seed(0)
    net = WithFeatures(pack)
    net.head.weight.data, net.head.bias.data = torch.eye(2, 4).flip(0), torch.tensor([3.0, 0])
    assert np.array_equal(
        make_pca_map(net, X, y).confidence, make_pca_map(net.head, X, y).confidence
    )
    with pytest.raises(pw.InputError, match=r"several outputs.*Pass y"):
        make_pca_map(net, X)


def test_float64_default_dtype_is_supported(two_classes):
    X, y = two_classes
    torch.set_default_dtype(torch.float64)
    try:
        net = torch.nn.Linear(4, 2)
        decision_map = pw.decision_map(net, X, y, resolution=10, classes=[0, 1])
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.array_equal(decision_map.predictions, net(torch.tensor(X)).argmax(dim=1))


def test_model_exception_becomes_input_error(two_classes):
    X, y = two_classes
    with pytest.raises(pw.InputError, match=r"raised ValueError.*3 features.*must accept X"):
        make_pca_map(LogisticRegression().fit(X, y), X[:, :3])
    with pytest.raises(pw.InputError, match="no rows"):
        make_pca_map(LogisticRegression().fit(X, y), X).quality(X[:0])


def test_multilabel_model_is_rejected(two_classes):
    X, y = two_classes
    model = pw.fit_classifier("tree", X, np.column_stack([y, np.arange(120) % 3]))
    with pytest.raises(pw.InputError, match="several labels"):
        make_pca_map(model, X)
