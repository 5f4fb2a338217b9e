"""The execution environment: profile, directories, installed packages and hardware."""

import functools
import os
import platform
import re
import site
import sysconfig
from importlib.metadata import Distribution, distributions, version
from pathlib import Path
from typing import Any

from planewise.paths import PACKAGE_ROOT, PROJECT_ROOT, PROJECT_VARIABLE
from planewise.validation import validate_choice

PROFILES = ("quick", "paper")
#: Stores each chapter's tables, and the executed pages, between renders.
BOOK_RESULTS_DIRECTORY = PROJECT_ROOT / "_results"
BASE_DIRECTORY_VARIABLE = "PLANEWISE_BASE_DIRECTORY"
#: Names a file in which a render publishes the number of cores that a chapter may use.
CORE_COUNT_VARIABLE = "PLANEWISE_CORE_COUNT_FILE"
NUMERICAL_LIBRARIES = (
    "numpy",
    "scipy",
    "pandas",
    "scikit-learn",
    "scikit-image",
    "numba",
    "torch",
    "umap-learn",
)


def get_profile() -> str:
    """Return `paper`, unless `--profile` or `QUARTO_PROFILE` selects `quick`."""
    return validate_choice("profile", os.environ.get("QUARTO_PROFILE") or "paper", PROFILES)


def is_book_render() -> bool:
    """Return whether this process executes a page of the book."""
    return PROJECT_VARIABLE in os.environ


def get_results_directory() -> Path | None:
    """Return the directory under which a notebook writes its tables, if one is set."""
    directory = os.environ.get("PLANEWISE_RESULTS")
    return Path(directory) if directory else None


def get_base_directory() -> Path:
    """Return the directory against which the modules and tables in parameters are resolved."""
    default = PROJECT_ROOT if is_book_render() else Path.cwd()
    return Path(os.environ.get(BASE_DIRECTORY_VARIABLE) or default).absolute()


@functools.cache
def is_installed(path: str | None) -> bool:
    """Return whether the code at `path` belongs to Python or to a third-party package."""
    if path is None or path in ("built-in", "frozen") or path.startswith("<frozen"):
        return True
    resolved = Path(path).resolve()
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    is_under_root = any(resolved.is_relative_to(Path(root).resolve()) for root in roots)
    return is_under_root and not resolved.is_relative_to(PACKAGE_ROOT)


@functools.cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python, planewise and the numerical libraries."""
    libraries = {name: version(name) for name in ("planewise", *NUMERICAL_LIBRARIES)}
    return {"python": platform.python_version()} | libraries


@functools.cache
def get_dependency_versions(module: str) -> frozenset[str]:
    """Return the versions of the packages that provide `module`, and of their requirements."""
    pending = list(_index_distributions().get(module) or distributions())
    versions = set()
    while pending:
        name, requirements = _read_metadata(pending.pop())
        if name not in versions:
            versions.add(name)
            pending += requirements
    return frozenset(versions)


@functools.cache
def _index_distributions() -> dict[str, list[Distribution]]:
    """Map top-level modules to packages. `packages_distributions` takes ten times as long."""
    index: dict[str, list[Distribution]] = {}
    for package in distributions():
        files = package.read_text("top_level.txt") or package.read_text("RECORD") or ""
        for module in set(re.findall(r"(?m)^\w+", files)):
            index.setdefault(module, []).append(package)
    return index


@functools.cache
def _read_metadata(package: Distribution) -> tuple[str, list[Distribution]]:
    metadata = package.metadata
    lines = [line for line in metadata.get_all("Requires-Dist", []) if "extra" not in line]
    required = [each for line in lines for each in _find_packages(re.split(r"[^\w.-]", line)[0])]
    return f"{metadata['Name']} {metadata['Version']}", required


@functools.cache
def _find_packages(name: str) -> list[Distribution]:
    return list(distributions(name=name))


@functools.cache
def get_hardware() -> dict[str, Any]:
    """Return the processor, BLAS kernel, cores, memory and system, but no host identifier."""
    import joblib
    import psutil
    import scipy.linalg  # noqa: F401  (loads the BLAS library)
    from threadpoolctl import threadpool_info

    pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    fields = ("internal_api", "version", "architecture")
    kernels = {" ".join(pool[field] for field in fields if pool.get(field)) for pool in pools}
    return {
        "processor": get_processor_name(),
        "blas": ", ".join(sorted(kernels)),
        "cores": joblib.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
    }


def get_processor_name() -> str:
    """Return the processor's model name."""
    path = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", path.read_text() if path.exists() else "")
    return model[1] if model else platform.processor() or platform.machine()


def describe_platform() -> list[str]:
    """Return what determines rounding: the Python version, the processor and the BLAS kernel."""
    return [platform.python_version(), get_hardware()["processor"], get_hardware()["blas"]]
