"""Consistency of the pages of the rendered book, in `_book/` or `$PLANEWISE_BOOK`."""

import doctest
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pandas as pd
import pytest
from selenium.webdriver.support.ui import WebDriverWait

from browser import BOOK, browser, open_url, serve_directory  # noqa: F401
from planewise.book.chapters import (
    CodeCell,
    get_chapter_paths,
    get_declared_parameters,
    parse_cells,
    read_chapter_source,
)
from planewise.book.scoreboard import KEY_COLUMNS, load_claims
from planewise.parallel import get_cpu_count
from planewise.paths import PROJECT_ROOT

pytestmark = pytest.mark.slow
PAGES = [path.relative_to(PROJECT_ROOT).as_posix() for path in get_chapter_paths().values()]
NUMBER = re.compile(r"\d+(?:[.,]\d+)*%?")


@pytest.fixture
def query_page(browser):  # noqa: F811
    """Return a function that evaluates a script on a page. `all(selector)` lists elements."""

    def query_page(page, script):
        open_url(browser, f"{BOOK.as_uri()}/{page.replace('.qmd', '.html')}")
        finder = "const all = (selector, top = document) => [...top.querySelectorAll(selector)];"
        return browser.execute_script(f"{finder} return {script}")

    return query_page


def run_scripts(scripts, directory):
    """Run each script in a new interpreter, and return the error messages."""

    def get_error(code):
        result = subprocess.run([sys.executable, "-c", code], cwd=directory, capture_output=True)
        return result.stderr.decode()[-300:] if result.returncode else ""

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return list(filter(None, pool.map(get_error, scripts)))


def find_shown_cells(query_page, evidence):
    """Return the scoreboard's cells in the tables of the section that `evidence` names."""
    section = "document.getElementById(location.hash.slice(1)).closest('section, main')"
    links = query_page(f"chapters/{evidence}", f"all('.download a', {section}).map(a => a.href)")
    files = [Path(unquote(urlsplit(link).path)) for link in links if link.endswith(".csv")]
    tables = [table for table in map(pd.read_csv, files) if "found_verdict" in table]
    return {
        cell for table in tables for cell in table[KEY_COLUMNS].itertuples(index=False, name=None)
    }


def test_claim_cells_appear_in_linked_section(query_page):
    missing = {}
    for evidence, cells in load_claims().groupby("evidence"):
        shown = find_shown_cells(query_page, evidence)
        is_shown = [cell in shown for cell in cells[KEY_COLUMNS].itertuples(index=False, name=None)]
        missing |= dict.fromkeys(cells["claim"][[not each for each in is_shown]], evidence)
    assert missing == {}
    assert find_shown_cells(query_page, "glossary.qmd#sec-glossary-maps") == set()


def test_front_page_numbers_appear_in_linked_chapters(query_page):
    findings = query_page(
        "index.html",
        """all('.findings li').map(item => [
            all('.number', item).map(each => each.textContent).join(' '),
            all('a[href*="chapters/"]', item).map(a => a.getAttribute('href'))])""",
    )
    assert len(findings) >= 4
    prose = "all('main :is(h2, p, li, td, figcaption)').map(each => each.textContent).join(' ')"
    for numbers, links in findings:
        linked_numbers = set(NUMBER.findall(" ".join(query_page(link, prose) for link in links)))
        assert set(NUMBER.findall(numbers)) <= linked_numbers and NUMBER.findall(numbers), links
        assert "98.765%" not in linked_numbers


def test_api_examples_run_in_new_interpreter(query_page, tmp_path):
    blocks = query_page("chapters/api.html", "all('main pre').map(each => each.textContent)")
    examples = [doctest.script_from_examples(block) for block in blocks if ">>>" in block]
    assert len(examples) >= 10
    assert "***" not in query_page("chapters/api.html", "all('main')[0].textContent")
    assert run_scripts(examples, tmp_path) == []
    assert "NameError" in run_scripts(["import planewise\nload_dataset('iris')"], tmp_path)[0]


