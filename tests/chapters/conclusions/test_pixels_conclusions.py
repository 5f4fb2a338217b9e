from conclusions import check_conclusion


def select_inverse_pairs(select, metric):
    return select("maps-filaments", metric).unstack("method")


@check_conclusion("pixels", "Every map is a surface")
def test_maps_have_dimension_near_two(select):
    return select("maps-pixels", "dimension").between(1.9, 2.5).all()


@check_conclusion("pixels", "the fewest on the two real data sets")
def test_real_data_have_fewest_dbm_pixels_of_dimension_two(select):
    shares = select("maps-pixels", "share at two", method="dbm-large").droplevel("method")
    return set(shares.nsmallest(2).index) == {"har", "mnist"}


@check_conclusion("discussion", "DBM's maps of HAR and MNIST miss our tolerance of 0.05")
def test_only_real_data_miss_tolerance_under_dbm(select):
    means = select("maps-pixels", "dimension", method="dbm-large").droplevel("method")
    return set(means.index[(means - 2).abs() > 0.05]) == {"har", "mnist"}


@check_conclusion("pixels", "DBM's surface bends more as it trains")
def test_dbm_dimension_rises_with_epochs(select):
    means = select("causes", "pixels", method="dbm").unstack("change")
    return ((means["15 epochs"] < means["none"]) & (means["none"] < means["150 epochs"])).all()


@check_conclusion("pixels", "DeepView's excess dimensions vanish under magnification")
def test_zoomed_windows_have_dimension_near_two(select):
    near_samples = select("maps-pixels", "near samples", method="deepview")
    return select("maps-zooms", "dimension").max() < 2.1 < 2.4 < near_samples.min()


@check_conclusion("pixels", "DeepView's filaments come largely from its own triangles")
def test_edges_predict_dark_pixels_better_with_triangles(select):
    leads = select_inverse_pairs(select, "lead of edges")
    return (leads["deepview"] > leads["deepview-kernel"].clip(lower=0)).all()


@check_conclusion("pixels", "Without them, the edges' advantage is gone")
def test_edges_have_no_mean_advantage_without_triangles(select):
    leads = select_inverse_pairs(select, "lead of edges").mean()
    return leads["deepview-kernel"] < 0.03 < 0.1 < leads["deepview"]


@check_conclusion("pixels", "the triangles also cause about half of DeepView's excess over 2")
def test_triangles_cause_half_of_excess_dimension(select):
    excess = select_inverse_pairs(select, "dimension").mean() - 2
    return 0.4 < excess["deepview-kernel"] / excess["deepview"] < 0.6


@check_conclusion("pixels", "DeepView's estimate depends on the classifier")
def test_dimension_range_over_classifiers_exceeds_tolerance_on_mnist(select):
    return select("maps-classifiers", "range over classifiers", dataset="mnist").item() > 0.1


@check_conclusion("pixels", "the forest's surface is the most curved")
def test_forest_has_highest_dimension_on_mnist(select):
    dimensions = select("maps-classifiers", "dimension", dataset="mnist")
    return dimensions.idxmax()[-1] == "forest" and dimensions.max() < 4


@check_conclusion("pixels", "So the estimator would detect an inverse that leaves the surface")
def test_only_linear_control_has_dimension_two(select):
    controls = select("maps-controls", "dimension").droplevel(["dataset", "method"])
    return controls["linear"] < 2.01 < 2.5 < controls.drop("linear").min()


@check_conclusion("pixels", "Controls and other estimators support the result")
def test_distance_estimators_separate_surfaces_from_data(select):
    estimates = [select("other-estimators", metric) for metric in ("twonn", "likelihood")]
    return all(
        each.drop("data", level="method").max() < 2.5 < 5 < each.xs("data", level="method").min()
        for each in estimates
    )
