import errno
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from selenium.webdriver.support.ui import WebDriverWait

from birds import make_bird_table
from browser import (  # noqa: F401
    PHONE,
    browser,
    open_url,
    read_console_errors,
    read_external_requests,
)
from planewise.cli import main
from planewise.report import write_report
from planewise.report.page import SIGNATURES
from planewise.validation import InputError

MARKUP = ["<script>alert(1)</script>", "=1+1", "$x$", "{{< env HOME >}}"]
ROWS_SIGNATURE = SIGNATURES["own-data/rows.csv"]
#: The start of the files of release 0.1.0.
OLD_PAGE = (
    '<!DOCTYPE html>\n<html><head>\n<meta charset="utf-8">\n<title>A planewise report</title>'
)
OLD_CSV = "source,target,explanation,features,correctness,coverage,score,no translation\n"


class RenderStarted(Exception):
    pass


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Return the path of a table whose report raises `RenderStarted` in place of rendering."""

    def raise_started(*_):
        raise RenderStarted

    monkeypatch.setattr("planewise.report.page.render_page", raise_started)
    make_bird_table().to_csv(tmp_path / "t.csv")
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    ("name", "content"),
    [("r.html", OLD_PAGE), ("r-explanations.csv", OLD_CSV), ("r-rows.csv", ROWS_SIGNATURE)],
)
def test_write_report_needs_force_to_replace_other_files(name, content, table):
    output = table.with_name("r.html")
    table.with_name(name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} is not from an earlier report.*--force"):
        write_report(table, output)
    with pytest.raises(RenderStarted):
        main(["report", str(table), "-o", str(output), "--force"])
    table.with_name(name).write_text(content)
    with pytest.raises(RenderStarted):
        write_report(table, output)


def test_write_report_never_overwrites_the_table(table):
    table = table.rename(table.with_name("r-explanations.csv"))
    for output in (table, table.with_name("r.html")):
        with pytest.raises(InputError):
            write_report(table, output, force=True)


def test_unwritable_directory_is_rejected_before_rendering(table):
    locked = table.with_name("locked")
    locked.mkdir(0o500)
    directories = [table / "below a file"] if os.access(locked, os.W_OK) else [table / "x", locked]
    for directory in directories:
        with pytest.raises(InputError, match="-o"):
            write_report(table, directory / "r.html")


def write_rendered_files(source, *_):
    (source.parent / "own-data").mkdir()
    for name in SIGNATURES.keys() - {"own-data/rows.csv"}:
        (source.parent / name).write_text(f"{SIGNATURES[name]} new")


def test_stale_csv_of_earlier_report_is_removed(table, monkeypatch):
    monkeypatch.setattr("planewise.report.page.render_page", write_rendered_files)
    table.with_name("r-rows.csv").write_text(ROWS_SIGNATURE)
    paths = write_report(table, table.with_name("r.html"))
    assert [path.name for path in paths] == ["r.html", "r-explanations.csv", "r-groups.csv"]
    assert set(table.parent.iterdir()) == {table, *paths}


def test_full_disk_names_the_file_and_replaces_none(table, monkeypatch):
    write_bytes = Path.write_bytes

    def fail_on_last_file(path, content):
        if path.name.endswith("groups.csv"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, content)

    monkeypatch.setattr("planewise.report.page.render_page", write_rendered_files)
    monkeypatch.setattr(Path, "write_bytes", fail_on_last_file)
    output = table.with_name("r.html")
    output.write_text(OLD_PAGE)
    with pytest.raises(OSError, match=r"No space left.*/r-groups\.csv"):
        write_report(table, output)
    assert set(table.parent.iterdir()) == {table, output} and output.read_text() == OLD_PAGE


@pytest.mark.slow
def test_large_sparse_h5ad_gives_a_report(tmp_path):
    import anndata
    from scipy import sparse

    rng = np.random.default_rng(0)
    kind = np.arange(15_000) % 3
    markers = rng.poisson(0.1 + 3 * (kind[:, None] == np.arange(30) % 3))
    noise = sparse.random_array((15_000, 36_571), density=0.01, rng=rng, format="csr").ceil()
    X = sparse.hstack([noise, sparse.csr_array(markers)], "csr", "float32")
    cells = pd.DataFrame({"kind": np.array(["B", "T", "NK"])[kind]}).rename(str)
    anndata.AnnData(X, cells).write_h5ad(tmp_path / "cells.h5ad")
    write_report(tmp_path / "cells.h5ad", tmp_path / "r.html", label="kind", n_samples=1000)
    text = (tmp_path / "r.html").read_text("utf-8")
    assert "gave 15,000 rows" in text
    assert "right on <strong>100%" in text or "right on <strong>99%" in text


@pytest.mark.slow
def test_page_is_standalone_escapes_text_and_survives_failed_run(
    browser,  # noqa: F811
    tmp_path,
    monkeypatch,
    capsys,
):
    for name in ("PLANEWISE_CACHE", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path / "scratch"))
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.chdir(tmp_path)
    names = dict(zip(["length", "wing", "mass", "island"], MARKUP, strict=True))
    name = "run #2 <b> {{< env HOME >}}.csv"
    make_bird_table().replace({"a": MARKUP[1], "b": MARKUP[3], "c": MARKUP[0]}).rename(
        columns=names
    ).to_csv(name)
    assert main(["report", name, "--label", "kind", "--freeze", "$x$", "-o", "r.html"]) == 0
    page = Path("r.html").read_text("utf-8")
    assert str(tmp_path) not in page and MARKUP[0] not in page
    open_url(browser, (tmp_path / "r.html").as_uri(), PHONE)
    text = browser.execute_script("return document.body.innerText")
    assert (
        all(each in text for each in [*MARKUP, name, "an unnamed index"])
        and os.environ["HOME"] not in text
    )
    assert read_console_errors(browser) == read_external_requests(browser) == []
    assert browser.execute_script("return document.documentElement.scrollWidth") <= PHONE
    browser.execute_script("document.querySelector('a.lightbox').click()")
    is_enlarged = "return document.querySelector('.gslide-image img')?.naturalWidth > 0"
    WebDriverWait(browser, 30).until(lambda page: page.execute_script(is_enlarged))
    saved = pd.read_csv("r-explanations.csv")
    assert "'=1+1" in set(saved["source"]) and not saved.map(
        lambda cell: str(cell).startswith("=")
    ).any(axis=None)

    assert Path("r-rows.csv").read_text("utf-8").startswith(ROWS_SIGNATURE)
    saved = pd.read_csv("r-rows.csv", index_col="row").sort_index()
    assert list(saved.index) == list(range(2, 242)) and saved.loc[2, "label"] == "'=1+1"
    assert not saved.map(lambda cell: str(cell).startswith("=")).any(axis=None)

    assert capsys.readouterr().err == ""
    assert main(["report", name, "--label", "knid", "-o", "r.html"]) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert "'knid'" in message and Path("r.html").read_text("utf-8") == page
    assert not list((tmp_path / "scratch").iterdir())
