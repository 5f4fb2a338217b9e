"""File formats: text and xlsx to rows of strings, the others to DataFrames. Nothing unpickles."""

import bz2
import csv
import gzip
import io
import math
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
from scipy import sparse

from planewise.io.parsing import ReadLog, Row, check_shape, match_number
from planewise.tables import get_feature_names
from planewise.validation import InputError, validate_choice

#: A table, and auxiliary columns that are read only if they are requested by name.
type AnnotatedTable = tuple[pd.DataFrame, dict[str, Any]]
MAX_TEXT_BYTES, MAX_WORKBOOK_BYTES = 2 * 10**9, 200 * 10**6
MAX_DENSIFIED_ENTRIES, MIN_DENSIFIED_COLUMNS = 100_000_000, 1000  # For sparse matrices.
SEPARATORS = "\t;,| "  # In order of preference.
#: A table has too few letters to distinguish legacy code pages, so others must be specified.
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


@dataclass(frozen=True)
class DelimitedText:
    """A text file's content and dialect. The separator " " matches any run of white space."""

    content: bytes
    encoding: str
    separator: str

    def iterate_rows(self, strict: bool = True) -> Iterator[Row]:
        """Yield each row's number and fields. If `strict`, an unclosed quote is an error."""
        quote = max("\"'", key=self._count_quoted_fields)
        padding = re.compile(f"{quote} +(?={re.escape(self.separator)}|$)")
        stream = io.TextIOWrapper(io.BytesIO(self.content), self.encoding)
        lines = (line.removeprefix("\ufeff").replace("\0", "") for line in stream)
        lines = (padding.sub(quote, line) if f"{quote} " in line else line for line in lines)
        if self.separator == " ":
            lines = (" ".join(line.split()) for line in lines)
        reader = csv.reader(
            lines, delimiter=self.separator, quotechar=quote, skipinitialspace=True, strict=strict
        )
        row_number = 0
        try:
            for row_number, fields in enumerate(reader, 1):
                yield row_number, fields
        except csv.Error as error:
            cause = "a quote that is not closed, or a field that is too long"
            raise InputError(f"Row {row_number + 1} has {cause} ({error}).") from error

    def read_verbatim(self, table: pd.DataFrame) -> pd.DataFrame:
        """Read the rows and columns of `table` with the defaults of `pandas.read_csv`."""
        return pd.read_csv(
            io.BytesIO(self.content),
            sep=r"\s+" if self.separator == " " else self.separator,
            encoding=self.encoding,
            names=table.columns,
            index_col=False,
            skiprows=lambda position: position + 1 not in table.index,
        ).set_axis(table.index)

    def score_separator(self) -> float:
        """Sum the fractions of leading rows of the modal width, and of numeric fields."""
        try:
            rows = [row for _, row in islice(self.iterate_rows(strict=False), 200) if any(row)]
        except InputError:
            return -1
        widths = [len(row) for row in rows] or [0]
        width = mode(widths[len(widths) // 2 :])
        if width < 2:
            return 0.5 if self.separator == "," else 0  # A table of one column.
        is_numeric = [bool(match_number(x.strip())) for row in rows[-20:] for x in row[:200]]
        score = widths.count(width) / len(rows) + sum(is_numeric) / len(is_numeric)
        return score - 0.2 if self.separator == " " else score

    def _count_quoted_fields(self, quote: str) -> int:
        boundary = f"[\n{re.escape(self.separator)}]"
        head = "\n" + self.content[:20_000].decode(self.encoding, "ignore").replace("\r", "\n")
        return len(re.findall(f"{boundary} ?{quote}[^{quote}\n]*{quote}(?={boundary})", head))


def read_text(
    path: Path, separator: str | None, encoding: str | None, log: ReadLog
) -> DelimitedText:
    """Decompress `path`, and detect `separator` and `encoding` if they are None."""
    with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file, io.BytesIO() as buffer:
        while buffer.write(file.read(1 << 20)):  # In chunks: `read(n)` allocates n bytes at once.
            _check_file_size(buffer.tell(), MAX_TEXT_BYTES)
        content = buffer.getvalue()
    if encoding is None:
        match = charset_normalizer.from_bytes(
            content, cp_isolation=ENCODINGS, threshold=1.0, preemptive_behaviour=False
        ).best()
        if match is None:
            raise InputError(f"{path.name} is not text in a known encoding. Try --encoding.")
        encoding = match.encoding
        if encoding == "cp1252":
            log.add_note("assumed", "the encoding cp1252", "if letters look wrong, use --encoding")
    if separator is None:
        candidates = (DelimitedText(content, encoding, candidate) for candidate in SEPARATORS)
        return max(candidates, key=DelimitedText.score_separator)
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator, separator)
    if len(separator) != 1 or separator in "\"'\r\n":
        raise InputError(f"separator must be one character, tab or space; got {separator!r}.")
    return DelimitedText(content, encoding, separator)


def read_xlsx(path: Path, name: str | None, requested: list[str], log: ReadLog) -> Iterator[Row]:
    """Read the sheet `name`, or the one with a table. A merged cell fills each of its rows."""
    import openpyxl

    _check_file_size(path.stat().st_size, MAX_WORKBOOK_BYTES)
    _check_file_size(_get_uncompressed_size(path), MAX_TEXT_BYTES)
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # Unsupported styles.
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        heads = {}
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some writers store wrong dimensions.
            heads[sheet.title] = [set(row) - {None} for row in islice(sheet.values, 50)]
        tables = [key for key, rows in heads.items() if sum(len(row) > 1 for row in rows) > 2]
        matches = [key for key in tables if set(requested) & set().union(*heads[key])]
        name = _select_member("sheet", name, matches or tables or list(heads)[:1], heads, log)
        rows = [[_format_cell(cell) for cell in row] for row in workbook[name].values]
        # openpyxl does not list merged cells in read-only mode.
        merged = re.findall(rb'mergeCell ref="([A-Z\d:]+)"', workbook[name]._get_source().read())
    width = max(map(len, rows), default=0)
    check_shape(len(rows), width)
    rows = [row + [""] * (width - len(row)) for row in rows]
    for left, top, _, bottom in (openpyxl.utils.range_boundaries(span.decode()) for span in merged):
        for row in rows[top:bottom]:
            row[left - 1 : left] = rows[top - 1][left - 1 : left]
    return enumerate(rows, 1)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):  # A fourth decimal prevents 1.234 from parsing as thousands.
        return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell))
    return "" if cell is None else str(cell)


