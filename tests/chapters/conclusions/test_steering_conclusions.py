from conclusions import check_conclusion


def compute_means(values):
    return values.groupby("method").mean()


def select_hit_rates(select):
    return select("planted-zones", "found").unstack("method")


@check_conclusion("steering", "A family of maps covers more of the boundary")
def test_moved_and_pulled_families_cover_more_than_one_map(select):
    means = compute_means(select("boundary-reach", "boundary reached"))
    return means[["moved", "pulled"]].min() > means["one map"] + 0.1


@check_conclusion("steering", "Eight bent maps add little")
def test_bent_family_adds_under_five_points(select):
    means = compute_means(select("boundary-reach", "boundary reached"))
    return 0 <= means["bent"] - means["one map"] < 0.05


@check_conclusion("steering", "each steering parameter adds at most one intrinsic dimension")
def test_family_dimension_is_at_most_two_plus_parameter_count(select):
    dimension, count = (select("family-dimension", name) for name in ("dimension", "free amounts"))
    return (dimension < 2.1 + count).all()


@check_conclusion("steering", "Moving the samples finds hidden zones as well as steering")
def test_steering_never_leads_moved_samples_by_more_than_noise(select):
    rates = select_hit_rates(select)
    leads = rates["steered maps"] - rates["moved samples"]
    return leads.max() < 0.02 and leads.mean() < 0  # 0.02 is four of the 200 zones.


@check_conclusion("steering", "Steering far exceeds a single fine map")
def test_steering_finds_more_zones_than_one_map(select):
    means = select_hit_rates(select).mean()
    return means["steered maps"] > means["one fine map"] + 0.25


@check_conclusion("steering", "All searches miss most zones that are offset in many features")
def test_all_searches_miss_most_zones_with_dense_offsets(select):
    return select("planted-zones", "found", features=[3, 10]).max() < 0.5


@check_conclusion("steering", "Following an explanation usually changes the prediction")
def test_most_translated_samples_are_predicted_as_target(select):
    return compute_means(select("flips", "after", method=["pca", "guided"])).min() > 0.75
