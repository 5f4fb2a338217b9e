"""Comparison of the papers' claims with our measurements.

A claim is an entry of `chapters/claims/*.yml`, and has one or more checks. A check's cells are rows
of a table in `data/published/`.
"""

import functools
import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from planewise.book.chapters import get_chapter_paths
from planewise.book.environment import BOOK_RESULTS_DIRECTORY, get_results_directory
from planewise.book.markup import SafeMarkdown, span, write_csv
from planewise.datasets import load_published_table
from planewise.paths import PROJECT_ROOT
from planewise.validation import InputError, validate_choice

KEY_COLUMNS = ["source", "dataset", "method", "metric"]
MEASURE_COLUMNS = ["chapter", "seed", "paper_settings", *KEY_COLUMNS, "value"]
VERDICTS = ["reproduced", "partly", "not reproduced", "not run"]
RECORDING_DIRECTORY = PROJECT_ROOT / "data" / "recorded"
#: The fractions of its cells that a check needs for the verdicts `reproduced` and `partly`.
REPRODUCED_FRACTION, PARTLY_FRACTION = 0.9, 0.5
#: The comparisons with a published value, and the symbol shown before that value.
RULE_SYMBOLS = {"near": "", "at least": "≥\N{NO-BREAK SPACE}", "at most": "≤\N{NO-BREAK SPACE}"}
VALUE_ORIGINS = {"printed": "published", "reading": "our interpretation"}
CAUSES = {
    "paper": "the paper",
    "our choice": "our choice",
    "chance": "chance",
    "open setting": "a setting that the paper leaves open",
    "unknown": "unknown",
}
TEXT_FIELDS = ("said", "section", "aside", "cause", "because", "cause_evidence")


@functools.cache
def load_claims() -> pd.DataFrame:
    """Return a row for each cell of each claim, with its rule, tolerance and evidence."""
    paths = sorted((PROJECT_ROOT / "chapters" / "claims").glob("*.yml"))
    claims = [claim for path in paths for claim in yaml.safe_load(path.read_text("utf-8"))]
    load_table = functools.cache(load_published_table)
    checks = [claim | check for claim in claims for check in claim.get("checks", [{}])]
    cells = [_select_cells(check, load_table(check["source"])) for check in checks]
    return pd.concat(cells, ignore_index=True)


def _select_cells(check: dict[str, Any], rows: pd.DataFrame) -> pd.DataFrame:
    for column, values in check.get("where", {}).items():
        rows = rows[rows[column].isin(values)]
    if rows.empty:
        raise InputError(f"No row of {check['source']} matches the claim {check['claim']!r}.")
    if "cause" in check:
        validate_choice("cause", check["cause"], CAUSES)
    return rows.assign(source=check["source"])[[*KEY_COLUMNS, "published"]].assign(
        claim=check["claim"],
        check=check.get("check", check["claim"]),
        evidence=check["evidence"],
        rule=validate_choice("rule", check.get("rule", "near"), RULE_SYMBOLS),
        tolerance=check.get("tolerance", 0) + check.get("relative", 0) * rows["published"].abs(),
        numbers=validate_choice("numbers", check.get("numbers", "printed"), VALUE_ORIGINS),
        **{name: str(check.get(name, "")) for name in TEXT_FIELDS},
    )


def load_measures(path: Path) -> pd.DataFrame:
    """Read a `measures.csv` without rounding. A missing file gives an empty table."""
    if not path.exists():
        return pd.DataFrame(columns=MEASURE_COLUMNS)
    return _parse_measures(path.read_bytes()).copy()


@functools.lru_cache(maxsize=2)
def _parse_measures(content: bytes) -> pd.DataFrame:
    exact: Any = {"float_precision": "round_trip", "keep_default_na": False, "na_values": [""]}
    return pd.read_csv(io.BytesIO(content), low_memory=False, **exact)


def load_recorded_measures() -> pd.DataFrame:
    """Return the measurements that `planewise record` stored."""
    return load_measures(RECORDING_DIRECTORY / "measures.csv")


