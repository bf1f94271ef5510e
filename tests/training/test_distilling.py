"""Consistency tuning: its loss, its grid, what it learns, and what a distilled model refuses."""

import dataclasses
import json
import runpy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import special

import edm_jax as edm
from edm_jax import registry
from edm_jax.diffusion.consistency import Consistency
from edm_jax.diffusion.parameterisations import for_jumping
from edm_jax.main import main
from edm_jax.networks.denoiser import TEACHER, BoundDenoiser
from edm_jax.settings.recipe import recipe_from
from tests.diffusion.test_mixtures import Perceptron
from tests.gaussian import Pointwise, train_briefly
from tests.helpers import ROOT, normal, pixels, random_model

BRIEFLY = {"train": {"images": 32, "batch": 8, "preview_images": 0}}
DATA = normal(16, 8, 8, 1)


class Gain(nn.Module):
    """F = gain · x, plus the example's dropout seed in place of a mask."""

    def __call__(self, x, c_noise, dropout_seeds=None):
        return self.get_variable("params", "gain") * x + (0 if dropout_seeds is None else dropout_seeds[:, None])


def gain_denoiser(x, sigma, gain, mask):
    variance = sigma**2 + 0.25
    return 0.25 / variance * x + 0.5 * sigma / np.sqrt(variance) * (gain * x / np.sqrt(variance) + mask)


@pytest.mark.parametrize(
    ("fields", "progress", "divisor"),
    [
        ({}, 0.0, 2),
        ({"follow_teacher": True}, 0.4, 8),
        ({"stages": 8, "last_divisor": 256.0, "huber": 0.0, "per_gap": True}, 0.3, 8),
        ({"stages": 4, "first_divisor": 4.0, "last_divisor": 256.0, "huber": 1.0}, 0.999, 256),
    ],
)
def test_the_loss_and_its_gradient_are_the_papers(fields, progress, divisor):
    objective, share = Consistency(edm.LogNormal(-0.4, 1.8), **fields), np.float32([0.02, 0.3, 0.6, 0.8, 0.95])
    y, n, mask = normal(5, 6), normal(5, 6, seed=1), np.arange(5.0)[:, None]
    t = np.exp(-0.4 + 1.8 * special.ndtri(np.float64(share)))[:, None]
    r = t * np.maximum(0, 1 - (1 + 8 * special.expit(-t)) / divisor)
    end = gain_denoiser(y + t * n, t, 0.2, 0) if objective.follow_teacher else y
    target = gain_denoiser(end + r / t * (y + t * n - end), r, 0.7, mask)

    def expected(gain):
        square = np.mean((gain_denoiser(y + t * n, t, gain, mask) - target) ** 2, axis=1, keepdims=True)
        weight = 1 / (t - r) if objective.per_gap else 1 / t**2 + 4
        return (weight * (np.sqrt(square + objective.huber**2) - objective.huber)).ravel()

    def actual(gain):
        variables = {"params": {"backbone": {"gain": gain}}, TEACHER: {"backbone": {"gain": 0.2}}}
        denoise = BoundDenoiser(edm.Denoiser(Gain()), variables, edm.EDM(), {"dropout_seeds": jnp.arange(5.0)})
        return objective(denoise, edm.Batch(y, n, share, None, progress), {}).values

    values, slopes = jax.jit(lambda gain: jax.jvp(actual, [gain], [1.0]))(0.7)
    np.testing.assert_allclose(values, expected(0.7), rtol=2e-3)
    np.testing.assert_allclose(slopes, (expected(0.7 + 1e-7) - expected(0.7 - 1e-7)) / 2e-7, rtol=2e-3)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_the_grid_keeps_the_spread_of_an_exact_consistency_function(steps):
    def jump(x, sigma):
        return 0.5 * x / jnp.sqrt(0.25 + sigma**2)

    noise, grid = normal(20_000, 1), edm.consistency_grid(steps)
    x = edm.sample(jump, noise, grid, edm.Euler(), key=jax.random.key(0))
    kept = np.prod([0.5 / np.hypot(0.5, level) for level in {1: [], 2: [0.8], 5: 0.8 * 2 ** np.r_[-1.5:2]}[steps]])
    assert x.std() == pytest.approx(0.5, rel=0.02)
    assert np.corrcoef(x[:, 0], noise[:, 0])[0, 1] == pytest.approx(kept, abs=0.02)


