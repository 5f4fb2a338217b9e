"""Construction, training and export of MLPs. No function here uses a global random state."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from planewise.networks.numpy_network import NumpyNetwork
from planewise.parallel import show_progress
from planewise.validation import validate_device

DTYPE = torch.float32  # Always explicit, since the caller may have changed torch's default.


class Adam:
    """Fused Adam. Torch's optimizer class imports its compiler, which outlasts a small fit."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self.moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(2)]
        self.step_counts = [weight.new_zeros(()) for weight in weights]

    @torch.no_grad()
    def update_weights(
        self, gradients: list[Tensor], learning_rate: float | Tensor, epsilon: float = 1e-8
    ) -> None:
        """Take one step, with the default decay rates."""
        adam(
            self.weights,
            gradients,
            self.moments[0],
            self.moments[1],
            [],
            self.step_counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0,
            eps=epsilon,
            maximize=False,
        )


class _UninitializedLinear(nn.Linear):
    def reset_parameters(self) -> None:
        """Skip torch's initialization, which draws from the global random state."""


@contextmanager
def isolate_training() -> Iterator[None]:
    """Override the caller's inference, gradient, autocast and default-device modes.

    It must decorate the whole fit: a tensor created in inference mode cannot be trained.
    """
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":  # This mode slows every torch call.
            stack.enter_context(torch.device("cpu"))
        yield


def build_mlp(
    widths: Sequence[int],
    generator: torch.Generator,
    activation: type[nn.Module] = nn.ReLU,
    *,
    device: str = "cpu",
) -> Any:
    """Build Glorot-initialized linear layers of `widths`, with `activation` between them."""
    validate_device(device)
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(widths):
        layer = _UninitializedLinear(input_width, output_width, dtype=DTYPE)
        nn.init.xavier_uniform_(layer.weight, generator=generator)
        nn.init.zeros_(layer.bias)
        layers += [layer, activation()]
    return nn.Sequential(*layers[:-1]).to(device)


def to_tensor(array: np.ndarray, device: str = "cpu") -> Tensor:
    """Copy `array` to a float32 tensor on `device`."""
    validate_device(device)
    return torch.from_numpy(np.array(array, np.float32, order="C")).to(device)


