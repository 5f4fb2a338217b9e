"""The figure of the front page: each kind of plot, above the main result on it."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

import planewise as pw
from planewise.book import get_display_name
from planewise.plotting.style import CLASS_COLORS


def plot_overview(
    decision_map: pw.DecisionMap, points: pd.DataFrame, results: pd.DataFrame
) -> None:
    """Plot `decision_map`, the translated `points`, and the two panels of `results`."""
    _, axes = plt.subplots(2, 2, figsize=(6, 5.4), gridspec_kw={"hspace": 0.08})
    zones = to_rgba_array(CLASS_COLORS, 0.3)[decision_map.class_indices]
    axes[0, 0].imshow(zones, extent=decision_map.extent, origin="lower", aspect="auto")
    _plot_translation(axes[0, 1], points)
    groups = points[~points["translated"]].groupby("group")
    for ax, title in zip(axes[0], ["a  A decision map", "b  A translation"], strict=True):
        for color, (_, rows) in zip(CLASS_COLORS, groups, strict=False):
            ax.scatter(rows["x"], rows["y"], s=10, color=color, linewidths=0, zorder=1)
        ax.axis(decision_map.extent)
        ax.set(xticks=[], yticks=[])
        ax.set_title(title, loc="left")
    panels = {
        "dimension": ("c  Maps are surfaces", "estimated intrinsic dimension"),
        "correctness": ("d  The solver stalls", "correctness of the translation"),
    }
    for ax, (metric, (title, label)) in zip(axes[1], panels.items(), strict=True):
        _plot_pairs(ax, results[results["metric"] == metric])
        ax.set_xlabel(label)
        ax.set_title(title, loc="left")
    axes[1, 0].set_xscale("log")
    axes[1, 0].set_xticks([2, 5, 10, 20, 50], ["2", "5", "10", "20", "50"])
    axes[1, 0].minorticks_off()
    plt.show()


def _plot_translation(ax: Axes, points: pd.DataFrame) -> None:
    is_translated = points["translated"]
    translated = points[is_translated]
    ax.scatter(translated["x"], translated["y"], s=14, color="black", marker="x", linewidths=0.7)
    source = points[~is_translated & points["group"].isin(translated["group"])]
    start, end = (rows[["x", "y"]].mean().to_numpy() for rows in (source, translated))
    ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": "black", "lw": 2})


def _plot_pairs(ax: Axes, rows: pd.DataFrame) -> None:
    table = rows.pivot_table("value", "name", "series", sort=False).rename(index=get_display_name)
    ax.hlines(table.index, table.min(axis=1), table.max(axis=1), color="#cccccc", zorder=0)
    for (name, values), marker, color in zip(table.items(), "so", ["C0", "C5"], strict=True):
        ax.scatter(values, table.index, marker=marker, color=color, label=name)
    ax.invert_yaxis()
    ax.margins(0.08, 0.12)
    ax.legend(
        loc="upper center", bbox_to_anchor=(0.4, -0.2), ncols=2, columnspacing=0.6, handletextpad=0
    )
