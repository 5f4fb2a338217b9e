"""Conversion of a user's transformer, torch module, function or coordinates to a `Projector`.

An embedding that cannot project new samples gets a deterministic surrogate.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from sklearn.decomposition import KernelPCA
from sklearn.manifold import Isomap, LocallyLinearEmbedding
from sklearn.utils.extmath import randomized_svd

from planewise.models import InputAdapter, TorchAdapter, adapt_input, copy_rows, is_torch_module
from planewise.networks.numpy_network import NumpyNetwork, apply_tanh
from planewise.outliers import find_outlier_samples
from planewise.parallel import make_batch_slices
from planewise.projections import classic
from planewise.projections.projector import EncoderProjector, LinearProjector, Projector, Tangent
from planewise.tables import FeatureSchema, Table, as_matrix, as_table
from planewise.units import AffineMap, compute_column_std
from planewise.validation import InputError

RELATIVE_TOLERANCE = 1e-4  # Of the embedding's scale. Covers float32 rounding.
MAX_AFFINE_FEATURES = 2000  # Recovering a matrix takes one evaluated row per feature.
KERNEL_NAMES = ("rbf", "poly", "sigmoid", "cosine")

MIN_FIDELITY = 0.6  # Held-out R². Below it, a surrogate does not represent the embedding.
#: The fidelities that end the search after the linear fit, and after the first of two networks.
EXACT_FIDELITY, GOOD_FIDELITY = 0.995, 0.85
MIN_SURROGATE_SAMPLES, MAX_SURROGATE_SAMPLES = 30, 20_000
#: Above this width, the first network takes this many directions of each of two kinds as input.
MAX_DIRECT_WIDTH, DIRECTION_COUNT = 100, 24


def as_projector(
    projection: Any,
    X: np.ndarray,
    schema: FeatureSchema,
    *,
    table: Table | None = None,
    inlier_rows: np.ndarray | slice = slice(None),
    device: str = "cpu",
) -> tuple[Projector, float | None]:
    """Return a projector for the matrix `X`, and its fidelity if it is a surrogate.

    Only `inlier_rows` determine the kind of projection and train a surrogate. If `X` encodes a
    `table`, then `projection` accepts only that table, and is replaced by a surrogate.
    """
    if isinstance(projection, str):
        raise InputError(f"projection must be fitted first: fit_projection({projection!r}, X).")
    if hasattr(projection, "projector_") and table is None:
        names = projection.columns_.names
        if names is None or schema.names in (None, names):
            projection.columns_.select_columns(X[:1])
            return projection.projector_, None

    last_step = projection[-1] if hasattr(projection, "named_steps") else projection
    coordinates = getattr(last_step, "embedding_", projection)
    has_components = hasattr(last_step, "n_components")
    is_function = hasattr(projection, "transform") or callable(projection)
    if is_function and not isinstance(projection, pd.DataFrame):
        if table is None and (
            compiled := _compile_projection(projection, last_step, schema, X[inlier_rows])
        ):
            return compiled, None
        try:
            projector, output = _wrap_projection(projection, schema, X if table is None else table)
            embedding = _select_axes(output, X.shape, has_components)
            if table is None and _is_deterministic(
                projector, X[inlier_rows], embedding[inlier_rows]
            ):
                return _fit_linear(
                    projector, X[inlier_rows], embedding[inlier_rows]
                ) or projector, None
            coordinates = output
        except InputError as error:
            # The `transform` of densMAP always raises.
            if coordinates is projection or not isinstance(error.__cause__, NotImplementedError):
                raise
    elif coordinates is projection and hasattr(projection, "fit"):
        raise InputError("The projection has no transform and no embedding_. Fit it first.")
    embedding = _select_axes(coordinates, X.shape, has_components)
    return fit_surrogate(X[inlier_rows], embedding[inlier_rows], device=device)


@dataclass(frozen=True, eq=False)
class FunctionProjector(Projector):
    """A function or transformer, which receives copies in the table type of `schema`."""

    adapter: InputAdapter
    schema: FeatureSchema

    def compute_output(self, X: np.ndarray) -> np.ndarray:
        """Return all output axes."""
        with _convert_projection_errors():
            return _as_embedding(self.adapter(self.schema.restore_type(X.copy())))

    def transform(self, X: np.ndarray) -> np.ndarray:
        return self.compute_output(X)[:, :2]


@dataclass(frozen=True, eq=False)
class TorchProjector(Projector):
    """A torch module, whose Jacobian comes from autograd."""

    adapter: TorchAdapter

    def transform(self, X: np.ndarray) -> np.ndarray:
        with _convert_projection_errors():
            return _as_embedding(self.adapter(X))[:, :2]

    def linearize(self, X: np.ndarray, step: np.ndarray) -> Tangent:
        import torch

        with _convert_projection_errors(), torch.inference_mode(False), torch.enable_grad():
            inputs = self.adapter.convert(X).requires_grad_()
            embedding = _select_narrowest(self.adapter.forward(inputs.clone()))[:, :2]
            gradients = [
                torch.autograd.grad(axis.sum(), inputs, retain_graph=True)[0]
                for axis in embedding.T
            ]
        return _as_embedding(embedding), _as_embedding(torch.stack(gradients, dim=1))


@dataclass(frozen=True, eq=False)
class KernelProjector(Projector):
    """Kernel PCA without its offset. `squared_norms` are those of `samples`."""

    samples: np.ndarray
    squared_norms: np.ndarray
    weights: np.ndarray
    kernel: str
    gamma: float
    coef0: float
    degree: float

    def transform(self, X: np.ndarray) -> np.ndarray:
        batches = make_batch_slices(len(X), len(self.samples), classic.MAX_BATCH_DISTANCES)
        return np.concatenate([self._compute_kernel(X[rows]) @ self.weights for rows in batches])

    def _compute_kernel(self, X: np.ndarray) -> np.ndarray:
        values, squared_norms = X @ self.samples.T, np.square(X).sum(axis=1, keepdims=True)
        if self.kernel == "cosine":
            return values / np.sqrt(np.maximum(squared_norms * self.squared_norms, 1e-300))
        if self.kernel == "rbf":
            values -= squared_norms / 2
            values -= self.squared_norms / 2
            values *= 2 * self.gamma
            return np.exp(values, out=values)
        values *= self.gamma
        values += self.coef0
        if self.kernel == "sigmoid":
            return apply_tanh(values)
        return np.power(values, self.degree, out=values)


@dataclass(frozen=True, eq=False)
class PipelineProjector(Projector):
    """`projector.transform(preprocess(X)) + offset`."""

    preprocess: Callable[[np.ndarray], np.ndarray]
    projector: Projector
    offset: np.ndarray

    def transform(self, X: np.ndarray) -> np.ndarray:
        return self.projector.transform(self.preprocess(X)) + self.offset


def _wrap_projection(
    projection: Any, schema: FeatureSchema, X: Table
) -> tuple[FunctionProjector | TorchProjector, np.ndarray]:
    """Return `projection` as a projector, and all its output axes for `X`."""
    with _convert_projection_errors():
        if is_torch_module(projection):
            adapter, output = adapt_input(projection, X)
        else:
            function = getattr(projection, "transform", projection)
            inputs = schema.restore_type(copy_rows(X))
            adapter, output = adapt_input(function, inputs, schema.tensor_format)
        if isinstance(adapter, TorchAdapter):
            return TorchProjector(adapter), _as_embedding(output)
        return FunctionProjector(adapter, schema), _as_embedding(output)


def _compile_projection(
    projection: Any, last_step: Any, schema: FeatureSchema, X: np.ndarray
) -> Projector | None:
    """Return a faster equivalent of an estimator or pipeline, if it gives the same points."""
    # An unfitted estimator lacks attributes. Its own `transform` reports that, and other failures.
    with suppress(AttributeError, InputError), np.errstate(all="ignore"):
        if (projector := _compile_estimator(last_step)) is None:
            return None
        rng = np.random.default_rng(0)
        start, end = X[rng.integers(len(X), size=(2, 64))]
        probe = start + rng.uniform(-0.5, 0.5, start.shape) * (end - start)  # No tied neighbors.
        wrapper, expected = _wrap_projection(projection, schema, probe)
        if not isinstance(wrapper, FunctionProjector) or expected.shape[1] < 2:
            return None
        steps = projection[:-1] if last_step is not projection else []
        adapter = replace(wrapper.adapter, function=steps.transform if len(steps) else as_table)  # type: ignore[union-attr]
        apply_steps = replace(wrapper, adapter=adapter).compute_output
        extremes = np.vstack([probe, X.min(axis=0), X.max(axis=0)])
        preprocess = _fit_affine(apply_steps, extremes) or apply_steps
        errors = expected[:, :2] - projector.transform(preprocess(probe))
        offset = np.median(errors, axis=0)
        tolerance = 10 * RELATIVE_TOLERANCE * expected[:, :2].std()
        if np.mean(np.abs(errors - offset).max(axis=1) <= tolerance) >= 0.9:
            return PipelineProjector(preprocess, projector, offset)
    return None


def _compile_estimator(model: Any) -> Projector | None:
    """Return the first two axes, up to an offset, of a fitted Isomap, LLE or kernel PCA."""
    if hasattr(model, "projector_"):
        return model.projector_
    if type(model) is KernelPCA and model.kernel in KERNEL_NAMES:
        X = as_matrix(model.X_fit_).astype(float)
        parameters = model.kernel, model.gamma_, model.coef0, model.degree
        return KernelProjector(
            X, np.square(X).sum(axis=1), classic.compute_kernel_weights(model)[:, :2], *parameters
        )
    if type(model) not in (Isomap, LocallyLinearEmbedding) or model.n_neighbors is None:
        return None
    X = model.nbrs_._fit_X  # Neither estimator exposes its training samples.
    if not isinstance(X, np.ndarray) or model.nbrs_.effective_metric_ != "euclidean":
        return None
    samples = classic.NeighborIndex.from_samples(X.astype(float), model.n_neighbors)
    if type(model) is LocallyLinearEmbedding:
        return classic.LleProjector(
            samples, np.ascontiguousarray(model.embedding_[:, :2], float), model.reg
        )
    weights = np.ascontiguousarray(
        classic.compute_kernel_weights(model.kernel_pca_)[:, :2].T, float
    )
    return classic.IsomapProjector(
        samples, np.ascontiguousarray(model.dist_matrix_, float), weights, np.zeros(2)
    )


def _fit_affine(function: Callable[[np.ndarray], np.ndarray], X: np.ndarray) -> AffineMap | None:
    """Return `function` as an affine map, if it is one on `X` and far beyond."""
    center, step = X.mean(axis=0, dtype=float), np.nan_to_num(compute_column_std(X), posinf=1)
    probe = np.vstack([center, center + step, X, center + 10 * (X - center)])
    values = function(probe)

    def verify_weights(weights: np.ndarray) -> AffineMap | None:
        affine = AffineMap(center, weights, values[0])
        return affine if np.allclose(affine(probe), values, 0, 1e-6 * values.std(axis=0)) else None

    diagonal = (
        verify_weights((values[1] - values[0]) / step) if values.shape == probe.shape else None
    )
    if diagonal is not None or len(center) > MAX_AFFINE_FEATURES:
        return diagonal
    return verify_weights((function(center + np.diag(step)) - values[0]) / step[:, None])


def _is_deterministic(projector: Projector, X: np.ndarray, embedding: np.ndarray) -> bool:
    """Return whether the point of a sample is independent of chance and of the other samples."""
    rows, tolerance = _select_probe(embedding)
    return np.allclose(projector.transform(X[rows]), embedding[rows], rtol=0, atol=tolerance)


def _fit_linear(projector: Projector, X: np.ndarray, embedding: np.ndarray) -> Projector | None:
    """Return `projector` as a matrix, if it is linear on samples, between them and far beyond."""
    rows, tolerance = _select_probe(embedding)
    others = rows[::-1] - 1
    with suppress(InputError), np.errstate(all="ignore"):  # Its domain may be restricted.
        midpoints = projector.transform((X[rows] + X[others]) / 2)
        if not np.allclose(midpoints, (embedding[rows] + embedding[others]) / 2, 0, tolerance):
            return None
        center, step = X.mean(axis=0, dtype=float), np.nan_to_num(compute_column_std(X), posinf=1)
        far = center + 5 * step * np.random.default_rng(0).standard_normal((len(rows), len(center)))
        (point,), (jacobian,) = projector.linearize(center[None], step)
        linear = LinearProjector(jacobian.T, point - jacobian @ center)
        is_linear = np.allclose(linear.transform(far), projector.transform(far), 0, 10 * tolerance)
        if is_linear and np.allclose(linear.transform(X), embedding, 0, tolerance):
            return linear
    return None


def _select_probe(embedding: np.ndarray) -> tuple[np.ndarray, float]:
    """Return up to 32 row indices, and the tolerance for comparing their points."""
    rows = np.linspace(len(embedding) - 1, 1, min(len(embedding) // 2, 32) or 1).astype(int)
    return rows, RELATIVE_TOLERANCE * np.sqrt(embedding.var(axis=0).mean())


@contextmanager
def _convert_projection_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise InputError(
            f"The projection failed with {type(error).__name__}: {first_line}\nIt must be fitted, "
            "and take a table with the columns of X. Otherwise, pass its coordinates."
        ) from error


def _select_narrowest(output: Any) -> Any:
    """Select the embedding among several outputs, such as a VAE's reconstruction and mean."""
    if not isinstance(output, tuple | Mapping):
        return output
    parts = output.values() if isinstance(output, Mapping) else output
    matrices = [part for part in parts if getattr(part, "ndim", 0) == 2 and part.shape[1] >= 2]
    if not matrices:
        raise TypeError("None of its outputs has a row for each sample and two columns.")
    return min(matrices, key=lambda matrix: matrix.shape[1])


