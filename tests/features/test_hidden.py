import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import planewise as pw

LABELS = torch.arange(90) % 3
IMAGES = torch.rand(90, 3, 28, 28, generator=torch.Generator().manual_seed(0))
IMAGES[torch.arange(90), LABELS] += torch.linspace(0.1, 1, 90)[:, None, None]
DATASET = TensorDataset(IMAGES, LABELS)
WORDS = ["good", "fine", "bad", "poor", "film", "plot", "very", "long"]
TEXTS = [" ".join(np.random.default_rng(i).choice(WORDS, 4 + i % 5)) for i in range(60)]
SENTIMENTS = np.array([text.count("good") > text.count("bad") for text in TEXTS], int)


class ConvNet(nn.Module):
    """Has a residual block, an in-place activation, a reused module and dropout."""

    def __init__(self, width=8):
        super().__init__()
        self.stem, self.relu = nn.Conv2d(3, width, 7, 7), nn.ReLU(inplace=True)
        self.branch = nn.Sequential(nn.Conv2d(width, width, 1), nn.BatchNorm2d(width))
        self.pool, self.dropout = nn.AdaptiveAvgPool2d(1), nn.Dropout()
        self.fc, self.sample_count = nn.Linear(width, 3), [0]

    def embed(self, x):
        self.sample_count[0] += len(x)
        x = self.relu(self.stem(x))
        return self.pool(self.relu(x + self.branch(x))).flatten(1)

    def forward(self, x):
        return self.fc(self.dropout(self.embed(x)))


class FunctionalNet(ConvNet):
    def forward(self, x):
        features = self.embed(x)
        return features, functional.log_softmax(self.fc(features.squeeze()) / 2, dim=-1)


def fit_head(linear, features, labels):
    """Set `linear` to a logistic regression of `labels` on standardized `features`."""
    features = np.asarray(features, float)
    mean, scale = features.mean(axis=0), features.std(axis=0).max()
    model = LogisticRegression().fit((features - mean) / scale, labels)
    weight = np.vstack([np.zeros_like(model.coef_), model.coef_])[-linear.out_features :] / scale
    bias = np.append(0, model.intercept_)[-linear.out_features :] - weight @ mean
    linear.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})


def make_network(cls=ConvNet, seed=0, width=8, labels=LABELS):
    torch.manual_seed(seed)
    network = cls(width).eval()
    fit_head(network.fc, network.embed(IMAGES).detach(), labels)
    return network


def make_map(model, X, y=None, method="pca", **options):
    return pw.decision_map(model, X, y, method, 12, **options)


def predict_proba(model, *args, **kwargs):
    with torch.no_grad():
        output = model.eval()(*args, **kwargs)
    output = output[1] if isinstance(output, tuple) else getattr(output, "logits", output)
    return output.float().softmax(1).cpu().numpy()


@pytest.fixture(scope="module")
def network():
    return make_network()


@pytest.mark.parametrize(
    "make_source",
    [
        lambda: DATASET,
        lambda: list(DATASET),
        lambda: DataLoader(DATASET, 16, shuffle=True, drop_last=True),
        lambda: DataLoader(DATASET, 1),
        lambda: DataLoader([{"image": x, "label": y} for x, y in DATASET], 7),
        lambda: zip(IMAGES.split(20), LABELS.split(20), strict=True),
    ],
)
@pytest.mark.parametrize("layer", ["auto", "input"])
def test_sources_give_samples_and_labels_in_dataset_order(network, make_source, layer):
    decision_map = make_map(network, make_source(), feature_layer=layer, refine=False)
    assert decision_map.feature_layer == {"auto": "penultimate"}.get(layer, layer)
    np.testing.assert_array_equal(decision_map.y, LABELS)
    np.testing.assert_allclose(
        decision_map.probabilities, predict_proba(network, IMAGES), atol=1e-4
    )
    np.testing.assert_array_equal(decision_map.with_rows(make_source()).y, LABELS)


def test_sampler_selects_samples_and_fixed_order_is_kept(network):
    rows = [50, 3, 20, 8, 70, 1, 33]
    for sampler, expected in [(rows, rows), (SubsetRandomSampler(rows), sorted(rows))]:
        decision_map = make_map(network, DataLoader(DATASET, 4, sampler=sampler))
        np.testing.assert_allclose(decision_map.X, make_map(network, IMAGES[expected]).X, atol=1e-5)


