"""Runs of one notebook over a grid of parameters, locally or on Dask, collected in one table."""

import functools
import json
import math
import re
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import yaml

from planewise.book import environment, notebooks
from planewise.book.cache import expand_grid, hash_bundled_data
from planewise.book.execution import ExecutionResult, execute_notebook, format_error
from planewise.book.hashing import hash_bytes, hash_file, normalize_source
from planewise.book.markup import write_csv
from planewise.book.notebooks import Notebook
from planewise.book.parameters import (
    FUNCTION_REFERENCE,
    StrictLoader,
    get_table_path,
    resolve_parameters,
    validate_reference,
)
from planewise.book.scoreboard import load_measures
from planewise.datasets import PUBLISHED_TABLE_PATHS, is_available
from planewise.parallel import SINGLE_THREAD_ENVIRONMENT, get_cpu_count
from planewise.paths import PACKAGE_ROOT, PROJECT_ROOT, write_bytes, write_json
from planewise.validation import InputError, validate_choice

FORMAT_VERSION = 1
MAX_RUN_COUNT = 10_000
FILE_PATTERN = re.compile(r"\w[\w/*-]*\.\w+")


@dataclass(frozen=True, eq=False)
class Run:
    """One notebook at one setting, and the `directory` that stores its outcome.

    `input_digest` covers the modules and tables in `base_directory` that `parameters` name.
    """

    chapter: str
    notebook: Notebook = field(repr=False)
    parameters: dict[str, Any]
    profile: str
    base_directory: Path
    code_digest: str
    input_digest: str
    needs_har: bool
    directory: Path

    @property
    def outcome(self) -> dict[str, Any]:
        """The status, error and seconds. The status is `not run` if any file is damaged."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            outcome = json.loads((self.directory / "outcome.json").read_bytes())
            digests = [hash_file(self.directory / name) for name in outcome["files"]]
            if all(digests) and digests == outcome.get("digests", digests):
                return outcome
        return {"status": "not run", "error": "", "seconds": 0}

    @property
    def finished(self) -> bool:
        """Whether the run succeeded and its files are intact."""
        return self.outcome["status"] == "finished"

    def load_measures(self) -> pd.DataFrame:
        """Return the measurements of a finished run, and else an empty table."""
        return load_measures(self.directory / "measures.csv") if self.finished else pd.DataFrame()

    def store_result(self, result: ExecutionResult) -> None:
        """Write the run's files, and last `outcome.json`, which lists them."""
        files = {Path(name).name: content for name, content in result.files.items()}
        files |= {"notebook.ipynb": result.notebook} if result.notebook else {}
        for name, content in files.items():
            write_bytes(self.directory / name, content)
        outcome = {
            "status": "failed" if result.error else "finished",
            "error": result.error,
            "seconds": result.seconds,
            "files": sorted(files),
            "digests": [hash_bytes(files[name]) for name in sorted(files)],
        }
        write_json(self.directory / "outcome.json", outcome)

    def __str__(self) -> str:
        settings = (f"{name}={json.dumps(value)}" for name, value in self.parameters.items())
        return " ".join([self.chapter, *settings])


