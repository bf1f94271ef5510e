"""A CSV file of numbers, as a table with one example a row."""

import dataclasses
import functools
import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edm_jax.data.account import Account, listed
from edm_jax.data.alignment.keys import TIME_NAMES
from edm_jax.data.arrays import ArraySource
from edm_jax.data.classes import folded
from edm_jax.data.label_files import FILE_COLUMNS, column
from edm_jax.data.metadata import Metadata, Variable
from edm_jax.data.source import Options, Source
from edm_jax.data.splits import SPLIT_COLUMNS, find_other_splits
from edm_jax.errors import UserError, suggestion
from edm_jax.runtime.files import reading

if TYPE_CHECKING:
    from edm_jax.formats.csv_table import CsvTable

SUFFIXES = (".csv", ".tsv")
_MAX_BYTES = 2**33
_CLASS_COLUMNS = ("label", "class", "classname", "category")


class SourceTable(NamedTuple):
    """A source's rows as text. Only a model's inputs are written back, so other tables keep only their keys."""

    cells: "CsvTable"
    # The column of each channel.
    value_names: list[str]


class _Keys(Mapping[str, np.ndarray]):
    """Converts a key column when it is asked for, as NumPy's strings take many times the memory of Arrow's."""

    def __init__(self, get_text: Callable[[str], list[str]], columns: dict[str, str]) -> None:
        self._get_text, self._columns = get_text, columns

    def __getitem__(self, key: str) -> np.ndarray:
        return np.array(self._get_text(self._columns[key]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def _is_key_name(name: str, key_names: tuple[str, ...]) -> bool:
    """Whether `name` is a file, ID or time name, or one of `key_names`."""
    known = (*FILE_COLUMNS, *TIME_NAMES, *(re.sub(r"[\W_]", "", key.lower()) for key in key_names))
    return bool(column([name], known) is not None or re.search(r"(?i:[\W_]id)$|[a-z]I[dD]$", name))


def _resolve_column(name: str, known: list[str], path: Path) -> str:
    if found := name if name in known else next((each for each in known if folded(each) == folded(name)), None):
        return found
    raise UserError(f"{path} has no column {name!r}.{suggestion(name, known)} It has {listed(known, 12)}.")


def _create_source(values: np.ndarray, names: list[str], path: Path, account: Account) -> Source:
    source = ArraySource(values, str(path), Options(axes="nc"), account)
    source.metadata = Metadata("csv", tuple(map(Variable, names)))
    return source


def _read_date_parts(table: "CsvTable") -> dict[str, np.ndarray]:
    """Returns the key "time" if columns of years, and perhaps of months, days and hours, tell the rows apart."""
    names = itertools.takewhile(bool, (column(table.columns, (part,)) for part in ("year", "month", "day", "hour")))
    parts = zip(*(table.get_text(str(name)) for name in names), strict=True)
    dates = [" ".join(("-".join(row[:3]), *row[3:])) for row in parts if all(map(str.isdecimal, row))]
    return {"time": np.array(dates)} if len(set(dates)) == len(table.row_numbers) else {}


def open_table(path: Path, options: Options) -> Source:
    from edm_jax.formats import csv_layout, csv_table  # Slow to import.

    with reading(path, "a table in UTF-8"):
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(
                f"{path} is larger than 8 GiB, the limit for text. Save it as .npy, which is read as needed."
            )
        expected = [*options.variables_among([]), *options.given]
        table = csv_table.read_csv(path, str(path), functools.partial(csv_layout.find_header, str(path), expected))
    account, known = Account(), list(table.columns)
    account.pass_over("not the header", *(row[0] for row in table.preamble if row is not table.header))
    # pandas and R write the rows' numbers under no name.
    keys = {"index": known.pop(0)} if table.header and not table.header[0] else {}
    account.pass_over("it has no name", *["the first column"] * len(keys))

    given = [_resolve_column(name, known, path) for name in options.given]
    names = [_resolve_column(name, known, path) for name in options.variables_among(known)]
    classes = column([name for name in known if name not in (*given, *names)], _CLASS_COLUMNS)
    identifiers = [name for name in known if _is_key_name(name, options.key_names)]
    numeric = [
        name for name in known if csv_layout.is_numeric(table.columns[name], allow_units=name not in identifiers)
    ]
    if not names:
        others = [name for name in known if name not in (*given, classes)]
        names = [name for name in others if name in numeric and not (options.is_condition and name in identifiers)]
        account.pass_over("they identify the rows", *(name for name in others if name in numeric and name not in names))
        text = [name for name in others if name not in numeric and not table.is_blank(name)]
        account.pass_over("they hold no numbers", *text)
    if not names:
        raise UserError(f"{path} has no column of numbers to learn.")
    values = np.empty((len(table.row_numbers), len(names + given)))
    for index, name in enumerate(names + given):
        values[:, index] = table.parse_numbers(name)
    if summary_rows := csv_layout.find_summary_rows(table, values):
        account.pass_over("a summary", *(f"line {table.get_line_number(row)}" for row in summary_rows))
        table, values = table.drop_rows(summary_rows), np.delete(values, summary_rows, axis=0)
    split_name = column(known, SPLIT_COLUMNS) if options.selects_split else None
    if split_name and (other_rows := find_other_splits(table.get_text(split_name), options.held_out, account)):
        table, values = table.drop_rows(other_rows), np.delete(values, other_rows, axis=0)
    account.note("Columns", *names)
    if table.delimiter != "," and table.decimal_mark:
        account.note("The decimal mark of all columns", repr(table.decimal_mark))

    source = _create_source(values[:, : len(names)], names, path, account)
    source.label_cells = labels = table.get_labels(classes) if classes else None
    if classes and labels and options.labels:
        if "" in labels:
            cell = table.describe_cell(classes, labels.index(""))
            raise UserError(f"{cell}, so that row has no class. Give it one, or set data.labels=false.")
        source.labelled(labels, (), str(path))
    candidates = [name for name in known if name not in (*numeric, *names, classes) and not table.is_blank(name)]
    unique = [name for name in candidates if len(table.columns[name].unique()) == len(values)]
    keys |= {name: name for name in known if name in (*identifiers, *unique)}
    dates = _read_date_parts(table) if "time" in options.key_names and not column(known, TIME_NAMES) else {}
    if not options.expected:
        table = dataclasses.replace(table, columns={name: table.columns[name] for name in keys.values()})
    source.table, source.keys = SourceTable(table, names), ChainMap(dates, _Keys(table.get_text, keys))  # type: ignore[arg-type]
    if given:
        source.conditions = _create_source(values[:, len(names) :], given, path, Account())
        source.conditions.keys = source.keys
    return source
