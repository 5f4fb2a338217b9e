"""Conventions of all chapters: validated parameters, no logic in prose, and tested conclusions."""

import ast
import functools
import re
import symtable
from pathlib import Path

import pytest

from planewise.book.chapters import (
    INLINE_EXPRESSION,
    CodeCell,
    get_chapter_paths,
    get_declared_parameters,
    parse_cells,
    read_chapter_source,
)

every_chapter = pytest.mark.parametrize("chapter", get_chapter_paths())
#: The pages with written findings. The headings of own-data depend on the user's table.
STUDIES = [*filter(get_declared_parameters, get_chapter_paths()), "discussion"]
STUDIES.remove("own-data")


def find_free_globals(source):
    """Return the global names that `source` reads and never assigns."""
    top = symtable.symtable(source, "chapter", "exec")
    pending, names = [top], set()
    while pending:
        table = pending.pop()
        names |= {each.get_name() for each in table.get_symbols() if each.is_global()}
        pending += table.get_children()
    own = [each for each in top.get_symbols() if each.is_assigned() or each.is_imported()]
    return names - {each.get_name() for each in own}


def has_logic(expression):
    """Return whether an inline expression does more than name a value and format it."""
    kinds = (ast.IfExp, ast.Compare, ast.BoolOp, ast.comprehension, ast.Lambda)
    return any(isinstance(node, kinds) for node in ast.walk(ast.parse(expression)))


def test_both_checks_detect_a_violation():
    assert find_free_globals("def f(k): return k + seed\nrule = 1\nprint(rule)") == {
        "seed",
        "print",
    }
    assert has_logic('"a" if x else ""') and not has_logic('f"{x.max():.1f}"')


@every_chapter
def test_chapter_reads_only_validated_parameters(chapter):
    text = read_chapter_source(chapter)
    code = [cell for cell in parse_cells(text) if isinstance(cell, CodeCell)]
    sources = [cell.source for cell in code if "parameters" not in cell.options.get("tags", ())]
    assert not find_free_globals("\n".join(sources + INLINE_EXPRESSION.findall(text))) & set(
        get_declared_parameters(chapter)
    )


@every_chapter
def test_inline_expressions_only_format_values(chapter):
    assert list(filter(has_logic, INLINE_EXPRESSION.findall(read_chapter_source(chapter)))) == []


@functools.cache
def list_tested_conclusions():
    """Return the arguments of each `check_conclusion`."""
    paths = Path(__file__).parent.glob("conclusions/*.py")
    nodes = [node for path in paths for node in ast.parse(path.read_bytes()).body]
    calls = [call for node in nodes for call in getattr(node, "decorator_list", ())]
    calls = [call for call in calls if ast.unparse(call).startswith("check_conclusion")]
    return [tuple(map(ast.literal_eval, call.args)) for call in calls]


@pytest.mark.parametrize("chapter", STUDIES)
def test_each_finding_heading_is_written_and_has_a_test(chapter):
    prose = [cell for cell in parse_cells(read_chapter_source(chapter)) if isinstance(cell, str)]
    headings = re.findall(r"(?m)^#+ (.*)", "\n".join(prose))[1:]
    assert not INLINE_EXPRESSION.search("\n".join(headings))
    findings = {each.split(" {")[0] for each in headings if ".method" not in each} - {"Limits"}
    assert findings and findings <= {
        text for name, text in list_tested_conclusions() if name == chapter
    }
