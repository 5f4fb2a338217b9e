import os
import signal
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

from planewise.book.processes import create_temporary_directory
from planewise.book.quarto import find_quarto
from planewise.cli import main
from planewise.paths import PROJECT_ROOT
from toybook import COMMAND, has_exited, wait_until

SEEDS = str(PROJECT_ROOT / "data" / "seeds.csv")


def test_help_imports_no_numerical_library():
    code = (
        "import sys, planewise, planewise.cli; planewise.cli.build_parser().format_help();"
        "print(*{'numpy', 'pandas', 'sklearn', 'torch', 'umap'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip()
        == b""
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("swep", "sweep"),
        ("sweep absent.yml -o out", "absent.yml: No such file"),
        ("sweep file -o out --jobs 0", "--jobs"),
        ("notebooks -o file", "file is a file"),
        ("book -o out --profile papr", "closest is 'paper'"),
        ("book -o out -P n_neighbours:60", "closest is 'n_neighbors'"),
        ("book -o out -P seed", "NAME:VALUE"),
        ("book -o out", "conda install -c conda-forge quarto"),
        ("record --chapters round-trp", "closest is 'round-trip'"),
        ("record --seeds -1", "seed cannot be -1"),
        ("record", "planewise fetch har"),
    ],
)
def test_bad_input_exits_2_with_one_line(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))  # no Quarto
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(line.split()))
    [error_line] = capsys.readouterr().err.splitlines()
    assert message in error_line and not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", [["book", "-o", "out"], ["report", SEEDS]])
def test_old_quarto_is_rejected(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "quarto").write_text("#!/bin/sh\necho 1.4.557")
    (tmp_path / "quarto").chmod(0o755)
    assert main(command) == 2
    assert "or newer is required" in capsys.readouterr().err
    (tmp_path / "quarto").write_text("#!/bin/sh\necho 1.10.2")
    assert find_quarto() == str(tmp_path / "quarto")


def test_temporary_directory_fits_socket_path_under_long_tmpdir(tmp_path, monkeypatch):
    long = tmp_path / ("t" * 90)
    long.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    with socket.socket(socket.AF_UNIX) as listener, create_temporary_directory() as directory:
        with pytest.raises(OSError, match="too long"):
            listener.bind(f"{long}/k-1")
        listener.bind(f"{directory}/k-1")
    assert not os.path.exists(directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "number"),
    [
        (["report", SEEDS, "--label", "variety"], signal.SIGKILL),
        (["report", SEEDS, "--label", "variety"], signal.SIGHUP),
        (["book", "-o", "out"], signal.SIGTERM),
    ],
)
def test_signal_ends_all_children_and_removes_temporary_files(command, number):
    with create_temporary_directory() as directory:  # Its path is short enough to be used.
        process = psutil.Popen(
            [*COMMAND, *command],
            cwd=directory,
            env=os.environ | {"TMPDIR": str(directory)},
            stderr=subprocess.PIPE,
            text=True,
        )
        # A chapter is running once it has written run.json.
        wait_until(lambda: process.poll() is not None or any(directory.glob("**/run.json")))
        children = process.children(recursive=True)
        process.send_signal(number)
        stderr = process.communicate(timeout=30)[1]
        if number != signal.SIGKILL:
            assert process.returncode == 130 and stderr.endswith("planewise: Interrupted.\n")
        assert len(children) >= 2
        wait_until(lambda: all(has_exited(child.pid) for child in children), timeout=10)
        assert [path for path in directory.rglob("*") if path.is_file()] == []
