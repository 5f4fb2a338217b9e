"""Data sets that load by name: bundled, synthetic, or downloaded and validated by content.

`data/README.md` credits their creators.
"""

import http.client
import io
import shutil
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from planewise.paths import PROJECT_ROOT, get_data_directory, write_atomically
from planewise.tables import get_feature_names
from planewise.validation import InputError, validate_choice

NOTE_COLUMNS = ["what", "which", "why"]
#: A global, so that the cache key of any function that reads these files covers their content.
PUBLISHED_TABLE_PATHS = {
    file.stem: file for file in sorted((PROJECT_ROOT / "data" / "published").glob("*.csv"))
}

type LabeledTable = tuple[pd.DataFrame, pd.Series | None]

HAR_DIRECTORY = "UCI HAR Dataset"
HAR_CLASS_COUNTS = [1226, 1073, 986, 1286, 1374, 1407]
HAR_FIRST_VALUES = [0.28858451, -0.020294171]
HAR_FEATURE_COUNT = 561
BANKING_ROW_COUNTS = {"train": 10_003, "test": 3080}
BANKING_FIRST_TEXT = "I am still waiting on my card?"
BANKING_CLASS_COUNT = 77


@dataclass(frozen=True, eq=False)
class Dataset:
    """A feature table with its labels and the reader's notes.

    Attributes
    ----------
    name : str
    X : DataFrame of shape (n_samples, n_features)
        Unscaled features.
    y : Series of shape (n_samples,) or None
    notes : DataFrame
        Each exclusion, type conversion and assumption, in the columns `what`, `which` and `why`.
    row_numbers : ndarray of shape (n_samples,) or None
        One-based row numbers in the source file, as in a spreadsheet. None for bundled data.
    """

    name: str
    X: pd.DataFrame
    y: pd.Series | None = None
    notes: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=NOTE_COLUMNS))
    row_numbers: np.ndarray | None = None

    @property
    def left_out(self) -> pd.DataFrame:
        """The notes on excluded rows, columns, sheets and arrays."""
        return self.notes.loc[[what.endswith("left out") for what in self.notes["what"]]]

    def select_rows(self, positions: np.ndarray) -> Self:
        """Select rows by position.

        Parameters
        ----------
        positions : ndarray of int or bool

        Returns
        -------
        Dataset
        """
        y = None if self.y is None else self.y.iloc[positions]
        row_numbers = None if self.row_numbers is None else self.row_numbers[positions]
        return replace(self, X=self.X.iloc[positions], y=y, row_numbers=row_numbers)

    def __repr__(self) -> str:
        n_rows, n_features = self.X.shape
        classes = "no labels"
        if self.y is not None:
            classes = f"{self.y.nunique()} classes in {self.y.name!r}"
        return f"Dataset({self.name!r}: {n_rows:,} rows x {n_features:,} features, {classes})"


def make_blobs_table(n_features: int, n_samples: int = 6000, centers: int = 10) -> LabeledTable:
    """Generate isotropic Gaussian blobs of intrinsic dimension `n_features`, with their labels."""
    from sklearn.datasets import make_blobs

    X, y = make_blobs(n_samples, n_features, centers=centers, cluster_std=1, random_state=0)
    return pd.DataFrame(X, columns=get_feature_names(X)), pd.Series(y, name="blob")


def _load_from_sklearn(name: str, label: str) -> LabeledTable:
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")(as_frame=True)
    return bunch.data, pd.Series(np.asarray(bunch.target_names)[bunch.target], name=label)


def _load_bundled(file_name: str, label: str | None) -> LabeledTable:
    path = PROJECT_ROOT / "data" / file_name
    table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    labels = table.pop(label) if label else None
    return pd.DataFrame(table.to_numpy(float), columns=table.columns), labels


@dataclass(frozen=True)
class Download:
    """The sources, local files and parser of a downloadable data set."""

    title: str
    terms: str
    urls: Sequence[str]  # Tried in order. For a data set of several files, their directory's URL.
    files: Sequence[str]  # Relative to the data directory.
    parse: Callable[..., LabeledTable]  # Takes one path per file; raises if the content is wrong.

    @property
    def paths(self) -> list[Path]:
        return [get_data_directory() / file for file in self.files]

    def read_files(self, paths: Sequence[Path], source: object) -> LabeledTable:
        """Parse and validate `paths`. An error message names `source`."""
        try:
            return self.parse(*paths)
        except (zipfile.BadZipFile, zlib.error, LookupError, ValueError) as error:
            raise InputError(f"{source} does not hold {self.title}: {error}") from error

    def fetch(self, url: str | None = None) -> Path:
        """Download all files, and replace the local ones only if the content is valid."""
        failures = []
        for source in [url] if url else self.urls:
            try:
                with ExitStack() as stack:
                    temporary_paths = [stack.enter_context(write_atomically(p)) for p in self.paths]
                    for path, temporary_path in zip(self.paths, temporary_paths, strict=True):
                        file_url = f"{source.rstrip('/')}/{path.name}"
                        _download_file(file_url if len(self.files) > 1 else source, temporary_path)
                    self.read_files(temporary_paths, source)
                return get_data_directory() / Path(self.files[0]).parts[0]
            except InputError as error:
                failures.append(str(error))
        raise InputError("; ".join(failures))


def _download_file(url: str, path: Path) -> None:
    try:
        with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"Could not download {url} to {path.parent}: {error}") from error


