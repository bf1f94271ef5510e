"""The CF conventions: coordinate types, valid ranges, and the metadata that a model keeps of an xarray data set."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edm_jax.data.cells import Cells
from edm_jax.data.classes import as_text
from edm_jax.data.labelled import xarray
from edm_jax.data.metadata import Attributes, Coordinate, Metadata, Variable, infer_kind

_KEPT_ATTRIBUTES = ("units", "long_name", "standard_name", "axis", "positive", "calendar", "cell_methods")
_PACKING = ("scale_factor", "add_offset", "_Unsigned")


def holds_dates(variable: Any) -> bool:
    return variable.dtype.kind == "M" or (variable.dtype.kind == "O" and hasattr(variable.values.flat[0], "year"))


def get_coordinate_kinds(dataset: Any) -> dict[str, str]:
    """Returns the `Coordinate.kind` of each coordinate of a data set whose times are decoded."""
    # Importing cf_xarray adds the accessor `cf`, which applies CF's rules to the attributes.
    xarray("NetCDF, Zarr or xarray data", "cf_xarray")
    found = dataset.cf.axes | dataset.cf.coordinates
    kinds = {}
    for name, coordinate in dataset.coords.items():
        by_attributes = [kind for kind, names in found.items() if name in names]
        candidates = [*by_attributes, infer_kind(name, _get_attributes(coordinate)), "T" * holds_dates(coordinate)]
        candidates = [{"vertical": "Z", "time": "T"}.get(kind, kind) for kind in candidates]
        # A rotated grid's latitude has the axis Y too.
        kinds[name] = min(filter(None, candidates), key=lambda kind: not kind.endswith("itude"), default="")
    return kinds


def get_validity(variable: Any) -> tuple[Any, Any, Any]:
    """Returns the valid minimum, the valid maximum and the value of unwritten cells, all unpacked (CF 2.5.1).

    xarray masks only `_FillValue` and `missing_value`.
    """
    attributes, encoding = variable.attrs, variable.encoding
    stored_dtype = np.dtype(encoding.get("dtype", variable.dtype))
    packing = {name: encoding[name] for name in _PACKING if name in encoding}

    def unpack(value: Any) -> Any:
        if np.asarray(value).dtype.kind == "f" and stored_dtype.kind != "f":
            return value
        with np.errstate(over="ignore"):
            packed = np.asarray(value).astype(stored_dtype)
        library = xarray("NetCDF data")
        return library.decode_cf(library.Dataset({"value": ((), packed, packing)})).value.values if packing else value

    limits = attributes.get("valid_range", (attributes.get("valid_min"), attributes.get("valid_max")))
    is_limit = [np.asarray(limit).dtype.kind in "iuf" for limit in limits] if len(limits) == 2 else [False, False]
    step = -1 if packing.get("scale_factor", 1) < 0 else 1
    low, high = (unpack(limits[end]) if is_limit[end] else np.nan for end in (0, 1)[::step])
    if stored_dtype.kind == "f":
        return low, high, np.float32(9.969209968386869e36)
    # Only NetCDF files fill unwritten integers, and every value of a byte is valid.
    has_default_fill = "source" in encoding and stored_dtype.itemsize > 1 and encoding.get("_FillValue") is None
    fill_values = importlib.import_module("netCDF4").default_fillvals if has_default_fill else {}
    return low, high, unpack(fill_values[stored_dtype.str[1:]]) if fill_values else np.nan


def _get_attributes(variable: Any) -> Attributes:
    return tuple((name, str(variable.attrs[name])) for name in _KEPT_ATTRIBUTES if name in variable.attrs)


def _describe_coordinate(name: str, variable: Any, kind: str) -> Coordinate:
    if variable.dtype.kind not in "biuf":
        # Dates become numbers, with units that say since when.
        variable = xarray(name).conventions.encode_cf_variable(variable.to_base_variable())
    values = np.atleast_1d(variable.values)
    if values.dtype.kind not in "biuf":
        return Coordinate(name, variable.dims, _get_attributes(variable), tuple(map(as_text, values.flat)), kind)
    cells = Cells(values.astype(values.dtype.newbyteorder("=")))
    return Coordinate(name, variable.dims, _get_attributes(variable), cells, kind)


def _describe_grid_mapping(name: str, variable: Any) -> Coordinate:
    parameters = {key: np.asarray(value).tolist() for key, value in variable.attrs.items() if key != "coordinates"}
    attributes = tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in parameters.items())
    return Coordinate(name, (), attributes, Cells(np.zeros(1, np.int32)), "grid_mapping")


def make_metadata(
    dataset: Any,
    variables: Mapping[str, Any],
    kinds: Mapping[str, str],
    example_dims: Sequence[str],
    spatial_dims: Sequence[str],
) -> Metadata:
    described, mappings = [], {}
    for name, variable in variables.items():
        dims = tuple(dim for dim in variable.dims if dim not in example_dims)
        levels = tuple((dim, variable.sizes[dim]) for dim in dims if dim not in spatial_dims)
        attributes = _get_attributes(variable)
        if (mapping := (variable.encoding | variable.attrs).get("grid_mapping")) in dataset.variables:
            mappings[mapping] = _describe_grid_mapping(mapping, dataset[mapping])
            attributes += (("grid_mapping", mapping),)
        described.append(Variable(name, dims, levels, attributes))
    used_dims = {dim for variable in described for dim in variable.dims}
    coordinates = {
        name: _describe_coordinate(name, each.variable, kinds[name])
        for name, each in dataset.coords.items()
        if set(each.dims) <= used_dims
    }
    all_coordinates = tuple((coordinates | mappings).values())
    return Metadata("netcdf", tuple(described), tuple(spatial_dims), all_coordinates, tuple(example_dims))
