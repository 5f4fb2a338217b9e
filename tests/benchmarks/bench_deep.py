import resource
import sys
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

import planewise as pw
from benchmarks.timing import run_timed, time_call
from oracles.samples import sample
from planewise.networks import decoders, training

BATCH_SIZE = 32
HELD_OUT_COUNT = 500


def load_images(rows):
    """Return rows of Fashion-MNIST as normalized RGB images of 224 px, and their labels."""
    data = pw.load_dataset("fashion")
    rows = np.random.default_rng(0).permutation(len(data.X))[rows % len(data.X)]
    small = torch.tensor(data.X.to_numpy(np.float32)[rows]).reshape(-1, 1, 28, 28)
    images = torch.nn.functional.interpolate((small / 255 - 0.45) / 0.23, 224, mode="bilinear")
    return images.repeat(1, 3, 1, 1), data.y.to_numpy()[rows]


def fit_head(features, y, output_count=None):
    """Return a logistic regression as a linear layer. Further outputs are never predicted."""
    model = LogisticRegression(max_iter=300).fit(features, y)
    head = torch.nn.Linear(features.shape[1], output_count or len(model.classes_))
    with torch.no_grad():
        head.bias[:] = -20
        head.weight[: len(model.coef_)] = torch.tensor(model.coef_)
        head.bias[: len(model.coef_)] = torch.tensor(model.intercept_)
    return head


def get_peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


@torch.no_grad()
def run_forward_pass(network, images, device):
    return torch.cat([network(batch.to(device)).cpu() for batch in images.split(BATCH_SIZE)])


def map_plot_and_explore(network, images, y):
    decision_map = pw.decision_map(network, images, y)
    with tempfile.TemporaryDirectory() as directory:
        decision_map.plot().figure.savefig(Path(directory, "map.png"))
        decision_map.explore().save(Path(directory, "map.html"))
    plt.close("all")
    return decision_map


def measure_resnet(image_count, device, pretrained=True, held_out_count=HELD_OUT_COUNT):
    import timm

    network = timm.create_model("resnet18.a1_in1k", pretrained, num_classes=0).eval().to(device)
    images, y = load_images(np.arange(image_count))
    run_forward_pass(network, images[:BATCH_SIZE], device)
    features, pass_seconds = run_timed(run_forward_pass, network, images, device)
    network.fc, pass_memory = fit_head(features.numpy(), y).to(device), get_peak_gigabytes()
    decision_map, duration = run_timed(map_plot_and_explore, network, images, y)
    note = f"{duration / pass_seconds:.2f} passes, {get_peak_gigabytes() - pass_memory:.2f} GB more"
    if held_out_count:
        del images
        quality = decision_map.quality(*load_images(-1 - np.arange(held_out_count)))
        note += f"; held-out consistency {quality.data_consistency:.3f}"
        note += f", margin rank {quality.margin_rank:.3f}"
    return {
        "work": f"`decision_map`, `plot` and `explore` of ResNet-18, {device}",
        "size": f"{image_count:,} images of 224 px",
        "seconds": duration,
        "peer": "one forward pass",
        "peer_seconds": pass_seconds,
        "note": note,
    }


def bench_resnet_on_cpu():
    """Download the pretrained weights, and map 2,000 images."""
    return measure_resnet(2000, "cpu")


def bench_resnet_on_gpu():
    """Time random weights. The images repeat, so none is held out."""
    if torch.cuda.is_available():
        yield measure_resnet(10_000, "cuda", pretrained=False, held_out_count=0)


def bench_training_on_gpu():
    """Compare each network's training on CUDA with the same machine's CPU, after a warm-up."""
    if not torch.cuda.is_available():
        return
    for name, epochs in (("iris", 150), ("mnist", 10)):
        data = sample(name, 5000)
        X, y = data.X.to_numpy(), np.unique(data.y, return_inverse=True)[1]
        embedding = PCA(2, whiten=True, random_state=0).fit_transform(X)
        fits = {
            "NNInv": partial(decoders.fit_nninv, embedding, X),
            "The large NNInv": partial(decoders.fit_large_nninv, embedding, X, epochs=epochs),
            "SSNP": partial(decoders.fit_ssnp, X, y),
            "The surrogate": partial(training.fit_regressor, X, embedding),
        }
        for work, fit in fits.items():
            fit(device="cuda")
            yield {
                "work": f"{work}, cuda",
                "size": f"{name}, {len(X):,} x {X.shape[1]}",
                "seconds": time_call(fit, device="cuda"),
                "peer": "the CPU",
                "peer_seconds": time_call(fit),
            }


def bench_unused_outputs():
    rng, y = np.random.default_rng(0), np.arange(2000) % 12
    features = np.maximum(rng.normal(size=(2000, 512)) + rng.normal(0, 0.2, (12, 512))[y], 0)
    features = torch.tensor(features, dtype=torch.float32)
    narrow, wide = (fit_head(features.numpy(), y, count) for count in (12, 1000))
    pw.decision_map(narrow, features[:100], y[:100], resolution=20)
    return {
        "work": "`decision_map` of a head with 1,000 outputs, of which 12 occur",
        "size": "2,000 x 512",
        "seconds": time_call(pw.decision_map, wide, features, y),
        "peer": "12 outputs",
        "peer_seconds": time_call(pw.decision_map, narrow, features, y),
    }
