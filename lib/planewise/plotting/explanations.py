"""Figures of explanations: one pair's amounts, score against sparsity, and all groups."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from planewise.plotting.data import format_signed
from planewise.plotting.style import (
    MUTED_COLOR,
    PALETTE,
    TEXT_COLOR,
    create_panels,
    truncate_label,
    use_style,
)

MAX_BARS = 20
MAX_LEGEND_PAIRS = 6  # Unordered pairs of groups that get their own color and legend entry.
MAX_ANNOTATED_GROUPS = 12  # Groups whose amounts are printed in the heat map.
LABEL_HEIGHT = 0.16  # In inches.
K_TICKS = np.array([1, 2, 3, 5, 10, 20, 50, 100, 200, 500])


class SingleDisplayFigure(Figure):
    """A figure that a notebook displays only once, even if it is the value of its cell."""

    def _repr_mimebundle_(self, **_: Any) -> None:
        # At the end of a cell, the inline backend displays every figure that is still open.
        if "inline" in plt.get_backend():
            plt.close(self)


def _create_axes(height: float) -> Axes:
    return create_panels(height=height, FigureClass=SingleDisplayFigure)[1].item()


@use_style
def plot_amounts(
    changes: pd.DataFrame, spread: pd.Series, a: Any, b: Any, reason: str, *, ax: Any = None
) -> Axes:
    """Plot each feature's amount as a bar and its mean difference as a diamond, over `spread`."""
    title = f"From {truncate_label(a)} to {truncate_label(b)}"
    n_bars = min(len(changes), MAX_BARS)
    if ax is None:
        ax = _create_axes(1.3 + 0.3 * max(n_bars, 1))
    else:  # Limit the bars to those whose labels fit in `ax`.
        n_bars = min(n_bars, max(int(ax.bbox.height / ax.figure.dpi / LABEL_HEIGHT), 5))
    axis_label = "standard deviations (◆ real difference)"
    if n_bars < len(changes):
        axis_label += f"\nthe largest {n_bars} of {len(changes)} changes"
    if reason:
        axis_label += f"\ninsufficient: {reason}"
    changes = changes.head(n_bars)
    ax.set_title(title, parse_math=False)
    if changes.empty:
        text = f"Not explained: {reason}." if reason else "No change."
        ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes, wrap=True)
        ax.set_axis_off()
        return ax

    positions = np.arange(len(changes))
    amounts, differences = changes["amount"], changes["difference"]
    scaled = changes[["amount", "difference"]].div(spread.loc[changes.index], axis=0)
    colors = [PALETTE[2] if amount > 0 else PALETTE[3] for amount in amounts]
    ax.barh(positions, scaled["amount"], 0.6, color=colors, alpha=0.35 if reason else 1)
    ax.plot(scaled["difference"], positions, "D", color=TEXT_COLOR, markersize=4)
    # Put each label on the opposite side of the axis from its bar, which is empty.
    for position, amount, difference in zip(positions, amounts, differences, strict=True):
        ax.annotate(
            f"{format_signed(amount)} (real {format_signed(difference)})",
            (0, position),
            xytext=(-5 if amount > 0 else 5, 0),
            textcoords="offset points",
            ha="right" if amount > 0 else "left",
            va="center",
        )
    ax.set_yticks(positions, [truncate_label(name, 40) for name in changes.index], parse_math=False)
    ax.axvline(0, color=TEXT_COLOR, linewidth=0.8)
    limit = 1.1 * scaled.abs().max(axis=None)
    ax.set(xlim=(-limit, limit), ylim=(max(len(changes), 2) - 0.4, -0.6))
    ax.set_xlabel(axis_label)
    return ax


@use_style
def plot_score_curves(curve: pd.DataFrame, pairs: pd.DataFrame, *, ax: Any = None) -> Axes:
    """Plot each pair's score against k, and mark the selected k of each explained pair."""
    if ax is None:
        ax = _create_axes(3.2)
    lines = dict(list(curve.groupby(["source", "target"], sort=False)))
    is_labeled = len(pairs) <= 2 * MAX_LEGEND_PAIRS
    plotted_pairs: set[tuple[Any, Any]] = set()
    for pair in pairs.sort_values("explained", ascending=False, kind="stable").itertuples():
        if (pair.target, pair.source) in plotted_pairs:
            continue
        color = PALETTE[len(plotted_pairs) if is_labeled else 0] if pair.explained else MUTED_COLOR
        plotted_pairs.add((pair.source, pair.target))
        line = lines[pair.source, pair.target]
        label = " explained" if pair.explained else " not explained"
        if is_labeled and pair.explained:
            # The leading space keeps matplotlib from hiding a label that starts with "_".
            label = f" {truncate_label(pair.source, 18)} and {truncate_label(pair.target, 18)}"
        style = {"color": color, "alpha": 1 if is_labeled else 0.5, "linewidth": 1.2}
        ax.plot(line["k"], line["score"], "-" if pair.explained else ":", label=label, **style)
        if pair.explained:
            selected = line[line["k"] >= pair.features].head(1)
            ax.plot(selected["k"], selected["score"], "o", color=color, markersize=5)
    by_label = {line.get_label(): line for line in ax.lines if line.get_marker() != "o"}
    ax.legend(list(by_label.values()), list(by_label), loc="upper left", bbox_to_anchor=(1, 1))
    ax.set(xscale="log", xlabel="k, the maximum number of changed features", ylabel="score")
    max_k = max(curve["k"].max(), 3)
    ax.set(xlim=(0.9, 1.15 * max_k), ylim=(-0.03, 1.03))
    ax.set_xticks(K_TICKS[max_k >= K_TICKS], K_TICKS[max_k >= K_TICKS])
    ax.xaxis.set_minor_locator(NullLocator())
    return ax


