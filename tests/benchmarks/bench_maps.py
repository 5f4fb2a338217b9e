import contextlib
import importlib.util
import io

import numpy as np
from sklearn.datasets import make_classification

import planewise as pw
from benchmarks.timing import run_timed, time_call
from oracles import deepfool
from oracles.samples import sample, split
from planewise.datasets import is_available
from planewise.models import fit_classifier
from planewise.projections import fit_umap


def fit_mnist(n_samples, classifier="logistic"):
    data = sample("mnist", n_samples)
    X, y = data.X.to_numpy().copy(order="C"), data.y.to_numpy()
    return fit_classifier(classifier, X, y), X, y


def bench_deepview_against_reference():
    """Compare with wuyuyu1024/DeepView at 5a280bb, if it is importable, after a warm-up."""
    if not importlib.util.find_spec("deepview"):
        return
    from deepview import DeepView

    model, X, y = fit_mnist(500)

    def run_peer(n_rows):
        peer = DeepView(model.predict_proba, range(10), n_rows, 1024, (784,), verbose=False)
        with contextlib.redirect_stdout(io.StringIO()):
            peer.add_samples(X[:n_rows], y[:n_rows])

    run_peer(60)
    pw.decision_map(model, X[:60], y[:60], "deepview", 20)
    peer_seconds = time_call(run_peer, 500)
    for scaling in ("minmax", "auto"):
        yield {
            "work": f"`decision_map`, deepview, scaling {scaling}",
            "size": "MNIST, 500 rows, 100 x 100",
            "seconds": time_call(pw.decision_map, model, X, y, "deepview", 100, scaling=scaling),
            "peer": "the authors' DeepView",
            "peer_seconds": peer_seconds,
        }


def bench_deepview_full_size():
    return {
        "work": "`decision_map`, deepview",
        "size": "MNIST, 5,000 rows, 500 x 500",
        "seconds": time_call(pw.decision_map, *fit_mnist(5000), "deepview", scaling="minmax"),
    }


def bench_nninv():
    from inverse_projections import NNinv

    from planewise.networks.decoders import fit_nninv

    for name in filter(is_available, ["mnist", "har"]):
        X, held_out = (part.X.to_numpy() for part in split(sample(name, 5000)))
        umap = fit_umap(X)
        points = umap.transform(held_out)
        inverse, own_seconds = run_timed(fit_nninv, umap.embedding, X)
        with contextlib.redirect_stdout(io.StringIO()):
            peer_seconds = time_call((peer := NNinv()).fit, umap.embedding, X)
        errors = [
            np.mean((reconstructed - held_out) ** 2)
            for reconstructed in (inverse(points), peer.transform(points))
        ]
        yield {
            "work": "NNInv's fit",
            "size": f"{name}, 4,000 rows",
            "seconds": own_seconds,
            "peer": "inverse-projections",
            "peer_seconds": peer_seconds,
            "note": "held-out error {:.5f}, the peer's {:.5f}".format(*errors),
        }


def bench_backproject():
    model, X, y = fit_mnist(1000)
    decision_map = pw.decision_map(model, X, y, "dbm", resolution=20)
    import umap

    peer = umap.UMAP(random_state=0, n_jobs=1).fit(X)
    points = peer.embedding_[:400] + 0.01
    peer.inverse_transform(points[:10])  # compiles
    return {
        "work": "`DecisionMap.backproject`",
        "size": "MNIST, 400 points",
        "seconds": time_call(decision_map.backproject, decision_map.points),
        "peer": "umap-learn's `inverse_transform`",
        "peer_seconds": time_call(peer.inverse_transform, points),
    }


def bench_refinement():
    decision_map = pw.decision_map(*fit_mnist(1000, "svm"), resolution=20, refine=True)
    fast, own_seconds = run_timed(decision_map.window, resolution=500)
    (class_indices, _), full_seconds = run_timed(decision_map.classify_points, fast.points)
    return {
        "work": "`refine=True`",
        "size": "RBF SVC on 1,000 MNIST rows, 500 x 500",
        "seconds": own_seconds,
        "peer": "every pixel",
        "peer_seconds": full_seconds,
        "note": f"{np.mean(class_indices == fast.class_indices.ravel()):.3%} of pixels equal",
    }


