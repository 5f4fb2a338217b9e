"""Parsing of rows of strings into named columns of numbers, booleans or categories, with notes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import batched, chain, islice
from statistics import median, mode

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from planewise.validation import InputError

type Row = tuple[int, list[str]]  # A one-based row number, and the row's fields.
MAX_ENTRIES, MAX_COLUMNS = 500_000_000, 100_000  # Checked before memory is allocated.
MISSING_TOKENS = {"", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "?"}
MISSING_TOKENS |= {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"}
#: The added tokens are missing values in a numeric column, but categories in a text column.
NAN_TOKENS = MISSING_TOKENS | {"-", "--", "–", "—", ".", "na", "n.a.", "None", "none", "missing"}
MAX_MIXED_CATEGORIES = 12  # For a column that mixes numbers and words, such as 1, 2 and 3+.
_INTEGER = "(\\d+|[1-9]\\d{0,2}([T '’\xa0\u202f]\\d{3})+)"
_NUMBER = rf"[+−-]?(({_INTEGER}([D]\d*)?|[D]\d+)([eE][+-]?\d+)?|[Ii]nf(inity)?)"
#: The number pattern for each decimal separator D, with the other as thousands separator T.
NUMBER_PATTERNS = {d: _NUMBER.replace("D", d).replace("T", t) for d, t in (".,", ",.")}
match_number = re.compile("|".join(NUMBER_PATTERNS.values())).fullmatch
_SIGN = "[%$€£¥]"
QUANTITY = re.compile(rf"-?({_SIGN})\s?-?[\d.,]+|[\d.,'\s+−-]*\d\s?({_SIGN}|[°µμA-Za-z]\S{{0,5}})")
PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_NAN_TOKEN_ARRAY = pa.array(NAN_TOKENS, pa.large_string())


class ReadLog(list[tuple[str, str, str]]):
    """The rows of `Dataset.notes`: an action, the affected part of the file, and the reason."""

    def add_note(self, action: str, target: object, reason: str) -> None:
        self.append((action, str(target), reason))

    def add_rows(self, row_numbers: Iterable[int], reason: str, action: str = "left out") -> None:
        """Log `row_numbers`, if there are any, as ranges such as "rows 1, 4–6"."""
        if rows := sorted(row_numbers):
            runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
            ranges = [f"{run[0]}–{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
            target = f"{'row' if len(rows) == 1 else 'rows'} {', '.join(ranges)}"
            self.add_note(f"{format_count(len(rows), 'row')} {action}", target, reason)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in "2,000 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def check_shape(row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS or row_count * column_count > MAX_ENTRIES:
        raise InputError(
            f"The table has {row_count:,} rows x {column_count:,} columns or more. "
            f"The limits are {MAX_ENTRIES:,} entries and {MAX_COLUMNS:,} columns."
        )


def parse_rows(
    rows: Iterator[Row], header: int | None, requested: list[str], is_spaced: bool, log: ReadLog
) -> pd.DataFrame:
    """Build a table of strings, indexed by row number. `requested` names help find the header."""
    head = [(n, [x.strip() for x in fields]) for n, fields in islice(rows, 200 + (header or 0))]
    nonempty = {n: fields for n, fields in head if any(fields)}
    if not nonempty or (header and header not in nonempty):
        raise InputError(f"Row {header} is empty." if header else "The file is empty.")
    width = mode([len(fields) for fields in nonempty.values()][len(nonempty) // 2 :])
    check_shape(1, width)
    header, start = _find_header(nonempty, requested) if header is None else (header, header + 1)
    log.add_rows([n for n in nonempty if n < (header or start)], "above the table")
    log.add_rows([n for n in nonempty if header and header < n < start], "units or a second header")
    if not header:
        log.add_note(
            "assumed", "no header", "the first row is data, and the columns are x0, x1, ..."
        )
    fields = nonempty.get(header, [f"x{i}" for i in range(width)])
    names = fields[1:] if fields[0] == "#" and len(fields) > width else fields  # numpy.savetxt
    names = [names[0].removeprefix("# "), *names[1:]] + [""] * (width - len(names))
    table = _parse_body(chain(head[start - 1 :], rows), names, is_spaced, log)
    if len(fields) == width - 1 and table.iloc[:, 0].is_unique and table.iloc[:, -1].ne("").any():
        table.columns = ["", *fields]  # R writes no header field for its row names.
    return table


def _find_header(rows: dict[int, list[str]], requested: list[str]) -> tuple[int, int]:
    """Return the row numbers of the header (0 if there is none) and of the first data row.

    In a data row, most fields have a pattern that recurs in their column.
    """
    patterns = {n: _get_field_patterns(fields) for n, fields in rows.items()}
    counts = Counter(chain(*{tuple(fields): patterns[n] for n, fields in rows.items()}.values()))
    recurring = {n: sum(counts[pattern] > 1 for pattern in row) for n, row in patterns.items()}
    numeric = {i for (i, text), count in counts.items() if text == "0" and 2 * count > len(rows)}
    mistyped = [n for n, row in patterns.items() if any(i in numeric and x != "0" for i, x in row)]
    median_recurring, median_width = median(recurring.values()), median(map(len, patterns.values()))
    start = next((n for n in rows if 2 * recurring[n] > median_recurring), max(rows) + 1)
    names = {name.strip().casefold() for name in map(str, requested)}
    width = len(rows[max(rows, key=lambda n: recurring[n])])
    wide = [n for n in rows if n <= start and 2 * len(patterns[n]) > median_width] or [min(rows)]
    matches = [n for n in wide if names & set(map(str.casefold, rows[n]))]
    if candidates := matches or [n for n in wide if n < start]:
        header = max(
            candidates,
            key=lambda n: (len(rows[n]) <= width + 1, len(set(rows[n]) - {""}) - recurring[n]),
        )
        start = header + 1
        while numeric and recurring.get(start) == 0 and rows[start] != rows.get(start + 1):
            start += 1  # Skip a row of units.
        return header, start
    numbers = {n: [float(x) for x in rows[n][:200] if PLAIN_NUMBER.fullmatch(x)] for n in rows}
    steps = np.diff(numbers[start])
    if len(steps) > 1 and (steps == 1).all() and "0" in rows[start]:  # pandas' default names.
        return start, start + 1
    # A header of years or wavelengths is increasing, unlike most data rows.
    is_axis = len(steps) > 1 and (steps > 0).all() and (len(steps) > 6 or np.ptp(steps) == 0)
    increasing_fraction = np.mean([(np.diff(row) > 0).all() for row in numbers.values()])
    if (is_axis and len(rows) > 5 and increasing_fraction < 0.5) or start in mistyped:
        raise InputError(
            f"Row {start} could be names or data: {', '.join(rows[start][:6])}. "
            "Give the row of column names with --header, or --header none."
        )
    return 0, next(n for n in rows if recurring[n] and (n == start or n not in mistyped))


def _get_field_patterns(fields: list[str]) -> list[tuple[int, str]]:
    """Return the index and text of each non-missing field, with every number replaced by 0."""
    present = [(i, text) for i, text in enumerate(fields[:200]) if text not in NAN_TOKENS]
    return [(i, "0" if match_number(text) else re.sub(r"\d+", "0", text)) for i, text in present]


def _parse_body(
    rows: Iterator[Row], names: list[str], is_spaced: bool, log: ReadLog
) -> pd.DataFrame:
    width, header = len(names), [name for name in names if name]
    row_numbers, padded_rows, chunks = [], [], []
    skipped_rows = defaultdict(list)
    for batch in batched(rows, max(1, 20_000 // width)):
        chunk: list[str] = []
        for row_number, fields in batch:
            if reason := _get_skip_reason(fields, header, width, is_spaced):
                skipped_rows[reason].append(row_number)
                continue
            # With white space as separator, the missing field of a short row is ambiguous.
            if any(map(str.strip, fields[width:])) or (is_spaced and len(fields) < width):
                raise InputError(
                    f"Row {row_number} has {len(fields)} fields; the table has {width} columns. "
                    "Quote fields that contain the separator, or pass --separator or --header."
                )
            if len(fields) < len(header):
                padded_rows.append(row_number)
            row_numbers.append(row_number)
            chunk += fields if len(fields) == width else (fields + [""] * width)[:width]
        check_shape(len(row_numbers), width)
        chunks.append(pc.utf8_trim_whitespace(pa.array(chunk, pa.large_string())))
    if not row_numbers:
        raise InputError("The file has column names, but no rows of data.")
    for reason, skipped in skipped_rows.items():
        log.add_rows(skipped, reason)
    log.add_rows(padded_rows, "shorter than the header; the rest is missing", "filled up")
    entries = pa.concat_arrays(chunks)
    chunks.clear()
    columns = {str(i): entries[i::width] for i in range(width)}
    return pa.table(columns).to_pandas().set_axis(row_numbers).set_axis(names, axis=1)


def _get_skip_reason(fields: list[str], header: list[str], width: int, is_spaced: bool) -> str:
    if not any(map(str.strip, fields)):
        return "empty"
    if header and header[0] in fields[:2] and [field for field in fields if field] == header:
        return "the header again"
    is_ragged = len(fields) != width
    is_comment = fields[0].startswith("#") and (is_ragged or (is_spaced and fields[0] == "#"))
    is_caption = (is_ragged or width > 2) and not any(fields[1:]) and not match_number(fields[0])
    return "a comment" if is_comment or is_caption else ""


def parse_numbers(
    table: pd.DataFrame, decimal: str | None, default: str, labels: Collection[str], log: ReadLog
) -> pd.DataFrame:
    """Parse the mostly numeric columns, with NaN for other entries. `labels` keep their units.

    The decimal separator is `decimal`, or the one that any column implies, or else `default` if
    every number of the ambiguous column contains it.
    """
    parsed = {name: _parse_candidates(table[name], name in labels, log) for name in table}
    implied = {
        sign for candidates in parsed.values() if len(candidates) == 1 for sign in candidates
    }
    numbers = {
        name: candidates[max(candidates)] for name, candidates in parsed.items() if candidates
    }
    for name, with_point in numbers.items():
        with_comma = parsed[name].get(",", with_point)
        is_ambiguous = np.nan_to_num(with_comma) != np.nan_to_num(with_point)
        if not is_ambiguous.any():
            continue
        i = is_ambiguous.argmax()
        text = table[name].iloc[i]
        fits_default = default in text and (is_ambiguous | np.isnan(with_point)).all()
        signs = set(decimal or implied or (default if fits_default else ""))
        if len(signs) != 1:
            raise InputError(
                f"Column {name!r} has {text!r} in row {table.index[i]}, which is {with_point[i]:g} "
                f"or {with_comma[i]:g}. Give the decimal separator with --decimal."
            )
        [sign] = signs
        numbers[name] = parsed[name][sign]
        if sign not in text or not (decimal or implied):
            log.add_note(
                "assumed", name, f"{text} is {numbers[name][i]:g}, by the decimal {sign!r}"
            )
    return pd.DataFrame(numbers, table.index)


def _parse_candidates(column: pd.Series, is_label: bool, log: ReadLog) -> dict[str, np.ndarray]:
    """Parse `column` with each decimal separator that fits most entries. Return {} for text."""
    text = pa.array(column)
    text = pc.if_else(pc.is_in(text, _NAN_TOKEN_ARRAY), None, text)
    head = text[:50].drop_null().to_pylist()
    with suppress(pa.ArrowInvalid):  # Fast path for plain numbers.
        numbers = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if not pc.any(pc.match_substring(text, ".")).as_py():
            return dict.fromkeys(NUMBER_PATTERNS, numbers)
        if not all(re.fullmatch(NUMBER_PATTERNS[","], entry) for entry in head):
            return {".": numbers}
    unit = ""
    if not is_label:
        text, unit = _strip_unit(text)
    text = pc.utf8_normalize(text, "NFKC")  # Converts full-width digits.
    matches = {d: pc.match_substring_regex(text, f"^({p})$") for d, p in NUMBER_PATTERNS.items()}
    fractions = {sign: pc.mean(is_match).as_py() for sign, is_match in matches.items()}
    candidates = {}
    for sign in (sign for sign in matches if fractions[sign] == max(fractions.values()) > 0.5):
        digits = pc.replace_substring(pc.if_else(matches[sign], text, None), "−", "-")
        digits = pc.replace_substring_regex(digits, f"[^{sign}\\w+-]", "")
        digits = pc.replace_substring(digits, ",", ".")
        candidates[sign] = digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if candidates and unit:
        log.add_note("read as numbers", column.name, f"its values have the unit {unit}")
    return candidates


def _strip_unit(text: pa.Array) -> tuple[pa.Array, str]:
    """Remove a unit that 90% of the nonzero entries share. Only zero is valid without it."""
    is_zero = pc.match_substring_regex(text, "^0+([.,]0+)?$")
    nonzero = text.filter(pc.invert(is_zero))
    quantities = (QUANTITY.fullmatch(x) for x in nonzero[:50].to_pylist() if not match_number(x))
    unit = next((match[1] or match[2] for match in quantities if match), "")
    if not unit or pc.mean(pc.match_substring(nonzero, unit)).as_py() <= 0.9:
        return text, ""
    stripped = pc.utf8_trim_whitespace(pc.replace_substring(text, unit, "", max_replacements=1))
    return pc.if_else(pc.or_(pc.match_substring(text, unit), is_zero), stripped, "?"), unit


def convert_column(
    text: pd.Series, numbers: pd.Series | None, is_label: bool, missing: set[str], log: ReadLog
) -> pd.Series:
    """Return `numbers` if they lose no information, or else `text` as booleans or categories."""
    if numbers is not None:
        reason = _get_text_reason(text, numbers, is_label, missing if is_label else NAN_TOKENS)
        if not reason:
            return numbers
        log.add_note("read as text", text.name, reason)
    if text.eq("NA").any() and text[~text.isin(MISSING_TOKENS)].str.fullmatch("[A-Z]{2,}").any():
        missing = missing - {"NA"}
        log.add_note("assumed", text.name, "NA is a category, as others are upper case too")
    text = text.mask(text.isin(missing)).str.normalize("NFC")
    categories = pd.Series(text.dropna().unique())
    folded = categories.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if folded.isin(["true", "false"]).all():
        return text.map(dict(zip(categories, folded == "true", strict=True)))
    if len(similar := categories[folded.duplicated(keep=False)]):
        log.add_note("kept apart", text.name, f"{', '.join(similar[:6])} are similar, but differ")
    return text


def _get_text_reason(text: pd.Series, numbers: pd.Series, is_label: bool, missing: set[str]) -> str:
    """Return why a mostly numeric column is text, or "". Raise for a word among measurements."""
    is_nan = np.isnan(numbers.to_numpy())
    values = numbers.to_numpy()[~is_nan]
    is_integer = (np.trunc(values) == values).all()
    if is_integer and text.str.fullmatch(r"0\d+").any():
        return "its leading zeros mark identifiers"
    if is_label and not is_integer and text[~is_nan].nunique() > len(np.unique(values)):
        return "as numbers, some of its classes would merge"
    if not is_nan.any() or (words := text[is_nan & ~text.isin(missing)]).empty:
        return ""
    example = f"{words.iloc[0]!r} in row {words.index[0]}"
    is_identifier = is_integer and words.nunique() > max(3, text.nunique() / 10)
    has_few_values = text.nunique() <= min(MAX_MIXED_CATEGORIES, len(text) / 2)
    if is_label or is_identifier or (has_few_values and (is_integer or len(words) > 1)):
        return f"not all its values are numbers: {example}"
    raise InputError(f"Column {text.name!r} is numeric, but has {example}. Fix it, or use --drop.")
