"""Figures of decision maps, and of arrays with one value per pixel."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.image import AxesImage
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Affine2D, Bbox
from pandas.api.types import is_bool_dtype, is_numeric_dtype
from skimage.segmentation import find_boundaries

from planewise.outliers import compute_inlier_range
from planewise.plotting.data import (
    ERROR_MARK,
    FLIP_MARK,
    MAX_LEGEND_CLASSES,
    MISDRAWN_MARK,
    PlotData,
)
from planewise.plotting.style import (
    FIGURE_WIDTH,
    TEXT_COLOR,
    add_side_legend,
    assign_class_colors,
    compute_zone_color,
    get_class_colors,
    shrink_axes_for,
    truncate_label,
    use_style,
    wrap_label,
)

EXTRAPOLATION_HATCH, HATCH_COLOR = "////", "#00000045"
DISAGREEMENT_HATCH = "\\" * 4
ARROW_STYLE = {"arrowstyle": "-|>", "color": TEXT_COLOR, "connectionstyle": "arc3,rad=0.15"}
MARKERS = {ERROR_MARK: "o", FLIP_MARK: "D", MISDRAWN_MARK: "x"}
MAX_DOT_SCALE = 25  # The area of the dot with the most coincident samples, relative to one sample.
GALLERY_COLUMNS = 6
MAX_HUE_CATEGORIES = 12
SAMPLE_BRIGHTNESS = 0.8  # A sample's color is its class color times this factor.


@use_style
def plot_zones(
    plot_data: PlotData, ax: Axes | None, arrows: pd.DataFrame | None, *, legend: bool
) -> Axes:
    """Plot the zones, paler where the confidence is lower, under the samples and `arrows`."""
    ax = _prepare_axes(ax)
    palette = assign_class_colors([plot_data])
    colors = compute_zone_color(palette[plot_data.class_indices], plot_data.confidence[..., None])
    _draw_image(ax, colors, plot_data)
    if len(plot_data.listed_classes) > MAX_LEGEND_CLASSES:
        _draw_boundaries(ax, plot_data)
    _draw_overlays(ax, plot_data, legend=legend)
    if plot_data.needs_zone_labels:
        _label_zones(ax, plot_data)
    for arrow in () if arrows is None else arrows.itertuples():
        start, end = (arrow.x, arrow.y), (arrow.x + arrow.dx, arrow.y + arrow.dy)
        style = ARROW_STYLE | {"shrinkA": 0, "shrinkB": 0}
        ax.annotate("", end, start, arrowprops=style, annotation_clip=False)
    if legend:
        handles = _create_class_handles([plot_data]) + _create_mark_handles([plot_data])
        if arrows is not None:
            handles.append(Line2D([], [], color=TEXT_COLOR, marker=">", ms=4, label="explanation"))
        if handles:
            add_side_legend(ax, handles)
    return ax


@use_style
def plot_values(
    plot_data: PlotData,
    values: np.ndarray,
    ax: Axes | None,
    *,
    label: str | None,
    legend: bool,
    **options: Any,
) -> AxesImage:
    """Plot an image of `values`, with the zone boundaries in white."""
    ax = _prepare_axes(ax)
    image = _draw_image(ax, values, plot_data, **options)
    _draw_boundaries(ax, plot_data)
    _draw_overlays(ax, plot_data, legend=legend)
    if legend:
        colorbar = ax.figure.colorbar(image, ax.inset_axes((1.03, 0, 0.04, 1)), label=label)
        shrink_axes_for(ax, colorbar.ax)
        _label_zones(ax, plot_data)
        if handles := _create_mark_handles([plot_data]):
            ax.legend(
                handles=handles, loc="lower right", fontsize=7, frameon=True, edgecolor="none"
            )
    return image


@use_style
def add_figure_legend(figure: Any, plots: Sequence[PlotData], **options: Any) -> Legend:
    """Add one legend for all `plots` below the axes of `figure`."""
    is_constrained = figure.get_figure(root=True).get_constrained_layout()
    location = "outside lower center" if is_constrained else "lower center"
    options = {"loc": location, "ncols": 6, "columnspacing": 1} | options
    return figure.legend(
        handles=_create_class_handles(plots) + _create_mark_handles(plots), **options
    )


@use_style
def plot_gallery(items: np.ndarray, captions: list[list[str]], title: str, ax: Axes | None) -> Axes:
    """Plot thumbnails in a grid, or texts in a list, each with the parts of its caption."""
    is_image = items.ndim > 1
    column_count = GALLERY_COLUMNS if is_image else 1
    row_count = max(1, -(-len(items) // column_count))
    if ax is None:
        ax = plt.subplots(figsize=(FIGURE_WIDTH, 0.4 + row_count * (1.55 if is_image else 0.55)))[1]
    elif is_image:  # Select the grid of cells that are closest to the default proportions.
        column_count = int(np.ceil(np.sqrt(1.3 * len(items) * ax.bbox.width / ax.bbox.height))) or 1
        row_count = max(1, -(-len(items) // column_count))
    ax.set(xlim=(0, column_count), ylim=(row_count, 0), autoscale_on=False)
    ax.set_axis_off()
    ax.set_title(title, loc="left", wrap=True)
    width, height = np.array(ax.bbox.size) / ax.figure.dpi * 72 / [column_count, row_count]
    font_size = min(6.5, height / 12) if is_image else min(8.5, height / 4)
    line_length = max(6, int(width / font_size / (0.48 if is_image else 0.5)))
    style: dict[str, Any] = {"va": "top", "fontsize": font_size, "in_layout": False}
    for index, (item, caption) in enumerate(zip(items, captions, strict=True)):
        y, x = divmod(index, column_count)
        if is_image:
            cell = ax.inset_axes((x, y, 0.94, 0.64), transform=ax.transData, in_layout=False)
            cell.imshow(item, cmap="gray", vmin=0, vmax=255)
            cell.set(anchor="SW", xticks=[], yticks=[], frame_on=False)
            lines = [truncate_label(part, line_length) for part in caption]
            ax.text(x, y + 0.67, "\n".join(lines), **style)
        else:
            ax.text(x, y, truncate_label(" · ".join(caption), line_length), c="#555555", **style)
            ax.text(x, y + 0.27, wrap_label(item, line_length - 8, 2), **style)
    return ax


def _draw_boundaries(ax: Axes, plot_data: PlotData) -> None:
    is_boundary = find_boundaries(plot_data.class_indices)
    _draw_image(ax, is_boundary[..., None] * np.array([1, 1, 1, 0.6]), plot_data)


def _draw_overlays(ax: Axes, plot_data: PlotData, *, legend: bool) -> None:
    """Draw the extrapolation hatching, the second model's differing zones, and the samples."""
    palette = assign_class_colors([plot_data])
    if plot_data.extrapolation is not None:
        _draw_hatching(
            ax, plot_data, plot_data.extrapolation, EXTRAPOLATION_HATCH, HATCH_COLOR, 0.4
        )
    if plot_data.other_class_indices is not None:
        differs = plot_data.other_class_indices != plot_data.class_indices
        for class_index in np.unique(plot_data.other_class_indices[differs]):
            _draw_hatching(
                ax,
                plot_data,
                differs & (plot_data.other_class_indices == class_index),
                DISAGREEMENT_HATCH,
                palette[class_index],
                1,
            )
    if not plot_data.marks or len(plot_data.embedding) == 0:
        return
    if plot_data.hue is None:
        colors = palette[plot_data.sample_class_indices]
        fill, edge = SAMPLE_BRIGHTNESS * colors, "#ffffffb0"
    else:
        colors = _map_hue_colors(ax, plot_data.hue, legend=legend)
        fill, edge = colors, "#00000080"
    # The marker area grows with the panel's width, and shrinks with the number of samples.
    size = np.clip(1200 * (ax.bbox.width / ax.figure.dpi) / len(fill), 2, 14)
    x, y = plot_data.embedding.T
    counts = plot_data.count_coincident()
    increment = size * min(1, MAX_DOT_SCALE / counts.max())  # The area per coincident sample.
    areas = size + increment * (counts - 1)
    shares = {
        name: plot_data.count_coincident(mask) / counts for name, mask in plot_data.marks.items()
    }
    is_sector = np.zeros(len(x), bool)  # Marked samples of a dot that also has unmarked ones.
    for name in plot_data.marks.keys() - {MISDRAWN_MARK}:
        is_sector |= plot_data.marks[name] & (shares[name] < 1)
    ax.scatter(x, y, s=areas * ~is_sector, c=fill, edgecolors=edge, linewidths=size / 35)
    for name, mask in plot_data.marks.items():
        style: dict[str, Any] = {"x": x[mask], "y": y[mask], "marker": MARKERS[name], "label": name}
        if name == MISDRAWN_MARK:
            ax.scatter(s=size + 2, c=TEXT_COLOR, linewidths=0.3 + size / 30, **style)
            continue
        ring_width = 0.4 + size / 20
        style |= {"c": colors[mask], "edgecolors": "black", "linewidths": ring_width}
        halo = withStroke(linewidth=ring_width + 1, foreground="white")
        rings = ax.scatter(s=(areas + (size + 6) * ~is_sector)[mask], path_effects=[halo], **style)
        if is_sector.any():
            ring, scale = rings.get_paths()[0], Affine2D().scale(0.5)
            rings.set_paths(
                [
                    ring if s == 1 else Path.wedge(0, 360 * s).transformed(scale)
                    for s in shares[name][mask]
                ]
            )
            rings.set(path_effects=[], linewidth=ring_width / 2)


