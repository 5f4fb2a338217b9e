"""The model receives its own copy of samples in the user's format, and is left unchanged."""

import copy
import datetime

import anndata
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import torch
import xgboost
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import planewise as pw
from planewise import parallel

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


def make_pca_map(model, X, y=None, **options):
    return pw.decision_map(model, X, y, "pca", 8, **options)


def make_network(*layers):
    torch.manual_seed(0)
    return nn.Sequential(*(layer() for layer in layers))


def make_mlp():
    return make_network(lambda: nn.Linear(4, 8), nn.Tanh, nn.Dropout, lambda: nn.Linear(8, 3))


class InputRecorder(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.formats, self.sizes = network, set(), set()

    def forward(self, X):
        output = self.network(X)
        self.formats.add((X.dtype, X.device.type))
        self.sizes.add(len(X))
        return output


@pytest.mark.parametrize("as_array", [True, False])
def test_scaler_without_copy_does_not_change_confidence_or_input(as_array):
    wine = pw.load_dataset("wine")
    X = wine.X.to_numpy(float) if as_array else wine.X.astype(float)
    original = X.copy()
    model = make_pipeline(StandardScaler(copy=False), LinearDiscriminantAnalysis())
    decision_map = make_pca_map(model.fit(X.copy(), wine.y), X, wine.y)
    assert np.allclose(decision_map.probabilities, model.predict_proba(X.copy()))
    assert decision_map.rows["confidence"].mean() > 0.99 and np.array_equal(X, original)
    expected = model.predict_proba(decision_map.backproject(decision_map.points)).max(axis=1)
    assert np.allclose(decision_map.confidence.ravel(), expected)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize("scaling", ["auto", "minmax"])
def test_uint8_images_reach_function_as_uint8(convert, scaling):
    X = convert(np.random.default_rng(0).integers(256, size=(40, 12, 12), dtype=np.uint8))
    formats = set()

    def predict(images):
        formats.add((type(images), images.dtype))
        return images[:, 0, :3] / 255 - 0.5

    decision_map = make_pca_map(predict, X, scaling=scaling)
    decision_map.through(3).quality(X[:9])
    assert formats == {(type(X), X.dtype)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float16, torch.float32])
def test_module_receives_dtype_and_device_of_tensor(dtype, device):
    X = torch.tensor(np.random.default_rng(0).integers(500, size=(60, 4)))
    if dtype == torch.int64:
        network = make_network(lambda: nn.Embedding(500, 2), nn.Flatten, lambda: nn.Linear(8, 3))
    else:
        X, network = (X / 100).to(dtype), make_mlp().to(dtype)
    X, module = X.to(device), InputRecorder(network.to(device)).eval()
    decision_map = pw.decision_map(module, X, resolution=8, feature_layer="input")
    decision_map = decision_map.window((-1, 2, -1, 2))
    expected = module(X).double().softmax(dim=1).detach().cpu()
    assert np.allclose(
        decision_map.probabilities, expected, atol=1e-2 if dtype.itemsize == 2 else 1e-6
    )
    decision_map.toward_boundary().through(0).explore(layers=[])
    assert decision_map.backproject([0.5, 0.5]).device == X.device
    assert module.formats == {(dtype, device)}


@requires_cuda
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, pd.DataFrame])
def test_cpu_samples_move_to_device_of_module(convert, two_classes):
    X, module = convert(two_classes[0]), make_mlp()
    expected = make_pca_map(module, X)
    decision_map = make_pca_map(copy.deepcopy(module).cuda(), X)
    assert np.allclose(decision_map.confidence, expected.confidence, atol=1e-4)
    assert np.allclose(
        decision_map.layer("boundary"), expected.layer("boundary"), 0.05, equal_nan=True
    )