def test_map_costs_one_pass_and_leaves_network_and_random_state_unchanged():
    network, images = make_network().train(), IMAGES.clone()
    state, random_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    network.sample_count[0] = 0
    loader = DataLoader(TensorDataset(images, LABELS), 16, shuffle=True)
    decision_map = pw.decision_map(network, loader, resolution=30)
    decision_map.layer("boundary")
    assert network.sample_count[0] == len(images) + 1
    assert decision_map.samples.previews.shape == (90, 28, 28, 3)
    assert torch.equal(torch.get_rng_state(), random_state) and torch.equal(images, IMAGES)
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)
    for module in network.modules():
        assert module.training and not module._forward_hooks and not module._forward_pre_hooks


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_module_has_only_input_space(network):
    traced = torch.jit.trace(network, IMAGES[:2])
    assert make_map(traced, IMAGES).feature_layer == "input"
    with pytest.raises(pw.InputError, match="TorchScript"):
        make_map(traced, IMAGES, feature_layer="pool")


def test_compiled_module_is_mapped_without_compilation(network):
    decision_map = make_map(torch.compile(network), IMAGES, feature_layer="_orig_mod.pool")
    np.testing.assert_array_equal(decision_map.X, make_map(network, IMAGES).X)


def test_small_samples_are_mapped_in_input_space(network):
    decision_map = make_map(network, TensorDataset(IMAGES[:, :, :21, :21]))
    assert decision_map.feature_layer == "input"
    assert decision_map.backproject([0, 0]).shape == (1, 3, 21, 21)


@pytest.mark.parametrize("cls", [ConvNet, FunctionalNet])
@pytest.mark.parametrize("layer", ["penultimate", "pool", "relu", "stem"])
def test_pixels_equal_rest_of_network(cls, layer):
    network = make_network(cls)
    decision_map = make_map(network, IMAGES, LABELS, feature_layer=layer)
    values = torch.tensor(decision_map.backproject(decision_map.points))
    if layer in ("relu", "stem"):
        values = values.reshape(-1, 8, 4, 4)
        if layer == "stem":
            values = (values.relu() + network.branch(values.relu())).relu()
        values = values.mean((2, 3))
    expected = (network.fc(values) / (1 + (cls is FunctionalNet))).softmax(1).detach().numpy()
    np.testing.assert_allclose(decision_map.confidence.ravel(), expected.max(axis=1), atol=1e-4)
    np.testing.assert_allclose(
        decision_map.probabilities, predict_proba(network, IMAGES), atol=1e-4
    )


@pytest.mark.parametrize("batch_size", [1, 32])
def test_skip_connection_is_refused_with_layers_that_work(network, batch_size):
    with pytest.raises(pw.InputError, match="skip connection") as error:
        make_map(network, IMAGES, feature_layer=network.branch[0], batch_size=batch_size)
    names = str(error.value).split("work: ")[1].strip("'.").split("', '")
    assert {"penultimate", "pool"} <= set(names)
    assert all(make_map(network, IMAGES, feature_layer=name) for name in names)
    assert not any(module._forward_hooks for module in network.modules())


@pytest.mark.parametrize("method", ["guided", "dbm", "sdbm", "deepview", "pca"])
def test_methods_score_and_save_hidden_layer(network, method, tmp_path):
    held_out = DataLoader(Subset(DATASET, range(1, 90, 2)), 8, shuffle=True)
    decision_map = pw.decision_map(network, IMAGES[::2], LABELS[::2], method, 30)
    quality = decision_map.quality(held_out)
    assert quality.data_consistency > 0.8 and quality.model_accuracy > 0.8
    pw.save_result(decision_map, tmp_path / "map")
    assert pw.load_result(tmp_path / "map").quality(held_out).accuracy == quality.accuracy


def test_single_sample_is_projected_and_reached(network):
    decision_map = make_map(network, IMAGES.double().numpy())
    point = decision_map.project(IMAGES[3])
    np.testing.assert_allclose(point, decision_map.embedding[[3]], atol=1e-4)
    reached = decision_map.through(IMAGES[3]).backproject(point)
    np.testing.assert_allclose(reached, decision_map.X[[3]], atol=1e-4)


