"""Table 3 and Figures 3, 4 and 6 of the replication, beside our values."""

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from planewise.book.figures.tgt import add_figure_legend, create_narrow_panels

from planewise.book import get_display_name
from planewise.book.markup import SafeMarkdown, format_table
from planewise.plotting.style import MUTED_COLOR, PALETTE, TEXT_COLOR

METHODS = ["vae", "pca", "tsvd", "kpca", "spca", "isomap", "lle"]
METHOD_COLORS = dict(zip(METHODS, [*PALETTE[:6], PALETTE[7]], strict=True))
METRICS = ["correctness", "coverage", "similarity"]
OPEN_CIRCLE = {"marker": "o", "fillstyle": "none", "linestyle": "", "markersize": 4.5}
RUN_STYLES = {
    ("tgt", "ours"): {"color": PALETTE[0], "label": "original solver, our run"},
    ("vae", "ours"): {"color": PALETTE[5], "label": "replication's solver, our run"},
    ("mean difference", "ours"): {"color": MUTED_COLOR, "ls": "--", "label": "mean difference"},
    ("tgt", "Plumb et al."): OPEN_CIRCLE | {"color": TEXT_COLOR, "label": "Plumb et al."},
    ("tgt", "replication"): OPEN_CIRCLE
    | {"color": TEXT_COLOR, "marker": "+", "label": "the replication's rerun"},
}


def format_comparison(table, tolerance):
    """Format "ours (published)" by projection and data set, in bold beyond `tolerance`."""

    def format_entry(row):
        ours = f"{row.ours:.2f}"
        ours = f"**{ours}**" if abs(row.ours - row.published) > tolerance else ours
        return SafeMarkdown(ours if pd.isna(row.published) else f"{ours} ({row.published:.2f})")

    entries = pd.Series(list(map(format_entry, table.itertuples())), table.index)
    return format_table(_pivot_configurations(entries))


def plot_curves(table):
    """Plot the columns `ours` and `published` against k, by data set and metric."""
    datasets = table["dataset"].unique()
    height = 1 + 1.25 * len(datasets)
    figure, axes = create_narrow_panels(len(datasets), 3, height, sharey=True, sharex="row")
    for (row, column), ax in np.ndenumerate(axes):
        panel = table[(table["dataset"] == datasets[row]) & (table["metric"] == METRICS[column])]
        for method, curve in panel.groupby("method", sort=False):
            ax.plot(curve["k"], curve["ours"], color=METHOD_COLORS[method], linewidth=1.2)
            ax.plot(curve["k"], curve["published"], color=METHOD_COLORS[method], **OPEN_CIRCLE)
        ax.set(ylim=(0, 1.07), xticks=panel["k"].unique())
        axes[row, 0].set_ylabel(get_display_name(datasets[row]))
        axes[0, column].set_title(METRICS[column].capitalize())
        axes[-1, column].set_xlabel("features, k")
    handles = [
        Line2D([], [], color=METHOD_COLORS[method], label=get_display_name(method))
        for method in table["method"].unique()
    ]
    handles.append(Line2D([], [], color=TEXT_COLOR, label="published", **OPEN_CIRCLE))
    figure.legend(handles=handles, loc="outside lower center", ncols=4)


def plot_similarities(table):
    """Plot the printed and the saved similarity of each configuration."""
    _, [axes] = create_narrow_panels(1, 2, 3, sharey=True)
    titles = {"printed": "Printed in Table 3", "saved": "Saved by the authors"}
    for ax, (column, title) in zip(axes, titles.items(), strict=True):
        _plot_matrix(ax, _pivot_configurations(table[column]), minimum=0.7)
        ax.set_title(title)
        ax.tick_params("x", rotation=45)


def plot_matrices(table):
    """Plot correctness and coverage for each pair of groups of one configuration."""
    figure, [axes] = create_narrow_panels(1, 2, 3.1)
    for ax, metric in zip(axes, METRICS, strict=False):
        _plot_matrix(ax, table.pivot(index="source", columns="target", values=metric), minimum=0)
        ax.set(title=metric.capitalize(), xlabel="target group", ylabel="source group")
    dataset, method, k = table[["dataset", "method", "k"]].iloc[0]
    title = f"{get_display_name(dataset)} under {get_display_name(method)}, k = {k}"
    figure.suptitle(title, fontsize=10)


def plot_plumb_curves(table):
    """Plot correctness and coverage against k under the VAE, for each run in `RUN_STYLES`."""
    datasets = table["dataset"].unique()
    _, axes = create_narrow_panels(2, len(datasets), 4.5, sharey=True, sharex="col")
    for (row, column), ax in np.ndenumerate(axes):
        panel = table[table["dataset"] == datasets[column]]
        for (method, run), style in RUN_STYLES.items():
            curve = panel[(panel["method"] == method) & (panel["run"] == run)]
            ax.plot(curve["k"], curve[METRICS[row]], **style)
        ax.set_xticks(panel["k"].unique())
        axes[row, 0].set_ylabel(METRICS[row])
        axes[0, column].set_title(get_display_name(datasets[column]))
        axes[-1, column].set_xlabel("features, k")
    add_figure_legend(axes[0, 0], 2)


def _pivot_configurations(values):
    """Return `values` with a row for each method and a column for each data set, unsorted."""
    methods = [method for method in METHODS if method in values.index.unique("method")]
    return values.unstack("dataset").loc[methods, values.index.unique("dataset")]


def _plot_matrix(ax, matrix, minimum):
    """Plot an annotated heat map, whose color scale runs from `minimum` to 1."""
    ax.imshow(matrix, vmin=minimum, vmax=1, cmap="viridis", aspect="auto")
    for (row, column), value in np.ndenumerate(matrix):
        if not np.isnan(value):
            color = TEXT_COLOR if value > (1 + minimum) / 2 else "white"
            ax.text(column, row, f"{value:.2f}", color=color, ha="center", va="center", size=9)
    ax.set_xticks(range(matrix.shape[1]), map(get_display_name, matrix.columns))
    ax.set_yticks(range(matrix.shape[0]), map(get_display_name, matrix.index))
