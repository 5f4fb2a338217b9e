"""The author's loop, beside the release. Run from `tests/`:

    python -m benchmarks.bench_book DIRECTORY [--profile quick] [--rows cold ...] [--only current]

`DIRECTORY/current` and `DIRECTORY/release` keep their sources, cache and `_book` between calls.
Every row but `cold` requires an earlier `cold`.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import websocket  # A requirement of selenium.

from benchmarks.memory import MemoryMonitor
from benchmarks.release import extract_release
from benchmarks.timing import time_call
from planewise.book.build import copy_book
from planewise.paths import PACKAGE_ROOT

CHAPTER = "chapters/pixels"
#: Adds a comment to the validation module, rewords its messages and renames a local variable.
RENAME = """
import re, sys
path = sys.argv[1]
text = open(path).read()
text = re.sub(r"\\blimits\\b", "allowed_range", text).replace("must be", "has to be")
assert "allowed_range" in text and "has to be" in text
open(path, "w").write("# A comment.\\n" + text)
"""


class Checkout:
    """One version of the book, with its own library and cache."""

    def __init__(self, directory, profile):
        self.directory, self.profile = directory.absolute(), profile
        self.cache = self.directory.with_name(f"{directory.name}-cache")
        self.environment = os.environ | {
            "PYTHONPATH": str(self.directory / "lib"),
            "PLANEWISE_CACHE": str(self.cache),
            "QUARTO_PYTHON": sys.executable,
        }

    def run_command(self, *command):
        with self.directory.with_suffix(".log").open("a") as log:
            options = {"cwd": self.directory, "env": self.environment, "stderr": log, "text": True}
            return subprocess.check_output(command, **options)

    def time_render(self, *arguments):
        return time_call(
            self.run_command, "quarto", "render", *arguments, "--profile", self.profile
        )

    @contextmanager
    def edit_prose(self):
        """Append a unique word to the chapter, and yield it."""
        path, word = self.directory / f"{CHAPTER}.qmd", uuid.uuid4().hex
        original = path.read_text("utf-8")
        try:
            path.write_text(f"{original}\n{word}\n", "utf-8")
            yield word
        finally:
            path.write_text(original, "utf-8")

    def measure_cold(self):
        for path in (self.directory, self.cache):
            shutil.rmtree(path, ignore_errors=True)
        self.directory.mkdir(parents=True)
        if self.directory.name == "release":
            extract_release(self.directory)
        else:
            copy_book(self.directory)
            uncompiled = shutil.ignore_patterns("__pycache__")
            shutil.copytree(PACKAGE_ROOT, self.directory / "lib" / "planewise", ignore=uncompiled)
        with MemoryMonitor(self.cache) as monitor:
            return self.time_render(), f"{monitor.pop_peak() / 1e9:.1f} GB"

    def measure_unchanged(self):
        return self.time_render(), ""

    def measure_chapter(self):
        with self.edit_prose() as word:
            duration = self.time_render(f"{CHAPTER}.qmd")
        assert word in (self.directory / "_book" / f"{CHAPTER}.html").read_text("utf-8")
        return duration, ""

    def measure_preview(self):
        """Time a running preview from saving the chapter until it serves the new text."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]

        def fetch_page():
            while process.poll() is None:
                with suppress(OSError):
                    return urllib.request.urlopen(f"http://127.0.0.1:{port}/{CHAPTER}.html").read()
                time.sleep(0.1)
            raise ChildProcessError("quarto preview exited.")

        def wait_for_page(word):
            """Reload when the server asks, as a browser does. An earlier request renders again."""
            while not (connection.recv().startswith("reload") and word.encode() in fetch_page()):
                pass

        command = ["quarto", "preview", "--no-browser", "--host", "127.0.0.1", "--port", str(port)]
        with self.directory.with_suffix(".log").open("a") as log:
            options = {"cwd": self.directory, "env": self.environment, "stdout": log, "stderr": log}
            process = psutil.Popen([*command, "--profile", self.profile], **options)
        try:
            fetch_page()
            connection = websocket.create_connection(f"ws://127.0.0.1:{port}/", timeout=1800)
            time.sleep(3)  # The file watcher starts after the server.
            with self.edit_prose() as word:
                duration = time_call(wait_for_page, word)
                stop_process_tree(process)
            return duration, ""
        finally:
            stop_process_tree(process)

    def measure_rename(self):
        """Count the recordings that a comment, a message and a rename in `lib/` make outdated."""
        name = "checks.py" if self.directory.name == "release" else "validation.py"
        path = self.directory / "lib" / "planewise" / name
        original = path.read_bytes()
        code = "from planewise.book.record import outdated; print(*outdated())"
        before = self.run_command(sys.executable, "-c", code).split()
        try:
            self.run_command(sys.executable, "-c", RENAME, path)
            start = time.perf_counter()
            after = self.run_command(sys.executable, "-c", code).split()
            return time.perf_counter() - start, f"outdated: {len(before)}, then {len(after)}"
        finally:
            path.write_bytes(original)


def stop_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


ROWS = {
    "cold": Checkout.measure_cold,
    "unchanged": Checkout.measure_unchanged,
    "chapter": Checkout.measure_chapter,
    "preview": Checkout.measure_preview,
    "rename": Checkout.measure_rename,
}


def measure_rows(directory, profile, rows=tuple(ROWS), versions=("current", "release")):
    for name in rows:
        results = [ROWS[name](Checkout(Path(directory, each), profile)) for each in versions]
        notes = (
            f"{version}: {note}"
            for version, (_, note) in zip(versions, results, strict=True)
            if note
        )
        row = {
            "work": f"book, {name}",
            "size": profile,
            "seconds": results[0][0],
            "note": "; ".join(notes),
        }
        yield row | ({"peer": "0.2.0", "peer_seconds": results[1][0]} if len(results) > 1 else {})


def bench_full_book():
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_rows(directory, "paper")


def bench_quick_book():
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_rows(directory, "quick", ["cold", "unchanged", "chapter", "preview"])


if __name__ == "__main__":
    from benchmarks.__main__ import format_row

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--profile", choices=["paper", "quick"], default="paper")
    parser.add_argument("--rows", choices=ROWS, nargs="+", default=list(ROWS))
    parser.add_argument("--only", choices=["current", "release"])
    options = parser.parse_args()
    versions = [options.only] if options.only else ["current", "release"]
    for row in measure_rows(options.directory, options.profile, options.rows, versions):
        print(format_row(row), flush=True)
