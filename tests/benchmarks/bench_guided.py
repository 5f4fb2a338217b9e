"""The guided map against its quality targets, on held-out samples.

Constants are tuned on the development set only. The test set is run to report a result.
"""

import copy
import operator
import tempfile
import time
import warnings
from itertools import product

import joblib
import numpy as np
import pandas as pd
from scipy.stats import rankdata, spearmanr
from sklearn import datasets, ensemble
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

import planewise as pw
from benchmarks.release import run_in_release

SPLITS = {
    "development": (
        ("mnist", "har", "digits", "glass", "breast cancer", "clusters"),
        ("logistic", "forest", "extra trees", "boosting", "network"),
    ),
    "test": (
        ("fashion", "pbmc", "heart", "seeds", "blobs", "housing"),
        ("logistic", "svm", "forest", "boosting", "network"),
    ),
}
SEEDS = (0, 1, 2)
MAX_TRAIN_SIZE, MAX_TEST_SIZE = 1000, 600
RESOLUTION = 100


def load_table(name):
    """Return X and y, with the ten most frequent classes and at most 200 features."""
    if name in ("digits", "breast cancer"):
        return getattr(datasets, f"load_{name.replace(' ', '_')}")(return_X_y=True)
    if name == "clusters":
        return datasets.make_classification(1600, 20, n_informative=8, n_classes=5, random_state=0)
    if name == "blobs":
        return datasets.make_blobs(1600, 12, centers=7, cluster_std=6, random_state=1)
    dataset = pw.load_dataset(name)
    X, y = dataset.X.to_numpy(), dataset.y
    if name == "housing":  # The classes are the quartiles of the last column.
        X, y = X[:, :-1], pd.Series(pd.qcut(rankdata(X[:, -1]), 4, labels=False))
    if name in ("mnist", "fashion"):
        X = X.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(len(X), -1) / 255
    is_frequent = y.isin(y.value_counts().index[:10]).to_numpy()
    return X[is_frequent, :: 1 + X.shape[1] // 200], pd.factorize(y[is_frequent], sort=True)[0]


def fit_case(table, model_name, seed):
    """Return (model, X, y, X_test, y_test). A network yields its head and its last hidden layer."""
    X, y = load_table(table)
    train_size = min(MAX_TRAIN_SIZE, len(X) * 3 // 5)
    sizes = {"train_size": train_size, "test_size": min(MAX_TEST_SIZE, len(X) - train_size)}
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=seed, **sizes)
    scaler = MinMaxScaler() if table in ("mnist", "fashion") else StandardScaler()
    model = {
        "logistic": make_pipeline(scaler, LogisticRegression(max_iter=300)),
        "svm": make_pipeline(scaler, SVC()),
        "forest": ensemble.RandomForestClassifier(random_state=seed),
        "extra trees": ensemble.ExtraTreesClassifier(random_state=seed),
        "boosting": ensemble.HistGradientBoostingClassifier(
            max_iter=50, learning_rate=0.2, max_bins=63, random_state=seed
        ),
        "network": make_pipeline(scaler, MLPClassifier((64, 64), max_iter=100, random_state=seed)),
    }[model_name]
    with warnings.catch_warnings(action="ignore"):
        model.fit(X, y)
    if model_name != "network":
        return model, X, y, X_test, y_test
    network, head = model[-1], copy.copy(model[-1])
    X, X_test = scaler.transform(X), scaler.transform(X_test)
    for weights, bias in zip(network.coefs_[:-1], network.intercepts_[:-1], strict=True):
        X, X_test = (np.maximum(part @ weights + bias, 0) for part in (X, X_test))
    head.coefs_, head.intercepts_ = network.coefs_[-1:], network.intercepts_[-1:]
    head.n_layers_, head.n_features_in_ = 2, X.shape[1]
    return head, X, y, X_test, y_test


def score_guided_map(model, X, y, X_test, y_test, seed):
    """Return held-out metrics. The margin rank is relative to the highest that ties allow."""
    start = time.process_time()
    decision_map = pw.decision_map(model, X, y, resolution=RESOLUTION, random_state=seed)
    seconds = time.process_time() - start
    quality = decision_map.quality(X_test, y_test)
    margins = decision_map.with_rows(X_test).rows["margin"]
    max_margin_rank = spearmanr(margins, rankdata(margins, "ordinal")).statistic
    return {
        "consistency": quality.data_consistency,
        "margin rank": quality.margin_rank / max_margin_rank,
        "runner-up": quality.rival,
        "error AUC difference": quality.error_auc - quality.model_error_auc,
        "trustworthiness": quality.trustworthiness,
        "seconds": seconds,
    }


def score_dbm_layout(model, X, y, X_test, y_test, seed):
    """Return DBM's held-out trustworthiness, which does not depend on its inverse."""
    decision_map = pw.decision_map(model, X, y, "dbm", 2, seed, inverse="linear")
    return decision_map.quality(X_test, y_test).trustworthiness


def score_cases(path):
    """Score the cases in a file, since the release does not bundle every table."""
    return [score_guided_map(*case) for case in joblib.load(path)]


def check_targets(records):
    """Return whether each map meets each target, as a mean over seeds. NaN means no errors."""
    means = pd.DataFrame(records).groupby(["table", "model"]).mean()
    targets = {
        "consistency": means["consistency"] >= 0.995,
        "margin rank": means["margin rank"] >= 0.95,
        "runner-up": means["runner-up"] >= 0.7,
        "error AUC": ~(means["error AUC difference"] < -0.02),
        "trustworthiness": means["trustworthiness"] >= means["DBM"] - 0.03,
    }
    return pd.DataFrame(targets).assign(all=lambda table: table.all(axis=1))


def compare_with_release(split):
    keys = list(product(*SPLITS[split], SEEDS))
    cases = [(*fit_case(*key), key[-1]) for key in keys]
    shared = [
        {"table": table, "model": model_name, "DBM": score_dbm_layout(*case)}
        for (table, model_name, _), case in zip(keys, cases, strict=True)
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = joblib.dump(cases, f"{directory}/cases.joblib")[0]
        results = score_cases(path), run_in_release(score_cases, path)
    results = [list(map(operator.or_, shared, scores)) for scores in results]
    seconds, peer_seconds = (sum(record["seconds"] for record in records) for records in results)
    counts, peer_counts = (check_targets(records).sum() for records in results)
    note = ", ".join(f"{name} {counts[name]} ({peer_counts[name]})" for name in counts.index)
    return {
        "work": f"`decision_map`, guided, {split} set",
        "size": f"{len(results[0]) // len(SEEDS)} maps x {len(SEEDS)} seeds",
        "seconds": seconds,
        "peer": "0.2.0",
        "peer_seconds": peer_seconds,
        "note": f"maps on target (in 0.2.0): {note}",
    }


def bench_development_set():
    return compare_with_release("development")


def bench_test_set():
    return compare_with_release("test")
