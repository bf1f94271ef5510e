"""CF metadata that changes what values mean, and layouts that need a question."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import edm_jax as edm
from edm_jax.data.sources import netcdf
from tests.data.grids import LATITUDES, make_field, read_training_data, read_values
from tests.helpers import normal, pixels, write_images

FIELD = make_field()


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("f4", {"valid_range": np.float32([-100, 100])}),
        ("f8", {"valid_min": -100.0}),
        ("i2", {"valid_max": np.int16(100)}),
        ("i2", {}),
        ("i4", {}),
        ("i2", {"scale_factor": 0.01, "add_offset": 280.0}),
        ("i2", {"scale_factor": np.float32(0.01), "valid_range": np.int16([-100, 100])}),
        ("i2", {"scale_factor": -0.01, "valid_min": np.int16(-100)}),
    ],
)
def test_values_and_masks_are_netcdf4s(tmp_path, dtype, attributes):
    stored = (20 * normal(5, 4, 4)).astype(dtype)
    stored[0, 0, :2] = -9999, 9999
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        for dim, length in [("time", 6), ("y", 4), ("x", 4)]:
            file.createDimension(dim, length)
        variable = file.createVariable("v", dtype, ("time", "y", "x"))
        variable[:5] = stored
        variable[5, 0] = stored[1, 0]
        variable.setncatts(attributes)
    with netCDF4.Dataset(path) as file:
        expected = file["v"][:].astype(np.float64).filled(np.nan)
    assert np.isnan(expected[5, 1:]).all()
    np.testing.assert_allclose(read_values(edm.read_dataset(path))[..., 0], expected, rtol=1e-6)


def name_by_units(field):
    field = field.rename(lat="yt_ocean", lon="xt_ocean")
    field.yt_ocean.attrs["units"], field.xt_ocean.attrs["units"] = "degrees_N", "degrees_E"
    return field


def broadcast_coordinates(field):
    latitude, longitude = (each.values for each in xr.broadcast(field.lat, field.lon))
    degrees = {"nav_lat": (("j", "i"), latitude), "nav_lon": (("j", "i"), longitude)}
    return field.drop_vars(["lat", "lon"]).rename(lat="j", lon="i").assign_coords(degrees)


@pytest.mark.parametrize("change", [name_by_units, broadcast_coordinates])
def test_latitude_and_longitude_give_areas_and_a_periodic_axis(change):
    space = edm.read_dataset(change(FIELD)).space
    areas, expected = np.broadcast_to(space.metadata.areas(), (4, 8)), np.cos(np.radians(LATITUDES))[:, None]
    np.testing.assert_allclose(areas / areas.max(), np.broadcast_to(expected / expected.max(), (4, 8)))
    assert space.periodic == (1,)


def test_the_cells_of_an_equal_area_projection_have_equal_weights():
    y, x = np.meshgrid(*[np.linspace(0.2, 0.7, 20)] * 2, indexing="ij")
    latitude, longitude = 90 - 2 * np.degrees(np.arcsin(np.hypot(x, y) / 2)), np.degrees(np.arctan2(y, x))
    coordinates = {"lat": (("y", "x"), latitude), "lon": (("y", "x"), longitude)}
    areas = edm.read_dataset(xr.DataArray(normal(2, 20, 20), coordinates, ("time", "y", "x"))).space.metadata.areas()
    np.testing.assert_allclose(areas[1:-1, 1:-1], np.median(areas), rtol=0.01)


def write_with_units(directory, *spellings):
    for index, units in enumerate(spellings):
        FIELD.assign_attrs(units=units).to_netcdf(directory / f"{index}.nc")
    return directory


@pytest.mark.parametrize("spellings", [("m/s", "m s-1", "m s**-1"), ("K", "kelvin", "degK"), ("per cell", "per cell")])
def test_spellings_of_one_unit_are_accepted(tmp_path, spellings):
    assert len(edm.read_dataset(write_with_units(tmp_path, *spellings))) == 6 * len(spellings)


@pytest.mark.parametrize("spellings", [("mW", "MW"), ("K", "degC"), ("per cell", "per box")])
def test_other_units_are_an_error(tmp_path, spellings):
    with pytest.raises(edm.UserError, match=f"is in {spellings[1]}, and must be in {spellings[0]}"):
        edm.read_dataset(write_with_units(tmp_path, *spellings))


@pytest.mark.parametrize(
    ("dim", "step", "attributes"),
    [
        ("time", 1, {"units": "months since 1960-01-01"}),
        ("time", 31, {"units": "days since 0000-01-01 00:00:00"}),
        ("ocean_time", 31, {"units": "days since 0001-01-01", "calendar": "noleap"}),
    ],
)
def test_any_cf_time_counts_the_examples(tmp_path, dim, step, attributes):
    FIELD.rename(time=dim).assign_coords({dim: (dim, step * np.arange(6), attributes)}).to_netcdf(tmp_path / "a.nc")
    dataset = read_training_data(tmp_path / "a.nc", given=f"{dim}.month")
    np.testing.assert_array_equal(read_values(dataset)[..., 0], FIELD)
    np.testing.assert_array_equal(read_values(dataset, "condition")[:, 0], np.arange(1, 7))


def test_variables_in_groups_are_listed_and_read_by_path(tmp_path):
    root = xr.Dataset({"status": ("time", np.arange(6))}, FIELD.coords)
    tree = xr.DataTree.from_dict({"/": root, "output": FIELD.to_dataset()})
    tree.to_netcdf(path := tmp_path / "a.nc")
    for source in (path, tree):
        with pytest.raises(edm.UserError, match=r"has groups, with the variables output/t2m, status"):
            edm.read_dataset(source)
        dataset = edm.read_dataset(source, variables=["output/t2m"])
        np.testing.assert_array_equal(read_values(dataset)[..., 0], FIELD)
        assert dataset.space.periodic == (1,)


@pytest.mark.parametrize("dim", ["expver", "step", "patient"])
def test_a_dimension_of_unknown_meaning_needs_axes(dim):
    data = xr.concat([FIELD, FIELD + 1], dim).transpose("time", dim, ...)
    with pytest.raises(edm.UserError, match=rf"Is {dim} a spatial axis, channels or examples\? Set data\.axes"):
        edm.read_dataset(data)
    assert edm.read_dataset(data, axes="nchw").shape == (4, 8, 2)
    assert len(edm.read_dataset(data, axes="nnhw")) == 12


@pytest.mark.parametrize(("shape", "axes"), [((32, 12, 1000), "ncw"), ((32, 1000, 12), "nwc")])
def test_series_of_several_leads_need_axes(shape, axes):
    with pytest.raises(edm.UserError, match=r"Set data\.axes"):
        edm.read_dataset(normal(*shape))
    assert edm.read_dataset(normal(*shape), axes=axes).shape == (1000, 12)


@pytest.mark.parametrize("axes", ["", "nhw"])
@pytest.mark.parametrize("shape", [(77, 768), (77, 128)])
def test_token_embeddings_are_not_a_conditioning_image(shape, axes):
    with pytest.raises(edm.UserError, match="neither a vector nor a field"):
        edm.read_dataset({"images": pixels(4, 8, 8), "conditions": normal(4, *shape)}, axes=axes)


@pytest.mark.parametrize(("shape", "summary"), [((5,), "a vector of 5"), ((6, 6), "a field of 6×6×1")])
def test_the_summary_describes_the_conditions(shape, summary):
    dataset = edm.read_dataset({"images": pixels(4, 8, 8), "conditions": normal(4, *shape)})
    assert f"each conditioned on {summary}" in str(dataset)


@pytest.mark.parametrize(
    "write_other",
    [lambda path: np.save(path / "mean.npy", FIELD.mean("time")), lambda path: write_images(path, 1, classes=())],
)
def test_netcdf_files_are_the_data_beside_statistics_or_a_figure(tmp_path, write_other):
    write_other(write_with_units(tmp_path, "K", "K"))
    np.testing.assert_array_equal(read_values(edm.read_dataset(tmp_path))[:6, ..., 0], FIELD)


def test_many_figures_beside_a_larger_netcdf_file_are_an_error(tmp_path):
    write_images(write_with_units(tmp_path, "K"), 5, classes=())
    with pytest.raises(edm.UserError, match="hold data of different kinds"):
        edm.read_dataset(tmp_path)


def test_chunks_that_span_examples_are_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(netcdf, "MAX_IN_MEMORY_BYTES", 0)
    FIELD.to_netcdf(path := tmp_path / "a.nc", encoding={"t2m": {"zlib": True, "chunksizes": (4, 3, 5)}})
    dataset = edm.read_dataset(path)
    path.unlink()
    assert dataset.images is None
    np.testing.assert_array_equal(read_values(dataset)[..., 0], FIELD)
