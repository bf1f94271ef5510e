"""Denoisers in closed form, usable wherever a trained one is (EDM, Appendix B.3)."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from edm_jax.diffusion.denoise import per_example
from edm_jax.diffusion.node import Node

# Points compared at once. Memory is batch × this, whatever the size of the data set.
_CHUNK = 1024

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.jit
def _posterior_mean(x: Array, points: Array, log_prior: Array, variance: Array) -> Array:
    """Σ_i softmax_i(log_prior_i − ‖x − y_i‖² / 2 variance) y_i, as a running softmax over chunks."""
    flat = x.reshape(len(x), -1)
    points = points.reshape(len(points), -1)
    variance = per_example(variance, flat)
    size = min(_CHUNK, len(points))

    def absorb(carry: tuple[Array, Array, Array], start: Array) -> tuple[tuple[Array, ...], None]:
        peak, total, weighted = carry
        # The last chunk slides back to stay in bounds; the points it sees again are masked.
        first = jnp.minimum(start, len(points) - size)
        chunk = lax.dynamic_slice_in_dim(points, first, size).astype(x.dtype)
        # ‖x‖² is the same for every point, and drops out of the softmax.
        closeness = _matmul(flat, chunk.T) - jnp.sum(chunk**2, axis=1) / 2
        closeness += variance * lax.dynamic_slice_in_dim(log_prior, first, size).astype(x.dtype)
        closeness = jnp.where(first + jnp.arange(size) >= start, closeness, -jnp.inf)
        # The peak comes off before the division: at σ = 0.002 the quotients are near 1e8, where
        # one rounding would overflow the exponential.
        new_peak = jnp.maximum(peak, closeness.max(axis=1, keepdims=True))
        weights, fade = (jnp.exp((c - new_peak) / variance) for c in (closeness, peak))
        total = fade * total + weights.sum(axis=1, keepdims=True)
        return (new_peak, total, fade * weighted + _matmul(weights, chunk)), None

    zeros = jnp.zeros((len(x), 1), x.dtype)
    empty = (zeros + jnp.finfo(x.dtype).min, zeros, jnp.zeros_like(flat))
    (_, total, weighted), _ = lax.scan(absorb, empty, jnp.arange(0, len(points), size))  # type: ignore[arg-type]
    return (weighted / total).reshape(x.shape)


class GaussianMixtureDenoiser(Node):
    """The exact denoiser of Σ_i w_i N(μ_i, std² I). `means` has one row per component.

    D(x; σ) = μ̄ + std² / (std² + σ²) (x − μ̄), where μ̄ is the posterior mean of μ given x.
    """

    means: ArrayLike
    std: ArrayLike
    weights: ArrayLike | None = None

    def __call__(self, x: Array, sigma: ArrayLike) -> Array:
        x, means = jnp.asarray(x), jnp.asarray(self.means)
        log_prior = jnp.zeros(len(means)) if self.weights is None else jnp.log(jnp.asarray(self.weights))
        spread = per_example(self.std, x) ** 2
        variance = spread + per_example(sigma, x) ** 2
        centre = _posterior_mean(x, means, log_prior, variance)
        return centre + spread / variance * (x - centre)


class IdealDenoiser(Node):
    """The exact denoiser of a finite data set: Σ_i softmax_i(−‖x − y_i‖² / 2σ²) y_i  (Eq. 57)."""

    data: ArrayLike

    def __call__(self, x: Array, sigma: ArrayLike) -> Array:
        return GaussianMixtureDenoiser(self.data, 0.0)(x, sigma)