def sample_noise(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Draw standard normal noise on the CPU, so that a seed gives the same on every device."""
    return torch.randn(shape, generator=generator, dtype=DTYPE)


def train_network(
    parameters: Iterable[nn.Parameter],
    loss: Callable[..., Tensor],
    sample_count: int,
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    generator: torch.Generator,
    anneal: bool = False,
    batches: Iterable[Tensor] | None = None,
    noise_width: int = 0,
    label: str = "Training",
) -> None:
    """Minimize `loss(sample indices)` with Adam.

    `anneal` raises the rate linearly to `learning_rate`, then lowers it to 0. `batches` replace
    the shuffled ones, and may end before `steps`. With a `noise_width`, `loss` also receives that
    many standard normal values per sample.

    On CUDA a step is replayed from a graph, so `loss` must depend only on tensors and not read
    their values.
    """
    weights: list[Tensor] = list(parameters)
    optimizer, device = Adam(weights), weights[0].device

    def run_step(rate: float | Tensor, *inputs: Tensor) -> None:
        gradients = torch.autograd.grad(loss(*inputs), weights)
        optimizer.update_weights([each.contiguous() for each in gradients], rate)

    batches = islice(batches or _generate_batches(sample_count, batch_size, generator), steps)
    with limit_torch_threads(), torch.enable_grad(), _capture_steps(run_step, device) as run:
        for step, indices in enumerate(show_progress(batches, label, steps)):
            fraction = (step + 0.5) / steps
            factor = min(fraction / 0.1, (1 - fraction) / 0.9) if anneal else 1
            noise = [sample_noise((len(indices), noise_width), generator)] if noise_width else []
            run(learning_rate * factor, indices, *noise)


@contextmanager
def _capture_steps(
    run_step: Callable[..., None], device: torch.device
) -> Iterator[Callable[..., None]]:
    """Yield a `run_step` that takes CPU tensors. On CUDA, it replays one graph per batch size.

    Launching a small network's kernels from Python takes several times as long as they run.
    """
    if device.type != "cuda":
        yield lambda rate, *inputs: run_step(rate, *(each.to(device) for each in inputs))
        return
    graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
    rate_buffer = torch.zeros((), dtype=DTYPE, device=device)

    def replay_step(rate: float, *inputs: Tensor) -> None:
        rate_buffer.fill_(rate)
        if len(inputs[0]) in graphs:
            graph, buffers = graphs[len(inputs[0])]
            for buffer, values in zip(buffers, inputs, strict=True):
                buffer.copy_(values, non_blocking=True)
            graph.replay()
            return
        graph, buffers = torch.cuda.CUDAGraph(), [each.to(device) for each in inputs]
        run_step(rate_buffer, *buffers)  # The real step, which also initializes cuBLAS.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run_step(rate_buffer, *buffers)  # Recorded, and not executed.
        finally:
            graph.capture_end()
        graphs[len(inputs[0])] = graph, buffers

    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):  # The default stream cannot be captured.
        yield replay_step
    torch.cuda.synchronize(device)


@isolate_training()
def fit_regressor(
    X: np.ndarray, embedding: np.ndarray, random_state: int = 0, device: str = "cpu"
) -> NumpyNetwork:
    """Train a network from `X` to `embedding`, both standardized. Return it in float64."""
    generator = torch.Generator().manual_seed(random_state)
    network = build_mlp([X.shape[1], 128, 64, 32, 2], generator, nn.ELU, device=device)
    inputs, targets = to_tensor(X, device), to_tensor(embedding, device)

    def compute_loss(indices: Tensor, noise: Tensor) -> Tensor:
        # Noise keeps the network smooth near the samples, where translated samples lie.
        outputs = network(inputs[indices] + 0.1 * noise)
        return nn.functional.smooth_l1_loss(outputs, targets[indices], beta=0.2)

    train_network(
        network.parameters(),
        compute_loss,
        len(X),
        steps=int(np.clip(len(X), 600, 4000)),
        batch_size=128,
        learning_rate=0.01,
        generator=generator,
        anneal=True,
        noise_width=X.shape[1],
        label="Surrogate",
    )
    return to_numpy_network(network).astype(float)


def to_numpy_network(layers: Any) -> NumpyNetwork:
    """Convert the result of `build_mlp` to a float32 `NumpyNetwork`."""
    weights = tuple(layer.weight.numpy(force=True).T.copy() for layer in layers[::2])
    biases = tuple(layer.bias.numpy(force=True).copy() for layer in layers[::2])
    has_elu = any(isinstance(layer, nn.ELU) for layer in layers)
    return NumpyNetwork(weights, biases, activation="elu" if has_elu else "relu")


def to_decoder(layers: Any, origin: np.ndarray, scale: np.ndarray, X: np.ndarray) -> NumpyNetwork:
    """Convert an MLP from `(point - origin) / scale` to the logits of `X`, adding the sigmoid.

    An output whose column of `X` is all zeros is exactly zero.
    """
    network = to_numpy_network(layers)
    first, last = network.weights[0], network.weights[-1]
    first /= scale[:, None]
    is_zero = ~X.any(axis=0)
    last[:, is_zero] = 0
    network.biases[-1][is_zero] = -1
    return NumpyNetwork(network.weights, network.biases, origin, floor=np.float32(0.5) * is_zero)


def _generate_batches(
    sample_count: int, batch_size: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield shuffled epochs indefinitely, each split into batches of nearly equal size."""
    batch_count = -(-sample_count // batch_size)
    while True:
        yield from torch.randperm(sample_count, generator=generator).tensor_split(batch_count)


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Use one thread: training amplifies rounding, which depends on the thread count."""
    thread_count = torch.get_num_threads()
    was_flushing = sys.float_info.min / 2 == 0  # torch has no getter for this flag.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Inactive units' Adam moments decay into slow denormals.
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
        torch.set_num_threads(thread_count)
