"""Figures of intrinsic dimension: the estimator's cap, and the estimate at each pixel of a map."""

from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from planewise.book.figures.maps import (
    create_narrow_panels,
    create_panel_matrix,
    label_projection_axes,
)

from planewise.book import get_display_name
from planewise.plotting.style import TEXT_COLOR, get_class_colors

MAX_DIMENSION = 9  # Higher dimensions share the last color of the scale.
DIMENSION_COLORS = ListedColormap(
    ["#0072B2", "#e6e6e6", *mpl.colormaps["inferno"](np.linspace(0.8, 0, MAX_DIMENSION - 2))]
)
MIN_PLANARITY = 0.7  # Lower values share the darkest color.
IMAGE_COLUMNS = {"zones": "zone", "dimension_image": "dimension", "planarity_image": "planarity"}


def tabulate_images(maps: pd.DataFrame, side: int = 50) -> pd.DataFrame:
    """Tabulate the images of each of `maps`, subsampled to about `side` pixels a side."""
    tables = []
    for row in maps.to_dict("records"):
        step = max(1, len(row["zones"]) // side)
        y, x = np.indices(row["zones"].shape)[:, ::step, ::step].reshape(2, -1)
        keys = {"dataset": row["dataset"], "method": row["method"], "x": x, "y": y}
        values = {name: row[column][y, x] for column, name in IMAGE_COLUMNS.items()}
        tables.append(pd.DataFrame(keys | values))
    return pd.concat(tables).round(3)


def plot_gaussian_cap(estimates: pd.DataFrame, published: tuple[int, float]) -> None:
    """Plot the estimates by `n_neighbors`, and the `published` (n_neighbors, estimate)."""
    _, ((ax,),) = create_narrow_panels(1, 1, 3.2)
    ax.axhline(100, color=TEXT_COLOR, linestyle="--", linewidth=0.8, label="true dimension")
    ax.plot("n_neighbors", "predicted", data=estimates, label="Marchenko–Pastur law")
    ax.plot("n_neighbors", "simulated", "o", data=estimates, label="simulated neighborhood")
    ax.plot(*published, "s", color=TEXT_COLOR, mfc="none", ms=11, label="the paper's Blobs 100")
    ax.set(xscale="log", xlabel="neighbors (log scale)", ylabel="estimated intrinsic dimension")
    ax.set_ylim(0, 105)
    ax.set_xticks(estimates["n_neighbors"], estimates["n_neighbors"])
    ax.minorticks_off()
    ax.legend(loc="lower right")


def plot_map_dimensions(maps: pd.DataFrame) -> None:
    """Plot the dimension of each pixel, with a row per data set and a column per method."""
    _, axes = create_panel_matrix(pd.MultiIndex.from_frame(maps[["dataset", "method"]]), 1.5)
    for ax, image in zip(axes, maps["dimension_image"], strict=True):
        artist = _draw_dimension(ax, image)
    _add_dimension_colorbar(artist, axes, location="bottom", aspect=40, pad=0.02)


def plot_shaded_zones(maps: pd.DataFrame) -> None:
    """Plot each map's zones, darkened where its planarity is low."""
    figure, axes = create_panel_matrix(pd.MultiIndex.from_frame(maps[["dataset", "method"]]), 1.5)
    brightness = Normalize(MIN_PLANARITY, 1, clip=True)
    for ax, row in zip(axes, maps.itertuples(), strict=True):
        colors = 0.65 + 0.35 * get_class_colors(row.zones.max() + 1)[row.zones]
        _draw_image(ax, colors * brightness(row.planarity_image).data[..., None])
    scale = ScalarMappable(brightness, "gray")
    figure.colorbar(
        scale, ax=axes, label="planarity", extend="min", location="bottom", aspect=40, pad=0.02
    )


def plot_inverses(maps: pd.DataFrame) -> None:
    """Plot the dimension and the planarity under the triangulated and the smooth inverse."""
    figure, axes = create_narrow_panels(2, 2, 5.3)
    titles = ["with triangles", "without triangles"]
    for row, title, (top, bottom) in zip(maps.itertuples(), titles, axes.T, strict=True):
        top.set_title(f"{get_display_name(row.dataset)}, {title}")
        dimension = _draw_dimension(top, row.dimension_image)
        planarity = _draw_image(
            bottom, row.planarity_image, cmap="magma", vmin=MIN_PLANARITY, vmax=1
        )
    label_projection_axes(axes)
    _add_dimension_colorbar(dimension, axes[0])
    figure.colorbar(planarity, ax=axes[1], label="planarity", extend="min")


def _draw_image(ax: Any, image: np.ndarray, **options: Any) -> Any:
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(True)
    return ax.imshow(image, origin="lower", aspect="auto", **options)


def _draw_dimension(ax: Any, image: np.ndarray) -> Any:
    box = {"facecolor": "white", "linewidth": 0, "pad": 2}
    ax.text(0.96, 0.05, f"mean {image.mean():.2f}", transform=ax.transAxes, ha="right", bbox=box)
    return _draw_image(ax, image, cmap=DIMENSION_COLORS, vmin=0.5, vmax=MAX_DIMENSION + 0.5)


def _add_dimension_colorbar(image: Any, axes: np.ndarray, **options: Any) -> None:
    options |= {"ticks": range(1, MAX_DIMENSION + 1), "extend": "max"}
    image.figure.colorbar(image, ax=axes, label="intrinsic dimension", **options)
