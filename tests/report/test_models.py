"""The report must give a user's model the inputs that `pd.read_csv` gives it."""

import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import planewise as pw
from birds import make_bird_table
from planewise.report.models import load_model
from planewise.validation import InputError


def make_survey(categories, classes=("no", "yes")):
    """Return a table whose class mostly depends on whether `answer` is in `categories[:2]`."""
    rng = np.random.default_rng(0)
    indices = np.arange(240) % len(categories)
    kind = (indices < min(2, len(categories) - 1)) ^ (rng.random(240) < 0.1)
    table = pd.DataFrame(rng.normal(size=(240, 2)), columns=["u", "v"])
    return table.assign(answer=[categories[i] for i in indices], kind=np.take(classes, kind * 1))


def fit_pipeline(table, *preprocessors, unknown="ignore"):
    encoder = make_pipeline(*preprocessors, OneHotEncoder(handle_unknown=unknown))
    transformer = make_column_transformer((encoder, ["answer"]), remainder="passthrough")
    model = make_pipeline(transformer, LogisticRegression())
    return model.fit(table.drop(columns="kind"), table["kind"])


@pytest.mark.parametrize(
    ("categories", "classes", "options"),
    [
        ([True, False], ("no", "yes"), {}),
        ([True, None, False], (False, True), {}),
        (["?", "a", "None", "b"], ("no", "yes"), {}),
        ([" a", " ?", " b"], (" <=50K", " >50K"), {}),
        (["007", "010", "020"], (1, 2), {}),
        (["None", "a", "b"], ("NA", "EU"), {"keep_default_na": False}),
        (["?", "a", "b"], ("no", "yes"), {"na_values": "?"}),
        ([1, 2, 3], (0, 1), {"dtype": {"answer": str, "kind": str}}),
    ],
)
def test_saved_accuracy_equals_model_score(categories, classes, options, run_evaluation, tmp_path):
    make_survey(categories, classes).to_csv(tmp_path / "s.csv", index=False)
    table = pd.read_csv(tmp_path / "s.csv", **options)
    model = fit_pipeline(table)
    result = run_evaluation(tmp_path / "s.csv", model)
    assert result.as_saved.accuracy == model.score(table, table["kind"]) > 0.8
    assert result.held_out.accuracy > 0.8


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.sampled_from(["a", " a", "?", "None", "NA", "", "True", "False", "1", "01", "1.5"]),
        min_size=2,
        max_size=4,
        unique=True,
    ),
    st.permutations(["u", "v", "answer", "kind"]),
)
def test_model_inputs_match_pandas_for_any_categories_and_order(
    load_sample, tmp_path, categories, order
):
    make_survey([*categories, "0"])[order].to_csv(tmp_path / "s.csv", index=False)
    table = pd.read_csv(tmp_path / "s.csv")
    model = fit_pipeline(table[["answer", "u", "v", "kind"]])
    X = load_sample(tmp_path / "s.csv", model).model_data.X
    assert model.predict_proba(X) == pytest.approx(model.predict_proba(table.iloc[X.index - 2]))


@pytest.mark.parametrize("preprocessors", [(), (SimpleImputer(strategy="most_frequent"),)])
def test_unknown_categories_are_reported_with_their_column(preprocessors, load_sample):
    table = make_survey(["a", "b", "c"])
    with pytest.raises(InputError, match=r"Column 'answer' holds 'A', 'B', 'C', but .* 'a', 'b'"):
        load_sample(
            table.assign(answer=table["answer"].str.upper()), fit_pipeline(table, *preprocessors)
        )
    notes = load_sample(table.replace("c", "d"), fit_pipeline(table, *preprocessors)).data.notes
    assert notes.values.tolist() == [
        ["unknown to the model", "answer", "it was fitted without 'd'"]
    ]
    with pytest.raises(InputError, match=r"cannot take this table.* values in 'answer'"):
        load_sample(table.replace("c", "d"), fit_pipeline(table, *preprocessors, unknown="error"))


@pytest.mark.parametrize(
    ("fitted_classes", "file_classes"), [((0, 1), (1, 2)), ((0, 1), ("no", "yes"))]
)
def test_mismatched_classes_are_rejected_with_both_sets(fitted_classes, file_classes, load_sample):
    model = fit_pipeline(make_survey(["a", "b", "c"], fitted_classes))
    with pytest.raises(InputError) as error:
        load_sample(make_survey(["a", "b", "c"], file_classes), model)
    assert all(repr(name) in str(error.value) for name in (*fitted_classes, *file_classes))


@pytest.mark.parametrize("is_saved", [True, False])
def test_class_predicted_by_missingness_has_a_zone(is_saved, run_evaluation, chapter):
    table = make_survey(["a", "b"], (0, 1)).drop(columns="answer")
    table.loc[table["kind"] == 1, "u"] = np.nan
    model = HistGradientBoostingClassifier(max_iter=10).fit(table[["u", "v"]], table["kind"])
    model = model if is_saved else "logistic"
    result = run_evaluation(table, model)
    _, quality, _ = chapter.fit_map(result.fitted, result.sample, 20, 0)
    assert quality.model_accuracy == 1 and quality.missing_classes == []
    assert "right on **100%**" in result.text


def test_rows_with_rejected_missing_values_are_logged(load_sample):
    table = make_survey(["a", "b", "c"])
    model = fit_pipeline(table)
    table.loc[:1, "u"] = np.nan
    sample = load_sample(table, model)
    assert len(sample.model_data.X) == 238 and len(sample.data.X) == 240
    assert sample.data.left_out["which"].tolist() == ["rows 2–3"]


