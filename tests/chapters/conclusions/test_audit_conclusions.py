import pandas as pd

from conclusions import check_conclusion

SOLVERS = ["no translation", "published solver", "mean difference", "default solver"]


def select_correctness(select):
    return pd.DataFrame({solver: select("tgt-audit", solver) for solver in SOLVERS})


@check_conclusion("audit", "The mean difference succeeds where the replication's solver stalls")
def test_mean_difference_is_good_wherever_solver_stalls(select):
    table = select_correctness(select)
    stalled = table[table["published solver"] - table["no translation"] <= 0.05]
    return len(stalled) >= 5 and stalled["mean difference"].min() >= 0.8


@check_conclusion("audit", "One configuration supports the paper")
def test_only_iris_under_isomap_has_no_good_translation(select):
    best = select_correctness(select).max(axis=1)
    return list(best.index[best < 0.8]) == [("iris", "isomap")]


@check_conclusion("audit", "Units, flat gradients and optimizer settings cause the failures")
def test_rescaling_features_repairs_wine(select):
    scores = select("tgt-choices", "correctness", dataset="wine", size="largest k")
    means = scores.groupby("choice").mean()
    return means["same picture, features in units of their range"] > means["as in the code"] + 0.3


@check_conclusion("audit", "only under PCA does the initial gradient predict it")
def test_linearization_predicts_loss_only_under_pca(select):
    loss, tangent = (
        select("tgt-slices", metric).droplevel("dataset") for metric in ("loss", "tangent")
    )
    error = (tangent - loss).abs()
    return loss.max() < 0.1 and error["pca"] < 1e-6 and error.drop("pca").min() > 0.3


@check_conclusion("audit", "Under LLE, however, the gradient is not the obstacle")
def test_original_solver_matches_mean_difference_under_lle_only(select):
    scores = select("tgt-optimizer", "score").drop("wine", level="dataset")
    means = scores.groupby(["method", "solver"]).mean().unstack()
    shortfall = means["mean difference"] - means["both, and 5 steps a pair"]
    return shortfall["lle"] < 0.05 < 0.15 < shortfall["isomap"]


@check_conclusion("audit", "Two undocumented choices change the scores most")
def test_only_diagonal_and_precision_change_correctness(select):
    scores = select("tgt-choices", "correctness", size="largest k").unstack("choice")
    changes = scores.sub(scores["as in the code"], axis=0).mean().abs()
    changes = changes[~changes.index.str.contains("index sets|same picture")]  # Not in the code.
    expected = {"diagonal left out", "VAE slopes in double precision"}
    return set(changes.index[changes > 0.05]) == expected


@check_conclusion("audit", "Sparse explanations are not transitive")
def test_truncation_leaves_a_cycle_residual(select):
    full, sparse = (
        select("tgt-words", f"intransitivity {size}").item() for size in ("uncut", "at one feature")
    )
    return full < 1e-9 and sparse > 0.1
