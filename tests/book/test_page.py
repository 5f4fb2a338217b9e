import pandas as pd
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from planewise.book import load_tables
from planewise.book.chapters import get_declared_parameters
from planewise.book.page import _variable_snapshots
from planewise.parallel import WORKER_PROCESS_VARIABLE
from planewise.paths import PROJECT_ROOT, PROJECT_VARIABLE
from planewise.validation import InputError

TABLE2 = "maps-table2"
OPEN = "from planewise.book import open_page\npage = open_page({!r}, quick={{'n_samples': 1500}})"


@pytest.fixture
def run_cells(monkeypatch):
    """Return a function that runs an edited parameters cell, an injected cell and `open_page`."""
    monkeypatch.delenv(WORKER_PROCESS_VARIABLE, raising=False)
    monkeypatch.delenv("QUARTO_PROFILE", raising=False)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))

    def run_cells(edits=None, injected="", chapter="round-trip", code="", removed=None, later=()):
        shell.reset()
        _variable_snapshots.clear()
        values = get_declared_parameters("round-trip") | (edits or {})
        lines = [f"{name} = {value!r}" for name, value in values.items() if name != removed]
        for cell in (
            "\n".join([*lines, code]),
            f"# Parameters\n{injected}",
            OPEN.format(chapter),
            *later,
        ):
            shell.run_cell(cell, store_history=True).raise_error()
        return shell.user_ns

    yield run_cells
    InteractiveShell.clear_instance()


def test_open_page_validates_parameters_without_changing_variables(run_cells, monkeypatch):
    assert run_cells(injected="seed = 4")["page"].paper_settings
    monkeypatch.setenv("QUARTO_PROFILE", "quick")
    names = run_cells(injected="n_neighbors = '60'")
    assert (names["n_neighbors"], names["n_samples"]) == ("60", 5000)
    params = names["page"].parameters
    assert (params.n_neighbors, params.n_samples) == (60, 1500)
    assert not names["page"].paper_settings


@pytest.mark.parametrize("chapter", ["round-trip", "a-notebook-of-my-own"])
def test_edited_notebook_can_change_and_add_parameters(run_cells, chapter):
    params = run_cells({"threshold": 0.9, "width": 1.0}, "width = '2'", chapter)["page"].parameters
    assert (params.threshold, params.width) == (0.9, 2.0)
    with pytest.raises(InputError, match="'widht'"):
        run_cells({"width": 1.0}, "widht = 2", chapter)


def test_measure_keeps_only_numeric_columns(run_cells):
    wide = pd.DataFrame({"method": "m", "k": [1, 2], "score": [0.5, 0.7], "map": object()})
    tidy = run_cells()["page"].measure(wide, "mine", by=["k"])
    assert tidy[["dataset", "k", "metric", "value"]].to_numpy().tolist() == [
        ["all", 1, "score", 0.5],
        ["all", 2, "score", 0.7],
    ]


def test_load_tables_encodes_table_and_rejects_ambiguous_label(tmp_path):
    table = pd.DataFrame(
        {"size": [0.5, 1.5, None] * 10, "kind": ["a", "b"] * 15, "floor": [1, 2, 3] * 10}
    )
    table.to_csv(file := tmp_path / "t.csv", index=False)
    assert load_tables([str(file)])[str(file)].y.name == "kind"
    table.assign(site=["x", "y", "z"] * 10).to_csv(file, index=False)
    with pytest.raises(InputError, match="kind, floor, site"):
        load_tables([str(file)])
    [data] = load_tables([f"{file}:site"]).values()
    assert data.y.name == "site" and data.X.astype(float).notna().all(axis=None)


def test_aggregate_over_some_datasets_gets_no_verdict(run_cells, monkeypatch):
    monkeypatch.setattr("planewise.book.page.is_available", lambda name: True)
    rows = pd.DataFrame({"dataset": ["mnist", "all"], "method": "dbm", "dimension": 2})
    for injected, expected in [("", [True, True]), ("datasets = ['mnist']", [True, False])]:
        assert (
            run_cells(injected=injected)["page"].measure(rows, "s")["paper_settings"].tolist()
            == expected
        )


def test_recorded_har_is_shown_only_at_paper_settings(run_cells, monkeypatch):
    monkeypatch.setattr("planewise.book.page.is_available", lambda name: name != "har")
    for injected, recorded in [("", {"har"}), ("n_neighbors = 60", set())]:
        page = run_cells(injected=f"datasets = ['har', 'mnist']\n{injected}")["page"]
        page.measure(pd.DataFrame([{"dataset": "mnist", "method": "data", "dimension": 1}]), TABLE2)
        rows = page.found(TABLE2).query("method == 'data' and metric == 'dimension'")
        assert set(rows.query("recorded")["dataset"]) == recorded
        assert rows.query("not recorded")["value"].tolist() == [1]


@pytest.mark.parametrize(
    "edit",
    [
        {"code": "n_neighbors: int = 60"},
        {"code": "import math\nn_neighbors = math.floor(60.5)"},
        {"code": "n_neighbors = 60", "removed": "rule"},
        {"injected": "n_neighbors = 60", "removed": "n_neighbors"},
        {"code": "n_neighbors = 60", "later": ["n_neighbors = 7", OPEN.format("round-trip")]},
    ],
    ids=["annotation", "import", "deleted other", "deleted and injected", "reused name"],
)
def test_edited_parameters_cell_takes_effect(run_cells, edit):
    parameters = run_cells(**edit)["page"].parameters
    assert (parameters.n_neighbors, parameters.rule) == (60, "cumulative")


def test_second_run_gets_its_own_results_directory(run_cells, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANEWISE_RESULTS", str(tmp_path))
    for seed in (1, 2):
        run_cells(injected=f"seed = {seed}")["page"].measure(pd.DataFrame({"x": [0.5]}), "s")
    assert [pd.read_csv(path)["seed"][0] for path in tmp_path.glob("*/measures.csv")] in (
        [1, 2],
        [2, 1],
    )


@pytest.mark.parametrize(
    ("is_book_render", "injected", "is_computed"),
    [(False, "", True), (False, "seed = 0", True), (True, "seed = 0", True), (True, "", False)],
    ids=["notebook", "sweep or recording", "book with a parameter", "book"],
)
def test_study_is_shown_as_recorded_only_in_a_book_without_parameters(
    run_cells, monkeypatch, is_book_render, injected, is_computed
):
    monkeypatch.delenv(PROJECT_VARIABLE, raising=False)
    if is_book_render:
        monkeypatch.setenv(PROJECT_VARIABLE, str(PROJECT_ROOT))
    page = run_cells(injected=injected)["page"]
    rows = page.run_study(TABLE2, lambda: pd.DataFrame({"dimension": [-1]}))
    assert len(rows) and (rows["value"].tolist() == [-1]) == is_computed == bool(page.measures)
