"""Validation of parameters by `chapters/parameters.yml`, and loading of what they name."""

import ast
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import yaml

from planewise.book.environment import get_base_directory
from planewise.paths import PROJECT_ROOT
from planewise.validation import InputError, validate_choice

if TYPE_CHECKING:
    import pandas as pd

    from planewise.datasets import Dataset

#: `module:function`, or with a display name and settings, `Name = module:function(k=3)`.
FUNCTION_REFERENCE = re.compile(
    r"(?:(?P<name>[^:\s][^:]*?) *= *)?(?P<module>[A-Za-z_][\w.]*):(?P<function>[A-Za-z_]\w*)"
    r"(?P<settings>\(.*\))?"
)
TABLE_REFERENCE = re.compile(r"(.+?\.\w+)(?::([^/\\]+))?")  # A file, and optionally its label.
#: The entries of a family that admit a user's own table or function.
PLACEHOLDERS = {"FILE": TABLE_REFERENCE, "module:function": FUNCTION_REFERENCE}
MAX_CLASS_COUNT = 50


class StrictLoader(yaml.SafeLoader):
    """A YAML loader that rejects duplicate keys, and has no octal or base-60 numbers."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        if duplicates := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"The key {duplicates[0]} is given twice.")
        return super().construct_mapping(node, deep)

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        is_ambiguous = kind is yaml.ScalarNode and re.fullmatch(
            r"[-+]?(0\d+|[\d.]+:[\d:.]+)", value
        )
        # As a string, the value is later converted to the parameter's type in base 10.
        return self.DEFAULT_SCALAR_TAG if is_ambiguous else super().resolve(kind, value, implicit)


@functools.cache
def _load_rules() -> dict[str, dict[str, Any]]:
    return yaml.safe_load((PROJECT_ROOT / "chapters" / "parameters.yml").read_text("utf-8"))


def get_rule(name: str) -> dict[str, Any]:
    """Return the entry of `chapters/parameters.yml` for `name`, or an empty dict."""
    return _load_rules().get(name, {})


def resolve_parameters(
    given: Mapping[str, Any],
    defaults: Mapping[str, Any],
    other_names: Collection[str] | None = None,
) -> dict[str, Any]:
    """Validate the `given` values, and convert them to the types of a chapter's `defaults`.

    In a render of the book, `other_names` lists the other chapters' parameters. These are skipped,
    and so are list entries of another family. Without `other_names`, both raise `InputError`.
    """
    values = {}
    for name, value in given.items():
        validate_choice("parameter", name, sorted({*defaults, *(other_names or ())}))
        if name in defaults:
            values[name] = _convert_value(name, value, defaults[name])
            if "families" in get_rule(name):
                entries, _ = _split_entries(name, values[name], defaults[name], other_names is None)
                values[name] = entries or list(defaults[name])
    return values


def describe_ignored_entries(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each list in `given` with entries that the chapter cannot use."""
    sentences = []
    for name in (name for name in given if name in defaults and "families" in get_rule(name)):
        entries = _convert_value(name, given[name], defaults[name])
        accepted, ignored = _split_entries(name, entries, defaults[name], strict=False)
        if ignored:
            fallback = "" if accepted else ", so it uses its defaults"
            sentences.append(f"This chapter cannot use the {name} {', '.join(ignored)}{fallback}.")
    return sentences


def _split_entries(
    name: str, entries: list[str], default: list[str], strict: bool
) -> tuple[list[str], list[str]]:
    """Return the `entries` in the family of `default`, normalized, and the other entries."""
    families = get_rule(name)["families"]
    union = list(dict.fromkeys(entry for family in families for entry in family))
    matching = (each for each in families if all(_match_entry(entry, each) for entry in default))
    family = next(matching, union)
    for entry in entries:
        if not _match_entry(entry, allowed := family if strict else union):
            validate_choice(f"entry of {name}", entry, allowed)
    accepted = dict.fromkeys(filter(None, (_match_entry(entry, family) for entry in entries)))
    return list(accepted), [entry for entry in entries if not _match_entry(entry, family)]


def _match_entry(entry: str, family: list[str]) -> str | None:
    if any(kind in family and pattern.fullmatch(entry) for kind, pattern in PLACEHOLDERS.items()):
        return entry
    return entry.lower() if entry.lower() in family else None


def _convert_value(name: str, value: Any, default: Any) -> Any:
    from pydantic import TypeAdapter, ValidationError

    annotation = _build_type(default, get_rule(name))
    try:
        parsed = value
        if isinstance(value, str) and annotation not in (str, str | None):
            parsed = yaml.load(value, StrictLoader)  # papermill's -p passes "[1, 2]" as a string.
        if isinstance(default, list):
            if isinstance(parsed, str):
                parsed = [entry.strip() for entry in re.split(r",(?![^(]*\))", parsed)]
            parsed = parsed if isinstance(parsed, list) else [parsed]
            if default and not parsed:
                raise InputError(f"Parameter {name} requires at least one entry.")
        adapter = TypeAdapter(annotation, config={"coerce_numbers_to_str": True})
        return adapter.validate_python(parsed)
    except yaml.YAMLError:
        raise InputError(f"Parameter {name} is not valid YAML: {value!r}.") from None
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise InputError(f"Parameter {name} cannot be {value!r}. {reason}.") from None


