"""Browser checks of every page of the rendered book, in `_book/` or `$PLANEWISE_BOOK`."""

import io
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from PIL import Image

from browser import (  # noqa: F401
    BOOK,
    DESKTOP,
    PHONE,
    browser,
    open_url,
    read_console_errors,
    read_external_requests,
    serve_directory,
)
from planewise.book.chapters import get_chapter_paths
from planewise.paths import PROJECT_ROOT

pytestmark = pytest.mark.slow
PAGES = [
    file.relative_to(PROJECT_ROOT).with_suffix(".html").as_posix()
    for file in get_chapter_paths().values()
]

INSPECTION_SCRIPT = """
const all = selector => [...document.querySelectorAll(selector)];
const prose = document.body.cloneNode(true);
prose.querySelectorAll("pre, script, style").forEach(element => element.remove());
return {
  "sideways scrolling": Math.max(0, document.documentElement.scrollWidth - innerWidth),
  "broken image": all("img").filter(img => !img.naturalWidth).map(img => img.src.slice(0, 200)),
  "no alt text": all("img").filter(image => !image.alt).map(image => image.src.slice(0, 200)),
  "unrendered source": prose.textContent.match(/\\{python\\}.{0,40}|\\?@[\\w-]+/g),
  "stray warning": all(".cell-output-stderr, .cell-output-error").map(node => node.textContent),
}"""


def find_page_defects(driver, url, width):
    """Open `url` at `width`, and return the page's defects by kind."""
    open_url(driver, url, width)
    defects = driver.execute_script(INSPECTION_SCRIPT)
    return {
        kind: defect for kind, defect in (defects | read_logged_defects(driver)).items() if defect
    }


def read_logged_defects(driver):
    return {
        "console error": read_console_errors(driver),
        "outside request": read_external_requests(driver),
    }


def find_blank_figures(driver):
    """Return the images and widgets of the open page that have a uniform color."""
    script = """return [...document.querySelectorAll('body *')]
        .filter(element => /^(IMG|CANVAS|PLANEWISE-.*)$/.test(element.tagName))"""
    blank = []
    for figure in filter(lambda element: element.is_displayed(), driver.execute_script(script)):
        # Some figures render only when scrolled into view, so take up to 20 screenshots.
        screenshots = (
            np.array(Image.open(io.BytesIO(figure.screenshot_as_png)).convert("L"))
            for _ in range(20)
        )
        if not any(screenshot[2:-2, 2:-2].std() > 1 for screenshot in screenshots):
            blank.append(figure.get_attribute("outerHTML")[:200])
    return blank


def find_broken_links(driver):
    """Return the links of the open file:// page whose file or anchor does not exist."""
    broken = []
    for link in set(
        driver.execute_script("return [...document.querySelectorAll('a[href]')].map(a => a.href)")
    ):
        parts = urlsplit(link)
        file = Path(unquote(parts.path) + "index.html" * parts.path.endswith("/"))
        if parts.scheme == "file" and (
            not file.is_file()
            or file.suffix == ".qmd"
            or (parts.fragment and f'id="{unquote(parts.fragment)}"' not in file.read_text("utf-8"))
        ):
            broken.append(link)
    return broken


@pytest.fixture(scope="module")
def book_url():
    assert (BOOK / "index.html").exists(), "Render the book first: make book"
    with serve_directory(BOOK) as base_url:
        yield base_url


@pytest.mark.parametrize("page", PAGES)
def test_page_has_no_defects_from_disk_or_server_at_both_widths(browser, book_url, page):  # noqa: F811
    for root in (book_url, BOOK.as_uri()):
        for width in (PHONE, DESKTOP):
            assert find_page_defects(browser, f"{root}/{page}", width) == {}, (
                f"{root} at {width} pixels"
            )
    assert find_broken_links(browser) == []
    assert find_blank_figures(browser) == []
    assert not any(read_logged_defects(browser).values())


def test_book_is_under_60_mb_and_includes_scoreboard():
    assert (BOOK / "results" / "scoreboard.csv").exists()
    assert sum(file.stat().st_size for file in BOOK.rglob("*") if file.is_file()) < 60e6


def test_checks_detect_every_defect_of_a_broken_page(browser, tmp_path):  # noqa: F811
    Image.new("RGB", (40, 40), "white").save(tmp_path / "blank.png")
    with serve_directory(tmp_path) as base_url:
        # The test's own server, under another host name, simulates an external host.
        external_url = base_url.replace("127.0.0.1", "localhost")
        (tmp_path / "bad.html").write_text(f"""
            <div style="width: 900px">{{python}} x</div><p class="cell-output-stderr">Warning</p>
            <img src="blank.png"><a href="#nowhere">link</a><script>undefinedName</script>
            <img hidden alt="absent" src="{external_url}/absent.png">""")
        defects = find_page_defects(browser, (tmp_path / "bad.html").as_uri(), PHONE)
    assert len(defects) == 7, defects
    assert len(find_broken_links(browser)) == len(find_blank_figures(browser)) == 1
