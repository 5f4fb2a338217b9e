import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from PIL import Image

import planewise as pw
from planewise.features.previews import as_previews

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 20, 30, 3), np.uint8)
CHANNELS_FIRST = torch.tensor(IMAGES).permute(0, 3, 1, 2)
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        IMAGES / 255,
        IMAGES.astype(float),
        CHANNELS_FIRST,
        (CHANNELS_FIRST / 255 - MEAN) / STD,
        [Image.fromarray(image).convert("RGBA") for image in IMAGES],
        torch.utils.data.TensorDataset(CHANNELS_FIRST, torch.arange(6)),
    ],
)
def test_thumbnails_recover_pixels_from_any_image_format(images):
    np.testing.assert_array_equal(as_previews(images, None, 6), IMAGES)


def test_thumbnails_keep_aspect_ratio_of_mixed_sizes_and_modes():
    images = [Image.new("RGB", (200, 100), (255, 0, 0)), Image.new("L", (50, 100), 128)]
    wide, tall = as_previews(images, None, 2)
    assert wide.shape == (48, 48, 3)
    assert (wide[12:36] == (255, 0, 0)).all() and not wide[:12].any()
    assert (tall[:, 12:36] == 128).all() and not tall[:, :12].any()


@pytest.mark.parametrize(
    "convert", [list, np.array, pd.Series, pl.Series, pd.DataFrame, pl.DataFrame]
)
def test_texts_stay_unchanged(convert):
    texts = ["<b>a</b>", "=1+1", "NA"]
    previews = as_previews(convert(texts), None, 3)
    assert previews.dtype == object and previews.tolist() == texts


@pytest.mark.parametrize(
    ("samples", "message"),
    [(["a"], "each of 2"), (np.zeros((2, 64)), "Reshape"), (["a", IMAGES[0]], "only texts")],
)
def test_invalid_samples_raise(samples, message):
    with pytest.raises(pw.InputError, match=message):
        as_previews(samples, None, 2)


def test_previews_follow_index_and_derived_maps():
    iris = pw.load_dataset("iris")
    X, model = iris.X[::-2], pw.fit_classifier("logistic", iris.X, iris.y)
    names = pd.Series([f"row {index}" for index in X.index], X.index)
    decision_map = pw.decision_map(model, X, None, "pca", 8, samples=names.sort_index())
    assert decision_map.samples.previews.tolist() == names.tolist()
    assert decision_map.with_rows(X[:2]).samples.previews is None
    derived = decision_map.with_rows(X[:2], samples=["a", "b"]).with_model(model)
    assert derived.samples.previews.tolist() == ["a", "b"]
