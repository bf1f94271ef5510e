"""v, x0 and flow matching: what each network predicts, and that it learns a mixture which every solver then draws."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import edm_jax as edm
from edm_jax import registry
from edm_jax.diffusion.parameterisations import ddpm_levels
from tests.helpers import normal

MEANS, WEIGHTS, DEVIATION = np.array([[-2.0, 0.0], [2.0, 1.0], [0.0, -3.0]]), np.array([0.2, 0.5, 0.3]), 0.3


def test_each_takes_its_published_input_and_target():
    y, n, sigma = normal(5), normal(5, seed=1), np.float32([0.01, 0.3, 1, 7, 80])
    alpha, t = 1 / np.sqrt(1 + sigma**2), sigma / (1 + sigma)
    cases = [
        (edm.V(), alpha * y + alpha * sigma * n, alpha * n - alpha * sigma * y),
        (edm.X0(), alpha * y + alpha * sigma * n, y),
        (edm.Flow(), (1 - t) * y + t * n, n - y),
    ]
    for parameterisation, seen, target in cases:
        c_skip, c_out, c_in, _ = parameterisation.coefficients(jnp.asarray(sigma))
        np.testing.assert_allclose(c_in * (y + sigma * n), seen, atol=1e-5)
        np.testing.assert_allclose(c_skip * (y + sigma * n) + c_out * target, y, atol=1e-5)
    np.testing.assert_allclose(edm.Flow().coefficients(jnp.asarray(sigma)).c_noise, t, rtol=1e-6)
    levels = ddpm_levels(np.linspace(1e-4, 0.02, 1000))
    np.testing.assert_allclose(edm.V(levels).coefficients(jnp.asarray(levels[[0, 500]])).c_noise, [0, 500], atol=0.01)


def test_min_snr_caps_the_signal_to_noise_ratio():
    np.testing.assert_allclose(edm.MinSNR()(edm.EDM(), jnp.array([0.01, 0.5, 2.0])), [5, 4, 0.25])


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, x, c_noise):
        h = jnp.column_stack([x.reshape(len(x), -1), c_noise])
        for _ in range(3):
            h = nn.silu(nn.Dense(64)(4 * h if h.shape[1] == 3 else h))
        return nn.Dense(2)(h).reshape(x.shape)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "images"), [("v", 600_000), ("x0", 2_000_000), ("flow", 600_000)])
@pytest.mark.heavy
def test_it_recovers_a_gaussian_mixture_with_every_solver(name, images, tmp_path):
    """x0 takes longer, as its plain error gives little weight to low σ."""
    rng = np.random.default_rng(0)
    data = MEANS[rng.choice(3, 8000, p=WEIGHTS)] + DEVIATION * rng.standard_normal((8000, 2))
    train = {"images": images, "batch": 256, "micro_batch": 256, "learning_rate": 0.005, "rampup": 10_000}
    settings = {"train": train | {"cooldown": 0.7, "dropout": 0, "preview_images": 0}, "data.axes": "nhwc"}
    settings["diffusion.parameterisation"] = name
    model = edm.train(settings, tmp_path, data=np.float32(data[:, None, None]), backbone=Perceptron())

    def draw(count, solver, steps=32):
        options = {} if solver == "rk45" else {"steps": steps, "batch": 2000}
        return edm.generate(model, range(count), solver=solver, **options).reshape(count, 2)

    # It takes one sample at a time, so it only has to give some of those that another solver gives.
    assert np.median(np.abs(draw(100, "rk45") - draw(4000, "unipc")[:100])) < 0.1 * DEVIATION
    for solver in registry.names("solver"):
        points = draw(4000, solver, 128 if solver == "euler" else 32)
        modes = np.linalg.norm(points[:, None] - MEANS, axis=2).argmin(axis=1)
        np.testing.assert_allclose(np.bincount(modes) / 4000, WEIGHTS, atol=0.04, err_msg=solver)
        for mode, mean in enumerate(MEANS):
            np.testing.assert_allclose(points[modes == mode].mean(axis=0), mean, atol=0.08, err_msg=solver)
            np.testing.assert_allclose(points[modes == mode].std(axis=0), DEVIATION, rtol=0.2, err_msg=solver)
