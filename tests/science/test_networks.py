import dataclasses

import jax
import numpy as np
import pytest

import edm_jax as edm
from edm_jax.data.cells import Cells
from edm_jax.data.codecs import Standardised
from edm_jax.data.conditions import Field
from edm_jax.data.space import DataSpace
from edm_jax.networks import ops
from edm_jax.settings.models import outline_model
from tests.helpers import normal, randomised, relative_error, tiny_config
from tests.networks.test_ops import assert_same_convolution


def model_of(space, architecture="edm2", **network):
    config = tiny_config("", {"network": {"architecture": architecture, "multipliers": (1, 1)} | network})
    outline = outline_model(config, space)
    return dataclasses.replace(outline, variables=randomised(outline.variables))


@pytest.mark.parametrize(
    ("size", "inputs", "outputs", "stride"),
    [((37,), 16, 5, 1), ((9,), 3, 5, 2), ((8, 8, 7), 8, 5, 1), ((3, 4, 5), 2, 5, 2), ((3, 4, 5), 6, 2, 1)],
)
def test_series_and_volumes_equal_the_plain_convolution(size, inputs, outputs, stride):
    x, kernel, padding = normal(8, *size, inputs), normal(*[3] * len(size), inputs, outputs, seed=1), (1,) * len(size)
    assert "conv_general_dilated" not in str(jax.make_jaxpr(ops.conv)(x, kernel))
    assert_same_convolution(lambda x, k: ops.conv(x, k, stride), x, kernel, stride, padding)


@pytest.mark.parametrize(
    ("architecture", "size", "periodic"),
    [
        ("edm2", (12,), (0,)),
        ("ncsnpp", (5, 12), (1,)),
        pytest.param("ddpm", (8, 12), (0, 1), marks=pytest.mark.slow),
        pytest.param("adm", (12, 3, 4), (0,), marks=pytest.mark.slow),
    ],
)
def test_rolling_along_a_periodic_axis_rolls_the_output(architecture, size, periodic):
    units, small = Standardised.of_signals(1), tuple((length + 1) // 2 for length in size)
    space = DataSpace((*size, 1), units, condition=Field((*small, 1), units, periodic=periodic), periodic=periodic)
    model, axes = model_of(space, architecture), [axis + 1 for axis in periodic]
    x, condition = normal(1, *size, 1), normal(1, *small, 1, seed=1)
    both = np.concatenate([x, np.roll(x, 2, axes)]), np.concatenate([condition, np.roll(condition, 1, axes)])
    plain, rolled = model.denoiser(condition=both[1])(both[0], 1.0)
    assert relative_error(rolled, np.roll(plain, 2, periodic)) < 1e-5


def test_a_ring_that_the_levels_cannot_halve_still_meets_itself():
    x = np.zeros((2, 67, 1), np.float32)
    x[1, -1] = 5
    change = np.abs(np.subtract(*model_of(DataSpace((67, 1), periodic=(0,))).denoiser()(x, 1.0)))[:, 0]
    assert change[0] > 10 * change[33]


def test_values_under_a_mask_change_nothing():
    absent = normal(12, 2) > 0.5
    units = dataclasses.replace(Standardised.of_signals(2, has_gaps=True), absent=Cells(absent))
    x = normal(1, 12, 2, seed=1)
    others = [np.where(absent, np.nan, x), np.where(absent, x, x + 1)]
    plain, under, beside = model_of(DataSpace((12, 2), units)).denoiser()(np.concatenate([x, *others]), 1.0)
    np.testing.assert_array_equal(plain, under)
    assert not plain[absent].any() and (plain != beside)[~absent].all()


@pytest.mark.parametrize(
    ("shape", "channels", "multipliers", "batch"),
    [
        ((5,), 128, (1,), 1024),
        ((200,), 416, (1,), 1024),
        ((128, 2), 64, (1, 2, 2), 64),
        ((16, 16, 16, 1), 32, (1, 2, 2), 16),
    ],
)
def test_custom_picks_the_network_and_the_batch(shape, channels, multipliers, batch):
    model = outline_model(edm.make_config(edm.preset("custom"), {"network.blocks": 1}), DataSpace(shape))
    assert (model.backbone.channels, model.backbone.multipliers, model.config.train.batch) == (
        channels,
        multipliers,
        batch,
    )
    assert model.variables["params"]["backbone"]["in_conv"]["kernel"].shape[:-2] == (3,) * len(shape[:-1])
