"""scvis (Ding, Condon and Shah 2018): a VAE with a Student-t likelihood and a t-SNE term.

It trains on the CPU: each batch's affinities are computed there, and its layers are small. The
gradients are explicit, since autograd's overhead would exceed the arithmetic. Their operations
are in autograd's order, as training amplifies any difference in rounding.
"""

from collections.abc import Callable, Iterator
from itertools import islice, repeat

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor, nn

from planewise.networks import training
from planewise.networks.numpy_network import NumpyNetwork
from planewise.networks.training import DTYPE, to_tensor
from planewise.parallel import show_progress

#: scvis converts its perplexity of 10 to bits, and compares that with an entropy in nats. The
#: effective perplexity is 28.
TARGET_ENTROPY = np.log2(10)
WEIGHT_PENALTY, DROPOUT_RATE = 1e-3, 0.1
LEARNING_RATE, ADAM_EPSILON = 0.01, 1e-3
MAX_GRADIENT_NORM, MAX_GRADIENT_VALUE = 10.0, 3.0
MIN_VARIANCE, DEGREES_OF_FREEDOM_RANGE = 1e-6, (0.1, 10)


class OriginalRecipe:
    """The training choices of scvis 0.1.0, which Plumb et al. (2020) ran."""

    batch_size = 512

    def initialize_weight(self, weight: Tensor, generator: torch.Generator) -> None:
        std = (2 / weight.shape[1]) ** 0.5
        nn.init.trunc_normal_(weight, 0, std, -2 * std, 2 * std, generator=generator)

    def compute_epsilon(self, step: int) -> float:
        """Match TensorFlow's Adam, which adds its epsilon before the bias correction."""
        return ADAM_EPSILON / (1 - 0.999**step) ** 0.5

    def adjust_gradients(self, gradients: list[Tensor], parameters: list[Tensor]) -> None:
        """Clip each entry, and more tightly for the encoder's variances, which come last."""
        for gradient in gradients:
            gradient.clamp_(-MAX_GRADIENT_VALUE, MAX_GRADIENT_VALUE)
        for gradient in gradients[-2:]:
            gradient[2:].clamp_(-MAX_GRADIENT_VALUE / 10, MAX_GRADIENT_VALUE / 10)


class ReplicationRecipe:
    """The training choices of the reimplementation by Reijnaers et al. (2021)."""

    batch_size = 100

    def initialize_weight(self, weight: Tensor, generator: torch.Generator) -> None:
        nn.init.xavier_normal_(weight, generator=generator)

    def compute_epsilon(self, step: int) -> float:
        return ADAM_EPSILON

    def adjust_gradients(self, gradients: list[Tensor], parameters: list[Tensor]) -> None:
        """Apply the weight penalty a second time, to every parameter, as its Adam does."""
        torch._foreach_add_(gradients, parameters, alpha=WEIGHT_PENALTY)


type Recipe = OriginalRecipe | ReplicationRecipe
RECIPES: dict[str, Recipe] = {"replication": ReplicationRecipe(), "original": OriginalRecipe()}


@training.isolate_training()
def fit_scvis(
    X: np.ndarray,
    random_state: int = 0,
    *,
    steps: int = 3000,
    tail: float = 1.0,
    recipe: str = "replication",
) -> NumpyNetwork:
    """Train on `X`, unscaled, by one of the `RECIPES`. Return the encoder in float64.

    Its outputs are two means, and two variances before softplus. `tail` is the t-SNE kernel's
    degrees of freedom: 1 in scvis, 2 in the replication.
    """
    choices = RECIPES[recipe]
    generator = torch.Generator().manual_seed(random_state)
    sample_count, width = X.shape
    encoder = _build_network([width, 128, 64, 32, 4], choices, generator)
    decoder = _build_network([2, 32, 32, 32, 64, 128, 2 * width], choices, generator)
    parameters = [to_tensor(np.ones(width)), *decoder, *encoder]
    optimizer = training.Adam(parameters)
    inputs, is_one_batch = to_tensor(X), sample_count <= choices.batch_size
    batches = islice(_generate_full_batches(sample_count, choices.batch_size, generator), steps)
    with training.limit_torch_threads(), torch.inference_mode():
        for step, indices in enumerate(show_progress(batches, "scvis", steps), 1):
            if step == 1 or not is_one_batch:
                affinities = to_tensor(compute_affinities(X[indices.numpy()]))
            gradients = compute_gradients(
                parameters, inputs[indices], affinities, step, tail, generator
            )
            weights = parameters[1::2]
            torch._foreach_add_(gradients[1::2], weights, alpha=WEIGHT_PENALTY)
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            torch._foreach_mul_(gradients, (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1))
            choices.adjust_gradients(gradients, parameters)
            optimizer.update_weights(gradients, LEARNING_RATE, choices.compute_epsilon(step))
    arrays = [parameter.numpy().T.astype(float, order="C") for parameter in encoder]
    return NumpyNetwork(tuple(arrays[::2]), tuple(arrays[1::2]), activation="elu")


