from conclusions import check_conclusion


@check_conclusion("translations", "Three features explain the species of Iris")
def test_iris_scores_exceed_both_baselines(select):
    def get_value(metric):
        return select("tgt-examples", metric, dataset="iris").item()

    score = (get_value("correctness") + get_value("coverage")) / 2
    return get_value("no translation") < get_value("mean difference") < score and score > 0.8


@check_conclusion("translations", "Cell types differ in more than a few genes")
def test_bounded_pbmc_score_needs_fifty_genes(select):
    scores = select("tgt-pbmc", "score", bounds="observed range").groupby("k").mean()
    return scores[5] < 0.6 and scores[50] > 0.75


@check_conclusion("translations", "A high score therefore does not imply a plausible explanation")
def test_removing_bounds_raises_pbmc_score(select):
    scores = select("tgt-pbmc", "score", k=5).groupby("bounds").mean()
    return scores["none"] > scores["observed range"] + 0.2


def compute_success_rates(select):
    """Return each solver's fraction of successful runs, in the two checks."""
    weights = select("tgt-proxy", "share of x0")
    recovered = select("tgt-planted", "share").groupby(["solver", "dataset", "run"]).mean()
    successes = [weights >= 0.9, (recovered - 1).abs() <= 0.25]
    return [each.groupby("solver").mean() for each in successes]


@check_conclusion("translations", "The original solver finds a known cause in most runs")
def test_original_solver_succeeds_in_most_runs(select):
    return all(rates["their solver"] > 0.5 for rates in compute_success_rates(select))


@check_conclusion("translations", "Our default solver does worse than the original")
def test_default_solver_identifies_feature_less_often(select):
    proxy, _ = compute_success_rates(select)
    return proxy["mean difference"] < proxy["default solver"] < proxy["their solver"]


@check_conclusion("translations", "No solver is right in every run of both checks")
def test_every_solver_fails_a_run(select):
    proxy, planted = compute_success_rates(select)
    return 0 < proxy.mul(planted, fill_value=1).max() < 1
