"""Figures of decision maps, their backprojections and their quality scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import planewise as pw
from planewise.book import get_display_name
from planewise.plotting.style import get_class_colors

NARROW_WIDTH = 6  # In inches. At this width, 9 pt labels stay legible on a phone.


def create_narrow_panels(
    n_rows: int, n_columns: int, height: float, **options: Any
) -> tuple[Figure, np.ndarray]:
    """Create a figure of NARROW_WIDTH by `height` inches, and return it with its 2-D axes array."""
    return plt.subplots(n_rows, n_columns, figsize=(NARROW_WIDTH, height), squeeze=False, **options)


def create_panel_matrix(keys: pd.MultiIndex, row_height: float) -> tuple[Figure, np.ndarray]:
    """Create a panel for each (row, column) pair in `keys`, and return them in that order."""
    (rows, row_names), (columns, column_names) = (
        keys.get_level_values(level).factorize() for level in (0, 1)
    )
    figure, axes = create_narrow_panels(
        len(row_names), len(column_names), row_height * len(row_names) + 0.9
    )
    for ax, name in zip(axes[0], column_names, strict=True):
        ax.set_title(get_display_name(name))
    for ax, name in zip(axes[:, 0], row_names, strict=True):
        ax.set_ylabel(get_display_name(name), fontsize=10)
    return figure, axes[rows, columns]


def tabulate_map(
    decision_map: pw.DecisionMap, side: int, features: Sequence[str] = ()
) -> pd.DataFrame:
    """Tabulate the samples and `side` x `side` pixels, with their coordinates in `features`."""
    coarse = decision_map.window(resolution=side)
    samples = decision_map.rows[["x", "y", "label", "prediction"]]
    samples = samples.assign(kind="sample", misdrawn=decision_map.misdrawn)
    pixels = pd.DataFrame(coarse.points, columns=["x", "y"]).assign(
        kind="pixel", prediction=coarse.labels.ravel(), confidence=coarse.confidence.ravel()
    )
    if features:
        samples[features], pixels[features] = decision_map.X, coarse.backproject(coarse.points)
    return pd.concat([samples, pixels], ignore_index=True).round(4)


def convert_to_3d_axes(ax: Any) -> Any:
    """Replace `ax` with 3-D axes in the same position."""
    ax_3d = ax.figure.add_subplot(ax.get_subplotspec(), projection="3d")
    ax.remove()
    ax_3d.set(xticks=[], yticks=[], zticks=[], anchor="N")
    ax_3d.set_xlabel("data space", labelpad=-12)
    return ax_3d


def label_projection_axes(axes: np.ndarray) -> None:
    """Label the projection's axes on the bottom left panel only."""
    for ax in axes.flat:
        ax.set(xlabel="", ylabel="")
    axes[-1, 0].set_xlabel("projection x", labelpad=2)
    axes[-1, 0].set_ylabel("projection y", labelpad=2)


def get_label_colors(decision_map: pw.DecisionMap) -> np.ndarray:
    """Return the RGB color of each sample's label."""
    return get_class_colors(len(decision_map.classes))[
        np.searchsorted(decision_map.classes, decision_map.y)
    ]


def plot_construction(decision_map: pw.DecisionMap) -> None:
    """Plot the data, their embedding, the backprojected pixels and the decision map."""
    figure, ((data_ax, embedding_ax), (surface_ax, map_ax)) = create_narrow_panels(2, 2, 6.4)
    data_ax, surface_ax = convert_to_3d_axes(data_ax), convert_to_3d_axes(surface_ax)
    coarse_map = decision_map.window(resolution=30)
    data_ax.scatter(*decision_map.X.T, s=5, c=get_label_colors(decision_map))
    embedding_ax.scatter(*decision_map.embedding.T, s=6, c=get_label_colors(decision_map))
    embedding_ax.set(xticks=[], yticks=[], box_aspect=1)
    embedding_ax.spines[:].set_visible(True)
    surface_ax.scatter(
        *decision_map.backproject(coarse_map.points).T,
        s=1.5,
        c=get_class_colors(2)[coarse_map.class_indices.ravel()],
    )
    decision_map.plot(map_ax, legend=False, extrapolation=False)
    titles = ["1. The data", "2. Projected", "3. Backprojected pixels", "4. The map"]
    for ax, title in zip([data_ax, embedding_ax, surface_ax, map_ax], titles, strict=True):
        ax.set(title=title, anchor="N")
    label_projection_axes(np.array([[embedding_ax], [map_ax]]))
    pw.shared_legend(figure, [decision_map], extrapolation=False)


