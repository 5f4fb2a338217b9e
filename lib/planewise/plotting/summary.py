"""The mean ± standard deviation over seeds of a tidy table, as a table and as a figure.

A tidy table has the columns `seed`, `metric` and `value`. Every other column is a key.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from planewise.plotting.style import FIGURE_WIDTH, MUTED_COLOR, get_class_colors, use_style

CHANCE_PREFIX = "chance "  # The metric "chance rival" is the chance level of "rival".
MARKERS = "osD^vP"
LABEL_WIDTH, LEGEND_WIDTH = 28, 90  # In characters.
MAX_PANEL_HEIGHT = 9  # In inches.


def format_summary(table: pd.DataFrame, metrics: Sequence[str], digits: int = 3) -> pd.DataFrame:
    """Return a row for each combination of keys: its count of `seeds`, and each of `metrics`."""
    keys = list(table.columns.drop(["seed", "metric", "value"]))
    groups = table.groupby(keys, sort=False, dropna=False).ngroup().to_numpy()
    rows = table.assign(seed=table["seed"].mask(table["metric"] == "failed"))
    counts = rows["seed"].groupby(groups).nunique()
    by_seed = table.assign(group=groups).groupby(["group", "metric", "seed"])["value"].mean()
    values = by_seed.groupby(["group", "metric"]).agg(["mean", "std", "count"])
    values["seeds"] = counts.reindex(values.index, level=0)

    def format_entry(mean: float, std: float, count: int, seed_count: int) -> str:
        text = f"{mean:z.{digits}f}" + (f" ± {std:.{digits}f}" if count > 1 else "")
        return "–" if count == 0 else text + (f" (n = {count})" if count < seed_count else "")

    entries = [format_entry(*row) for row in values.itertuples(index=False)]
    summary = pd.Series(entries, values.index).unstack().reindex(columns=metrics).fillna("–")
    summary.insert(0, "seeds", counts)
    return summary.set_axis(pd.MultiIndex.from_frame(table[keys].drop_duplicates()))


@use_style
def plot_summary(
    table: pd.DataFrame,
    metrics: Sequence[str],
    row_key: str,
    get_label: Callable[[Any], str] = str,
    create_figure: Callable[..., Figure] = plt.figure,
) -> Figure:
    """Draw a panel per metric, a row per value of `row_key`, and a color per other key values."""
    table = table.reset_index(drop=True)
    keys = table.drop(columns=["seed", "metric", "value", row_key])
    keys = keys.loc[:, keys.nunique(dropna=False) > 1]
    names = [", ".join(get_label(v) for v in row if pd.notna(v)) for row in keys.to_numpy(object)]
    series, series_names = pd.factorize(pd.Series(names))
    positions, row_names = pd.factorize(table[row_key])
    offsets = np.linspace(-0.5, 0.5, len(series_names) + 4)[2:-2]
    values = table["value"].groupby([table["metric"], series, positions]).agg(["mean", "std"])

    labels = [textwrap.fill(get_label(name), LABEL_WIDTH) for name in row_names]
    entries = [textwrap.fill(name, LEGEND_WIDTH - 20) for name in series_names]
    legend_columns = max(1, min(4, LEGEND_WIDTH // (max(map(len, entries)) + 8)))
    legend_lines = sum(entry.count("\n") + 1 for entry in entries) / legend_columns + 1
    row_height = max(0.045 * len(entries), *(0.16 * label.count("\n") + 0.22 for label in labels))
    row_count = math.ceil(len(metrics) / 3)
    step = math.ceil(row_height * len(labels) / MAX_PANEL_HEIGHT)  # Between labeled rows.
    height = row_count * (0.6 + row_height * len(labels) / step) + 0.22 * legend_lines
    figure = create_figure(figsize=(FIGURE_WIDTH, height))
    axes = figure.subplots(row_count, min(3, len(metrics)), sharey=True, squeeze=False)
    styles = list(zip(get_class_colors(len(entries)), cycle(MARKERS)))
    handles: dict[str, Any] = {}
    chance_handle = {}
    for ax, metric in zip(axes.flat, metrics, strict=False):
        for (name, index), part in values.groupby(level=[0, 1]):
            y, (color, marker) = part.index.get_level_values(2) + offsets[index], styles[index]
            if name == metric:
                options = {"color": color, "marker": marker, "ms": 3.5, "ls": "", "lw": 1}
                handles[entries[index]] = ax.errorbar(part["mean"], y, xerr=part["std"], **options)
            elif name == CHANCE_PREFIX + metric:
                [chance_handle["chance"]] = ax.plot(part["mean"], y, "|", color=MUTED_COLOR, ms=5)
        for position in range(0, len(labels), 2):
            ax.axhspan(position - 0.5, position + 0.5, color="#f2f2f2", lw=0, zorder=0)
        ax.set_title(textwrap.fill(get_label(metric), LABEL_WIDTH - 4), fontsize=9)
        ax.ticklabel_format(axis="x", useOffset=False)
        ax.locator_params(axis="x", nbins=4)
        ax.tick_params(axis="y", length=0)
    axes[0, 0].set_yticks(range(0, len(labels), step), labels[::step])
    axes[0, 0].set_ylim(len(labels) - 0.5, -0.5)
    for ax in axes.flat[len(metrics) :]:
        ax.remove()
    handles = {entry or "mean ± sd": handle for entry, handle in handles.items()} | chance_handle
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=legend_columns)
    return figure
