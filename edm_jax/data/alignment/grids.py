"""Aligns the cells and the channels of a source with other data's, by coordinates and by names."""

import dataclasses
import enum
import zlib
from collections.abc import Mapping

import numpy as np

from edm_jax.data.account import listed
from edm_jax.data.alignment.coordinates import find_axis_order, find_curvilinear_flips, have_same_units
from edm_jax.data.cells import Cells
from edm_jax.data.form import Form
from edm_jax.data.metadata import HORIZONTAL_AXES, Coordinate, Metadata, Variable
from edm_jax.data.source import Record, Reordered, Source
from edm_jax.errors import UserError


class Match(enum.Enum):
    """What two sources must share. The value is the offset that their coordinates may have, in cells."""

    # Other variables over the same region, on a grid that may be coarser or staggered.
    SAME_REGION = 0.51
    # The same variables, at the same coordinates or anywhere.
    SAME_GRID = 0.25
    SAME_VARIABLES = np.inf


def match_dims(expected: Mapping[str, str], actual: Mapping[str, str]) -> dict[str, str]:
    """Maps expected dimensions to actual ones, by name or else by coordinate type. Both map names to types."""
    matches = {dim: dim for dim in expected if dim in actual}
    for dim, kind in expected.items():
        axis = HORIZONTAL_AXES.get(kind, kind)
        candidates = [name for name, other in actual.items() if axis and HORIZONTAL_AXES.get(other, other) == axis]
        if dim not in matches and len(candidates) == 1 and candidates[0] not in matches.values():
            matches[dim] = candidates[0]
    return matches


def _reindex_metadata(metadata: Metadata, indices: Mapping[str, np.ndarray]) -> Metadata:
    def reindex(coordinate: Coordinate) -> Coordinate:
        if not indices.keys() & coordinate.dims:
            return coordinate
        values = coordinate.array
        for axis, dim in enumerate(coordinate.dims):
            values = values.take(indices[dim], axis) if dim in indices else values
        return coordinate._replace(
            values=Cells(values) if isinstance(coordinate.values, Cells) else tuple(values.tolist())
        )

    return dataclasses.replace(metadata, coordinates=tuple(map(reindex, metadata.coordinates)))


class PermutedSource(Reordered):
    """A source whose cells are permuted along the axes in `axis_indices`, and whose channels are permuted."""

    def __init__(
        self, source: Source, axis_indices: Mapping[int, np.ndarray], channels: np.ndarray | None = None
    ) -> None:
        super().__init__(source, range(len(source)))
        self.axis_indices, self._channels, self.stored_metadata = axis_indices, channels, source.metadata
        self.keys, self.table, self.conditions = source.keys, source.table, source.conditions

    def read(self, index: int) -> Record:
        record = super().read(index)
        values = record.image if self._channels is None else record.image.take(self._channels, -1)
        for axis, indices in self.axis_indices.items():
            values = values.take(indices, axis)
        return record._replace(image=values, checksum=zlib.crc32(np.ascontiguousarray(values).data))

    def restore_order(self, values: np.ndarray) -> np.ndarray:
        """Returns one example with its cells in the stored order."""
        for axis, indices in self.axis_indices.items():
            values = values.take(np.argsort(indices), axis)
        return values


