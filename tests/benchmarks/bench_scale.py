"""Very long and very wide tables, compared with the release through its public API."""

import time
import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression

import planewise as pw
from benchmarks.release import run_in_release
from benchmarks.timing import run_timed


def make_table(n_rows, n_columns, dtype):
    """Generate ten overlapping classes in eight dimensions, under noise in all columns."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=n_rows)
    latent = rng.normal(size=(10, 8))[y] + rng.normal(size=(n_rows, 8))
    X = latent.astype(dtype) @ rng.standard_normal((8, n_columns), dtype)
    X += rng.standard_normal(X.shape, dtype)
    return X, y


def measure_call(function, *arguments):
    """Return the result of `function`, its wall time and its CPU time."""
    start = time.process_time()
    return *run_timed(function, *arguments), time.process_time() - start


def run_long_table(n_rows):
    X, _ = make_table(n_rows, 20, "float64")
    pw.local_dimension(X[:500])  # compiles
    estimate, *times = measure_call(pw.local_dimension, X)
    return *times, estimate.pointwise.tolist()


def run_wide_table(n_columns):
    X, y = make_table(5500, n_columns, "float32")
    (new, X), y = np.split(X, [500]), y[500:]
    with warnings.catch_warnings(action="ignore"):  # the model need not converge
        model = LogisticRegression(C=1 / n_columns, max_iter=20).fit(X, y)
    decision_map, *times = measure_call(pw.decision_map, model, X, y)
    reconstructed = decision_map.backproject(decision_map.project(new))
    pixels = np.random.default_rng(0).choice(decision_map.labels.size, 2000)
    synthetic = model.predict(decision_map.backproject(decision_map.points[pixels]))
    return *times, {
        "held-out consistency": float(np.mean(model.predict(reconstructed) == model.predict(new))),
        "variance lost in a round trip": float(
            np.mean((reconstructed - new) ** 2) / new.var(axis=0).mean()
        ),
        "pixels equal to the prediction": float(
            np.mean(decision_map.labels.flat[pixels] == synthetic)
        ),
    }


def format_result(function, size, current, released, note):
    return {
        "work": function,
        "size": size,
        "seconds": current[0],
        "peer": "the release",
        "peer_seconds": released[0],
        "note": f"{current[1]:.0f} CPU s against {released[1]:.0f}; {note}",
    }


def bench_long_table(n_rows=200_000):
    current, released = run_long_table(n_rows), run_in_release(run_long_table, n_rows)
    note = f"{np.mean(np.equal(current[2], released[2])):.3%} equal"
    return format_result("`local_dimension`", f"{n_rows:,} x 20", current, released, note)


def bench_wide_table(n_columns=20_000):
    current, released = run_wide_table(n_columns), run_in_release(run_wide_table, n_columns)
    scores = (
        f"{name} {current[2][name]:.3f} against {released[2][name]:.3f}" for name in current[2]
    )
    return format_result(
        "`decision_map`", f"5,000 x {n_columns:,}", current, released, "; ".join(scores)
    )
