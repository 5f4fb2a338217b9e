import pytest

from planewise.validation import InputError, format_suggestion, validate_choice

OPTIONS = ["tsvd", "seed", "isomap"]


@pytest.mark.parametrize("value", ["tsne", "k", "", 3])
def test_name_unlike_any_option_gets_the_list_and_no_guess(value):
    assert format_suggestion(value, OPTIONS) == " Choose from: tsvd, seed, isomap."
    with pytest.raises(InputError, match=rf"^Unknown name {value!r}\. Choose from: tsvd, seed"):
        validate_choice("name", value, OPTIONS)


@pytest.mark.parametrize("value", ["isomp", "ISOMAP", "iso-map"])
def test_misspelled_name_gets_the_closest_option(value):
    with pytest.raises(InputError, match=r"closest is 'isomap'\. Choose from"):
        validate_choice("name", value, OPTIONS)
