import numpy as np
from skdim.id import MLE, TwoNN, lPCA

import planewise as pw
from benchmarks.timing import run_timed, time_call
from oracles.dimension import compute_local_dimensions
from oracles.samples import sample
from planewise.datasets import is_available


def time_scikit_dimension(X):
    """Time lPCA at its best `n_jobs`, selected on a tenth of `X`, which starts its workers."""
    fit = lPCA(ver="ratio", alphaRatio=0.95).fit_pw
    trials = {
        n: time_call(fit, X[: max(121, len(X) // 10)], n_neighbors=120, n_jobs=n) for n in (1, 2, 2)
    }
    return time_call(fit, X, n_neighbors=120, n_jobs=min(trials, key=trials.get))


def bench_points():
    for name in filter(is_available, ["mnist", "har"]):
        X = sample(name, 5000).X.to_numpy().copy(order="C")
        pw.local_dimension(X[:200])  # Compiles.
        elapsed = time_call(pw.local_dimension, X)
        yield {
            "work": "`local_dimension`",
            "size": f"{name}, 5,000 x {X.shape[1]}",
            "seconds": elapsed,
            "peer": "scikit-dimension",
            "peer_seconds": time_scikit_dimension(X),
        }


def bench_distance_estimators():
    X = sample("mnist", 5000).X.to_numpy().copy(order="C")
    peers = {
        "mle": [lambda: MLE().fit(X), lambda: MLE().fit(X, n_jobs=2)],
        "twonn": [lambda: TwoNN().fit(X)],
    }
    for estimator, fits in peers.items():
        # Both sides take their best of three runs. The first compiles.
        runs = [time_call(pw.local_dimension, X, estimator=estimator) for _ in range(3)]
        yield {
            "work": f'`local_dimension(estimator="{estimator}")`',
            "size": "mnist, 5,000 x 784",
            "seconds": min(runs),
            "peer": "scikit-dimension",
            "peer_seconds": min(time_call(fit) for fit in fits * 3),
        }


def bench_shapes():
    rng = np.random.default_rng(0)
    for columns in (20, 200):
        pw.local_dimension(rng.normal(size=(200, columns)))  # Compiles.
    for rows, columns, dtype in [
        (5000, 20, "float64"),
        (50_000, 20, "float64"),
        (500, 5000, "float32"),
        (5000, 5000, "float32"),
    ]:
        X = (
            rng.normal(size=(rows, 8)) @ rng.normal(size=(8, columns))
            + rng.normal(size=(rows, columns))
        ).astype(dtype)
        yield {
            "work": "`local_dimension`",
            "size": f"{rows:,} x {columns:,}, {dtype}",
            "seconds": time_call(pw.local_dimension, X),
        }


def build_mnist_map(method):
    data = sample("mnist", 5000)
    X, y = data.X.to_numpy(), data.y.to_numpy()
    decision_map = pw.decision_map(
        pw.fit_classifier("logistic", X, y), X, y, method, 2, scaling="minmax"
    )
    return decision_map.window(decision_map.bounds, 500)


def benchmark_pixels(method):
    decision_map = build_mnist_map(method)
    decision_map.window(resolution=30).local_dimension()  # Compiles.
    row = {
        "work": "`DecisionMap.local_dimension`",
        "size": f"MNIST, {method}, 500 x 500",
        "seconds": time_call(decision_map.local_dimension),
    }
    yield row | {"note": "memory before the peer starts"}
    subset = decision_map.backproject(decision_map.window(resolution=40).points)
    yield row | {
        "peer": "scikit-dimension, at its rate on 40 x 40",
        "peer_seconds": time_scikit_dimension(subset) * 500**2 / 40**2,
    }


def bench_pixels_dbm():
    return benchmark_pixels("dbm")


def bench_pixels_sdbm():
    return benchmark_pixels("sdbm")


def bench_pixels_deepview():
    return benchmark_pixels("deepview")


def bench_literal_pixels():
    pixels = np.random.default_rng(0).choice(500**2, 2000, replace=False)
    for method in ("dbm", "sdbm", "deepview"):
        decision_map = build_mnist_map(method)
        actual = decision_map.local_dimension().pointwise[pixels]
        samples = decision_map.surface.inverse(decision_map.points)
        samples *= decision_map.space.encoder.scale.span  # In place: they fill most of the memory.
        expected, elapsed = run_timed(compute_local_dimensions, samples, pixels)
        del samples
        yield {
            "work": "The literal algorithm",
            "size": f"MNIST, {method}, 2,000 of 500 x 500 pixels",
            "seconds": elapsed,
            "note": f"{np.mean(actual == expected):.2%} equal; "
            f"means {actual.mean():.4f} and {expected.mean():.4f}",
        }
