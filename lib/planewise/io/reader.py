"""`read_table`: selection of a file's samples and features, with a note on each exclusion."""

import re
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from planewise.datasets import NOTE_COLUMNS, Dataset
from planewise.io import formats, parsing
from planewise.io.parsing import ReadLog, format_count
from planewise.outliers import compute_outlier_bounds
from planewise.validation import InputError, validate_choice, validate_integer

UNSUPPORTED_SUFFIXES = ".pkl .pickle .joblib .xls .ods .json .zip .xz .h5 .feather .rds .mat"
READ_ERRORS = (OSError, ValueError, LookupError, TypeError, EOFError, SyntaxError, BadZipFile)
MAX_CATEGORIES = 50
INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__|\.\.\.1")
IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|n[or]\.)|.*[a-z]{3}[^aiou]id|(id|serial)([\W_].*)?|index|idx|#"
    r"|row[\W_]?(n[or]|num|number|names?|id)?)|.*[a-z]I[dD]"
)


def read_table(
    path: str | Path,
    label: str | None = None,
    *,
    columns: Sequence[str] = (),
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    keep_values: Sequence[str] = (),
    header: int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    verbatim: bool = False,
) -> Dataset:
    """Read delimited text, xlsx, Parquet, npy, npz or h5ad. Nothing is unpickled.

    Parameters
    ----------
    path : str or Path
    label : str, optional
        The column of class labels.
    columns, drop : sequence of str, default=()
        The features are `columns`, in that order, or else all but `drop`, ids, dates and free text.
    keep, keep_values : sequence of str, default=()
        Columns that are never excluded, and texts such as "NA" that are categories, not missing.
    header : int, optional
        The one-based row number of the column names, or 0 for none.
    separator, decimal, encoding : str, optional
        Detected by default. For an ambiguous file, the error names the argument to pass.
    sheet : str, optional
        A workbook's sheet, an npz file's array, or an AnnData's layer.
    verbatim : bool, default=False
        Select the same rows and columns, but parse a text file's values as `pandas.read_csv` does.

    Returns
    -------
    Dataset
        Its `notes` list every excluded row and column, and every assumption.

    Examples
    --------
    >>> import planewise as pw
    >>> from planewise.paths import PROJECT_ROOT
    >>> pw.read_table(PROJECT_ROOT / "data" / "seeds.csv", label="variety")
    Dataset('seeds.csv': 210 rows x 7 features, 3 classes in 'variety')
    """
    path, log = Path(path).expanduser(), ReadLog()
    columns, drop, keep, keep_values = (
        [x] if isinstance(x, str) else list(x) for x in (columns, drop, keep, keep_values)
    )
    labels = [] if label is None else [label]
    label_like, requested = {*labels, *keep}, [*labels, *columns, *keep]
    if conflicts := set(drop) & set(requested):
        raise InputError(f"Column {min(conflicts)!r} is both requested and dropped.")
    validate_integer("header", 0 if header is None else header, 0)
    validate_choice("decimal separator", "." if decimal is None else decimal, ".,")
    suffix = ".parquet" if path.is_dir() else path.suffix.lower()
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    if suffix in UNSUPPORTED_SUFFIXES.split():
        raise InputError(f"{suffix} is not supported. Use CSV, xlsx, Parquet, npy, npz or h5ad.")

    text, auxiliary = None, dict[str, object]()
    is_binary = suffix in (".parquet", ".pq", ".npy", ".npz", ".h5ad")
    try:
        if is_binary:
            table, auxiliary = formats.read_binary(path, sheet, requested, log)
            table.index = pd.RangeIndex(1, len(table) + 1)
        elif suffix in (".xlsx", ".xlsm"):
            rows = formats.read_xlsx(path, sheet, requested, log)
            table = parsing.parse_rows(rows, header, requested, False, log)
        else:
            text = formats.read_text(path, separator, encoding, log)
            is_spaced = text.separator == " "
            table = parsing.parse_rows(text.iterate_rows(), header, requested, is_spaced, log)
        _rename_columns(table, [name for name in requested + drop if name not in auxiliary], log)
        verbatim_table = text.read_verbatim(table) if text and verbatim else None
    except InputError:
        raise
    except (*READ_ERRORS, zlib.error) as error:
        raise InputError(f"{path.name} cannot be read as {encoding or suffix}: {error}") from error
    available = dict.fromkeys([*auxiliary, *table])
    for name in (name for name in requested + drop if name not in available):
        validate_choice("column", name, available)
    unused = dict.fromkeys(table if columns else (), "not among the chosen columns")
    unused |= dict.fromkeys(drop, "dropped on request")
    reasons, kept = dict.fromkeys(auxiliary, "stored beside the table") | unused, set(requested)
    log.extend(("column left out", name, reasons[name]) for name in reasons if name not in kept)
    table = table.drop(columns=list(unused.keys() - kept), errors="ignore")
    table = table.assign(**{name: auxiliary[name] for name in auxiliary if name in kept})

    if is_binary:
        numbers = _normalize_dtypes(table).select_dtypes("number")
    else:
        default_decimal = "no default" if text and text.separator == ";" else "."
        numbers = parsing.parse_numbers(table, decimal, default_decimal, label_like, log)
    summaries = _find_summary_rows(numbers, table.drop(columns=numbers.columns.difference(labels)))
    table = _drop_rows(table, summaries, "a summary of the rows above", log)
    sentinels = _find_sentinel_rows(numbers.drop(index=summaries, columns=labels, errors="ignore"))
    table = _drop_rows(table, sentinels, "filled with one sentinel value", log)
    numbers = numbers.drop(summaries.union(sentinels))
    if not is_binary:
        missing = parsing.MISSING_TOKENS - set(keep_values)
        table = pd.DataFrame(
            {
                x: parsing.convert_column(table[x], numbers.get(x), x in label_like, missing, log)
                for x in table
            },
            table.index,
        )
    for name in numbers.columns[np.isinf(numbers).any()]:
        table[name] = table[name].replace([np.inf, -np.inf], np.nan)
    table = _drop_rows(table, table.index[table.isna().all(axis=1)], "no values", log)
    hint = "" if is_binary else " (--keep-values keeps a class such as NA)"
    for name in labels:
        table = _drop_rows(table, table.index[table[name].isna()], f"no value in {name}{hint}", log)

    features = _select_features(table.drop(columns=labels), kept, log)
    if not features:
        causes = "; ".join(f"{target}: {reason}" for _, target, reason in log[-4:])
        raise InputError(f"{path.name} has no usable data. {causes}")
    positions = {name: position for position, name in enumerate(columns)}
    features.sort(key=lambda name: positions.get(name, len(columns)))
    row_numbers = table.index.to_numpy()
    table = table if verbatim_table is None else verbatim_table.loc[row_numbers]
    table = table.reset_index(drop=True)
    y = None if label is None else cast_to_integers(table[label].infer_objects())
    notes = pd.DataFrame(log, columns=NOTE_COLUMNS)
    return Dataset(path.name, table[features], y, notes, row_numbers)


