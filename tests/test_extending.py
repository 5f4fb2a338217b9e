"""The examples of docs/extending.md, run as written."""

import json
import re
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest

import planewise as pw
from planewise.book.notebooks import convert_chapter
from planewise.book.sweeps import read_sweep, run_sweep
from planewise.paths import PROJECT_ROOT
from toybook import ToyBook, keep_chapters

pytestmark = pytest.mark.slow
PAGE = (PROJECT_ROOT / "docs" / "extending.md").read_text("utf-8")
FILES = {
    name: text for name, _, text in re.findall(r"(?ms)^`([\w/.-]+)`\n\n(`{3,})\w+\n(.*?)^\2$", PAGE)
}


@pytest.fixture
def base_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("mine.py", "maps.yml", "solvers.yml"):
        (tmp_path / name).write_text(FILES[name])
    seeds = pw.load_dataset("seeds")
    seeds.X.assign(variety=seeds.y).to_csv(tmp_path / "my-table.csv", index=False)
    return tmp_path


def collect_results(sweep, output_directory):
    runs = run_sweep(sweep, output_directory)
    assert [run.outcome["error"] for run in runs if not run.finished] == []
    return pd.read_csv(output_directory / "results.csv")


def test_user_method_and_table_are_swept_and_edits_invalidate_their_runs(base_directory):
    sweep = read_sweep(base_directory / "maps.yml")
    scores = collect_results(sweep, base_directory / "out").query("metric == 'data consistency'")
    assert {"pca", "mine:smooth_inverse"} <= set(scores["method"])
    assert "<td>Stiff</td>" in (base_directory / "out" / "index.html").read_text()
    assert set(scores["dataset"]) == {"iris", "my-table.csv"} and scores["value"].min() > 0.7

    def list_finished():
        return [run.finished for run in sweep.list_runs(base_directory / "out")]

    (base_directory / "mine.py").write_text(FILES["mine.py"].replace("smoothing=1", "smoothing=2"))
    assert list_finished() == [True, True] + [False] * 4
    (base_directory / "my-table.csv").write_text("edited")
    assert list_finished() == [True] + [False] * 5


def test_user_solver_appears_in_results(base_directory):
    table = collect_results(read_sweep(base_directory / "solvers.yml"), base_directory / "out")
    assert table.drop(columns="solvers").eq("mine:overshoot").any(axis=None)


def test_edited_notebook_is_swept_over_added_parameter(tmp_path):
    edited = nbformat.reads(json.dumps(convert_chapter("round-trip")), 4)
    parameters, setup = [cell for cell in edited.cells if cell.cell_type == "code"][1:3]
    parameters.source += "\ngain = 1.0"
    mine = "page.measure(pd.DataFrame({'double': [2 * params.gain]}), 'mine')"
    edited.cells[edited.cells.index(setup) + 1 :] = [nbformat.v4.new_code_cell(mine)]
    nbformat.write(edited, tmp_path / "mine.ipynb")
    (tmp_path / "grid.yml").write_text("chapter: mine.ipynb\ngrid: {gain: [1, 4]}")
    assert collect_results(read_sweep(tmp_path / "grid.yml"), tmp_path / "out")[
        "value"
    ].tolist() == [2, 8]


def test_new_chapter_and_claim_get_a_verdict(tmp_path):
    book = ToyBook(tmp_path)
    for name in filter(lambda name: "/" in name, FILES):
        Path(book.root, name).write_text(FILES[name])
    keep_chapters(book.root, "flatness")
    result = book.run_command("quarto", "render", book.root)
    assert result.returncode == 0, result.stderr
    board = pd.read_csv(book.root / "_book" / "results" / "scoreboard.csv")
    assert (
        board.query("claim == 'A linear map is a plane'")["verdict"].tolist() == ["reproduced"] * 2
    )
