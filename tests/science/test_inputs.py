"""The inputs of a trained model are aligned with its data, and results lie where their inputs do."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings

import edm_jax as edm
from edm_jax.main import main
from edm_jax.settings.data import training_data
from tests.data.grids import layouts, make_field, read_training_data, shift_longitudes
from tests.diffusion.test_mixtures import Perceptron
from tests.gaussian import train_briefly
from tests.helpers import normal, randomised, tiny_config

FIELD = make_field(16)
COARSE = FIELD.coarsen(lat=2, lon=2).mean()
MASK = ((FIELD.lat > 0) & (FIELD.lon < 100)).rename("mask")
QUICK = {"steps": 2, "iterations": 1}


def train_with_random_weights(data, workdir, *layers):
    model = train_briefly(data, workdir, {"data.anomalies": "false"}, *layers)
    return dataclasses.replace(model, variables=randomised(model.variables))


@pytest.fixture(scope="module")
def downscaler(tmp_path_factory):
    return train_with_random_weights(FIELD, tmp_path_factory.mktemp("downscaler"), {"data.upscale": 2})


@pytest.fixture(scope="module")
def prior(tmp_path_factory):
    return train_with_random_weights(FIELD, tmp_path_factory.mktemp("prior"))


def test_a_shifted_coarse_field_is_aligned(downscaler):
    samples = edm.generate(downscaler, condition=shift_longitudes(COARSE[:2]))
    np.testing.assert_array_equal(samples, edm.generate(downscaler, condition=COARSE[:2].values))
    np.testing.assert_array_equal(edm.to_xarray(downscaler, samples).lon, FIELD.lon)


@settings(max_examples=8)
@given(change=layouts())
def test_any_layout_of_a_condition_or_of_noise_gives_equal_samples(downscaler, change):
    noise = make_field(2, seed=1)
    expected = edm.generate(downscaler, condition=COARSE[:2].values, noise=noise.values)
    samples = edm.generate(downscaler, condition=change(COARSE[:2]), noise=change(noise).sortby("time"))
    np.testing.assert_array_equal(samples, expected)


def test_samples_for_another_region_have_its_coordinates(downscaler):
    fine = make_field(2, latitudes=np.arange(40.0, 44))
    samples = edm.generate(downscaler, condition=fine.coarsen(lat=2, lon=2).mean(), members=2)
    np.testing.assert_allclose(edm.to_xarray(downscaler, samples).lat, [40, 41, 42, 43])


def test_a_mask_with_descending_latitude_repaints_the_north(prior):
    mask = (FIELD.lat > 0).broadcast_like(FIELD[0]).sortby("lat", ascending=False).rename("mask")
    painted = edm.inpaint(prior, FIELD[:1], mask.expand_dims("sample"), **QUICK)
    np.testing.assert_array_equal((painted[0, ..., 0] != FIELD.values[0]).all(axis=1), [False, False, True, True])


@settings(max_examples=8)
@given(change_images=layouts(), change_mask=layouts())
def test_any_layout_of_images_and_masks_gives_equal_results_in_the_images_layout(prior, change_images, change_mask):
    expected = edm.to_xarray(prior, edm.inpaint(prior, FIELD[:2].values, MASK.values, **QUICK)).t2m
    images = change_images(FIELD[:2]).sortby("time")
    actual = edm.to_xarray(prior, edm.inpaint(prior, images, change_mask(MASK), **QUICK)).t2m
    np.testing.assert_array_equal(actual.lat, images.lat)
    np.testing.assert_array_equal(actual.lon, images.lon)
    np.testing.assert_array_equal(actual, expected.sel(lat=images.lat, lon=images.lon % 360))


def test_a_mask_without_coordinates_has_its_images_layout(prior):
    images, mask = (shift_longitudes(each).sortby("lat", ascending=False) for each in (FIELD[:1], MASK))
    painted = edm.inpaint(prior, images, mask.values, **QUICK)
    np.testing.assert_array_equal(painted[0, ..., 0] != images.values[0], mask)


def test_a_condition_without_coordinates_beside_reordered_images_is_an_error(downscaler):
    with pytest.raises(edm.UserError, match="no coordinates that say which order"):
        edm.inpaint(downscaler, shift_longitudes(FIELD[:1]), MASK, condition=COARSE[:1].values)


@pytest.mark.slow
def test_the_output_file_keeps_the_projection_and_the_inputs_coordinates(tmp_path):
    projection = {"grid_mapping_name": "lambert_conformal_conic", "standard_parallel": [30.0, 60.0]}
    field = FIELD.assign_attrs(grid_mapping="crs", cell_methods="time: mean").assign_coords(height=2.0)
    field.to_dataset().assign(crs=((), 0, projection)).to_netcdf(tmp_path / "train.nc")
    edm.train(tiny_config(tmp_path / "train.nc", {"train.images": 8}), tmp_path / "run")
    (images := shift_longitudes(field[:2].where(~MASK))).to_netcdf(tmp_path / "gaps.nc")
    flags = [f"--model={tmp_path / 'run'}", f"--images={tmp_path / 'gaps.nc'}", f"--out={tmp_path / 'out'}"]
    assert main(["--mode=inpaint", *flags, "--config.sampler.steps=2", "--config.sampler.iterations=1"]) == 0
    output = xr.load_dataset(tmp_path / "out/samples.nc")
    np.testing.assert_array_equal(output.lon, images.lon)
    np.testing.assert_array_equal(output.t2m[:, 0].where(images.notnull()), images)
    np.testing.assert_equal(output[output.t2m.grid_mapping].attrs, projection)
    assert output.t2m.cell_methods == "time: mean"
    assert output.t2m.height == 2
    assert output.Conventions.startswith("CF-")


@pytest.mark.slow
def test_distilling_keeps_the_teachers_normalization_and_columns(tmp_path):
    table = pd.DataFrame({"age": 52 + 18 * normal(64), "weight": 80 + 9 * normal(64, seed=1)})
    table.to_csv(path := tmp_path / "table.csv", index=False)
    config = tiny_config(path, {"train": {"images": 8, "dropout": 0}})
    teacher = edm.train(config, tmp_path / "teacher", backbone=Perceptron())
    table[table.age > 60][["weight", "age"]].to_csv(path, index=False)
    student = edm.distill(teacher, tmp_path / "student", {"train.images": 8})
    assert student.space.codec == teacher.space.codec
    assert student.space.channels == [("age", ""), ("weight", "")]
    finetuned = edm.train(config, tmp_path / "finetuned", model=teacher)
    np.testing.assert_allclose(finetuned.space.codec.mean, table[table.age > 60].mean(), rtol=1e-5)


@pytest.mark.slow
def test_a_reference_is_read_in_the_models_layout(prior):
    scores = [edm.evaluate(prior, data=data).value for data in (FIELD, shift_longitudes(FIELD)[:, ::-1])]
    assert scores[1] == scores[0]


def test_the_teachers_own_data_keeps_its_fingerprint():
    field = FIELD + 10 * make_field(1, seed=1).values
    dataset = read_training_data(field)
    distilled = training_data(tiny_config("", {"diffusion.objective": "consistency"}), field, None, dataset.space)
    assert dataset.space.codec.pattern
    assert distilled.fingerprint == dataset.fingerprint
