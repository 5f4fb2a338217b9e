"""Conversion of chapters to notebooks that papermill runs."""

import functools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from planewise.book import chapters
from planewise.book.parameters import format_type, get_rule
from planewise.book.prose import convert_markdown, transform_prose
from planewise.paths import PROJECT_ROOT, publish_files
from planewise.validation import InputError

#: A notebook or a cell as nbformat 4 JSON. Importing nbformat would delay every render.
type Notebook = dict[str, Any]
type Cell = dict[str, Any]
#: The media type of the outputs in which a notebook stores data.
DATA_MEDIA_TYPE = "application/vnd.planewise+json"
LABEL_KINDS = {"fig": "Figure", "tbl": "Table", "eq": "Equation"}
LABEL = re.compile(r"(?:#\| label: *|\{[^{}\n]*?#)((fig|tbl|eq|sec)-[\w-]+)")
REFERENCE = re.compile(r"(?<!\w)-?@(\w(?:[\w-]*\w)?)")
PAGE_LINK = re.compile(r"\[([^\[\]]*)\]\((?:\.\./|chapters/)?([\w-]+)\.qmd([^)]*)\)")
HIDDEN = {"jupyter": {"source_hidden": True}}


def make_cell(cell_type: str, source: str, **metadata: Any) -> Cell:
    """Return an unexecuted cell."""
    execution: Cell = {"execution_count": None, "outputs": []} if cell_type == "code" else {}
    lines = source.splitlines(keepends=True)
    return {"cell_type": cell_type, "metadata": metadata, "source": lines, **execution}


