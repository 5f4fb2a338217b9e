"""Cache keys change with every edit that can change a result, and with no other."""

import functools
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import planewise as pw
from planewise.book.environment import get_dependency_versions
from planewise.book.hashing import hash_groups, normalize_source
from planewise.datasets import PUBLISHED_TABLE_PATHS, load_published_table
from planewise.paths import PACKAGE_ROOT
from toybook import ToyBook

SOURCE = '''
from planewise.parallel import map_in_threads

FACTOR = 2

def _double(x):
    return FACTOR * x

def _negate(x):
    return -x

def _count_down(n):
    return _count_down(n - 1) if n else 0

class Model:
    """Docstring of the class."""

    def predict(self, x):
        return self._shift(x)

    def _shift(self, x):
        return x + 1

    def plot(self):
        return "red"

def f(a, b=3):
    """Docstring of the function."""
    total = a - b  # comment
    other = a + b
    if total < 0:
        raise ValueError(f"total is negative: {total}")
    try:
        parts = map_in_threads(lambda x: x * total + other, [1, 2], "Progress")
    except KeyError as error:
        raise RuntimeError(f"failed: {error}") from error
    return _double(parts[0]) - _negate(Model().predict(total)) + _count_down(2)
'''


def hash_value(value):
    return hash_groups([[value]])[0]


def hash_source(source, path="<notebook>", **namespace):
    namespace["__name__"] = "planewise.paths" if path != "<notebook>" else "__main__"
    exec(compile(source, str(path), "exec"), namespace)
    return hash_value(namespace["f"])


def is_key_changed(old, new):
    """Return whether an edit changes the key of the live function, and that of its module."""
    assert old in SOURCE
    path, sources = PACKAGE_ROOT / "example.py", (SOURCE, SOURCE.replace(old, new))
    live = {hash_source(source, path) for source in sources}
    static = {normalize_source(source.encode(), path, False).digest for source in sources}
    return len(live) == 2, len(static) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# comment", "# another\n\n    # comment"),
        ("Docstring of", "Summary of"),
        ('    """Docstring of the function."""\n', ""),
        ("total", "z"),
        ("other", "z"),
        ('f"total is negative: {total}"', 'f"{a!r} is less than {b:.1f}" + str(FACTOR)'),
        ('f"failed: {error}"', '"failed"'),
        ('"Progress"', 'f"Step {a}"'),
        ("_double", "_scale"),
        ("_count_down", "_recurse"),
        ("= a + b", "= (\n        a\n        + b\n    )"),
    ],
)
def test_key_ignores_comments_messages_labels_and_renames(old, new):
    assert is_key_changed(old, new) == (False, False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("FACTOR = 2", "FACTOR = 2.0"),
        ("b=3", "b=4"),
        ("f(a, b=3)", "f(b, a=3)"),
        ("x * total + other", "x * other + total"),
        ("total < 0", "total <= 0"),
        ("raise ValueError", "raise KeyError"),
        ("except KeyError", "except IndexError"),
        ("[1, 2]", "[2, 1]"),
        ("_double(parts[0]) - _negate(", "_negate(parts[0]) - _double("),
        ("x + 1", "x + 2"),
        ("if n else 0", "if n else 1"),
    ],
)
def test_key_changes_with_behavior(old, new):
    assert is_key_changed(old, new) == (True, True)


def test_drawing_method_counts_only_if_called():
    assert not is_key_changed('"red"', '"blue"')[0]
    drawing = SOURCE.replace("predict(total)", "plot()")
    path = PACKAGE_ROOT / "example.py"
    assert hash_source(drawing, path) != hash_source(drawing.replace("red", "blue"), path)


@pytest.mark.parametrize(
    "template",
    [
        "def g(): raise OSError('{}')\ndef f():\n try: g()\n except OSError as e: return str(e)",
        "def g(x={}): return [x for _ in 'a']\ndef f(): return g()",
        "class C:\n def _g(self): return {}\ndef f(): return getattr(C(), '_' + 'g')()",
        "make = lambda x: lambda: x\nf = [make({}), make(0)]",
        "def MeanError(x): return x\ndef f(): return MeanError({})",
        "limit = {}\ndef f(table): return table.query('a > @limit')",
        "def f(x): assert x > {}, 'message'",
        "def validate_x(name): return name\ndef f(): return validate_x('{}')",
        "import functools as t\ndef g(by): pass\nf = t.update_wrapper(t.partial(g, by={}), g)",
        "import numpy as np\nf = np.ma.masked_equal([1, 2], {})",
    ],
)
def test_key_follows_indirect_inputs(template):
    assert hash_source(template.format(1)) != hash_source(template.format(2))


