import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import edm_jax as edm
from tests.helpers import normal, relative_error

SOLVERS = [edm.Euler(), edm.Heun(), edm.Heun(0.5), edm.Heun(2 / 3), edm.DPMSolverPP(), edm.UniPC(), edm.IPNDM()]
GAUSSIAN = edm.GaussianMixtureDenoiser(np.zeros((1, 2)), 0.5)
MIXTURE = edm.GaussianMixtureDenoiser(np.array([[-1.0], [1.0]]), 0.2, np.array([0.25, 0.75]))


def exact(noise, sigma, sigma_max=80.0):
    """For Gaussian data, x keeps its direction and has the length √(σ² + std²)."""
    return sigma_max * noise * np.sqrt((sigma**2 + 0.25) / (sigma_max**2 + 0.25))


def transported(x, sigma, lower):
    """In one dimension, the ODE keeps each point at its quantile of the noisy mixture."""

    def quantile(x, sigma):
        return MIXTURE.weights @ stats.norm.cdf(x, MIXTURE.means[:, 0], np.hypot(sigma, MIXTURE.std))

    return optimize.brentq(lambda y: quantile(y, lower) - quantile(x, sigma), -10, 10, xtol=1e-14)


def counting(denoise, calls):
    def counted(x, sigma):
        jax.debug.callback(lambda s: calls.append(float(s)), sigma)
        return denoise(x, sigma)

    return counted


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_the_error_falls_at_the_declared_order(solver):
    # On a mixture: for one Gaussian, some solvers' leading errors vanish.
    noise, steps = np.array([[-1.5], [0.2], [1.0]]), [200, 400, 800]
    with jax.enable_x64():
        ends = [edm.sample(MIXTURE, noise, edm.karras_grid(n, 0.3), solver, trajectory=True)[-2] for n in steps]
    errors = [relative_error(end[:, 0], [transported(80 * z, 80, 0.3) for z in noise[:, 0]]) for end in ends]
    assert -np.polyfit(np.log(steps), np.log(errors), 1)[0] == pytest.approx(solver.order, abs=0.25)


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_few_steps_are_finite_and_cost_what_is_declared(solver, steps):
    calls = []
    x = edm.sample(counting(GAUSSIAN, calls), normal(3, 2), edm.karras_grid(steps), solver)
    assert np.isfinite(x).all()
    jax.effects_barrier()
    assert len(calls) == solver.evaluations(steps)


def test_a_hundred_heun_steps_are_199_evaluations_on_falling_sigmas():
    calls, grid = [], edm.karras_grid(100)
    edm.sample(counting(GAUSSIAN, calls), normal(3, 2), grid, edm.Heun())
    jax.effects_barrier()
    assert (np.diff(grid.sigmas) < 0).all()
    np.testing.assert_allclose(calls, np.repeat(grid.sigmas[:-1], 2)[1:], rtol=1e-6)


@pytest.mark.parametrize("make_grid", [edm.karras_grid, edm.vp_grid, edm.ve_grid, edm.iddpm_grid])
@pytest.mark.parametrize("schedule", ["linear", "ve", "vp"])
@pytest.mark.parametrize("scaling", ["none", "vp"])
def test_every_grid_schedule_and_scaling_solves_the_same_ode(make_grid, schedule, scaling):
    noise, grid = normal(3, 2), make_grid(1000, schedule=schedule, scaling=scaling)
    assert relative_error(edm.sample(GAUSSIAN, noise, grid, edm.Heun()), exact(noise, 0, grid.sigmas[0])) < 0.01


@pytest.mark.parametrize("solver", SOLVERS[:2] + SOLVERS[4:], ids=repr)
def test_more_steps_than_levels_gives_no_empty_step(solver):
    grid = edm.karras_grid(3000, parameterisation=edm.IDDPM())
    assert len(grid) <= 1000 and (np.diff(grid.sigmas) < 0).all()
    noise = normal(3, 2)
    assert relative_error(edm.sample(GAUSSIAN, noise, grid, solver), exact(noise, 0, grid.sigmas[0])) < 0.02


@pytest.mark.parametrize(
    ("solver", "options"),
    [
        (edm.Heun(), {"churn": edm.Churn(40)}),
        (edm.Heun(), {"churn": edm.Churn(20, 0.05, 5), "schedule": "vp", "scaling": "vp"}),
        (edm.Heun(), {"restart": edm.Restart(3, 0.06, 2)}),
        (edm.UniPC(), {"restart": edm.Restart(3, 0.06, 2)}),
    ],
)
def test_stochastic_samples_have_the_mixtures_weights_and_spread(solver, options):
    noise = normal(20_000, 1)
    x = np.ravel(edm.sample(MIXTURE, noise, edm.karras_grid(128, **options), solver, key=jax.random.key(1)))
    assert np.mean(x > 0) == pytest.approx(0.75, abs=0.012)
    for side, mean in ((x[x < 0], -1), (x[x > 0], 1)):
        assert (side.mean(), side.std()) == pytest.approx((mean, 0.2), abs=0.008)
    assert np.corrcoef(x, np.ravel(edm.sample(MIXTURE, noise, edm.karras_grid(128))))[0, 1] < 0.6


def test_new_grid_values_do_not_recompile():
    traces = []

    def denoise(x, sigma):
        traces.append(1)
        return GAUSSIAN(x, sigma)

    first = edm.sample(denoise, normal(3, 2), edm.karras_grid(5), edm.Heun())
    second = edm.sample(denoise, normal(3, 2), edm.ve_grid(5, sigma_max=20.0), edm.Heun(0.5))
    assert len(traces) == 1 and not np.allclose(first, second)


def test_sampling_can_be_differentiated():
    slope = jax.grad(lambda noise: edm.sample(GAUSSIAN, noise, edm.karras_grid(100)).sum())(jnp.ones((1, 2)))
    np.testing.assert_allclose(slope, 0.5, rtol=0.01)


def test_rk45_reaches_its_tolerance_and_counts_its_evaluations():
    noise, counts = normal(3, 2), []
    for tolerance in (1e-2, 1e-5):
        calls = []
        x, evaluations = edm.sample_adaptive(counting(GAUSSIAN, calls), noise, tolerance=tolerance)
        jax.effects_barrier()
        assert relative_error(x, exact(noise, 0)) < 20 * tolerance
        assert evaluations == len(calls)
        counts.append(evaluations)
    assert counts[0] < counts[1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: edm.karras_grid(0), "at least 1 step"),
        (lambda: edm.karras_grid(5, sigma_min=0.0), "positive"),
        (lambda: edm.karras_grid(5, 200.0, 300.0, parameterisation=edm.VE()), "model supports"),
        (lambda: edm.vp_grid(5, sigma_min=1.0, sigma_max=2.0), "No VP schedule"),
        (lambda: edm.karras_grid(3, restart=edm.Restart(1)), "two levels"),
        (lambda: edm.sample(GAUSSIAN, normal(1, 2), edm.karras_grid(5, churn=edm.Churn(1))), "key="),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(edm.UserError, match=message):
        mistake()
