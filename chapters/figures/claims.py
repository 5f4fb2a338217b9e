"""Tables and lists of the papers' claims, from the result of `judge_seeds`."""

import pandas as pd

from planewise.book.markup import SafeMarkdown, escape_markdown, span
from planewise.book.scoreboard import CAUSES, VERDICTS, format_target, format_verdict, judge_check


def count_seed_verdicts(cells: pd.DataFrame) -> pd.Series:
    """Count the seeds that give each verdict to the claim of `cells`."""
    counts = cells.groupby("seed")["claim_verdict"].first().value_counts()
    return counts.reindex([verdict for verdict in VERDICTS if verdict in counts])


def tabulate_claims(judged: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each claim: its text, its verdict over the seeds, and its counted checks."""
    rows = []
    for _, cells in judged.groupby("claim", sort=False):
        checks = cells[cells["aside"] == ""] if (cells["aside"] == "").any() else cells
        lines = [_describe_check(own) for _, own in checks.groupby("check", sort=False)]
        row = [_format_claim(cells.iloc[0]), _format_verdicts(cells), "<br>".join(lines)]
        rows.append(map(SafeMarkdown, row))
    return pd.DataFrame(map(list, rows), columns=["claim", "verdict", "checks"])


def list_claims_by_verdict(judged: pd.DataFrame) -> str:
    """Return a Markdown list that names each claim under the verdicts of its seeds."""
    groups: dict[tuple[int, ...], list[str]] = {}
    for claim, cells in judged[judged["aside"] == ""].groupby("claim", sort=False):
        ranks = tuple(map(VERDICTS.index, count_seed_verdicts(cells).index))
        checks = [own for _, own in cells.groupby("check", sort=False)]
        causes = ", ".join(dict.fromkeys(filter(None, map(_find_cause, checks))))
        text = escape_markdown(claim) + f" [({causes})]{{.note}}" * bool(causes)
        groups.setdefault(ranks, []).append(f"{text}.")
    lines = []
    for ranks in sorted(groups, key=lambda ranks: (len(ranks), ranks)):
        label = " or ".join(format_verdict(VERDICTS[rank]) for rank in ranks)
        lines.append(f"- {label}{', by seed' * (len(ranks) > 1)}: {' '.join(groups[ranks])}")
    return "\n".join(lines)


def _format_claim(cell: pd.Series) -> str:
    text = f"**{escape_markdown(cell['claim'])}**"
    if cell["said"]:
        quotation, section = escape_markdown(cell["said"]), escape_markdown(cell["section"])
        text += f"<br>[“{quotation}” ({section})]{{.note}}"
    return text


def _format_verdicts(cells: pd.DataFrame) -> str:
    if (cells["aside"] != "").all():
        return f"Not counted: {escape_markdown(cells['aside'].iloc[0])}"
    counts = count_seed_verdicts(cells)
    if len(counts) == 1:
        return format_verdict(counts.index[0])
    parts = [f"{format_verdict(verdict)} [×{count}]{{.note}}" for verdict, count in counts.items()]
    return "<br>".join(["[Seeds disagree:]{.note}", *parts])


def _find_cause(cells: pd.DataFrame) -> str:
    """Return the cause of the check in `cells` if any seed fails it, or an empty string."""
    verdicts = cells.groupby("seed")["verdict"].agg(judge_check)
    is_failed = verdicts.isin(["partly", "not reproduced"]).any()
    return CAUSES[cells["cause"].iloc[0] or "unknown"] if is_failed else ""


def _describe_check(cells: pd.DataFrame) -> str:
    check, by_seed = cells.iloc[0], cells.groupby("seed")["verdict"]
    text = f"[{escape_markdown(check['check'])}]({check['evidence']}): "
    if cells["value"].isna().all():
        return f"{text}not run."
    digits = 0 if cells["published"].abs().min() >= 50 else 2
    if cells.groupby("seed")["published"].nunique().max() == 1:
        text += f"{span(cells['value'], f'z.{digits}f')} against {format_target(cells, digits)}; "
    passed = by_seed.agg(lambda verdicts: (verdicts == "reproduced").sum())
    text += f"{span(passed, '.0f')} of {by_seed.size().max()} pass."
    if cause := _find_cause(cells):
        if check["cause_evidence"]:
            cause = f"[{cause}]({check['cause_evidence']})"
        text += f" *Cause: {cause}.* {escape_markdown(check['because'])}"
    return text