@pytest.mark.filterwarnings("ignore")
def test_load_model_requires_trust_for_unknown_types(tmp_path):
    from skops.io import dump  # The import takes seconds.

    X, y, file = (
        make_bird_table()[["length", "wing"]],
        make_bird_table()["kind"],
        str(tmp_path / "m.skops"),
    )
    safe_models = [
        HistGradientBoostingClassifier(max_iter=2),
        KNeighborsClassifier(),
        MLPClassifier(2, max_iter=2),
    ]
    untrusted_models = [
        GridSearchCV(RandomForestClassifier(2), {"max_depth": [1, 2]}),
        make_pipeline(SelectKBest(k=1), LogisticRegression()),
    ]
    for model in safe_models + untrusted_models:
        dump(model.fit(X, y), file)
        if model in untrusted_models:
            with pytest.raises(InputError, match="--trust-model"):
                load_model(file)
        assert np.array_equal(
            load_model(file, trust=model in untrusted_models).predict(X), model.predict(X)
        )


def test_load_model_rejects_code_pickles_and_corrupt_files(tmp_path):
    from skops.io import dump

    dump(FunctionTransformer(os.getcwd), tmp_path / "code.skops")
    (tmp_path / "junk.skops").write_text("junk")
    messages = {"code.skops": "getcwd", "m.pkl": "pickle", "junk.skops": "cannot be read"}
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            load_model(str(tmp_path / name))
    with pytest.raises(InputError, match="pickle"):
        load_model(str(tmp_path / "m.pkl"), trust=True)


@pytest.mark.parametrize("options", [{}, {"drop": ["id", "name"]}, {"columns": ["u", "answer"]}])
def test_columns_that_only_the_model_needs_are_not_analyzed(options, run_evaluation, chapter):
    table = pd.concat([make_survey(["a", "b", "c"])] * 5, ignore_index=True)[:1100]
    table = table.assign(id=range(1100), name=[f"person {i}" for i in range(1100)])
    transformer = make_column_transformer((OneHotEncoder(), ["answer"]), ("passthrough", ["u"]))
    model = make_pipeline(transformer, LogisticRegression())
    model.fit(table.drop(columns="kind"), table["kind"])
    result = run_evaluation(table, model, **options)
    assert result.as_saved.accuracy == model.score(table, table["kind"])
    assert {"id", "name"} <= set(result.sample.model_data.X) - set(result.sample.data.X)
    hidden, X = chapter.drop_ignored_columns(model, result.sample.model_data.X, ["u", "answer"])
    assert list(X) == ["u", "answer"]
    assert hidden.predict_proba(X) == pytest.approx(model.predict_proba(table))


def test_map_keeps_excluded_column_that_the_model_uses(load_sample, chapter):
    table = make_survey(["a", "b"]).drop(columns="answer").assign(id=range(240), name=range(240))
    transformer = make_column_transformer(("passthrough", ["u", "id"]))
    model = make_pipeline(transformer, LogisticRegression())
    model.fit(table.drop(columns="kind"), table["kind"])
    decision_map, _, _ = chapter.fit_map(model, load_sample(table, model), 20, 0)
    assert list(decision_map.X) == ["u", "v", "id"]
    assert list(decision_map.predictions) == list(model.predict(table))


def test_model_of_free_text_gets_findings_without_a_map(run_evaluation, chapter):
    table = pd.concat([make_survey(["a", "b"])] * 5, ignore_index=True)
    table["answer"] = table["kind"] + [f" word{i}" for i in range(1200)]
    model = make_pipeline(
        make_column_transformer((CountVectorizer(), "answer")), LogisticRegression()
    )
    result = run_evaluation(table, model.fit(table.drop(columns="kind"), table["kind"]))
    assert chapter.fit_map(model, result.sample, 20, 0) == (None, None, None)
    assert (
        "cannot be mapped" in chapter.report_text.describe_map(None, None, result.sample, None)[0]
    )
    assert len(chapter.find_suspect_rows(result.held_out, result.sample.model_data.y, None)) == 1200


def test_columns_gives_input_order_of_model_fitted_on_array(run_evaluation):
    wine = pw.load_dataset("wine")
    order = list(wine.X)[::-1]
    model = make_pipeline(StandardScaler(), LogisticRegression())
    model.fit(wine.X[order].to_numpy(), wine.y)
    assert run_evaluation(wine.X.assign(kind=wine.y), model, columns=order).as_saved.accuracy > 0.98
    assert "worse than its refits" in run_evaluation(wine.X.assign(kind=wine.y), model).text


@pytest.mark.parametrize("is_array", [False, True])
def test_lightgbm_accepts_column_names_with_spaces(is_array, run_evaluation, capsys):
    lightgbm = pytest.importorskip("lightgbm")
    iris = pw.load_dataset("iris")
    X = iris.X.to_numpy() if is_array else iris.X
    model = lightgbm.LGBMClassifier(n_estimators=5, n_jobs=1).fit(X, iris.y)
    capsys.readouterr()
    result = run_evaluation(iris.X.assign(kind=iris.y), model)
    assert list(result.sample.model_data.X) == list(result.sample.data.X) == list(iris.X)
    assert result.as_saved.accuracy > 0.9 and result.held_out.accuracy > 0.9
    assert capsys.readouterr().out == ""
