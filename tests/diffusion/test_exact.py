import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import edm_jax as edm
from tests.helpers import normal, relative_error


@pytest.mark.parametrize("points", [3, 1024, 2500])
def test_the_ideal_denoiser_is_the_softmax_average(points):
    data, x, sigma = normal(points, 2, 3), normal(4, 2, 3, seed=1), np.float32([0.1, 0.5, 2, 80])
    distances = ((x[:, None] - data) ** 2).sum((2, 3)).astype(np.float64)
    expected = np.tensordot(softmax(-distances / (2 * sigma[:, None] ** 2), axis=1), data, 1)
    assert relative_error(edm.IdealDenoiser(data)(x, sigma), expected) < 1e-4


def test_the_ideal_denoiser_returns_the_nearest_image_at_the_lowest_sigma():
    data = normal(1500, 32, 32, 3)
    denoised = edm.IdealDenoiser(data)(data[[7, 1499]] + 0.002 * normal(2, 32, 32, 3, seed=1), 0.002)
    np.testing.assert_allclose(denoised, data[[7, 1499]], atol=1e-6)


def test_the_ideal_denoiser_takes_all_of_cifar_in_bounded_memory_and_full_precision():
    denoise = edm.IdealDenoiser(jax.ShapeDtypeStruct((50_000, 32, 32, 3), jnp.float32))
    traced = jax.jit(lambda d, x: d(x, 1.0)).trace(denoise, jnp.zeros((64, 32, 32, 3)))
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < 64 * 2**20
    products = [line for line in traced.lower().as_text().splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_the_mixture_denoiser_follows_the_score():
    means, weights, std, sigma = normal(3, 2), np.array([0.2, 0.3, 0.5]), 0.3, 0.7

    def log_density(x):
        return jax.nn.logsumexp(-((x - means) ** 2).sum(1) / (2 * (std**2 + sigma**2)), b=weights)

    x = normal(5, 2, seed=1)
    expected = x + sigma**2 * jax.vmap(jax.grad(log_density))(x)
    assert relative_error(edm.GaussianMixtureDenoiser(means, std, weights)(x, sigma), expected) < 1e-5
