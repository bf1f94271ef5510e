import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edm_jax as edm
from edm_jax.diffusion.objectives import LearnedWeight
from edm_jax.diffusion.power_ema import exponent, mixing_weights
from edm_jax.runtime.files import read_lines
from edm_jax.training.optimisers import MUON
from tests.helpers import flat_weights, normal, recipe_of, relative_error, tiny_config

SETTINGS = {
    "data.resolution": 8,
    "network": {"architecture": "edm2", "channels": 16},
    "diffusion.loss_weight": "learned",
    "train": {"images": 3200, "batch": 16, "learning_rate": 0.03, "optimiser": "muon", "log_every": 320},
    "train.posthoc_ema": True,
    "train.ema_length": 0.15,
    "train.snapshot_every": 256,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("edm2")
    edm.train(tiny_config("builtin:fashion-mnist", SETTINGS), workdir)
    return workdir


@pytest.mark.slow
@pytest.mark.heavy
def test_it_learns_and_its_stored_weights_keep_unit_size(trained):
    losses = [record["loss"] for record in read_lines(trained / "metrics.jsonl")]
    assert losses[-1] < 0.6 * losses[0]
    # The shortest average there is stays close to the weights themselves.
    kernel = edm.with_ema(edm.load(trained), 0.05).tensors["params/backbone/middle0/conv0/kernel"]
    np.testing.assert_allclose(np.sqrt(np.mean(kernel**2, axis=(0, 1, 2))), 1, atol=0.02)


@pytest.mark.slow
def test_a_reconstructed_average_matches_one_tracked_directly(trained):
    for source in (trained, trained / f"snapshots/{2560:012d}"):
        direct = edm.load(source)
        rebuilt, nearest = (
            relative_error(flat_weights(edm.with_ema(direct, length)), flat_weights(direct)) for length in (0.15, 0.1)
        )
        assert rebuilt < nearest / 10 and rebuilt < 2e-3


@pytest.mark.slow
def test_the_length_is_a_sampling_setting_and_a_sweep_axis(trained, tmp_path, model):
    loaded = edm.load(trained)
    np.testing.assert_array_equal(
        edm.generate(loaded, range(8), ema=0.2), edm.generate(edm.with_ema(loaded, 0.2), range(8))
    )
    short, same = (row["value"] for row in edm.sweep(trained, {"sweep.ema": [0.02, 0.15]}, tmp_path).rows)
    direct = edm.evaluate(loaded).value
    assert abs(same - direct) < abs(short - direct) / 5
    with pytest.raises(edm.UserError, match="posthoc_ema"):
        edm.generate(model, ema=0.1)


@pytest.mark.slow
def test_muon_the_learned_weight_and_all_averages_resume_exactly(trained, tmp_path):
    edm.train(tiny_config("builtin:fashion-mnist", SETTINGS, {"train.images": 1024}), tmp_path)
    edm.train(tiny_config("builtin:fashion-mnist", SETTINGS), tmp_path)
    for name in ("weights", "averages"):
        assert (tmp_path / f"model/{name}.safetensors").read_bytes() == (
            trained / f"model/{name}.safetensors"
        ).read_bytes()


@given(st.floats(0.005, 0.28))
def test_the_exponent_gives_the_length(length):
    gamma = exponent(length)
    assert gamma > 0 and (gamma + 1) / ((gamma + 2) ** 2 * (gamma + 3)) == pytest.approx(length**2)
    assert exponent(0.05) == pytest.approx(16.97, abs=0.005)


def test_a_stored_average_is_its_own_mix():
    np.testing.assert_allclose(mixing_weights([5, 5, 10, 10], [0.05, 0.1, 0.05, 0.1], 10, 0.1), [0, 0, 0, 1], atol=1e-9)


def test_the_learned_weight_finds_the_log_of_the_loss():
    sigma = jnp.geomspace(0.01, 50, 64)
    losses, weight = 0.1 + 1 / (1 + sigma), LearnedWeight()
    gradient = jax.grad(lambda params: weight.levelled(losses, sigma, params).mean())
    params = jax.lax.fori_loop(0, 3000, lambda _, p: jax.tree.map(jnp.subtract, p, gradient(p)), weight.init())
    np.testing.assert_allclose(weight.levelled(0 * losses, sigma, params), np.log(losses), atol=0.03)


def test_the_rate_falls_as_one_over_root_steps_or_cools_down():
    recipe = recipe_of(edm.preset("edm2"))
    np.testing.assert_allclose(recipe.learning_rate(jnp.array([35_000, 140_000])), [0.01, 0.005], rtol=1e-6)
    recipe = recipe_of({"train": {"images": 100, "batch": 1, "rampup": 0, "cooldown": 0.5}})
    np.testing.assert_allclose(recipe.learning_rate(jnp.array([10, 50, 75])), [1e-3, 1e-3, 5e-4], rtol=1e-6)


def test_muon_levels_the_singular_values_of_a_kernels_update():
    gradient = {"kernel": normal(3, 3, 8, 16) * np.geomspace(1, 20, 16, dtype=np.float32), "bias": normal(16)}
    optimiser = MUON.direction(0.99)
    update, _ = optimiser.update(gradient, optimiser.init(gradient), gradient)
    values = np.linalg.svd(update["kernel"].reshape(-1, 16), compute_uv=False)
    assert values.max() < 2 * values.min() and float(np.std(update["kernel"])) == pytest.approx(0.2, rel=0.2)
    np.testing.assert_allclose(update["bias"], np.sign(gradient["bias"]), rtol=1e-4)
