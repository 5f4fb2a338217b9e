"""An IPython extension that evaluates and displays a chapter's prose in a plain notebook."""

import re
import sys
from collections.abc import Callable
from typing import Any

from planewise.book.chapters import INLINE_EXPRESSION
from planewise.book.environment import get_base_directory

#: Inline expressions, code and math, whose content is not Markdown.
VERBATIM = re.compile(r"(?ms)^(`{3,})[^\n`]*\n.*?^\1|`[^`]+`|\$\$.*?\$\$|\$[^$\n]+\$")


def transform_prose(text: str, transform: Callable[[str], str]) -> str:
    """Apply `transform` to `text`, with each span of code or math replaced by a placeholder."""
    spans: list[str] = []

    def replace_span(match: re.Match[str]) -> str:
        spans.append(match[0])
        return f"\0{len(spans) - 1}\0"

    transformed = transform(VERBATIM.sub(replace_span, text))
    return re.sub(r"\0(\d+)\0", lambda match: spans[int(match[1])], transformed)


def convert_markdown(text: str) -> str:
    """Convert Quarto's Markdown to Jupyter's: unwrap raw HTML, and drop divs and attributes.

    >>> convert_markdown("## Result {#sec-result}\\n\\n[partly]{.verdict}")
    '## Result <a id="sec-result"></a>\\n\\npartly'
    """

    def strip_attributes(text: str) -> str:
        text = re.sub(r"(?m)^:{3,}.*$", "", text)
        text = re.sub(r"\[([^\[\]]*)\]\{[.#][^{}]*\}", r"\1", text)
        text = re.sub(r"\{#([\w-]+)[^{}]*\}", r'<a id="\1"></a>', text)
        return re.sub(r"\{(\.[a-z]|[\w-]+=)[^{}]*\}", "", text)

    text = transform_prose(text, strip_attributes)
    return re.sub(r"(?ms)^(`{3,})\{=html\}\n(.*?)^\1", r"\2", text)


def load_ipython_extension(shell: Any) -> None:
    """Register the `%%prose` cell magic, which evaluates inline expressions."""
    from IPython.display import Markdown

    def evaluate_expression(match: re.Match[str]) -> str:
        value = shell.ev(match[1].strip())
        if isinstance(value, Markdown):  # As in Quarto, any other value is escaped.
            return f"{value.data}"
        return re.sub(r"([\\`*_\[\]<>$#|])", r"\\\1", str(value))

    def evaluate_prose(_: str, cell: str) -> Markdown:
        return Markdown(INLINE_EXPRESSION.sub(evaluate_expression, cell))

    shell.register_magic_function(evaluate_prose, "cell", "prose")
    formatter = shell.display_formatter.formatters["text/markdown"]
    formatter.for_type(Markdown, lambda markdown: convert_markdown(markdown.data))
    sys.path.append(str(get_base_directory()))
