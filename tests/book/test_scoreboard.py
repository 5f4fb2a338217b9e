import re

import numpy as np
import pandas as pd
import pytest
from planewise.book.figures.claims import list_claims_by_verdict, tabulate_claims

from planewise.book import markup, scoreboard
from planewise.book.chapters import read_chapter_source

CELL = {"source": "s", "dataset": "d", "method": "m", "metric": "x"}


@pytest.mark.parametrize(
    ("rule", "values", "paper_settings", "verdict"),
    [
        ("near", [10.5, 11.5], True, "reproduced"),
        ("near", [8.5], True, "partly"),
        ("near", [13], True, "not reproduced"),
        ("near", [10], False, "not run"),
        ("near", [], True, "not run"),
        ("at least", [50], True, "reproduced"),
        ("at most", [50], True, "not reproduced"),
    ],
)
def test_judge_cells_applies_rule_and_tolerance(rule, values, paper_settings, verdict):
    cells = pd.DataFrame([CELL | {"published": 10, "tolerance": 1, "rule": rule}])
    measures = pd.DataFrame(
        [CELL | {"value": value, "paper_settings": paper_settings} for value in values],
        columns=scoreboard.MEASURE_COLUMNS,
    )
    row = scoreboard.judge_cells(cells, measures).iloc[0]
    assert (row["verdict"], row["seeds"]) == (verdict, len(values))


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ((9, 0, 1, 0), "reproduced"),
        ((4, 2, 4, 0), "partly"),
        ((4, 0, 6, 0), "not reproduced"),
        ((0, 3, 0, 0), "not reproduced"),
        ((0, 0, 0, 3), "not run"),
        ((9, 0, 0, 1), "not run"),
    ],
)
def test_judge_check_combines_cell_verdicts(counts, verdict):
    cells = pd.Series(np.repeat(["reproduced", "partly", "not reproduced", "not run"], counts))
    assert scoreboard.judge_check(cells) == verdict


def test_claim_weights_checks_equally_and_ignores_details():
    cells = pd.DataFrame({"check": [*"a" * 20, "b"], "verdict": "reproduced", "aside": ""})
    cells.loc[20, "verdict"] = "not reproduced"
    assert scoreboard.judge_claim(cells) == "partly"
    cells.loc[20, "aside"] = "detail"
    assert scoreboard.judge_claim(cells) == "reproduced"


def test_each_seed_is_judged_and_disagreement_is_shown(monkeypatch):
    is_selected = "claim == 'No map shows a whole boundary'"
    cells = scoreboard.load_claims().query(is_selected).query("aside == ''")
    rows = cells[scoreboard.KEY_COLUMNS].assign(paper_settings=True, value=0.1)
    stored = pd.concat([rows.assign(seed=0), rows[1:].assign(seed=1)])  # One value is a probe's.
    monkeypatch.setattr(scoreboard, "load_recorded_measures", lambda: stored)
    for paper_settings, expected in [(False, "reproduced"), (True, "not reproduced")]:
        measures = rows.assign(seed=1, value=0.9, paper_settings=paper_settings)
        judged = scoreboard.judge_seeds(measures).query(is_selected)
        assert judged.groupby("seed")["claim_verdict"].first().tolist() == ["reproduced", expected]
        assert ("disagree" in tabulate_claims(judged)["verdict"][0]) == paper_settings
        assert ("by seed" in list_claims_by_verdict(judged)) == paper_settings


def test_recording_covers_each_counted_check_and_failures_name_a_cause():
    judged = scoreboard.judge_seeds(scoreboard.load_recorded_measures()).query("aside == ''")
    assert 12 <= judged["claim"].nunique() <= 18 and judged["value"].notna().all()
    verdicts = judged.groupby(["check", "cause", "seed"])["verdict"].agg(scoreboard.judge_check)
    failed = verdicts[verdicts != "reproduced"].reset_index()
    assert len(failed) and failed.query("cause == ''")["check"].tolist() == []


def test_recorded_values_never_fill_the_ours_column():
    board = scoreboard.build_scoreboard(pd.DataFrame(columns=scoreboard.MEASURE_COLUMNS))
    assert list(board.columns[:9]) == [
        "source",
        "dataset",
        "method",
        "metric",
        "published",
        "ours",
        "sd",
        "seeds",
        "verdict",
    ]
    assert board["ours"].isna().all() and set(board["verdict"]) == {"not run"}
    assert board["source"].value_counts()[["maps-table2", "maps-pixels"]].tolist() == [20, 15]
    assert not board.duplicated(scoreboard.KEY_COLUMNS).any()


@pytest.mark.parametrize(
    ("paper_settings", "value", "label"), [(True, 1234.0, False), (False, 9.0, True)]
)
def test_found_value_is_measured_or_else_first_recorded_seed(
    monkeypatch, paper_settings, value, label
):
    cell = scoreboard.load_claims().iloc[0][scoreboard.KEY_COLUMNS].to_dict() | {"chapter": "c"}
    stored = pd.DataFrame([cell | {"seed": n, "value": 9.0 + n} for n in (0, 1)])
    monkeypatch.setattr(
        scoreboard, "load_recorded_measures", lambda: stored.assign(paper_settings=True)
    )
    measures = pd.DataFrame([cell | {"seed": 0, "value": 1234.0, "paper_settings": paper_settings}])
    board = scoreboard.build_scoreboard(measures).iloc[:1]
    assert board[["found", "recorded_low", "recorded_high"]].iloc[0].tolist() == [value, 9, 10]
    assert ("recorded" in scoreboard.tabulate_cells(board, 2, "recorded")["found"][0]) == label


@pytest.mark.parametrize("claim", scoreboard.load_claims()["claim"].unique())
def test_each_claim_can_pass_and_fail(claim):
    cells = scoreboard.load_claims().query("claim == @claim")
    worse = np.where(cells["rule"] == "at least", -1, 1) * (2 * cells["tolerance"] + 0.01)
    for shift, verdict in [(0, "reproduced"), (worse, "not reproduced")]:
        measures = cells.assign(value=cells["published"] + shift, paper_settings=True)
        assert (
            scoreboard.judge_claim(cells.join(scoreboard.judge_cells(cells, measures))) == verdict
        )


def test_interpretation_is_labeled_with_its_tolerance():
    board = scoreboard.build_scoreboard(pd.DataFrame(columns=scoreboard.MEASURE_COLUMNS)).iloc[:2]
    board = board.assign(numbers=["printed", "reading"], tolerance=[0, 0.02])
    targets = scoreboard.tabulate_cells(board, 2, "recorded")["the paper"]
    assert [("published" in cell, "0.02" in cell) for cell in targets] == [(1, 0), (0, 1)]


def test_each_claim_links_to_an_existing_section():
    links = scoreboard.load_claims()[["evidence", "cause_evidence"]]
    for evidence in set(links.to_numpy().ravel()) - {""}:
        chapter, anchor = evidence.split(".qmd#")
        assert re.search(rf"(#|label: ){anchor}\b", read_chapter_source(chapter)), evidence


def test_user_text_is_escaped_in_tables_and_csv(tmp_path):
    texts = ["<script>alert(1)</script>", "=1+1", "$x$", "{{< env HOME >}}", "a|b"]
    frame = pd.DataFrame({"=name": texts, "number": -1.5})
    assert not re.search(r"[<$={]|a\|b", markup.format_table(frame).data)
    markup.write_csv(frame, tmp_path / "table.csv")
    saved = pd.read_csv(tmp_path / "table.csv")
    assert saved["'=name"].tolist() == [text.replace("=1", "'=1") for text in texts]
    assert (saved["number"] == -1.5).all()