def cast_to_integers(values: pd.Series) -> pd.Series:
    """Cast float labels such as 5.0 to integers, if that is exact for all of `values`."""
    is_exact = values.dtype.kind == "f" and (values % 1 == 0).all() and values.abs().max() < 2**53
    return values.astype(int) if is_exact else values


def _rename_columns(table: pd.DataFrame, requested: list[str], log: ReadLog) -> None:
    """Make names unique. Adopt a `requested` spelling that differs only in case or by "_"."""
    names = [normalize("NFC", str(name).strip()) or f"Unnamed: {i}" for i, name in enumerate(table)]
    while (repeats := pd.Series(names).groupby(names).cumcount()).any():
        for i in np.flatnonzero(repeats):
            log.add_note(
                "renamed", f"{names[i]}.{repeats[i]}", f"an earlier column is {names[i]} too"
            )
            names[i] += f".{repeats[i]}"  # As in pandas.
    for name in sorted(set(requested) - set(names), key=str):
        key = str(name).strip().casefold().replace(" ", "_")
        matches = [other for other in names if other.casefold().replace(" ", "_") == key]
        if len(matches) == 1 and matches[0] not in requested:
            log.add_note("renamed", name, f"the file spells it {matches[0]}")
            names[names.index(matches[0])] = name
    table.columns = names


def _normalize_dtypes(table: pd.DataFrame) -> pd.DataFrame:
    """Convert each column of `table`, in place, to numbers, booleans or strings."""
    for name, dtype in table.dtypes.items():
        if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
            continue
        column = table[name].astype(object).where(table[name].notna(), np.nan)
        inferred = pd.api.types.infer_dtype(column)
        if inferred in ("integer", "floating", "mixed-integer-float", "decimal"):
            table[name] = column.astype(float)
        elif inferred == "boolean":
            table[name] = column.infer_objects()
        elif inferred == "bytes":
            table[name] = column.str.decode("utf-8", "backslashreplace").astype("str")
        else:
            table[name] = column.map(str, na_action="ignore").astype("str")
    return table


def _drop_rows(table: pd.DataFrame, rows: pd.Index, reason: str, log: ReadLog) -> pd.DataFrame:
    log.add_rows(rows, reason)
    return table.drop(rows) if len(rows) else table


