from conclusions import check_conclusion


def select_dimensions(select):
    return select("sensitivity-maps", "dimension").droplevel("dataset")


def select_correctness(select, solver, **keys):
    return select("sensitivity-tgt", solver, **keys).groupby(["parameter", "setting"]).mean()


@check_conclusion("sensitivity", "A coarse grid raises a map's estimated dimension")
def test_dimension_is_higher_at_fifty_pixels(select):
    by_setting = select_dimensions(select).droplevel("parameter").unstack("setting")
    return (by_setting["50"] > by_setting["120"] + 0.25).all()


@check_conclusion("sensitivity", "The resolution matters most")
def test_resolution_gives_each_method_its_highest_estimate(select):
    highest = select_dimensions(select).groupby(["method", "parameter"]).max().unstack()
    return (highest.idxmax(axis=1) == "resolution").all()


@check_conclusion("sensitivity", "no setting comes near the data's ten")
def test_dimension_stays_below_four(select):
    return select_dimensions(select).max() < 4


@check_conclusion(
    "sensitivity", "Rescaling Wine frees the replication's solver, and no penalty does"
)
def test_scaling_and_not_penalty_raises_correctness_on_wine(select):
    solver, untranslated = (
        select_correctness(select, name, dataset="wine")
        for name in ("published solver", "no translation")
    )
    gains = solver - untranslated
    return gains["lambdas"].abs().max() < 0.005 and gains["scaling"].drop("raw").min() > 0.25


@check_conclusion("sensitivity", "It stays within 0.1 of the mean difference")
def test_published_solver_is_near_mean_difference_on_iris(select):
    solver, baseline = (
        select_correctness(select, name, dataset="iris")
        for name in ("published solver", "mean difference")
    )
    return (solver - baseline).abs().max() < 0.1
