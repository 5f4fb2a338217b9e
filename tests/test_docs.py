import re
from pathlib import Path

import pytest
from planewise.book.figures.headlines import format_headlines

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?ms)^```python\n(.*?)^```")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(EXAMPLE.findall(page.read_text("utf-8")))
    exec(compile(code, str(page), "exec"), {})
    assert bool(capsys.readouterr().out) == ("print(" in code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_readme_findings_equal_the_recording():
    findings = PAGES[0].read_text("utf-8").split("## Findings")[1].split("\n## ")[0]
    numbers = re.findall(r"\d[\d.]*\d(?: to [\d.]*\d)?", " ".join(findings.split()))
    names = """map_dimension gaussian_estimate gaussian_prediction stalled_solver stalled_baseline
        misprint_count published_rank guided_rank baseline_rank solver_score baseline_score
        unseen_lead"""
    headlines = format_headlines()
    assert numbers == [getattr(headlines, name) for name in names.split()]
