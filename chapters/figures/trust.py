"""Summaries of the trust chapter's scores, and the tabular form of a decision map."""

from collections.abc import Mapping

import pandas as pd
from IPython.display import Markdown
from planewise.book.figures.maps import NARROW_WIDTH

import planewise as pw
from planewise.book import get_display_name, span
from planewise.book.markup import escape_markdown
from planewise.book.record import select_values
from planewise.maps.benchmark import KEY_COLUMNS
from planewise.plotting.summary import plot_summary

PUBLISHED = ["dbm", "sdbm", "deepview"]
#: The format specifier of each displayed metric.
METRIC_FORMATS = {
    "data consistency": ".0%",
    "margin rank": ".2f",
    "rival": ".0%",
    "error auc": ".2f",
    "trustworthiness": ".2f",
    "round-trip error": ".3f",
}


def select_best_baseline(values: pd.Series, minimize: bool = False) -> pd.Series:
    """Return each run's best entry of `values`, without the guided and the transductive map."""
    baselines = values[~values.index.isin(["guided", "deepview-shown"], level="method")]
    runs = baselines.groupby(list(baselines.index.droplevel("method").names))
    return baselines.loc[runs.idxmin() if minimize else runs.idxmax()]


def compare_with_baselines(measures: pd.DataFrame, dataset: str) -> pd.DataFrame:
    """Tabulate the range over runs of the guided map, the best baseline and the chance level."""
    rows = []
    for metric, form in METRIC_FORMATS.items():
        values = select_values(measures, "trust", metric, dataset=dataset)
        chance = select_values(measures, "trust", f"chance {metric}", dataset=dataset)
        best = select_best_baseline(values, minimize=metric == "round-trip error")
        guided, chance = (each.xs("guided", level="method") for each in (values, chance))
        method = best.index.get_level_values("method").value_counts().idxmax()
        ranges = [span(each, form) for each in (guided, best)]
        rows.append((metric, *ranges, get_display_name(method), format(chance.mean(), form)))
    return pd.DataFrame(rows, columns=["metric", "guided", "best other", "most often", "chance"])


def plot_scores(measures: pd.DataFrame) -> None:
    """Plot each displayed metric, with a row for each method."""
    scores = measures[[*KEY_COLUMNS, "metric", "value"]]
    figure = plot_summary(scores, list(METRIC_FORMATS), "method", get_display_name)
    figure.set_figwidth(NARROW_WIDTH)


def format_errors(errors: pd.Series) -> Markdown:
    """List the maps that failed. `errors` holds a list of messages for each method."""
    items = errors.explode().dropna().items()
    lines = [get_display_name(name) + message.removeprefix("map") for name, message in items]
    return Markdown("".join(f"- {escape_markdown(line)}\n" for line in lines) or " ")


def tabulate_maps(maps: Mapping[str, pw.DecisionMap], resolution: int = 50) -> pd.DataFrame:
    """Return a row for each sample of each map, and for each pixel at `resolution`."""
    parts = {}
    for name, decision_map in maps.items():
        coarse_map = decision_map.window(resolution=resolution)
        pixels = pd.DataFrame(coarse_map.points, columns=["x", "y"])
        parts[name, "sample"] = decision_map.rows
        parts[name, "pixel"] = pixels.assign(prediction=coarse_map.labels.ravel())
    return pd.concat(parts, names=["map", "kind", "index"]).round(4)
