"""Digests of values, source files and code. All of them normalize code with `normalize_code`.

Values are hashed as live objects, so a digest describes the code that runs, even after an edit on
disk or a patch. Third-party code is identified by name and package version.
"""

import bisect
import dis
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import pairwise, takewhile
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from planewise.book.environment import get_dependency_versions, is_installed
from planewise.paths import PACKAGE_ROOT, PROJECT_ROOT

#: What code reads from outside: ("global" or "import" or "text", a chain of names).
type Reference = tuple[str, tuple[str, ...]]
#: These modules are hashed from source, since importing torch takes seconds.
TORCH_MODULES = ("planewise.networks", "planewise.models.network")
#: Library functions whose first string literal is only shown, in a progress bar or in an error.
LABELED_FUNCTION = re.compile(
    r"show_(progress|elapsed_time)|map_in_\w+|validate_(choice|integer|real|positive)"
)
#: A library method with such a name counts only if reachable code contains the name.
OPTIONAL_METHOD = re.compile(r"plot\w*|explore|_[a-z]\w*")
#: Other instructions imply these, whose order or presence depends on names and line breaks.
IMPLIED_OPERATIONS = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "MAKE_CELL", "LOAD_CLOSURE"}
#: Functions and methods that can read a variable by its name.
INTROSPECTIVE_NAMES = {"locals", "vars", "eval", "exec", "query"}


def hash_bytes(content: str | bytes) -> str:
    """Return the first 24 hexadecimal digits of the SHA-256 of `content`."""
    data = content.encode() if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:24]


def hash_file(path: str | Path) -> str:
    """Return the digest of a file's content, or an empty string if it does not exist."""
    return hash_bytes(Path(path).read_bytes()) if os.path.isfile(path) else ""


def hash_groups(groups: Sequence[Sequence[Any]], keep_messages: bool = False) -> list[str]:
    """Return a digest of each group's values, the code that they can reach, and the files named.

    A value in several groups is traversed once.
    """
    values = {id(value): value for group in groups for value in group}
    hashers = {key: _Hasher(keep_messages) for key in values}
    value_digests = {key: hashers[key].hash_object(value) for key, value in values.items()}
    digests, code_digests = [], {}
    for group in groups:
        merged = _Hasher(keep_messages)
        for hasher in (hashers[id(value)] for value in group):
            merged.pending += hasher.pending
            merged.names |= hasher.names
            merged.packages |= hasher.packages
            merged.reads_exception |= hasher.reads_exception
        key = tuple(map(frozenset, [map(id, merged.pending), merged.names, merged.packages]))
        if key not in code_digests:
            code_digests[key] = merged.hash_pending_code()
        if merged.reads_exception and not keep_messages:  # A message can end up in a result.
            return hash_groups(groups, keep_messages=True)
        parts = [value_digests[id(value)] for value in group]
        digests.append(hash_bytes(repr([parts, code_digests[key]])))
    return digests


@dataclass
class NormalizedCode:
    """The digest of a code object, and what its instructions read."""

    digest: str = ""
    references: list[Reference] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    aliases: dict[str, str] = field(default_factory=dict)  # Of variables, in order of first use.
    reads_exception: bool = False


def normalize_source(source: bytes, path: str | Path, keep_messages: bool) -> NormalizedCode:
    """Compile the module `source`, and normalize it."""
    return normalize_code(_compile_source(source, str(path)), keep_messages)


@functools.cache
def _compile_source(source: bytes, path: str) -> CodeType:
    return compile(source, path, "exec", dont_inherit=True)


@functools.cache
def normalize_code(code: CodeType, keep_messages: bool) -> NormalizedCode:
    """Hash instructions without positions, docstrings, and the names of locals and private globals.

    Error messages, warnings and progress labels are omitted too, unless `keep_messages` is set.
    """
    result = NormalizedCode()

    def get_alias(name: str) -> str:
        return result.aliases.setdefault(name, f"#{len(result.aliases)}")

    result.digest = _hash_instructions(code, keep_messages, result, get_alias, get_alias)
    result.references = list(dict.fromkeys(result.references))
    return result


