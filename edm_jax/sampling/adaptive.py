"""Adaptive RK45 on σ = t: the paper's black-box comparison (EDM, Section 3)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from edm_jax.diffusion.denoise import Denoise, as_pytree, prepared

_MAX_STEPS = 2048


class AdaptiveSample(NamedTuple):
    x: Array
    evaluations: Array


def sample_adaptive(
    denoise: Denoise, noise: ArrayLike, sigma_min: float = 0.002, sigma_max: float = 80.0, tolerance: float = 1e-3
) -> AdaptiveSample:
    """Integrates dx/dσ = (x − D) / σ down to `sigma_min` by Dormand-Prince, then denoises once.

    `tolerance` is both the relative and the absolute one. The batch shares its step sizes. If 2048
    steps do not reach `sigma_min`, the result is NaN.
    """
    return _integrate(as_pytree(denoise), jnp.asarray(noise), sigma_min, sigma_max, tolerance)


@jax.jit
def _integrate(denoise: Denoise, noise: Array, sigma_min: Array, sigma_max: Array, tolerance: Array) -> AdaptiveSample:
    import diffrax  # Slow to import, and only this comparison needs it.

    denoise = prepared(denoise, noise)

    def slope(sigma: Any, x: Array, _: Any) -> Array:
        return (x - denoise(x, sigma)) / sigma

    sigma_min, sigma_max = sigma_min.astype(noise.dtype), sigma_max.astype(noise.dtype)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        diffrax.Dopri5(),
        t0=sigma_max,
        t1=sigma_min,
        dt0=(sigma_min - sigma_max) / 4,
        y0=sigma_max * noise,
        stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),  # type: ignore[arg-type]
        max_steps=_MAX_STEPS,
        throw=False,
    )
    x = jnp.where(solution.result == diffrax.RESULTS.successful, denoise(solution.ys[-1], sigma_min), jnp.nan)
    # Each attempted step reuses the last slope of the one before; the first and the final call are extra.
    return AdaptiveSample(x, 6 * solution.stats["num_steps"] + 2)