def _check_file_size(byte_count: int, limit: int) -> None:
    if byte_count > limit:
        raise InputError(f"The file exceeds {limit // 10**6:,} MB. Use Parquet, or a sample.")


def _get_uncompressed_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _select_member(
    kind: str, name: str | None, candidates: list[str], members: Collection[str], log: ReadLog
) -> str:
    if name is None and len(candidates) > 1:
        raise InputError(f"The {kind}s {', '.join(candidates)} all hold tables. Pass --sheet.")
    name = validate_choice(kind, name or next(iter(candidates), "X"), members)
    for other in sorted(set(members) - {name}):
        log.add_note(f"{kind} left out", other, f"only {name} was read")
    return name


def read_binary(path: Path, name: str | None, requested: list[str], log: ReadLog) -> AnnotatedTable:
    """Read npy, npz, h5ad, or else a Parquet file or directory, whose index becomes columns."""
    if path.suffix.lower() == ".npy":
        return _convert_array(np.lib.format.open_memmap(path, "r"), log), {}
    if path.suffix.lower() == ".npz":
        return _read_npz(path, name, log)
    if path.suffix.lower() == ".h5ad":
        return _read_h5ad(path, name, requested, log)
    from pyarrow import dataset

    parquet = dataset.dataset(path, format="parquet", partitioning="hive")
    check_shape(parquet.count_rows(), len(parquet.schema))
    return parquet.to_table().to_pandas(ignore_metadata=True), {}


