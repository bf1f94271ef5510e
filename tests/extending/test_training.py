"""A user's own objective, optimiser, parameterisation, backbone and callbacks get all that the built-in ones get."""

import inspect
import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import edm_jax as edm
from edm_jax.main import main
from edm_jax.runtime.files import read_lines
from tests.extending import ideas
from tests.gaussian import Pointwise, train_briefly
from tests.helpers import ROOT, TINY, contents, flat_weights, launch, normal, relative_error, tiny_config

DATA = 280 + normal(16, 8, 8, 1)
OWN = {"objective": ideas.Huber(), "parameterisation": ideas.Trigonometric(), "backbone": ideas.Bounded()}
OWN |= {"optimiser": optax.adamw(optax.cosine_decay_schedule(0.1, 10))}


def steps(count):
    return {"train.images": 8 * count}


@pytest.fixture(scope="module")
def own_run(tmp_path_factory, photos):
    workdir = tmp_path_factory.mktemp("own")
    train_briefly(photos, workdir, steps(4), {"train.checkpoint_every": 8}, **OWN)
    return workdir


@pytest.mark.parametrize("idea", [ideas.Huber, ideas.Trigonometric, ideas.Bounded, ideas.Brightness, ideas.Damped])
def test_an_idea_takes_under_30_lines(idea):
    assert len(inspect.getsourcelines(idea)[0]) < 30
    assert "edm_jax." not in inspect.getsource(ideas)


def test_own_objects_resume_exactly_and_save(own_run, photos, tmp_path):
    workdir = shutil.copytree(own_run, tmp_path / "run")
    for lost in ("checkpoints/3", "checkpoints/4", "model"):
        shutil.rmtree(workdir / lost)
    resumed = train_briefly(photos, workdir, steps(4), **OWN)
    loaded = edm.load(own_run, backbone=ideas.Bounded(), parameterisation=ideas.Trigonometric())
    assert resumed.fingerprint == loaded.fingerprint and loaded.backbone.classes == 2
    np.testing.assert_array_equal(edm.generate(resumed, range(2)), edm.generate(loaded, range(2)))


class Edited(ideas.Huber):
    def __call__(self, denoise, batch, params):
        return 1.01 * super().__call__(denoise, batch, params).values


class Squared(ideas.Trigonometric):
    def coefficients(self, sigma):
        return super().coefficients(sigma)._replace(c_noise=sigma**2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"objective": ideas.Huber(0.6)}, "the objective's corner 0.5, not 0.6"),
        ({"objective": Edited()}, "another objective"),
        ({"objective": None}, "diffusion.objective of your own, not denoising"),
        ({"optimiser": optax.adamw(optax.cosine_decay_schedule(0.1, 11))}, "the optimiser's program"),
        ({"optimiser": None}, "train.optimiser of your own, not adam"),
        ({"parameterisation": Squared()}, "another parameterisation"),
        ({"backbone": ideas.Bounded(0.5)}, "the backbone's limit 0.25, not 0.5"),
    ],
)
def test_a_changed_run_is_refused(own_run, photos, change, message):
    before = contents(own_run)
    with pytest.raises(edm.UserError, match=message):
        train_briefly(photos, own_run, steps(8), **OWN | change)
    assert contents(own_run) == before


def test_a_folder_needs_the_same_code_again(own_run, photos, tmp_path):
    for given, message in [
        ({}, "backbone is a Bounded"),
        ({"backbone": ideas.Bounded()}, "parameterisation is a Trigonometric"),
        ({"backbone": ideas.Bounded(), "parameterisation": ideas.Trigonometric(1.0)}, "other coefficients"),
    ]:
        with pytest.raises(edm.UserError, match=message):
            edm.load(own_run, **given)
    model = edm.load(own_run, backbone=ideas.Bounded(), parameterisation=ideas.Trigonometric())
    with pytest.raises(edm.UserError, match="whose code a model folder does not hold"):
        edm.train(model.config, tmp_path, data=photos, model=model)


class Towards(edm.Objective):
    def __call__(self, denoise, batch, params):
        return jnp.mean((denoise(batch.clean, jnp.ones(len(batch.clean))) - 3) ** 2, axis=(1, 2, 3)) + batch.progress


class Constant(nn.Module):
    @nn.compact
    def __call__(self, x, c_noise):
        return jnp.zeros_like(x) + self.param("level", nn.initializers.zeros, ())


