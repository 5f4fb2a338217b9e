"""False positives and false negatives of the reader's heuristics."""

import bz2
import gzip
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal, assert_series_equal
from scipy import sparse

from planewise.datasets import load_dataset
from planewise.io import formats, read_table
from planewise.paths import PROJECT_ROOT
from planewise.validation import InputError

SEEDS = pd.read_csv(PROJECT_ROOT / "data" / "seeds.csv")
X = SEEDS.drop(columns="variety")
RNG = np.random.default_rng(0)


@pytest.fixture
def round_trip(tmp_path):
    def write_and_read(table, label="variety", csv_options=None, **options):
        table.to_csv(tmp_path / "t.csv", index=False, **(csv_options or {}))
        return read_table(tmp_path / "t.csv", label, **options)

    return write_and_read


def assert_seeds(data, *left_out):
    assert_frame_equal(data.X, X)
    assert data.y.tolist() == SEEDS["variety"].tolist()
    assert data.left_out["which"].tolist() == list(left_out)


def append_rows(table, *rows):
    return pd.concat([table, pd.DataFrame(rows)], ignore_index=True)


@pytest.mark.parametrize("value", [-999, 99999])
@pytest.mark.parametrize("variety", ["Kama", -999])
@pytest.mark.parametrize("count", [1, 30])
def test_sentinel_rows_are_excluded_and_logged(round_trip, value, variety, count):
    sentinels = pd.DataFrame(value, range(count), X.columns).assign(variety=variety)
    data = round_trip(pd.concat([SEEDS[:5], sentinels, SEEDS[5:]]))
    assert_seeds(data, "row 7" if count == 1 else "rows 7–36")
    assert data.row_numbers[4:6].tolist() == [6, 7 + count]
    assert data.select_rows(np.array([5, 0])).row_numbers.tolist() == [7 + count, 2]


def test_constant_rows_of_inliers_are_kept(round_trip):
    ratings = pd.DataFrame(RNG.integers(1, 6, (60, 5))).add_prefix("q")
    ratings.iloc[[7, 59]] = 3
    assert len(round_trip(ratings, None).X) == 60
    assert len(round_trip(append_rows(SEEDS, dict.fromkeys(X, 0) | {"variety": "off"})).X) == 211


def test_single_outlier_is_kept(round_trip):
    table = SEEDS.copy()
    table.loc[3, "area"] = -999
    assert_frame_equal(round_trip(table).X, table[X.columns])


@pytest.mark.parametrize(
    "summaries",
    [
        {"Total (n=210)": "sum"},
        {"Summe": "sum"},
        {"合計": "sum"},
        {"": "sum"},
        {"Kama": "mean"},
        {"Mean": "mean", "SD": "std"},
        {"Mittel": "mean", "Median": "median", "Min": "min", "Max": "max", "n": "count"},
    ],
    ids=str,
)
@pytest.mark.parametrize("digits", [2, 12])
def test_summary_rows_are_detected_by_value(round_trip, summaries, digits):
    rows = [
        {**X.agg(statistic).round(digits), "variety": word} for word, statistic in summaries.items()
    ]
    expected_rows = "row 212" if len(rows) == 1 else f"rows 212–{211 + len(rows)}"
    assert_seeds(round_trip(append_rows(SEEDS, *rows)), expected_rows)
    assert_seeds(
        round_trip(append_rows(X, *rows).drop(columns="variety").join(SEEDS["variety"])),
        expected_rows,
    )


def test_summary_row_may_have_text_in_numeric_column(round_trip):
    numbered = SEEDS.assign(case=range(1, 211), variety=SEEDS["variety"].factorize()[0])
    data = round_trip(append_rows(numbered, {**X.sum(), "case": "Summe", "variety": "alle"}))
    assert_frame_equal(data.X, X)
    assert set(data.y) == {0, 1, 2} and data.left_out["which"].tolist() == ["row 212", "case"]


def test_sample_above_summary_rows_is_kept(round_trip):
    iris = load_dataset("iris")  # its last row is close to the upper quartiles
    rows = [
        {**iris.X.agg(statistic).round(1), "variety": statistic} for statistic in ("mean", "std")
    ]
    assert_frame_equal(round_trip(append_rows(iris.X.assign(variety=iris.y), *rows)).X, iris.X)