def load_rendered_measures() -> pd.DataFrame:
    """Return the measurements of the chapters in this render."""
    paths = [BOOK_RESULTS_DIRECTORY / name / "measures.csv" for name in get_chapter_paths()]
    tables = [load_measures(path) for path in paths if path.exists()]
    return pd.concat(tables) if tables else pd.DataFrame(columns=MEASURE_COLUMNS)


def fill_from_recording(measures: pd.DataFrame, paper_only: bool = True) -> pd.DataFrame:
    """Add the first recorded seed for each cell that `measures` lacks, marked as `recorded`.

    With `paper_only`, first drop the rows that were not measured at the papers' settings.
    """
    if paper_only:
        measures = measures[measures["paper_settings"].astype(bool)]
    recorded = load_recorded_measures()
    recorded = recorded[recorded["seed"] == recorded["seed"].min()]
    keys, measured = (pd.MultiIndex.from_frame(each[KEY_COLUMNS]) for each in (recorded, measures))
    parts = [measures.assign(recorded=False), recorded[~keys.isin(measured)].assign(recorded=True)]
    return pd.concat(parts, ignore_index=True).astype({"value": float, "recorded": bool})


def build_scoreboard(measures: pd.DataFrame) -> pd.DataFrame:
    """Return each published value beside `measures`, the recording, and the value to show."""
    cells, recorded = load_claims(), load_recorded_measures().astype({"value": float})
    over_seeds = judge_cells(cells, recorded).add_prefix("recorded_")
    by_seed = recorded.groupby([*KEY_COLUMNS, "seed"])["value"].mean()
    ranges = by_seed.groupby(KEY_COLUMNS).agg(recorded_low="min", recorded_high="max")
    shown = judge_cells(cells, fill_from_recording(measures))
    columns = [
        cells.iloc[:, :5],
        judge_cells(cells, measures),
        over_seeds.rename(columns={"recorded_ours": "recorded"}),
        cells[KEY_COLUMNS].join(ranges, on=KEY_COLUMNS).drop(columns=KEY_COLUMNS),
        pd.DataFrame({"found": shown["ours"], "found_verdict": shown["verdict"]}),
        cells.iloc[:, 5:],
    ]
    return pd.concat(columns, axis=1)


def export_scoreboard() -> None:
    """Write this render's `scoreboard.csv`."""
    if directory := get_results_directory():
        measures = load_rendered_measures()
        by_seed = judge_seeds(measures).groupby(level=0)[["verdict", "claim_verdict"]]
        verdicts = by_seed.agg("; ".join).add_suffix("_by_seed")
        write_csv(build_scoreboard(measures).join(verdicts), directory / "scoreboard.csv")


def judge_cells(cells: pd.DataFrame, measures: pd.DataFrame) -> pd.DataFrame:
    """Return each cell's mean and standard deviation over seeds, and the verdict on the mean."""
    dtypes = {"value": float, "paper_settings": float} | dict.fromkeys(KEY_COLUMNS, str)
    groups = measures.astype(dtypes).groupby(KEY_COLUMNS)
    summary = groups["value"].agg(ours="mean", sd="std", seeds="count")
    summary["paper_settings"] = groups["paper_settings"].min()
    summary = cells[KEY_COLUMNS].join(summary, on=KEY_COLUMNS)
    excess = summary["ours"] - cells["published"]
    one_sided = [cells["rule"] == "at least", cells["rule"] == "at most"]
    error = np.select(one_sided, [-excess, excess], excess.abs())
    limit = cells["tolerance"] + 1e-9
    is_missing = summary["ours"].isna() | (summary["paper_settings"] != 1)
    verdicts = np.select(
        [is_missing, error <= limit, error <= 2 * limit],
        ["not run", "reproduced", "partly"],
        "not reproduced",
    )
    seed_counts = summary["seeds"].fillna(0).astype(int)
    return summary[["ours", "sd"]].assign(seeds=seed_counts, verdict=verdicts)


