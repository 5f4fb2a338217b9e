"""`python -m benchmarks [WORD ...]` runs those whose names contain a WORD, and prints a table.

Each `bench_*` function runs in a process of its own, with an empty cache, and yields rows. Peak
memory is the sum over all its processes since the row before, so it covers the set-up and the peer.
"""

import ast
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.memory import MemoryMonitor

BENCHMARK_DIRECTORY = Path(__file__).parent


def format_row(row):
    peer = row.get("peer_seconds")
    comparison = f"{row['peer']} | {peer:.3g} | {peer / row['seconds']:.1f}x" if peer else " | | "
    cells = [row["work"], row["size"], f"{row['seconds']:.3g}", comparison, row.get("note", "")]
    return f"| {' | '.join(map(str, cells))} |"


def print_rows(name):
    module, function = name.split(".")
    rows = getattr(importlib.import_module(f"benchmarks.{module}"), function)()
    for row in [rows] if isinstance(rows, dict) else rows:
        print(format_row(row), flush=True)


def run_benchmark(name):
    """Run one benchmark, and add the memory to each row. Return whether it failed."""
    with tempfile.TemporaryDirectory() as cache, MemoryMonitor(cache) as monitor:
        command, environment = (
            [sys.executable, "-m", "benchmarks", "--one", name],
            {"PLANEWISE_CACHE": cache},
        )
        with subprocess.Popen(
            command,
            cwd=BENCHMARK_DIRECTORY.parent,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
        ) as child:
            for row in child.stdout:
                print(f"{row.decode().rstrip()} {monitor.pop_peak() / 1e9:.1f} |", flush=True)
    return bool(child.returncode)


def main(words):
    names = [
        f"{file.stem}.{node.name}"
        for file in sorted(BENCHMARK_DIRECTORY.glob("bench_*.py"))
        for node in ast.parse(file.read_text("utf-8")).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("bench_")
    ]
    print(
        "| Work | Size | Seconds | Peer | Its seconds | Ratio | Note | Peak GB |\n"
        + "|---" * 8
        + "|",
        flush=True,
    )
    return sum(
        run_benchmark(name) for name in names if not words or any(word in name for word in words)
    )


if __name__ == "__main__":
    sys.exit(print_rows(sys.argv[2]) if sys.argv[1:2] == ["--one"] else main(sys.argv[1:]))