def _parse_har(path: Path) -> LabeledTable:
    with zipfile.ZipFile(path) as archive:
        if f"{HAR_DIRECTORY}.zip" in archive.namelist():  # The first URL nests the second's file.
            archive = zipfile.ZipFile(io.BytesIO(archive.read(f"{HAR_DIRECTORY}.zip")))
        X = np.loadtxt(archive.open(f"{HAR_DIRECTORY}/train/X_train.txt"))
        y = np.loadtxt(archive.open(f"{HAR_DIRECTORY}/train/y_train.txt"), int)
        features = np.loadtxt(archive.open(f"{HAR_DIRECTORY}/features.txt"), str)
        activities = np.loadtxt(archive.open(f"{HAR_DIRECTORY}/activity_labels.txt"), str)
    has_shape = X.shape == (sum(HAR_CLASS_COUNTS), HAR_FEATURE_COUNT)
    has_counts = np.bincount(y)[1:].tolist() == HAR_CLASS_COUNTS
    if not (has_shape and has_counts and np.allclose(X[0, :2], HAR_FIRST_VALUES)):
        raise ValueError("its shape, class counts or first values differ.")
    # Duplicate feature names get their column number as a suffix.
    names = pd.Series(features[:, 1])
    names = names.mask(names.duplicated(keep=False), names + " #" + features[:, 0])
    labels = pd.Series(np.char.lower(activities[y - 1, 1]), name="activity")
    return pd.DataFrame(X, columns=names), labels


def _parse_banking77(train_path: Path, test_path: Path) -> LabeledTable:
    splits = {"train": pd.read_csv(train_path), "test": pd.read_csv(test_path)}
    table = pd.concat(splits, names=["split", "row"])[["text", "category"]]
    has_counts = {name: len(split) for name, split in splits.items()} == BANKING_ROW_COUNTS
    has_classes = table["category"].nunique(dropna=False) == BANKING_CLASS_COUNT
    if not (has_counts and has_classes and table["text"].iloc[0] == BANKING_FIRST_TEXT):
        raise ValueError("its row counts, intents or first query differ.")
    return table[["text"]], table["category"].rename("intent")


DOWNLOADS = {
    "har": Download(
        "HAR",
        "Its terms forbid commercial use.",
        [
            "https://archive.ics.uci.edu/static/public/240/human+activity+recognition+using+smartphones.zip",
            "https://archive.ics.uci.edu/ml/machine-learning-databases/00240/UCI%20HAR%20Dataset.zip",
        ],
        [f"{HAR_DIRECTORY}.zip"],
        _parse_har,
    ),
    "banking77": Download(
        "Banking77",
        "Its license is CC BY 4.0: credit Casanueva et al. (2020).",
        [
            "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data"
        ],
        ["banking77/train.csv", "banking77/test.csv"],
        _parse_banking77,
    ),
}


def fetch_dataset(name: str, url: str | None = None) -> Path:
    """Download the data set `name`, from `url` if given, and return its file or directory."""
    return DOWNLOADS[validate_choice("downloadable data set", name, DOWNLOADS)].fetch(url)


def is_available(name: str) -> bool:
    """Return False if `name` is a downloadable data set whose files are absent."""
    return name not in DOWNLOADS or all(path.exists() for path in DOWNLOADS[name].paths)


def _load_download(name: str) -> LabeledTable:
    """Read the local files of the downloadable data set `name`."""
    download = DOWNLOADS[name]
    if not is_available(name):
        raise InputError(
            f"{download.title} is not in {get_data_directory()}. "
            f"Run `planewise fetch {name}`, or set PLANEWISE_DATA."
        )
    return download.read_files(download.paths, get_data_directory())


_LOADERS: dict[str, Callable[[], LabeledTable]] = {
    **{f"blobs{n}": partial(make_blobs_table, n) for n in (10, 30, 100)},
    **{name: partial(_load_download, name) for name in DOWNLOADS},
    "mnist": partial(_load_bundled, "mnist.parquet", "digit"),
    "fashion": partial(_load_bundled, "fashion.parquet", "article"),
    "iris": partial(_load_from_sklearn, "iris", "species"),
    "housing": partial(_load_bundled, "housing.csv", None),
    "heart": partial(_load_bundled, "heart.csv", "disease"),
    "seeds": partial(_load_bundled, "seeds.csv", "variety"),
    "wine": partial(_load_from_sklearn, "wine", "cultivar"),
    "glass": partial(_load_bundled, "glass.csv", "type"),
    "pbmc": partial(_load_bundled, "pbmc.parquet", "cell type"),
}


def load_dataset(name: str) -> Dataset:
    """Load a data set by name, unscaled.

    Parameters
    ----------
    name : str
        One of blobs10, blobs30, blobs100, mnist, fashion, iris, housing, heart, seeds, wine, glass
        and pbmc; or har or banking77, which `planewise fetch NAME` downloads. Banking77 has one
        column, `text`, and is indexed by its official split: `X.loc["train"]`, `y.loc["test"]`.

    Returns
    -------
    Dataset

    Examples
    --------
    >>> import planewise as pw
    >>> pw.load_dataset("iris")
    Dataset('iris': 150 rows x 4 features, 3 classes in 'species')
    """
    return Dataset(name, *_LOADERS[validate_choice("data set", name, _LOADERS)]())


def load_published_table(source: str) -> pd.DataFrame:
    """Load the table of published results named `source`, such as `maps-table2`."""
    validate_choice("table", source, PUBLISHED_TABLE_PATHS)
    return pd.read_csv(PUBLISHED_TABLE_PATHS[source])
