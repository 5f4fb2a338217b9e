import anndata
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from planewise.tables import FeatureSchema, align_rows, as_matrix, as_table
from planewise.validation import InputError

TABLE = pd.DataFrame(np.arange(12.0).reshape(4, 3), list("wxyz"), ["area", "mass", "width"])
LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.from_pandas, "anndata": anndata.AnnData}


@given(
    st.permutations(list(TABLE)), st.sampled_from(list(LIBRARIES)), st.sampled_from(list(LIBRARIES))
)
def test_columns_are_matched_by_name_in_any_order_and_library(order, fitted, given):
    columns = FeatureSchema.from_table(LIBRARIES[fitted](TABLE))
    assert np.array_equal(
        columns.to_matrix(LIBRARIES[given](TABLE[order].assign(extra=1.0))), TABLE
    )


def test_renamed_column_is_rejected():
    with pytest.raises(InputError, match=r"lacks the column 'area'.*closest is 'Area'"):
        FeatureSchema.from_table(TABLE).select_columns(TABLE.rename(columns={"area": "Area"}))


def test_array_is_matched_by_position_and_sample_becomes_row():
    columns = FeatureSchema.from_table(TABLE)
    assert list(columns.select_columns(TABLE.to_numpy())) == list(TABLE)
    for sample in (TABLE.iloc[1, ::-1], TABLE.to_numpy()[1]):
        assert columns.to_matrix(sample).tolist() == [[3, 4, 5]]
    with pytest.raises(InputError, match=r"shape \(2,\)"):
        columns.select_columns(TABLE.to_numpy()[:, :2])


@pytest.mark.parametrize(
    "X", [TABLE, TABLE.to_numpy(), pl.from_pandas(TABLE), sparse.csr_matrix(TABLE.to_numpy())]
)
def test_restore_type_returns_fitted_table_type(X):
    restored = FeatureSchema.from_table(X).restore_type(as_matrix(X))
    assert type(restored) is type(X)
    assert np.array_equal(as_matrix(restored), TABLE)


def test_oversized_sparse_matrix_is_rejected_before_densifying():
    with pytest.raises(InputError, match="20,000 rows x 50,000 columns"):
        as_table(sparse.csr_matrix((20_000, 50_000)))


@pytest.mark.parametrize("dtype", [float, int])
def test_masked_entries_become_nan(dtype):
    X = np.ma.masked_equal(np.array([[1, -9999], [3, 4]], dtype), -9999)
    assert np.array_equal(as_table(X), [[1, np.nan], [3, 4]], equal_nan=True)


def test_backed_sparse_anndata_is_read(tmp_path):
    anndata.AnnData(sparse.csr_matrix(TABLE.to_numpy())).write_h5ad(tmp_path / "table.h5ad")
    assert np.array_equal(as_table(anndata.read_h5ad(tmp_path / "table.h5ad", backed="r")), TABLE)


def test_align_rows_reorders_permuted_index_and_rejects_ambiguous_one():
    y = TABLE["area"]
    assert align_rows(y[::-1], TABLE).equals(y)
    assert align_rows(y[::-1].reset_index(drop=True), TABLE).tolist() == y.tolist()[::-1]
    for values, X in [
        (y.reset_index(drop=True)[::-1], TABLE.reset_index(drop=True)),
        (y[1:], TABLE[:-1]),
    ]:
        with pytest.raises(InputError, match=r"y.loc\[X.index\]"):
            align_rows(values, X)
