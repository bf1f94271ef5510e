"""The CSV reader: delimiters, missing values and decimal marks. Arrow parses the rows and converts the numbers."""

import collections
import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from edm_jax.errors import UserError

Rows: TypeAlias = list[list[str]]
# One column's text, as an Arrow array.
Cells: TypeAlias = Any

# Compared in lower case.
MISSING_VALUES = frozenset(
    {"", "na", "n/a", "nan", "null", "none", "-", "?", "<na>", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
)
# Missing among numbers, but ordinary values among words: no defect, sodium, a sign, a character.
_AMBIGUOUS_WORDS = ("none", "None", "NONE", "Na", "-", "?")
COLUMN_SETTINGS = "data.variables (data.given for conditions)"
_COMMENT_PREFIXES = ("# ", "##", "sep=", "```")
_HEAD_ROW_COUNT = 200
_OTHER_MARK = {".": ",", ",": "."}
_GROUP_SEPARATORS = " '\xa0\u202f"
# By decimal mark. Valid for both Arrow and `re`.
NUMBER_PATTERNS = {
    mark: rf"[+−-]?(([0-9]+|[1-9][0-9]{{0,2}}([{other}{_GROUP_SEPARATORS}][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
    r"([eE][+−-]?[0-9]+)?"
    for mark, other in _OTHER_MARK.items()
}
NON_FINITE = "(?i:[+-]?(nan|inf(inity)?))"
ANY_NUMBER = "|".join(NUMBER_PATTERNS.values())


def match_cells(cells: Cells, pattern: str) -> np.ndarray:
    """Returns whether each cell, without surrounding whitespace, matches all of `pattern`."""
    return np.asarray(pc.match_substring_regex(pc.utf8_trim_whitespace(cells), f"^({pattern})$"))


def find_missing(cells: Cells) -> np.ndarray:
    return np.asarray(pc.is_in(pc.ascii_lower(pc.utf8_trim_whitespace(cells)), pa.array(MISSING_VALUES)))


@dataclasses.dataclass
class CsvTable:
    display_path: str
    delimiter: str
    # The rows above the data: titles, the header and units.
    preamble: Rows
    # One of those rows, or empty if there is no header.
    header: list[str]
    # An unnamed column is called column_N, counted from 1.
    columns: dict[str, Cells]
    # The line number of each row, not counting line breaks inside cells.
    row_numbers: np.ndarray

    def get_line_number(self, row: int) -> int:
        line_breaks = (np.sum(pc.count_substring(cells[:row], "\n").to_numpy()) for cells in self.columns.values())
        return int(self.row_numbers[row] + sum(line_breaks))

    def describe_cell(self, name: str, row: int) -> str:
        cell, line = self.columns[name][row].as_py().strip(), self.get_line_number(row)
        return f"{self.display_path} has {cell[:60]!r} in the column {name!r} of line {line}"

    def drop_rows(self, rows: list[int]) -> "CsvTable":
        keep = ~np.isin(np.arange(len(self.row_numbers)), rows)
        columns = {name: cells.filter(keep) for name, cells in self.columns.items()}
        return dataclasses.replace(self, columns=columns, row_numbers=self.row_numbers[keep])

    def is_blank(self, name: str) -> bool:
        return bool(match_cells(self.columns[name], "").all())

    def get_text(self, name: str) -> list[str]:
        return pc.utf8_trim_whitespace(self.columns[name]).to_pylist()

    def get_labels(self, name: str) -> list[str]:
        """Returns a column of categories, with "" for missing values."""
        cells = zip(self.get_text(name), find_missing(self.columns[name]), strict=True)
        return ["" if is_missing and cell not in _AMBIGUOUS_WORDS else cell for cell, is_missing in cells]

    @functools.cached_property
    def decimal_mark(self) -> str | None:
        """The mark that some column of numbers requires, or None if all can be read with either."""
        for mark in ",." if self.delimiter == ";" else ".,":
            for cells in self.columns.values():
                if any(pc.any(pc.match_substring(cells, each)).as_py() for each in _OTHER_MARK):
                    count, other = (match_cells(cells, NUMBER_PATTERNS[m]).sum() for m in (mark, _OTHER_MARK[mark]))
                    if count > max(other, (~find_missing(cells)).sum() / 2):
                        return mark
        return None

    @property
    def effective_mark(self) -> str:
        return self.decimal_mark or ("," if self.delimiter == ";" else ".")

    def parse_numbers(self, name: str) -> np.ndarray:
        """Returns a column in float64, with NaN for missing values."""
        cells, mark = pc.utf8_trim_whitespace(self.columns[name]), self.effective_mark
        cells = pc.if_else(find_missing(cells), "nan", cells)
        if mark == ".":
            # Plain numbers need none of the slower steps below.
            with contextlib.suppress(pa.ArrowInvalid):
                return np.asarray(cells.cast(pa.float64()))
        if not (is_valid := match_cells(cells, f"{NUMBER_PATTERNS[mark]}|{NON_FINITE}")).all():
            raise UserError(
                f"{self.describe_cell(name, int(is_valid.argmin()))}, which is not a number with the file's decimal "
                f"mark {mark!r}. Correct it, move any unit to the header, or choose the columns with {COLUMN_SETTINGS}."
            )
        # Only in comma-separated files, where it must be quoted, is 1,250 taken as grouped without other evidence.
        is_uncertain = not self.decimal_mark and self.delimiter != ","
        if is_uncertain and (row := pc.index(pc.match_substring(cells, _OTHER_MARK[mark]), True).as_py()) >= 0:
            raise UserError(
                f"{self.describe_cell(name, row)}, and no number shows whether {_OTHER_MARK[mark]!r} is the decimal "
                "mark. If it is, append a 0 to this number. Otherwise remove the thousands separators."
            )
        replacements = dict.fromkeys(f"{_OTHER_MARK[mark]}{_GROUP_SEPARATORS}+", "") | {"−": "-", mark: "."}
        for old, new in replacements.items():
            cells = pc.replace_substring(cells, old, new)
        return np.asarray(cells.cast(pa.float64()))


def _is_content(line: str) -> bool:
    """Whether a line, or a row's joined cells, is neither blank nor a comment."""
    return bool(line.strip()) and not line.lstrip(" ").startswith(_COMMENT_PREFIXES)


def _find_delimiter(head: str) -> str:
    """Returns the delimiter that most lines have outside quotes. Commas come last, as they may be decimal marks."""
    lines = re.sub(r'"[^"]*"', "", head).splitlines()
    for delimiter in "\t;|":
        if 2 * len(found := [index for index, line in enumerate(lines) if delimiter in line]) > len(lines):
            # Below a header with as many commas, it only separates the items within a cell.
            first = found[0]
            if not (first and lines[first - 1].count(",") == lines[first].count(",") > 0):
                return delimiter
    return ","


def _read_head(file: io.TextIOWrapper) -> tuple[str, dict[int, list[str]]]:
    """Returns the delimiter, and the first rows by their last line's number."""
    delimiter = _find_delimiter("".join(itertools.islice(filter(_is_content, file), _HEAD_ROW_COUNT)))
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = ((reader.line_num, row) for row in reader if _is_content("".join(row)))
    return delimiter, dict(itertools.islice(rows, _HEAD_ROW_COUNT))


def _read_body(stream: Any, encoding: str, delimiter: str, skip: int, width: int) -> tuple[list[Cells], np.ndarray]:
    """Returns at least `width` columns of the content after `skip` lines, and the rows' numbers."""
    ragged: dict[int, str] = {}

    def defer_row(row: Any) -> str:
        ragged[row.number] = row.text
        return "skip"

    names = list(map(str, range(width)))
    columns = pyarrow.csv.read_csv(
        stream,
        # Rows are numbered only without threads.
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=2**22, skip_rows=skip, column_names=names, encoding=encoding
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=defer_row
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    ).columns
    numbers = np.delete(np.arange(len(columns[0]) + len(ragged)), np.array(list(ragged), int) - skip - 1) + skip + 1
    # Arrow accepts a quote that is never closed, and the rest of the file as its cell.
    if len(numbers) and columns[-1][-1].as_py().endswith(("\n", "\r")):
        raise ValueError(f"a quote in line {numbers[-1]} is not closed")
    # Arrow takes only rows of one width. Short rows are padded, and long ones get one more column for their excess.
    if rows := [
        next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True)) for text in ragged.values()
    ]:
        rows = [[*row[:width], *[""] * (width - len(row)), "".join(row[width:])] for row in rows]
        columns.append(pa.chunked_array([pa.repeat("", len(numbers))]))
        columns = [
            pa.chunked_array([*cells.chunks, pa.array(more)])
            for cells, more in zip(columns, zip(*rows, strict=True), strict=True)
        ]
        numbers = np.r_[numbers, list(ragged)]
    is_blank = np.ones(len(numbers), bool)
    for cells in columns:
        is_blank &= is_blank.any() and match_cells(cells, "")
    order = np.flatnonzero(~is_blank & ~match_cells(columns[0], f"(?s)({'|'.join(_COMMENT_PREFIXES)}).*"))
    order = order[np.argsort(numbers[order], kind="stable")]
    for index, cells in enumerate(columns):
        cells = cells.take(order) if rows or len(order) < len(numbers) else cells
        # Arrow does not see a quote that follows a space.
        has_quotes = pc.any(pc.starts_with(cells, ' "')).as_py()
        columns[index] = pc.replace_substring_regex(cells, '^ "(.*)"$', r"\1") if has_quotes else cells
    return columns, numbers[order]


