import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from planewise.book import read_notebook_results, sweeps
from planewise.book.execution import ExecutionResult
from planewise.book.scoreboard import MEASURE_COLUMNS
from planewise.book.sweep_page import _format_labels, average_other_keys, join_settings
from planewise.book.sweeps import Sweep, execute_run, read_sweep, run_sweep
from planewise.cli import main
from planewise.plotting.summary import format_summary, plot_summary
from planewise.validation import InputError
from toybook import COMMAND, ToyBook, has_exited, wait_until

#: Written by version 0.2.0.
RELEASE_SWEEP = Path(__file__).parent / "sweep-0.2.0"
GRID = "chapter: toy\ngrid: {seed: [0, 1], threshold: [0.25, 0.5]}"


@pytest.fixture
def toy(tmp_path):
    book = ToyBook(tmp_path)
    (tmp_path / "grid.yml").write_text(GRID)
    return book


def read_results(toy, name):
    return (toy.directory / name / "results.csv").read_text()


def create_long_directory(toy):
    """Return a directory whose path is too long for a socket."""
    (toy.directory / ("t" * 90)).mkdir()
    return str(toy.directory / ("t" * 90))


@pytest.mark.slow
def test_sweep_collects_resumes_and_rejects_changed_code(toy):
    assert (
        toy.run_planewise("sweep grid.yml -o complete --jobs 2", OMP_NUM_THREADS="2").returncode
        == 0
    )
    results = pd.read_csv(toy.directory / "complete" / "results.csv")
    assert list(results.columns[:3]) == ["threshold", "fault", "seed"]
    assert results["measured_threshold"].tolist() == [0.1, 0.2] * 4
    draws = results.pivot(index=["seed", "measured_threshold"], columns="threshold", values="value")
    assert draws[0.5].tolist() == pytest.approx(2 * draws[0.25]) and draws[0.5].nunique() == 4
    assert len(toy.read_events("train")) == 2, "one fit a seed, whatever the threshold"
    assert set(results["threads"]) == {1}
    notebook = toy.directory / "complete" / "runs" / results["run"][0] / "notebook.ipynb"
    assert f"The first draw is {results['value'][0]:.4f}" in notebook.read_text()
    stored = read_notebook_results(toy.directory / "complete")
    assert sorted(stored["value"]) == pytest.approx(sorted(results["value"]), rel=1e-12)
    assert "data:image/png" in (toy.directory / "complete" / "index.html").read_text()
    assert json.loads((toy.directory / "complete" / "sweep.json").read_text())["format"] == 1

    (toy.directory / "log").unlink()
    for number, point, status in [(signal.SIGINT, "0.25-1", 130), (signal.SIGKILL, "0.5-1", -9)]:
        (toy.directory / f"hold-{point}").touch()
        with toy.start_command(
            *COMMAND, "sweep", "grid.yml", "-o", "resumed", "-j", "1", PLANEWISE_CACHE="other"
        ) as sweep:
            wait_until(lambda point=point: toy.read_events(f"run-{point}"))
            sweep.send_signal(number)
            assert (
                "Traceback" not in sweep.communicate(timeout=60)[1] and sweep.returncode == status
            )
        wait_until(lambda: has_exited(toy.read_events("run")[-1][1]))
        (toy.directory / f"hold-{point}").unlink()
        assert "4 of 4" not in (toy.directory / "resumed" / "index.html").read_text()
    toy.edit_file("_bundle/chapters/toy.qmd", "# A toy", "# Prose does not count as code")
    assert (
        toy.run_planewise("sweep grid.yml -o resumed -j 1", PLANEWISE_CACHE="other").returncode == 0
    )
    assert [
        len(toy.read_events(f"run-{point}")) for point in ("0.25-0", "0.25-1", "0.5-0", "0.5-1")
    ] == [1, 2, 1, 2]
    assert read_results(toy, "resumed") == read_results(toy, "complete")

    next(toy.directory.glob("resumed/runs/*/measures.csv")).unlink()
    assert (
        "1 to do"
        in toy.run_planewise("sweep grid.yml -o resumed", TMPDIR=create_long_directory(toy)).stdout
    )
    assert read_results(toy, "resumed") == read_results(toy, "complete")

    toy.edit_file("toy.py", "GAIN = 1", "GAIN = 2")
    refused = toy.run_planewise("sweep grid.yml -o complete")
    assert refused.returncode == 2 and "another version of the code" in refused.stderr
    assert read_results(toy, "resumed") == read_results(toy, "complete")