def _hash_instructions(
    code: CodeType,
    keep_messages: bool,
    result: NormalizedCode,
    get_free_alias: Callable[[str], str],
    get_global_alias: Callable[[str], str],
) -> str:
    bytecode = dis.Bytecode(code)
    instructions = [step for step in bytecode if step.opname not in IMPLIED_OPERATIONS]
    omitted = set() if keep_messages else _find_message_offsets(instructions, code)
    for step, following in pairwise(instructions):
        if following.opname == "STORE_NAME" and following.argval in ("__doc__", "__firstlineno__"):
            omitted |= {step.offset, following.offset}
    instructions = [step for step in instructions if step.offset not in omitted]
    get_index = functools.partial(bisect.bisect_left, [step.offset for step in instructions])
    signature = inspect.getargs(code)
    aliases = {name: name for name in [*signature.args, signature.varargs, signature.varkw] if name}
    is_introspective = not INTROSPECTIVE_NAMES.isdisjoint(code.co_names)

    def get_alias(name: str) -> str:
        if name in code.co_freevars:
            alias = f"outer {get_free_alias(name)}"
        else:
            alias = aliases.setdefault(name, f"#{len(aliases)}")
        return alias + name * is_introspective

    steps: list[Any] = [signature, code.co_argcount, code.co_posonlyargcount]
    exceptions: set[str] = set()
    for index, step in enumerate(instructions):
        operation, argument = step.opname, step.argval
        if isinstance(argument, CodeType):
            argument = _hash_instructions(
                argument, keep_messages, result, get_alias, get_global_alias
            )
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif step.opcode in dis.hasjrel:
            argument = get_index(argument)
        elif step.opcode in dis.haslocal or step.opcode in dis.hasfree:
            names = argument if isinstance(argument, tuple) else (argument,)
            if index > 1 and instructions[index - 2].opname == "CHECK_EXC_MATCH":
                exceptions.update(names)
            elif operation.startswith("LOAD") and exceptions.intersection(names):
                result.reads_exception |= instructions[index + 1].opname != "RAISE_VARARGS"
            argument = [get_alias(name) for name in names]
        elif step.opcode in dis.hasname or isinstance(argument, str):
            result.references += _find_references(instructions, index, is_introspective)
            result.attributes.add(argument)
            is_global = "GLOBAL" in operation or (
                code.co_name == "<module>" and operation in ("LOAD_NAME", "STORE_NAME")
            )
            if is_global and re.match(r"_[^_]", argument):
                argument = get_global_alias(f"global {argument}")
        steps.append((operation, argument))
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        steps.append([get_index(offset) for offset in (entry.start, entry.end, entry.target)])
    return hash_bytes(repr(steps))


def _find_references(
    instructions: list[dis.Instruction], index: int, is_introspective: bool
) -> list[Reference]:
    operation, argument = instructions[index].opname, instructions[index].argval
    if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
        chain = takewhile(lambda step: step.opname == "LOAD_ATTR", instructions[index + 1 :])
        return [("global", (argument, *(step.argval for step in chain)))]
    if operation == "IMPORT_NAME":
        level, names = (step.argval for step in instructions[index - 2 : index])
        module = "." * level + argument
        return [("import", (module, name)) for name in names or ()] or [("import", (module,))]
    if operation.endswith("_CONST"):  # It may name a file, or a variable of a pandas query.
        variables = re.findall(r"@(\w+)", argument) if is_introspective else []
        return [("text", (argument,)), *(("global", (name,)) for name in variables)]
    return []