def read_csv(
    source: Path | bytes, display_path: str, find_header: Callable[[Rows, list[int]], tuple[list[str], int]]
) -> CsvTable:
    """Reads every cell as text, without blank rows and comments.

    `find_header` takes the first rows and their line numbers, and returns the header and the first data row's index.
    """
    open_stream = functools.partial(pa.input_stream, source if isinstance(source, Path) else pa.py_buffer(source), None)
    with open_stream() as stream:
        encoding = json.detect_encoding(stream.read(4))
    with io.TextIOWrapper(open_stream(), encoding, newline="") as file:
        delimiter, head = _read_head(file)
    rows, lines = [[cell.strip() for cell in row] for row in head.values()], list(head)
    header, start = find_header(rows, lines)
    if start == len(rows):
        raise UserError(f"{display_path} has no rows of data.")
    width = len(header or rows[start])
    with open_stream() as stream:
        skip = lines[start - 1] if start else 0
        columns, row_numbers = _read_body(stream, encoding, delimiter, skip, max(width, len(rows[start])))
    names = [" ".join(name.split()) or f"column_{index + 1}" for index, name in enumerate(header or [""] * width)]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UserError(f"{display_path} has two columns called {repeated[0]!r}. Rename one.")
    for cells in columns[width:]:
        if not (is_blank := match_cells(cells, "")).all():
            raise UserError(
                f"Line {row_numbers[is_blank.argmin()]} of {display_path} has more cells than the "
                f"{'header' if header else 'first row'}. Put cells that contain {delimiter!r} in quotes, or name the column."
            )
    return CsvTable(display_path, delimiter, rows[:start], header, dict(zip(names, columns, strict=False)), row_numbers)