@pytest.mark.parametrize("width", [8, 12])
def test_compare_gives_each_network_its_own_features(network, width):
    other = make_network(seed=1, width=width, labels=LABELS.where(torch.arange(90) > 50, 0))
    expected = predict_proba(network, IMAGES).argmax(1) != predict_proba(other, IMAGES).argmax(1)
    decision_map = make_map(network, DataLoader(DATASET, 16, shuffle=True))
    comparison = decision_map.compare(other)
    assert expected.any()
    np.testing.assert_array_equal(comparison.flipped, expected)
    np.testing.assert_array_equal(comparison.with_rows(IMAGES[:40]).flipped, expected[:40])
    estimated = comparison.other.space.classifier.predict(decision_map.X).class_indices
    assert np.mean(estimated != comparison.other.predictions) < expected.mean() / 2
    assert comparison.disagreement.any()
    assert not decision_map.compare(copy.deepcopy(network)).disagreement.any()

    assert len(pickle.dumps(decision_map)) < IMAGES.nbytes / 2
    restored = pickle.loads(pickle.dumps(decision_map))
    with pytest.raises(pw.InputError, match="with_rows"):
        restored.compare(other)
    np.testing.assert_array_equal(restored.with_rows(IMAGES).compare(other).flipped, expected)


def test_compare_is_exact_at_pixels_for_shared_features(network):
    other = make_network(labels=LABELS.roll(1).where(torch.arange(90) < 30, LABELS))
    decision_map = make_map(network, IMAGES)
    logits = other.fc(torch.tensor(decision_map.backproject(decision_map.points)))
    confidence = decision_map.compare(other).other.confidence.ravel()
    np.testing.assert_allclose(confidence, logits.softmax(1).amax(1).detach(), atol=1e-5)


def test_compare_refuses_changed_samples(network):
    images = IMAGES.clone()
    decision_map = make_map(network, images)
    images.copy_(images.flip(0))
    with pytest.raises(pw.InputError, match="changed"):
        decision_map.compare(network)


def test_extract_features_returns_layers_from_one_pass(network):
    network.sample_count[0] = 0
    loader = DataLoader(DATASET, 16, shuffle=True)
    features = pw.extract_features(network, loader, ["input", network.stem, "penultimate"])
    assert network.sample_count[0] == len(IMAGES) + 1
    with torch.no_grad():
        stem = network.stem(IMAGES)
        expected = {"input": IMAGES, "stem": stem, "penultimate": network.embed(IMAGES)}
    assert list(features) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(features[name], values.flatten(1), atol=1e-5)
    pooled = pw.extract_features(network, IMAGES, "stem", pooling="mean")["stem"]
    np.testing.assert_allclose(pooled, stem.mean((2, 3)), atol=1e-5)


@given(st.integers(1, 20), st.integers(1, 9), st.booleans(), st.booleans())
def test_features_do_not_depend_on_batching(network, count, batch_size, shuffle, drop_last):
    loader = DataLoader(Subset(DATASET, range(count)), batch_size, shuffle, drop_last=drop_last)
    actual = pw.extract_features(network, loader)["penultimate"]
    np.testing.assert_allclose(actual, network.embed(IMAGES[:count]).detach(), atol=1e-5)


class BagOfWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(len(WORDS), 2)

    def forward(self, texts):
        return self.fc(torch.tensor([[float(text.count(w)) for w in WORDS] for text in texts]))