def make_notebook(cells: Iterable[Cell]) -> Notebook:
    """Return a Python notebook of `cells`, with deterministic cell ids."""
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return {
        "cells": [cell | {"id": f"cell-{index}"} for index, cell in enumerate(cells)],
        "metadata": {"kernelspec": kernel, "language_info": {"name": "python"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }


def has_tag(cell: Cell, tag: str) -> bool:
    """Return whether `cell` has `tag`."""
    return tag in cell["metadata"].get("tags", ())


def get_default_parameters(notebook: Notebook) -> dict[str, Any]:
    """Return the values that the cells tagged `parameters` assign."""
    sources = ["".join(cell["source"]) for cell in notebook["cells"] if has_tag(cell, "parameters")]
    return chapters.parse_assignments("\n".join(sources))


def store_data(**entries: Any) -> None:
    """Store `entries` in an invisible output of the running cell."""
    from IPython.display import display

    content = json.loads(json.dumps(entries, default=str), parse_constant=str)
    display({DATA_MEDIA_TYPE: content, "text/plain": ""}, raw=True)


def get_stored_data(cells: Iterable[Cell], key: str) -> list[Any]:
    """Return the values that `store_data` stored under `key` in `cells`."""
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", ())]
    return [data[DATA_MEDIA_TYPE][key] for data in outputs if key in data.get(DATA_MEDIA_TYPE, ())]


def read_notebook(path: Path) -> Notebook:
    """Read a notebook file."""
    import nbformat

    try:
        return json.loads(json.dumps(nbformat.read(path, 4)))
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InputError(f"{path} cannot be read as a notebook: {error}") from error


def serialize_chapters(names: Iterable[str]) -> dict[str, bytes]:
    """Return the notebook file of each chapter in `names` that has parameters, by file name."""
    return {
        f"{chapter}.ipynb": json.dumps(convert_chapter(chapter), indent=1).encode()
        for chapter in names
        if chapters.get_declared_parameters(chapter)
    }


def export_notebooks(output_directory: Path, force: bool = False) -> list[Path]:
    """Write each chapter that has parameters as a notebook. Only `force` replaces an edited one."""
    files = serialize_chapters(chapters.get_chapter_paths())
    publish_files(files, output_directory, force)
    return [output_directory / name for name in files]


def convert_chapter(chapter: str) -> Notebook:
    """Return `chapter` as a notebook."""
    references, exported = _index_book()
    return convert_source(chapters.read_chapter_source(chapter), references, exported)


def convert_source(
    text: str, references: dict[str, str], exported: Collection[str] = ()
) -> Notebook:
    """Convert Quarto source to a notebook.

    `references` has the text of each external `@key`. Links to pages in `exported` are kept.
    """
    text = chapters.FRONT_MATTER.sub("", text)
    references = references | _number_labels(text)

    def convert_link(match: re.Match[str]) -> str:
        return f"[{match[1]}]({match[2]}.ipynb{match[3]})" if match[2] in exported else match[1]

    def resolve_references(text: str) -> str:
        text = re.sub(r"\[([^\[\]]*@\w[^\[\]]*)\](?![({])", r"(\1)", text)
        text = re.sub(r"\{#(eq-[\w-]+)\}", r"(@\1)", text)
        text = REFERENCE.sub(lambda key: references.get(key[1], key[0]), text)
        return PAGE_LINK.sub(convert_link, text)

    def make_prose_cell(text: str) -> Cell:
        text = transform_prose(text, resolve_references)
        if chapters.INLINE_EXPRESSION.search(text):
            return make_cell("code", f"%%prose\n{text}", **HIDDEN)
        return make_cell("markdown", convert_markdown(text))

    # If the backend first loaded inside an `rc_context`, later figures would not be displayed.
    cells = [make_cell("code", "%load_ext planewise.book.prose\n%matplotlib inline", **HIDDEN)]
    for cell in chapters.parse_cells(text):
        if not isinstance(cell, chapters.CodeCell):
            cells.append(make_prose_cell(cell))
        elif cell.get_option("eval") is False:
            cells.append(make_cell("markdown", f"```python\n{cell.source}\n```"))
        else:
            tags = cell.options.get("tags", [])
            source = _annotate_parameters(cell.source) if "parameters" in tags else cell.source
            hidden = {} if cell.options.get("echo", True) else HIDDEN
            cells.append(make_cell("code", source, tags=tags, **hidden))
            if caption := cell.options.get("fig-cap") or cell.options.get("tbl-cap"):
                name = references.get(cell.options.get("label", ""))
                cells.append(make_prose_cell(f"**{name}.** {caption}" if name else caption))
    return make_notebook(cells)


def _annotate_parameters(source: str) -> str:
    """Add the type and help that `papermill --help-notebook` shows to each assignment."""

    def annotate_line(match: re.Match[str]) -> str:
        if not (values := chapters.parse_assignments(match[1])):
            return match[0]
        [(name, default)] = values.items()
        parts = [get_rule(name).get("help"), match[3] and f"({match[3]})"]
        # papermill skips a line with a second equals sign.
        description = " ".join(filter(None, parts)).replace("=", "is")
        comment = f"  # {description}" if description else ""
        return f"{name}: {format_type(name, default)} = {match[2]}{comment}"

    return re.sub(r"(?m)^(\w+ = (\[[^=#\]]*\]|[^=\n]+?))(?:  +# (.*))?$", annotate_line, source)


def _number_labels(text: str) -> dict[str, str]:
    """Return the text by which a chapter refers to its figures, tables, equations and sections."""
    counts: Counter[str] = Counter()
    names = {}
    for label, kind in LABEL.findall(text):
        counts[kind] += 1
        link = f"[this section](#{label})"
        names[label] = link if kind == "sec" else f"{LABEL_KINDS[kind]} {counts[kind]}"
    return names


@functools.cache
def _index_book() -> tuple[dict[str, str], list[str]]:
    """Return the text of each label and citation key, and the chapters that get a notebook."""
    references = {}
    for chapter in chapters.get_chapter_paths():
        text = chapters.read_chapter_source(chapter)
        title = re.search(r"(?m)^# ([^{`\n]+)(?:\{.*\})?$", text)
        link = f"[{title[1].strip() if title else chapter}]({chapter}.qmd"
        for label, name in _number_labels(text).items():
            is_section = label.startswith("sec-")
            references[label] = f"{link}#{label})" if is_section else f"{name} of {link})"
    bibliography = (PROJECT_ROOT / "chapters" / "references.bib").read_text("utf-8")
    for entry in re.split(r"(?m)^@", bibliography)[1:]:
        key, authors, year = (
            match[1] if (match := re.search(pattern, entry)) else ""
            for pattern in (r"\{([^,]+),", r"author\s*=\s*\{(.+)\}", r"year\s*=\s*\{?(\d+)")
        )
        first, *others = re.sub(r"\\\W|[{}]", "", authors).split(" and ")
        surname = first.split(",")[0] if "," in first else first.rpartition(" ")[2]
        references[key] = f"{surname or key}{' et al.' if others else ''} {year}".strip()
    return references, list(filter(chapters.get_declared_parameters, chapters.get_chapter_paths()))
