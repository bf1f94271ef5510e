import shutil
import sys
import tracemalloc

import flax.linen as nn
import numpy as np
import pytest
import xarray as xr

import edm_jax as edm
from edm_jax.data.batches import training_batches
from edm_jax.data.sources import netcdf
from edm_jax.main import main
from edm_jax.settings.data import training_data
from tests.helpers import normal, tiny_config, tiny_flags

LAND = normal(4, 8) > 0.7
CLIMATE = 280 + 10 * normal(4, 8, seed=1)


def ocean(months=24, seed=2):
    sst = np.where(LAND, np.nan, CLIMATE + normal(months, 4, 8, seed=seed))
    variables = {
        "sst": (("time", "lat", "lon"), sst, {"units": "K", "long_name": "$sea$"}),
        "u": (("time", "level", "lon", "lat"), 5 * normal(months, 2, 8, 4, seed=seed + 1), {"units": "m/s"}),
        "co2": ("time", np.linspace(300, 400, months)),
    }
    time = xr.date_range("2000-01", periods=months, freq="MS", calendar="360_day", use_cftime=True)
    places = {"lat": ("lat", [60, 20, -20, -60], {"units": "degrees_north"}), "lon": np.arange(0, 360, 45.0)}
    return xr.Dataset(variables, {"time": time, "level": [850, 500]} | places)


def read(data, **settings):
    return training_data(tiny_config("", {"data": settings}), data)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC", "zarr", "folder", "lazy", "memory"])
def test_variables_become_channels_however_they_are_stored(kind, tmp_path, monkeypatch):
    data, path = ocean(), tmp_path / "Ocean.NC"
    packing = {"sst": {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -999}}
    if kind == "zarr":
        data.to_zarr(path := tmp_path / "ocean.zarr", encoding=packing, zarr_format=2)
    elif kind == "folder":
        for year, part in data.groupby("time.year"):
            part.to_netcdf(tmp_path / f"{year}.nc")
        (tmp_path / "notes.txt").touch()
    elif kind != "memory":
        data.to_netcdf(path, format=kind.replace("lazy", "NETCDF4"), encoding=packing)
    monkeypatch.setattr(netcdf, "MAX_IN_MEMORY_BYTES", 0 if kind == "lazy" else 2**20)
    dataset = read({"folder": tmp_path, "memory": data}.get(kind, path), variables="sst,u", given="time.month,co2")
    examples, space = dataset.take(range(24)), dataset.space
    expected = np.concatenate([data.sst.values[..., None], data.u.values.transpose(0, 3, 2, 1)], axis=-1)
    np.testing.assert_allclose(examples["image"], expected, atol=0.0051)
    np.testing.assert_allclose(examples["condition"], np.c_[np.arange(24) % 12 + 1, data.co2], rtol=1e-6)
    assert space.channels == [("sst", "K"), ("u_0", "m/s"), ("u_1", "m/s")] and space.periodic == (1,)
    assert (dataset.images is None) == (kind == "lazy")

    # Only the temperature has a pattern.
    anomalies = data.sst - data.sst.mean("time")
    np.testing.assert_allclose(
        space.codec.deviation, [anomalies.std(), *expected[..., 1:].std(axis=(0, 1, 2))], rtol=1e-3
    )
    np.testing.assert_allclose(space.to_signal(expected)[..., 0], 0.5 * anomalies / anomalies.std(), atol=2e-3)
    xr.testing.assert_allclose(
        edm.to_xarray(edm.Model(nn.Dense(1), {}, edm.EDM(), space), expected),
        data[["sst", "u"]].drop_vars("time").rename(time="sample"),
    )


