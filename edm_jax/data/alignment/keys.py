"""Reads example keys, such as dates and identifiers, as values that compare equal however they were written."""

import contextlib
import re
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from edm_jax.data.classes import class_key
from edm_jax.errors import UserError

TIME = "time"
TIME_NAMES = ("time", "date", "datetime", "timestamp", "validtime")
_DATE_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")
# The numbers of leading fields by which dates may match: monthly and daily means carry any time within their period.
DATE_PRECISIONS = (7, 3, 2, 1)

Date = tuple[int, ...]


def normalize_key_name(name: str) -> str:
    folded = re.sub(r"[\W_]", "", name.lower())
    return TIME if folded in TIME_NAMES else folded


def _parse_text_dates(texts: Sequence[str], title: str) -> Sequence[Any] | None:
    import pandas as pd  # Slow to import.

    # Other calendars have dates that pandas rejects, such as 30 February.
    if all(re.fullmatch(r"\d{4}([-/.]\d\d?){0,2}([T ]\d\d?(:\d\d){1,2})?", text) for text in texts):
        fields = [list(map(int, re.findall(r"\d+", text))) for text in texts]
        return [(*each, *(1, 1, 0, 0, 0, 0)[len(each) - 1 :]) for each in fields]
    readings = []
    for options in [{"format": "ISO8601"}] if texts[0][:4].isdecimal() else [{"dayfirst": False}, {"dayfirst": True}]:
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            readings.append(pd.to_datetime(texts, utc=True, **options))
    readings = [dates for dates in readings if not dates.hasnans]
    if len(readings) == 2 and (differs := readings[0] != readings[1]).any():
        raise UserError(
            f"The date {texts[differs.argmax()]} in {title} could have its day or its month first. Write dates as YYYY-MM-DD."
        )
    return readings[0].to_pydatetime() if readings else None


def parse_dates(values: np.ndarray, title: str) -> list[Date] | None:
    """Returns the fields of each date, from the year down, or None if `values` are not dates."""
    items = values.tolist()
    if not hasattr(items[0], "year"):
        texts = [str(class_key(item)) if str(item).endswith(".0") else str(item) for item in items]
        are_numbers = all(re.fullmatch(r"[-+]?\d*\.?\d*", text) and len(text) not in (4, 8) for text in texts[:9])
        if are_numbers or (items := _parse_text_dates(texts, title)) is None:
            return None
    return [
        item if isinstance(item, tuple) else tuple(getattr(item, name, 0) for name in _DATE_FIELDS) for item in items
    ]


def format_date(date: Date) -> str:
    return "{:04d}-{:02d}-{:02d} {:02d}:{:02d}:{:02d}".format(*date).removesuffix(" 00:00:00")


def parse_identifiers(values: np.ndarray) -> list[Hashable]:
    """Returns values for which 7, "007" and 7.0 are equal, as are spellings that differ only in letter case."""

    def parse(value: Any) -> Hashable:
        key = class_key(value)
        return float(f"{float(key):.6g}") if re.fullmatch(r"[-+]?\d*\.\d+([eE][-+]?\d+)?", str(key)) else key

    return list(map(parse, values.tolist()))