def judge_check(verdicts: pd.Series) -> str:
    """Combine the verdicts on a check's cells. A `partly` cell counts half."""
    is_reproduced = verdicts == "reproduced"
    if (verdicts == "not run").any():
        return "not run"
    if is_reproduced.mean() >= REPRODUCED_FRACTION:
        return "reproduced"
    credit = (is_reproduced + (verdicts == "partly") / 2).mean()
    return "partly" if is_reproduced.any() and credit >= PARTLY_FRACTION else "not reproduced"


def judge_claim(cells: pd.DataFrame) -> str:
    """Return the verdict that all counted checks in `cells` share, or else `partly`."""
    verdicts = set(cells[cells["aside"] == ""].groupby("check")["verdict"].agg(judge_check))
    if not verdicts or "not run" in verdicts:
        return "not run"
    return verdicts.pop() if len(verdicts) == 1 else "partly"


def judge_seeds(measures: pd.DataFrame) -> pd.DataFrame:
    """Return each cell's value, verdict and claim's verdict, for each seed.

    `measures` at the papers' settings replace the recorded values of their seed. A cell that a seed
    lacks, such as a probe's, takes the value of the first seed that has it.
    """
    tables = [measures[measures["paper_settings"].astype(bool)], load_recorded_measures()]
    means = [each.groupby([*KEY_COLUMNS, "seed"])["value"].mean().astype(float) for each in tables]
    values = pd.concat(means).groupby([*KEY_COLUMNS, "seed"]).first().unstack("seed")
    cells, results = load_claims(), []
    if values.empty:
        values[0] = np.nan
    for seed in values:
        rows = values[seed].fillna(values.bfill(axis=1).iloc[:, 0]).rename("value").reset_index()
        judged = judge_cells(cells, rows.assign(paper_settings=True))
        judged = cells.assign(seed=int(seed), value=judged["ours"], verdict=judged["verdict"])
        verdicts = {claim: judge_claim(own) for claim, own in judged.groupby("claim")}
        results.append(judged.assign(claim_verdict=judged["claim"].map(verdicts)))
    return pd.concat(results)


def tabulate_cells(board: pd.DataFrame, digits: int, recorded_label: str) -> pd.DataFrame:
    """Return a display row for each cell of `board`, with the keys in which the cells differ."""
    keys = [key for key in KEY_COLUMNS[1:] if board[key].nunique() > 1] or ["metric"]
    rows = [_format_cell(cell, digits, recorded_label) for _, cell in board.iterrows()]
    table = pd.concat([board[keys].reset_index(drop=True), pd.DataFrame(rows)], axis=1)
    if (board["recorded_seeds"] > 1).any():
        table["over recorded seeds"] = [
            _format_range([cell.recorded_low, cell.recorded_high], digits)
            if cell.recorded_seeds > 1
            else "–"
            for cell in board.itertuples()
        ]
    if (board["ours"].notna() & (board["verdict"] == "not run")).any():
        table["this run's settings"] = board["ours"].to_numpy()
    return table


def format_target(cells: pd.DataFrame, digits: int) -> str:
    """Format the published values of one check's `cells`, with its rule and tolerance."""
    target = RULE_SYMBOLS[cells["rule"].iloc[0]] + _format_range(cells["published"], digits)
    tolerance = span(cells["tolerance"], ".2g")
    return f"{target}, tolerance {tolerance}" if cells["tolerance"].any() else target


def format_verdict(verdict: str) -> str:
    """Return the Markdown of a verdict's badge."""
    return f"[{verdict}]{{.verdict .{verdict.replace(' ', '-')}}}"


def _format_cell(cell: pd.Series, digits: int, recorded_label: str) -> dict[str, SafeMarkdown]:
    published = format_target(cell.to_frame().T, digits)
    published += f" [{VALUE_ORIGINS[cell['numbers']]}]{{.note}}"
    found = f"{_format_range([cell['found']], digits)} {format_verdict(cell['found_verdict'])}"
    if pd.notna(cell["found"]) and cell["verdict"] == "not run":
        found += f" [{recorded_label}]{{.note}}"
    return {"the paper": SafeMarkdown(published), "found": SafeMarkdown(found)}


def _format_range(values: Any, digits: int) -> str:
    return span(values, f"z.{digits}f", "–").replace(" ", "\N{NO-BREAK SPACE}")
