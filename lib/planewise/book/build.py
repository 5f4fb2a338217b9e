"""Rendering of the book and of single pages, with incremental and parallel execution.

A kernel reports each file that it reads. Its outputs are reused while those files, the page's code
cells, its parameters, the profile and the installed packages are unchanged.
"""

import functools
import json
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from planewise import paths
from planewise.book import chapters, environment, notebooks
from planewise.book.chapters import FRONT_MATTER, INLINE_EXPRESSION, CodeCell
from planewise.book.execution import execute_notebook
from planewise.book.fork_server import ForkServer
from planewise.book.hashing import hash_bytes, hash_file, normalize_source
from planewise.book.notebooks import DATA_MEDIA_TYPE, Cell, Notebook, get_stored_data, make_cell
from planewise.book.parameters import resolve_parameters
from planewise.book.processes import create_temporary_directory
from planewise.book.quarto import convert_error, find_quarto, run_quarto
from planewise.paths import PACKAGE_ROOT, PROJECT_ROOT
from planewise.validation import validate_choice

#: As under Quarto's Jupyter engine. Widgets select their output format by the variable.
SETUP_CODE = """from planewise.book import build as _build
_build.os.environ["QUARTO_DOCUMENT_PATH"] = _build.os.getcwd()
%matplotlib inline
__import__("matplotlib").rcParams.update({settings!r})"""
SUMMARY_CODE = re.compile("load_rendered_measures|export_scoreboard|BOOK_RESULTS_DIRECTORY")
#: For fewer stale pages, a `ForkServer` would import more than it saves.
MIN_FORKED_PAGES = 3


