"""The headline numbers of the front page, the discussion and the README, over recorded seeds."""

from types import SimpleNamespace

from planewise.book.figures.trust import PUBLISHED, select_best_baseline

from planewise.book import select_recorded, span
from planewise.datasets import load_published_table

DISTANCE_ESTIMATORS = ["mle", "twonn", "adaptive"]
MANIFOLD_METHODS = ["isomap", "lle"]


def count_misprinted_similarities() -> int:
    """Count the configurations whose printed similarity differs from the saved one by over 0.05."""
    printed, saved = (
        load_published_table(name)
        .query("metric == 'similarity'")
        .set_index(["dataset", "method"])["published"]
        for name in ("tgt-table3", "tgt-figure6")
    )
    return int(((printed - saved).abs() > 0.05).sum())


def format_headlines() -> SimpleNamespace:
    """Return each headline number as text: a range over all seeds, or a mean."""

    def format_mean(source, metric, form=".2f", **keys):
        return format(select_recorded(source, metric, **keys).mean(), form)

    def format_range(source, metrics, form=".2f"):
        return span([value for each in metrics for value in select_recorded(source, each)], form)

    margin_rank = select_recorded("trust", "margin rank", dataset="fashion")
    published_ranks = [
        value
        for source in ("trust", "trust-probe")
        for value in select_recorded(source, "margin rank", method=PUBLISHED)
    ]
    unseen = select_recorded("tgt-unseen", "score").groupby("solver").mean()
    return SimpleNamespace(
        map_dimension=format_range("maps-pixels", ["dimension"]),
        gaussian_estimate=format_mean(
            "maps-table2", "dimension", ".0f", dataset="blobs100", method="data"
        ),
        gaussian_prediction=format_mean("gaussian-cap", "predicted", ".0f", n_neighbors=120),
        triangle_auc=format_mean("maps-filaments", "by edges", method="deepview"),
        smooth_auc=format_mean("maps-filaments", "by edges", method="deepview-kernel"),
        stalled_solver=format_mean("tgt-audit", "published solver", method=MANIFOLD_METHODS),
        stalled_baseline=format_mean("tgt-audit", "mean difference", method=MANIFOLD_METHODS),
        misprint_count=str(count_misprinted_similarities()),
        published_rank=span(published_ranks),
        guided_rank=span(margin_rank.xs("guided", level="method")),
        baseline_rank=span(select_best_baseline(margin_rank)),
        hidden_dimension=format_range("hidden-maps", DISTANCE_ESTIMATORS, ".1f"),
        hidden_pca_dimension=format_range("hidden-maps", ["pca"], ".1f"),
        layer_dimension=format_range("hidden-layers", DISTANCE_ESTIMATORS, ".0f"),
        solver_score=format_mean("tgt-frontier", "score", solver="default solver"),
        unseen_lead=f"{unseen['default solver'] - unseen['scaled mean difference']:.3f}",
        baseline_score=format_mean("tgt-frontier", "score", solver="scaled mean difference"),
    )