def test_an_objective_and_an_optimiser_give_the_update_that_they_say(tmp_path):
    """The gradient is of the sum over 64 elements, so each step halves the distance to 3."""
    events, own = [], {"objective": Towards(), "parameterisation": edm.X0(), "optimiser": optax.sgd(1 / 256)}
    settings = steps(4) | {"train.ema_halflife": 0}
    train_briefly(DATA, tmp_path, settings, backbone=Constant(), callbacks=[events.append], **own)
    assert [event.images for event in events] == [event.model.images_seen for event in events] == [8, 16, 24, 32]
    np.testing.assert_allclose([flat_weights(event.model)[0] for event in events], 3 - 3 / 2 ** np.arange(1, 5))
    np.testing.assert_allclose([event.metrics["loss"] for event in events], 9 / 4 ** np.arange(4) + np.arange(4) / 4)
    assert [event.metrics for event in events] == read_lines(tmp_path / "metrics.jsonl")


def test_a_loss_that_is_not_for_each_example_is_refused(tmp_path):
    class Pooled(edm.Objective):
        def __call__(self, denoise, batch, params):
            return batch.clean.mean()

    with pytest.raises(edm.UserError, match="one loss for each example"):
        train_briefly(DATA, tmp_path, objective=Pooled())
    with pytest.raises(edm.UserError, match=r"an object with `quantile\(share\)`"):
        train_briefly(DATA, tmp_path, objective=edm.Denoising(noise=jnp.exp))


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective", [edm.Denoising(), edm.Denoising(weight=lambda _, sigma: jnp.minimum(sigma**-2, 3))], ids=["", "own"]
)
def test_denoising_takes_what_it_lacks_from_the_settings(tmp_path, objective):
    settings = steps(3) | {"diffusion": {"p_mean": 0, "loss_weight": "min-SNR", "gamma": 3}}
    named = train_briefly(DATA, tmp_path / "named", settings)
    given = train_briefly(DATA, tmp_path / "given", settings, objective=objective)
    assert relative_error(flat_weights(given), flat_weights(named)) < 1e-6


@pytest.mark.slow
def test_weight_decay_is_adamws_on_the_kernels(tmp_path):
    settings = steps(3) | {"train": {"rampup": 0, "learning_rate": 0.01, "weight_decay": 5, "ema_halflife": 0}}
    adamw = optax.adamw(0.01, weight_decay=5, mask=lambda params: jax.tree.map(lambda p: p.ndim == 2, params))
    ours, theirs = (
        train_briefly(DATA, tmp_path / name, settings, optimiser=o) for name, o in (("a", None), ("b", adamw))
    )
    assert relative_error(flat_weights(ours), flat_weights(theirs)) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimiser",
    [
        optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adam(0.01, mu_dtype=jnp.bfloat16)),
        optax.chain(optax.inject_hyperparams(optax.adam)(0.01), optax.contrib.reduce_on_plateau(patience=1)),
        optax.MultiSteps(optax.sgd(0.001), 3),
    ],
    ids=["keys and bfloat16", "asks for the loss", "accumulates"],
)
def test_any_optimisers_state_resumes_exactly(tmp_path, optimiser):
    train_briefly(DATA, tmp_path / "resumed", steps(2), optimiser=optimiser)
    resumed, unbroken = (train_briefly(DATA, tmp_path / n, steps(5), optimiser=optimiser) for n in ("resumed", "whole"))
    assert resumed.fingerprint == unbroken.fingerprint


def test_a_failing_callback_costs_no_step(tmp_path):
    def fail(event):
        assert event.images < 24

    with pytest.raises(AssertionError):
        train_briefly(DATA, tmp_path, steps(3), callbacks=[fail])
    assert edm.load(tmp_path, backbone=Pointwise()).images_seen == 24


def test_a_backbone_projects_its_weights(photos, tmp_path):
    model = train_briefly(photos, tmp_path, {"train.ema_halflife": 0}, backbone=ideas.Bounded())
    assert np.abs(flat_weights(model)).max() == pytest.approx(0.25)


def test_methods_of_those_names_for_other_uses_are_left_alone(tmp_path):
    class Projecting(Constant):
        def project(self, x):
            raise AssertionError

    assert train_briefly(DATA, tmp_path, backbone=Projecting()).images_seen == 8


