import pandas as pd

from conclusions import check_conclusion
from planewise.datasets import load_published_table

KEYS, SCORES = ["dataset", "method"], ["correctness", "coverage"]


def load_published(source, metric):
    table = load_published_table(source)
    return table[table["metric"] == metric].set_index(KEYS)["published"]


def compute_errors(select, source, metrics):
    errors = [select(source, metric) - load_published(source, metric) for metric in metrics]
    return pd.concat(errors).dropna()


@check_conclusion("replication", "Most published values are reproduced")
def test_most_scores_are_within_tolerance(select):
    tables = {"tgt-table1": ["diagonal"], "tgt-table3": SCORES, "tgt-figure6": SCORES}
    return all(
        (compute_errors(select, *item).abs() <= 0.05).mean() > 0.7 for item in tables.items()
    )


@check_conclusion("replication", "The large differences are under LLE")
def test_only_lle_differs_by_more_than_a_fifth(select):
    errors = compute_errors(select, "tgt-table3", SCORES).abs()
    return set(errors[errors > 0.2].index.unique("method")) == {"lle"}


@check_conclusion("replication", "Its main observation holds")
def test_manifold_projections_score_below_linear_ones(select):
    return select("tgt-words", "shortfall from linear maps").min() >= 0.1


@check_conclusion("replication", "so chance can explain these differences")
def test_published_correctness_is_mostly_in_rerun_range_except_under_lle(select):
    runs = select("tgt-seeds", "correctness", table="tgt-table3").groupby(KEYS)
    published = load_published("tgt-table3", "correctness").reindex(runs.min().index)
    is_inside = published.between(runs.min() - 0.005, runs.max() + 0.005)
    is_lle = is_inside.index.get_level_values("method") == "lle"
    return is_inside[~is_lle].mean() >= 7 / 9 and not is_inside[is_lle].any()


@check_conclusion("replication", "An indexing error misreports the similarity")
def test_indexing_error_predicts_every_printed_similarity(select):
    printed, saved, misindexed = (
        select("tgt-similarity", metric) for metric in ("printed", "saved", "misindexed")
    )
    return (printed - misindexed).abs().max() <= 0.005 and (printed - saved).abs().max() > 0.5


@check_conclusion("replication", "The authors' LLE translations score higher with permuted labels")
def test_permuted_labels_outscore_saved_labels_and_control(select):
    permuted, saved, control = (
        select("tgt-lle", metric, k=[9, 13]) for metric in ("renumbered", "as numbered", "control")
    )
    return (permuted - saved).min() > 0.1 and (permuted - control).min() > 0.1


@check_conclusion("replication", "The remarks on Wine hold")
def test_wine_remarks_hold(select):
    return (
        select("tgt-words", "range over k").max() <= 0.02
        and abs(select("tgt-words", "variance in one component").item() - 0.9981) <= 0.0001
        and select("tgt-words", "likeness to lle").item() >= 0.8
    )


@check_conclusion("replication", "The sigmoid kernel has no advantage")
def test_sigmoid_kernel_trails_best_other_kernel_on_average(select):
    leads = select("tgt-words", "lead of sigmoid kernel")
    return leads.mean() < 0 and leads.max() < 0.02


@check_conclusion(
    "replication", "The original solver scores slightly lower under retrained networks"
)
def test_original_solver_is_below_published_curves_on_average(select):
    return -0.1 < compute_errors(select, "tgt-plumb", SCORES).mean() < 0


@check_conclusion("replication", "negative, but within our tolerance of 0.02")
def test_lowest_lead_is_within_tolerance_only_with_k_means(select):
    lowest = select("tgt-plumb-seeds", "lead over mean difference").groupby("groups").min()
    return lowest["theirs"] < -0.02 <= lowest["k-means"] < 0
