"""Figures of the report. An explanation identifies each group by its index in `names`."""

import numpy as np
import pandas as pd
import seaborn as sns

from planewise.plotting.explanations import MAX_BARS, plot_amounts
from planewise.plotting.style import (
    MUTED_COLOR,
    TEXT_COLOR,
    create_panels,
    get_class_colors,
    truncate_label,
    use_style,
)

MAX_PANELS = 4
UNGROUPED_COLOR = "#d4d4d4"


@use_style
def plot_dimensions(estimates: pd.DataFrame):
    """Plot local intrinsic dimension against neighbor count, for the data and the control."""
    figure, [[ax]] = create_panels(height=3.2)
    sns.lineplot(
        estimates,
        x="neighbors",
        y="dimension",
        hue="table",
        style="table",
        markers=True,
        errorbar=("pi", 80),
        ax=ax,
    )
    ax.axhline(2, color=MUTED_COLOR, linestyle=":", label="a 2-D embedding")
    ax.set(xscale="log", ylabel="local intrinsic dimension", ylim=(0, None))
    neighbor_counts = estimates["neighbors"].unique()
    ax.set_xticks(neighbor_counts, neighbor_counts)
    ax.minorticks_off()
    ax.get_legend().remove()
    figure.legend(loc="outside lower center", ncols=3)
    return figure


@use_style
def plot_embedding(explanation, names: pd.Index):
    """Plot the embedding by group, with each group's centroid."""
    figure, [[ax]] = create_panels(height=4.8)
    embedding, members = explanation.embedding, explanation.members
    style = {"s": np.clip(8000 / len(embedding), 3, 14), "linewidths": 0}
    ungrouped = np.delete(embedding, np.concatenate(list(members.values())), axis=0)
    if len(ungrouped):
        label = f" in no group ({len(ungrouped):,})"
        ax.scatter(*ungrouped.T, color=UNGROUPED_COLOR, label=label, **style)
    for (index, rows), color in zip(members.items(), get_class_colors(len(names)), strict=True):
        # The leading space keeps matplotlib from hiding a name that starts with "_".
        label = f" {truncate_label(names[index])} ({len(rows):,})"
        ax.scatter(*embedding[rows].T, color=color, alpha=0.7, label=label, **style)
        centroid = embedding[rows].mean(axis=0)
        ax.scatter(*centroid, s=90, color=color, edgecolors=TEXT_COLOR, marker="D", zorder=3)
    ax.set(xlabel="first coordinate", ylabel="second coordinate")
    ax.set_aspect("equal", "datalim")
    column_count = 2 if names.str.len().max() > 12 else 4
    marker_scale = (30 / style["s"]) ** 0.5
    figure.legend(loc="outside lower center", ncols=column_count, markerscale=marker_scale)
    return figure


@use_style
def plot_group_offsets(transitive, names: pd.Index):
    """Plot each group's offsets in the shared features of a `transitive` explanation."""
    figure = transitive.plot_groups()
    ax = figure.axes[0]
    if ax.images:
        ax.set_xticklabels([truncate_label(name, 20) for name in names])
    return figure


@use_style
def plot_translations(explanation, names: pd.Index):
    """Plot the sparsest explanations as bars, on a shared axis."""
    pairs = explanation.pairs.query("source < target and explained")
    pairs = pairs.nsmallest(MAX_PANELS, "features")
    heights = 0.75 + 0.22 * pairs["features"].clip(2, MAX_BARS)
    figure, axes = create_panels(len(pairs), 1, 0.3 + heights.sum(), height_ratios=heights - 0.5)
    for ax, source, target in zip(axes.flat, pairs["source"], pairs["target"], strict=True):
        changes = explanation.get_changes(source, target).set_index("feature")
        plot_amounts(changes, explanation.spread, names[source], names[target], "", ax=ax)
    limit = max(ax.get_xlim()[1] for ax in axes.flat)
    for ax in axes.flat:
        ax.set_xlim(-limit, limit)
    for ax in axes.flat[:-1]:
        ax.set_xlabel("")
    return figure
