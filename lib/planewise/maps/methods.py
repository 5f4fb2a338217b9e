"""`decision_map`, and the pair of a projection and an inverse that each method fits."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import RandomState

from planewise.features import FeatureSpace, HiddenSpace, Samples, fit_feature_space
from planewise.inverses import (
    INVERSE_NAMES,
    Transform,
    as_embedding,
    fit_feature_inverse,
    validate_sample_count,
)
from planewise.maps.fisher import FisherMetric
from planewise.maps.grid import WIDE_FEATURE_COUNT, Grid
from planewise.maps.guided import fit_guided_surface
from planewise.maps.map import DecisionMap
from planewise.maps.surface import Surface
from planewise.models import Inputs, adapt_input, copy_rows, is_streamed
from planewise.parallel import show_elapsed_time
from planewise.projections import UmapProjection, fit_projection, fit_umap, optimize_umap_layout
from planewise.tables import Table, align_rows, as_table
from planewise.validation import InputError, validate_choice, validate_integer, validate_real

METHODS = ("guided", "dbm", "sdbm", "deepview", "pca")
#: The methods whose inverse is fitted separately from the projection.
DEFAULT_INVERSES = {"dbm": "nninv", "deepview": "triangulated", "pca": "linear"}
DEEPVIEW_NEIGHBOR_COUNT = 30
MAX_FULL_GRID_OUTPUTS = 100  # With more, scoring every pixel costs more than fitting the map.
PADDING = 0.03  # Around the embedding, as a fraction of its size.


def decision_map(
    model: Any,
    X: Any,
    y: Any = None,
    method: str | Callable[..., tuple[Any, Any]] = "guided",
    resolution: int | tuple[int, int] = 500,
    random_state: int = 0,
    *,
    feature_layer: Any = "auto",
    samples: Any = None,
    classes: Sequence[Any] | None = None,
    output_type: str = "auto",
    batch_size: int | None = None,
    projection: Any = None,
    inverse: Any = None,
    geometry: float = 1.0,
    scaling: str = "auto",
    refine: bool | None = None,
    device: str = "cpu",
) -> DecisionMap:
    """Color each pixel p by model(inverse(p)), where `inverse` inverts a projection of `X`.

    Parameters
    ----------
    model : fitted classifier, torch module, or function
        It receives copies of real and synthetic samples in the type, dtypes and device of `X`.
    X : table of any library, or array or tensor of shape (n_samples, ...)
        Samples as the model takes them, with any categories and missing values. Also a Dataset or a
        DataLoader, with its labels and in the order of its dataset; a tokenizer's output; or texts.
    y : array-like of shape (n_samples,), default=None
        The labels, which color the samples.
    method : {"guided", "dbm", "sdbm", "deepview", "pca"} or function, default="guided"
        "guided" positions a sample in the zone of its predicted class, at a depth that follows its
        margin, next to its runner-up class. The others are UMAP with NNInv, SSNP, DeepView, and
        PCA. A function `method(model, X, y, random_state)` returns `(projection, inverse)`.
    resolution : int or (rows, columns), default=500
    random_state : int, default=0
    feature_layer : str or submodule, default="auto"
        The space of the map: "input", the output of a torch module's named layer, or "penultimate",
        the input of its last linear layer. "auto" is "penultimate" if a sample has over 2,000
        values or cannot be interpolated, and otherwise "input". For a hidden layer, the activations
        take the role of `X` in `method`, `projection` and `inverse`.
    samples : sequence of texts or images, default=None
        What galleries and the explorer show for each sample, such as the sentence of an embedding.
    classes : sequence of shape (n_classes,), default=None
        The label of each output. None takes the model's `classes_`, else the categories of a
        Categorical `y`, else its sorted labels, and raises if another order fits clearly better.
    output_type : {"auto", "probabilities", "logits", "scores", "labels"}, default="auto"
        The meaning of the model's output. Logits and uncalibrated scores go through a softmax.
        "auto" reads outputs in [0, 1] as probabilities, and others as the logits of a module or
        function, or as the scores of an estimator.
    batch_size : int, default=None
        The most samples per call of the model. None allows 2²⁰ features, and at most 8,192 samples.
    projection : str, transformer, function or array of shape (n_samples, 2), default=None
        Replaces `method`: a name for `fit_projection`, a fitted projection, or its coordinates.
    inverse : str, transformer or function, default=None
        A name for `fit_inverse`, or a function `inverse(embedding, X, random_state)` that fits one,
        replaces the inverse of any method and keeps its layout. Beside `projection`, it may also be
        a function of points or an object with `inverse_transform`, and None means "nninv".
    geometry : float, default=1.0
        From 0 to 100: the weight of margin and runner-up class against sample similarity in a
        guided map. At 0, only the zone of a sample is prescribed.
    scaling : {"auto", "minmax"}, default="auto"
        The scaling of numbers for the projection; the model receives the data's own units. "auto"
        compresses long tails, excludes outliers from the range, decodes a discrete column to values
        that occur, and gives all values of an image one scale. "minmax" is the papers' protocol.
    refine : bool, default=None
        Evaluate only a lattice, the pixels under samples, boundaries, and a random check. None does
        so above 2,000 encoded features or 100 outputs.
    device : str, default="cpu"
        The device on which networks train.

    Returns
    -------
    DecisionMap

    Examples
    --------
    >>> import planewise as pw
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> iris = pw.load_dataset("iris")
    >>> model = DecisionTreeClassifier(random_state=0).fit(iris.X, iris.y)
    >>> pw.decision_map(model, iris.X, iris.y, "pca", resolution=50)
    DecisionMap(pca: 50 x 50 pixels, 3 classes)
    """
    Grid.from_extent((0, 1, 0, 1), resolution)  # Validates resolution before any training.
    validate_integer("random_state", random_state, 0, 2**32 - 1)
    validate_real("geometry", geometry, 0, 100)
    if inverse is not None:
        _validate_inverse(inverse, projection)
    space, fitted = fit_feature_space(
        model,
        X,
        y,
        feature_layer,
        scaling,
        classes=classes,
        output_type=output_type,
        batch_size=batch_size,
    )
    fitted = fitted.with_previews(samples)
    if len(fitted) < 5 or space.feature_count < 2:
        raise InputError(
            "A map needs at least 5 rows and 2 features, "
            f"not {len(fitted)} and {space.feature_count}."
        )

    fitter = SurfaceFitter(space, fitted, random_state, device)
    if projection is not None:
        surface = fitter.fit_custom(projection, "nninv" if inverse is None else inverse)
    elif callable(method):
        if isinstance(space, HiddenSpace) or is_streamed(X):
            X, y = copy_rows(fitted.inputs), fitted.labels
        pair = method(space.head if isinstance(space, HiddenSpace) else model, X, y, random_state)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(
                f"method must return (projection, inverse), not {type(pair).__name__}."
            )
        surface = fitter.fit_custom(pair[0], pair[1] if inverse is None else inverse)
        surface = replace(surface, name=getattr(method, "__name__", surface.name))
    else:
        surface = fitter.fit_named(validate_choice("method", method, METHODS), inverse, geometry)
    grid = Grid.from_points(np.vstack([surface.embedding, *surface.corners]), resolution, PADDING)
    if refine is None:
        refine = space.feature_count > WIDE_FEATURE_COUNT
        refine |= len(space.classifier.classes) > MAX_FULL_GRID_OUTPUTS
    return DecisionMap.from_surface(space, surface, fitted, grid, refine)


@dataclass(frozen=True, eq=False)
class SurfaceFitter:
    """Fits a projection of `samples`, and then an inverse on its embedding."""

    space: FeatureSpace
    samples: Samples
    random_state: int
    device: str

    @cached_property
    def features(self) -> np.ndarray:
        """The encoded samples."""
        with show_elapsed_time("Encoding samples"):
            return self.space.transform(self.samples.inputs)

    def fit_named(self, method: str, inverse: Any, geometry: float) -> Surface:
        """Fit one of `METHODS`. An `inverse` replaces the method's own, and keeps its layout."""
        name = method if inverse is None else f"{method}, {_get_name(inverse)}"
        inverse = DEFAULT_INVERSES.get(method) if inverse is None else inverse
        if inverse in ("triangulated", "kernel"):
            validate_sample_count(len(self.samples))
        if method in DEFAULT_INVERSES:
            embedding, transform = _fit_published_projection(
                self.space, self.features, method, self.random_state
            )
            project = partial(_project_inputs, self.space, transform)
            return Surface(name, embedding, self.fit_inverse(inverse, embedding), project)
        if method == "guided":
            surface = fit_guided_surface(self.space, self.samples, geometry, self.random_state)
        else:
            surface = self._fit_sdbm()
        if inverse is None:
            return surface
        return replace(surface, name=name, inverse=self.fit_inverse(inverse, surface.embedding))

    def fit_custom(self, projection: Any, inverse: Any) -> Surface:
        """Combine any `projection` and `inverse` that `decision_map` accepts."""
        _validate_inverse(inverse, projection)
        inputs = self.samples.inputs
        project: Callable[[Inputs], Any] | None = None
        if isinstance(projection, str):
            fitted = fit_projection(
                projection, self.features, self.random_state, device=self.device
            )
            embedding = fitted.embedding
            project = partial(_project_inputs, self.space, fitted.transform)
        elif hasattr(projection, "shape"):  # Coordinates. `DataFrame.transform` is no projection.
            embedding = align_rows(projection, inputs, "projection")
        elif callable(function := getattr(projection, "transform", projection)):
            probe = copy_rows(inputs, slice(32))
            adapter = _call_user_function("projection", partial(adapt_input, function), probe)[0]
            project = partial(_apply_user_projection, adapter)
            embedding = project(inputs)
        else:
            embedding = getattr(projection, "embedding_", projection)
        embedding = as_embedding(embedding, len(self.samples), "projection")
        name = f"{_get_name(projection)} and {_get_name(inverse)}"
        return Surface(name, embedding, self.fit_inverse(inverse, embedding), project)

    def fit_inverse(self, inverse: Any, embedding: np.ndarray) -> Transform:
        """Return `inverse` as a function from points to features, after fitting it if necessary."""
        if isinstance(inverse, str):
            return fit_feature_inverse(
                inverse, embedding, self.features, self.random_state, self.device
            )
        if _is_fitting_function(inverse):
            X = as_table(copy_rows(self.samples.inputs))
            inverse = _call_user_function(
                "inverse", inverse, embedding.copy(), X, self.random_state
            )
            if not callable(getattr(inverse, "inverse_transform", inverse)):
                raise InputError(
                    "inverse(embedding, X, random_state) must return a function of points or an "
                    f"object with `inverse_transform`, not {type(inverse).__name__}."
                )
        return partial(_apply_user_inverse, self.space, inverse)

    def _fit_sdbm(self) -> Surface:
        from planewise.networks.decoders import fit_ssnp

        targets = self.samples.predictions.class_indices
        if self.samples.labels is not None:
            targets = np.unique(self.samples.labels, return_inverse=True)[1]
        encoder, decoder = fit_ssnp(self.features, targets, self.random_state, self.device)
        embedding = encoder(self.features).astype(float)
        return Surface("sdbm", embedding, decoder, partial(_project_inputs, self.space, encoder))