def _align_levels(
    variable: Variable, expected_variable: Variable, actual: Metadata, expected: Metadata, title: str, is_strict: bool
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the variable's channels in the expected order, and the order along each of its level dimensions."""
    levels, expected_levels = ({dim: n for dim, n in each.levels if n > 1} for each in (variable, expected_variable))
    matches = match_dims(
        {dim: expected.get_kind(dim) for dim in expected_levels}, {dim: actual.get_kind(dim) for dim in levels}
    )
    if levels != {matches.get(dim): length for dim, length in expected_levels.items()}:
        if not is_strict:
            return np.arange(variable.channels), {}
        raise UserError(f"{variable.name} in {title} has the levels {levels}, not {expected_levels}.")
    max_offset = Match.SAME_GRID.value if is_strict else np.inf
    orders = {
        matches[dim]: find_axis_order(actual.along(matches[dim]), expected.along(dim), max_offset, title)
        for dim in expected_levels
    }
    channels = np.arange(variable.channels).reshape(list(levels.values()))
    channels = channels.transpose([list(levels).index(dim) for dim in orders])
    for axis, order in enumerate(orders.values()):
        channels = channels if order is None else channels.take(order, axis)
    return channels.ravel(), {dim: order for dim, order in orders.items() if order is not None}


def _require_same_single_levels(actual: Metadata, expected: Metadata, title: str) -> None:
    """A scalar coordinate, or one of length 1, that is vertical or a band says which quantity a variable holds."""
    singles = [
        {each.name: each for each in metadata.coordinates if each.array.size == 1 and each.kind in ("Z", "channel")}
        for metadata in (expected, actual)
    ]
    for name, other in match_dims(*({name: each.kind for name, each in side.items()} for side in singles)).items():
        find_axis_order(singles[1][other], singles[0][name], Match.SAME_GRID.value, title)


def _align_channels(actual: Metadata, expected: Metadata, title: str, is_strict: bool) -> tuple[np.ndarray, Metadata]:
    """Returns the channels in the expected order, and their metadata. Variables with other names go by position.

    With `is_strict`, other units or levels raise `UserError`.
    """
    if len(actual.variables) != len(expected.variables):
        names = [listed([variable.name for variable in each.variables], 12) for each in (actual, expected)]
        raise UserError(f"{title} gives the variables {names[0]}, and must give {names[1]}.")
    by_name = {variable.name: variable for variable in actual.variables}
    variables = tuple(by_name.pop(variable.name, None) for variable in expected.variables)
    others = iter(by_name.values())
    ordered = tuple(variable or next(others) for variable in variables)
    starts = dict(zip(actual.variables, np.cumsum([0, *(each.channels for each in actual.variables)]), strict=False))
    channels = []
    level_orders: dict[str, np.ndarray] = {}
    for variable, expected_variable in zip(ordered, expected.variables, strict=True):
        if is_strict and not have_same_units(variable.units, expected_variable.units):
            raise UserError(
                f"{variable.name} in {title} is in {variable.units}, and must be in {expected_variable.units}."
            )
        indices, orders = _align_levels(variable, expected_variable, actual, expected, title, is_strict)
        channels.append(starts[variable] + indices)
        level_orders |= orders
    if is_strict:
        _require_same_single_levels(actual, expected, title)
    return np.concatenate(channels), dataclasses.replace(_reindex_metadata(actual, level_orders), variables=ordered)


def align_to_model(source: Source, expected: Form | None, is_grid_specific: bool) -> Source:
    """Returns `source` in the layout of a model's data. Only a grid-specific model needs the same region."""
    match = Match.SAME_GRID if is_grid_specific else Match.SAME_VARIABLES
    return align_grid(source, expected.metadata if expected else None, match)


def align_to_pretrained(source: Source, pretrained: Form | None) -> Source:
    """Returns `source` with its channels in the order of a model that is fine-tuned on the same variables.

    Units and levels may differ. The cells keep their order, as the new model takes the grid of its own data.
    """
    actual, expected = source.metadata, pretrained.metadata if pretrained else None
    if not (actual and expected):
        return source
    actual_names, expected_names = (sorted(variable.name for variable in each.variables) for each in (actual, expected))
    if actual_names != expected_names:
        return source
    return align_grid(source, expected.without_places(), Match.SAME_VARIABLES, is_strict=False)


def align_grid(source: Source, expected: Metadata | None, match: Match, is_strict: bool = True) -> Source:
    """Returns `source` with its cells, and unless `match` is `SAME_REGION` its channels, in the order of `expected`.

    Opening a source has already put its dimensions in that order. The result keeps the source's own coordinates.
    With `is_strict`, the channels must also have the units and levels of `expected`.
    """
    metadata, title = source.metadata, source.name(0).removeprefix("example 0 of ")
    if not (metadata and expected):
        return source
    channels = None
    indices: dict[str, np.ndarray] = {}
    if match is not Match.SAME_REGION:
        channels, metadata = _align_channels(metadata, expected, title, is_strict)
        channels = None if (channels == np.arange(len(channels))).all() else channels
    if len(metadata.dims) == len(expected.dims):
        for dim, expected_dim in zip(metadata.dims, expected.dims, strict=True):
            order = find_axis_order(metadata.along(dim), expected.along(expected_dim), match.value, title)
            indices |= {} if order is None else {dim: order}
        flips = find_curvilinear_flips(_reindex_metadata(metadata, indices), expected, match.value, title)
        indices |= {dim: indices.get(dim, flip[::-1])[::-1] for dim, flip in flips.items()}
    if channels is None and not indices:
        return source
    aligned = PermutedSource(source, {metadata.dims.index(dim): order for dim, order in indices.items()}, channels)
    aligned.metadata = _reindex_metadata(metadata, indices)
    source.account.note(f"Reordered by {listed([*indices, *['channel names'] * (channels is not None)])}", title)
    return aligned