def compute_gradients(
    parameters: list[Tensor],
    batch: Tensor,
    affinities: Tensor,
    step: int,
    tail: float,
    generator: torch.Generator,
) -> list[Tensor]:
    """Compute the gradient of the weighted t-SNE cost minus the ELBO, for each of `parameters`.

    Those are the degrees of freedom, then each layer's weight and bias: decoder, then encoder.
    """
    (raw_df, *decoder), encoder = parameters[:-8], parameters[-8:]
    sample_count, width = batch.shape
    # scvis applies dropout to weights, and only to those of the means.
    mask = torch.ones(4, 32, dtype=DTYPE)
    mask[:2].bernoulli_(1 - DROPOUT_RATE, generator=generator).div_(1 - DROPOUT_RATE)
    encoder[-2] = encoder[-2] * mask
    mean, variance, backpropagate_encoder = _run_network(encoder, batch)
    std, noise = variance.sqrt(), training.sample_noise(mean.shape, generator)
    z = mean + std * noise
    center, output_variance, backpropagate_decoder = _run_network(decoder, z)

    df = raw_df.clamp(*DEGREES_OF_FREEDOM_RANGE)
    sample_weights = affinities.sum(dim=0).clamp(0.01, 2) * (1 / sample_count)
    *output_gradients, df_gradient = compute_student_gradients(
        batch - center, output_variance, df, sample_weights[:, None].expand_as(batch)
    )
    decoder_gradients, first_layer_gradient = backpropagate_decoder(*output_gradients)
    z_gradient = first_layer_gradient @ decoder[0]
    z_gradient += compute_tsne_gradient(z, affinities, tail) * min(step, width)

    # The KL divergence is the mean of sum(mean² + variance - log(variance) - 1) / 2.
    kl_weight = torch.tensor(max(0.1, width / step) / 2, dtype=DTYPE) / sample_count
    encoder_gradients, _ = backpropagate_encoder(
        z_gradient + kl_weight * (mean + mean),
        kl_weight - kl_weight / variance + z_gradient * noise / (std + std),
    )
    encoder_gradients[-2] *= mask
    return [df_gradient * (df == raw_df), *decoder_gradients, *encoder_gradients]


