"""The wheel, installed outside the checkout, with this environment's dependencies."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pandas as pd
import pytest

from planewise.paths import PACKAGE_ROOT, PROJECT_ROOT
from toybook import keep_chapters

pytestmark = pytest.mark.slow


class Installation:
    def __init__(self, directory):
        self.directory, self.bin = directory, directory / "venv" / "bin"
        self.run_command(
            sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", PROJECT_ROOT
        )  # Builds the sdist first.
        self.run_command(
            sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", "venv"
        )
        [wheel] = directory.glob("dist/*.whl")
        self.run_command(
            self.bin / "python",
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            "--ignore-installed",
            wheel,
        )
        self.package = Path(
            self.run_python("import planewise; print(planewise.__path__[0])").strip()
        )
        assert self.package.is_relative_to(directory), (
            "the checkout was imported, and not the wheel"
        )

    def run_command(self, *command, status=0, **environment):
        result = subprocess.run(
            command,
            cwd=self.directory,
            env=os.environ | {"PYTHONPATH": ""} | environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def run_python(self, code):
        return self.run_command(self.bin / "python", "-c", code)

    def run_planewise(self, line, **options):
        return self.run_command(self.bin / "planewise", *line.split(), **options)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("installed").resolve())


def list_files(directory):
    found = (file.relative_to(directory) for file in directory.rglob("*") if file.is_file())
    return {
        file
        for file in found
        if not re.search(r"__pycache__|_bundle|_files/|quarto_ipynb|\.html$", str(file))
    }


def test_wheel_contains_code_chapters_and_data(installed):
    assert list_files(installed.package) == list_files(PACKAGE_ROOT)
    for name in ("chapters", "data"):
        assert list_files(installed.package / "_bundle" / name) == list_files(PROJECT_ROOT / name)
    code = "from planewise import *; print(load_dataset('mnist'))"
    assert "5,000 rows" in installed.run_python(code)


def test_every_import_is_a_declared_dependency():
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    declared |= {"anndata", "distributed", "h5py"}  # the extras bring them
    nodes = [
        node
        for file in PACKAGE_ROOT.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
    ]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    modules |= {
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    }
    owners = packages_distributions() | {"mpl_toolkits": ["matplotlib"]}
    for top in (
        {module.split(".")[0] for module in modules} - sys.stdlib_module_names - {"planewise"}
    ):
        assert declared & {owner.lower().replace("_", "-") for owner in owners.get(top, [top])}, top


def test_help_imports_neither_torch_nor_umap(installed):
    loaded = installed.run_planewise("--help", PYTHONPROFILEIMPORTTIME="1")
    assert "planewise.cli" in loaded and not re.search(
        r"\| +(torch|umap|numpy)$", loaded, re.MULTILINE
    )


def test_installed_report_runs(installed):
    table = PROJECT_ROOT / "data" / "glass.csv"
    assert "quarto.org" in installed.run_command(
        installed.bin / "planewise", "report", table, status=2, PATH=str(installed.bin)
    )
    installed.run_command(installed.bin / "planewise", "report", table, "--drop", "type")
    assert "no sign that they are real" in (installed.directory / "report.html").read_text("utf-8")


def test_installed_sweep_runs(installed):
    fixed = "{datasets: [blobs10], methods: [sdbm], n_samples: 200}"
    (installed.directory / "grid.yml").write_text(
        f"chapter: round-trip\nfixed: {fixed}\ngrid: {{n_neighbors: [4, 15]}}"
    )
    installed.run_planewise("sweep grid.yml -o swept")
    results = pd.read_csv(installed.directory / "swept" / "results.csv")
    own = (
        results.query("metric == 'dimension' and method == 'data'")
        .groupby("n_neighbors")["value"]
        .mean()
    )
    assert own[4] <= 3 < own[15]


def test_exported_notebook_runs_with_only_the_installed_package(installed):
    installed.run_planewise("notebooks -o exported")
    given = "{methods: [pca], n_samples: 200, resolution: 30}"
    notebook = ["exported/decision-map.ipynb", "executed.ipynb", "-y", given]
    installed.run_command(
        installed.bin / "python",
        "-m",
        "papermill",
        *notebook,
        PATH=f"{installed.bin}:{os.environ['PATH']}",
    )
    assert "image/png" in (installed.directory / "executed.ipynb").read_text("utf-8")


def test_installed_book_renders(installed):
    keep_chapters(
        installed.package / "_bundle", "own-data"
    )  # the whole book is rendered from the checkout
    before = list_files(installed.package / "_bundle" / "chapters")
    (book := installed.directory / "book").mkdir()
    (book / "mine.txt").write_text("mine")
    installed.run_planewise("book -o book -P k:1")
    assert "more features are needed" in (book / "chapters" / "own-data.html").read_text("utf-8")
    assert (book / "mine.txt").exists() and (book / "results" / "scoreboard.csv").exists()
    assert list_files(installed.package / "_bundle" / "chapters") == before