def _find_message_offsets(instructions: list[dis.Instruction], code: CodeType) -> set[int]:
    """Return the offsets of the instructions that build messages and progress labels."""
    spans = {
        step: (
            (position.lineno, position.col_offset),
            (position.end_lineno, position.end_col_offset),
        )
        for step in instructions
        if (position := step.positions) and None not in position
    }

    def contains(outer: dis.Instruction, inner: dis.Instruction) -> bool:
        return spans[outer][0] <= spans[inner][0] and spans[inner][1] <= spans[outer][1]

    raises = [step for step in spans if step.opname == "RAISE_VARARGS"]
    offsets: set[int] = set()
    for callee in (step for step in spans if step.opcode in dis.hasname):
        is_message = callee.argval == "warn" or (
            callee.argval.endswith(("Error", "Exception"))
            and any(contains(statement, callee) for statement in raises)
        )
        is_labeled = LABELED_FUNCTION.fullmatch(callee.argval) or callee.argval == "train_network"
        if not (is_message or (is_labeled and _is_library(code.co_filename))):
            continue
        start = spans[callee][0]
        for call in [s for s in spans if s.opname.startswith("CALL") and spans[s][0] == start][:1]:
            arguments = [s for s in spans if contains(call, s) and spans[s][0] != start]
            if not is_message:
                labels = [
                    step
                    for step in filter(_is_text, arguments)
                    if all(spans[s] == spans[step] for s in arguments if contains(s, step))
                ]
                if callee.argval == "train_network":  # Its label must be the last argument.
                    keywords = instructions[instructions.index(call) - 1].argval
                    is_last = isinstance(keywords, tuple) and keywords[-1:] == ("label",)
                    labels = [step for step in labels if is_last and step is arguments[-1]]
                arguments = [s for s in arguments if labels and contains(labels[0], s)]
            offsets.update(step.offset for step in arguments)
    return offsets


def _is_text(step: dis.Instruction) -> bool:
    if step.opname == "LOAD_GLOBAL":
        return step.argval.endswith("LABEL")
    return step.opname == "BUILD_STRING" or (
        step.opname == "LOAD_CONST" and type(step.argval) is str
    )


def _is_library(path: str | None) -> bool:
    return path is not None and Path(path).resolve().is_relative_to(PACKAGE_ROOT)


