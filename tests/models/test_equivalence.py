"""A map's output for real samples equals the model's own, for models x input types x wrappers."""

import copy
from functools import cache

import anndata
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skorch
import torch
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

import planewise as pw

NAMES = ["first column", "b", "c", "d"]


class Network(torch.nn.Linear):
    def forward(self, X=None, **columns):
        X = torch.column_stack(list(columns.values())) if X is None else X
        return super().forward(X.to_dense().float()).softmax(dim=1)


def make_skorch(class_count):
    torch.manual_seed(0)
    options = {"max_epochs": 15, "lr": 0.1, "train_split": None, "verbose": 0}
    return skorch.NeuralNetClassifier(Network(4, class_count), **options)


MODELS = {
    "logistic": lambda _: LogisticRegression(),
    "lda": lambda _: LinearDiscriminantAnalysis(),
    "bayes": lambda _: GaussianNB(),
    "huber": lambda _: SGDClassifier("modified_huber", random_state=0),
    "forest": lambda _: RandomForestClassifier(5, random_state=0),
    "boosting": lambda _: HistGradientBoostingClassifier(max_iter=5),
    "xgboost": lambda _: xgboost.XGBClassifier(n_estimators=5, n_jobs=1),
    "lightgbm": lambda _: lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1),
    "skorch": make_skorch,
}
INPUT_TYPES = {
    "float64": np.asarray,
    "float32": lambda X: X.astype(np.float32),
    "uint8": lambda X: X.astype(np.uint8),
    "fortran": np.asfortranarray,
    "csr": sparse.csr_matrix,
    "csc": sparse.csc_array,
    "tensor": lambda X: torch.tensor(X).float(),
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES).astype({"b": "int16", "c": "float32"}),
    "polars": lambda X: pl.DataFrame(X, NAMES).cast({"b": pl.Int16}),
    "arrow": lambda X: pa.table(dict(zip(NAMES, X.T.copy(), strict=True))),
    "anndata": np.asarray,
    "sparse anndata": sparse.csr_matrix,
}
META_ESTIMATORS = {
    "pipeline": lambda model: make_pipeline(MaxAbsScaler(copy=False), model),
    "search": lambda model: GridSearchCV(model, {}, cv=2, error_score="raise"),
    "calibrated": lambda model: CalibratedClassifierCV(model, cv=2),
    "one-vs-rest": OneVsRestClassifier,
}
WRAPPERS = {
    "none": lambda model: model,
    "frozen": FrozenEstimator,
    "method": lambda model: model.predict_proba,
    "function": lambda model: lambda X: model.predict_proba(X),
}


@cache
def make_data(class_count):
    rng = np.random.default_rng(class_count)
    indices = np.arange(90) % class_count
    return np.maximum(4 * np.eye(4)[indices] + rng.normal(size=(90, 4)), 0), indices


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=60)
@given(
    st.sampled_from(list(MODELS)),
    st.sampled_from(list(INPUT_TYPES)),
    st.sampled_from([*WRAPPERS, *META_ESTIMATORS]),
    st.sampled_from([[0, 1], [0, 1, 2], ["no", "yes"], ["low", "medium", "high"]]),
)
def test_predictions_equal_those_of_model(name, input_type, wrapper, classes):
    values, indices = make_data(len(classes))
    X, y = INPUT_TYPES[input_type](values.copy()), np.array(classes)[indices]
    # XGBoost and skorch are fitted on class indices, so that string labels need `classes=`.
    targets = indices if name in ("xgboost", "skorch") else y
    model = META_ESTIMATORS.get(wrapper, lambda model: model)(MODELS[name](len(classes)))
    try:
        model.fit(copy.deepcopy(X), targets)
        expected = model.predict_proba(copy.deepcopy(X))
        labels = np.asarray(model.predict(copy.deepcopy(X)))
    except Exception:  # The model itself does not support this input type.
        return
    if wrapper in ("method", "function"):
        labels = np.unique(targets)[np.argmax(expected, axis=1)]
    labels = np.array(classes)[labels] if targets is indices else labels
    X = anndata.AnnData(X) if "anndata" in input_type else X
    arguments = WRAPPERS.get(wrapper, lambda model: model)(model), X, y, "pca", 4
    try:
        decision_map = pw.decision_map(*arguments)
    except pw.InputError as error:
        assert "classes=" in str(error) and isinstance(classes[0], str) and targets is indices
        decision_map = pw.decision_map(*arguments, classes=classes)
    for each in (decision_map, decision_map.with_rows(X, y)):
        assert np.array_equal(each.predictions, labels)
        assert np.allclose(each.probabilities, expected, atol=1e-6)
        assert each.rows["margin"].min() >= 0
