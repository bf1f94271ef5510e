"""The ODE run from data to noise: inversion, and log-likelihood (Song et al. 2021, Appendix D.2)."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from edm_jax.diffusion.denoise import Denoise, as_pytree, prepared
from edm_jax.diffusion.node import Node
from edm_jax.sampling.grids import Grid, rising
from edm_jax.sampling.scan import example_keys, sample
from edm_jax.sampling.solvers import Solver

# The deviation of a Gaussian whose divergence is integrated exactly, leaving the solver only the difference.
_BASELINE = 0.5


def encode(denoise: Denoise, x: ArrayLike, grid: Grid, solver: Solver | None = None) -> Array:
    """The unit noise that `sample` turns into `x` on this grid, up to the solver's error."""
    return _encode(denoise, jnp.asarray(x), rising(grid), solver)


def _encode(denoise: Denoise, x: Array, upward: Grid, solver: Solver | None) -> Array:
    return sample(denoise, x / upward.sigmas[0], upward, solver) / upward.sigmas[-1]


class _WithDivergence(Node):
    """A denoiser of (x, ℓ), flattened, whose slope for ℓ is the divergence of the slope for x."""

    denoise: Denoise
    # ±1 for each element. Hutchinson's estimate of the trace of J is probe · J probe.
    probe: Array

    def __call__(self, state: Array, sigma: Array) -> Array:
        x, total = state[:, :-1].reshape(self.probe.shape), state[:, -1]
        denoised, pull_back = jax.vjp(lambda x: self.denoise(x, sigma), x)
        trace = (pull_back(self.probe)[0] * self.probe).reshape(len(x), -1).mean(axis=1)
        # Per element, dℓ/dσ = (1 − trace) / σ, less the same for the baseline.
        excess = _BASELINE**2 / (_BASELINE**2 + sigma**2) - trace
        return jnp.column_stack([denoised.reshape(len(x), -1), total - excess])

    def prepared_for(self, state: Array) -> "_WithDivergence":
        return self.replace(denoise=prepared(self.denoise, self.probe))


def log_likelihood(
    denoise: Denoise, x: ArrayLike, grid: Grid, solver: Solver | None = None, *, key: Array, mean: ArrayLike = 0.0
) -> Array:
    """ln p(x) for each example, in nats, under the model at the grid's lowest σ.

    The divergence is an unbiased estimate from one probe. `key` may be one key for each example.
    `mean` is that of the noise from which sampling starts.
    """
    x, upward = jnp.asarray(x), rising(grid)
    probe = jax.vmap(lambda key: jax.random.rademacher(key, x.shape[1:], x.dtype))(example_keys(key, len(x)))
    start = jnp.pad(x.reshape(len(x), -1), [(0, 0), (0, 1)])
    low, high = upward.sigmas[0], upward.sigmas[-1]
    end = high * _encode(_WithDivergence(as_pytree(denoise), probe), start, upward, solver)
    # The prior N(mean, σ_max² + baseline²) and the baseline's own divergence, whose normalisers combine.
    noise = end[:, :-1] - jnp.broadcast_to(mean, x.shape).reshape(len(x), -1)
    prior = -jnp.mean(noise**2, axis=1) / (2 * (high**2 + _BASELINE**2))
    return x[0].size * (prior - jnp.log(2 * math.pi * (low**2 + _BASELINE**2)) / 2 + end[:, -1])