@dataclass(frozen=True)
class Sweep:
    """A chapter or a notebook's path, its `fixed` parameters, and the `grid` of the others."""

    chapter: str
    fixed: dict[str, Any]
    grid: dict[str, list[Any]]
    profile: str = "quick"
    base_directory: Path = field(default_factory=Path.cwd)

    @functools.cached_property
    def notebook(self) -> Notebook:
        """The notebook that each run executes, without the parameters of an earlier run."""
        if not self.chapter.endswith(".ipynb"):
            return notebooks.convert_chapter(self.chapter)
        notebook = notebooks.read_notebook(self.base_directory / Path(self.chapter).expanduser())
        cells = [c for c in notebook["cells"] if not notebooks.has_tag(c, "injected-parameters")]
        return notebook | {"cells": cells}

    @functools.cached_property
    def code_digest(self) -> str:
        """The digest of the code, data and library versions that the runs depend on."""
        return hash_notebook(self.notebook, self.base_directory)

    def list_points(self) -> list[dict[str, Any]]:
        """List each run's parameters. Seeds vary fastest, so that runs rarely wait for one fit."""
        names = sorted(self.grid, key=lambda name: name == "seed")
        return [self.fixed | point for point in expand_grid({n: self.grid[n] for n in names})]

    def list_runs(self, directory: Path) -> list[Run]:
        """List the runs. Each directory is named after its inputs, so a wider grid reuses it."""
        defaults, runs = notebooks.get_default_parameters(self.notebook), []
        for point in self.list_points():
            inputs = _hash_inputs(point, self.base_directory)
            needs_har = "har" in (defaults | point).get("datasets", []) and is_available("har")
            name = hash_bytes(json.dumps([point, inputs, needs_har], sort_keys=True))[:12]
            setting = self.chapter, self.notebook, point, self.profile, self.base_directory
            runs.append(
                Run(*setting, self.code_digest, inputs, needs_har, directory / "runs" / name)
            )
        return runs


def hash_notebook(notebook: Notebook, base_directory: Path) -> str:
    """Hash a notebook's code, the packages that it imports, the files that it names, and the data.

    Prose, comments, messages and drawing modules are excluded.
    """
    from IPython.core.inputtransformer2 import TransformerManager

    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    cells = [TransformerManager().transform_cell(c) for c in cells if not c.startswith("%%prose")]
    try:
        code = normalize_source("\n".join(cells).encode(), "<notebook>", keep_messages=False)
    except SyntaxError as error:
        raise InputError(f"A cell of the notebook is not valid Python: {error.text}") from error
    patterns = [
        n[0] for kind, n in code.references if kind == "text" and FILE_PATTERN.fullmatch(n[0])
    ]
    roots = (base_directory, PROJECT_ROOT / "chapters")
    files = {hash_file(path) for root in roots for each in patterns for path in root.glob(each)}
    modules = _hash_packages((n[0] for kind, n in code.references if kind == "import"), roots[0])
    data = [hash_bundled_data(), *map(hash_file, PUBLISHED_TABLE_PATHS.values())]
    versions = [environment.get_versions()[name] for name in environment.NUMERICAL_LIBRARIES]
    return hash_bytes(repr([code.digest, modules, sorted(files), data, versions]))


def _hash_inputs(parameters: Mapping[str, Any], base_directory: Path) -> str:
    """Hash the modules and tables that `parameters` name. Return "" if they name none."""
    lists = [value if isinstance(value, list) else [value] for value in parameters.values()]
    digests = []
    for text in (entry for entries in lists for entry in entries if isinstance(entry, str)):
        path, function = get_table_path(text, base_directory), FUNCTION_REFERENCE.fullmatch(text)
        if path and path.is_file():
            digests.append(hash_file(path))
        elif function:
            digests += _hash_packages([function["module"]], base_directory)
    return hash_bytes(repr(digests)) if digests else ""


def _hash_packages(modules: Iterable[str], base_directory: Path) -> list[str]:
    """Hash each file of the packages of `modules` and of their imports, except third-party ones."""
    pending, visited, digests = list(modules), {""}, []
    while pending:
        package = pending.pop().partition(".")[0]
        if package in visited:
            continue
        visited.add(package)
        spec = PathFinder.find_spec(package, [*filter(None, sys.path), str(base_directory)])
        locations = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
        roots = [Path(each).resolve() for each in locations if not environment.is_installed(each)]
        for root in roots:
            for path in [root] if root.suffix == ".py" else root.rglob("*.py"):
                if path.is_relative_to(PACKAGE_ROOT / "plotting") or "_bundle" in path.parts:
                    continue
                code = normalize_source(path.read_bytes(), path, keep_messages=False)
                digests.append(hash_bytes(path.name + code.digest))
                pending += [names[0] for kind, names in code.references if kind == "import"]
    return sorted(digests)


