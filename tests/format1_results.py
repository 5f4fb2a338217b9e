"""Results of every kind, for the files of format 1 in `tests/storage/format1`.

To write those files, run this module in `tests/` with the library of release 0.2.0 on the path:
`python -c "import format1_results; format1_results.write_results()"`.
"""

import pickle
from pathlib import Path

import joblib
import numpy as np
from scipy import sparse
from scipy.special import softmax

import planewise as pw

DIRECTORY = Path(__file__).parent / "storage" / "format1"
PROJECTION_NAMES = ("pca", "tsvd", "spca", "kpca", "isomap", "lle", "vae", "umap")
RESOLUTION = 16


def load_inputs():
    """Return 45 samples of Iris in each input type, and their labels."""
    import anndata
    import polars

    iris = pw.load_dataset("iris")
    indices = np.arange(0, 150, 10 / 3).astype(int)
    frame = iris.X.iloc[indices].set_axis(["a", "b", "c", "d"], axis=1).reset_index(drop=True)
    frame += np.random.default_rng(0).normal(0, 0.02, frame.shape)
    mixed = frame.assign(site=["north", "south", "west"] * 15, grade=[1, 2, 99, 2, 1] * 9)
    mixed.loc[::9, "b"] = np.nan
    array = frame.to_numpy()
    inputs = {
        "frame": frame,
        "mixed": mixed,
        "array": array,
        "images": array.reshape(-1, 1, 2, 2).astype(np.float32),
        "polars": polars.from_pandas(frame),
        "sparse": sparse.csr_matrix(array),
        "anndata": anndata.AnnData(frame.rename(index=str)),
    }
    return inputs, iris.y.to_numpy(object)[indices].astype(str)


def compute_logits(X):
    return -((np.asarray(X)[:, [2]] - [1.5, 4.3, 5.6]) ** 2)


def compute_probabilities(X):
    return softmax(compute_logits(X), axis=1)


def compute_named_outputs(X):
    return {"features": np.asarray(X), "logits": compute_logits(X)}


def project_nonlinearly(X):
    return np.sqrt(np.abs(np.asarray(X)[:, 2:]))


def fit_own_method(model, X, y, random_state):
    projection = pw.fit_projection("pca", X)
    return projection, pw.fit_inverse("kernel", projection.embedding, X, random_state)


def build_module(output_count):
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, output_count)]
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)


def build_maps(inputs, y):
    """Yield the name, the input type and the map, for each method and each kind of model."""
    import lightgbm
    from sklearn.compose import make_column_transformer
    from sklearn.decomposition import PCA
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.svm import SVC, LinearSVC

    def fit_map(model, input_type, method="pca", labels=y, **settings):
        X = inputs[input_type]
        return input_type, pw.decision_map(model, X, labels, method, RESOLUTION, **settings)

    frame, array, mixed = inputs["frame"], inputs["array"], inputs["mixed"]
    logistic = LogisticRegression(max_iter=500).fit(frame, y)
    for method in ("guided", "dbm", "sdbm", "deepview", "pca"):
        yield method, *fit_map(logistic, "frame", method)
    yield "deepview-kernel", *fit_map(logistic, "frame", "deepview", inverse="kernel")
    yield "named-pair", *fit_map(logistic, "frame", projection="isomap", inverse="linear")
    pca = PCA(2).fit(frame)
    yield "own-pair", *fit_map(logistic, "frame", projection=pca, inverse=pca)
    yield "own-method", *fit_map(logistic, "frame", fit_own_method)
    yield "coordinates", *fit_map(logistic, "frame", projection=array[:, 2:], inverse="linear")
    yield "refined", *fit_map(logistic, "frame", scaling="minmax", refine=True, labels=None)

    forest = RandomForestClassifier(3, random_state=0).fit(array, y)
    yield "forest", *fit_map(forest, "array", "guided")
    yield "forest-on-frame", *fit_map(forest, "frame")
    yield "logistic-on-array", *fit_map(logistic, "array")
    yield "svm", *fit_map(SVC().fit(frame, y), "frame")
    yield "svm-ovo", *fit_map(SVC(decision_function_shape="ovo").fit(frame, y), "frame")
    is_setosa = y == "setosa"
    yield "binary", *fit_map(LinearSVC().fit(frame, is_setosa), "frame", labels=is_setosa)
    yield "polars", *fit_map(logistic, "polars")
    yield "anndata", *fit_map(logistic, "anndata")
    yield "sparse", *fit_map(LogisticRegression(max_iter=500).fit(inputs["sparse"], y), "sparse")
    yield "module", *fit_map(build_module(3), "images")
    yield "module-on-frame", *fit_map(build_module(3), "frame")
    for function in (compute_logits, compute_probabilities, compute_named_outputs):
        yield function.__name__.replace("compute_", "function-"), *fit_map(function, "frame")
    boosted = lightgbm.LGBMClassifier(n_estimators=3, min_child_samples=3, verbose=-1).fit(frame, y)
    yield "lightgbm", *fit_map(boosted, "frame")
    yield "booster", *fit_map(boosted.booster_, "frame")

    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["site"]), remainder=SimpleImputer()
    )
    pipeline = make_pipeline(encoder, LogisticRegression(max_iter=2000)).fit(mixed, y)
    _, base = fit_map(pipeline, "mixed")
    yield "pipeline", "mixed", base
    yield "through", "mixed", base.through(mixed.iloc[[1]].assign(site="east"))
    yield "along", "mixed", base.along("c", 0.5)
    yield "toward-boundary", "mixed", base.toward_boundary()
    compared = fit_map(logistic, "frame")[1].with_rows(frame[::2], y[::2]).compare(forest)
    assert compared.other and compared.extrapolation.size and compared.misdrawn.size  # cached
    yield "compared", "frame", compared


