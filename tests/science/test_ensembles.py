import csv
import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import edm_jax as edm
from edm_jax.data.codecs import Standardised
from edm_jax.data.conditions import Vector
from edm_jax.data.form import Form
from edm_jax.data.space import DataSpace
from edm_jax.evaluation.ensembles import EnsembleSums
from edm_jax.evaluation.spectra import Rings
from tests.helpers import normal


def scores_of(members, truth, form=None):
    sums = EnsembleSums(form or Form(truth.shape[1:]))
    for case in zip(members, truth, strict=True):
        sums.add(*case)
    return list(sums.result().values())


@pytest.mark.parametrize("members", [2, 9])
def test_gaussian_ensembles_get_their_closed_forms_in_each_channels_units(members):
    scales, spreads = np.array([3, 1e-3]), np.array([1, 0.5])
    truth, drawn = 280 + normal(40, 32, 32, 2) * scales, 280 + normal(40, members, 32, 32, 2, seed=1) * scales * spreads
    right, narrow = scores_of(drawn, truth)
    assert right["crps"] == pytest.approx(3 / np.pi**0.5, rel=0.015)
    assert narrow["crps"] == pytest.approx(1e-3 * (2.5**0.5 - 0.5) / np.pi**0.5, rel=0.015)
    assert right["spread_over_skill"] == pytest.approx(1, abs=0.015)
    assert narrow["spread_over_skill"] == pytest.approx(((members + 1) / (4 * members + 1)) ** 0.5, abs=0.015)
    assert right["ranks"] == pytest.approx([1 / (members + 1)] * (members + 1), abs=0.006)
    below = stats.norm.cdf(stats.norm.ppf(np.linspace(0, 1, 2001)[1::2]) / 0.5)
    assert narrow["ranks"] == pytest.approx(
        stats.binom.pmf(np.c_[: members + 1], members, below).mean(axis=1), abs=0.006
    )
    assert right["true_power"][3:] == pytest.approx([9] * len(right["power"][3:]), rel=0.15)
    assert narrow["power"][3:] == pytest.approx([0.25e-6] * len(right["power"][3:]), rel=0.15)


@settings(max_examples=15)
@given(st.integers(2, 6), st.integers(0, 99))
def test_scores_equal_their_definitions_with_ties_gaps_and_latitudes(m, seed):
    import xarray as xr

    drawn, truth = normal(3, m, 4, 5, 1, seed=seed).round(), normal(3, 4, 5, 1, seed=seed + 1).round()
    grid = xr.DataArray(truth[..., 0], {"lat": [0, 30, 60, 80]}, ("time", "lat", "lon"))
    form = edm.read_dataset(grid).space
    truth[0, 1], drawn[1, 0, :, 2] = np.nan, np.nan
    [scores] = scores_of(drawn, truth, form)
    weights = np.cos(np.radians([0, 30, 60, 80]))[:, None, None] * ~np.isnan(truth + drawn.sum(axis=1))

    def mean(values):
        return np.average(np.nan_to_num(values), weights=weights)

    pairs = np.abs(drawn[:, None] - drawn[:, :, None]).sum(axis=(1, 2)) / (2 * m * (m - 1))
    assert scores["crps"] == pytest.approx(mean(np.abs(drawn - truth[:, None]).mean(axis=1) - pairs))
    ratio = (m + 1) / m * mean(drawn.var(axis=1, ddof=1)) / mean((drawn.mean(axis=1) - truth) ** 2)
    assert scores["spread_over_skill"] == pytest.approx(ratio**0.5)
    low, high = (drawn < truth[:, None]).sum(axis=1), (drawn <= truth[:, None]).sum(axis=1)
    assert scores["ranks"] == pytest.approx([mean(((low <= r) & (r <= high)) / (high - low + 1)) for r in range(m + 1)])


@pytest.mark.parametrize("size", [(64,), (16, 64), (8, 8, 64)])
def test_a_wave_has_all_its_power_at_its_wavenumber(size):
    wave = 5 + np.broadcast_to(np.sin(2 * np.pi * 3 * np.arange(64) / 64), size)[None, ..., None]
    rings = Rings(size, tuple(range(len(size))))
    [power] = rings.power(wave, np.ones((*size, 1), bool))
    assert rings.wavenumbers[power > 1e-12] == pytest.approx([3 / 64])


