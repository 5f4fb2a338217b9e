"""The chapter's dimensions, map and explanations, with their text and figures."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib import font_manager
from matplotlib import pyplot as plt
from planewise.book.figures import report as figures
from planewise.book.figures import report_text

from birds import make_bird_table
from definitions import load_definitions
from planewise.book import cached
from planewise.book.chapters import get_declared_parameters
from planewise.report.sample import EXAMPLE_PATH

DEFAULTS = SimpleNamespace(**get_declared_parameters("own-data"))


@pytest.fixture
def explain_pairs(chapter):
    def explain_sample(sample, frozen=(), k=2):
        _, names, explanation, _ = chapter.explain_sample(sample, "pca", None, k, frozen, 0)
        return explanation, names

    return explain_sample


def get_reasons(explanation):
    return explanation.pairs.query("source < target")["reason"].tolist()


def test_only_the_example_is_cached():
    assert isinstance(load_definitions("own-data").explain_sample, cached)
    for parameters in ({"table": "t.csv"}, {"model": "m.skops"}):
        members = vars(load_definitions("own-data", **parameters)).values()
        assert not any(isinstance(member, cached) for member in members)


def test_explanations_ignore_units_and_name_categories(load_sample, explain_pairs):
    table = make_bird_table().eval(
        "nest = island"
    )  # A correlated column gives the island a PCA axis.
    explanation, names = explain_pairs(load_sample(table))
    assert set(explanation.get_changes(0, 1)["feature"]) <= {"length", "wing"}
    assert explanation.between(0, 1).sum() > 0.08
    assert explanation.between(0, 2)["the share with island = Dream"] == pytest.approx(1, abs=0.1)
    rescaled = table.eval("length = 1000 * length").eval("mass = mass / 1000")
    scores = explain_pairs(load_sample(rescaled))[0].pairs["score"].tolist()
    assert scores == pytest.approx(explanation.pairs["score"].tolist(), abs=0.01)
    frozen, _ = explain_pairs(load_sample(table), ["island", "nest", "wing"])
    assert set(frozen.changes["feature"]) <= {"length", "mass"}
    assert get_reasons(explanation)[1] == "" != get_reasons(frozen)[1]
    assert set(report_text.build_explanation_table(explanation, names)["source"]) == {"a", "b", "c"}


def test_real_difference_uses_observed_values(load_sample, explain_pairs):
    table = (
        make_bird_table().query("kind != 'c'").reset_index(drop=True)[["kind", "length", "mass"]]
    )
    table.loc[table.index % 8 < 2, "length"] = np.nan
    changes = explain_pairs(load_sample(table))[0].get_changes(0, 1).set_index("feature")
    expected = table.groupby("kind")["length"].mean().diff().iloc[-1]
    assert changes.loc["length", "difference"] == pytest.approx(expected)


def test_groups_and_coordinates_come_from_columns(load_sample, explain_pairs):
    table = make_bird_table().assign(cluster=np.resize([0, 1, -1], 240)).eval("u = 30 * length")
    sample = load_sample(table.eval("v = mass / 4000"), groups="cluster", coordinates=["u", "v"])
    explanation, names = explain_pairs(sample)
    assert list(sample.data.X) == ["length", "wing", "mass", "island"] and list(names) == ["0", "1"]
    text = report_text.describe_groups(explanation, sample, DEFAULTS).data
    assert "80 rows in no group" in text and "(R²) of 1.00" in text
    assert "80 rows left out" in sample.data.left_out["what"].tolist()


def test_found_groups_are_indexed_by_file_row_number(load_sample, chapter):
    sample = load_sample(make_bird_table().eval("nest = island"), label="", drop=["kind"])
    labels, _, explanation, _ = chapter.explain_sample(sample, "pca", 3, 1, [], 0)
    assert (
        pd.crosstab(labels.to_numpy(), make_bird_table()["kind"][labels.index - 2])["b"].max() == 80
    )
    assert "no sign that" in report_text.describe_groups(explanation, sample, DEFAULTS).data
    assert "no classifier" in report_text.describe_map(None, None, sample, None)[0]


@pytest.mark.parametrize(
    ("values", "option", "expected"),
    [
        ([-1, 1], "groups", ["-1", "1"]),
        ([-1, 0, 1], "groups", ["0", "1"]),
        ([-1, 0, 1], "label", ["-1", "0", "1"]),
    ],
)
def test_minus_one_is_noise_only_among_clusters(
    values, option, expected, load_sample, explain_pairs
):
    sample = load_sample(make_bird_table().assign(g=np.resize(values, 240)), **{option: "g"})
    explanation, names = explain_pairs(sample)
    assert list(names) == expected and len(explanation.groups) == len(expected)


def test_disjoint_categorical_groups_do_not_overlap(load_sample, explain_pairs):
    table = make_bird_table()[["kind", "island"]].assign(sex=np.resize(["f", "m"], 240))
    explanation, names = explain_pairs(load_sample(table, label="", groups="kind"))
    assert get_reasons(explanation) == ["the groups overlap", "", ""]
    heading, text = report_text.describe_pairs(explanation, names)
    assert heading.startswith("2 of the 3 pairs") and text.data.count("real ") == 2
    assert text.data.endswith("**Not explained, because the groups overlap:** a and b.")
    exported = report_text.build_explanation_table(explanation, names)
    assert exported["amount"].notna().equals(exported["explained"])


def test_groups_share_one_figure_and_long_lists_collapse(load_sample, chapter):
    rng = np.random.default_rng(0)
    kinds = np.arange(300) % 6
    table = pd.DataFrame(rng.normal(size=(300, 4)) + 8 * rng.normal(size=(6, 4))[kinds])
    sample = load_sample(table.add_prefix("x").assign(kind=np.array(list("uvwxyz"))[kinds]))
    _, names, explanation, transitive = chapter.explain_sample(sample, "pca", None, "auto", [], 0)
    text = report_text.describe_pairs(explanation, names)[1].data
    assert text.partition("<details>")[0].count("- **") == 6 < text.count("- **")
    assert max(len(line[2:].split()) for line in text.splitlines()) < 50
    ax = figures.plot_group_offsets(transitive, names).axes[0]
    assert [label.get_text() for label in ax.get_xticklabels()] == list("uvwxyz")
    lines = explanation.plot_curve().axes[0].lines
    assert sum(line.get_marker() == "o" for line in lines) == text.count("- **")
    plt.close("all")


def test_encode_features_imputes_median_and_names_missing_category(chapter):
    X = pd.DataFrame({"a": np.arange(2001.0) % 2 * 10 + np.arange(2001) / 1000})
    X.loc[0, "a"] = np.nan
    encoded, scaler, parts = chapter.encode_features(X.assign(b=["u", "v", None] * 667))
    assert encoded.loc[0, "a"] == np.nanmedian(X["a"]) != np.nanmedian(X["a"][::2])
    assert parts["b"] == [f"the share with b {x}" for x in ("= u", "= v", "missing")]
    X_scaled = scaler(encoded.to_numpy())
    assert X_scaled[:, 0].std() == pytest.approx(1)
    assert np.linalg.norm(X_scaled[0, 1:] - X_scaled[1, 1:]) == pytest.approx(2**0.5)


def test_single_outlier_does_not_set_the_scale(run_evaluation, explain_pairs):
    seeds = pd.read_csv(EXAMPLE_PATH)
    clean = run_evaluation(seeds, label="variety")
    seeds.loc[3, "area"] = 14_880.3
    result = run_evaluation(seeds, label="variety")
    deviations = [each.sample.data.X["area"].std() for each in (result, clean)]
    assert deviations[0] == pytest.approx(deviations[1], rel=0.03)
    assert result.held_out.accuracy == pytest.approx(clean.held_out.accuracy, abs=0.03)
    scores = [explain_pairs(each.sample)[0].pairs["score"].mean() for each in (result, clean)]
    assert scores[0] == pytest.approx(scores[1], abs=0.05)
    assert "1 cell clipped" in report_text.describe_table(result.sample).data


def test_plane_has_dimension_two_and_its_shuffled_control_more(load_sample, chapter):
    rng = np.random.default_rng(0)
    plane = rng.random((200, 2)) @ rng.normal(size=(2, 6)) * 10.0 ** np.arange(6)
    X = load_sample(pd.DataFrame(plane).add_prefix("f"), label="").data.X
    estimates, column_count = chapter.estimate_dimensions(X, 0.95, 0)
    heading, text = report_text.describe_dimension(estimates, column_count)
    assert "about 2 intrinsic dimensions" in heading and "lower-dimensional" in text.data
    assert estimates.query("table != 'the data'")["dimension"].mean() > 4


@pytest.mark.parametrize(
    ("previous", "expected"), [(4, "at least 5 intrinsic"), (5.5, "about 6 intrinsic")]
)
def test_lower_bound_is_not_rounded_up(previous, expected):
    rows = {"neighbors": [15, 30] * 2, "dimension": [previous, 5.6, 9, 9], "capped": False}
    estimates = pd.DataFrame(rows).assign(table=np.repeat(["the data", "columns shuffled"], 2))
    assert expected in report_text.describe_dimension(estimates, 9)[0]


def test_map_heading_ignores_optimized_scores(run_evaluation, chapter):
    result = run_evaluation(make_bird_table())
    decision_map, quality, _ = chapter.fit_map(result.fitted, result.sample, 20, 0)

    def get_heading(quality, held_out):
        return report_text.describe_map(decision_map, quality, result.sample, held_out)[0]

    heading = get_heading(quality, result.held_out)
    low_scores = replace(quality, data_consistency=0.5, margin_rank=0.1, rival=0.1)
    assert get_heading(low_scores, result.held_out) == heading
    assert get_heading(quality, replace(result.held_out, level=0)) != heading
    is_optimized = report_text.build_quality_table(quality).set_index("measure")["optimized"]
    assert is_optimized["margin rank"] and not is_optimized["trustworthiness"]


@pytest.mark.parametrize("name", ["a long name " * 10, "企鹅", "の"])  # matplotlib bundles の.
def test_figures_draw_long_and_cjk_names(name, load_sample, explain_pairs):
    table = make_bird_table().replace("a", name).rename(columns={"length": name})
    explanation, names = explain_pairs(load_sample(table))
    fonts = (font_manager.get_font(font.fname) for font in font_manager.fontManager.ttflist)
    if not any(
        font.get_char_index(ord(name[0])) and "Last Resort" not in font.family_name
        for font in fonts
    ):
        pytest.skip("no installed font has these glyphs")
    for plot in (figures.plot_embedding, figures.plot_translations):
        with warnings.catch_warnings(action="error"):  # A missing glyph or a collapsed layout.
            figure = plot(explanation, names)
            figure.canvas.draw()
        assert figure.axes[0].get_position().width > 0.55
        plt.close(figure)