def _map_hue_colors(ax: Axes, hue: pd.Series, *, legend: bool) -> np.ndarray:
    """Map `hue` to colors, with white for missing values. Add a color bar if `legend` is true."""
    names: list[str] = []
    if is_numeric_dtype(hue) and not is_bool_dtype(hue):
        values = hue.to_numpy(float, na_value=np.nan)
        colormap = mpl.colormaps["inferno"]
        norm = Normalize(*np.nan_to_num(compute_inlier_range(values[:, None])).ravel())
    else:
        categories = hue.value_counts().index[:MAX_HUE_CATEGORIES]
        values = np.where(hue.isin(categories), categories.get_indexer(hue), np.nan)
        names = [truncate_label(category, 12) for category in categories]
        colormap = ListedColormap(get_class_colors(MAX_HUE_CATEGORIES)[::-1][: max(1, len(names))])
        norm = Normalize(-0.5, colormap.N - 0.5)
    mappable = ScalarMappable(norm, colormap.with_extremes(bad="white"))
    if legend:
        colorbar_ax = ax.inset_axes((0, -0.05, 1, 0.03))
        colorbar = ax.figure.colorbar(
            mappable, colorbar_ax, orientation="horizontal", label=truncate_label(hue.name)
        )
        if names:
            colorbar.set_ticks(range(len(names)), labels=names, rotation=45 * (len(names) > 4))
        ax.set_xlabel("")
    return mappable.to_rgba(values)