def _find_sentinel_rows(numbers: pd.DataFrame) -> pd.Index:
    """Find rows in which one nonzero value fills most columns, and is an outlier in one."""
    X = numbers.iloc[:, :: 1 + numbers.shape[1] // 20].to_numpy(float)
    medians = np.sort(X, axis=1)[:, X.shape[1] // 2, None] if X.size else 0
    is_repeated = (medians == X) & (medians != 0)
    is_constant = is_repeated.sum(axis=1) > max(1, X.shape[1] / 2)
    if is_constant.all() or not is_constant.any():
        return numbers.index[:0]
    low, high = compute_outlier_bounds(X[~is_constant])
    return numbers.index[is_constant & (is_repeated & ((low > X) | (high < X))).any(axis=1)]


def _find_summary_rows(numbers: pd.DataFrame, text: pd.DataFrame) -> pd.Index:
    """Find trailing rows that match statistics of the rows above more closely than by chance."""
    X = numbers[numbers.tail(1).dropna(axis=1).columns[:12]].to_numpy(float)
    # The prior of a unique word, such as "Total", is the fraction of unique words in its column.
    priors = np.ones(len(X))
    for name in text.columns[:12]:
        is_unique = ~text[name].duplicated(keep=False).to_numpy()
        priors[is_unique] = priors[is_unique].clip(max=is_unique.mean())
    for n in range(min(8, len(X) // 3, X.size), 0, -1):
        with warnings.catch_warnings(action="ignore"):  # Empty and infinite columns.
            if not _compute_match_probability(X[-n], X[:-n]) * priors[-n] < 0.2:
                continue
            probabilities = np.array([_compute_match_probability(row, X[:-n]) for row in X[-n:]])
        if probabilities.prod() * priors[-n:].min() < 1e-4:
            return numbers.index[-n:]
    return numbers.index[:0]


def _compute_match_probability(row: np.ndarray, body: np.ndarray) -> float:
    """Estimate how often a sample matches a statistic of `body` as `row` does; NaN if none does."""
    decimals = np.sum([row.round(digits) != row for digits in range(12)], axis=0)
    tolerance = 0.5 * 10.0**-decimals + 1e-6 * abs(row)
    min_matches = 0.75 * np.count_nonzero(~np.isnan(row))  # Ids and labels have no total.
    count, total, std = (~np.isnan(body)).sum(0), np.nansum(body, 0), np.nanstd(body, 0, ddof=1)
    statistics = np.array([total, total / count, std, std * np.sqrt(1 - 1 / count), count])
    matches = max(abs(statistics - row) <= tolerance, key=sum)
    if matches.sum() >= min_matches:
        observed = (abs(body - row) <= tolerance).mean(axis=0)
        expected = (tolerance / (std + abs(row - total / count))).clip(max=1)
        return np.sort(np.maximum(observed, expected)[matches])[:2].prod()  # Columns may correlate.
    # Samples equal quantiles too, so a quantile row is accepted but is no evidence.
    quantiles = np.nanquantile(body, [0, 0.25, 0.5, 0.75, 1], axis=0)
    return 1 if (abs(quantiles - row) <= tolerance).sum(axis=1).max() >= min_matches else np.nan


def _select_features(table: pd.DataFrame, requested: set[str], log: ReadLog) -> list[str]:
    features = []
    for name, column in table.items() if len(table) else ():
        values = column.to_numpy()
        values = values[pd.notna(values)]
        is_exempt = name in requested and len(values)
        if reason := "" if is_exempt else _get_exclusion_reason(str(name), values, len(column)):
            log.add_note("column left out", name, reason)
            continue
        features.append(str(name))
        if missing_count := len(column) - len(values):
            action = format_count(missing_count, "missing cell")
            log.add_note(action, name, "empty, infinite, or marked as missing")
        for value in _find_sentinel_values(values) if values.dtype.kind in "fiu" else ():
            reason = f"{value:.15g} occurs {(values == value).sum():,} times, apart from all others"
            log.add_note("possible missing-value marker", name, f"{reason}; it is read as a number")
    return features


def _find_sentinel_values(values: np.ndarray) -> list[float]:
    """Find repeated integer extremes that are far from the rest, or the only negative value."""
    sentinels = []
    for value in (float(values.min()), float(values.max())):
        if value and value % 1 == 0 and 2 < len(rest := values[values != value]) < len(values) - 1:
            low, high = float(rest.min()), float(rest.max())
            is_far = max(low - value, value - high) > 2 * (high - low)
            if (is_far or value < 0 <= low) and len(pd.unique(rest)) > 2:
                sentinels.append(value)
    return sentinels


def _get_exclusion_reason(name: str, values: np.ndarray, row_count: int) -> str:
    """Return why the column with these non-missing `values` is not a feature, or ""."""
    is_text = values.dtype.kind not in "fiub"
    if not len(values):
        return "it has no values"
    if INDEX_NAME.fullmatch(name):
        return "an unnamed index"
    if values.dtype.kind == "b" or not (is_text or (np.trunc(values) == values).all()):
        return ""
    unique = pd.unique(values)
    if IDENTIFIER_NAME.fullmatch(name) and len(unique) > min(MAX_CATEGORIES, row_count - 1):
        return "an id"
    # Shorter texts, such as 18-25 or 1.2.3, would parse as dates too.
    texts = [str(value).removesuffix(".0") for value in unique[:20]]
    if all(len(text) >= 8 or text.count("/") == 2 for text in texts):
        dates = pd.to_datetime(pd.Series(texts), format="mixed", errors="coerce", utc=True)
        if dates.dt.year.between(1900, 2100).all():
            return "it holds dates"
    if is_text and (len(unique) > MAX_CATEGORIES or 10 <= len(unique) == len(values)):
        return f"text with {len(unique):,} different values, such as names or ids"
    is_range = 10 <= len(unique) == row_count == float(values.max()) - float(values.min()) + 1
    if is_range and (values.min() in (0, 1) or (values[1:] > values[:-1]).all()):
        return "it numbers the rows"
    return ""
