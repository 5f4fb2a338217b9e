import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from planewise.outliers import compute_inlier_range, is_outlier


@given(st.integers(0, 10**6), st.integers(20, 3000), st.sampled_from([-999, 99999]))
def test_sentinel_is_detected_and_excluded_from_range(seed, sample_count, sentinel):
    X = np.random.default_rng(seed).normal([0, 15, 3], [1, 3, 0.01], (sample_count, 3))
    X[1, 0] = np.nan
    with_sentinel = np.vstack([X, np.full(3, sentinel)])
    assert not is_outlier(X).any()
    assert is_outlier(with_sentinel).sum() == is_outlier(with_sentinel)[-1].sum() == 3
    assert np.array_equal(
        compute_inlier_range(with_sentinel), [np.nanmin(X, axis=0), np.nanmax(X, axis=0)]
    )


def test_rare_flag_or_count_is_not_outlier():
    counts = np.zeros((200, 1))
    counts[:3, 0] = [1, 2, 500]
    assert not is_outlier(counts).any()