class _Hasher:
    """Hashes object graphs. Named code is hashed by name, and queued to be traversed once."""

    def __init__(self, keep_messages: bool) -> None:
        self.keep_messages = keep_messages
        self.pending: list[Any] = []
        self.names: set[str] = set()  # The method names that reachable code or values contain.
        self.packages: set[str] = set()
        self.reads_exception = False
        self.visited: dict[int, tuple[Any, str]] = {}  # Keeps objects alive, so ids stay unique.

    def hash_pending_code(self, only_path: str | None = None) -> str:
        """Hash the queued code and all that it reaches, or only what `only_path` defines."""
        # A set, so that neither the traversal order nor a second copy of a function matters.
        digests = set()
        optional: list[tuple[type, str, Any]] = []
        while self.pending:
            item = self.pending.pop()
            if only_path in (None, _get_source_path(item)):
                digests.add(self.hash_object([item, self._get_definition(item, optional)]))
            while not self.pending and (used := [m for m in optional if m[1] in self.names]):
                optional = [member for member in optional if member[1] not in self.names]
                digests.update([self.hash_object(member) for member in used])
        # A name such as _cython_3_1 belongs to no package.
        packages = {name for name in self.packages - sys.stdlib_module_names if name[0] != "_"}
        return repr(sorted(digests.union(*map(get_dependency_versions, packages))))

    def hash_object(self, value: Any) -> str:
        """Hash `value`, and queue the named code that it holds."""
        if isinstance(value, Path) or (isinstance(value, str) and "." in value):
            text = str(value).replace(f"{PACKAGE_ROOT}", "<package>")
            return repr(text.replace(f"{PROJECT_ROOT}", "<project>")) + hash_file(value)
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            if type(value) is str and OPTIONAL_METHOD.fullmatch(value):
                self.names.add(value)
            return repr(value)
        if id(value) not in self.visited:
            self.visited[id(value)] = value, f"cycle {len(self.visited)}"
            parts = [type(value).__name__, *map(self.hash_object, self._get_components(value))]
            if isinstance(value, set | frozenset):
                parts.sort()
            self.visited[id(value)] = value, hash_bytes(repr(parts))
        return self.visited[id(value)][1]

    def _get_components(self, value: Any) -> Any:
        if not isinstance(value, FunctionType | type | ModuleType | ModuleSpec):
            return _get_state(value)
        if isinstance(value, ModuleType | ModuleSpec):
            module = name = value.name if isinstance(value, ModuleSpec) else value.__name__
        elif isinstance(value, FunctionType):  # functools.wraps overwrites __module__.
            module, name = value.__globals__.get("__name__", ""), value.__code__.co_qualname
        else:
            module, name = value.__module__, value.__qualname__
        if is_installed(_get_source_path(value)):
            self.packages.add(module.partition(".")[0] or "builtins")
            if isinstance(value, FunctionType):
                code = value.__code__
                return module, name, code.co_firstlineno, _get_bound_values(value, code.co_freevars)
            return module, name
        if not isinstance(value, FunctionType):
            self.pending.append(value)
            return module, name
        normalized = self._normalize(value.__code__)
        components = [normalized.digest, _get_bound_values(value, list(normalized.aliases))]
        if re.match(r"_[^_]|.*<", name):  # Private, nested or a lambda.
            return *components, self._get_definition(value, [])
        self.pending.append(value)
        return *components, module, name

    def _normalize(self, code: CodeType) -> NormalizedCode:
        normalized = normalize_code(code, self.keep_messages)
        self.names.update(filter(OPTIONAL_METHOD.fullmatch, normalized.attributes))
        # The library catches an exception only to raise another.
        self.reads_exception |= normalized.reads_exception and not _is_library(code.co_filename)
        return normalized

    def _get_definition(self, item: Any, optional: list[tuple[type, str, Any]]) -> Any:
        """Return what a function reads, or the members of a class or a module."""
        if isinstance(item, FunctionType):
            references = self._normalize(item.__code__).references
            return [_resolve_reference(reference, item.__globals__) for reference in references]
        if isinstance(item, ModuleSpec):
            return self._read_unimported_module(item.name, str(item.origin))
        if isinstance(item, ModuleType):
            return {name: getattr(item, name) for name in dir(item) if not name.startswith("__")}
        # A third-party base class could call any method.
        is_closed = all(
            base is object or _is_library(_get_source_path(base)) for base in item.__mro__
        )
        members = {}
        for name, member in sorted(vars(item).items()):
            is_method = isinstance(member, FunctionType)
            if is_closed and is_method and OPTIONAL_METHOD.fullmatch(name):
                optional.append((item, name, member))
            elif is_method or not name.startswith(("__", "_abc_")):
                members[name] = member
        return item.__bases__, members

    def _read_unimported_module(self, name: str, path: str) -> list[Any]:
        """Return a module's digest and imports, and the module itself if it has been patched."""
        code = _compile_source(SourceFileLoader(name, path).get_data(path), path)
        normalized = self._normalize(code)
        imports = [reference for reference in normalized.references if reference[0] == "import"]
        parts = [normalized.digest, *(_resolve_reference(each, {}) for each in imports)]
        if name in sys.modules:
            pristine = ModuleType(name)
            pristine.__file__ = path
            exec(code, vars(pristine))
            digests = set()
            for module in (pristine, sys.modules[name]):
                hasher = _Hasher(self.keep_messages)
                digests.add(hasher.hash_object(module) + hasher.hash_pending_code(path))
            if len(digests) > 1:
                parts.append(sys.modules[name])
        return parts


