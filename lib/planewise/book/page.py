"""The interface of a running chapter: its validated parameters, tables and measurements."""

import atexit
import gc
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import Markdown, display

from planewise.book import markup, record, scoreboard
from planewise.book.chapters import get_chapter_paths, get_declared_parameters, parse_assignments
from planewise.book.environment import get_profile, get_results_directory, is_book_render
from planewise.book.notebooks import store_data
from planewise.book.parameters import describe_ignored_entries, get_rule, resolve_parameters
from planewise.book.scoreboard import MEASURE_COLUMNS
from planewise.datasets import is_available
from planewise.parallel import WORKER_PROCESS_VARIABLE
from planewise.paths import write_json
from planewise.validation import InputError

INJECTED_HEADERS = ("# Parameters\n", "# Injected Parameters\n")  # papermill's, and Quarto's.
EMPTY_SECTION_MESSAGE = "This section has no results under these parameters."  # For sections.lua.
#: The notebook's variables at the first `open_page` after a parameters cell, by history index.
_variable_snapshots: dict[tuple[int, int], dict[str, Any]] = {}


@dataclass
class Page:
    """One run of one chapter."""

    chapter: str
    parameters: SimpleNamespace
    paper_settings: bool
    output_directory: Path | None
    is_complete: bool = True  # Whether it runs exactly the default data sets and methods.
    excluded: Sequence[str] = ()  # The data sets and methods whose recorded rows are not shown.
    recompute: bool = True  # False in the book, unless one of the chapter's parameters is given.
    measures: list[pd.DataFrame] = field(default_factory=list, repr=False)
    unlinked_tables: list[str] = field(default_factory=list, repr=False)

    def table(self, frame: pd.DataFrame, name: str, digits: int = 2) -> Markdown:
        """Display `frame`, and save it as `<name>.csv`."""
        self.save(frame, name)
        return markup.format_table(frame, digits)

    def save(self, frame: pd.DataFrame, name: str) -> None:
        """Save `frame` as `<name>.csv`. In the book, a link to it follows the cell's output."""
        if self.output_directory:
            markup.write_csv(frame, self.output_directory / f"{name}.csv")
            self.unlinked_tables.append(name)

    def print_links(self, _: Any = None) -> None:
        """Print the path of each newly saved table, for `chapters/hooks/links.lua`."""
        for name in dict.fromkeys(self.unlinked_tables):
            print(f"Data: results/{self.chapter}/{name}.csv")
        self.unlinked_tables.clear()

    def measure(self, frame: pd.DataFrame, source: str, by: Sequence[str] = ()) -> pd.DataFrame:
        """Report measurements to the scoreboard, sweeps and the recording, and return them tidy.

        The keys of `frame` are `dataset`, `method` and `by`; a missing one is set to "all". Unless
        `frame` has the columns `metric` and `value`, each other numeric column is a metric.
        """
        frame = frame.reset_index(drop=not any(frame.index.names))
        frame = frame.assign(**{key: "all" for key in ("dataset", "method") if key not in frame})
        if "metric" not in frame:
            keys = ["dataset", "method", *by]
            metrics = frame.drop(columns=keys).select_dtypes(["number", "bool"]).columns
            frame = frame.melt(keys, list(metrics), "metric").dropna(subset="value")
        is_aggregate = (frame[["dataset", "method"]] == "all").any(axis=1)
        frame = frame.astype({"value": float}).assign(
            source=source,
            chapter=self.chapter,
            seed=getattr(self.parameters, "seed", 0),
            paper_settings=self.paper_settings & (self.is_complete | ~is_aggregate),
        )
        frame = frame[[*MEASURE_COLUMNS, *frame.columns.drop(MEASURE_COLUMNS)]]
        self.measures.append(frame)
        store_data(measures=frame.astype(object).where(frame.notna(), None).to_dict("list"))
        if self.output_directory:
            markup.write_csv(pd.concat(self.measures), self.output_directory / "measures.csv")
        return frame

    def run_study(
        self, source: str, experiment: Callable[[], pd.DataFrame], by: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Measure `experiment()` if `recompute` is set. Otherwise, return all recorded seeds."""
        if self.recompute:
            return self.measure(experiment(), source, by)
        return self.get_recorded(source, *by)

    def show_section(self, has_content: Any) -> bool:
        """Return `has_content`. If it is false, the book omits the section of the current cell."""
        if not has_content:
            print(EMPTY_SECTION_MESSAGE)
        return bool(has_content)

    def compare(self, frame: pd.DataFrame, source: str, by: Sequence[str] = ()) -> pd.DataFrame:
        """Call `measure`, and return the scoreboard's rows for the cells in `frame`."""
        board = scoreboard.build_scoreboard(self.measure(frame, source, by))
        return board[board["seeds"] > 0].reset_index(drop=True)

    def cells(self, source: str) -> pd.DataFrame:
        """Return all the scoreboard's rows for `source`, measured in this run or not."""
        board = scoreboard.build_scoreboard(self._collect_measures())
        return board[board["source"] == source].reset_index(drop=True)

    def found(self, source: str, *keys: str) -> pd.DataFrame:
        """Return this run's measurements of `source`, with their `keys`.

        Probes and a missing HAR are filled in from the recording, and marked as `recorded`.
        """
        rows = scoreboard.fill_from_recording(self._collect_measures(), self.paper_settings)
        is_excluded = rows["recorded"] & rows[["dataset", "method"]].isin(self.excluded).any(axis=1)
        rows = rows[(rows["source"] == source) & ~is_excluded].reset_index(drop=True)
        return rows.reindex(columns=rows.columns.union(keys, sort=False))

    def _collect_measures(self) -> pd.DataFrame:
        return pd.concat(self.measures or [pd.DataFrame(columns=MEASURE_COLUMNS)]).drop_duplicates()

    def beside(self, board: pd.DataFrame, name: str, digits: int = 2) -> Markdown:
        """Display rows of the scoreboard: the published value, ours, and its range over seeds."""
        self.save(board, name)
        table = scoreboard.tabulate_cells(board, digits, self.recorded_label)
        return markup.format_table(table, digits)

    @property
    def recorded_label(self) -> str:
        """The label of recorded values, which notes if this run's measurements contradict them."""
        return record.get_recorded_label(self._collect_measures())

    def get_recorded(self, source: str, *keys: str) -> pd.DataFrame:
        """Return the recorded measurements of `source` with their `keys`, a row for each seed."""
        rows = scoreboard.load_recorded_measures()
        rows = rows[rows["source"] == source].astype({"value": float})
        return rows.reindex(columns=rows.columns.union(keys, sort=False))


def open_page(chapter: str, quick: Mapping[str, Any] | None = None) -> Page:
    """Validate a notebook's parameters, and display how they differ from the defaults.

    Call it in the cell after `parameters`. It does not modify the notebook's variables.

    Parameters
    ----------
    chapter : str
        The chapter's name, under which its tables are saved.
    quick : dict, optional
        The values that replace the defaults under ``--profile quick``.

    Returns
    -------
    Page
        Its `parameters` has an attribute for each validated value.
    """
    shell = get_ipython()
    if shell is None:
        raise InputError("open_page must be called in a notebook, after the parameters cell.")
    defaults, given = _read_parameters(chapter, shell)
    reduced = dict(quick or {}) if get_profile() == "quick" else {}
    resolved = resolve_parameters(given, defaults, () if is_book_render() else None)
    requested = defaults | reduced | resolved
    changed = [
        name
        for name, value in requested.items()
        if value != defaults[name] and not get_rule(name).get("selection")
    ]
    notices = [*map(markup.escape_markdown, describe_ignored_entries(given, defaults))]
    notices += _list_notices(requested, defaults, changed)
    if notices and quick is not None:
        display(Markdown("\n>\n".join(f"> {notice}" for notice in notices)))
    values = dict(requested)
    if values.get("datasets"):
        values["datasets"] = list(filter(is_available, values["datasets"]))
        if not values["datasets"]:
            raise InputError("datasets has only HAR, which is missing. Run `planewise fetch har`.")

    lists = [name for name in values if "families" in get_rule(name)]
    is_complete = all(set(values[name]) == set(defaults[name]) for name in lists)
    shown = values if changed else requested  # Recorded HAR values are for the papers' settings.
    excluded = [entry for name in lists for entry in defaults[name] if entry not in shown[name]]
    directory = _create_output_directory(chapter)
    page = Page(chapter, SimpleNamespace(**values), not changed, directory, is_complete, excluded)
    page.recompute = bool(resolved) or not is_book_render()
    run = {"parameters": values, "given": given, "profile": get_profile()}
    store_data(run=run | {"chapter": chapter})
    if directory:
        start = time.monotonic()

        def write_run(_: Any) -> None:
            write_json(
                directory / "run.json", run | {"seconds": round(time.monotonic() - start, 1)}
            )

        shell.events.register("post_run_cell", write_run)
    if is_book_render() and chapter in get_chapter_paths():
        shell.events.register("post_run_cell", page.print_links)
        # Without the query string, Quarto would treat the file as a chapter's source.
        link = f"[This chapter as a notebook](../notebooks/{chapter}.ipynb?download)"
        display(Markdown(f"[{link}]{{.download}}"))
    if WORKER_PROCESS_VARIABLE in os.environ:
        gc.freeze()  # This kernel runs one chapter, so imported objects need no collection.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    return page


def _read_parameters(chapter: str, shell: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the defaults, and the values that papermill or an edit of the notebook has set."""
    declared = get_declared_parameters(chapter) if chapter in get_chapter_paths() else {}
    history = shell.user_ns["In"]
    assigned = [parse_assignments(cell) for cell in history]
    is_injected = [cell.lstrip().startswith(INJECTED_HEADERS) for cell in history]
    # The parameters cell is the latest that assigns most of the declared names.
    start = max(
        (
            index
            for index, values in enumerate(assigned[:-1])
            if values and not is_injected[index] and "open_page(" not in history[index]
            if 2 * len(values.keys() & declared) >= len(declared)
        ),
        default=0,
    )
    stop = next((i for i in range(start, len(history)) if "open_page(" in history[i]), len(history))
    # Later cells may reuse a parameter's name, so a repeated call reads the first snapshot.
    variables = _variable_snapshots.setdefault((start, stop), dict(shell.user_ns))
    injected = {name for i in range(start, stop) if is_injected[i] for name in assigned[i]}
    defaults = dict(declared)
    for name, value in assigned[start].items():  # An edited notebook may add parameters.
        defaults.setdefault(name, value if name in injected else variables.get(name))
    names = dict.fromkeys(name for values in assigned[start:stop] for name in values)
    edited = {name for name in declared if variables.get(name, declared[name]) != declared[name]}
    return defaults, {name: variables[name] for name in names if name in injected | edited}


def _create_output_directory(chapter: str) -> Path | None:
    """Create `<results>/<chapter>`, or `<chapter>-2` and so on if another run has created it."""
    if results := get_results_directory():
        for number in itertools.count(1):
            directory = results / (chapter if number == 1 else f"{chapter}-{number}")
            with suppress(FileExistsError):
                directory.mkdir(parents=True)
                return directory
    return None


def _list_notices(
    values: dict[str, Any], defaults: dict[str, Any], changed: list[str]
) -> list[str]:
    notices = []
    datasets = values.get("datasets", [])
    if omitted := [name for name in defaults.get("datasets", []) if name not in datasets]:
        notices.append(f"**Left out of this run:** {markup.listed(omitted)}.")
    if changed:
        changes = ", ".join(
            f"`{name}` is {_format_value(values[name])} (default: {_format_value(defaults[name])})"
            for name in changed
        )
        notices.append(f"**Reduced or changed settings.** {changes}.")
    if values | {"probe": False} != defaults | {"probe": False}:
        notices.append(
            "Figures and tables show this run, unless they are marked as recorded. The text and "
            "the verdicts describe the recorded runs, at the default parameters."
        )
    if not all(map(is_available, datasets)):
        notices.append(
            "**HAR is not on this machine,** so its values are recorded ones. "
            "`planewise fetch har` downloads it."
        )
    return notices


def _format_value(value: Any) -> str:
    if isinstance(value, list) and len(value) > 5 and isinstance(value[0], float):
        return f"{len(value)} values from {min(value):g} to {max(value):g}"
    return markup.escape_markdown(markup.listed(value) if isinstance(value, list) else value)
