"""Browser tests of the map explorer."""

import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from scipy.spatial.distance import cdist
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import Select
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

import planewise as pw
from browser import PHONE, browser, capture_screenshot, open_widget  # noqa: F401
from planewise.maps import explorer as map_explorer

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)></script>"
SIDE = 41


def predict_probability(inputs):
    return 1 / (1 + np.exp(-5 * inputs[MARKUP]))


@pytest.fixture(scope="module")
def decision_map():
    """Return a map whose model misclassifies only the sample `id 7`."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(80, 2)).round(3), columns=[MARKUP, "b"])
    X = X.assign(kind=rng.choice(["oak", "elm"], 80), gone=np.nan).rename("id {}".format)
    y = np.where((X[MARKUP] > 0) ^ (X.index == "id 7"), "yes", "no")
    return pw.decision_map(
        predict_probability, X, y, resolution=SIDE, projection=X.iloc[:, :2], inverse="linear"
    )


def read_panel(root, panel):
    """Return the heading of `panel`, and its lines as a dict by name."""
    heading, *lines = root.find_element("class name", panel).text.split("\n")
    return heading, dict(line.partition(": ")[::2] for line in lines)


def move_pointer(root, decision_map, position, touch=False):
    """Move the mouse to `position` in the plane, or tap it if `touch` is true."""
    box = root.find_element("tag name", "canvas").rect
    x_fraction, y_fraction = (position - np.array(decision_map.extent[::2])) / np.ptp(
        np.reshape(decision_map.extent, (2, 2)), axis=1
    )
    screen_point = {
        "x": box["x"] + x_fraction * box["width"],
        "y": box["y"] + (1 - y_fraction) * box["height"],
    }
    send = root.parent.execute_cdp_cmd
    if touch:
        send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [screen_point]})
        send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    else:
        send("Input.dispatchMouseEvent", {"type": "mouseMoved", **screen_point})


def test_pixel_panel_shows_values_of_pixel_under_pointer(open_widget, decision_map):  # noqa: F811
    root = open_widget(decision_map.explore(layers=[]))
    root.find_element("css selector", "[type=checkbox]").click()
    for row, column in np.random.default_rng(0).integers(SIDE, size=(12, 2)):
        position = decision_map.points[row * SIDE + column]
        move_pointer(root, decision_map, position)
        heading, lines = read_panel(root, "pixel")
        sample = decision_map.backproject(position).iloc[0]
        assert heading == f"Pixel {row}, {column}"
        assert lines["prediction"] == decision_map.labels[row, column]
        assert float(lines["confidence"]) == pytest.approx(
            decision_map.confidence[row, column], abs=0.01
        )
        assert float(lines[MARKUP].split()[0]) == pytest.approx(sample[MARKUP], abs=0.005)
        assert (lines["kind"], lines["gone"]) == (sample["kind"], "missing")


@pytest.mark.parametrize("touch", [False, True])
def test_sample_panel_shows_values_of_sample_under_pointer(open_widget, decision_map, touch):  # noqa: F811
    root = open_widget(decision_map.explore(layers=[]))
    if touch:
        metrics = {"width": PHONE, "height": 900, "deviceScaleFactor": 1, "mobile": True}
        root.parent.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        assert root.parent.execute_script("return document.documentElement.scrollWidth") <= PHONE
    for row in (7, 20, 33):
        move_pointer(root, decision_map, decision_map.embedding[row], touch)
        heading, lines = read_panel(root, "real-sample")
        assert heading == f"Sample id {row}" and ("misclassified" in lines) == (row == 7)
        assert [lines["label"], lines["prediction"]] == [
            decision_map.y[row],
            decision_map.predictions[row],
        ]
        assert [float(lines[MARKUP]), float(lines["b"]), lines["kind"]] == list(
            decision_map.X.iloc[row, :3]
        )
        assert lines["gone"] == "missing"


def test_keyboard_selects_pixels_and_marked_samples(open_widget, decision_map):  # noqa: F811
    comparison = decision_map.compare(
        lambda inputs: predict_probability(inputs.assign(**{MARKUP: -1}))
    )
    root = open_widget(comparison.explore(layers=[]))
    root.find_element("tag name", "canvas").send_keys(Keys.UP, Keys.LEFT, Keys.SHIFT + Keys.LEFT)
    assert read_panel(root, "pixel")[0] == "Pixel 21, 9"
    root.find_elements("tag name", "button")[1].send_keys(Keys.ENTER)
    heading, lines = read_panel(root, "real-sample")
    assert (
        heading == f"Sample {comparison.flips['margin'].idxmin()}" and "changed prediction" in lines
    )
    assert (lines["prediction"], lines["other prediction"]) == ("yes", "no")


def test_slider_flags_out_of_range_values_and_layers_keep_legend(open_widget, decision_map):  # noqa: F811
    root = open_widget(
        decision_map.explore({"still": decision_map, "moved": decision_map.along(MARKUP, 10)})
    )
    canvas, original = root.find_element("tag name", "canvas"), read_panel(root, "pixel")[1]
    zones = capture_screenshot(canvas)
    assert not any("outside" in line for line in original)
    root.find_element("css selector", "[type=range]").send_keys(Keys.RIGHT)
    lines, moved = read_panel(root, "pixel")[1], capture_screenshot(canvas)
    value, _, remark = lines[MARKUP].partition(" ")
    assert float(value) == pytest.approx(float(original[MARKUP]) + 10, abs=0.01)
    assert "1 value is outside the data's range" in lines and remark.startswith("(data: ")
    Select(root.find_element("tag name", "select")).select_by_index(2)
    assert (
        np.abs(moved - zones).mean() > 5 and np.abs(capture_screenshot(canvas) - moved).mean() > 5
    )
    legend = root.find_element("class name", "legend").text
    assert (
        re.search(r"(?s)no.*yes.*distance to the nearest sample", legend) and "moved" in root.text
    )


def test_noise_images_are_accurate_within_page_size_limit(open_widget):  # noqa: F811
    X = np.random.default_rng(0).random((300, 28, 28))
    fitted = LogisticRegression().fit(X.reshape(300, -1), np.arange(300) % 3)
    decision_map = pw.decision_map(
        lambda inputs: fitted.predict_proba(inputs.reshape(len(inputs), -1)), X, None, "pca", 50
    )
    root = open_widget(
        decision_map.explore(
            {step: decision_map.along("x5", step) for step in range(21)}, layers=[]
        )
    )
    root.find_elements("tag name", "button")[1].click()
    row = int(read_panel(root, "real-sample")[0].split()[1])
    script = "return [...arguments[0].getContext('2d').getImageData(0, 0, 28, 28).data]"
    for panel, expected in [
        ("real-sample", X[row]),
        ("pixel", decision_map.backproject(decision_map.embedding[row])),
    ]:
        image = root.find_element("css selector", f".{panel} canvas")
        gray = np.array(root.parent.execute_script(script, image)[::4]) / 255
        assert np.abs(gray - expected.ravel()).max() < 0.02


def search_sample(root, query):
    """Submit `query` by keyboard, and return the heading and lines of the sample panel."""
    box = root.find_element("css selector", "[type=search]")
    box.clear()
    box.send_keys(query, Keys.ENTER)
    return read_panel(root, "real-sample")


def build_plane_map(X, y=None, **options):
    """Return a map of the first two columns of `X`, whose class is that of x0 + x1 > 0."""

    def predict_sum(inputs):
        return 1 / (1 + np.exp(-np.asarray(inputs)[:, :2].astype(float).sum(axis=1)))

    embedding = np.asarray(X)[:, :2].astype(float)
    return pw.decision_map(
        predict_sum, X, y, resolution=12, projection=embedding, inverse="linear", **options
    )


def test_coincident_samples_are_counted_and_each_is_reachable(open_widget):  # noqa: F811
    X = np.repeat([[-1.0, -2], [2, 1], [1, -2], [-1, 2]], [3, 4, 1, 1], axis=0)
    decision_map = build_plane_map(X, [0, 0, 0, 1, 0, 1, 1, 0, 1])
    root, expected = (
        open_widget(decision_map.explore(layers=[])),
        {f"Sample {i}" for i in range(3, 7)},
    )
    for select_next in [
        lambda: move_pointer(root, decision_map, X[3], touch=True),
        lambda: root.find_element("tag name", "canvas").send_keys(Keys.ENTER),
        lambda: root.find_element("css selector", ".real-sample button").click(),
    ]:
        headings = set()
        for _ in expected:
            select_next()
            headings.add(read_panel(root, "real-sample")[0])
        assert headings == expected
    assert "This dot holds 4 samples, 1 marked “misclassified”" in root.text


def test_least_usual_values_include_rare_level_and_missing_value(open_widget):  # noqa: F811
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(100, 10))).add_prefix("number")
    X[[f"level{i}" for i in range(20)]] = np.where(rng.random((100, 20)) < 0.9, "usual", "other")
    X = X.assign(rare=["x"] * 5 + ["y"] * 95, flag=[1] * 4 + [0] * 96, gone=X["number0"][3:])
    root = open_widget(build_plane_map(X).explore(layers=[]))
    lines = search_sample(root, "2")[1]
    assert (lines["rare"], lines["flag"], lines["gone"]) == ("x", "1", "missing")
    assert not {"rare", "flag"} & set(search_sample(root, "50")[1])


def test_misdrawn_mark_agrees_with_both_panels(open_widget):  # noqa: F811
    X = np.random.default_rng(0).normal(size=(200, 2))
    decision_map = build_plane_map(X)
    root, marks = open_widget(decision_map.explore(layers=[])), []
    for index in decision_map.rows["margin"].nsmallest(10).index:
        move_pointer(root, decision_map, X[index] + 0.03)
        pixel, sample = read_panel(root, "pixel")[1], read_panel(root, "real-sample")[1]
        marks.append("misdrawn sample" in sample)
        assert marks[-1] == (pixel["prediction"] != sample["prediction"])
    assert any(marks) and not all(marks)


def test_search_finds_displayed_and_omitted_rows(open_widget, monkeypatch):  # noqa: F811
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), index=np.arange(40) + 1200)
    decision_map = build_plane_map(X.add_prefix("x"))
    root = open_widget(decision_map.explore(layers=[]))
    assert search_sample(root, " 1,207")[0] == "Sample 1207"
    assert "Sample" not in search_sample(root, "7")[0] and "No sample" in root.text
    monkeypatch.setattr(map_explorer, "MAX_SAMPLES", 1)
    root = open_widget(decision_map.explore(layers=[]))
    search_sample(root, "1207")
    row, column = divmod(decision_map.grid.find_pixels(decision_map.embedding)[7], 12)
    assert read_panel(root, "pixel")[0] == f"Pixel {row}, {column}" and "not among" in root.text


def test_uncalibrated_scores_are_not_called_probabilities(open_widget):  # noqa: F811
    X = np.random.default_rng(0).normal(size=(40, 2))
    decision_map = pw.decision_map(LinearSVC().fit(X, X[:, 0] > 0), X, None, "pca", 12)
    root = open_widget(decision_map.explore(layers=[]))
    assert "uncalibrated score" in search_sample(root, "3")[1]
    assert "probab" not in root.get_attribute("textContent")
    ax = decision_map.plot(Figure().subplots(), "confidence")
    assert ax.child_axes[0].get_ylabel().startswith("uncalibrated score")


def test_texts_are_shown_literally_and_pixels_list_nearest_samples(open_widget):  # noqa: F811
    X = np.random.default_rng(0).normal(size=(40, 5))
    texts = [f"{MARKUP} $x$ \\n 猫 sentence {i}." for i in range(40)]
    decision_map = build_plane_map(X, samples=texts)
    root = open_widget(decision_map.explore(layers=[]))
    assert search_sample(root, "SENTENCE 17.")[0] == "Sample 17"
    assert root.find_element("css selector", ".real-sample .preview").text == texts[17]
    pixel = decision_map.grid.find_pixels(decision_map.embedding)[[17]]
    features = decision_map.surface.inverse(decision_map.points[pixel])
    nearest = cdist(features, decision_map.space.transform(X))[0].argsort()[:4]
    neighbors = root.find_elements("css selector", ".neighbors .preview")
    assert [each.text for each in neighbors] == [texts[i] for i in nearest]
    assert "synthetic" not in root.text
    root.find_elements("css selector", ".neighbors button")[3].send_keys(Keys.ENTER)
    assert read_panel(root, "real-sample")[0] == f"Sample {nearest[3]}"


def test_thumbnails_of_noise_fit_the_page_and_match_their_samples(open_widget):  # noqa: F811
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(4000, 32, 32, 1), dtype=np.uint8)
    root = open_widget(
        build_plane_map(rng.normal(size=(4000, 2)), samples=images).explore(layers=[])
    )
    root.find_elements("tag name", "button")[1].click()
    index = int(read_panel(root, "real-sample")[0].split()[1])
    source = root.find_element("css selector", ".real-sample img").get_attribute("src")
    shown = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).convert("L")
    assert np.array_equal(shown, images[index, ..., 0])


def test_focus_restricts_colors_and_samples(open_widget, decision_map):  # noqa: F811
    root = open_widget(decision_map.explore(layers=[], focus="yes"))
    canvas, legend = (
        root.find_element("tag name", "canvas"),
        root.find_element("class name", "legend"),
    )

    def compute_colored_share():
        return np.mean(np.ptp(capture_screenshot(canvas), axis=2) > 10)

    assert compute_colored_share() == pytest.approx(np.mean(decision_map.labels == "yes"), abs=0.05)
    legend.find_element("tag name", "button").click()
    assert compute_colored_share() > 0.95
    root.parent.switch_to.active_element.send_keys(Keys.DOWN, Keys.DOWN)
    assert "yes" in legend.text and "no" not in legend.text
    for _ in range(5):
        root.find_elements("tag name", "button")[1].click()
        lines = read_panel(root, "real-sample")[1]
        assert "yes" in (lines["label"], lines["prediction"])


@pytest.mark.parametrize("shape", [(3, 8, 8), (192,)])
def test_hidden_layer_map_shows_real_samples_only(open_widget, shape):  # noqa: F811
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Flatten(), torch.nn.Linear(192, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3)
    X, thumbnail_count = torch.randn(30, *shape), int(len(shape) > 1)
    decision_map = pw.decision_map(
        torch.nn.Sequential(*layers), X, None, "pca", 12, feature_layer="penultimate"
    )
    root = open_widget(decision_map.explore())
    assert search_sample(root, "5")[1]["prediction"] == str(decision_map.predictions[5])
    assert len(root.find_elements("tag name", "img")) == 5 * thumbnail_count
    assert "synthetic" not in root.text
    ax = decision_map.plot_gallery("low_margin", 3, ax=Figure().subplots())
    assert len(ax.child_axes) == 3 * thumbnail_count


def test_window_without_samples_has_no_neighbors(open_widget, decision_map):  # noqa: F811
    root = open_widget(decision_map.window((50, 51, 50, 51), 5).explore(layers=[]))
    move_pointer(root, decision_map, np.zeros(2))
    assert "Nearest" not in root.text and "0 of 80 samples" in root.text
