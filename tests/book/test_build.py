"""Staleness and scheduling of pages, without Quarto."""

import gc
import json
import os
import sys
import threading

import pytest

from planewise import parallel
from planewise.book import build, chapters
from planewise.book.build import PageJob
from toybook import has_exited, wait_until

SOURCE = """# Title

```{{python}}
#| tags: [parameters]
gain = 1
```

```{{python}}
#| fig-cap: Caption
import sys
sys.path.append({directory!r})
import helper
value = gain * helper.FACTOR * int(open({directory!r} + "/input.txt").read())
print(value)
```

The value is `{{python}} value`, or `{{python}} -value`.
"""
HELPER = '"""Docstring."""\nFACTOR = 2  # comment\nTITLE = "text"\n'


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    (directory / "helper.py").write_text(HELPER)
    (directory / "unused.py").write_text(HELPER)
    (directory / "input.txt").write_text("3")
    job = PageJob("page", SOURCE.format(directory=str(directory)), {}, directory=directory)
    build.update_pages([job])
    return job


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [
        ("The value is", "It is", False),
        ("Caption", "Another caption", False),
        (", or `{python} -value`", "", False),
        ("-value`", "2 * value`", True),
        ("# Title", "# `{python} value`", True),
        ("gain = 1", "gain = 2", True),
    ],
)
def test_only_an_edit_of_code_makes_a_page_stale(executed, old, new, is_stale):
    assert old in executed.text
    job = PageJob("page", executed.text.replace(old, new), {}, directory=executed.directory)
    state = job.load_state()
    assert (state is None) == is_stale
    if state:
        cells = job.assemble_notebook(state)["cells"]
        assert new in json.dumps(cells) and cells[2]["outputs"][0]["text"] == ["6\n"]
        assert cells[3]["metadata"]["user_expressions"][0]["result"]["data"] == {"text/plain": "6"}


@pytest.mark.parametrize(
    ("given", "profile", "is_stale"),
    [({"gain": 2}, "paper", True), ({}, "quick", True), ({"k": 2}, "paper", False)],
)
def test_own_parameter_or_profile_makes_a_page_stale(executed, given, profile, is_stale):
    job = PageJob("page", executed.text, given, profile, executed.directory)
    assert (job.load_state() is None) == is_stale


@pytest.mark.parametrize(
    ("name", "old", "new", "is_stale"),
    [
        ("input.txt", "3", "4", True),
        ("helper.py", "= 2", "= 5", True),
        ("helper.py", "text", "title", True),
        ("helper.py", "comment", "remark", False),
        ("helper.py", "Docstring", "Summary", False),
        ("unused.py", "= 2", "= 5", False),
        (".pages/page.json", "}", "", True),
    ],
)
def test_only_a_file_that_was_read_makes_a_page_stale(executed, name, old, new, is_stale):
    path = executed.directory / name
    original = path.read_text()
    try:
        path.write_text(original.replace(old, new))
        assert (executed.load_state() is None) == is_stale
    finally:
        path.write_text(original)


def test_file_edited_during_execution_leaves_the_page_stale(tmp_path):
    path = tmp_path / "input.txt"
    path.write_text("old")
    code = f"from pathlib import Path\np = Path({str(path)!r})\np.write_text(p.read_text() + '!')"
    job = PageJob("page", f"```{{python}}\n{code}\n```", {}, directory=tmp_path)
    build.update_pages([job])
    assert job.state_path.exists() and job.load_state() is None


def test_scheduler_fills_all_cores_with_one_high_memory_page_at_a_time(monkeypatch):
    high_memory = chapters.read_book_config()["high-memory-chapters"][:2]
    names = [*high_memory, "a", "b"]
    barrier, rounds = threading.Barrier(2, timeout=30), {}

    def record_execution(job, *_):
        barrier.wait()  # Passes only if two pages run at once.
        rounds[job.name] = len(rounds) // 2
        barrier.wait()
        return {"seconds": 0}

    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(PageJob, "execute", record_execution)
    monkeypatch.setattr(PageJob, "load_state", lambda job: None)
    assert set(build.update_pages([PageJob(name, "", {}) for name in names])) == set(names)
    assert {rounds[name] for name in high_memory} == {0, 1}


def test_figure_is_displayed_after_a_first_figure_in_an_rc_context(tmp_path):
    first = "import matplotlib.pyplot as plt\nwith plt.rc_context():\n    plt.plot([1])\nplt.show()"
    text = "".join(f"```{{python}}\n{code}\n```\n" for code in (first, "plt.plot([2]);"))
    state = build.update_pages([PageJob("page", text, {}, directory=tmp_path)])["page"]
    assert ["image/png" in outputs[0]["data"] for outputs in state["outputs"]] == [True, True]


def test_summary_page_executes_after_the_others_are_reported(monkeypatch):
    summary = PageJob("summary", "```{python}\nscoreboard.load_rendered_measures()\n```", {})
    recorded = PageJob("recorded", "```{python}\nfrom planewise.book import scoreboard\n```", {})
    reports = []
    monkeypatch.setattr(PageJob, "execute", lambda *_: {"seconds": 0})
    monkeypatch.setattr(PageJob, "load_state", lambda job: None)
    build.update_pages([summary, recorded], lambda states: reports.append(list(states)))
    assert reports == [["recorded"], ["recorded", "summary"]]


KERNEL_STATE = """```{python}
import math, os, sys, tempfile, threadpoolctl
is_fresh, math.mark = not hasattr(math, "mark"), True
threads = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
is_own_directory = tempfile.gettempdir() == os.environ["TMPDIR"]
print(os.getppid(), is_fresh, threads, is_own_directory, "" in sys.path)
```"""


@pytest.mark.skipif(sys.platform != "linux", reason="Kernels are forked only on Linux.")
@pytest.mark.filterwarnings(
    "error::ResourceWarning", "error::pytest.PytestUnraisableExceptionWarning"
)
def test_forked_kernels_are_isolated_and_a_crash_leaks_no_process_or_socket(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    texts = {"a": KERNEL_STATE, "b": KERNEL_STATE, "c": "```{python}\nimport os; os._exit(1)\n```"}
    jobs = [PageJob(name, text, {}, directory=tmp_path) for name, text in texts.items()]
    with pytest.raises(ChildProcessError, match=r"c failed\. The kernel stopped"):
        build.update_pages(jobs)
    [output] = {job.load_state()["outputs"][0][0]["text"][0] for job in jobs[:2]}
    server_id, *state = output.split()
    assert int(server_id) != os.getpid() and state == ["True", "{1}", "True", "True"]
    wait_until(lambda: has_exited(server_id), timeout=10)
    gc.collect()  # An unclosed event loop warns when it is collected.
