"""The reported NFE is counted from the denoiser's calls, however a solver makes them."""

import hashlib
import json

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import edm_jax as edm
from edm_jax.sampling.samplers import PaddedSampler
from edm_jax.settings.sampling import provenance
from tests.gaussian import Pointwise
from tests.helpers import normal, pixels, random_model

NOISE, KEYS = normal(4, 3), jax.random.split(jax.random.key(0), 4)


def denoise(x, sigma):
    return x / (1 + sigma**2)


class TwoCalls(edm.Solver):
    """The midpoint method, which does not override `evaluations`."""

    def get_slope(self, step, x):
        half = (step.t_next - step.t) / 2
        return step.slope(x + half * step.slope(x, step.t), step.t + half)

    def step(self, step, x, state):
        return x + (step.t_next - step.t) * self.get_slope(step, x), state


class Branching(TwoCalls):
    def get_slope(self, step, x):
        return lax.cond(step.index < 2, lambda: TwoCalls.get_slope(self, step, x), lambda: step.slope(x, step.t))


class Looping(TwoCalls):
    def get_slope(self, step, x):
        return lax.fori_loop(0, step.index + 1, lambda _, slope: step.slope(x + slope / 100, step.t), 0 * x)


class Concatenating(TwoCalls):
    def get_slope(self, step, x):
        return step.slope(jnp.concatenate([x, x]), step.t)[: len(x)]


class Mapping(TwoCalls):
    def evaluations(self, steps):
        return 3 * steps

    def get_slope(self, step, x):
        return jax.vmap(step.slope, (0, None))(jnp.stack([x, x, x]), step.t).mean(axis=0)


class Differentiating(TwoCalls):
    def get_slope(self, step, x):
        slope, pull_back = jax.vjp(lambda x: step.slope(x, step.t), x)
        return slope + pull_back(slope)[0] / 100


@pytest.mark.parametrize(
    ("solver", "expected_nfe"),
    [
        (edm.Heun(), 11),
        (Branching(), 8),
        (Looping(), 21),
        (Concatenating(), 12),
        (Differentiating(), 6),
    ],
)
def test_counting_follows_a_solvers_control_flow(solver, expected_nfe):
    grid = edm.karras_grid(6)
    _, nfe = PaddedSampler.of(edm.FixedSampler(grid, solver))(denoise, NOISE, KEYS)
    assert nfe.tolist() == [expected_nfe] * 4


def test_calls_under_vmap_fall_back_to_the_declared_nfe_with_a_warning():
    with pytest.warns(UserWarning, match="cannot be counted"):
        _, nfe = PaddedSampler.of(edm.FixedSampler(edm.karras_grid(6), Mapping()))(denoise, NOISE, KEYS)
    assert nfe.tolist() == [18] * 4


def test_a_sweep_reports_the_measured_nfe_and_replaces_a_stored_miscount(tmp_path):
    model, data = random_model({"network.architecture": Pointwise()}), pixels(8, 8, 8, 3)
    settings = {"sampler.steps": 6, "sampler.solver": TwoCalls()}
    # As the previous release stored it, under the key that it computed.
    config = edm.make_config(model.config, settings)
    facts = provenance(model, config) | {"precision": "auto"}
    facts = {key: facts[key] for key in ("model", *settings)}
    facts = [facts, ["pixels", "none", edm.read_dataset(data).fingerprint], [0, 8]]
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
    record = edm.evaluate(model, settings, data).record()
    assert record["evaluations"] == 12
    stored = record | {"version": 2, "key": key, "axes": {}, "images": 0, "evaluations": 6}
    (tmp_path / "results-0.jsonl").write_text(json.dumps(stored) + "\n")
    assert [row["evaluations"] for row in edm.sweep(model, settings, tmp_path, data=data).rows] == [12]