def _fit_published_projection(
    space: FeatureSpace, features: np.ndarray, method: str, random_state: int
) -> tuple[np.ndarray, Transform]:
    if method == "pca":
        from sklearn.decomposition import PCA

        with show_elapsed_time("Principal components"):
            pca = PCA(2, random_state=random_state).set_output(transform="default").fit(features)
        return pca.transform(features), pca.transform
    if method == "dbm":
        umap = fit_umap(features, random_state)
    else:
        k = min(DEEPVIEW_NEIGHBOR_COUNT, len(features) - 1)
        search = partial(FisherMetric.fit(space, features, random_state).find_neighbors, k)
        layout = optimize_umap_layout(features, search(features), RandomState(random_state))
        umap = UmapProjection(layout, search)
    return umap.embedding, umap.transform


def _get_name(part: Any) -> str:
    return part if isinstance(part, str) else "your own"


def _validate_inverse(inverse: Any, projection: Any) -> None:
    if isinstance(inverse, str):
        validate_choice("inverse", inverse, INVERSE_NAMES)
    elif projection is None and not _is_fitting_function(inverse):
        raise InputError(
            "An inverse that is already fitted requires `projection`. To keep the layout of "
            "`method`, pass a name, or a function (embedding, X, random_state) that returns one."
        )
    elif not callable(getattr(inverse, "inverse_transform", inverse)):
        raise InputError(
            f"inverse must be one of {', '.join(INVERSE_NAMES)}, a function, or have "
            f"`inverse_transform`, which {type(inverse).__name__} lacks."
        )


