import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import edm_jax as edm
from edm_jax.data.conditions import Classes
from edm_jax.data.space import DataSpace
from edm_jax.runtime import platform
from edm_jax.runtime.spread import AXIS
from edm_jax.settings.models import outline_model
from edm_jax.settings.presets import preset_names
from edm_jax.settings.recipe import recipe_from
from edm_jax.settings.table import flatten
from edm_jax.training import step as step_module
from edm_jax.training.state import TrainState, host_copy
from edm_jax.training.stepper import Stepper
from tests.helpers import pixels, random_model, recipe_of, relative_error

BATCH = {"image": pixels(7, 8, 8, 3), "label": np.arange(7, dtype=np.int32) % 2}
SETTINGS = {"train": {"batch": 7, "optimiser": optax.sgd(0.01), "augment": 0.5, "flip": True}}


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0])


def one_step(model):
    recipe = recipe_from(model)
    stepper = Stepper(model, recipe)
    state = stepper.layout.replicate(TrainState.start(model.variables, recipe))
    result = host_copy(stepper(state, jax.tree.map(lambda x: x[stepper.wanted], BATCH)))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params)), "The step should reuse its buffers."
    return result


@pytest.mark.slow
def test_the_update_is_the_papers_gradient_however_the_batch_is_split():
    """Seven examples on two devices, against one plain evaluation of the formula."""
    model = random_model(SETTINGS)
    draw = jax.jit(functools.partial(step_module.draw_batch, model.space, recipe_from(model)))
    batch, conditions = draw(0, jnp.arange(7), model.space.packed(BATCH))
    sigma = np.exp(stats.norm.ppf(batch.share, -1.2, 1.2), dtype=np.float32)[:, None, None, None]

    def loss(variables):
        denoise = model.denoiser().replace(variables=variables, conditions=conditions)
        error = denoise(batch.clean + sigma * batch.noise, sigma) - batch.clean
        return jnp.sum((sigma**2 + 0.25) / (0.5 * sigma) ** 2 * error**2) / 7

    value, gradient = jax.jit(jax.value_and_grad(loss))(model.variables)
    for micro_batch in (4, 1):
        state, outcome = one_step(random_model(SETTINGS, {"train.micro_batch": micro_batch}))
        assert relative_error((flat(model.variables) - flat(state.params)) / 0.01, flat(gradient)) < 1e-4
        assert outcome.losses.shape == (7,) and outcome.losses.mean() == pytest.approx(float(value) / 192, rel=1e-5)


@pytest.mark.slow
def test_clipping_bounds_the_update_and_the_average_follows_it():
    model = random_model({"train": {"batch": 7, "optimiser": optax.sgd(1), "clip_norm": 0.5, "ema_halflife": 7}})
    state, outcome = one_step(model)
    assert outcome.gradient_norm > 5
    assert np.linalg.norm(flat(state.params) - flat(model.variables)) == pytest.approx(0.5, rel=1e-4)
    np.testing.assert_allclose(flat(state.averages["ema"]), (flat(state.params) + flat(model.variables)) / 2, atol=1e-6)


def test_the_rate_and_the_half_life_ramp_up_as_in_the_paper():
    recipe, steps = recipe_of(edm.preset("cifar")), jnp.array([0, 1000, 400_000])
    np.testing.assert_allclose(recipe.learning_rate(steps), [0, 1e-3 * 0.0512, 1e-3], rtol=1e-6)
    np.testing.assert_allclose(
        recipe.averages["ema"](steps), [1, 1 - 0.5 ** (1 / 50), 1 - 0.5 ** (512 / 5e5)], rtol=1e-5
    )


