"""The coefficients of D(x; σ) = c_skip x + c_out F(c_in x; c_noise)  (EDM, Eq. 7 and Table 1)."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from edm_jax.diffusion.node import Node
from edm_jax.diffusion.schedules import VPSchedule


class Coefficients(NamedTuple):
    """What a parameterisation gives. Each has the shape of σ."""

    c_skip: Array
    c_out: Array
    c_in: Array
    c_noise: Array


class Parameterisation(Node):
    """How a network's input and output are scaled, and at which σ it may be evaluated.

    A subclass declares its fields as a dataclass does, and defines `coefficients`.
    """

    def coefficients(self, sigma: Array) -> Coefficients:
        """Those of D = c_skip x + c_out F(c_in x; c_noise). Here the network is the denoiser."""
        one = jnp.ones_like(sigma)
        return Coefficients(jnp.zeros_like(sigma), one, one, sigma)

    @property
    def sigma_range(self) -> tuple[float, float]:
        """The σ that grids are cut to."""
        return 0.0, math.inf

    def snap(self, sigma: np.ndarray) -> np.ndarray:
        """The nearest supported levels. Grids call this once, in NumPy."""
        return sigma


class EDM(Parameterisation):
    """Gives the network unit-variance inputs and targets at every σ (EDM, Section 5)."""

    sigma_data: float = 0.5

    def coefficients(self, sigma: Array) -> Coefficients:
        variance = sigma**2 + self.sigma_data**2
        return Coefficients(
            c_skip=self.sigma_data**2 / variance,
            c_out=sigma * self.sigma_data / jnp.sqrt(variance),
            c_in=1 / jnp.sqrt(variance),
            c_noise=jnp.log(sigma) / 4,
        )


class VE(Parameterisation):
    """Variance exploding (Song et al. 2021): the network sees x unscaled."""

    def coefficients(self, sigma: Array) -> Coefficients:
        one = jnp.ones_like(sigma)
        return Coefficients(c_skip=one, c_out=sigma, c_in=one, c_noise=jnp.log(sigma / 2))

    @property
    def sigma_range(self) -> tuple[float, float]:
        return 0.02, 100.0


def _noise_prediction(sigma: Array, c_noise: Array) -> Coefficients:
    return Coefficients(jnp.ones_like(sigma), -sigma, 1 / jnp.sqrt(sigma**2 + 1), c_noise)


class VP(Parameterisation):
    """Variance preserving (Song et al. 2021): the network predicts the noise at time 999 t(σ)."""

    beta_d: float = 19.9
    beta_min: float = 0.1
    t_min: float = 1e-5

    @property
    def schedule(self) -> VPSchedule:
        return VPSchedule(self.beta_d, self.beta_min)

    def coefficients(self, sigma: Array) -> Coefficients:
        return _noise_prediction(sigma, 999 * self.schedule.time(sigma))

    @property
    def sigma_range(self) -> tuple[float, float]:
        low, high = self.schedule.sigma(np.array([self.t_min, 1.0]))
        return float(low), float(high)


@functools.cache
def iddpm_levels() -> np.ndarray:
    """iDDPM's 1000 noise levels u_0 > … > u_999, from its cosine schedule."""
    count = 1000
    alpha_bar = np.sin(np.pi * np.arange(count + 1) / (2 * count * 1.008)) ** 2
    ratios = np.maximum(alpha_bar[:-1] / alpha_bar[1:], 0.001)
    # The recurrence u_{j-1}² + 1 = (u_j² + 1) / ratio_j, from u_M = 0, is a cumulative product.
    levels = np.sqrt(np.cumprod(1 / ratios[::-1])[::-1] - 1)
    levels.setflags(write=False)
    return levels


class IDDPM(Parameterisation):
    """Improved DDPM (Nichol and Dhariwal 2021): noise prediction at 1000 fixed levels."""

    def coefficients(self, sigma: Array) -> Coefficients:
        nearest = jnp.argmin(jnp.abs(sigma[..., None] - iddpm_levels()), axis=-1)
        return _noise_prediction(sigma, 999 - nearest.astype(sigma.dtype))

    @property
    def sigma_range(self) -> tuple[float, float]:
        return float(iddpm_levels()[-1]), float(iddpm_levels()[0])

    def snap(self, sigma: np.ndarray) -> np.ndarray:
        return iddpm_levels()[np.abs(sigma[..., None] - iddpm_levels()).argmin(axis=-1)]


