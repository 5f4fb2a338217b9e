from conclusions import check_conclusion
from planewise.datasets import load_published_table


def load_table2():
    return load_published_table("maps-table2").set_index(["dataset", "method"])["published"]


@check_conclusion("round-trip", "A round trip leaves few dimensions")
def test_round_trip_retains_under_half_of_dimensions(select):
    return select("maps-trip-claims", "share kept").between(0, 0.5).all()


@check_conclusion("round-trip", "As in the paper, DeepView retains the most")
def test_deepview_has_highest_round_trip_dimension(select):
    return select("maps-trip-claims", "lead of deepview").min() > 0


@check_conclusion("round-trip", "The neighbor count caps the estimate")
def test_estimate_rises_with_neighbor_count_and_stays_below_true_dimension(select):
    simulated = select("gaussian-cap", "simulated").sort_index()
    return simulated.diff().min() > 0 and simulated.max() < 95


@check_conclusion("round-trip", "The Marchenko–Pastur law predicts the estimate")
def test_law_predicts_simulation_and_published_estimate(select):
    errors = select("gaussian-cap", "simulated") - select("gaussian-cap", "predicted")
    predicted = select("gaussian-cap", "predicted", n_neighbors=120).item()
    return errors.abs().max() < 2 and abs(predicted - load_table2()["blobs100", "data"]) < 1


@check_conclusion("round-trip", "HAR's lies within the wide range that the paper cites")
def test_har_is_within_expected_range_and_mnist_is_above(select):
    ratios = select("maps-trip-claims", "ratio to expected dimension").droplevel("method")
    return ratios["blobs100"] < ratios["blobs30"] < ratios["har"] == 1 < ratios["mnist"]


@check_conclusion("round-trip", "Unspecified settings move the estimate")
def test_estimate_rises_with_epochs_and_embedding_scale(select):
    variants = select("causes", "round trip").sort_index()
    epochs = variants["mnist", "dbm"][["15 epochs", "none", "150 epochs"]]
    scales = variants["blobs10", "deepview"][["layout × 0.25", "none", "layout × 4"]]
    return epochs.diff().min() > 0.5 and scales.diff().min() > 0.5


@check_conclusion("round-trip", "Both effects exceed our differences from the paper")
def test_setting_effects_exceed_differences_from_paper(select):
    variants = select("causes", "round trip").groupby(["dataset", "method"])
    effects = (variants.max() - variants.min())[[("mnist", "dbm"), ("blobs10", "deepview")]]
    return effects.min() > (select("maps-table2", "dimension") - load_table2()).abs().max()


@check_conclusion("round-trip", "DeepView's surface passes closest to the samples")
def test_deepview_has_smallest_sample_distance(select):
    return select("maps-interpolation", "sample distance over deepview").min() >= 1


@check_conclusion("round-trip", "DeepView's advantage over DBM is slight")
def test_deepview_advantage_is_smaller_than_in_three_dimensions(select):
    metric = "sample distance over deepview"
    ratios_3d = select("maps-surfaces", metric, method="dbm-large")
    return select("maps-interpolation", metric, method="dbm").max() < 1.2 < ratios_3d.min()
