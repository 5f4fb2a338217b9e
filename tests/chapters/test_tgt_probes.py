"""Regression tests of the long probes at a small size, against values from release 0.2.0.

Each test has a control, such as another seed or setting, that falls outside the tolerance.
"""

import pandas as pd
import pytest

import planewise as pw
from definitions import load_definitions

# Longer training amplifies the rounding differences between processors.
PARAMETERS = {"lambdas": [0.0], "trials": 1, "vae_steps": 10}
TOLERANCE, TRAINING_TOLERANCE = 0.01, 0.02  # Without and with a trained network.
IRIS = pw.load_dataset("iris")


def get_column(records, name):
    return pd.DataFrame(records)[name].tolist()


def test_proxy_check_matches_release(monkeypatch):
    chapter = load_definitions("translations", **PARAMETERS)
    monkeypatch.setitem(
        chapter.run_proxy_check.__globals__,
        "train_autoencoder",
        lambda X, seed: chapter.train_autoencoder(X[:16], seed),
    )
    expected = pytest.approx([0.4973, 0.0101], abs=TRAINING_TOLERANCE)
    assert get_column(chapter.run_proxy_check(0), "share of x0")[:2] == expected
    assert get_column(chapter.run_proxy_check(1), "share of x0")[:2] != expected


def test_planted_shift_matches_release():
    chapter = load_definitions("translations", **PARAMETERS)
    expected = pytest.approx([0.9831, 0.7565, 0.9831], abs=TRAINING_TOLERANCE)
    assert get_column(chapter.run_planted_shift(IRIS, 0), "share") == expected
    penalized = load_definitions("translations", **PARAMETERS | {"lambdas": [50.0]})
    assert get_column(penalized.run_planted_shift(IRIS, 0), "share") != expected


def test_seed_rerun_matches_release():
    chapter = load_definitions("replication", **PARAMETERS)
    configuration = pw.load_dataset("glass"), "pca"
    expected = pytest.approx([0.9359, 0.922, 0.922, 0.822, 0.822], abs=TOLERANCE)
    assert get_column(chapter.run_with_seed(configuration, 1), "value") == expected
    assert get_column(chapter.run_with_seed(configuration, 0), "value") != expected


def test_plumb_protocol_matches_release():
    chapter = load_definitions("replication", **PARAMETERS)
    first, second = (
        chapter.summarize_curves(pd.DataFrame(chapter.run_plumb_protocol(IRIS, seed, "theirs")))
        for seed in range(2)
    )
    expected = pytest.approx([0.9103, 0.9303, 0.7758, -0.0145], abs=TRAINING_TOLERANCE)
    assert first.tolist() == expected
    assert second.tolist() != expected


def test_ablations_match_release():
    chapter = load_definitions("audit", **PARAMETERS)
    problem = chapter.make_problem(pw.load_dataset("seeds"), "pca", seed=0, vae_steps=0)
    scores = chapter.run_ablations(problem).groupby("size")["correctness"].agg(list)
    expected = [0.7162, 0.7162, 0.7162, 0.5253, 0.7147, 0.5868, 0.7162, 0.6909]
    assert scores["k = 1"] == pytest.approx(expected, abs=TOLERANCE)
    assert scores["largest k"] != pytest.approx(expected, abs=TOLERANCE)


def test_first_row_ablation_matches_release():
    run_with_first_row = load_definitions("audit", **PARAMETERS).run_with_first_row
    settings = run_with_first_row.__globals__["settings"] = {"seed": 0, "vae_steps": 0}
    expected = pytest.approx([0.4151, 0.5698, 0.8822], abs=TOLERANCE)
    assert get_column(run_with_first_row((IRIS, "pca")), "correctness") == expected
    settings["epsilon"] = 0.3
    assert get_column(run_with_first_row((IRIS, "pca")), "correctness") != expected


def test_vae_stability_matches_release():
    """The published solver's agreement is omitted: its float32 gradient is rounding noise."""
    expected = {
        "score": 0.9886,
        "score under sampling": 0.9746,
        "its deviation": 0.0075,
        "another draw": 1.0,
        "another VAE seed": 1.0,
    }
    chapter = load_definitions("solver", **PARAMETERS)
    actual = chapter.measure_vae_stability(IRIS)
    assert {name: actual[name] for name in expected} == pytest.approx(
        expected, abs=TRAINING_TOLERANCE
    )
    other = chapter.measure_vae_stability(pw.load_dataset("wine"))
    assert other["score"] != pytest.approx(expected["score"], abs=TRAINING_TOLERANCE)