def build_explanations(inputs, y, projections):
    """Yield the name, the input type and the explanation, for each kind of projection."""
    from sklearn.decomposition import KernelPCA
    from sklearn.manifold import Isomap, LocallyLinearEmbedding
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import PowerTransformer, StandardScaler

    frame, array = inputs["frame"], inputs["array"]
    projections = projections | {
        "pipeline-isomap": make_pipeline(StandardScaler(), Isomap(n_neighbors=16)).fit(frame),
        "pipeline-rbf": make_pipeline(PowerTransformer(), KernelPCA(2, kernel="rbf")).fit(frame),
        "own-lle": LocallyLinearEmbedding(n_neighbors=16).fit(frame),
        "function": project_nonlinearly,
        "module": build_module(2),
        "linear-surrogate": array[:, 2:],
        "network-surrogate": np.sin(0.9 * array[:, 2:]),
        "rescaled": projections["isomap"].projector_.rescaled(2.0),
    }
    for name, projection in projections.items():
        yield name, "frame", pw.explain_groups(frame, projection, y, k=1)
    pca = projections["pca"]
    yield "stretch", "frame", pw.explain_groups(frame, pca, y, k=2, stretch=True)
    yield "auto", "array", pw.explain_groups(array, pca, y, k="auto")
    yield "transitive", "polars", pw.explain_groups(inputs["polars"], pca, y, solver="transitive")
    yield "text", "mixed", pw.explain_groups(inputs["mixed"], array[:, 2:], y, k=2)


def build_results(inputs, y):
    """Yield the file stem, the input type and the result."""
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    frame = inputs["frame"]
    for name, input_type, result in build_maps(inputs, y):
        yield f"map-{name}", input_type, result
    settings = {"vae": {"steps": 30}}
    projections = {
        name: pw.fit_projection(name, frame, **settings.get(name, {})) for name in PROJECTION_NAMES
    }
    for name, projection in projections.items():
        yield f"projection-{name}", "frame", projection
    yield (
        "projection-pipeline",
        "frame",
        make_pipeline(StandardScaler(), pw.Projection()).fit(frame),
    )
    for name, input_type, result in build_explanations(inputs, y, projections):
        yield f"explanation-{name}", input_type, result


def compute_outputs(stem, result, X, y):
    """Return the stored values of `result`, and values that it has to compute again."""
    if stem.startswith("projection"):
        outputs = {"points": result.transform(X)}
        if isinstance(result, pw.Projection):
            outputs |= {"embedding": result.embedding, "jacobian": result.jacobian(X)}
    elif stem.startswith("explanation"):
        pair = "setosa", "virginica"
        outputs = {
            "amounts": result.between(*pair),
            "correctness": result.correctness,
            "changes": result.changes[["amount", "difference"]],
            "points": result.transform(X),
            "translated": result.transform(result.apply(X, *pair)),
            "scores": result.score(X, y)[["correctness", "coverage"]],
        }
    else:
        repainted = result.window(resolution=11)
        outputs = {
            "labels": result.labels,
            "confidence": result.confidence,
            "samples": result.rows[["x", "y", "confidence", "margin"]],
            "predictions": result.rows["prediction"],
            "repainted labels": repainted.labels,
            "repainted confidence": repainted.confidence,
            "distance": repainted.layer("distance"),
            "misdrawn": result.misdrawn,
        }
        if stem != "map-coordinates":
            outputs["new samples"] = result.with_rows(X).rows[["x", "y", "confidence"]]
            outputs["round trip"] = result.project(result.backproject(repainted.points[::7]))
        if stem == "map-compared":
            outputs["disagreement"] = repainted.disagreement
    return {name: np.asarray(value) for name, value in outputs.items()}


def write_results():
    """Write each result, as a compressed joblib dump, and the outputs that it gives."""
    assert pw.__version__ == "0.2.0" and not hasattr(pw, "save_result")
    inputs, y = load_inputs()
    expected = {}
    for stem, input_type, result in build_results(inputs, y):
        joblib.dump(result, DIRECTORY / f"{stem}.joblib", compress=("xz", 3))
        if stem.endswith("-pca"):
            joblib.dump(result, DIRECTORY / f"{stem}.uncompressed")
            (DIRECTORY / f"{stem}.pickle").write_bytes(pickle.dumps(result))
        expected[stem] = input_type, compute_outputs(stem, result, inputs[input_type], y)
    joblib.dump(expected, DIRECTORY.parent / "format1-outputs.joblib", compress=("xz", 3))