@requires_cuda
def test_estimator_function_and_projection_accept_cuda_tensors(two_classes):
    X, y = two_classes
    model, tensor = LogisticRegression().fit(X, y), torch.tensor(X).cuda()
    decision_map = make_pca_map(model, tensor, torch.tensor(y).cuda())
    assert np.allclose(decision_map.probabilities, model.predict_proba(X))
    assert decision_map.compare(lambda samples: samples.cuda()[:, 0] - 3).flipped.mean() < 0.05
    encoder = make_network(lambda: nn.Linear(4, 2), nn.Tanh).cuda()
    explanation = pw.explain_groups(tensor, encoder, y, epsilon=0.1)
    assert np.allclose(explanation.embedding, encoder(tensor.float()).detach().cpu(), atol=1e-5)


def test_polars_schema_and_nan_are_preserved():
    rng = np.random.default_rng(0)
    levels = ["low", "medium", "high"]
    X = pl.DataFrame(
        {
            "level": pl.Series(rng.choice(levels, 120), dtype=pl.Enum(levels)),
            "nan": np.where(rng.random(120) < 0.2, np.nan, rng.random(120)).astype("f"),
            "null": [None if i % 7 == 0 else i / 3 for i in range(120)],
            "count": [None if i % 5 == 0 else i for i in range(120)],
            "flag": [None if i % 9 == 0 else i % 2 == 0 for i in range(120)],
            "text": pl.Series(rng.choice(["a", "b"], 120), dtype=pl.Categorical),
            "day": [datetime.date(2020, 1, 1 + i % 3) for i in range(120)],
        }
    )

    def predict(table):
        assert table.schema == X.schema
        assert table["nan"].null_count() == table["null"].is_nan().sum() == 0
        return (table["level"] >= "medium").to_numpy() * 0.8 + 0.1

    decision_map = pw.decision_map(predict, X, resolution=8).through(0)
    assert np.array_equal(decision_map.predictions, X["level"] >= "medium")
    assert np.array_equal(decision_map.with_rows(X[:, ::-1]).predictions, decision_map.predictions)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda m: lambda X: m.predict_proba(X)])
def test_xgboost_receives_sparse_matrix_of_anndata(wrap, two_classes):
    matrix, y = sparse.csr_matrix(np.maximum(two_classes[0] - [3, 0, 0, 0], 0)), two_classes[1]
    model = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(matrix, y)
    decision_map = make_pca_map(wrap(model), anndata.AnnData(matrix), y)
    assert np.allclose(decision_map.probabilities, model.predict_proba(matrix))
    assert not np.allclose(decision_map.probabilities, model.predict_proba(matrix.toarray()))
    synthetic = sparse.csr_matrix(decision_map.backproject(decision_map.points))
    assert np.allclose(decision_map.confidence.ravel(), model.predict_proba(synthetic).max(axis=1))


def test_renamed_column_is_rejected_for_lightgbm(two_classes):
    X, y = pd.DataFrame(two_classes[0], columns=["a b", "c", "d", "e"]), two_classes[1]
    model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(X, y)
    for wrapped in (model, model.booster_, model.predict_proba, make_pipeline(model)):
        assert np.array_equal(
            make_pca_map(wrapped, X.iloc[:, ::-1], y).predictions, model.predict(X)
        )
        with pytest.raises(pw.InputError, match="lacks the column 'a_b'"):
            make_pca_map(wrapped, X.iloc[:, ::-1].rename(columns={"a b": "z"}), y)


@pytest.mark.parametrize("method", ["guided", "pca"])
def test_worker_threads_inherit_sklearn_config(method, two_classes, monkeypatch):
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 2)
    X, y = pd.DataFrame(two_classes[0], columns=list("abcd")), two_classes[1]
    with sklearn.config_context(transform_output="pandas"):
        selector = make_column_transformer(("passthrough", ["a", "b"]))
        model = make_pipeline(StandardScaler(), selector, LogisticRegression()).fit(X, y)
        decision_map = pw.decision_map(model, X, y, method, 100)
        assert decision_map.quality(X, y).model_accuracy == model.score(X, y)


def test_batch_size_limits_every_call(two_classes):
    X, module = two_classes[0], InputRecorder(make_mlp())
    decision_map = make_pca_map(module, X, batch_size=7)
    decision_map.layer("boundary"), decision_map.quality(X)
    assert max(module.sizes) == 7
    module.sizes.clear()
    assert decision_map.compare(module, batch_size=5).flips.empty and max(module.sizes) == 5


