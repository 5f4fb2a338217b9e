import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from browser import serve_directory
from planewise import datasets
from planewise.cli import main
from planewise.datasets import DOWNLOADS, fetch_dataset, is_available, load_dataset
from planewise.validation import InputError


def write_har_archives(directory):
    texts = {"train/y_train": "1\n1\n2", "features": "1 a\n2 a", "activity_labels": "1 SIT\n2 WALK"}
    for name, first_row in [("plain.zip", datasets.HAR_FIRST_VALUES), ("wrong.zip", [0, 0])]:
        with zipfile.ZipFile(directory / name, "w") as archive:
            with archive.open("UCI HAR Dataset/train/X_train.txt", "w") as file:
                np.savetxt(file, [first_row, [1, 1], [2, 2]])
            for member, text in texts.items():
                archive.writestr(f"UCI HAR Dataset/{member}.txt", text)
    with zipfile.ZipFile(directory / "nested.zip", "w") as archive:
        archive.writestr("UCI HAR Dataset.names", "About")
        archive.write(directory / "plain.zip", "UCI HAR Dataset.zip")


def write_banking_directories(directory):
    train = pd.DataFrame({"text": [datasets.BANKING_FIRST_TEXT, "a,\nb"], "category": ["x", "y"]})
    test_files = {
        "valid": "text,category\nc,y\n",
        "truncated": "text,category\nc,",
        "html": "<p>Sign in",
        "empty": "",
        "incomplete": None,
    }
    for name, content in test_files.items():
        (directory / name).mkdir()
        train.to_csv(directory / name / "train.csv", index=False)
        if content is not None:
            (directory / name / "test.csv").write_text(content)


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """Serve small valid and invalid downloads on loopback, and make it every default URL."""
    monkeypatch.setenv("PLANEWISE_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(datasets, "HAR_CLASS_COUNTS", [2, 1])
    monkeypatch.setattr(datasets, "HAR_FEATURE_COUNT", 2)
    monkeypatch.setattr(datasets, "BANKING_ROW_COUNTS", {"train": 2, "test": 1})
    monkeypatch.setattr(datasets, "BANKING_CLASS_COUNT", 2)
    write_har_archives(tmp_path)
    write_banking_directories(tmp_path)
    (tmp_path / "page.html").write_text("Sign in")
    with serve_directory(tmp_path) as url:
        for name, download in DOWNLOADS.items():
            monkeypatch.setitem(DOWNLOADS, name, replace(download, urls=[f"{url}/absent.zip"]))
        yield url


@pytest.mark.parametrize("valid_name", ["plain.zip", "nested.zip"])
def test_fetch_har_keeps_only_valid_archive(server_url, capsys, tmp_path, valid_name):
    assert main(["fetch", "har", "--url", f"{server_url}/{valid_name}"]) == 0
    for name in ("wrong.zip", "page.html", "absent.zip"):
        assert main(["fetch", "har", "--url", f"{server_url}/{name}"]) == 2
        assert name in capsys.readouterr().err
    assert list((tmp_path / "data").iterdir()) == DOWNLOADS["har"].paths
    data = load_dataset("har")
    assert list(data.X) == ["a #1", "a #2"] and list(data.y) == ["sit", "sit", "walk"]


def test_fetch_banking77_replaces_both_files_or_neither(server_url, tmp_path):
    for is_fetched in (False, True):
        for name in ("truncated", "html", "empty", "incomplete"):
            with pytest.raises(InputError, match=name):
                fetch_dataset("banking77", f"{server_url}/{name}")
        assert is_available("banking77") == is_fetched
        assert len(list((tmp_path / "data" / "banking77").iterdir())) == 2 * is_fetched
        assert fetch_dataset("banking77", f"{server_url}/valid/") == tmp_path / "data" / "banking77"
    data = load_dataset("banking77")
    assert data.X.loc["train", "text"].tolist() == [datasets.BANKING_FIRST_TEXT, "a,\nb"]
    assert list(data.X) == ["text"] and data.y.loc["test"].tolist() == ["y"]


def test_fetch_dataset_tries_each_default_url(server_url):
    DOWNLOADS["har"].urls.append(f"{server_url}/page.html")
    with pytest.raises(InputError, match=r"absent\.zip.*page\.html"):
        fetch_dataset("har")
    DOWNLOADS["har"].urls.append(f"{server_url}/plain.zip")
    assert fetch_dataset("har").exists()