@pytest.mark.slow
@pytest.mark.heavy
def test_by_default_one_step_has_the_weights_and_the_spread_of_two_modes(tmp_path):
    means, rng = np.array([[-2.0, 0.0], [2.0, 1.0]]), np.random.default_rng(1)
    data = np.float32(means[rng.choice(2, 8000, p=[0.25, 0.75])] + 0.3 * rng.standard_normal((8000, 2)))[:, None, None]
    train = {"images": 400_000, "batch": 256, "micro_batch": 256, "learning_rate": 0.005, "rampup": 10_000}
    settings = {"train": train | {"cooldown": 0.7, "dropout": 0, "preview_images": 0}, "data.axes": "nhwc"}
    teacher = edm.train(settings, tmp_path / "teacher", data=data, backbone=Perceptron())
    model = edm.distill(teacher, tmp_path / "student", {"train.micro_batch": 256}, data=data)
    points = edm.generate(model, range(8000), steps=1, batch=4000).reshape(-1, 2)
    distances = np.linalg.norm(points[:, None] - means, axis=2)
    assert np.mean(distances.argmin(axis=1) == 0) == pytest.approx(0.25, abs=0.025)
    # A smooth map has to cross the gap between the modes.
    assert np.mean(distances.min(axis=1) > 1.2) < 0.05
    for mean, near in zip(means, distances.T < 1.2, strict=True):
        np.testing.assert_allclose(points[near].mean(axis=0), mean, atol=0.06)
        np.testing.assert_allclose(points[near].std(axis=0), 0.3, rtol=0.15)


class Indexed(nn.Module):
    """For a c_noise of up to 1000."""

    @nn.compact
    def __call__(self, x, c_noise):
        return Perceptron()(x, c_noise / 500 - 1)


@pytest.mark.slow
@pytest.mark.heavy
def test_a_model_that_predicts_noise_reaches_a_gaussian_in_one_step_from_sigma_80(tmp_path):
    data = ([1.0, -2.0] + normal(8000, 2) @ np.array([[1.0, 0.8], [0.0, 0.6]])).astype(np.float32)[:, None, None]
    train = {"images": 100_000, "batch": 128, "micro_batch": 128, "learning_rate": 0.005, "rampup": 5_000}
    settings = {"train": train | {"cooldown": 0.7, "dropout": 0, "preview_images": 0}, "data.axes": "nhwc"}
    settings |= {"diffusion.parameterisation": "ddpm", "sampler.sigma_max": 80}
    teacher = edm.train(settings, tmp_path / "teacher", data=data, backbone=Indexed())
    edm.distill(teacher, tmp_path / "student", {"train.micro_batch": 128}, data=data)
    model = edm.load(tmp_path / "student", backbone=Indexed())
    points = edm.generate(model, range(4000), steps=1, batch=2000).reshape(-1, 2)
    np.testing.assert_allclose(points.mean(axis=0), [1, -2], atol=0.15)
    np.testing.assert_allclose(np.cov(points.T), [[1, 0.8], [0.8, 1]], atol=0.2)


@pytest.mark.parametrize("name", ["ddpm", "vp", "iddpm", "ve", "edm", "v", "flow", "x0"])
def test_no_student_magnifies_its_networks_errors_and_only_predictors_of_noise_change(name):
    original, sigma = registry.lookup("parameterisation", name)(), np.float32([0.02, 1, 80])
    before, after = (np.array(each.coefficients(sigma)) for each in (original, for_jumping(original)))
    assert np.abs(after[1]).max() <= 1
    np.testing.assert_allclose(after[:, 0], before[:, 0], rtol=1e-3)
    np.testing.assert_array_equal(after[2:], before[2:])
    assert np.array_equal(after, before) == (name in ("edm", "v", "flow", "x0"))


@pytest.mark.slow
def test_it_resumes_exactly_and_only_from_the_same_teacher(tmp_path_factory, tmp_path):
    teacher = train_briefly(DATA, tmp_path_factory.mktemp("teacher"))
    student = edm.distill(teacher, tmp_path_factory.mktemp("student"), BRIEFLY, data=DATA)

    def fail(event):
        if event.images == 16:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        edm.distill(teacher, tmp_path, BRIEFLY, data=DATA, callbacks=[fail])
    other = dataclasses.replace(teacher, variables=jax.tree.map(np.negative, teacher.variables))
    with pytest.raises(edm.UserError, match="starting model"):
        edm.distill(other, tmp_path, BRIEFLY, data=DATA)
    assert edm.distill(teacher, tmp_path, BRIEFLY, data=DATA).fingerprint == student.fingerprint != teacher.fingerprint
    assert edm.load(tmp_path, backbone=Pointwise()).tensors.keys() == teacher.tensors.keys()


