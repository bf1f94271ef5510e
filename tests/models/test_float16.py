"""Sampling in float16, the default on a GPU, and the recomputation of examples that overflow. A T4 is mocked."""

import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import edm_jax as edm
from edm_jax.evaluation.held_out import held_out_loss
from edm_jax.inference.overflow import OverflowSafeSpread, report_overflow
from edm_jax.main import main
from edm_jax.models.model import bound, sampling_precision
from edm_jax.networks import ops
from edm_jax.networks.backbone import Backbone
from edm_jax.runtime import platform
from edm_jax.sampling.samplers import PaddedSampler
from edm_jax.settings.recipe import recipe_from
from edm_jax.settings.tasks import task_config
from tests.gaussian import Pointwise
from tests.helpers import launch, normal, pixels, random_model, relative_error


@pytest.fixture(autouse=True)
def _mock_gpu(monkeypatch):
    monkeypatch.setattr(platform, "name", lambda: "gpu")
    monkeypatch.setattr(platform, "compute_capability", lambda: 7)
    report_overflow.cache_clear()


class OverflowingBackbone(Backbone):
    """Compiles quickly. Its activations exceed float16's range for the class 1, and for no other."""

    @nn.compact
    def __call__(self, x, c_noise, labels):
        scale = jnp.where(labels == 1, 1e6, 1)[:, None, None, None]
        hidden = ops.narrowed(x * scale)
        return jnp.sin(hidden.astype(jnp.float32) / scale) * self.get_variable("params", "gain")


@pytest.fixture(scope="module")
def overflowing_model(model):
    space = dataclasses.replace(model.space, classes=dataclasses.replace(model.space.classes, has_null=True))
    variables = {"params": {"backbone": {"gain": np.float32(0.5)}}}
    return dataclasses.replace(model, backbone=OverflowingBackbone(), variables=variables, space=space)


def set_precision(model, precision):
    config = edm.make_config(model.config, {"precision": precision})
    return dataclasses.replace(model, config=config, precision=precision)


def test_auto_is_float16_only_where_an_overflow_is_detected_and_no_gradient_is_needed(model):
    assert sampling_precision(model, "auto") == "float16"
    assert sampling_precision(dataclasses.replace(model, backbone=Pointwise()), "auto") == "float32"
    tasks = ("edit", "inpaint", "upscale", "posterior", "invert", "likelihood")
    precisions = [sampling_precision(model, task_config(task, model, {}).precision) for task in tasks]
    assert precisions == ["float16", *["float32"] * 5]


def test_distilling_uses_tensorfloat32_where_the_gpu_has_it(model, monkeypatch):
    student = dataclasses.replace(model, config=edm.make_config(model.config, {"diffusion.objective": "consistency"}))
    assert recipe_from(student).precision == "float32"
    monkeypatch.setattr(platform, "compute_capability", lambda: 9)
    assert recipe_from(student).precision == "tensorfloat32"


def denoise_batch(denoise, batch):
    return denoise.given(labels=batch["labels"])(batch["x"], 1.0)


def test_only_the_examples_that_overflow_are_replaced(overflowing_model, capsys):
    def run_denoiser(precision, labels):
        spread = OverflowSafeSpread(denoise_batch, bound(overflowing_model, precision), 12, 2)
        return spread({"x": normal(11, 8, 8, 3), "labels": np.int32(labels)})

    narrow = run_denoiser("float16", [0] * 11)
    assert report_overflow.cache_info().misses == 0

    labels = np.array([0, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1])
    mixed, wide = run_denoiser("float16", labels), run_denoiser("float32", labels)
    np.testing.assert_array_equal(mixed[labels == 0], narrow[labels == 0])
    np.testing.assert_allclose(mixed[labels == 1], wide[labels == 1], atol=1e-6)
    assert np.abs(mixed - wide)[labels == 0].max() > 1e-5
    run_denoiser("float16", labels)
    assert capsys.readouterr().err.count("recomputed in float32") == 1


@pytest.mark.parametrize(
    ("tile", "settings"),
    [
        ((), {"guidance": 1.5, "solver": "euler"}),
        ((4, 4), {"solver": "euler"}),
        pytest.param((), {"solver": "rk45", "tolerance": 0.1}, marks=pytest.mark.slow),
    ],
    ids=["guidance", "tiles", "rk45"],
)
def test_samples_that_overflow_equal_those_of_float32(overflowing_model, tile, settings):
    model = dataclasses.replace(overflowing_model, space=dataclasses.replace(overflowing_model.space, tile=tile))
    actual = edm.generate(model, [3, 4], labels=[0, 1], **settings)
    assert report_overflow.cache_info().misses == 1
    expected = edm.generate(set_precision(model, "float32"), [3, 4], labels=[0, 1], **settings)
    np.testing.assert_allclose(actual, expected.astype(int), atol=1)


