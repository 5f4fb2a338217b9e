"""The figure and the table of the search for label noise in MNIST."""

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt

import planewise as pw
from planewise.book import span

#: The format specifier of each displayed metric.
METRIC_FORMATS = {
    "average precision": ".2f",
    "scattered found": ".0%",
    "systematic found": ".0%",
    "accuracy after repair": ".1%",
}


def plot_suspects(decision_map: pw.DecisionMap, suspects: pd.DataFrame, images: np.ndarray) -> None:
    """Plot the map above the `images` of `suspects`, with an asterisk on each false positive."""
    figure = plt.figure(figsize=(6, 5.6))
    top, bottom = figure.subfigures(2, height_ratios=[4.6, 1])
    decision_map.plot(top.subplots(), extrapolation=False)
    axes = bottom.subplots(1, len(images))
    for ax, row, image in zip(axes, suspects.itertuples(), images, strict=True):
        ax.imshow(image, cmap="gray_r")
        ax.set_title(f"{row.label} → {row.prediction}{'' if row.noisy else '*'}")
        ax.set_axis_off()


def tabulate_rankings(measures: pd.DataFrame) -> pd.DataFrame:
    """Tabulate each metric's range over seeds, with a row for each ranking."""
    values = measures.pivot_table("value", ["method", "seed"], "metric", sort=False)
    rankings = values.rename_axis(["ranking", "seed"]).groupby("ranking", sort=False)
    return pd.DataFrame(
        {metric: rankings[metric].agg(span, form) for metric, form in METRIC_FORMATS.items()}
    )
