import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import edm_jax as edm
from edm_jax.data.codecs import Standardised
from edm_jax.data.conditions import Field
from edm_jax.data.space import DataSpace
from edm_jax.main import main
from edm_jax.settings.recipe import recipe_from
from edm_jax.training.step import draw_batch
from tests.helpers import normal, pixels, tiny_config, write_images


class Zero(nn.Module):
    """With EDM's coefficients, this is the exact denoiser of N(0, 0.5²)."""

    def __call__(self, x, c_noise, condition=None):
        return 0 * x if condition is None else condition


def gaussian_model(space):
    return edm.Model(Zero(), {"params": {}}, edm.EDM(), space, edm.make_config())


PIXELS = gaussian_model(DataSpace((8, 8, 3)))
FIELDS = gaussian_model(DataSpace((8, 8, 2), Standardised((280.0, 0.0), (3.0, 0.01))))
MASK = np.arange(64).reshape(8, 8) % 8 < 4


def test_inpainting_ignores_what_is_under_the_mask_and_keeps_the_rest_exactly(model):
    images, other = pixels(2, 8, 8, 3), pixels(2, 8, 8, 3, seed=1)
    painted = edm.inpaint(model, images, MASK, labels=0)
    np.testing.assert_array_equal(painted[:, ~MASK], images[:, ~MASK])
    np.testing.assert_array_equal(edm.inpaint(model, np.where(MASK[..., None], other, images), MASK, labels=0), painted)
    assert not np.array_equal(edm.inpaint(model, other, MASK, labels=0)[:, MASK], painted[:, MASK])


def test_inpainting_fills_gaps_in_fields_in_their_units():
    field = np.where(MASK[..., None], np.nan, np.float32([281.234567, 0.003]))
    painted = edm.inpaint(FIELDS, field, MASK, seeds=range(32))
    np.testing.assert_array_equal(painted[5, ~MASK], field[~MASK])
    assert (painted[:, MASK, 0].mean(), painted[:, MASK, 0].std()) == pytest.approx((280, 3), abs=0.4)


@pytest.mark.parametrize("sigma", [0.1, 2.0])
def test_editing_keeps_as_much_of_the_image_as_sigma_says(sigma):
    edited = edm.edit(FIELDS, np.full((8, 8, 2), [286, 0]), sigma, seeds=range(64), steps=32)
    assert edited[..., 0].mean() - 280 == pytest.approx(6 * 0.5 / np.hypot(0.5, sigma), abs=0.15)


def test_bits_per_dim_are_those_of_the_bins_for_pixels_and_of_the_density_for_fields():
    images = np.asarray(PIXELS.space.from_signal(0.3 * normal(4, 8, 8, 3)))
    bins = np.diff(stats.norm.cdf((images[..., None] + [-0.5, 0.5]) / 127.5 - 1, scale=0.5))
    np.testing.assert_allclose(edm.bits_per_dim(PIXELS, images), -np.log2(bins).mean(axis=(1, 2, 3, 4)), rtol=0.002)
    fields = np.asarray(FIELDS.space.from_signal(0.5 * normal(4, 8, 8, 2)))
    density = stats.norm.logpdf(fields, [280, 0], [3, 0.01]).mean(axis=(1, 2, 3))
    np.testing.assert_allclose(edm.bits_per_dim(FIELDS, fields), -density / np.log(2), atol=0.01)