def test_gaps_are_left_out_of_the_statistics():
    values = np.ma.masked_array(1e4 + normal(50, 9, 2) * [1, 30], normal(50, 9, 2, seed=1) > 0.5)
    values[:, 3, 1] = np.ma.masked
    codec = edm.read_dataset(values).space.codec
    np.testing.assert_allclose([codec.mean, codec.deviation], [values.mean((0, 1)), values.std((0, 1))], rtol=1e-6)
    assert np.argwhere(codec.absent.values).tolist() == [[3, 1]] and codec.has_varying_gaps


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(netcdf, "MAX_IN_MEMORY_BYTES", 0)
    peaks = []
    for count in (8, 80, 800):
        xr.DataArray(normal(count, 64, 64), dims=("time", "y", "x")).to_netcdf(path := tmp_path / f"{count}.nc")
        tracemalloc.start()
        next(training_batches(read(path), 4, seed=0))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < path.stat().st_size / 5


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda d: d.isel(level=0), {}, "has the variables sst, u, co2. Choose with data.variables"),
        (lambda d: d, {"variables": "SST"}, "no variable 'SST'.*It has sst, u, co2"),
        (lambda d: d, {"variables": "sst,co2"}, "co2 in the array does not run along lat, lon"),
        (lambda d: d, {"given": "time"}, "take time.month"),
        (lambda d: d.sst[0], {}, "dimensions lat, lon. Which is which"),
        (lambda d: d.sst, {"periodic": "depth"}, "the spatial axes are lat, lon, h, w"),
        (lambda d: d.sst, {"resolution": 16}, "data.resolution resizes pictures"),
        (lambda d: d.sst * np.nan, {}, "Every value of the data is missing"),
        (lambda d: d.sst.fillna(np.inf), {}, "has inf at row"),
        (lambda d: d.sst.values, {"variables": "sst"}, "has no named variables"),
    ],
)
def test_mistakes_are_named(change, settings, message):
    with pytest.raises(edm.UserError, match=message):
        read(change(ocean()), **settings)


def test_a_missing_extra_and_a_damaged_file_get_one_line(tmp_path, monkeypatch):
    (tmp_path / "bad.nc").write_bytes(b"CDF\x01 and nothing")
    with pytest.raises(edm.UserError, match=r"bad\.nc"):
        edm.read_dataset(tmp_path / "bad.nc")
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(edm.UserError, match=r"^\S+bad.nc needs xarray: pip install 'edm_jax\[xarray\]'$"):
        edm.read_dataset(tmp_path / "bad.nc")


@pytest.mark.slow
def test_from_a_file_to_a_file_of_ensembles(tmp_path, capsys):
    ocean(96).to_netcdf(tmp_path / "train.nc")
    (later := ocean(3, seed=5)[["sst"]]).to_netcdf(tmp_path / "later.nc")
    own = {"data.variables": "sst", "data.upscale": 2, "data.validation": tmp_path / "later.nc", "sampler.steps": 18}
    own |= {"train.images": 8, "train.preview_images": 2, "evaluate.after_training": True, "evaluate.samples": 48}
    flags = [flag for flag in tiny_flags(tmp_path / "train.nc", tmp_path / "run", own) if ".extractor" not in flag]
    assert main([*flags, "--config=fast"]) == 0 and "CRPS in K" in capsys.readouterr().err
    (tmp_path / "train.nc").unlink()
    shutil.move(tmp_path / "run/model", tmp_path / "model")

    def sample(condition, *flags):
        condition.to_netcdf(path := tmp_path / "given.nc")
        return main(["--mode=sample", f"--model={tmp_path / 'model'}", f"--condition={path}", *flags])

    assert sample(later, "--members=16", f"--out={tmp_path / 'a'}") == 0
    assert sample(later.coarsen(lat=2, lon=2).mean(), "--members=16", f"--out={tmp_path / 'b'}") == 0
    drawn, from_coarse = (xr.load_dataset(tmp_path / name / "samples.nc").sst for name in "ab")
    xr.testing.assert_allclose(drawn, from_coarse)
    assert drawn.dims == ("time", "member", "lat", "lon") and drawn.attrs == later.sst.attrs
    assert all(drawn[name].identical(later[name]) for name in ("time", "lat", "lon"))
    assert (drawn.isnull() == LAND).all() and (drawn.seed.values.ravel() == range(48)).all()
    # Untrained, it draws each cell from its own climate.
    assert float((drawn - CLIMATE).std()) == pytest.approx(1, abs=0.1)

    for condition, flags, message in [
        (later, ["--members=2", f"--out={tmp_path / 'a'}"], "is taken by samples made with inputs"),
        (later.assign_coords(lat=later.lat + 20), [], "lat runs from 80 to -40"),
        (later.sst.assign_attrs(units="degC"), [], "is in degC, and must be in K"),
        (later, ["--config.sampler.size=8,8"], "cannot sample one of (8, 8)"),
    ]:
        assert sample(condition, *flags) == 1 and message in capsys.readouterr().err
