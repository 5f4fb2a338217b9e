"""Reduction of maps to the arrays that figures draw."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from planewise.maps.codec import as_frame, create_codec
from planewise.maps.layers import get_layer_title
from planewise.plotting.data import ERROR_MARK, FLIP_MARK, MISDRAWN_MARK, PlotData
from planewise.tables import align_rows
from planewise.validation import InputError, validate_choice, validate_integer

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage
    from matplotlib.legend import Legend

    from planewise.maps.map import DecisionMap


def shared_legend(
    figure: Figure,
    views: Iterable[DecisionMap],
    *,
    samples: bool = True,
    extrapolation: bool = True,
    **options: Any,
) -> Legend:
    """Add one legend for several maps that were drawn with `legend=False`.

    Parameters
    ----------
    figure : matplotlib Figure
        With `layout="constrained"`, space is reserved for the legend below the maps.
    views : iterable of DecisionMap
        Maps with the same classes.
    samples, extrapolation : bool, default=True
        As passed to `DecisionMap.plot`.
    **options
        For `figure.legend`, such as `loc` and `ncols`.

    Returns
    -------
    matplotlib Legend
    """
    from planewise.plotting import maps

    data = [build_plot_data(each, samples=samples, extrapolation=extrapolation) for each in views]
    if len({tuple(each.classes) for each in data}) != 1:
        raise InputError("A shared legend requires maps of the same classes.")
    return maps.add_figure_legend(figure, data, **options)


def plot_map(
    decision_map: DecisionMap,
    ax: Axes | None,
    layer: str | None,
    explanation: Any,
    legend: bool,
    samples: bool,
    extrapolation: bool,
    hue: Any,
    focus: Any,
) -> Axes:
    """Implement `DecisionMap.plot`."""
    from planewise.plotting import maps

    samples = samples and (layer is None or hue is not None)
    data = build_plot_data(decision_map, samples=samples, extrapolation=extrapolation)
    data = data if hue is None else replace(data, hue=_get_hue(decision_map, hue))
    if focus is not None:
        data = replace(data, focus=find_classes("focus", focus, list_classes([decision_map])))
        rows = is_sample_in_focus(decision_map, data)
        data = replace(
            data,
            embedding=data.embedding[rows],
            sample_class_indices=data.sample_class_indices[rows],
            marks={name: mask[rows] for name, mask in data.marks.items()},
            hue=None if data.hue is None else data.hue[rows],
        )
    if layer is None:
        arrows = (
            None if explanation is None else decision_map.follow(explanation).query("explained")
        )
        return maps.plot_zones(data, ax, arrows, legend=legend)
    values = decision_map.layer(layer).astype(float)
    title = get_layer_title(layer, decision_map.has_probabilities)
    return maps.plot_values(data, values, ax, label=title, legend=legend).axes


def plot_pixel_values(
    decision_map: DecisionMap, values: Any, ax: Axes | None, **options: Any
) -> AxesImage:
    """Implement `DecisionMap.plot_values`."""
    from planewise.plotting import maps

    values, shape = np.asarray(values, float), decision_map.grid.shape
    if values.shape not in [shape, (decision_map.class_indices.size,)]:
        raise InputError(f"values must have shape {shape}, not {values.shape}.")
    return maps.plot_values(build_plot_data(decision_map), values.reshape(shape), ax, **options)


def plot_gallery(
    decision_map: DecisionMap, kind: Any, count: int, ax: Axes | None, image: Sequence[int] | None
) -> Axes:
    """Implement `DecisionMap.plot_gallery`."""
    from planewise.plotting import maps

    ranked, description = _rank_gallery_samples(decision_map, kind)
    rows, captions = ranked[: validate_integer("count", count, 1, 200)], []
    for each in decision_map.rows.iloc[rows].itertuples():
        label = [] if decision_map.y is None else [f"label: {each.label}"]
        captions.append(
            [f"{each.Index}, margin {each.margin:.3g}", *label, f"predicted: {each.prediction}"]
        )
    title = f"{len(rows)} of {len(ranked):,} {description}"
    if len(rows) == 0:
        return maps.plot_gallery(np.empty(0), [], f"No {description.rpartition(', ')[0]}", ax)
    previews = decision_map.samples.previews
    if previews is not None:
        items = previews[rows]
    elif codec := create_codec(decision_map, image):
        items = codec.format_samples(decision_map, rows)
    else:
        items = np.full(len(rows), "")
    return maps.plot_gallery(items, captions, title, ax)


def _rank_gallery_samples(decision_map: DecisionMap, kind: Any) -> tuple[np.ndarray, str]:
    """Return the indices of the samples of a gallery, in order, and a description of them."""
    predictions, labels = decision_map.samples.predictions, decision_map.y
    is_error = decision_map.predictions != (decision_map.predictions if labels is None else labels)
    if isinstance(kind, str):
        if validate_choice("kind", kind, ["errors", "low_margin"]) == "low_margin":
            return np.argsort(predictions.margins, kind="stable"), "samples, lowest margin first"
        if labels is None:
            raise InputError('kind="errors" requires labels. Pass y, or use kind="low_margin".')
        order = np.argsort(-predictions.margins, kind="stable")
        return order[is_error[order]], "misclassified samples, highest margin first"
    pair = list(find_classes("kind", kind, decision_map.classes.tolist()))
    if len(pair) != 2:
        raise InputError(f'kind must be "errors", "low_margin" or two classes, not {kind!r}.')
    is_member = np.isin(predictions.class_indices, pair)
    if labels is not None:
        is_member &= pd.Index(labels).isin(decision_map.classes[pair])
    order = np.lexsort([np.ptp(predictions.scores[:, pair], axis=1), ~is_error])
    names = " and ".join(map(str, decision_map.classes[pair]))
    return order[is_member[order]], f"samples of {names}, errors and near ties first"


def find_classes(name: str, labels: Any, classes: list[Any]) -> tuple[int, ...]:
    """Return the distinct indices in `classes` of `labels`, which is one label or several."""
    labels = labels if pd.api.types.is_list_like(labels) else [labels]
    indices = (classes.index(validate_choice(f"{name} class", each, classes)) for each in labels)
    return tuple(dict.fromkeys(indices))


def is_sample_in_focus(decision_map: DecisionMap, data: PlotData) -> np.ndarray:
    predicted = decision_map.samples.predictions.class_indices
    return data.is_in_focus(data.sample_class_indices) | data.is_in_focus(predicted)


def build_plot_data(
    decision_map: DecisionMap,
    classes: list[Any] | None = None,
    *,
    samples: bool = False,
    extrapolation: bool = False,
    misdrawn: np.ndarray | None = None,
) -> PlotData:
    """Collect the zones and samples of a map. `misdrawn` replaces the map's own mask."""
    names = pd.Index(classes or list_classes([decision_map]), dtype=object)

    def encode_labels(labels: np.ndarray) -> np.ndarray:
        return names.get_indexer(labels.astype(object))

    labels, marks, other_indices = decision_map.y, {}, None
    if decision_map.comparison is not None:
        other_indices = encode_labels(decision_map.other.classes)[decision_map.other.class_indices]
        marks = {FLIP_MARK: decision_map.flipped} if samples else {}
    elif samples:
        if labels is not None:
            marks[ERROR_MARK] = decision_map.predictions != labels
        marks[MISDRAWN_MARK] = decision_map.misdrawn if misdrawn is None else misdrawn
    embedding, extent = decision_map.embedding, decision_map.extent
    if decision_map.grid.contains_points(decision_map.surface.embedding).all():  # Not zoomed in.
        embedding = np.clip(embedding, extent[::2], extent[1::2])
    return PlotData(
        class_indices=encode_labels(decision_map.classes)[decision_map.class_indices],
        confidence=decision_map.confidence,
        extent=extent,
        classes=[str(label) for label in names],
        embedding=embedding,
        sample_class_indices=encode_labels(decision_map.predictions if labels is None else labels),
        marks=marks,
        extrapolation=decision_map.extrapolation if extrapolation else None,
        other_class_indices=other_indices,
    )


def list_classes(maps: list[DecisionMap]) -> list[Any]:
    """Return the classes of all models, followed by any label that no model has."""
    groups = [each.classes for each in maps]
    groups += [each.comparison[0].classifier.classes for each in maps if each.comparison]
    groups += [pd.unique(each.y) for each in maps if each.y is not None]
    return list(dict.fromkeys(label for group in groups for label in group.tolist()))


def _get_hue(decision_map: DecisionMap, hue: Any) -> pd.Series:
    if np.isscalar(hue) or isinstance(hue, tuple):
        table = as_frame(decision_map.X)
        return table[validate_choice("feature", hue, table.columns)]
    if np.shape(hue) != (count := len(decision_map.samples),):
        raise InputError(
            f"hue must name a column, or hold one value for each of the {count:,} rows."
        )
    hue = align_rows(hue, decision_map.samples.inputs, "hue")
    return pd.Series(hue, name=getattr(hue, "name", None) or "")