def _as_embedding(output: Any) -> np.ndarray:
    # SparsePCA drops the first axis for a single sample.
    return np.atleast_2d(np.asarray(as_table(_select_narrowest(output)), float))


def _select_axes(coordinates: Any, shape: tuple[int, ...], has_components: bool) -> np.ndarray:
    """Validate the `coordinates` of a table of `shape`, and return their first two axes."""
    coordinates = as_matrix(coordinates, "The embedding")
    row_count, width = coordinates.shape
    # One column per feature is a reconstruction or a scaling, unless the columns are components.
    is_embedding = has_components or width == 2 or width < shape[1]
    if row_count != shape[0] or width < 2 or not is_embedding:
        raise InputError(
            f"The embedding must have shape ({shape[0]}, 2), one point per row, not "
            f"{coordinates.shape}. Pass the two columns that you plot."
        )
    if not np.ptp(coordinates[:, :2], axis=0).any():
        raise InputError("The embedding maps every row to the same point.")
    return coordinates[:, :2].astype(float)


def fit_surrogate(
    X: np.ndarray, embedding: np.ndarray, random_state: int = 0, device: str = "cpu"
) -> tuple[Projector, float]:
    """Fit a projector from `X` to `embedding`. Return it, and its R² on a held-out fifth.

    It is linear if that is nearly exact, and a small network otherwise.
    """
    if len(X) < MIN_SURROGATE_SAMPLES:
        raise InputError(
            f"A surrogate for the embedding needs at least {MIN_SURROGATE_SAMPLES} rows to be "
            f"tested, not {len(X)}."
        )
    is_inlier = ~find_outlier_samples(embedding)
    if not is_inlier.all():
        X, embedding = X[is_inlier], embedding[is_inlier]
    order = np.random.default_rng(random_state).permutation(len(X))[:MAX_SURROGATE_SAMPLES]
    test, train = np.split(order, [len(order) // 5])
    center, scale = X.mean(axis=0, dtype=float), compute_column_std(X)
    output_center, output_scale = embedding.mean(axis=0), np.sqrt(embedding.var(axis=0).mean())
    inputs, targets = (X[train] - center) / scale, (embedding[train] - output_center) / output_scale

    def evaluate_network(network: NumpyNetwork) -> tuple[Projector, float]:
        network = network.fold_output_scaling(output_center, output_scale)
        network = network.fold_input_scaling(center, scale)
        surrogate: Projector = EncoderProjector(network)
        if len(network.weights) == 1:
            surrogate = LinearProjector(*network.weights, *network.biases)
        error = np.square(surrogate.transform(X[test]) - embedding[test]).mean()
        return surrogate, float(1 - error / embedding[test].var(axis=0).mean())

    fits = []
    if X.shape[1] <= 2000:
        solution = np.linalg.lstsq(np.c_[inputs, np.ones(len(train))], targets, rcond=1e-6)[0]
        fits.append(evaluate_network(NumpyNetwork((solution[:-1],), (solution[-1],))))
    if X.shape[1] > MAX_DIRECT_WIDTH and not _has_fidelity(fits, EXACT_FIDELITY):
        # A full-width first layer would keep its random initialization in most directions.
        basis = _find_directions(inputs, targets)
        network = _fit_network(inputs @ basis, targets, random_state, device)
        first, *rest = network.weights
        fits.append(evaluate_network(replace(network, weights=(basis @ first, *rest))))
    if not _has_fidelity(fits, GOOD_FIDELITY if X.shape[1] > MAX_DIRECT_WIDTH else EXACT_FIDELITY):
        fits.append(evaluate_network(_fit_network(inputs, targets, random_state, device)))
    surrogate, fidelity = max(fits, key=lambda fit: fit[1])
    if not fidelity >= MIN_FIDELITY:
        rounded = np.floor(100 * fidelity) / 100  # Never rounded up to the limit.
        raise InputError(
            "The features do not predict this embedding well enough to explain it: a surrogate has "
            f"a held-out fidelity (R²) of {rounded:.2f}, and {MIN_FIDELITY:.2f} is needed."
        )
    return surrogate, fidelity


def _has_fidelity(fits: list[tuple[Projector, float]], min_fidelity: float) -> bool:
    return any(fidelity >= min_fidelity for _, fidelity in fits)


def _fit_network(X: np.ndarray, embedding: np.ndarray, seed: int, device: str) -> NumpyNetwork:
    from planewise.networks.training import fit_regressor  # torch imports slowly.

    return fit_regressor(X, embedding, seed, device)


def _find_directions(X: np.ndarray, embedding: np.ndarray) -> np.ndarray:
    """Find a basis from sliced inverse regression (Li 1991) and from PCA."""
    anchors = embedding[: min(100, len(X) // 5)]  # The samples are shuffled.
    regions = KDTree(anchors).query(embedding)[1] == np.arange(len(anchors))[:, None]
    region_sums = regions @ X / np.sqrt(regions.sum(axis=1, keepdims=True).clip(min=1))
    axes = [randomized_svd(each, DIRECTION_COUNT, random_state=0)[2] for each in (region_sums, X)]
    basis = np.linalg.qr(np.vstack(axes).T)[0]
    return basis / (X @ basis).std()