def ddpm_levels(betas: np.ndarray) -> np.ndarray:
    """σ_k = √((1 − ᾱ_k) / ᾱ_k), with ᾱ_k the product of 1 − β up to k."""
    alpha_bar = np.cumprod(1 - np.asarray(betas, np.float64))
    return np.sqrt((1 - alpha_bar) / alpha_bar)


def _index_among(levels: np.ndarray, sigma: Array) -> Array:
    return jnp.interp(jnp.log(sigma), jnp.log(levels), jnp.arange(len(levels), dtype=sigma.dtype))


class DDPM(Parameterisation):
    """Noise prediction at a table of rising levels, whose index is interpolated in ln σ."""

    levels: np.ndarray = struct.field(default_factory=lambda: ddpm_levels(np.linspace(1e-4, 0.02, 1000)))

    def coefficients(self, sigma: Array) -> Coefficients:
        return _noise_prediction(sigma, _index_among(self.levels, sigma))

    @property
    def sigma_range(self) -> tuple[float, float]:
        return float(self.levels[0]), float(self.levels[-1])


class _UnitVariance(Parameterisation):
    """The network sees x / √(1 + σ²). c_noise is the index among `levels`, or without them EDM's ln σ / 4.

    An index of up to 1000 suits only sinusoidal embeddings, and ln σ / 4 suits any network.
    """

    levels: np.ndarray | None = None

    def _around(self, sigma: Array, c_skip: Array, c_out: Array) -> Coefficients:
        c_noise = jnp.log(sigma) / 4 if self.levels is None else _index_among(self.levels, sigma)
        return Coefficients(c_skip, c_out, 1 / jnp.sqrt(1 + sigma**2), c_noise)

    @property
    def sigma_range(self) -> tuple[float, float]:
        return (0.0, math.inf) if self.levels is None else (float(self.levels[0]), float(self.levels[-1]))


class V(_UnitVariance):
    """The network predicts v = (n − σ y) / √(1 + σ²)  (Salimans and Ho 2022)."""

    def coefficients(self, sigma: Array) -> Coefficients:
        return self._around(sigma, 1 / (1 + sigma**2), -sigma / jnp.sqrt(1 + sigma**2))


class X0(_UnitVariance):
    """The network predicts the clean example."""

    def coefficients(self, sigma: Array) -> Coefficients:
        return self._around(sigma, jnp.zeros_like(sigma), jnp.ones_like(sigma))

    @property
    def sigma_range(self) -> tuple[float, float]:
        """Without a skip, the network's error does not shrink with σ, and further steps would only add it up."""
        return (0.02, math.inf) if self.levels is None else super().sigma_range


class Flow(Parameterisation):
    """Flow matching (Lipman et al. 2023): from (1 − t) y + t n at t = σ / (1 + σ), the network predicts n − y."""

    # diffusers gives the network 1000 t.
    time_scale: float = 1.0

    def coefficients(self, sigma: Array) -> Coefficients:
        t = sigma / (1 + sigma)
        return Coefficients(c_skip=1 / (1 + sigma), c_out=-t, c_in=1 / (1 + sigma), c_noise=self.time_scale * t)


class Bounded(Parameterisation):
    """Has a network that predicts noise predict v instead, which is the same at low σ. Its inputs stay as they were.

    A prediction of noise counts σ times in D. Many small steps mend such errors, but one jump from σ_max cannot.
    """

    original: Parameterisation

    def coefficients(self, sigma: Array) -> Coefficients:
        c_skip, c_out, c_in, c_noise = self.original.coefficients(sigma)
        return Coefficients(c_skip / (1 + sigma**2), c_out / jnp.sqrt(1 + sigma**2), c_in, c_noise)

    @property
    def sigma_range(self) -> tuple[float, float]:
        return self.original.sigma_range

    def snap(self, sigma: np.ndarray) -> np.ndarray:
        return self.original.snap(sigma)


def for_jumping(parameterisation: Parameterisation) -> Parameterisation:
    """The one under which a network can be distilled."""
    sigma = jnp.array([1.0, 50.0])
    c_skip, c_out, *_ = parameterisation.coefficients(sigma)
    predicts_noise = np.allclose(c_skip, 1) and np.allclose(np.abs(c_out), sigma)
    return Bounded(parameterisation) if predicts_noise else parameterisation
