import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from planewise.io import formats, parsing, read_table
from planewise.validation import InputError

RNG = np.random.default_rng(0)
CLEAN = pd.DataFrame(
    {
        "größe": RNG.normal(40, 5, 30).round(1),
        "kind": ["Adélie", "Gentoo", "Chinstrap"] * 10,
        "mass": RNG.integers(900, 6000, 30).astype(float),
        "île": RNG.choice(["Le Rêve", "none", "Crème brûlée"], 30),
    }
)
CLEAN.loc[3, "größe"] = np.nan
CSV = CLEAN.to_csv(index=False)
LINES = CSV.splitlines(keepends=True)


@pytest.fixture
def read_content(tmp_path):
    def read_file(content, *args, **options):
        (tmp_path / "t.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_table(tmp_path / "t.csv", *args, **options)

    return read_file


def assert_clean(data):
    assert_frame_equal(data.X, CLEAN.drop(columns="kind"))
    assert data.y.tolist() == CLEAN["kind"].tolist()


def format_notes(data):
    return "\n".join(data.notes.agg(" | ".join, axis=1)) if len(data.notes) else ""


VARIANTS = {
    "clean": (CSV, "1 missing cell | größe"),
    "semicolons": (CLEAN.to_csv(index=False, sep=";", decimal=","), ""),
    "quoted decimal commas": (CLEAN.to_csv(index=False, decimal=","), ""),
    "thousands": (
        CLEAN.assign(mass=CLEAN["mass"].map("{:,.0f}".format)).to_csv(index=False),
        "assumed | mass",
    ),
    "points for thousands": (
        CLEAN.assign(mass=[f"{x:,.0f}".replace(",", ".") for x in CLEAN["mass"]]).to_csv(
            index=False, sep=";", decimal=","
        ),
        "assumed | mass",
    ),
    "wide digits": (CSV.replace("7", "７", 1), ""),
    "tabs": (CLEAN.to_csv(index=False, sep="\t"), ""),
    "spaces": (CLEAN.to_csv(index=False, sep=" ", na_rep="NA").replace(".0 ", ".0   "), ""),
    "byte-order mark": (CSV.encode("utf-8-sig"), ""),
    "utf-16": (CSV.encode("utf-16"), ""),
    "windows": (CSV.replace("\n", "\r\n").encode("cp1252"), "assumed | the encoding"),
    "stray spaces": (
        CLEAN.to_csv(index=False, quoting=1).replace(",", " , ").replace("\n", " \n"),
        "",
    ),
    "titles": ("Birds, 2024\n\nRows,30,,\n" + CSV, "2 rows left out | rows 1, 3 | above the table"),
    "empty rows": ("".join([*LINES[:5], "\n", ",,,\n", *LINES[5:]]), "rows 6–7 | empty"),
    "units row": ("".join([LINES[0], "mm,,g,\n", *LINES[1:]]), "row 2 | units"),
    "no units": ("".join([LINES[0], "-,-,-,-\n", *LINES[1:]]), "row 2 | units"),
    "units in fields": (
        CLEAN.assign(mass=CLEAN["mass"].map("{:.0f} g".format)).to_csv(index=False),
        "the unit g",
    ),
    "two files joined": ("".join([*LINES[:9], LINES[0], *LINES[9:]]), "row 10 | the header again"),
    "footer": (CSV + f",Total,{CLEAN['mass'].sum()},\nSource: our own\n", "row 32 | a summary"),
    "pandas' index": (CLEAN.to_csv(), "Unnamed: 0 | an unnamed index"),
    "R's row names": (CLEAN.to_csv(index_label=False), "an unnamed index"),
    "row numbers": (
        CLEAN.assign(case=RNG.permutation(30) + 1).to_csv(index=False),
        "case | it numbers the rows",
    ),
    "id": (CLEAN.assign(BirdId=np.arange(30) ** 2).to_csv(index=False), "BirdId | an id"),
    "names": (
        CLEAN.assign(who=[f"b{i}" for i in range(30)]).to_csv(index=False),
        "who | text with 30 different",
    ),
    "dates": (CLEAN.assign(day="2024-01-02").to_csv(index=False), "day | it holds dates"),
    "empty column": (CSV.replace("\n", ",\n"), "it has no values"),
    "no label": (CSV + "1.5,,3,none\n", "row 32 | no value in kind"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_read_table_parses_each_variant_and_logs_exclusions(read_content, name):
    content, note = VARIANTS[name]
    data = read_content(content, "kind")
    assert_clean(data)
    assert note in format_notes(data)
    assert_frame_equal(read_content(content).X.head(30), CLEAN)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "empty"),
        (LINES[0], {}, "no rows of data"),
        (CSV, {"label": "knd"}, "'knd'.*größe, kind, mass, île"),
        (CSV, {"drop": ["mas"]}, "'mas'.*mass"),
        (CSV, {"label": "kind", "drop": "kind"}, "both"),
        (CSV, {"encoding": "ascii"}, "cannot be read as ascii"),
        (CSV + "n.d.,Gentoo,3,none\n", {}, "'n.d.' in row 32"),
        (CSV + "1,5,Gentoo,3,none\n", {}, "Row 32 has 5 fields"),
        (CSV.replace("none", '"none', 1), {}, "quote that is not closed"),
        ("a b c\n1 2 3\n4 5\n6 7 8\n9 1 2", {}, "Row 3 has 2 fields"),
        ("a;b\n1,234;5\n2,500;6", {}, "1234 or 1.234"),
        ("a;b\n1.234;5\n2.500;6", {}, "1.234 or 1234"),
        ("2019,2020,2021\n" + "5,3,4\n" * 6, {}, "names or data"),
        (bytes(range(256)) * 9, {}, "not text"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_read_table_rejects_ambiguous_or_invalid_input(read_content, content, options, message):
    with pytest.raises(InputError, match=message):
        read_content(content, **options)


def test_options_resolve_ambiguity(read_content):
    assert read_content("a;b\n1,234;5\n2,500;6", decimal=",").X["a"].tolist() == [1.234, 2.5]
    assert read_content("a;b\n1,234;5\n2,500;6", decimal=".").X["a"].tolist() == [1234, 2500]
    years = "2019,2020,2021\n" + "5,3,4\n" * 6
    assert (len(read_content(years, header=1).X), len(read_content(years, header=0).X)) == (6, 7)
    assert "BirdId" in read_content(VARIANTS["id"][0], keep=["BirdId"]).X
    selected = read_content(CSV, "kind", columns=["mass"])
    assert list(selected.X) == ["mass"] and "île | not among the chosen" in format_notes(selected)


@pytest.mark.parametrize("columns", [list(CLEAN), ["größe", "mass"], ["kind", "île"]])
def test_first_row_is_data_without_header(read_content, columns):
    table = CLEAN[columns]
    data = read_content(table.to_csv(index=False, header=False))
    assert_frame_equal(data.X.set_axis(columns, axis=1), table)
    assert "no header" in format_notes(data)
    assert_frame_equal(read_content(table.to_csv(index=False)).X, table)


def test_read_table_logs_type_changes_and_renames(read_content):
    data = read_content(
        "zip,n,n,kids,sex\n" + "01234,1.5,inf,1,m\n99999,2.5,2,2,M\n01234,3.5,4,3+,f\n" * 2
    )
    assert data.X["zip"][0] == "01234" and data.X["n.1"].isna().sum() == 2
    for note in (
        "text | zip",
        "renamed | n.1",
        "text | kids",
        "kept apart | sex",
        "2 missing cells | n.1",
    ):
        assert note in format_notes(data)


def test_read_table_preserves_markup_in_column_names(read_content):
    names = ["<script>alert(1)</script>", "=1+1", "$x$", "{{< env HOME >}}"]
    assert list(read_content(CLEAN.set_axis(names, axis=1).to_csv(index=False)).X) == names


def test_read_table_selects_xlsx_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["Birds"]}).to_excel(book, sheet_name="cover", index=False)
        CLEAN.to_excel(book, sheet_name="birds", startrow=2, startcol=1, index=False)
        pd.DataFrame({"a": [1.234, 2.345, 3.456], "b": ["1,5", "2,5", "3,5"]}).to_excel(
            book, sheet_name="other", index=False
        )
    assert_clean(data := read_table(tmp_path / "t.xlsx", "kind"))
    assert "sheet left out | other" in format_notes(data)
    assert read_table(tmp_path / "t.xlsx", sheet="other").X.iloc[0].tolist() == [1.234, 1.5]
    with pytest.raises(InputError, match="birds, other all hold tables"):
        read_table(tmp_path / "t.xlsx")


def test_read_table_reads_parquet_npy_and_npz(tmp_path):
    CLEAN.astype({"île": "category"}).set_axis(np.arange(30) ** 2).to_parquet(
        tmp_path / "t.parquet"
    )
    assert_clean(read_table(tmp_path / "t.parquet", "kind"))
    images, y = RNG.random((30, 2, 3)), np.arange(30) % 3
    np.save(tmp_path / "t.npy", images)
    np.savez(tmp_path / "t.npz", images=images, y=y, other=y)
    assert np.array_equal(read_table(tmp_path / "t.npy").X, images.reshape(30, 6))
    data = read_table(tmp_path / "t.npz", "y")
    assert (
        data.X.shape == (30, 6)
        and np.array_equal(data.y, y)
        and "other | stored beside" in format_notes(data)
    )


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("is_frame", [False, True])
def test_read_table_reads_h5ad_obs_and_obsm(tmp_path, sparse, is_frame):
    anndata = pytest.importorskip("anndata")
    from scipy.sparse import csr_matrix

    X = RNG.poisson(1, (30, 3)).astype(np.float32)
    adata = anndata.AnnData(
        csr_matrix(X) if sparse else X, CLEAN[["kind"]].rename(index=str), obsm={"X_umap": X[:, :2]}
    )
    if is_frame:
        adata.obsm["X_umap"] = pd.DataFrame(X[:, :2], adata.obs_names, ["first", "second"])
    adata.var_names = ["CD4", "CD8", "LYZ"]
    adata.write_h5ad(tmp_path / "t.h5ad")
    data = read_table(tmp_path / "t.h5ad", "kind", keep=["X_umap_2"])
    assert list(data.X) == ["CD4", "CD8", "LYZ", "X_umap_2"] and np.array_equal(
        data.X, X[:, [0, 1, 2, 1]]
    )
    assert data.y.tolist() == CLEAN["kind"].tolist()


@pytest.mark.parametrize(
    "name", ["t.npy", "t.npz", "t.pkl", "bare.npy", "bare.npz", "t.xlsx", "t.parquet", "t.h5ad"]
)
def test_read_table_never_unpickles(tmp_path, name):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    save = {"t.npy": np.save, "t.npz": np.savez}.get(
        name, lambda path, array: path.write_bytes(pickle.dumps(array))
    )
    save(tmp_path / name, np.array([[Payload()]]))
    with pytest.raises(InputError):
        read_table(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_read_table_enforces_size_limits(tmp_path, read_content, monkeypatch):
    np.lib.format.open_memmap(tmp_path / "t.npy", "w+", np.uint8, (2, parsing.MAX_COLUMNS + 1))
    with pytest.raises(InputError, match="100,001 columns"):
        read_table(tmp_path / "t.npy")
    monkeypatch.setattr(formats, "MAX_TEXT_BYTES", 100)
    with pytest.raises(InputError, match="Parquet"):
        read_content(CSV)


@given(
    st.integers(0, 10**6),
    st.integers(3, 40),
    st.integers(2, 6),
    st.sampled_from([",.", ";,", ";.", "\t,", " .", " ,", "|."]),
    st.booleans(),
)
def test_numbers_round_trip_exactly(tmp_path_factory, seed, rows, columns, separators, header):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        rng.normal(size=(rows, columns)) * 10.0 ** rng.integers(-8, 8, columns)
    ).add_prefix("x")
    path = tmp_path_factory.mktemp("table") / "t.txt"
    table.to_csv(path, sep=separators[0], decimal=separators[1], header=header, index=False)
    assert_frame_equal(read_table(path).X, table, check_exact=True)


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%dT%H:%M",
        "%Y/%m/%d",
        "%d.%m.%Y",
        "%m/%d/%y",
        "%d-%m-%Y",
        "%d-%b-%y",
        "%d %B %Y",
        "%A, %B %d, %Y",
    ],
)
def test_read_table_excludes_dates_in_any_format(read_content, date_format):
    days = (
        pd.Series(pd.date_range("2024-01-30", periods=3).strftime(date_format))
        .repeat(10)
        .to_numpy()
    )
    assert_clean(read_content(CLEAN.assign(day=days).to_csv(index=False), "kind"))