@pytest.mark.parametrize("chapter", [*filter(get_declared_parameters, get_chapter_paths())])
def test_chapter_has_full_size_notebook_link_and_figure_data(query_page, chapter):
    found = query_page(
        f"chapters/{chapter}.html",
        """{
          text: document.querySelector('main').textContent,
          notebooks: all('a[href*=".ipynb"]').length,
          bare: all('[id^=fig-].quarto-float, [id^=tbl-].quarto-float')
            .filter(each => !each.parentElement.closest('.quarto-float'))
            .map(each => [each.id, each.parentElement.closest('.cell') ?? all('.cell', each)[0]])
            .filter(([id, cell]) => cell && !cell.querySelector('.download')).map(([id]) => id),
          panels: all('.quarto-subfloat-fig').length,
          small: all('main img').filter(each => !each.closest('a.lightbox')).map(each => each.src),
        }""",
    )
    assert "Reduced or changed" not in found["text"]
    assert (found["notebooks"], found["small"]) == (1, [])
    assert set(found["bare"]) <= {"fig-tgt-scores"}  # a diagram
    assert found["panels"] == 0  # a link is no panel of its figure


def test_main_text_fits_an_article(query_page):
    script = """{
      words: all('main :is(h1, h2, p, li, td, th, figcaption)')
        .filter(each => !each.closest('details, #refs, .download') && !each.querySelector('p'))
        .flatMap(each => each.innerText.split(/\\s+/)).filter(each => /\\w/.test(each)).length,
      figures: all('main [id^=fig-].quarto-float').length,
      tables: all('main table').length,
      lines: all('main pre.sourceCode').filter(each => !each.closest('details:not([open])'))
        .flatMap(each => each.textContent.split('\\n')).length,
    }"""
    counts = pd.DataFrame({page: query_page(page, script) for page in PAGES}).T
    main = counts[: PAGES.index("chapters/discussion.qmd") + 1]
    assert len(main) <= 10 and counts["lines"].drop("chapters/api.qmd").sum() <= 500
    assert (
        main[["words", "figures", "tables"]].sum().between([5000, 10, 5], [12_000, 30, 20]).all()
    ), main


@pytest.mark.parametrize("page", PAGES)
def test_text_has_no_missing_value_or_broken_reference(query_page, page):
    text = query_page(page, "all('main :is(h2, p, li, td, figcaption)').map(e => e.innerText)")
    fault = re.compile(r"\bnan\b|not measured|\?@|`\{python\}|\b(\d[\d.]*) to \1(?![\d.])")
    assert all(map(fault.search, ["nan%", "from 3 to 3", "?@sec-a"])) and not fault.search(
        "3 to 30"
    )
    assert [each for each in text if fault.search(each) and "api" not in page] == []


def test_open_code_runs_in_new_interpreter(tmp_path):
    chapters = set(filter(get_declared_parameters, get_chapter_paths())) - {"own-data"}
    cells = [
        (chapter, cell.source)
        for chapter in chapters
        for cell in parse_cells(read_chapter_source(chapter))
        if isinstance(cell, CodeCell) and cell.get_option("code-fold") is False
    ]
    assert sorted(chapter for chapter, _ in cells) == sorted(chapters)
    assert run_scripts([source for _, source in cells], tmp_path) == []


def test_served_book_has_search_and_math_font(browser):  # noqa: F811
    with serve_directory(BOOK) as address:
        open_url(browser, f"{address}/chapters/round-trip.html")
        wait = WebDriverWait(browser, 30)
        is_loaded = (
            "return [...document.fonts].some(f => /Maths/.test(f.family) && f.status == 'loaded')"
        )
        wait.until(lambda page: page.execute_script(is_loaded))
        wait.until(lambda page: page.find_element("css selector", ".aa-Input")).send_keys(
            "dimension"
        )
        assert wait.until(lambda page: page.find_elements("css selector", ".search-result-link"))