@pytest.mark.slow
def test_edm2_inside_another_module_trains_as_it_does_alone(tmp_path):
    bare = edm.EDM2UNet(channels=4, multipliers=(1,), blocks=1, attention_levels=())

    class Wrapped(nn.Module):
        @nn.compact
        def __call__(self, x, c_noise):
            return bare.clone(parent=self, name="inner")(x, c_noise)

    config = tiny_config("", steps(3), {"train": {"learning_rate": 0, "rampup": 0, "dropout": 0}})
    start = edm.train(edm.make_config(config, steps(1)), tmp_path / "start", data=DATA, backbone=bare)
    inside = {name: {"backbone": {"inner": tree["backbone"]}} for name, tree in start.variables.items()}
    wrapped = edm.Model(Wrapped(), inside, start.parameterisation, start.space, start.config)
    alone, within = (edm.train(config, tmp_path / str(i), data=DATA, model=m) for i, m in enumerate((start, wrapped)))
    assert relative_error(flat_weights(within), flat_weights(alone)) < 1e-5


CONFIG = f"""
import jax.numpy as jnp
import optax
from ideas import *

RATE = jnp.sqrt(0.01)


def get_config():
    return {TINY!r} | {{
        "train.images": 32,
        "train.dropout": 0,
        "network.architecture": Bounded(),
        "diffusion.parameterisation": Trigonometric(),
        "diffusion.objective": Huber(),
        "train.optimiser": optax.adamw(optax.cosine_decay_schedule(RATE, 10)),
        "train.callbacks": [lambda event: print("seen", event.images)],
        "sampler.solver": Damped(0.9),
        "evaluate.extractor": colours,
        "evaluate.metrics": ["copies", Brightness],
    }}
"""


@pytest.fixture
def config_flag(tmp_path):
    shutil.copy(ROOT / "tests/extending/ideas.py", tmp_path)
    (tmp_path / "mine.py").write_text(CONFIG)
    return f"--config={tmp_path / 'mine.py'}"


@pytest.mark.slow
def test_a_config_file_brings_them_to_the_command_line(own_run, photos, config_flag, tmp_path, capsys):
    run = tmp_path / "run"
    assert main([config_flag, f"--config.data.source={photos}", f"--workdir={run}"]) == 0
    assert "seen 32" in capsys.readouterr().out
    assert main([config_flag, "--mode=evaluate", f"--model={run}"]) == 0
    model = edm.load(own_run, backbone=ideas.Bounded(), parameterisation=ideas.Trigonometric())
    expected = edm.evaluate(
        model, data=photos, sampler=ideas.Damped(0.9), extractor=ideas.colours, metrics=[ideas.Brightness]
    )
    [score] = read_lines(run / "scores.jsonl")
    assert (score["value"], score["metrics"]["gap"]) == pytest.approx(
        (expected.value, expected.metrics["gap"]), rel=0.01
    )
    assert main(["--mode=sample", f"--model={run}"]) == 1 and "Give the --config file" in capsys.readouterr().err


@pytest.mark.slow
def test_a_config_file_brings_them_to_a_cluster(own_run, photos, config_flag, tmp_path):
    held_out = np.random.default_rng(1).integers(0, 256, (4, 8, 8, 3), np.uint8)
    np.savez(tmp_path / "held.npz", images=held_out, labels=["cat", "dog"] * 2)
    flags = [config_flag, f"--config.data.source={photos}", f"--config.data.validation={tmp_path / 'held.npz'}"]
    flags += ["--mode=sweep", "--config.sweep.seed=0"]
    launch(*flags, f"--out={tmp_path / 'cluster'}")
    assert main([*flags, f"--out={tmp_path / 'alone'}"]) == 0
    [ours], [theirs] = (read_lines(tmp_path / name / "results-0.jsonl") for name in ("cluster", "alone"))
    for name in ("value", "validation_loss"):
        assert ours[name] == pytest.approx(theirs[name], rel=0.01)


def test_no_text_in_a_model_folder_becomes_code(model, tmp_path):
    model.save(tmp_path)
    record = json.loads((tmp_path / "model.json").read_text())
    for text, message in (("os:abort", "must be one of"), ("<os.abort>", "whose code a model folder does not hold")):
        record["config"]["sampler.solver"] = text
        (tmp_path / "model.json").write_text(json.dumps(record))
        with pytest.raises(edm.UserError, match=message):
            edm.generate(edm.load(tmp_path))
