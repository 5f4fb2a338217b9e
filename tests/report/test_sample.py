"""Sampling, folds, feature selection and outlier clipping."""

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import SelectKBest

from birds import make_bird_table
from planewise.report.sample import EXAMPLE_PATH
from planewise.validation import InputError


@pytest.mark.parametrize("label", ["", "island"])
def test_sample_keeps_rare_group(label, load_sample):
    table = make_bird_table(50_000)
    table.loc[:7, "kind"] = "rare"
    sample = load_sample(table, label=label, groups="kind", n_samples=500)
    assert len(sample.data.X) == 500 and (sample.groups == "rare").sum() == 8


def test_exclusions_are_listed_first_and_missing_values_counted_once(load_sample, chapter):
    table = make_bird_table(3000).assign(g=np.arange(3000) % 13)
    table.loc[:4, "kind"] = "rare"
    table.loc[::10, "mass"] = np.nan
    sample = load_sample(table, groups="g", n_samples=400)
    assert (sample.data.y == "rare").sum() == 5
    top, rest = chapter.report_text.describe_table(sample).data.split("Numeric features")
    for part in ("gave 3,000 rows", "2,600 rows left out", "planet", "group left out"):
        assert part in top
    sampled_count = sample.data.X["mass"].isna().sum()
    assert "300 missing cells" in rest and f" {sampled_count} missing" not in rest


@pytest.mark.parametrize("value", ["x", 1])
def test_column_of_one_value_and_missing_is_a_feature(value, run_evaluation, chapter):
    table = make_bird_table()[["kind", "mass"]].replace("c", "b")
    flags = pd.Series(value, table.index).where(table["kind"] == "a")
    result = run_evaluation(table.assign(ringed=flags))
    encoded, scaler, _ = chapter.encode_features(result.sample.data.X)
    assert result.held_out.accuracy == 1 and np.isfinite(scaler(encoded.to_numpy())).all()


def test_duplicate_rows_share_a_fold(load_sample):
    folds = load_sample(pd.concat([make_bird_table(120)] * 2)).folds.to_numpy()
    assert np.array_equal(folds[:120], folds[120:]) and np.bincount(folds).tolist() == [60] * 4


def test_rows_without_coordinates_are_logged(load_sample):
    sample = load_sample(
        make_bird_table().assign(u=[np.nan] * 3 + [1.5] * 237), coordinates=["u", "mass"]
    )
    assert sample.coordinates.shape == (237, 2) and "rows 2–4" in set(sample.data.left_out["which"])


def test_sentinel_row_changes_no_feature_or_fold(load_sample):
    seeds = pd.read_csv(EXAMPLE_PATH)
    expected = load_sample(seeds, label="variety")
    seeds.loc[len(seeds)] = [-999] * 7 + ["Kama"]
    sample = load_sample(seeds, label="variety")
    assert sample.data.left_out["which"].tolist() == ["row 212"]
    pd.testing.assert_frame_equal(sample.data.X, expected.data.X)
    pd.testing.assert_series_equal(sample.folds, expected.folds)


def test_keep_values_keeps_class_named_na(load_sample):
    sample = load_sample(make_bird_table().replace("c", "NA"), keep_values=["NA"])
    assert set(sample.data.y) == {"a", "b", "NA"}


def test_outliers_typical_of_a_rare_class_are_not_clipped(load_sample):
    table = make_bird_table(400)
    table.loc[:11, "kind"] = "giant"
    table.loc[:11, "length"] += 1000
    assert (load_sample(table).data.X["length"] > 1000).sum() == 12


def make_wide_table(noise_count, marker_count):
    rng = np.random.default_rng(0)
    kind = np.arange(300) % 3
    markers = rng.lognormal(kind[:, None], 1, (300, marker_count))
    parts = [
        pd.DataFrame(rng.random((300, noise_count))).add_prefix("noise "),
        pd.DataFrame(markers).add_prefix("marker "),
    ]
    return pd.concat(parts, axis=1).round(4).assign(kind=kind)


@pytest.mark.parametrize("options", [{}, {"label": "", "drop": ["kind"]}])
def test_feature_selection_keeps_markers(options, load_sample):
    X = load_sample(make_wide_table(1300, 20), **options).data.X
    assert X.shape[1] == 1000 and X.columns.str.startswith("marker").sum() == 20


def test_feature_selection_does_not_leak_labels(run_evaluation):
    table = make_wide_table(3000, 0)
    assert run_evaluation(table).held_out.level == 0
    leaked = SelectKBest(k=1000).fit(table.drop(columns="kind"), table["kind"])
    assert run_evaluation(table[[*leaked.get_feature_names_out(), "kind"]]).held_out.level == 2


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"label": "mass"}, "240 different values"),
        ({"groups": "mass"}, "240 different values"),
        ({"label": "planet"}, "2 to 80 classes"),
        ({"frozen": ["wnig"]}, "'wnig'.*wing"),
        ({"model": "forrest"}, "'forrest'.*forest"),
        ({"projection": "t-sne"}, "'t-sne'.*tsne"),
        ({"columns": ["mass", "planet"]}, "two features"),
        ({"coordinates": ["mass", "island"]}, "'island'"),
        ({"coordinates": ["mass", "kind"]}, "is the label"),
        ({"n_samples": 10**6}, "at most 50,000"),
    ],
)
def test_read_sample_rejects_invalid_options(load_sample, parameters, message):
    with pytest.raises(InputError, match=message):
        load_sample(make_bird_table(), **parameters)
