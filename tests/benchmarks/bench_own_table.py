"""Benchmarks of a realistic table at two sizes: library calls, the command and papermill."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import make_classification
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import planewise as pw
from benchmarks.timing import run_timed, time_command

SIZES = (500, 5000)
USER_MODULE = """
import planewise as pw

def method(model, X, y, random_state):
    return pw.fit_projection("pca", X, random_state), "linear"

def solver(problem, k):
    return 1.5 * problem.mean_difference(k)
"""


def write_table(directory, n_rows):
    """Write five classes in 30 columns, with an id, categories, NaN, skew and a title."""
    rng = np.random.default_rng(n_rows)
    X, y = make_classification(
        n_rows, 27, n_informative=8, n_classes=5, n_clusters_per_class=1, random_state=7
    )
    table = pd.DataFrame(X).add_prefix("f").round(4)
    table["f0"] = table["f0"].mask(rng.random(n_rows) < 0.05)
    table["income"] = np.exp(10 + X[:, 1] / 2).round()
    table["grade"] = rng.choice([1, 2, 3, 99], n_rows)
    table["region"] = rng.choice(["north", "south", "east"], n_rows)
    table["kind"] = np.array([*"ABCDE"])[y]
    path = Path(directory, f"table-{n_rows}.csv")
    path.write_text("A survey\n\n" + table.to_csv(sep=";", decimal=",", index_label="id"))
    return path


def build_pipeline(estimator):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    text = OneHotEncoder(), make_column_selector(dtype_exclude="number")
    return make_pipeline(make_column_transformer(text, remainder=numbers), estimator)


def time_library_calls(path):
    """Return the duration of each library call in seconds, by name."""
    durations = {}

    def time_call(name, function, *arguments, **options):
        result, durations[name] = run_timed(function, *arguments, **options)
        return result

    data = time_call("read_table", pw.read_table, path, "kind")
    X, y = data.X, data.y
    model, other = (
        build_pipeline(LogisticRegression(C=c, max_iter=500)).fit(X, y) for c in (1, 0.01)
    )
    decision_map = time_call("decision_map", pw.decision_map, model, X, y)
    time_call("view.with_rows", lambda: decision_map.with_rows(X, y).rows)
    time_call("view.compare", lambda: decision_map.compare(other).disagreement)
    time_call("view.quality", decision_map.quality, X, y)
    time_call("view.explore", decision_map.explore)
    time_call("pickling a map", lambda: pickle.loads(pickle.dumps(decision_map)))
    time_call("decision_map, deepview", pw.decision_map, model, X[: len(X) // 5], method="deepview")
    projection = time_call("Projection.fit", build_pipeline(pw.Projection("pca")).fit, X)
    time_call("explain_groups, k='auto'", pw.explain_groups, X, projection, y, "auto")
    numbers = X.filter(regex="^f[1-9]")
    projector = pw.fit_projection("pca", numbers)
    problem = pw.TranslationProblem(numbers, projector, y)
    time_call("Published.original", pw.solve_translations, problem, [3], pw.Published.original())
    changes = pw.explain_groups(numbers, projector, y, 3).changes
    time_call("score_translations", pw.score_translations, numbers, projector, y, changes)
    return durations


def bench_own_table_in_python():
    with tempfile.TemporaryDirectory() as directory:
        time_library_calls(write_table(directory, 200))  # Warms up imports and JIT compilation.
        for n_rows in SIZES:
            for name, durations in time_library_calls(write_table(directory, n_rows)).items():
                yield {"work": name, "size": f"{n_rows:,} x 30", "seconds": durations}


def bench_own_table_by_command():
    sweep = {"chapter": "trust", "grid": {"methods": [["guided"], ["mine:method"]]}}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "mine.py").write_text(USER_MODULE)
        for n_rows in SIZES:
            size, table = f"{n_rows:,} x 30", write_table(directory, n_rows).name
            report = "report", table, "--label", "kind", "-o", f"{n_rows}.html"
            yield time_command("planewise report", size, directory, "planewise", *report)
            fixed = {"datasets": [f"{table}:kind"], "n_samples": n_rows}
            Path(directory, "maps.yml").write_text(yaml.safe_dump(sweep | {"fixed": fixed}))
            arguments = "planewise", "sweep", "maps.yml", "-o", f"sweep-{n_rows}"
            yield time_command(
                "planewise sweep, guided and one's own method", size, directory, *arguments
            )


def bench_own_table_by_papermill():
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "mine.py").write_text(USER_MODULE)
        time_command("", "", directory, "planewise", "notebooks", "-o", ".")
        for n_rows in SIZES:
            table = write_table(directory, n_rows).name
            datasets = {"datasets": [f"{table}:kind"]}
            runs = {
                "own-data": {"table": table, "label": "kind"},
                "trust": datasets | {"methods": ["guided"], "classifiers": ["logistic"]},
                "audit": datasets | {"methods": ["pca"], "solvers": ["auto", "mine:solver"]},
                "debugging": {"n_samples": n_rows},
            }
            for chapter, parameters in runs.items():
                arguments = f"{chapter}.ipynb", "out.ipynb", "-y", yaml.safe_dump(parameters)
                yield time_command(
                    f"papermill, {chapter}", f"{n_rows:,} rows", directory, "papermill", *arguments
                )
