"""A trained MLP as NumPy arrays, which pickles and runs without torch."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numba
import numpy as np

from planewise.parallel import make_batch_slices

MIN_SPARSE_WIDTH = 2048  # From this width, skipping units that are zero for a batch saves time.


@dataclass(frozen=True, eq=False)
class NumpyNetwork:
    """Linear layers with an activation between them. Call it on a matrix of samples.

    Parameters
    ----------
    weights : tuple of ndarray of shape (n_inputs, n_outputs)
        One per layer. Their dtype is the precision of the computation.
    biases : tuple of ndarray of shape (n_outputs,)
    origin : ndarray of shape (n_inputs,), default=None
        Subtracted from the input first.
    floor : ndarray of shape (n_outputs,), default=None
        If given, the network ends in a sigmoid s, and gives max(s - floor, 0) / (1 - floor).
    activation : {"relu", "elu"}, default="relu"
    """

    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]
    origin: np.ndarray | None = None
    floor: np.ndarray | None = None
    activation: Literal["relu", "elu"] = "relu"

    def __call__(self, X: np.ndarray) -> np.ndarray:
        batches = make_batch_slices(len(X), 1024)
        outputs = [self.forward(self.apply_first_layer(X[batch])) for batch in batches]
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)

    def apply_first_layer(self, X: np.ndarray) -> np.ndarray:
        """Compute the first layer's pre-activations."""
        if self.origin is not None:
            X = X - self.origin
        sums = X.astype(self.weights[0].dtype, copy=False) @ self.weights[0]
        sums += self.biases[0]
        return sums

    def forward(self, sums: np.ndarray, hidden: list[np.ndarray] | None = None) -> np.ndarray:
        """Compute the outputs from the first layer's pre-activations `sums`, overwriting them.

        Each hidden layer's activations are appended to `hidden`, for `backward`.
        """
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            activations = self._apply_activation(sums)
            if hidden is not None:
                hidden.append(activations)
            if len(weight) >= MIN_SPARSE_WIDTH:
                active = np.flatnonzero(activations.any(axis=0))
                activations, weight = activations.take(active, axis=1), weight[active]
            sums = activations @ weight
            sums += bias
        return sums if self.floor is None else _apply_sigmoid(sums, self.floor)

    def backward(self, gradient: np.ndarray, hidden: list[np.ndarray]) -> np.ndarray:
        """Backpropagate `gradient`, of shape (n_samples, n, n_outputs), to the inputs."""
        for weight, values in zip(self.weights[:0:-1], hidden[::-1], strict=True):
            derivative = np.minimum(values + 1, 1) if self.activation == "elu" else values > 0
            gradient = _multiply_stacked(gradient, weight.T) * derivative[:, None]
        return _multiply_stacked(gradient, self.weights[0].T)

    def astype(self, dtype: Any) -> Self:
        """Convert the network to another precision."""
        weights = tuple(weight.astype(dtype) for weight in self.weights)
        biases = tuple(bias.astype(dtype) for bias in self.biases)
        return replace(self, weights=weights, biases=biases)

    def fold_input_scaling(self, center: np.ndarray, scale: np.ndarray) -> Self:
        """Fold `(X - center) / scale` into the first layer."""
        weight = self.weights[0] / scale[:, None]
        bias = self.biases[0] - center @ weight
        return replace(self, weights=(weight, *self.weights[1:]), biases=(bias, *self.biases[1:]))

    def fold_output_scaling(self, center: np.ndarray, scale: float) -> Self:
        """Fold `output * scale + center` into the last layer."""
        weights = (*self.weights[:-1], self.weights[-1] * scale)
        biases = (*self.biases[:-1], self.biases[-1] * scale + center)
        return replace(self, weights=weights, biases=biases)

    def _apply_activation(self, values: np.ndarray) -> np.ndarray:
        if self.activation == "relu":
            return np.maximum(values, 0, out=values)
        if values.dtype == np.float64:
            return _apply_elu(values.ravel()).reshape(values.shape)
        negative = np.zeros(values.shape, values.dtype)  # A scalar operand is 4 times slower.
        np.minimum(values, negative, out=negative)
        np.exp(negative, out=negative)
        negative -= 1
        return np.maximum(values, negative, out=values)


def apply_tanh(values: np.ndarray) -> np.ndarray:
    """Return the tanh of float64 `values`, overwriting them if they are C-contiguous."""
    return _apply_tanh(values.ravel()).reshape(values.shape)


@numba.njit(inline="always")
def _compute_tanh_fraction(x: float) -> tuple[float, float]:
    """Return a numerator and a denominator of tanh(x), with a relative error below 1e-15.

    This is the [9/10] Padé approximant at x / 16, doubled four times. It compiles to SIMD
    instructions, and is 8 times faster than NumPy's float64 `exp` and `tanh` without AVX-512.
    """
    x = (20.0 if x > 20 else -20.0 if x < -20 else x) / 16  # tanh(20) rounds to 1.
    s = x * x
    p = x * (654729075 + s * (91891800 + s * (2837835 + s * (25740 + s * 55))))
    q = 654729075 + s * (310134825 + s * (18918900 + s * (315315 + s * (1485 + s))))
    for _ in range(4):
        p, q = 2 * p * q, p * p + q * q
    return p, q


@numba.njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def _apply_tanh(values: np.ndarray) -> np.ndarray:
    for i in range(len(values)):
        p, q = _compute_tanh_fraction(values[i])
        values[i] = p / q
    return values


@numba.njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def _apply_elu(values: np.ndarray) -> np.ndarray:
    """Apply ELU, by exp(x) - 1 = 2 t / (1 - t) for t = tanh(x / 2)."""
    for i in range(len(values)):
        positive, negative = (values[i], 0.0) if values[i] > 0 else (0.0, values[i])
        p, q = _compute_tanh_fraction(negative / 2)
        values[i] = positive + 2 * p / (q - p)
    return values


def _multiply_stacked(stack: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Compute `stack @ matrix` in one BLAS call, without the overhead of `np.tensordot`."""
    return (stack.reshape(-1, len(matrix)) @ matrix).reshape(*stack.shape[:-1], matrix.shape[1])


def _apply_sigmoid(values: np.ndarray, floor: np.ndarray) -> np.ndarray:
    # Clipping prevents denormals, which slow later arithmetic.
    np.clip(values, -30, 30, out=values)
    np.exp(np.negative(values, out=values), out=values)
    values += 1
    np.reciprocal(values, out=values)
    if floor.any():
        values -= floor
        np.maximum(values, 0, out=values)
        values /= 1 - floor
    return values
