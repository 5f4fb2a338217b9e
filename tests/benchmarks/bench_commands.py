"""Reading tables, the commands and papermill, at a usual size and at ten times that or more."""

import os
import tempfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from urllib.parse import quote

import pandas as pd
import yaml
from sklearn.datasets import make_classification

from benchmarks.timing import time_call, time_command
from planewise.datasets import DOWNLOADS, is_available, load_dataset
from planewise.io import read_table
from planewise.paths import PROJECT_ROOT


def write_table(directory, rows, columns):
    X, y = make_classification(
        rows, columns, n_informative=8, n_classes=5, n_clusters_per_class=1, random_state=1
    )
    path = Path(directory, f"{rows}x{columns}.csv")
    pd.DataFrame(X).add_prefix("f").assign(label=y).to_csv(path, index=False, float_format="%.6g")
    return path


def bench_read_table():
    with tempfile.TemporaryDirectory() as directory:
        for rows, columns in [(10_000, 100), (100_000, 100), (500, 5000)]:
            path = write_table(directory, rows, columns)
            yield {
                "work": "read_table, CSV",
                "size": f"{rows:,} x {columns:,}",
                "seconds": time_call(read_table, path, "label"),
                "peer": "pandas.read_csv, with no checks",
                "peer_seconds": time_call(pd.read_csv, path),
            }


def bench_report():
    with tempfile.TemporaryDirectory() as directory:
        for rows, columns in [(500, 50), (5000, 50), (100_000, 100)]:
            path = write_table(directory, rows, columns)
            yield time_command(
                "planewise report",
                f"{rows:,} x {columns}",
                directory,
                "planewise",
                "report",
                path,
                "--label",
                "label",
            )


def bench_sweep():
    example = PROJECT_ROOT / "chapters" / "sweeps" / "round-trip.yml"
    wider = yaml.safe_load(example.read_bytes())
    wider["grid"]["threshold"] = [0.8 + step / 100 for step in range(20)]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "wider.yml").write_text(yaml.safe_dump(wider))
        for size, file, output in [
            ("12 runs, cold", example, "a"),
            ("12 runs, all finished", example, "a"),
            ("120 runs, on the same fits", "wider.yml", "b"),
        ]:
            yield time_command(
                "planewise sweep", size, directory, "planewise", "sweep", file, "-o", output
            )


def bench_load_dataset():
    for name in filter(is_available, ["seeds", "pbmc", "mnist", "blobs100", "har"]):
        yield {"work": "load_dataset", "size": name, "seconds": time_call(load_dataset, name)}


def bench_fetch():
    """From a loopback server, so it times the copy and the check, and not the network."""
    if is_available("har"):
        source = DOWNLOADS["har"].paths[0]
        server = HTTPServer(
            ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=source.parent)
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with tempfile.TemporaryDirectory() as directory:
            os.environ["PLANEWISE_DATA"] = directory
            url = f"http://127.0.0.1:{server.server_port}/{quote(source.name)}"
            yield time_command(
                "planewise fetch", "HAR", directory, "planewise", "fetch", "har", "--url", url
            )


def bench_papermill():
    with tempfile.TemporaryDirectory() as directory:
        yield time_command("import planewise", "", directory, "python", "-c", "import planewise")
        yield time_command("planewise --help", "", directory, "planewise", "--help")
        yield time_command(
            "planewise notebooks", "all chapters", directory, "planewise", "notebooks", "-o", "."
        )
        for rows, cache in [(500, "cold"), (500, "warm"), (5000, "cold")]:
            given = f"{{datasets: [blobs10], methods: [sdbm], n_samples: {rows}}}"
            yield time_command("papermill, round-trip", f"{rows:,} rows, {cache}", directory,
                          "papermill", "round-trip.ipynb", "out.ipynb", "-y", given)  # fmt: skip