class MergingLinear(nn.Linear):
    """Merges an update into its weight in eval mode, as LoRA layers do."""

    def __init__(self):
        super().__init__(4, 3)
        self.update, self.is_merged = nn.Parameter(torch.randn(3, 4)), False

    def train(self, mode=True):
        super().train(mode)
        if mode == self.is_merged:
            self.weight.data += self.update.data * (-1 if mode else 1)
            self.is_merged = not mode

    def forward(self, X):
        self.last_input = X
        return super().forward(X) + (0 if self.is_merged else X @ self.update.T)


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
def test_module_that_merges_weights_is_restored(wrap, two_classes):
    layer = make_network(MergingLinear)[0]
    weight, attributes = layer.weight.detach().clone(), set(vars(layer))
    make_pca_map(wrap(layer), two_classes[0]).layer("boundary")
    assert layer.training and not layer.is_merged and torch.equal(layer.weight, weight)
    assert set(vars(layer)) == attributes


def test_mixed_training_modes_are_restored(two_classes):
    module = make_mlp()
    module[1].eval()
    make_pca_map(module, two_classes[0])
    assert [part.training for part in module.modules()] == [True, True, False, True, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["frozen", "static export", "dynamic export", "function"])
def test_compiled_module_or_function_gives_same_map(kind, two_classes):
    X, module = torch.tensor(two_classes[0]).float(), make_mlp().eval()
    if kind == "frozen":
        model = torch.jit.freeze(torch.jit.script(module))
    elif kind == "function":
        model = module.forward  # Returns a tensor that requires gradients.
    else:
        shapes = [{0: torch.export.Dim.DYNAMIC}] if kind == "dynamic export" else None
        model = torch.export.export(module, (X[:16],), dynamic_shapes=shapes).module()
    expected = make_pca_map(module, X).confidence
    assert np.allclose(make_pca_map(model, X).confidence, expected, atol=1e-6)


def test_gradients_and_training_work_under_inference_mode(two_classes):
    X, module = two_classes[0], make_mlp()
    expected = make_pca_map(module, X).layer("boundary")
    with torch.inference_mode():
        assert np.array_equal(make_pca_map(module, X).layer("boundary"), expected, equal_nan=True)
        assert make_pca_map(module, X, inverse="nninv").misdrawn.mean() < 0.5


class StatefulEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.utils.weight_norm(nn.Linear(4, 2))

    def forward(self, X):
        embedding = torch.tanh(self.linear(X) / 9)
        self.kl = embedding.square().sum()
        return {"reconstruction": X, "embedding": embedding, "kl": self.kl}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_stateful_encoder_with_dict_output_is_a_projection(two_classes):
    X, encoder = two_classes[0], make_network(StatefulEncoder)[0]
    expected, kl = encoder(torch.tensor(X).float())["embedding"].detach(), encoder.kl
    explanation = pw.explain_groups(X, encoder, two_classes[1], epsilon=0.1)
    assert np.allclose(explanation.embedding, expected) and encoder.kl is kl and encoder.training


def test_labels_follow_index_and_masked_values_are_missing(two_classes):
    X, y = two_classes
    table = pd.DataFrame(X, index=[f"id{i}" for i in range(120)])
    labels = pd.Series(y, table.index).sample(frac=1, random_state=0)
    decision_map = make_pca_map(LogisticRegression().fit(X, y), table, labels)
    assert np.array_equal(decision_map.y, y)
    assert np.array_equal(decision_map.with_rows(table, labels).y, y)
    masked = np.ma.masked_equal(np.where(X > 7, -9999, X), -9999)
    expected = make_pca_map(lambda samples: np.isnan(samples[:, 0]), masked).predictions
    assert np.array_equal(expected, X[:, 0] > 7)


def test_projection_function_receives_tensor_if_it_rejects_arrays(two_classes):
    X, encoder = torch.tensor(two_classes[0]).float(), make_network(lambda: nn.Linear(4, 2))
    explanation = pw.explain_groups(X, encoder.forward, two_classes[1], epsilon=0.1)
    assert np.allclose(explanation.embedding, encoder(X).detach(), atol=1e-4)
