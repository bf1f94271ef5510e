"""Which rows of a CSV table of numbers are not data: the header, titles, units and totals."""

import re
from collections.abc import Collection

import numpy as np

from edm_jax.errors import UserError
from edm_jax.formats.csv_table import (
    ANY_NUMBER,
    COLUMN_SETTINGS,
    MISSING_VALUES,
    NON_FINITE,
    Cells,
    CsvTable,
    Rows,
    find_missing,
    match_cells,
)

# A number with a unit, a currency or a bound: 5 kg, 12%, $3, <5.
_QUANTITY = r"[<>~(+−-]*[$€£¥]? ?[+−-]?[0-9.,]*[0-9]([ \xa0]?[A-Za-zµμΩÅ°℃%‰$€£¥)][^ ]*)?"
_SUMMARY_LABEL = r"(?i)(totals?|grand total|sum|mean|average)[:.]?"
_FIRST_COLUMN_NAME = r"(?i)|sample|name|id|label|class|time|date|year|index|file.?name|.*[ _]id"


def is_numeric(cells: Cells, allow_units: bool) -> bool:
    """Whether a column has a number, or only numbers with units. It must then be parsed, or left out explicitly."""
    if match_cells(cells[:100], ANY_NUMBER).any() or match_cells(cells, ANY_NUMBER).any():
        return True
    is_quantity = match_cells(cells, _QUANTITY)
    return bool(allow_units and is_quantity.any() and (is_quantity | find_missing(cells)).all())


def _estimate_number(cell: str) -> float:
    """Returns NaN for text. The decimal mark is not known yet, so it is taken to be a number's last point or comma."""
    if not re.fullmatch(ANY_NUMBER, cell):
        return np.nan
    return float(re.sub(r"[\s']|[.,](?=.*[.,])", "", cell).replace(",", ".").replace("−", "-"))


def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_VALUES and not re.fullmatch(f"{ANY_NUMBER}|{NON_FINITE}", cell)


def _is_numeric_header(row: list[str], values: np.ndarray) -> bool | None:
    """Whether a first row that has numbers is a header, or None if that is uncertain. `values[0]` are its numbers."""
    first, below = values[0, is_number := ~np.isnan(values[0])], values[1:, is_number]
    if len(set(first)) < len(first) or not len(below):
        return False
    is_integer = np.array([row[index].isdecimal() for index in np.flatnonzero(is_number)])
    # pandas numbers columns from 0, and wide tables have one for each year.
    if (
        len(first) > 1
        and is_integer.all()
        and (np.diff(first) == 1).all()
        and (first[0] == 0 or 1000 < first[0] < 3000)
    ):
        return None if (below == first).all(axis=1).any() else True
    has_numbers = ~np.isnan(values[1:]).all(axis=0)
    has_name = any(_is_word(cell) for cell, keep in zip(row, has_numbers, strict=False) if keep)
    numbers = values[:, is_number]
    is_axis = ((numbers % 1 == 0) & (abs(numbers - 1950) <= 150)).all(axis=1)
    is_axis |= len(first) > 2 and np.isclose(np.diff(numbers, 2), 0, atol=1e-9 * abs(first).max()).all(axis=1)
    is_outlier = (abs(first) > 10 * np.fmax.reduce(abs(below))) | (is_integer & (below % 1 > 0).all(axis=0))
    has_key_name = bool(re.fullmatch(_FIRST_COLUMN_NAME, row[0]))
    is_sorted_axis = bool(row[0]) and has_key_name and len(set(np.sign(np.diff(first)))) == 1
    # Each sign can occur by chance in a row of data, so one alone does not decide.
    sign_count = sum(map(bool, (has_name, is_sorted_axis, is_axis[0] and is_axis[1:].mean() < 0.5, is_outlier.all())))
    return None if sign_count == 1 and not has_key_name else sign_count > 0


def find_header(display_path: str, names: Collection[str], rows: Rows, lines: list[int]) -> tuple[list[str], int]:
    """Returns the header, if any, and the first data row's index. `names` are columns that the table should have."""
    width = max(map(len, rows), default=0)
    values = np.array([[*map(_estimate_number, row), *[np.nan] * (width - len(row))] for row in rows], ndmin=2)
    start = next((index for index in range(len(rows)) if not np.isnan(values[index]).all()), len(rows))
    # Titles above the header, and units below it, have no more distinct words.
    index = max(range(start), key=lambda index: len(set(filter(_is_word, rows[index]))), default=-1)
    header = rows[index] if start else []
    if start < len(rows) and sum(map(bool, header[1:])) < max(sum(map(bool, rows[start][1:])), not header):
        row = rows[start]
        is_header = (names and set(names) <= set(row)) or _is_numeric_header(row, values[start:])
        if is_header is None:
            raise UserError(
                f"Line {lines[start]} of {display_path} may be a header or data: {', '.join(row)[:60]!r}. If it is the "
                f"header, add a letter to each number in it, or list its columns in {COLUMN_SETTINGS}. "
                "Otherwise add a header above it."
            )
        header, index = (row, start) if is_header else (header, index)
    has_numbers = ~np.isnan(values[index + 1 :]).all(axis=0)

    def has_units(row: list[str]) -> bool:
        cells = [cell for cell, keep in zip(row, has_numbers, strict=False) if keep]
        has_number = any(re.fullmatch(f"{ANY_NUMBER}|{_QUANTITY}", cell) for cell in cells)
        return not has_number and any(cell == "-" or _is_word(cell) for cell in cells)

    return header, next((at for at in range(index + 1, len(rows)) if not has_units(rows[at])), len(rows))


def find_summary_rows(table: CsvTable, values: np.ndarray) -> list[int]:
    """Returns the last rows that are labelled as a sum or a mean, and hold one. `values` are the numeric columns."""
    labels: dict[int, str] = {}
    for row in range(len(values) - 1, 0, -1):
        found = [name for name, cells in table.columns.items() if match_cells(cells[row : row + 1], _SUMMARY_LABEL)[0]]
        # A word that other rows have too is a category.
        if not found or table.get_text(found[0]).count(table.columns[found[0]][row].as_py().strip()) > 1:
            break
        labels[row] = found[0]
    summary_rows = []
    for row, name in labels.items():
        above, is_present = values[: min(labels)], ~np.isnan(values[row])
        sums = np.nansum(above, axis=0)
        statistics = np.array([sums, sums / np.maximum((~np.isnan(above)).sum(axis=0), 1)])
        agrees = np.isclose([statistics.round(digits) for digits in range(9)], values[row], 1e-3, 0).any(axis=(0, 1))
        is_summary = 2 * agrees.sum() >= is_present.sum()
        if table.columns[name][row].as_py().strip().lower() == "average":
            # This is also a rating, which may be in any column, while a row's label comes first.
            is_summary &= name == next(each for each, cells in table.columns.items() if cells[row].as_py().strip())
        elif not is_summary:
            raise UserError(
                f"{table.describe_cell(name, row)}, but the row is not the sum or the mean of those above it. "
                "Delete it if it is a summary. Otherwise move it up."
            )
        summary_rows += [row] * bool(is_summary)
    return summary_rows
