"""The report's test against the majority class, its calibration and its findings."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from birds import make_bird_table

FLIPPED_ROWS = [30, 90, 150, 210]


def make_table(seed=0, row_count=240, slope=0.0, intercept=0.0):
    """Return Gaussian features, and labels with the log-odds `slope * x0 + intercept`."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 4))).add_prefix("x")
    is_positive = rng.random(row_count) < special.expit(slope * X["x0"] + intercept)
    return X.assign(kind=np.where(is_positive, "yes", "no"))


def fit_table(model, table):
    return model.fit(table.drop(columns="kind"), table["kind"])


def get_findings(chapter, result):
    return chapter.find_suspect_rows(result.held_out, result.sample.model_data.y, None)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("model", "intercept", "copies"), [("logistic", 0, 1), ("svm", 2, 1), ("tree", 0, 5)]
)
def test_noise_is_no_better_than_chance(run_evaluation, chapter, seed, model, intercept, copies):
    table = pd.concat([make_table(seed, 120, intercept=intercept)] * copies)
    result = run_evaluation(table, model)
    assert result.heading == "The model is no better than chance on held-out rows"
    assert (get_findings(chapter, result)["finding"] == "").all()


def test_signal_beats_majority_class(run_evaluation):
    result = run_evaluation(make_table(slope=2))
    assert result.heading == "The model beats the majority class on held-out rows"


def test_informative_scores_on_imbalanced_classes_are_not_called_chance(run_evaluation):
    result = run_evaluation(make_table(row_count=1500, slope=1, intercept=-3))
    assert "does not beat the majority class" in result.heading and "informative" in result.text


def test_equal_rows_of_few_categories_are_independent_samples(run_evaluation):
    table = pd.DataFrame(
        {"a": list("xxyy") * 30, "b": list("uvuv") * 30, "kind": list("pqqp") * 30}
    )
    assert "beats the majority" in run_evaluation(table, "tree").heading


def test_class_with_one_row_leaves_a_fold_with_one_class(run_evaluation):
    table = make_table(row_count=40).assign(kind=["rare"] + ["common"] * 39)
    assert "no better than chance" in run_evaluation(table).heading


def test_own_model_that_memorized_noise_is_no_better_than_chance(run_evaluation, chapter):
    table = make_table()
    model = fit_table(DecisionTreeClassifier(), table)
    result = run_evaluation(table, model)
    assert result.as_saved.accuracy == 1 and "no better than chance" in result.heading
    assert model.random_state is None and model.score(table.iloc[:, :4], table["kind"]) == 1
    frozen = run_evaluation(table, FrozenEstimator(model))
    assert frozen.held_out is None and "unless it was trained on these rows" in frozen.heading
    assert chapter.select_probability_model(model, None, frozen.sample, 0)[1].level == 0


def test_own_model_without_a_class_is_reported_and_disputes_no_label(run_evaluation, chapter):
    table = make_bird_table()[["kind", "length", "mass"]].eval("tail = mass + 9000 * (kind == 'c')")
    model = fit_table(DecisionTreeClassifier(), table.query("kind != 'c'"))
    result = run_evaluation(table, model)
    assert "lacks the class c" in result.text and "80 rows" in result.text
    assert (get_findings(chapter, result)["finding"] == "mislabelled?").sum() == 0


@pytest.mark.parametrize("model", ["logistic", "forest", RandomForestClassifier(20)])
def test_flipped_labels_rank_first_by_file_row_number(model, run_evaluation, chapter):
    table = make_bird_table().drop(columns="planet").eval("island = island == 'Dream'")
    table.loc[FLIPPED_ROWS, "kind"] = "b"
    if not isinstance(model, str):  # The control: the saved model has learned the wrong labels.
        assert fit_table(model.set_params(bootstrap=False), table).predict(
            table.drop(columns="kind")
        ).tolist() == list(table["kind"])
    table.loc[[3, 4], "kind"] = None  # Excluded rows must not shift the row numbers.
    result = run_evaluation(table, model)
    findings = get_findings(chapter, result)
    assert sorted(findings.index[:4]) == [row + 2 for row in FLIPPED_ROWS] and len(findings) == 238
    assert (findings["finding"].iloc[:4] == "mislabelled?").all()
    assert findings["label"].tolist() == table["kind"][findings.index - 2].tolist()
    text = chapter.report_text.describe_findings(findings, model, result.held_out, True)[1].data
    assert "| 92 | b | a |" in text


def test_misspelled_class_ranks_first(run_evaluation, chapter):
    table = make_bird_table()
    table.loc[7, "kind"] = "B"
    first = get_findings(chapter, run_evaluation(table)).iloc[0]
    assert (first.name, first["prediction"], first["label probability"]) == (9, "b", 0)


@pytest.mark.parametrize("model", ["svm", "tree"])
def test_confidence_is_calibrated(model, run_evaluation, chapter):
    rng = np.random.default_rng(0)
    kind = np.arange(800) % 4
    table = pd.DataFrame({"u": kind + rng.normal(0, 0.7, 800), "v": rng.normal(size=800)})
    result = run_evaluation(table.assign(kind=kind), model)
    _, evaluation = chapter.select_probability_model(model, result.held_out, result.sample, 0)
    findings = chapter.find_suspect_rows(evaluation, result.sample.model_data.y, None)
    is_correct = findings["label"] == findings["prediction"]
    assert findings["confidence"].mean() == pytest.approx(is_correct.mean(), abs=0.04)
    assert (findings["finding"][~is_correct] == "confused").mean() > 0.25
    X = result.sample.model_data.X[result.sample.folds == 3]
    raw_confidence = chapter.predict_scores(result.fitted, X)[1].max(axis=1)
    assert raw_confidence.mean() > is_correct.mean() + 0.04  # The uncalibrated control.


@pytest.mark.parametrize("model", [LogisticRegression(), SVC()])
def test_without_labels_rows_are_ranked_by_margin(model, load_sample, chapter):
    X = pd.DataFrame({"u": np.linspace(-3, 3, 61), "v": np.resize([0.5, 1.5, 0.7], 61)})
    model.fit(X, X["u"] > 0)
    decision_map, _, _ = chapter.fit_map(model, load_sample(X, model, label=""), 20, 0)
    findings = chapter.find_suspect_rows(None, None, decision_map)
    heading, text = chapter.report_text.describe_findings(findings, model, None, True)
    assert findings.index[0] == abs(model.decision_function(X)).argmin() + 2
    confused = findings.index[findings["finding"] == "confused"]
    if isinstance(model, SVC):
        assert confused.empty and findings["confidence"].isna().all() and "margin only" in heading
    else:
        expected = np.flatnonzero(model.predict_proba(X).min(axis=1) >= 1 / 3) + 2
        assert sorted(confused) == list(expected) and f"about {len(expected)} rows" in heading
    assert "Possibly mislabeled" not in text.data