def _build_type(default: Any, rule: Mapping[str, Any]) -> Any:
    from pydantic import BeforeValidator, Field

    if isinstance(default, list):
        return list[_build_type(default[0] if default else "", rule)]  # type: ignore[misc]
    if "choices" in rule:
        return Literal[tuple(rule["choices"])]
    limits = {key: rule[key] for key in ("ge", "gt", "le", "lt") if key in rule}
    no_bool = BeforeValidator(_reject_bool)
    types: dict[str, Any] = {
        "bool": bool,
        "int": Annotated[int, no_bool, Field(**limits or {"ge": 0})],
        "float": Annotated[float, no_bool, Field(allow_inf_nan=False, **limits)],
    }
    annotation = types.get(rule.get("type", type(default).__name__), str)
    if isinstance(default, str) and annotation is not str:  # A keyword such as "auto", or a number.
        return annotation | Literal[default]
    return annotation | None if default is None else annotation


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is required")
    return value


def format_type(name: str, default: Any) -> str:
    """Return the annotation of a parameter, without `|`, which papermill cannot parse.

    >>> format_type("datasets", ["iris"]), format_type("epsilon", None)
    ('list[str]', '"Optional[float]"')
    """
    if isinstance(default, list):
        return f"list[{format_type(name, default[0] if default else '')}]"
    kind = get_rule(name).get("type", "str" if default is None else type(default).__name__)
    if default is None:
        return f'"Optional[{kind}]"'
    return f'"Union[{kind}, str]"' if isinstance(default, str) and kind != "str" else kind


def load_function(reference: Any, base_directory: Path | None = None) -> Any:
    """Import the function of a `FUNCTION_REFERENCE`, with its settings. Return any other value."""
    match = FUNCTION_REFERENCE.fullmatch(reference) if isinstance(reference, str) else None
    if match is None:
        return reference
    directory = str(base_directory or get_base_directory())
    if directory not in sys.path:
        sys.path.append(directory)  # Worker processes inherit sys.path.
    try:
        function = getattr(importlib.import_module(match["module"]), match["function"])
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot load {reference} from {directory}: {error}.") from error
    if not match["settings"]:
        return function
    try:
        call: Any = ast.parse(f"f{match['settings']}", mode="eval").body
        settings = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        if call.args or len(settings) < len(call.keywords):
            raise ValueError("an argument is positional or repeated")
        inspect.signature(function).bind_partial(**settings)
    except (SyntaxError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"The settings of {reference} must be its keyword arguments, with Python literals as "
            f"values: {error}."
        ) from error
    return functools.partial(function, **settings)


def get_table_path(reference: str, base_directory: Path) -> Path | None:
    """Return the file that an entry of `datasets` names, or None for a bundled data set."""
    match = TABLE_REFERENCE.fullmatch(reference)
    return base_directory / Path(match[1]).expanduser() if match else None


def validate_reference(name: str, entry: str, base_directory: Path) -> None:
    """Load the function or table that `entry` of parameter `name` names, to raise its errors."""
    families = get_rule(name).get("families", ())
    if any("FILE" in family for family in families) and TABLE_REFERENCE.fullmatch(entry):
        _read_user_table(entry, base_directory)
    elif families:
        load_function(entry, base_directory)


def load_tables(names: Iterable[str]) -> dict[str, "Dataset"]:
    """Load the entries of a `datasets` parameter as numeric tables.

    Parameters
    ----------
    names : list of str
        Bundled data sets, or files as ``my-table.csv`` or ``my-table.csv:label``. The default
        label is the only column that can hold classes, or else the only such text column. Text
        features are one-hot encoded and missing values imputed, as for a decision map.

    Returns
    -------
    dict of Dataset
        Keyed by the entries of `names`.

    Examples
    --------
    >>> from planewise.book import load_tables
    >>> load_tables(["iris"])["iris"].X.shape
    (150, 4)
    """
    from planewise.datasets import load_dataset

    return {
        name: _read_user_table(name, get_base_directory())
        if TABLE_REFERENCE.fullmatch(name)
        else load_dataset(name)
        for name in names
    }


def _read_user_table(reference: str, base_directory: Path) -> "Dataset":
    from planewise.datasets import Dataset
    from planewise.features import TableEncoder
    from planewise.io import read_table

    path = get_table_path(reference, base_directory)
    if path is None or not path.is_file():
        raise InputError(f"There is no table {path}.")
    label = TABLE_REFERENCE.fullmatch(reference)[2]  # type: ignore[index]
    data = read_table(path, label or _infer_label(read_table(path).X, reference))
    features = TableEncoder.from_table(data.X).to_numeric(data.X)
    return Dataset(reference, features, data.y, data.notes)


def _infer_label(table: "pd.DataFrame", reference: str) -> str | None:
    numeric = table.select_dtypes("number")
    fractional = numeric.columns[(numeric % 1 > 0).any()]
    discrete = table.columns[table.nunique().between(2, MAX_CLASS_COUNT)]
    candidates = discrete.difference(fractional, sort=False)
    for columns in (candidates, candidates.difference(numeric.columns)):
        if len(columns) == 1:
            return columns[0]
    if len(candidates):
        names = [*candidates[:4], "...", *candidates[-4:]] if len(candidates) > 9 else candidates
        raise InputError(
            f"The label of {reference} is ambiguous. Candidates: {', '.join(names)}. "
            f"Name one, as in {reference}:{candidates[-1]}."
        )
    return None