def test_read_table_keeps_date_like_categories(read_content):
    date_like = {
        "age": ["18-25", "26-40"] * 15,
        "month": ["March", "May"] * 15,
        "version": ["1.2.3", "1.10.0"] * 15,
    }
    assert set(date_like) < set(
        read_content(CLEAN.assign(**date_like).to_csv(index=False), "kind").X
    )


def test_column_match_ignores_case_unless_ambiguous(read_content):
    assert_clean(read_content(CSV.replace("kind", "KIND"), "kind"))
    with pytest.raises(InputError, match="Unknown column 'kind'"):
        read_content(
            CLEAN.rename(columns={"kind": "KIND", "île": "Kind"}).to_csv(index=False), "kind"
        )


def test_columns_sets_feature_order(read_content):
    for verbatim in (False, True):
        data = read_content(CSV, "kind", columns=["île", "mass"], keep="größe", verbatim=verbatim)
        assert list(data.X) == ["île", "mass", "größe"]


def test_requested_name_matches_space_with_underscore(read_content):
    data = read_content(CSV.replace("mass", "body mass"), columns=["body_mass"])
    assert data.X["body_mass"].tolist() == CLEAN["mass"].tolist()


@pytest.mark.parametrize("index", [np.linspace(0.5, 9.5, 30), np.arange(30) % 2 == 0])
def test_read_table_excludes_unnamed_index_of_any_dtype(tmp_path, read_content, index):
    CLEAN.set_axis(index).to_parquet(tmp_path / "t.parquet")
    assert_clean(read_table(tmp_path / "t.parquet", "kind"))
    assert_clean(read_content(CLEAN.set_axis(index).to_csv(), "kind"))


def test_small_file_allocates_little_memory(read_content):
    tracemalloc.start()
    data = read_content("".join(LINES[:13]))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(data.X) == 12 and peak_bytes < 50e6
