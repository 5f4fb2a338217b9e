import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import RBFInterpolator
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

import planewise as pw
from planewise.maps import benchmark

KEYS = ["dataset", "classifier", "method", "seed"]


def run_benchmark(datasets="iris", classifiers="logistic", methods="pca", seeds=(0,), **options):
    return pw.benchmark_maps(datasets, classifiers, methods, seeds, resolution=20, **options)


def build_metric_table(table, index="method"):
    return table.pivot_table("value", index, "metric")


def fit_nearest_sample(embedding, X, random_state):
    return KNeighborsRegressor(1).fit(embedding, np.asarray(X)).predict


def fit_rbf(embedding, X, random_state):
    return RBFInterpolator(embedding, X, smoothing=1)


def test_all_metrics_come_from_one_map_on_one_shared_split():
    methods = {"linear": "pca", "RBF": {"method": "pca", "inverse": fit_rbf}}
    table, maps = run_benchmark("wine", ["logistic", "tree"], methods, [0, 1], return_maps=True)
    assert list(table) == [*KEYS, "metric", "value"] and len(maps) == 8
    assert not table.duplicated([*KEYS, "metric"]).any()
    scores = build_metric_table(table, KEYS)
    for key, each in maps.items():
        reference = maps["wine", "logistic", "linear", key[-1]]
        np.testing.assert_array_equal(each.embedding, reference.embedding)
        assert each.X.index.intersection(each.fitted_samples.index).empty
        expected = each.quality(each.X, each.y).to_series().dropna()
        np.testing.assert_allclose(scores.loc[key, expected.index], expected)
        assert scores.loc[key, "pixel dimension"] == each.local_dimension().mean
    first, second = (maps["wine", "tree", "RBF", seed] for seed in (0, 1))
    assert set(first.X.index) != set(second.X.index)
    assert first.has_probabilities and set(first.confidence.ravel()) == {1}  # The tree's pixels.


@pytest.mark.parametrize("transductive", [False, True])
def test_interpolant_has_no_perfect_round_trip(transductive):
    method = {"method": "pca", "inverse": fit_nearest_sample, "transductive": transductive}
    table, maps = run_benchmark("wine", methods=method, return_maps=True)
    [scores], [decision_map] = build_metric_table(table).to_dict("records"), maps.values()
    assert decision_map.quality(decision_map.fitted_samples.inputs).reconstruction_error < 1e-12
    assert 0.005 < scores["round-trip error"] < scores["chance round-trip error"]
    assert (scores["fitted samples"] == scores["test samples"]) == transductive
    assert (decision_map.fitted_samples.labels is None) == transductive


def test_rare_feature_does_not_dominate_round_trip_error():
    rng = np.random.default_rng(0)
    X, y = rng.random((80, 3)), np.arange(80) % 2
    X[:, 2] *= 1e-3
    X[benchmark._fit_split("data", X, y, {}, 0, 0.25).test[0], 2] = 1
    scores = build_metric_table(run_benchmark((X, y), scaling="minmax", inverse=fit_nearest_sample))
    assert scores["round-trip error"].item() < 0.2 < 100 < scores["reconstruction error"].item()


def test_times_exclude_first_call_in_any_order(monkeypatch):
    clock = []
    monkeypatch.setattr(benchmark.time, "perf_counter", lambda: sum(clock))

    def fit_after_slow_import(model, X, y, random_state):
        clock.append(1 if clock else 100)
        return PCA(2).fit(X), "linear"

    table = run_benchmark(methods={"a": fit_after_slow_import, "b": fit_after_slow_import})
    assert build_metric_table(table)["fit seconds"].tolist() == [1, 1] and clock[0] == 100


def test_failing_method_that_alters_its_input_leaves_other_results():
    def fail_after_mutation(model, X, y, random_state):
        X[:], y[:] = 0, y[0]
        raise ZeroDivisionError("no layout")

    with pytest.warns(RuntimeWarning, match="fail_after_mutation failed on iris.*no layout"):
        table = run_benchmark(methods=[fail_after_mutation, "pca"])
    assert table["metric"][0] == "failed" and len(table.attrs["errors"]) == 1
    scores, expected = (build_metric_table(each).loc["pca"] for each in (table, run_benchmark()))
    assert scores["margin rank"] == expected["margin rank"]
    summary = pw.summarize_benchmark(table)
    assert summary["seeds"].tolist() == [0, 1] and summary["rival"].iloc[0] == "–"
    assert len(pw.plot_benchmark(table, "rival").axes[0].get_yticks()) == 2


