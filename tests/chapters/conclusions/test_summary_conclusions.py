"""The conclusions of the front page and of the discussion."""

from conclusions import check_conclusion

MANIFOLD_METHODS = ["isomap", "lle"]


@check_conclusion("discussion", "A decision map is one section through the classifier")
def test_maps_of_inputs_and_hidden_layers_have_dimension_two(select):
    dimensions = [*select("maps-pixels", "dimension"), *select("hidden-maps", "twonn")]
    return all(round(dimension) == 2 for dimension in dimensions)


@check_conclusion("discussion", "A low score does not show that no explanation exists")
def test_mean_difference_succeeds_where_the_solver_fails(select):
    solver, baseline = (
        select("tgt-audit", name, method=MANIFOLD_METHODS).groupby("method").mean()
        for name in ("published solver", "mean difference")
    )
    return solver.max() < 0.7 and baseline.min() >= 0.8


@check_conclusion("discussion", "it finds wrong labels about as well as sorting by loss does")
def test_map_and_loss_differ_little(select):
    precision = select("debugging", "average precision").groupby("method").mean()
    return abs(precision["map"] - precision["loss"]) < 0.05 < precision["map"]


@check_conclusion("index", "The estimator of intrinsic dimension is capped.")
def test_law_predicts_the_estimate_of_100_dimensions(select):
    estimate = select("maps-table2", "dimension", dataset="blobs100", method="data").mean()
    return abs(select("gaussian-cap", "predicted", n_neighbors=120).mean() - estimate) < 2


@check_conclusion("index", "The filaments in DeepView's maps are largely an artifact.")
def test_edges_predict_filaments_better_with_the_triangles(select):
    lead = select("maps-filaments", "lead of edges").groupby("method").mean()
    return lead["deepview"] > max(0.1, 2 * lead["deepview-kernel"])


@check_conclusion("index", "a published map is a weak measure of uncertainty.")
def test_published_maps_have_lower_margin_rank_than_guided_map(select):
    published = select("trust", "margin rank", method=["dbm", "sdbm", "deepview"])
    return published.max() < 0.8 and select("trust", "margin rank", method="guided").min() > 0.95


@check_conclusion("index", "A search adds little to a multiple of the mean difference.")
def test_solver_leads_scaled_mean_difference_by_under_five_points(select):
    scores = select("tgt-frontier", "score").groupby("solver").mean()
    return 0 < scores["default solver"] - scores["scaled mean difference"] < 0.05
