"""Loading of a chapter's functions for tests, without running its experiments."""

import ast
from types import SimpleNamespace

from planewise.book.chapters import (
    CodeCell,
    get_declared_parameters,
    parse_cells,
    read_chapter_source,
)


def load_definitions(chapter, **parameters):
    """Return the imports, functions, classes and constants of `chapter` under `parameters`."""
    source = "\n".join(
        cell.source for cell in parse_cells(read_chapter_source(chapter)) if type(cell) is CodeCell
    )
    module = ast.Module(list(filter(_is_definition, ast.parse(source).body)), [])
    params = SimpleNamespace(**get_declared_parameters(chapter) | parameters)
    namespace = {"__name__": "__main__", "params": params}
    exec(compile(module, f"{chapter}.qmd", "exec"), namespace)
    return SimpleNamespace(**namespace)


def _is_definition(node):
    if isinstance(node, ast.Assign):
        name = ast.unparse(node.targets[0])
        return name.isupper() and len(name) > 1  # X is a matrix, and not a constant.
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)