def test_the_held_out_loss_survives_an_overflow(overflowing_model):
    class Examples:
        def __len__(self):
            return 2

        def take(self, rows):
            return {"image": pixels(2, 8, 8, 3)[rows], "label": np.int32(rows)}

    actual, expected = (held_out_loss(Examples(), 2, set_precision(overflowing_model, p)) for p in ("auto", "float32"))
    assert report_overflow.cache_info().misses == 1 and actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_tuning_survives_an_overflow(overflowing_model):
    errors = edm.tune_sampler(overflowing_model, 3).errors
    assert report_overflow.cache_info().misses == 1
    assert errors["tuned, 3 evaluations"] < errors["iPNDM, 3 evaluations"] / 10


@pytest.mark.slow
def test_a_cluster_recomputes_the_examples_that_overflow(tmp_path):
    # ADM's embedding scales the activations, so only the examples of class 1 overflow.
    model = random_model({"network.architecture": "adm", "network.channels": 8})
    model.variables["params"]["backbone"]["embedding"]["classes"][1] *= 1e6
    model.save(tmp_path / "model")
    flags = [f"--model={tmp_path / 'model'}", "--seeds=0-4", f"--out={tmp_path / 'out'}", "--config.precision=float16"]
    assert launch("--mode=sample", *flags).stderr.count("recomputed in float32") == 1
    actual = np.array([Image.open(tmp_path / f"out/{seed:06d}.png") for seed in range(5)], int)
    np.testing.assert_allclose(actual, edm.generate(set_precision(model, "float32"), range(5)), atol=2)


def test_a_sweep_reuses_the_scores_that_auto_stored_in_a_wider_precision(
    overflowing_model, tmp_path, capsys, monkeypatch
):
    def run_sweep(steps, **settings):
        settings |= {"sweep.steps": steps, "evaluate.metrics": (), "sampler.solver": "euler"}
        return edm.sweep(overflowing_model, settings, tmp_path, data=pixels(8, 8, 8, 3)).rows

    monkeypatch.setattr("edm_jax.evaluation.sweep_files._draw", lambda *_: None)
    with monkeypatch.context() as patch:
        # Earlier releases resolved `auto` so for most networks, and had the same keys.
        patch.setattr("edm_jax.settings.sampling.sampling_precision", lambda *_: "float32")
        [stored] = run_sweep([2])
    reused, added = run_sweep([2, 3])
    assert reused == stored and (reused["computed_in"], added["computed_in"]) == ("float32", "float16")
    assert "1 of 2 scores were already stored in a wider precision" in capsys.readouterr().err
    assert [row["computed_in"] for row in run_sweep([2, 3], precision="float16")] == ["float16"] * 2


@pytest.mark.slow
def test_a_sample_directory_continues_in_the_precision_that_it_records(model, tmp_path, capsys):
    model.save(tmp_path / "model")
    command = ["--mode=sample", f"--model={tmp_path / 'model'}", f"--out={tmp_path / 'out'}"]
    assert main([*command, "--seeds=0", "--config.precision=float32"]) == main([*command, "--seeds=1"]) == 0
    assert "has samples in float32" in capsys.readouterr().err
    assert json.loads((tmp_path / "out/samples.json").read_text())["precision"] == "float32"
    assert main([*command, "--seeds=2", "--config.precision=float16"]) == 1


@pytest.mark.parity
def test_edm2s_clip_does_not_hide_an_overflow(fixtures):
    model = edm.load(fixtures / "reference/snapshots/edm2.pkl")
    model.variables["params"]["backbone"]["encoder0_block0"]["affine"]["gain"] = np.float32(16_000)
    x = normal(32, *model.space.shape)
    narrow, wide = (model.denoiser(0, precision=precision)(x, 1.0) for precision in ("float16", "float32"))
    errors = np.array([relative_error(*pair) for pair in zip(narrow, wide, strict=True)])
    assert np.isnan(errors).any() and np.nanmax(errors) < 0.01


@pytest.mark.parity
# An untrained VE network removes no noise: its samples have an RMS of 90, and keep all rounding errors of large σ.
@pytest.mark.parametrize(("name", "min_ratio"), [("ddpmpp-edm", 10), ("adm-iddpm", 10), ("edm2", 10), ("ncsnpp-ve", 3)])
def test_the_rounding_error_is_below_the_solvers(fixtures, name, min_ratio):
    model = edm.load(fixtures / f"reference/snapshots/{name}.pkl")
    noise, keys = normal(4, *model.space.shape), jax.random.split(jax.random.key(0), 4)

    def run_heun(precision, steps):
        grid = edm.karras_grid(steps, parameterisation=model.parameterisation)
        denoise = model.denoiser(0 if model.space.classes else None, precision=precision)
        return PaddedSampler.of(edm.FixedSampler(grid, edm.Heun()))(denoise, noise, keys)[0]

    wide = run_heun("float32", 18)
    rounding_error, solver_error = (
        np.sqrt(np.mean((samples - wide) ** 2)) for samples in (run_heun("float16", 18), run_heun("float32", 64))
    )
    assert 0 < rounding_error < solver_error / min_ratio
