"""The interface that solvers use: a projection on plain arrays, with its Jacobian."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from planewise.networks.numpy_network import NumpyNetwork
from planewise.parallel import make_batch_slices
from planewise.units import AffineMap

#: An embedding of shape (n_samples, 2), and its Jacobian of shape (n_samples, 2, n_features).
type Tangent = tuple[np.ndarray, np.ndarray]
MAX_BATCH_VALUES = 1 << 16  # A batch of activations fits the CPU cache.


class Projector(ABC):
    """A fitted projection as a deterministic function of each sample alone.

    It takes plain arrays and validates nothing, because solvers call it thousands of times.
    Subclass it to wrap a projection, or to supply an exact Jacobian. An instance is accepted,
    unchanged, as any `projection` argument.

    Examples
    --------
    >>> import numpy as np
    >>> import planewise as pw
    >>> class Squares(pw.Projector):
    ...     def transform(self, X):
    ...         return X[:, :2] ** 2
    >>> Squares().linearize(np.array([[1.0, 3.0]]), np.full(2, 1e-6))[1].round(3)
    array([[[2., 0.],
            [0., 6.]]])
    """

    @abstractmethod
    def transform(self, X: np.ndarray) -> np.ndarray:
        """Project `X`, of shape (n_samples, n_features), to shape (n_samples, 2)."""

    def linearize(self, X: np.ndarray, step: np.ndarray) -> Tangent:
        """Compute the embedding and its Jacobian, by forward differences.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)
        step : ndarray of shape (n_features,)
            Each feature's step. A projector with an exact Jacobian ignores it.

        Returns
        -------
        embedding : ndarray of shape (n_samples, 2)
        jacobian : ndarray of shape (n_samples, 2, n_features)
        """
        embedding, (n, d) = self.transform(X), X.shape
        jacobian = np.empty((n, d, 2))
        for batch in make_batch_slices(d, n * d):
            increments = np.eye(batch.stop - batch.start, d, batch.start) * step
            perturbed = self.transform((X[:, None] + increments).reshape(-1, d)).reshape(n, -1, 2)
            jacobian[:, batch] = (perturbed - embedding[:, None]) / step[batch, None]
        return embedding, jacobian.transpose(0, 2, 1)

    def transform_shifted(
        self, X: np.ndarray, features: np.ndarray, amounts: np.ndarray
    ) -> np.ndarray:
        """Project `X` after adding each row of `amounts` to its `features`.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)
        features : ndarray of int, of shape (n_changed,)
        amounts : ndarray of shape (n_batch, n_changed)

        Returns
        -------
        ndarray of shape (n_batch, n_samples, 2)
        """
        embeddings = np.empty((len(amounts), len(X), 2))
        for batch in make_batch_slices(len(amounts), X.size, 1 << 20):
            deltas = np.zeros((batch.stop - batch.start, 1, X.shape[1]))
            deltas[:, 0, features] = amounts[batch]
            shifted = (X + deltas).reshape(-1, X.shape[1])
            embeddings[batch] = self.transform(shifted).reshape(-1, len(X), 2)
        return embeddings

    def rescaled(self, zoom: float = 1.0, *, units: Any = 1.0, origin: Any = 0.0) -> "Projector":
        """Return the projector `zoom * transform((X - origin) * units)`.

        Parameters
        ----------
        zoom : float, default=1.0
            The scale factor of the embedding.
        units : float or ndarray of shape (n_features,), default=1.0
            The size of each feature's new unit, in its old one.
        origin : float or ndarray of shape (n_features,), default=0.0
            The value of each feature, in its new unit, that is 0 in its old one.

        Returns
        -------
        Projector
        """
        return RescaledProjector(self, zoom, AffineMap(origin, units))


@dataclass(frozen=True, eq=False)
class RescaledProjector(Projector):
    """`zoom * inner.transform(input_map(X))`, for an `input_map` that scales each column."""

    inner: Projector
    zoom: float
    input_map: AffineMap

    def transform(self, X: np.ndarray) -> np.ndarray:
        return self.zoom * self.inner.transform(X if self._is_zoom_only else self.input_map(X))

    def linearize(self, X: np.ndarray, step: np.ndarray) -> Tangent:
        units = self.input_map.weights
        if not self._is_zoom_only:
            X, step = self.input_map(X), np.where(units == 0, 1, step * units)
        embedding, jacobian = self.inner.linearize(X, step)
        return self.zoom * embedding, jacobian * (self.zoom * units)

    @cached_property
    def _is_zoom_only(self) -> bool:
        """Whether `input_map` is the identity, which a solver's many small calls then skip."""
        affine = self.input_map
        return bool(np.all((affine.center == 0) & (affine.weights == 1) & (affine.offset == 0)))


