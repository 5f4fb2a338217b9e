"""The `planewise` command. Each subcommand imports what it needs, so that `--help` is fast."""

import argparse
import errno
import functools
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

type Options = argparse.Namespace
#: An `OSError` with one of these codes is a failure of the work, and not bad input.
STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_print_status = functools.partial(print, flush=True)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. Return 0, or 1 if work failed, 2 for bad input and 130 if interrupted."""
    options = build_parser().parse_args(arguments)
    from planewise.validation import InputError

    try:
        with _treat_signals_as_interrupts():
            return options.command(options) or 0
    except KeyboardInterrupt:
        is_resumable = options.command in (_run_sweep, _run_record)
        return _print_error(f"Interrupted.{' The same command resumes.' * is_resumable}", 130)
    except ChildProcessError as error:
        return _print_error(error, 1)
    except InputError as error:
        return _print_error(error, 2)
    except OSError as error:
        path = error.filename2 or error.filename
        message = f"{path}: {error.strerror}." if path else error
        return _print_error(message, 1 if error.errno in STORAGE_ERRORS else 2)


@contextmanager
def _treat_signals_as_interrupts() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM and SIGHUP, unless they are ignored, as under nohup."""
    with ExitStack() as stack:
        for number in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _run_report(options: Options) -> None:
    """Analyze your own table, as one HTML page."""
    from planewise.report import write_report

    given = {name: value for name, value in vars(options).items() if value is not None}
    del given["command"]
    *first, last = map(str, write_report(**given))
    _print_status(f"Wrote {', '.join(first)} and {last}." if first else f"Wrote {last}.")


def _run_book(options: Options) -> None:
    """Render the book. Requires Quarto."""
    from planewise.book.build import render_book

    page = render_book(options.output, options.profile, dict(options.parameters), options.force)
    _print_status(f"Wrote {page}.")


def _run_notebooks(options: Options) -> None:
    """Export the chapters as notebooks that papermill runs."""
    from planewise.book.notebooks import export_notebooks

    paths = export_notebooks(options.output, options.force)
    _print_status(f"Wrote {len(paths)} notebooks to {options.output}.")


def _run_sweep(options: Options) -> int:
    """Run a chapter over a grid of parameters."""
    from planewise.book.sweeps import read_sweep, run_sweep

    sweep = read_sweep(options.file)
    runs = run_sweep(sweep, options.output, options.dry_run, **_get_run_options(options))
    if options.dry_run:
        return 0
    _print_status(f"Wrote {options.output / 'results.csv'} and {options.output / 'index.html'}.")
    return _report_failures(runs)


def _run_record(options: Options) -> int:
    """Run the chapters at the papers' sizes, and store the results that the book shows."""
    from planewise.book.record import RECORDING_DIRECTORY, record_chapters

    settings = options.seeds, options.output or RECORDING_DIRECTORY, options.keep_probes
    return _report_failures(
        record_chapters(options.chapters, *settings, **_get_run_options(options))
    )


