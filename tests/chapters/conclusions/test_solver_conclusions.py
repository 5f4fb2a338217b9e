import pandas as pd

from conclusions import check_conclusion

DEFAULT, SCALED = "default solver", "scaled mean difference"
ORIGINAL = "both, and 5 steps a pair"


def compute_means(values, key="solver"):
    return values.groupby(key).mean()


@check_conclusion("solver", "Our solver leads the strongest baseline, but narrowly")
def test_default_solver_leads_scaled_mean_difference_by_under_five_points(select):
    means = compute_means(select("tgt-frontier", "score"))
    return means.drop(DEFAULT).idxmax() == SCALED and 0 < means[DEFAULT] - means[SCALED] < 0.05


@check_conclusion("solver", "The size of a translation matters more than the choice among the best")
def test_size_changes_score_more_than_solver(select):
    scores = select("tgt-frontier", "score", solver=[DEFAULT, SCALED, "mean difference"])
    by_size, by_solver = compute_means(scores, ["k", "setting"]), compute_means(scores)
    return by_size.max() - by_size.min() > 3 * (by_solver.max() - by_solver.min())


@check_conclusion("solver", "The lead is smallest on unseen data")
def test_lead_is_smaller_on_unseen_data(select):
    def compute_lead(source, **keys):
        means = compute_means(select(source, "score", **keys))
        return means[DEFAULT] - means[SCALED]

    splits = ["housing", "iris", "seeds"], ["heart", "wine", "glass"]
    leads = [compute_lead("tgt-frontier", dataset=names) for names in splits]
    return compute_lead("tgt-unseen") < min(leads)


@check_conclusion("solver", "We missed both targets that we set beforehand")
def test_default_solver_misses_both_targets(select):
    scores = select("tgt-frontier", "score").unstack("solver")
    leads = scores[DEFAULT] - scores.drop(columns=[DEFAULT, "no translation"]).max(axis=1)
    return compute_means(leads, ["k", "setting"]).min() < 0.03 and leads.min() < -0.02


@check_conclusion("solver", "The optimizer's settings explain most of the failure under LLE")
def test_original_settings_close_over_half_of_the_lle_deficit(select):
    means = compute_means(select("tgt-optimizer", "score", method="lle"))
    gains = means - means["replication's solver"]
    return gains[ORIGINAL] > gains["mean difference"] / 2 > 0


@check_conclusion("solver", "Without Wine, the original settings match the mean difference")
def test_original_settings_match_mean_difference_except_on_wine(select):
    scores = select("tgt-optimizer", "score", method="lle").droplevel("method").unstack("solver")
    deficits = scores["mean difference"] - scores[ORIGINAL]
    return abs(deficits.drop("wine").mean()) < 0.02 and deficits["wine"] > 0.5


@check_conclusion("solver", "a higher learning rate helps too, but no variant reaches")
def test_learning_rate_closes_part_of_the_isomap_deficit(select):
    means = compute_means(select("tgt-optimizer", "score", method="isomap"))
    return (
        means["learning rate 0.01"] > means["replication's solver"] + 0.1
        and means.drop("mean difference").max() < means["mean difference"] - 0.1
    )


@check_conclusion("solver", "Unequal widths lower the score, and a matrix adds little")
def test_width_penalty_is_positive_and_matrix_gain_is_small(select):
    means = compute_means(select("tgt-matrix", "score"), ["size", "solver"]).unstack()
    gains = means.drop(columns="translation").sub(means["translation"], axis=0).stack()
    penalty = select("tgt-words", "loss from unequal widths").item()
    return 0 < penalty < 0.1 and gains.between(0, 0.05).all()


@check_conclusion("solver", "Plausible amounts and transitivity each lower the score")
def test_bounds_and_transitivity_lower_the_score(select):
    means = compute_means(select("tgt-bounds", "score"), "setting")
    return means["transitive"] < means["mean"] < means["max_shift=4"]


@check_conclusion("solver", "Explanations survive a VAE's sampling")
def test_explanations_agree_across_draws(select):
    metrics = ["another draw", "another VAE seed"]
    return pd.concat(select("tgt-stability", metric) for metric in metrics).min() > 0.8