@pytest.mark.slow
def test_failures_are_recorded_while_the_others_finish(toy):
    (toy.directory / "grid.yml").write_text("chapter: toy\ngrid: {fault: [raise, crash, none]}")
    done = toy.run_planewise("sweep grid.yml -o out")
    assert (
        done.returncode == 1
        and "2 of 3 runs failed" in done.stderr
        and "Traceback" not in done.stderr
    )
    results = pd.read_csv(toy.directory / "out" / "results.csv").groupby("fault").first()
    assert results["status"].to_dict() == {"crash": "failed", "none": "finished", "raise": "failed"}
    assert (
        results["error"]["raise"] == "ValueError: toy <error>"
        and "kernel stopped" in results["error"]["crash"]
    )
    notebooks = [path.read_text() for path in toy.directory.glob("out/runs/*/notebook.ipynb")]
    assert sorted("recompute True" in text for text in notebooks) == [False, False, True]
    assert "toy &lt;error&gt;" in (toy.directory / "out" / "index.html").read_text()


def test_run_times_out(toy):
    (toy.directory / "grid.yml").write_text("chapter: toy\ngrid: {fault: [hang]}")
    assert toy.run_planewise("sweep grid.yml -o out --timeout 1").returncode == 1
    assert "Timed out after 1 s" in read_results(toy, "out")


@pytest.mark.slow
def test_dask_survives_killed_worker_and_stops_kernels_on_interrupt(toy):
    assert toy.run_planewise("sweep grid.yml -o local").returncode == 0
    (toy.directory / "log").unlink()
    (toy.directory / "hold-0.25-1").touch()
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:

        def start_dask(name, *arguments):
            own = (
                toy.directory / name
            )  # no shared disk: each process has its own directory and cache
            own.mkdir()
            environment = toy.environment | {
                "PLANEWISE_CACHE": str(own),
                "DASK_TEMPORARY_DIRECTORY": str(own),
            }
            command = [sys.executable, "-m", "dask", *arguments, *loopback]
            process = stack.enter_context(subprocess.Popen(command, cwd=own, env=environment))
            stack.callback(process.kill)
            return process.pid

        start_dask("scheduler", "scheduler", "--port", "0", "--scheduler-file", "address.json")
        file = toy.directory / "scheduler" / "address.json"
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        workers = [
            start_dask(name, "worker", address, "--nthreads", "1", "--no-nanny")
            for name in ("one", "two")
        ]
        sweep = stack.enter_context(
            toy.start_command(*COMMAND, "sweep", "grid.yml", "-o", "dask", "--scheduler", address)
        )
        wait_until(lambda: toy.read_events("run-0.25-1"))
        [(_, kernel, worker)] = toy.read_events("run-0.25-1")
        assert int(worker) in workers
        os.kill(int(worker), signal.SIGKILL)
        wait_until(lambda: has_exited(kernel))
        (toy.directory / "hold-0.25-1").unlink()
        sweep.communicate(timeout=300)
        assert sweep.returncode == 0 and len(toy.read_events("run-0.25-1")) == 2

        (toy.directory / "grid.yml").write_text("chapter: toy\ngrid: {fault: [hang]}")
        with toy.start_command(
            *COMMAND, "sweep", "grid.yml", "-o", "hang", "--scheduler", address
        ) as sweep:
            wait_until(lambda: toy.read_events("run-0.5-0-hang"))
            sweep.send_signal(signal.SIGINT)
            assert sweep.wait(60) == 130
        wait_until(lambda: has_exited(toy.read_events("run-0.5-0-hang")[0][1]), timeout=60)
    assert read_results(toy, "dask") == read_results(toy, "local")
    assert len(list(toy.directory.glob("dask/runs/*/notebook.ipynb"))) == 4


def test_worker_with_other_code_runs_nothing(tmp_path):
    [run] = Sweep("round-trip", {}, {"seed": [0]}).list_runs(tmp_path)
    outcome = execute_run(replace(run, code_digest="another"), None, lambda: False)
    assert "differ" in outcome.error and not outcome.files


