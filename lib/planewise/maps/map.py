"""`DecisionMap`: the evaluated pixels and samples of a map, and the maps derived from it."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import permutations
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from planewise.dimension import Estimator, LocalDimension, estimate_grid_dimension
from planewise.features import FeatureSpace, HiddenSpace, InputSpace, Samples, require_input_space
from planewise.inverses import as_points
from planewise.maps import display
from planewise.maps.explorer import build_map_explorer
from planewise.maps.grid import Grid, evaluate_adaptive_grid, evaluate_full_grid
from planewise.maps.layers import LAYERS, find_boundary_steps
from planewise.maps.quality import Quality, compute_quality
from planewise.maps.surface import Surface
from planewise.models import copy_rows, validate_labels
from planewise.tables import Table, as_table, get_library
from planewise.validation import (
    InputError,
    validate_choice,
    validate_integer,
    validate_positive,
    validate_real,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

    from planewise.plotting.explorer import Widget

MAX_DIMENSION_VALUES = 2_000_000_000  # Pixels x features in `local_dimension`: 8 GB in float32.
ANCHOR_RESOLUTION = 24  # Of the grid on which `toward_boundary` computes its steps.


@dataclass(frozen=True, eq=False, repr=False)
class DecisionMap:
    """A classifier's labels and confidence on a surface in data space, as images.

    `decision_map` creates one. Methods that return another map reuse the fit. A map pickles if its
    model does.

    Attributes
    ----------
    class_indices : ndarray of shape (rows, columns)
        The index in `classes` of each pixel's label. Row 0 is at the bottom.
    confidence : ndarray of shape (rows, columns)
        The probability of that label, or its normalized score unless `has_probabilities`.
    embedding : ndarray of shape (n_samples, 2)
        The points of the displayed samples: those of the fit, or of `with_rows`.
    """

    space: FeatureSpace
    surface: Surface
    fitted_samples: Samples
    samples: Samples
    embedding: np.ndarray
    grid: Grid
    refine: bool
    class_indices: np.ndarray
    confidence: np.ndarray
    comparison: tuple[FeatureSpace, Samples] | None = None  # Of the model given to `compare`.

    @classmethod
    def from_surface(
        cls, space: FeatureSpace, surface: Surface, samples: Samples, grid: Grid, refine: bool
    ) -> Self:
        """Evaluate the classifier of `space` on `surface`, at the pixels of `grid`."""
        empty = np.empty((0, 0))
        state = space, surface, samples, samples, surface.embedding, grid, refine
        return cls(*state, empty, empty)._evaluate_pixels()

    @property
    def X(self) -> Table:
        """The map's copy of the displayed samples or their activations, in pandas or NumPy."""
        return as_table(self.samples.inputs)

    @property
    def y(self) -> np.ndarray | None:
        """The label of each sample, or None."""
        return self.samples.labels

    @property
    def feature_layer(self) -> str:
        """The layer that is mapped: "input", "penultimate", or the name of a submodule."""
        return self.space.layer_name if isinstance(self.space, HiddenSpace) else "input"

    @property
    def classes(self) -> np.ndarray:
        """The label of each of the model's outputs."""
        return self.space.classifier.classes

    @property
    def has_probabilities(self) -> bool:
        """False if `confidence` and `probabilities` come from uncalibrated scores or labels."""
        return self.space.classifier.has_probabilities

    @property
    def predictions(self) -> np.ndarray:
        """The predicted label of each sample."""
        return self.classes[self.samples.predictions.class_indices]

    @property
    def probabilities(self) -> np.ndarray:
        """The probability or normalized score of each sample and class."""
        return self.samples.predictions.probabilities

    @property
    def labels(self) -> np.ndarray:
        """The predicted label of each pixel. Row 0 is at the bottom."""
        return self.classes[self.class_indices]

    @property
    def points(self) -> np.ndarray:
        """The pixel centers, in the order of `labels.ravel()`."""
        return self.grid.points

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """The map's (left, right, bottom, top)."""
        return self.grid.extent

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The fitted embedding's (left, right, bottom, top), without padding."""
        return Grid.from_points(self.surface.embedding, 2).extent

    @property
    def missing_classes(self) -> list[Any]:
        """The classes that have no pixel."""
        return np.delete(self.classes, np.unique(self.class_indices)).tolist()

    @cached_property
    def misdrawn(self) -> np.ndarray:
        """Whether the prediction for each sample differs from that of the map at its point."""
        return self.classify_points(self.embedding)[0] != self.samples.predictions.class_indices

    @cached_property
    def extrapolation(self) -> np.ndarray:
        """The pixels that are farther from the samples than the samples are from each other."""
        return LAYERS["extrapolation"].compute(self)

    @property
    def rows(self) -> pd.DataFrame:
        """One row per sample, with the index of `X`.

        `x` and `y` are the sample's point, and `label` is None if no labels were given. The other
        columns are the model's output for the real sample: `prediction`, `confidence`, the
        runner-up class `rival`, and `margin`. `confidence` is a probability only if
        `has_probabilities`. `margin` is zero at the model's decision threshold and never negative.
        Its unit is log-probability; probability for a model that counts votes; or that of
        `decision_function`, if that decides. `rival` is None if several classes tie at probability
        zero. `compare` adds `other prediction`.
        """
        predictions = self.samples.predictions
        runners_up = self.classes[predictions.runner_up_indices]
        if not predictions.has_runner_up.all():
            runners_up = np.where(
                predictions.has_runner_up, runners_up.astype(object), np.array(None)
            )
        columns = {
            "x": self.embedding[:, 0],
            "y": self.embedding[:, 1],
            "label": self.y,
            "prediction": self.predictions,
            "confidence": predictions.confidence,
            "rival": runners_up,
            "margin": predictions.margins,
        }
        if self.comparison is not None:
            columns["other prediction"] = self.other.predictions
        return pd.DataFrame(columns, index=self.samples.index)

    @cached_property
    def other(self) -> Self:
        """After `compare`, the map of the other model on the same surface and samples."""
        if self.comparison is None:
            raise InputError("This map has one model. Call `compare` with another first.")
        space, samples = self.comparison
        return self._evaluate_pixels(space=space, samples=samples, comparison=None)

    @property
    def disagreement(self) -> np.ndarray:
        """After `compare`, the pixels on which the two models differ."""
        return self.labels != self.other.labels

    @property
    def flipped(self) -> np.ndarray:
        """After `compare`, whether the two models differ on each real sample."""
        return self.predictions != self.other.predictions

    @property
    def flips(self) -> pd.DataFrame:
        """After `compare`, the `rows` that are `flipped`."""
        return self.rows[self.flipped]

    def project(self, X: Any) -> np.ndarray:
        """Project samples to the plane.

        Parameters
        ----------
        X : table or array, or one sample
            Columns are matched by name, if both `X` and the map have names.

        Returns
        -------
        ndarray of shape (n_samples, 2)
        """
        return self.surface.project(self.space.read_inputs(X))

    def backproject(self, points: Any) -> Any:
        """Return the synthetic samples on which the model is evaluated at `points`.

        Parameters
        ----------
        points : array-like of shape (n_points, 2) or (2,)

        Returns
        -------
        table, array or tensor
            In the units, type and dtypes of the fitted `X`. For an AnnData, a DataFrame. For a
            hidden layer, its flattened activations.
        """
        if not isinstance(space := self.space, InputSpace):
            return self.surface.synthesize_inputs(space, as_points(points))
        table = self.surface.decode_points(space, as_points(points))
        is_anndata = get_library(self.samples.inputs) == "anndata"
        return table if is_anndata else space.input_format.convert_table(table)

    def classify_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the class index and the confidence at `points`, of shape (n_points, 2)."""
        synthesize = partial(self.surface.synthesize_inputs, self.space)
        return self.space.classifier.classify(points, synthesize)

    def window(
        self, extent: Sequence[float] | None = None, resolution: int | tuple[int, int] | None = None
    ) -> Self:
        """Resample any part of the plane.

        Parameters
        ----------
        extent : (left, right, bottom, top), default=None
        resolution : int or (rows, columns), default=None
            None keeps the map's own value.

        Returns
        -------
        DecisionMap
        """
        extent = self.extent if extent is None else extent
        resolution = self.grid.shape if resolution is None else resolution
        return self._evaluate_pixels(grid=Grid.from_extent(extent, resolution))

    def with_rows(self, X: Any, y: Any = None, *, samples: Any = None) -> Self:
        """Display other samples, such as held-out ones, on the same pixels.

        Parameters
        ----------
        X : table or array, or one sample
        y : array-like of shape (n_samples,), default=None
        samples : sequence of texts or images, default=None
            As for `decision_map`.

        Returns
        -------
        DecisionMap

        Examples
        --------
        >>> import planewise as pw
        >>> iris = pw.load_dataset("iris")
        >>> model = pw.fit_classifier("logistic", iris.X[::2], iris.y[::2])
        >>> decision_map = pw.decision_map(model, iris.X[::2], iris.y[::2], resolution=50)
        >>> rows = decision_map.with_rows(iris.X[1::2], iris.y[1::2]).rows
        >>> rows.loc[[1, 51], ["prediction", "rival"]]
            prediction       rival
        1       setosa  versicolor
        51  versicolor   virginica
        """
        samples, comparison = self.space.read_samples(X, y).with_previews(samples), self.comparison
        if comparison is not None:
            comparison = comparison[0], comparison[0].predict_samples(samples)
        embedding = self.surface.project(samples.inputs)
        return replace(self, samples=samples, embedding=embedding, comparison=comparison)

    def with_model(
        self,
        model: Any,
        *,
        classes: Sequence[Any] | None = None,
        output_type: str = "auto",
        batch_size: int | None = None,
    ) -> Self:
        """Evaluate another model on the same surface and samples, without training.

        Parameters
        ----------
        model : fitted classifier, torch module, or function
        classes, output_type, batch_size
            As for `decision_map`. The outputs of a function follow this map's `classes` by default.

        Returns
        -------
        DecisionMap
            Samples keep their points: a projection that evaluates a model keeps the first one.
        """
        space, samples = self._adapt_model(model, classes, output_type, batch_size)
        return self._evaluate_pixels(space=space, samples=samples, comparison=None)

    def compare(
        self,
        other: Any,
        *,
        classes: Sequence[Any] | None = None,
        output_type: str = "auto",
        batch_size: int | None = None,
    ) -> Self:
        """Compare the model with another, on the same surface and samples.

        On a map of a hidden layer, `other` computes its own activations from the real samples. At a
        pixel, they are estimated from the first network's by a linear regression.

        Parameters
        ----------
        other : fitted classifier, torch module, or function
        classes, output_type, batch_size
            As for `with_model`.

        Returns
        -------
        DecisionMap
            `flips` lists the real samples on which the models differ, and `disagreement` marks the
            pixels. `other` is the map of the other model.

        Examples
        --------
        >>> import planewise as pw
        >>> iris = pw.load_dataset("iris")
        >>> linear = pw.fit_classifier("logistic", iris.X, iris.y, scale=False)
        >>> tree = pw.fit_classifier("tree", iris.X, iris.y)
        >>> comparison = pw.decision_map(linear, iris.X, iris.y, resolution=50).compare(tree)
        >>> comparison.flips.index.tolist()
        [70, 77, 83, 106]
        """
        space, samples = self._adapt_model(other, classes, output_type, batch_size)
        validate_labels(space.classifier.classes, self.classes)
        return replace(self, comparison=(space, samples))

    def quality(self, X_test: Any, y_test: Any = None) -> Quality:
        """Score the map on held-out samples. Depths are measured on the map's own pixels.

        Parameters
        ----------
        X_test : table or array
        y_test : array-like of shape (n_samples,), default=None

        Returns
        -------
        Quality
        """
        return compute_quality(self.with_rows(X_test, y_test))

    def layer(self, name: str) -> np.ndarray:
        """Compute one value per pixel.

        Parameters
        ----------
        name : {"confidence", "distance", "extrapolation", "stretch", "dimension", "boundary"}

        Returns
        -------
        ndarray of shape (rows, columns)
        """
        if name == "extrapolation":
            return self.extrapolation
        return LAYERS[validate_choice("layer", name, LAYERS)].compute(self)

    def local_dimension(
        self,
        n_neighbors: int | None = None,
        threshold: float = 0.95,
        *,
        estimator: Estimator = "pca",
        rule: str = "cumulative",
        device: str = "cpu",
    ) -> LocalDimension:
        """Estimate the intrinsic dimension at each pixel, among all backprojected pixels.

        The estimate uses the continuous surface, before discrete values are rounded, in scaled
        units. Under `scaling="minmax"` it uses the units of `X`, which the papers scale first.

        Parameters
        ----------
        n_neighbors, threshold, estimator, rule, device
            As for `planewise.local_dimension`.

        Returns
        -------
        LocalDimension
            With one value per pixel, in the order of `points`.
        """
        if self.class_indices.size * self.space.feature_count > MAX_DIMENSION_VALUES:
            raise InputError(
                f"{self.class_indices.size:,} pixels x {self.space.feature_count:,} features "
                f"exceed {MAX_DIMENSION_VALUES:,} values. Lower the resolution."
            )
        units = np.ones(self.space.feature_count)
        if isinstance(self.space, InputSpace) and self.space.encoder.scaling == "minmax":
            units[: len(self.space.encoder.numeric_names)] = self.space.encoder.scale.span
        elif isinstance(self.space, HiddenSpace):
            units = self.space.span
        units = (units / units.max()).astype(np.float32)

        def compute_features(points: np.ndarray) -> np.ndarray:
            return self.surface.inverse(points) * units

        points = self.points.reshape(*self.grid.shape, 2)
        return estimate_grid_dimension(
            compute_features, points, n_neighbors, threshold, rule, device, estimator
        )

    def through(self, sample: Any, amount: float = 1.0, radius: float = 0.15) -> Self:
        """Bend the surface to pass exactly through a sample.

        Parameters
        ----------
        sample : one sample, or int
            An int is the position of a sample in the map's `X`.
        amount : float, default=1.0
            The fraction of the distance to the sample that the surface moves.
        radius : float, default=0.15
            The width of the bend, as a fraction of the embedding's width.

        Returns
        -------
        DecisionMap
        """
        amount, radius = validate_real("amount", amount), validate_positive("radius", radius)
        if isinstance(sample, Integral):
            index = validate_integer("sample", sample, 0, len(self.samples) - 1)
            inputs, center = copy_rows(self.samples.inputs, [index]), self.embedding[[index]]
        else:
            inputs = copy_rows(self.space.read_inputs(sample))
            center = self.surface.project(inputs)
            if len(center) != 1:
                raise InputError(f"sample must be one sample, not {len(center)}.")
        surface = self.surface.bend_through(self.space, inputs, center, amount, radius)
        return self._evaluate_pixels(surface=surface)

    def along(self, direction: Any, amount: float = 1.0) -> Self:
        """Shift the surface by `amount` × `direction`, in the data's units.

        Parameters
        ----------
        direction : name, array-like of shape (n_features,), or amounts by name
            `Explanation.between` returns amounts by name. Discrete and integer columns are rounded.
        amount : float, default=1.0

        Returns
        -------
        DecisionMap
        """
        encoder = require_input_space(self.space, "along").encoder
        surface = self.surface.shift_along(encoder, direction, validate_real("amount", amount))
        return self._evaluate_pixels(surface=surface)

    def toward_boundary(self, amount: float = 0.8) -> Self:
        """Move the surface toward the nearest decision boundary.

        Parameters
        ----------
        amount : float, default=0.8
            At 1 the surface lies on the boundary, and above 1 beyond it.

        Returns
        -------
        DecisionMap
        """
        amount = validate_real("amount", amount)
        anchors = self.grid.limit_resolution(ANCHOR_RESOLUTION)
        references = self.space.transform(self.fitted_samples.inputs)
        steps = find_boundary_steps(self.space, references, self.surface.inverse(anchors.points))
        steps = (amount * np.nan_to_num(steps)).astype(np.float32)
        surface = self.surface.add_offset("pulled", anchors.compute_interpolation, steps)
        return self._evaluate_pixels(surface=surface)

    def follow(self, explanation: Any) -> pd.DataFrame:
        """Apply each translation of an explanation, and measure its effect on the predictions.

        Parameters
        ----------
        explanation : Explanation
            The result of `explain_groups` on the map's `X`.

        Returns
        -------
        DataFrame
            For each `source` and `target`: the target's most frequent predicted `class`, the share
            of the source's samples with that class `before` and `after` the translation, the arrow
            (`x`, `y`, `dx`, `dy`) of their mean point, and whether the pair is `explained`.
        """
        space = require_input_space(self.space, "follow")
        if len(explanation.embedding) != len(self.samples):
            raise InputError(
                f"The explanation has {len(explanation.embedding)} samples, "
                f"but the map has {len(self.samples)}."
            )
        class_indices, records = self.samples.predictions.class_indices, []
        for (source, rows), (target, target_rows) in permutations(explanation.members.items(), 2):
            table = as_table(copy_rows(self.samples.inputs, rows))
            translated = space.read_samples(explanation.apply(table, source, target))
            expected = np.bincount(class_indices[target_rows]).argmax()
            before = np.mean(class_indices[rows] == expected)
            after = np.mean(translated.predictions.class_indices == expected)
            start = self.embedding[rows].mean(axis=0)
            step = self.surface.project(translated.inputs).mean(axis=0) - start
            records.append((source, target, self.classes[expected], before, after, *start, *step))
        columns = ["source", "target", "class", "before", "after", "x", "y", "dx", "dy"]
        pairs = explanation.pairs[["source", "target", "explained"]]
        return pd.DataFrame(records, columns=columns).merge(pairs)

    def plot(
        self,
        ax: Axes | None = None,
        layer: str | None = None,
        explanation: Any = None,
        *,
        legend: bool = True,
        samples: bool = True,
        extrapolation: bool = True,
        hue: Any = None,
        focus: Any = None,
    ) -> Axes:
        """Draw the zones or a layer. After `compare`, the pixels that differ are striped.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            None creates a figure.
        layer : str, default=None
            A name that `layer` accepts.
        explanation : Explanation, default=None
            Its explained pairs are drawn as arrows.
        legend : bool, default=True
            Add the legend or the color bar, within the space of `ax`.
        samples : bool, default=True
            Draw the samples over the zones: misclassified ones with a ring and misdrawn ones with a
            cross, or after `compare`, flipped ones with a diamond.
        extrapolation : bool, default=True
            Hatch the pixels that are far from all samples.
        hue : column name or array-like of shape (n_samples,), default=None
            Colors the samples, also over a layer. None uses the label, or else the prediction.
        focus : class or sequence of classes, default=None
            Color only these zones, and draw only samples with such a label or prediction.

        Returns
        -------
        matplotlib Axes
        """
        return display.plot_map(
            self, ax, layer, explanation, legend, samples, extrapolation, hue, focus
        )

    def plot_gallery(
        self,
        kind: str | Sequence[Any] = "errors",
        count: int = 12,
        *,
        ax: Axes | None = None,
        image: Sequence[int] | None = None,
    ) -> Axes:
        """Draw real samples, as images, texts or values, with their labels and predictions.

        Parameters
        ----------
        kind : {"errors", "low_margin"} or pair of classes, default="errors"
            Errors are ordered by decreasing margin. A pair selects the samples whose label and
            prediction are both in it: errors first, then by the difference of the two scores.
        count : int, default=12
            The maximum number of samples, up to 200. The title says how many qualify.
        ax : matplotlib Axes, default=None
            None creates a figure.
        image : (height, width), default=None
            The shape in which to display a flat sample as an image.

        Returns
        -------
        matplotlib Axes
        """
        return display.plot_gallery(self, kind, count, ax, image)

    def plot_values(
        self,
        values: Any,
        ax: Axes | None = None,
        *,
        label: str | None = None,
        legend: bool = True,
        **options: Any,
    ) -> AxesImage:
        """Draw one value per pixel, with the decision boundaries in white.

        Parameters
        ----------
        values : array-like of shape (rows, columns) or (rows * columns,)
        ax : matplotlib Axes, default=None
        label : str, default=None
            The label of the color bar.
        legend : bool, default=True
            Add the color bar, within the space of `ax`.
        **options
            For `imshow`, such as `cmap`, `vmin` and `vmax`.

        Returns
        -------
        matplotlib AxesImage
            Pass it to `figure.colorbar` to share one color bar among maps.
        """
        return display.plot_pixel_values(self, values, ax, label=label, legend=legend, **options)

    def explore(
        self,
        family: Mapping[Any, Self] | None = None,
        layers: Sequence[str] = tuple(LAYERS),
        image: Sequence[int] | None = None,
        *,
        focus: Any = None,
    ) -> Widget:
        """Build an interactive page, which embeds up to 5,000 real samples and needs no server.

        Parameters
        ----------
        family : dict of DecisionMap, default=None
            Up to 21 steered maps by name, for a slider. None shows only this map.
        layers : sequence of str, default=all
        image : (height, width), default=None
            The shape in which to display a flat sample as an image.
        focus : class or sequence of classes, default=None
            The classes that are in focus when the page opens. Their samples are embedded first.

        Returns
        -------
        Widget
            It displays in Jupyter and Quarto, and `.save("map.html")` writes a page.
        """
        return build_map_explorer(family or {self.surface.name: self}, layers, image, focus)

    def _adapt_model(
        self, model: Any, classes: Sequence[Any] | None, output_type: str, batch_size: int | None
    ) -> tuple[FeatureSpace, Samples]:
        """Inspect `model` on the fitted samples, and predict the displayed ones."""
        fitted = self.fitted_samples
        if fitted.source is None and self.samples.source is not None:  # A saved hidden layer.
            fitted = self.samples
        space, samples = self.space.with_model(
            model, fitted, classes=classes, output_type=output_type, batch_size=batch_size
        )
        is_displayed = self.samples.inputs is fitted.inputs
        return space, samples if is_displayed else space.predict_samples(self.samples)

    def _evaluate_pixels(self, **changes: Any) -> Self:
        """Return a copy with `changes` to its fields, and with its pixels evaluated again."""
        result = replace(self, **changes)
        if result.refine:
            embedding = np.vstack([result.surface.embedding, result.embedding])
            images = evaluate_adaptive_grid(result.classify_points, result.grid, embedding)
        else:
            images = evaluate_full_grid(result.classify_points, result.grid)
        return replace(result, class_indices=images[0].astype(np.int32), confidence=images[1])

    def __repr__(self) -> str:
        rows, columns = self.grid.shape
        names = reprlib.repr(self.missing_classes)
        missing = f"; no pixel for {names}" if self.missing_classes else ""
        size = f"{rows} x {columns} pixels, {len(self.classes)} classes"
        return f"DecisionMap({self.surface.name}: {size}{missing})"
