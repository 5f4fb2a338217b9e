import pytest

from planewise.book.chapters import get_chapter_paths, get_declared_parameters
from planewise.book.environment import get_profile
from planewise.book.markup import get_display_name
from planewise.book.parameters import describe_ignored_entries, load_function, resolve_parameters
from planewise.validation import InputError

DEFAULTS = {
    "datasets": ["mnist"],
    "methods": ["dbm"],
    "n_neighbors": 120,
    "threshold": 0.95,
    "rates": [0.5],
    "flag": True,
    "table": "",
}


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("n_neighbors", "60", 60),
        ("n_neighbors", 60.0, 60),
        ("n_neighbors", "060", 60),
        ("rates", "[010, 0.5]", [10.0, 0.5]),
        ("threshold", "1e-3", 0.001),
        ("flag", "false", False),
        ("rates", "[1, 2]", [1.0, 2.0]),
        ("rates", 1, [1.0]),
        ("datasets", "Iris, wine", ["iris", "wine"]),
        ("datasets", ["My table.csv:Kind"], ["My table.csv:Kind"]),
        ("methods", "[dbm, mine:Smooth]", ["dbm", "mine:Smooth"]),
        ("methods", "dbm, A = mine:f(a=1, b=2)", ["dbm", "A = mine:f(a=1, b=2)"]),
        ("table", "run #2.csv", "run #2.csv"),
    ],
)
def test_values_are_converted_to_the_default_type(name, given, expected):
    assert repr(resolve_parameters({name: given}, DEFAULTS)) == repr({name: expected})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"n_neighbours": 60}, "'n_neighbours'.*closest is 'n_neighbors'"),
        ({"n_neighbors": "many"}, "n_neighbors.*many"),
        ({"n_neighbors": 60.5}, "n_neighbors.*60.5"),
        ({"n_neighbors": True}, "n_neighbors.*True"),
        ({"n_neighbors": "1:30"}, "n_neighbors.*1:30"),
        ({"threshold": 95}, "threshold.*95"),
        ({"datasets": ["minst"]}, "'minst'.*closest is 'mnist'"),
        ({"datasets": []}, "datasets"),
        ({"methods": ["isomap"]}, "'isomap'"),
        ({"rates": "[1,"}, "rates"),
    ],
)
def test_error_names_the_invalid_parameter(given, message):
    with pytest.raises(InputError, match=message):
        resolve_parameters(given, DEFAULTS)


def test_book_render_skips_and_reports_unusable_entries():
    given = {"k": 2, "methods": ["isomap"], "datasets": ["housing", "iris"]}
    assert resolve_parameters(given, DEFAULTS, other_names={"k"}) == {
        "methods": ["dbm"],
        "datasets": ["iris"],
    }
    assert describe_ignored_entries(given, DEFAULTS) == [
        "This chapter cannot use the methods isomap, so it uses its defaults.",
        "This chapter cannot use the datasets housing.",
    ]
    with pytest.raises(InputError, match="isomp"):
        resolve_parameters({"methods": ["isomp"]}, DEFAULTS, other_names={"k"})


def test_misspelled_profile_is_rejected(monkeypatch):
    monkeypatch.setenv("QUARTO_PROFILE", "papre")
    with pytest.raises(InputError, match="closest is 'paper'"):
        get_profile()


@pytest.mark.parametrize("chapter", get_chapter_paths())
def test_declared_defaults_are_valid(chapter):
    defaults = get_declared_parameters(chapter)
    assert resolve_parameters(defaults, defaults) == defaults


def test_function_reference_has_settings_and_display_name():
    reference = "Wrap, k=3 = textwrap:wrap(width=3, initial_indent='=')"
    assert load_function(reference)("ab cd") == ["=ab", "cd"]
    assert get_display_name(reference) == "Wrap, k=3"
    assert get_display_name("textwrap:wrap(width=3)") == "textwrap:wrap(width=3)"


@pytest.mark.parametrize("settings", ["(3)", "(prefx='a')", "(prefix=print(1))", "(prefix=)"])
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(InputError, match="keyword arguments"):
        load_function(f"textwrap:indent{settings}")