def test_code_digest_follows_files_that_the_chapter_names(tmp_path, monkeypatch):
    (tmp_path / "chapters" / "sweeps").mkdir(parents=True)
    monkeypatch.setattr(sweeps, "PROJECT_ROOT", tmp_path)
    digests = []
    for values in ("[1]", "[2]"):
        (tmp_path / "chapters" / "sweeps" / "maps-a.yml").write_text(f"grid: {{seed: {values}}}")
        digests.append([Sweep(name, {}, {}).code_digest for name in ("sensitivity", "pixels")])
    assert [before == after for before, after in zip(*digests, strict=True)] == [False, True]


def make_measures(**columns):
    return pd.DataFrame(columns).reindex(columns=MEASURE_COLUMNS, fill_value="all")


def test_seeds_are_repeats_and_a_swept_method_is_listed_once():
    settings = pd.DataFrame({"methods": list("aabb"), "seed": list("0101")})
    rows = make_measures(method=list("aabb"), seed=[0, 1, 0, 1], value=[1.0, 3, 5, 5])
    summary = format_summary(join_settings(rows, settings), ["all"], 1)
    assert summary.index.names == ["methods", "dataset"]
    assert summary["all"].tolist() == ["2.0 ± 1.4", "5.0 ± 0.0"]


def test_list_setting_is_distinct_from_other_keys_in_a_legend():
    assert _format_labels(pd.Series([["dbm", "sdbm"], ["pca"]])).tolist() == ["DBM + SDBM", "PCA"]


def test_failed_runs_do_not_empty_or_bias_an_average():
    settings = pd.DataFrame({"a": np.repeat(list("123"), 20), "b": [*map(str, range(20))] * 3})
    finished = pd.Series([True] * 30 + [False] * 30)
    table = join_settings(make_measures(value=np.arange(30.0) % 20), settings)
    means, averaged = average_other_keys(table, "a", settings, finished)
    assert averaged == ["b"] and means[["a", "value"]].values.tolist() == [["1", 4.5], ["2*", 4.5]]


def test_long_labels_stay_inside_the_figure_and_apart():
    settings = pd.DataFrame({"lambdas": [", ".join([f"{n}.5"] * 11) for n in range(4)]})
    methods = [f"my_package.my_module:a_long_method_name_{n}" for n in range(6)]
    rows = make_measures(value=1.0, method=methods * 4).set_axis(np.repeat(range(4), 6))
    figure = plot_summary(join_settings(rows, settings), ["all"], "lambdas")
    figure.draw_without_rendering()
    boxes = [
        each.get_window_extent() for each in [*figure.axes[0].get_yticklabels(), *figure.legends]
    ]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)


def test_release_sweep_is_readable_and_never_modified(tmp_path):
    directory = shutil.copytree(RELEASE_SWEEP, tmp_path / "out")
    files = {path: path.read_bytes() for path in directory.rglob("*.*")}
    expected = pd.read_csv(directory / "results.csv").sort_values(
        ["gain", "metric"], ignore_index=True
    )
    table = read_notebook_results(directory).sort_values(["gain", "metric"], ignore_index=True)
    columns = expected.columns.drop(["run", "error"])
    pd.testing.assert_frame_equal(table[columns], expected[columns], check_dtype=False)
    shutil.copyfile(next(directory.glob("runs/*/notebook.ipynb")), tmp_path / "mine.ipynb")
    sweep = Sweep("mine.ipynb", {}, {"gain": [1.0, 4.0]}, base_directory=tmp_path)
    assert all(run.finished for run in sweep.list_runs(directory))
    with pytest.raises(InputError, match="another version of the code"):
        run_sweep(sweep, directory)
    assert {path: path.read_bytes() for path in directory.rglob("*.*")} == files


@pytest.mark.parametrize(
    ("name", "length"), [("measures.csv", 12), ("outcome.json", 0), ("notebook.ipynb", 1)]
)
def test_run_with_a_truncated_file_is_unfinished(tmp_path, name, length):
    [run] = Sweep("round-trip", {}, {"seed": [0]}).list_runs(tmp_path)
    run.store_result(
        ExecutionResult(notebook=b"{}", files={"a/measures.csv": b"value\n1.25\n2.25\n"})
    )
    assert run.finished
    os.truncate(run.directory / name, length)
    assert run.outcome["status"] == "not run"


