"""The classes of a folder's files: from dataset.json, from a metadata table, or from sub-folders."""

import collections
import contextlib
import io
import json
import posixpath
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

from edm_jax.data.classes import as_text, class_key, folded, label_texts
from edm_jax.data.splits import SPLIT_COLUMNS, find_other_splits, without_split
from edm_jax.data.survey import Survey, normalised, stem
from edm_jax.errors import UserError
from edm_jax.runtime.files import reading

Pairs: TypeAlias = list[tuple[Any, Any]]

FILE_COLUMNS = ("filename", "file", "filepath", "path", "image", "imagename", "imagepath", "imageid", "id")
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target", "finelabel")
_FORMS = {
    ".json": 'of the form {"labels": [[file name, class], …]}',
    ".jsonl": "UTF-8 text with one JSON object a line",
    ".csv": "a table in UTF-8",
    ".parquet": "a Parquet file",
}


def column(names: Iterable[str], known: tuple[str, ...]) -> str | None:
    """The first of the known columns, in any letter case and with any spaces or underscores."""
    spelled = {re.sub(r"[\W_]", "", name.lower()): name for name in names}
    return next((spelled[name] for name in known if name in spelled), None)


def _find_header(rows: list[list[str]], _: list[int]) -> tuple[list[str], int]:
    """The header is the first row that names a column of files."""
    for index, row in enumerate(rows):
        if column(row, FILE_COLUMNS):
            return row, index + 1
    raise ValueError("no column is called file_name")


def _read_csv_pairs(content: bytes, display_path: str, column_names: tuple[str, ...]) -> Pairs:
    from edm_jax.formats.csv_table import read_csv  # Slow to import.

    table = read_csv(content, display_path, _find_header)
    if not (name := column(table.columns, column_names)):
        return []
    # A measurement becomes a float, which is not accepted as a class.
    labels = [
        float(cell.replace(",", ".")) if re.fullmatch(r"[+-]?(\d*[.,]\d+|(?i:inf))", cell) else cell or None
        for cell in table.get_labels(name)
    ]
    return list(zip(table.get_text(column(table.columns, FILE_COLUMNS) or ""), labels, strict=True))


def _rows(content: bytes, suffix: str) -> list[dict[str, Any]]:
    if suffix == ".parquet":
        from pyarrow import parquet  # Slow to import.

        return parquet.read_table(io.BytesIO(content)).to_pylist()
    text = content.decode(json.detect_encoding(content))
    return [json.loads(line) for line in io.StringIO(text, newline=None) if line.strip()]


def _pairs(content: bytes, suffix: str, column_names: tuple[str, ...]) -> Pairs:
    """(file, class) for each entry. None at all if the file gives no classes."""
    if suffix == ".json":
        record = json.loads(content)
        entries = record and {key.strip().lower(): value for key, value in record.items()}["labels"]
        return [(file, label) for file, label in (entries.items() if isinstance(entries, dict) else entries or [])]
    if not (rows := _rows(content, suffix)):
        raise ValueError("it has no rows")
    columns = {keys: (column(keys, FILE_COLUMNS), column(keys, column_names)) for keys in set(map(tuple, rows))}
    if not any(label for _, label in columns.values()):
        return []
    if not all(file for file, _ in columns.values()):
        raise ValueError("a row has no file_name")
    return [(row.get(file or ""), row.get(label or "")) for row in rows for file, label in [columns[tuple(row)]]]


class _Finder:
    """Finds the example that a table means, also by a name in another case or without its folder or suffix."""

    def __init__(self, names: list[str]) -> None:
        self._by_alias = collections.defaultdict(set)
        self._names = set(names)
        for name in names:
            for alias in (name, posixpath.basename(name)):
                self._by_alias[folded(alias)].add(name)
                self._by_alias[folded(stem(alias))].add(name)

    def __call__(self, folder: str, file: str) -> str | None:
        written = normalised(file.strip())
        if (name := posixpath.normpath(posixpath.join(folder, written))) in self._names:
            return name
        found = self._by_alias.get(folded(name)) or self._by_alias.get(folded(written))
        return next(iter(found)) if found and len(found) == 1 else None


def _read_pairs(survey: Survey, table: str, column_names: tuple[str, ...]) -> Pairs:
    """Returns (file, value) for each row, from the first of `column_names` that `table` has."""
    path, suffix = survey.place(table), posixpath.splitext(table)[1].lower()
    with reading(path, _FORMS[suffix]):
        content = survey.read(table)
        return (
            _read_csv_pairs(content, path, column_names) if suffix == ".csv" else _pairs(content, suffix, column_names)
        )


def select_listed_split(survey: Survey, held_out: bool) -> list[str]:
    """Returns `survey.names` without the files that a metadata table's column of splits assigns to another split."""
    splits: dict[str | None, str] = {}
    for table in (name for name in survey.label_files if not name.lower().endswith(".json")):
        # Reading the classes reports a damaged table, unless `data.labels` is false.
        with contextlib.suppress(UserError):
            if pairs := _read_pairs(survey, table, SPLIT_COLUMNS):
                find = _Finder(survey.names)
                splits |= {find(posixpath.dirname(table), as_text(file)): str(split) for file, split in pairs}
    names = [name for name in survey.names if name in splits]
    skipped = {names[row] for row in find_other_splits([splits[name] for name in names], held_out, survey.account)}
    return [name for name in survey.names if name not in skipped]


def _listed_labels(survey: Survey) -> tuple[dict[str, Any], list[str]]:
    """The examples' classes by their names, and the tables that give any."""
    labels: dict[str, Any] = {}
    find, tables = _Finder(survey.names if survey.label_files else []), []
    for table in survey.label_files:
        place, pairs = survey.place(table), _read_pairs(survey, table, LABEL_COLUMNS)
        if pairs:
            tables.append(place)
        else:
            survey.account.pass_over("having no labels", table)
        for file, label in pairs:
            if (name := find(posixpath.dirname(table), as_text(file))) is None:
                survey.account.pass_over(f"listed in {table} but not among the examples", as_text(file))
            elif name not in labels:
                labels[name] = label
            elif class_key(labels[name]) != class_key(label):
                raise UserError(f"{place} gives {file} a second class: {label!r}, after {labels[name]!r}.")
    return labels, tables


def _folder_labels(names: list[str], held_out: bool) -> list[str]:
    folders = [posixpath.dirname(name) for name in names]
    root = posixpath.commonpath(set(folders))
    return [without_split(folder[len(root) :].lstrip("/"), held_out) for folder in folders]


def labellings(survey: Survey, held_out: bool) -> list[list[str]]:
    """Each way in which the source gives every example a class. A table comes before sub-folders."""
    (labels, tables), folders = _listed_labels(survey), _folder_labels(survey.names, held_out)
    by_folder = [folders] if all(folders) else []
    if tables:
        place = " or ".join(tables[:3])
        if missing := [name for name in survey.names if labels.get(name) in (None, "")]:
            problem = f"{place} gives no class for {missing[0]}. Add one, or set data.labels=false."
            raise UserError(f"{problem} {survey.account}".strip())
        return [label_texts([labels[name] for name in survey.names], place), *by_folder]
    # dataset.json says "no classes" by listing none, whatever folders there are.
    if any(name.lower().endswith(".json") for name in survey.label_files):
        return []
    if any(folders) and not by_folder:
        raise UserError(
            f"{survey.place(survey.names[folders.index('')])} lies beside the sub-folders, so it has no class. "
            "Move it, or set data.labels=false."
        )
    return by_folder
