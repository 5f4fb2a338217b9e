"""The default k, insufficient pairs, groups against the rest, and an AnnData's layers."""

import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy import sparse

import planewise as pw

GROUPS = np.repeat(["a", "b", "c"], [40, 60, 80])
GENES = [f"g{index}" for index in range(60)]


@pytest.fixture(scope="module")
def table():
    """Each group has 18 markers, of which the first is the strongest."""
    X = np.random.default_rng(0).normal(size=(len(GROUPS), len(GENES)))
    for index, group in enumerate("abc"):
        X[group == GROUPS, 20 * index : 20 * index + 18] += [9] + [3] * 17
    return pd.DataFrame(X, columns=GENES)


@pytest.fixture(scope="module")
def projection(table):
    return pw.fit_projection("pca", table)


@pytest.fixture(scope="module")
def explanation(table, projection):
    return pw.explain_groups(table, projection, GROUPS)


@pytest.fixture(scope="module")
def insufficient(table, projection):
    return pw.explain_groups(table, projection, GROUPS, k=2)


@pytest.fixture
def adata(table, projection):
    data = anndata.AnnData(sparse.csr_matrix(2 * table), var=pd.DataFrame(index=GENES))
    data.obs["type"], data.obsm["X_pca"] = GROUPS, projection.embedding
    data.raw = data.copy()
    data.layers["counts"], data.X = 3 * table.to_numpy(), table.to_numpy()
    return data


def test_default_k_depends_on_number_of_free_features(table, projection, explanation, insufficient):
    assert explanation.k == "auto" and explanation.pairs["explained"].all()
    assert not insufficient.pairs["explained"].any()
    assert pw.explain_groups(table, projection, GROUPS, frozen=GENES[:10]).k == 3
    custom = pw.explain_groups(table, projection, GROUPS, solver=lambda p, k: p.mean_difference(k))
    assert custom.k == 3


def test_insufficient_pair_shows_its_best_features(explanation, insufficient):
    feature = insufficient.get_changes("a", "b")["feature"].iloc[0]
    for text in (insufficient.sentence("a", "b"), insufficient.table()["explanation"][0]):
        assert "not explained" in text and f"insufficient: {feature} " in text
    ax = insufficient.plot("a", "b").axes[0]
    assert len(ax.patches) == 2 and "insufficient" in ax.get_xlabel()
    assert "insufficient" not in explanation.sentence("a", "b") + explanation.table().to_csv()
    plt.close("all")


def test_compare_to_rest_averages_translations_over_other_samples(table, explanation):
    result = explanation.compare_to_rest("a", n_features=5).set_index("feature")
    amounts = (60 * explanation.between("b", "a") + 80 * explanation.between("c", "a")) / 140
    differences = table[GROUPS == "a"].mean() - table[GROUPS != "a"].mean()
    assert len(result) == 5 and set(result.index) <= set(GENES[:18])
    assert result["amount"].to_numpy() == pytest.approx(amounts[result.index])
    assert result["difference"].to_numpy() == pytest.approx(differences[result.index])
    assert explanation.compare_to_rest(n_features=1)["group"].tolist() == ["a", "b", "c"]
    with pytest.raises(pw.InputError, match="group"):
        explanation.compare_to_rest("d")


def test_overview_marks_insufficient_groups(explanation, insufficient):
    for result, is_sufficient in ((explanation, True), (insufficient, False)):
        ax = result.plot_overview(n_features=2).axes[0]
        ax.figure.canvas.draw()
        dots, crosses = (len(points.get_offsets()) for points in ax.collections)
        assert (dots > 0, crosses == 0) == (is_sufficient, is_sufficient)
        assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "b", "c"]
    plt.close("all")


def test_overview_of_identical_groups_is_empty():
    X = np.tile(np.random.default_rng(0).normal(size=(30, 3)), (2, 1))
    result = pw.explain_groups(X, pw.fit_projection("pca", X), np.arange(60) // 30)
    assert result.compare_to_rest().empty and not result.plot_overview().axes[0].get_yticks().size
    plt.close("all")


@pytest.mark.parametrize(("options", "factor"), [({"layer": "counts"}, 3), ({"use_raw": True}, 2)])
def test_layer_and_raw_are_read_by_explanation_and_its_methods(adata, table, options, factor):
    if "use_raw" in options:
        adata = adata[:, :10].copy()  # `raw` keeps all genes.
    result = pw.explain_groups(adata, "pca", "type", k=1, **options)
    assert result.means.to_numpy() == pytest.approx(factor * table.groupby(GROUPS).mean())
    assert result.transform(adata) == pytest.approx(result.embedding)
    expected = factor * table + result.between("a", "b")
    assert result.apply(adata, "a", "b").to_df().to_numpy() == pytest.approx(expected)
    assert np.array_equal(adata.X[:, :10], table.iloc[:, :10])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"layer": "count"}, "'counts'"), ({"layer": "counts", "use_raw": True}, "layer=None")],
)
def test_invalid_layer_raises_input_error(adata, options, message):
    with pytest.raises(pw.InputError, match=message):
        pw.explain_groups(adata, "pca", "type", **options)


def test_use_raw_requires_anndata_with_raw(adata, table):
    with pytest.raises(pw.InputError, match="require an AnnData"):
        pw.explain_groups(table, adata.obsm["X_pca"], GROUPS, use_raw=True)
    del adata.raw
    with pytest.raises(pw.InputError, match="`raw` is set"):
        pw.explain_groups(adata, "pca", "type", use_raw=True)
