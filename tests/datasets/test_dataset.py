import pytest

import planewise as pw

SHAPES = {
    "blobs10": (6000, 10, 10),
    "blobs100": (6000, 100, 10),
    "mnist": (5000, 784, 10),
    "fashion": (6000, 784, 10),
    "iris": (150, 4, 3),
    "housing": (506, 13, 0),
    "heart": (303, 13, 2),
    "seeds": (210, 7, 3),
    "wine": (178, 13, 3),
    "glass": (214, 9, 6),
    "pbmc": (700, 765, 10),
}


@pytest.mark.parametrize("name", SHAPES)
def test_load_dataset_returns_complete_unscaled_table(name):
    data = pw.load_dataset(name)
    assert (*data.X.shape, 0 if data.y is None else data.y.nunique()) == SHAPES[name]
    assert data.X.columns.is_unique and data.X.notna().all(axis=None)
    assert data.X.max(axis=None) > 1
    assert data.y is None or data.y.notna().all()


@pytest.mark.parametrize("name", ["mnist", "fashion"])
def test_image_sample_is_shuffled_and_stratified(name):
    labels = pw.load_dataset(name).y
    assert labels[:100].nunique() == 10 and labels.value_counts().nunique() == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("minst", "'mnist'"), ("har", "planewise fetch har"), ("banking77", "fetch banking77")],
)
def test_load_dataset_rejects_unknown_or_absent_data_set(name, message):
    with pytest.raises(pw.InputError, match=message):
        pw.load_dataset(name)
