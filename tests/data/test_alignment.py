"""Sources are joined by their keys and coordinates, and by position only where they have none."""

import contextlib
import tempfile
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import edm_jax as edm
from edm_jax.settings.data import training_data, validation_data
from edm_jax.settings.resumed_data import read_run_data
from tests.data.grids import (
    add_curvilinear_coordinates,
    layouts,
    make_field,
    read_training_data,
    read_values,
    shift_longitudes,
)
from tests.helpers import normal, tiny_config

TARGET, PREDICTOR = make_field(), make_field(seed=1, name="z500")
COARSE = PREDICTOR.coarsen(lat=2, lon=2).mean()


def read_conditions(target, condition, **options):
    return read_values(edm.read_dataset(target, condition=condition, **options), "condition")


@pytest.mark.parametrize("predictor", [PREDICTOR, COARSE], ids=["fine", "coarse"])
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda field: field.sortby("lat", ascending=False), id="descending latitude"),
        pytest.param(shift_longitudes, id="-180..180"),
        pytest.param(lambda field: field.transpose("time", "lon", "lat"), id="transposed"),
        pytest.param(lambda field: field[::-1], id="reversed time"),
        pytest.param(lambda field: field[::-1, ::-1].rename(lat="latitude", time="valid_time").T, id="other names"),
        pytest.param(
            lambda field: field.assign_coords(time=field.time + np.timedelta64(14, "D"))[::-1], id="mid-month"
        ),
        pytest.param(lambda field: field.convert_calendar("noleap")[::-1], id="other calendar"),
        pytest.param(lambda field: field.reindex(time=make_field(9, start="1999-11").time), id="more months"),
    ],
)
def test_a_condition_is_aligned_by_its_coordinates(predictor, change, tmp_path):
    change(predictor).to_netcdf(tmp_path / "predictor.nc")
    np.testing.assert_array_equal(read_conditions(TARGET, tmp_path / "predictor.nc")[..., 0], predictor)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (make_field(start="1990-01"), "example 0 of the array has no partner, going by time"),
        (make_field(start="2000-02"), "has no partner, going by time"),
        (
            PREDICTOR.assign_coords(lat=PREDICTOR.lat + 30),
            "lat runs from -15 to 75 in the conditions, but runs from -45",
        ),
        (COARSE.assign_coords(lat=COARSE.lat + 60), "lat runs from 30 to 90"),
        (PREDICTOR[..., :4], "lon runs from 0 to 135"),
        (PREDICTOR.isel(time=[0, 0, 1, 2, 3, 4]), "share a key"),
    ],
)
def test_a_condition_of_other_times_or_another_region_is_an_error(condition, message):
    with pytest.raises(edm.UserError, match=message):
        read_conditions(TARGET, condition)


def test_dropping_a_coordinate_pairs_by_position(capsys):
    lagged = make_field(start="1999-12").drop_vars("time")
    np.testing.assert_array_equal(read_conditions(TARGET, lagged)[..., 0], lagged)
    assert "The conditions were matched by position" in capsys.readouterr().err


def test_members_share_the_condition_of_their_time():
    ensemble = xr.concat([TARGET, TARGET + 1], "member").assign_coords(member=[0, 1])
    np.testing.assert_array_equal(read_conditions(ensemble, PREDICTOR[::-1])[..., 0], np.tile(PREDICTOR, (2, 1, 1)))


def test_a_region_across_the_prime_meridian_is_aligned():
    target = make_field(longitudes=np.arange(-15.0, 25, 5))
    stored = target.assign_coords(lon=target.lon % 360).sortby("lon")
    np.testing.assert_array_equal(read_conditions(target, stored)[..., 0], target)


def pair_fields(change, directory):
    return read_conditions(TARGET, change(PREDICTOR))[..., 0], PREDICTOR


def pair_coarse_fields(change, directory):
    return read_conditions(TARGET, change(COARSE))[..., 0], COARSE


def pair_with_changed_target(change, directory):
    target = change(TARGET)
    expected = PREDICTOR.sel(time=target.time, lat=target.lat, lon=target.lon % 360)
    return read_conditions(target, PREDICTOR)[..., 0], expected.transpose(
        "time", *(d for d in target.dims if d != "time")
    )


def pair_variables_of_one_file(change, directory):
    predictor = PREDICTOR.transpose(*change(PREDICTOR).dims)
    dataset = read_training_data(xr.merge([TARGET, predictor]), variables="t2m", given="z500")
    return read_values(dataset, "condition")[..., 0], PREDICTOR


def pair_files_of_one_directory(change, directory):
    later = make_field(seed=2, start="2001-01")
    TARGET.to_netcdf(directory / "2000.nc")
    change(later).sortby("time").to_netcdf(directory / "2001.nc")
    return read_values(edm.read_dataset(directory))[6:, ..., 0], later


