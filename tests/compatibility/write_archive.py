"""Wrote files.zip: tiny files of every stored format, and the results that commit 81b0755 computed from them.

It documents how they were made, and runs only with that commit's package and test helpers:

    cd CHECKOUT_OF_81b0755 && PYTHONPATH=. python PATH/write_archive.py PATH/files.zip
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import cases
import jax
import numpy as np
import pandas as pd
import tifffile
import xarray as xr

import edm_jax as edm
from edm_jax.main import main
from tests.helpers import flat_weights, relative_error, write_images, write_vae
from tests.released.write import stopped_after

GDAL_NODATA_TAG = 42113


def write_netcdf_files(rng):
    coordinates = {
        "time": pd.date_range("2001-01-01", periods=12, freq="MS"),
        "lat": ("lat", [-45.0, -15.0, 15.0, 45.0], {"units": "degrees_north"}),
        "lon": ("lon", np.arange(0.0, 360, 45), {"units": "degrees_east"}),
    }

    def make_variable(name, units, values):
        return xr.DataArray(np.float32(values), coordinates, ("time", "lat", "lon"), name, {"units": units})

    wind = make_variable("wind", "m s-1", rng.standard_normal((12, 4, 8)))
    wind.to_netcdf("data/wind.nc")
    wind.isel(lat=slice(None, None, -1)).to_netcdf("data/wind_descending.nc")
    temperature = make_variable("sst", "K", 285 + 3 * rng.standard_normal((4, 8)) + wind.values)
    is_valid = rng.random(temperature.shape) > 0.05
    is_valid[:, 0, :2] = False
    temperature.where(is_valid).to_netcdf("data/sea.nc")
    flagged = temperature.where(is_valid, -9999).assign_attrs(units="K", valid_range=np.float32([200, 350]))
    flagged.to_netcdf("data/valid_range.nc")
    Path("data/netcdf_splits").mkdir()
    temperature[:8].to_netcdf("data/netcdf_splits/train.nc")
    temperature[8:].to_netcdf("data/netcdf_splits/test.nc")


def write_tables(rng):
    columns = {"age": rng.integers(20, 85, 24), "weight": rng.normal(75, 12, 24).round(1), "label": ["a", "b", "c"] * 8}
    for name in ("patients", "filtered"):
        pd.DataFrame(columns).to_csv(f"data/{name}.csv", index=False)
    measurements = pd.DataFrame({"ph": rng.normal(7.4, 0.05, 16), "dose": rng.uniform(0.1, 0.9, 16)})
    measurements.to_csv("data/semicolons.csv", sep=";", float_format="%.3f", index=False)
    ages = {"file_name": [f"{index}.npy" for index in rng.permutation(8)], "age": rng.integers(20, 85, 8)}
    pd.DataFrame(ages).to_csv("data/ages.csv", index=False)


def write_arrays(rng):
    np.save("data/fields.npy", 280 + 5 * rng.standard_normal((12, 8, 8, 2), np.float32))
    np.save("data/ecg.npy", rng.standard_normal((32, 12, 40), np.float32))
    Path("data/scans").mkdir()
    Path("data/rasters").mkdir()
    for index in range(8):
        np.save(f"data/scans/{index}.npy", rng.standard_normal((8, 8), np.float32))
        raster = rng.standard_normal((8, 8), np.float32)
        raster[index, :2] = -9999
        tifffile.imwrite(f"data/rasters/{index}.tif", raster, extratags=[(GDAL_NODATA_TAG, "s", 0, "-9999")])


def write_teachers():
    for name, case in cases.RUNS.items():
        if case.is_distillation:
            edm.train(cases.make_run_config(case), f"teachers/{name}", backbone=case.backbone)
    pd.read_csv("data/filtered.csv").query("age > 50").to_csv("data/filtered.csv", index=False)


def write_runs(expected):
    for name in cases.RUNS:
        with stopped_after(cases.STOPPED_STEP_COUNT):
            cases.train_run(name)
        model = cases.load_model(name)
        expected[f"{name} fingerprint"] = model.fingerprint
        expected[f"{name} classes"] = np.array(model.space.class_names, str)
        expected[f"{name} samples"] = cases.generate_samples(name, model)
        if name in cases.RESUMABLE_RUNS:
            finished = cases.train_run(name, shutil.copytree(f"runs/{name}", f"scratch/{name}"))
            expected[f"{name} final weights"] = flat_weights(finished)
            # The remaining steps must change the weights by much more than the tests' tolerance.
            assert relative_error(flat_weights(model), flat_weights(finished)) > 2e-3, name


def write_results(expected):
    model = cases.load_model("muon")
    expected["post-hoc EMA weights"] = flat_weights(edm.with_ema(model, 0.07))
    assert main(["--mode=tune", "--model=runs/muon", "--evaluations=3"]) == 0
    expected["tuned samples"] = edm.generate(model, range(4), tuned="runs/muon/tuned-3.json")
    assert main(["--mode=evaluate", "--model=runs/muon"]) == 0
    [statistics] = Path("scratch/cache/statistics").iterdir()
    statistics.rename("statistics.npz")
    assert main(["--mode=evaluate", "--model=runs/table", "--config.evaluate.members=4"]) == 0
    for name in cases.SAMPLE_FLAGS:
        assert cases.write_sample_directory(name) == 0
    for run_sweep in cases.SWEEPS.values():
        run_sweep()
    expected["JAX and Python versions"] = json.dumps([jax.__version__, sys.version_info[:2]])


def remove_machine_details(root):
    """Removes the logs that name the host, and the absolute paths. Plots become empty files, to save space."""
    shutil.rmtree(root / "scratch")
    for directory in list(root.rglob("tensorboard")):
        shutil.rmtree(directory)
    for path in [*root.rglob("loss.png"), *root.rglob("sweep.png"), *root.rglob("ranks.png"), *root.rglob("grid.png")]:
        path.write_bytes(b"")
    for path in [*root.rglob("*.json*"), *root.rglob("commit_success.txt")]:
        path.write_text(path.read_text().replace(str(root), "/elsewhere"))
    assert not [path for path in root.rglob("*") if path.is_file() and str(root).encode() in path.read_bytes()]


def write_archive(archive):
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["EDM_JAX_CACHE"] = f"{directory}/scratch/cache"
        edm.initialize()
        write_images(Path("data/photos"), count=12)
        write_vae(Path("vae"))
        for write_data in (write_netcdf_files, write_tables, write_arrays):
            write_data(np.random.default_rng(0))
        assert main(["--mode=prepare", "--config.data.source=data/photos", "--out=data/prepared"]) == 0
        expected = {}
        write_teachers()
        write_runs(expected)
        write_results(expected)
        np.savez("expected.npz", **expected)
        remove_machine_details(Path(directory))
        shutil.make_archive(archive.with_suffix(""), "zip", directory)


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]).resolve())