class ZoneLabelLayout(Artist):
    """Before each draw, moves each label to its first free position, or hides it if none is."""

    def __init__(self, labels: dict[Any, np.ndarray]) -> None:
        super().__init__()
        self.labels = labels  # Candidate positions in data coordinates, by `Text`.
        self.set_in_layout(False)

    def draw(self, renderer: Any) -> None:
        occupied: list[Bbox] = []
        for text, positions in self.labels.items():
            text.set_visible(True)
            frame, half_size = text.axes.bbox, text.get_window_extent(renderer).size / 2 + 1
            centers = text.axes.transData.transform(positions)
            centers = centers[((centers >= frame.min) & (centers <= frame.max)).all(axis=1)]
            text.set_visible(False)
            for center in np.clip(centers, frame.min + half_size, frame.max - half_size):
                box = Bbox([center - half_size, center + half_size])
                if box.count_overlaps(occupied) == 0:
                    occupied.append(box)
                    text.set(
                        position=text.axes.transData.inverted().transform(center), visible=True
                    )
                    break


def _label_zones(ax: Axes, plot_data: PlotData) -> None:
    positions, labels = plot_data.find_label_positions(), {}
    is_dense = len(positions) > MAX_LEGEND_CLASSES
    box = {
        "boxstyle": "round,pad=0.15",
        "facecolor": (1, 1, 1, 0.45 if is_dense else 0.8),
        "linewidth": 0,
    }
    style: dict[str, Any] = {"ha": "center", "va": "center", "clip_on": True, "bbox": box}
    left, right, bottom, top = plot_data.extent
    for class_index, fractions in positions.items():
        points = fractions * [right - left, top - bottom] + [left, bottom]
        name = wrap_label(truncate_label(plot_data.classes[class_index], 36), 18 - 7 * is_dense, 4)
        x, y = points[0]
        labels[ax.text(x, y, name, fontsize=5.5 if is_dense else 8, **style)] = points
    ax.add_artist(ZoneLabelLayout(labels))