@pytest.mark.parity
def test_crps_equals_a_public_librarys():
    import scoringrules

    drawn, truth = np.exp(normal(20, 7, 30, 1)).astype(float), np.exp(normal(20, 30, 1, seed=1)).astype(float)
    expected = scoringrules.crps_ensemble(truth, drawn, m_axis=1, estimator="fair", backend="numpy").mean()
    assert edm.score_ensembles(drawn, truth).value == pytest.approx(expected, rel=1e-12)


class Conditional(nn.Module):
    """With EDM's coefficients, the denoiser of N(c, 0.1²) or, with no c, of N(0, 0.1² + 0.5²)."""

    def __call__(self, x, c_noise, condition):
        sigma, (mean, is_given) = jnp.exp(4 * c_noise)[:, None], jnp.split(condition, 2, axis=1)
        variance, length = 0.26 - 0.25 * is_given, jnp.hypot(sigma, 0.5)
        denoised = mean + variance / (variance + sigma**2) * (x * length - mean)
        return (denoised * length - 0.25 * x) / (0.5 * sigma)


def exact_model():
    """y is 280 + 20 c ± 2."""
    vector = Vector((1,), Standardised.of_signals(1), has_null=True)
    space = DataSpace((1,), Standardised((280.0,), (10.0,)), condition=vector)
    config = edm.make_config({"evaluate.samples": 8000, "sampler.steps": 32})
    return edm.Model(Conditional(), {"params": {}}, edm.EDM(), space, config)


def test_a_model_is_scored_on_held_out_pairs_and_a_sweep_ranks_by_crps(tmp_path):
    c = 0.5 * normal(500)
    model, held_out = exact_model(), {"images": 280 + 20 * c[:, None] + 2 * normal(500, 1, seed=1), "conditions": c}
    score = edm.evaluate(model, data=held_out)
    assert (score.metric, score.samples) == ("CRPS", 8000) and set(score.pictures) == {"ranks"}
    assert score.value == pytest.approx(2 / np.pi**0.5, rel=0.06)
    assert score.metrics["spread_over_skill"] == pytest.approx(1, abs=0.06)

    result = edm.sweep(model, {"sweep.steps": [4, 32]}, tmp_path, data=held_out)
    assert result.best["steps"] == 32 and result.best["mean"] == score.value
    assert [float(row["spread_over_skill"]) for row in csv.DictReader((tmp_path / "results.csv").open())][
        1
    ] == pytest.approx(score.metrics["spread_over_skill"])
    with pytest.raises(edm.UserError, match="against held-out examples"):
        edm.evaluate(model)


def test_a_vector_guides_against_its_absence():
    model, x, sigma = exact_model(), normal(4, 1), np.float32(0.3)
    conditional, plain = 0.4 + 0.01 / 0.1 * (x - 0.4), 0.26 / 0.35 * x
    one_step = edm.FixedSampler(edm.grid_from_levels([sigma]), edm.Euler())
    guided = edm.generate(model, condition=0.4, noise=x / sigma, sampler=one_step, guidance=3, start="zero")
    np.testing.assert_allclose(guided, 280 + 20 * (3 * conditional - 2 * plain), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: edm.generate(m, condition=np.zeros((3, 2))), r"shape \(2,\), and the model needs \(1,\)"),
        (lambda m: edm.generate(m, condition=[1, np.nan]), "example 1 of the condition has nan"),
        (lambda m: edm.generate(m, [0], condition=1, members=2), "either seeds, or members"),
        (lambda m: edm.generate(m, condition=1, size=(4,)), "0 spatial axes"),
        (lambda m: edm.score_ensembles(normal(3, 1, 4), normal(3, 4)), "at least 2 members"),
        (lambda m: edm.score_ensembles(normal(3, 2, 4), normal(3, 4), m), r"and the model \(1,\)"),
        (lambda m: edm.generate(dataclasses.replace(m, space=DataSpace((1,))), guidance=2), "needs a guide"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(edm.UserError, match=message):
        call(exact_model())
