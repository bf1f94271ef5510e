"""Arrays inside a description of data, which must be hashable and is stored as JSON."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from edm_jax.runtime.tensors import checksum

PREFIX = "data/"
_STORED_APART = "in weights.safetensors"


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """An array that never changes, and is compared by its content."""

    values: np.ndarray = dataclasses.field(repr=False)

    @functools.cached_property
    def _checksum(self) -> int:
        return checksum({"": self.values})

    def __hash__(self) -> int:
        return self._checksum

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cells) and self._checksum == other._checksum


def _flat(fields: dict[str, Any]) -> dict[tuple[str, ...], Any]:
    return traverse_util.flatten_dict(fields, keep_empty_nodes=True)


def without_cells(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Nested fields as JSON values, and their arrays by name."""
    cells = {path: value for path, value in _flat(fields).items() if isinstance(value, Cells)}
    tensors = {PREFIX + "/".join(path): np.asarray(value.values, order="C") for path, value in cells.items()}
    return traverse_util.unflatten_dict(_flat(fields) | dict.fromkeys(cells, _STORED_APART)), tensors


def with_cells(fields: dict[str, Any], tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    paths = [path for path, value in _flat(fields).items() if value == _STORED_APART]
    cells = {path: Cells(tensors[PREFIX + "/".join(path)]) for path in paths}
    return traverse_util.unflatten_dict(_flat(fields) | cells)
