import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import edm_jax as edm
from edm_jax import registry
from edm_jax.diffusion.noise import LogNormal, LogUniform, UniformLevel, UniformTime
from edm_jax.diffusion.objectives import inverse_variance_weight
from edm_jax.diffusion.parameterisations import iddpm_levels
from edm_jax.diffusion.schedules import VPSchedule
from edm_jax.models.building import initialised
from tests.helpers import normal, random_model


@given(st.floats(1e-3, 1e3), st.floats(0.05, 10))
def test_edm_gives_the_network_unit_variance_inputs_and_targets(sigma, sigma_data):
    c_skip, c_out, c_in, _ = map(float, edm.EDM(sigma_data).coefficients(jnp.float32(sigma)))
    assert c_in**2 * (sigma**2 + sigma_data**2) == pytest.approx(1, rel=1e-5)
    assert ((1 - c_skip) ** 2 * sigma_data**2 + c_skip**2 * sigma**2) / c_out**2 == pytest.approx(1, rel=1e-4)


def test_an_untrained_model_has_loss_one_at_every_sigma():
    model = initialised(random_model())
    clean, noise = 0.5 * normal(128, 8, 8, 3), normal(128, 8, 8, 3, seed=1)
    for sigma in np.geomspace(0.002, 80, 9):
        losses = edm.denoising_loss(model.denoiser(), model.parameterisation, clean, jnp.full(128, sigma), noise)
        assert losses.mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", registry.names("parameterisation"))
def test_the_loss_weighs_the_networks_own_error_equally(name):
    parameterisation, sigma = registry.lookup("parameterisation", name)(), jnp.array([0.05, 1.0, 50.0])
    clean = jnp.zeros((3, 4))

    def off_by_two(x, sigma):
        return clean + 2 * parameterisation.coefficients(sigma).c_out[:, None]

    np.testing.assert_allclose(edm.denoising_loss(off_by_two, parameterisation, clean, sigma, clean), 4, rtol=1e-5)


def test_the_older_weight_is_one_over_sigma_squared():
    sigma, ones = jnp.array([0.5, 4.0]), jnp.ones((2, 3))
    losses = edm.denoising_loss(lambda x, s: x, edm.EDM(), ones, sigma, ones, inverse_variance_weight)
    np.testing.assert_allclose(losses, 1)


def test_iddpm_has_the_published_levels_and_snaps_to_them():
    np.testing.assert_array_equal(iddpm_levels()[:10].round(), [20291, 642, 321, 214, 160, 128, 107, 92, 80, 71])
    np.testing.assert_array_equal(edm.IDDPM().snap(np.array([79.0, 1e-9])), iddpm_levels()[[8, 999]])
    np.testing.assert_array_equal(edm.IDDPM().coefficients(jnp.array([79.0, 1e-9])).c_noise, [991, 0])


def test_vp_keeps_small_sigmas_in_float32():
    t = np.geomspace(1e-5, 1, 20)
    sigma = jnp.float32(VPSchedule().sigma(t))
    np.testing.assert_allclose(edm.VP().coefficients(sigma).c_noise, 999 * t, rtol=1e-5)


@pytest.mark.parametrize(
    ("distribution", "to_uniform"),
    [
        (LogNormal(), lambda s: stats.norm.cdf(np.log(s), -1.2, 1.2)),
        (LogUniform(), lambda s: np.log(s / 0.02) / np.log(5000)),
        (UniformTime(), lambda s: (np.sqrt(0.01 + 39.8 * np.log1p(s**2)) - 0.1) / 19.9),
        (UniformLevel(iddpm_levels()), lambda s: np.searchsorted(iddpm_levels()[::-1], s) / 1000),
    ],
)
def test_training_sigmas_follow_their_distribution(distribution, to_uniform):
    sigmas = np.float64(distribution.quantile(jax.random.uniform(jax.random.key(0), 4000)))
    assert stats.kstest(to_uniform(sigmas), "uniform").pvalue > 0.01
