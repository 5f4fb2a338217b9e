"""Parsing of the book's source files: their order, cells and declared parameters."""

import ast
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from planewise.paths import PROJECT_ROOT
from planewise.validation import InputError, validate_choice

FRONT_MATTER = re.compile(r"(?s)\A---\n.*?\n---\n")
FENCE = re.compile(r"(?ms)^(`{3,})([^\n`]*)\n(.*?)^\1[ \t]*$")
OPTION = re.compile(r"(?m)^#\| ?(.*)\n")
INCLUDE = re.compile(r"(?m)^\{\{< *include +(\S+) *>\}\}")
INLINE_EXPRESSION = re.compile(r"(?<!`)`\{python\}[ \t]([^`]+)`")


@dataclass(frozen=True)
class CodeCell:
    """A Python cell. `header` holds its `#|` lines."""

    source: str
    header: str = field(default="", compare=False)

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The parsed `header`."""
        try:
            return yaml.safe_load("\n".join(OPTION.findall(self.header))) or {}
        except yaml.YAMLError as error:
            raise InputError(f"A cell's options are not valid YAML: {error}") from error

    def get_option(self, name: str, default: Any = None) -> Any:
        """Return one option, parsing the header only if it contains `name`."""
        return self.options.get(name, default) if f"{name}:" in self.header else default


@functools.cache
def read_book_config() -> dict[str, Any]:
    """Return the content of `_quarto.yml`."""
    return yaml.safe_load((PROJECT_ROOT / "_quarto.yml").read_text("utf-8"))


def get_chapter_paths() -> dict[str, Path]:
    """Return the source file of each page by its name, in the book's order."""
    book = read_book_config()["book"]
    entries = [*book["chapters"], *book.get("appendices", [])]
    parts = [entry["chapters"] if isinstance(entry, dict) else [entry] for entry in entries]
    paths = [PROJECT_ROOT / name for part in parts for name in part]
    return {path.stem: path for path in paths if path.exists()}


def read_chapter_source(chapter: str) -> str:
    """Return the source of `chapter`, with its includes expanded."""
    paths = get_chapter_paths()
    return expand_includes(paths[validate_choice("chapter", chapter, paths)])


def expand_includes(path: Path, directory: Path | None = None) -> str:
    """Return the text of `path`. As in Quarto, nested includes are relative to the outer file."""
    directory = directory or path.parent
    text = path.read_text("utf-8")
    return INCLUDE.sub(lambda match: expand_includes(directory / match[1], directory), text)


def parse_cells(text: str) -> list[str | CodeCell]:
    """Split Quarto source into Markdown and Python cells."""
    cells: list[str | CodeCell] = []
    end = 0
    for fence in FENCE.finditer(text):
        if fence[2].strip() == "{python}":
            header = "".join(option[0] for option in OPTION.finditer(fence[3]))
            code = CodeCell(OPTION.sub("", fence[3]).strip(), header)
            cells += [text[end : fence.start()].strip(), code]
            end = fence.end()
    return [cell for cell in [*cells, text[end:].strip()] if cell]


def find_parameters_source(text: str) -> str:
    """Return the code of the cell tagged `parameters` in Quarto source, or an empty string."""
    cells = (cell for cell in parse_cells(text) if isinstance(cell, CodeCell))
    return next((cell.source for cell in cells if "parameters" in cell.get_option("tags", ())), "")


def get_declared_parameters(chapter: str) -> dict[str, Any]:
    """Return the parameters of `chapter`, with their defaults."""
    return parse_assignments(find_parameters_source(read_chapter_source(chapter)))


def parse_assignments(source: str) -> dict[str, Any]:
    """Return the variables that `source` assigns, with literal values or else their source text."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:  # A notebook's history includes cells that failed.
        return {}
    values: dict[str, Any] = {}
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            try:
                value = ast.literal_eval(node.value)
            except ValueError:
                value = ast.unparse(node.value)
            values |= {target.id: value for target in targets if isinstance(target, ast.Name)}
    return values
