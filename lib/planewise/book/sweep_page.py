"""The summary of a sweep, as one HTML file that needs no Quarto."""

import base64
import html
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pandas as pd
from matplotlib.figure import Figure

from planewise.book.markup import get_display_name
from planewise.book.scoreboard import MEASURE_COLUMNS
from planewise.plotting.summary import CHANCE_PREFIX, format_summary, plot_summary

if TYPE_CHECKING:
    from planewise.book.sweeps import Run

MAX_PANELS, MAX_SERIES, MAX_ROWS = 30, 12, 500
CSS = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 52rem; margin: 2rem auto }
body { padding: 0 1rem } img { max-width: 100% } figure { margin: 1.5rem 0 } a { color: #0065a0 }
.zoom { overflow-x: auto; cursor: zoom-in } .zoom:focus img { max-width: none }
figcaption, table { font-size: .88rem } .summary td { white-space: nowrap }
table { display: block; overflow-x: auto; border-collapse: collapse }
th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #ddd }"""
EXPLANATION = (
    "Values are the mean ± standard deviation over seeds. A setting marked * has an unfinished "
    "run. An average over a swept parameter uses the values that finished for all settings. "
    f"A figure shows at most {MAX_PANELS} metrics, and a table {MAX_ROWS} rows. Click a figure to "
    "enlarge it."
)


def render_summary(runs: list["Run"], grid: dict[str, list[Any]], with_figures: bool) -> str:
    """Return a page with the list of runs, and each metric's mean over seeds."""
    title = html.escape(f"A sweep of {runs[0].chapter}")
    given = runs[0].parameters
    fixed = ", ".join(
        f"{name} = {_format_value(given[name])}" for name in given if name not in grid
    )
    fields = ["status", "seconds", "error"]
    rows = [_format_row([*grid, *fields], "th", "")]
    for run in runs:
        values = [*(run.parameters[name] for name in grid), *map(run.outcome.get, fields)]
        link = f'<a href="runs/{run.directory.name}/notebook.ipynb">notebook</a>'
        rows.append(_format_row(values, "td", link * (run.directory / "notebook.ipynb").exists()))
    figures = _render_measures(runs, grid) if with_figures else "<p>The sweep has not ended.</p>"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{CSS}</style>
<h1>{title}</h1>
<p>{sum(run.finished for run in runs)} of {len(runs)} runs finished, under the {runs[0].profile}
profile. Fixed: {html.escape(fixed) or "nothing"}.
Every value is in <a href="results.csv">results.csv</a>.</p>
{figures}
<h2>Runs</h2><table tabindex="0">{"".join(rows)}</table></html>
"""


def _render_measures(runs: list["Run"], grid: dict[str, list[Any]]) -> str:
    measures = pd.concat([run.load_measures() for run in runs], keys=range(len(runs))).droplevel(1)
    if measures.empty:
        return "<p>No run has a measurement.</p>"
    settings = pd.DataFrame({name: [run.parameters[name] for run in runs] for name in grid})
    settings, finished = settings.apply(_format_labels), pd.Series([run.finished for run in runs])
    parts = [f"<p>{EXPLANATION}</p>"]
    for source, rows in measures.groupby("source", sort=False):
        table = join_settings(rows.astype({"metric": str}), settings)
        metrics = list(table["metric"].unique())
        parts.append(f"<h2>{html.escape(str(source))}</h2>")
        plotted = [name for name in metrics if not name.startswith(CHANCE_PREFIX)][:MAX_PANELS]
        for row_key in [name for name in grid if name != "seed"] or ["method"]:
            means, averaged = average_other_keys(table, row_key, settings, finished)
            figure = plot_summary(means, plotted or metrics, row_key, get_display_name, Figure)
            figure.savefig(image := io.BytesIO(), format="png", dpi=130)
            suffix = f", averaged over {', '.join(averaged)}" if averaged else ""
            caption = html.escape(f"Each metric by {row_key}{suffix}.")
            parts.append(
                f'<figure><div class="zoom" tabindex="0"><img alt="{caption}" '
                f'src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"></div>'
                f"<figcaption>{caption}</figcaption></figure>"
            )
        summary = format_summary(table, metrics).rename(columns=get_display_name).reset_index()
        lines = [_format_row(list(summary.columns), "th", "")]
        lines += [_format_row(row, "td", "") for row in summary[:MAX_ROWS].to_numpy().tolist()]
        parts.append(f'<table class="summary" tabindex="0">{"".join(lines)}</table>')
    return "\n".join(parts)


def join_settings(rows: pd.DataFrame, settings: pd.DataFrame) -> pd.DataFrame:
    """Return a tidy table of `rows`, with the swept `settings` as keys. Both are indexed by run."""
    keys = rows[["dataset", "method", *rows.columns.drop(MEASURE_COLUMNS)]].dropna(
        axis=1, how="all"
    )
    settings = settings.drop(columns="seed", errors="ignore")
    is_constant = keys.groupby(level=0).nunique().max() == 1
    repeated = [key for key in keys if is_constant[key] and {key, f"{key}s"} & set(settings)]
    keys = keys.drop(columns=repeated).apply(_format_labels)
    keys = keys.rename(columns={name: f"measured_{name}" for name in settings})
    return pd.concat([settings.loc[rows.index], keys, rows[["seed", "metric", "value"]]], axis=1)


def average_other_keys(
    table: pd.DataFrame, row_key: str, settings: pd.DataFrame, finished: pd.Series
) -> tuple[pd.DataFrame, list[str]]:
    """Keep as many keys as have distinct colors. Return each seed's means, and the other keys."""
    kept: list[str] = []
    others = table.columns.drop([row_key, "seed", "metric", "value"])
    for key in sorted(others, key=lambda key: not key.startswith("method")):
        if len(table[[*kept, key]].drop_duplicates()) <= MAX_SERIES:
            kept.append(key)
    averaged = [key for key in others if key not in kept]
    if row_key in settings:
        if set(averaged) & set(settings):
            table = table[table.index.isin(_select_comparable_runs(settings, row_key, finished))]
        is_complete = finished.groupby(settings[row_key]).all()
        labels = {label: label + ("" if done else "*") for label, done in is_complete.items()}
        table = table.assign(**{row_key: table[row_key].map(labels)})
    groups = table.groupby([row_key, *kept, "seed", "metric"], sort=False, as_index=False)
    return groups[["value"]].mean(), averaged


def _select_comparable_runs(
    settings: pd.DataFrame, parameter: str, finished: pd.Series
) -> pd.Index:
    """Select the finished runs whose other settings finished for every plotted `parameter`."""
    runs = settings[finished].assign(**{" ": 0})  # The constant column keeps the keys non-empty.
    counts = runs.groupby(list(runs.columns.drop(parameter)))[parameter].transform("size")
    is_balanced = counts == runs[parameter].nunique()
    return runs.index[is_balanced] if is_balanced.any() else runs.index


def _format_labels(values: pd.Series) -> pd.Series:
    """Return the display names of `values`, or the values themselves if two share a name."""
    texts = values.map(_format_value, na_action="ignore").fillna("")
    names = values.map(
        lambda value: _format_value(value, get_display_name, " + "), na_action="ignore"
    )
    return names.fillna("") if names.fillna("").nunique() == texts.nunique() else texts


def _format_row(values: list[Any], tag: str, link: str) -> str:
    texts = [*(html.escape(_format_value(value)) for value in values), link]
    return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"


def _format_value(value: Any, get_name: Callable[[Any], str] = str, separator: str = ", ") -> str:
    return separator.join(map(get_name, value if isinstance(value, list) else [value]))