def _is_fitting_function(inverse: Any) -> bool:
    """Return whether `inverse` requires more arguments than the points."""
    try:
        signature = inspect.signature(inverse)
    except (TypeError, ValueError):  # Not callable, or a builtin without a signature.
        return False
    try:
        signature.bind("points")
    except TypeError:
        return True
    return False


def _project_inputs(space: FeatureSpace, transform: Transform, inputs: Inputs) -> np.ndarray:
    return transform(space.transform(inputs))


def _apply_user_projection(function: Callable[[Inputs], Any], inputs: Inputs) -> Table:
    return as_table(_call_user_function("projection", function, copy_rows(inputs)), "projection")


def _apply_user_inverse(space: FeatureSpace, inverse: Any, points: np.ndarray) -> np.ndarray:
    function = getattr(inverse, "inverse_transform", inverse)
    table = as_table(_call_user_function("inverse", function, points.copy()), "inverse")
    if isinstance(table, np.ndarray) and hasattr(inverse, "feature_names_in_"):
        table = pd.DataFrame(table, columns=inverse.feature_names_in_, copy=False)
    return space.transform(table)


def _call_user_function(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise InputError(
            f"Your {name} raised {type(error).__name__}: {error} A projection must be fitted and "
            "take X as it is given here, and an inverse must take points of shape (n, 2), or "
            "(embedding, X, random_state) if it is to be fitted."
        ) from error
