import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from planewise import InputError
from planewise.features import TableEncoder, scale_min_max


@given(st.integers(0, 999), st.sampled_from([1e-8, 1, 1e8]))
def test_decode_inverts_encode_with_dtypes_and_missing_values(seed, scale):
    rng = np.random.default_rng(seed)
    columns = {
        "a": rng.normal(size=60) * scale,
        "text": rng.choice(np.array(["x", "y", None]), 60),
        "same": -2.0,
        "long": np.exp(3 * rng.normal(size=60)),
        "missing": np.where(rng.random(60) < 0.2, np.nan, rng.random(60)),
        "code": rng.choice([1, 2, 7], 60).astype(np.int8),
        "count": pd.array(rng.choice(np.array([1, 2, None]), 60), "Int64"),
        "flag": rng.random(60) < 0.5,
        "category": pd.Categorical(rng.choice([3, 1], 60), [3, 2, 1], ordered=True),
        "day": pd.to_datetime(rng.choice(["2020-01-01", "2021-05-05"], 60)),
    }
    table = pd.DataFrame(columns)
    encoder = pickle.loads(pickle.dumps(TableEncoder.from_table(table)))
    features = encoder.encode(table)
    assert features.min() == 0 and features.max() == 1
    pd.testing.assert_frame_equal(encoder.decode(features), table, atol=1e-9 * scale)


def test_missing_value_is_imputed_with_median_of_all_rows():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(np.tile([10, 25], 1000)), rng.random(2000)])
    X[[4, 7], 0] = np.nan
    assert TableEncoder.from_table(X).to_numeric(X).loc[4, "x0"] == np.nanmedian(X[:, 0])
    assert abs(np.nanmedian(X[::2, 0]) - np.nanmedian(X[:, 0])) > 3


def test_ordinary_columns_are_min_max_scaled():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(5, 1, 500), rng.random(500), rng.integers(5, size=500)])
    assert np.array_equal(TableEncoder.from_table(X).encode(X), scale_min_max(X))


def test_integer_array_decodes_to_integers_within_its_range():
    X = np.random.default_rng(0).integers(256, size=(50, 200)).astype(np.uint8)
    encoder = TableEncoder.from_table(X)
    decoded = encoder.decode(np.repeat([[-9.0], [0.5], [9.0]], 200, axis=1))
    assert decoded.dtype == np.uint8 and (decoded[0] == 0).all() and (decoded[2] == 255).all()
    assert np.abs(decoded[1] - (X.min(axis=0) / 2 + X.max(axis=0) / 2)).max() <= 0.5
    assert np.array_equal(encoder.decode(encoder.encode(X)), X)


def test_many_float_columns_of_counts_are_not_rounded():
    X = np.random.default_rng(0).integers(2, size=(50, 200)).astype(float)
    assert np.allclose(TableEncoder.from_table(X).decode(np.full((1, 200), 0.2)), 0.2)
    assert not TableEncoder.from_table(X[:, :20]).decode(np.full((1, 20), 0.2)).any()


def test_image_values_share_one_scale():
    X = np.random.default_rng(0).random((50, 2, 2)) * [[1, 0.01], [0.5, 1]]
    expected = (X.reshape(50, 4) - X.min()) / np.ptp(X)
    assert np.allclose(TableEncoder.from_table(X).encode(X), expected)
    assert not np.allclose(TableEncoder.from_table(X, "minmax").encode(X), expected)


def test_oversized_one_hot_encoding_is_rejected():
    column = pd.Categorical.from_codes(np.arange(200_000) % 1000, np.arange(1000))
    table = pd.DataFrame(dict.fromkeys("abcdefghij", column))
    with pytest.raises(InputError, match=r"200,000 rows and 10,000 levels.*at most 25,000 rows"):
        TableEncoder.from_table(table)
    with pytest.raises(InputError, match="250,000,000"):
        TableEncoder.from_table(table[:1000]).to_numeric(table)


def test_encoder_accepts_object_array_with_text():
    X = np.array([[0.5, "oak"], [1.5, "elm"], [2.0, "oak"]], object)
    encoder = TableEncoder.from_table(X)
    assert encoder.names == ["x0", "x1 = oak", "x1 = elm"]
    assert np.array_equal(encoder.decode(encoder.encode(X)), X)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"a": [1, np.inf]}), "row 1, column 'a'"),
        (pd.DataFrame({"id": np.arange(1001).astype(str)}), "'id' has 1,001"),
        (np.arange(5), r"shape \(5,\)"),
    ],
)
def test_encoder_rejects_invalid_table(X, message):
    with pytest.raises(InputError, match=message):
        TableEncoder.from_table(X)