def test_full_disk_after_a_run_exits_1_and_names_the_file(tmp_path, monkeypatch, capsys):
    def fail_write(path, content):
        if "notebook" in path.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, content)

    write_bytes = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", fail_write)
    monkeypatch.setattr(sweeps, "execute_run", lambda *_: ExecutionResult(notebook=b"{}"))
    (tmp_path / "grid.yml").write_text("chapter: round-trip\ngrid: {seed: [0]}")
    assert main(["sweep", str(tmp_path / "grid.yml"), "-o", str(tmp_path / "out")]) == 1
    assert capsys.readouterr().err.endswith("/notebook.ipynb: No space left on device.\n")


def test_read_sweep_parses_decimal_and_rejects_ambiguous_label(tmp_path):
    path = tmp_path / "grid.yml"
    path.write_text("chapter: round-trip\ngrid: {n_neighbors: [030, 060]}")
    assert read_sweep(path).grid == {"n_neighbors": [30, 60]}
    columns = {name: [0, 1, 2] * 10 for name in [*"abcdefghijk", "quality"]}
    pd.DataFrame(columns).to_csv(tmp_path / "table.csv", index=False)
    path.write_text("chapter: round-trip\ngrid: {datasets: [table.csv]}")
    with pytest.raises(InputError, match=r"ambiguous.*, quality\."):
        read_sweep(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chapter: round-trp\ngrid: {seed: [0]}", "closest is 'round-trip'"),
        ("chapter: round-trip\ngrid: {n_neighbours: [30]}", "closest is 'n_neighbors'"),
        ("chapter: round-trip\ngrid: {threshold: [0.9, 95]}", "threshold cannot be 95"),
        ("chapter: round-trip\ngrid: {datasets: [mnist, mnst]}", "closest is 'mnist'"),
        ("chapter: round-trip\ngrid: {datasets: [har]}", "fetch har"),
        ("chapter: round-trip\ngrid: {seed: 0}", "must be a list"),
        ("chapter: round-trip\ngrid: {seed: [0, 0]}", "repeats a value"),
        ("chapter: round-trip\ngrid: {seed: [0], seed: [1]}", "seed is given twice"),
        ("chapter: round-trip\ngrid: {seed: [0]}\nfixed: {seed: 1}", "both fixed and in the grid"),
        ("chapter: round-trip\ngrids: {seed: [0]}", "closest is 'grid'"),
        ("chapter: round-trip\ngrid: {seed: [0]}\nprofile: papers", "closest is 'paper'"),
        (
            f"chapter: round-trip\ngrid: {{seed: {list(range(10_001))}}}",
            "limit",
        ),
        ("chapter: round-trip\ngrid: {methods: ['absent:inverse']}", "Cannot load absent:inverse"),
        ("chapter: round-trip\ngrid: {datasets: [absent.csv]}", "no table .*absent.csv"),
        ("chapter: absent.ipynb\ngrid: {seed: [0]}", "cannot be read as a notebook"),
        ("chapter: [", "not valid YAML"),
        ("", "requires a `chapter`"),
    ],
    ids=lambda value: value[-24:],
)
def test_read_sweep_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "sweep.yml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_sweep(tmp_path / "sweep.yml")


def test_dry_run_writes_nothing_and_foreign_or_locked_directory_is_rejected(tmp_path):
    sweep, lines = Sweep("round-trip", {}, {"seed": [0, 1]}), []
    run_sweep(sweep, tmp_path / "out", dry_run=True, log=lines.append)
    assert "seed=1: not run" in lines[0] and not (tmp_path / "out").exists()
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another planewise"):
        run_sweep(sweep, tmp_path)
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match=r"no sweep\.json"):
        run_sweep(sweep, tmp_path)
    (tmp_path / "sweep.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="another format"):
        run_sweep(sweep, tmp_path)


@given(
    st.dictionaries(
        st.sampled_from(["seed", "k", "voxels"]),
        st.sets(st.integers(), min_size=1, max_size=4).map(list),
    )
)
def test_points_cover_the_grid_once(grid):
    points = Sweep("any", {"threshold": 0.9}, grid).list_points()
    assert (
        len({tuple(point.items()) for point in points})
        == len(points)
        == pd.Series(map(len, grid.values())).prod()
    )
    assert all(
        point["threshold"] == 0.9 and point[name] in grid[name] for point in points for name in grid
    )
