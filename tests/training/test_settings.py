"""Which settings override which, and what a model's classes and backbone mean."""

import copy
import dataclasses
import functools
import json

import flax.linen as nn
import jax
import numpy as np
import pytest

import edm_jax as edm
from edm_jax.main import main
from edm_jax.runtime.files import read_lines
from tests.gaussian import Pointwise, train_briefly
from tests.helpers import contents, normal, pixels, random_model, tiny_config, write_images


def test_only_what_a_config_states_overrides():
    own, preset = edm.make_config({"sampler": {"steps": 5, "sigma_max": 12}}), edm.preset("custom")
    merged = edm.make_config(own, preset)
    assert (merged.sampler.steps, merged.sampler.sigma_max, merged.evaluate.samples) == (5, 12, 5000)
    preset.sampler.steps = 18
    assert edm.make_config(own, copy.deepcopy(preset)).sampler.steps == 18


@pytest.mark.slow
def test_a_preset_beside_a_model_erases_neither_its_settings_nor_the_tasks(tmp_path):
    np.save(tmp_path / "fields.npy", 280 + normal(8, 8, 8, 1))
    np.save(tmp_path / "mask.npy", np.eye(8, dtype=bool))
    edm.train(tiny_config(tmp_path / "fields.npy"), tmp_path / "run")
    inpaint = ["--mode=inpaint", f"--images={tmp_path / 'fields.npy'}", f"--mask={tmp_path / 'mask.npy'}"]
    for index, mode in enumerate([["--mode=sample"], inpaint]):
        outs = [tmp_path / f"{name}{index}" for name in "ab"]
        for out, config in zip(outs, [[], ["--config=custom"]], strict=True):
            assert main([*mode, *config, f"--model={tmp_path / 'run'}", f"--out={out}"]) == 0
        assert sorted(contents(outs[0]).values()) == sorted(contents(outs[1]).values())
    assert main(["--mode=evaluate", f"--model={tmp_path / 'run'}", "--config=custom"]) == 0
    [score] = read_lines(tmp_path / "run/scores.jsonl")
    assert (score["samples"], score["sampler"]["sigma_max"], score["sampler"]["steps"]) == (5000, 10, 3)


def test_fine_tuning_on_other_arrays_measures_their_sigma_max(tmp_path):
    coherent = normal(16, 1, 1, 1) * np.ones((8, 8, 1), np.float32)
    train_briefly(normal(16, 8, 8, 1), tmp_path / "first")
    start = edm.load(tmp_path / "first", backbone=Pointwise())
    tuned = edm.train(start.config, tmp_path / "second", data=coherent, model=start)
    assert start.config.sampler.sigma_max == 10
    assert tuned.config.sampler.sigma_max == pytest.approx(0.5 * 8 * np.ptp(coherent) / coherent.std(), rel=0.01)
    stated = edm.make_config(start.config, {"sampler.sigma_max": 10})
    assert edm.train(stated, tmp_path / "third", data=coherent, model=start).config.sampler.sigma_max == 10


@pytest.mark.slow
def test_fine_tuning_from_the_command_line_keeps_the_models_settings_unless_given_a_recipe(tmp_path):
    np.save(tmp_path / "first.npy", normal(16, 8, 8, 1))
    np.save(tmp_path / "second.npy", normal(16, 1, 1, 1) * np.ones((8, 8, 1), np.float32))
    (tmp_path / "few.py").write_text("def get_config():\n    return {'train.batch': 4}\n")
    edm.train(tiny_config(tmp_path / "first.npy", {"evaluate.reference": tmp_path / "first.npy"}), tmp_path / "start")
    flags = [f"--model={tmp_path / 'start'}", f"--config.data.source={tmp_path / 'second.npy'}"]
    flags += ["--config.train.images=8", "--config.train.preview_images=0"]
    for name, config, steps in (("a", tmp_path / "few.py", 3), ("b", "custom", 18)):
        assert main([*flags, f"--config={config}", f"--workdir={tmp_path / name}"]) == 0
        tuned = edm.load(tmp_path / name).config
        assert tuned.sampler.steps == steps and tuned.sampler.sigma_max > 12 and not tuned.evaluate.reference


