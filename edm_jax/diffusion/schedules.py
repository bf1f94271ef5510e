"""Noise schedules σ(t) (EDM, Table 1).

Each method takes NumPy or JAX arrays and answers in kind, so that grids are built in float64
with the same formulas that the scan evaluates.
"""

import math
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from edm_jax.diffusion.node import Node
from edm_jax.errors import UserError

Values = TypeVar("Values", np.ndarray, jax.Array)

VP_SAMPLING_T_MIN = 1e-3


def _library(values: Any) -> Any:
    return jnp if isinstance(values, jax.Array) else np


class Schedule(Protocol):
    def sigma(self, t: Values) -> Values:
        """σ(t)."""

    def time(self, sigma: Values) -> Values:
        """t(σ), the inverse."""

    def rate(self, t: Values) -> Values:
        """dσ/dt."""


class LinearSchedule(Node):
    """σ(t) = t, the choice of DDIM and EDM."""

    def sigma(self, t: Values) -> Values:
        return t

    def time(self, sigma: Values) -> Values:
        return sigma

    def rate(self, t: Values) -> Values:
        return _library(t).ones_like(t)


class VESchedule(Node):
    """σ(t) = √t."""

    def sigma(self, t: Values) -> Values:
        return t**0.5

    def time(self, sigma: Values) -> Values:
        return sigma**2

    def rate(self, t: Values) -> Values:
        return 0.5 / t**0.5


class VPSchedule(Node):
    """σ(t) = √(exp(β_d t² / 2 + β_min t) − 1)."""

    beta_d: float = 19.9
    beta_min: float = 0.1

    @classmethod
    def spanning(cls, sigma_min: float, sigma_max: float) -> "VPSchedule":
        """The schedule with σ(0.001) = `sigma_min` and σ(1) = `sigma_max`."""
        low, high = math.log1p(sigma_min**2), math.log1p(sigma_max**2)
        beta_d = 2 * (low / VP_SAMPLING_T_MIN - high) / (VP_SAMPLING_T_MIN - 1)
        beta_min = high - beta_d / 2
        if beta_d + beta_min <= 0:
            raise UserError(
                f"No VP schedule rises from σ = {sigma_min:g} to {sigma_max:g}. "
                "Lower sigma_min, or choose another grid and schedule."
            )
        return cls(beta_d, beta_min)

    def sigma(self, t: Values) -> Values:
        return _library(t).expm1(self.beta_d * t**2 / 2 + self.beta_min * t) ** 0.5

    def time(self, sigma: Values) -> Values:
        xp = _library(sigma)
        exponent = xp.log1p(sigma**2)
        root = (self.beta_min**2 + 2 * self.beta_d * exponent) ** 0.5
        # Of the quadratic's two equal forms, take the one that does not cancel at small σ.
        rising = self.beta_min > 0
        numerator = xp.where(rising, 2 * exponent, root - self.beta_min)
        return numerator / xp.where(rising, root + self.beta_min, self.beta_d)

    def rate(self, t: Values) -> Values:
        sigma = self.sigma(t)
        return (self.beta_min + self.beta_d * t) * (sigma + 1 / sigma) / 2
