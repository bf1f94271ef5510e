"""The coordinates of results, which lie where their input does."""

import dataclasses

import numpy as np

from edm_jax.data.cells import Cells
from edm_jax.data.metadata import Coordinate, Metadata, wrap_degrees
from edm_jax.data.space import DataSpace


def _resample(coordinate: Coordinate, sizes: dict[str, int]) -> Coordinate | None:
    """Returns the coordinate at the centres of `sizes` cells with the same edges, if it can be interpolated."""
    if coordinate.array.shape == tuple(sizes[dim] for dim in coordinate.dims):
        return coordinate
    if not isinstance(coordinate.values, Cells) or 1 in coordinate.array.shape:
        return None
    from scipy.interpolate import make_interp_spline  # Slow to import.

    values = coordinate.array.astype(np.float64)
    for axis, dim in enumerate(coordinate.dims):
        values = np.unwrap(values, axis=axis, period=360) if coordinate.kind == "longitude" else values
        old, new = ((np.arange(length) + 0.5) / length for length in (values.shape[axis], sizes[dim]))
        values = make_interp_spline(old, values, k=1, axis=axis, check_finite=False)(new)
    return coordinate._replace(values=Cells(np.ascontiguousarray(values)))


def _get_spatial_coordinates(metadata: Metadata, sizes: dict[str, int]) -> dict[str, Coordinate]:
    """Returns those of `metadata`, by name, on the dimensions `sizes`, which correspond to its own by position."""
    renamed = dict(zip(metadata.dims, sizes, strict=False)) if len(metadata.dims) == len(sizes) else {}
    coordinates = [
        _resample(
            each._replace(name=renamed.get(each.name, each.name), dims=tuple(map(renamed.__getitem__, each.dims))),
            sizes,
        )
        for each in metadata.coordinates
        if each.dims and set(each.dims) <= renamed.keys()
    ]
    return {each.name: each for each in coordinates if each}


def _is_same_region(actual: dict[str, Coordinate], expected: dict[str, Coordinate]) -> bool:
    """Whether the coordinates with the same names agree to a quarter of a cell."""
    for name in actual.keys() & expected.keys():
        if actual[name] != expected[name]:
            values, reference = (each[name].array for each in (actual, expected))
            if values.shape != reference.shape or "U" in (values.dtype.kind, reference.dtype.kind):
                return False
            offsets = values - reference.astype(np.float64)
            offsets = wrap_degrees(offsets) if actual[name].kind == "longitude" else offsets
            if np.abs(offsets).max() > np.ptp(reference) / (4 * max(reference.shape)):
                return False
    return True


def locate_results(space: DataSpace, source: Metadata | None, training_source: Metadata | None = None) -> DataSpace:
    """Returns `space` with the spatial coordinates and the scalar times of an input.

    Args:
        source: the input's metadata. Its grid may be coarser than the results'.
        training_source: that of such inputs in training. If it has the input's region, the model's grid is kept.
    """
    if not (space.metadata and source and source.dims):
        return space
    sizes = dict(zip(space.metadata.dims, space.size, strict=True))
    model_grid, grid = (_get_spatial_coordinates(each, sizes) for each in (space.metadata, source))
    is_training_region = training_source and (
        space.has_places or _is_same_region(grid, _get_spatial_coordinates(training_source, sizes))
    )
    grid = model_grid if model_grid and (is_training_region or not grid) else grid
    times = {each.name: each for each in source.coordinates if each.kind == "T" and not each.dims}
    others = {
        each.name: each
        for each in space.metadata.coordinates
        if not sizes.keys() & each.dims and (each.dims or each.kind != "T")
    }
    located = dataclasses.replace(space.metadata, coordinates=tuple((others | times | grid).values()))
    return (
        space
        if {*located.coordinates} == {*space.metadata.coordinates}
        else dataclasses.replace(space, metadata=located)
    )
