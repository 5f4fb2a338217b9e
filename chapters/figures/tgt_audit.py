"""Figures of the audit."""

from itertools import cycle

from planewise.book.figures.tgt import (
    SOLVER_LABELS,
    add_figure_legend,
    create_narrow_panels,
    plot_translation,
)

from planewise.book import get_display_name
from planewise.plotting.style import PALETTE, TEXT_COLOR

SOLVER_MARKERS = {
    "no translation": {"marker": "|", "color": TEXT_COLOR, "s": 110},
    "published solver": {"marker": "o", "color": PALETTE[5], "s": 26},
    "mean difference": {"marker": "s", "edgecolors": PALETTE[2], "facecolors": "none", "s": 42},
    "default solver": {"marker": "D", "color": PALETTE[0], "s": 14},
}
CUSTOM_MARKERS = [
    {"marker": marker, "color": PALETTE[color], "s": 30}
    for marker, color in zip("^vx+", (1, 3, 7, 8), strict=True)
]


def plot_correctness(table):
    """Plot each configuration's correctness. `table` has a column for each solver."""
    datasets, methods = table.index.unique("dataset"), table.index.unique("method")
    markers = SOLVER_MARKERS | dict(
        zip(table.columns.drop(list(SOLVER_MARKERS)), cycle(CUSTOM_MARKERS))
    )
    n_rows = -(-len(datasets) // 3)
    height = 0.5 + n_rows * (0.8 + 0.22 * len(methods))
    _, axes = create_narrow_panels(n_rows, min(3, len(datasets)), height, sharey=True)
    for ax, dataset in zip(axes.flat, datasets, strict=False):
        rows = table.loc[dataset]
        position = methods.get_indexer(rows.index)
        ax.hlines(
            position, rows["no translation"], rows["published solver"], PALETTE[5], alpha=0.35
        )
        for solver, style in markers.items():
            ax.scatter(rows[solver], position, label=SOLVER_LABELS.get(solver, solver), **style)
        ax.set(title=get_display_name(dataset), xlabel="correctness", xlim=(0, 1.05))
        ax.set(xticks=[0, 0.5, 1], ylim=(len(methods) - 0.5, -0.5))
        ax.set_yticks(range(len(methods)), map(get_display_name, methods))
    for ax in axes.flat[len(datasets) :]:
        ax.set_visible(False)
    add_figure_legend(axes[0, 0])


def plot_translations(table):
    """Plot a translation table, with a row for each configuration and a column for each solver."""
    panels = table.groupby(["dataset", "method", "solver"], sort=False)
    n_rows = len(panels) // 2
    _, axes = create_narrow_panels(n_rows, 2, 0.4 + 2.3 * n_rows, sharex="row", sharey="row")
    for ax, ((dataset, method, solver), points) in zip(axes.flat, panels, strict=True):
        plot_translation(ax, points)
        configuration = f"{get_display_name(dataset)}, {get_display_name(method)}"
        ax.set_title(f"{configuration}: {SOLVER_LABELS.get(solver, solver)}")
    add_figure_legend(axes[0, 0])


def plot_loss_profiles(table):
    """Plot the loss along a line and its linearization, for each projection."""
    _, [axes] = create_narrow_panels(1, table["method"].nunique(), 2.6, sharey=True)
    for ax, (method, rows) in zip(axes, table.groupby("method", sort=False), strict=True):
        ax.plot(rows["along"], rows["loss"], color=PALETTE[0], label="true projection")
        ax.plot(rows["along"], rows["tangent"], "--", color=PALETTE[5], label="linearized at 0")
        ax.set(title=get_display_name(method), ylim=(-0.05, 1.3))
    axes[0].set_ylabel("relative loss")
    axes[1].set_xlabel("fraction of the mean difference")
    add_figure_legend(axes[0])
