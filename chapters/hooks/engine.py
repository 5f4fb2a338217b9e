"""The process that `engine.js` starts: it writes an executed notebook for each page to render."""

import functools
import json
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from planewise.book.build import PageJob, create_jobs, update_pages
from planewise.book.environment import BOOK_RESULTS_DIRECTORY, get_profile
from planewise.book.parameters import describe_ignored_entries
from planewise.paths import write_bytes
from planewise.validation import InputError

#: A page that is not in the book, and only writes scoreboard.csv.
EXPORT_PAGE = "scoreboard-export"
SCOREBOARD_SOURCE = """```{python}
from planewise.book import scoreboard
scoreboard.export_scoreboard()
```"""


def plan_pages(path: Path, given: dict[str, Any]) -> list[PageJob]:
    """Return the jobs that a render of the page at `path` requires."""
    jobs = create_jobs(path, given, get_profile())
    [requested] = [job for job in jobs if job.name == path.stem]
    if requested.is_summary or requested.name == "index":  # Quarto renders the front page first.
        export = PageJob(EXPORT_PAGE, SCOREBOARD_SOURCE, {})
        return [*(job for job in jobs if job.code), export]
    return [requested]


def _list_warnings(jobs: Sequence[PageJob], given: Iterable[str]) -> list[str]:
    unused = [name for name in given if not any(name in job.defaults for job in jobs)]
    return [f"{jobs[0].name} has no parameter {name}." for name in unused] + [
        f"{job.name}: {sentence}"
        for job in jobs
        for sentence in describe_ignored_entries(job.parameters, job.defaults)
    ]


def _write_notebooks(jobs: Sequence[PageJob], directory: Path, states: dict[str, Any]) -> None:
    for job in jobs:
        if job.name in states and not (path := directory / f"{job.name}.ipynb").exists():
            write_bytes(path, json.dumps(job.assemble_notebook(states[job.name])).encode())


def _report_notebooks(jobs: Sequence[PageJob], directory: Path, states: dict[str, Any]) -> None:
    """Write the finished `jobs`' notebooks and print their names, so that Pandoc can start."""
    _write_notebooks(jobs, directory, states)
    print(*(job.name for job in jobs if job.name in states), flush=True)


def main() -> None:
    """Serve the engine's request on stdin: write each page's notebook to `output_directory`."""
    request = json.loads(sys.stdin.readline())

    def exit_with_quarto() -> None:
        os.read(sys.stdin.fileno(), 1)  # Returns when Quarto's end of the pipe closes.
        os._exit(1)

    threading.Thread(target=exit_with_quarto, daemon=True).start()
    try:
        jobs = plan_pages(Path(request["page"]), request["parameters"])
        for warning in _list_warnings(jobs, request["parameters"]):
            print(f"WARN: {warning}", file=sys.stderr)
        directory = Path(request["output_directory"])
        # The last page is not reported, so that Quarto waits for this process to exit.
        *reported, _ = (job for job in jobs if job.name != EXPORT_PAGE)
        with FileLock(BOOK_RESULTS_DIRECTORY / ".lock"):
            states = update_pages(jobs, functools.partial(_report_notebooks, reported, directory))
        _write_notebooks(jobs, directory, states)
    except ChildProcessError as error:
        sys.exit(str(error))
    except (InputError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