def test_a_number_means_the_class_of_that_name(tmp_path):
    names = tuple(map(str, range(1, 11)))
    assert edm.read_dataset(write_images(tmp_path, 10, classes=names)).class_names == names
    model, x = random_model(classes=names), normal(1, 8, 8, 3)
    called_3 = model.denoiser(labels="3")(x, 1.0)
    np.testing.assert_array_equal(model.denoiser(labels=3)(x, 1.0), called_3)
    np.testing.assert_allclose(jax.jit(lambda label: model.denoiser(labels=label)(x, 1.0))(3), called_3, atol=1e-5)
    with pytest.raises(edm.UserError, match="no class 0"):
        edm.generate(model, labels=0)


@pytest.mark.slow
def test_fine_tuning_keeps_what_was_learned_of_a_class_by_its_name(model, tmp_path):
    data, x = {"images": pixels(4, 8, 8, 3), "labels": ["dog"] * 4}, normal(1, 8, 8, 3)
    tuned = edm.train(tiny_config("", {"train.images": 8}), tmp_path, data=data, model=model)
    np.testing.assert_allclose(tuned.denoiser(labels="dog")(x, 1.0), model.denoiser(labels="dog")(x, 1.0), atol=1e-5)


def test_a_unet_that_is_passed_in_gets_the_classes_and_the_dropout(run, photos, tmp_path):
    backbone = edm.UNet(channels=4, multipliers=(1,), blocks=1, attention_levels=())
    assert edm.train(tiny_config(photos), tmp_path, backbone=backbone).fingerprint == edm.load(run).fingerprint
    with pytest.raises(edm.UserError, match="backbone's blocks 1, not 2"):
        edm.train(tiny_config(photos), tmp_path, backbone=backbone.clone(blocks=2))


class Plain(nn.Module):
    @nn.compact
    def __call__(self, x, c_noise):
        return nn.Dense(x.shape[-1])(x)


class Heedless(nn.Module):
    @nn.compact
    def __call__(self, x, c_noise, **conditions):
        return nn.Dense(x.shape[-1])(x)


@pytest.mark.parametrize(
    ("backbone", "settings", "name"),
    [
        (Plain(), {}, "labels"),
        (Heedless(), {}, "labels"),
        (Heedless(), {"data": {"labels": False, "upscale": 2}}, "condition"),
        (Pointwise(), {"train.augment": 0.1}, "augment"),
        (Plain(), {"data.labels": False, "train.dropout": 0.1}, "dropout_seeds"),
    ],
)
def test_a_backbone_that_cannot_take_what_it_is_given_is_refused(photos, tmp_path, backbone, settings, name):
    with pytest.raises(edm.UserError, match=f"does not take `{name}`"):
        train_briefly(photos, tmp_path, settings, backbone=backbone)


@pytest.mark.parametrize(
    ("trained", "other"),
    [
        (lambda: nn.silu, nn.relu),
        (
            lambda: functools.partial(nn.leaky_relu, negative_slope=0.1),
            functools.partial(nn.leaky_relu, negative_slope=0.2),
        ),
        (lambda: lambda x: nn.relu(x) * 2, lambda x: nn.relu(x) * 3),
    ],
    ids=["function", "partial", "lambda"],
)
def test_a_backbone_with_another_field_value_is_another_model(photos, tmp_path, trained, other):
    model = train_briefly(photos, tmp_path, backbone=Pointwise(trained()))
    assert edm.load(tmp_path, backbone=Pointwise(trained())).fingerprint == model.fingerprint
    assert dataclasses.replace(model, backbone=Pointwise(other)).fingerprint != model.fingerprint
    with pytest.raises(edm.UserError, match="trained with activation"):
        edm.load(tmp_path, backbone=Pointwise(other))
    with pytest.raises(edm.UserError, match="the backbone's activation"):
        train_briefly(photos, tmp_path, {"train.images": 16}, backbone=Pointwise(other))


def test_a_runs_record_says_what_trained_it(photos, tmp_path, capsys):
    first = train_briefly(photos, tmp_path)
    before = {path: content for path, content in contents(tmp_path).items() if "tensorboard" not in path.parts}
    again = train_briefly(photos, tmp_path, {"train.learning_rate": 0.5})
    assert "train.learning_rate has no effect: the run has no step left" in capsys.readouterr().err
    assert again.config == first.config and before.items() <= contents(tmp_path).items()

    train_briefly(photos, tmp_path, {"train.learning_rate": 0.5, "train.images": 16})
    [stretch] = json.loads((tmp_path / "run.json").read_text())["history"]
    assert stretch == {"until_images": 8, "settings": {"train.images": 8, "train.learning_rate": 0.001}}