def test_average_sample_of_correlated_columns_is_kept(round_trip):
    scores = (RNG.normal(0, 5, (80, 1)) + RNG.normal(0, 0.5, (80, 10))).round()
    table = pd.DataFrame([*scores, scores.mean(axis=0).round()]).add_prefix("q")
    assert len(round_trip(table, None).X) == 81


def test_sample_labeled_total_is_kept(round_trip):
    assert len(round_trip(append_rows(SEEDS, {**X.iloc[0], "variety": "Total"})).X) == 211


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(10, 80), st.integers(1, 9), st.sampled_from([0.2, 3, 50]))
def test_count_data_loses_no_row(tmp_path_factory, seed, rows, columns, mean):
    counts = np.random.default_rng(seed).poisson(mean, (rows, columns))
    path = tmp_path_factory.mktemp("table") / "t.csv"
    pd.DataFrame(counts).add_prefix("gene").to_csv(path, index=False)
    assert np.array_equal(read_table(path).X, counts)


UNIQUE = RNG.choice(np.arange(1000, 9999), 210, replace=False)
DAYS = pd.date_range("2020-01-01", periods=70).strftime("%Y%m%d").repeat(3)
TICKETS = [f"PC {number}" if i % 4 == 0 else number for i, number in enumerate(UNIQUE)]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("PATIENTID", UNIQUE),
        ("Serial No.", UNIQUE),
        ("visit", DAYS),
        ("Ticket", TICKETS),
        ("case", range(501, 711)),
    ],
)
def test_ids_and_dates_are_excluded_and_logged(round_trip, name, values):
    assert_seeds(round_trip(SEEDS.assign(**{name: values})), name)


@pytest.mark.parametrize("name", ["NO", "paid", "LIPID", "liquid", "income"])
def test_unique_integer_measurements_are_kept(round_trip, name):
    assert round_trip(SEEDS.assign(**{name: UNIQUE})).X[name].tolist() == UNIQUE.tolist()


def test_shuffled_integer_range_is_kept(round_trip):
    assert "age" in round_trip(SEEDS[:60].assign(age=RNG.permutation(np.arange(18, 78)))).X


@pytest.mark.parametrize("classes", [["NA", "EU", "AS"], ["1.1", "1.10", "1.2"]])
def test_na_like_and_number_like_classes_are_kept(round_trip, classes):
    assert round_trip(SEEDS.assign(variety=classes * 70)).y.tolist() == classes * 70


def test_read_table_parses_na_as_missing_in_text_column(round_trip):
    assert set(round_trip(SEEDS.assign(variety=["NA", "male", "female"] * 70)).y) == {
        "male",
        "female",
    }


@pytest.mark.parametrize("colors", [["red", "blue", "green"] * 40, ["grey"] * 20 + ["red"] * 100])
@pytest.mark.parametrize("label", ["variety", None])
def test_leading_text_class_is_not_a_second_header(round_trip, colors, label):
    classes = ["control"] * 20 + ["1"] * 50 + ["2"] * 50
    table = pd.DataFrame({"variety": classes, "colour": colors, "shade": colors})
    data = round_trip(table, label)
    assert (data.y if label else data.X["variety"]).tolist() == classes


def test_merged_cell_fills_each_of_its_rows(tmp_path):
    SEEDS.to_excel(tmp_path / "t.xlsx", index=False, startrow=1)
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    book.active["A1"] = "Wheat"
    for values in ("A1:H1", "H3:H72", "H73:H142", "H143:H212"):
        book.active.merge_cells(values)
    book.save(tmp_path / "t.xlsx")
    assert_seeds(read_table(tmp_path / "t.xlsx", "variety"), "row 1")


def test_cp1252_is_detected_from_few_letters(round_trip):
    table = pd.DataFrame(RNG.random((3000, 3))).add_prefix("x")
    data = round_trip(
        table.assign(variety=["été", "hiver"] * 1500), csv_options={"encoding": "cp1252"}
    )
    assert set(data.y) == {"été", "hiver"}


