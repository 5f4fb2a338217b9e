"""Rendering of the own-data chapter, for a user's table, as a standalone page."""

import json
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from planewise.book.build import render_page
from planewise.book.chapters import get_declared_parameters, read_book_config, read_chapter_source
from planewise.book.parameters import resolve_parameters
from planewise.book.processes import create_temporary_directory
from planewise.book.quarto import find_quarto
from planewise.parallel import WORKER_PROCESS_VARIABLE
from planewise.paths import PROJECT_ROOT, check_writable, write_atomically
from planewise.validation import InputError

CHAPTER = "own-data"
BOOK_ONLY_BLOCK = re.compile(r"(?ms)^:::+ \{\.book-only\}\n.*?^:::+\n")
#: The title omits the file name, as Quarto expands shortcodes in a title despite any escaping.
TITLE = "A planewise report"
#: For each rendered file, the text near its start that identifies it as a report's.
SIGNATURES = {
    f"{CHAPTER}/groups.csv": "row,group,x,y",
    f"{CHAPTER}/rows.csv": "row,finding,label,prediction,confidence,rival,margin,",
    f"{CHAPTER}/explanations.csv": "source,target,explanation,features,correctness,coverage,",
    "report.html": f"<title>{TITLE}</title>",
}


def write_report(
    table: Path, output: Path, *, force: bool = False, **parameters: Any
) -> list[Path]:
    """Write the report on `table` to `output`, with its CSV files beside it, and return the paths.

    A failure changes no file. Only `force` overwrites files that are not an earlier report's.
    """
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The output path must end in .html; got {output}.")
    if not table.exists():
        raise InputError(f"There is no file {table}.")
    targets = {name: output.with_name(f"{output.stem}-{Path(name).name}") for name in SIGNATURES}
    targets["report.html"] = output
    for name, target in targets.items():
        if target.is_dir() or target.resolve() == table.resolve():
            raise InputError(f"The report would overwrite {target}. Choose another name with -o.")
        if target.exists() and not force and not _has_signature(target, SIGNATURES[name]):
            raise InputError(
                f"{target} is not from an earlier report. Choose another name with -o, "
                "or pass --force."
            )
    if Path(parameters.get("model", "")).suffix:
        parameters["model"] = str(Path(parameters["model"]).expanduser().absolute())
    parameters["table"] = str(table.absolute())
    parameters = resolve_parameters(parameters, get_declared_parameters(CHAPTER))
    find_quarto()
    check_writable(output.parent)
    # Every intermediate file is in this directory, which is removed even after SIGKILL.
    with create_temporary_directory() as directory, ExitStack() as pending_writes:
        shutil.copyfile(PROJECT_ROOT / "chapters" / "theme.scss", directory / "theme.scss")
        (directory / "report.qmd").write_text(_build_source(), "utf-8")
        environment = {
            "PLANEWISE_RESULTS": str(directory),
            "QUARTO_PROFILE": "",
            WORKER_PROCESS_VARIABLE: "1",
        }
        render_page(directory / "report.qmd", parameters, environment)
        rendered = [name for name in reversed(targets) if (directory / name).exists()]
        for name in rendered:  # No target is replaced until all files are written.
            temporary_path = pending_writes.enter_context(write_atomically(targets[name]))
            temporary_path.write_bytes((directory / name).read_bytes())
    for name in targets.keys() - set(rendered):
        if targets[name].exists() and _has_signature(targets[name], SIGNATURES[name]):
            targets[name].unlink()  # A stale file of an earlier report.
    return [targets[name] for name in rendered]


def _has_signature(path: Path, signature: str) -> bool:
    with path.open("rb") as file:
        return signature.encode() in file.read(2000)


def _build_source() -> str:
    """Return the chapter's source as a standalone document in the book's style."""
    book_html = read_book_config()["format"]["html"]
    html = {key: book_html[key] for key in book_html if key.startswith(("fig-", "html-", "toc-"))}
    html |= {
        "theme": ["cosmo", "theme.scss"],
        "embed-resources": True,
        "toc": True,
        "anchor-sections": False,
    }
    execute = {"echo": False, "warning": False}
    front_matter = {"title": TITLE, "format": {"html": html}, "execute": execute}
    _title, _, body = BOOK_ONLY_BLOCK.sub("", read_chapter_source(CHAPTER)).partition("\n")
    return f"---\n{json.dumps(front_matter)}\n---\n{body}"
