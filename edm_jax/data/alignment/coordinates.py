"""Compares two grids' coordinates: the order that makes them agree, and whether they cover one region."""

import contextlib

import numpy as np

from edm_jax.data.account import listed
from edm_jax.data.labelled import xarray
from edm_jax.data.metadata import HORIZONTAL_AXES, Coordinate, Metadata, spans_globe, wrap_degrees
from edm_jax.errors import UserError

# The edges of grids with different resolutions may differ by just under one coarse cell.
_MAX_EDGE_OFFSET = 0.99
_REMEDY = "Select or interpolate it onto the same coordinates. To pair cells by position, drop the coordinate."


def _convert_units(values: np.ndarray, units: str, target_units: str) -> np.ndarray | None:
    """Returns `values` in `target_units`, or None if UDUNITS knows no conversion. Absent units agree with any."""
    if not (units and target_units) or units == target_units:
        return values
    xarray("Comparing units", "cf_units")
    import cf_units

    with contextlib.suppress(ValueError), cf_units.suppress_errors():
        return cf_units.Unit(units).convert(values, cf_units.Unit(target_units))
    return None


def have_same_units(first: str, second: str) -> bool:
    converted = _convert_units(probes := np.array([1.0, 2.0]), first, second)
    return converted is not None and np.allclose(converted, probes, atol=0)


def _is_monotonic(values: np.ndarray) -> bool:
    return bool((np.diff(values) > 0).all() or (np.diff(values) < 0).all())


def _unwrap_longitudes(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns both, shifted by multiples of 360° so that they can be sorted and compared as plain numbers."""
    # The margin keeps a rounding error at 0° from becoming 360°.
    wrapped = (actual + 1e-3) % 360, (expected + 1e-3) % 360
    actual, expected = np.unwrap(actual, period=360), np.unwrap(expected, period=360)
    distinct = [np.unique(each) for each in wrapped]
    is_permutation = len({*map(len, (actual, expected, *distinct))}) == 1 and np.allclose(distinct[0], distinct[1])
    if is_permutation or not _is_monotonic(expected):
        return wrapped
    if spans_globe(expected) and spans_globe(np.sort(actual % 360)):
        centre = expected.mean() - 1e-6
    elif _is_monotonic(actual):
        return actual + 360 * np.round((expected.mean() - actual.mean()) / 360), expected
    else:
        centre = np.angle(np.exp(1j * np.radians(actual)).mean(), deg=True)
        centre = expected.mean() + wrap_degrees(centre - expected.mean())
    return centre + wrap_degrees(actual - centre), expected


def _cover_same_range(actual: np.ndarray, expected: np.ndarray, max_offset: float) -> bool:
    """Both are sorted. `max_offset` is in cells."""
    steps = [np.diff(each) for each in (actual, expected)]
    if len(actual) == len(expected):
        spacing = np.minimum(np.r_[steps[1], np.inf], np.r_[np.inf, steps[1]]) if len(actual) > 1 else 0
        return bool(np.isclose(actual, expected, rtol=1e-6, atol=max_offset * spacing).all())
    if min(len(actual), len(expected)) == 1:
        return bool(actual[0] <= expected[-1] and expected[0] <= actual[-1])
    edges = [each[[0, -1]] + step[[0, -1]] * [-0.5, 0.5] for each, step in zip((actual, expected), steps, strict=True)]
    return bool(
        (np.abs(edges[0] - edges[1]) <= _MAX_EDGE_OFFSET * np.maximum(*(each[[0, -1]] for each in steps))).all()
    )


def _is_cell_index(coordinate: Coordinate) -> bool:
    values = np.sort(coordinate.array)
    return not coordinate.units and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _describe_range(coordinate: Coordinate) -> str:
    values = coordinate.array
    if values.dtype.kind == "U" or len(values) == 1:
        return f"is {listed([str(value) for value in values.tolist()], 6)} {coordinate.units}".strip()
    return f"runs from {values[0]:g} to {values[-1]:g} {coordinate.units}".strip()


def find_axis_order(
    actual: Coordinate | None, expected: Coordinate | None, max_offset: float, title: str
) -> np.ndarray | None:
    """Returns the indices that put `actual` in the order of `expected`, or None if it is in that order.

    Raises `UserError` if they differ by more than `max_offset` cells, which may be infinite.
    """
    if not (actual and expected) or actual == expected:
        return None
    # A projection's metres say nothing about degrees. Curvilinear coordinates compare such grids.
    if actual.name != expected.name and (actual.kind in HORIZONTAL_AXES) != (expected.kind in HORIZONTAL_AXES):
        return None
    values, expected_values = actual.array, expected.array
    is_comparable = "U" not in (values.dtype.kind, expected_values.dtype.kind)
    if is_comparable:
        converted = _convert_units(values.astype(np.float64), actual.units, expected.units)
        is_comparable, expected_values = converted is not None, expected_values.astype(np.float64)
        values = values if converted is None else converted
    if is_comparable and "longitude" in (actual.kind, expected.kind):
        values, expected_values = _unwrap_longitudes(values, expected_values)
    order, expected_order = np.argsort(values, kind="stable"), np.argsort(expected_values, kind="stable")
    if is_comparable and _is_monotonic(expected_values):
        are_indices = len(values) != len(expected_values) and _is_cell_index(actual) and _is_cell_index(expected)
        agrees = (
            are_indices
            or np.isinf(max_offset)
            or _cover_same_range(values[order], expected_values[expected_order], max_offset)
        )
        order = order[::-1] if expected_values[0] > expected_values[-1] else order
    elif agrees := len(values) == len(expected_values):
        order = order[np.argsort(expected_order)]
        agrees = (
            np.allclose(values[order], expected_values)
            if is_comparable
            else np.array_equal(values[order], expected_values)
        )
    if not agrees and np.isfinite(max_offset):
        raise UserError(
            f"{actual.name} {_describe_range(actual)} in {title}, but {_describe_range(expected)} in the data that it "
            f"must match. {_REMEDY}"
        )
    return order if agrees and (order != np.arange(len(order))).any() else None


def _get_positions(metadata: Metadata) -> np.ndarray | None:
    """Returns each cell's unit vector on the sphere, as (*spatial axes, 3), if its latitude is known."""
    geographic = [
        each for each in metadata.coordinates if not dict(each.attributes).get("standard_name", "").startswith("grid_")
    ]
    metadata = Metadata(metadata.format, (), metadata.dims, tuple(geographic))
    latitudes, longitudes = metadata.get_degrees("latitude"), metadata.get_degrees("longitude")
    if not latitudes:
        return None
    latitude, longitude = np.broadcast_arrays(
        np.radians(latitudes[-1]), np.radians(longitudes[-1] if longitudes else 0)
    )
    return np.stack([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)], -1)