def pair_held_out_data(change, directory):
    later, config = make_field(seed=2, start="2001-01"), tiny_config()
    held_out = validation_data(config, change(later).sortby("time"), None, read_training_data(TARGET))
    return read_values(held_out)[..., 0], later


def pair_curvilinear_fields(change, directory):
    target, predictor = map(add_curvilinear_coordinates, (TARGET, PREDICTOR))
    return read_conditions(target, change(predictor))[..., 0], predictor


@pytest.mark.parametrize(
    "read_pair",
    [
        pair_fields,
        pair_coarse_fields,
        pair_with_changed_target,
        pair_variables_of_one_file,
        pair_files_of_one_directory,
        pair_held_out_data,
        pair_curvilinear_fields,
    ],
)
@settings(max_examples=12)
@given(change=layouts())
def test_any_layout_of_one_side_gives_equal_pairs(read_pair, change):
    # A curvilinear grid can only be flipped back, so other permutations of it are errors.
    allowed_errors = [edm.UserError] if read_pair is pair_curvilinear_fields else []
    with tempfile.TemporaryDirectory() as directory, contextlib.suppress(*allowed_errors):
        np.testing.assert_array_equal(*read_pair(change, Path(directory)))


@settings(max_examples=6)
@given(
    order=st.permutations(range(12)), template=st.sampled_from(["scan_{}.npy", "scans/scan_{}.npy", "{}", "SCAN_{}"])
)
def test_files_are_matched_by_a_column_of_names(order, template):
    with tempfile.TemporaryDirectory() as name:
        (directory := Path(name, "scans")).mkdir()
        for index in range(12):
            np.save(directory / f"scan_{index}.npy", np.full((6, 6), index, np.float32))
        rows = "".join(f"{template.format(index)},{20 + index}\n" for index in order)
        Path(name, "ages.csv").write_text(f"file_name,age\n{rows}")
        examples = edm.read_dataset(directory, condition=Path(name, "ages.csv")).take(np.arange(12))
    np.testing.assert_array_equal(examples["condition"], 20 + examples["image"][:, 0, 0])


def test_a_file_that_the_table_lacks_is_an_error(tmp_path):
    (tmp_path / "scans").mkdir()
    for name in ("anna", "bert"):
        np.save(tmp_path / f"scans/{name}.npy", normal(6, 6))
    (tmp_path / "ages.csv").write_text("file_name,age\nbert.npy,30\ncarl.npy,40\n")
    with pytest.raises(edm.UserError, match=r"anna\.npy has no partner, going by file_name"):
        edm.read_dataset(tmp_path / "scans", condition=tmp_path / "ages.csv")


@pytest.mark.parametrize(
    ("column", "date_format"),
    [("time", "%Y-%m-%d"), ("Date", "%Y-%m"), ("time", "%Y-%m-%dT%H:%M:%SZ"), ("date", "%Y%m%d"), ("date", "%d %b %Y")],
)
def test_a_newest_first_table_is_matched_by_its_dates(tmp_path, column, date_format):
    table = pd.DataFrame({column: TARGET.time.dt.strftime(date_format), "co2": 400 + np.arange(6)})
    table[::-1].to_csv(tmp_path / "co2.csv", index=False)
    np.testing.assert_array_equal(read_conditions(TARGET, tmp_path / "co2.csv"), table[["co2"]])


def test_dates_whose_day_could_be_the_month_are_an_error(tmp_path):
    pd.DataFrame({"date": TARGET.time.dt.strftime("%d/%m/%Y"), "co2": range(6)}).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(edm.UserError, match=r"01/02/2000 .* could have its day or its month first"):
        read_conditions(TARGET, tmp_path / "a.csv")


@settings(max_examples=6)
@given(order=st.permutations(range(5)))
def test_two_tables_are_matched_by_their_identifiers(order):
    table = pd.DataFrame(
        {"patient_id": [f"P{index}" for index in range(5)], "x": np.arange(5) / 2, "age": range(30, 35)}
    )
    with tempfile.TemporaryDirectory() as directory:
        table[["patient_id", "x"]].to_csv(source := Path(directory, "x.csv"), index=False)
        table[["patient_id", "age"]].iloc[list(order)].to_csv(condition := Path(directory, "age.csv"), index=False)
        np.testing.assert_array_equal(read_conditions(source, condition), table[["age"]])


@pytest.mark.parametrize("levels", [[500, 850], [[500], [850]]], ids=["scalar", "length 1"])
def test_files_at_other_levels_are_not_pooled(tmp_path, levels):
    for index, level in enumerate(levels):
        field = TARGET.expand_dims(level=level, axis=1) if np.ndim(level) else TARGET.assign_coords(level=level)
        field.to_netcdf(tmp_path / f"{index}.nc")
    with pytest.raises(edm.UserError, match=r"level is 850 in .*1\.nc, but is 500"):
        edm.read_dataset(tmp_path)


