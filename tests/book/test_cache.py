import functools
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

import planewise as pw
from planewise.book import cache, cached, environment, grid


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANEWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)


@cached
def compute_total(table, factor=1):
    print("computed")
    return SimpleNamespace(sum=table.to_numpy().sum() * factor, table=table)


def make_table(last=3.0, name="a"):
    return pd.DataFrame({name: [1.0, 2.0, last]})


def run_python(code):
    result = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_equal_call_is_a_hit(capsys):
    first, second = compute_total(make_table()), compute_total(table=make_table(), factor=1)
    assert capsys.readouterr().out.count("computed") == 1
    assert first.sum == second.sum == 6
    pd.testing.assert_frame_equal(second.table, make_table())


def test_other_data_names_or_settings_are_a_miss(capsys):
    calls = [[make_table()], [make_table(4.0)], [make_table(), 2], [make_table(name="b")]]
    assert [compute_total(*call).sum for call in calls] == [6, 7, 12, 6]
    assert capsys.readouterr().out.count("computed") == 4


@pytest.mark.parametrize("kept", [slice(0), slice(200), slice(None, None, -1)])
def test_damaged_entry_is_recomputed(kept, tmp_path, capsys):
    compute_total(make_table())
    [entry] = [path for path in tmp_path.glob("cache/results/*") if not path.suffix]
    entry.write_bytes(entry.read_bytes()[kept])
    assert compute_total(make_table()).sum == 6
    assert capsys.readouterr().out.count("computed") == 2


def test_least_recently_used_entry_is_evicted(tmp_path, monkeypatch, capsys):
    @cached
    def allocate_bytes(name):
        print(name)
        return bytes(1000)

    monkeypatch.setenv("PLANEWISE_CACHE_GB", "2.5e-6")
    for name in "abacab":
        assert len(allocate_bytes(name)) == 1000
        for path in tmp_path.glob("cache/results/*"):  # File times may be coarse.
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert capsys.readouterr().out.split() == ["a", "b", "c", "b"]
    monkeypatch.setenv("PLANEWISE_CACHE_GB", "lots")
    with pytest.raises(pw.InputError, match="PLANEWISE_CACHE_GB"):
        allocate_bytes("a")


def test_blas_kernel_is_in_the_key(monkeypatch, capsys):
    assert environment.get_hardware()["blas"] in environment.describe_platform()
    compute_total(make_table())
    monkeypatch.setattr(cache, "describe_platform", lambda: ["another kernel"])
    compute_total(make_table())
    assert capsys.readouterr().out.count("computed") == 2


STUDY = """
from planewise.book import cached

@cached
def study():
    import mine
    return 10 * mine.GAIN
"""


def test_each_process_gets_the_result_of_its_loaded_code(tmp_path):
    (tmp_path / "study.py").write_text(STUDY)
    (tmp_path / "mine.py").write_text("GAIN = 1")
    edit = "text = open('study.py').read(); open('study.py', 'w').write(text.replace('10', '20'))"
    assert run_python(f"import study; {edit}; print(study.study())") == ["10"]
    assert run_python("import study; print(study.study())") == ["20"]
    (tmp_path / "mine.py").write_text("GAIN = 2")
    assert run_python("import study; print(study.study())") == ["40"]


WRITER = """
import os, sys, time
from planewise.book import cached

@cached
def study():
    print("computed", flush=True)
    time.sleep(0.3)
    if os.environ.get("KILL"):
        os.kill(os.getpid(), 9)
    return 3

print(study())
"""


def test_killed_and_concurrent_writers_leave_a_valid_entry():
    command = [sys.executable, "-c", WRITER]
    assert subprocess.run(command, env=os.environ | {"KILL": "1"}).returncode == -signal.SIGKILL
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    outputs = sorted(process.communicate()[0].split() for process in writers)
    assert outputs == [["3"], ["computed", "3"]]


def test_wider_grid_computes_only_new_points(capsys):
    def run_experiment(size, scale):
        print("computed")
        return pd.DataFrame({"row": range(size), "value": scale(size)}) if size else None

    grid(run_experiment, size=[1], scale=["math:sqrt"])
    table = grid(run_experiment, size={"none": 0, "one": 1, "two": 2}, scale=["math:sqrt"])
    assert capsys.readouterr().out.count("computed") == 3
    assert table.round(1).to_dict("list") == {
        "size": ["one", "two", "two"],
        "scale": ["math:sqrt"] * 3,
        "row": [0, 0, 1],
        "value": [1, 1.4, 1.4],
    }


def test_grid_distinguishes_wrapped_partials():
    functions = {
        by: functools.update_wrapper(functools.partial(np.multiply, by), np.multiply)
        for by in (2, 3)
    }
    assert grid(lambda f: {"value": f(1)}, f=functions)["value"].tolist() == [2, 3]


def test_grid_defers_a_point_that_another_process_computes(monkeypatch, capsys):
    def run_experiment(size):
        print(size)
        return {"square": size**2}

    [path] = cache.get_entry_paths(run_experiment, [{"size": 1}])
    lock, write_bytes = FileLock(path.with_suffix(".lock")), cache.write_bytes
    lock.acquire()
    monkeypatch.setattr(cache, "write_bytes", lambda *args: (write_bytes(*args), lock.release()))
    assert grid(run_experiment, size=[1, 2])["square"].tolist() == [1, 4]
    assert capsys.readouterr().out.split() == ["2", "1"]


IN_WORKERS = """
import os
from dataclasses import dataclass
import mine
import planewise as pw
from planewise.book import cache, cached, grid

cache._get_core_count = lambda: 2

@dataclass
class Setting:
    data: object

@cached
def fit(setting):
    return mine.get_gain(), pw.local_dimension, pw.decision_map, pw.explain_groups

def run_experiment(setting, seed):
    return {"pid": os.getpid(), "gain": fit(setting)[0]}

settings = {"iris": Setting(pw.load_dataset("iris"))}
clean = grid(run_experiment, setting=settings, seed=[0, 1])
mine.GAIN = 2
patched = grid(run_experiment, setting=settings, seed=[0, 1])
print(*clean["pid"] == os.getpid(), *clean["gain"], *patched["gain"])
"""


@pytest.mark.slow
def test_workers_agree_on_keys_and_leave_patched_code_to_the_caller(tmp_path):
    (tmp_path / "mine.py").write_text("GAIN = 1\ndef get_gain(): return GAIN")
    assert run_python(IN_WORKERS) == ["False", "False", "1", "1", "2", "2"]
