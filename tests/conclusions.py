"""A decorator that turns a predicate on recorded values into the test of a written conclusion."""

import functools

import numpy as np

from planewise.book.chapters import read_chapter_source
from planewise.book.record import select_values
from planewise.book.scoreboard import KEY_COLUMNS, load_recorded_measures

#: Controls. A predicate that holds under all of them does not depend on the results.
CORRUPTIONS = [
    np.negative,
    np.zeros_like,
    lambda values: 100 * values + 100,
    np.random.default_rng(0).permutation,
]


@functools.cache
def load_measures_by_seed():
    """Return the recorded rows of each seed, with those of the probes, which have one seed."""
    rows = load_recorded_measures()
    is_probe = rows.groupby(KEY_COLUMNS)["seed"].transform("nunique") == 1
    return {seed: rows[is_probe | (rows["seed"] == seed)] for seed in rows["seed"].unique()}


def make_selector(measures, corrupt=None):
    def select(source, metric, **keys):
        rows = measures[measures["source"] == source]
        if corrupt:
            rows = rows.assign(value=corrupt(rows["value"].to_numpy(float)))
        values = select_values(rows, source, metric, **keys)
        assert len(values), f"The recording has no {metric!r} in {source!r} with {keys}."
        return values.droplevel("seed")

    return select


def check_conclusion(chapter, text):
    """Assert that `chapter` says `text`, and that `predicate(select)` holds for each recorded seed.

    `select` takes the arguments of `select_recorded`, and returns one seed's values.
    """

    def make_test(predicate):
        def test():
            assert text in " ".join(read_chapter_source(chapter).split())
            by_seed = load_measures_by_seed()
            assert [seed for seed in by_seed if not predicate(make_selector(by_seed[seed]))] == []
            assert not all(predicate(make_selector(by_seed[0], each)) for each in CORRUPTIONS)

        return test

    return make_test
