import json
import re

import nbformat
import papermill
import pytest
from IPython.core.formatters import DisplayFormatter
from IPython.display import Markdown

from planewise.book import chapters, prose
from planewise.book.chapters import get_chapter_paths, get_declared_parameters
from planewise.book.notebooks import convert_source, export_notebooks, get_default_parameters
from planewise.paths import publish_files
from planewise.validation import InputError

SOURCE = """# Title {#sec-title}

::: {.callout-note}
See @fig-a, @sec-title and [@paper; @other, p. 2]. Mail a@b.org, keep `@fig-a` and $x_{a=1}$.
:::

```{python}
#| label: fig-a
#| fig-cap: >-
#|   The largest is `{python} n`.
draw()
```

```{python}
#| eval: false
never()
```

## It has `{python} f"{n:.0f}"` rows {#sec-rows}
"""


def test_quarto_syntax_converts_to_plain_cells():
    _, text, code, caption, unevaluated, heading = nbformat.reads(
        json.dumps(convert_source(SOURCE, {"paper": "Wang 2024", "other": "Plumb 2020"})), 4
    ).cells
    assert (
        "See Figure 1, [this section](#sec-title) and (Wang 2024; Plumb 2020, p. 2)." in text.source
    )
    assert "a@b.org, keep `@fig-a` and $x_{a=1}$." in text.source and ":::" not in text.source
    assert code.source == "draw()" and unevaluated.cell_type == "markdown"
    assert caption.source == "%%prose\n**Figure 1.** The largest is `{python} n`."
    assert heading.cell_type == "code"


def test_prose_magic_evaluates_and_escapes_expressions():
    class Shell:
        display_formatter = DisplayFormatter()

        def ev(self, expression):
            return eval(expression, {"n": 3.2, "name": "<b>$x$", "Markdown": Markdown})

        def register_magic_function(self, magic, *_):
            self.magic = magic

    prose.load_ipython_extension(shell := Shell())
    shown = shell.magic(
        "", '## `{python} f"{n:.0f}"` `{python} name` `{python} Markdown("*a*")` {.unnumbered}'
    )
    assert shell.display_formatter.format(shown)[0]["text/markdown"] == r"## 3 \<b\>\$x\$ *a* "
    assert prose.convert_markdown("```{=html}\n<i>{a=1}</i>\n```") == "<i>{a=1}</i>\n"


def test_includes_are_expanded(tmp_path):
    (tmp_path / "a.qmd").write_text("{{< include _b.qmd >}}\n")
    (tmp_path / "_b.qmd").write_text("```{python}\nx = 1\n```")
    cells = chapters.parse_cells(chapters.expand_includes(tmp_path / "a.qmd"))
    assert cells == [chapters.CodeCell("x = 1")]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return {path.stem: path for path in export_notebooks(tmp_path_factory.mktemp("notebooks"))}


def test_only_chapters_with_parameters_are_exported(exported):
    assert "pixels" in exported and not {"index", "glossary", "api"} & exported.keys()


@pytest.mark.parametrize("chapter", [*filter(get_declared_parameters, get_chapter_paths())])
def test_notebook_has_typed_parameters_and_no_quarto_syntax(exported, chapter):
    notebook = nbformat.read(exported[chapter], 4)
    nbformat.validate(notebook)
    assert get_default_parameters(notebook) == get_declared_parameters(chapter)
    described = papermill.inspect_notebook(exported[chapter])
    assert described.keys() == get_declared_parameters(chapter).keys()
    assert all(each["help"] and each["inferred_type_name"] != "None" for each in described.values())
    for cell in notebook.cells:
        if cell.cell_type == "markdown" or cell.source.startswith("%%prose"):
            text = prose.VERBATIM.sub("", cell.source)
            assert not re.findall(r"(?<!\w)@\w[\w-]+|\{\{<.*|\.qmd[#)]", text)
            assert set(re.findall(r"\(([\w-]+)\.ipynb", text)) <= exported.keys()


def test_export_refuses_to_overwrite_edited_notebook(tmp_path):
    first, *_ = export_notebooks(tmp_path)
    first.write_text("my work")
    with pytest.raises(InputError, match=first.name):
        export_notebooks(tmp_path)
    assert first.read_text() == "my work"
    export_notebooks(tmp_path, force=True)
    assert first.read_text() != "my work"


def test_publish_files_keeps_user_files(tmp_path):
    (tmp_path / "mine").write_text("mine")
    publish_files({"a": b"1", "old/b": b"1", "c": b"1"}, tmp_path)
    (tmp_path / "c").write_text("edited")
    publish_files({"a": b"2"}, tmp_path)
    assert [(tmp_path / name).read_text() for name in ("mine", "a", "c")] == ["mine", "2", "edited"]
    assert not (tmp_path / "old" / "b").exists()
    with pytest.raises(InputError, match="mine"):
        publish_files({"a": b"3", "mine": b"3"}, tmp_path)
    assert (tmp_path / "a").read_text() == "2"