def _get_directions(positions: np.ndarray, axis: int) -> np.ndarray:
    """Returns the mean eastward and northward parts of a step along `axis`."""
    start, end = np.delete(positions, -1, axis), np.delete(positions, 0, axis)
    return np.array([np.nanmean(np.cross(start, end)[..., 2]), np.nanmean((end - start)[..., 2])])


def find_curvilinear_flips(
    actual: Metadata, expected: Metadata, max_offset: float, title: str
) -> dict[str, np.ndarray]:
    """Returns reversed indices for the dimensions along which 2-D latitudes and longitudes run the other way."""
    coordinates = (*actual.coordinates, *expected.coordinates)
    if not any(len(each.dims) > 1 and each.kind in HORIZONTAL_AXES for each in coordinates):
        return {}
    positions, expected_positions, flips = _get_positions(actual), _get_positions(expected), {}
    if positions is None or expected_positions is None or np.array_equal(positions, expected_positions, equal_nan=True):
        return {}
    lengths, steps = list(zip(positions.shape[:-1], expected_positions.shape[:-1], strict=True)), [0.0]
    for axis, (length, expected_length) in enumerate(lengths):
        if min(length, expected_length) > 1:
            if _get_directions(positions, axis) @ _get_directions(expected_positions, axis) < 0:
                flips[actual.dims[axis]], positions = np.arange(length)[::-1], np.flip(positions, axis)
            steps += [
                np.nanmean(np.linalg.norm(np.diff(each, axis=axis), axis=-1))
                for each in (positions, expected_positions)
            ]
    nearest = np.ix_(*(((np.arange(new) + 0.5) * old / new).astype(int) for old, new in lengths))
    offset = np.nanmax(np.linalg.norm(positions[nearest] - expected_positions, axis=-1))
    if positions.shape == expected_positions.shape:
        limit = max_offset * min(filter(None, steps), default=np.inf)
    else:
        limit = max(max_offset, 2 * _MAX_EDGE_OFFSET) * (max(steps) or np.inf)
    if offset > limit:
        raise UserError(
            f"The latitudes and longitudes in {title} differ by up to {np.degrees(offset):.3g}° from those of the data "
            f"that it must match. {_REMEDY}"
        )
    return flips