@pytest.mark.slow
def test_every_task_from_the_command_line(run, tmp_path, capsys):
    images = write_images(tmp_path / "images", 2, classes=())
    Image.fromarray(np.uint8(255 * MASK.repeat(2, 0).repeat(2, 1))).convert("RGB").save(tmp_path / "mask.jpg")
    model, original = [f"--model={run}", "--label=cat"], pixels(2, 8, 8, 3)

    def drawn(name, *flags):
        assert main([*model, *flags, f"--out={tmp_path / name}"]) == 0
        return np.array([Image.open(path) for path in sorted(tmp_path.glob(f"{name}/0*.png"))], int)

    painted = drawn(
        "a",
        "--mode=inpaint",
        f"--images={images / '000.png'}",
        f"--mask={tmp_path / 'mask.jpg'}",
        "--seeds=0-1",
    )
    assert (painted[:, ~MASK] == original[0, ~MASK]).all() and (painted[0, MASK] != painted[1, MASK]).any()
    assert 0 < np.abs(drawn("b", "--mode=edit", f"--images={images}", "--sigma=0.05") - original).mean() < 8

    errors = []
    for steps in (16, 64):
        drawn(f"noise{steps}", "--mode=invert", f"--images={images}", f"--config.sampler.steps={steps}")
        again = drawn(
            f"again{steps}", "--mode=sample", f"--noise={tmp_path}/noise{steps}", f"--config.sampler.steps={steps}"
        )
        errors.append(np.abs(again - original).mean())
    assert errors[1] < errors[0] / 4

    assert main([*model, "--mode=likelihood", f"--images={images}"]) == 0
    assert 8 < float(capsys.readouterr().out.split("mean\t")[1].split()[0]) < 9
    assert (
        main([*model, "--mode=edit", f"--images={images / '001.png'}", "--sigma=0.05", f"--out={tmp_path / 'b'}"]) == 1
    )
    assert "made with inputs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: edm.invert(model, pixels(1, 8, 8, 3)), "needs the images' class"),
        (lambda _: edm.invert(PIXELS, pixels(1, 9, 8, 3)), r"model needs \(8, 8, 3\)"),
        (lambda _: edm.invert(PIXELS, normal(1, 8, 8, 3)), "takes uint8"),
        (lambda _: edm.invert(PIXELS, pixels(1, 8, 8, 3), churn=1), "no churn"),
        (lambda _: edm.inpaint(PIXELS, pixels(1, 8, 8, 3), 0 * MASK), "white or true somewhere"),
        (lambda _: edm.inpaint(PIXELS, pixels(3, 8, 8, 3), np.stack([MASK, MASK])), "3 examples and 2 masks"),
        (lambda _: edm.generate(PIXELS, condition=pixels(8, 8, 3)), "takes no condition"),
    ],
)
def test_mistakes_are_named(model, mistake, message):
    with pytest.raises(edm.UserError, match=message):
        mistake(model)


@pytest.mark.parametrize("sigma", [0.002, 80.0])
def test_a_condition_reaches_the_network_unscaled(sigma):
    model, condition = gaussian_model(DataSpace((8, 8, 3), condition=Field((8, 8, 3)))), pixels(2, 8, 8, 3)
    # This network returns its condition, so at x = 0 the denoiser gives c_out times what it received.
    received = model.denoiser(condition=condition)(np.zeros((2, 8, 8, 3), np.float32), sigma) / (
        sigma * 0.5 / np.hypot(sigma, 0.5)
    )
    np.testing.assert_allclose(received, condition / 127.5 - 1, atol=1e-5)


def test_a_condition_is_augmented_with_its_example():
    model = gaussian_model(DataSpace((8, 8, 3), condition=Field((8, 8, 3))))
    model = dataclasses.replace(model, config=tiny_config("", {"train": {"augment": 1, "flip": True}}))
    examples = {"image": pixels(4, 8, 8, 3), "condition": pixels(4, 8, 8, 3)}
    batch, conditions = jax.jit(lambda: draw_batch(model.space, recipe_from(model), 0, np.arange(4), examples))()
    np.testing.assert_allclose(conditions["condition"], batch.clean, atol=1e-5)


@pytest.mark.slow
@pytest.mark.heavy
def test_a_super_resolution_model_follows_its_input(tmp_path):
    settings = {
        "data": {"resolution": 8, "upscale": 2, "labels": False},
        "network.channels": 8,
        "train": {"images": 9600, "batch": 16, "learning_rate": 0.01, "log_every": 9600, "preview_images": 8},
        "evaluate.after_training": True,
        "sampler.steps": 8,
    }
    edm.train(tiny_config("builtin:fashion-mnist", settings), tmp_path)
    model, examples = edm.load(tmp_path), edm.read_dataset("builtin:fashion-mnist", 8, upscale=2).take(np.arange(8))
    drawn = edm.generate(model, condition=examples["condition"]).astype(int)
    assert np.abs(drawn - examples["image"]).mean() < 0.4 * np.abs(drawn - np.roll(examples["image"], 1, axis=0)).mean()
    with pytest.raises(edm.UserError, match=r"needs a condition of shape \(4, 4, 1\)"):
        edm.generate(model)


def test_paired_folders_must_share_their_names(tmp_path):
    targets, sketches = write_images(tmp_path / "a", 3, classes=()), write_images(tmp_path / "b", 3, (4, 4), (), seed=1)
    np.testing.assert_array_equal(
        edm.read_dataset(targets, condition=sketches)[2]["condition"], pixels(3, 4, 4, 3, seed=1)[2]
    )
    (sketches / "001.png").rename(sketches / "009.png")
    with pytest.raises(edm.UserError, match=r"a/001.png has no partner"):
        edm.read_dataset(targets, condition=sketches)
