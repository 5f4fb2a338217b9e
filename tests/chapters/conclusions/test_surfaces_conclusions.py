from conclusions import check_conclusion

NETWORKS = ["dbm-large", "sdbm"]


@check_conclusion("surfaces", "Every map is a surface, and DeepView's is the most curved")
def test_maps_have_dimension_near_two_and_deepview_has_highest_curvature(select):
    curvature = select("maps-surfaces", "crumpling over deepview", method=NETWORKS)
    return select("maps-surfaces", "highest dimension").max() < 2.5 and curvature.max() < 1


@check_conclusion("surfaces", "DBM and SDBM are smoother and pass farther from the samples")
def test_deepview_has_smallest_sample_distance(select):
    return select("maps-surfaces", "sample distance over deepview", method=NETWORKS).min() > 1


@check_conclusion("surfaces", "doubling the resolution lowers them")
def test_finer_grid_lowers_highest_dimension(select):
    grids = select("surface-grids", "dimension", method="deepview").unstack("side")
    return len(grids) == 2 and (grids[600] < grids[300]).all()


@check_conclusion("surfaces", "The surfaces cross the true boundary obliquely")
def test_intersection_angle_is_below_right_angle(select):
    return select("maps-surfaces", "angle", dataset="iris").between(45, 80).all()


@check_conclusion("surfaces", "A map covers less than a quarter of the true boundary")
def test_coverage_is_below_a_quarter(select):
    return select("maps-surfaces", "most boundary reached").max() < 0.25


@check_conclusion("surfaces", "differ more in their distance from the samples than in coverage")
def test_sample_distance_varies_more_than_coverage(select):
    distance, coverage = (
        select("maps-surfaces", metric, dataset="iris")
        for metric in ("sample distance", "most boundary reached")
    )
    return distance.max() * coverage.min() > 2 * distance.min() * coverage.max()


@check_conclusion("surfaces", "The details of a map depend on the seed")
def test_smoothness_ranking_and_split_zone_vary_between_runs(select):
    is_ranked = select("surface-runs", "smoothness ranked", method="deepview") == 1
    is_split = select("surface-runs", "tree parts", method="dbm-large") > 1
    return is_ranked.nunique() == is_split.nunique() == 2
