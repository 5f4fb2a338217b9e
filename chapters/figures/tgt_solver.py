"""Figures that compare solvers with the mean difference."""

import pandas as pd
from matplotlib import pyplot as plt

from planewise.plotting.style import MUTED_COLOR, PALETTE

#: The display name and line style of each solver, by its name in the recording.
SOLVER_STYLES = {
    "no translation": ("no translation", MUTED_COLOR, ":"),
    "mean difference": ("mean difference", PALETTE[2], "s--"),
    "scaled mean difference": ("scaled mean difference", PALETTE[2], "s-"),
    "replication's solver": ("replication's solver", PALETTE[5], "o-"),
    "published solver": ("replication's solver", PALETTE[5], "o-"),
    "Plumb et al.": ("original solver", PALETTE[1], "^-"),
    "Plumb et al., standardised": ("original, standardized", PALETTE[1], "v--"),
    "default solver": ("our solver", PALETTE[0], "D-"),
}
SOLVER_LABELS = {name: style[0] for name, style in SOLVER_STYLES.items()}
SWEEP_LABELS = {
    "epsilon": ("Iris", "ε"),
    "n_groups": ("Iris", "number of groups"),
    "lambdas": ("Wine, raw", "penalty weight λ"),
    "scaling": ("Wine", "feature scaling"),
}


def _plot_solver_lines(ax: plt.Axes, scores: pd.DataFrame) -> None:
    for solver, values in scores.items():
        label, color, line_format = SOLVER_STYLES.get(str(solver), (solver, None, "x-"))
        ax.plot(values.index, values, line_format, color=color, label=label, ms=4, lw=1.2)
    ax.set_ylim(0, 1.02)


def plot_frontier(means: pd.DataFrame) -> None:
    """Plot each solver's score against `max_shift`, with a panel for each k."""
    ks, shifts = means.index.unique("k"), means.index.unique("max_shift")
    figure, axes = plt.subplots(1, len(ks), figsize=(6, 3.8), sharey=True)
    for ax, k in zip(axes, ks, strict=True):
        _plot_solver_lines(ax, means.loc[k])
        ax.set(title=f"k = {k}", xlabel="limit (standard deviations)", xticks=shifts)
    axes[0].set_ylabel("held-out score")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)


def plot_sensitivity(means: pd.DataFrame) -> None:
    """Plot correctness with a panel for each swept parameter and a line for each solver."""
    parameters = means.index.unique("parameter")
    row_count = -(-len(parameters) // 2)
    figure, axes = plt.subplots(row_count, 2, figsize=(6, 0.4 + 2.1 * row_count), sharey=True)
    for ax, parameter in zip(axes.flat, parameters, strict=False):
        _plot_solver_lines(ax, means.loc[parameter])
        title, label = SWEEP_LABELS.get(parameter, ("", parameter))
        ax.set(title=title, xlabel=label, xmargin=0.15)
    figure.supylabel("correctness", fontsize=9)
    figure.legend(*axes.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