def traced_step(config, space):
    """The step as `pmap` would see it on one device, traced with shapes in place of weights."""
    model = outline_model(config, space)
    recipe = recipe_from(model)
    state = jax.eval_shape(lambda variables: TrainState.start(variables, recipe), model.variables)
    batch = {"image": np.zeros((1, 2, 1, *space.shape), np.uint8)}
    if space.class_names:
        batch["labels"] = np.zeros((1, 2, 1), np.int32)
    mapped = jax.vmap(lambda *a: step_module.train_step(model, recipe, *a), (None, 0, 0, 0), axis_name=AXIS)
    return jax.jit(mapped), (state, batch, np.zeros((1, 2, 1), np.int32), np.zeros((1, 2), np.int32))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(n for n in preset_names() if "/" not in n and n != "ablation"),
        "ffhq:ncsnpp",
        "ablation:A-vp",
        "ablation:A-ve",
        "ablation:D-ve",
    ],
)
def test_every_preset_traces_its_train_step(name, monkeypatch):
    # Native convolutions trace in a fraction of the time.
    monkeypatch.setattr(platform, "name", lambda: "tpu")
    config = edm.make_config(edm.preset(name), {"train.batch": 2})
    size = (config.data.resolution or 28) // (8 if config.data.codec else 1)
    step, arguments = traced_step(config, DataSpace((size, size, 3), classes=Classes(("a", "b") * config.data.labels)))
    state, outcome = step.eval_shape(*arguments)
    assert outcome.losses.shape == (1, 2)
    assert jax.tree.map(lambda x: x.shape[1:], state) == jax.tree.map(lambda x: x.shape, arguments[0])


@pytest.mark.slow
@pytest.mark.parametrize(("target", "backend"), [("cuda", "gpu"), ("tpu", "tpu")])
def test_training_and_sampling_lower_for_accelerators_with_native_bfloat16(target, backend, monkeypatch):
    monkeypatch.setattr(platform, "name", lambda: backend)
    settings = {"precision": "bfloat16", "network.channels": 12, "train.batch": 2, "train.augment": 0.1}
    model = random_model(settings, shape=(6, 6, 3))
    stepper = Stepper(model, recipe := recipe_from(model))
    batch = {"image": pixels(2, 1, 1, 6, 6, 3), "label": np.zeros((2, 1, 1), np.int32)}
    state = jax.eval_shape(lambda variables: TrainState.start(variables, recipe), model.variables)
    leaves, structure = jax.tree.flatten((state, *stepper.arguments(batch)))
    step = jax.jit(lambda *leaves: jax.tree.leaves(stepper.mapped(*jax.tree.unflatten(structure, leaves))))
    programs = [jax.export.export(step, platforms=[target])(*leaves).mlir_module()]
    assert "all_reduce" in programs[0]
    for solver in (edm.Euler(), edm.Heun(), edm.DPMSolverPP(), edm.UniPC(), edm.IPNDM()):
        grid = edm.karras_grid(4, churn=edm.Churn(1))
        sample = jax.jit(
            lambda noise, s=solver, g=grid: edm.sample(model.denoiser(), noise, g, s, key=jax.random.key(0))
        )
        programs.append(jax.export.export(sample, platforms=[target])(np.zeros((3, 6, 6, 3), np.float32)).mlir_module())
    for program in programs:
        convolutions = [line for line in program.splitlines() if "stablehlo.convolution" in line]
        # The first and the last layer are those with the image's 3 channels.
        edges = [line for line in convolutions if "x3xf32>" in line or "x3x12xf32>" in line]
        inner = [line for line in convolutions if line not in edges]
        assert edges and all("HIGHEST" in line and "bf16" not in line for line in edges)
        assert inner and all("xbf16>" in line and "xf32>" not in line for line in inner)
        assert "callback" not in program


def test_the_ablation_is_cumulative():
    def changes(before, after):
        old, new = (flatten(edm.preset(f"ablation:{letter}-ve")) for letter in (before, after))
        return {key: value for key, value in new.items() if old[key] != value}

    assert edm.preset("ablation:F-vp") == edm.preset("cifar")
    assert changes("E", "F") == {"train.augment": 0.12}
    assert changes("D", "E") == {"diffusion.noise": "lognormal", "diffusion.loss_weight": "c_out"}
    assert changes("C", "D") == {"diffusion.parameterisation": "edm"}
    assert changes("B", "C") == {"network.multipliers": (2, 2, 2)}
    assert changes("B", "A")["train.batch"] == 128 and changes("B", "A")["train.flip"]


@pytest.mark.parametrize(("name", "devices"), [("demo", 4), ("cifar", 2)])
def test_a_large_network_trains_on_fewer_cpu_devices_to_save_memory(name, devices, monkeypatch):
    model = outline_model(edm.preset(name), DataSpace((32, 32, 3)))
    monkeypatch.setattr(jax, "devices", lambda: jax.local_devices()[:1] * 4)
    monkeypatch.setattr(jax, "pmap", lambda *_, **__: None)
    assert len(Stepper(model, recipe_from(model)).layout.devices) == devices
