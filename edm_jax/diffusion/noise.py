"""Distributions of σ in training (EDM, Table 1)."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from edm_jax.diffusion.node import Node
from edm_jax.diffusion.parameterisations import DDPM, IDDPM, VE, VP, Parameterisation, iddpm_levels


class NoiseDistribution(Protocol):
    def quantile(self, share: Array) -> Array:
        """The σ that this share of all draws falls below. A uniform share gives a draw."""


class LogNormal(Node):
    """ln σ ~ N(P_mean, P_std²): EDM's choice, which favours the levels where there is most to learn."""

    p_mean: float = -1.2
    p_std: float = 1.2

    def quantile(self, share: Array) -> Array:
        return jnp.exp(self.p_mean + self.p_std * jax.scipy.special.ndtri(share))


class LogUniform(Node):
    """ln σ is uniform: VE's choice."""

    sigma_min: float = 0.02
    sigma_max: float = 100.0

    def quantile(self, share: Array) -> Array:
        return self.sigma_min * (self.sigma_max / self.sigma_min) ** share


class UniformTime(Node):
    """VP's choice: σ(t) with t uniform."""

    vp: VP = struct.field(default_factory=VP)

    def quantile(self, share: Array) -> Array:
        return self.vp.schedule.sigma(self.vp.t_min + (1 - self.vp.t_min) * share)


class UniformLevel(Node):
    """The choice of DDPM and iDDPM: any of a table of levels."""

    levels: np.ndarray = struct.field(default_factory=iddpm_levels)

    def quantile(self, share: Array) -> Array:
        return jnp.sort(self.levels)[(share * len(self.levels)).astype(int)]


def usual_noise(parameterisation: Parameterisation, otherwise: NoiseDistribution | None = None) -> NoiseDistribution:
    """The one that it was published with. For a flow, a log-normal σ is a logit-normal t."""
    match parameterisation:
        case VP():
            return UniformTime(parameterisation)
        case VE():
            return LogUniform()
        case IDDPM():
            return UniformLevel()
        case DDPM():
            return UniformLevel(parameterisation.levels)
    return otherwise or LogNormal()