@pytest.mark.parametrize("kind", ["module", "pipeline", "column pipeline"])
def test_models_that_take_texts_are_mapped(kind):
    table = pd.DataFrame({"text": TEXTS}, index=np.arange(60)[::-1] + 100)
    if kind == "module":
        model = BagOfWords()
        expected = predict_proba(model, TEXTS)
    else:
        first, X = TfidfVectorizer(), TEXTS
        if kind == "column pipeline":
            first, X = make_column_transformer((first, "text")), table
        model = make_pipeline(first, LogisticRegression()).fit(X, SENTIMENTS)
        expected = model.predict_proba(X)
    for X in [table] if kind == "column pipeline" else [TEXTS, table["text"], table]:
        decision_map = make_map(model, X)
        np.testing.assert_allclose(decision_map.probabilities, expected, atol=1e-5)
        assert decision_map.samples.previews.tolist() == TEXTS
    assert decision_map.rows.index.equals(table.index)
    np.testing.assert_allclose(decision_map.project(TEXTS[1]), decision_map.embedding[[1]], 1e-3)
    assert not decision_map.compare(model).flipped.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_layer": "poool"}, "closest is 'pool'"),
        ({"feature_layer": nn.ReLU()}, "not a submodule"),
        ({"model": LogisticRegression(), "feature_layer": "pool"}, "requires a torch module"),
        ({"model": len, "X": TEXTS}, "samples=texts"),
        ({"model": len, "X": pd.DataFrame({"text": TEXTS})}, "samples=texts"),
        ({"X": TEXTS}, "tokenizer"),
        ({"X": [*TEXTS, None]}, "no text in row 60"),
        ({"X": {"input_ids": [[1, 2], [3]]}}, "padding=True"),
        ({"X": [IMAGES[0], IMAGES[1, :, :14]]}, "collate_fn"),
        ({"X": iter([])}, "no samples"),
        ({"y": [0, 1]}, "90 rows, but y has 2"),
    ],
)
def test_invalid_arguments_raise(network, options, message):
    with pytest.raises(pw.InputError, match=message):
        make_map(**{"model": network, "X": IMAGES} | options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layer", ["penultimate", "stem"])
def test_network_and_samples_may_be_on_different_devices(network, dtype, layer):
    on_gpu, expected = copy.deepcopy(network).to("cuda", dtype), predict_proba(network, IMAGES)
    for model, X in [(on_gpu, IMAGES), (on_gpu, IMAGES.cuda()), (network, IMAGES.cuda())]:
        decision_map = make_map(model, X, LABELS.cuda(), "guided", feature_layer=layer)
        np.testing.assert_allclose(decision_map.probabilities, expected, atol=0.05)
        assert np.isfinite(decision_map.layer("boundary")).any()


@pytest.mark.parametrize("layer", ["auto", "global_pool", "layer3"])
def test_timm_resnet_is_mapped(layer):
    resnet = pytest.importorskip("timm.models.resnet")
    torch.manual_seed(0)
    model = resnet.ResNet(resnet.BasicBlock, (1, 1, 1, 1), 3, channels=(8, 8, 8, 8))
    decision_map = make_map(model, IMAGES, feature_layer=layer)
    np.testing.assert_allclose(decision_map.probabilities, predict_proba(model, IMAGES), atol=1e-5)


@pytest.mark.parametrize("layer", ["auto", "vit.layernorm", "vit"])
def test_vision_transformer_is_mapped(layer):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 28, "patch_size": 14}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = transformers.ViTForImageClassification(config)
    decision_map = make_map(model, {"pixel_values": IMAGES}, feature_layer=layer)
    np.testing.assert_allclose(decision_map.probabilities, predict_proba(model, IMAGES), atol=1e-5)
    assert decision_map.samples.previews.shape == (90, 28, 28, 3)


@pytest.fixture(scope="module")
def tokenizer():
    transformers = pytest.importorskip("transformers")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "go", "##od", *WORDS[1:]]
    return transformers.BertTokenizer({token: index for index, token in enumerate(tokens)})


def make_text_model(name):
    import transformers

    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=16, n_layers=1, n_heads=2, dim=8, hidden_dim=8
    )
    if name == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=16, n_embd=8, n_layer=1, n_head=2, pad_token_id=0
        )
    config.initializer_range, config.id2label = 0.5, {0: "positive", 1: "negative"}
    return transformers.AutoModelForSequenceClassification.from_config(config)


@pytest.mark.parametrize(
    ("name", "layer"), [("distilbert", "auto"), ("distilbert", "pre_classifier"), ("gpt2", "auto")]
)
def test_text_classifier_is_mapped_from_tokens(tokenizer, name, layer):
    model, tokens = make_text_model(name), tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = predict_proba(model, **tokens)
    y = np.array(["positive", "negative"])[expected.argmax(axis=1)]
    decision_map = make_map(model, tokens, y, feature_layer=layer)
    np.testing.assert_allclose(decision_map.probabilities, expected, atol=1e-5)
    assert decision_map.samples.previews.tolist() == TEXTS
    np.testing.assert_array_equal(decision_map.predictions, y)
    items = [tokenizer(text) for text in TEXTS]
    loader = DataLoader(
        items, 7, shuffle=True, collate_fn=lambda x: tokenizer.pad(x, return_tensors="pt")
    )
    np.testing.assert_allclose(decision_map.with_rows(loader).X, decision_map.X, atol=1e-4)


def test_probe_on_sentence_embeddings_shows_sentences(tokenizer):
    encoder = make_text_model("distilbert").distilbert.eval()
    tokens = tokenizer(TEXTS, padding=True, return_tensors="pt")
    [embeddings] = pw.extract_features(encoder, tokens, "transformer", pooling="mean").values()
    unpadded = encoder(**tokenizer(TEXTS[:1], return_tensors="pt")).last_hidden_state
    np.testing.assert_allclose(embeddings[:1], unpadded.mean(1).detach(), atol=1e-5)
    probe = LogisticRegression().fit(embeddings, SENTIMENTS)
    decision_map = make_map(probe, embeddings, SENTIMENTS, samples=TEXTS)
    assert decision_map.samples.previews.tolist() == TEXTS