@use_style
def plot_group_profiles(
    offsets: pd.DataFrame,
    real: pd.DataFrame,
    spread: pd.Series,
    pairs: pd.DataFrame,
    *,
    ax: Any = None,
) -> Axes:
    """Plot a heat map of each group's `offsets` from the average, with the `real` ones."""
    ranges = (offsets.max() - offsets.min()) / spread
    changed_features = ranges[ranges > 0].sort_values(ascending=False, kind="stable").index
    features = changed_features[:MAX_BARS]
    if ax is None:
        ax = _create_axes(2 + 0.36 * max(len(features), 1))
    title = "All groups"
    if len(changed_features) > MAX_BARS:
        title += f" (largest {MAX_BARS} of {len(changed_features)} features)"
    ax.set_title(f"{title}: {pairs['explained'].mean():.0%} of the translations explain their pair")
    if features.empty:
        ax.set_axis_off()
        return ax

    scaled_offsets = (offsets / spread).loc[:, features].T.to_numpy()
    limit = np.abs(scaled_offsets).max()
    image = ax.imshow(scaled_offsets, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="standard deviations")
    if len(offsets) <= MAX_ANNOTATED_GROUPS:
        for (i, j), scaled_offset in np.ndenumerate(scaled_offsets):
            amount, difference = (
                format_signed(table[features[i]].iloc[j], 2) for table in (offsets, real)
            )
            color = "white" if abs(scaled_offset) > 0.6 * limit else TEXT_COLOR
            style = {"color": color, "fontsize": 8 if len(offsets) <= 6 else 6}
            ax.text(j, i, f"{amount}\n({difference})", ha="center", va="center", **style)
        ax.set_xlabel("offset from the average group, in original units (real difference)")
    _label_groups_and_features(ax, offsets.index, features)
    return ax


@use_style
def plot_feature_overview(
    table: pd.DataFrame, groups: list[Any], features: list[Any], *, ax: Any = None
) -> Axes:
    """Plot the rows of `compare_to_rest` for `features`, as dots on a grid with `groups`."""
    if ax is None:
        ax = _create_axes(2.4 + LABEL_HEIGHT * len(features))
    table = table[table["feature"].isin(features)]
    x, y = table["group"].map(groups.index), table["feature"].map(features.index)
    amounts, is_explained = table["standard deviations"], table["explained"] >= 0.5
    limit, sizes = (
        max(amounts.abs(), default=1),
        8 + min(90, 1500 / len(groups)) * table["selected"],
    )
    style = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "edgecolors": MUTED_COLOR}
    for marker, rows in (("o", is_explained), ("X", ~is_explained)):
        dots = ax.scatter(x[rows], y[rows], sizes[rows], amounts[rows], marker=marker, **style)
        dots.set_linewidth(0.4)
    ax.figure.colorbar(dots, ax=ax, label="amount in standard deviations", aspect=40)
    caption = "size: fraction of the rest whose translation uses the feature"
    if not is_explained.all():
        caption += "\ncross: insufficient, as under half of the rest is explained"
    ax.set(title="From the rest to each group", xlabel=caption)
    ax.set(xlim=(-0.6, len(groups) - 0.4), ylim=(len(features) - 0.3, -0.7))
    ax.grid(linewidth=0.3)
    ax.set_axisbelow(True)
    _label_groups_and_features(ax, groups, features)
    return ax


def _label_groups_and_features(ax: Axes, groups: Any, features: Any) -> None:
    labels = [truncate_label(name, 20) for name in groups]
    ax.set_xticks(range(len(groups)), labels, parse_math=False)
    if len(groups) > 3:
        rotation = 40 if len(groups) < 25 else 90
        plt.setp(ax.get_xticklabels(), rotation=rotation, ha="right", rotation_mode="anchor")
    labels = [truncate_label(name, 32) for name in features]
    ax.set_yticks(range(len(features)), labels, parse_math=False)
