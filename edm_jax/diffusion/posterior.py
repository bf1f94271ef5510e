"""Denoising given observations, by moment matching (Rozet et al. 2024)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from edm_jax.diffusion.denoise import Denoise, per_example, prepared
from edm_jax.diffusion.node import Node

# The solver stops once this share of the residual is left.
_TOLERANCE = 0.003
# What the iterations without the network take the data's variance to be.
_PLAIN_VARIANCE = 0.25
# No variance in a believable C is more than this many times σ².
_LARGEST_GAIN = 100


class _Search(NamedTuple):
    """For each example: the estimate so far, what it leaves unexplained, and whether to go on."""

    estimate: Array
    residual: Array
    active: Array
    iteration: Array
    # Each iteration's move of the estimate, and its effect on the residual. The effects are orthonormal.
    moves: Array
    effects: Array


def _dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=-1, keepdims=True)


def _minimise_residual(
    respond: Callable[[Array], tuple[Array, Array]], estimate: Array, residual: Array, variance: Array, iterations: int
) -> tuple[Array, Array]:
    """Solves M v = residual by conjugate residuals, and returns (estimate + C Aᵀ v, what is left of the residual).

    `respond(v)` is (C Aᵀ v, M v), for one row an example. A learned C is neither symmetric nor positive, which makes
    conjugate gradients diverge. Here the residual cannot grow, and an example stops at a v for which no
    covariance would act as C does.
    """
    enough = _TOLERANCE**2 * _dot(residual, residual)

    def iterate(search: _Search) -> _Search:
        move, effect = respond(search.residual)
        # A covariance whose largest variance is λ has v · M v ≥ ‖C Aᵀ v‖² / λ.
        active = search.active & (_dot(search.residual, effect) * _LARGEST_GAIN * variance > _dot(move, move))
        overlaps = _dot(search.effects, effect)
        move, effect = move - jnp.sum(overlaps * search.moves, 0), effect - jnp.sum(overlaps * search.effects, 0)
        length = jnp.sqrt(_dot(effect, effect))
        move, effect = (jnp.where(active & (length > 0), part / length, 0) for part in (move, effect))
        amount, index = _dot(search.residual, effect), search.iteration
        residual = search.residual - amount * effect
        return _Search(
            estimate=search.estimate + amount * move,
            residual=residual,
            active=active & (_dot(residual, residual) > enough),
            iteration=index + 1,
            moves=search.moves.at[index].set(move),
            effects=search.effects.at[index].set(effect),
        )

    def goes_on(search: _Search) -> Array:
        return (search.iteration < iterations) & search.active.any()

    moves, effects = (jnp.zeros((iterations, *like.shape), like.dtype) for like in (estimate, residual))
    start = _Search(estimate, residual, enough > 0, jnp.array(0), moves, effects)
    end = lax.while_loop(goes_on, iterate, start)
    return end.estimate, end.residual


class PosteriorDenoiser(Node):
    """E[y | x, o] for observations o = A(y) + noise, from a denoiser that knows nothing of them.

    Given x, y is taken to be Gaussian, with mean x̂ = D(x; σ) and covariance C = σ² ∂D/∂x. With A linearised at x̂
    and Σ the covariance of the noise,

        E[y | x, o] = x̂ + C Aᵀ v,  where  (Σ + A C Aᵀ) v = o − A(x̂).

    That is exact for Gaussian data and a linear A. Each iteration of the solve is one backward pass of D.
    """

    denoise: Denoise
    # A: from a batch of samples to a batch of observations.
    operator: Callable[[Array], Array] = struct.field(pytree_node=False)
    # o, which is NaN wherever nothing was observed, and the deviation of its noise.
    observed: ArrayLike
    noise: ArrayLike = 0.0
    # The unit in which each observation enters the solve, which is quickest when they are of one size.
    scale: ArrayLike = 1.0
    iterations: int = struct.field(pytree_node=False, default=1)
    # Whether y lies in [−1, 1], as pixels do.
    clipped: bool = struct.field(pytree_node=False, default=False)
    # Iterations after the others, which need the operator and not the network.
    plain_iterations: int = struct.field(pytree_node=False, default=16)

    def _clip(self, y: Array) -> Array:
        return jnp.clip(y, -1, 1) if self.clipped else y

    def __call__(self, x: Array, sigma: Any) -> Array:
        def rows(values: Array) -> Array:
            return values.reshape(len(x), -1)

        def misfit(y: Array) -> Array:
            difference = self.operator(y.reshape(x.shape)) - jnp.nan_to_num(self.observed)
            return rows(jnp.where(jnp.isnan(self.observed), 0, difference / self.scale))

        estimate, pull_back = jax.vjp(lambda x: rows(self._clip(self.denoise(x, sigma))), x)
        # From the backward pass, which unlike the forward one exists for layers with gradients of their own.
        error, transposed = jax.vjp(misfit, estimate)
        observe = jax.linear_transpose(lambda v: transposed(v)[0], error)
        noise = rows(jnp.broadcast_to(jnp.asarray(self.noise) / self.scale, (len(x), *jnp.shape(self.observed)[1:])))
        variance = per_example(sigma, estimate) ** 2

        def response(covariance: Callable[[Array], Array]) -> Callable[[Array], tuple[Array, Array]]:
            def respond(v: Array) -> tuple[Array, Array]:
                move = covariance(*transposed(v))
                return move, observe(move)[0] + noise**2 * v

            return respond

        learned = response(lambda direction: variance * rows(*pull_back(direction)))
        estimate, residual = _minimise_residual(learned, estimate, -error, variance, self.iterations)
        # What is left is explained with the covariance of white data, so that exact observations are met.
        plain = response(lambda direction: direction / (1 / variance + 1 / _PLAIN_VARIANCE))
        estimate, _ = _minimise_residual(plain, estimate, residual, variance, self.plain_iterations)
        return self._clip(estimate).reshape(x.shape)

    def prepared_for(self, x: Array) -> "PosteriorDenoiser":
        return self.replace(denoise=prepared(self.denoise, x))