def test_bands_in_another_order_are_reordered(tmp_path):
    scans = xr.DataArray(normal(2, 3, 4, 5), {"band": ["T1", "T2", "FLAIR"]}, ("sample", "band", "y", "x"), "scan")
    scans.to_netcdf(tmp_path / "a.nc")
    scans.sel(band=["FLAIR", "T1", "T2"]).to_netcdf(tmp_path / "b.nc")
    values = read_values(edm.read_dataset(tmp_path))
    np.testing.assert_array_equal(values[2:], values[:2])
    np.testing.assert_array_equal(values[:2], scans.transpose("sample", "y", "x", "band"))
    scans.assign_coords(band=["T1", "T2", "PD"]).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(edm.UserError, match="band is T1, T2, PD"):
        edm.read_dataset(tmp_path)


def test_a_reversed_two_dimensional_latitude_is_aligned(tmp_path):
    field = add_curvilinear_coordinates(TARGET)
    field.to_netcdf(tmp_path / "a.nc")
    field[:, ::-1].to_netcdf(tmp_path / "b.nc")
    np.testing.assert_array_equal(read_values(edm.read_dataset(tmp_path))[6:, ..., 0], field)
    field.assign_coords(gphi=field.gphi + 5).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(edm.UserError, match="differ by up to 5°"):
        edm.read_dataset(tmp_path)


def test_files_are_matched_with_a_coordinate_of_names(tmp_path):
    for index, name in enumerate(["anna", "bert", "carl"]):
        np.save(tmp_path / f"{name}.npy", np.full((6, 6), index, np.float32))
    ages = xr.DataArray([42.0, 40.0, 41.0], {"case": ["carl", "anna", "bert"]}, name="age")
    np.testing.assert_array_equal(read_conditions(tmp_path, ages)[:, 0], [40, 41, 42])
    with pytest.raises(edm.UserError, match=r"anna\.npy has no partner, going by case"):
        read_conditions(tmp_path, ages.assign_coords(case=["carl", "dora", "bert"]))


def test_columns_of_years_and_months_are_a_date(tmp_path):
    table = pd.DataFrame({"year": 2000, "month": np.arange(1, 7), "co2": 400 + np.arange(6)})
    table[::-1].to_csv(tmp_path / "co2.csv", index=False)
    np.testing.assert_array_equal(read_conditions(TARGET, tmp_path / "co2.csv"), table)


def test_a_stacked_dimension_is_matched_by_its_levels():
    stacked = xr.concat([TARGET, TARGET + 1], "member").assign_coords(member=[0, 1]).stack(sample=["member", "time"])
    np.testing.assert_array_equal(
        read_conditions(stacked, stacked[..., ::-1])[..., 0], stacked.transpose("sample", ...)
    )


@pytest.mark.parametrize(
    ("units", "levels", "level_order"),
    [
        ("m s-1", [850, 500], [1, 0]),
        ("knots", [850, 500], [1, 0]),
        ("m s-1", [700, 300], [1, 0]),
        ("knots", [700], [0]),
    ],
)
def test_fine_tuning_orders_channels_by_name_whatever_their_units_and_levels(units, levels, level_order):
    def make_dataset(units, levels):
        wind = xr.concat([make_field(seed=level) for level in levels], pd.Index(levels, name="level"))
        return xr.Dataset({"t2m": TARGET, "wind": wind.assign_attrs(units=units).transpose("time", ..., "level")})

    pretrained = read_training_data(make_dataset("m s-1", [500, 850]), variables=("t2m", "wind")).space
    data = make_dataset(units, levels)
    dataset = training_data(tiny_config("", {"data.variables": ("wind", "t2m")}), data, None, pretrained)
    expected = np.concatenate([data.t2m.values[..., None], data.wind.values[..., level_order]], axis=-1)
    np.testing.assert_array_equal(read_values(dataset), expected)
    assert [(each.name, each.units) for each in dataset.space.metadata.variables] == [("t2m", "K"), ("wind", units)]
    assert dataset.space.metadata.along("level").array.tolist() == [levels[index] for index in level_order]


def test_fine_tuning_that_began_before_alignment_resumes_with_the_stored_channel_order():
    data = xr.Dataset({"t2m": TARGET, "z500": PREDICTOR})
    pretrained = read_training_data(data, variables=("t2m", "z500")).space
    identity = {"periodic axes (data.periodic)": [1], "image shape": [4, 8, 2]}
    previous_run = types.SimpleNamespace(classes=None, predates_alignment=True, identity=identity)
    dataset = read_run_data(tiny_config("", {"data.variables": ("z500", "t2m")}), data, pretrained, previous_run)
    np.testing.assert_array_equal(read_values(dataset), np.stack([PREDICTOR, TARGET], axis=-1))
