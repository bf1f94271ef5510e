import dataclasses
import json

import jax
import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.data.conditions import Classes
from edm_jax.data.space import DataSpace
from edm_jax.inference.inputs import drawn_labels
from edm_jax.main import main
from edm_jax.sampling.samplers import PaddedSampler
from tests.helpers import contents, normal, random_model


def assert_same_to_rounding(a, b):
    difference = np.abs(a.astype(int) - b)
    assert difference.max() <= 1 and difference.mean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"churn": 5}, {"solver": "rk45", "tolerance": 0.1}], ids=str)
def test_an_image_depends_on_its_seed_alone(model, settings):
    assert jax.device_count() == 2
    alone = edm.generate(model, [7], **settings)
    five = edm.generate(model, range(4, 9), **settings)
    assert five.dtype == np.uint8 and five.shape == (5, 8, 8, 3)
    assert_same_to_rounding(five[3], alone[0])
    assert_same_to_rounding(edm.generate(model, range(4, 9), batch=1, **settings), five)
    assert np.abs(five[0].astype(int) - five[1]).mean() > 10


def test_classes_are_given_by_name_or_number(model):
    dogs = edm.generate(model, [0, 1], labels="dog")
    mixed = edm.generate(model, [0, 1], labels=[1, "cat"])
    assert np.array_equal(dogs[0], mixed[0]) and not np.array_equal(dogs[1], mixed[1])


def test_seeds_draw_classes_as_often_as_the_data_had_them():
    space = DataSpace((8, 8, 3), classes=Classes(("a", "b", "c"), (10, 0, 30)))
    labels = drawn_labels(space, np.arange(2**32 - 400, 2**32).astype(np.uint32))
    assert np.bincount(labels) == pytest.approx([100, 0, 300], abs=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": 2}, "no class 2"),
        ({"labels": -2}, "no class -2"),
        ({"labels": 0.5}, "no class 0.5"),
        ({"labels": "dgo"}, "Did you mean dog"),
        ({"labels": [0, 1]}, "2 of labels for 64 seeds"),
        ({"seeds": []}, "one or more"),
        ({"seeds": [-1]}, "from 0"),
        ({"seeds": [2**32]}, "from 0"),
        ({"seeds": range(10**12)}, "At most"),
        ({"steps": 0}, "sampler.steps must be"),
        ({"step": 3}, "Did you mean sampler.steps"),
    ],
)
def test_mistakes_are_named(model, arguments, message):
    with pytest.raises(edm.UserError, match=message):
        edm.generate(model, **arguments)


def test_an_unconditional_model_refuses_a_class():
    with pytest.raises(edm.UserError, match="unconditional"):
        edm.generate(random_model(classes=()), labels=0)


def test_samples_that_are_not_finite_are_not_passed_off_as_black(model):
    broken = dataclasses.replace(model, variables=jax.tree.map(lambda w: w * np.float32("nan"), model.variables))
    with pytest.raises(edm.UserError, match="not finite"):
        edm.generate(broken, [0, 1])


def test_out_takes_more_seeds_but_nothing_made_another_way(tmp_path, capsys):
    model = random_model(classes=("=1+1", "../x"))
    model.save(tmp_path / "model")
    out = tmp_path / "out"
    command = ["--mode=sample", f"--model={tmp_path / 'model'}", f"--out={out}", "--label=../x"]
    assert main([*command, "--seeds=0-1"]) == main([*command, "--seeds=5,1"]) == 0
    assert sorted(path.name for path in out.iterdir()) == [
        "000000.png",
        "000001.png",
        "000005.png",
        "grid.png",
        "samples.json",
    ]
    np.testing.assert_array_equal(Image.open(out / "000005.png"), edm.generate(model, [5, 1], labels=1)[0])
    assert json.loads((out / "samples.json").read_text())["class"] == 1

    before = contents(tmp_path)
    assert main([*command, "--config.sampler.steps=4"]) == 1
    assert "sampler.steps = 3, not 4" in capsys.readouterr().err and contents(tmp_path) == before
    (out / "samples.json").unlink()
    assert main(command) == 1 and "images from elsewhere" in capsys.readouterr().err


def test_spare_steps_change_nothing():
    denoise, noise = edm.IdealDenoiser(normal(5, 3)), normal(4, 3, seed=1)
    keys, grid = jax.random.split(jax.random.key(0), 4), edm.karras_grid(6, sigma_min=0.5, churn=edm.Churn(2))
    sampler = edm.FixedSampler(grid, edm.IPNDM())
    for padded, plain in zip(
        PaddedSampler.of(sampler)(denoise, noise, keys), sampler(denoise, noise, keys), strict=True
    ):
        np.testing.assert_allclose(padded, plain, atol=1e-5)