@dataclass(eq=False)
class PageJob:
    """One page at one setting. `directory` stores its outputs and its tables."""

    name: str
    text: str = field(repr=False)
    given: dict[str, Any]
    profile: str = "paper"
    directory: Path = environment.BOOK_RESULTS_DIRECTORY

    def __post_init__(self) -> None:
        self.cells = chapters.parse_cells(FRONT_MATTER.sub("", self.text))
        self.defaults = chapters.parse_assignments(chapters.find_parameters_source(self.text))
        self.parameters = {name: self.given[name] for name in self.given if name in self.defaults}
        self.state_path = self.directory / ".pages" / f"{self.name}.json"
        self.code: list[CodeCell] = []
        #: The inline expressions, by the number of code cells that precede them.
        self.expressions: dict[int, list[str]] = {}
        for cell in self.cells:
            if isinstance(cell, str):
                self.expressions.setdefault(len(self.code), []).extend(_find_expressions(cell))
            elif cell.get_option("eval") is not False:
                self.code.append(cell)
        self.sources = [cell.source for cell in self.code]
        #: A summary page reads the results of the chapters, and runs after them.
        self.is_summary = any(map(SUMMARY_CODE.search, self.sources))

    def compute_key(self) -> str:
        """Hash the inputs that are not files read by the kernel."""
        tables = [*self.directory.glob("*/run.json")] if self.is_summary else []
        options = [[cell.get_option(name) for name in ("tags", "error")] for cell in self.code]
        inputs = [self.sources, options, self.parameters, self.profile, _describe_environment()]
        return hash_bytes(repr([inputs, sorted(path.parent.name for path in tables)]))

    def load_state(self) -> dict[str, Any] | None:
        """Return the stored execution, or None if it is missing, damaged or stale."""
        with suppress(FileNotFoundError, ValueError):
            state = json.loads(self.state_path.read_bytes())
            is_current = (
                state["key"] == self.compute_key()
                and all(
                    set(expressions) <= set(state["values"].get(str(index), ()))
                    for index, expressions in self.expressions.items()
                )
                and all(hash_file(self.directory / p) == d for p, d in state["files"].items())
                and all(_is_unchanged(*dependency) for dependency in state["dependencies"])
            )
            return state if is_current else None
        return None

    def make_executable_notebook(self, trace_reads: bool = True) -> Notebook:
        """Return the code cells, with cells that evaluate inline expressions and trace reads."""
        dpi = chapters.read_book_config()["format"]["html"]["fig-dpi"]
        settings = {"figure.figsize": (7, 5), "figure.dpi": dpi}
        cells = [make_cell("code", SETUP_CODE.format(settings=settings))]
        for index, cell in enumerate([*self.code, None]):
            if expressions := self.expressions.get(index):
                cells.append(make_cell("code", f"_build.store_values({index}, {expressions!r})"))
            if cell:
                tags = ["page", *cell.get_option("tags", [])]
                tags += ["raises-exception"] if cell.get_option("error") else []
                cells.append(make_cell("code", cell.source, tags=tags))
        if trace_reads:
            cells.insert(1, make_cell("code", "_reads = _build.start_read_trace()"))
            cells.append(make_cell("code", "_build.store_reads(_reads)"))
        return notebooks.make_notebook(cells)

    def extract_outputs(self, executed: bytes) -> dict[str, Any]:
        """Return the outputs, inline values and reads in the executed notebook."""
        cells = json.loads(executed)["cells"]
        injected = [cell for cell in cells if notebooks.has_tag(cell, "injected-parameters")]
        return {
            "outputs": [
                [each for each in cell["outputs"] if DATA_MEDIA_TYPE not in each.get("data", ())]
                for cell in cells
                if notebooks.has_tag(cell, "page")
            ],
            "injected": "".join(injected[0]["source"]) if injected else "",
            "values": {str(index): values for index, values in get_stored_data(cells, "values")},
            "dependencies": next(iter(get_stored_data(cells, "reads")), {}),
        }

    def assemble_notebook(self, state: dict[str, Any]) -> Notebook:
        """Combine the current prose and cell options with the outputs in `state`, for Quarto."""
        cells: list[Cell] = [make_cell("raw", text) for text in FRONT_MATTER.findall(self.text)]
        index = 0
        for cell in self.cells:
            if isinstance(cell, str):
                values = [
                    {"expression": expression, "result": state["values"][str(index)][expression]}
                    for expression in _find_expressions(cell)
                ]
                cells.append(make_cell("markdown", cell, user_expressions=values))
                continue
            cells.append(make_cell("code", cell.header + cell.source))
            if cell.get_option("eval") is not False:
                cells[-1] |= {"outputs": state["outputs"][index], "execution_count": index + 1}
                index += 1
            if state["injected"] and "parameters" in cell.get_option("tags", ()):
                header = re.sub(r"(?m)^#\| label:.*\n", "", cell.header)
                cells.append(make_cell("code", header + state["injected"]))
        return notebooks.make_notebook(cells)

    def execute(
        self, core_count_path: Path, stop: threading.Event, fork_server: ForkServer | None
    ) -> dict[str, Any]:
        """Execute the page, replace its tables in `directory`, and store and return its state."""
        from planewise.parallel import SINGLE_THREAD_ENVIRONMENT

        key, start = self.compute_key(), time.time()
        variables = SINGLE_THREAD_ENVIRONMENT | {
            "PLANEWISE_RESULTS": "",
            "QUARTO_PROFILE": self.profile,
            paths.PROJECT_VARIABLE: str(PROJECT_ROOT),
            environment.BASE_DIRECTORY_VARIABLE: str(environment.get_base_directory()),
            environment.CORE_COUNT_VARIABLE: str(core_count_path),
        }
        path = chapters.get_chapter_paths().get(self.name, PROJECT_ROOT / "index.qmd")
        notebook = self.make_executable_notebook()
        result = execute_notebook(
            notebook, self.parameters, variables, stop.is_set, path.parent, fork_server
        )
        if result.error:
            raise ChildProcessError(f"{result.traceback}\n{self.name} failed. {result.error}")
        shutil.rmtree(self.directory / self.name, ignore_errors=True)
        for name, content in result.files.items():
            paths.write_bytes(self.directory / name, content)
        state = self.extract_outputs(result.notebook)
        sources = [Path(path) for path in state["dependencies"]]
        state["dependencies"] = [_hash_dependency(*item) for item in state["dependencies"].items()]
        # The outputs may predate a file that was modified during the execution.
        is_modified = any(
            path.is_file() and start < path.stat().st_mtime < time.time() for path in sources
        )
        files = {name: hash_bytes(content) for name, content in result.files.items()}
        state |= {"key": "" if is_modified else key, "files": files, "seconds": result.seconds}
        paths.write_bytes(self.state_path, json.dumps(state).encode())
        return state


def _find_expressions(markdown: str) -> list[str]:
    return [expression.strip() for expression in INLINE_EXPRESSION.findall(markdown)]


