"""Parsing of numbers, dates and missing values in the formats that spreadsheets export."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

# Compared with the lowercase cell.
MISSING_MARKERS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "nil", "missing"}
    | {"?", "-", "--", "–", "—", ".", "\\n"}
)

_CURRENCY = r"(?:[$€£¥₹₩₽] ?)?"
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"(?P<sign>[-+(]?){_CURRENCY}(?P<inner_sign>-?)(?=[{decimal}]?\d)"
        rf"(?P<integer>[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{2,3}})*[{thousands} '’]\d{{3}}|\d*)"
        rf"(?:[{decimal}](?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d+)? ?{_CURRENCY}"
        r"(?P<percent>%?)(?P<closing_parenthesis>\)?)"
    )
    for decimal, thousands in (".,", ",.")
}
_SHORT_INTEGER = re.compile(r"-?\d{1,3}")
_GROUPED_INTEGER = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_DAY_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S")
_DAY_FORMATS_2 = (
    *_DAY_FORMATS,
    *("%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %y"),
    *("%b %d %Y", "%B %d %Y", "%d/%b/%Y", "%d. %B %Y", "%A, %B %d, %Y", "%a, %d %b %Y"),
)
_TIME_FORMATS_2 = (
    *_TIME_FORMATS,
    *(" %I:%M %p", " %I:%M:%S %p", " %I:%M%p", " %H:%M:%S.%f", ", %H:%M", ", %H:%M:%S"),
    *(", %I:%M %p", ", %I:%M:%S %p"),
)
# By format version.
DATE_FORMATS = {
    version: ("ISO8601", *(day + time for day in days for time in times))
    for version, days, times in (
        (1, _DAY_FORMATS, _TIME_FORMATS),
        (2, _DAY_FORMATS_2, _TIME_FORMATS_2),
    )
}
_DATE_PATTERN = re.compile(r"\d[-/. ]\w+[-/., ]+\d|^\w{3,9} \d")
_PERIOD_PATTERN = re.compile(r"\d{4}([-/]\d\d?|-?Q\d)|(\d\d?[-/]|[A-Za-z]{3,9}[- ])\d{4}")


def parse_number(text: str, decimal_mark: str) -> float | None:
    """Return the value of a cell, NaN if it is a missing value, or None if it is not a number.

    Example:
        >>> [parse_number(text, ".") for text in ("1,234.5", "($12)", "5%", "n/a", "tall")]
        [1234.5, -12.0, 0.05, nan, None]
    """
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-")
    if text.lower() in MISSING_MARKERS:
        return math.nan
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return math.inf
    match = _NUMBER_PATTERNS[decimal_mark].fullmatch(text)
    if not match or (match["sign"] == "(") != bool(match["closing_parenthesis"]):
        return None
    integer_digits = re.sub(r"\D", "", match["integer"])
    value = float(f"{integer_digits}.{match['fraction'] or 0}{match['exponent'] or ''}")
    is_negative = match["sign"] in ("-", "(") or match["inner_sign"]
    return (-value if is_negative else value) / (100 if match["percent"] else 1)


def may_have_thousands_points(column: Collection[str]) -> bool:
    """Return True if a column mixes integers and cells such as `1.200` as if "." grouped digits.

    A writer that omits the decimals of `12` would also omit the trailing zeros of `1.200`, and a
    column with `850` is unlikely to need three decimals.
    """
    if not (integers := list(filter(_SHORT_INTEGER.fullmatch, column))):
        return False
    grouped = list(filter(_GROUPED_INTEGER.fullmatch, column))
    has_trailing_zero = any(text.endswith("0") for text in grouped)
    return bool(grouped) and (has_trailing_zero or any(abs(int(text)) >= 100 for text in integers))


def detect_decimal_mark(
    cells: Collection[str], delimiter: str, is_point_ambiguous: bool
) -> str | None:
    """Return "." or "," by majority vote, or None if a cell such as `1,234` is ambiguous.

    With `is_point_ambiguous`, `1.234` is ambiguous too, whatever the delimiter.
    """
    point_votes, is_ambiguous = 0, is_point_ambiguous
    for text in cells:
        if "." in text or "," in text:
            point_value, comma_value = parse_number(text, "."), parse_number(text, ",")
            point_votes += (point_value is not None) - (comma_value is not None)
            if point_value and comma_value and not math.isnan(point_value):
                # Locales that delimit with semicolons use "." as the thousands separator.
                is_ambiguous |= delimiter == ";" or (delimiter != "," and "," in text)
    if point_votes == 0 and is_ambiguous:
        return None
    return "," if point_votes < 0 else "."


def parse_dates(cells: Sequence[str], date_format: str) -> np.ndarray:
    """Return days since 1970-01-01, with NaN where a cell does not match `date_format`."""
    # pandas would also parse a year alone, which here is a number or a category.
    candidates = [text if _DATE_PATTERN.search(text) else "" for text in cells]
    return _convert_to_days(candidates, date_format)


def parse_periods(cells: Sequence[str]) -> np.ndarray:
    """Return the first day of each month or quarter as `parse_dates` does, or NaN for other text.

    Example:
        >>> parse_periods(["1970-02", "02/1970", "Feb 1970", "1970Q2", "soon"]).tolist()
        [31.0, 31.0, 31.0, 90.0, nan]
    """
    return _convert_to_days(
        [text if _PERIOD_PATTERN.fullmatch(text) else "" for text in cells], "mixed"
    )


def _convert_to_days(cells: list[str], date_format: str) -> np.ndarray:
    dates = pd.to_datetime(cells, format=date_format, errors="coerce", utc=True)
    return np.asarray((dates - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1))
