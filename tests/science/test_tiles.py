import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import edm_jax as edm
from edm_jax.data.batches import training_batches
from edm_jax.data.codecs import Standardised
from edm_jax.data.conditions import Field
from edm_jax.data.crops import Crops
from edm_jax.data.resizing import area_means
from edm_jax.data.space import DataSpace
from edm_jax.main import main
from edm_jax.settings.data import training_data
from tests.gaussian import train_briefly
from tests.helpers import normal, pixels, tiny_config


def blurred(x, periodic=()):
    for axis in range(1, x.ndim - 1):
        margins = [(1, 1) if a == axis else (0, 0) for a in range(x.ndim)]
        wide = jnp.pad(x, margins, "wrap" if axis - 1 in periodic else "constant")
        x = sum(jax.lax.slice_in_dim(wide, k, k + x.shape[axis], axis=axis) for k in range(3)) / 3
    return x


@settings(max_examples=8)
@given(st.lists(st.integers(17, 45), min_size=1, max_size=2), st.booleans(), st.integers(1, 9))
def test_tiles_agree_with_the_whole_for_a_local_denoiser(size, wraps, at_once):
    x, sigma, periodic = normal(2, *size, 2), np.float32([0.5, 2]), (0,) * wraps

    def local(x, sigma, periodic=()):
        return jnp.tanh(blurred(x, periodic)) * sigma.reshape(-1, *[1] * (x.ndim - 1))

    tiled = edm.TiledDenoiser(local, (16,) * len(size), periodic=periodic, at_once=at_once)
    actual, expected = jax.jit(lambda: (tiled(x, sigma), local(x, sigma, periodic)))()
    np.testing.assert_allclose(actual, expected, atol=1e-6)


class Local(nn.Module):
    def __call__(self, x, c_noise, condition):
        return blurred(condition) - 0.1 * blurred(x) * c_noise[:, None, None, None]


def test_tiled_and_whole_sampling_agree():
    units = Standardised((280.0,), (3.0,))
    space = DataSpace((24, 40, 1), units, condition=Field((6, 10, 1), units))
    whole = edm.Model(Local(), {"params": {}}, edm.EDM(), space, tiny_config())
    tiled = dataclasses.replace(whole, space=dataclasses.replace(space, tile=(16, 16)))
    expected, actual = (edm.generate(each, condition=280 + normal(2, 6, 10, 1), members=2) for each in (whole, tiled))
    assert actual.shape == (2, 2, 24, 40, 1)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_crops_fall_everywhere_wrap_around_and_bring_their_part_of_the_condition():
    places = np.float32(np.mgrid[:9, :12]).transpose(1, 2, 0)[None].repeat(2, axis=0)
    data = {"images": places, "conditions": normal(2, 3, 4, 1)[[0, 0]]}
    dataset = training_data(tiny_config("", {"data": {"crop": 4, "periodic": "w", "axes": "nhwc"}}), data)
    space, batches = dataset.space, training_batches(Crops(dataset), 96, seed=0)
    next(batches)
    batch = next(batches)
    np.testing.assert_equal(batch, next(training_batches(Crops(dataset), 96, seed=0, first_step=1)))
    rows, columns = np.moveaxis(space.from_signal(batch["image"]).round().astype(int), -1, 0)
    assert set(rows[:, 0, 0]) == set(range(6)) and set(columns[:, 0, 0]) == set(range(12))
    assert (np.diff(rows, axis=1) == 1).all() and (np.diff(columns, axis=2) % 12 == 1).all()
    # Three copies side by side are periodic in their middle.
    ring = np.tile(space.condition.to_signal(data["conditions"][0]), (1, 3, 1))
    enlarged = np.asarray(jax.image.resize(ring, (9, 36, 1), "cubic"))[:, 12:24]
    np.testing.assert_allclose(batch["condition"], enlarged[rows, columns], atol=1e-5)


@given(st.integers(1, 12), st.integers(1, 12))
def test_area_means_leave_out_what_is_missing(small, more):
    values = np.where(normal(small + more, 2) > 1, np.nan, normal(small + more, 2, seed=1))
    parts = np.ma.masked_invalid(values.repeat(small, axis=0).reshape(small, -1, 2))
    np.testing.assert_allclose(area_means(values, (small,)), parts.mean(axis=1).filled(np.nan), atol=1e-6)


class Enlarging(nn.Module):
    """With EDM's coefficients, D is the condition."""

    @nn.compact
    def __call__(self, x, c_noise, condition):
        sigma = jnp.exp(4 * c_noise)[:, None, None, None] + 0 * self.param("unused", nn.initializers.zeros, ())
        return (condition * jnp.hypot(sigma, 0.5) - 0.25 * x) / (0.5 * sigma)


@pytest.mark.slow
def test_photographs_of_any_sizes_train_in_crops_and_are_enlarged_whole(tmp_path):
    for folder, sizes in {"photos": [(21, 30), (40, 17)], "small": [(9, 14), (12, 5)]}.items():
        (tmp_path / folder).mkdir()
        for number, size in enumerate(sizes):
            Image.fromarray(pixels(*size, 3) // 2 + 64).save(tmp_path / folder / f"{number}.png")
    shaping = {"data": {"crop": 16, "upscale": 4, "source": tmp_path / "photos"}, "train.preview_images": 2}
    train_briefly(None, tmp_path / "run", shaping, backbone=Enlarging())
    (tmp_path / "own.py").write_text(
        "from tests.science.test_tiles import Enlarging\ndef get_config(): return {'network.architecture': Enlarging()}"
    )
    flags = {"config": "own.py", "model": "run", "condition": "small", "out": "out"}
    assert main(["--mode=sample", *(f"--{name}={tmp_path / path}" for name, path in flags.items())]) == 0
    for number in "01":
        small, large = (Image.open(tmp_path / folder / f"{number}.png") for folder in ("small", "out"))
        expected = small.resize((4 * small.width, 4 * small.height), Image.Resampling.BICUBIC)
        np.testing.assert_allclose(np.float32(large), np.float32(expected), atol=1)
    model = edm.load(tmp_path / "run", backbone=Enlarging())
    assert edm.generate(model, condition=tmp_path / "small/0.png", size=(16, 16)).shape == (1, 16, 16, 3)