def compute_affinities(X: np.ndarray) -> np.ndarray:
    """Compute t-SNE's neighbor probabilities in a batch, bisecting all bandwidths at once."""
    matrix = cdist(X, X, "sqeuclidean")
    off_diagonal = matrix.ravel()[1:].reshape(len(X) - 1, -1)[:, :-1]  # A view, in row order.
    squared = off_diagonal.flatten().reshape(len(X), -1)
    squared -= squared.min(axis=1, keepdims=True)
    medians = np.maximum(np.sort(squared)[:, [squared.shape[1] // 2]], 1e-9 * squared.max() or 1)
    negated = (squared / -medians).astype(np.float32)
    min_logits = np.full_like(negated, -50)  # NumPy's maximum is 4 times slower with a scalar.
    log_precision = np.full((len(X), 1), 2, np.float32)
    for step in 4 * 0.5 ** np.arange(11, dtype=np.float32):
        logits = np.maximum(negated * np.exp(log_precision), min_logits)
        weights = np.exp(logits)
        total = weights.sum(axis=1)
        entropy = np.log(total) - np.vecdot(weights, logits) / total
        log_precision[:, 0] += np.where(entropy > TARGET_ENTROPY, step, -step)
    off_diagonal[:] = (weights / total[:, None]).reshape(off_diagonal.shape)
    return matrix


def compute_student_gradients(
    errors: Tensor, variance: Tensor, df: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the gradients of a weighted Student-t negative log-likelihood.

    They are in the center, the squared scale `variance`, and `df`. Up to a constant, the log
    density is lgamma(power) - lgamma(df / 2) - log(width) / 2 - power * log1p(ratio).
    """
    width, power = variance * df, (df + 1) / 2
    ratio = errors * errors / width
    ratio_gradient = weights * power / (ratio + 1)
    width_gradient = weights / 2 / width - ratio_gradient * (ratio / width)
    total = weights.sum(dim=0)
    power_gradient = (weights * ratio.log1p()).sum(dim=0) - total * power.digamma()
    df_gradient = (total * (df / 2).digamma() + power_gradient) / 2
    df_gradient += (width_gradient * variance).sum(dim=0)
    return ratio_gradient / width * (-2 * errors), width_gradient * df, df_gradient


def compute_tsne_gradient(z: Tensor, affinities: Tensor, tail: float) -> Tensor:
    """Compute the gradient in `z` of the cross-entropy between `affinities` and those of `z`."""
    x, y = z.T.contiguous()
    dx, dy = x[:, None] - x, y[:, None] - y
    similarity = dx.square_().addcmul_(dy, dy).add_(tail).reciprocal_().fill_diagonal_(0)
    kernel = similarity if tail == 1 else similarity.pow((tail + 1) / 2)
    negated_q = kernel / (-1e-20 - kernel.sum(dim=1, keepdim=True))
    # scvis smooths the affinities p to (p + 0.1 / n) / 1.1.
    forces = negated_q.add_(affinities, alpha=1 / 1.1).add_(0.1 / len(z) / 1.1).mul_(similarity)
    total = forces.sum(dim=0) + forces.sum(dim=1)
    return (tail + 1) / len(z) * (total[:, None] * z - forces @ z - (z.T @ forces).T)


def _build_network(widths: list[int], recipe: Recipe, generator: torch.Generator) -> list[Tensor]:
    """Return an MLP's weights and biases. The last layer joins two heads: centers and variances."""
    parameters = [each.detach() for each in training.build_mlp(widths, generator).parameters()]
    *hidden, head = parameters[::2]
    for weight in (*hidden, *head.chunk(2)):
        recipe.initialize_weight(weight, generator)
    for bias in parameters[1::2]:
        bias.fill_(0.1)
    return parameters


def _generate_full_batches(
    sample_count: int, size: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield shuffled epochs without their incomplete batch. A small table is one batch."""
    if sample_count <= size:
        yield from repeat(torch.arange(sample_count))
    while True:
        indices = torch.randperm(sample_count, generator=generator)
        yield from indices.split(size)[: sample_count // size]


def _run_network(
    parameters: list[Tensor], inputs: Tensor
) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor], tuple[list[Tensor], Tensor]]]:
    """Return the centers, the variances, and a function that backpropagates their gradients.

    It returns the gradients in `parameters`, and in the first layer's pre-activations.
    """
    weights, biases = parameters[::2], parameters[1::2]
    activations = [inputs]
    sums: list[Tensor] = []
    for weight, bias in zip(weights, biases, strict=True):
        if sums:
            activations.append(nn.functional.elu(sums[-1]))
        sums.append(nn.functional.linear(activations[-1], weight, bias))
    center, raw_variance = sums[-1].chunk(2, dim=1)
    variance = nn.functional.softplus(raw_variance)

    def backpropagate(
        center_gradient: Tensor, variance_gradient: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        variance_gradient = variance_gradient * (variance >= MIN_VARIANCE)
        raw_gradient = torch.ops.aten.softplus_backward(variance_gradient, raw_variance, 1, 20)
        gradient, gradients = torch.cat([center_gradient, raw_gradient], dim=1), []
        for layer in reversed(range(len(weights))):
            gradients += [gradient.sum(dim=0), gradient.T @ activations[layer]]
            if layer:
                gradient = gradient @ weights[layer]
                gradient = torch.ops.aten.elu_backward(gradient, 1, 1, 1, False, sums[layer - 1])
        return gradients[::-1], gradient

    return center, variance.clamp(min=MIN_VARIANCE), backpropagate
