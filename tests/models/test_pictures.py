"""Masks, pairs and photographs, as people bring them."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import edm_jax as edm
from edm_jax.data.codecs import Standardised
from edm_jax.data.conditions import Classes, Field
from edm_jax.data.space import DataSpace
from edm_jax.main import main
from edm_jax.models.building import initialised
from edm_jax.settings.models import outline_model
from tests.helpers import normal, pixels, random_model


class Flat(nn.Module):
    """The exact denoiser of pictures of one colour, with a little grain. That is the condition's, or the class's."""

    def __call__(self, x, c_noise, labels=None, condition=None):
        sigma = jax.numpy.exp(4 * c_noise)[:, None, None, None]
        variance = sigma**2 + 0.25
        noisy, centre, spread = x * variance**0.5, 0.0, 0.25
        if condition is not None:
            centre, spread = condition, 1e-6
        if labels is not None:
            centre = 0.3 * labels[:, None, None, None]
        mean, area = (noisy - centre).mean(axis=(1, 2), keepdims=True), x.shape[1] * x.shape[2]
        grain = 1e-4 / (1e-4 + sigma**2) * (noisy - centre - mean)
        denoised = centre + spread / (spread + sigma**2 / area) * mean + grain
        return (denoised - 0.25 / variance * noisy) * variance**0.5 / (0.5 * sigma)


def flat_model(settings=(), **space):
    return edm.Model(Flat(), {"params": {}}, edm.EDM(), DataSpace((8, 8, 3), **space), edm.make_config(dict(settings)))


FLAT, PAIRED = flat_model(), flat_model(condition=Field((8, 8, 3)))
TEAL = np.uint8([30, 160, 170])


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)
    return path


def teal(height, width):
    return np.tile(TEAL, (height, width, 1))


def box(height, width, rows, columns):
    mask = np.zeros((height, width), bool)
    mask[rows, columns] = True
    return mask


def assert_mended(painted, picture, mask, tolerance=8):
    assert painted.shape == picture.shape and (painted[~mask] == picture[~mask]).all()
    np.testing.assert_allclose(painted[mask], np.broadcast_to(TEAL, painted[mask].shape), atol=tolerance)


def blotted(mask):
    """Teal, but red under the mask."""
    return np.where(mask[..., None], np.uint8([255, 0, 0]), teal(*mask.shape))


@pytest.mark.parametrize("settings", [{}, {"steps": 10}, {"solver": "rk45"}], ids=str)
def test_the_painted_half_continues_the_known_one(settings):
    mask = box(8, 8, slice(None), slice(4, None))
    for painted in edm.inpaint(FLAT, blotted(mask), mask, seeds=range(2), **settings):
        assert_mended(painted, blotted(mask), mask)


def test_a_photograph_returns_at_its_size_with_every_other_pixel_exact(tmp_path):
    mask = box(600, 512, slice(500, 540), slice(20, 90))
    photo = np.where(box(600, 512, slice(250), slice(None))[..., None], pixels(600, 512, 3), blotted(mask))
    [painted] = edm.inpaint(FLAT, save(tmp_path / "photo.png", photo), save(tmp_path / "mask.png", mask))
    assert_mended(painted, photo, mask)


@pytest.mark.parametrize("colour", ["black", "white", (200, 0, 0, 120)], ids=str)
def test_strokes_on_a_transparent_layer_are_the_mask(tmp_path, colour):
    layer = Image.new("RGBA", (64, 48))
    ImageDraw.Draw(layer).line([(5, 5), (30, 20)], colour, 3)
    layer.save(tmp_path / "mask.png")
    mask = np.asarray(layer)[..., 3] > 0
    assert_mended(*edm.inpaint(FLAT, blotted(mask), tmp_path / "mask.png"), blotted(mask), mask)


def test_a_thin_stroke_in_a_large_mask_is_painted(tmp_path):
    stroke, covered = box(800, 800, 333, slice(None)), box(8, 8, 3, slice(None))
    assert_mended(*edm.inpaint(FLAT, blotted(covered), save(tmp_path / "mask.png", stroke)), blotted(covered), covered)
    assert_mended(*edm.inpaint(FLAT, blotted(stroke), tmp_path / "mask.png"), blotted(stroke), stroke)


@given(st.integers(2, 60), st.integers(2, 60), st.floats(0.001, 0.7), st.integers(0, 99))
def test_any_size_and_any_scatter_is_mended(height, width, share, seed):
    mask = np.random.default_rng(seed).random((height, width)) < share
    mask[0, 0], mask[-1, -1] = True, False
    assert_mended(*edm.inpaint(FLAT, blotted(mask), mask), blotted(mask), mask, tolerance=12)


def test_masks_that_could_mean_something_else_are_refused(tmp_path):
    with pytest.raises(edm.UserError, match=r"proportions.*mask.png has shape \(8, 16, 1\)"):
        edm.inpaint(FLAT, teal(8, 8), save(tmp_path / "mask.png", box(8, 16, 0, 0)))
    with_hole = np.dstack([pixels(8, 8, 3), np.uint8(255) * ~box(8, 8, 0, 0)])
    with pytest.raises(edm.UserError, match="either that part or the transparent one"):
        edm.inpaint(FLAT, teal(8, 8), save(tmp_path / "hole.png", with_hole))


def test_editing_keeps_the_photographs_size_and_for_a_small_sigma_its_detail(tmp_path):
    photo = np.uint8(teal(60, 100) + 20 * normal(60, 100, 1).clip(-1, 1))
    [slight], [strong] = (edm.edit(FLAT, save(tmp_path / "photo.png", photo), sigma) for sigma in (0.005, 50))
    assert slight.shape == strong.shape == photo.shape
    assert np.abs(slight - photo.astype(int)).mean() < 2 and strong.std(axis=(0, 1)).max() < 4


@pytest.mark.slow
def test_a_folder_goes_with_its_masks_by_number_and_names_its_results(tmp_path, capsys):
    model = random_model(classes=())
    model.save(tmp_path / "model")
    masks = {number: box(16 + number, 16, number, slice(None)) for number in (1, 2, 10)}
    for number, mask in masks.items():
        save(tmp_path / f"images/{number}.png", pixels(*mask.shape, 3))
        save(tmp_path / f"masks/{number}_mask.png", mask)
    flags = [f"--{name}={tmp_path / folder}" for name, folder in [("model",) * 2, ("images",) * 2, ("mask", "masks")]]
    assert main(["--mode=inpaint", *flags, f"--out={tmp_path / 'out'}"]) == 0
    for number, mask in masks.items():
        changed = (np.asarray(Image.open(tmp_path / f"out/{number}.png")) != pixels(*mask.shape, 3)).any(axis=-1)
        np.testing.assert_array_equal(changed, mask)

    (tmp_path / "masks/1_mask.png").rename(tmp_path / "masks/3_mask.png")
    assert main(["--mode=inpaint", *flags, f"--out={tmp_path / 'other'}"]) == 1
    assert "images/1.png has no partner" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("images", "partners"),
    [
        ("1 2 10", "1_mask 2_mask 10_mask"),
        ("img1 img2 img10", "Sketch-001 Sketch-002 Sketch-010"),
        ("a a1 b", "a_seg a1_seg b_seg"),
        ("0001 0002", "0001x4 0002x4"),
        ("cat/1 dog/1 dog/2", "cat/1_m dog/1_m dog/2_m"),
        ("cat/7 dog/3", "7 3"),
    ],
)
def test_any_two_folders_match_by_name_or_number(tmp_path, images, partners):
    for folder, names in (("images", images), ("partners", partners)):
        for index, name in enumerate(names.split()):
            save(tmp_path / folder / f"{name}.png", np.full((8, 8), index, np.uint8))
    pairs = edm.read_dataset(tmp_path / "images", condition=tmp_path / "partners").take(range(len(images.split())))
    np.testing.assert_array_equal(pairs["condition"], pairs["image"])


@pytest.mark.parametrize(("images", "partners"), [("a b c", "b c z"), ("2019_1 2019_2", "2020_1 2020_2"), ("3", "5")])
def test_folders_that_only_sort_alike_are_refused(tmp_path, images, partners):
    for folder, names in (("images", images), ("masks", partners)):
        for name in names.split():
            save(tmp_path / folder / f"{name}.png", np.eye(8, dtype=bool))
    with pytest.raises(edm.UserError, match="has no partner"):
        edm.inpaint(FLAT, tmp_path / "images", tmp_path / "masks")


def test_an_arrays_rows_go_with_files_by_their_numbers_or_are_refused(tmp_path):
    rows = np.arange(12, dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
    for index, row in enumerate(rows):
        save(tmp_path / f"frame{index + 1}.png", row)
    pairs = edm.read_dataset(tmp_path, condition=rows).take(range(12))
    np.testing.assert_array_equal(pairs["condition"], pairs["image"])
    (tmp_path / "frame5.png").rename(tmp_path / "frame50.png")
    with pytest.raises(edm.UserError, match="unclear which row"):
        edm.read_dataset(tmp_path, condition=rows)


def test_five_conditions_with_forty_seeds_get_eight_each():
    shades = np.uint8([10, 60, 110, 160, 210])
    drawn = edm.generate(PAIRED, range(40), condition=np.tile(shades[:, None, None, None], (1, 8, 8, 3)))
    np.testing.assert_allclose(drawn.mean(axis=(1, 2, 3)), shades.repeat(8), atol=1)
    with pytest.raises(edm.UserError, match="5 inputs for 42 seeds"):
        edm.generate(PAIRED, range(42), condition=pixels(5, 8, 8, 3))


def test_noise_goes_with_its_condition_by_name_and_several_seeds_are_told_apart(tmp_path):
    outline = outline_model(random_model().config, PAIRED.space)
    initialised(outline).save(tmp_path / "model")
    for name in ("1", "10", "grid"):
        save(tmp_path / f"sketches/{name}.png", pixels(8, 8, 3))
    flags = ["--mode=sample", f"--model={tmp_path / 'model'}", f"--condition={tmp_path / 'sketches'}"]
    assert main([*flags, "--seeds=0-5", f"--out={tmp_path / 'out'}"]) == 0
    names = {"1-000000", "1-000001", "10-000002", "10-000003", "grid-000004", "grid-000005", "grid"}
    assert {path.stem for path in tmp_path.glob("out/*.png")} == names
    (tmp_path / "noise").mkdir()
    for name in ("1", "10", "z"):
        np.save(tmp_path / f"noise/{name}.npy", normal(8, 8, 3))
    with pytest.raises(edm.UserError, match=r"noise/z.npy has no partner"):
        edm.generate(PAIRED, condition=tmp_path / "sketches", noise=tmp_path / "noise")


def test_a_nan_in_a_condition_is_named():
    space = DataSpace((8, 8, 3), Standardised((0.0,) * 3, (1.0,) * 3))
    conditions = normal(2, 8, 8, 3)
    conditions[1, 2, 3, 0] = np.nan
    with pytest.raises(edm.UserError, match="example 1 of the condition has nan at row 2, column 3"):
        edm.generate(flat_model(condition=space), condition=conditions)


@pytest.mark.parametrize("own", [{"sampler.churn": 10}, {"train.label_dropout": 0.1}], ids=str)
def test_inverted_noise_leads_back_to_the_image(own):
    model = flat_model(own, classes=Classes(("a", "b", "c") * ("train.label_dropout" in own), has_null=True))
    images = edm.generate(FLAT, range(4))
    np.testing.assert_allclose(edm.generate(model, noise=edm.invert(model, images)), images.astype(int), atol=3)


def test_noise_needs_its_class_where_the_model_cannot_do_without():
    with pytest.raises(edm.UserError, match="needs the images' class"):
        edm.generate(flat_model(classes=Classes(("a", "b"))), noise=normal(1, 8, 8, 3))


def test_the_command_line_leads_back_with_the_class_and_the_steps_that_it_inverted_with(run, tmp_path):
    save(tmp_path / "in/photo.png", pixels(8, 8, 3))
    inverted = [
        f"--images={tmp_path / 'in'}",
        "--label=dog",
        "--config.sampler.steps=64",
        f"--out={tmp_path / 'noise'}",
    ]
    assert main(["--mode=invert", f"--model={run}", *inverted]) == 0
    assert main(["--mode=sample", f"--model={run}", f"--noise={tmp_path / 'noise'}", f"--out={tmp_path / 'out'}"]) == 0
    np.testing.assert_allclose(Image.open(tmp_path / "out/photo.png"), pixels(8, 8, 3).astype(int), atol=3)


@pytest.mark.parametrize("count", [4096, 1000, 600])
def test_pairs_that_are_sorted_by_class_are_scored_on_conditions_from_all(count):
    """The samples are their conditions, so only an even choice of those matches the data's mean and spread."""
    shades = np.repeat(np.uint8([20, 90, 160, 230]), count // 4)[:, None, None, None] * np.ones((8, 8, 3), np.uint8)
    score = edm.evaluate(
        PAIRED, {"evaluate": {"extractor": "pixels", "samples": 500}}, {"images": shades, "conditions": shades}
    )
    assert score.value < 0.1