def read_sweep(file: Path) -> Sweep:
    """Read a sweep's YAML file, and validate every name, value, function and table in it."""
    sweep = _parse_sweep(Path(file))
    defaults = notebooks.get_default_parameters(sweep.notebook)
    if not defaults:
        raise InputError(f"{sweep.chapter} has no parameters.")
    fixed, grid = resolve_parameters(sweep.fixed, defaults), {}
    for name, values in sweep.grid.items():
        grid[name] = [resolve_parameters({name: value}, defaults)[name] for value in values]
        if len(set(map(repr, grid[name]))) < len(values):
            raise InputError(f"The grid's {name} repeats a value: {grid[name]}.")
    for name, values in ({name: [value] for name, value in fixed.items()} | grid).items():
        entries = {str(entry) for value in values if isinstance(value, list) for entry in value}
        if "har" in entries and not is_available("har"):
            raise InputError(f"{name} includes HAR, which is missing. Run `planewise fetch har`.")
        for entry in sorted(entries):
            validate_reference(name, entry, sweep.base_directory)
    return replace(sweep, fixed=fixed, grid=grid)


def _parse_sweep(path: Path) -> Sweep:
    try:
        spec = yaml.load(path.read_bytes(), StrictLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    spec = spec if isinstance(spec, dict) else {}
    for key in spec:
        validate_choice("key", key, ("chapter", "fixed", "grid", "profile"))
    fixed, grid = spec.get("fixed") or {}, spec.get("grid")
    if not ("chapter" in spec and grid and isinstance(grid, dict) and isinstance(fixed, dict)):
        raise InputError(
            f"{path} requires a `chapter` and a `grid`, as in grid: {{seed: [0, 1]}}. "
            "`fixed` must be a mapping too."
        )
    for name, values in grid.items():
        if name in fixed:
            raise InputError(f"{name} is both fixed and in the grid.")
        if not isinstance(values, list) or not values:
            raise InputError(f"The grid's {name} must be a list of values; got {values!r}.")
    if (run_count := math.prod(map(len, grid.values()))) > MAX_RUN_COUNT:
        raise InputError(f"The grid has {run_count:,} runs, and the limit is {MAX_RUN_COUNT:,}.")
    profile = validate_choice("profile", spec.get("profile", "quick"), environment.PROFILES)
    return Sweep(str(spec["chapter"]), fixed, grid, profile, path.absolute().parent)


def run_sweep(
    sweep: Sweep,
    output_directory: Path,
    dry_run: bool = False,
    log: Callable[[str], None] = print,
    **run_options: Any,
) -> list[Run]:
    """Execute the runs that `output_directory` lacks, and write `results.csv` and `index.html`.

    `run_options` are `jobs`, `timeout` and `scheduler`.
    """
    from planewise.book.sweep_page import render_summary

    def write_summary(with_figures: bool) -> None:
        write_csv(_collect_runs(runs), output_directory / "results.csv")
        page = render_summary(runs, sweep.grid, with_figures)
        write_bytes(output_directory / "index.html", page.encode())

    runs = sweep.list_runs(output_directory)
    identity = {"format": FORMAT_VERSION, "chapter": sweep.chapter, "profile": sweep.profile}
    identity["code"] = sweep.code_digest
    _check_sweep_directory(output_directory, identity)
    if dry_run:
        log("\n".join(f"{run}: {run.outcome['status']}" for run in runs))
        return runs
    try:
        lock = filelock.FileLock(output_directory / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"Another planewise command is using {output_directory}.") from None
    with lock:
        origin = {"versions": environment.get_versions(), "hardware": environment.get_hardware()}
        settings = {"fixed": sweep.fixed, "grid": sweep.grid}
        write_json(output_directory / "sweep.json", identity | settings | origin)
        write_summary(with_figures=False)  # After SIGKILL, an earlier grid's page would mislead.
        try:
            for _ in execute_runs(runs, log=log, **run_options):
                pass
            write_summary(with_figures=True)
        except KeyboardInterrupt:
            write_summary(with_figures=False)
            raise
        except OSError as error:
            raise ChildProcessError(f"{error.filename}: {error.strerror}.") from error
    return runs


def _check_sweep_directory(directory: Path, identity: dict[str, Any]) -> None:
    if directory.is_file():
        raise InputError(f"{directory} is a file; the output must be a directory.")
    if not (directory / "sweep.json").exists():
        for name in ("results.csv", "index.html", "runs"):
            if (directory / name).exists():
                raise InputError(f"{directory} has {name} but no sweep.json. Choose another.")
        return
    try:
        stored = json.loads((directory / "sweep.json").read_bytes())
    except ValueError as error:
        raise InputError(f"{directory / 'sweep.json'} is damaged: {error}") from error
    for key, value in identity.items():
        if stored.get(key) != value:
            raise InputError(
                f"{directory} has results of another {key.replace('code', 'version of the code')} "
                f"({stored.get(key)}, now {value}). Choose another directory, or delete this one."
            )


def execute_runs(
    runs: list[Run],
    jobs: int | None = None,
    timeout: float | None = None,
    scheduler: str | None = None,
    log: Callable[[str], None] = print,
) -> Iterator[Run]:
    """Execute the unfinished `runs`, and yield each after its outcome is stored."""
    pending = [run for run in runs if not run.finished]
    finished_count = len(runs) - len(pending)
    log(f"Runs: {len(pending)} to do, {finished_count} finished earlier.")
    if not pending:
        return
    if scheduler:
        results = _run_on_dask(pending, timeout, scheduler, log)
    else:
        results = _run_locally(pending, timeout, jobs or get_cpu_count())
    with closing(results):
        for count, (run, result) in enumerate(results, finished_count + 1):
            run.store_result(result)
            status = f"failed. {result.error}" if result.error else f"{result.seconds} s"
            log(f"[{count}/{len(runs)}] {run}: {status}")
            yield run


def execute_run(
    run: Run, timeout: float | None, is_cancelled: Callable[[], bool]
) -> ExecutionResult:
    """Execute `run` on this machine, unless its code or data differ from the caller's."""
    code_digest = hash_notebook(run.notebook, run.base_directory)
    input_digest = _hash_inputs(run.parameters, run.base_directory)
    if (code_digest, input_digest) != (run.code_digest, run.input_digest):
        return ExecutionResult(
            "The code, libraries or tables differ from those at the sweep's start."
        )
    if run.needs_har and not is_available("har"):
        return ExecutionResult("HAR is missing on the worker. Run `planewise fetch har` there.")
    deadline = time.monotonic() + (timeout or math.inf)
    variables = SINGLE_THREAD_ENVIRONMENT | {
        "QUARTO_PROFILE": run.profile,
        environment.BASE_DIRECTORY_VARIABLE: str(run.base_directory),
    }

    def should_stop() -> bool:
        return time.monotonic() > deadline or is_cancelled()

    result = execute_notebook(run.notebook, run.parameters, variables, should_stop)
    if result.error and time.monotonic() > deadline:
        return replace(result, error=f"Timed out after {timeout:g} s.")
    return result


def _run_locally(runs: list[Run], timeout: float | None, jobs: int) -> Generator[tuple[Run, Any]]:
    stop = threading.Event()
    pool = ThreadPoolExecutor(jobs)  # Each thread only waits for its kernel process.
    try:
        futures = {pool.submit(execute_run, run, timeout, stop.is_set): run for run in runs}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _run_on_dask(
    runs: list[Run], timeout: float | None, address: str, log: Callable[[str], None]
) -> Generator[tuple[Run, Any]]:
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler requires Dask. Install the extra [dask].") from None
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot connect to a Dask scheduler at {address}: {error}") from error
    with client:
        if not client.nthreads():
            log(f"Waiting for a worker. Start one with: dask worker {address}")
        futures = {
            client.submit(_execute_dask_task, run, timeout, pure=False, priority=-index): run
            for index, run in enumerate(runs)
        }
        for future in distributed.as_completed(list(futures), loop=client.loop):
            try:
                result = future.result()
            except Exception as error:  # A failure of the cluster, such as the loss of all workers.
                result = ExecutionResult(format_error(type(error).__name__, error))
            yield futures.pop(future), result


def _execute_dask_task(run: Run, timeout: float | None) -> ExecutionResult:
    import distributed

    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]  # It is cancelled if the client exits.
    return execute_run(run, timeout, lambda: task.state == "cancelled")