def bench_guided_and_steering():
    decision_map, fit = run_timed(pw.decision_map, *fit_mnist(4000), resolution=200)
    size = "MNIST, 4,000 rows, 200 x 200"
    peer = {"peer": "dbm", "peer_seconds": time_call(pw.decision_map, *fit_mnist(4000), "dbm", 200)}
    yield {"work": "`decision_map`, guided", "size": size, "seconds": fit, **peer}
    for name, argument in {"through": 0, "along": "x400", "toward_boundary": 0.8}.items():
        yield {
            "work": f"`DecisionMap.{name}`",
            "size": size,
            "seconds": time_call(getattr(decision_map, name), argument),
        }
    held_out = pw.load_dataset("mnist").X.to_numpy()[:1000] / 255
    yield {
        "work": "`DecisionMap.quality`",
        "size": "1,000 rows",
        "seconds": time_call(decision_map.quality, held_out),
    }
    yield {"work": "`DecisionMap.plot`", "size": size, "seconds": time_call(decision_map.plot)}
    explorer, duration = run_timed(decision_map.explore, image=(28, 28))
    yield {
        "work": "`DecisionMap.explore`",
        "size": "all layers",
        "seconds": duration,
        "note": f"{len(explorer.html) / 1e6:.1f} MB",
    }


def bench_cnn_boundary_layer():
    import torch
    from torch import nn

    data = sample("mnist", 2000)
    X, y = data.X.to_numpy().reshape(-1, 1, 28, 28), data.y.to_numpy().astype(int)
    torch.manual_seed(0)
    first = [nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(8, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    module = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(module.parameters(), 3e-3)
    images, labels = torch.tensor(X, dtype=torch.float32), torch.tensor(y)
    for step in range(200):
        rows = slice(step % 32, None, 32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(images[rows]), labels[rows]).backward()
        optimizer.step()

    decision_map = pw.decision_map(module, X, y, resolution=100)
    bounds, duration = run_timed(decision_map.layer, "boundary")
    pixels = np.random.default_rng(0).choice(bounds.size, 100, replace=False)
    oracle = [
        deepfool.distance(module, x) for x in decision_map.backproject(decision_map.points[pixels])
    ]
    median, high = np.nanquantile(bounds.ravel()[pixels] / oracle, [0.5, 0.9])
    return {
        "work": "The `boundary` layer",
        "size": "a small CNN on MNIST, 100 x 100",
        "seconds": duration,
        "note": f"of DeepFool's distance at 100 pixels: median {median:.2f}, top tenth {high:.2f}",
    }


def bench_methods_by_sample_count():
    for rows in (1000, 10_000):
        X, y = make_classification(
            rows, 40, n_informative=20, n_classes=25, n_clusters_per_class=1, random_state=0
        )
        model = fit_classifier("logistic", X := X.astype(np.float32), y)
        for method in ("pca", "guided", "sdbm", "dbm", "deepview"):
            yield {
                "work": f"`decision_map`, {method}",
                "size": f"{rows:,} x 40, 25 classes, 500 x 500",
                "seconds": time_call(pw.decision_map, model, X, y, method),
            }


def bench_map_operations():
    for rows, side in [(2000, 160), (20_000, 500)]:
        X, y = make_classification(
            2 * rows, 60, n_informative=12, n_classes=6, n_clusters_per_class=1, random_state=3
        )
        (X, new), (y, labels) = np.split(X, 2), np.split(y, 2)
        decision_map = pw.decision_map(fit_classifier("logistic", X, y), X, y, resolution=side)
        explanation = pw.explain_groups(X, pw.fit_projection("pca", X), y)
        calls = {
            "window": [],
            "project": [new],
            "backproject": [decision_map.points],
            "quality": [new, labels],
            "through": [0],
            "along": ["x0"],
            "toward_boundary": [],
            "follow": [explanation],
            "local_dimension": [],
            "plot": [],
            "explore": [],
        }
        for name, arguments in calls.items():
            size = f"{rows:,} x 60, {side} x {side}"
            yield {
                "work": f"`DecisionMap.{name}`",
                "size": size,
                "seconds": time_call(getattr(decision_map, name), *arguments),
            }
