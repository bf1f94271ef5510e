import jax
import numpy as np
import pytest
from scipy import stats

import edm_jax as edm
from tests.helpers import normal, relative_error

MIXTURE = edm.GaussianMixtureDenoiser(normal(3, 6), 0.3)


@pytest.mark.parametrize("solver", [edm.Euler(), edm.Heun(), edm.DPMSolverPP(), edm.UniPC(), edm.IPNDM()], ids=repr)
def test_the_round_trip_error_falls_from_16_to_64_steps(solver):
    x = MIXTURE.means + 0.3 * normal(3, 6, seed=1)
    grids = [edm.karras_grid(16), edm.karras_grid(64)]
    coarse, fine = (
        relative_error(edm.sample(MIXTURE, edm.encode(MIXTURE, x, grid, solver), grid, solver), x) for grid in grids
    )
    assert fine < coarse / 3 and fine < 0.1


@pytest.mark.parametrize("std", [0.05, 0.5, 2.0])
def test_the_likelihood_of_a_gaussian_is_within_one_percent(std):
    x = 0.1 + std * normal(4, 8, 8, 3)
    denoise = edm.GaussianMixtureDenoiser(np.full((1, 8, 8, 3), 0.1), std)
    estimate = edm.log_likelihood(denoise, x, edm.karras_grid(128), key=jax.random.key(0))
    np.testing.assert_allclose(estimate, stats.norm.logpdf(x, 0.1, std).sum(axis=(1, 2, 3)), rtol=0.01)


def test_the_likelihood_of_a_mixture_is_unbiased():
    point = MIXTURE.means[:1] + 0.3 * normal(1, 6, seed=1)
    expected = np.log(np.mean([stats.norm.pdf(point, mean, 0.3).prod() for mean in MIXTURE.means]))
    estimates = edm.log_likelihood(
        MIXTURE, point.repeat(4000, 0), edm.karras_grid(200, sigma_max=500.0), key=jax.random.key(0)
    )
    assert float(estimates.mean()) == pytest.approx(expected, abs=0.05)