def _read_npz(path: Path, name: str | None, log: ReadLog) -> AnnotatedTable:
    """Read the array `name`, X, or the only matrix. Vectors of its length are auxiliary."""
    check_shape(_get_uncompressed_size(path) // 8, 1)
    with np.load(path, allow_pickle=False) as archive:
        arrays = {key: np.atleast_1d(value) for key, value in archive.items()}
    vectors = {key: array.ravel() for key, array in arrays.items() if array.size == len(array)}
    matrices = [key for key in arrays if key not in vectors]
    if name is None and not matrices:
        return pd.DataFrame(vectors), {}
    candidates = [key for key in matrices if key in ("X", "x")] or matrices
    table = _convert_array(arrays[_select_member("array", name, candidates, matrices, log)], log)
    for key in [key for key in vectors if len(vectors[key]) != len(table)]:
        log.add_note("array left out", key, "its length is not the row count")
        del vectors[key]
    return table, vectors


def _convert_array(array: np.ndarray, log: ReadLog) -> pd.DataFrame:
    if not array.ndim or array.dtype.kind == "c":
        raise InputError(f"The array must have real-valued rows; got {array.dtype} {array.shape}.")
    shape = len(array), math.prod(array.shape[1:])
    check_shape(*shape)
    array = np.array(array, array.dtype.newbyteorder("="))
    if array.dtype.names:
        return pd.DataFrame(array)
    if array.ndim > 2:
        log.add_note("flattened", f"samples of shape {array.shape[1:]}", "each becomes one row")
    return pd.DataFrame(array.reshape(shape), columns=get_feature_names(array), copy=False)


def _read_h5ad(path: Path, name: str | None, requested: list[str], log: ReadLog) -> AnnotatedTable:
    """Read X or the layer `name`. `obs` and the first two axes of each `obsm` are auxiliary."""
    try:
        import anndata
        import h5py
    except ImportError:
        raise InputError("Reading .h5ad needs anndata: pip install anndata.") from None
    with h5py.File(path) as file:
        file.visititems(lambda _, node: check_shape(getattr(node, "size", 0) or 0, 1))
    with warnings.catch_warnings(action="ignore"):  # Old formats and duplicate names.
        adata: Any = anndata.read_h5ad(path)
    layers = {key: X for key, X in {"X": adata.X, **adata.layers}.items() if key and X is not None}
    name = _select_member("layer", name, ["X"] if "X" in layers else list(layers), layers, log)
    auxiliary = {key: column.array for key, column in adata.obs.items()}
    for key, embedding in adata.obsm.items():
        if isinstance(embedding, np.ndarray | pd.DataFrame) and embedding.ndim == 2:
            auxiliary |= {f"{key}_{i}": x for i, x in enumerate(np.asarray(embedding).T[:2], 1)}
    X, genes = layers[name], adata.var_names
    if sparse.issparse(X):
        limit = MAX_DENSIFIED_ENTRIES // max(1, len(adata))
        is_kept = genes.isin(requested)
        ranking = np.argsort(-_compute_dispersion(X))
        is_kept[ranking[: max(MIN_DENSIFIED_COLUMNS, limit)]] = True
        if not is_kept.all():
            reason = "the sparse matrix is too large, and these vary least for their mean"
            log.add_note(f"{(~is_kept).sum():,} columns left out", f"of {len(genes):,}", reason)
        check_shape(len(adata), is_kept.sum())
        X, genes = X[:, is_kept].toarray(), genes[is_kept]
    return pd.DataFrame(X, columns=genes, copy=False), auxiliary


def _compute_dispersion(X: sparse.sparray) -> np.ndarray:
    """Return variance / mean of each column of |X|: 1 for Poisson noise, more for a marker gene."""
    X = abs(sparse.csr_array(X, dtype=np.float32))
    sums = X.sum(axis=0)
    return X.power(2).sum(axis=0) / np.where(sums > 0, sums, 1) - sums / X.shape[0]