def _create_class_handles(plots: Sequence[PlotData]) -> list[Artist]:
    """Create one legend handle per class: its sample marker on its zone color."""
    first, colors = plots[0], assign_class_colors(plots[:1])
    listed = first.focus or first.listed_classes
    is_shared = all(each.listed_classes == first.listed_classes for each in plots)
    if len(listed) > MAX_LEGEND_CLASSES or not is_shared:  # Colors do not identify classes.
        return []
    visible_classes = set().union(*(np.unique(plot_data.class_indices) for plot_data in plots))
    marker = "o" if first.marks and first.hue is None else ""
    style: dict[str, Any] = {
        "marker": marker,
        "ms": 3.5,
        "mew": 0,
        "lw": 8,
        "solid_capstyle": "butt",
    }
    handles: list[Artist] = []
    for class_index in listed:
        suffix = "" if class_index in visible_classes else " (no pixel)"
        # The leading space keeps matplotlib from hiding a label that starts with "_".
        label, color = f" {truncate_label(first.classes[class_index])}{suffix}", colors[class_index]
        style |= {"color": compute_zone_color(color), "mfc": SAMPLE_BRIGHTNESS * color}
        handles.append(Line2D([], [], label=label, **style))
    return handles


def _create_mark_handles(plots: Sequence[PlotData]) -> list[Artist]:
    handles: list[Artist] = []
    for name, marker in MARKERS.items():
        if any(name in plot_data.marks for plot_data in plots):
            handles.append(
                Line2D([], [], c=TEXT_COLOR, mfc="none", marker=marker, ls="", label=name)
            )
    counts = [each.count_coincident().max(initial=0) for each in plots if each.marks]
    if max(counts, default=0) > 2:
        label = f"up to {max(counts):,} samples"
        handles.append(Line2D([], [], c="gray", marker="o", ms=9, ls="", label=label))
    if any(plot_data.other_class_indices is not None for plot_data in plots):
        handles.append(
            Patch(
                hatch=DISAGREEMENT_HATCH, fc="none", ec=TEXT_COLOR, lw=0, label="other model's zone"
            )
        )
    if plots[0].extrapolation is not None:
        handles.append(
            Patch(hatch=EXTRAPOLATION_HATCH, fc="none", ec=HATCH_COLOR, lw=0, label="extrapolation")
        )
    return handles


def _prepare_axes(ax: Axes | None) -> Axes:
    """Label `ax`, or new axes if it is None. Embedding coordinates have no unit, so omit ticks."""
    if ax is None:
        ax = plt.subplots(figsize=(FIGURE_WIDTH, 5.4))[1]
    ax.set(xticks=[], yticks=[], xlabel="projection x", ylabel="projection y")
    ax.spines[:].set_visible(True)
    return ax


def _draw_image(ax: Axes, image: np.ndarray, plot_data: PlotData, **options: Any) -> AxesImage:
    artist = ax.imshow(image, origin="lower", extent=plot_data.extent, aspect="auto", **options)
    ax.set(box_aspect=image.shape[0] / image.shape[1], autoscale_on=False)
    return artist


def _draw_hatching(
    ax: Axes, plot_data: PlotData, mask: np.ndarray, pattern: str, color: Any, width: float
) -> None:
    if not mask.any():
        return
    placement: dict[str, Any] = {"origin": "lower", "extent": plot_data.extent}
    area = ax.contourf(mask, [0.5, 1.5], colors="none", hatches=[pattern], **placement)
    area.set(edgecolor=color, linewidth=0, hatchcolor=color, hatch_linewidth=width)