@pytest.mark.parametrize(
    ("work", "named"),
    [
        (lambda model: edm.bits_per_dim(model, DATA), "likelihood"),
        (lambda model: edm.invert(model, DATA), "invert"),
        (lambda model: edm.inpaint(model, DATA, np.eye(8, dtype=bool)), "inpaint"),
        (lambda model: edm.upscale(model, DATA[:, :2, :2]), "upscale"),
        (lambda model: edm.posterior(model, [0.0], lambda y: y[:, 0, 0]), "posterior"),
        (lambda model: edm.tune_sampler(model), "tuning a sampler"),
        (lambda model: edm.generate(model, guidance=2), "guidance"),
        (lambda model: edm.generate(model, grid="karras"), "sampler.grid=karras"),
        (lambda model: edm.generate(model, solver="heun"), "not heun"),
        (lambda model: edm.generate(model, solver="rk45"), "rk45"),
        (lambda model: edm.generate(model, churn=3), "sampler.churn"),
    ],
)
def test_what_needs_a_denoiser_is_refused_by_name(work, named):
    student = random_model(
        {"diffusion.objective": "consistency", "sampler": {"grid": "consistency", "solver": "euler"}}
    )
    with pytest.raises(edm.UserError, match=f"distilled model.*{named}"):
        work(student)


@pytest.mark.parametrize(("data", "cause"), [(None, "needs the data"), (pixels(8, 8, 8, 3), "2 classes.* 0 classes")])
def test_it_needs_data_like_the_models(model, tmp_path, data, cause):
    with pytest.raises(edm.UserError, match=cause):
        edm.distill(model, tmp_path, data=data)


@pytest.mark.parametrize(("name", "stages", "rate"), [("cifar", [2, 4, 256], 1e-4), ("imagenet", [4, 16, 256], 1e-3)])
def test_the_presets_have_the_published_stages(name, stages, rate):
    model = random_model(edm.preset(f"distill/{name}"), {"diffusion.objective": "consistency"})
    recipe = recipe_from(model, fine_tuning=True)
    seen = np.array([3_190_000, 3_200_000, recipe.images - 128])
    np.testing.assert_allclose(recipe.objective.divisor(seen / recipe.images), stages, rtol=1e-5)
    assert (recipe.precision, recipe.has_teacher) == ("float32", False)
    assert recipe.learning_rate(10) == pytest.approx(rate)


def test_the_imagenet_preset_gives_the_cost_of_the_published_fid():
    header = " ".join(runpy.run_path(str(ROOT / "configs/distill/imagenet.py"))["__doc__"].split())
    assert "Cost: 12.8 million" in header and "4.05 in one step took 153.6 million" in header


@pytest.mark.slow
def test_from_the_command_line_an_imported_kind_is_distilled_sampled_edited_and_swept(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_model({"diffusion.parameterisation": "ddpm"}, classes=()).save("teacher")
    flags = [f"--config.data.source={photos}", "--config.train.images=16", "--config.train.preview_images=4"]
    assert main(["--mode=distill", "--model=teacher", *flags]) == 0
    assert main(["--mode=sample", "--model=runs/distilled", "--seeds=3", "--config.sampler.steps=1"]) == 0
    model = edm.load("runs/distilled")
    noise = jax.random.normal(jax.random.split(jax.random.key(3))[0], (1, 8, 8, 3))
    expected = model.space.from_signal(np.asarray(model.denoiser()(80 * noise, 80.0)))
    np.testing.assert_allclose(np.int32(Image.open("out/000003.png")), expected[0], atol=1)
    assert not model.space.classes and (tmp_path / "runs/distilled/samples.png").exists()

    image = pixels(1, 8, 8, 3)
    assert np.abs(np.int32(edm.edit(model, image, 0.011)) - image).mean() < 5
    assert main(["--mode=sweep", "--model=runs/distilled", "--config.sweep.steps=1,2", "--out=table"]) == 0
    rows = [json.loads(line) for line in (tmp_path / "table/results-0.jsonl").read_text().splitlines()]
    assert [row["evaluations"] for row in rows] == [1, 2]