@pytest.mark.parametrize(
    ("values", "numbers"),
    [
        ([f"{tens}%" for tens in range(0, 101, 10)], range(0, 101, 10)),
        (["$5", "$10", "$20"], [5, 10, 20]),
        (["-$869,489.00", "$1,200.50", "$3.00"], [-869489, 1200.5, 3]),
        (["0"] + ["74 bhp", "103.52 bhp"] * 105, [0] + [74, 103.52] * 105),
        (["0", "0.0", "12 kg"], [0, 0, 12]),
        (["1.200,50 €", "-3,00 €"], [1200.5, -3]),
    ],
)
def test_shared_unit_is_stripped(round_trip, values, numbers):
    data = round_trip(SEEDS.assign(price=np.resize(values, 210)))
    assert np.array_equal(data.X["price"], np.resize(numbers, 210))
    assert "read as numbers" in data.notes["what"].tolist()


@pytest.mark.parametrize("separator", ",;\t")
def test_ambiguous_thousands_separator_is_rejected(round_trip, separator):
    table = pd.DataFrame({"mass": ["867", "7.307"] * 9, "legs": [2, 4] * 9})
    with pytest.raises(InputError, match=r"7\.307 or 7307.*--decimal"):
        round_trip(table, None, {"sep": separator})
    assert round_trip(table, None, {"sep": separator}, decimal=",").X["mass"].max() == 7307


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2)])
def test_size_limit_applies_to_decompressed_text(tmp_path, monkeypatch, suffix, module):
    path, content = tmp_path / f"t.csv.{suffix}", SEEDS.to_csv(index=False).encode()
    path.write_bytes(module.compress(content))
    assert_seeds(read_table(path, "variety"))
    monkeypatch.setattr(formats, "MAX_TEXT_BYTES", len(content) - 1)
    with pytest.raises(InputError, match="exceeds"):
        read_table(path)


@pytest.mark.parametrize("quoting", [1, 2])
def test_single_quotes_are_distinguished_from_apostrophes(round_trip, quoting):
    assert_seeds(round_trip(SEEDS, csv_options={"quotechar": "'", "quoting": quoting}))
    names = ["'t Zand", "O'Hara, Jo", "the Smiths'"] * 70
    assert round_trip(SEEDS.assign(variety=names)).y.tolist() == names


