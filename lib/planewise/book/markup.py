"""Formatting of text and tables for pages and spreadsheets, with a user's text escaped."""

import functools
import re
from collections import UserString
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from IPython.display import Markdown

from planewise.book.parameters import FUNCTION_REFERENCE
from planewise.paths import PROJECT_ROOT, write_atomically

#: Columns whose values are shown by their display names, without line breaks.
NAME_COLUMNS = ("dataset", "method", "classifier", "estimator", "solver")


class SafeMarkdown(UserString):
    """Markdown that a table does not escape. pandas would convert a subclass of `str`."""


def escape_markdown(text: Any) -> str:
    """Return Markdown that displays `text` literally, even inside math or a shortcode."""
    return re.sub(r"[^\w ,]|_", lambda match: f"&#{ord(match[0])};", " ".join(str(text).split()))


def get_display_name(name: Any) -> str:
    """Return the display name of a data set, method or metric, from `chapters/names.yml`."""
    reference = FUNCTION_REFERENCE.fullmatch(str(name))
    return (reference and reference["name"]) or _load_display_names().get(name, str(name))


@functools.cache
def _load_display_names() -> dict[str, str]:
    return yaml.safe_load((PROJECT_ROOT / "chapters" / "names.yml").read_text("utf-8"))


def listed(names: Iterable[Any], empty: str = "none") -> str:
    """Join the display names of `names` into a phrase.

    >>> listed(["iris", "wine", "har"])
    'Iris, Wine and HAR'
    """
    *first, last = [get_display_name(name) for name in names] or [empty]
    return f"{', '.join(first)} and {last}" if first else last


def span(values: Iterable[float], form: str = ".2f", empty: str = "not measured") -> str:
    """Format the minimum and the maximum of `values` with the format specifier `form`.

    >>> span([0.5, 0.25], ".0%"), span([2.001, 2.002]), span([])
    ('25% to 50%', '2.00', 'not measured')
    """
    limits = pd.Series(list(values), dtype=float).agg(["min", "max"]).dropna()
    return " to ".join(dict.fromkeys(format(limit, form) for limit in limits)) or empty


def format_table(frame: pd.DataFrame, digits: int = 2) -> Markdown:
    """Format `frame` and any named index as Markdown. HTML would load scripts from a CDN."""
    frame = frame.reset_index(drop=not any(frame.index.names))
    for column in frame.columns.intersection(NAME_COLUMNS):
        frame[column] = frame[column].astype(object).map(_format_name, na_action="ignore")
    if "metric" in frame:
        frame["metric"] = frame["metric"].map(get_display_name, na_action="ignore")
    header = [
        escape_markdown("data set" if column == "dataset" else get_display_name(column))
        for column in frame.columns
    ]
    alignments = ["--:" if pd.api.types.is_numeric_dtype(each) else ":--" for each in frame.dtypes]
    rows = [[_format_value(each, digits) for each in row] for row in frame.itertuples(index=False)]
    return Markdown("\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *rows]))


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` atomically, with an apostrophe before text that a spreadsheet would run."""
    frame = frame.reset_index(drop=not any(frame.index.names)).rename(columns=_escape_formula)
    text_columns = frame.select_dtypes(exclude=["number", "bool"]).columns
    frame[text_columns] = frame[text_columns].map(_escape_formula)
    with write_atomically(path) as temporary_path:
        frame.to_csv(temporary_path, index=False)


def _escape_formula(value: Any) -> Any:
    is_formula = isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value)
    return f"'{value}" if is_formula else value


def _format_name(name: Any) -> SafeMarkdown:
    return SafeMarkdown(escape_markdown(get_display_name(name)).replace(" ", "\N{NO-BREAK SPACE}"))


def _format_value(value: Any, digits: int) -> str:
    if isinstance(value, SafeMarkdown):
        return str(value)
    if pd.isna(value):
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        return f"{value:z,.{digits}f}"
    return f"{value:,}" if isinstance(value, int | np.integer) else escape_markdown(value)
