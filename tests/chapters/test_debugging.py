"""Label noise injection, and the rankings of the debugging chapter."""

import numpy as np
import pandas as pd
import pytest

import planewise as pw
from definitions import load_definitions


@pytest.fixture(scope="module")
def chapter():
    return load_definitions("debugging")


def test_inject_label_noise_changes_exactly_the_reported_samples(chapter):
    images, y_true = np.random.default_rng(0).random((1000, 1, 2, 2)), np.arange(1000) % 10
    labels, noise_kinds = chapter.inject_label_noise(images, y_true, 0)
    assert np.array_equal(labels != y_true, noise_kinds != "no")
    assert list(labels[noise_kinds == "systematic"]) == [9] * 25
    assert 35 <= np.sum(noise_kinds == "scattered") <= 40


def test_signed_depth_ranks_deepest_error_first_and_deepest_correct_sample_last(chapter):
    X = np.column_stack([np.linspace(-1, 1, 40), np.arange(40) % 5])
    y = (X[:, 0] > 0) ^ np.isin(np.arange(40), [2, 25, 30])
    decision_map = pw.decision_map(
        lambda inputs: np.eye(2)[1 * (inputs[:, 0] > 0)], X, y, "pca", 100
    )
    scores = pd.Series(chapter.compute_signed_depth(decision_map))
    assert list(scores.nlargest(3).index) == [2, 30, 25] and scores.idxmin() in (0, 39)

    noise_kinds = np.full(40, "no", object)
    noise_kinds[[2, 25, 30]] = "scattered", "scattered", "systematic"
    assert list(chapter.score_ranking(scores, noise_kinds)[0].values()) == [1, 1, 1]
    assert max(chapter.score_ranking(-scores, noise_kinds)[0].values()) < 0.1
