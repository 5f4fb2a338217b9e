import io

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib import pyplot as plt
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist
from skimage.color import rgb2lab

import planewise as pw
from planewise.plotting.data import ERROR_MARK, FLIP_MARK
from planewise.plotting.style import (
    PALETTE,
    compute_zone_color,
    create_panels,
    get_class_colors,
    use_style,
)


def test_class_colors_match_legend_when_a_class_has_no_pixel():
    names = np.array([f"$class_{i:02}$" for i in range(12)])
    X = np.column_stack([np.arange(120) / 10, np.random.default_rng(0).random(120)])

    def predict_proba(inputs):
        class_indices = np.clip(inputs[:, 0], 0, 11).astype(int)
        return np.eye(12)[np.where(class_indices == 4, 3, class_indices)]

    decision_map = pw.decision_map(predict_proba, X, names[np.arange(120) // 10], "pca", 60)
    assert decision_map.missing_classes == [names[4]] and names[4] in repr(decision_map)
    ax = decision_map.plot(Figure().subplots())
    patches, labels = ax.get_legend().legend_handles[:12], ax.get_legend().get_texts()[:12]
    legend = np.array([patch.get_color() for patch in patches])
    assert len(np.unique(legend, axis=0)) == 12
    assert [label.get_text().strip() for label in labels] == [
        name + " (no pixel)" * (i == 4) for i, name in enumerate(names)
    ]
    assert not any(label.get_parse_math() for label in labels)
    markers = next(
        collection for collection in ax.collections if len(collection.get_offsets()) == 120
    )
    handles = np.array([patch.get_markerfacecolor() for patch in patches])
    assert np.allclose(markers.get_facecolors()[:, :3], handles[np.arange(120) // 10])
    assert np.allclose(
        ax.images[0].get_array(), legend[np.searchsorted(names, decision_map.labels)]
    )


def compute_min_color_distance(first, second):
    """Return the minimum CIELAB distance between colors of different index; 2.3 is noticeable."""
    distances = cdist(rgb2lab(first), rgb2lab(second))
    return distances[~np.eye(len(distances), dtype=bool)].min()


def test_ten_zone_colors_differ_from_each_other_and_from_markers():
    ax = build_striped_map(list("abcdefghij")).plot(Figure().subplots())
    handles = ax.get_legend().legend_handles[:10]
    zones = np.array([handle.get_color() for handle in handles])
    markers = np.array([handle.get_markerfacecolor() for handle in handles])
    assert compute_min_color_distance(zones, zones) > 20
    assert np.linalg.norm(rgb2lab(zones) - rgb2lab(markers), axis=1).min() > 20
    control = 1 - 0.6 * (1 - to_rgba_array(PALETTE[:10])[:, :3])
    assert compute_min_color_distance(control, control) < 20
    assert sorted(text.get_text() for text in ax.texts) == list("abcdefghij")


def test_get_class_colors_returns_60_distinct_colors():
    assert len(np.unique(get_class_colors(60).round(2), axis=0)) == 60


def build_striped_map(names):
    X = np.column_stack([np.linspace(0, len(names), 120, endpoint=False), np.arange(120) % 7])

    def predict_proba(inputs):
        return np.eye(len(names))[np.clip(inputs[:, 0], 0, len(names) - 1).astype(int)]

    return pw.decision_map(predict_proba, X, np.sort(names)[X[:, 0].astype(int)], "pca", 30)


@pytest.mark.parametrize("layout", [None, "constrained", "tight"])
def test_legends_and_colorbars_stay_within_axes_bounds(layout):
    figure = Figure((9, 7), layout=layout)
    axes = figure.subplots(2, 2).ravel()
    build_striped_map(["a", "b"]).plot(axes[0])
    build_striped_map([f"class {i}" for i in range(30)]).plot(axes[1])
    build_striped_map(["a", "b"]).plot(axes[2], "stretch")
    build_striped_map(["a" * 119 + "1", "a" * 119 + "2"]).plot(axes[3])
    figure.draw_without_rendering()
    for ax in axes:
        bounds = ax.get_position(original=True).transformed(figure.transFigure).padded(2)
        handle = (ax.child_axes or [ax.get_legend()])[0].get_tightbbox()
        assert bounds.contains(handle.x0, handle.y0 + 5) and bounds.contains(
            handle.x1, handle.y1 - 5
        )
        assert handle.x0 >= ax.bbox.x1 and ax.bbox.width > 0.55 * bounds.width
    assert len({text.get_text() for text in axes[3].get_legend().get_texts()[:2]}) == 2


def test_plot_values_draws_array_and_supports_shared_legend():
    decision_map, figure = build_striped_map(["a", "b"]), Figure(layout="constrained")
    left, right = figure.subplots(1, 2)
    assert decision_map.plot(left, legend=False).get_legend() is None
    image = decision_map.plot_values(decision_map.points[:, 0], right, legend=False, vmax=9)
    assert np.array_equal(image.get_array().ravel(), decision_map.points[:, 0])
    assert image.get_clim()[1] == 9 and tuple(image.get_extent()) == decision_map.extent
    assert 0 < np.mean(right.images[1].get_array()[..., 3] > 0) < 0.3
    legend = pw.shared_legend(figure, [decision_map, decision_map.along("x0", 100)], samples=False)
    assert [text.get_text().strip() for text in legend.get_texts()] == ["a", "b", "extrapolation"]
    with pytest.raises(pw.InputError, match="same classes"):
        pw.shared_legend(figure, [decision_map, build_striped_map(["a", "c"])])
    with pytest.raises(pw.InputError, match=r"\(30, 30\)"):
        decision_map.plot_values([1, 2])


def get_mark_positions(ax, name):
    return next(
        collection for collection in ax.collections if collection.get_label() == name
    ).get_offsets()


def test_misclassified_samples_outside_extent_are_marked():
    decision_map = build_striped_map(["a", "b"])
    test_map = decision_map.with_rows(
        [[0.2, 3], [0.4, 2], [1.8, 1], [1.6, 50]], ["a", "b", "b", "a"]
    )
    rings = get_mark_positions(test_map.plot(Figure().subplots()), ERROR_MARK)
    assert len(rings) == 2 and np.allclose(rings[0], test_map.embedding[1])
    assert (
        not np.allclose(rings[1], test_map.embedding[3])
        and np.isin(rings[1], decision_map.extent).any()
    )
    close_up = test_map.window(np.repeat(test_map.embedding[1], 2) + np.tile([-0.1, 0.1], 2))
    rings = get_mark_positions(close_up.plot(Figure().subplots()), ERROR_MARK)
    assert np.allclose(rings, test_map.embedding[[1, 3]])


def test_changed_prediction_is_marked_where_pixels_agree():
    decision_map = build_striped_map(["a", "b"])
    flipped_samples = decision_map.X[[5, 100]]

    def predict_other(inputs):
        is_flipped = (inputs[:, None] == flipped_samples).all(axis=2).any(axis=1)
        return np.eye(2)[((inputs[:, 0] >= 1) ^ is_flipped).astype(int)]

    comparison = decision_map.compare(predict_other)
    assert not comparison.disagreement.any()
    ax = comparison.plot(Figure().subplots(), extrapolation=False)
    assert np.allclose(get_mark_positions(ax, FLIP_MARK), decision_map.embedding[[5, 100]])
    assert not any(getattr(collection, "hatches", None) for collection in ax.collections)
    shifted = decision_map.compare(lambda inputs: np.eye(2)[(inputs[:, 0] >= 1.5).astype(int)])
    ax = shifted.plot(Figure().subplots(), extrapolation=False)
    assert len(get_mark_positions(ax, FLIP_MARK)) == 30
    assert any(getattr(collection, "hatches", None) for collection in ax.collections)


@pytest.mark.parametrize("layer", [None, "confidence"])
def test_hue_colors_samples_by_feature(layer):
    decision_map = build_striped_map(["a", "b"])

    def get_fill_colors(hue):
        ax = decision_map.plot(Figure().subplots(), layer, extrapolation=False, hue=hue)
        assert {"a", "b"} == {text.get_text() for text in ax.texts}
        return ax.collections[0].get_facecolors()

    assert np.all(np.diff(rgb2lab(get_fill_colors("x1")[:7, :3])[:, 0]) > 0)
    levels = get_fill_colors(np.resize(["oak", "elm", None], 120))
    assert len(np.unique(levels, axis=0)) == 3 and (levels[2::3] == 1).all()
    for invalid_hue, message in [("x9", "x1"), ([1, 2], "120")]:
        with pytest.raises(pw.InputError, match=message):
            get_fill_colors(invalid_hue)


def test_new_figures_stay_registered_with_pyplot():
    for figure in (build_striped_map(["a", "b"]).plot().figure, create_panels()[0]):
        assert plt.fignum_exists(figure.number)
        plt.close(figure)


@pytest.mark.filterwarnings("error")
def test_chinese_labels_use_fallback_font(tmp_path, monkeypatch):
    default_fonts = [
        font for font in font_manager.fontManager.ttflist if font.name == "DejaVu Sans"
    ]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", default_fonts)
    decision_map = build_striped_map(["猫", "狗"])
    with pytest.warns(UserWarning, match="missing from"):
        decision_map.plot(Figure().subplots()).figure.savefig(io.BytesIO())

    glyphs = [".notdef", "cat", "dog"]
    builder = FontBuilder(1000, isTTF=True)
    builder.setupGlyphOrder(glyphs)
    builder.setupCharacterMap({ord("猫"): "cat", ord("狗"): "dog"})
    builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in glyphs})
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Pets", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(tmp_path / "pets.ttf")
    font_manager.fontManager.addfont(tmp_path / "pets.ttf")
    ax = decision_map.plot(Figure().subplots())
    ax.figure.savefig(io.BytesIO())
    assert "Pets" in ax.get_legend().get_texts()[0].get_fontfamily()


def test_use_style_restores_rcparams_except_interactive_mode():
    with plt.rc_context({"interactive": False, "font.size": 20}):
        use_style(plt.rcParams.update)(interactive=True)  # as the inline backend does on loading
        assert plt.isinteractive() and plt.rcParams["font.size"] == 20


def build_voronoi_map(class_count, output_count=None):
    """Return a map whose zones are the last `class_count` of `output_count` outputs."""
    centers = np.random.default_rng(0).random((class_count, 2))
    names = np.array([f"intent_number_{i:04}" for i in range(output_count or class_count)])
    X = np.vstack([centers, centers + 0.002, centers - 0.002])

    def predict_proba(inputs):
        return np.eye(len(names))[cdist(inputs, centers).argmin(axis=1) - class_count]

    y = np.tile(names[-class_count:], 3)
    return pw.decision_map(predict_proba, X, y, "pca", 60, classes=names)


def compute_min_adjacent_distance(class_indices, image):
    """Return the minimum CIELAB distance between vertically adjacent pixels of two classes."""
    distances = np.linalg.norm(np.diff(rgb2lab(image), axis=0), axis=2)
    return distances[np.diff(class_indices, axis=0) != 0].min()


def test_77_classes_have_distinct_adjacent_colors_and_disjoint_labels():
    decision_map, figure = build_voronoi_map(77), Figure((7.5, 5.4))
    ax, class_indices = decision_map.plot(figure.subplots()), decision_map.class_indices
    image = np.asarray(ax.images[0].get_array())
    assert compute_min_adjacent_distance(class_indices, image) > 20
    assert compute_min_adjacent_distance(class_indices.T, image.swapaxes(0, 1)) > 20
    control = compute_zone_color(get_class_colors(20)[class_indices % 20])
    assert compute_min_adjacent_distance(class_indices, control) < 20
    assert len(ax.get_legend().get_texts()) < 5
    label_counts = []
    for size in [(7.5, 5.4), (4, 3)]:
        figure.set_size_inches(size)
        figure.draw_without_rendering()
        boxes = [text.get_window_extent() for text in ax.texts if text.get_visible()]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
        label_counts.append(len(boxes))
    assert label_counts[0] > 77 / 2 > label_counts[1] > 5


def test_legend_lists_only_occurring_classes_of_1000_outputs():
    decision_map = build_voronoi_map(12, 1000)
    legend = decision_map.plot(Figure().subplots()).get_legend()
    names = [text.get_text().strip() for text in legend.get_texts()]
    assert [name for name in names if "intent" in name] == list(decision_map.classes[-12:])
    colors = [handle.get_color() for handle in legend.legend_handles[:12]]
    assert np.allclose(colors, compute_zone_color(get_class_colors(12)))


def test_focus_colors_only_the_given_classes():
    decision_map = build_voronoi_map(30)
    focus = list(decision_map.classes[[7, 3]])
    ax = decision_map.plot(Figure().subplots(), extrapolation=False, focus=focus, hue="x0")
    is_colored = np.ptp(ax.images[0].get_array(), axis=2) > 0
    assert np.array_equal(is_colored, np.isin(decision_map.labels, focus))
    assert [text.get_text().strip() for text in ax.get_legend().get_texts()[:2]] == focus
    assert len(ax.texts) == 2 and len(ax.collections[0].get_offsets()) == 6
    with pytest.raises(pw.InputError, match="focus class 'intent'"):
        decision_map.plot(Figure().subplots(), focus="intent")


def test_coincident_samples_scale_the_dot_and_errors_are_a_sector():
    decision_map = build_striped_map(["a", "b"])
    X, y = [[0.2, 3]] * 8 + [[1.5, 3]], ["a"] * 6 + ["b"] * 2 + ["a"]
    ax = decision_map.with_rows(X, y).plot(Figure().subplots(), extrapolation=False)
    dots, rings = ax.collections[:2]
    assert dots.get_sizes()[0] == pytest.approx(8 * dots.get_sizes()[-1])
    assert np.allclose(rings.get_paths()[0].get_extents().extents, [0, 0, 0.5, 0.5])
    assert np.allclose(rings.get_paths()[-1].get_extents().extents, [-0.5, -0.5, 0.5, 0.5])
    assert "up to 8 samples" in [text.get_text() for text in ax.get_legend().get_texts()]