def _run_fetch(options: Options) -> None:
    """Download a data set that is not bundled."""
    from planewise.datasets import DOWNLOADS, fetch_dataset

    path = fetch_dataset(options.dataset, options.url)
    _print_status(f"Wrote {path}. {DOWNLOADS[options.dataset].terms}")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all subcommands."""
    description = "What a 2-D embedding of a classifier or of clusters shows, and what it hides."
    parser = _Parser(prog="planewise", description=description)
    parser.add_argument("--version", action="version", version=f"planewise {version('planewise')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(run: Callable[[Options], Any]) -> Callable[..., Any]:
        name, summary = run.__name__.removeprefix("_run_"), run.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=run)
        return command.add_argument

    _add_report_options(add_command(_run_report))
    book, notebooks, sweep = map(add_command, (_run_book, _run_notebooks, _run_sweep))
    record, fetch = map(add_command, (_run_record, _run_fetch))
    for add in (book, notebooks, sweep):
        add("-o", "--output", type=Path, required=True, metavar="DIR", help="the output directory")
    for add in (book, notebooks):
        add("--force", action="store_true", help="overwrite files that you edited or created")
    book("--profile", default="paper", help="paper (the default), or quick for a draft")
    pairs = {"type": _parse_pair, "action": "append", "default": [], "metavar": "NAME:VALUE"}
    book("-P", dest="parameters", **pairs, help="set a parameter")

    sweep("file", type=Path, metavar="FILE.yml", help="a chapter, fixed parameters and a grid")
    sweep("--dry-run", action="store_true", help="validate the file and list the runs")
    record("--chapters", nargs="+", default=[], metavar="NAME", help="replace only these")
    record("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="SEED", help="default: 0 1 2")
    record("--keep-probes", action="store_true", help="skip the probes, and keep their values")
    record("-o", "--output", type=Path, metavar="DIR", help="default: the book's data/recorded")
    count, seconds = (functools.partial(_parse_positive, kind) for kind in (int, float))
    for add in (sweep, record):
        add("-j", "--jobs", type=count, metavar="N", help="parallel runs (default: one per core)")
        add("--timeout", type=seconds, metavar="SECONDS", help="the time limit of each run")
        add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")

    fetch("dataset", choices=["har", "banking77"])
    fetch("--url", help="a mirror of the official files")
    return parser


def _add_report_options(add: Callable[..., Any]) -> None:
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
    page = {"type": Path, "default": Path("report.html"), "metavar": "FILE.html"}
    add("table", type=Path, metavar="TABLE", help="CSV, TSV, text, xlsx, Parquet, npy, npz or h5ad")
    add("-o", "--output", **page, help="default: report.html")
    add("--force", action="store_true", help="replace files that are not an earlier report's")
    add("--label", metavar="COLUMN", help="the classes; without it, groups are found and explained")
    add("--columns", **columns, help="use only these as features")
    add("--drop", **columns, help="exclude these from the features")
    add("--freeze", dest="frozen", **columns, help="features that no explanation may change")
    add("--groups", metavar="COLUMN", help="groups to explain (default: the label, else k-means)")
    add("--n-groups", type=int, metavar="N", help="find this many groups")
    add("--coordinates", nargs=2, metavar=("X", "Y"), help="the columns of an existing embedding")
    add("--projection", metavar="NAME", help="the projection to explain groups in (default: pca)")
    add("--model", metavar="NAME|FILE.skops", help="a classifier to train, or a fitted one")
    add("--trust-model", action="store_true", help="load that file whatever types it holds")
    add(
        "-k",
        metavar="N|auto",
        type=functools.partial(_parse_count, "auto", "auto"),
        help="the most features in an explanation (default: auto, the fewest that explain a pair)",
    )
    add("--n-samples", type=int, metavar="N", help="the most rows to analyze (default: 5000)")
    add("--seed", type=int, help="default: 0")
    add(
        "--header",
        metavar="ROW|none",
        type=functools.partial(_parse_count, "none", 0),
        help="the row with the column names, counting from 1",
    )
    add("--separator", metavar="CHARACTER", help="the delimiter of a text file")
    add("--decimal", choices=[".", ","], metavar="CHARACTER", help="the decimal separator")
    add("--encoding", metavar="NAME", help="a text file's encoding, such as cp1252")
    add("--keep-values", **columns | {"metavar": "VALUE"}, help="do not read these as missing")
    add("--sheet", metavar="NAME", help="a workbook's sheet, or an npz file's array")


def _parse_positive(kind: type, text: str) -> float:
    try:
        if kind(text) > 0:
            return kind(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} must be a positive {kind.__name__}")


def _parse_pair(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError(f"{text!r} must be NAME:VALUE")
    return name, value


def _parse_count(keyword: str, keyword_value: int | str, text: str) -> int | str:
    if text != keyword and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} must be an integer or {keyword}")
    return keyword_value if text == keyword else int(text)


def _get_run_options(options: Options) -> dict[str, Any]:
    names = ("jobs", "timeout", "scheduler")
    return {name: getattr(options, name) for name in names} | {"log": _print_status}


def _report_failures(runs: list[Any]) -> int:
    if not (failed := [run for run in runs if not run.finished]):
        return 0
    return _print_error(
        f"{len(failed)} of {len(runs)} runs failed; the same command retries them. "
        f"The first, in {failed[0].directory}: {failed[0].outcome['error']}",
        1,
    )


def _print_error(message: object, status: int) -> int:
    print("planewise:", *str(message).split(), file=sys.stderr)
    return status