def _get_state(value: Any) -> Any:
    """Return the values that distinguish `value` from another instance of its type."""
    import numpy as np
    import pandas as pd

    match value:
        case _ if type(value) in (list, tuple, set, frozenset):
            return value
        case _ if type(value) is dict:
            return list(value.items())
        case np.ndarray() if type(value) is np.ndarray and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hash_bytes(value.tobytes())
        case np.ndarray() if value.dtype.hasobject:
            return value.shape, value.ravel().tolist()
        case pd.DataFrame() if len(set(value.dtypes)) == 1 and value.dtypes.iloc[0].kind in "fiub":
            return pd, value.columns, value.index, value.to_numpy()
        case pd.DataFrame():
            return pd, value.index, list(value.items())
        case pd.Series():
            return pd, value.name, value.index, value.dtype, value.to_numpy()
        case pd.Index():
            return list(value.names), value.to_numpy()
        case property():
            return value.fget, value.fset
        case functools.cached_property():
            return [value.func]
        case classmethod() | staticmethod():
            return [value.__func__]
        case functools.partial():
            return value.func, value.args, value.keywords
        case Mapping():
            return type(value), list(value.items())
    is_cache = type(value).__module__.startswith(("functools", "numba.", "planewise.book.cache"))
    if is_cache and hasattr(value, "__wrapped__"):
        return value.__wrapped__, getattr(value, "targetoptions", None)  # numba's options
    return _get_pickled_state(value)


def _get_pickled_state(value: Any) -> list[Any]:
    """Return what pickle would store, without cached properties. A lock has only its type."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # Each library raises another type for an unpicklable object.
        return [type(value)]
    if isinstance(reduced, str):
        wrapped = getattr(value, "__wrapped__", None)
        return [type(value), getattr(value, "__module__", None), reduced, wrapped]
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if len(parts) > 2 and isinstance(parts[2], dict):
        parts[2] = {
            name: item
            for name, item in parts[2].items()
            if not isinstance(getattr(type(value), str(name), None), functools.cached_property)
        }
    return [type(value), *parts]


def _get_bound_values(function: FunctionType, variable_order: Sequence[str]) -> list[Any]:
    values = [function.__defaults__, function.__kwdefaults__]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name in filter(cells.__contains__, variable_order):
        with suppress(ValueError):  # The variable is not bound yet.
            values.append(cells[name].cell_contents)
    return values


def _get_source_path(item: Any) -> str | None:
    """Return the file that defines a function, class or module, or None for a built-in."""
    if isinstance(item, FunctionType):
        return item.__code__.co_filename
    if isinstance(item, ModuleSpec):
        return item.origin
    if isinstance(item, type):
        if item.__module__ not in sys.modules:
            return "<unknown>"
        item = sys.modules[item.__module__]
    if item.__name__ == "__main__":
        return "<notebook>"
    return vars(item).get("__file__") or next(iter(vars(item).get("__path__", ())), None)


def _resolve_reference(reference: Reference, namespace: dict[str, Any]) -> Any:
    """Return the object that `a.b.c` names, without the other members of `a`."""
    kind, (first, *attributes) = reference
    if kind == "text":
        return first
    if kind == "import":
        module = importlib.util.resolve_name(first, namespace.get("__package__"))
        return _resolve_import(module, attributes)
    value = namespace.get(first)  # None for a built-in.
    for attribute in attributes:
        if not isinstance(value, ModuleType | SimpleNamespace):
            break
        owner, value = value, getattr(value, attribute, None)
        # Library state, such as os.environ or mpl.colormaps, differs between processes.
        is_state = isinstance(value, Container) or not (callable(value) or inspect.ismodule(value))
        if is_state and isinstance(owner, ModuleType) and is_installed(_get_source_path(owner)):
            return owner
    return value


def _resolve_import(module: str, names: list[str]) -> Any:
    """Return what an import statement will bind, without importing a third-party package."""
    if module.startswith(TORCH_MODULES):
        spec = _find_spec(module)
        is_package = spec and spec.submodule_search_locations
        return [_find_spec(f"{module}.{name}") for name in names] if is_package else spec
    package = module.partition(".")[0]
    if package in sys.modules:
        path = _get_source_path(sys.modules[package])
    elif spec := _find_spec(package):
        path = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    else:
        return None
    if is_installed(path):
        return ModuleSpec(module, None)
    with suppress(ImportError):  # The function then fails too, if it reaches the statement.
        imported = importlib.__import__(module, fromlist=names or ["__name__"])
        return [getattr(imported, name, None) for name in names] or imported
    return None


_find_spec = functools.cache(importlib.util.find_spec)
