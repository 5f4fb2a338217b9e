"""No route to a page serves a stale value, or loses the last good book."""

import json
import re
import shutil
import socket
import sys
import urllib.request
from contextlib import suppress

import psutil
import pytest

from planewise.book import read_notebook_results
from toybook import ToyBook, has_exited, wait_until

pytestmark = pytest.mark.slow
INCLUDE = "```{python}\noffset = 0\n```\n"


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    book = ToyBook(tmp_path_factory.mktemp("rendered"))
    (book.root / "chapters" / "_offset.qmd").write_text(INCLUDE)
    book.edit_file("_bundle/chapters/toy.qmd", "## The", "{{< include _offset.qmd >}}\n\n## The")
    book.edit_file("_bundle/chapters/toy.qmd", "value[0]", "value[0] + offset")
    # A user's kernelspec must not select the interpreter.
    kernel = book.directory / "jupyter" / "kernels" / "python3"
    kernel.mkdir(parents=True)
    spec = {"argv": ["false"], "language": "python", "display_name": "Other"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    book.environment["JUPYTER_PATH"] = str(book.directory / "jupyter")
    return book


@pytest.fixture
def book(rendered):
    """The toy book, whose last render has the default settings."""
    render_book(rendered)
    return rendered


def render_book(book, *options, page=""):
    """Render, and return the names of the pages that were executed."""
    result = book.run_command("quarto", "render", book.root / page, *options)
    assert result.returncode == 0, result.stderr
    return set(re.findall(r"\(\d+/\d+\) ([\w-]+): ", result.stderr)) - {"scoreboard-export"}


def parse_draw(text):
    return float(re.findall(r"The first draw is (-?\d+\.\d+)", text)[-1])


def read_page(book):
    return (book.root / "_book" / "chapters" / "toy.html").read_text("utf-8")


def test_render_executes_exactly_the_pages_that_an_edit_affects(book):
    first = parse_draw(read_page(book))
    assert "up to date" in book.run_command("quarto", "render", book.root).stderr
    (book.root / "_book" / "chapters" / "toy.html").unlink()
    assert render_book(book) == set() and parse_draw(read_page(book)) == first
    book.edit_file("_bundle/chapters/toy.qmd", "# A toy", "# Edited prose")
    assert render_book(book, page="chapters/toy.qmd") == set()
    assert "Edited prose" in read_page(book) and abs(first) > 0.01
    assert "recompute False" in read_page(book)

    book.edit_file("_bundle/chapters/_offset.qmd", "= 0", "= 1")
    assert render_book(book) == {"toy"}
    assert parse_draw(read_page(book)) == pytest.approx(first + 1)
    book.edit_file("_bundle/chapters/_offset.qmd", "= 1", "= 0")

    assert render_book(book, "-P", "threshold:0.25", "-P", "seed:00") == {"toy", "twin"}
    assert parse_draw(read_page(book)) == pytest.approx(first / 2, abs=1e-4)
    assert len(book.read_events("train")) == 1 and "recompute True" in read_page(book)

    book.edit_file("toy.py", "GAIN = 1", "GAIN = 10")
    assert render_book(book, "--profile", "quick") == {"index", "toy", "twin"}
    assert parse_draw(read_page(book)) == pytest.approx(10 * first, abs=1e-3)
    run = json.loads((book.root / "_book" / "results" / "toy" / "run.json").read_text())
    assert run["profile"] == "quick"


def test_failed_or_killed_render_keeps_the_last_book(book):
    def read_files():
        paths = (book.root / "_book").rglob("*.*")
        return {path: path.read_bytes() for path in paths if path.is_file()}

    expected = read_files()
    for options, message in [
        (["-P", "fault:raise"], "ValueError: toy <error>"),
        (["-P", "treshold:0.2"], "'treshold'"),
        (["--profile", "papr"], "'papr'"),
    ]:
        result = book.run_command("quarto", "render", book.root, *options)
        assert result.returncode and message in result.stderr
        assert read_files() == expected
    with book.start_command("quarto", "render", book.root, "-P", "fault:hang") as process:
        wait_until(lambda: book.read_events("run-0.5-0-hang"))
        psutil.Process(process.pid).children()[0].kill()  # The launcher's child is Quarto itself.
        wait_until(lambda: all(has_exited(pid) for _, pid, _ in book.read_events("run-0.5-0-hang")))
    assert read_files() == expected


def test_preview_follows_parameters_and_included_files(book):
    first = parse_draw(read_page(book))
    shutil.rmtree(book.root / "_book")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def is_served(expected):
        # A request during Quarto's reload gets an error page, and the next one succeeds.
        with suppress(OSError, IndexError):
            page = urllib.request.urlopen(f"http://127.0.0.1:{port}/chapters/toy.html").read()
            return parse_draw(page.decode()) == pytest.approx(expected, abs=1e-3)

    options = ["--no-browser", "--host", "127.0.0.1", "--port", str(port), "-P", "threshold:2e-1"]
    with book.start_command("quarto", "preview", book.root, *options) as process:
        try:
            wait_until(lambda: is_served(0.4 * first))
            assert (book.root / "_book" / "results" / "toy" / "measures.csv").exists()
            book.edit_file("_bundle/chapters/_offset.qmd", "= 0", "= 2")
            wait_until(lambda: is_served(0.4 * first + 2), timeout=90)
        finally:
            (book.root / "chapters" / "_offset.qmd").write_text(INCLUDE)
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()


def test_papermill_runs_share_a_results_directory_and_give_one_table(tmp_path):
    book = ToyBook(tmp_path)
    book.run_planewise("notebooks -o runs")
    for name, options in {"a": "threshold 0.5", "b": "threshold 0.25", "c": "treshold 1"}.items():
        command = f"-m papermill runs/toy.ipynb runs/{name}.ipynb -p {options}"
        book.run_command(sys.executable, *command.split(), PLANEWISE_RESULTS="results")
    assert sorted(path.parent.name for path in tmp_path.glob("results/*/measures.csv")) == [
        "toy",
        "toy-2",
    ]
    table = read_notebook_results(tmp_path / "runs").set_index("notebook")
    assert table["status"].tolist() == ["finished"] * 4 + ["failed"]
    assert table["threshold"].tolist()[:4] == [0.5, 0.5, 0.25, 0.25]
    assert table.loc["a.ipynb", "value"].tolist() == (2 * table.loc["b.ipynb", "value"]).tolist()
    assert "'treshold'" in table.loc["c.ipynb", "error"]
