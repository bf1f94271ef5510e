"""Samples as xarray data sets, and the import of xarray."""

import contextlib
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from edm_jax.data.axes import SPATIAL
from edm_jax.data.form import Form
from edm_jax.data.metadata import Metadata, Variable
from edm_jax.errors import UserError


def xarray(purpose: str, *others: str) -> Any:
    """The module, which is an extra and slow to import."""
    try:
        library, *_ = map(importlib.import_module, ("xarray", *others))
    except ImportError as error:
        raise UserError(f"{purpose} needs {error.name}: pip install 'edm_jax[xarray]'") from None
    return library


def is_labelled(data: object) -> bool:
    return type(data).__module__.startswith("xarray.")


def has_time_units(variable: Any) -> bool:
    return " since " in str(variable.attrs.get("units"))


def decode_time(variable: Any) -> Any:
    """Returns the xarray variable as dates if its CF units allow that, and otherwise unchanged."""
    if has_time_units(variable):
        # cftime counts months only in the 360-day calendar, and has a year 0 only in the proleptic one.
        for calendar in (variable.attrs.get("calendar", "standard"), "proleptic_gregorian", "360_day"):
            encoded = variable.to_base_variable().copy()
            encoded.attrs["calendar"] = calendar
            with contextlib.suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
                return xarray("Time").coders.CFDatetimeCoder().decode(encoded).load()
    return variable


class GriddedArray(np.ndarray):
    """Results on an input's grid where that is not the model's, with the `Form` that holds its coordinates."""

    form: Form | None

    def __array_finalize__(self, parent: Any) -> None:
        self.form = getattr(parent, "form", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return super().__array_wrap__(array, context) if array.ndim else array[()]


def get_grid_form(samples: Any, size: tuple[int, ...]) -> Form | None:
    """Returns the `Form` that `samples` carry, if it has the spatial `size`."""
    form = samples.form if isinstance(samples, GriddedArray) else None
    return form if form and form.size == size else None


def make_xarray_dataset(samples: np.ndarray, form: Form, leading_dims: Sequence[str]) -> Any:
    """Returns `samples` as a CF data set, in which `leading_dims` name the axes before the spatial ones."""
    form = get_grid_form(samples, form.size) or form
    library, spatial = xarray("A labelled array"), tuple(SPATIAL[len(form.size)])
    plain = Variable("samples", (*spatial, "c"), (("c", form.shape[-1]),))
    metadata, variables = form.metadata or Metadata("netcdf", (plain,), spatial), {}
    ends = np.cumsum([variable.channels for variable in metadata.variables])
    for variable, values in zip(metadata.variables, np.split(np.asarray(samples), ends[:-1], axis=-1), strict=True):
        levels, attributes = dict(variable.levels), dict(variable.attributes)
        values = values.reshape(*values.shape[:-1], *levels.values())
        # xarray does not list a grid mapping among the coordinates if the encoding names it.
        encoding = {name: attributes.pop(name) for name in attributes.keys() & {"grid_mapping"}}
        stored = library.Variable((*leading_dims, *metadata.dims, *levels), values, attributes, encoding)
        variables[variable.name.replace("/", "_")] = stored.transpose(*leading_dims, *variable.dims)
    sizes, coordinates = library.Dataset(variables).sizes, {}
    for each in metadata.coordinates:
        if each.name not in leading_dims:
            values = each.array.reshape([sizes[dim] for dim in each.dims])
            encoded = library.Variable(each.dims, values, dict(each.attributes))
            coordinates[each.name] = encoded if each.units.startswith("month") else decode_time(encoded)
    return library.Dataset(variables, coordinates, {"Conventions": "CF-1.8"})
