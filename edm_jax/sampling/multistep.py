"""Solvers that reuse earlier denoiser outputs, at one evaluation a step.

They integrate the ODE in its own variables, x / s against σ, so the schedule and the scaling do
not change their result. Added noise starts a new trajectory, on which they start again at order 1.
"""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from edm_jax.errors import UserError
from edm_jax.sampling.solvers import Solver, Step


class MultistepSolver(Solver):
    @abc.abstractmethod
    def advance(self, step: Step, x: Array, denoised: Array, state: Any) -> tuple[Array, Any]:
        """`step` for unscaled x, given D(x; σ)."""

    def step(self, step: Step, x: Array, state: Any) -> tuple[Array, Any]:
        x = x / step.scale(step.sigma)
        x, state = self.advance(step, x, step.denoise(x, step.sigma), state)
        return x * step.scale(step.sigma_next), state


def _combine(weights: Array, stack: Array) -> Array:
    """Σ_i weights[i] stack[i]."""
    return jnp.tensordot(weights.astype(stack.dtype), stack, 1, precision=lax.Precision.HIGHEST)


class _Past(NamedTuple):
    """An earlier evaluation."""

    sigma: Array
    denoised: Array

    @classmethod
    def none(cls, x: Array) -> "_Past":
        return cls(jnp.ones((), x.dtype), jnp.zeros_like(x))


def _log_step(sigma: Array, sigma_next: Array, valid: Array) -> Array:
    """h = ln(σ / σ_next), or a harmless 1 where it does not exist."""
    return jnp.log(jnp.where(valid, sigma, jnp.e) / jnp.where(valid, sigma_next, 1))


def _extrapolated_step(step: Step, x: Array, denoised: Array, past: _Past) -> Array:
    """The exact step for a constant D, with D extrapolated to the step's middle in ln σ."""
    valid = (step.history > 0) & (step.sigma_next > 0)
    reach = _log_step(step.sigma, step.sigma_next, valid) / _log_step(past.sigma, step.sigma, valid)
    middle = denoised + jnp.where(valid, reach / 2, 0) * (denoised - past.denoised)
    return middle + step.sigma_next / step.sigma * (x - middle)


class DPMSolverPP(MultistepSolver):
    """DPM-Solver++ 2M (Lu et al. 2022)."""

    order: ClassVar[int] = 2

    def init(self, x: Array) -> _Past:
        return _Past.none(x)

    def advance(self, step: Step, x: Array, denoised: Array, state: _Past) -> tuple[Array, _Past]:
        return _extrapolated_step(step, x, denoised, state), _Past(step.sigma, denoised)


class UniPC(MultistepSolver):
    """UniPC (Zhao et al. 2023) of order 2 with B(h) = 1 − e^−h.

    It predicts as DPM-Solver++ 2M does, and then takes each step again with the evaluation that
    the next step needs anyway, which gains an order.
    """

    order: ClassVar[int] = 3

    def init(self, x: Array) -> tuple[Array, _Past, _Past]:
        return x, _Past.none(x), _Past.none(x)

    def advance(self, step: Step, x: Array, denoised: Array, state: tuple[Array, _Past, _Past]) -> tuple[Array, Any]:
        x_last, last, older = state
        h = _log_step(last.sigma, step.sigma, step.history > 0)
        r = -_log_step(older.sigma, last.sigma, step.history > 1) / h
        # The weights make the step exact for a D that is quadratic in ln σ.
        gain = -jnp.expm1(-h)
        first_moment = 1 / gain - 1 / h
        second_moment = 1 / gain - 2 * first_moment / h
        older_weight = jnp.where(step.history > 1, (first_moment - second_moment) / (1 - r), 0)
        newer_weight = jnp.where(step.history > 1, first_moment - older_weight, 0.5)
        mean = (
            last.denoised
            + newer_weight * (denoised - last.denoised)
            + older_weight * (older.denoised - last.denoised) / r
        )
        x = jnp.where(step.history > 0, x_last + gain * (mean - x_last), x)
        return _extrapolated_step(step, x, denoised, last), (x, _Past(step.sigma, denoised), last)


_ADAMS_BASHFORTH = np.array([[24, 0, 0, 0], [36, -12, 0, 0], [46, -32, 10, 0], [55, -59, 37, -9]]) / 24


class IPNDM(MultistepSolver):
    """iPNDM (Zhang and Chen 2022): Adams-Bashforth on σ, over the last four slopes.

    Its weights are those for equal steps, so on other grids its order is 2. It is strong at few steps.
    """

    order: ClassVar[int] = 2

    def init(self, x: Array) -> Array:
        return jnp.zeros((4, *x.shape), x.dtype)

    def advance(self, step: Step, x: Array, denoised: Array, state: Array) -> tuple[Array, Array]:
        slopes = jnp.concatenate([(x - denoised)[None] / step.sigma, state[:-1]])
        weights = jnp.asarray(_ADAMS_BASHFORTH)[jnp.minimum(step.history, 3)]
        return x + (step.sigma_next - step.sigma) * _combine(weights, slopes), slopes


class FittedSolver(MultistepSolver):
    """x_{i+1} = w_{i,0} x_0 + Σ_{j ≤ i} w_{i,j+1} D_j, with weights fitted to one model and one grid."""

    weights: np.ndarray

    def init(self, x: Array) -> Array:
        return jnp.zeros((self.weights.shape[1], *x.shape), x.dtype)

    def advance(self, step: Step, x: Array, denoised: Array, state: Array) -> tuple[Array, Array]:
        terms = state.at[0].set(jnp.where(step.index == 0, x, state[0])).at[step.index + 1].set(denoised)
        return _combine(jnp.asarray(self.weights)[step.index], terms), terms

    def evaluations(self, steps: int) -> int:
        if steps != len(self.weights):
            raise UserError(f"This solver was fitted for {len(self.weights)} steps, not {steps}. Use its own grid.")
        return steps