def plot_map(decision_map: pw.DecisionMap) -> None:
    """Plot one map, with its legend below."""
    figure, ((ax,),) = create_narrow_panels(1, 1, 6.2)
    decision_map.plot(ax, legend=False)
    pw.shared_legend(figure, [decision_map], ncols=5)


def plot_backprojections(lattice: pw.DecisionMap, digits: Mapping[str, np.ndarray]) -> None:
    """Plot the "pixel" `digits` on their class colors, above one row for each other entry."""
    side, names = len(lattice.class_indices), [name for name in digits if name != "pixel"]
    figure, axes = create_narrow_panels(2, 1, 6.6, height_ratios=[side, len(names)])
    background = 0.6 + 0.4 * get_class_colors(len(lattice.classes))[lattice.class_indices]
    intensity = np.clip(digits["pixel"], 0, 1).reshape(side, side, 28, 28, 1)
    tiles = (1 - intensity) * background[:, :, None, None]
    axes[0, 0].imshow(np.vstack([np.hstack(row) for row in tiles[::-1]]))
    axes[0, 0].set(xticks=[], yticks=[], xlabel="projection x", ylabel="projection y")
    rows = [np.hstack(digits[name].reshape(-1, 28, 28)) for name in names]
    axes[1, 0].imshow(np.vstack(rows), cmap="gray_r", vmin=0, vmax=1)
    axes[1, 0].set(xticks=[], yticks=14 + 28 * np.arange(len(names)), yticklabels=names)
    axes[1, 0].spines[:].set_visible(False)
    pw.shared_legend(figure, [lattice], samples=False, extrapolation=False, ncols=5)


def plot_map_matrix(decision_maps: pd.Series) -> None:
    """Plot maps of the same classes, whose index has the names of their row and column."""
    figure, axes = create_panel_matrix(decision_maps.index, 1.55)
    for ax, decision_map in zip(axes, decision_maps, strict=True):
        labels = {"title": ax.get_title(), "xlabel": "", "ylabel": ax.get_ylabel()}
        decision_map.plot(ax, legend=False, extrapolation=False).set(box_aspect=0.8, **labels)
    pw.shared_legend(figure, decision_maps, extrapolation=False, ncols=2)


def plot_maps(
    decision_maps: Mapping[str, pw.DecisionMap], n_columns: int = 3, extrapolation: bool = True
) -> None:
    """Plot maps of the same classes in a grid, titled by their keys, with one legend."""
    n_columns = min(n_columns, len(decision_maps))
    n_rows = -(-len(decision_maps) // n_columns)
    figure, axes = create_narrow_panels(
        n_rows, n_columns, n_rows * min(3.6, NARROW_WIDTH / n_columns + 0.1) + 0.9
    )
    for ax, (title, decision_map) in zip(axes.flat, decision_maps.items(), strict=False):
        decision_map.plot(ax, legend=False, extrapolation=extrapolation)
        ax.set_title(get_display_name(title), fontsize=10)
    label_projection_axes(axes)
    for ax in axes.flat[len(decision_maps) :]:
        ax.remove()
    pw.shared_legend(figure, decision_maps.values(), extrapolation=extrapolation)