def _collect_runs(runs: list[Run]) -> pd.DataFrame:
    names, tables = list(notebooks.get_default_parameters(runs[0].notebook)), []
    for run in runs:
        outcome, used = run.outcome, {}
        if "run.json" in outcome.get("files", ()):
            used = json.loads((run.directory / "run.json").read_bytes())["parameters"]
        parameters = {name: (used | run.parameters).get(name) for name in names}
        details = {"run": run.directory.name} | {key: outcome[key] for key in ("status", "error")}
        tables.append(_join_parameters(parameters, details, run.load_measures()))
    return pd.concat(tables, ignore_index=True)


def _join_parameters(
    parameters: dict[str, Any], details: dict[str, Any], measures: pd.DataFrame
) -> pd.DataFrame:
    """Prepend a column for each parameter and detail to `measures`, or to one empty row."""
    row = {n: ",".join(map(str, v)) if isinstance(v, list) else v for n, v in parameters.items()}
    row |= {f"run_{name}" if name in row else name: value for name, value in details.items()}
    measures = measures.drop(columns=["chapter", "seed"], errors="ignore")
    measures = measures.rename(columns={name: f"measured_{name}" for name in row})
    return pd.DataFrame([row] * max(1, len(measures)), dtype=object).join(measures)


def read_notebook_results(directory: str | Path) -> pd.DataFrame:
    """Collect the parameters and measurements of the executed notebooks under `directory`.

    Parameters
    ----------
    directory : str or Path
        Searched recursively, so it may be a sweep's. Unexecuted notebooks are skipped.

    Returns
    -------
    DataFrame
        A row for each measurement: a column for each parameter, then `notebook`, `chapter`,
        `profile`, `status` and `error`, then the measurement's columns as in a sweep's
        ``results.csv``. A notebook that did not finish has one row and no measurement.
    """
    runs = []
    for path in sorted(Path(directory).rglob("*.ipynb")):
        if ".ipynb_checkpoints" not in path.parts and (run := _read_executed_notebook(path)):
            runs.append((path.relative_to(directory).as_posix(), *run))
    if not runs:
        raise InputError(f"{directory} contains no executed notebook of a chapter.")
    names = dict.fromkeys(name for _, parameters, _, _ in runs for name in parameters)
    tables = [
        _join_parameters(names | parameters, {"notebook": name} | details, measures)
        for name, parameters, details, measures in runs
    ]
    return pd.concat(tables, ignore_index=True).infer_objects()