def test_read_table_reads_partitioned_parquet_with_binary_column(tmp_path):
    table = SEEDS.assign(photo=[RNG.bytes(9) for _ in range(210)], part=np.arange(210) // 105)
    table.to_parquet(tmp_path / "t", partition_cols=["part"])
    assert_seeds(read_table(tmp_path / "t", "variety", drop=["part"]), "part", "photo")


def test_true_and_false_parse_as_booleans(round_trip):
    table = SEEDS.assign(variety=[True, False] * 105, a=["TRUE", "false"] * 105)
    data = round_trip(table.assign(b=[True, False, None] * 70))
    assert data.y.dtype == data.X["a"].dtype == bool
    assert data.X["b"][:2].tolist() == [True, False] and data.X["b"].isna().sum() == 70


def test_verbatim_matches_pandas_read_csv(round_trip, tmp_path):
    table = SEEDS.assign(
        variety=["NA", "EU", "AS", "AS", ""] * 42,
        job=["?", "None", " Private"] * 70,
        remark=["two\nlines", "one"] * 105,
        flag=[True, False, None] * 70,
        count=[1, 2] * 105,
    )
    data, parsed = round_trip(table, verbatim=True), round_trip(table)
    expected = pd.read_csv(tmp_path / "t.csv")[table["variety"] != ""].reset_index(drop=True)
    assert_series_equal(data.y, expected.pop("variety"))
    assert_frame_equal(data.X, expected, check_exact=True)
    assert np.array_equal(data.row_numbers, parsed.row_numbers) and not parsed.X.equals(expected)


def test_read_table_reads_h5ad_layer_without_x(tmp_path):
    anndata = pytest.importorskip("anndata")
    adata = anndata.AnnData(
        obs=SEEDS[["variety"]].rename(index=str), var=pd.DataFrame(index=X.columns)
    )
    adata.layers["counts"] = X.to_numpy()
    adata.write_h5ad(tmp_path / "t.h5ad")
    assert_seeds(read_table(tmp_path / "t.h5ad", "variety"))
    adata.layers["logs"] = np.log(X.to_numpy())
    adata.write_h5ad(tmp_path / "t.h5ad")
    with pytest.raises(InputError, match="counts, logs all hold tables"):
        read_table(tmp_path / "t.h5ad")
    assert_seeds(read_table(tmp_path / "t.h5ad", "variety", sheet="counts"), "logs")


def test_read_table_reads_legacy_h5ad(tmp_path):
    pytest.importorskip("anndata")
    import h5py

    with h5py.File(tmp_path / "t.h5ad", "w") as file:
        file["X"] = X.to_numpy()
        names, varieties = np.arange(210).astype("S"), SEEDS["variety"].to_numpy("S")
        file["obs"] = np.rec.fromarrays([names, varieties], names="index,variety")
        file["var"] = np.rec.fromarrays([X.columns.to_numpy("S")], names="index")
    assert_seeds(read_table(tmp_path / "t.h5ad", "variety"))


def test_large_sparse_h5ad_keeps_rare_markers_without_densifying(tmp_path, monkeypatch):
    anndata = pytest.importorskip("anndata")
    monkeypatch.setattr(formats, "MAX_DENSIFIED_ENTRIES", 15_000 * 1000)
    noise = sparse.random_array((15_000, 36_596), density=0.002, dtype=np.float32, rng=RNG)
    markers = np.zeros((15_000, 5), np.float32)
    markers[:8] = 3
    counts = sparse.hstack([noise.ceil(), sparse.csr_array(markers)], format="csr")
    anndata.AnnData(counts).write_h5ad(tmp_path / "t.h5ad")
    tracemalloc.start()
    data = read_table(tmp_path / "t.h5ad", keep=["7"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 15_000 * 36_601 and len(data.X) == 15_000 and "7" in data.X
    assert np.array_equal(data.X.iloc[:, -5:], markers)
    assert data.left_out["which"].tolist() == ["of 36,601"]


@pytest.mark.parametrize("position", [3, 200])
def test_nonzero_value_without_the_shared_unit_is_rejected(round_trip, position):
    rates = [f"{percent}%" for percent in range(210)]
    rates[position] = "0.2"
    with pytest.raises(InputError, match=f"'0.2' in row {position + 2}"):
        round_trip(SEEDS.assign(rate=rates))


@pytest.mark.parametrize("row_count", [6, 12, 13, 40])
@pytest.mark.parametrize("values", [X["area"], UNIQUE, np.resize([0.1, 0.2], 40)])
def test_word_among_measurements_is_rejected_at_any_row_count(round_trip, row_count, values):
    column = [*values[:4], "oops", *values[5:row_count]]
    with pytest.raises(InputError, match="'oops' in row 6"):
        round_trip(SEEDS[:row_count].assign(area=column))


@pytest.mark.parametrize("values", [[1, 2, "3+"], [0.5, 1.5, "placebo"]])
def test_repeated_numbers_and_words_are_categories(round_trip, values):
    assert round_trip(SEEDS[:12].assign(dose=values * 4)).X["dose"].nunique() == 3


@pytest.mark.parametrize("classes", [["A", "B", "NA"], ["A", "B", "null"], ["1", "2", "N/A"]])
def test_keep_values_keeps_class_named_like_a_missing_value(round_trip, classes):
    table = SEEDS.assign(variety=classes * 70, area=[classes[2], *X["area"][1:]])
    assert "--keep-values" in round_trip(table).left_out["why"].iloc[0]
    data = round_trip(table, keep_values=classes[2])
    assert data.y.tolist() == classes * 70 and data.X["area"].isna().sum() == 1


@pytest.mark.parametrize(
    ("values", "sentinel", "count"),
    [(UNIQUE, -200, 180), (X["area"], -200, 4), (X["area"], 999, 30), (X["area"] - 12, -99, 9)],
)
def test_repeated_sentinel_value_is_logged(round_trip, values, sentinel, count):
    assert round_trip(SEEDS.assign(area=values)).notes.empty
    [(_, name, reason)] = round_trip(
        SEEDS.assign(area=np.where(np.arange(210) < count, sentinel, values))
    ).notes.to_numpy()
    assert name == "area" and reason.startswith(f"{sentinel} occurs {count} times")


@pytest.mark.parametrize(
    "values", [[-1, 0, 1], [0, 0, 0, 5.5, 6, 7], [1, 2, 3, 4, 5], [-2, -1, 0, 1]]
)
def test_ordinary_repeated_extremes_are_not_logged(round_trip, values):
    assert round_trip(SEEDS.assign(area=np.resize(values, 210))).notes.empty