def test_key_follows_state_of_a_wrapping_object():
    class Scaled:
        def __init__(self, factor):
            functools.update_wrapper(self, abs)
            self.factor = factor

    assert hash_value(Scaled(2)) == hash_value(Scaled(2)) != hash_value(Scaled(3))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(VALUES, VALUES)
def test_values_share_a_key_only_if_equal(first, second):
    assert (hash_value(first) == hash_value(second)) == (repr(first) == repr(second))
    assert hash_value(first) == hash_value(eval(repr(first), {"inf": np.inf}))


@given(st.lists(st.tuples(*[st.sampled_from("uvw")] * 3), min_size=1, max_size=5), st.data())
def test_permuted_local_names_share_a_key(statements, data):
    body = "; ".join(f"{a} = {b} - {c}" for a, b, c in statements)
    source = f"def f():\n u, v, w = 1, 2, 4; {body}; g = lambda: u - v; return g() * w"
    head, tail = source.split("\n")
    permutation = str.maketrans("uvw", "".join(data.draw(st.permutations("uvw"))))
    renamed = f"{head}\n{tail.translate(permutation)}".replace("retvrn", "return")
    assert hash_source(renamed.replace("retwrn", "return")) == hash_source(source)
    assert hash_source(source.replace("g() * w", "g() * u")) != hash_source(source)


def test_key_covers_only_the_parameters_that_are_read():
    def hash_with(**values):
        return hash_source("def f(): return params.k", params=SimpleNamespace(**values))

    assert hash_with(k=1, seed=0) == hash_with(k=1, seed=1) != hash_with(k=2, seed=0)


def test_key_follows_named_files_only_where_they_can_be_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PUBLISHED_TABLE_PATHS, "mine", tmp_path / "mine.csv")
    keys = []
    for content in ("1", "2"):
        (tmp_path / "mine.csv").write_text(content)
        readers = [lambda: open("mine.csv"), lambda: load_published_table("mine")]  # noqa: SIM115
        keys.append([*map(hash_value, readers), hash_value(lambda: pw.load_dataset("iris"))])
    assert [old != new for old, new in zip(*keys, strict=True)] == [True, True, False]


def test_key_has_versions_of_used_packages_only():
    names = {entry.split()[0].lower() for entry in get_dependency_versions("sklearn")}
    assert {"scikit-learn", "scipy", "numpy"} <= names and "pytest" not in names


PRINT_KEYS = """
import sys
import planewise as pw
from planewise.book.hashing import hash_groups

def print_keys():
    print(*hash_groups([[pw.decision_map, pw.explain_groups, pw.local_dimension, pw.load_dataset]]))

print_keys()
"""


@pytest.mark.slow
def test_library_key_survives_another_directory_package_and_drawing_code(tmp_path):
    def get_key(book, code=""):
        result = book.run_command(sys.executable, "-c", code + PRINT_KEYS)
        assert result.returncode == 0, result.stderr
        return result.stdout

    first, second = ToyBook(tmp_path / "first"), ToyBook(tmp_path / "second")
    package = second.package.parent / "unrelated-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: unrelated\nVersion: 1.0\n")
    for path in (second.package / "plotting").glob("*.py"):
        path.write_text(re.sub(r"(?m)^( +)(ax\.\w+\()", r"\1ax.clear(); \2", path.read_text()))
    second.edit_file("validation.py", "must be", "has to be")
    for path in (second.package / "networks").glob("*.py"):
        path.write_text("# Comment\n" + path.read_text().replace('label="', 'label="New '))
    expected = get_key(first)
    assert get_key(second) == expected
    with (second.package / "networks" / "training.py").open("a") as file:
        file.write("\nimport torch; torch.manual_seed(1)\n")
    assert get_key(second) != expected


IMPORT_AND_PATCH = """
print("torch" in sys.modules)
import matplotlib, seaborn
from planewise.networks import decoders, training
matplotlib.use("agg")
iris = pw.load_dataset("iris")
model = pw.fit_classifier("tree", iris.X, iris.y)
pw.decision_map(model, iris.X, iris.y, "pca", resolution=20).plot()
print_keys()
training.show_progress = None
print_keys()
"""


def test_library_key_ignores_imports_and_earlier_work_but_not_a_patch():
    output = subprocess.check_output(
        [sys.executable, "-c", PRINT_KEYS + IMPORT_AND_PATCH], text=True
    )
    initial, has_torch, after_work, after_patch = output.split()
    assert has_torch == "False" and initial == after_work != after_patch
