"""The figure of a map's estimated intrinsic dimension under other settings."""

from itertools import cycle

import pandas as pd
from matplotlib import pyplot as plt

from planewise.book import get_display_name
from planewise.plotting.style import MUTED_COLOR

AXIS_LABELS = {"n_neighbors": "neighbor count", "resolution": "pixels a side"}


def plot_map_sweeps(means: pd.DataFrame) -> None:
    """Plot the dimension with a panel for each swept parameter and a line for each method."""
    parameters = means.index.unique("parameter")
    row_count = -(-len(parameters) // 2)
    figure, axes = plt.subplots(row_count, 2, figsize=(6, 0.4 + 1.9 * row_count), sharey=True)
    for ax, parameter in zip(axes.flat, parameters, strict=False):
        for (method, values), marker in zip(means.loc[parameter].items(), cycle("osD")):
            ax.plot(values.index, values, marker=marker, ms=4, label=get_display_name(method))
        ax.axhline(2, color=MUTED_COLOR, linestyle=":")
        ax.set(xlabel=AXIS_LABELS.get(parameter, parameter), xmargin=0.15)
    figure.supylabel("mean intrinsic dimension", fontsize=9)
    figure.legend(*axes.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
