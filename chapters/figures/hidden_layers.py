"""The figure of a hidden layer's intrinsic dimension beside that of its maps."""

from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt

from planewise.book import get_display_name


def plot_layer_dimensions(estimates: pd.DataFrame) -> None:
    """Plot a panel per data set, with a bar for the layer ("data") and a marker per map."""
    datasets, positions = estimates.index.unique("dataset"), np.arange(estimates.shape[1])
    figure, (axes,) = plt.subplots(
        1, len(datasets), figsize=(6, 2.9), sharex=True, sharey=True, squeeze=False
    )
    for dataset, ax in zip(datasets, axes, strict=True):
        maps = estimates.loc[dataset].drop("data")
        ax.barh(positions, estimates.loc[dataset, "data"], 0.75, color="0.85", label="layer")
        offsets = np.linspace(-0.4, 0.4, len(maps) + 2)[1:-1]
        for (method, row), offset, marker in zip(maps.iterrows(), offsets, cycle("osD^vP")):
            ax.plot(row, positions + offset, marker, markersize=4, label=get_display_name(method))
        ax.set(title=get_display_name(dataset), xlabel="intrinsic dimension", xscale="log")
        ax.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
        ax.minorticks_off()
    ax.set_xlim(left=1)
    ax.set_yticks(positions, map(get_display_name, estimates.columns))
    ax.invert_yaxis()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