def test_table_with_text_and_missing_values_works_with_named_classifier():
    data = pw.load_dataset("iris")
    X = data.X.assign(site=np.tile(["north", "south"], 75))
    X.iloc[::9, 0] = np.nan
    assert build_metric_table(run_benchmark((X, data.y)))["model accuracy"].item() > 0.85


def test_own_classifiers_are_fitted_to_training_samples_only():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(120, 4)), rng.integers(2, size=120)
    forest = RandomForestClassifier(9).fit(X, y)
    classifiers = [forest, lambda X, y, seed: LogisticRegression().fit(X, y).predict_proba]
    first, second = (run_benchmark({"noise": (X, y)}, classifiers) for _ in range(2))
    scores = build_metric_table(first, "classifier")
    assert len(scores) == 2 and scores["model accuracy"].max() < 0.75 < forest.score(X, y)
    is_time = first["metric"].str.endswith("seconds")
    pd.testing.assert_frame_equal(first[~is_time], second[~is_time])


@settings(max_examples=10)
@given(st.lists(st.integers(1, 30), max_size=4), st.floats(0.2, 0.8), st.integers(0, 99))
def test_split_is_stratified_and_trains_on_every_class(counts, test_size, seed):
    counts = np.array([30, *counts])
    y = np.repeat(np.arange(len(counts)), counts)
    split = benchmark._fit_split("data", y[:, None], y, {}, seed, test_size)
    assert sorted([*split.train, *split.test]) == list(range(len(y)))
    assert set(y[split.train]) == set(y) == set(y[split.select_subset(5).train])
    assert (abs(np.bincount(y[split.test], minlength=len(counts)) - test_size * counts) <= 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["pca", "sdmb"]}, "closest is 'sdbm'"),
        ({"methods": {"a": {"invers": "kernel"}}}, "closest is 'inverse'"),
        ({"methods": []}, "at least one"),
        ({"classifiers": "forrest"}, "closest is 'forest'"),
        ({"classifiers": 3}, "A classifier must be"),
        ({"datasets": {"a": np.eye(9)}}, r"\(X, y\)"),
        ({"seeds": [0, 0]}, "distinct"),
        ({"test_size": 0.001}, "at least 5"),
    ],
)
def test_invalid_argument_raises_input_error(arguments, message):
    with pytest.raises(pw.InputError, match=message):
        run_benchmark(**arguments)


def test_summary_shows_mean_standard_deviation_and_chance_level():
    values = {"rival": [0.2, 0.4, 0.9], "chance rival": [0.1] * 3, "error auc": [0.5, np.nan, 0.7]}
    table = pd.DataFrame(values).assign(seed=range(3)).melt("seed", var_name="metric")
    table = table.assign(dataset="a", classifier="b", method="$c$")
    assert pw.summarize_benchmark(table, digits=2).iloc[0].to_dict() == {
        "seeds": 3,
        "rival": "0.50 ± 0.36",
        "error auc": "0.60 ± 0.14 (n = 2)",
    }
    ax = pw.plot_benchmark(table).axes[0]
    assert sorted(line.get_xdata()[0] for line in ax.lines) == pytest.approx([0.1, 0.5])
    assert ax.collections[0].get_segments()[0][:, 0] == pytest.approx([0.139, 0.861], abs=1e-3)


def test_network_is_benchmarked_on_tensors():
    import torch

    def build_network(X, y, random_state):
        with torch.random.fork_rng():
            torch.manual_seed(random_state)
            layers = torch.nn.Flatten(), torch.nn.Linear(16, 8), torch.nn.Tanh()
            network = torch.nn.Sequential(*layers, torch.nn.Linear(8, 2))
        return network

    X = torch.rand(80, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    y = build_network(X, None, 0)(X)[:, 0].argsort().argsort() // 40 ^ 1
    methods = {name: {"method": "pca", "feature_layer": name} for name in ("input", "penultimate")}
    scores = build_metric_table(run_benchmark((X, y), build_network, methods))
    assert scores["data dimension"]["input"] > 8 >= scores["data dimension"]["penultimate"]
