"""Networks that decode the plane to data (Espadoto et al.).

NNInv learns the inverse of any projection. SSNP learns a projection and its inverse together.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from planewise.networks import training
from planewise.networks.numpy_network import NumpyNetwork
from planewise.networks.training import build_mlp, isolate_training, to_tensor

NNINV_WIDTHS = (128, 128, 256, 256)
LARGE_WIDTHS = (2048, 2048, 2048, 2048)
NNINV_BATCH_SIZE = 128
N_EPOCHS_NO_CHANGE = 5

SSNP_WIDTHS = (512, 128, 32)  # Of the encoder, which the decoder mirrors.
BOTTLENECK_PENALTY = 0.5
SSNP_EPOCHS, SSNP_BATCH_SIZE = 10, 32
SSNP_MIN_STEPS, SSNP_MAX_STEPS = 600, 4000  # A small table needs more epochs.


@isolate_training()
def fit_nninv(
    embedding: np.ndarray,
    X: np.ndarray,
    random_state: int = 0,
    device: str = "cpu",
    epochs: int = 50,
) -> NumpyNetwork:
    """Minimize |sigmoid(network(p)) - x|² over the samples x, in [0, 1], and their points p.

    The network is smaller than its authors', and trains for fewer steps. A centered input, an
    output initialized at the mean, and an annealed rate keep the held-out error as low.
    """
    generator = torch.Generator().manual_seed(random_state)
    origin, scale = embedding.mean(axis=0), embedding.std(axis=0)
    scale = np.where(scale > 0, scale, 1)
    points, targets = to_tensor((embedding - origin) / scale, device), to_tensor(X, device)
    network = build_mlp([2, *NNINV_WIDTHS, X.shape[1]], generator, device=device)
    with torch.no_grad():
        # With zero biases, the boundary of every ReLU would pass through the origin.
        network[0].bias.copy_(training.sample_noise([NNINV_WIDTHS[0]], generator) * 0.15)
        network[-1].bias.copy_(targets.mean(dim=0).logit(1e-3))
    training.train_network(
        network.parameters(),
        lambda indices: mse_loss(network(points[indices]).sigmoid(), targets[indices]),
        len(X),
        steps=epochs * int(np.clip(len(X) / NNINV_BATCH_SIZE, 12, 80)),
        batch_size=NNINV_BATCH_SIZE,
        learning_rate=6e-3,
        generator=generator,
        anneal=True,
        label="NNInv",
    )
    return training.to_decoder(network, origin, scale, X)


@isolate_training()
def fit_large_nninv(
    embedding: np.ndarray,
    X: np.ndarray,
    random_state: int = 0,
    device: str = "cpu",
    epochs: int = 150,
) -> NumpyNetwork:
    """Minimize the same loss as Wang and Telea do (`NNinv.py` of wuyuyu1024/InverseProjections).

    Four layers of 2,048 units have torch's default initialization, and take points in [0, 1]. Adam
    runs at 0.001 on unshuffled batches, until five consecutive epochs do not lower the loss.
    """
    generator = torch.Generator().manual_seed(random_state)
    origin, scale = embedding.min(axis=0), np.ptp(embedding, axis=0)
    scale = np.where(scale > 0, scale, 1)
    points, targets = to_tensor((embedding - origin) / scale, device), to_tensor(X, device)
    network = build_mlp([2, *LARGE_WIDTHS, X.shape[1]], generator)
    generator.manual_seed(random_state)  # The draws below equal those after `torch.manual_seed`.
    weights: list[nn.Parameter] = []
    biases: list[nn.Parameter] = []
    for layer in network[::2]:
        bound = layer.in_features**-0.5
        for parameters, values in ((weights, layer.weight), (biases, layer.bias)):
            initial = values.detach().uniform_(-bound, bound, generator=generator)
            parameters.append(nn.Parameter(to_tensor(initial.numpy().T, device)))

    buffers = [torch.empty_like(weight) for weight in weights]
    epoch_batches = torch.arange(len(X)).split(NNINV_BATCH_SIZE)
    epoch_loss = points.new_zeros((), dtype=torch.float64 if points.is_cpu else points.dtype)

    def generate_batches() -> Iterator[Tensor]:
        losses: list[float] = []
        while len(losses) <= N_EPOCHS_NO_CHANGE + (np.argmin(losses) if losses else 0):
            yield from epoch_batches
            losses.append(epoch_loss.item())
            epoch_loss.zero_()

    def compute_loss(indices: Tensor) -> Tensor:
        loss = mse_loss(_forward(points[indices], weights, biases, buffers), targets[indices])
        epoch_loss.add_(loss.detach().to(epoch_loss.dtype) * len(indices))
        return loss

    training.train_network(
        weights + biases,
        compute_loss,
        len(X),
        steps=epochs * len(epoch_batches),
        batch_size=NNINV_BATCH_SIZE,
        learning_rate=1e-3,
        generator=generator,
        batches=generate_batches(),
        label="NNInv",
    )
    for layer, weight, bias in zip(network[::2], weights, biases, strict=True):
        layer.weight.data, layer.bias.data = weight.data.T, bias.data
    return training.to_decoder(network, origin, scale, X)


def _forward(
    values: Tensor, weights: list[nn.Parameter], biases: list[nn.Parameter], buffers: list[Tensor]
) -> Tensor:
    """Evaluate the network. Each weight matrix has one row per input, and a buffer of its shape.

    A unit that is zero for the whole batch has no effect and no gradient. Most units soon are, so
    skipping them gives the same step in a third of the CPU time. A GPU is faster with all units.
    """
    if not values.is_cpu:
        for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
            values = torch.addmm(bias, values, weight).relu()
        return torch.addmm(biases[-1], values, weights[-1]).sigmoid()
    rows = torch.arange(values.shape[1])
    for weight, bias, buffer in zip(weights[:-1], biases[:-1], buffers[:-1], strict=True):
        with torch.no_grad():
            active_weight = torch.index_select(weight, 0, rows, out=buffer[: len(rows)])
            columns = torch.addmm(bias, values, active_weight).amax(dim=0).gt(0).nonzero()[:, 0]
        submatrix = _SelectSubmatrix.apply(weight, rows, columns, buffer)
        values, rows = torch.addmm(bias[columns], values, submatrix).relu(), columns
    return torch.addmm(biases[-1], values, weights[-1].index_select(0, rows)).sigmoid()


class _SelectSubmatrix(torch.autograd.Function):
    """Selects `rows` and `columns` of `weight`, and returns the gradient of `weight` in `buffer`.

    Torch's indexing allocates that gradient in each step, and its page faults slow the training.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, columns: Tensor, buffer: Tensor) -> Tensor:
        # Flat indices are four times as fast as a pair of index arrays.
        ctx.indices, ctx.buffer = rows[:, None] * weight.shape[1] + columns, buffer
        return weight.take(ctx.indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.buffer.zero_().view(-1).scatter_(0, ctx.indices.ravel(), gradient.ravel())
        return ctx.buffer, None, None, None


@isolate_training()
def fit_ssnp(
    X: np.ndarray, class_indices: np.ndarray, random_state: int = 0, device: str = "cpu"
) -> tuple[NumpyNetwork, NumpyNetwork]:
    """Train an autoencoder of `X`, in [0, 1], with a 2-D bottleneck. Return both halves.

    The decoder's last hidden layer also predicts `class_indices`.
    """
    generator = torch.Generator().manual_seed(random_state)
    samples = training.to_tensor(X, device)
    labels = torch.tensor(class_indices, dtype=torch.long, device=device)
    encoder = build_mlp([X.shape[1], *SSNP_WIDTHS, 2], generator, device=device)
    decoder = build_mlp([2, *SSNP_WIDTHS[::-1], X.shape[1]], generator, device=device)
    head = build_mlp([SSNP_WIDTHS[0], int(class_indices.max()) + 1], generator, device=device)
    hidden_layers, output_layer, bottleneck = decoder[:-1], decoder[-1], encoder[-1]

    def compute_loss(indices: Tensor) -> Tensor:
        hidden = hidden_layers(encoder(samples[indices]))
        return (
            binary_cross_entropy_with_logits(output_layer(hidden), samples[indices])
            + cross_entropy(head(hidden), labels[indices])
            + BOTTLENECK_PENALTY * bottleneck.weight.square().sum()
        )

    training.train_network(
        [*encoder.parameters(), *decoder.parameters(), *head.parameters()],
        compute_loss,
        len(X),
        steps=int(np.clip(SSNP_EPOCHS * len(X) / SSNP_BATCH_SIZE, SSNP_MIN_STEPS, SSNP_MAX_STEPS)),
        batch_size=SSNP_BATCH_SIZE,
        learning_rate=1e-3,
        generator=generator,
        label="SSNP",
    )
    return training.to_numpy_network(encoder), training.to_decoder(
        decoder, np.zeros(2), np.ones(2), X
    )
