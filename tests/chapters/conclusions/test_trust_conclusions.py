from planewise.book.figures.trust import PUBLISHED, select_best_baseline

from conclusions import check_conclusion
from planewise.paths import PROJECT_ROOT


def select_guided_and_best(select, metric, minimize=False):
    """Return the guided map's values on Fashion-MNIST, and the best baseline's of each run."""
    values = select("trust", metric, dataset="fashion")
    best = select_best_baseline(values, minimize).droplevel("method")
    return values.xs("guided", level="method").align(best)


@check_conclusion("trust", "On the published maps, depth is a poor guide to uncertainty")
def test_published_maps_have_margin_rank_below_three_quarters(select):
    return select("trust", "margin rank", method=PUBLISHED).between(0, 0.75, "neither").all()


@check_conclusion("trust", "Neither explains the result")
def test_large_network_and_transductive_fit_have_low_margin_rank(select):
    large = select("trust-probe", "margin rank", method="dbm-large")
    transductive = select("trust", "margin rank", method="deepview-shown")
    return large.max() < 0.8 and transductive.max() < 0.8


@check_conclusion("trust", "Only the guided map has a high margin rank under every classifier")
def test_only_guided_map_has_high_margin_rank_in_every_run(select):
    lowest = select("trust", "margin rank").groupby("method").min()
    return list(lowest.index[lowest > 0.8]) == ["guided"]


@check_conclusion("trust", "SDBM's depth rarely detects errors better than the margin")
def test_sdbm_depth_beats_margin_in_at_most_a_third_of_runs(select):
    depth, margin = (select("trust", m, method="sdbm") for m in ("error auc", "model error auc"))
    return (depth > margin).mean() <= 1 / 3


@check_conclusion("trust", "Two controls support that")
def test_second_network_beats_sdbm_and_agreeing_depth_trails_margin(select):
    def compute_win_rate(metric, baseline):
        first, second = (select("trust", name, method="sdbm") for name in (metric, baseline))
        return (first > second).mean()

    return (
        compute_win_rate("network error auc", "error auc") > 2 / 3
        and compute_win_rate("agreeing error auc", "agreeing model error auc") < 1 / 3
    )


@check_conclusion("trust", "it leads under logistic regression")
def test_sdbm_depth_beats_logistic_margin_with_more_samples(select):
    depth, margin, network = (
        select("trust-sdbm", f"{name}error auc", classifier="logistic").item()
        for name in ("", "model ", "network ")
    )
    return margin < depth < network


@check_conclusion("trust", "The guided map shows the margin, by construction")
def test_guided_map_has_margin_rank_near_one(select):
    return select("trust", "margin rank", method="guided").min() > 0.95


@check_conclusion("trust", "The guided map leads in the margin and the runner-up class, and trails")
def test_guided_map_leads_in_geometry_and_trails_in_fidelity(select):
    def compute_lead(metric, minimize=False):
        guided, best = select_guided_and_best(select, metric, minimize)
        return (best - guided if minimize else guided - best).mean()

    return (
        min(compute_lead("margin rank"), compute_lead("rival")) > 0.1
        and max(compute_lead("trustworthiness"), compute_lead("round-trip error", True)) < 0
    )


@check_conclusion("trust", "the guided map spends one on the margin")
def test_geometry_raises_margin_rank_and_lowers_trustworthiness(select):
    def compute_change(metric):
        default = select("trust", metric, dataset="mnist", method="guided", classifier="logistic")
        return default.item() - select("trust-price", metric, geometry=0.0).item()

    return compute_change("margin rank") > 0 > compute_change("trustworthiness")


def test_count_of_maps_that_meet_all_targets_matches_the_manual():
    assert "only 19 of 30" in (PROJECT_ROOT / "chapters" / "trust.qmd").read_text()
    assert "| All five | 19 |" in (PROJECT_ROOT / "docs" / "guided-map.md").read_text()