def start_read_trace() -> dict[str, bool]:
    """Return a dict that records each file that this process opens, and whether it is only code."""
    reads: dict[str, bool] = {}

    def record_read(event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_read and isinstance(arguments[0], str | os.PathLike):
            path = os.path.abspath(arguments[0])
            is_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
            reads[path] = is_import and reads.get(path, True)

    sys.addaudithook(record_read)
    return reads


def store_reads(reads: dict[str, bool]) -> None:
    """Store the files in `reads` and the loaded modules, except installed and temporary ones."""
    modules = [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    imports = {path: True for module in modules if (path := vars(module).get("__file__"))}
    ignored = [sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev", os.environ["TMPDIR"]]
    ignored += [str(paths.get_cache_directory()), platformdirs.user_cache_dir()]
    ignored += [os.path.dirname(os.environ[environment.CORE_COUNT_VARIABLE])]
    prefixes = tuple(f"{os.path.abspath(root)}/" for root in ignored)
    own = (f"{PACKAGE_ROOT}/", *(f"{PROJECT_ROOT}/{name}/" for name in ("chapters", "data")))

    def is_dependency(path: str) -> bool:
        is_ignored = path.startswith(prefixes) or environment.is_installed(path)
        return (path.startswith(own) or not is_ignored) and "__pycache__" not in path

    files = imports | reads
    notebooks.store_data(reads={path: files[path] for path in filter(is_dependency, files)})


def store_values(index: int, expressions: list[str]) -> None:
    """Evaluate inline `expressions` in the notebook's namespace, and store their display data."""
    from IPython.core.getipython import get_ipython

    shell: Any = get_ipython()
    values = {}
    for expression in expressions:
        data, metadata = shell.display_formatter.format(shell.ev(expression))
        values[expression] = {"status": "ok", "data": data, "metadata": metadata}
    notebooks.store_data(values=[index, values])


def _hash_dependency(path: str, is_code: bool) -> list[str]:
    """Return the path to store, the digest of the content, and that of its relevant part."""
    name = Path(path).relative_to(PROJECT_ROOT) if path.startswith(f"{PROJECT_ROOT}/") else path
    is_partial = (is_code and path.endswith(".py")) or path.endswith(".qmd")
    return [str(name), hash_file(path), _hash_relevant_part(Path(path)) if is_partial else ""]


def _hash_relevant_part(path: Path) -> str:
    """Hash a module without comments and docstrings, or only the parameters of a chapter."""
    with suppress(OSError, SyntaxError):
        if path.suffix == ".qmd":
            return hash_bytes(chapters.find_parameters_source(path.read_text("utf-8")))
        return normalize_source(path.read_bytes(), path, keep_messages=True).digest
    return ""


def _is_unchanged(name: str, digest: str, relevant_digest: str) -> bool:
    path = PROJECT_ROOT / name
    if hash_file(path) == digest:
        return True
    return bool(relevant_digest) and _hash_relevant_part(path) == relevant_digest


@functools.cache
def _describe_environment() -> list[Any]:
    """List what no read reveals: the installed packages, and which data files exist."""
    packages = {path.name for entry in sys.path for path in Path(entry).glob("*-info")}
    files = [*PROJECT_ROOT.glob("chapters/**/*.yml"), *PROJECT_ROOT.glob("data/**/*.*")]
    files += [PACKAGE_ROOT, environment.get_base_directory()]
    files += paths.get_data_directory().glob("[!.]*")
    names = sorted(str(path).removeprefix(str(PROJECT_ROOT)) for path in files)
    processor = [environment.get_processor_name(), os.getenv("OPENBLAS_CORETYPE")]
    return [sys.version, processor, sorted(packages), names]


def update_pages(
    jobs: Sequence[PageJob], on_progress: Callable[[dict[str, Any]], None] = lambda states: None
) -> dict[str, dict[str, Any]]:
    """Execute the stale `jobs` in parallel, summary pages last. Return all states by page name.

    After each execution, call `on_progress` with the states that are known.
    """
    states: dict[str, dict[str, Any]] = {}
    fork_server = None
    with ExitStack() as cleanup:
        for is_summary in (False, True):
            stage = {job: job.load_state() for job in jobs if job.is_summary == is_summary}
            states |= {job.name: state for job, state in stage.items() if state}
            if not (stale := [job for job, state in stage.items() if not state]):
                continue
            print(f"Executing {', '.join(job.name for job in stale)}", file=sys.stderr)
            # On macOS, system libraries are unsafe after a fork.
            if not fork_server and len(stale) >= MIN_FORKED_PAGES and sys.platform == "linux":
                fork_server = cleanup.enter_context(ForkServer())
            results = cleanup.enter_context(closing(_execute_in_parallel(stale, fork_server)))
            for count, (name, state) in enumerate(results, 1):
                print(f"  ({count}/{len(stale)}) {name}: {state['seconds']} s", file=sys.stderr)
                states[name] = state
                on_progress(states)
    return states


def _execute_in_parallel(
    jobs: list[PageJob], fork_server: ForkServer | None
) -> Generator[tuple[str, dict[str, Any]]]:
    """Execute `jobs` in order, with one high-memory page for every two cores. Yield each state."""
    from planewise.parallel import get_cpu_count

    core_count = get_cpu_count()
    high_memory_limit = core_count if len(jobs) == 1 else max(1, core_count // 2)
    high_memory = chapters.read_book_config().get("high-memory-chapters", ())
    pending = sorted(jobs, key=lambda job: job.name not in high_memory)
    running: dict[Future[dict[str, Any]], PageJob] = {}
    stop = threading.Event()
    with create_temporary_directory() as directory, ThreadPoolExecutor(core_count) as pool:
        try:
            while pending or running:
                active = list(running.values())
                for job in pending[:]:
                    count = sum(each.name in high_memory for each in [*active, job])
                    if len(active) < core_count and count <= high_memory_limit:
                        active.append(pending.pop(pending.index(job)))
                high_memory_count = sum(job.name in high_memory for job in active)
                for job in active:  # Idle cores go to the grids of the active pages.
                    share = core_count // len(active)
                    if job.name in high_memory:
                        share = min(share, high_memory_limit // high_memory_count)
                    paths.write_json(directory / job.name, share)
                    if job not in running.values():
                        running[
                            pool.submit(job.execute, directory / job.name, stop, fork_server)
                        ] = job
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future).name, future.result()
        finally:
            stop.set()


def create_jobs(path: Path, given: dict[str, Any], profile: str) -> list[PageJob]:
    """Validate `given`, and return a job for each page of the book and for the one at `path`."""
    pages = chapters.get_chapter_paths() | {path.stem: path}
    jobs = [PageJob(name, chapters.expand_includes(pages[name]), given, profile) for name in pages]
    names = {name for job in jobs for name in job.defaults}
    for job in jobs:
        resolve_parameters(given, job.defaults, names)
    return jobs


def render_page(source: Path, parameters: dict[str, Any], variables: dict[str, str]) -> None:
    """Execute the .qmd file `source`, uncached, and write the HTML page beside it."""
    quarto = find_quarto()
    job = PageJob(source.stem, chapters.expand_includes(source), parameters)
    notebook = job.make_executable_notebook(trace_reads=False)
    result = execute_notebook(notebook, parameters, variables, working_directory=source.parent)
    if result.error:
        raise convert_error([result.error], source.parent, "The analysis failed.")
    notebook = job.assemble_notebook(job.extract_outputs(result.notebook))
    paths.write_bytes(source.with_suffix(".ipynb"), json.dumps(notebook).encode())
    run_quarto([quarto, "render", f"{source.stem}.ipynb"], source.parent, {})


def copy_book(project: Path) -> None:
    """Copy the book's sources and data into the directory `project`."""
    for name in ("chapters", "data"):
        shutil.copytree(PROJECT_ROOT / name, project / name, copy_function=shutil.copyfile)
    for name in ("index.qmd", "_quarto.yml", "_quarto-quick.yml"):
        shutil.copyfile(PROJECT_ROOT / name, project / name)


def render_book(
    output_directory: Path,
    profile: str = "paper",
    parameters: dict[str, Any] | None = None,
    force: bool = False,
) -> Path:
    """Render a temporary copy of the book into `output_directory`. Return the front page."""
    validate_choice("profile", profile, environment.PROFILES)
    create_jobs(PROJECT_ROOT / "index.qmd", parameters or {}, profile)
    quarto = find_quarto(chapters.read_book_config()["quarto-required"].removeprefix(">="))
    if not force:  # Fail before the render if possible.
        pages = [path.relative_to(PROJECT_ROOT) for path in chapters.get_chapter_paths().values()]
        names = [page.with_suffix(".html").as_posix() for page in pages]
        paths.check_unedited(names, output_directory)
    paths.check_writable(output_directory)
    with create_temporary_directory() as project:
        copy_book(project)
        paths.write_json(project / "_parameters.json", parameters or {})  # -P cuts a value at "#".
        variables = {
            "QUARTO_PROFILE": profile,
            environment.BASE_DIRECTORY_VARIABLE: str(environment.get_base_directory()),
        }
        command = [quarto, "render", "--execute-params", "_parameters.json"]
        run_quarto(command, project, variables)
        book = project / "_book"
        outputs = [path for path in book.rglob("*") if path.is_file()]
        files = {path.relative_to(book).as_posix(): path.read_bytes() for path in outputs}
    paths.publish_files(files, output_directory, force)
    return output_directory / "index.html"
