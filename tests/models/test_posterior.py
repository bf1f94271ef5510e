"""Ensembles of an exact Gaussian model, under default settings, against the closed form."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import edm_jax as edm
from tests.gaussian import Fields
from tests.helpers import normal

FIELDS = Fields()
TRUTH = FIELDS.draw(1, seed=1)[0]
STATIONS = np.random.default_rng(2).choice(256, 10, replace=False)
AT_STATIONS, ELSEWHERE = np.eye(256)[STATIONS], ~np.isin(np.arange(256), STATIONS)
SEEDS = range(1024)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return FIELDS.model(tmp_path_factory.mktemp("exact"))


def at_stations(y):
    return y[:, STATIONS // 16, STATIONS % 16, 0]


def assert_ensemble(samples, mean, spread, cells=slice(None)):
    """1,024 members alone put the mean off by 0.03 of the spread."""
    samples, mean, spread = np.float64(samples).reshape(len(samples), -1)[:, cells], mean[cells], spread[cells]
    assert np.sqrt(np.mean(((samples.mean(axis=0) - mean) / spread) ** 2)) < 0.1
    np.testing.assert_allclose(samples.std(axis=0), spread, rtol=0.1)


def test_fields_that_share_a_strong_pattern_are_sampled_without_bias(exact):
    assert_ensemble(edm.generate(exact, range(4096)), FIELDS.mean, np.sqrt(np.diag(FIELDS.covariance)))


@pytest.mark.slow
def test_a_field_is_filled_from_four_percent_of_its_cells(exact):
    mask = ELSEWHERE.reshape(16, 16, 1)
    filled = edm.inpaint(exact, np.ma.masked_array(TRUTH, mask), mask, seeds=SEEDS)
    assert (filled[:, ~mask] == TRUTH[~mask]).all()
    assert_ensemble(filled, *FIELDS.posterior(AT_STATIONS, TRUTH.ravel()[STATIONS], 0), ELSEWHERE)


@pytest.mark.parametrize("noise", [0.0, 0.5, np.linspace(0.05, 2, 10)], ids=["exact", "noisy", "unequal"])
@pytest.mark.slow
def test_observations_with_and_without_noise(exact, noise):
    observed = TRUTH.ravel()[STATIONS] + noise * normal(10)
    samples = edm.posterior(exact, observed, at_stations, noise, seeds=SEEDS)
    assert_ensemble(samples, *FIELDS.posterior(AT_STATIONS, observed, noise), ELSEWHERE | np.any(noise))


@pytest.mark.slow
def test_an_operator_for_one_sample_with_very_different_units_and_a_missing_reading(exact):
    matrix = np.vstack([AT_STATIONS[:4], 1e4 * np.ones((1, 256)), 1e-4 * (AT_STATIONS[4:6] - AT_STATIONS[6:8])])
    observed = matrix @ TRUTH.ravel()
    observed[0] = np.nan
    samples = edm.posterior(exact, observed, lambda y: jnp.float32(matrix) @ y.ravel(), seeds=SEEDS)
    assert_ensemble(samples, *FIELDS.posterior(matrix[1:], observed[1:], 0), ELSEWHERE)


@pytest.mark.slow
def test_a_nonlinear_operator(exact):
    """Radiance, as T⁴, says what the temperature does."""
    samples = edm.posterior(
        exact, at_stations(TRUTH[None] / 280)[0] ** 4, lambda y: at_stations(y / 280) ** 4, seeds=SEEDS
    )
    assert_ensemble(samples, *FIELDS.posterior(AT_STATIONS, TRUTH.ravel()[STATIONS], 0), ELSEWHERE)


@pytest.mark.slow
def test_upscaling_with_an_unconditional_model(exact):
    blocks = np.kron(*[np.repeat(np.eye(4), 4, axis=1) / 4] * 2)
    small = blocks @ TRUTH.ravel()
    samples = edm.upscale(exact, small.reshape(4, 4), seeds=SEEDS)
    np.testing.assert_allclose(samples.reshape(-1, 256) @ blocks.T - small, 0, atol=1e-3)
    assert_ensemble(samples, *FIELDS.posterior(blocks, small, 0))


@pytest.mark.slow
def test_several_sets_share_the_seeds_and_a_sample_does_not_depend_on_its_batch(exact):
    sets = at_stations(FIELDS.draw(2, seed=3))
    both = edm.posterior(exact, sets, at_stations, seeds=range(4))
    np.testing.assert_allclose(at_stations(both), np.repeat(sets, 2, axis=0), atol=1e-3)
    np.testing.assert_allclose(edm.posterior(exact, sets[1], at_stations, seeds=[3])[0], both[3], atol=0.02)


def test_likelihood_and_inversion_start_where_sampling_does(exact):
    fields = FIELDS.draw(64, seed=4)
    density = stats.multivariate_normal(FIELDS.mean, FIELDS.covariance).logpdf(fields.reshape(64, -1))
    bits = edm.bits_per_dim(exact, fields, sigma_min=1e-4, steps=128)
    assert bits.mean() == pytest.approx(-density.mean() / 256 / np.log(2), abs=0.03)
    noise = edm.invert(exact, fields, sigma_min=1e-4, steps=64)
    # Along the pattern, unit noise has the mean 0 ± 1/8. Around 0, it would have 0.8.
    pattern = FIELDS.mean - FIELDS.mean.mean()
    assert abs(noise.mean(axis=0).ravel() @ pattern) / np.linalg.norm(pattern) < 0.4
    np.testing.assert_allclose(edm.generate(exact, noise=noise, sigma_min=1e-4, steps=64), fields, atol=0.05)


def test_a_jacobian_that_is_not_positive_cannot_throw_the_estimate_away():
    """Conjugate gradients would divide by nearly nothing."""
    turn = np.float32([[1e-6, 1], [-1, 1e-6]])
    given = edm.PosteriorDenoiser(lambda x, sigma: x @ turn, lambda y: y[:, :1], np.float32([[0.3]]), iterations=8)
    np.testing.assert_allclose(given(np.zeros((1, 2), np.float32), 1.0), [[0.3, 0]], atol=1)


@pytest.mark.parametrize(
    ("observed", "operator", "noise", "message"),
    [
        (np.ones(9), at_stations, 0, r"shape \(9,\). On a batch it gives \(10,\)"),
        (np.ones(10), lambda y: np.asarray(y)[0, :10, 0], 0, "must be a JAX function"),
        (np.full(10, np.nan), at_stations, 0, "not all missing"),
        (np.ones(10), at_stations, -1, "not negative"),
        (np.ones(10), at_stations, np.ones(3), "fit the observations' shape"),
        (np.ones(10), lambda y: jnp.round(at_stations(y)), 0, "gradient is zero"),
    ],
)
def test_mistakes_are_named(exact, observed, operator, noise, message):
    with pytest.raises(edm.UserError, match=message):
        edm.posterior(exact, observed, operator, noise)
