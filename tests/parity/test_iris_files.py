"""Real NetCDF files: the Met Office's iris-sample-data."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import edm_jax as edm
from edm_jax.main import main
from tests.helpers import as_flags

pytestmark = pytest.mark.parity

# By file: each error that it gives in turn, with the remedy that the message asks for.
REMEDIES = {
    "atlantic_profiles.nc": [("data.variables", {"variables": ["theta"]}), ("data.axes", {"axes": "dhw"})],
    "hybrid_height.nc": [("data.axes", {"axes": "dhw"})],
    "mesh_C4_synthetic_float.nc": [("data.variables", {"variables": ["synthetic"]}), ("data.axes", {"axes": "w"})],
    "orca2_votemper.nc": [("data.axes", {"axes": "hw"})],
    "rotated_pole.nc": [("data.axes", {"axes": "hw"})],
    "space_weather.nc": [("data.axes", {"axes": "dhw"})],
    "toa_brightness_stereographic.nc": [("data.axes", {"axes": "hw"})],
}


@pytest.fixture
def sample_directory():
    import iris_sample_data

    return Path(iris_sample_data.path)


def test_every_file_has_netcdf4s_values_and_mask_or_a_remedy_that_works(sample_directory):
    import netCDF4

    paths = sorted(sample_directory.rglob("*.nc"))
    assert len(paths) >= 15
    for path in paths:
        options = {}
        for message, remedy in REMEDIES.get(path.name, []):
            with pytest.raises(edm.UserError, match=message):
                edm.read_dataset(path, **options)
            options |= remedy
        dataset = edm.read_dataset(path, **options)
        [variable] = dataset.space.metadata.variables
        with netCDF4.Dataset(path) as file:
            expected = file[variable.name][:].astype(np.float64).filled(np.nan)
        actual = np.stack([dataset.source.read(index).image for index in range(len(dataset))])
        np.testing.assert_array_equal(actual.reshape(expected.shape), expected, err_msg=path.name)


def test_a_directory_of_curvilinear_months_is_periodic_and_keyed_by_date(sample_directory):
    dataset = edm.read_dataset(sample_directory / "NEMO")
    assert dataset.space.periodic == (1,)
    assert [date.month for date in dataset.source.keys["time"]] == [1, 2, 3]


def test_a_downscaler_scores_the_same_with_flipped_and_shifted_predictors(sample_directory, tmp_path):
    fine = xr.load_dataset(sample_directory / "A1B_north_america.nc").air_temperature[::4, :16, :16]
    coarse = fine.coarsen(latitude=4, longitude=4).mean()
    changed = coarse.assign_coords(longitude=coarse.longitude - 360)[::-1, ::-1].transpose("time", "longitude", ...)
    for name, field in {"fine": fine, "aligned": coarse, "changed": changed}.items():
        (tmp_path / name).mkdir()
        is_held_out = field.time.dt.year % 20 == 0
        field[~is_held_out].to_netcdf(tmp_path / name / "train.nc")
        field[is_held_out].to_netcdf(tmp_path / name / "val.nc")
    settings = {"network.channels": 8, "network.blocks": 1, "train.batch": 8, "train.images": 800, "train.rampup": 40}
    settings |= {"train.preview_images": 0, "sampler.steps": 6, "evaluate.samples": 48, "evaluate.members": 4}
    settings |= {"data.source": tmp_path / "fine", "evaluate.after_training": True}
    scores = {}
    for name in ("aligned", "changed"):
        flags = as_flags(settings | {"data.condition": tmp_path / name})
        assert main(["--config=custom", f"--workdir={tmp_path / 'runs' / name}", *flags]) == 0
        scores[name] = json.loads((tmp_path / "runs" / name / "scores.jsonl").read_text())["value"]
    assert scores["changed"] == scores["aligned"]
    # The predictor is used: each cell's own climate would have a CRPS of 0.56 standard deviations.
    assert scores["aligned"] < 0.4 * float(fine.std("time").mean())
