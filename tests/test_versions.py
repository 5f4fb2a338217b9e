"""The lowest and the newest versions that pyproject.toml allows, each from PyPI in a plain venv.

torch is the exception: PyPI's build for Linux brings several GB of CUDA, so both venvs borrow this
environment's. Its own bounds are therefore not tested.
"""

import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from planewise.paths import PROJECT_ROOT

pytestmark = pytest.mark.slow

FOREST = """
import sys, pandas, sklearn.ensemble, skops.io
X = pandas.read_csv(sys.argv[1])
y = X.pop("variety")
skops.io.dump(sklearn.ensemble.RandomForestClassifier(10).fit(X, y), "forest.skops")
"""


def run_command(directory, *command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def create_venv(directory, resolution):
    """Create the venv, and return its site-packages."""
    run_command(directory, "uv", "venv", "--python", sys.executable, ".")
    [packages] = directory.glob("lib/python*/site-packages")
    pip = ["uv", "pip", "install", "--system-certs", "--python", "bin/python"]
    (directory / "excluded.txt").write_text("torch")
    requirements = [
        "-r",
        PROJECT_ROOT / "pyproject.toml",
        "--excludes",
        "excluded.txt",
        "--only-binary",
        ":all:",
    ]
    run_command(directory, *pip, *requirements, "--resolution", resolution)
    run_command(directory, *pip, "--no-deps", PROJECT_ROOT)

    torch = distribution("torch")
    run_command(directory, *pip, *[line for line in torch.requires if ";" not in line])
    site = Path(torch.locate_file(""))
    for part in [site / "torch", site / "torchgen", *site.glob("torch-*-info")]:
        (packages / part.name).symlink_to(part)
    return packages


@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
def test_readme_example_and_report_run_at_version_bounds(resolution, tmp_path):
    packages = create_venv(tmp_path, resolution)
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    [bound] = [Requirement(line) for line in project["dependencies"] if line.startswith("scipy")]
    [scipy] = packages.glob("scipy-*.dist-info")
    is_lowest = scipy.name.startswith(f"scipy-{next(iter(bound.specifier)).version}.")
    assert is_lowest == (resolution == "lowest-direct")

    example = re.search(
        r"(?ms)^```python\n(.*?)^```", (PROJECT_ROOT / "README.md").read_text("utf-8")
    )[1]
    assert "petal length" in run_command(tmp_path, "bin/python", "-c", example).stdout

    seeds = PROJECT_ROOT / "data" / "seeds.csv"
    run_command(tmp_path, "bin/python", "-c", FOREST, seeds)
    models = {"logistic regression": [], "RandomForest": ["--model=forest.skops", "--trust-model"]}
    for name, options in models.items():
        result = run_command(
            tmp_path, "bin/planewise", "report", seeds, "--label", "variety", *options
        )
        page = (tmp_path / "report.html").read_text("utf-8")
        assert "210 rows and 7 features" in page and name in page and result.stderr == ""
