"""The solver interface, and the paper's own solvers (EDM, Algorithms 1 and 3)."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from edm_jax.diffusion.denoise import Denoise
from edm_jax.diffusion.node import Node
from edm_jax.diffusion.schedules import Schedule


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of the probability-flow ODE, from `t` and `sigma` to `t_next` and `sigma_next`, with `denoise`."""

    denoise: Denoise
    schedule: Schedule
    scaled: bool
    index: Array
    # How many steps directly before this one lie on the same trajectory.
    history: Array
    t: Array
    t_next: Array
    sigma: Array
    sigma_next: Array

    def scale(self, sigma: Array) -> Array:
        """s(t), given σ(t)."""
        return lax.rsqrt(sigma**2 + 1) if self.scaled else jnp.ones_like(sigma)

    def slope(self, x: Array, t: Array) -> Array:
        """dx/dt = (σ'/σ + s'/s) x − (σ' s / σ) D(x / s; σ)  (Eq. 4)."""
        sigma = self.schedule.sigma(t)
        s = self.scale(sigma)
        # For both scalings, σ'/σ + s'/s = s² σ'/σ, which does not cancel at large σ.
        return self.schedule.rate(t) / sigma * s * (s * x - self.denoise(x / s, sigma))


class Solver(Node, abc.ABC):
    """Advances x by one step. Whatever it remembers between steps is state of a fixed shape."""

    # The global error falls as steps^−order.
    order: ClassVar[int]

    def init(self, x: Array) -> Any:
        """The state before the first step."""
        return ()

    @abc.abstractmethod
    def step(self, step: Step, x: Array, state: Any) -> tuple[Array, Any]:
        """x at `step.t_next`, and the next state."""

    def evaluations(self, steps: int) -> int:
        """The expected NFE of `steps` steps, for planning. The NFE that is reported is counted while sampling."""
        return steps


class Euler(Solver):
    """x + h d. With σ(t) = t this is DDIM."""

    order: ClassVar[int] = 1

    def step(self, step: Step, x: Array, state: Any) -> tuple[Array, Any]:
        return x + (step.t_next - step.t) * step.slope(x, step.t), state


class Heun(Solver):
    """x + h ((1 − 1/2α) d + d' / 2α), with d' the slope at (x + α h d, t + α h).

    α = 1 is Heun's method, 1/2 the midpoint method and 2/3 Ralston's. A step on which d' would
    fall at or beyond σ = 0, as the last one does, is Euler's.
    """

    alpha: float = 1.0
    order: ClassVar[int] = 2

    def step(self, step: Step, x: Array, state: Any) -> tuple[Array, Any]:
        h = step.t_next - step.t
        # Written from t_next, so that α = 1 lands on it exactly however long the step.
        t_second = step.t_next + (self.alpha - 1) * h
        corrects = (step.sigma_next > 0) & (t_second > 0) & (step.schedule.sigma(t_second) > 0)

        # Both slopes come from one loop body, so that the network is compiled once.
        def stage(d: Array, plan: tuple[Array, Array]) -> tuple[Array, Array]:
            t, needed = plan
            d = lax.cond(needed, lambda: step.slope(x + self.alpha * h * d, t), lambda: d)
            return d, d

        _, slopes = lax.scan(stage, jnp.zeros_like(x), (jnp.stack([step.t, t_second]), jnp.array([True, corrects])))
        d, d_second = slopes
        return x + h * (d + (d_second - d) / (2 * self.alpha)), state

    def evaluations(self, steps: int) -> int:
        return 2 * steps - 1
