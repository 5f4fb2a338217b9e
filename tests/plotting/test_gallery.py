"""Tests of `DecisionMap.plot_gallery`."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.special import softmax

import planewise as pw

X = np.random.default_rng(0).normal(size=(60, 12))
CLASSES = np.array(["$a$", "b", "c"])
PREDICTED = X[:, :3].argmax(axis=1)
ERRORS = [3, 10, 20, 41]
LABELS = CLASSES[(PREDICTED + np.isin(np.arange(60), ERRORS)) % 3]


def predict_proba(inputs):
    return softmax(np.asarray(inputs).reshape(len(inputs), -1)[:, :3], axis=1)


def build_map(inputs=X, y=LABELS, **options):
    return pw.decision_map(predict_proba, inputs, y, "pca", 10, classes=CLASSES, **options)


def draw_gallery(decision_map, *args, **options):
    """Render a gallery, and return its axes and the index of each of its samples."""
    ax = decision_map.plot_gallery(*args, ax=Figure((7, 7)).subplots(), **options)
    ax.figure.savefig(io.BytesIO(), dpi=20)
    captions = [text.get_text() for text in ax.texts if "margin" in text.get_text()]
    return ax, [int(caption.split(",")[0]) for caption in captions]


def test_error_gallery_shows_texts_literally_by_decreasing_margin():
    texts = [rf"$\frac{{{i}$ <b>\$5</b>" for i in range(60)]
    decision_map = build_map(samples=texts)
    ax, indices = draw_gallery(decision_map, "errors")
    assert indices == list(decision_map.rows["margin"][ERRORS].nlargest(4).index)
    assert [text.get_text() for text in ax.texts[1::2]] == [texts[i] for i in indices]
    assert f"label: {LABELS[indices[0]]}" in ax.texts[0].get_text()


def test_low_margin_gallery_shows_thumbnails_by_increasing_margin():
    images = np.random.default_rng(1).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
    decision_map = build_map(y=None, samples=images)
    ax, indices = draw_gallery(decision_map, "low_margin", 5)
    assert indices == list(decision_map.rows["margin"].nsmallest(5).index)
    assert np.array_equal([cell.images[0].get_array() for cell in ax.child_axes], images[indices])


@pytest.mark.parametrize("shape", [(3, 4), (1, 3, 4), (3, 4, 1), (12,)])
def test_gallery_shows_inputs_as_images(shape):
    image = (3, 4) if shape == (12,) else None
    ax, indices = draw_gallery(build_map(X.reshape(60, *shape)), count=1, image=image)
    shown = ax.child_axes[0].images[0].get_array()
    assert shown.shape == (3, 4) and np.corrcoef(shown.ravel(), X[indices[0]])[0, 1] > 0.99


def test_pair_gallery_lists_confusions_first_with_table_values():
    frame = pd.DataFrame(X.round(2), index=np.arange(60) + 100).add_prefix("$")
    decision_map = build_map(frame)
    ax, indices = draw_gallery(decision_map, ("c", "$a$"), 60)
    rows = decision_map.rows.query("label != 'b' and prediction != 'b'")
    confused = rows.query("label != prediction").index
    assert sorted(indices) == list(rows.index) and len(confused) > 0
    assert set(indices[: len(confused)]) == set(confused)
    assert ax.texts[1].get_text().startswith(f"$0={frame.loc[indices[0], '$0']:g}, $1=")


def test_gallery_without_errors_says_so():
    ax, indices = draw_gallery(build_map(y=CLASSES[PREDICTED]))
    assert indices == [] and ax.get_title("left") == "No misclassified samples"


@pytest.mark.parametrize(
    ("kind", "message"),
    [("errors", "requires labels"), ("error", "closest"), (("b", "b"), "two"), (("b", "z"), "'z'")],
)
def test_gallery_rejects_invalid_kind(kind, message):
    with pytest.raises(pw.InputError, match=message):
        build_map(y=None).plot_gallery(kind)