def _read_executed_notebook(
    path: Path,
) -> tuple[dict[str, Any], dict[str, Any], pd.DataFrame] | None:
    notebook = notebooks.read_notebook(path)
    cells, papermill = notebook["cells"], notebook["metadata"].get("papermill", {})
    runs = notebooks.get_stored_data(cells, "run")
    tables = [pd.DataFrame(each) for each in notebooks.get_stored_data(cells, "measures")]
    if not runs and path.name == "notebook.ipynb" and path.with_name("run.json").exists():
        runs = [json.loads(path.with_name("run.json").read_bytes())]  # A sweep of version 0.2.0.
        tables = [load_measures(path.with_name("measures.csv"))]
        runs[0]["chapter"] = next(iter(tables[0]["chapter"]), None)
    if not (runs or papermill):
        return None
    run = runs[-1] if runs else {"parameters": papermill.get("parameters", {})}
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    errors = [f"{each['ename']}: {each['evalue']}" for each in outputs if "ename" in each]
    states = {cell["metadata"].get("papermill", {}).get("status", "completed") for cell in cells}
    is_finished = states == {"completed"} and bool(papermill or not errors)
    details = {"chapter": run.get("chapter"), "profile": run.get("profile")}
    details |= {"status": "finished", "error": ""}
    if not is_finished:
        details |= {"status": "failed", "error": errors[-1] if errors else "Incomplete."}
    if not (is_finished and tables):
        return run["parameters"], details, pd.DataFrame()
    return run["parameters"], details, pd.concat(tables, ignore_index=True).astype({"value": float})
