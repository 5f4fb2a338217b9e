"""Drawing helpers shared by the TGT chapters."""

import pandas as pd

from planewise.plotting.style import PALETTE, TEXT_COLOR, create_panels

SOURCE_COLOR, TARGET_COLOR, OTHER_COLOR = *PALETTE[:2], "#d4d4d4"
AXIS_LABELS = {"xlabel": "first coordinate", "ylabel": "second coordinate"}
ROLE_STYLES = {
    "other groups": {"s": 6, "color": OTHER_COLOR, "linewidths": 0},
    "source": {"s": 14, "color": SOURCE_COLOR, "linewidths": 0},
    "target": {"s": 22, "color": TARGET_COLOR, "linewidths": 0},
    "translated": {"s": 14, "color": TEXT_COLOR, "linewidths": 0.6, "marker": "+"},
}
#: Display names of the recorded solver keys.
SOLVER_LABELS = {
    "their solver": "original solver",
    "published solver": "replication's solver",
    "default solver": "our solver",
    "default solver, no bounds": "ours, no bounds",
}


def create_narrow_panels(n_rows, n_columns, height, **options):
    """Create a figure 6.4 inches wide, whose labels stay legible on a phone."""
    figure, axes = create_panels(n_rows, n_columns, height, **options)
    figure.set_figwidth(6.4)
    return figure, axes


def build_translation_table(points, source, target, translated, columns=("x", "y")):
    """Return `points` and the `translated` source points, with a column `role`."""
    table = pd.DataFrame(points, columns=columns).assign(role="other groups")
    table.loc[source, "role"], table.loc[target, "role"] = "source", "target"
    return pd.concat([table, pd.DataFrame(translated, columns=columns).assign(role="translated")])


def plot_translation(ax, table, columns=("x", "y")):
    """Plot two `columns` of a translation table, with an arrow to the translated centroid."""
    points = {role: table.loc[table["role"] == role, list(columns)] for role in ROLE_STYLES}
    for role, style in ROLE_STYLES.items():
        ax.scatter(*points[role].to_numpy().T, label=role, **style)
    start, end = (points[role].mean().to_numpy() for role in ("source", "translated"))
    ax.annotate("", end, start, arrowprops={"arrowstyle": "->", "linewidth": 1.2})
    ax.set(**AXIS_LABELS)


def add_figure_legend(ax, columns=4):
    """Replace the panels' legends by one below the figure, with the entries of `ax`."""
    for panel in ax.figure.axes:
        if panel.get_legend():
            panel.get_legend().remove()
    ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=columns)
