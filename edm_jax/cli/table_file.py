"""Samples of a table as a CSV file."""

import csv
import io
import re

import numpy as np

from edm_jax.data.sources.tables import SourceTable
from edm_jax.data.space import DataSpace
from edm_jax.inference.inputs import Inputs, rows_for
from edm_jax.runtime.files import inert


def _format_values(samples: np.ndarray, space: DataSpace) -> np.ndarray:
    cells = samples.astype(space.codec.dtype).astype(str)
    for channel in space.codec.integer_channels:
        # Adding 0 turns −0 into 0.
        cells[:, channel] = np.strings.mod("%.16g", samples[:, channel] + 0)
    return cells


def _merge_into_input(samples: np.ndarray, source: SourceTable, space: DataSpace) -> list[list[str]]:
    """Returns the input's rows, in which only the cells whose values changed are replaced."""
    from edm_jax.formats.csv_table import ANY_NUMBER  # Slow to import.

    table, formatted = source.cells, _format_values(samples, space)
    rows = rows_for(np.arange(len(samples)), len(table.row_numbers), len(samples))
    columns = {name: cells.to_numpy()[rows] for name, cells in table.columns.items()}
    for channel, name in enumerate(source.value_names):
        is_changed = samples[:, channel] != table.parse_numbers(name)[rows].astype(samples.dtype)
        is_changed &= ~np.isnan(samples[:, channel])
        cells = np.strings.replace(formatted[:, channel], ".", table.effective_mark)
        columns[name] = np.where(is_changed, cells, columns[name])
    return [
        [cell if re.fullmatch(f"{ANY_NUMBER}|-", cell.strip()) else inert(cell) for cell in row]
        for row in (*table.preamble, *zip(*columns.values(), strict=True))
    ]


def format_table(samples: np.ndarray, inputs: Inputs, space: DataSpace, classes: np.ndarray | None) -> bytes:
    """Returns the file's content. `classes` holds the class name of each sample."""
    # The table of a condition has other columns than the samples.
    source = getattr(inputs.get("observed", inputs.get("images")), "table", None)
    if source:
        rows = _merge_into_input(samples, source, space)
    else:
        rows = [[inert(name) for name, _ in space.channels], *_format_values(samples, space).tolist()]
        if classes is not None:
            rows = [[*row, inert(name)] for row, name in zip(rows, ["label", *classes.tolist()], strict=True)]
    csv.writer(text := io.StringIO(), delimiter=source.cells.delimiter if source else ",").writerows(rows)
    return text.getvalue().encode()