@dataclass(frozen=True, eq=False)
class LinearProjector(Projector):
    """`X @ weights + offset`. It maps a translation of samples to a translation of points."""

    weights: np.ndarray
    offset: np.ndarray

    def transform(self, X: np.ndarray) -> np.ndarray:
        points = [X[batch] @ self.weights for batch in make_batch_slices(*X.shape)]
        return np.concatenate(points) + self.offset

    def linearize(self, X: np.ndarray, step: np.ndarray) -> Tangent:
        return X @ self.weights + self.offset, self.weights.T[None].repeat(len(X), axis=0)

    def rescaled(self, zoom: float = 1.0, *, units: Any = 1.0, origin: Any = 0.0) -> Projector:
        weights = zoom * np.reshape(units, (-1, 1)) * self.weights
        return LinearProjector(
            weights, zoom * self.offset - np.full(len(weights), origin) @ weights
        )


@dataclass(frozen=True, eq=False)
class EncoderProjector(Projector):
    """A trained network from samples to the plane.

    Parameters
    ----------
    network : NumpyNetwork
        With two outputs, or with four for a Gaussian: its means, and its variances before softplus.
    deviations : float, default=0.0
        A Gaussian's point is its mean plus this many standard deviations.
    """

    network: NumpyNetwork
    deviations: float = 0.0

    def transform(self, X: np.ndarray) -> np.ndarray:
        sums = (
            self.network.apply_first_layer(X[batch])
            for batch in make_batch_slices(len(X), 128, MAX_BATCH_VALUES)
        )
        return np.concatenate([self._compute_points(self.network.forward(each)) for each in sums])

    def transform_shifted(
        self, X: np.ndarray, features: np.ndarray, amounts: np.ndarray
    ) -> np.ndarray:
        return self.transform_shifted_activations(
            self.network.apply_first_layer(X), features, amounts
        )

    def transform_shifted_activations(
        self, sums: np.ndarray, features: np.ndarray, amounts: np.ndarray
    ) -> np.ndarray:
        """Compute `transform_shifted` from the first layer's pre-activations, in their dtype."""
        first, *rest = self.network.weights
        shifts = (amounts @ first[features]).astype(sums.dtype)
        network = replace(self.network, weights=(first[:0], *rest)).astype(sums.dtype)
        points = []
        for batch in make_batch_slices(len(shifts), sums.size, MAX_BATCH_VALUES):
            shifted = np.concatenate(sums + shifts[batch, None])
            points.append(self._compute_points(network.forward(shifted)))
        return np.concatenate(points, dtype=float).reshape(-1, len(sums), 2)

    def linearize(self, X: np.ndarray, step: np.ndarray) -> Tangent:
        hidden: list[np.ndarray] = []
        outputs = self.network.forward(self.network.apply_first_layer(X), hidden)
        gradient = np.eye(2, outputs.shape[1])[None].repeat(len(X), axis=0)
        if self.deviations:
            std = _compute_std(outputs)
            gradient[:, [0, 1], [2, 3]] = -self.deviations * np.expm1(-(std**2)) / (2 * std)
        return self._compute_points(outputs), self.network.backward(gradient, hidden)

    def std(self, X: np.ndarray) -> np.ndarray:
        """Compute a Gaussian encoder's standard deviations, of shape (n_samples, 2)."""
        return _compute_std(self.network(X))

    def astype(self, dtype: Any) -> Self:
        """Convert the encoder to another precision."""
        return replace(self, network=self.network.astype(dtype))

    def _compute_points(self, outputs: np.ndarray) -> np.ndarray:
        if self.deviations:
            return outputs[:, :2] + self.deviations * _compute_std(outputs)
        return outputs[:, :2]


def _compute_std(outputs: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(np.logaddexp(0, outputs[:, 2:]), 1e-6))
