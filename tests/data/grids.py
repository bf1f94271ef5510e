"""Small labelled fields, and the ways in which a file can store the same field."""

import numpy as np
import xarray as xr
from hypothesis import strategies as st

from edm_jax.settings.data import training_data
from tests.helpers import normal, tiny_config

LATITUDES, LONGITUDES = np.linspace(-45, 45, 4), np.arange(0, 360, 45.0)


def make_field(count=6, seed=0, name="t2m", start="2000-01", latitudes=LATITUDES, longitudes=LONGITUDES):
    coordinates = {"time": xr.date_range(start, periods=count, freq="MS"), "lat": latitudes, "lon": longitudes}
    values = normal(count, len(latitudes), len(longitudes), seed=seed)
    return xr.DataArray(values, coordinates, list(coordinates), name, {"units": "K"})


def shift_longitudes(field):
    """From 0..360 to -180..180."""
    return field.assign_coords(lon=(field.lon + 180) % 360 - 180).sortby("lon")


def add_curvilinear_coordinates(field):
    """Replaces lat and lon by the 2-D coordinates of a sheared grid."""
    rows, columns = np.mgrid[: field.sizes["lat"], : field.sizes["lon"]]
    degrees = {
        "gphi": (("j", "i"), 30 + 2.0 * rows + 0.3 * columns, {"units": "degrees_north"}),
        "glam": (("j", "i"), 10 + 2.0 * columns - 0.3 * rows, {"units": "degrees_east"}),
    }
    return field.drop_vars(["lat", "lon"]).rename(lat="j", lon="i").assign_coords(degrees)


@st.composite
def layouts(draw):
    """A function that permutes, flips, rolls, shifts and transposes a field, and keeps each value's coordinates."""
    operations = [draw(st.sampled_from(["keep", "flip", "roll", "permute"])) for _ in range(3)]
    seed, is_shifted, axis_order = draw(st.integers(0, 99)), draw(st.booleans()), draw(st.permutations(range(3)))

    def apply(field):
        rng = np.random.default_rng(seed)
        field = shift_longitudes(field) if is_shifted and "lon" in field.dims else field
        for dim, operation in zip(field.dims, operations, strict=False):
            indices = np.arange(field.sizes[dim])
            orders = {"flip": indices[::-1], "roll": np.roll(indices, 1 + seed), "permute": rng.permutation(indices)}
            field = field.isel({dim: orders.get(operation, indices)})
        return field.transpose(*(field.dims[axis] for axis in axis_order if axis < field.ndim))

    return apply


def read_training_data(data, **settings):
    return training_data(tiny_config("", {"data": settings}), data)


def read_values(dataset, key="image"):
    return dataset.take(np.arange(len(dataset)))[key]
